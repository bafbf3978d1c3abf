"""Whether a run may use its output folder, and what it can resume from."""

from pathlib import Path

from mopd.base.errors import InputError, blaming
from mopd.base.ownership import claim
from mopd.base.run_folder import (
    RunFolder,
    check_writable,
    damage,
    find_model,
    is_checkpoint,
    read_document,
    read_if_whole,
    readable_lines,
)
from mopd.config import TeacherConfig
from mopd.models.lora import ADAPTER_CONFIG, read_adapter_config
from mopd.rpc.tokens import read_token
from mopd.runs.identity import ChangedError, Decision, refuse_fewer_updates
from mopd.runs.provenance import Models, sources
from mopd.runs.relocation import find_base

CURE = "choose another folder"


def check_output(folder: RunFolder, models: Models) -> None:
    with blaming("output"):
        check_writable(folder.root)
    refuse_overwriting(folder, models)
    if not folder.has_begun():
        _check_adapters_bases(models)


def check_resuming(
    folder: RunFolder, decision: Decision, updates: int, has_mirror: bool, notes: list[str], warnings: list[str]
) -> None:
    if not folder.manifest.exists() or decision.moves_to:
        return
    if decision.changes:
        notes.append(f"output: the run would go on with your changed code ({decision.reasons}), and be scored again")
    for update in reversed(folder.checkpointed_updates()):
        if not (cause := damage(folder.checkpoint(update))):
            refuse_fewer_updates(folder.root, updates, update)
            notes.append(f"output: a checkpoint after update {update}")
            return
        warnings.append(f"{folder.checkpoint(update)} is torn, and will be set aside: {cause}.")
    if folder.model.exists() and not folder.is_back_at_start():
        raise ChangedError(f"output: {folder.root} has a model and no checkpoint to go on from; {CURE}")
    if not has_mirror:  # Or else the mirror may have one.
        refuse_starting_again(folder)


def _check_adapters_bases(models: Models) -> None:
    """A new run exports each checkpoint that it is given as a model, and a LoRA checkpoint needs its base for that."""
    weights = {key for key, model in models.items() if not isinstance(model, TeacherConfig) or model.has_weights}
    for source in (source for source in sources(models) if source.kind == "model" and source.owner in weights):
        with blaming(source.owner):
            if is_checkpoint(path := Path(find_model(source.name))) and (path / ADAPTER_CONFIG).exists():
                find_base(read_adapter_config(str(path)).base_model_name_or_path, path.parent.parent)


def refuse_overwriting(folder: RunFolder, models: Models) -> None:
    ours = [folder.model, folder.adapter, folder.checkpoints, folder.weights, folder.samples]
    for source in sources(models):
        if (model := Path(source.name)) == folder.root or any(map(model.is_relative_to, [*ours, folder.start])):
            raise InputError(f"output: the run would write into {source.key}, which is {model}; {CURE}")
    if not folder.manifest.exists():
        ours += [folder.metrics, folder.summary, folder.report, folder.test]
        claim([folder.token], CURE, lambda path: bool(read_token(path)) or not path.stat().st_size)
        claim([folder.incarnation], CURE, lambda path: "run_id" in read_if_whole(path) or not path.stat().st_size)
        if taken := next((path for path in ours if path.exists()), None):
            raise InputError(f"output: the run would overwrite {taken}; {CURE}")


def refuse_starting_again(folder: RunFolder) -> None:
    """Refuses to restart from update 0 if the run once had a checkpoint. Call it when there is none to resume from."""
    if folder.is_back_at_start():
        return
    manifest = read_document(folder.manifest) if folder.manifest.exists() else {}
    # Earlier releases recorded only the time that a checkpoint took.
    timed = any("checkpoint" in row.get("seconds_by_phase", ()) for row in readable_lines(folder.metrics))
    timed |= "checkpoint" in folder.read_summary().get("seconds", ()) and folder.read_summary()["status"] != "failed"
    if manifest.get("checkpointed") or (timed and "rows" not in manifest) or folder.checkpointed_updates():
        raise ChangedError(
            f"output: every checkpoint of the run in {folder.root} is damaged or gone. Put one back into "
            f"{folder.checkpoints}, or to start again from update 0, remove the folder or choose another"
        )
