"""The engine that runs a transformers model in this process.

Scheduling happens on the event loop, between forward passes. The passes run one at a time on a thread of their own.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from mopd.base.errors import InputError
from mopd.base.system import release_memory, reusing_memory
from mopd.config import TorchEngineConfig
from mopd.engines.base import Generation, Query, Request, Scores, Served, check_query, check_request
from mopd.engines.stream import Stream
from mopd.engines.torch.packed_decoding import PackedDecoder
from mopd.engines.torch.past_turns import PastTurns
from mopd.engines.torch.trials import STATIC, best_decoder
from mopd.hub import load_module
from mopd.models import cores, fast_paths, lora, quantization, ranking, stops
from mopd.models.kernels import fused_layers, prepacked
from mopd.models.model import CausalModel, limit_memory, pick_device
from mopd.models.parking import Parking
from mopd.models.precision import adopt_dtype
from mopd.models.token_rows import ServedRows
from mopd.samples.prompt import Prompt
from mopd.weights.route import UnavailableError
from mopd.weights.tensors import Version, load_weights, open_weights

T = TypeVar("T")

# After this long with no work, the memory of the last passes and caches is given back, for the trainer to use.
REST_SECONDS = 1.0
BURST_SECONDS = 0.005


class TorchEngine:
    served_model, top_k_limit = "", 0

    def __init__(self, model: CausalModel, served: Served, config: TorchEngineConfig) -> None:
        self.model, self._tokenizer, self._config = model, served.tokenizer, config
        self.context = served.tokenizer.context
        self._parameters = (
            lora.adapter_parameters(model.module) if served.lora else dict(model.module.named_parameters())
        )
        self._rows = ServedRows(model.module) if served.lora else None
        self._adapter = ""
        self.progress = 0
        self._pass_tokens = model.pass_tokens(config.batch_tokens, "batch_tokens" in config.model_fields_set)
        if served.reports_routes:
            model.routers.watch()
        # Compiled code and CUDA graphs are tied to one adapter's weights. Teachers seldom generate, so they keep no
        # cache.
        if tunes := len(served.adapters) < 2:
            with torch.inference_mode():
                model.tune(config.batch_tokens if served.frozen else 0)
        self._decoder = best_decoder(model, served.tokenizer, 0 if served.frozen else config.cache_tokens, tunes)
        self._past = PastTurns(config.kept_tokens)
        if isinstance(self._decoder, PackedDecoder):
            self._decoder.past = self._past
        self._thread = ThreadPoolExecutor(1, "engine")
        self._wake = asyncio.Event()
        self._waiting: deque[tuple[Stream, asyncio.Future[Generation]]] = deque()
        self._running: dict[Stream, asyncio.Future[Generation]] = {}
        self._queries: deque[tuple[Query, asyncio.Future[Scores]]] = deque()
        self._loads: deque[tuple[Version, int, bool, asyncio.Future[None]]] = deque()
        self._working = False
        self._parking, self._has_loaded = Parking(model.device), False

    @classmethod
    def create(cls, config: TorchEngineConfig, served: Served) -> "TorchEngine":
        device = pick_device(config.device)
        limit_memory(device, config.memory_share)
        module = load_module(served.source, dtype := adopt_dtype(config.dtype, device, served.source))
        alone = [name for name, adapter in served.adapters.items() if lora.unusual(adapter)]
        if alone and len(served.adapters) > 1:
            raise InputError(f"the adapter of {alone[0]} cannot share a base with others; give it an engine of its own")
        with quantization.afterwards(module, served.source.quantize, device):
            if served.lora:
                lora.add_adapter(module, served.lora, served.source)
            for name, adapter in served.adapters.items():
                if served.source.quantize:
                    lora.refuse_on_quantized(adapter)
                if alone:
                    module = lora.load_alone(module, adapter)
                else:
                    lora.load_adapter(module, _peft_name(name), adapter)
        # Select it now: doing so later would change its weights' flags and force a recompile.
        if served.adapters and not alone:
            module.set_adapter(_peft_name(next(iter(served.adapters))))
        model = CausalModel(module.to(device), served.tokenizer.known, processor=served.tokenizer.processor)
        # The general decoder of a model that is not packed takes paths that the checks of these two do not.
        if served.frozen and model.packs and dtype == torch.float32 and not served.adapters:
            model.narrow()
        if model.packs and not alone and not fast_paths.wanted(STATIC, device):
            _prepack(model, dtype)
        release_memory()
        engine = cls(model, served, config)
        engine._adapter = "".join(alone)  # It is always selected.
        return engine

    @property
    def busy(self) -> bool:
        return self._working or bool(self._waiting or self._running or self._queries or self._loads)

    async def generate(self, request: Request) -> Generation:
        check_request(request, self._tokenizer, self.context)
        await self._check_images(request.prompt, request.adapter)
        stream = Stream(request, self._tokenizer, self.context)
        try:
            return await self._submit(self._waiting, stream)
        finally:
            stream.abandoned = True

    async def score(self, query: Query) -> Scores:
        check_query(query, self._tokenizer, self.context)
        await self._check_images(query.prompt, query.adapter, query.response)
        return await self._submit(self._queries, query)

    async def _check_images(self, prompt: Prompt, adapter: str, response: ArrayLike = ()) -> None:
        """It decodes those that the tower has yet to read, so that a broken one fails its call and not the engine."""

        def check() -> None:
            self._tokenizer.check_images(prompt.followed_by(response).ids, prompt.images)
            for image in prompt.images:
                if not (self.model.vision and self.model.vision.has_features(adapter, image)):
                    image.picture()

        if prompt.images:
            await asyncio.to_thread(check)

    async def load(self, folder: Version, version: int, drain: bool = False) -> None:
        await self._submit(self._loads, folder, version, drain)

    async def release(self) -> None:
        while self.busy:  # with calls that were given up
            await asyncio.sleep(BURST_SECONDS)
        await asyncio.wrap_future(self._thread.submit(self.park))

    async def resume(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self.fetch))

    def park(self) -> None:
        """Frees its caches, its graphs and its weights. Only those that a load has changed are copied out again."""
        if isinstance(self._decoder, PackedDecoder):
            self._decoder.release()
        self._past.clear()
        changed = [*self._parameters.values(), *(self._rows.written.values() if self._rows else ())]
        module = self.model.module
        self._parking.park([*module.parameters(), *module.buffers()], changed if self._has_loaded else ())
        self._has_loaded = False
        release_memory()

    def fetch(self) -> None:
        self._parking.fetch()

    async def run(self) -> None:
        while True:
            if not self.busy:
                self._wake.clear()
                resting = asyncio.get_running_loop().call_later(REST_SECONDS, release_memory)
                await self._wake.wait()
                resting.cancel()
                await asyncio.sleep(BURST_SECONDS)  # Work comes in bursts: let the rest of this one arrive.
            await self._load_next()
            if not self._loads:
                await self._prefill(self._admit())
            if self._running:
                self.select(self._first_running().adapter)
                await self._compute(self._decoder.step)
            await self._score_next()

    async def _load_next(self) -> None:
        if not self._loads or (self._running and self._loads[0][2]):
            return
        folder, version, _, loaded = self._loads.popleft()
        try:
            await self._compute(self._load, folder)
        except UnavailableError as error:
            if not loaded.done():
                loaded.set_exception(error)
            return
        self._decoder.version = version
        self._decoder.forget()
        self._past.clear()
        if not self._running:  # Otherwise their caches are about to take the same memory again.
            release_memory()
        _resolve(loaded, None)
        await self._prefill(list(self._running))

    def _load(self, version: Version) -> None:
        self._has_loaded = True
        if not self._rows:
            with self.model.vision.loading() if self.model.vision else nullcontext():
                return load_weights(self._parameters, version)
        if isinstance(version, Path):
            version = {name: file.get_tensor(name) for name, file in open_weights(version).items()}
        self._rows.take(tensors := dict(version))
        # A run keeps the reach that it began with. If that leaves out the experts, their adapters stay zero.
        trained = {name: p for name, p in self._parameters.items() if name in tensors or ".experts." not in name}
        load_weights(trained, tensors)

    def _admit(self) -> list[Stream]:
        """Starts waiting requests in order, while the batch and the cache have room."""
        admitted = []
        width = max((stream.max_length for stream in self._running), default=0) if self._waiting else 0
        while self._waiting and len(self._running) < self._config.max_batch_size:
            stream, future = self._waiting[0]
            tokens = (len(self._running) + 1) * max(width, stream.max_length)  # Every row is as wide as the widest.
            if self._running and (tokens > self._config.cache_tokens or not self._may_join(stream.request)):
                break
            self._waiting.popleft()
            if not stream.abandoned:
                self._running[stream] = future
                admitted.append(stream)
                width = max(width, stream.max_length)
        return admitted

    async def _prefill(self, streams: list[Stream]) -> None:
        if not self.model.has_seen and any(stream.request.prompt.images for stream in streams):
            await self._compute(self.model.check_vision)  # The plan depends on what it learns.
        for part in self._decoder.plan(streams, self._pass_tokens):
            self.select(part[0].request.adapter)
            await self._compute(self._decoder.prefill, part)

    def _may_join(self, request: Request) -> bool:
        kind = attrgetter("adapter", "lane", "stop_action")
        return bool(kind(request) == kind(self._first_running()))

    def _first_running(self) -> Request:
        """Any running request. They all have the same adapter, lane and stop action."""
        return next(iter(self._running)).request

    async def _score_next(self) -> None:
        """Scores the oldest queries. It takes several passes' worth at once, so that similar ones can share a pass."""
        futures, tokens = {}, 0
        while self._queries and tokens < 4 * self._config.batch_tokens:
            query, future = self._queries.popleft()
            if not future.cancelled():
                futures[query] = future
                tokens += len(query.prompt) + len(query.response)
        kind = attrgetter("adapter", "top_k", "stop_action")
        for wanted in set(map(kind, futures)):
            same = [query for query in futures if kind(query) == wanted]
            self.select(same[0].adapter)
            alone = [query for query in same if query.alone and self.model.device.type == "cpu"]
            rest = (query for query in same if query not in alone)
            shared = self.model.micro_batches(rest, _tokens, self._pass_tokens)
            for part in [*([query] for query in alone), *shared]:
                for query, scores in zip(part, await self._compute(self._score, part), strict=True):
                    _resolve(futures[query], scores)

    def _score(self, queries: list[Query]) -> list[Scores]:
        ends = np.cumsum([len(query.response) for query in queries])
        spans = [slice(end - len(query.response), end) for query, end in zip(queries, ends, strict=True)]
        # Column 0 is the response's token; the others are that position's candidates.
        top_k = queries[0].top_k
        widths = [top_k or query.candidates.shape[1] for query in queries]
        wanted = np.zeros((ends[-1], 1 + max(widths)), np.int64)
        temperatures = np.ones((ends[-1], 1), np.float32)
        for query, span in zip(queries, spans, strict=True):
            wanted[span, 0], wanted[span, 1 : 1 + query.candidates.shape[1]] = query.response, query.candidates
            temperatures[span] = query.temperature
        ids, scales = (torch.from_numpy(array).to(self.model.device) for array in (wanted, temperatures))
        hidden = self.model.states(self.model.batch(queries))
        scores = np.empty(wanted.shape, np.float32)
        for chunk in self.model.chunks(len(hidden)):
            logprobs = self.model.logprobs(hidden[chunk], 1.0 if (temperatures[chunk] == 1).all() else scales[chunk])
            if top_k:
                ids[chunk, 1:] = ranking.top(logprobs, top_k)
            scores[chunk] = stops.gather(logprobs, ids[chunk], queries[0].stop_action).cpu().numpy()
        wanted = ids.cpu().numpy() if top_k else wanted
        return [
            (scores[span, 0], scores[span, 1 : 1 + width], wanted[span, 1 : 1 + width])
            for width, span in zip(widths, spans, strict=True)
        ]

    async def _compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs `work` on the engine's thread, then hands back the generations that it finished."""
        self._working, work = True, cores.working()(reusing_memory()(torch.inference_mode()(work)))
        try:
            result: T = await asyncio.wrap_future(self._thread.submit(work, *arguments))
        finally:
            self._working = False
        self.progress += 1
        for stream in [stream for stream in self._running if stream.done]:
            _resolve(self._running.pop(stream), stream.result())
        return result

    async def _submit(self, queue: deque[Any], *item: object) -> Any:
        future = asyncio.get_running_loop().create_future()
        queue.append((*item, future))
        self._wake.set()
        return await future

    def select(self, adapter: str) -> None:
        """Activates a teacher's adapter for the following passes."""
        if adapter != self._adapter:
            self.model.module.set_adapter(_peft_name(adapter))
            self._adapter = adapter
            if self.model.vision:
                self.model.vision.adapter = adapter


def _prepack(model: CausalModel, dtype: torch.dtype) -> None:
    def results() -> list[torch.Tensor]:
        return [model.states(model.batch(model.trial))]

    prepacked.prepack(model.architecture, dtype, results)
    fused_layers.fuse(model.architecture.layers, dtype, results)


def _peft_name(teacher: str) -> str:
    return f"teacher_{teacher}"  # peft keeps adapters as attributes, so a bare "train" or "keys" would clash.


def _tokens(query: Query) -> Prompt:
    return query.prompt.followed_by(query.response)


def _resolve(future: asyncio.Future[T], result: T) -> None:
    if not future.done():  # Its caller may have given up.
        future.set_result(result)
