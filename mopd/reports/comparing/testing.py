"""Scores on the test split the checkpoint that each run picked on the development split."""

import asyncio
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from mopd.base import terminal
from mopd.base.errors import InputError
from mopd.base.run_folder import read_document, write_document
from mopd.config import ModelConfig
from mopd.config.teaching import Contact, route
from mopd.data import image_digests
from mopd.data.files import digest
from mopd.data.marks import Marks
from mopd.evaluation.asking import Evaluation, evaluate
from mopd.evaluation.held_out import HeldOut, held_out_sets
from mopd.reports.comparing.runs import Run, Scores
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.code import Named, code_changes, describe_user_code, local_code
from mopd.runs.lineage import Lineage
from mopd.runs.provenance import describe_local_models, model_changes
from mopd.runs.run_export import export_damage
from mopd.runs.stored_models import source_and_adapter
from mopd.runs.trust import acting_keys

Rewards = dict[str, list[float | None]]  # by domain, each row's


class Tester:
    """Scores runs on the test split. A base model or a teacher that several runs share is scored only once."""

    def __init__(self, trusted: bool = True) -> None:
        """Unless the runs are `trusted`, one whose config would run code or contact a server is refused."""
        self._trusted = trusted
        self._known: dict[str, Rewards] = {}

    def scores(self, run: Run) -> tuple[int, Scores]:
        """The update that was picked, and its rewards. They are kept in the run's `test.json`."""
        folder, summary = run.folder, run.summary
        if summary["status"] != "completed":
            raise InputError(f"{folder.root} is {summary['status']}; finish it before it is tested")
        best = summary["best_checkpoint"]
        update = int(best.rpartition("-")[2]) if best else summary["updates"]
        data = {key: value for key, value in run.manifest["data"].items() if key.endswith(".test")}
        present = _present_code(run, local_code(run.config.named_code))  # No server is called until the run is trusted.
        tasks = {key: value for key, value in present.items() if key.startswith("domains.")}
        stamp = {"update": update, "data": data, "tasks": tasks, "export": run.manifest.get("export")}
        stamp |= {"scoring": run.manifest["scoring"]} if run.manifest.get("scoring") else {}
        stamp |= {"sampled": True} if run.config.evaluation.max_prompts else {}
        kept = read_document(folder.test) if folder.test.exists() else {}
        acting = None if self._trusted else next(acting_keys(run.config), None)
        if kept.get("images") and not acting:
            with suppress(InputError):  # The scores hold even if the data is gone.
                stamp["images"] = _images(run, data)
        has_failures = any(None in part for models in kept.get("domains", {}).values() for part in models.values())
        if has_failures or not stamp.items() <= kept.items():
            if acting:
                raise InputError(
                    f"{folder.manifest} sets {acting}, so testing the run would run code or contact a server that "
                    "the manifest names; if you trust whoever made the run, add --trust-runs"
                )
            _present_code(run, run.config.named_code)
            terminal.err.print(f"Testing {folder.root} at update {update}")
            found = {"domains": self._test(run, update), "seen": _count_seen(run), "images": _images(run, data)}
            write_document(folder.test, stamp | found)
        return update, read_document(folder.test)["domains"]

    def _test(self, run: Run, update: int) -> Scores:
        from mopd.evaluation.offline import answer_rows

        config = run.config
        tested = {name: domain for name, domain in config.domains.items() if domain.test and domain.task}
        teaching = route(config.objective.needs, tested, config.teachers)
        for name, domain in tested.items():
            if digest(domain.test or (), "test") != run.manifest["data"].get(key := f"domains.{name}.test"):
                raise InputError(f"{run.folder.root}: {key} has other rows than its manifest records")
        models, teachers = run.manifest.get("models", {}), teaching.active | config.merged_teachers
        needed = {key: config.models[key] for key in ("student", *(f"teachers.{name}" for name in teachers))}
        if changes := model_changes(models, describe_local_models(needed, models)):
            raise InputError(f"{run.folder.root}: {'; '.join(changes)}; put back the files that the run was made with")
        sets = held_out_sets(config, "test", tested)

        def once(
            own: Mapping[str, HeldOut], source: ModelConfig, adapter: str | None = None, teacher: str = ""
        ) -> Rewards:
            sections: Any = dict.fromkeys(("sampling", "evaluation", "rollout", "teachers"), True)
            settings = config.model_dump(mode="json", include=sections | {"domains": set(own)})
            seed = config.seed if config.evaluation.temperature else None
            if (key := json.dumps([settings, seed, source.model_dump(), adapter, teacher])) not in self._known:
                self._known[key] = _rewards(answer_rows(config, source, adapter, own, teacher=teacher))
            return self._known[key]

        with _exported(run, update) as model:
            source = ModelConfig(model=str(model), trust_remote_code=config.student.trust_remote_code)
            base = config.student.model_copy(update={"quantize": None})  # The export has the original weights too.
            found = {"final": _rewards(answer_rows(config, source, None, sets)), "baseline": once(sets, base)}
        found["teacher"] = {}
        for name, teacher in teaching.routed.items():
            own = {domain: part.for_teacher() for domain, part in sets.items() if teaching.routes.get(domain) == name}
            if teacher.model:
                found["teacher"] |= once(own, *source_and_adapter(teacher), name)
            else:
                found["teacher"] |= _rewards(asyncio.run(_ask_teacher(config.contacts[name], own)))
        return {name: {model: part[name] for model, part in found.items() if name in part} for name in tested}


