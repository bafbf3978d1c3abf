"""What it takes to reach a server: its client's library, and its key."""

import os
from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

from mopd.base.errors import InputError
from mopd.config.servers import Server

# As pyproject.toml has them. Other programs install these packages too, in versions of their own.
SUPPORTED = {"mcp": ">=1.30,!=2.0.*,!=2.1.*,!=2.2.*,!=2.3.*,<3", "openenv": ">=0.10,<0.11"}


def require(extra: str) -> None:
    cure = f"pip install 'mopd[{extra}]'"
    try:
        found = version(extra)
    except PackageNotFoundError:
        raise InputError(f"the package {extra} is not installed; {cure}") from None
    if not SpecifierSet(SUPPORTED[extra]).contains(found, prereleases=True):
        raise InputError(f"mopd cannot use version {found} of the package {extra}; {cure}")


def headers(server: Server) -> dict[str, str]:
    if not (name := server.api_key_env):
        return {}
    if not (key := os.environ.get(name, "").strip()):
        raise InputError(f"api_key_env names the environment variable {name}, which is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"api_key_env: ${name} holds a character that no API key has")
    return {"Authorization": f"Bearer {key}"}
