"""Calls to the buffer. All are idempotent, so they ride out a restart of the buffer or of Redis."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from mopd.base import limits
from mopd.base.errors import RunError
from mopd.config import TimeoutsConfig
from mopd.rpc.channels import connect, local_address, with_token
from mopd.rpc.retrying import persist
from mopd.v1 import buffer_pb2 as pb
from mopd.v1.buffer_pb2_grpc import BufferServiceStub

T = TypeVar("T")

POLL_SECONDS = 2.0
CALL_SECONDS = 120.0
PUT_BYTES = 2**21  # of one call, unless one prompt's samples are more


class RunLostError(Exception):
    """No run is open, or the store has lost it. The trainer responds by opening the run again."""


class FencedError(RunError):
    """The call comes from another incarnation of the trainer, or arrives out of order."""


class HopelessError(RunError):
    """A batch can never be completed, because a domain's prompts keep being dropped."""


ERRORS = {
    grpc.StatusCode.NOT_FOUND: RunLostError,
    grpc.StatusCode.FAILED_PRECONDITION: FencedError,
    grpc.StatusCode.ABORTED: HopelessError,
}


def ledger_dict(ledger: pb.Ledger) -> dict[str, Any]:
    """It has `first_failure` only if a task has failed."""
    counts = {name: getattr(ledger, name) for name in ("issued", "trained", "pending")}
    failure = {"first_failure": ledger.first_failure} if ledger.first_failure else {}
    return {**counts, "dropped": dict(ledger.dropped), **failure}


class BufferClient:
    def __init__(self, address: str | None, timeouts: TimeoutsConfig) -> None:
        self._address = address or local_address("buffer")
        self._stub = with_token(BufferServiceStub(connect(self._address)))
        self._timeouts = timeouts
        self._patience = timeouts.startup
        self._puts: deque[tuple[pb.PutRequest, asyncio.Future[None]]] = deque()
        self._putting: asyncio.Task[None] | None = None

    async def open(self, request: pb.OpenRequest) -> None:
        await self._call(lambda: self._stub.Open(request, timeout=CALL_SECONDS))

    async def lease(
        self, replica: str, weights: pb.Weights | None, capacity: int, batched: bool, held: Sequence[str]
    ) -> pb.LeaseResponse:
        request = pb.LeaseRequest(
            replica=replica,
            weights=weights,
            capacity=capacity,
            batched=batched,
            wait_seconds=POLL_SECONDS,
            held=pb.HeldLeases(ids=held),
        )
        return await self._call(lambda: self._stub.Lease(request, timeout=CALL_SECONDS))

    async def leave(self, replica: str) -> None:
        """Hands a replica's leases back, if the buffer is there. Otherwise they expire."""
        with suppress(grpc.aio.AioRpcError):
            await self._stub.Lease(pb.LeaseRequest(replica=replica, held=pb.HeldLeases()), timeout=1)

    async def renew(self, lease_ids: Sequence[str], scoring_ids: Sequence[str] = ()) -> Sequence[str]:
        """Renews the leases, and returns those that this replica no longer holds."""
        request = pb.RenewRequest(lease_ids=lease_ids, scoring_ids=scoring_ids)
        reply: pb.RenewResponse = await self._call(lambda: self._stub.Renew(request, timeout=CALL_SECONDS))
        return reply.lost_ids

    async def gather(self, lease_ids: Sequence[str]) -> Sequence[str]:
        """Says that these leases are generated, and returns those whose update is not."""
        request = pb.GatherRequest(lease_ids=lease_ids)
        reply: pb.GatherResponse = await self._call(lambda: self._stub.Gather(request, timeout=CALL_SECONDS))
        return reply.early_ids

    async def put(self, request: pb.PutRequest) -> None:
        """Sends one prompt's samples. Puts that arrive during a call are batched into the next call."""
        self._puts.append((request, done := asyncio.get_running_loop().create_future()))
        if self._putting is None or self._putting.done():
            self._putting = asyncio.create_task(self._send_puts())
        await done

    async def take(self, incarnation: int, update: int) -> list[pb.TakeResponse]:
        """Waits briefly for the batch. The first part of the response says whether the batch is complete."""
        request = pb.TakeRequest(incarnation=incarnation, update=update, wait_seconds=POLL_SECONDS)

        async def read() -> list[pb.TakeResponse]:
            return [part async for part in self._stub.Take(request, timeout=CALL_SECONDS)]

        return await self._call(read)

    async def still_holds(self, incarnation: int, update: int) -> bool:
        """Whether the buffer still has a batch that was taken earlier. It reads only the batch's first piece."""
        call = self._stub.Take(pb.TakeRequest(incarnation=incarnation, update=update), timeout=CALL_SECONDS)
        try:
            return bool((await call.read()).HasField("progress") and await call.read())
        except grpc.aio.AioRpcError:
            return False
        finally:
            call.cancel()

    async def announce(self, weights: pb.Weights, is_last: bool = False) -> pb.AnnounceResponse:
        request = pb.AnnounceRequest(weights=weights, is_last=is_last)
        return await self._call(lambda: self._stub.Announce(request, timeout=CALL_SECONDS))

    async def _send_puts(self) -> None:
        while self._puts:
            request, waiting, size = pb.PutManyRequest(), list[asyncio.Future[None]](), 0
            while self._puts and len(waiting) < limits.PUTS:
                size += len(self._puts[0][0].payload)
                if waiting and size > PUT_BYTES:
                    break
                put, done = self._puts.popleft()
                request.puts.append(put)
                waiting.append(done)
            failure = None
            try:
                await self._call(partial(self._stub.PutMany, request, timeout=CALL_SECONDS))
            except Exception as error:
                failure = error
            for done in waiting:
                if not done.cancelled():
                    done.set_exception(failure) if failure else done.set_result(None)

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        try:
            reply = await persist(call, f"the buffer at {self._address}", self._patience)
        except grpc.aio.AioRpcError as error:
            raise ERRORS.get(error.code(), RunError)(f"the buffer says: {error.details()}") from error
        self._patience = self._timeouts.reconnect
        return reply
