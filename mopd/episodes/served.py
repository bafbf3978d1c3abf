"""One episode on an OpenEnv server: waiting for a session, and the messages that the model reads."""

import asyncio
import math
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mopd.base.errors import InputError
from mopd.config.servers import OpenEnvConfig
from mopd.data.messages import Messages
from mopd.data.row import Row, as_messages
from mopd.environments import Turn
from mopd.episodes.hosted import HostedEnvironment, close_instance, make_instance
from mopd.episodes.toolbox import cut
from mopd.servers import openenv_client
from mopd.servers.schemas import environment_schemas
from mopd.tasks.user_code import TaskError
from mopd.tasks.workers import Job

POLL_SECONDS = 0.2


@dataclass
class _Queue:
    """This process's episodes at one server. While it is full or away, only the first in line asks it again."""

    line: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)
    held: int = 0
    last_freed: float = -math.inf
    away_since: float = math.inf


_queues = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, defaultdict[str, _Queue]]()


class ServedEnvironment(HostedEnvironment):
    def __init__(self, server: OpenEnvConfig, seconds: float, characters: int) -> None:
        """An observation that answers a reply is cut to `characters`."""
        super().__init__(str(server), seconds)
        self._server, self._characters, self._has_session = server, characters, False
        self._queue = _queues.setdefault(asyncio.get_running_loop(), defaultdict(_Queue))[server.openenv]

    async def open(self, row: Row) -> Messages:
        """The row's own system message and prompt, if it has them, and then the first observation."""
        system = [{"role": "system", "content": row.system}] if row.system else []
        asked = as_messages(row.prompt) if row.column("prompt") or row.column("messages") else system
        said = await self._wait_for_session(row.served_fields)
        if asked and asked[-1]["role"] == "user":  # Many chat templates refuse two messages in a row from the user.
            return [*asked[:-1], asked[-1] | {"content": f"{asked[-1]['content']}\n\n{said}"}]
        return [*asked, *as_messages(said)]

    async def respond(self, reply: str) -> Turn:
        turn = await super().respond(reply)
        return replace(turn, message=cut(turn.message, self._characters)) if isinstance(turn.message, str) else turn

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            if self._has_session:
                self._queue.held -= 1
                self._queue.last_freed = time.monotonic()
                self._queue.freed.set()

    async def _make(self, fields: dict[str, Any]) -> None:
        try:
            schema = (await asyncio.to_thread(environment_schemas, self._server))["action"]
        except InputError as error:
            raise TaskError(f"cannot be used: {error}") from None
        make = partial(make_instance, self._key, partial(openenv_client.Session, self._server, schema), fields)
        await self._host.do(Job("openenv", openenv_client.load, make, self._seconds))

    async def _wait_for_session(self, fields: dict[str, Any]) -> str:
        queue, arrival = self._queue, time.monotonic()
        if not queue.line.locked() and (said := await self._try(fields, arrival)) is not None:
            return said
        async with queue.line:
            while (said := await self._try(fields, arrival)) is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(queue.freed.wait(), POLL_SECONDS)
                queue.freed.clear()
        return said

    async def _try(self, fields: dict[str, Any], arrival: float) -> str | None:
        try:
            said = await self.start(fields)
        except TaskError as error:
            self._check_patience(error, arrival)
            await self._host.call(partial(close_instance, self._key), self._seconds)
            return None
        self._has_session, self._queue.away_since = True, math.inf
        self._queue.held += 1
        return str(said)

    def _check_patience(self, error: TaskError, arrival: float) -> None:
        """Raises TaskError unless it is worth asking again.

        A server has time to come back, or else episodes would fail quickly enough to end the run while it starts again.
        A full one has no limit while this process's own episodes hold sessions, since each of those will end.
        """
        queue, now = self._queue, time.monotonic()
        if str(error).startswith(openenv_client.AWAY):
            queue.away_since = min(queue.away_since, now)
            if now > queue.away_since + self._seconds:
                raise error
        elif str(error) != openenv_client.FULL:
            raise error
        elif not queue.held and now > max(arrival, queue.last_freed) + self._seconds:
            raise TaskError(
                f"had no free session for {self._seconds:g} s (timeouts.reward); raise its max_concurrent_envs"
            )
