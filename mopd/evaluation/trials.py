"""Measures a model on the run's own rollout replicas, before the run opens.

Each model gets an incarnation of its own, which has no prompts. So the replicas find it as they find any weights,
however many they are and whenever they start, and the run's own opening ends it.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from mopd.base import turns
from mopd.base.arrays import Array
from mopd.base.errors import RunError
from mopd.base.run_folder import RunFolder, read_if_whole
from mopd.config import TimeoutsConfig
from mopd.config.resolved import ResolvedConfig
from mopd.config.start import START, Start
from mopd.engines import backend_of
from mopd.models.stored.mergeable import may_change_tensors
from mopd.rpc.clients.buffer import BufferClient
from mopd.rpc.clients.rollout import RolloutClient
from mopd.runs.incarnations import count_incarnation
from mopd.runs.stored_models import described_student, described_teachers
from mopd.samples.sample import FLOAT, INT, Sample
from mopd.samples.wire import pack, pack_prompt, unpack
from mopd.v1.buffer_pb2 import OpenRequest, Weights
from mopd.v1.generation_pb2 import Answer, Questions

T = TypeVar("T")

REOPEN_SECONDS = 5.0  # A buffer that has lost the trial gets it again after this long.


@dataclass(frozen=True)
class Trial:
    """One model on the replicas."""

    rollout: RolloutClient
    weights: Weights

    async def ask(self, questions: Questions) -> list[Answer]:
        return await self.rollout.generate(questions, self.weights)

    async def read(self, sample: Sample) -> Array:
        """The log-probability of each token of a response that the model did not write."""
        prompt, response = pack_prompt(sample.prompt), pack(sample.response, INT)
        return unpack(await self.rollout.read(prompt, response, self.weights), FLOAT)


@dataclass(frozen=True)
class Trials:
    run: RunFolder
    buffer_address: str | None
    rollout_address: str | None
    timeouts: TimeoutsConfig
    settings: Mapping[str, Any]  # those that mopd has chosen so far

    @classmethod
    def of(cls, config: ResolvedConfig) -> Self:
        run, settings = RunFolder(config.output), config.choices.settings
        return cls(run, config.buffer.address, config.rollout.address, config.timeouts, settings)

    def measure(self, merge: Path | None, work: Callable[[Trial], Coroutine[Any, Any, T]]) -> T:
        """Does the work on a merge within the run's `start/`, or else on `student.model`."""
        return asyncio.run(self._measure(merge, work))

    async def _measure(self, merge: Path | None, work: Callable[[Trial], Coroutine[Any, Any, T]]) -> T:
        opening, buffer = self._opening(merge), BufferClient(self.buffer_address, self.timeouts)
        await buffer.open(opening)
        task = asyncio.create_task(work(Trial(RolloutClient(self.rollout_address, self.timeouts), opening.weights)))
        seconds = self.timeouts.startup + self.timeouts.evaluation
        try:
            async with turns.timeout(seconds):
                while not (await asyncio.wait([task], timeout=REOPEN_SECONDS))[0]:
                    await buffer.open(opening)
        except TimeoutError as error:
            waited = f"waited {seconds:g} s (timeouts.startup and timeouts.evaluation)"
            raise RunError(f"{waited} for rollout to measure {merge or 'student.model'}") from error
        return task.result()

    def _opening(self, merge: Path | None) -> OpenRequest:
        update = max(self.run.saved_updates(), default=0)
        remembered = read_if_whole(self.run.checkpoint(update) / "history.json").get("incarnation", {})
        state = count_incarnation(self.run.incarnation, remembered, update)
        start = Start(str(merge.relative_to(self.run.start)) if merge else "", state["run_id"])
        return OpenRequest(
            run_id=state["run_id"],
            weights=Weights(incarnation=state["incarnation"]),
            updates=1,
            payload_bytes=1,
            settings=json.dumps({**self.settings, START: asdict(start)}),
        )


def keeps_its_merge(config: ResolvedConfig, for_pods: bool = False) -> bool:
    """Whether rollout's server must be started on the merge and can hold nothing else, which rules out other trials."""
    backend = backend_of(config.rollout.engine)
    if not (config.student.merge and config.needs_rollout and backend.is_attached(for_pods)):
        return False
    student, teachers = described_student(config.student), described_teachers(config.merged_teachers)
    return not backend.changes_base(student, bool(student.lora)) or may_change_tensors(student, teachers.values())
