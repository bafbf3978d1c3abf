"""The Python API: `mopd.train`, `mopd.evaluate` and `mopd.open_run`.

`train_config` and `evaluate_config` do the work, and the command line calls them too. `train` and `evaluate` add what a
longer-lived program needs: they take a config in any form, and leave the caller's process as they found it.
"""

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mopd.base.errors import InputError, Signalled
from mopd.base.run_folder import FORMAT_VERSION, RunFolder, read_document, readable_lines
from mopd.config import RunConfig
from mopd.config.config_file import anchor_model
from mopd.config.from_python import AnyConfig, validated
from mopd.launch.local.isolated import call_isolated
from mopd.launch.local.reporter import LOGGING, TERMINAL, Reporter
from mopd.launch.local.sharing import shared_nursery

Split = Literal["eval", "test"]
Scores = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Run:
    """A run's folder, with its records as they were when it was opened."""

    path: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of `summary.json`. It is empty if the run has not written one yet."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.jsonl`, one for each update."""
    manifest: dict[str, Any] = field(repr=False)
    """The content of `manifest.json`, which has the resolved config under `config`."""

    @property
    def model_path(self) -> Path:
        """The exported student, for `from_pretrained`. The folder exists once the run has completed."""
        return RunFolder(self.path).model

    @property
    def report_path(self) -> Path:
        return RunFolder(self.path).report


def train(config: AnyConfig, overrides: Mapping[str, Any] | None = None, *, progress: bool = True) -> Run:
    """Checks a config, trains on this machine, and returns the finished run. Called again, it resumes.

    `config` is the path of a YAML file, a dict or a RunConfig, and `overrides` maps dotted keys to values. A domain's
    `task` may be any callable. With `progress=False` nothing is printed, and messages go to the logger `mopd`.

    Raises InputError for a bad config or bad data, and RunError if the run fails.
    """
    try:
        with validated(config, overrides) as ready:
            return train_config(ready, TERMINAL if progress else LOGGING)
    except Signalled as stop:
        # The launcher held the signal back while the trainer saved a checkpoint. Now it has its usual effect.
        if stop.number != signal.SIGINT:
            signal.raise_signal(stop.number)
        raise KeyboardInterrupt("Call mopd.train again to resume the run from its last checkpoint.") from None


def evaluate(
    config: AnyConfig,
    model: str | os.PathLike[str],
    *,
    split: Split = "eval",
    overrides: Mapping[str, Any] | None = None,
    kl: bool = False,
) -> Scores:
    """Scores a model on a config's held-out rows, and returns what `mopd eval --json` prints.

    `model` is a model's folder or Hub id, a run's folder, or a checkpoint. `kl` adds the exact reverse KL from each
    teacher. The model is loaded in another process, so its memory is free again when this returns.
    """
    if split not in ("eval", "test"):
        raise InputError(f"split: choose 'eval' or 'test', not {split!r}")
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model: give a folder or a Hub id, such as run.model_path, not a {type(model).__name__}")
    name = model if isinstance(model, str) else str(Path(model).expanduser().absolute())  # A Path is never a Hub id.
    with validated(config, overrides) as ready:
        scores = call_isolated("evaluation", evaluate_config, ready, name, split, kl)
    return dict(json.loads(json.dumps(scores)))


def open_run(path: str | os.PathLike[str]) -> Run:
    """Reads a run's folder, whether the run is finished, stopped or under way. It loads no model and no user code."""
    folder, version = RunFolder(Path(path).expanduser().resolve()), {"format_version": FORMAT_VERSION}
    if not folder.manifest.exists() or "config" not in (manifest := read_document(folder.manifest)):
        raise InputError(f"{path} is not a run's folder: it has no {folder.manifest.name} with a `config`")
    summary = folder.read_summary()
    return Run(folder.root, summary and version | summary, readable_lines(folder.metrics), version | manifest)


def train_config(config: RunConfig, reporter: Reporter = TERMINAL) -> Run:
    with shared_nursery(config.timeouts.startup):
        from mopd.launch.local.run import run  # Meanwhile, the nursery imports torch.

        run(config, "auto" if config.chooses_objective else config.objective.type, reporter)
    return open_run(config.output)


def evaluate_config(config: RunConfig, model: str, split: Split, kl: bool) -> Scores:
    from mopd.evaluation.offline import score_model

    return score_model(config, anchor_model(model, Path.cwd()), split, kl, statistics=True)
