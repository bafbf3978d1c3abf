"""Sends a teacher several samples in one call, and only as many at once as keep it busy. The others wait here."""

import asyncio
from collections import deque
from typing import Any

import grpc

from mopd.base import limits
from mopd.v1 import teacher_pb2 as pb

CALLS = 16  # in flight
# The limits of one call, unless one sample is more. They keep calls small enough to spread over a teacher's replicas.
SAMPLES, TOKENS, BYTES = 64, 2**14, 2**21
CODES = {code.value[0]: code for code in grpc.StatusCode}
# The header with which a teacher takes a call. It tells a teacher that died at work from one that was never there.
TAKEN = ("mopd-taken", "1")

Waiting = tuple[pb.ScoreRequest, asyncio.Future[pb.ScoreResponse]]


class ScoreBatches:
    def __init__(self, stub: Any, seconds: float) -> None:
        """A call fails once the teacher has reported no progress for `seconds`, however long its queue is."""
        self._stub, self._seconds = stub, seconds
        self._waiting: deque[Waiting] = deque()
        self._calls: set[asyncio.Task[None]] = set()
        self._heard_at = 0.0

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreResponse:
        """Makes one attempt. Raises AioRpcError if the call fails, or the teacher refuses this sample."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._start_calls)  # By then, samples that finished together have all arrived.
        self._waiting.append((request, scored := loop.create_future()))
        return await scored

    def _start_calls(self) -> None:
        while len(self._calls) < CALLS and (batch := self._next_batch()):
            self._calls.add(call := asyncio.create_task(self._call(batch)))
            call.add_done_callback(self._ended)

    def _ended(self, call: asyncio.Task[None]) -> None:
        self._calls.remove(call)
        if not call.cancelled():
            self._start_calls()

    def _next_batch(self) -> list[Waiting]:
        batch, tokens, size = list[Waiting](), 0, 0
        while self._waiting and len(batch) < SAMPLES:
            request, scored = self._waiting[0]
            if not scored.cancelled():
                response = len(request.response)
                tokens += (len(request.prompt.ids) + response) // 4
                size += len(request.candidates) + 2 * request.top_k * response + sum(map(len, request.prompt.images))
                if batch and (tokens > TOKENS or size > BYTES):
                    break
                batch.append((request, scored))
            self._waiting.popleft()
        return batch

    async def _call(self, batch: list[Waiting]) -> None:
        requests, clock = [request for request, _ in batch], asyncio.get_running_loop().time
        report_seconds = min(self._seconds / 4, limits.WAIT_SECONDS)
        call = self._stub.ScoreMany(pb.ScoreManyRequest(requests=requests, report_seconds=report_seconds))
        failure: Exception = _error(grpc.StatusCode.INTERNAL, "the call ended without this sample's scores")
        try:
            while (reply := await asyncio.wait_for(call.read(), self._seconds)) is not grpc.aio.EOF:
                self._heard_at = clock()
                for result in reply.results:
                    if (scored := batch[result.index][1]).done():
                        continue
                    if result.code:
                        scored.set_exception(_error(CODES[result.code], result.cause))
                    else:
                        scored.set_result(result.scores)
        except TimeoutError:
            cause = f"it made no progress for {self._seconds:g} s (timeouts.teacher)"
            failure = _error(grpc.StatusCode.DEADLINE_EXCEEDED, cause)
            if clock() - self._heard_at >= self._seconds:  # No replica answers, so the queue has waited too.
                batch += self._waiting
                self._waiting.clear()
        except Exception as error:
            failure = error
        finally:
            call.cancel()
        for _, scored in batch:
            if not scored.done():
                scored.set_exception(failure)


def was_taken(error: grpc.aio.AioRpcError) -> bool:
    """Whether a teacher had the samples of a call that failed, or kept them waiting past the deadline."""
    return TAKEN in tuple(error.initial_metadata() or ())


def _error(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(TAKEN), grpc.aio.Metadata(), details)
