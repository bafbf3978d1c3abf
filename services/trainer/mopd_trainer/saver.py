"""Decides when a checkpoint appears, and sees to what follows one: pruning, the summary, the mirror and the export.

A checkpoint is written in the background. Every rank calls these.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mopd.base.run_folder import RunFolder, read_document
from mopd.base.system import release_memory
from mopd.config import TrainingConfig
from mopd.reports.run import import_ahead
from mopd.runs.export import Live
from mopd.runs.mirror import Mirror
from mopd.runs.run_export import write_export
from mopd_trainer.checkpoints import Checkpoints
from mopd_trainer.learning.learner import Learner
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from mopd_trainer.records.record import Record
from mopd_trainer.setbacks import Setbacks


@dataclass(kw_only=True)
class Saver:
    training: TrainingConfig
    folder: RunFolder
    ranks: Ranks
    learner: Learner
    checkpoints: Checkpoints
    record: Record
    mirror: Mirror
    trusts_remote_code: bool
    model_card: Callable[[Mapping[str, Any], int, Mapping[str, Any], str], str]
    setbacks: Setbacks | None  # Only rank 0 has them.

    def __post_init__(self) -> None:
        self._history = self.record.history
        self._saved = self._history.update
        self._held: History | None = None  # as it was at the version whose checkpoint waits for its scores

    def begin(self) -> None:
        """Starts to write the current version's tensors. `save` must follow before the next update."""
        self.settle()
        with self.record.timing("checkpoint"):
            self.checkpoints.begin(self._history.update)
            if self._history.update == self.record.last_update:
                self.learner.optimizer.zero_grad()  # The export takes the gradients' room.
                release_memory()
                if self.ranks.leads:
                    import_ahead()

    def save(self, awaits_scores: bool = False) -> None:
        """Saves the current version with the history so far. If it `awaits_scores`, it appears only on `release`."""
        if self._saved != self._history.update:
            self.begin()
            self._saved, self._held = self._history.update, deepcopy(self._history)
            if not awaits_scores:
                self.release()

    def release(self) -> None:
        """Completes any checkpoint that waits, with the scores that have arrived by now."""
        if held := self._held:
            self._held = None
            history = replace(held, evaluations=self._history.evaluations, teachers=self._history.teachers)
            with self.record.timing("checkpoint"):
                self.checkpoints.save(history, self._card(held.update) if self.ranks.leads else "", in_background=True)

    def settle(self) -> None:
        """Returns once every version that was saved has its checkpoint."""
        self.release()
        if self.checkpoints.is_pending():
            self._follow_up()

    def poll(self) -> None:
        """Sees to a checkpoint that has appeared meanwhile."""
        if self.checkpoints.is_pending(only_if_ended=True):
            self._follow_up()

    def wait_for_tensors(self) -> None:
        """Returns once the weights and the optimiser may change."""
        if self.checkpoints.is_reading:
            with self.record.timing("checkpoint"):
                self.checkpoints.wait_for_tensors()

    def export(self, prepare: Callable[[], None]) -> None:
        """A rank that holds the whole model exports it while the last checkpoint is written. Others read that."""
        student, live = self.learner.student, None
        if self.ranks.count == 1 and not student.adapter:
            live = Live(student.state(), student.describe, self.settle)
        else:
            self.settle()
        try:
            with self.record.timing("export"):
                prepare()
                self.ranks.lead(lambda: self._write_export(live))
        finally:
            self.settle()
        self._prune()

    def _follow_up(self) -> None:
        with self.record.timing("checkpoint"):
            self.checkpoints.settle()
            self._prune(self._protected())
        self.record.summarise("running")
        if self.ranks.leads:
            self.mirror.start()

    def _prune(self, protected: Sequence[int] = ()) -> None:
        best = self._history.best(self.folder.checkpointed_updates())  # A better version may not be saved yet.
        self.checkpoints.prune(best, self.mirror.sending, protected)

    def _protected(self) -> list[int]:
        record = self.record
        return [record.exported, *self.setbacks.protected(record.health.sound_until)] if self.setbacks else []

    def _write_export(self, live: Live | None) -> None:
        update, dtype, trusts = self._history.update, self.training.export_dtype, self.trusts_remote_code
        card = self._card(update)  # The checkpoint's own lacks the last scores if it was saved on a stop.
        for warning in write_export(self.folder, update, dtype, trusts, card, is_verified=True, live=live):
            self.record.warn(warning, f"{warning}.")

    def _card(self, update: int) -> str:
        manifest = read_document(self.folder.manifest)
        return self.model_card(manifest, update, self._history.scores(), self.record.verdict()["text"])
