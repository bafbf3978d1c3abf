"""Writes a checkpoint's tensors in the format of `torch.distributed.checkpoint`, while training goes on."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.utils.serialization import config as serialization

from mopd.base.run_folder import flush, sha256
from mopd.runs.checkpoint_files import word_sum
from mopd_trainer.ranks import Ranks


class Written(NamedTuple):
    checksum: int
    digests: dict[str, str]  # by file


def write_tensors(folder: Path, state: Mapping[str, Any], ranks: Ranks, on_read: Callable[[], None]) -> Written:
    """Every rank calls it, and gets the whole result. After `on_read`, this rank's tensors may change."""
    writer = _Writer(folder, f"__{ranks.rank}_0.distcp", on_read)
    # torch never reads these checksums, and each file has a digest.
    with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
        dcp.save(dict(state), storage_writer=writer, process_group=ranks.group, no_dist=ranks.count == 1)
    checksums, digests = zip(*ranks.gather([writer.checksum, writer.digests]), strict=True)
    return Written(sum(checksums) % 2**32, {name: digest for own in digests for name, digest in own.items()})


class _Writer(dcp.FileSystemWriter):
    """Holds a copy of at most one tensor. torch's own keeps each copy from a GPU until the whole file is written."""

    def __init__(self, folder: Path, name: str, on_read: Callable[[], None]) -> None:
        super().__init__(folder)
        self._file, self._on_read = folder / name, on_read
        self.checksum, self.digests = 0, dict[str, str]()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results, stored = [], dict[Hashable, tuple[_StorageInfo, int, object]]()
        with self._file.open("wb") as file:
            for item in plan.items:
                data, start = planner.resolve_data(item), file.tell()
                if (key := item.index if isinstance(data, BytesIO) else _identity(data)) not in stored:
                    words = _write(data, file)
                    # While `data` is held, no other tensor has its address.
                    stored[key] = _StorageInfo(self._file.name, start, file.tell() - start), words, data
                place, words, _ = stored[key]  # The names of a tied tensor share one place.
                self.checksum += words
                results.append(WriteResult(item.index, place.length, place))
        self._on_read()
        with ThreadPoolExecutor(1) as thread:  # One waits for the disk, and the other for the processor.
            flushed = thread.submit(flush, self._file)
            self.digests[self._file.name] = sha256(self._file)
            flushed.result()
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done


def _identity(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _write(data: Tensor | BytesIO, file: Any) -> int:
    """Returns the data's part of the checksum."""
    if isinstance(data, BytesIO):
        file.write(data.getbuffer())
        return 0
    tensor = data.detach().cpu()
    # torch would write all of a view's storage.
    torch.save(tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone(), file)
    return word_sum(tensor)
