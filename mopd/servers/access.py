"""What it takes to reach a server: its client's library, and its key."""

import os
from importlib.util import find_spec

from mopd.base.errors import InputError
from mopd.config.servers import Server


def require(extra: str) -> None:
    if not find_spec(extra):
        raise InputError(f"the package {extra} is not installed; pip install 'mopd[{extra}]'")


def headers(server: Server) -> dict[str, str]:
    if not (name := server.api_key_env):
        return {}
    if not (key := os.environ.get(name, "").strip()):
        raise InputError(f"api_key_env names the environment variable {name}, which is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"api_key_env: ${name} holds a character that no API key has")
    return {"Authorization": f"Bearer {key}"}
