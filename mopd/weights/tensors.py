"""A version's tensors: as safetensors files in a folder on the volume, or one after another in a buffer."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mopd.base.errors import RunError
from mopd.base.run_folder import seal, whole_files
from mopd.models.kernels import prepacked
from mopd.v1.broadcast_pb2 import TensorSpec
from mopd.weights.route import reading_version

# Tensors by name, in buckets by file name. A bucket may be fetched each time it is read, so hold few at a time.
Snapshot = Mapping[str, dict[str, Tensor]]
# A version's folder, or its tensors by name.
Version = Path | Mapping[str, Tensor]

# In a buffer, each tensor starts at a multiple of this many bytes.
ALIGNMENT = 256


class LazySnapshot(Snapshot):
    def __init__(self, outline: Snapshot, fetch: Callable[[str], dict[str, Tensor]]) -> None:
        self.outline, self._fetch = outline, fetch

    def __getitem__(self, file: str) -> dict[str, Tensor]:
        if file not in self.outline:
            raise KeyError(file)
        return self._fetch(file)

    def __iter__(self) -> Iterator[str]:
        return iter(self.outline)

    def __len__(self) -> int:
        return len(self.outline)


def outline_of(snapshot: Snapshot) -> Snapshot:
    """Its names, shapes and types, which cost nothing to read. The tensors may hold no values."""
    return snapshot.outline if isinstance(snapshot, LazySnapshot) else snapshot


def save_weights(snapshot: Snapshot, folder: Path) -> None:
    for name in snapshot:
        save_file(snapshot[name], folder / name, metadata={"format": "pt"})
    seal(folder)


def snapshot_bytes(snapshot: Snapshot) -> int:
    return sum(tensor.nbytes for tensors in outline_of(snapshot).values() for tensor in tensors.values())


def open_weights(folder: Path) -> dict[str, Any]:
    """Each tensor's open file, which stays readable if the version is pruned meanwhile."""
    with reading_version():
        files = [
            safe_open(path, "pt", backend="pread") for path in whole_files(folder) if path.suffix == ".safetensors"
        ]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118


@torch.no_grad()
def load_weights(parameters: Mapping[str, Tensor], folder: Version) -> None:
    """Copies a version into the parameters, which keep their addresses, since CUDA graphs hold those.

    Raises UnavailableError, with the parameters untouched, if the version is gone or not yet whole.
    """
    sources, place = (open_weights(folder), folder) if isinstance(folder, Path) else (folder, "the trainer's memory")
    if different := sorted(parameters.keys() ^ sources.keys()):
        raise RunError(f"{place} holds a different architecture from the student's: see {different[0]}")
    for name, parameter in parameters.items():
        source: Any = sources[name]
        prepacked.assign(parameter, source if isinstance(source, Tensor) else source.get_tensor(name))


def describe_tensors(tensors: Mapping[str, Tensor]) -> list[TensorSpec]:
    return [
        TensorSpec(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
        for name, tensor in tensors.items()
    ]


def carved_bytes(outline: Mapping[str, Tensor]) -> int:
    """The size of the buffer that `carve` needs."""
    return sum(map(_padded_bytes, outline.values()))


def carve(buffer: Tensor, outline: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of a buffer of bytes that have the outline's names, shapes and types."""
    views, start = {}, 0
    for name, tensor in outline.items():
        views[name] = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += _padded_bytes(tensor)
    return views


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
