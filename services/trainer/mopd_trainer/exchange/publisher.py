"""Sends each version on its route and announces it, and opens the run again whenever the buffer has lost it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from mopd.base.errors import CrashError, RunError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder
from mopd.rpc.clients.buffer import BufferClient, RunLostError, ledger_dict
from mopd.runs.clearing import remove_payloads
from mopd.runs.incarnations import count_incarnation
from mopd.v1.buffer_pb2 import OpenRequest, Progress, Weights
from mopd.weights.route import Sender
from mopd.weights.tensors import Snapshot
from mopd_trainer.records.history import History

MAX_REOPENINGS = 5


def next_incarnation(path: Path, history: History) -> int:
    history.incarnation = count_incarnation(path, history.incarnation, history.update)
    return int(history.incarnation["incarnation"])


class Publisher:
    def __init__(
        self, buffer: BufferClient, sender: Sender, opening: OpenRequest, folder: RunFolder, history: History
    ) -> None:
        """`opening` describes the run. It is kept up to date with the last version and the prompts trained up to it."""
        self._buffer, self.sender, self._folder, self._history = buffer, sender, folder, history
        self._opening, self.weights = opening, opening.weights
        self.is_open = False
        self.batch_incarnation = self.weights.incarnation  # of the batch that the next version is trained on
        self._reopenings: Counter[int] = Counter()
        self._publishing: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._publishing and not self._publishing.done())

    async def publish(self, version: int, progress: Progress, snapshot: Snapshot) -> None:
        """Starts to send and announce what the sender has captured, which goes on while the next update trains."""
        await self.flush()
        self._publishing = asyncio.create_task(self._publish(version, progress, snapshot))
        if not self.is_open:  # Until then, an earlier run's batches may be in the store.
            await self.flush()

    async def flush(self) -> None:
        """Waits until the last version is announced."""
        if self._publishing:
            seconds = self.sender.source.timeouts.watchdog + self.sender.source.timeouts.startup
            if not (await asyncio.wait([self._publishing], timeout=seconds))[0]:
                raise CrashError(f"waited {seconds:g} s for a version to be written to {self._folder.weights}")
            self._publishing.result()

    async def confirm(self) -> None:
        """Makes sure that the buffer still knows the last version, and opens the run again if not."""
        await self.flush()
        await self._announce()

    async def end(self) -> None:
        """Ends the run at the last version, before its planned end."""
        await self.flush()
        self._opening.updates = self.weights.version
        await self._announce()

    async def holding(self, work: Callable[[Weights], Coroutine[Any, Any, None]]) -> None:
        """Does work that waits for the replicas to hold the last version, which they never do if the run is lost."""
        await self.flush()
        task = asyncio.create_task(work(self.weights))
        try:
            while not (await asyncio.wait([task], timeout=5))[0]:
                incarnation = self.weights.incarnation
                await self.confirm()
                if incarnation != self.weights.incarnation and not task.done():
                    task.cancel()
                    task = asyncio.create_task(work(self.weights))
            await task
        finally:
            task.cancel()

    async def void(self, cause: str) -> None:
        """Moves to a new incarnation, which the next announcement opens."""
        log.warning("reopening", cause=cause)
        self._reopenings[self.weights.version] += 1
        if self._reopenings[self.weights.version] > MAX_REOPENINGS:
            raise RunError(f"the buffer lost the run {MAX_REOPENINGS} times in a row; do two runs share its namespace?")
        incarnation = next_incarnation(self._folder.incarnation, self._history)
        await self.sender.in_turn(self.sender.volume.move, incarnation)
        self.weights.incarnation, self.is_open = incarnation, False

    async def _publish(self, version: int, progress: Progress, snapshot: Snapshot) -> None:
        if self._opening.domains and self.is_open and self.batch_incarnation != self.weights.incarnation:
            await self.void("the run was reopened while this update trained")
        await self.sender.send(version, snapshot)
        self.weights.version = version
        self._opening.progress.CopyFrom(progress)
        await self._announce()
        await asyncio.to_thread(remove_payloads, self._folder, version)  # The buffer has let go of these batches.

    async def _announce(self) -> None:
        while True:
            if not self.is_open:
                await self._buffer.open(self._opening)
                self.is_open = True
            try:
                reply = await self._buffer.announce(self.weights, self.weights.version == self._opening.updates)
                break
            except RunLostError as error:
                await self.void(str(error))
        if self._opening.domains:  # SFT leases no prompts, and keeps its own ledger.
            self._history.ledger, self._history.wasted = ledger_dict(reply.ledger), dict(reply.wasted)
