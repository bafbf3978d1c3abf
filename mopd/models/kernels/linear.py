"""Matrix products of float32 weights on an x86 CPU, through oneDNN.

torch sends them to MKL, which uses AVX-512 only on Intel's processors and is slow on a few rows. oneDNN comes with
torch too, and is about twice as fast on both counts. In bf16, autocast would round a weight again in each pass and each
chunk of the head, and widen a whole gradient each time.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mopd.models import fast_paths

NAME = "onednn"
# Below this, oneDNN's cost of preparing each new shape outweighs its speed.
SMALLEST_WEIGHT = 2**16
# With no more rows than this, it is faster to make the rows the operand that gets rearranged.
FEW_ROWS = 64
# How much of a weight, or of its gradient, exists as a temporary copy at one time.
BLOCK = 2**20
# Above float32's rounding, and well below that of one value in bf16.
NARROWED_TOLERANCE = 1e-4
USABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

# By default, oneDNN and torch each cache code for 1,024 shapes. That is hundreds of MB, and few shapes recur.
for _capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "128")


def suits(width: int, device: torch.device) -> bool:
    """Whether a model of this width gains from the fast paths that are made for a CPU."""
    return USABLE and device.type == "cpu" and width**2 >= SMALLEST_WEIGHT


def accelerate(module: nn.Module) -> None:
    """Changes only how a model's large linear layers multiply. Their parameters and names stay as they are."""
    plain = (part for part in module.modules() if type(part) is nn.Linear and part.weight.is_cpu)
    large = [part for part in plain if part.weight.numel() >= SMALLEST_WEIGHT]
    ours = _trial(lambda rows, weight: _Product.apply(rows, weight, weight))
    if USABLE and large and fast_paths.proves(NAME, ours, _trial(linear), torch.float32):
        for part in large:
            part.__class__ = _Linear


@contextmanager
def rounded_once(module: nn.Module) -> Iterator[None]:
    """Within the block, autocast's products use one bf16 copy of each trained weight, which must not change."""
    layers = [part for part in module.modules() if isinstance(part, _Linear) and part.weight.requires_grad]
    for part in layers:
        weight = part.weight.detach()
        part.rounded = weight.bfloat16() if part.rounded is None else part.rounded.copy_(weight)
        part.is_rounded = True
    try:
        yield
    finally:
        for part in layers:  # The copy's memory is kept, since new pages cost more than the rounding does.
            part.is_rounded = False


@torch.no_grad()
def narrow(module: nn.Module, results: fast_paths.Results) -> None:
    """Keeps a frozen float32 model's weights in bf16 where that is lossless, to halve its memory.

    It computes in fp32. If its `results` change all the same, the weights are widened again.
    """
    if any(isinstance(part, nn.Embedding) and type(part) is not nn.Embedding for part in module.modules()):
        return  # A custom embedding, such as Gemma's, would scale its rows in bf16.
    weights = (part.weight for part in module.modules() if isinstance(part, _Linear))
    if not (narrowed := [weight for weight in weights if torch.equal(weight.bfloat16(), weight)]):
        return
    expected = results()
    for weight in narrowed:
        weight.data = weight.bfloat16()
    for part in module.modules():
        if isinstance(part, nn.Embedding) and part.weight.dtype == torch.bfloat16:  # It is tied to the head.
            part.register_forward_hook(lambda _part, _inputs, output: output.float())
    with suppress(RuntimeError):  # A product of two types is refused.
        pairs = zip(results(), expected, strict=True)
        if all((result - right).norm() <= NARROWED_TOLERANCE * right.norm() for result, right in pairs):
            return
    for weight in narrowed:
        weight.data = weight.float()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """[M, K] and [N, K] to [M, N], on a CPU."""
    if left.dtype != torch.float32:  # torch gives these to oneDNN itself, on the processors where that works.
        return left @ right.t()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product


class _Linear(nn.Linear):
    rounded: Tensor | None = None
    is_rounded = False

    def forward(self, inputs: Tensor) -> Tensor:
        operand: Tensor = self.weight
        if torch.compiler.is_compiling() and operand.dtype == torch.float32:  # It chooses its own products.
            return super().forward(inputs)
        if not inputs.is_cpu or not inputs.numel():
            return super().forward(inputs)
        if torch.is_autocast_enabled("cpu") and self.is_rounded and self.rounded is not None:
            inputs, operand = inputs.bfloat16(), self.rounded
        elif torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32:
            return super().forward(inputs)
        rows = inputs.reshape(-1, self.in_features)
        outputs = _Product.apply(rows, self.weight, operand) if torch.is_grad_enabled() else _product(rows, operand)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """`operand` is the weight, in the type of the arithmetic."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, operand: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None)
        context.weight, context.operand = weight, operand
        return _product(rows, operand)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows,), weight, gradient = context.saved_tensors, context.weight, gradient.contiguous()
        of_rows = multiply(gradient, context.operand.t()) if context.needs_input_grad[0] else None
        if rows is None or weight.grad is None:
            return of_rows, None if rows is None else multiply(gradient.t(), rows.t()), None
        # Added in place, so that no chunk of the head makes a second gradient of the head's size.
        size = _block_rows(weight)
        for total, part in zip(weight.grad.split(size), gradient.split(size, dim=1), strict=True):
            total += multiply(part.t(), rows.t())
        return of_rows, None, None


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype != rows.dtype:
        parts = [_product(rows, block.float()) for block in weight.split(_block_rows(weight))]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    if len(rows) <= FEW_ROWS and rows.dtype == torch.float32:
        return multiply(weight, rows.contiguous()).t().contiguous()
    return multiply(rows, weight)


def _trial(product: Callable[[Tensor, Tensor], Tensor]) -> fast_paths.Results:
    @torch.enable_grad()
    def results() -> list[Tensor]:
        values = torch.randn(2, FEW_ROWS + 8, 32, generator=torch.Generator().manual_seed(0))
        rows, weight = (part.clone().requires_grad_() for part in values)
        output = torch.cat([product(rows, weight), product(rows[:3], weight)])
        return [output, *torch.autograd.grad(output.square().sum(), [rows, weight])]

    return results


def _block_rows(weight: Tensor) -> int:
    return max(256, BLOCK // weight.shape[1])
