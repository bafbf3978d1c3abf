"""Finds a server's model, and tests that it returns unscaled log-probabilities of a prompt in our tokens."""

import re
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.engines.base import UnusableError
from mopd.engines.openai.replies import ROUNDING, Card, Choice, Logprobs, Models
from mopd.engines.openai.server import OpenaiServer, RefusedError
from mopd.text.tokenizer import Tokenizer

# Takes a prompt and a temperature. It returns the prompt's scores, and the reply that they came in.
Echo = Callable[[list[int], float], Awaitable[tuple[Array, Choice]]]

PROBE_TOKENS = 24
REACHES = (2**6, 2**9, 2**12, 2**15)
# A server that applied this temperature to the prompt would multiply its logits by four.
OTHER_TEMPERATURE = 0.25
# The scores of two requests may differ by this share, since a server's arithmetic depends on its batch.
NOISE = 0.1


async def list_models(server: OpenaiServer) -> dict[str, Card] | None:
    """By name. It is None if the server lacks the route, which a gateway may not pass on."""
    try:
        return {card.id: card for card in (await server.call("/models", None, Models.read)).data}
    except RefusedError as error:
        if error.status not in (404, 405):
            raise
        return None


async def find_model(server: OpenaiServer, served_model: str | None, model: str) -> Card:
    """The model that `served_model` names. Without that key, it is `model`, or else the server's only one."""
    try:
        cards = await list_models(server)
    except UnusableError as error:
        raise InputError(f"{error}. engine.url is the API's base, which usually ends in /v1") from error
    if cards is None:
        return Card(id=served_model or model)
    if (name := served_model or (next(iter(cards)) if len(cards) == 1 else model)) not in cards:
        # SGLang would answer to any name, with the model that it has.
        known = ", ".join(list(cards)[:10]) or "none"
        raise InputError(f"the server at {server.url} has no model {name}; set engine.served_model (it has: {known})")
    return cards[name]


async def probe(echo: Echo, url: str, tokenizer: Tokenizer, context: int) -> None:
    """Raises InputError for a server whose scores would not be the teacher's log-probabilities of our tokens."""
    try:
        for ids in _prompts(tokenizer, min(PROBE_TOKENS, context)):
            scores, choice = await echo(ids, 1.0)
            _check_tokens(url, tokenizer, ids, choice.logprobs or Logprobs())
        cooled, _ = await echo(ids, OTHER_TEMPERATURE)
    except (RefusedError, UnusableError) as error:
        if isinstance(error, RefusedError) and error.status in (401, 403):
            raise
        raise InputError(
            f"{error}. A teacher's server must take token ids as the prompt of /completions, and return their "
            "log-probabilities with `echo` and `logprobs`, as vLLM and SGLang do"
        ) from error
    _check_normalised(url, len(tokenizer.tokens), choice.logprobs or Logprobs())
    if not np.isfinite(scores).all():
        raise InputError(f"the server at {url} gives some of a prompt's tokens no probability, so it cannot score")
    if np.abs(cooled - scores).mean() > NOISE * np.abs(scores).mean():
        raise InputError(
            f"the server at {url} scales a prompt's log-probabilities by the sampling settings; "
            "it must return the model's own (in vLLM, use the V1 engine and --logprobs-mode raw_logprobs)"
        )


async def find_top_k_limit(names_top: Callable[[list[int], int], Awaitable[bool]], tokenizer: Tokenizer) -> int:
    """How many of its likeliest tokens the server names at a position of a prompt. It is 0 if it names none.

    vLLM gives its --max-logprobs only in the error for a request that asks for more.
    """
    ids, count = sorted(tokenizer.tokens)[:2], min(limits.CANDIDATES, len(tokenizer.tokens))
    while count:
        try:
            return count if await names_top(ids, count) else 0
        except (RefusedError, UnusableError) as error:
            allowed = re.search(r"max allowed: (\d+)", str(error))
            count = int(allowed[1]) if allowed and int(allowed[1]) < count else 0
    return 0


def _prompts(tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """Prompts that reach further and further into the vocabulary.

    An id that its model lacks can crash an SGLang server, so another vocabulary should show before a high id is sent.
    """
    known = sorted(tokenizer.tokens)[:-1]  # SGLang reports the last id's text as that of id 0.
    for part in (*(known[:reach] for reach in REACHES if reach < len(known)), known):
        yield [part[place] for place in np.linspace(0, len(part) - 1, length, dtype=int)]


def _check_tokens(url: str, tokenizer: Tokenizer, ids: list[int], logprobs: Logprobs) -> None:
    if len(texts := logprobs.tokens or []) < len(ids) or not any(texts):
        raise InputError(f"the server at {url} does not name the tokens that it scores, so they cannot be checked")
    for i, text in zip(ids, texts, strict=False):
        ours, theirs = tokenizer.pieces([i])[0].strip(), (text or "").strip()
        # Servers leave out special tokens, and each has its own spelling for a part of a character.
        if theirs and "\ufffd" not in ours and theirs not in (ours, tokenizer.tokens[i]):
            raise InputError(
                f"id {i} is {text!r} to the server at {url} and {ours!r} to {tokenizer.name}; "
                "the teacher's `model` must have the tokenizer of the model that is served"
            )


def _check_normalised(url: str, vocabulary: int, logprobs: Logprobs) -> None:
    """The likeliest token has a probability between that of a uniform distribution and 1. A logit need not."""
    rows = ([score for score in top.values() if score is not None] for top in logprobs.top_logprobs or () if top)
    # The bound allows for a head that has more rows than the tokenizer has tokens.
    if (best := [max(row) for row in rows if row]) and not -np.log(2 * vocabulary) <= np.median(best) <= ROUNDING:
        raise InputError(
            f"the server at {url} gives its likeliest tokens scores of about {np.median(best):.3g}, which cannot be "
            "log-probabilities (in vLLM, use --logprobs-mode raw_logprobs)"
        )
