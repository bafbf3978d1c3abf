"""A model's tensors as its files store them, read a few rows at a time so that no file is ever in memory whole."""

import json
import math
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from mopd.base.errors import InputError
from mopd.base.run_folder import is_checkpoint
from mopd.config import ModelConfig
from mopd.hub import reading, skeleton

FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class WeightFiles:
    def __init__(self, source: ModelConfig) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, str] = {}
        self._floats: dict[str, tuple[torch.dtype, int]] = {}  # each one's type, and where it starts in its file
        with reading("model", source.model):
            for file in _weight_files(source):
                if file.endswith(".bin"):
                    shapes = {name: tuple(tensor.shape) for name, tensor in _unpickled(file).items()}
                else:
                    with safe_open(file, "pt") as opened:
                        shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
                    self._floats |= _locate_floats(file)
                self.shapes |= shapes
                self._files |= dict.fromkeys(shapes, file)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Reads a tensor or some of its rows."""
        if (file := self._files[name]).endswith(".bin"):
            return _unpickled(file)[name][rows or ...].clone()
        if rows and name in self._floats:
            return self._read_rows(name, rows)
        with safe_open(file, "pt", backend="pread") as opened:
            tensor: Tensor = opened.get_tensor(name)
            return tensor[rows] if rows else tensor

    def _read_rows(self, name: str, rows: slice) -> Tensor:
        """safetensors would map the file, and must then reopen it for each piece or let its pages accumulate."""
        (dtype, start), (count, *row) = self._floats[name], self.shapes[name]
        wanted = range(count)[rows]
        tensor = torch.empty(len(wanted), *row, dtype=dtype, device="cpu")
        with Path(self._files[name]).open("rb") as file:
            file.seek(start + wanted.start * math.prod(row) * dtype.itemsize)
            if file.readinto(tensor.flatten().view(torch.uint8).numpy().data) != tensor.nbytes:
                raise InputError(f"{self._files[name]} ends within {name}; it has changed since it was opened")
        return tensor


def holds_weights(name: str) -> bool:
    """Whether a model or an adapter is a folder with weights, or a part of a checkpoint."""
    files = (file for pattern in ("*.safetensors", "*.bin") for file in Path(name).glob(pattern))
    return any(files) or is_checkpoint(Path(name).parent)


def falsely_tied(source: ModelConfig) -> str | None:
    """A tensor that the config ties to another, and that a local folder stores with other values."""
    if any(Path(source.model).glob("model*.safetensors")):
        files = WeightFiles(source)
        for names in (skeleton(source, torch.float32).all_tied_weights_keys or {}).items():
            if set(names) <= files.shapes.keys() and not torch.equal(*map(files.read, names)):
                return str(names[0])
    return None


def _weight_files(source: ModelConfig) -> list[str]:
    def fetch(name: str, required: bool) -> Any:
        options = {"revision": source.revision, "_raise_exceptions_for_missing_entries": required}
        return transformers.utils.cached_file(source.model, name, **options)

    for name in FILES:
        if (path := fetch(name, required=False)) and name.endswith(".json"):
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            return [fetch(shard, required=True) for shard in sorted(shards)]
        if path:
            return [path]
    raise InputError("it has no weights: model.safetensors is missing")


def _locate_floats(file: str) -> dict[str, tuple[torch.dtype, int]]:
    """From the header of a file that safetensors has accepted."""
    with Path(file).open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        header.pop("__metadata__", None)
        floats = ((name, entry) for name, entry in header.items() if entry["dtype"] in FLOATS)
        return {name: (FLOATS[entry["dtype"]], opened.tell() + entry["data_offsets"][0]) for name, entry in floats}


def _unpickled(file: str) -> dict[str, Tensor]:
    """The format of torch before 1.6 cannot be mapped."""
    return dict(torch.load(file, map_location="cpu", mmap=is_zipfile(file), weights_only=True))
