"""Sharded checkpoints, which resume on any number of ranks. Every rank calls these.

A thread writes each one from the live tensors, while the next batch is awaited and its gradient is computed.
"""

import errno
import json
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from mopd.base.errors import CrashError, InputError, RunError
from mopd.base.limits import SPARE_BYTES, STAGING_SHARE
from mopd.base.logs import log
from mopd.base.ownership import remove_sealed
from mopd.base.run_folder import (
    RunFolder,
    damage,
    flush,
    read_document,
    scratch_path,
    seal,
    sealed_digests,
    whole_files,
    write_document,
)
from mopd.base.system import usable_memory
from mopd.runs.checkpoint_files import CHECKSUM, explain, load_state, read_metadata, refusal, word_sum
from mopd.runs.export import CARD, HISTORY, MODEL_FILES
from mopd.runs.manifest import record_checkpoint
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.sharding import local
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from mopd_trainer.tensor_writer import Written, write_tensors


@dataclass
class _Saving:
    update: int
    thread: ThreadPoolExecutor
    tensors: Future[Written]
    is_read: threading.Event
    commit: Future[None] | None = None


class Checkpoints:
    def __init__(self, folder: RunFolder, keep: int, learner: Learner) -> None:
        self._folder, self._keep = folder, keep
        self._student, self._optimizer, self._ranks = learner.student, learner.optimizer, learner.student.mesh.ranks
        self._saving: _Saving | None = None
        self.parked: dict[str, Any] | None = None  # what stands for `state` while the device is another role's

    def restore(self) -> History:
        """Loads the latest checkpoint that is whole, and only then sets the later ones aside."""
        torn: dict[int, str] = {}
        for update in reversed(self._ranks.gather(self._folder.checkpointed_updates())[0]):
            if cause := self._load(self._folder.checkpoint(update)):
                torn[update] = cause
                continue
            history = History(**read_document(self._folder.checkpoint(update) / HISTORY))
            for later, cause in torn.items() if self._ranks.leads else ():
                path, aside = self._folder.checkpoint(later), self._folder.set_aside(later)
                log.warning("torn_checkpoint", update=later, cause=cause, moved_to=str(aside))
                message = f"{path} was damaged and is now {aside.name}, so the run went on after update {update}."
                history.warnings[aside.name] = message
            log.info("resumed", update=update)
            return history
        if torn:
            raise InputError(
                f"every checkpoint in {self._folder.checkpoints} is damaged ({torn[max(torn)]}). Put a whole one "
                "back, or to start again from update 0, remove the run's folder or choose another `output`"
            )
        return History()

    def begin(self, update: int) -> None:
        """Starts to write the tensors, ahead of `save`. They must not change until `wait_for_tensors` returns."""
        if self._saving and self._saving.update == update and not self._saving.commit:
            return
        self.settle()
        state, is_read = self.parked or self.state(), threading.Event()
        if self._stage(state):
            is_read.set()
        thread = ThreadPoolExecutor(1, "checkpoint")
        tensors = thread.submit(self._write, self._beside, self._folder.checkpoint(update), state, is_read.set)
        tensors.add_done_callback(lambda _: is_read.set())  # A write that has failed reads no more.
        self._saving = _Saving(update, thread, tensors, is_read)

    def save(self, history: History, card: str = "") -> None:
        """The checkpoint appears whole, or not at all. It is written in the background, and `settle` must follow."""
        self.begin(history.update)
        saving = self._saving
        assert saving
        saving.commit = saving.thread.submit(self._commit, self._beside, saving.tensors, asdict(history), card)
        saving.thread.shutdown(wait=False)

    @property
    def is_reading(self) -> bool:
        return bool(self._saving and not self._saving.is_read.is_set())

    def wait_for_tensors(self) -> None:
        """Returns once this rank's weights and optimiser may change. It needs no other rank's main thread."""
        if self._saving:
            self._saving.is_read.wait()

    def is_pending(self, only_if_ended: bool = False) -> bool:
        """Whether `settle` has a checkpoint to see to. The ranks agree on it."""
        if not (commit := self._saving and self._saving.commit):
            return False
        return not only_if_ended or any(self._ranks.gather(commit.done()))

    def settle(self) -> None:
        """Waits until the last `save` is committed, or raises what stopped it."""
        if commit := self._saving and self._saving.commit:
            self._saving = None
            commit.result()
            self._ranks.lead(lambda: record_checkpoint(self._folder))  # Only this thread writes the manifest.

    def linger(self, seconds: float) -> None:
        """Gives the last `save` time to be committed, after a crash. It needs no other rank's main thread."""
        if commit := self._saving and self._saving.commit:
            wait([commit], seconds)

    def prune(self, best: int | None, in_use: Path | None, protected: Collection[int] = ()) -> None:
        for update in self._folder.checkpointed_updates()[: -self._keep] if self._ranks.leads else ():
            if update not in (best, *protected) and (path := self._folder.checkpoint(update)) != in_use:
                remove_checkpoint(path)

    @cached_property
    def _beside(self) -> Ranks:
        return self._ranks.apart()

    def _stage(self, state: dict[str, Any]) -> bool:
        """Puts copies in `state` for what cannot be lent. Returns whether training is then free to go on.

        A GPU's tensors are copied if the host has ample room. A CPU's never are, since that would raise the peak.
        """
        buffers = {name for name, _ in self._student.module.named_buffers(remove_duplicate=False)}
        for name in buffers & state["model"].keys():  # A forward pass may change these.
            state["model"][name] = state["model"][name].clone()
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        size = sum(local(tensor).nbytes for tensor in _tensors(state))
        if self._ranks.device.type == "cpu" or size * neighbours > STAGING_SHARE * usable_memory():
            return False
        state.update(tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), state))
        return True

    def _write(self, ranks: Ranks, path: Path, state: dict[str, Any], on_read: Callable[[], None]) -> Written:
        try:
            ranks.lead(lambda: self._prepare(scratch_path(path), state))
            return write_tensors(scratch_path(path), state, ranks, on_read)
        except BaseException as error:
            if ranks.leads:
                shutil.rmtree(scratch_path(path), ignore_errors=True)
            if isinstance(error, dcp.CheckpointException):
                raise RunError(f"cannot write {path}: {explain(error)}") from error
            raise

    def _prepare(self, scratch: Path, state: Mapping[str, Any]) -> None:
        for leftover in self._folder.checkpoints.glob(".update-*.partial"):
            shutil.rmtree(leftover)
        scratch.mkdir(parents=True)
        needed = SPARE_BYTES + sum(tensor.numel() * tensor.element_size() for tensor in _tensors(state))
        if (free := shutil.disk_usage(self._folder.root).free) < needed:
            raise RunError(
                f"no space for a checkpoint in {self._folder.root}: it needs {needed / 2**20:,.0f} MiB, "
                f"and {free / 2**20:,.0f} MiB are free"
            )

    def _commit(self, ranks: Ranks, tensors: Future[Written], history: dict[str, Any], card: str) -> None:
        written, path = tensors.result(), self._folder.checkpoint(history["update"])
        scratch = scratch_path(path)

        def commit() -> None:
            try:
                write_document(scratch / HISTORY, history)
                write_document(scratch / CHECKSUM, {"sum": written.checksum, "torch": str(torch.__version__)})
                self._student.describe(scratch)
                if card:
                    (scratch / MODEL_FILES / CARD).write_text(card, "utf-8")
                seal(scratch, digests=True, known=written.digests)
                flush(*scratch.rglob("*"), scratch)
                flush(*filter(Path.exists, [self._folder.metrics]))  # No checkpoint outruns its rows.
                if path.exists():
                    remove_checkpoint(path)
                scratch.rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            flush(path.parent)
            log.info("checkpoint", path=str(path))

        ranks.lead(commit)

    def _load(self, path: Path) -> str | None:
        """Returns what is wrong with the checkpoint, if anything. The ranks agree on it."""
        cause = damage(path) if self._ranks.leads else None
        try:
            whole_files(path)  # Each rank's node must see all of it.
            for name in (HISTORY, CHECKSUM):
                json.loads((path / name).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            cause = cause or str(error)
        if cause := next(filter(None, self._ranks.gather(cause)), None):
            return str(cause)
        expected = read_document(path / CHECKSUM)["sum"]  # A newer format is no damage, and stops the run here.
        try:
            read_metadata(path)
        except Exception as error:  # A pickle may raise anything. Loading reports whatever this is not.
            if refused := refusal(path, error):
                raise refused from error
        state = self.state()
        try:
            load_state(path, state, alone=self._ranks.count == 1)
        except dcp.CheckpointException as error:
            failure, _ = next(iter(error.failures.values()))
            if _is_the_machines_fault(failure):
                raise CrashError(f"cannot load {path}: {explain(error)}") from error
            if str(failure).startswith(("Missing key", "Size mismatch")):
                raise InputError(f"{path} does not fit student.model: {failure}") from error
            if sealed_digests(path):  # Its files are as they were written, so it is not to be set aside.
                raise InputError(f"torch {torch.__version__} cannot load {path}: {explain(error)}") from error
            return explain(error)
        if self._checksum(state) != expected:
            return "its tensors are not those that were saved"
        for group in state["optimizer"]["param_groups"]:  # The fused step has to prove itself on this machine.
            group["fused"] = self._optimizer.defaults["fused"]
        set_optimizer_state_dict(self._student.module, self._optimizer, state["optimizer"])
        return None

    def _checksum(self, state: Mapping[str, Any]) -> int:
        mine = (tensor for tensor in _tensors(state) if self._ranks.leads or isinstance(tensor, DTensor))
        sums = self._ranks.gather(sum(word_sum(local(tensor.detach())) for tensor in mine))
        return int(sum(sums[: self._student.mesh.shard_ranks]) % 2**32)

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps. The tensors are the learner's own."""
        if is_fresh := not self._optimizer.state:
            self._optimizer.zero_grad()  # While there are gradients, torch would give a fresh optimiser no state.
        optimizer = get_optimizer_state_dict(self._student.module, self._optimizer)
        for state in self._optimizer.state.values() if is_fresh else ():
            if "step" in state:
                state["step"].zero_()  # torch made this state by a step of size 0, which must not count.
        return {"model": self._student.state(), "optimizer": optimizer}


def remove_checkpoint(path: Path) -> None:
    """If its index is damaged, only the tensors are known to be mopd's."""
    remove_sealed(path, also=[file.name for file in path.glob("__[0-9]*_[0-9]*.distcp")])


def _is_the_machines_fault(failure: BaseException) -> bool:
    """Whether a read or an allocation failed, which does not imply damage. Damage can only cause an invalid seek."""
    if isinstance(failure, OSError):
        return failure.errno != errno.EINVAL
    return isinstance(failure, MemoryError) or any(word in str(failure) for word in ("allocate memory", "CUDA"))


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        for branch in tree.values():
            yield from _tensors(branch)
