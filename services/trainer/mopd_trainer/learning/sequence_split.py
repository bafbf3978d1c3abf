"""Splits each pass's tokens over several ranks, as DeepSpeed's Ulysses does.

Most of a layer works token by token, so a rank runs it on its own slice of the pack. For attention, a convolution or
the delta rule, the ranks trade their slices of the tokens for slices of the heads or channels, and then trade back.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from mopd.models.batch import Batch
from mopd.models.model import CausalModel
from mopd.models.packed.attention import Options
from mopd.models.packed.boundaries import Operations


class SequenceSplit:
    def __init__(self, ranks: DeviceMesh) -> None:
        """`ranks` share each pass."""
        self.group, self.size, self.place = ranks.get_group(), ranks.size(), ranks.get_local_rank()

    def states(self, model: CausalModel, batch: Batch) -> Tensor:
        """As `CausalModel.states`, for a pack. Each rank gets all of them, and their gradients are summed."""
        assert batch.positions is not None and batch.wanted is not None
        ids, positions = (self.part(row.movedim(-1, 0)).movedim(0, -1) for row in (batch.ids, batch.positions))
        whole, inputs = _Whole(self, batch), {name: self.part(rows[0])[None] for name, rows in batch.inputs.items()}
        own = replace(batch, ids=ids, positions=positions, inputs=inputs, attend=whole.attend, mix=whole)
        hidden, _ = model.forward(own)
        return self._trade(hidden.expand(self.size, -1, -1)).flatten(0, 1).index_select(0, batch.wanted)

    def part(self, rows: Tensor) -> Tensor:
        """This rank's part of a tensor that has a row for each token of a pack. The last part ends in zeros."""
        return self._padded(rows).chunk(self.size)[self.place]

    def own(self, chunks: Callable[[int], Iterator[slice]], positions: int) -> Iterator[slice]:
        """This rank's share of the positions, in chunks."""
        start, end = (positions * place // self.size for place in (self.place, self.place + 1))
        return (slice(start + chunk.start, min(end, start + chunk.stop)) for chunk in chunks(end - start))

    def to_heads(self, states: Tensor, tokens: int) -> Tensor:
        """[N / size, heads, ...] to [N, heads / size, ...], for a pack of so many tokens."""
        return self._trade(states.unflatten(1, (self.size, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]

    def to_tokens(self, states: Tensor) -> Tensor:
        """The reverse of `to_heads`."""
        return self._trade(self._padded(states).unflatten(0, (self.size, -1))).transpose(0, 1).flatten(1, 2)

    def _padded(self, rows: Tensor) -> Tensor:
        return pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % self.size))

    def _trade(self, pieces: Tensor) -> Tensor:
        """Sends piece i of [size, ...] to rank i, and returns the pieces that came, by their senders."""
        traded: Tensor = _Trade.apply(pieces, self.group)
        return traded


class _Whole(Operations):
    """Runs a batch's own attention and operations on all of its tokens, for this rank's heads."""

    def __init__(self, split: SequenceSplit, batch: Batch) -> None:
        self._split, self._tokens = split, batch.ids.shape[1]
        self._attend: Any = batch.attend
        self._operations: Any = batch.mix

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Queries, keys and values [1, heads, N / size, D] to [1, N / size, heads, D]."""
        parts = self._to_heads(*(part.transpose(1, 2) for part in (query, key, value)))
        options = replace(options, sinks=self._share(options.sinks))
        return self._split.to_tokens(self._attend(layer, *(part.transpose(1, 2) for part in parts), options)[0])[None]

    def convolve(
        self, own: Any, states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **rest: Any
    ) -> Tensor:
        [whole] = self._to_heads(states.mT)
        output = self._operations.convolve(own, whole.mT, self._share(weight), self._share(bias), activation, **rest)
        return self._split.to_tokens(output.mT[0])[None].mT

    def recur(self, own: Any, *states: Tensor, g: Tensor, beta: Tensor, **rest: Any) -> tuple[Tensor, None]:
        *whole, g, beta = self._to_heads(*states, g, beta)
        return self._split.to_tokens(self._operations.recur(own, *whole, g=g, beta=beta, **rest)[0][0])[None], None

    def _to_heads(self, *parts: Tensor) -> list[Tensor]:
        """Each [1, N / size, heads, ...]. Where there are too few heads of keys to go round, the ranks get copies."""
        most, size = max(part.shape[2] for part in parts), self._split.size
        ample = (part.repeat_interleave(most // part.shape[2], 2) if part.shape[2] % size else part for part in parts)
        return [self._split.to_heads(part[0], self._tokens)[None] for part in ample]

    def _share(self, weights: Tensor | None) -> Tensor | None:
        return None if weights is None else weights.chunk(self._split.size)[self._split.place]


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pieces: Tensor, group: Any) -> Tensor:
        context.group, pieces = group, pieces.contiguous()
        dist.all_to_all_single(received := torch.empty_like(pieces), pieces, group=group)
        return received

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Trade.apply(gradients[0], context.group), None
