"""Which failed calls are made again, and when.

A call that got no answer is repeated for a limited time, and one that a service has answered is not. This is safe
because the calls are idempotent. The two that are not have their own way back: after a failed broadcast a replica reads
the volume, and after a failed write to Redis the buffer reads the ledger again.

Nothing here asks for a channel's state. Behind a proxy a channel is always ready, so only a call can find a service.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from mopd.base import turns
from mopd.base.errors import RunError
from mopd.base.logs import log

T = TypeVar("T")

# The statuses of a call that got no answer. A server that shuts down cancels its calls, and when one dies behind a
# proxy, the proxy resets its streams, which gRPC reports as INTERNAL. No service gives INTERNAL as an answer.
UNANSWERED = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
)
# A trailer of a call that a service had no room for. Its status alone is also that of a message that is too large.
BUSY = ("mopd-busy", "1")


class AwayError(Exception):
    """A peer that is not a gRPC service failed in a way that may pass."""


def may_pass(error: Exception) -> bool:
    """Whether the same call may succeed later."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return isinstance(error, AwayError)
    if error.code() == grpc.StatusCode.UNKNOWN:  # The stream ended with no status, unless the handler raised.
        return not (error.details() or "").startswith("Unexpected <class")
    return error.code() in UNANSWERED or BUSY in tuple(error.trailing_metadata() or ())


def explain(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.aio.AioRpcError) else str(error)


async def persist(call: Callable[[], Awaitable[T]], peer: str, seconds: float) -> T:
    """Repeats an idempotent call until it is answered, or `peer` has been failing for `seconds`."""
    retries = Retries(seconds)
    while True:
        try:
            return await call()
        except Exception as error:
            if not may_pass(error):
                raise
            if retries.attempt == 1:
                log.info("waiting", peer=peer, cause=explain(error))
            if not await retries.wait():
                raise RunError(f"waited {seconds:g} s for {peer}: {explain(error)}") from error


class Retries:
    """Its `seconds` count from the first failure, which may have come late in a long call."""

    def __init__(self, seconds: float = math.inf, pause: float = 0.05, longest: float = 0.5) -> None:
        self._seconds, self._pause, self._longest = seconds, pause, longest
        self._deadline = math.inf
        self.attempt = 1

    async def wait(self) -> bool:
        """Pauses after a failure, twice as long as the last time. Returns False at once if the time is up."""
        self._deadline = min(self._deadline, turns.clock() + self._seconds)
        if turns.clock() >= self._deadline:
            return False
        await asyncio.sleep(self._pause * random.uniform(0.75, 1.25))  # Jitter keeps callers from returning together.
        self._pause = min(2 * self._pause, self._longest)
        self.attempt += 1
        return True
