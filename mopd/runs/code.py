"""How the user's code that a config names differs from what a run was made with."""

from collections.abc import Mapping
from pathlib import Path

from mopd.base.errors import blaming
from mopd.base.locations import is_pickled, split_task
from mopd.config.servers import McpConfig, Server
from mopd.servers.schemas import digest_server
from mopd.tasks import pickled
from mopd.tasks.code_files import digest_code

Code = tuple[str, str] | Server
Named = Mapping[str, Code]  # as `RunConfig.named_code` has it


def describe_user_code(code: Named) -> dict[str, str]:
    """The digest of each key's file, callable or server. A file that it imports is under `<key>/<file>`."""
    return {
        f"{key}/{file}" if file else key: digest for key in code for file, digest in _digests(key, code[key]).items()
    }


def _digests(key: str, code: Code) -> Mapping[str, str]:
    if isinstance(code, tuple):
        return pickled.read_digest(code[0]) if is_pickled(code[0]) else digest_code(code[0])
    with blaming(key):
        return digest_server(code)


def local_code(code: Named) -> dict[str, tuple[str, str]]:
    return {key: parts for key, parts in code.items() if isinstance(parts, tuple)}


def digests_of(key: str, user_code: Mapping[str, str]) -> dict[str, str]:
    """One key's part of `describe_user_code`, by file. Its own file is under ""."""
    return {name.partition("/")[2]: digest for name, digest in user_code.items() if name.partition("/")[0] == key}


def changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Only files that both have a digest for can differ, since earlier releases recorded fewer."""
    return [file for file in new if old.get(file, new[file]) != new[file]]


def code_changes(old: Named, before: Mapping[str, str], new: Named, now: Mapping[str, str]) -> list[str]:
    """Compares two configs' code by its digests, or by its name where one has no digest."""
    changes = []
    for key, code in new.items():
        if key not in old:
            continue
        was, is_now = (without_place(":".join(c) if isinstance(c, tuple) else c) for c in (old[key], code))
        files = changed_files(digests_of(key, before), digests_of(key, now))
        is_renamed = was.rpartition(":")[2] != is_now.rpartition(":")[2]
        if is_renamed or (was != is_now and not (key in before and key in now)):
            changes.append(f"{key} was {was} and is {is_now}")
        elif files and isinstance(code, tuple):
            own = "the callable" if is_pickled(code[0]) else Path(code[0]).name
            changes.append(f"{key} has other code in {', '.join(file or own for file in files)}")
        elif files:
            changes.append(f"{key} has other schemas on its server")
    return changes


def without_place(code: str | Server) -> str:
    """The user's files and servers may move."""
    if not isinstance(code, str):
        return "an MCP server" if isinstance(code, McpConfig) else "an OpenEnv server"
    return f"{Path(parts[0]).name}:{parts[1]}" if (parts := split_task(code)) else code
