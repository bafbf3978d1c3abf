"""The arithmetic that a model needs, and that a device can do. Their ratio is the model FLOPs utilisation (MFU)."""

import re
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from mopd.models import quantization
from mopd.models.architecture import FULL, Architecture
from mopd.models.kernels import linear

# Dense bf16 TFLOP/s from the makers' data sheets, by the first pattern that matches a GPU's name.
DATA_SHEETS = {
    "MIG": None,  # A part of a GPU is measured.
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H100|H200|H800": 989,
    "B200": 2250,
    "A100|A800": 312,
    "L40S": 362,
    "L4": 121,
}


@dataclass(frozen=True)
class Costs:
    """Floating-point operations in one forward pass."""

    token: float  # in the layers, counting only the experts that a token uses
    pair: float  # in attention, for a token and one that it attends to
    logits: float  # in the head, for one position

    @classmethod
    def of(cls, architecture: Architecture) -> "Costs":
        text, layers, chosen = architecture.text, architecture.layers, architecture.experts_per_token
        routed = {parameter for layer in layers for part in layer.experts for parameter in part.parameters()}
        weights = sum(
            parameter.numel() * (chosen / len(parameter) if chosen and parameter in routed else 1)
            for layer in layers
            for parameter in layer.module.parameters()
            if parameter.dim() > 1
        )
        quantized = (part for layer in layers for part in quantization.layers_of(layer.module))
        weights += sum(part.in_features * part.out_features for part in quantized)
        # Sliding windows and linear attention cost little, and are left out.
        pair = sum(4 * layer.heads * layer.head_width for layer in layers if layer.kind == FULL)
        return cls(2 * weights, pair, 2 * text.hidden_size * text.vocab_size)

    def forward(self, positions: Iterable[range], scored: int) -> float:
        """The FLOPs to process these positions of some sequences, and to compute logits at `scored` positions."""
        reading = (len(part) * (self.token + self.pair * (part.start + part.stop + 1) / 2) for part in positions)
        return sum(reading) + scored * self.logits


@cache
def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Peak FLOP/s: from the data sheet for a known GPU in bf16, and from a short measurement otherwise."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if rate := next((rate for known, rate in DATA_SHEETS.items() if re.search(rf"\bG?({known})\b", name)), None):
            return rate * 1e12
    return matrix_rate(device, dtype, 4096 if device.type == "cuda" else 384)


def matrix_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Operations a second in a product of two square matrices, by the faster of torch's product and mopd's."""
    left, right = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    products: list[Callable[[Tensor, Tensor], Tensor]] = [torch.mm]
    products += [linear.multiply] * (linear.USABLE and left.is_cpu and dtype == torch.float32)
    return 2 * size**3 / min(best_seconds(partial(product, left, right)) for product in products)


def best_seconds(work: Callable[[], Tensor]) -> float:
    """The shortest time that the work takes, until its result can be read."""
    return min(timeit.repeat(lambda: work().flatten()[0].item(), number=1, repeat=6))
