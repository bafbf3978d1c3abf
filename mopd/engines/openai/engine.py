"""The engine for a teacher that an OpenAI-compatible server runs. For text it uses `/models` and `/completions`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import starmap
from typing import Any, TypeVar

import numpy as np

from mopd.base.arrays import Array
from mopd.engines.base import Generation, Query, Request, Scores, UnusableError, check_query, check_request
from mopd.engines.images import check_scorable, for_server
from mopd.engines.openai.attached import Attached
from mopd.engines.openai.probe import find_top_k_limit, probe
from mopd.engines.openai.replies import Choice, Completion, TokensReply
from mopd.engines.openai.server import TOKENS_ROUTE
from mopd.engines.stream import Stream
from mopd.rpc.channels import together
from mopd.samples.prompt import Prompt

T = TypeVar("T")

# An answer is fetched in pieces, so that each call has a deadline.
PIECE_TOKENS = 512
# vLLM refuses more. The answer still ends at any other, once its piece has come.
STOP_STRINGS = 4
# vLLM takes the settings that a request leaves out from the model's generation_config.json.
PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
PLAIN_SAMPLING |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# SGLang refuses `max_tokens: 0`, and scores the prompt only if `logprobs` is at least 1.
# With `return_token_ids`, vLLM 0.36 leaves out the prompt's scores.
ECHO = {"echo": True, "logprobs": 1, "max_tokens": 1, "return_token_ids": False, "return_tokens_as_token_ids": True}
ONLY_SAMPLED = "this OpenAI-compatible server scores only the sampled tokens"


class OpenaiEngine(Attached):
    async def score(self, query: Query) -> Scores:
        check_query(query, self._tokenizer, self.context)
        check_scorable(query, self._tokenizer)
        if query.candidates.size or query.top_k > self.top_k_limit:
            raise ValueError(ONLY_SAMPLED + f", and names only its top {self.top_k_limit}" * bool(self.top_k_limit))
        if query.temperature != 1:
            raise ValueError("an OpenAI-compatible server scores at temperature 1 only")
        prompt, response, stops = query.prompt, query.response.tolist(), query.stop_action
        # The stop action's probability is a sum, so each sampled stop is scored again with every other in its place.
        swaps = [(i, other) for i, token in enumerate(response) if token in stops for other in stops if other != token]
        asked = [(prompt.followed_by(response), len(prompt), query.top_k)]
        asked += [(prompt.followed_by([*response[:i], other]), len(prompt) + i, 0) for i, other in swaps]
        (chosen, scores, top), *swapped = await together(starmap(self._scores, asked))
        for (i, _), (theirs, _, _) in zip(swaps, swapped, strict=True):
            chosen[i] = np.logaddexp(chosen[i], theirs[0])
        if stops and query.top_k:
            # Where none was sampled, a stop outside the top K counts with the other tokens that are outside it.
            is_stop = np.isin(top, stops)
            listed = np.logaddexp.reduce(np.where(is_stop, scores, -np.inf), axis=1)
            scores = np.where(is_stop, np.where(np.isin(query.response, stops), chosen, listed)[:, None], scores)
        return chosen, scores, top

    async def generate(self, request: Request) -> Generation:
        """Its log-probabilities are those of `score`, at temperature 1, since servers differ in what they report."""
        check_request(request, self._tokenizer, self.context)
        if request.candidates:
            raise ValueError(ONLY_SAMPLED)
        stream, nothing = Stream(request, self._tokenizer, self.context), np.zeros(0)
        while not stream.done:
            for token in await self._piece(stream):
                if not stream.done:
                    stream.append(token, np.nan, nothing, nothing, 0)
        answer = stream.result()
        query = Query(request.prompt, answer.tokens, answer.tokens[:, None][:, :0], stop_action=request.stop_action)
        return replace(answer, logprobs=(await self.score(query))[0])

    async def _probe(self) -> None:
        await probe(self._echo, self._server.url, self._tokenizer, self.context)
        self.top_k_limit = await find_top_k_limit(self._names_top, self._tokenizer)

    async def _scores(self, sequence: Prompt, start: int, top_k: int) -> Scores:
        """For the tokens from `start` on."""
        ids = sequence.ids.tolist()

        def read(reply: Completion) -> Scores:
            return reply.echoed(ids)[start - 1 :], *reply.top(ids, start, top_k)

        if sequence.images:
            return await self._show(sequence, {"max_tokens": 1, "prompt_logprobs": top_k}, read)
        return await self._complete(ids, ECHO | ({"prompt_logprobs": top_k} if top_k else {}), read)

    async def _names_top(self, ids: list[int], top_k: int) -> bool:
        def read(reply: Completion) -> bool:
            return bool(reply.choice(ids).prompt_logprobs and reply.top(ids, 1, top_k))

        return await self._complete(ids, ECHO | {"prompt_logprobs": top_k}, read)

    async def _echo(self, ids: list[int], temperature: float) -> tuple[Array, Choice]:
        options = {**ECHO, "temperature": temperature, "return_tokens_as_token_ids": False}
        return await self._complete(ids, options, lambda reply: (reply.echoed(ids), reply.choice(ids)))

    async def _piece(self, stream: Stream) -> list[int]:
        """The next tokens of an answer. The request has no seed, since a seed can crash an SGLang server."""
        request, history = stream.request, stream.history.ids.tolist()
        options = {
            "max_tokens": min(PIECE_TOKENS, stream.limit - len(stream.tokens)),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": min(request.top_k, len(self._tokenizer.tokens)) or -1,
            "stop": list(request.stop[:STOP_STRINGS]),
            "stop_token_ids": sorted(self._tokenizer.stop_ids),
            "skip_special_tokens": False,
        }

        def read(reply: Completion) -> list[int]:
            return self._written(reply.choice(history))

        if request.prompt.images:  # The server would take a placeholder in the answer for another image.
            banned = dict.fromkeys(self._tokenizer.processor.unsampled, -100)
            return await self._show(stream.history, options | {"logit_bias": banned}, read)
        # These keep the text whole, for a server that returns no ids. They are vLLM's and SGLang's.
        return await self._complete(history, options | {"include_stop_str_in_output": True, "no_stop_trim": True}, read)

    def _written(self, choice: Choice) -> list[int]:
        if (tokens := choice.token_ids) is None:
            tokens = self._tokenizer.encode_onward(choice.text or "")
            if choice.finish_reason == "stop" and self._tokenizer.stop_ids:  # The text leaves the stop token out.
                tokens.append(self._speller.end_of_turn)
        if not tokens:
            raise UnusableError("ended an answer without a token")
        if unknown := [token for token in tokens if token not in self._tokenizer.tokens]:
            raise UnusableError(f"wrote id {unknown[0]}, which {self._tokenizer.name} lacks")
        return tokens

    async def _complete(self, ids: list[int], options: dict[str, Any], read: Callable[[Completion], T]) -> T:
        body = {"prompt": ids, "return_token_ids": True, **PLAIN_SAMPLING, **options}
        return await self._ask("/completions", body, Completion, read)

    async def _show(self, prompt: Prompt, options: dict[str, Any], read: Callable[[Completion], T]) -> T:
        ids, urls = await for_server(prompt, self._tokenizer)
        body = {"token_ids": ids, "return_token_ids": True, "sampling_params": PLAIN_SAMPLING | options}
        parts = [{"type": "image_url", "url": url} for url in urls]
        return await self._ask(TOKENS_ROUTE, body | {"content_parts": parts}, TokensReply, read)
