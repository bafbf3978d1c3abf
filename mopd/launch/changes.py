"""Checks a config, and then does what its `on_change` says with the run in its output folder."""

from contextlib import suppress
from typing import TYPE_CHECKING

from mopd.base.errors import InputError
from mopd.base.run_folder import TRAINER_LOCK, RunFolder, lock, read_document, readable_lines
from mopd.config import Placement, RunConfig
from mopd.runs.dividing import count_updates
from mopd.runs.identity import Decision, decide, refuse_fewer_updates
from mopd.runs.manifest import add_to_manifest, reopen
from mopd.runs.provenance import describe_local_models

if TYPE_CHECKING:
    from mopd.prepare.checks.check import Findings
    from mopd.prepare.checks.placement import Hardware


def preflight(config: RunConfig, starts: bool) -> tuple[list[str], int, Placement]:
    """Returns the warnings, the number of GPUs and the placement. If the run `starts` next, it takes its output folder.

    A launcher calls this in a process of its own, since it would otherwise hold torch's 300 MB all run long.
    """
    import torch

    findings = check_next_run(config, patient=True)
    return findings.warnings + (take_output(config) if starts else []), torch.cuda.device_count(), findings.placement


def check_next_run(
    config: RunConfig,
    hardware: "Hardware | None" = None,
    machine: bool = True,
    patient: bool = False,
    for_pods: bool = False,
) -> "Findings":
    """Checks the run that would start. One that takes another's place has none of that run's commits or choices."""
    from mopd.prepare.checks.check import check  # It imports torch.

    decision = Decision()
    with suppress(InputError):  # The checks report it, after any fault that they can explain better.
        decision = decide(config) if config.on_change == "restart" else decision
    output = decision.moves_to or config.output
    findings = check(config.model_copy(update={"output": output}), hardware, machine, patient, for_pods)
    if decision.moves_to:
        findings.notes.append(
            f"output: the run there differs ({decision.reasons}), and would move to {decision.moves_to}"
        )
    return findings


def refuse_change(config: RunConfig) -> None:
    """Raises InputError unless the config could take over its output folder, once any trainer there has stopped."""
    if not (folder := RunFolder(config.output)).manifest.exists():
        return
    try:
        with lock(folder.root, TRAINER_LOCK):
            unsaved = 0
    except InputError:
        unsaved = max((row["update"] for row in readable_lines(folder.metrics)), default=0)
    if not decide(config, unsaved).moves_to and (made := max([unsaved, *folder.saved_updates()])):
        refuse_fewer_updates(folder.root, count_updates(config), made)


def take_output(config: RunConfig) -> list[str]:
    """Call it only once every check has passed. Returns messages that say what it did."""
    folder, decision = RunFolder(config.output), decide(config)
    if not (folder.manifest.exists() and folder.has_begun()):
        return []
    recorded = read_document(folder.manifest).get("models", {})
    models = recorded if decision.moves_to else recorded | describe_local_models(config.models, recorded)
    if not decision.changes and models == recorded:
        return []
    with lock(folder.root), lock(folder.root, TRAINER_LOCK, config.timeouts.shutdown):
        if decision.moves_to:
            try:
                folder.root.rename(decision.moves_to)
            except OSError as error:
                raise InputError(
                    f"output: cannot move {folder.root} to {decision.moves_to}: {error.strerror}; choose another folder"
                ) from error
            return [f"The earlier run differs ({decision.reasons}), and is now in {decision.moves_to}."]
        # With the models' present places and times, an export finds them and no later process reads them again.
        add_to_manifest(folder, models=models)
        if not decision.changes:
            return []
        reopen(folder)
    return [f"The run goes on with your changed code ({decision.reasons}), and is scored again."]
