"""Attention over a pack in one call of FlashAttention's variable-length kernel, with no padding and no mask.

A sequence's queries are the tokens that no sequence before it shares, and its keys are all of its tokens. The kernel
aligns the last query with the last key, so a shared prefix is attended to, and is not computed again.
"""

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from mopd.models.packed.attention import Options
from mopd.models.packed.packing import Pack
from mopd.models.packed.probe import Design

NAME = "variable_length_attention"
# torch 2.11 has no such argument, and always lets several heads share a key.
SHARED_KEYS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def suits(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


class Attention:
    """As `Pack.attend`. It holds only tensors and sizes, so a compiled layer can include it."""

    def __init__(self, pack: Pack) -> None:
        by_end = pack.by_end
        query_ends, key_ends = np.array([0, *by_end]), np.cumsum([0, *map(len, by_end.values())])
        self._ends: list[Any] = [pack.tensor([ends]).int() for ends in (query_ends, key_ends)]
        self._longest = [int(np.diff(ends).max()) for ends in (query_ends, key_ends)]
        self._keys = pack.tensor(list(by_end.values()))

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if options.softcap is not None or options.sinks is not None or options.chunk:
            raise NotImplementedError("the kernel has no soft-cap, sinks or chunks")
        # Under autocast the rotary positions leave queries and keys in float32.
        query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
        key, value = (part.index_select(0, self._keys) for part in (key, value))
        width = value.shape[-1]
        if width < key.shape[-1]:  # Latent attention's values are narrower than its keys, and the kernel's are not.
            value = pad(value, (0, key.shape[-1] - width))
        window = ((options.window or 0) - 1, 0)  # -1 is no limit
        output: Any = varlen_attn(
            query.contiguous(),
            key,
            value,
            *self._ends,
            *self._longest,
            scale=options.scale,
            window_size=window,
            **SHARED_KEYS,
        )
        return output[None, ..., :width]


def serves(designs: Collection[Design]) -> bool:
    """Whether the kernel has all that these layers ask for."""
    return not any(design.alters_scores or design.chunk for design in designs)
