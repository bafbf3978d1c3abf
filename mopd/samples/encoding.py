"""A group of samples as a payload. Its arrays are in the safetensors format, in the payload or in a file beside it."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from mopd.base.arrays import Array
from mopd.base.errors import CrashError
from mopd.data.image_store import refer, resolve
from mopd.samples.prompt import Prompt
from mopd.samples.sample import ARRAYS, INT, SIGNAL, Outline, Sample, Versions
from mopd.v1 import sample_pb2 as pb

PROMPT, TURNS = "prompt.ids", "turns.json"  # These are stored as if they were arrays of the sample.
_ALWAYS_READ = {PROMPT, "response", "mask"}

_reader = ThreadPoolExecutor(1, "read-ahead")


def array_bytes(samples: Sequence[Sample]) -> int:
    return sum(values.nbytes for sample in samples for values in _stored(sample).values())


def pack_group(samples: Sequence[Sample], folder: Path | None = None, file: str = "") -> bytes:
    """With a `folder`, it writes the arrays to `file` in there, and the payload only says where they are."""
    group, arrays = pb.Group(), dict[str, Array]()
    for index, sample in enumerate(samples):
        stored = _stored(sample)
        arrays |= {f"{index}/{name}": values for name, values in stored.items()}
        message = group.samples.add(**_scalars(sample), prompt_key=sample.prompt.key, arrays=stored)
        message.images.extend(map(refer, sample.prompt.images))
        if folder:
            message.length, message.active_tokens = sample.length, sample.active_tokens
            if versions := sample.sampled_by:
                message.oldest_version, message.mixed_versions = versions.oldest, versions.is_mixed
    encoded = safetensors.numpy.save(arrays)
    if folder:
        group.file = file
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(encoded)
    else:
        group.arrays = encoded
    return group.SerializeToString()


def unpack_group(payload: bytes, folder: Path) -> list[Outline]:
    """Arrays that lie in a file of `folder` stay there until their sample is read."""
    group = pb.Group.FromString(payload)
    if not group.file:
        arrays = safetensors.numpy.load(group.arrays)
        return [
            _sample(message, {name: arrays[f"{index}/{name}"] for name in message.arrays})
            for index, message in enumerate(group.samples)
        ]
    if Path(group.file).is_absolute() or ".." in Path(group.file).parts:
        raise CrashError(f"a sample names the file {group.file[:200]!r}, which is not in {folder}")
    return [StoredSample(message, folder / group.file, index) for index, message in enumerate(group.samples)]


def read_ahead(samples: Iterable[Outline]) -> None:
    """Brings these samples' files into the operating system's cache, in the background."""
    for path in dict.fromkeys(sample.origin for sample in samples if isinstance(sample, StoredSample)):
        _reader.submit(lambda path: len(path.read_bytes()), path)


class StoredSample(Outline):
    """It keeps nothing that it reads, so a rank holds only the arrays of the micro-batch that it is training on."""

    length, active_tokens = 0, 0
    sampled_by: Versions | None = None
    array_names: Collection[str] = ()
    origin: Path = Path()  # the file, which holds the samples of one prompt

    def __init__(self, message: pb.Sample, file: Path, index: int) -> None:
        super().__init__(**_received_scalars(message))
        self._message, self.origin, self._index = message, file, index
        self.length, self.active_tokens = message.length, message.active_tokens
        self.array_names = set(message.arrays) - {PROMPT, TURNS}
        if "versions" in self.array_names:
            self.sampled_by = Versions(message.oldest_version, message.mixed_versions)

    def read(self, only: Collection[str] | None = None) -> Sample:
        names = [name for name in self._message.arrays if only is None or name in only or name in _ALWAYS_READ]
        try:
            # A mapped file that a network volume loses would kill the process with a signal.
            with safe_open(self.origin, "numpy", backend="pread") as file:
                return _sample(self._message, {name: file.get_tensor(f"{self._index}/{name}") for name in names})
        except (OSError, SafetensorError) as error:
            # It is not a MopdError, which every rank would have to raise together. The trainer starts again.
            raise OSError(f"cannot read sample {self.id} from {self.origin}: {error}") from error


def _stored(sample: Sample) -> dict[str, Array]:
    """Each array is made contiguous, since safetensors would silently scramble a strided one."""
    arrays = {PROMPT: np.ascontiguousarray(sample.prompt.ids, INT)}
    for name, values in sample.arrays.items():
        arrays[name] = ARRAYS.get(name, SIGNAL).cast(values)
    if sample.turns:
        arrays[TURNS] = np.frombuffer(json.dumps(sample.turns, default=str).encode(), "u1")
    return arrays


def _sample(message: pb.Sample, arrays: Mapping[str, Array]) -> Sample:
    rest = dict(arrays)
    prompt = Prompt(rest.pop(PROMPT), message.prompt_key, tuple(map(resolve, message.images)))
    sample = Sample(prompt=prompt, response=rest.pop("response"), mask=rest.pop("mask"), **_received_scalars(message))
    if TURNS in rest:
        sample.turns = json.loads(rest.pop(TURNS).tobytes())
    sample.attach(rest)
    return sample


def _scalars(sample: Sample | pb.Sample) -> dict[str, Any]:
    return {name: getattr(sample, name) for name in Outline.__dataclass_fields__}


def _received_scalars(message: pb.Sample) -> dict[str, Any]:
    maps = {name: dict(getattr(message, name)) for name in ("metrics", "seconds", "fast_paths")}
    return _scalars(message) | maps | {"reward": message.reward if message.HasField("reward") else None}
