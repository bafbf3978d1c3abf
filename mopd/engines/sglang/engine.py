"""The engine that runs a model in an SGLang server."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mopd.base.arrays import Array
from mopd.base.errors import CrashError, InputError, RunError
from mopd.base.run_folder import whole_files
from mopd.config import SglangEngineConfig, TimeoutsConfig
from mopd.engines.base import UNDERFLOW, Generation, Query, Request, Scores, Served, check_query, check_request
from mopd.engines.images import check_scorable
from mopd.engines.sglang import images, nccl, replies, routes
from mopd.engines.sglang.server import RefusedError, SglangServer
from mopd.engines.stream import Stream
from mopd.hub import load_model_config
from mopd.samples.prompt import Prompt
from mopd.v1.broadcast_pb2 import OpenGroupResponse, TensorSpec
from mopd.weights.route import reading_version

# An answer is fetched in pieces, so that each call has a deadline and leases can be renewed while it advances.
PIECE_TOKENS = 512
# The most tokens that the server is given to score at once. Others wait here, where no call's deadline runs.
SCORING_TOKENS = 2**18
MAX_EMPTY_ABORTS = 8


class SglangEngine:
    served_model, top_k_limit = "", 0

    def __init__(self, config: SglangEngineConfig, server: SglangServer, served: Served, info: dict[str, Any]) -> None:
        self._config, self.server, self._served, self._tokenizer = config, server, served, served.tokenizer
        self.context: int = min(self._tokenizer.context, info["max_req_input_len"])
        self.tensor_parallel: int = info["tp_size"]
        self.revision: str | None = info.get("revision")  # at which the server reads every model on the hub
        self.progress = 0
        head = load_model_config(served.source).get_text_config(decoder=True).vocab_size
        self._banned = {str(i): -1e9 for i in range(head) if i not in self._tokenizer.tokens}
        self._banned |= {str(i): -1e9 for i in self._tokenizer.processor.unsampled}
        images.check_settings(served, server.url, info)
        self._routes = routes.RouteReader(served.source, server.url, info) if served.reports_routes else None
        self._updated = self._half_loaded = False
        self._adapters: dict[str, str] = {}  # the server's name for each; the student's is under ""
        self._adapter_version = 0
        self._calls: dict[str, str | None] = {}  # the adapter of each call in flight, by id
        self._answering = 0
        self._scoring, self._next_to_score = 0, asyncio.Lock()
        self._holding = False
        self._changed = asyncio.Condition()

    @classmethod
    async def create(cls, config: SglangEngineConfig, served: Served, timeouts: TimeoutsConfig) -> "SglangEngine":
        server = SglangServer(config, timeouts)
        try:
            await server.start(served)
            engine = cls(config, server, served, await server.get("/server_info"))  # It can hold keys: never log it.
            await engine._check_tokens()
            for name, adapter in served.adapters.items():
                engine._adapters[name] = await engine._add_adapter(adapter)
        except BaseException:
            await server.close()
            raise
        return engine

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    async def run(self) -> None:
        await self.server.supervise(self._served)

    async def generate(self, request: Request) -> Generation:
        check_request(request, self._tokenizer, self.context)
        async with self._changed:
            await self._changed.wait_for(lambda: not self._holding)
        self._answering += 1
        try:
            stream, idle = Stream(request, self._tokenizer, self.context), 0
            while not stream.done:
                # An aborted request returns its tokens so far, and the next call continues from them.
                idle = 0 if await self._extend(stream) else idle + 1
                if idle == MAX_EMPTY_ABORTS:
                    raise RunError(f"SGLang at {self.server.url} ended a request {idle} times without a token")
            return stream.result()
        finally:
            self._answering -= 1
            await self._notify()

    async def score(self, query: Query) -> Scores:
        check_query(query, self._tokenizer, self.context)
        if query.temperature != 1:
            raise ValueError("SGLang scores at temperature 1 only")
        check_scorable(query, self._tokenizer)
        return await (self._score_top_k(query) if query.top_k else self._score_candidates(query))

    async def _score_candidates(self, query: Query) -> Scores:
        ids, stops = query.candidates, query.stop_action
        wanted = np.hstack([ids, np.tile(np.array(stops, np.int32), (len(ids), 1))])
        if not wanted.size:
            return (await self._read(query, {}))[0], np.zeros(wanted.shape, np.float32), ids
        if query.prompt.images:
            tokens, found = await images.read_candidates(self._read, query, wanted)
        else:
            tokens, meta = await self._read(query, {"token_ids_logprob_rows": wanted})
            found = replies.given(meta)
        if not found or not np.array_equal(found[1], wanted):
            raise RunError(f"SGLang at {self.server.url} returns no scores for candidates; use SGLang 1.0.1 or later")
        scores, stop_scores = np.hsplit(found[0], [ids.shape[1]])
        if stops:
            total = np.logaddexp.reduce(stop_scores, axis=1)
            tokens, scores = _merged(query.response, tokens, stops, total), _merged(ids, scores, stops, total[:, None])
        return tokens, scores, ids

    async def _score_top_k(self, query: Query) -> Scores:
        options = {"top_logprobs_num": query.top_k, **replies.FLAT_INPUT, **_asking_for(query.stop_action)}
        tokens, meta = await self._read(query, options)
        top = replies.top(meta, "input")
        if not top or top[0].shape != (len(tokens), query.top_k):
            raise RunError(f"SGLang at {self.server.url} returns no top {query.top_k} for the tokens that it scores")
        scores, ids = np.maximum(top[0], np.float32(UNDERFLOW)), top[1]
        if stops := query.stop_action:
            total = self._stop_totals(replies.given(meta), len(tokens))
            tokens, scores = _merged(query.response, tokens, stops, total), _merged(ids, scores, stops, total[:, None])
        return tokens, scores, ids

    def _stop_totals(self, found: replies.Table | None, length: int) -> Array:
        """[T]: the stop action's log-probability, from the server's scores of its tokens at each position."""
        if not found or len(found[0]) != length:
            raise RunError(f"SGLang at {self.server.url} returns no scores for the stop tokens")
        total: Array = np.logaddexp.reduce(np.fmax(found[0], UNDERFLOW), axis=1)
        return total

    async def load(self, folder: Path, version: int, drain: bool = False) -> None:
        with reading_version():
            whole_files(folder)  # The server would silently take a folder with only some of the tensors.
        if self._served.lora:
            return await self._switch_adapter(folder, version, drain)
        async with self._updating(drain):
            try:
                await self.server.control(
                    "/update_weights_from_disk", model_path=str(folder), weight_version=str(version)
                )
            finally:
                with reading_version():
                    whole_files(folder)  # It may have been pruned while it was read.

    async def release(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: not self._calls)
        await self.server.release()

    async def resume(self) -> None:
        await self.server.resume(stay_paused=self._half_loaded)

    async def load_base(self, model: str) -> None:
        """Loads a whole model's own files, as version 0."""
        async with self._updating(drain=False):
            await self.server.control("/update_weights_from_disk", model_path=model, weight_version="0")

    async def drop_adapter(self) -> None:
        old, self._adapter_version = self._adapters.pop("", None), 0
        await self._unload(old)

    def broadcast_obstacle(self) -> str | None:
        return nccl.mismatch(self._config)

    async def join_group(self, group: OpenGroupResponse) -> None:
        await self.server.control(
            "/init_weights_update_group",
            master_address=group.host,
            master_port=group.port,
            rank_offset=1,
            world_size=1 + self.tensor_parallel,
            group_name=group.name,
            backend=group.backend,
        )

    @asynccontextmanager
    async def receiving(self, drain: bool) -> AsyncIterator[None]:
        async with self._updating(drain):
            await self.server.control("/begin_weight_update")
            try:
                yield
            finally:
                await self.server.control("/end_weight_update")

    async def receive_bucket(self, group: str, tensors: Sequence[TensorSpec], version: int) -> None:
        await self.server.control(
            "/update_weights_from_distributed",
            names=[tensor.name for tensor in tensors],
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[list(tensor.shape) for tensor in tensors],
            group_name=group,
            weight_version=str(version),
        )

    async def leave_group(self, group: str | None) -> None:
        with suppress(RunError):  # An earlier replica may have left an update open, which would bar every later one.
            await self.server.control("/end_weight_update")
        if group:
            with suppress(RunError):
                await self.server.control("/destroy_weights_update_group", group_name=group)

    @asynccontextmanager
    async def _updating(self, drain: bool) -> AsyncIterator[None]:
        """Pauses the server for new weights. If the block fails they may be half loaded, so it stays paused."""
        await self._hold(drain)
        await self.server.control("/pause_generation", mode="retract")
        self._half_loaded = True
        yield
        self._half_loaded = False
        self._updated = not self._served.lora  # An adapter's version is not the server's.
        await self.server.control("/continue_generation")
        await self._hold(False)

    async def _switch_adapter(self, folder: Path, version: int, drain: bool) -> None:
        new, old = await self._add_adapter(str(folder)), self._adapters.get("")
        await self._hold(drain)
        self._adapters[""], self._adapter_version = new, version
        await self._hold(False)
        await self._unload(old)

    async def _unload(self, old: str | None) -> None:
        if old:
            for call in [call for call, adapter in self._calls.items() if adapter == old]:
                await self.server.control("/abort_request", rid=call)  # It goes on under the new adapter.
            async with self._changed:
                await self._changed.wait_for(lambda: old not in self._calls.values())
            await self.server.control("/unload_lora_adapter", lora_name=old)

    async def _add_adapter(self, path: str) -> str:
        name = f"mopd-{uuid.uuid4().hex}"  # The server's cache is by adapter, so a name is never used twice.
        await self.server.control("/load_lora_adapter", lora_name=name, lora_path=path)
        return name

    async def _extend(self, stream: Stream) -> int:
        """Adds one piece to an answer, and returns its length."""
        request, adapter_version = stream.request, self._adapter_version
        count = min(request.candidates, len(self._tokenizer.tokens))
        sampling = {
            "max_new_tokens": min(PIECE_TOKENS, stream.limit - len(stream.tokens)),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": min(request.top_k, len(self._tokenizer.tokens)) or -1,
            "stop": list(request.stop) or None,
            "stop_token_ids": sorted(self._tokenizer.stop_ids),
            "skip_special_tokens": False,
            "logit_bias": self._banned or None,
        }
        stops = request.stop_action
        options = {"top_logprobs_num": count, **(replies.FLAT_OUTPUT if count else {}), **_asking_for(stops)}
        meta = await self._call(request.adapter, stream.history, sampling, options | routes.asking_for(stream))
        entries = meta.get("output_token_logprobs") or []
        if self._routes and not self._routes.note(stream, meta, len(entries)):
            return 0
        versions = self._versions(meta, len(entries)) if self._updated else [adapter_version] * len(entries)
        scores, ids = self._candidates(meta, len(entries), count)
        totals = np.zeros(len(entries), np.float32)
        if stops and entries:
            totals = self._stop_totals(replies.table(meta.get("output_token_ids_logprobs") or []), len(entries))
            scores = _merged(ids, scores, stops, totals[:, None])
        for place, ((logprob, token, _), version) in enumerate(zip(entries, versions, strict=True)):
            if not stream.done:  # A stop string may have ended across two pieces.
                chosen = np.nan if logprob is None else float(totals[place]) if token in stops else logprob
                stream.append(token, chosen, ids[place], scores[place], version)
        return len(entries)

    def _candidates(self, meta: dict[str, Any], length: int, count: int) -> tuple[Array, Array]:
        """The scores and ids [T, K] of the top k at each generated token."""
        if not (length and count):
            return np.zeros((length, count), np.float32), np.zeros((length, count), np.int32)
        if not (top := replies.top(meta, "output")) or top[0].shape != (length, count):
            raise RunError(f"SGLang at {self.server.url} returns no top {count} for the tokens that it generates")
        (scores, ids), known = top, self._tokenizer.known
        # Banned ids appear when they tie at probability 0, so any real id can stand in.
        banned = (ids >= len(known)) | ~known.take(ids, mode="clip")
        for row in np.flatnonzero(banned.any(1)):
            ids[row, banned[row]] = np.setdiff1d(np.flatnonzero(known)[:count], ids[row])[: banned[row].sum()]
        return np.fmax(scores, UNDERFLOW), ids

    def _versions(self, meta: dict[str, Any], length: int) -> list[int]:
        spans = meta.get("weight_versions") or []
        labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])][:length]
        if len(labels) != length or not all(label.isdecimal() for label in labels):
            raise CrashError(f"SGLang at {self.server.url} sampled with weights other than this run's; did it restart?")
        return [int(label) for label in labels]

    async def _read(self, query: Query, options: dict[str, Any]) -> tuple[Array, Any]:
        """Returns the log-probabilities of the response, and the rest of the server's metadata."""
        sequence, ids = query.prompt.followed_by(query.response), query.response.tolist()
        options = {**options, "logprob_start_len": len(query.prompt) - 1}
        async with self._room_to_score(len(sequence)):
            for _ in range(MAX_EMPTY_ABORTS):
                meta = await self._call(query.adapter, sequence, {"max_new_tokens": 0}, options)
                if meta["finish_reason"]["type"] != "abort":
                    break
        entries = (meta.get("input_token_logprobs") or [])[1:]  # Entry 0 is the token before the first, with no score.
        length = len(query.response)
        # The server reports the last id of its vocabulary as 0, although it scores that token correctly.
        if len(entries) != length or any(e[1] not in (i, 0) for e, i in zip(entries, ids, strict=True)):
            raise RunError(
                f"SGLang at {self.server.url} returned {len(entries)} scores that do not match {length} tokens"
            )
        return np.array([entry[0] for entry in entries], np.float32), meta

    @asynccontextmanager
    async def _room_to_score(self, tokens: int) -> AsyncIterator[None]:
        async with self._next_to_score, self._changed:
            await self._changed.wait_for(lambda: self._scoring < SCORING_TOKENS)
            self._scoring += tokens
        try:
            yield
        finally:
            self._scoring -= tokens
            await self._notify()

    async def _call(self, adapter: str, prompt: Prompt, sampling: dict[str, Any], options: dict[str, Any]) -> Any:
        call = uuid.uuid4().hex  # Aborts match ids by prefix, so all ids must have the same length.
        name = self._calls[call] = self._adapters.get(adapter)
        body = {"rid": call, "sampling_params": sampling, "return_logprob": True, "lora_path": name}
        try:
            reply = await self.server.post("/generate", body | await images.inputs(prompt, self._served) | options)
            images.check_read(reply, prompt, self._served, self.server.url)
            return reply["meta_info"]
        finally:  # If the call is cancelled, its connection closes and the server drops the request.
            del self._calls[call]
            self.progress += 1
            await self._notify()

    async def _check_tokens(self) -> None:
        """Checks that the server has our vocabulary.

        An attached server with another model would silently score nonsense.
        """
        known = sorted(self._tokenizer.tokens)
        ids = known[:: max(1, len(known) // 50)]
        try:
            texts = (await self.server.post("/detokenize", {"tokens": [[i] for i in ids]}))["text"]
        except RefusedError as error:
            raise InputError(f"the server does not have the tokens of {self._tokenizer.name}: {error}") from error
        for i, text in zip(ids, texts, strict=True):
            # The server leaves special tokens out.
            if text.strip() and (ours := self._tokenizer.decode([i]).strip()) and text.strip() != ours:
                raise InputError(
                    f"id {i} is {text!r} to SGLang at {self.server.url} and {ours!r} to {self._tokenizer.name}"
                )

    async def _hold(self, holding: bool) -> None:
        """With `holding`, blocks new requests and waits for the running ones to finish. Without it, unblocks them."""
        self._holding = holding
        async with self._changed:
            self._changed.notify_all()
            await self._changed.wait_for(lambda: not (holding and self._answering))

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


def _asking_for(stops: tuple[int, ...]) -> dict[str, Any]:
    return {"token_ids_logprob": list(stops)} if stops else {}


def _merged(ids: Array, scores: Array, stops: tuple[int, ...], total: Array | float) -> Array:
    """Gives each stop among the ids the log-probability of the whole stop action."""
    return np.where(np.isin(ids, stops), total, scores)
