"""The ways in which a config names a thing: a path, a URL, a built-in set or a function. Nothing is opened here."""

import re

from mopd.base.secrecy import CREDENTIALS

BUILT_IN = "puzzles:"
PICKLED = ".cloudpickle"


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", location))


def shown(location: str) -> str:
    """A location without the parts of a URL that may hold credentials."""
    if not is_url(location):
        return location
    return re.sub(r"(?<=://)[^/]*@", "", CREDENTIALS.sub("", location.partition("?")[0], 1))


def is_pickled(home: str) -> bool:
    """Whether a task's file is the temporary one that holds a callable, which was given to the Python API."""
    return home.startswith("/") and home.endswith(PICKLED)


def split_task(task: str) -> tuple[str, str] | None:
    """Splits `file.py:name` or `module:name` into its two parts. Returns None if the task has another form."""
    home, _, function = task.rpartition(":")
    is_home = (home.endswith(".py") and not is_url(home)) or all(part.isidentifier() for part in home.split("."))
    return (home, function) if (is_home or is_pickled(home)) and function.isidentifier() else None
