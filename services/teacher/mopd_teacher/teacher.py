"""One teacher's answer to each request. Each method raises one of `REFUSALS` for a request that it cannot answer."""

import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import prometheus_client

from mopd.base import limits
from mopd.base.errors import InputError, RunError
from mopd.base.logs import SampleLog, log, sample_fields, update_of
from mopd.data import Row
from mopd.data.messages import read_messages
from mopd.engines import Engine, Query
from mopd.episodes.answering import Answerer
from mopd.models import fast_paths
from mopd.samples.prompt import make_prompt
from mopd.samples.sample import FLOAT, INT
from mopd.samples.wire import pack, pack_prompt, unpack, unpack_prompt
from mopd.text.spelling import Speller
from mopd.text.tokenizer import Tokenizer
from mopd.v1 import teacher_pb2 as pb

TOKENS = prometheus_client.Counter("mopd_teacher_scored_tokens", "Response tokens scored")
SCORED = SampleLog("scored")
REFUSALS = (ValueError, InputError, RunError)

_speller = cache(Speller)  # It is made on first use, and once for all the adapters on a base.


@dataclass
class Teacher:
    engine: Engine  # Adapters on one base share it.
    tokenizer: Tokenizer
    answerer: Answerer
    description: pb.DescribeResponse
    adapter: str = ""
    scored: int = 0  # samples so far
    # It waits until the engine may be called. It takes the call's update and `update_samples`, or 0 for either.
    turn: Callable[[int, int], AbstractAsyncContextManager[object]] = lambda *_: nullcontext()

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreResponse:
        if max(len(request.sample_id), len(request.domain)) > limits.NAME_CHARACTERS:
            raise ValueError(f"an id or a domain has at most {limits.NAME_CHARACTERS} characters")
        try:
            prompt, response = unpack_prompt(request.prompt), unpack(request.response, INT)
            candidates = unpack(request.candidates, INT, rows=len(response))
            temperature = request.temperature if request.HasField("temperature") else 1.0
            stops = tuple(request.stop_action)
            query = Query(prompt, response, candidates, temperature, self.adapter, request.alone, request.top_k, stops)
            async with self.turn(update_of(request.sample_id) or 0, request.update_samples):
                chosen, scores, ids = await self.engine.score(query)
        except REFUSALS as error:
            log.warning("refused", **sample_fields(request.sample_id, request.domain), cause=str(error))
            raise
        self.scored += 1
        TOKENS.inc(len(response))
        SCORED.add(request.sample_id, request.domain, len(response))
        top = pack(ids, INT) if query.top_k else b""
        return pb.ScoreResponse(logprobs=pack(chosen, FLOAT), candidate_logprobs=pack(scores, FLOAT), candidates=top)

    async def solve(self, request: pb.SolveRequest) -> pb.SolveResponse:
        """It keeps its turn through whole episodes, which would otherwise cost a copy for each reply."""
        async with self.turn(request.update, 0):
            return pb.SolveResponse(answers=await self.answerer.answer(request.questions, self.adapter))

    def encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        prompt = make_prompt(Row.parse("the request", request.row).prompt, self.tokenizer)
        return pb.EncodeResponse(prompt=pack_prompt(replace(prompt, images=())))

    def spell(self, request: pb.SpellRequest) -> pb.SpellResponse:
        if len(request.text) > 4 * limits.PROMPT_CHARACTERS:
            raise ValueError(f"a reply has at most {limits.PROMPT_CHARACTERS} characters")
        speller = _speller(self.tokenizer)
        ids = list(request.tokens) or speller.encode(request.text)
        self.tokenizer.check_ids(np.array(ids, np.int64))
        reply = pb.SpellResponse(tokens=ids, pieces=speller.pieces(ids))
        if request.stops:
            reply.tokens.append(speller.end_of_turn)
        if request.said:
            said, last = read_messages("said", json.loads(request.said)), reply.tokens[-1] if reply.tokens else -1
            reply.interlude.extend(self.tokenizer.encode_interlude(last, said).tolist())
        return reply


def describe(engine: Engine, tokenizer: Tokenizer) -> pb.DescribeResponse:
    description = tokenizer.describe()
    description.context = engine.context
    description.fast_paths.update(fast_paths.verdicts)
    if engine.served_model:  # Only a server that mopd does not run limits the top K.
        description.served_model, description.top_k_limit = engine.served_model, engine.top_k_limit
    return description
