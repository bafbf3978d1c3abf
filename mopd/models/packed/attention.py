"""The options of a layer's attention, and attention that honours each of them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

# The kernels of a GPU take only heads whose width is a multiple of this.
ALIGNMENT = 8
# How many soft-capped scores exist at one time.
BLOCK_SCORES = 2**25


@dataclass(frozen=True)
class Options:
    """All that sets one layer's attention apart from plain causal attention."""

    scale: float
    window: int | None = None  # a query sees this many tokens, itself included
    chunk: int | None = None  # a query sees only its own block of this many positions, as in Llama 4
    softcap: float | None = None  # scores are squashed to within this, by tanh
    sinks: Tensor | None = None  # [heads], the score of one more key, which has no value

    def sees(self, queries: Tensor, keys: Tensor, ahead: Tensor | None = None) -> Tensor:
        """Whether a query attends to a key, from their positions and how far `ahead` it sees. They are broadcast."""
        seen = keys <= (queries if ahead is None else queries + ahead)
        if self.window:
            seen = seen & (keys > queries - self.window)
        if self.chunk:
            seen = seen & (keys // self.chunk == queries // self.chunk)
        return seen


def masked(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, options: Options) -> Tensor:
    """Queries [B, heads, Q, D] over keys and values [B, key heads, K, any], to [B, Q, heads, any].

    `seen` broadcasts to [B, 1, Q, K]. It is the whole mask, so the caller applies the window, with `Options.sees`.
    """
    heads, count = query.shape[1:3]
    # Treat the heads that share a key as several queries of one head, so that the key is read only once.
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    if seen.shape[-2] > 1:
        seen = seen.tile(heads // key.shape[1], 1)
    if options.softcap is None and options.sinks is None:
        output = scaled_dot_product_attention(grouped, key, value, seen, scale=options.scale)
    else:
        scores = (grouped @ key.mT).float() * options.scale
        if options.softcap is not None:
            scores = (scores / options.softcap).tanh() * options.softcap
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
        if options.sinks is not None:
            sinks = options.sinks.float().repeat_interleave(count).view(key.shape[1], -1, 1)
            scores = torch.cat([scores, sinks.expand(len(query), -1, -1, -1)], -1)
        output = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
    return output.reshape(len(query), heads, count, -1).transpose(1, 2).contiguous()


def causal(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """As `masked`, for whole sequences. The scores are not kept for the backward pass."""
    if options.softcap is not None:
        return _by_blocks(query, key, value, options)
    length, width, seen = query.shape[2], value.shape[3], None
    if min(options.window or length, options.chunk or length) < length:
        positions = torch.arange(length, device=query.device)
        seen = options.sees(positions[:, None], positions)
    if options.sinks is not None:
        query, key, value = _with_sinks(query, key, value, options.sinks / options.scale)
        seen = None if seen is None else pad(pad(seen, (0, 0, 1, 0)), (1, 0), value=True)
    if query.shape[3] != value.shape[3]:  # The fused kernels need one width.
        widest = max(query.shape[3], value.shape[3])
        query, key, value = (pad(part, (0, widest - part.shape[3])) for part in (query, key, value))
    if seen is not None:  # On a GPU, the kernel that takes a mask does not let heads share a key.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    output = scaled_dot_product_attention(
        query, key, value, seen, is_causal=seen is None, scale=options.scale, enable_gqa=key.shape[1] < query.shape[1]
    )
    return output[:, :, -length:, :width].transpose(1, 2).contiguous()


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """No fused kernel has a soft-cap. So a block of queries goes at a time, and the backward pass does it again."""

    def block(queries: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        end = start + queries.shape[2]
        first = max(0, start + 1 - (options.window or end))
        positions = torch.arange(end, device=key.device)
        seen = options.sees(positions[start:, None], positions[first:])
        return masked(queries, key[:, :, first:end], value[:, :, first:end], seen, options)

    size = max(1, BLOCK_SCORES // query.shape[:3].numel())
    run = partial(checkpoint, block, use_reentrant=False) if torch.is_grad_enabled() else block
    return torch.cat([run(part, key, value, number * size) for number, part in enumerate(query.split(size, 2))], 1)


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a token with no value first. Only its key reads a further dimension, in which each query has its sink."""
    further = sinks.to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
    query = pad(torch.cat([query, further], -1), (0, ALIGNMENT - 1, 1, 0))
    key = pad(key, (0, ALIGNMENT, 1, 0))
    key[:, :, 0, -ALIGNMENT] = 1
    return query, key, pad(value, (0, 0, 1, 0))
