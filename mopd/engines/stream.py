"""An answer as it grows, and when it is complete."""

import numpy as np

from mopd.base.arrays import Array
from mopd.engines.base import Generation, Request
from mopd.samples.prompt import Prompt
from mopd.samples.sample import ARRAYS
from mopd.text.tokenizer import Tokenizer


class Stream:
    """A request and what has been sampled for it so far."""

    def __init__(self, request: Request, tokenizer: Tokenizer, context: int) -> None:
        self.request = request
        self.limit = min(request.max_tokens, context - len(request.prompt))
        self.max_length = len(request.prompt) + self.limit
        self.tokens: list[int] = []
        self.stopped = self.abandoned = False
        self.shift = 0  # how far its images move the positions of the tokens that follow them
        # Each request has its own random numbers, so its answer does not depend on what shares its batch.
        self.random = np.random.default_rng(request.seed)
        self._tokenizer, self.stop_ids = tokenizer, tokenizer.stop_ids
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._candidates: list[Array] = []
        self._candidate_logprobs: list[Array] = []
        self.routes_from = request.routes_from  # the first position whose experts are wanted, and not yet noted
        self._routes: list[Array] = []
        # A stop string spans at most one token for each of its bytes.
        self._tail = max((len(text.encode()) + 1 for text in request.stop), default=0)

    @property
    def done(self) -> bool:
        return self.stopped or self.abandoned or len(self.tokens) >= self.limit

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def history(self) -> Prompt:
        return self.request.prompt.followed_by(self.tokens)

    def append(self, token: int, logprob: float, top: Array, top_logprobs: Array, version: int) -> None:
        self.tokens.append(int(token))
        self._logprobs.append(logprob)
        self._versions.append(version)
        if count := min(self.request.candidates, len(self._tokenizer.tokens)):
            self._candidates.append(top[:count].copy())
            self._candidate_logprobs.append(top_logprobs[:count].copy())
        self.stopped = self.tokens[-1] in self.stop_ids
        if self._tail and not self.stopped:
            text = self._tokenizer.decode(self.tokens[-self._tail :])
            self.stopped = any(stop in text for stop in self.request.stop)

    def note_routes(self, start: int, routes: Array) -> None:
        """Takes the experts [tokens, layers, K] of the positions from `start` on, but for those that it has."""
        if self.routes_from is not None and start + len(routes) > self.routes_from:
            assert start <= self.routes_from, "the experts of some tokens were not noted"
            self._routes.append(ARRAYS["routes"].cast(np.sort(routes[self.routes_from - start :])))
            self.routes_from = start + len(routes)

    def result(self) -> Generation:
        return Generation(
            np.array(self.tokens, np.int32),
            np.array(self._logprobs, np.float32),
            np.array(self._versions, np.int32),
            np.array(self._candidates, np.int32) if self._candidates else None,
            np.array(self._candidate_logprobs, np.float32) if self._candidates else None,
            truncated=not self.stopped,
            # A decoder may have taken further steps before it saw that the answer had ended.
            routes=np.concatenate(self._routes)[: self.length - 1 - (self.request.routes_from or 0)]
            if self._routes
            else None,
        )
