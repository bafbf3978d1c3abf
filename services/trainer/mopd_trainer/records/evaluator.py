"""Evaluates one fixed version through the rollout replicas, and the teachers once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from mopd.base import turns
from mopd.base.errors import RunError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, to_json, write_text
from mopd.config import TimeoutsConfig
from mopd.evaluation.asking import Ask, evaluate
from mopd.evaluation.estimates import token_mean
from mopd.evaluation.frozen import FrozenModels
from mopd.evaluation.held_out import HeldOut
from mopd.evaluation.held_out_kl import HeldOutKl
from mopd.evaluation.rambling import evaluate_untrained
from mopd.rpc.channels import together
from mopd.rpc.clients.rollout import RolloutClient
from mopd.rpc.clients.teacher import TeacherClient
from mopd.samples.sample import Sample
from mopd.v1.buffer_pb2 import Weights
from mopd_trainer.records.history import History


class Evaluator:
    def __init__(
        self,
        sets: Mapping[str, HeldOut],
        rollout: RolloutClient,
        teachers: Mapping[str, TeacherClient],
        distances: Mapping[str, HeldOutKl],
        history: History,
        folder: RunFolder,
        timeouts: TimeoutsConfig,
        check_models: Callable[[], None],
        frozen: FrozenModels,
        start_rambles: bool,
        in_turn: int = 0,
    ) -> None:
        """`teachers` and `distances` are by domain. `check_models` raises if the scores may be another model's.

        `in_turn` is how many of the teachers' evaluations come one after another, each with a time limit of its own.
        """
        self._sets, self._rollout, self._teachers, self._distances = sets, rollout, teachers, distances
        self._history, self._folder, self._timeouts, self._check_models = history, folder, timeouts, check_models
        self._frozen, self._start_rambles, self._answers = frozen, start_rambles, frozen.trained()
        self._in_turn = in_turn
        self._scoring_teachers: asyncio.Task[None] | None = None

    async def run(self, weights: Weights, losses: Mapping[Sample, float]) -> None:
        """`losses` are SFT's on the held-out replies, which the trainer's ranks measure themselves.

        The teachers' scores may arrive after that of version 0, so that training does not wait for them. But if they
        take turns, an update's samples would wait behind their answers, and its deadline would run.
        """
        self._scoring_teachers = self._scoring_teachers or asyncio.create_task(self._score_teachers())
        async with self._limit(f"version {weights.version}"):
            figures = await self._student(weights, losses)
        if weights.version or self._in_turn:
            await asyncio.wait([self._scoring_teachers])
        self.check_teachers()
        await asyncio.to_thread(self._check_models)
        self._history.evaluations.append({"version": weights.version, "domains": figures})
        log.info("evaluated", version=weights.version, scores={name: f["score"] for name, f in figures.items()})

    def check_teachers(self) -> None:
        """Raises whatever has ended their evaluation, if it has failed."""
        if self._scoring_teachers and self._scoring_teachers.done():
            self._scoring_teachers.result()

    def keep_export(self) -> None:
        """Call it once the version that was evaluated last has been exported."""
        self._frozen.keep_export(self._answers)

    async def _student(self, weights: Weights, losses: Mapping[Sample, float]) -> dict[str, dict[str, Any]]:
        self._answers = self._frozen.trained() if weights.version else await asyncio.to_thread(self._frozen.start)
        ask = self._answers.around(partial(self._rollout.generate, weights=weights))
        found = await together(self._domain(ask, name, weights.version, losses) for name in self._sets)
        self._write(f"version-{weights.version:06d}", [line for _, lines in found for line in lines])
        return {name: figures for name, (figures, _) in zip(self._sets, found, strict=True)}

    async def _domain(
        self, ask: Ask, name: str, version: int, losses: Mapping[Sample, float]
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Its figures, and its lines in the run's `samples/`."""
        part, rambles = self._sets[name], self._start_rambles and not version
        scoring = asyncio.create_task(
            evaluate_untrained(ask, part) if rambles else evaluate(ask, part.asking, part.rows)
        )
        try:
            sums = {"reverse_kl": await kl.measure(ask, part, scoring)} if (kl := self._distances.get(name)) else {}
            found = await scoring
        finally:
            scoring.cancel()
        seen = {f"seen_by_{who}": count for who, count in part.seen.items()}
        figures = found.figures() | found.statistics() | seen | {"overlong": part.overlong}
        figures |= {"kept": True} if part.is_kept else {}
        lines = list(found.examples(name))
        if replies := {s.id: (loss, s.active_tokens) for s, loss in losses.items() if s.domain == name}:
            sums["loss"] = [replies.get(row.where, (0, 0)) for row in found.rows]
        for figure, by_row in sums.items():
            figures[figure], shares = token_mean(by_row)
            own = [total / tokens if tokens else None for total, tokens in by_row]
            lines = [line | {figure: shares[line["row"]], f"row_{figure}": own[line["row"]]} for line in lines]
        return figures, lines

    async def _score_teachers(self) -> None:
        unknown = {name: client for name, client in self._teachers.items() if name not in self._history.teachers}
        async with self._limit("the teachers"):
            teachers = await self._frozen.score_teachers(unknown, self._sets)
        await asyncio.to_thread(self._check_models)
        self._write("teachers", [line for name, found in teachers.items() for line in found.examples(name)])
        scores = {name: found.figures() | found.statistics() for name, found in teachers.items()}
        self._history.teachers = self._history.teachers | scores  # The main thread may be reading it.

    @asynccontextmanager
    async def _limit(self, whose: str) -> AsyncIterator[None]:
        first = self._timeouts.startup + self._in_turn * self._timeouts.evaluation
        seconds = self._timeouts.evaluation + (0 if self._history.evaluations else first)
        try:
            async with turns.timeout(seconds):
                yield
        except TimeoutError as error:
            raise RunError(f"waited {seconds:g} s (timeouts.evaluation) for the evaluation of {whose}") from error

    def _write(self, title: str, lines: list[dict[str, Any]]) -> None:
        if lines:
            write_text(self._folder.samples / f"{title}.jsonl", "".join(map(to_json, lines)))
