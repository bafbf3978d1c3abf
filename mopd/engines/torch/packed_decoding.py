"""Decoding for models that can be packed: prefill reads a shared prefix once, and a step copies no cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mopd.engines.stream import Stream
from mopd.engines.torch import drawing, latents, routes
from mopd.engines.torch.caches import Cache, StaticCache
from mopd.engines.torch.lookups import LookupCache, LookupStep
from mopd.engines.torch.past_turns import Past, PastTurns
from mopd.engines.torch.reading import Reading, Span
from mopd.engines.torch.steps import Step
from mopd.models.batch import Batch
from mopd.models.batching import micro_batches
from mopd.models.kernels import compiled
from mopd.models.model import CausalModel
from mopd.models.packed.attention import Options
from mopd.models.packed.packing import Pack, packs
from mopd.models.vision import Part

# A long prompt is read in chunks of the engine's `batch_tokens`, or of this many tokens if that is more.
LEAST_CHUNK = 2048
# The columns of a step's inputs. `drawing.settings` fill the rest.
ID, POSITION, SHIFT, LIVE, SETTINGS = range(5)


class PackedDecoder:
    """As `Decoder`. Stream i has row i of the cache."""

    def __init__(self, model: CausalModel, cache: Cache, compiles: str | None = None, chunk: int = 0) -> None:
        """`compiles` names the fast path under which a step's layers run compiled. `chunk` fixes a chunk's size."""
        self._model, self._cache, self._compiles, self._chunk = model, cache, compiles, chunk
        latents.expose(model.architecture.layers)
        self.version, self.past = 0, PastTurns()
        # From `plan` until their prefill: the caches that episodes kept, and the positions that each pass reads.
        self._resuming: dict[Stream, Past] = {}
        self._chunks: dict[Stream, list[range]] = {}
        self.forget()

    def forget(self) -> None:
        self._streams: list[Stream] = []
        self._cache.clear()

    def release(self) -> None:
        """Frees the memory that outlives its streams. Call it while it has none."""
        self._cache.release()

    @torch.inference_mode()
    def plan(self, streams: Sequence[Stream], budget: int) -> list[list[Stream]]:
        """The streams of each call of `prefill`. A stream that is read in chunks has a call for each."""
        if streams:  # Room for them all, made once.
            self._cache.reserve([*self._streams, *streams])
        episodes = (stream for stream in streams if stream.request.episode)
        self._resuming = {s: past for s in episodes if (past := self.past.take(s.request.episode, s.history.ids))}
        step, self._chunks = self._chunk or max(budget, LEAST_CHUNK), {}
        for stream in streams:
            unread = range(len(self._resuming[stream].tokens) if stream in self._resuming else 0, stream.length)
            if unread.start or len(unread) > step:
                self._chunks[stream] = self._cut(stream, unread, step)
        fresh = packs(
            (stream for stream in streams if stream not in self._chunks), lambda stream: stream.history, budget
        )
        short = (stream for stream, chunks in self._chunks.items() if len(chunks) == 1)
        long = [[stream] for stream, chunks in self._chunks.items() if len(chunks) > 1 for _ in chunks]
        return fresh + micro_batches(short, lambda stream: len(self._chunks[stream][0]), budget) + long

    def _cut(self, stream: Stream, unread: range, step: int) -> list[range]:
        """A chunk goes on to the last token that any of its own attends to."""
        edges = np.array([*unread[step::step], unread.stop])
        if self._model.vision:
            edges = np.unique(edges + self._model.vision.later(stream.history)[edges - 1])
        return [range(start, end) for start, end in pairwise([unread.start, *edges.tolist()])]

    def prefill(self, streams: list[Stream]) -> None:
        if self._chunks.get(streams[0]):
            return self._read_on(streams)
        pack = Pack(histories := [stream.history for stream in streams], self._model.device)
        spans = [Span(row, 0, places) for row, places in enumerate(pack.places, len(self._streams))]
        self._streams += streams
        self._cache.reserve(self._streams)
        reading, lasts = Reading(self._cache, spans, self._model.device), pack.tensor([p[-1:] for p in pack.places])
        batch = Batch(pack.ids, pack.positions, wanted=lasts, attend=self._model.attention(pack), mix=reading.mix)
        batch = self._model.with_images(batch, list(map(Part, histories, pack.places)), pack)
        within_pack: Any = batch.attend

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            reading.store(layer, key, value, options)
            return within_pack(layer, query, key, value, options)

        hidden = self._model.states(replace(batch, attend=attend))
        routes.note_pass(self._model.routers, streams, ((span.start, span.places) for span in spans))
        self._draw(streams, hidden)

    def _read_on(self, streams: list[Stream]) -> None:
        """Reads each stream's next chunk, which goes on from the cache of its earlier turns and chunks."""
        self._streams += [stream for stream in streams if stream not in self._streams[-1:]]
        self._cache.reserve(self._streams)
        spans, ids, count = [], [], 0
        for row, stream in enumerate(streams, len(self._streams) - len(streams)):
            if past := self._resuming.pop(stream, None):
                self._cache.restore(row, past.layers)
            chunk = self._chunks[stream].pop(0)
            spans.append(Span(row, chunk.start, np.arange(count, count := count + len(chunk))))
            ids.append(np.stack([stream.history.ids[chunk.start : chunk.stop], np.array(chunk)]))
        tokens, positions = torch.from_numpy(np.concatenate(ids, 1)).to(self._model.device, torch.long)[:, None]
        parts = [Part(stream.history, span.places, span.start) for stream, span in zip(streams, spans, strict=True)]
        ahead = self._model.vision.ahead(parts, count) if self._model.vision else None
        reading = Reading(self._cache, spans, self._model.device, ahead)
        batch = Batch(tokens, positions, attend=reading.attend, mix=reading.mix)
        hidden, _ = self._model.forward(self._model.with_images(batch, parts))
        routes.note_pass(self._model.routers, streams, ((span.start, span.places) for span in spans))
        if not self._chunks[streams[0]]:
            self._draw(streams, hidden[0, [int(span.places[-1]) for span in spans]])

    def step(self) -> None:
        """Takes as many steps as the cache asks for, and waits for the device only after the last.

        A row is live until it has drawn its stream's last token. From then on it stays at that token's position.
        """
        streams, device = self._streams, self._model.device
        self._cache.reserve(streams)
        left = np.array([stream.limit - len(stream.tokens) for stream in streams])
        steps = max(1, min(self._cache.steps, int(left.max())))
        # Only the host sees a stop string, and an episode's next turn needs the row as it was then.
        if any(stream.request.episode and stream.request.stop for stream in streams) and not self._cache.rewinds:
            steps = 1
        rows, width = self._cache.step_shape(streams)
        method = drawing.Method.of([stream.request for stream in streams], self._model.vocabulary)
        # The inputs of each step, and of an idle one in which no row is live. An unused row is greedy, at position 0.
        settings = drawing.settings(streams, steps)
        host = np.zeros((steps + 1, rows, SETTINGS + settings.shape[2]))
        host[:, : len(streams), :LIVE] = [(stream.tokens[-1], stream.length - 1, stream.shift) for stream in streams]
        host[:-1, : len(streams), LIVE] = np.arange(steps)[:, None] < left
        host[:-1, : len(streams), SETTINGS:] = settings
        *inputs, idle = torch.from_numpy(host).to(device, non_blocking=True)
        stops = torch.tensor(sorted(streams[0].stop_ids)).to(device, non_blocking=True)
        launch = self._cache.launcher((rows, width, method), partial(self.one_step, width=width, method=method), idle)
        picked = [launch(inputs[0])]
        for before, values in pairwise(inputs):
            values[:, ID], values[:, POSITION] = picked[-1][:, 0, 0], before[:, POSITION] + before[:, LIVE]
            values[:, LIVE] *= before[:, LIVE] * (values[:, ID, None] != stops).all(1)
            picked.append(launch(values))
        drawn = routes.note_steps(
            self._model.routers, streams, torch.stack(picked).cpu().numpy(), 1 + method.candidates
        )
        drawing.append(streams, drawn, self.version)
        self._close_gaps()

    def one_step(self, values: Tensor, width: int, method: drawing.Method) -> Tensor:
        """Adds a token to each of the cache's first rows.

        A graph may record it, so it must not synchronise with the device or branch on tensor values.
        """
        ids, positions = (values[:, column, None].long() for column in (ID, POSITION))
        rows, places = (torch.arange(size, device=values.device) for size in (len(values), width))
        live = values[:, LIVE].bool() if isinstance(self._cache, StaticCache) else None
        step = (LookupStep if isinstance(self._cache, LookupCache) else Step)(rows, positions, places, live)
        held = self._cache.for_step(len(values))
        attend, mix = compiled.ByLayer(step.attend, held), compiled.ByLayer(step.mix, held)
        rotary = positions + values[:, SHIFT, None].long() if self._model.vision else positions
        hidden, _ = self._model.forward(Batch(ids, rotary, attend=attend, mix=mix, compiles=self._compiles))
        return routes.beside(self._model.routers, drawing.pick(self._model, hidden[:, 0], values[:, SETTINGS:], method))

    def _draw(self, streams: list[Stream], hidden: Tensor) -> None:
        drawing.begin(self._model, streams, hidden, self.version)
        self._close_gaps()

    def _close_gaps(self) -> None:
        """Moves the last rows of the cache into the rows of streams that have finished."""
        for row, stream in enumerate(self._streams):
            if stream.request.episode and stream.done and not stream.abandoned:  # Its last token has not been read.
                self.past.keep(stream.request.episode, stream.history.ids[:-1], self._cache, row)
        alive = [row for row, stream in enumerate(self._streams) if not stream.done]
        if not alive:
            return self.forget()
        holes = sorted(set(range(len(alive))) - set(alive))
        moved = alive[len(alive) - len(holes) :]
        for source, target in zip(moved, holes, strict=True):
            self._streams[target] = self._streams[source]
        del self._streams[len(alive) :]
        if holes:
            self._cache.move(*torch.tensor([moved, holes], device=self._model.device))
