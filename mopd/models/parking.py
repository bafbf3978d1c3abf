"""Frees the device's memory of tensors whose values wait on the host, for models that take turns on a GPU.

Only the storages shrink and grow, as they do in FSDP. So whatever holds a tensor or a view of it, such as a tied head,
a fused layer or compiled code, stays valid. Nothing may read a parked tensor. Its address changes, so any CUDA graph
that reads it must be discarded.
"""

import gc
import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

ALIGNMENT = 256  # of each storage's copy, in bytes

_on_device: weakref.WeakSet["Parking"] = weakref.WeakSet()


class Parking:
    """The host's copies of one model's tensors. `park` and `fetch` may be repeated, and wait for their copies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[UntypedStorage, Tensor] = {}
        _on_device.add(self)

    def park(self, tensors: Iterable[Tensor], changed: Iterable[Tensor] = ()) -> None:
        """A tensor is copied to the host only if it has no copy yet, or is among those that have `changed` since.

        While another model of this process is on the device, torch keeps the freed memory for the next one to take.
        """
        if self not in _on_device:
            return
        storages = self._storages(tensors)
        new = [storage for storage in storages if storage not in self._copies]
        copies = self._copies | dict(zip(new, self._allocate([storage.nbytes() for storage in new]), strict=True))
        self._copies = {storage: copies[storage] for storage in storages}
        with self._copying():
            for storage in dict.fromkeys([*new, *self._storages(changed)]):
                self._copies[storage].copy_(self._bytes(storage), non_blocking=True)
        for storage in storages:
            storage.resize_(0)
        _on_device.remove(self)
        if self._device.type == "cuda" and not _on_device:
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()  # There is one for each stream on which a graph was recorded.
            torch.cuda.empty_cache()

    def fetch(self) -> None:
        """It copies a storage at a time, so that the inputs of a model that is at work can pass in between."""
        if self in _on_device:
            return
        for storage, copy in self._copies.items():
            storage.resize_(len(copy))
        with self._copying():
            for storage, copy in self._copies.items():
                self._bytes(storage).copy_(copy, non_blocking=True)
        _on_device.add(self)

    def on_host(self, tensor: Tensor) -> Tensor:
        """A view of the copy of a parked tensor, until the next `park`. Any other tensor is returned as it is."""
        if self in _on_device or (copy := self._copies.get(tensor.untyped_storage())) is None:
            return tensor
        typed = copy.view(tensor.dtype)
        return typed.as_strided(tensor.shape, tensor.stride(), typed.storage_offset() + tensor.storage_offset())

    def _storages(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        """Those that can be freed. On a CPU, prepacked weights and those that are mapped from a file stay in place."""
        plain = (tensor for tensor in tensors if tensor.device.type == self._device.type and not tensor.is_mkldnn)
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in plain)
        return [storage for storage in storages if storage.resizable() and storage.nbytes()]

    def _bytes(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _allocate(self, sizes: list[int]) -> list[Tensor]:
        """torch's own pinned memory would round each size up to a power of two."""
        if not sizes:
            return []
        padded = [size + -size % ALIGNMENT for size in sizes]
        memory = torch.frombuffer(mmap.mmap(-1, sum(padded), mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0))
            weakref.finalize(self, _unpin, memory).atexit = False
        return [part[:size] for part, size in zip(memory.split(padded), sizes, strict=True)]

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """On a GPU, the block's copies run on a stream of their own, beside another model's passes."""
        if self._device.type != "cuda":
            yield
            return
        # Streams come from a small pool for each priority, and graphs are recorded on those of the usual one.
        stream = torch.cuda.Stream(self._device, priority=-1)
        stream.wait_stream(torch.cuda.current_stream(self._device))  # Queued kernels may still use this memory.
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
