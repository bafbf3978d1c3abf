"""Takes each update's batch from the buffer, and fetches the next while this one trains."""

import asyncio
import time
from contextlib import suppress

from mopd.base import turns
from mopd.base.errors import RunError
from mopd.base.logs import log
from mopd.config import TimeoutsConfig, TrainingConfig
from mopd.rpc.clients.buffer import BufferClient, FencedError, HopelessError, RunLostError
from mopd.v1.buffer_pb2 import TakeResponse
from mopd_trainer.exchange.publisher import Publisher
from mopd_trainer.records.record import Record
from mopd_trainer.watchdog import is_report_due


class Batches:
    def __init__(
        self,
        buffer: BufferClient,
        publisher: Publisher,
        record: Record,
        training: TrainingConfig,
        timeouts: TimeoutsConfig,
    ) -> None:
        self._buffer, self._publisher, self._record = buffer, publisher, record
        self._training, self._timeouts = training, timeouts
        self._has_taken = False
        self._ahead: dict[tuple[int, int], asyncio.Task[list[bytes] | None]] = {}  # by incarnation and update

    async def take(self, update: int) -> list[bytes]:
        """The progress once this update is trained, then its payloads."""
        incarnation, ahead, self._ahead = self._publisher.weights.incarnation, self._ahead, {}
        fetched = ahead.get((incarnation, update))
        batch = fetched.result() if fetched and fetched.done() else None
        # Training on a batch that the store has lost since would void the replicas' work a second time.
        if batch and await self._buffer.still_holds(incarnation, update):
            self._publisher.batch_incarnation = incarnation
        else:
            for fetching in ahead.values():
                fetching.cancel()
            batch = await self._wait_for(update)
        self._look_beyond(update)
        return batch

    async def take_before(self, update: int, other: asyncio.Task[None]) -> list[bytes]:
        """As `take`, for a trainer that is ahead of the announced version. It gives nothing once `other` has ended.

        A run that is opened again knows nothing of the updates since that version, so its batches are not taken.
        """
        await self._publisher.flush()
        if (incarnation := self._publisher.batch_incarnation) != self._publisher.weights.incarnation:
            return []
        fetching = self._ahead.get(key := (incarnation, update)) or asyncio.create_task(self._fetch_ahead(*key))
        self._ahead[key] = fetching
        await asyncio.wait([fetching, other], return_when=asyncio.FIRST_COMPLETED)
        if other.done() or not (batch := fetching.result()) or not await self._buffer.still_holds(*key):
            return []
        self._look_beyond(update)
        return batch

    def _look_beyond(self, update: int) -> None:
        for fetching in self._ahead.values():
            fetching.cancel()
        self._ahead = {}
        if self._training.max_lag and update < self._training.updates:
            following = self._publisher.batch_incarnation, update + 1
            self._ahead[following] = asyncio.create_task(self._fetch_ahead(*following))

    async def _fetch_ahead(self, incarnation: int, update: int) -> list[bytes] | None:
        """Gives up at any failure, which `_wait_for` then meets in its turn."""
        with suppress(RunLostError, RunError):
            while not (parts := await self._buffer.take(incarnation, update))[0].HasField("progress"):
                pass
            return _joined(parts)
        return None

    async def _wait_for(self, update: int) -> list[bytes]:
        seconds = self._timeouts.batch
        if not self._has_taken:  # The replicas and the teachers may still be loading.
            seconds, self._has_taken = max(seconds, self._timeouts.startup), True
        since = reported_at = time.monotonic()
        deadline = turns.clock() + seconds
        while turns.clock() < deadline:
            if not self._publisher.is_open:
                await self._publisher.confirm()
            incarnation = self._publisher.weights.incarnation
            try:
                parts = await self._buffer.take(incarnation, update)
            except HopelessError:
                await self._publisher.confirm()  # It fetches the ledger, so that the summary counts what was dropped.
                raise
            except (RunLostError, FencedError) as error:
                await self._publisher.flush()  # A publication may have reopened the run under this call.
                if incarnation == self._publisher.weights.incarnation:
                    if isinstance(error, FencedError):
                        raise
                    await self._publisher.void(str(error))
            else:
                if (first := parts[0]).HasField("progress"):
                    self._publisher.batch_incarnation = incarnation
                    return _joined(parts)
                self._record.waiting_for = first.waiting
                if is_report_due(since, reported_at, time.monotonic()):
                    reported_at = time.monotonic()
                    log.info("waiting", update=update, cause=first.waiting)
            # At lag 0 the batch needs the version that is being written. Otherwise it may be whole before that is.
            if not (self._training.max_lag and self._publisher.is_busy):
                await self._publisher.confirm()
        await self._publisher.flush()
        raise RunError(
            f"waited {seconds:g} s (timeouts.batch) for update {update}, which lacks {self._record.waiting_for}"
        )


def _joined(parts: list[TakeResponse]) -> list[bytes]:
    return [parts[0].progress.SerializeToString(), *(payload for part in parts for payload in part.payloads)]
