"""One episode of the user's environment, which lives in a host process. The functions here run in that process."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from mopd.environments import Turn
from mopd.tasks import hosts, user_code
from mopd.tasks.json_values import as_json
from mopd.tasks.user_code import TaskError, as_metrics, as_number, then
from mopd.tasks.workers import Job

_instances: dict[str, Any] = {}


class HostedEnvironment:
    """Its methods raise TaskError. What the environment says comes back as JSON values, which are not yet checked."""

    def __init__(self, task: str, seconds: float) -> None:
        self._task, self._seconds, self._key = task, seconds, uuid.uuid4().hex
        self._host, self._held = hosts.current("tasks"), ExitStack()
        self._held.enter_context(self._host.in_use())

    async def start(self, fields: dict[str, Any]) -> Any:
        await self._make(fields)
        return await self._host.call(partial(_start, self._key), self._seconds)

    async def respond(self, reply: str) -> Turn:
        return Turn(**await self._host.call(partial(_respond, self._key, reply), self._seconds))

    async def close(self) -> None:
        with self._held:
            await self._host.call(partial(close_instance, self._key), self._seconds)

    async def _make(self, fields: dict[str, Any]) -> None:
        make = partial(make_instance, self._key, partial(_of_task, self._task), fields)
        await self._host.do(Job.of_task(self._task, make, self._seconds))


def not_messages(said: Any) -> str:
    return f"said a value of type {type(said).__name__}, not text or a list of messages"


def make_instance(key: str, kind: Callable[[dict[str, Any]], Any], fields: dict[str, Any]) -> None:
    _instances[key] = kind(fields)


def _of_task(task: str, fields: dict[str, Any]) -> Any:
    return user_code.load(task)(fields)


def _start(key: str) -> Any:
    return then(_instances[key].start(), _said)


def _respond(key: str, reply: str) -> Any:
    return then(_instances[key].respond(reply), _turn)


def close_instance(key: str) -> Any:
    close = getattr(_instances.pop(key, None), "close", None)
    return then(close(), lambda _: None) if callable(close) else None


def _turn(turn: Any) -> dict[str, Any]:
    if not (isinstance(turn, Turn) and isinstance(turn.metrics, Mapping)):
        raise TaskError(f"returned a value of type {type(turn).__name__}, not a Turn with a mapping of metrics")
    message = None if turn.message is None else _said(turn.message)
    return {"message": message, "reward": as_number(turn.reward), "metrics": as_metrics(turn.metrics)}


def _said(said: Any) -> Any:
    if not isinstance(said, str | list):
        raise TaskError(not_messages(said))
    return as_json(said)
