"""`quantize`: keeps a frozen model's linear layers in bitsandbytes' formats.

The layers that are chosen and their codes are those of transformers' `BitsAndBytesConfig`. bitsandbytes' own modules
are not used. Its int8 layer also rounds its inputs by what else is in the batch, so a sampler and a trainer would
disagree. Its 4-bit layer has no gradient in eval mode on some CPUs. Both keep tensors where `Module.to` and FSDP do not
look.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from mopd import hub
from mopd.base.errors import InputError
from mopd.config import Quantization

BLOCK = 64  # So many of nf4's weights share a scale. In int8, those of one output do.
SCALE_BITS = 0.5  # an allowance, for each weight, in files that are quantised already
BUFFERS = ("codes", "scales")


class Linear(nn.Module):
    """A linear layer whose weight is in two buffers. It multiplies in the type of its inputs, or in autocast's."""

    kind: Quantization
    codes: Tensor  # int8 [outputs, inputs], or for nf4 uint8 [weights / 2, 1]
    scales: Tensor  # float32 [outputs], or for nf4 [weights / BLOCK]
    bias: Tensor | None
    in_features: int
    out_features: int
    dtype: torch.dtype  # of the weight that it had
    was_transposed: bool

    @property
    def weight(self) -> Tensor:
        """A new tensor, for a model or an adapter that reads the weight without calling the layer."""
        values = self.unpacked(self.dtype)
        return values.t() if self.was_transposed else values

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]"""
        if self.kind == "int8":
            return (self.codes * self.scales[:, None]).to(dtype)
        return _unpack_nf4(self.codes, self.scales, (self.out_features, self.in_features), dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        if self.kind == "int8":
            outputs: Tensor = _Int8Product.apply(inputs, self.codes, self.scales)
        else:
            outputs = _Nf4Product.apply(inputs, self.codes, self.scales, (self.out_features, self.in_features))
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def weight_bytes(module: Any, kind: Quantization | None, value_bytes: int) -> int:
    """The size of a model's weights with this `quantize`, if those that are not quantised have `value_bytes` each.

    A skeleton will do, and bitsandbytes need not be installed.
    """
    weights = [_matrix(part, part.weight) for part in quantizable(module)] if kind else []
    packed = (tensor for weight in weights if kind for tensor in _pack(weight.to("meta"), kind, weight.device))
    others = sum(p.numel() for p in module.parameters()) - sum(weight.numel() for weight in weights)
    return others * value_bytes + sum(tensor.nbytes for tensor in packed) - saved_by_files(module, value_bytes)


def saved_by_files(module: Any, value_bytes: int) -> int:
    """About how much smaller a model is for being stored quantised, if that covers every matrix of its layers."""
    if not (settings := hub.quantization(module.config)):
        return 0
    schemes = (settings.get("config_groups") or {}).values()  # compressed-tensors and ModelOpt have these.
    groups = ((group.get("weights") or {}).get("num_bits", 0) for group in schemes)
    has_four = settings.get("load_in_4bit") or "fp4" in str(settings.get("quant_method"))
    bits = settings.get("bits") or max(groups, default=0) or (4 if has_four else 8)
    tables = {part.weight for part in module.modules() if isinstance(part, nn.Embedding)}
    matrices = (pair for pair in module.get_decoder().named_parameters() if pair[1].ndim > 1)
    values = sum(weight.numel() for name, weight in matrices if weight not in tables and "lora_" not in name)
    return int(values * max(0, value_bytes - (bits + SCALE_BITS) / 8))


def unpacked_values(module: Any) -> int:
    """The most weights that a pass has unpacked at one time, once the model is quantised."""
    return max((part.weight.numel() for part in quantizable(module)), default=0)


def quantizable(module: Any) -> list[Any]:
    """The layers that transformers would quantise. An adapter's own are not among them."""
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    if settings := hub.quantization(module.config):
        raise InputError(
            f"{module.config.name_or_path} is already quantised with {settings.get('quant_method')}; remove `quantize`"
        )
    kept = HfQuantizer.get_modules_to_not_convert(module, None, module._keep_in_fp32_modules)
    return [
        part
        for path, part in module.named_modules()
        if type(part) in (nn.Linear, Conv1D) and ".lora_" not in path
        if should_convert_module(path.removesuffix(".base_layer"), kept)
    ]


