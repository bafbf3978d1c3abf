"""The merge that `student.merge` describes: its scale, and its place in a run."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from mopd.base import turns
from mopd.base.errors import InputError, RunError
from mopd.base.logs import log
from mopd.base.ownership import remove_files
from mopd.base.run_folder import (
    RunFolder,
    atomic_folder,
    find_model,
    read_document,
    read_if_whole,
    write_document,
)
from mopd.config import DomainConfig, MergeConfig, RunConfig, StudentConfig
from mopd.config.choices import Choices
from mopd.config.phase import Phase
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.evaluation.baseline import score_base, scoring_merged_teachers
from mopd.evaluation.held_out import scored_domains
from mopd.evaluation.trials import keeps_its_merge
from mopd.models.stored.mergeable import Merge
from mopd.models.stored.merging import merger
from mopd.prepare.merge_bases import with_bases
from mopd.prepare.merge_scales import Measure, choose_scale, on_own_engine, on_replicas
from mopd.runs.decisions import begun_manifest, read_pins
from mopd.runs.manifest import add_to_manifest, pinned_digests
from mopd.runs.plan import plan_run
from mopd.runs.provenance import sources
from mopd.runs.stored_models import Loadable

RECORD = "merge.json"
UNTRIED = "rollout's server cannot change from student.model to this merge, so it cannot try several scales"
DECIDE_THE_MERGE = {"seed", "student", "domains", "sampling", "evaluation"}


def check_choice(merge: MergeConfig, domains: Mapping[str, DomainConfig], phase: Phase) -> None:
    if merge.scale == "auto" and not can_choose_scale(domains, phase):
        raise InputError(
            "student.merge.scale: auto chooses on held-out rows; give a domain `eval` or `holdout`, or set a number"
        )


def can_choose_scale(domains: Mapping[str, DomainConfig], phase: Phase) -> bool:
    names = [name for name, domain in domains.items() if domain.has("eval")]
    return any(domains[name].task or name in phase.teaching.routes or not phase.needs.samples for name in names)


def write_merge(config: RunConfig, dest: Path) -> dict[str, Any]:
    """Returns the merge's record, which is also in `dest`."""
    return _write(plan_run(config).config, dest, None, on_own_engine)


def _write(config: ResolvedConfig, dest: Path, scale: float | None, measure: Measure) -> dict[str, Any]:
    """A `scale` takes the place of the config's."""
    assert config.student.merge
    check_choice(config.student.merge, config.domains, config.phase)
    wanted = scale or config.student.merge.scale
    with atomic_folder(dest) as folder, tempfile.TemporaryDirectory(prefix=".merge-", dir=dest.parent) as scratch:
        record: dict[str, Any] = {"teachers": list(config.merged_teachers), "trials": []}
        loads_teachers = wanted == "auto" and measure is on_own_engine and not scored_domains(config.domains)
        measured = config.teaching.active if loads_teachers else {}
        loadable = Loadable(Path(scratch), config.timeouts.startup)
        student, teachers = loadable.student(config.student), loadable.teachers(config.merged_teachers | measured)
        config = resolve(config, replace(config.plan, student=student, teachers=teachers), config.choices)
        merge = Merge(student, config.merged_teachers, config.sampling, config.output)
        if config.keeps:
            merge = with_bases(merge, config.given.student, loadable, Path(scratch))
            record["bases"] = {name: source.model for name, source in merge.bases.items()}
        with merger(merge, Path(scratch)) as write:
            if wanted == "auto":
                wanted, record["trials"] = choose_scale(config, write, Path(scratch), folder, measure)
            else:
                write(float(wanted), folder)
        record, files = {"scale": wanted, **record}, [str(path.relative_to(folder)) for path in folder.rglob("*")]
        write_document(folder / RECORD, {**record, "files": sorted(files)})
    return record


