"""Which of the user's code a config names, and how that differs from what a run was made with."""

from collections.abc import Mapping
from pathlib import Path

from mopd.base.locations import is_pickled, split_task
from mopd.config import RunConfig
from mopd.tasks import pickled
from mopd.tasks.code_files import digest_code


def named_code(config: RunConfig) -> dict[str, tuple[str, str]]:
    """By key, the file or module and the name of each reward function, environment, tool and loss of the user's."""
    named = {f"domains.{name}.task": domain.task or "" for name, domain in config.domains.items()}
    for name, domain in config.domains.items():
        named |= {f"domains.{name}.tools.{tool.rpartition(':')[2]}": tool for tool in domain.tools}
    named["objective.loss"] = config.objective.needs.user_loss or ""
    return {key: parts for key, code in named.items() if (parts := split_task(code))}


def describe_user_code(config: RunConfig) -> dict[str, str]:
    """The digest of each key's file or callable. A file that it imports is under `<key>/<file>`."""
    return {
        f"{key}/{file}" if file else key: digest
        for key, (home, _) in named_code(config).items()
        for file, digest in (pickled.read_digest(home) if is_pickled(home) else digest_code(home)).items()
    }


def digests_of(key: str, user_code: Mapping[str, str]) -> dict[str, str]:
    """One key's part of `describe_user_code`, by file. Its own file is under ""."""
    return {name.partition("/")[2]: digest for name, digest in user_code.items() if name.partition("/")[0] == key}


def changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Only files that both have a digest for can differ, since earlier releases recorded fewer."""
    return [file for file in new if old.get(file, new[file]) != new[file]]


def code_changes(old: RunConfig, before: Mapping[str, str], new: RunConfig, now: Mapping[str, str]) -> list[str]:
    """Compares two configs' code by its digests, or by its name where one has no digest."""
    changes, earlier = [], named_code(old)
    for key, (home, name) in named_code(new).items():
        if key not in earlier:
            continue
        was, is_now = (without_folder(":".join(parts)) for parts in (earlier[key], (home, name)))
        if earlier[key][1] != name or (was != is_now and not (key in before and key in now)):
            changes.append(f"{key} was {was} and is {is_now}")
        elif files := changed_files(digests_of(key, before), digests_of(key, now)):
            own = "the callable" if is_pickled(home) else Path(home).name
            changes.append(f"{key} has other code in {', '.join(file or own for file in files)}")
    return changes


def without_folder(code: str) -> str:
    """The user's files may move."""
    return f"{Path(parts[0]).name}:{parts[1]}" if (parts := split_task(code)) else code
