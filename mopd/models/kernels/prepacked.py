"""Keeps an engine's linear layers on an x86 CPU in the layout in which oneDNN multiplies them.

oneDNN otherwise rearranges a weight for every product, which on the few rows of a decoding step costs about as much as
the product itself. The rearranged weight takes the place of the plain one, so it needs no more memory. It can only be
multiplied, replaced by `assign`, and read with `to_dense`.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mopd.models import fast_paths
from mopd.models.architecture import Architecture
from mopd.models.kernels import linear

NAME = "prepacked_weights"
# oneDNN chooses the layout for so many rows. It has the same one for any number, and would convert it otherwise.
USUAL_ROWS = 64


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs, self.weight, self.bias)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")
    return outputs


def product_with(inputs: Tensor, weight: Tensor, bias: Tensor | None, operation: str, other: Tensor) -> Tensor:
    """`operation` is "add" or "mul", and `other` has the product's shape."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.binary(inputs, other, weight, bias, operation)
    return outputs


@torch.no_grad()
def prepack(architecture: Architecture, dtype: torch.dtype, results: fast_paths.Results) -> None:
    """For a model that computes in `dtype`, and never trains.

    If its `results` change, as when it reads a weight without calling that weight's layer, this is undone.
    """
    kinds = {part: type(part) for part in _suitable(architecture, dtype)}
    if not kinds or (dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return

    def prepacked_results() -> list[Tensor]:
        for part in kinds:
            part.weight, part.__class__ = nn.Parameter(_rearranged(part.weight), requires_grad=False), Linear
        return list(results())

    if fast_paths.proves(NAME, prepacked_results, results, dtype):
        # A checkpoint's file stays in this process's memory for as long as any tensor is a view of it.
        for tensor in (*architecture.module.parameters(), *architecture.module.buffers()):
            if not tensor.is_mkldnn and not tensor.untyped_storage().resizable():
                tensor.data = tensor.clone()
        return
    for part, kind in kinds.items():
        if part.weight.is_mkldnn:
            part.weight, part.__class__ = nn.Parameter(part.weight.to_dense(), requires_grad=False), kind


def assign(parameter: Tensor, values: Tensor) -> None:
    """Copies plain values into a parameter, whether or not it is prepacked."""
    if parameter.is_mkldnn:
        values = _rearranged(values.to(parameter.device, parameter.dtype).expand(parameter.shape))
    parameter.copy_(values)


def _suitable(architecture: Architecture, dtype: torch.dtype) -> Iterator[nn.Linear]:
    """Mixers and experts have other code for a decoding step, which `results` would not reach."""
    uses = Counter(id(parameter) for _, parameter in architecture.module.named_parameters(remove_duplicate=False))
    for layer in architecture.layers:
        spared = {part for whole in (layer.mixer, *layer.experts) if whole is not None for part in whole.modules()}
        own = (part for name, part in layer.module.named_modules() if part not in spared and "lora_" not in name)
        large = (part for part in own if isinstance(part, linear._Linear))
        yield from (part for part in large if part.weight.dtype == dtype and uses[id(part.weight)] == 1)


def _rearranged(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return packed
