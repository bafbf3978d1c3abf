"""What goes into one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from mopd.base.arrays import Array
from mopd.samples.prompt import Prompt


class Answered(Protocol):
    """A prompt and a response to it, such as a sample or a query."""

    @property
    def prompt(self) -> Prompt: ...

    @property
    def response(self) -> Array: ...


class Pair(NamedTuple):
    prompt: Prompt
    response: Array


@dataclass(frozen=True)
class Batch:
    """The tensors of a pass. If it has `attend`, every layer gets the whole of it, as its `batch` argument."""

    ids: Tensor  # [B, L]
    positions: Tensor | None = (
        None  # [B, L], or with images perhaps [axes, B, L]; without them, every row counts from 0
    )
    mask: Tensor | None = None  # [B, cached + L], 0 on the padding
    wanted: Tensor | None = None  # which of the B * L places predict the responses' tokens
    # What a packed model's layers call for attention, with the module, the queries, keys and values
    # [B, heads, L, D], and the `Options`. It returns [B, L, heads, D].
    attend: Callable[..., Tensor] | None = None
    compiles: str | None = None  # the fast path under whose name those layers run compiled
    # What a `Layer.mixer` calls in place of its own forward, with itself, that forward, and the states [B, L, H].
    mix: Callable[..., Tensor] | None = None
    places: Sequence[Array] = ()  # for each sample, where the tokens that it reads lie among the B * L places
    # With images: what the backbone takes in place of `ids`, by name, each [B, L, ...].
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
