"""The ledger over gRPC. Calls run one at a time on the event loop, so the ledger needs no lock."""

import asyncio
import operator
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import grpc

from mopd.base.logs import log, sample_fields
from mopd.rpc.clients.buffer import ERRORS, ledger_dict
from mopd.rpc.serving import Context
from mopd.v1 import buffer_pb2 as pb
from mopd_buffer import metrics, requests
from mopd_buffer.ledger import Ledger
from mopd_buffer.store import Store, StoreError

T = TypeVar("T")

TAKE_BYTES = 2**20  # of one message, unless one prompt's samples are more
TRAINER = ""  # No replica has this name.
CODES = {kind: code for code, kind in ERRORS.items()}


class BufferService:
    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store, self._lease_seconds = store, lease_seconds
        self._loaded: Ledger | None = None
        self._failure: StoreError | None = None
        self._retry_at = 0.0
        self._waiting: dict[asyncio.Event, str] = {}  # calls that wait for a change, with their replica or TRAINER

    @property
    def ledger(self) -> Ledger:
        if self._loaded is None:
            # A hung store blocks the event loop. Remember the failure, so that queued calls do not each hang in turn.
            if self._failure and time.monotonic() < self._retry_at:
                raise self._failure
            self._loaded = Ledger(self._store, self._lease_seconds)
        return self._loaded

    async def Open(self, request: pb.OpenRequest, context: Context) -> pb.OpenResponse:
        async with self._answering(context):
            requests.check_open(request)
            self.ledger.open(request)
        self._wake()
        log.info("opened", incarnation=request.weights.incarnation, version=request.weights.version)
        return pb.OpenResponse()

    async def Lease(self, request: pb.LeaseRequest, context: Context) -> pb.LeaseResponse:
        def news(reply: pb.LeaseResponse) -> bool:
            return bool(reply.leases) or (reply.HasField("weights") and reply.weights != request.weights)

        def lease() -> pb.LeaseResponse:
            leases, settings = self.ledger.lease(request), self.ledger.settings_for(request.weights)
            return pb.LeaseResponse(leases=leases, weights=self.ledger.weights, settings=settings)

        async with self._answering(context):
            requests.check_lease(request)
            if shuffling := self.ledger.shuffling():  # Other calls and health checks are answered meanwhile.
                await asyncio.wait(list(map(asyncio.wrap_future, shuffling)))
            return await self._poll(lease, news, request.replica, request.wait_seconds)

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.RenewResponse:
        async with self._answering(context):
            requests.check_renew(request)
            return pb.RenewResponse(lost_ids=self.ledger.renew(request.lease_ids, request.scoring_ids))

    async def Gather(self, request: pb.GatherRequest, context: Context) -> pb.GatherResponse:
        async with self._answering(context):
            requests.check_gather(request)
            self._wake(self.ledger.gather(lease_ids := set(request.lease_ids)))
            return pb.GatherResponse(early_ids=self.ledger.early(lease_ids))

    async def PutMany(self, request: pb.PutManyRequest, context: Context) -> pb.PutManyResponse:
        puts = request.puts
        async with self._answering(context):
            requests.check_puts(puts)
            outcomes = self.ledger.put_many(puts)
        if set(outcomes) == {pb.PUT_OUTCOME_ACCEPTED}:  # They free no slot, so most calls sleep on.
            whole = any(map(self.ledger.is_whole, {put.lease.update for put in puts}))
            self._wake(self.ledger.holders([put.lease for put in puts]) | ({TRAINER} if whole else set()))
        else:
            self._wake()
        for put, outcome in zip(puts, outcomes, strict=True):
            self._report(put, outcome)
        return pb.PutManyResponse(outcomes=outcomes)

    async def Take(self, request: pb.TakeRequest, context: Context) -> AsyncIterator[pb.TakeResponse]:
        batch = request.incarnation, request.update
        async with self._answering(context):
            requests.check_take(request)
            lacks = await self._poll(lambda: self.ledger.waiting(*batch), operator.not_, TRAINER, request.wait_seconds)
            progress = None if lacks else self.ledger.progress_after(*batch)
            pieces = [] if lacks else self.ledger.pieces(request.update, TAKE_BYTES)
        yield pb.TakeResponse(waiting=lacks) if lacks else pb.TakeResponse(progress=progress)
        for slots in pieces:  # Each is read from the store only when the one before has been sent.
            async with self._answering(context):
                payloads = self.ledger.read(request.incarnation, slots)
            yield pb.TakeResponse(payloads=payloads)

    async def Announce(self, request: pb.AnnounceRequest, context: Context) -> pb.AnnounceResponse:
        async with self._answering(context):
            self.ledger.announce(request.weights)
            if request.is_last:
                self.ledger.end(request.weights.version)
        self._wake()
        totals = self.ledger.totals()
        prompts = {"trained": totals.trained, "pending": totals.pending, "dropped": dict(totals.dropped)}
        log.info("announced", version=request.weights.version, prompts=prompts)
        return pb.AnnounceResponse(ledger=totals, wasted=self.ledger.wasted)

    def status(self) -> dict[str, Any]:
        if self._loaded is None or self._loaded.weights is None:
            return {"open": False}
        return {
            "open": True,
            "incarnation": self._loaded.weights.incarnation,
            "version": self._loaded.weights.version,
            "payload_bytes": self._loaded.payload_bytes,
            "ledger": ledger_dict(self._loaded.totals()),
            "slots": Counter(f"{slot.domain}.{slot.state}" for slot in self._loaded.slots()),
            "waiting_for": self._loaded.describe_missing(self._loaded.first_missing()),
        }

    def observe(self) -> None:
        if self._loaded:
            metrics.observe(self._loaded)

    def _report(self, put: pb.PutRequest, outcome: "pb.PutOutcome.ValueType") -> None:
        lease, name = put.lease, pb.PutOutcome.Name(outcome).removeprefix("PUT_OUTCOME_").lower()
        if lease.domain in self.ledger.domains:
            metrics.PUTS.labels(lease.domain, name).inc()
            if outcome == pb.PUT_OUTCOME_DROPPED:
                metrics.DROPPED.labels(lease.domain, put.drop_reason).inc()
        for sample_id in put.sample_ids:
            log.debug("put", **sample_fields(sample_id, lease.domain), outcome=name)
        if outcome not in (pb.PUT_OUTCOME_ACCEPTED, pb.PUT_OUTCOME_DROPPED):  # Rollout logs what it drops, and why.
            log.warning(name, update=lease.update, slot=lease.slot, domain=lease.domain)

    async def _poll(self, attempt: Callable[[], T], done: Callable[[T], bool], caller: str, seconds: float) -> T:
        """Long-polls: tries again after each change that concerns the caller, until it succeeds or the time is up."""
        deadline = time.monotonic() + seconds
        while not done(result := attempt()) and (left := deadline - time.monotonic()) > 0:
            self._waiting[changed := asyncio.Event()] = caller
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await changed.wait()
            finally:
                del self._waiting[changed]
        return result

    def _wake(self, callers: Container[str] | None = None) -> None:
        for changed, caller in self._waiting.items():
            if callers is None or caller in callers:
                changed.set()

    @asynccontextmanager
    async def _answering(self, context: Context) -> AsyncIterator[None]:
        """Converts the ledger's exceptions to gRPC status codes."""
        try:
            yield
        except StoreError as error:
            if error is not self._failure:
                self._loaded, self._failure, self._retry_at = None, error, time.monotonic() + 1
                log.warning("store_failed", cause=str(error))
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except tuple(CODES) as error:
            await context.abort(CODES[type(error)], str(error))