def untried_scale(config: ResolvedConfig, for_pods: bool = False) -> float | None:
    """What stands for `scale: auto` in a new run whose replicas could not try the scales. A manual one is refused."""
    is_open = config.student.merge and config.student.merge.scale == "auto" and not begun_manifest(config.output)
    if not (is_open and keeps_its_merge(config, for_pods)):
        return None
    if not config.is_auto:
        raise InputError(f"student.merge.scale: {UNTRIED}; set a number, such as the one that `mopd merge` finds")
    return 1 / (len(config.merged_teachers) + config.keeps)


def prepare(config: ResolvedConfig) -> None:
    """Called by the trainer. Writes the run's merge if it does not exist, and records it in the manifest."""
    if not config.student.merge:
        return
    untried = untried_scale(config)
    run, folder = RunFolder(config.output), _locator(config)()
    record = begun_manifest(run.root).get("merge", {})
    base = {} if record else score_base(config)  # It comes first, since the replicas start with that model.
    if not folder.exists():
        for stale in run.start.glob("merge-" + "[0-9a-f]" * 12):
            remove_files(stale, [*read_if_whole(stale / RECORD).get("files", ()), RECORD])
        for scratch in run.start.glob(".merge-*"):  # A trainer that was killed has left its trial's model.
            shutil.rmtree(scratch, ignore_errors=True)
        log.info("merging", teachers=list(config.merged_teachers))
        # A lost merge keeps its recorded scale.
        scale = record.get("scale") or untried
        with nullcontext() if scale or config.student.merge.scale != "auto" else scoring_merged_teachers(config):
            _write(config, folder, scale, on_replicas)
    if not record:
        record = {**read_document(folder / RECORD), "folder": folder.name, "base": base}
        record.pop("files", None)
        add_to_manifest(run, merge=record)
        log.info("merged", scale=record["scale"], trials=record["trials"])


def base_student(config: RunConfig) -> StudentConfig:
    """The student before any merge, with the folder or the commit that it is loaded from."""
    loadable = Loadable(RunFolder(config.output).start, config.timeouts.startup)
    return loadable.student(read_pins(config.output).pin_model("student", config.student))


def served_student(config: ResolvedConfig) -> StudentConfig:
    """What a replica's engine is started on. Until a run has begun, the replicas are needed to make its merge."""
    needs_merge = (config.student.lora and RunFolder(config.output).has_begun()) or keeps_its_merge(config)
    return starting_student(config) if needs_merge else base_student(config)


def starting_student(config: ResolvedConfig) -> StudentConfig:
    """The student at update 0. It waits for the trainer to write any merge."""
    if not config.student.merge:
        return base_student(config)
    locate, seconds = _locator(config), config.timeouts.startup + config.timeouts.evaluation
    deadline = turns.clock() + seconds
    while not (folder := locate()).exists():
        if turns.clock() > deadline:
            raise RunError(f"waited {seconds:g} s for the trainer to write {folder}; do they share a volume?")
        time.sleep(0.5)
    student = read_pins(config.output).pin_model("student", config.student)
    return student.model_copy(update={"model": str(folder), "revision": None})


def _locator(config: ResolvedConfig) -> Callable[[], Path]:
    """Names the merge's folder by a hash of its inputs, so that no service picks up an earlier attempt's merge."""
    # A replica looks for the merge before it knows the run's other choices.
    chosen = {key: value for key, value in config.choices.settings.items() if key == "student.merge"}
    images, run, config = config.plan.images, RunFolder(config.output), resolve(config, choices=Choices(chosen))

    @cache
    def name() -> str:
        folders = [Path(find_model(source.name)) for source in sources(config.models)]
        stats = [(path, path.stat()) for folder in folders if folder.is_dir() for path in sorted(folder.iterdir())]
        made_from = [
            list(sources(config.models)),
            [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats],
            config.model_dump(mode="json", include=DECIDE_THE_MERGE),
            pinned_digests(config.output, config.domains, "train", "eval"),
            *images.values(),
        ]
        return f"merge-{hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()[:12]}"

    return lambda: run.start / (begun_manifest(run.root).get("merge", {}).get("folder") or name())
