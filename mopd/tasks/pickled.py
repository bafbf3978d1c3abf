"""Passes a Python callable, such as a lambda, to a run's other processes in a file that only its owner can read."""

import functools
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from mopd.base.errors import InputError
from mopd.base.locations import PICKLED
from mopd.tasks.callable_digest import digest_callable


def write(function: Callable[..., Any], folder: Path, domain: str, is_tool: bool = False) -> str:
    """Returns the task, as `<folder>/<domain>.cloudpickle:<name>`.

    The file starts with the callable's digest, by which a run knows it, so `folder` may differ from call to call.
    The model calls a tool by that name, so a tool that is a partial takes the name of its function.
    """
    import cloudpickle  # The buffer imports this module, and its image has no cloudpickle.

    try:
        data, digest = cloudpickle.dumps(function), digest_callable(function)
    except Exception as error:  # An object's own methods may raise anything.
        raise InputError(
            f"the callable cannot be sent to another process ({error}); "
            "create locks, files and connections inside it, or define it in a module and import it from there"
        ) from error
    path = folder / f"{quote(domain, safe='')}{PICKLED}"
    with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(f"{digest}\n".encode())
        pickle.dump([os.path.abspath(entry) for entry in sys.path], file)  # noqa: PTH100
        file.write(data)
    named = function.func if is_tool and isinstance(function, functools.partial) else function
    name = re.sub(r"\W", "", str(getattr(named, "__name__", type(named).__name__)))
    return f"{path}:{name if name.isidentifier() else 'callable'}"


def open_private(path: str) -> BinaryIO:
    """Unpickling runs code, and an old manifest names a temporary path that another user could have taken since."""
    file = open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        file.close()
        raise PermissionError(f"{path} is not private to this user")
    return file


def read_digest(path: str) -> dict[str, str]:
    """The callable's digest, in the form of `digest_code`. It is empty once the call that wrote the file has ended."""
    with suppress(OSError), open_private(path) as file:
        return {"": file.readline().decode().strip()}
    return {}


def read(file: BinaryIO) -> Any:
    """The callable may use any module that its program could import, such as one beside the script."""
    file.readline()
    sys.path.extend([entry for entry in pickle.load(file) if entry not in sys.path])
    return pickle.load(file)
