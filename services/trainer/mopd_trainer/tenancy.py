"""The trainer's turns on the devices, under `placement: turns`. Every rank calls these."""

import threading
import time
from collections import defaultdict

from mopd.base.errors import Interrupted, RunError
from mopd.base.turns import POLL_SECONDS, Turn
from mopd_trainer.checkpoints import Checkpoints
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.residence import Residence
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.record import Record


def wait_for_turn(turn: Turn, ranks: Ranks, stop: threading.Event) -> None:
    """The ranks meet meanwhile, so the watchdog sees progress, and a signal or a deadline stops all of them."""
    with turn.timing("wait"):
        while True:
            try:
                holds, cause = turn.try_take(), ""
            except RunError as error:
                holds, cause = False, str(error)
            holding, stopped, causes = zip(*ranks.gather([holds, stop.is_set(), cause]), strict=True)
            if all(holding):
                return
            if any(causes):
                raise RunError(max(causes))
            if any(stopped):
                raise Interrupted("stopped by a signal")
            time.sleep(POLL_SECONDS)


class Tenancy:
    """It begins in the turn in which the learner was built. With no `turn`, it does nothing."""

    def __init__(
        self, turn: Turn | None, learner: Learner, checkpoints: Checkpoints, record: Record, stop: threading.Event
    ) -> None:
        self._turn, self._learner, self._checkpoints = turn, learner, checkpoints
        self._record, self._stop, self._ranks = record, stop, learner.student.mesh.ranks
        self._is_away, self.takes_turns = False, turn is not None
        if turn:
            self._residence, self._spent = Residence(learner), turn.spent()

    def take(self) -> None:
        """Call it before any use of the weights, other than a checkpoint."""
        if self._turn and self._is_away:
            with self._record.timing("turn"):
                wait_for_turn(self._turn, self._ranks, self._stop)
                with self._turn.timing("copy"):
                    self._residence.resume()
            self._is_away, self._checkpoints.parked = False, None

    def give(self) -> None:
        """Call it before waiting for another role."""
        if self._turn and not self._is_away:
            self._learner.before_change()  # A checkpoint or a version may still be reading the tensors.
            with self._record.timing("turn"), self._turn.timing("copy"):
                # A run that is stopped has no time to wait for a turn, so its checkpoint reads the host's copies.
                state = self._checkpoints.state() if self._record.history.update else {}
                self._residence.release()
                self._is_away, self._checkpoints.parked = True, self._residence.on_host(state)
            self._turn.give()

    def figures(self) -> dict[str, dict[str, dict[str, float]]]:
        """For a row of metrics: the seconds since the last row that each role's slowest process waited and copied."""
        if not (self._turn and self._ranks.leads):
            return {}
        before, self._spent = self._spent, self._turn.spent()
        seconds: dict[str, dict[str, float]] = defaultdict(dict)
        for key, total in sorted(self._spent.items()):
            role, _, activity = key
            seconds[role][activity] = max(seconds[role].get(activity, 0.0), round(total - before.get(key, 0.0), 4))
        return {"turn_seconds": dict(seconds)}
