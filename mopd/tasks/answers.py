"""Which part of a response is its answer."""

import re
from collections.abc import Iterable

OPEN, CLOSE = "<answer>", "</answer>"
THINK, END_THINK = "<think>", "</think>"
# Some 500,000 tokens. Even looking for the tags takes time, so nothing longer is read.
MAX_RESPONSE_CHARS = 2**21


def as_graded(reply: str, stops: Iterable[str], is_reasoning: bool) -> str:
    """The reply up to its stop string, after the `<think>` with which the prompt has opened it, if it `is_reasoning`.

    Of the stop string, only a start that closes the answer stays, as in `</answer>` or `}`.
    """
    if found := [(reply.find(stop), stop) for stop in stops if stop in reply]:
        place, stop = min(found)
        closing = re.match(rf"\s*(?:{CLOSE}|{END_THINK})", stop)
        reply = reply[:place]
        if closing:
            reply += closing[0]
        elif any(stop.startswith(end) and reply.count(start) > reply.count(end) for start, end in ("{}", "[]", "()")):
            reply += stop[0]
    return THINK + reply if is_reasoning else reply


def final(response: str) -> str | None:
    """As `extract`, after any reasoning. Reasoning that never ends has given no answer."""
    if len(response) > MAX_RESPONSE_CHARS:
        return None
    said = response.rpartition(END_THINK)[2]
    return None if THINK in said else extract(said)


def extract(response: str) -> str | None:
    """The one answer block, or the whole text if it has neither tag. None for any other use of the tags.

    Several blocks are no answer, or a model could earn the reward by listing guesses.
    """
    if len(response) > MAX_RESPONSE_CHARS:
        return None
    tags = response.count(OPEN), response.count(CLOSE)
    if tags == (0, 0):
        return response.strip()
    start, end = response.find(OPEN), response.find(CLOSE)
    if tags != (1, 1) or end < start:
        return None
    return response[start + len(OPEN) : end].strip()
