"""mopd's own services, with engines and training passes that only wait as long as GPUs would. See `scale.py`."""

import asyncio
import heapq
import itertools
import os
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import mopd_rollout.server
import mopd_teacher.loading
from mopd.base.arrays import Array
from mopd.base.logs import log
from mopd.engines import Generation, Query, Request
from mopd.engines.base import check_query
from mopd.models.parking import Parking
from mopd_trainer.learning.collate import collate
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.weighting import Weighted

# Tokens a second for each GPU, and for one response.
GENERATED, SCORED, TRAINED, ONE_RESPONSE = 4000, 30_000, 8000, 120
MEDIAN, SIGMA, LONGEST = 4000, 0.8, 16_384
STAGGER_SECONDS = 400
# For models that take turns: Qwen3-8B in bf16, its adapter of rank 16 in float32, and the bytes copied in a second.
MODEL_BYTES, ADAPTER_BYTES, COPIED = 2 * 8_190_735_360, 4 * 43_646_976, 25e9
VOCABULARY, CANDIDATES = 70_000, 16  # An id then takes three bytes, as one of Qwen's does.

_random = np.random.default_rng(0)
IDS = _random.integers(2, VOCABULARY, (2 * LONGEST, CANDIDATES), dtype=np.int32)
SCORES = -_random.random((2 * LONGEST, CANDIDATES), np.float32)


class Resident:
    """An engine's weights. Only an adapter changes, so nothing else is copied back to the host."""

    def __init__(self, speed: float, adapter_bytes: int = 0) -> None:
        self._rate_of_copies, self._adapter_bytes, self._is_resident = COPIED * speed, adapter_bytes, True

    async def release(self) -> None:
        was_resident, self._is_resident = self._is_resident, False
        await asyncio.sleep(was_resident * self._adapter_bytes / self._rate_of_copies)

    async def resume(self) -> None:
        await asyncio.sleep((not self._is_resident) * (MODEL_BYTES + self._adapter_bytes) / self._rate_of_copies)
        self._is_resident = True


class Generator(Resident):
    """All running responses advance at one rate, so a response ends when the common count of steps reaches its own."""

    context = 2 * LONGEST

    def __init__(self, gpus: float, speed: float, all_longest: bool, median: int) -> None:
        super().__init__(speed, ADAPTER_BYTES)
        self._gpus, self._speed, self._all_longest, self._median = gpus, speed, all_longest, median
        self._steps, self._counted_at = 0.0, time.monotonic()
        self._ends: list[tuple[float, int, asyncio.Future[None]]] = []
        self._loads: list[tuple[float, int]] = []  # the step at which each version was loaded
        self._numbers, self._changed = itertools.count(), asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._ends)

    @property
    def progress(self) -> int:
        return int(self._advance())

    async def run(self) -> None:
        while True:
            self._changed.clear()
            while self._ends and self._ends[0][0] <= self._advance() + 1e-6:
                if not (ended := heapq.heappop(self._ends)[2]).done():
                    ended.set_result(None)
            with suppress(TimeoutError):
                seconds = (self._ends[0][0] - self._advance()) / self._rate() if self._ends else None
                await asyncio.wait_for(self._changed.wait(), seconds)

    async def generate(self, request: Request) -> Generation:
        random = np.random.default_rng(request.seed)
        if self._all_longest:  # They would all end in one instant, and two cores cannot do 24 replicas' work in one.
            await asyncio.sleep(random.uniform(0, STAGGER_SECONDS) / self._speed)
        start = self._advance()
        drawn = LONGEST if self._all_longest else int(random.lognormal(np.log(self._median), SIGMA)) + 1
        length, ended = min(drawn, request.max_tokens), asyncio.get_running_loop().create_future()
        heapq.heappush(self._ends, (start + length, next(self._numbers), ended))
        self._changed.set()
        try:
            await ended
        finally:
            log.info("simulated_generation", tokens=min(length, round(self._advance() - start)))
            if ended.cancelled():
                self._ends[:] = sorted(end for end in self._ends if end[2] is not ended)
        assert self._is_resident
        steps, versions = np.array(self._loads).T
        versions = versions[steps.searchsorted(start + np.arange(length), "right") - 1].astype(np.int32)
        rows = slice(first := int(random.integers(LONGEST)), first + length)
        ids, scores = IDS[rows].copy(), SCORES[rows].copy()
        return Generation(ids[:, 0].copy(), scores[:, 0].copy(), versions, ids, scores, truncated=drawn > length)

    async def load(self, folder: Path, version: int, drain: bool = False) -> None:
        self._loads.append((self._advance(), version))

    def _rate(self) -> float:
        return self._speed * min(ONE_RESPONSE, GENERATED * self._gpus / len(self._ends)) if self._ends else 0.0

    def _advance(self) -> float:
        now = time.monotonic()
        self._steps, self._counted_at = self._steps + self._rate() * (now - self._counted_at), now
        return self._steps


class Scorer(Resident):
    """Scores one sample at a time, in the order in which they came."""

    context, busy, served_model = 2 * LONGEST, False, ""

    def __init__(self, tokenizer: Any, gpus: float, speed: float) -> None:
        super().__init__(speed)
        self._tokenizer, self._rate, self._free_at, self.progress = tokenizer, SCORED * gpus * speed, 0.0, 0

    async def run(self) -> None:
        await asyncio.Future()

    async def score(self, query: Query) -> tuple[Array, Array, Array]:
        check_query(query, self._tokenizer, self.context)
        now, length = time.monotonic(), len(query.response)
        self._free_at = max(self._free_at, now) + (len(query.prompt) + length) / self._rate
        await asyncio.sleep(self._free_at - now)
        assert self._is_resident
        self.progress += 1
        return SCORES[:length, 0].copy(), SCORES[:length].copy(), query.candidates


def serve(
    role: str, arguments: list[str], gpus: float, speed: float, all_longest: bool, median: int, environment: Any
) -> None:
    """Runs `python -m mopd_<role>` in this process, which stands for so many GPUs."""

    async def create_engine(config: Any, served: Any, timeouts: Any) -> Any:
        if role == "teacher":
            return Scorer(served.tokenizer, gpus, speed)
        return Generator(gpus, speed, all_longest, median)

    def make_pass(self: Learner, batch: list[Weighted], work: object, sums: dict[str, Any]) -> None:
        if batch[0].token_weight:  # A rank that has run out of samples makes a pass of no weight.
            collate(batch, self.student.model.device)  # It reads every array that a real pass would.
            time.sleep(seconds := sum(item.sample.length for item in batch) / (TRAINED * gpus * speed))
            log.info("simulated_pass", update=int(batch[0].sample.id.split("-")[1]), seconds=seconds)

    def taking(size: int, move: Callable[..., None]) -> Any:
        def slowed(*arguments: Any) -> None:
            move(*arguments)
            time.sleep(size / (COPIED * speed))

        return slowed

    trained = 3 * ADAPTER_BYTES  # with Adam's two moments
    Parking.park = taking(trained, Parking.park)  # type: ignore[method-assign]
    Parking.fetch = taking(MODEL_BYTES + trained, Parking.fetch)  # type: ignore[method-assign]
    mopd_rollout.server.create_engine = mopd_teacher.loading.create_engine = create_engine
    Learner._pass = make_pass  # type: ignore[method-assign]
    os.environ.update(environment)
    sys.argv = [role, *arguments]
    runpy.run_module(f"mopd_{role}", run_name="__main__")
