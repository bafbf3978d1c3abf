"""Attention over a pack on a CPU, as plain matrix products.

The pack is cut into tiles of consecutive tokens. A tile's keys are its own tokens and those that lead up to its first,
so a shared prefix is not computed again and little is masked. torch's fused kernel needs each sequence whole, and its
backward pass in bf16 is several times slower than these products.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mopd.base.arrays import Array
from mopd.models.packed.attention import Options
from mopd.models.packed.packing import Pack
from mopd.models.packed.probe import Design

NAME = "tiled_attention"
TILE = 32
# The tiles of one product have about this many pairs of a query and a key, so that their scores stay in the cache.
PAIRS = 2**16
# A tile with more keys computes its probabilities again in the backward pass, so that memory stays linear in length.
MOST_KEPT = 256
# On longer sequences the fused kernel is as fast. The second limit is for a pack in which most tokens are shared.
LONGEST, LONGEST_SHARED = 512, 2048


def serves(designs: Collection[Design]) -> bool:
    return not any(design.alters_scores for design in designs)


def fits(pack: Pack) -> bool:
    lengths = list(map(len, pack.places))
    return max(lengths) <= (LONGEST_SHARED if sum(lengths) >= 2 * pack.ids.shape[1] else LONGEST)


@dataclass(frozen=True)
class _Group:
    """B tiles, each of Q queries and K keys, for a layer with some number of key heads."""

    queries: Tensor  # [B * key heads * Q], rows of a layer's [N * key heads, any]
    keys: Tensor  # [B * key heads * K]
    bias: Tensor  # [B, 1, Q, 1, K], 0 where the query sees the key


class Attention:
    """As `Pack.attend`."""

    def __init__(self, pack: Pack, size: int = TILE) -> None:
        self._count = count = pack.ids.shape[1]
        self._positions, self._ends = np.zeros((2, count), np.int64)
        # A pack lists its tree of prefixes depth first, so the tokens that see one lie between it and its end.
        for end, places in pack.by_end.items():
            self._positions[places], self._ends[places] = np.arange(len(places)), end
        by_width = defaultdict(list)
        for start in range(0, count, size):
            own = np.arange(start, start + size)
            keys = np.concatenate([np.flatnonzero(self._ends[:start] > start), own[own < count]])
            # Few widths mean few products, and few shapes for oneDNN to prepare.
            step = size * max(1, len(keys) // (4 * size))
            keys = np.pad(keys, (0, -len(keys) % step), constant_values=-1)
            by_width[len(keys)].append((own, keys))
        self._tiles: list[tuple[Array, Array]] = []
        for width, tiles in by_width.items():
            for part in np.array_split(np.arange(len(tiles)), min(len(tiles), -(-len(tiles) * size * width // PAIRS))):
                self._tiles.append((np.stack([tiles[i][0] for i in part]), np.stack([tiles[i][1] for i in part])))
        self._plans: dict[tuple[int, int | None, int | None], tuple[list[_Group], Tensor]] = {}

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        heads = key.shape[1]
        if (kind := (heads, options.window, options.chunk)) not in self._plans:
            self._plans[kind] = self._plan(heads, options)
        # The heads that share a key are several queries of one head.
        rows = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            output: Tensor = _Tiled.apply(
                *(part.reshape(self._count * heads, -1) for part in rows), *self._plans[kind], options.scale
            )
        return output.view(1, self._count, query.shape[1], -1)

    def _plan(self, heads: int, options: Options) -> tuple[list[_Group], Tensor]:
        """The groups, and where each row's result is among theirs."""

        def rows(places: Array) -> Tensor:
            return torch.from_numpy(places[:, None] * heads + np.arange(heads)[:, None]).flatten()

        groups, positions = [], torch.from_numpy(self._positions)
        for own, keys in self._tiles:
            queries, known = own.clip(max=self._count - 1), keys.clip(min=0)  # Padding repeats a token.
            leads = (keys[:, None] >= 0) & (keys[:, None] <= queries[..., None])
            leads &= queries[..., None] < self._ends[known][:, None]
            seen = torch.from_numpy(leads) & options.sees(positions[queries][..., None], positions[known][:, None])
            groups.append(_Group(rows(queries), rows(known), torch.where(seen, 0, -torch.inf)[:, None, :, None]))
        return groups, torch.cat([rows(own) for own, _ in self._tiles]).argsort()[: self._count * heads]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, groups: list[_Group], back: Tensor, scale: float
    ) -> Tensor:
        outputs, kept, keeps = [], [], any(context.needs_input_grad)
        for group in groups:
            weights = _weights(group, *_operands(group, query, key), scale)
            values = value.index_select(0, group.keys).view(len(weights), -1, value.shape[1])
            outputs.append(torch.bmm(weights, values).view(len(group.queries), -1))
            kept.append(weights if keeps and weights.shape[2] <= MOST_KEPT else None)
        context.save_for_backward(query, key, value, *kept)
        context.plan = groups, back, scale
        return torch.cat(outputs).index_select(0, back)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *kept), (groups, back, scale) = context.saved_tensors, context.plan
        sizes = [len(group.queries) for group in groups]
        spread = gradient.new_zeros(sum(sizes), gradient.shape[1]).index_put_((back,), gradient)
        of_query, of_key, of_value = [], torch.zeros(key.shape), torch.zeros(value.shape)
        for group, weights, part in zip(groups, kept, spread.split(sizes), strict=True):
            queries, keys = _operands(group, query, key)
            weights = _weights(group, queries, keys, scale) if weights is None else weights
            values = value.index_select(0, group.keys).view(len(weights), -1, value.shape[1])
            part = part.view(len(weights), -1, value.shape[1])
            of_scores = torch._softmax_backward_data(torch.bmm(part, values.mT), weights, -1, weights.dtype)
            of_query.append(torch.bmm(of_scores, keys).view(len(group.queries), -1))
            of_key.index_add_(0, group.keys, torch.bmm(of_scores.mT, queries).flatten(0, 1).float())
            of_value.index_add_(0, group.keys, torch.bmm(weights.mT, part).flatten(0, 1).float())
        return torch.cat(of_query).index_select(0, back).mul_(scale), of_key.mul_(scale), of_value, None, None, None


def _operands(group: _Group, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """[B * key heads, Q * the heads that share a key, D] and [B * key heads, K, D]."""
    keys = key.index_select(0, group.keys).view(-1, group.bias.shape[-1], key.shape[1])
    return query.index_select(0, group.queries).view(len(keys), -1, key.shape[1]), keys


def _weights(group: _Group, queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """The scores are in float32, as in a fused kernel: bf16 would round a score of 40 by an eighth of a nat."""
    scores, (tiles, _, size, _, width) = torch.bmm(queries.float(), keys.float().mT), group.bias.shape
    by_tile = scores.view(tiles, len(scores) // tiles, size, -1, width)
    torch.add(group.bias, by_tile, alpha=scale, out=by_tile)
    return scores.softmax(-1).to(queries.dtype)
