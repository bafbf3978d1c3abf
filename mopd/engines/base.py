"""The interface of an engine. Tokens go in and tokens come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.base.errors import RunError
from mopd.config import LoraConfig, ModelConfig
from mopd.data import Messages
from mopd.samples.prompt import Prompt
from mopd.text.tokenizer import Tokenizer

# It stands for minus infinity among a server's scores, since its exponential is 0 in float32.
UNDERFLOW = -104.0


@dataclass(frozen=True)
class Served:
    """What an engine runs."""

    source: ModelConfig
    tokenizer: Tokenizer
    lora: LoraConfig | None = None  # the student's, whose versions are then adapters
    adapters: Mapping[str, str] = field(default_factory=dict)  # teachers', by the name that calls select them with
    frozen: bool = False  # no version will be loaded into it
    reports_routes: bool = False  # requests may have a `routes_from`
    takes_turns: bool = False  # it may be asked to `release` its device


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    seed: int = 0
    candidates: int = 0
    stop: tuple[str, ...] = ()
    adapter: str = ""
    lane: str = ""  # the torch engine decodes one lane at a time
    # These two are for evaluation. They restrict sampling, but log-probabilities stay those of the whole vocabulary.
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    stop_action: tuple[int, ...] = ()  # ids that each get the log of their summed probability
    # What an environment said last, if `prompt` ends with that. Only a teacher that stands in for an engine reads it.
    said: Messages | None = None
    episode: object = None  # the same in each turn of an episode, so that an engine may keep its cache between them
    # `prompt` as messages, for a server that only chats: the episode's opening, and all that has been said since.
    opening: str | Messages | None = None
    turns: Sequence[dict[str, Any]] = ()
    routes_from: int | None = None  # the first position of the prompt whose experts are wanted, if any are


@dataclass(frozen=True, eq=False)
class Generation:
    tokens: Array  # [T], with the stop token if there was one
    logprobs: Array  # [T], after temperature
    versions: Array  # [T]
    candidates: Array | None  # [T, K]
    candidate_logprobs: Array | None  # [T, K]
    truncated: bool
    # [tokens, layers with experts, K], from `routes_from` to the token before the last. A token that was read again
    # under new weights keeps the experts with which its successor was sampled.
    routes: Array | None = None


@dataclass(frozen=True, eq=False)
class Query:
    prompt: Prompt
    response: Array  # [T]
    candidates: Array  # [T, K]; K may be 0
    temperature: float = 1.0
    adapter: str = ""
    alone: bool = False  # on a CPU, it gets a forward pass of its own
    top_k: int = 0  # if set, the model's own likeliest tokens take the place of `candidates`
    stop_action: tuple[int, ...] = ()  # as in `Request`


# The log-probabilities of a query's response [T] and of its candidates [T, K], and the candidates' ids [T, K].
Scores = tuple[Array, Array, Array]


class UnusableError(RunError):
    """The engine's server answered, but not with what was asked for."""


class OtherModelError(RunError):
    """The engine's server has begun to answer as another model."""


class Generator(Protocol):
    """The part of an engine that playing an episode needs."""

    async def generate(self, request: Request) -> Generation: ...


class Engine(Protocol):
    """Batches concurrent calls. A call that the model cannot handle raises ValueError, and the engine keeps running."""

    @property
    def context(self) -> int:
        """The longest sequence that it takes."""

    @property
    def progress(self) -> int:
        """A counter that increases whenever the engine does work."""

    @property
    def busy(self) -> bool: ...

    @property
    def served_model(self) -> str:
        """The name of its server's own model. It is "" if the engine has the weights."""

    @property
    def top_k_limit(self) -> int:
        """If it scores no candidates, how many of its likeliest tokens it names at a position. Otherwise it is 0."""

    async def run(self) -> None:
        """Does the work, until it is cancelled or the model fails. It then gives up its connections and processes."""

    async def generate(self, request: Request) -> Generation: ...

    async def score(self, query: Query) -> Scores: ...

    async def load(self, folder: Path, version: int, drain: bool = False) -> None:
        """Changes the weights. Running requests go on under the new ones, or with `drain` finish under the old.

        Raises UnavailableError if the version is gone, or not yet whole.
        """

    async def release(self) -> None:
        """Frees its device's memory, and keeps its weights elsewhere. Only an engine that `takes_turns` is asked to.

        No call is in flight, and none comes before `resume`. Both may be repeated, and work before `run` has begun.
        """

    async def resume(self) -> None:
        """Takes its device's memory again, with the weights that it had."""


def check_request(request: Request, tokenizer: Tokenizer, context: int) -> None:
    _check(request.prompt, 1, request.temperature, tokenizer, context)
    if not 1 <= request.max_tokens <= limits.RESPONSE_TOKENS:
        raise ValueError(f"max_tokens must be at least 1, and at most {limits.RESPONSE_TOKENS}")
    if not 0 < request.top_p <= 1 or request.top_k < 0:
        raise ValueError("top_p must be above 0 and at most 1, and top_k must not be negative")


def check_query(query: Query, tokenizer: Tokenizer, context: int) -> None:
    _check(query.prompt, len(query.response), query.temperature, tokenizer, context)
    if not len(query.response) or len(query.candidates) != len(query.response) or query.temperature == 0:
        raise ValueError("scoring needs a response, one row of candidates for each token, and a temperature above 0")
    if not 0 <= query.top_k <= len(tokenizer.tokens) or (query.top_k and query.candidates.size):
        raise ValueError("top_k is at most the vocabulary's size, and takes the place of candidates")
    width = query.top_k or query.candidates.shape[1]
    if width > limits.CANDIDATES or width * len(query.response) > limits.CANDIDATE_SCORES:
        raise ValueError(
            f"the limit is {limits.CANDIDATES} candidates a position, and {limits.CANDIDATE_SCORES} in all"
        )
    tokenizer.check_ids(query.response)
    tokenizer.check_ids(query.candidates)
    if not len(set(query.stop_action)) == len(query.stop_action) <= limits.STOP_TOKENS:
        raise ValueError(f"the stop action has at most {limits.STOP_TOKENS} tokens, and none of them twice")
    tokenizer.check_ids(np.array(query.stop_action, np.int64))


def _check(prompt: Prompt, more: int, temperature: float, tokenizer: Tokenizer, context: int) -> None:
    if not len(prompt):
        raise ValueError("the prompt is empty")
    if len(prompt) + more > context:
        raise ValueError(f"{len(prompt) + more} tokens do not fit the model's context of {context}")
    if temperature != 0 and not limits.TEMPERATURES[0] <= temperature <= limits.TEMPERATURES[1]:
        raise ValueError(f"a temperature cannot be {temperature}")
    tokenizer.check_ids(prompt.ids)
