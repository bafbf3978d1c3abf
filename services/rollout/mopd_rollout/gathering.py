"""Holds an update's samples back from teachers that take turns, until every replica has generated its share.

The samples then reach the teachers together, so each teacher's weights are copied once for all of them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from mopd.v1.buffer_pb2 import Lease

POLL_SECONDS = 0.05


class Gathering:
    def __init__(self, gather: Callable[[Sequence[str]], Awaitable[Sequence[str]]]) -> None:
        """`gather` tells the buffer which leases are generated, and returns those that must go on waiting."""
        self._gather = gather
        self._waiting: dict[str, asyncio.Event] = {}
        self._wanted = asyncio.Event()

    async def wait(self, lease: Lease) -> None:
        self._waiting[lease.id] = gathered = asyncio.Event()
        self._wanted.set()
        try:
            await gathered.wait()
        finally:
            self._waiting.pop(lease.id, None)

    async def run(self) -> None:
        while await self._wanted.wait():
            asked = dict(self._waiting)
            early = set(await self._gather(list(asked)))
            for lease_id, gathered in asked.items():
                if lease_id not in early:
                    gathered.set()
            await asyncio.sleep(POLL_SECONDS)
            if not self._waiting:
                self._wanted.clear()