@contextmanager
def afterwards(module: Any, kind: Quantization | None, device: torch.device) -> Iterator[None]:
    """Quantises the model when the block ends. That may add adapters, which thus see ordinary layers.

    `device` does the work, a layer at a time, and the results are where the weights were.
    """
    layers = quantizable(module) if kind else []
    yield
    if not kind:
        return
    import_library()
    for part in layers:
        weight = _matrix(part, part._parameters.pop("weight").detach())
        part.was_transposed, part.__class__ = isinstance(part, Conv1D), Linear
        part.kind, part.dtype, (part.out_features, part.in_features) = kind, weight.dtype, weight.shape
        for name, tensor in zip(BUFFERS, _pack(weight, kind, device), strict=True):
            part.register_buffer(name, tensor)


def layers_of(module: nn.Module) -> list[Linear]:
    return [part for part in module.modules() if isinstance(part, Linear)]


def quantized_values(module: Any, values_of: Callable[[str], Tensor], device: torch.device) -> Callable[[str], Tensor]:
    """Reads each tensor of a quantised skeleton, from a function that reads those of the original."""

    @lru_cache(1)
    def packed(path: str) -> tuple[Tensor, Tensor]:
        part, weight = module.get_submodule(path), values_of(f"{path}.weight")
        return _pack(weight.t() if part.was_transposed else weight, part.kind, device)

    def read(name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        is_packed = leaf in BUFFERS and isinstance(module.get_submodule(path), Linear)
        return packed(path)[BUFFERS.index(leaf)] if is_packed else values_of(name)

    return read


def _matrix(part: nn.Module, weight: Tensor) -> Tensor:
    return weight.t() if isinstance(part, Conv1D) else weight


def _pack(weight: Tensor, kind: Quantization, device: torch.device) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a weight [outputs, inputs], on its own device."""
    if weight.is_meta:
        count = weight.numel()
        if kind == "int8":
            return weight.new_empty(weight.shape, dtype=torch.int8), weight.new_empty(len(weight), dtype=torch.float32)
        codes = weight.new_empty((count + 1) // 2, 1, dtype=torch.uint8)
        return codes, weight.new_empty(-(-count // BLOCK), dtype=torch.float32)
    values = weight.to(device).contiguous()
    if kind == "int8":
        codes, largest, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(values.half())
        scales = largest / 127
    else:
        codes, scales = torch.ops.bitsandbytes.quantize_4bit(values, BLOCK, "nf4", torch.uint8)
    return codes.to(weight.device), scales.to(weight.device)


def _unpack_nf4(codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, BLOCK, "nf4", shape, dtype)
    return values


class _Nf4Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that a pass holds one layer's at a time."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        context.save_for_backward(codes, scales)
        context.shape = shape
        outputs: Tensor = torch.ops.bitsandbytes.gemm_4bit.default(inputs, codes, shape, scales, BLOCK, "nf4")
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        codes, scales = context.saved_tensors
        return gradient @ _unpack_nf4(codes, scales, context.shape, gradient.dtype), None, None, None


class _Int8Product(torch.autograd.Function):
    """The codes are exact in bf16, so it scales the outputs and not the weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        context.save_for_backward(codes, scales)
        return (linear(inputs, codes.to(inputs.dtype)) * scales).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = context.saved_tensors
        # Transposed first, or the compiler would take it for the forward pass's copy, and keep that.
        return linear((gradient * scales).to(gradient.dtype), codes.t().to(gradient.dtype)), None, None


def check_installed() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("`quantize` needs bitsandbytes, which is not installed; pip install 'mopd[quantize]'")


@cache
def import_library() -> None:
    """On some CPUs, its import would download a kernel from the Hub and run it. It does not if `kernels` is missing."""
    check_installed()
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
