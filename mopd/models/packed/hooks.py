"""Makes a model's layers call their batch's `attend` and `mix`, which are all that joins one token to another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers
from torch import Tensor

from mopd.models import fast_paths
from mopd.models.architecture import Architecture
from mopd.models.batch import Batch
from mopd.models.overriding import override
from mopd.models.packed import attention, probe

ATTENTION = "mopd_packed"


class Hooks:
    def __init__(self, architecture: Architecture) -> None:
        self._text, self._layers = architecture.text, architecture.layers
        # A module may have been hooked before, by another `CausalModel`.
        self._own = vars(architecture.module).setdefault("own_attention", self._text._attn_implementation)
        self._name = ATTENTION
        self.designs: set[probe.Design] = set()
        for layer in self._layers:
            if layer.mixer:
                override(layer.mixer, "forward", _calling_mix)

    def switch(self, on: bool) -> None:
        """Chooses between these hooks and the model's own attention, for a pass and its backward pass."""
        # The public setter would also switch a vision tower, and walks every module.
        self._text._attn_implementation_internal = self._name if on else self._own

    def study(self, forward: Callable[[Batch], object], ids: Tensor) -> str | None:
        """Learns how far each layer's attention reaches. Returns why the hooks cannot serve the model, if so."""
        self._name = probe.ATTENTION
        try:
            found = probe.watch(self._layers, forward, ids[:, : probe.LENGTH])
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            return fast_paths.failure(error)
        finally:
            self._name = ATTENTION
            self.switch(on=False)
        self.designs = set(found.designs.values())
        for module, design in found.designs.items():
            module.reach = design.window, design.chunk
        return next(iter(found.obstacles), None)


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    batch: Batch | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    window, chunk = layer.reach
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    options = attention.Options(scale, window, chunk, given.get("softcap"), given.get("s_aux"))
    if batch is None or batch.attend is None:
        return attention.causal(query, key, value, options), None
    return batch.attend(layer, query, key, value, options), None


def _calling_mix(own: Callable[..., Any]) -> Callable[..., Any]:
    def forward(mixer: Any, *states: Tensor, batch: Batch | None = None, **rest: Any) -> Any:
        if batch is None or batch.mix is None:
            return own(mixer, *states, **rest)
        return batch.mix(mixer, partial(own, mixer), states[0] if states else rest["hidden_states"])

    return forward


transformers.AttentionInterface.register(ATTENTION, _attention)
