"""Reads a checkpoint without running any code of its author's, and says what is wrong with one that cannot be read."""

import io
import pickle
from dataclasses import is_dataclass
from enum import Enum, EnumType
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from mopd.base.errors import InputError
from mopd.base.run_folder import damage, read_document, read_if_whole, sealed_digests

CHECKSUM = "checksum.json"
# What torch's `.metadata` is made of, besides torch's dtypes and the records in RECORDS. None of them acts on anything.
INERT = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),  # Python 3.13
}
RECORDS = dcp.Metadata.__module__


class ForeignError(pickle.UnpicklingError):
    """A pickle in a checkpoint names something that a checkpoint is not made of."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in INERT:
            return super().find_class(module, name)
        if (module, name) == ("builtins", "getattr"):
            return _member
        found = vars(torch if module == "torch" else dcp.metadata).get(name)
        is_record = isinstance(found, type) and (is_dataclass(found) or issubclass(found, Enum))
        if (module == "torch" and isinstance(found, torch.dtype)) or (module == RECORDS and is_record):
            return found
        raise ForeignError(f"its .metadata names {module}.{name}")


def _member(home: Any, name: str) -> Enum:
    """Takes the place of `getattr`, with which the first releases of Python 3.11 pickle an enum's member."""
    if not (isinstance(home, EnumType) and name in home.__members__):
        raise ForeignError(f"its .metadata reads the attribute {name}")
    member: Enum = home[name]
    return member


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles whatever `.metadata` holds, and does so again for each load."""

    def read_metadata(self, *_arguments: Any, **_options: Any) -> dcp.Metadata:
        return self._metadata

    @cached_property
    def _metadata(self) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: dcp.Metadata = _Unpickler(file).load()
        return metadata


class _Planner(dcp.DefaultLoadPlanner):
    """torch's own planner unpickles whatever is stored for an entry that is not a tensor, such as the learning rate."""

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        try:
            torch.save(torch.load(value, weights_only=True), plain := io.BytesIO())
        except pickle.UnpicklingError:
            raise ForeignError(f"its {read_item.dest_index.fqn} holds more than plain values") from None
        super().load_bytes(read_item, io.BytesIO(plain.getvalue()))


def read_metadata(checkpoint: Path) -> dcp.Metadata:
    return _Reader(checkpoint).read_metadata()


def load_state(checkpoint: Path, state: dict[str, Any], alone: bool) -> None:
    """Fills `state` in place, as `dcp.load` does. Unless it is `alone`, every rank calls this."""
    dcp.load(state, storage_reader=_Reader(checkpoint), planner=_Planner(), no_dist=alone)


def word_sum(tensor: torch.Tensor) -> int:
    """A tensor's part of the checksum, which adds up 32-bit words, and so is the same however they are sharded."""
    return int(tensor.detach().flatten().view(torch.int32).sum(dtype=torch.int32)) if tensor.element_size() == 4 else 0


def verify_checkpoint(checkpoint: Path) -> None:
    """Raises InputError, naming the file, for one that is not as it was written."""
    if not (cause := damage(checkpoint)) and not sealed_digests(checkpoint):
        # An earlier release kept only a sum over the tensors, so those are read, one at a time.
        words, stored = 0, StoredTensors(checkpoint)
        for key, entry in stored.entries.items():
            if entry.properties.dtype.itemsize == 4:
                stored.read_into({key: (tensor := torch.empty(entry.size, dtype=entry.properties.dtype))})
                words += word_sum(tensor)
        if words % 2**32 != read_document(checkpoint / CHECKSUM)["sum"]:
            cause = f"the tensors in {checkpoint}/*.distcp are not those that were saved"
    if cause:
        raise InputError(f"cannot read the checkpoint {checkpoint}: {cause}; use another")


def refusal(checkpoint: Path, failure: BaseException) -> InputError | None:
    """The error for a `.metadata` that is not damaged, but is another torch's or is not torch's at all."""
    if not isinstance(failure, ForeignError | ImportError | AttributeError | TypeError):
        return None
    if isinstance(failure, ForeignError) and " names torch." not in str(failure):
        return _foreign(checkpoint, failure)
    manifest = read_if_whole(checkpoint.parent.parent / "manifest.json")
    settings = [*manifest.get("earlier", [])[-1:], manifest]
    recorded = next((s["packages"].get("torch") for s in settings if s.get("packages")), "of another version")
    if (writer := read_document(checkpoint / CHECKSUM).get("torch", recorded)) == torch.__version__:
        return _foreign(checkpoint, failure) if isinstance(failure, ForeignError) else None
    return InputError(
        f"{checkpoint} was written by torch {writer}, and torch "
        f"{torch.__version__} cannot read it ({failure}); install the version that wrote it"
    )


def _foreign(checkpoint: Path, failure: ForeignError) -> InputError:
    return InputError(f"cannot read the checkpoint {checkpoint}: {failure}, which could run code; use another")


def explain(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return f"{type(failure).__name__}: {failure}"


class StoredTensors:
    """A checkpoint's tensors, which one process reads a few at a time."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint, self._reader = checkpoint, _Reader(checkpoint)
        try:
            stored = self._reader.read_metadata().state_dict_metadata
        except Exception as error:  # A pickle may raise anything.
            cause = InputError(f"cannot read the checkpoint {checkpoint}: its .metadata is damaged ({error})")
            raise refusal(checkpoint, error) or cause from error
        self.entries = {key: entry for key, entry in stored.items() if isinstance(entry, dcp.TensorStorageMetadata)}

    def read_into(self, state: dict[str, Any]) -> None:
        try:
            dcp.load(state, storage_reader=self._reader, planner=_Planner(), no_dist=True)
        except dcp.CheckpointException as error:
            raise InputError(f"cannot read the checkpoint {self._checkpoint}: {explain(error)}") from error

    def are_one(self, *keys: str) -> bool:
        """Whether these name the same bytes of the files."""
        places = self._reader.read_metadata().storage_data.items()
        first, *others = ([(index.offset, place) for index, place in places if index.fqn == key] for key in keys)
        return all(other == first for other in others)
