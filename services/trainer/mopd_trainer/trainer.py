"""The steps of the loop, each timed as a phase. Calls to other services are rank 0's, and the others wait for it."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict

from mopd.base.errors import MopdError, RunError, SetbackError
from mopd.base.logs import log, sample_fields
from mopd.base.run_folder import RunFolder
from mopd.config import TrainingConfig
from mopd.runs.watching import ModelWatch
from mopd.samples.encoding import unpack_group
from mopd.samples.sample import Outlines, Sample
from mopd.v1.buffer_pb2 import Progress
from mopd_trainer import sft_rows
from mopd_trainer.exchange.exchange import Exchange
from mopd_trainer.learning.learner import DivergedError, Learner
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.examples import write_examples, write_rollouts
from mopd_trainer.records.metrics import describe_update
from mopd_trainer.records.record import Record
from mopd_trainer.saver import Saver
from mopd_trainer.tenancy import Tenancy

# Rank 0 awaits the work, and every rank gets its result.
Follow = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Sequence[bytes]]


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Outlines]
    progress: Progress  # once it is trained


@dataclass(kw_only=True)
class Trainer:
    training: TrainingConfig
    folder: RunFolder
    ranks: Ranks
    follow: Follow
    learner: Learner
    saver: Saver
    tenancy: Tenancy
    record: Record
    sft: sft_rows.SftRows | None  # where batches come from, unless the student samples them
    replies: Sequence[Sample]  # held out, for SFT's loss
    evaluates: bool
    may_stop: bool  # at an evaluation which shows that the teachers are reached
    keeps_rollouts: bool
    # Only rank 0 has these.
    models: ModelWatch | None
    exchange: Exchange | None

    def __post_init__(self) -> None:
        self._student, self._history = self.learner.student, self.record.history
        self._published = -1
        self._evaluating: int | None = None  # the version that the replicas must hold until its evaluation ends
        self._evaluated = {evaluation["version"] for evaluation in self._history.evaluations}
        self.learner.before_change = self._before_change

    @property
    def update(self) -> int:
        """The last finished update, which is also the version of the weights."""
        return self._history.update

    def may_be_best(self) -> bool:
        """A version whose evaluation is under way may be. Only rank 0 has the scores."""
        return self._evaluating is not None or bool(self.ranks.gather(self._history.best() == self.update)[0])

    def take(self, update: int) -> Batch:
        if not self.sft:
            self.tenancy.give()
        if self._evaluating is not None:
            with self.record.timing("wait"):
                if batch := self._take_early(update, update - 1 - self._evaluating):
                    return batch
            self._end_evaluation()
        with self.record.timing("wait"):
            if self.sft:
                return Batch(*self.sft.take(self._history))
            return self._unpack(self._lead(lambda exchange: exchange.take(update)))

    def learn(self, update: int, batch: Batch) -> None:
        self._check_models()
        self.saver.poll()
        self.tenancy.take()
        try:
            with self.record.timing("train"):
                step = self.learner.step(update, batch.groups)
        except DivergedError:
            self.saver.go_back(update, "the run has diverged: its weights are no longer finite")
            raise
        if self.sft:
            self._history.ledger = sft_rows.ledger(batch.progress)
        elif self.ranks.leads:
            self._write_samples(update, batch.groups)
        self.record.note_fast_paths(group[0].fast_paths for group in batch.groups)
        row = describe_update(update, batch.groups if self.ranks.leads else [], step)  # Only rank 0 writes it.
        self.record.add(row | self.tenancy.figures(), MessageToDict(batch.progress))
        self.saver.go_back(update, self.record.health.ruin if self.ranks.leads else None)
        self.saver.poll()

    def publish(self, to_evaluate: bool = False) -> None:
        """Hands the current version to the rollout replicas. In SFT they need it only to evaluate it.

        It does nothing during an evaluation, whose end publishes the version of that time.
        """
        if (to_evaluate or not self.sft) and self._published != self.update and self._evaluating is None:
            self.tenancy.take()
            with self.record.timing("publish"):
                # Whichever way rank 0 copies the weights, a snapshot makes the other ranks' part of the gathering.
                sender = self.exchange and self.exchange.publisher.sender
                snapshot = sender.capture(self.update) if sender else self._student.snapshot()
                progress = ParseDict(self._history.progress, Progress())
                self._lead(lambda exchange: exchange.publisher.publish(self.update, progress, snapshot))
            self._published = self.update

    def evaluate(self) -> None:
        """Where evaluation overlaps training, it waits only for one that may be the run's last."""
        if self.evaluates and self.update not in self._evaluated:
            self._end_evaluation()
            self.publish(to_evaluate=True)
            with self.record.timing("evaluate"):
                losses = self._losses() if self.replies else {}
                self._lead(lambda exchange: exchange.begin_evaluation(losses))
            self._evaluating, overlaps = self.update, self.training.overlap_evaluation
            may_be_last = self.update == self.record.last_update or (self.may_stop and self.update > 0)
            overlaps = self.ranks.device.type == "cuda" if overlaps is None else overlaps
            if may_be_last or self.tenancy.takes_turns or not overlaps:
                self._end_evaluation()

    def stop_if_reached(self) -> None:
        """Call it once the current version is evaluated, so that the weights that are exported are those measured."""
        if self.may_stop and 0 < self.update < self.training.updates:
            found = self.ranks.gather(self.record.find_reached() if self.ranks.leads else None)[0]
            if found:
                self._lead(lambda exchange: exchange.publisher.end())
                self.record.end_early(found)

    def begin_checkpoint(self) -> None:
        """Starts to write the current version's tensors. `checkpoint` must follow before the next update."""
        self._end_evaluation()
        if not self.sft:
            self.tenancy.give()  # Or the next role would wait for the disk.
        self.saver.begin()

    def checkpoint(self) -> None:
        """A version that is being evaluated gets its checkpoint when that ends, so that it has its own scores."""
        self.saver.save(awaits_scores=self._evaluating is not None)

    def stop(self, error: MopdError) -> None:
        """Keeps the updates made so far, unless the last one spoilt the weights or a checkpoint is what failed.

        A run that is ahead of an evaluation keeps the evaluated version instead, or its scores would be lost.
        """
        if not (isinstance(error, DivergedError | SetbackError) or self.record.phase == "checkpoint" or self._is_ahead):
            self.saver.save()
        self.saver.settle()

    def conclude(self) -> None:
        """Looks at the finished run as a whole."""
        health = self.record.health if self.ranks.leads else None
        self.saver.go_back(self.update, (health.ruin or health.conclude(self._history.evaluations)) if health else None)
        if cause := self.ranks.gather(health and health.signal.emptiness())[0]:
            raise RunError(f"the run learnt nothing, so no model was written: {cause}")

    def export(self) -> None:
        def prepare() -> None:
            self._flush()  # The last announcement completes the ledger.
            self._check_models()

        self.saver.export(prepare)

    @property
    def _is_ahead(self) -> bool:
        """Whether an earlier version's evaluation has not ended."""
        return self._evaluating not in (None, self.update)

    def _losses(self) -> dict[Sample, float]:
        self.tenancy.take()
        return dict(zip(self.replies, self.learner.losses(self.replies), strict=True))

    def _take_early(self, update: int, lag: int) -> Batch | None:
        """The batch, if it can be trained on before the evaluation ends. `lag` counts from the evaluated version."""
        if self.sft:
            is_evaluating = self.ranks.gather(self.exchange and self.exchange.is_evaluating)[0]
            return Batch(*self.sft.take(self._history)) if is_evaluating else None
        parts = self._lead(lambda exchange: exchange.take_early(update)) if lag <= self.training.max_lag else ()
        return self._unpack(parts) if parts else None

    def _unpack(self, parts: Sequence[bytes]) -> Batch:
        return Batch([unpack_group(part, self.folder.payloads) for part in parts[1:]], Progress.FromString(parts[0]))

    def _end_evaluation(self) -> None:
        if (version := self._evaluating) is not None:
            self.tenancy.give()
            with self.record.timing("evaluate"):
                self._lead(Exchange.end_evaluation)
            self._evaluating = None
            self.publish()
            self.saver.release()
            self.record.evaluated(version)

    def _before_change(self) -> None:
        if self._student.lends:
            self._flush()
        self.saver.wait_for_tensors()

    def _write_samples(self, update: int, groups: Sequence[Outlines]) -> None:
        for sample in (sample for group in groups for sample in group):
            log.debug("trained", **sample_fields(sample.id, sample.domain))
        if self.keeps_rollouts:
            write_rollouts(self.folder.samples / f"rollouts-{update:06d}.jsonl", groups, self._student.tokenizer)
        every = self.training.eval_every * self.may_stop  # The report shows the last update's, whichever that is.
        if update in (1, self.training.updates) or (every and update % every == 0):
            write_examples(self.folder.samples / f"update-{update:06d}.jsonl", groups, self._student.tokenizer)

    def _check_models(self) -> None:
        self.ranks.lead(lambda: self.models.check() if self.models else None)

    def _flush(self) -> None:
        if self.evaluates or not self.sft:
            self._lead(lambda exchange: exchange.publisher.flush())

    def _lead(self, work: Callable[[Exchange], Coroutine[Any, Any, Any]]) -> Sequence[bytes]:
        def start() -> Coroutine[Any, Any, Any]:
            assert self.exchange
            return work(self.exchange)

        return self.follow(start)
