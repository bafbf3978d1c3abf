"""Whether the output folder's disk has room for the run."""

import math
from collections.abc import Sequence

import torch

from mopd.base import limits
from mopd.base.errors import InputError, blaming
from mopd.base.run_folder import RunFolder
from mopd.base.system import free_bytes
from mopd.config import TrainingConfig
from mopd.models.shape import outline, shape_of
from mopd.prepare.checks.data import Survey
from mopd.prepare.checks.use import Use
from mopd.prepare.memory.estimate import GIB
from mopd.prepare.memory.trainer_memory import checkpoint_bytes
from mopd.prepare.topology import Topology

TO_GO_BACK_TO = 2  # A run also keeps its last sound checkpoint and the next one, however they came to be written.


def check_disk(folder: RunFolder, topology: Topology, evaluates: bool, waiting_bytes: int, of_images: int) -> list[str]:
    """Refuses a disk that cannot hold the run's weights and images. Waiting samples are seldom many, and only warn."""
    parts = (folder.checkpoints, folder.weights, folder.start, folder.model)
    held = sum(file.stat().st_size for part in parts for file in part.rglob("*") if file.is_file())
    with blaming("student"):
        needed = disk_bytes(topology, evaluates, folder.saved_updates(), folder.model.exists()) - held
    needed += max(0, of_images - sum(file.lstat().st_blocks * 512 for file in folder.images.glob("*")))
    if needed > (free := free_bytes(folder.root)):
        what = "checkpoints and weights" + f", with {_size(of_images)} for images" * (of_images >= 2**20)
        raise InputError(
            f"output: the run needs up to {_size(needed)} for {what}, and {folder.root} has "
            f"{_size(free)} free; make room, choose another folder, or lower training.keep_checkpoints"
        )
    if (most := needed + waiting_bytes) > free:
        return [f"output: with long samples, the run may need {_size(most)}, and {folder.root} has {_size(free)} free."]
    return []


def disk_bytes(topology: Topology, evaluates: bool, written: Sequence[int], has_export: bool) -> int:
    """The folder's peak: the recent, best and new checkpoints, any merged start, the versions and the export.

    `written` lists the updates that have a checkpoint already. The samples that wait come on top.
    """
    student, training = topology.student, topology.training
    shape = shape_of(outline(student, student.lora, training.train_tower))
    saved = shape.trained if student.lora else shape.parameters
    checkpoint = checkpoint_bytes(shape, training, bool(student.lora))
    versions = saved * _version_bytes(topology) if topology.has_rollout else 0
    export = shape.parameters * (4 if training.export_dtype == "float32" else 2)
    to_come = _checkpoints_to_come(training, evaluates, max(written, default=0))
    is_extended = has_export and to_come > 0  # The earlier export and its checkpoint stay until the new one is whole.
    kept = training.keep_checkpoints + evaluates + TO_GO_BACK_TO + is_extended
    checkpoints = min(kept + 1, len(written) + to_come)
    start = 4 * shape.parameters * bool(student.merge)  # A merge is written in float32.
    # One rank exports a whole model while it writes the new checkpoint. Any other export comes after the pruning.
    weights = versions + export if training.ranks == 1 and not student.lora else max(versions, export)
    # While its scale is chosen, the best merge so far lies beside the one that is tried.
    return start + max(checkpoints * checkpoint + weights, start) + export * is_extended + limits.SPARE_BYTES


def image_bytes(surveys: Sequence[Survey], updates: int, max_prompts: int | None) -> int:
    """What `.images/` holds by the run's end. SFT's own rows never leave the trainer, and test rows are not read."""

    def rows_read(use: Use) -> float:
        if use.split == "eval":
            return max_prompts or math.inf
        prompts = use.domain.samples_per_update // use.phase.needs.group_size
        return updates * prompts if use.is_trained and not use.is_sft else 0

    return sum(survey.images.stored_bytes(min(1, rows_read(survey.use) / len(survey.rows))) for survey in surveys)


def _version_bytes(topology: Topology) -> int:
    """For each weight, in all the versions on the volume. Only the first is there if the others travel in memory."""
    dtype, on_gpu = topology.rollout.engine.dtype, topology.training.device != "cpu" and torch.cuda.is_available()
    is_narrow = not topology.student.lora and (dtype == "bfloat16" or (dtype == "auto" and on_gpu))
    return (1 if topology.rollout.weight_route.writes_on_request else 4) * (2 if is_narrow else 4)


def _checkpoints_to_come(training: TrainingConfig, evaluates: bool, done: int) -> int:
    """The most that a run has yet to write: on schedule, at each score that is the best so far, and at its end."""
    before_end, every, scored = training.updates - 1, training.checkpoint_every, training.eval_every * evaluates
    on_schedule, at_scores, both = (
        before_end // step - done // step if step else 0 for step in (every, scored, math.lcm(every, scored))
    )
    return on_schedule + at_scores - both + 1 if done <= before_end else 0


def _size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"
