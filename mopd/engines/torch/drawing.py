"""Draws each stream's next token from its hidden state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mopd.base.arrays import Array
from mopd.engines.base import Request
from mopd.engines.stream import Stream
from mopd.models import ranking, stops
from mopd.models.model import CausalModel

# If an image token leaves every other a lower log-probability than this, their weights vanish in float32.
LEAST_DRAWN = -80


class Method(NamedTuple):
    """Which sampling steps a batch needs. Together with the number of rows, it determines every shape in `pick`."""

    candidates: int
    scales: bool  # whether any temperature is neither 0 nor 1
    samples: bool  # whether any request is not greedy
    narrows_to: int  # the largest top K, if any request has a `top_k` or a `top_p`
    stop_action: tuple[int, ...] = ()  # it is the same for all requests that are decoded together

    @classmethod
    def of(cls, requests: Sequence[Request], vocabulary: int) -> "Method":
        temperatures = {request.temperature for request in requests}
        limits = [min(r.top_k or vocabulary, vocabulary) for r in requests if r.top_k or r.top_p < 1]
        candidates = min(max(1, *(request.candidates for request in requests)), vocabulary)
        return cls(
            candidates, not temperatures <= {0, 1}, any(temperatures), max(limits, default=0), requests[0].stop_action
        )


def draw(model: CausalModel, streams: list[Stream], hidden: Tensor, version: int) -> None:
    """`hidden` is [streams, H]."""
    method = Method.of([stream.request for stream in streams], model.vocabulary)
    picked = pick(model, hidden, torch.from_numpy(settings(streams, steps=1)[0]).to(hidden.device), method)
    append(streams, picked[None].cpu().numpy(), version)


def begin(model: CausalModel, streams: list[Stream], hidden: Tensor, version: int) -> None:
    """As `draw`, after a pass that has read the streams' prompts."""
    if model.vision:
        for stream in streams:
            stream.shift = model.vision.shift(stream.request.prompt)
    draw(model, streams, hidden, version)


def settings(streams: Sequence[Stream], steps: int) -> Array:
    """[steps, streams, 4]: the temperature, top K, top P, and a random number from the stream's own generator."""
    values = np.empty((steps, len(streams), 4))
    for row, stream in enumerate(streams):
        request = stream.request
        values[:, row, :3] = request.temperature, request.top_k or np.inf, request.top_p
        values[:, row, 3] = stream.random.random(steps)
    return values


def pick(model: CausalModel, hidden: Tensor, settings: Tensor, method: Method) -> Tensor:
    """[rows, 2, 1 + K]: the ids of the drawn token and the candidates, and their log-probabilities.

    It never waits for the device. Ids are exact in float32 up to 16 million.
    """
    picked, banned = [], model.unsampled
    for chunk in model.chunks(len(hidden)):
        temperature, top_k, top_p, uniform = settings[chunk].split(1, dim=1)
        logprobs = model.logprobs(hidden[chunk], temperature.where(temperature > 0, 1).float() if method.scales else 1)
        top = ranking.top(logprobs, min(method.candidates + (0 if banned is None else len(banned)), model.vocabulary))
        tokens, is_greedy = top[:, :1], temperature == 0
        if banned is not None:
            tokens = top.gather(1, (top[..., None] == banned).any(-1).byte().argmin(1, keepdim=True))
            is_greedy |= logprobs.gather(1, tokens) < LEAST_DRAWN
        if method.samples:
            weights = logprobs.exp() if banned is None else logprobs.exp().index_fill_(1, banned, 0)
            weights = _narrowed(weights, top_k, top_p, method.narrows_to) if method.narrows_to else weights
            tokens = torch.where(is_greedy, tokens, ranking.drawn(weights, uniform))
        ids = torch.cat([tokens, top[:, : method.candidates]], 1)
        picked.append(torch.stack([ids.float(), stops.gather(logprobs, ids, method.stop_action)], 1))
    return torch.cat(picked)


def append(streams: Sequence[Stream], picked: Array, version: int) -> None:
    """Adds the results of `pick`, one step after another, to each stream until it is done."""
    for row, stream in enumerate(streams):
        for ids, logprobs in zip(picked[:, row, 0].astype(np.int32), picked[:, row, 1], strict=True):
            stream.append(ids[0], logprobs[0], ids[1:], logprobs[1:], version)
            if stream.done:
                break


def _narrowed(probabilities: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """Keeps each row's top K, and of those the fewest that hold `top_p` of their probability, as transformers does."""
    top = probabilities.gather(1, ids := ranking.top(probabilities, most))
    top = top.where(torch.arange(most, device=top.device) < top_k, 0)
    before = top.cumsum(-1, dtype=torch.float64) - top
    top = top.where(before < top_p * top.sum(-1, keepdim=True, dtype=torch.float64), 0)
    return torch.zeros_like(probabilities).scatter(1, ids, top).where(top_k.isfinite() | (top_p < 1), probabilities)
