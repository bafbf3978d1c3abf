"""Runs the user's code in a process beside the service, many calls at once, so that none can stall the service.

A thread that is stuck in C code can be ended only with its process, and it may keep every other thread from running.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

from mopd.tasks.worker_process import Call, GoesOnError, LostError, WorkerProcess, loading
from mopd.tasks.workers import Job, Workers

# A host reports a timeout itself. One that has not done so this long afterwards is stuck as a whole.
GRACE_SECONDS = 3.0
# The calls that were lost with a host are made again in up to this many processes, each call alone.
APART = 8

# Tools have their own host, so that a stuck tool does not take its episode's environment with it.
# The connections to MCP servers have another, where no code of the user's can block them.
Use = Literal["tasks", "tools", "servers"]


class Host:
    def __init__(self) -> None:
        self._process, self._users, self._is_retired = WorkerProcess(together=True), 0, False
        self._loads: dict[str, Future[Any]] = {}

    @property
    def is_open(self) -> bool:
        return not (self._is_retired or self._process.has_ended)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A host in which a call could not be interrupted takes no new users, and is killed after its last one."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._is_retired and not self._users:
                self._process.close()

    async def do(self, job: Job) -> Any:
        """Raises TaskError if the job fails. That is a LostError if another call may be to blame."""
        with self.in_use():
            load = self._loads.get(job.name)
            if not load or (load.done() and load.exception()):
                load = self._loads[job.name] = self._process.ask(job.load, job.load_seconds)
            with loading():
                loaded = await self._result(load, job.load_seconds)
            return await self.call(job.call, job.seconds) if job.call else loaded

    async def call(self, call: Call, seconds: float) -> Any:
        return await self._result(self._process.ask(call, seconds), seconds)

    async def _result(self, future: Future[Any], seconds: float) -> Any:
        try:
            if future.done():
                return future.result()
            answer = asyncio.wrap_future(future)
            timer = asyncio.get_running_loop().call_later(seconds + GRACE_SECONDS, self._give_up, future, seconds)
            try:
                return await answer
            finally:
                timer.cancel()
        except GoesOnError:
            self._is_retired = True
            raise

    def _give_up(self, future: Future[Any], seconds: float) -> None:
        if not future.done():
            self._process.give_up(seconds)

    @cached_property
    def apart(self) -> Workers:
        return Workers(APART)


_hosts: dict[Use, Host] = {}


def current(use: Use) -> Host:
    if use not in _hosts or not _hosts[use].is_open:
        _hosts[use] = Host()
    return _hosts[use]


async def do(use: Use, job: Job) -> Any:
    """Does a job that needs nothing of an earlier one, so that it fails only by its own fault."""
    host = current(use)
    try:
        return await host.do(job)
    except LostError:
        pass
    return await asyncio.wrap_future(host.apart.submit(job))
