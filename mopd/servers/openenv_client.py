"""An episode on an OpenEnv server, as an environment. It runs in a host process, and has a session of its own."""

import functools
import json
import re
from typing import Any

from mopd.config.servers import OpenEnvConfig
from mopd.environments import Turn
from mopd.servers import access, json_schemas
from mopd.tasks.answers import END_THINK
from mopd.tasks.user_code import TaskError

FULL, AWAY = "has no free session", "could not be reached"
# Every action and observation has these.
COMMON_FIELDS = ("metadata", "reward", "done")


def load() -> None:
    _client_class()


@functools.cache
def _client_class() -> Any:
    from openenv.core import GenericEnvClient

    class OneSession(GenericEnvClient):
        async def _ensure_connected(self) -> None:
            """The library would connect again in silence, and the episode would go on in a new environment."""

    return OneSession


def own_fields(schema: dict[str, Any]) -> list[str]:
    return [name for name in schema.get("properties", {}) if name not in COMMON_FIELDS]


class Session:
    def __init__(self, server: OpenEnvConfig, action_schema: dict[str, Any], fields: dict[str, Any]) -> None:
        self._server, self._schema, self._fields, self._invalid = server, action_schema, fields, 0
        # The host keeps the time.
        waits = dict.fromkeys(("connect_timeout_s", "message_timeout_s", "websocket_ping_timeout_s"))
        self._client = _client_class()(server.openenv, headers=access.headers(server), **waits)

    async def start(self) -> str:
        try:
            await self._client.connect()
        except ConnectionError as error:
            raise TaskError(f"{AWAY}: {error.__cause__}") from None
        try:
            result = await self._client.reset(**self._fields)
        except RuntimeError as error:
            if str(error).endswith("(code: CAPACITY_REACHED)"):
                raise TaskError(FULL) from None
            raise
        if result.done:
            raise TaskError("ended the episode before the model's first turn")
        return self._text(result.observation)

    async def respond(self, reply: str) -> Turn:
        """Only the schema decides what is invalid, since the server reports its own faults as it does the model's."""
        action, faults = self._action(reply.rpartition(END_THINK)[2].strip())
        if faults:
            self._invalid += 1
            told = f"Error: the action is not valid. {faults}."
            return Turn(told, self._server.invalid_reward, {"invalid_actions": self._invalid})
        result = await self._client.step(action)
        message = None if result.done else self._text(result.observation)
        return Turn(message, 0.0 if result.reward is None else result.reward, {"invalid_actions": self._invalid})

    async def close(self) -> None:
        await self._client.close()

    def _action(self, reply: str) -> tuple[Any, str]:
        """With why the server's schema does not allow it, if it does not."""
        names = [self._server.action] if self._server.action else own_fields(self._schema)
        value = _parsed(reply)
        readings = [{names[0]: reply}, {names[0]: value}] if len(names) == 1 else [value]
        for action in readings:
            if not (faults := json_schemas.faults(self._schema, action)):
                break
        return action, faults

    def _text(self, observation: dict[str, Any]) -> str:
        shown = {name: value for name, value in observation.items() if name not in COMMON_FIELDS}
        if name := self._server.observation:
            if name not in observation:
                raise TaskError(f"has no `{name}` in its observation; set `observation` to one of: {', '.join(shown)}")
            shown = {name: observation[name]}
        value = next(iter(shown.values())) if len(shown) == 1 else shown
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parsed(reply: str) -> Any:
    """The JSON value that a reply is, with or without a code fence, or else its text."""
    try:
        value = json.loads(re.sub(r"\A```(json)?|```\Z", "", reply))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than a server does.
    except (ValueError, RecursionError):
        return reply
    return value
