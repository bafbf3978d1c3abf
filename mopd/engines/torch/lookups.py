"""A decoding step's attention on a CPU, as two weighted sums of a table's rows.

torch's attention makes two tiny matrix products for each head of each stream, and spends most of its time preparing
them. `embedding_bag` does the same arithmetic for the whole batch in one call, about as fast as memory can be read. A
query's scores are a sum of rows of the transposed keys, and its output is a sum of the values that it sees.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mopd.engines.torch.caches import KEYS, VALUES, Cache, Held, ring_size
from mopd.engines.torch.steps import Step
from mopd.models import fast_paths
from mopd.models.packed import attention

NAME = "lookup_attention"
# Without FBGEMM, which is for x86, `embedding_bag` is a plain loop.
USABLE = "fbgemm" in torch.backends.quantized.supported_engines


class LookupCache(Cache):
    """Its keys have the usual shape, and are a view of a table [rows, heads, D + 1, width] whose last row is -1."""

    def _allocate(self, module: Any, name: str, like: Held) -> Tensor:
        if name != KEYS or VALUES not in like:
            return super()._allocate(module, name, like)
        return _transposed_keys(like[name], *self._shape(module, like[name]))

    def _in_memory(self, name: str, held: Held) -> Tensor:
        return _table(held[name]) if name == KEYS and VALUES in held else held[name]


class _Bags(NamedTuple):
    """What a step looks up in each layer of one design. There is a bag for each head of each row."""

    key_rows: Tensor
    key_starts: Tensor
    mask: Tensor  # [rows, 1, width], to add to the scores
    seen: Tensor  # the entries of the scores that count
    value_rows: Tensor
    value_starts: Tensor
    new_keys: Tensor  # the entries of the table that the new tokens fill
    new_values: Tensor

    @classmethod
    def of(cls, targets: Tensor, seen: Tensor, heads: int, keys: Tensor) -> "_Bags":
        """`seen` is [rows, up to the width of `keys`]."""
        rows, (key_heads, width, depth) = len(seen), keys.shape[1:]
        seen = pad(seen, (0, width - seen.shape[1]))
        key_head = torch.arange(rows * heads) // (heads // key_heads)
        key_rows = (key_head[:, None] * (depth + 1) + torch.arange(depth + 1)).flatten()
        counts = seen.sum(1).repeat_interleave(heads)
        entries = seen.repeat_interleave(heads, 0).flatten().nonzero()[:, 0]
        value_rows = entries + ((key_head - torch.arange(rows * heads)) * width).repeat_interleave(counts)
        mask = torch.zeros(rows, 1, width).masked_fill(~seen[:, None], -torch.inf)
        key_starts = torch.arange(0, len(key_rows), depth + 1)
        lines, depths = torch.arange(rows * key_heads)[:, None], torch.arange(depth)
        places = targets.repeat_interleave(key_heads)[:, None]
        new = (lines * (depth + 1) + depths) * width + places, (lines * width + places)[:, 0]
        return cls(key_rows, key_starts, mask, entries, value_rows, counts.cumsum(0) - counts, *new)


@dataclass(frozen=True)
class LookupStep(Step):
    _bags: dict[tuple[object, ...], _Bags] = field(default_factory=dict)

    def attend(self, held: Held, query: Tensor, key: Tensor, value: Tensor, options: attention.Options) -> Tensor:
        if VALUES not in held or options.softcap is not None or options.sinks is not None:
            return super().attend(held, query, key, value, options)
        keys, values, (rows, heads, _, depth) = held[KEYS], held[VALUES], query.shape
        width = keys.shape[2]
        if (design := (options.window, options.chunk, heads, keys.shape)) not in self._bags:
            targets, seen = self.reach(options)
            self._bags[design] = _Bags.of(targets, seen[:, : ring_size(options)], heads, keys)
        bags, keys, values = self._bags[design], _table(keys).view(-1, width), values.view(-1, value.shape[3])
        keys.put_(bags.new_keys, key)
        values.index_copy_(0, bags.new_values, value.reshape(-1, value.shape[3]))
        # A sum is rounded to the table's type, and in bf16 a large score would lose too much. So the last row takes
        # the new token's own score from each, which changes no softmax.
        query = query.reshape(rows, key.shape[1], -1, depth)
        weights = torch.cat([query, (query * key).sum(-1, keepdim=True)], -1)
        scores = _sums(keys, bags.key_rows, bags.key_starts, weights.view(-1))
        shares = torch.add(bags.mask, scores.view(rows, heads, width), alpha=options.scale).softmax(-1)
        shares = shares.view(-1).index_select(0, bags.seen).to(values.dtype)
        return _sums(values, bags.value_rows, bags.value_starts, shares).view(rows, 1, heads, -1)


@torch.inference_mode()
def serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to use it, after a comparison with torch's attention."""
    if device.type != "cpu" or not USABLE:
        return False
    random = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(shape, generator=random).to(dtype) for shape in [(3, 4, 1, 16), (3, 2, 24, 16), (3, 2, 24, 16)]
    )
    where = torch.arange(3), torch.tensor([[19], [0], [7]]), torch.arange(20), None

    def results(step: Step, held_keys: Tensor) -> fast_paths.Results:
        held = {KEYS: held_keys.copy_(keys), VALUES: values.clone()}
        return lambda: [step.attend(held, query, keys[:, :, -1:], values[:, :, -1:], attention.Options(0.25))]

    fast = results(LookupStep(*where), _transposed_keys(keys, *keys.shape))
    return fast_paths.proves(NAME, fast, results(Step(*where), keys.clone()), dtype)


def _sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, starts, per_sample_weights=weights)[0]


def _transposed_keys(like: Tensor, rows: int, heads: int, width: int, depth: int) -> Tensor:
    table = like.new_zeros(rows, heads, depth + 1, width)
    table[:, :, -1] = -1
    return table[:, :, :-1].mT


def _table(keys: Tensor) -> Tensor:
    rows, heads, width, depth = keys.shape
    return keys.as_strided((rows, heads, depth + 1, width), (*keys.stride()[:2], width, 1))