def _images(run: Run, keys: Iterable[str]) -> dict[str, str]:
    """The digests of the test splits' images as they are now. A manifest has none, since a run never reads them."""
    return {key: found for key, found in image_digests(run.config.domains, keys).items() if found}


def describe_images(run: Run) -> dict[str, str]:
    """Those that a run was tested on."""
    return {f"the images of {key}": found for key, found in read_document(run.folder.test).get("images", {}).items()}


def _count_seen(run: Run) -> dict[str, dict[str, int]]:
    """By domain, the test rows that the student and the teacher are known to have trained on."""
    config, lineage, seen = run.config, Lineage(run.config.domains), {}
    for name, part in held_out_sets(config, "test").items():
        models: dict[str, list[str | None]] = {"student": [str(run.folder.root)]}
        if teacher := config.teachers.get(config.teaching.routes.get(name, "")):
            models["teacher"] = [teacher.model, teacher.adapter]
        seen[name] = {
            who: int(Marks.of(part.rows).among(lineage.trained_rows(*of)).sum()) for who, of in models.items()
        }
    return seen


def describe_seen(run: Run) -> list[str]:
    """Says which of a tested run's test rows were not held out."""
    return [
        f"The {who} has trained on {count:,} of the test rows of {name}."
        for name, counts in read_document(run.folder.test).get("seen", {}).items()
        for who, count in counts.items()
        if count
    ]


def _present_code(run: Run, named: Named) -> dict[str, str]:
    """The digests of the code that would grade now. It must be the run's, which also picked the checkpoint."""
    recorded, now = run.manifest.get("user_code", {}), describe_user_code(named)
    grading = {key: digest for key, digest in now.items() if key.startswith("domains.")}
    if changes := code_changes(named, recorded, named, grading):
        raise InputError(
            f"{run.folder.root}: {'; '.join(changes)} than the run was scored with; undo the change, "
            "or first repeat the run's command with on_change=continue"
        )
    return dict(recorded | now)


async def _ask_teacher(contact: Contact, sets: Mapping[str, HeldOut]) -> dict[str, Evaluation]:
    ask = partial(TeacherClient(contact).solve, patience=contact.timeouts.reconnect)
    return {name: await evaluate(ask, part.asking, part.rows) for name, part in sets.items()}


def _rewards(evaluations: dict[str, Evaluation]) -> Rewards:
    return {domain: [fmean(row) if row else None for row in found.rewards()] for domain, found in evaluations.items()}


@contextmanager
def _exported(run: Run, update: int) -> Iterator[Path]:
    from mopd.runs.export import export, find_checkpoint

    if update == run.summary["updates"]:
        if cause := export_damage(run.folder):
            raise InputError(f"{cause}; `mopd run` with the run's config exports the model again")
        yield run.folder.model.resolve()
        return
    checkpoint, training = find_checkpoint(run.folder.checkpoint(update).resolve()), run.config.training
    with tempfile.TemporaryDirectory(prefix=".test-", dir=run.folder.root.resolve()) as scratch:
        model = Path(scratch, "model")
        export(checkpoint, model, model / "adapter", training.export_dtype, run.config.student.trust_remote_code)
        yield model
