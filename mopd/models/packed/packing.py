"""Lays sequences end to end with no padding, and a prefix that several share only once.

Only attention and mixers join one token to another, so all else sees each distinct token once. Attention gathers each
sequence whole again and runs as a plain causal batch, or on a GPU as one call of `mopd.models.kernels.varlen`. So does
a mixer, unless `mopd.models.packed.boundaries` serves it.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.models.architecture import LINEAR, Architecture, is_delta_rule
from mopd.models.batching import micro_batches
from mopd.models.packed import attention
from mopd.samples.prompt import Prompt

T = TypeVar("T")

# In attention, a shared token still takes about this share of a token's memory.
SHARED_COST = 1 / 8
NOTHING = Prompt(np.zeros(0, np.int32))


def can_pack(architecture: Architecture) -> bool:
    """Whether its modules allow packing. A model that has weights is also tried, by `CausalModel`."""
    if not architecture.has_standard_attention:
        return False
    layers = architecture.layers
    has_positions = "position_ids" in inspect.signature(architecture.module.get_decoder().forward).parameters
    hides_a_recurrence = any(layer.kind == LINEAR and not layer.mixer for layer in layers)
    return has_positions and any(layer.attention for layer in layers) and not hides_a_recurrence


def check_split(architecture: Architecture, ranks: int) -> None:
    """Raises InputError unless a pack of this model can be split over so many ranks."""
    mixed = [layer for layer in architecture.layers if layer.mixer]
    if not can_pack(architecture) or not all(layer.has_plain_mixer for layer in mixed):
        raise InputError(
            "training.sequence_ranks: samples can be split only in a model that packs and has no state-space layers, "
            f"which the student ({architecture.family}) is not; leave it out"
        )
    counts = [("attention heads", layer.heads) for layer in architecture.layers if layer.attention]
    for mixer in (layer.mixer for layer in mixed):
        if is_delta_rule(mixer):
            counts.append(("heads of linear attention", mixer.num_v_heads))
        convolution = next(part for part in mixer.children() if isinstance(part, nn.Conv1d))
        counts.append(("channels of a convolution", convolution.in_channels))
    for name, count in counts:
        if count % ranks:
            raise InputError(f"training.sequence_ranks: {ranks} must divide the student's {count} {name}")


def packs(
    items: Iterable[T], tokens: Callable[[T], Prompt], budget: int, shared_cost: float = SHARED_COST
) -> list[list[T]]:
    """Groups items into packs of at most `budget` tokens, with shared prefixes together. A longer item goes alone."""
    batches: list[list[T]] = []
    size, before = 0.0, NOTHING
    for sequence, item in sorted(((tokens(item), item) for item in items), key=lambda pair: pair[0].sort_key):
        size += len(sequence) - before.shared_with(sequence) * (1 - shared_cost)
        if not batches or size > budget:
            batches.append([])
            size = len(sequence)
        batches[-1].append(item)
        before = sequence
    return batches


def unshared(sequences: Iterable[Prompt]) -> Iterator[range]:
    """For each sequence, the positions that a pack computes, leaving out the prefix shared with an earlier one."""
    ordered = sorted(sequences, key=lambda sequence: sequence.sort_key)
    return (range(before.shared_with(sequence), len(sequence)) for before, sequence in pairwise([NOTHING, *ordered]))


class Pack:
    """Sequences as N distinct tokens. `places[i]` says where each token of sequence i is among those."""

    def __init__(self, sequences: Sequence[Prompt], device: torch.device) -> None:
        self.device = device
        self.places: list[Array] = [np.zeros(0, np.int64)] * len(sequences)
        ids, positions, count, before = [], [], 0, None
        for index in sorted(range(len(sequences)), key=lambda i: sequences[i].sort_key):
            sequence = sequences[index]
            start = 0 if before is None else sequences[before].shared_with(sequence)
            own = np.arange(count, count := count + len(sequence) - start)
            self.places[index] = np.concatenate([self.places[before or 0][:start], own])
            ids.append(sequence.ids[start:])
            positions.append(np.arange(start, len(sequence)))
            before = index
        self.ids, self.positions = self.tensor(ids)[None], self.tensor(positions)[None]

    @cached_property
    def by_end(self) -> dict[int, Array]:
        """The places of each distinct sequence, by the end of its own tokens, which begin at the end before it."""
        return dict(sorted({int(places[-1]) + 1: places for places in self.places}.items()))

    def tensor(self, parts: Sequence[Array]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self.device, torch.long)

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: attention.Options) -> Tensor:
        """Each [1, heads, N, D], to [1, N, heads, D]."""

        def causal(*rows: Tensor) -> Tensor:
            query, key, value = (part.transpose(1, 2) for part in rows)
            return attention.causal(query, key, value, options)

        return self.by_rows(causal, *(part.transpose(1, 2) for part in (query, key, value)))

    def attend_ahead(
        self, ahead: Tensor, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: attention.Options
    ) -> Tensor:
        """As `attend`, where each token also sees as many later ones as `ahead` [N] says."""

        def masked(further: Tensor, *rows: Tensor) -> Tensor:
            query, key, value = (part.transpose(1, 2) for part in rows)
            positions = torch.arange(further.shape[1], device=self.device)
            seen = options.sees(positions[:, None], positions, further[:, None, :, None])
            return attention.masked(query, key, value, seen, options)

        return self.by_rows(masked, ahead[None], *(part.transpose(1, 2) for part in (query, key, value)))

    def mix(self, mixer: Any, forward: Callable[..., Tensor], states: Tensor) -> Tensor:
        """[1, N, H] through a mixer, which sees each sequence alone."""
        return self.by_rows(forward, states)

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Applies a causal function of padded rows [B, L, ...] to each sequence of the inputs [1, N, ...]."""
        shapes, spread, back = self._batches
        sizes = [rows * width for rows, width in shapes]
        pieces = (part.squeeze(0).index_select(0, spread).split(sizes) for part in inputs)
        outputs = [
            function(*(part.unflatten(0, shape) for part in parts)).flatten(0, 1)
            for shape, *parts in zip(shapes, *pieces, strict=True)
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, back)[None]

    @cached_property
    def _batches(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """The shapes of the padded batches, the token in each of their places, and a place of each token."""
        # Padding goes on the right, where no earlier position can see it.
        batches = micro_batches(self.places, len, budget=2**62)
        shapes = [(len(batch), len(batch[0])) for batch in batches]
        spread = np.full(sum(rows * width for rows, width in shapes), -1)
        start = 0
        for batch in batches:
            for places in batch:
                spread[start : start + len(places)] = places
                start += len(batch[0])
        back = np.unique(spread, return_index=True)[1][-self.ids.shape[1] :]
        return shapes, self.tensor([spread.clip(min=0)]), self.tensor([back])
