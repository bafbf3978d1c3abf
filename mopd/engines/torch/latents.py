"""Lets the packed decoder keep latent attention's one small vector for each token, and not every head's key and value.

Keys and values are linear in that latent. So a step maps its queries to the latent's space, attends to the latents as
one shared key that is also the value, and maps the result back.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mopd.models.architecture import Layer
from mopd.models.overriding import override

TO_KEYS, TO_VALUES = "to_keys", "to_values"


def expose(layers: Iterable[Layer]) -> None:
    """Makes each latent attention's keys bear the parts that they are made from, as `latent`."""
    for attention in (layer.attention for layer in layers):
        if hasattr(attention, "expand_kv"):
            override(attention, "expand_kv", _exposing)


def behind(key: Tensor) -> Tensor | None:
    """The latents [B, 1, L, D] of keys that have them."""
    return torch.cat(key.latent, -1) if hasattr(key, "latent") else None


def expand(attention: Any, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values, by the model's own code."""
    rank = attention.kv_lora_rank
    keys, values = attention.expand_kv(latents[..., :rank], latents[..., rank:])
    return keys, values


def maps(attention: Any, like: Tensor) -> dict[str, Tensor]:
    """The matrices [heads, D, any] from a latent to each head's key and value, with any adapter's share."""
    keys, values = expand(attention, torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)[None, None])
    return {TO_KEYS: keys[0], TO_VALUES: values[0]}


def _exposing(own: Callable[..., Any]) -> Callable[..., Any]:
    def expand_kv(attention: Any, *parts: Tensor) -> tuple[Tensor, Tensor]:
        key, value = own(attention, *parts)
        key.latent = parts
        return key, value

    return expand_kv
