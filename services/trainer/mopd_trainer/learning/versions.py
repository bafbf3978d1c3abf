"""What the student hands to the routes for weights.

While training waits, each rank only copies its own slices to host memory. Rank 0 then fetches them a bucket at a time,
whenever a route reads one, over a process group that training does not use. So no rank holds a whole version.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from mopd.base.errors import PeerLostError
from mopd.config.weight_routes import BUCKET_BYTES
from mopd.models.stored.weight_writer import by_layer
from mopd.weights.tensors import LazySnapshot, Snapshot
from mopd_trainer.learning import sharding
from mopd_trainer.ranks import Ranks, is_lost_peer

Tensors = dict[str, Tensor]
# The shape of a slice, and where it starts in its tensor.
Box = tuple[tuple[int, ...], tuple[int, ...]]

# A run may publish only at its start and its end.
IDLE = timedelta(days=3650)


class _Slices(dict[str, Tensor]):
    """One rank's part of one version. Unlike a dict, it can be referred to weakly."""


class Versions:
    """Every rank makes one, and takes part in each version: rank 0 by either method, and the others by `snapshot`."""

    def __init__(
        self,
        ranks: Ranks,
        policy: Tensors,
        dtype: torch.dtype,
        convert: Callable[[Tensors], Tensors] = dict,
        only_file: str | None = None,
    ) -> None:
        """`convert` puts a layer of `policy` into the engine's layout. With `only_file`, a version is that one file."""
        self._ranks, self._policy, self._dtype, self._convert = ranks, policy, dtype, convert
        self._buckets: list[list[list[str]]] = []  # of layers, of names
        outlines: list[Tensors] = []
        for layer in by_layer(policy):
            if not outlines or (not only_file and sum(t.nbytes for t in outlines[-1].values()) >= BUCKET_BYTES):
                self._buckets.append([])
                outlines.append({})
            self._buckets[-1].append(layer)
            outlines[-1] |= convert({name: self._empty(name, "meta") for name in layer})
        self._outline = {only_file or f"model-{n:05d}.safetensors": bucket for n, bucket in enumerate(outlines, 1)}
        # Of the ranks that have the same slice, the first keeps it.
        self._boxes: dict[str, dict[int, Box]] = {name: {} for name in policy}
        for rank, boxes in enumerate(ranks.gather([_box(tensor) for tensor in policy.values()])):
            for kept, (shape, start) in zip(self._boxes.values(), boxes, strict=True):
                if (box := (tuple(shape), tuple(start))) not in kept.values() and 0 not in shape:
                    kept[rank] = box
        self._numbers, self._tags, self._turn = count(), count(), threading.Lock()
        # Rank 0's slices last as long as a route holds their snapshot, and the other ranks follow it.
        self._kept = weakref.WeakValueDictionary[int, _Slices]() if ranks.leads else dict[int, _Slices]()
        self._group = dist.new_group(backend="gloo") if ranks.count > 1 else None
        if not ranks.leads:
            threading.Thread(target=self._serve, name="versions", daemon=True).start()

    @torch.no_grad()
    def snapshot(self, copy: bool = True) -> Snapshot:
        """The weights as they are now. Only rank 0's has buckets. Without `copy`, it may be the weights themselves."""
        if (wanted := self._ranks.gather(list(self._kept))[0]) is None:
            for name in self._policy:  # Rank 0 is in `copy_into`.
                self._gathered(name)
            return {}
        for number in set(self._kept).difference(wanted):
            self._kept.pop(number, None)
        names = (name for name in self._policy if self._ranks.rank in self._boxes[name])
        own = ((name, sharding.local(self._policy[name].detach())) for name in names)
        slices = self._kept[number := next(self._numbers)] = _Slices(
            (name, part.to(self._dtype).to("cpu", copy=copy and part.dtype == self._dtype).contiguous())
            for name, part in own
        )
        self._ranks.gather(None)  # Rank 0 must not ask for slices that are not there yet.
        return LazySnapshot(self._outline, partial(self._fetch, number, slices)) if self._ranks.leads else {}

    @torch.no_grad()
    def copy_into(self, targets: Mapping[str, Tensor]) -> None:
        self._ranks.gather(None)
        for name in self._policy:
            targets[name].copy_(self._gathered(name))

    def _gathered(self, name: str) -> Tensor:
        return sharding.gathered(self._policy[name].detach().to(self._dtype))

    def _empty(self, name: str, device: str) -> Tensor:
        return torch.empty(self._policy[name].shape, dtype=self._dtype, device=device)

    def _fetch(self, number: int, own: _Slices, file: str) -> Tensors:
        """Any of rank 0's threads may call it."""
        index, bucket = list(self._outline).index(file), Tensors()
        with self._turn:
            tag = next(self._tags) % 2**30 + 1  # What a failed fetch left unread is never taken for a later one's.
            try:
                for rank in range(1, self._ranks.count):
                    dist.send(torch.tensor([number, index, tag]), rank, self._group)
                for layer in self._buckets[index]:
                    bucket |= self._convert({name: self._assemble(name, own, tag) for name in layer})
            except RuntimeError as error:
                if is_lost_peer(error):
                    raise PeerLostError(f"lost another rank: {str(error).splitlines()[0]}") from error
                raise
        return bucket

    def _assemble(self, name: str, own: _Slices, tag: int) -> Tensor:
        if list(self._boxes[name]) == [0]:
            return own[name]
        whole, arriving = self._empty(name, "cpu"), []
        for rank, (shape, start) in self._boxes[name].items():
            place = whole[tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))]
            if rank == 0:
                place.copy_(own[name])
            else:
                buffer = place if place.is_contiguous() else whole.new_empty(shape)
                arriving.append((self._receive(buffer, rank, tag), place, buffer))
        for work, place, buffer in arriving:
            work.wait()
            place.copy_(buffer)  # Onto itself, this does nothing.
        return whole

    def _receive(self, tensor: Tensor, rank: int, tag: int = 0) -> dist.Work:
        work = dist.irecv(tensor, rank, self._group, tag)
        assert work is not None  # Every rank is in the group.
        return work

    def _serve(self) -> None:
        request = torch.empty(3, dtype=torch.int64)
        with suppress(RuntimeError):  # Rank 0 has ended, which this rank's main thread will find too.
            while True:
                self._receive(request, 0).wait(IDLE)
                self._send(*request.tolist())

    def _send(self, number: int, index: int, tag: int) -> None:
        slices = self._kept[number]
        for name in (name for layer in self._buckets[index] for name in layer if name in slices):
            dist.send(slices[name], 0, self._group, tag)


def _box(tensor: Tensor) -> Box:
    if not isinstance(tensor, DTensor):
        return tuple(tensor.shape), (0,) * tensor.ndim
    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
