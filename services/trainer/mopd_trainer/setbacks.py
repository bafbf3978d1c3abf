"""Under `strategy: auto`, takes a run that diverges back to its last good checkpoint, with a lower learning rate."""

from typing import Any

from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.runs.manifest import add_to_manifest
from mopd_trainer.weights.checkpoints import remove_checkpoint

MOST = 3
RATE_FACTOR = 3  # Each setback divides the learning rate by this.


def recorded(config: RunConfig) -> list[dict[str, Any]]:
    return list(read_document(RunFolder(config.output).manifest).get("setbacks", []))


def lowered(config: RunConfig, setbacks: list[dict[str, Any]]) -> RunConfig:
    rate = setbacks[-1]["learning_rate"] if setbacks else config.training.learning_rate
    return config.model_copy(update={"training": config.training.model_copy(update={"learning_rate": rate})})


def describe(setback: dict[str, Any]) -> str:
    return (
        f"at update {setback['at']}, {setback['cause']}. The run went back to update {setback['to']}, "
        f"and lowered its learning rate to {setback['learning_rate']:.2g}."
    )


class Setbacks:
    """Only rank 0 has one. `config` has the learning rate that is in use."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._folder = config, RunFolder(config.output)
        self.past = recorded(config) if config.is_auto else []
        self.is_possible = config.is_auto and len(self.past) < MOST

    def protected(self, sound_until: int) -> list[int]:
        """The checkpoints to keep: the last good one, and the next, which may yet prove to be good."""
        saved = self._folder.saved_updates() if self.is_possible else []
        return [n for n in saved if n <= sound_until][-1:] + [n for n in saved if n > sound_until][:1]

    def go_back(self, update: int, cause: str, sound_until: int) -> str | None:
        """Leaves the run's folder as the next start of the trainer needs it. Returns None if the run cannot go back."""
        if not (good := [n for n in self.protected(sound_until) if n <= sound_until]):
            return None
        for later in reversed([n for n in self._folder.checkpointed_updates() if n > good[0]]):
            remove_checkpoint(self._folder.checkpoint(later))
        rate = self._config.training.learning_rate / RATE_FACTOR
        setback = {"at": update, "to": good[0], "cause": cause, "learning_rate": rate}
        add_to_manifest(self._folder, setbacks=[*self.past, setback])
        log.warning("going_back", **setback)
        return describe(setback)
