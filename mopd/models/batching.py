"""Groups sequences into forward passes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# A pass has a fixed cost, so a little padding is cheaper than one more pass.
FREE_PADDING_TOKENS = 64
PADDING_SHARE = 0.1


def micro_batches(items: Iterable[T], length: Callable[[T], int], budget: int) -> list[list[T]]:
    """Batches of similar length, each within `budget` tokens, padding included. A longer item goes alone."""
    batches: list[list[T]] = []
    width = padding = 0
    for item in sorted(items, key=length, reverse=True):
        padding += width - length(item)
        size = width * (len(batches[-1]) + 1) if batches else 0
        if not batches or size > budget or padding > max(FREE_PADDING_TOKENS, PADDING_SHARE * size):
            batches.append([])
            width, padding = length(item), 0
        batches[-1].append(item)
    return batches


def balanced(items: Iterable[T], cost: Callable[[T], int], count: int) -> list[list[T]]:
    """`count` parts that cost about the same: each item, costliest first, joins the lightest part."""
    parts, loads = [list[T]() for _ in range(count)], [0] * count
    for item in sorted(items, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(item)
        parts[lightest].append(item)
    return parts


def filled(items: Iterable[T], length: Callable[[T], int], budget: int) -> list[list[T]]:
    """Unpadded batches of close to `budget` tokens: each item, longest first, joins the first that has room."""
    batches: list[list[T]] = []
    room: list[int] = []
    for item in sorted(items, key=length, reverse=True):
        size = length(item)
        if (place := next((place for place, left in enumerate(room) if size <= left), len(room))) == len(room):
            batches.append([])
            room.append(budget)
        batches[place].append(item)
        room[place] -= size
    return batches
