"""Has a service's engines take turns on the devices with the other roles. `mopd.base.turns` says whose it is."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, Protocol, cast

from mopd.base.turns import POLL_SECONDS, Turn
from mopd.engines.base import Engine, Generator

# Work comes in bursts, so a service keeps its turn for this long after its last call.
LINGER_SECONDS = 0.1


class Tenant(Protocol):
    """What has memory on the devices."""

    @property
    def progress(self) -> int: ...

    async def release(self) -> None: ...

    async def resume(self) -> None: ...


class Holder:
    """Takes a turn when there is work, and gives it up once the work is done and another role waits.

    With no `turn`, the devices are always this process's, and it does nothing.
    """

    def __init__(self, turn: Turn | None = None) -> None:
        self._turn = turn
        self.tenants: list[Tenant] = []
        self._users, self._used_at = 0, 0.0
        self._asked, self._resident = asyncio.Event(), asyncio.Event()
        self._absences = 0

    @property
    def takes_turns(self) -> bool:
        return self._turn is not None

    @property
    def progress(self) -> int:
        """It rises whenever its tenants cannot work, so that leases are renewed and callers go on waiting."""
        self._absences += self.takes_turns and not self._resident.is_set()
        return self._absences

    def copying(self) -> AbstractContextManager[None]:
        """Counts the block as time spent on copies."""
        return self._turn.timing("copy") if self._turn else nullcontext()

    def share(self, engine: Engine) -> Engine:
        """The same engine, whose calls wait for the turn."""
        return cast(Engine, _Shared(engine, self)) if self._turn else engine

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Waits for the turn, and keeps it. The block must not wait for another role's engine, or for its start."""
        self._users += 1
        try:
            if self._turn:
                self._asked.set()
                await self._resident.wait()
            yield
        finally:
            self._users, self._used_at = self._users - 1, time.monotonic()

    async def run(self) -> None:
        while turn := self._turn:
            await self._asked.wait()
            with turn.timing("wait"):
                while not turn.try_take():
                    await asyncio.sleep(POLL_SECONDS)
            with self.copying():
                for tenant in self.tenants:
                    await tenant.resume()
            self._resident.set()
            await self._keep(turn)
            self._resident.clear()
            self._asked.clear()
            with self.copying():
                for tenant in self.tenants:
                    await tenant.release()
            turn.give()

    async def _keep(self, turn: Turn) -> None:
        """Returns when it is time to give way."""
        shown = None
        while self._users or time.monotonic() - self._used_at < LINGER_SECONDS or not turn.is_wanted():
            if shown != (progress := (self._used_at, sum(tenant.progress for tenant in self.tenants))):
                shown = progress
                turn.beat()
            await asyncio.sleep(POLL_SECONDS)


class _Shared:
    def __init__(self, engine: Engine, holder: Holder) -> None:
        self._engine, self.holder = engine, holder

    @property
    def progress(self) -> int:
        return self._engine.progress + self.holder.progress

    def __getattr__(self, name: str) -> Any:
        if name not in ("generate", "score", "load"):
            return getattr(self._engine, name)

        async def call(*arguments: Any, **named: Any) -> Any:
            async with self.holder.held():
                method: Callable[..., Awaitable[Any]] = getattr(self._engine, name)
                return await method(*arguments, **named)

        return call


def holding(engine: Generator) -> AbstractAsyncContextManager[None]:
    """Keeps the engine's turn between several calls, if it takes turns."""
    return engine.holder.held() if isinstance(engine, _Shared) else nullcontext()
