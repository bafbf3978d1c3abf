"""Runs an engine's layers of Llama's kind on a CPU, with half as many calls as transformers makes.

No compiler is at hand there, and the calls between the products take longer in a decoding step than the products do.
oneDNN applies the activation, the gate and the residuals as it writes each product.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mopd.models import fast_paths
from mopd.models.architecture import Layer
from mopd.models.batch import Batch
from mopd.models.kernels import prepacked
from mopd.models.packed.attention import Options

NAME = "fused_layers"
# Families with the same parts may differ only at long positions or large values, which no short trial would show.
KINDS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
PRODUCTS = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]


@torch.no_grad()
def fuse(layers: Sequence[Layer], dtype: torch.dtype, results: fast_paths.Results) -> None:
    """For a packed model whose weights are prepacked. If its `results` change, this is undone."""
    if not all(map(_suits, layers)):
        return

    def fused_results() -> Sequence[Tensor]:
        for layer in layers:
            layer.module.forward = partial(_Fused(layer, is_last=layer is layers[-1]), layer.module.forward)
        return results()

    if not fast_paths.proves(NAME, fused_results, results, dtype):
        for layer in layers:
            vars(layer.module).pop("forward", None)


def _suits(layer: Layer) -> bool:
    return (
        type(layer.module).__name__ in KINDS
        and layer.config.hidden_act == "silu"
        and all(isinstance(layer.module.get_submodule(name), prepacked.Linear) for name in PRODUCTS)
    )


class _Fused:
    """It holds the layer's parameters, which a new version overwrites in place."""

    def __init__(self, layer: Layer, is_last: bool) -> None:
        self._attention, self._is_last = layer.attention, is_last
        self._options = Options(layer.attention.scaling, *layer.attention.reach)
        self._norms = layer.module.input_layernorm.forward, layer.module.post_attention_layernorm.forward
        self._head_norms = [getattr(layer.attention, name, None) for name in ("q_norm", "k_norm")]
        self._weights = [(part.weight, part.bias) for part in map(layer.module.get_submodule, PRODUCTS)]

    def __call__(self, plain: Callable[..., Tensor], states: Tensor, **given: Any) -> Tensor:
        batch: Batch | None = given.get("batch")
        if batch is None or batch.attend is None:
            return plain(states, **given)
        shape, rows = (*states.shape[:2], -1, self._attention.head_dim), states.flatten(0, 1)
        normed, (cos, sin) = self._norms[0](rows), _angles(*given["position_embeddings"])
        query, key, value = (prepacked.product(normed, *weights).view(shape) for weights in self._weights[:3])
        query, key = (
            _rotated(norm(part) if norm else part, cos, sin)
            for part, norm in zip((query, key), self._head_norms, strict=True)
        )
        heads = (part.transpose(1, 2) for part in (query, key, value))
        attended = batch.attend(self._attention, *heads, self._options).reshape(len(rows), -1)
        if self._is_last and (wanted := batch.wanted) is not None:  # Nothing reads its output at the other places.
            return rows.index_copy(0, wanted, self._rest(rows[wanted], attended[wanted])).view_as(states)
        return self._rest(rows, attended).view_as(states)

    def _rest(self, rows: Tensor, attended: Tensor) -> Tensor:
        output, gate, up, down = self._weights[3:]
        rows = prepacked.product_with(attended, *output, "add", rows)
        normed = self._norms[1](rows)
        gated = prepacked.product_with(normed, *up, "mul", prepacked.product(normed, *gate, "swish"))
        return prepacked.product_with(gated, *down, "add", rows)


@lru_cache(1)  # Every layer of a pass has the same tensors.
def _angles(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, L, 1, D]. The sines of the first half are negated, so that a rotation needs only to swap the halves."""
    first, second = sin.chunk(2, -1)
    return cos[:, :, None], torch.cat([-first, second], -1)[:, :, None]


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """It overwrites `states`."""
    swapped = states.roll(states.shape[-1] // 2, -1)
    return states.mul_(cos).addcmul_(swapped, sin)
