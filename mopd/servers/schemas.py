"""What a server says of itself. A run is tied to that, and not to the server's address."""

import functools
import hashlib
import json
from typing import Any

from mopd.base.errors import InputError
from mopd.base.secrecy import redact
from mopd.config.servers import McpConfig, OpenEnvConfig, Server
from mopd.servers import access, json_schemas, tools
from mopd.servers.openenv_client import own_fields

SECONDS = 60


def digest_server(server: Server) -> dict[str, str]:
    """As `digest_code` does for a file."""
    found = tools.schemas(server) if isinstance(server, McpConfig) else environment_schemas(server)
    return {"": hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest()}


@functools.cache
def environment_schemas(server: OpenEnvConfig) -> dict[str, Any]:
    """Those of the `action` and the `observation`, for which OpenEnv's client has no call."""
    access.require("openenv")
    import requests

    try:
        reply = requests.get(f"{server.openenv.rstrip('/')}/schema", headers=access.headers(server), timeout=SECONDS)
        reply.raise_for_status()
        found = {key: dict(reply.json()[key]) for key in ("action", "observation")}
        json_schemas.check(found["action"], "its action")
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the OpenEnv server {server} gave no schemas ({type(error).__name__}: {redact(str(error))[:300]}); "
            "start it, and check its URL and api_key_env"
        ) from None
    names, needed = own_fields(found["action"]), found["action"].get("required", [])
    if server.action and server.action not in names:
        raise InputError(f"the action of {server} has no `{server.action}`; set `action` to one of: {', '.join(names)}")
    if server.action and (others := [name for name in needed if name != server.action]):
        raise InputError(
            f"the action of {server} also needs `{others[0]}`; remove `action`, and have the model reply in JSON"
        )
    return found
