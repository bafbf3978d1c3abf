"""The packed decoder's caches. A cache also decides the shape of each step that reads it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from mopd.engines.stream import Stream
from mopd.engines.torch.graphs import Graphs
from mopd.models.packed.attention import Options

SPARE_WIDTH = 8
# Steps between synchronisations. A row that ends early wastes the remaining steps, and new requests wait for them.
STEPS = 8
FEWEST_ROWS, WIDTH_STEP = 8, 256
KEYS, VALUES = "keys", "values"

Held = dict[str, Tensor]  # what one module keeps, each [rows, ...]


class Cache:
    """What each attention and each mixer keeps of each row, with room to spare.

    Keys and values are [rows, heads, width, D], and a row starts at position 0. Attention that sees only its last
    tokens has a ring of that width instead, in which a token's place is its position modulo the width. Latent attention
    has its latents as the keys of one head, and no values.
    """

    steps = 1  # how many the decoder takes before it reads their tokens from the device

    def __init__(self) -> None:
        self.layers: dict[Any, Held] = {}
        self._rings: dict[Any, int | None] = {}  # for each attention that it has met
        self._maps: dict[Any, Held] = {}
        self._rows = self._width = 0

    def clear(self) -> None:
        self.release()

    def release(self) -> None:
        """Frees its memory, and any graphs."""
        self.layers, self._maps = {}, {}
        self._resize(0, 0)

    def reserve(self, streams: Sequence[Stream]) -> None:
        """Grows the cache by a quarter at a time, which keeps the total cost of copying linear in its size."""
        rows, width = len(streams), _longest(streams)
        if rows > self._rows or width > self._width:
            width = _rounded(width + max(SPARE_WIDTH, width // 4), SPARE_WIDTH)
            self._resize(rows if rows <= self._rows else rows + self._rows // 4, width)

    def step_shape(self, streams: Sequence[Stream]) -> tuple[int, int]:
        """The rows that the next steps compute, and the places that they attend over."""
        return len(streams), _longest(streams)

    def launcher(self, shape: Hashable, step: Callable[..., Tensor], *idle: Tensor) -> Callable[..., Tensor]:
        """What to call to take a step of this shape. On the `idle` inputs, a step can be repeated without harm."""
        return step

    def for_attention(self, layer: Any, like: Held, ring: int | None) -> Held:
        """Where a prefill stores tensors like these, which are [1, heads, N, D]."""
        self._rings[layer] = ring
        return self._held(layer, like)

    def keep_maps(self, layer: Any, maps: Held) -> None:
        """Keeps what steps need of a latent attention's weights. A graph has its address, so it is overwritten."""
        if layer not in self._maps:
            self._maps[layer] = {name: part.new_empty(part.shape) for name, part in maps.items()}
        for name, part in maps.items():
            self._maps[layer][name].copy_(part)

    def for_mixer(self, mixer: Any, states: Held) -> Held:
        """Where a prefill stores states like these."""
        return self._held(mixer, states)

    @property
    def rewinds(self) -> bool:
        """Whether a row that has read too many tokens still holds all that an earlier one needs."""
        return all(module in self._rings and held[KEYS].shape[2] == self._width for module, held in self.layers.items())

    def for_step(self, rows: int) -> dict[Any, Held]:
        """All that each attention has, and views of the first rows of each mixer's states."""
        return {
            module: held | self._maps.get(module, {})
            if module in self._rings
            else {name: state[:rows] for name, state in held.items()}
            for module, held in self.layers.items()
        }

    def row(self, row: int, length: int) -> dict[Any, Held]:
        """Views of what a row holds after `length` tokens, each [1, ...]."""
        return {
            module: {
                name: part[row : row + 1, :, :length] if module in self._rings else part[row : row + 1]
                for name, part in held.items()
            }
            for module, held in self.layers.items()
        }

    def in_tokens(self, length: int) -> int:
        """The memory of a row of this length, in tokens that have a key and a value in every attention layer."""
        parts = [(module, part) for module, held in self.row(0, length).items() for part in held.values()]
        token = sum(part[:, :, :1].nbytes for module, part in parts if module in self._rings)
        return -(-sum(part.nbytes for _, part in parts) // token) if token else length

    def restore(self, row: int, layers: dict[Any, Held]) -> None:
        """Fills a row with a copy of what `row` once gave."""
        for module, kept in layers.items():
            for name, part in self._held(module, kept).items():
                _copy(kept[name], part[row:])

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for held in self.layers.values():
            for part in (self._in_memory(name, held) for name in held):
                part.index_copy_(0, targets, part.index_select(0, sources))

    def _allocate(self, module: Any, name: str, like: Held) -> Tensor:
        return like[name].new_zeros(self._shape(module, like[name]))

    def _in_memory(self, name: str, held: Held) -> Tensor:
        """One of a module's tensors, with its dimensions in the order in which they are stored."""
        return held[name]

    def _held(self, module: Any, like: Held) -> Held:
        if module not in self.layers:
            self.layers[module] = {name: self._allocate(module, name, like) for name in like}
        return self.layers[module]

    def _resize(self, rows: int, width: int) -> None:
        """Moves it to new memory, a tensor at a time, and keeps what still fits."""
        self._rows, self._width = rows, width
        for module, held in self.layers.items():
            for name, old in held.items():
                if self._shape(module, old) != old.shape:
                    held[name] = self._allocate(module, name, held)
                    _copy(old, held[name])

    def _shape(self, module: Any, like: Tensor) -> tuple[int, ...]:
        if module not in self._rings:
            return self._rows, *like.shape[1:]
        return self._rows, like.shape[1], min(self._width, self._rings[module] or self._width), like.shape[3]


class StaticCache(Cache):
    """For a GPU: steps have a few fixed shapes, so they also compute unused rows and attend over unused places."""

    steps = STEPS

    def __init__(self, kept_tokens: int = 0, make_graphs: Callable[[], Graphs] | None = None) -> None:
        """A cache of up to `kept_tokens` outlives its streams. With `make_graphs`, each shape is a CUDA graph."""
        super().__init__()
        self._kept_tokens, self._make_graphs, self._step_width = kept_tokens, make_graphs, 0
        self._graphs: Graphs | None = None

    @torch.inference_mode()
    def clear(self) -> None:
        """New weights overwrite the old ones in place, so the graphs and the cache's memory may stay."""
        if not self._kept_tokens:
            self.release()
        for held in self.layers.values():
            for part in held.values():
                part.zero_()  # A masked place is still multiplied, by 0, so it must not hold an old NaN.

    def reserve(self, streams: Sequence[Stream]) -> None:
        """Reserves room for the streams at their maximum length, since moving the cache invalidates every graph."""
        rows, width = len(streams), max(stream.max_length for stream in streams)
        if rows > self._rows or width > self._width:
            needed = _rounded(rows, 1), _rounded(width, 16)
            roomy = max(needed[0], self._rows), max(needed[1], self._width)
            self._resize(*(roomy if roomy[0] * roomy[1] <= self._kept_tokens else needed))

    def step_shape(self, streams: Sequence[Stream]) -> tuple[int, int]:
        self._step_width = max(self._step_width, min(width_for(_longest(streams) + STEPS), self._width))
        return min(rows_for(len(streams)), self._rows), self._step_width

    def launcher(self, shape: Hashable, step: Callable[..., Tensor], *idle: Tensor) -> Callable[..., Tensor]:
        if not self._make_graphs:
            return step
        self._graphs = self._graphs or self._make_graphs()
        return self._graphs.recorded(shape, step, *idle)

    def for_attention(self, layer: Any, like: Held, ring: int | None) -> Held:
        self._step_width = 0  # Between prefills the width only grows, which keeps the number of graphs small.
        return super().for_attention(layer, like, ring)

    def _resize(self, rows: int, width: int) -> None:
        self._graphs = None
        super()._resize(rows, width)


def ring_size(options: Options) -> int | None:
    """The most tokens that this attention sees, if not all."""
    return options.window or options.chunk


def positions_in_ring(last: Tensor, places: Tensor, ring: int) -> Tensor:
    """The position of the token in each place of a ring, when its last token is at `last`. Negative if it has none."""
    return last - (last - places) % ring


def rows_for(streams: int) -> int:
    """A power of two. A step's time goes mostly to reading the weights, so unused rows cost little."""
    return max(FEWEST_ROWS, 1 << (streams - 1).bit_length())


def width_for(tokens: int) -> int:
    return _rounded(tokens, WIDTH_STEP)


def _rounded(size: int, least_step: int) -> int:
    """Rounded up by less than an eighth, or by less than `least_step`."""
    step = max(least_step, 1 << max(0, size.bit_length() - 4))
    return -(-size // step) * step


def _copy(source: Tensor, target: Tensor) -> None:
    """Copies the corner that both have."""
    corner = tuple(slice(min(sizes)) for sizes in zip(source.shape, target.shape, strict=True))
    target[corner] = source[corner]


def _longest(streams: Sequence[Stream]) -> int:
    return max(stream.length for stream in streams)
