"""Decides when a checkpoint appears, and sees to what follows one: pruning, the summary, the mirror and the export.

A checkpoint is written in the background, and a run that diverges goes back to one. Every rank calls these.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mopd.base.errors import RunError, SetbackError
from mopd.base.run_folder import RunFolder, read_document
from mopd.base.system import release_memory
from mopd.reports.run import import_ahead
from mopd.runs.export import Live
from mopd.runs.mirror import Mirror
from mopd.runs.run_export import write_export
from mopd_trainer.checkpoints import Checkpoints
from mopd_trainer.learning.learner import DivergedError, Learner
from mopd_trainer.records.history import History
from mopd_trainer.records.record import Record
from mopd_trainer.setbacks import Setbacks


@dataclass(kw_only=True)
class Saver:
    folder: RunFolder
    learner: Learner
    checkpoints: Checkpoints
    record: Record
    mirror: Mirror
    export_dtype: str
    trusts_remote_code: bool
    shutdown_seconds: float
    model_card: Callable[[Mapping[str, Any], int, Mapping[str, Any], str], str]
    setbacks: Setbacks | None  # Only rank 0 has them.

    def __post_init__(self) -> None:
        self._history, self._ranks = self.record.history, self.learner.student.mesh.ranks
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
                if self._ranks.leads:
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
                self.checkpoints.save(history, self._card(held.update) if self._ranks.leads else "")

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
        if self._ranks.count == 1 and not student.adapter:
            live = Live(student.state(), student.describe, self.settle)
        else:
            self.settle()
        try:
            with self.record.timing("export"):
                prepare()
                self._ranks.lead(lambda: self._write_export(live))
        finally:
            self.settle()
        self._prune()

    def go_back(self, update: int, cause: str | None) -> None:
        """`cause` says how the run has diverged, if it has. Only rank 0's counts."""

        def set_back() -> list[bytes]:
            if not (cause and self.setbacks):
                return []
            sound_until = max(self.record.health.sound_until, self.record.exported)
            tries_again, told = self.setbacks.go_back(update, cause, sound_until)
            if tries_again:
                with suppress(RunError):  # It is tried again with the next checkpoint.
                    self.mirror.finish(self.shutdown_seconds)
            else:
                warning = f"at update {update}, {cause}. {self.record.health.cure()}"
                self.record.warn("diverged", warning)
                told = f"{warning} {told}"
            return [told.encode(), b"again" * tries_again]

        if not self._ranks.gather(bool(cause))[0]:
            return
        self.settle()  # Or a checkpoint of the diverged run could appear after the others are gone.
        if told := self._ranks.lead(set_back):
            if told[1]:
                raise SetbackError(f"{told[0].decode()} Start the trainer again to go on from there")
            raise DivergedError(told[0].decode())

    def _follow_up(self) -> None:
        with self.record.timing("checkpoint"):
            self.checkpoints.settle()
            self._prune(self._protected())
        self.record.summarise("running")
        if self._ranks.leads:
            self.mirror.start()

    def _prune(self, protected: Sequence[int] = ()) -> None:
        best = self._history.best(self.folder.checkpointed_updates())  # A better version may not be saved yet.
        self.checkpoints.prune(best, self.mirror.sending, protected)

    def _protected(self) -> list[int]:
        record = self.record
        return [record.exported, *self.setbacks.protected(record.health.sound_until)] if self.setbacks else []

    def _write_export(self, live: Live | None) -> None:
        update, dtype, trusts = self._history.update, self.export_dtype, self.trusts_remote_code
        card = self._card(update)  # The checkpoint's own lacks the last scores if it was saved on a stop.
        for warning in write_export(self.folder, update, dtype, trusts, card, live):
            self.record.warn(warning, f"{warning}.")

    def _card(self, update: int) -> str:
        manifest = read_document(self.folder.manifest)
        return self.model_card(manifest, update, self._history.scores(), self.record.verdict()["text"])
