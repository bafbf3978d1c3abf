"""A whole run on this machine: checks the config, starts or resumes training, and reports the progress."""

from collections.abc import Mapping, Sequence
from typing import Any

from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.config.resolved import resolve
from mopd.evaluation.verdict import recall
from mopd.launch.changes import preflight
from mopd.launch.local.isolated import call_isolated
from mopd.launch.local.launcher import launch
from mopd.launch.local.nursery import Nursery
from mopd.launch.local.reporter import TERMINAL, Reporter
from mopd.launch.local.sharing import shared_nursery
from mopd.prepare.checks.distance import describe_distances
from mopd.prepare.finished import mend_export
from mopd.reports import display
from mopd.runs.decisions import kept_choices
from mopd.runs.dividing import count_updates
from mopd.runs.kept_domains import describe_kept
from mopd.runs.manifest import read_run
from mopd.runs.mirror import Mirror
from mopd.v1.trainer_pb2 import GetStatusResponse


def run(config: RunConfig, title: str, reporter: Reporter = TERMINAL) -> dict[str, Any]:
    """Returns the summary. `title` names the run in its messages and its progress bar."""
    with shared_nursery(config.timeouts.startup) as nursery:
        return _run(config, title, nursery, reporter)


def _run(config: RunConfig, title: str, nursery: Nursery, reporter: Reporter) -> dict[str, Any]:
    warnings, gpus, placement = call_isolated("checks", preflight, config, True, nursery=nursery)
    for warning in warnings:
        reporter.warn(warning)
    updates, folder = count_updates(config), RunFolder(config.output)
    if folder.is_finished(updates, config.may_stop_early):
        reporter.note(
            f"{title}: already finished in {folder.root}, so nothing is trained; raise training.updates to go on."
        )
        for warning in call_isolated("export", mend_export, config, nursery=nursery):
            reporter.warn(f"{warning}.")
        verdict = recall(folder)
        Mirror(config).finish()
        return read_document(folder.summary) | {"verdict": verdict}
    # The checks have read the checkpoints, and named any that is damaged.
    saved = [n for n in folder.saved_updates() if not any(w.startswith(f"{folder.checkpoint(n)} ") for w in warnings)]
    if saved:
        reporter.note(f"{title}: resuming after update {saved[-1]}.")
    elif config.student.merge:
        choosing = ", at the scale that is best on the held-out rows" * (config.student.merge.scale == "auto")
        reporter.note(f"{title}: starting from a merge of {', '.join(config.merged_teachers)}{choosing}.")
    elif folder.metrics.exists() and folder.metrics.stat().st_size and not config.mirror:
        reporter.note(f"{title}: the run in {folder.root} never reached a checkpoint, so it starts from update 0.")
    elif config.is_auto and config.teaching.distils:
        reporter.note(f"{title}: measuring the student against its teachers, to choose its settings.")
    for note in describe_kept(config):
        reporter.note(f"{title}: {note}")
    placed = {"placement": placement} if config.placement == "auto" and placement != "apart" else {}
    if placed:
        reporter.note(f"{title}: to fit the GPUs, the placement is {placement}; `mopd check` prints the plan.")
    told, warned, noted = False, set[str](), set[str]()

    def note_choices(choices: Sequence[str]) -> None:
        if choices and not noted:
            noted.update(choices)
            reporter.note("\n  ".join(["mopd chose these settings:", *choices]))

    def tell(kl: Mapping[str, float]) -> None:
        nonlocal told
        if kl and not told:
            told, run = True, read_run(folder.root)[1]
            notes, warnings = describe_distances(kl, run.training, run.phase, run.is_auto)
            reporter.note("\n".join(notes))
            for warning in warnings:
                reporter.warn(warning)

    def show(status: GetStatusResponse) -> None:
        note_choices(status.choices)
        tell(status.teacher_kl)
        for warning in (warning for warning in status.warnings if warning not in warned):
            warned.add(warning)
            reporter.warn(warning)
        advance(status.update, display.describe_status(status))

    with reporter.progress_bar(title, updates) as advance:
        is_auto = resolve(config, choices=kept_choices(config)).is_auto
        manual = {} if is_auto else {"strategy": "manual"}  # Such a run may need fewer services.
        # The trainer counts the epochs itself, since it may first restore the run from its mirror.
        summary = launch(config.model_copy(update=manual | placed), gpus, show, nursery, reporter)
        note_choices(summary.get("choices", []))
        tell(summary["teacher_kl"])
        advance(summary["updates"], "reached its teachers" if summary.get("reached_teachers") else "done")
    return summary
