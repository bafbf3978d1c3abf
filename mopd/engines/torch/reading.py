"""What the layers do in a pass of the packed decoder that reads prompts into the cache."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mopd.base.arrays import Array
from mopd.engines.torch import latents, mixers
from mopd.engines.torch.caches import KEYS, VALUES, Cache, Held, positions_in_ring, ring_size
from mopd.models.batching import micro_batches
from mopd.models.packed import attention

# How many entries of a mask, or scores, exist at one time while a chunk attends to the cache.
BLOCK_SCORES = 2**27


class Span(NamedTuple):
    """The tokens that a pass adds to one row of the cache."""

    row: int
    start: int  # the position of the first
    places: Array  # where each lies among the pass's N tokens


class _Rows(NamedTuple):
    """Spans as one batch of a mixer."""

    places: Tensor  # [B, L], with N on the padding
    rows: Tensor  # rows of the cache
    sources: Tensor  # for each of those, the batch's row that has its tokens


class Reading:
    """Either all the spans start their rows, and may share tokens, or they lie end to end and go on from the cache."""

    def __init__(self, cache: Cache, spans: Sequence[Span], device: torch.device, ahead: Tensor | None = None) -> None:
        """`ahead` [N] is how many later tokens of its span each token attends to."""
        self._cache, self._spans, self._device, self._ahead = cache, spans, device, ahead
        self._count = max(int(span.places[-1]) for span in spans) + 1
        self._targets: dict[int | None, list[Tensor]] = {}
        self._batches: dict[bool, tuple[list[_Rows], Tensor]] = {}
        self._met: set[Any] = set()

    def store(self, layer: Any, key: Tensor, value: Tensor, options: attention.Options) -> None:
        """Writes keys and values [1, heads, N, D] to the cache. A ring gets only each span's last ones."""
        self._meet(layer)
        if (ring := ring_size(options)) not in self._targets:
            parts = [np.c_[np.full(len(p), row), start + np.arange(len(p)), p].T for row, start, p in self._spans]
            rows, positions, sources = np.concatenate([part[:, -(ring or 0) :] for part in parts], 1)
            self._targets[ring] = list(map(self._tensor, (rows, positions % ring if ring else positions, sources)))
        rows, targets, sources = self._targets[ring]
        new = _to_keep(key, value)
        for name, part in self._cache.for_attention(layer, new, ring).items():
            part[rows, :, targets] = new[name][0].transpose(0, 1)[sources]
        if VALUES not in new:  # A prefill comes between any change of weights or adapter and the next step.
            self._cache.keep_maps(layer, latents.maps(layer, new[KEYS]))

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: attention.Options) -> Tensor:
        """Each span attends to itself and to what its row holds, which in a ring it then overwrites."""
        ring, added, outputs = ring_size(options), _to_keep(key, value), []
        held = self._cache.for_attention(layer, added, ring)
        # `masked` makes a mask for each of the heads that share a key, and holds the scores if it must change them.
        copies = query.shape[1] // (key.shape[1] if options.softcap is None and options.sinks is None else 1)
        for row, start, places in self._spans:
            own = slice(int(places[0]), int(places[-1]) + 1)
            new = torch.arange(start, start + len(places), device=self._device)
            old = torch.arange(min(start, ring or start), device=self._device)
            positions = torch.cat([positions_in_ring(new[0] - 1, old, ring) if ring else old, new])
            joined = [torch.cat([held[n][row : row + 1, :, : len(old)], added[n][:, :, own]], 2) for n in added]
            keys, values = joined if VALUES in added else latents.expand(layer, *joined)
            block = max(1, BLOCK_SCORES // (copies * len(positions)))
            for rows in (slice(first, first + block) for first in range(0, len(new), block)):
                ahead = None if self._ahead is None else self._ahead[own][rows, None]
                seen = options.sees(new[rows, None], positions, ahead)
                outputs.append(attention.masked(query[:, :, own][:, :, rows], keys, values, seen, options))
        self.store(layer, key, value, options)
        return torch.cat(outputs, 1)

    def mix(self, mixer: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """[1, N, H] through a mixer, whose states after each span go to the cache."""
        self._meet(mixer)
        continues = self._spans[0].start > 0
        if (pads := not continues and mixers.ignores_leading_zeros(mixer)) not in self._batches:
            self._batches[pads] = self._batched(pads)
        (batches, back), padded, outputs = self._batches[pads], pad(hidden[0], (0, 0, 0, 1)), []
        for batch in batches:
            before = {name: state[batch.rows] for name, state in self._cache.layers[mixer].items()} if continues else {}
            output, states = mixers.advance(forward, padded[batch.places], before)
            outputs.append(output.flatten(0, 1))
            for name, state in self._cache.for_mixer(mixer, states).items():
                state[batch.rows] = states[name][batch.sources]
        return torch.cat(outputs)[back][None]

    def _meet(self, module: Any) -> None:
        """The cache has one place for each module. In bf16, a trial's scores might not show that it needs more."""
        if module in self._met:
            raise NotImplementedError(f"{type(module).__name__} runs more than once in a pass")
        self._met.add(module)

    def _batched(self, pads: bool) -> tuple[list[_Rows], Tensor]:
        """A mixer's batches, and a place of each token in their outputs. Spans with the same tokens are read once.

        Padding goes on the left, since a mixer gives its states only at the end of a row.
        """
        twins: dict[int, list[Span]] = {}
        for span in self._spans:
            twins.setdefault(int(span.places[-1]), []).append(span)

        def length(same: list[Span]) -> int:
            return len(same[0].places)

        distinct = sorted(twins.values(), key=length)
        kinds = [distinct] if pads else [list(kind) for _, kind in groupby(distinct, length)]
        batches, spread = [], []
        for batch in (batch for kind in kinds for batch in micro_batches(kind, length, 2 * self._count)):
            places = np.full((len(batch), length(batch[0])), self._count)
            for line, same in zip(places, batch, strict=True):
                line[-length(same) :] = same[0].places
            rows, sources = np.array([(span.row, i) for i, same in enumerate(batch) for span in same]).T
            batches.append(_Rows(*map(self._tensor, (places, rows, sources))))
            spread.append(places.ravel())
        return batches, self._tensor(np.unique(np.concatenate(spread), return_index=True)[1][: self._count])

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._device, torch.long)


def _to_keep(key: Tensor, value: Tensor) -> Held:
    return {KEYS: key, VALUES: value} if (latent := latents.behind(key)) is None else {KEYS: latent}
