"""What the layers do in a step of the packed decoder, which adds one token to each of the cache's first rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mopd.engines.torch import latents, mixers
from mopd.engines.torch.caches import KEYS, VALUES, Held, positions_in_ring, ring_size
from mopd.models.packed import attention


@dataclass(frozen=True)
class Step:
    """A row that is not live keeps all that later tokens need, so a step may run past a stream's end.

    Its states stay as they are. Its key and value go to the place of a token that no later one sees, even in a ring.
    """

    rows: Tensor  # [rows]
    positions: Tensor  # [rows, 1]
    places: Tensor  # [width], counting from 0
    live: Tensor | None  # [rows], unless every row is

    def reach(self, options: attention.Options) -> tuple[Tensor, Tensor]:
        """The place of each row's new token [rows], and which places it sees [rows, width]."""
        if ring := ring_size(options):
            earlier = positions_in_ring(self.positions, self.places, ring)
            return self.positions[:, 0] % ring, (earlier >= 0) & options.sees(self.positions, earlier)
        return self.positions[:, 0], self.places <= self.positions

    def attend(self, held: Held, query: Tensor, key: Tensor, value: Tensor, options: attention.Options) -> Tensor:
        attend = _opaque_attention if torch.compiler.is_compiling() else _attention
        where, scoring = (self.rows, *self.reach(options)), (options.scale, options.softcap, options.sinks)
        if (latent := latents.behind(key)) is None:
            return attend(held[KEYS], held[VALUES], *where, query, key, value, *scoring)
        query = torch.einsum("bhqd,hld->bhql", query, held[latents.TO_KEYS])
        output = attend(held[KEYS], None, *where, query, latent, latent, *scoring)
        return torch.einsum("bqhl,hld->bqhd", output, held[latents.TO_VALUES]).contiguous()

    def mix(self, held: Held, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """`held` has only the step's rows."""
        given = held if self.live is None else {name: state.clone() for name, state in held.items()}
        output, states = mixers.advance(forward, hidden, given)
        for name, state in states.items():
            if self.live is not None:
                state = state.where(self.live.view(-1, *[1] * (state.ndim - 1)), held[name])
            held[name].copy_(state)
        return output


def _attention(
    keys: Tensor,
    values: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    seen: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Adds `key` and `value` to the cache, and attends to it. States [rows, heads, 1, D] give [rows, 1, heads, D].

    Without `values`, the keys serve as both.
    """
    keys[rows, :, targets] = key[:, :, 0]
    if values is None:
        values = keys
    else:
        values[rows, :, targets] = value[:, :, 0]
    width = min(seen.shape[1], keys.shape[2])
    keys, values = keys[: len(rows), :, :width], values[: len(rows), :, :width]
    options = attention.Options(scale, softcap=softcap, sinks=sinks)
    return attention.masked(query, keys, values, seen[:, None, None, :width], options)


# Hide the slicing from the compiler, which would recompile whenever a step's shape happened to match the cache's.
_opaque_attention = torch.library.custom_op("mopd::cached_attention", _attention, mutates_args=["keys", "values"])


@_opaque_attention.register_fake
def _(*given: Tensor) -> Tensor:
    query, _, value = given[5:8]
    return query.new_empty(query.shape[0], 1, query.shape[1], value.shape[3])
