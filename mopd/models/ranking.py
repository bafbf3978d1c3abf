"""Choices among a vocabulary, in two stages: first among blocks of ids, and then within the chosen blocks.

`topk` and `cumsum` go through their values one by one, while a block's maximum and its sum are vectorised.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128


def top(values: Tensor, count: int) -> Tensor:
    """The ids [N, count] of the largest of `values` [N, vocabulary], largest first."""
    if 4 * count * BLOCK > values.shape[1]:
        return values.topk(count).indices
    blocks = _blocks(values, -torch.inf)
    best = blocks.amax(-1).topk(count).indices  # Each of the largest values is in one of these.
    places = blocks.gather(1, best[..., None].expand(-1, -1, BLOCK)).flatten(1).topk(count).indices
    return (best.gather(1, places // BLOCK) * BLOCK + places % BLOCK).clamp(max=values.shape[1] - 1)


def drawn(weights: Tensor, uniform: Tensor) -> Tensor:
    """The id [N, 1] at which the running sum of `weights` [N, vocabulary] passes the share `uniform` [N, 1] of them."""
    blocks = _blocks(weights, 0)
    block, rest = _passing(blocks.sum(-1), uniform)
    place, _ = _passing(blocks.gather(1, block[..., None].expand(-1, -1, BLOCK))[:, 0], rest)
    return (block * BLOCK + place).clamp(max=weights.shape[1] - 1)


def _passing(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's running sum passes this share of its total, and the share of that weight that it takes."""
    # In float32 the running sum would lose the tail of a large vocabulary.
    sums = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    total = sums[:, -1:]
    target = torch.minimum(share * total, total.nextafter(torch.zeros_like(total)))  # never at a weight of 0
    end = torch.searchsorted(sums, target, right=True).clamp(1, weights.shape[1])
    before, after = sums.gather(1, end - 1), sums.gather(1, end)
    return end - 1, (target - before) / (after - before)


def _blocks(values: Tensor, filler: float) -> Tensor:
    missing = -values.shape[1] % BLOCK
    return (pad(values, (0, missing), value=filler) if missing else values).unflatten(1, (-1, BLOCK))
