"""Decoding for any model, with the KV cache of transformers: requests join as they come and leave as they finish."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from mopd.engines.stream import Stream
from mopd.engines.torch.drawing import begin, draw
from mopd.engines.torch.routes import note_pass
from mopd.models.batch import Batch
from mopd.models.batching import micro_batches
from mopd.models.model import CausalModel
from mopd.models.vision import Part
from mopd.samples.prompt import Prompt


@dataclass(eq=False)
class Cohort:
    """Streams that share a cache, aligned at their last token."""

    streams: list[Stream]
    cache: Any
    mask: Tensor  # [B, L], false on the padding to the left

    @property
    def joinable(self) -> bool:
        """Whether this cache can be padded and joined to another. Sliding-window and recurrent caches cannot."""
        return type(self.cache) is DynamicCache and all(
            type(layer) is DynamicLayer and layer.is_initialized and layer.keys.shape[2] == self.mask.shape[1]
            for layer in self.cache.layers
        )

    def keep(self, rows: list[int]) -> None:
        """Keeps these rows of the cache, in this order. A row may be named more than once."""
        if rows == list(range(len(self.mask))):
            return
        index = torch.tensor(rows, device=self.mask.device)
        self.mask = self.mask[index]
        if self.cache is not None:
            self.cache.reorder_cache(index)
        if self.joinable and (unused := self.mask.shape[1] - int(self.mask.sum(1).max())):
            self.mask = self.mask[:, unused:]
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]

    def join(self, others: Sequence["Cohort"]) -> None:
        cohorts = [self, *others]
        width = max(cohort.mask.shape[1] for cohort in cohorts)

        def stack(tensors: list[Tensor]) -> Tensor:  # each [B, heads, L, D]
            return torch.cat([pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors])

        for layers in zip(*(cohort.cache.layers for cohort in cohorts), strict=True):
            layers[0].keys = stack([layer.keys for layer in layers])
            layers[0].values = stack([layer.values for layer in layers])
        self.mask = torch.cat([pad(cohort.mask, (width - cohort.mask.shape[1], 0)) for cohort in cohorts])
        self.streams = [stream for cohort in cohorts for stream in cohort.streams]


class Decoder:
    """Each method makes forward passes and adds one token to the streams that it touches."""

    def __init__(self, model: CausalModel, caches: bool = True) -> None:
        self._model = model
        self._cohorts: list[Cohort] = []
        self.version = 0
        self._caches = caches
        self._caches = caches and self._makes_cache()

    def forget(self) -> None:
        """Drops the KV caches when the weights change, so that each token comes from exactly one version."""
        self._cohorts = []

    def plan(self, streams: Sequence[Stream], budget: int) -> list[list[Stream]]:
        """Splits new streams into prefill passes. Streams with the same history, such as a group's, cost one row."""
        twins: dict[Prompt, list[Stream]] = {}
        for stream in streams:
            twins.setdefault(stream.history, []).append(stream)
        if not self._model.takes_batches:
            kinds = [[history] for history in twins]
        elif self._model.takes_left_padding:
            kinds = [list(twins)]
        else:
            kinds = [list(histories) for _, histories in groupby(sorted(twins, key=len), key=len)]
        passes = [histories for kind in kinds for histories in micro_batches(kind, len, budget)]
        return [[stream for history in histories for stream in twins[history]] for histories in passes]

    def prefill(self, streams: list[Stream]) -> None:
        row_of: dict[Prompt, int] = {}
        rows = [row_of.setdefault(stream.history, len(row_of)) for stream in streams]
        width = max(map(len, row_of))
        ids = self._tensor([[0] * (width - len(history)) + history.ids.tolist() for history in row_of])
        mask = torch.arange(width, device=ids.device) >= self._tensor([[width - len(history)] for history in row_of])
        parts = [Part(history, (row + 1) * width + np.arange(-len(history), 0)) for history, row in row_of.items()]
        hidden, cache = self._forward(self._model.with_images(self._batch(ids, mask), parts), None)
        spans = ((0, (row + 1) * width + np.arange(-s.length, 0)) for s, row in zip(streams, rows, strict=True))
        note_pass(self._model.routers, streams, spans)
        cohort = Cohort(streams, cache, mask)
        begin(self._model, streams, hidden[rows], self.version)
        self._cohorts += self._without_finished(cohort, rows)

    def step(self) -> None:
        if self._model.takes_left_padding and len(self._cohorts) > 1:
            joinable = [cohort for cohort in self._cohorts if cohort.joinable]
            if len(joinable) > 1:
                joinable[0].join(joinable[1:])
                self._cohorts = [cohort for cohort in self._cohorts if cohort not in joinable[1:]]
        running, self._cohorts = self._cohorts, []
        for cohort in running:
            # Recompute the whole sequence if there is no cache, or if LongRoPE has just switched its factors.
            if cohort.cache is None or any(stream.length - 1 == self._model.switch for stream in cohort.streams):
                self.prefill(cohort.streams)
                continue
            cohort.mask = pad(cohort.mask, (0, 1), value=True)
            ids = self._tensor([[stream.tokens[-1]] for stream in cohort.streams])
            batch = self._batch(ids, cohort.mask)
            if any(stream.shift for stream in cohort.streams):
                batch = replace(batch, positions=self._tensor([[s.length - 1 + s.shift] for s in cohort.streams]))
            hidden, cohort.cache = self._forward(batch, cohort.cache)
            spans = ((stream.length - 1, np.array([row])) for row, stream in enumerate(cohort.streams))
            note_pass(self._model.routers, cohort.streams, spans)
            draw(self._model, cohort.streams, hidden, self.version)
            self._cohorts += self._without_finished(cohort, range(len(cohort.streams)))

    def _batch(self, ids: Tensor, mask: Tensor) -> Batch:
        if not self._model.takes_left_padding:
            return Batch(ids)
        return Batch(ids, (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], mask.long())

    def _forward(self, batch: Batch, cache: Any) -> tuple[Tensor, Any]:
        hidden, cache = self._model.forward(batch, cache, self._caches)
        return hidden[:, -1], cache if self._caches else None

    @torch.inference_mode()
    def _makes_cache(self) -> bool:
        """A model may keep its state in a form of its own, as RWKV does."""
        ids = self._tensor([[1, 0, 1]])
        return self._forward(self._batch(ids, ids >= 0), None)[1] is not None

    def _without_finished(self, cohort: Cohort, rows: Sequence[int]) -> list[Cohort]:
        """`rows` gives each stream's row in the cache."""
        alive = [(stream, row) for stream, row in zip(cohort.streams, rows, strict=True) if not stream.done]
        if not alive:
            return []
        cohort.streams = [stream for stream, _ in alive]
        cohort.keep([row for _, row in alive])
        return [cohort]

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)
