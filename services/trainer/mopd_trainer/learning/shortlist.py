"""Shrinks the vocabulary to the tokens that a loss reads, and one bucket for all the others.

The loss then runs unchanged on a few columns, and the whole vocabulary is passed over a few times, not a few dozen.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mopd.config import Needs
from mopd.models import stops
from mopd.models.model import IMPOSSIBLE
from mopd_trainer.objectives.tokens import Tokens, entropy

NAME = "shortlisted_loss"
# How many logits are worked on at one time, so that they stay in the cache.
BLOCK = 2**19
# Finding the repeats in a list takes the square of its length.
LONGEST = 128

Tempered = Callable[[Tensor, float], Tensor]


class Shortlist(NamedTuple):
    logprobs: Tensor  # [T, the listed tokens + 1], of which the last is the bucket
    tokens: Tokens  # whose ids and candidates are columns of those
    entropy: Tensor  # [T], of the whole distribution, with no gradient


def serves(needs: Needs) -> bool:
    return not needs.entropy and needs.top_k <= LONGEST


def shortlist(
    logits: Tensor, tokens: Tokens, stop_ids: Sequence[int], temperature: float, tempered: Tempered
) -> Shortlist:
    """`tempered` gives float32 logits over the tokenizer's ids. The stops are pooled in the first column."""
    count, known_stops = len(stop_ids), torch.tensor(stop_ids, dtype=torch.long, device=logits.device)
    listed = torch.cat([known_stops.expand(len(logits), -1), tokens.ids[:, None], tokens.candidates], 1)
    # A token that is listed twice counts in its first column.
    columns = (listed[:, :, None] == listed[:, None]).byte().argmax(2)
    is_repeat = columns != torch.arange(listed.shape[1], device=logits.device)
    own, rest, within = _Split.apply(logits, listed, tempered, temperature)
    logprobs = torch.cat([own.masked_fill(is_repeat | (own <= IMPOSSIBLE), IMPOSSIBLE), rest], 1).log_softmax(1)
    logprobs, chosen = stops.pooled(logprobs, range(count)), columns[:, count]
    tokens = replace(tokens, ids=chosen.masked_fill(chosen < count, 0), candidates=columns[:, count + 1 :])
    return Shortlist(logprobs, tokens, entropy(logprobs.detach()) + logprobs.detach()[:, -1].exp() * within)


class _Split(torch.autograd.Function):
    """The listed logits [T, K], the log-sum-exp of the others [T, 1], and the entropy among those others [T]."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, listed: Tensor, tempered: Tempered, temperature: float
    ) -> tuple[Tensor, ...]:
        shares, parts, size = torch.empty_like(logits), [], max(1, BLOCK // logits.shape[1])
        for block, ids, kept in zip(logits.split(size), listed.split(size), shares.split(size), strict=True):
            values = tempered(block, temperature).clamp(min=IMPOSSIBLE)
            own = values.gather(1, ids)
            top = values.scatter_(1, ids, IMPOSSIBLE).amax(1, keepdim=True)
            among = values.sub_(top).softmax(1)
            spread = -among.amax(1, keepdim=True).log()
            kept[:, : among.shape[1]], kept[:, among.shape[1] :] = among, 0
            parts.append((own, top + spread, spread[:, 0] - values.mul_(among).sum(1)))
        own, rest, within = map(torch.cat, zip(*parts, strict=True))
        context.shares, context.listed, context.temperature = shares, listed, temperature
        context.mark_non_differentiable(within)
        return own, rest, within

    @staticmethod
    def backward(context: Any, of_own: Tensor, of_rest: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        shares = vars(context).pop("shares")  # They become the gradient.
        of_own, of_rest = ((part / context.temperature).to(shares.dtype) for part in (of_own, of_rest))
        return shares.mul_(of_rest).scatter_add_(1, context.listed, of_own), None, None, None
