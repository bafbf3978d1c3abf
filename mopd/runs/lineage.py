"""The rows that a model has trained on, as far as the manifests of the runs that made it show."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.locations import is_url
from mopd.base.order import PromptOrder
from mopd.base.run_folder import is_checkpoint, read_if_whole, run_of
from mopd.config import DomainConfig, RunConfig
from mopd.config.division import Division
from mopd.data import rows_by_domain
from mopd.data.files import Source, digest, listed
from mopd.data.holdout import training_rows
from mopd.data.marks import Marks
from mopd.runs.decisions import stored_plan

SPLITS = ("test", "eval", "train")
DECIDE_THE_MARKS = ("train", "filter", "fields", "prompt_template", "ignore_columns")


class Lineage:
    def __init__(self, domains: Mapping[str, DomainConfig], marks: Mapping[str, Marks] | None = None) -> None:
        """An earlier run's data is recognised among these domains' by its content, wherever it was at the time.

        `marks` are, by domain, those of all the rows in its `train` files.
        """
        self._domains, self._marks, self._sources = domains, marks or {}, dict[str, Source]()
        self._known: dict[Path, Marks] = {}

    def trained_rows(self, *models: str | None) -> Marks:
        """Takes folders of runs, exports, adapters or checkpoints. Nothing is known of any other model."""
        return Marks.joined(self._of(Path(model).resolve()) for model in models if model)

    def _of(self, model: Path) -> Marks:
        if model not in self._known:
            self._known[model] = Marks.of(())  # Folders that were written again may name each other.
            # Its manifest is not a run's, or it is unreadable, as loading it will say.
            with suppress(InputError, ValueError, PermissionError):
                self._known[model] = Marks.joined(self._parts(model))
        return self._known[model]

    def _parts(self, model: Path) -> Iterator[Marks]:
        folder = run_of(model)
        if not folder.manifest.is_file() or "config" not in (manifest := read_if_whole(folder.manifest)):
            return
        run, summary = RunConfig.model_validate(manifest["config"]), folder.read_summary()
        divisions = stored_plan(manifest).divisions
        progress = read_if_whole(model / "history.json") if is_checkpoint(model) else {}
        updates = progress.get("update", summary.get("updates", run.training.updates))
        dropped = sum((progress or summary).get("ledger", {}).get("dropped", {}).values())
        for name, domain in run.trained_domains.items():
            with suppress(InputError):  # Its data is gone, and is not this config's.
                # Tools are left out, so that none of that run's code is loaded.
                found: dict[str, Any] = {"train": self._find(domain, name, manifest), "tools": ()}
                found["fetch_images"] = any(ours.fetch_images for ours in self._domains.values())
                marks = self._mark(name, domain.model_copy(update=found), divisions)
                # A dropped prompt's place goes to one from beyond those that were waiting.
                slots = updates + (run.training.max_lag + 1) * bool(dropped and run.generates)
                count = slots * domain.samples_per_update // run.objective.needs.group_size + dropped
                yield marks if count >= len(marks) else marks[PromptOrder(run.seed, name, len(marks)).first(count)]
        merged = run.merged_teachers.values()
        yield self.trained_rows(run.student.model, *(name for t in merged for name in (t.model, t.adapter)))

    def _mark(self, name: str, domain: DomainConfig, divisions: Mapping[str, Division]) -> Marks:
        """Of an earlier run's training rows. If one of our domains reads them in the same way, that spares a pass."""
        for ours, marks in self._marks.items() if name in divisions else ():
            if all(getattr(domain, key) == getattr(self._domains[ours], key) for key in DECIDE_THE_MARKS):
                return marks[training_rows(len(marks), divisions[name])]
        return Marks.of(rows_by_domain({name: domain}, divisions)[name])

    def _find(self, domain: DomainConfig, name: str, manifest: Mapping[str, Any]) -> Source:
        if not self._sources:
            ours = ((getattr(d, split), split) for d in self._domains.values() for split in SPLITS)
            self._sources = {digest(source, split): source for source, split in ours if source}
        if (wanted := manifest["data"].get(f"domains.{name}.train")) in self._sources:
            return self._sources[wanted]
        # A manifest may be a stranger's, so no URL that it names is fetched.
        source = domain.train
        if not source or not isinstance(source, str | tuple) or any(map(is_url, listed(source))):
            raise InputError("the data is not on this machine")
        if digest(source) != wanted:
            raise InputError("the data has changed")
        return source
