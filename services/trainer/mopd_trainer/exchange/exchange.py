"""Rank 0's parts that call other services, and the evaluation that may be under way while the trainer goes on."""

import asyncio
from collections.abc import Mapping
from functools import partial

from mopd.samples.sample import Sample
from mopd_trainer.exchange.batches import Batches
from mopd_trainer.exchange.publisher import Publisher
from mopd_trainer.records.evaluator import Evaluator


class Exchange:
    """Between `begin_evaluation` and `end_evaluation`, publish nothing, and take batches only with `take_early`."""

    def __init__(self, publisher: Publisher, batches: Batches, evaluator: Evaluator) -> None:
        self.publisher, self.batches, self.evaluator = publisher, batches, evaluator
        self._evaluation: asyncio.Task[None] | None = None

    @property
    def is_evaluating(self) -> bool:
        return bool(self._evaluation and not self._evaluation.done())

    async def begin_evaluation(self, losses: Mapping[Sample, float]) -> None:
        """Of the version that was published last."""
        self._evaluation = asyncio.create_task(self.publisher.holding(partial(self.evaluator.run, losses=losses)))

    async def end_evaluation(self) -> None:
        assert self._evaluation
        await self._evaluation

    async def take(self, update: int) -> list[bytes]:
        self.evaluator.check_teachers()
        return await self.batches.take(update)

    async def take_early(self, update: int) -> list[bytes]:
        """Gives nothing if the evaluation ends first, since the replicas are then better off with the new version."""
        assert self._evaluation
        return await self.batches.take_before(update, self._evaluation)
