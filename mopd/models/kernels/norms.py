"""RMS norms on a CPU, where no compiler fuses them: in fewer passes, and keeping one tensor for the backward pass."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mopd.models import fast_paths

NAME = "lean_norms"


def accelerate(module: nn.Module) -> None:
    """Changes how the norms of Llama's kind compute. Under autocast, they and the rotary angles then give bf16."""
    named = (part for part in module.modules() if type(part).__name__.endswith("RMSNorm"))
    norms: list[Any] = [part for part in named if hasattr(part, "variance_epsilon") and "forward" not in vars(part)]
    norms = [part for part in norms if list(part._parameters) == ["weight"] and not hasattr(part, "is_lean")]
    if norms and fast_paths.passes(NAME, lambda: next(filter(None, map(_fault, _each_kind(norms))), None)):
        for part in norms:
            part.__class__ = _lean(part.__class__)
        for rotary in (part for part in module.modules() if type(part).__name__.endswith("RotaryEmbedding")):
            rotary.register_forward_pre_hook(_in_the_type_of_products)


def _in_the_type_of_products(_rotary: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The angles take the type of the first input. In float32 they would widen every query and key."""
    return (*(states.to(fast_paths.arithmetic(states.dtype, states.device)) for states in inputs[:1]), *inputs[1:])


@cache
def _lean(kind: Any) -> type:
    def forward(norm: Any, states: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return kind.forward(norm, states)
        dtype = fast_paths.arithmetic(torch.promote_types(states.dtype, norm.weight.dtype), states.device)
        if not torch.is_grad_enabled():
            return _normalised(states, norm.variance_epsilon, dtype)[0].mul_(norm.weight.to(dtype))
        output: Tensor = _Norm.apply(states, norm.weight, norm.variance_epsilon, dtype)
        return output

    return type(kind.__name__, (kind,), {"forward": forward, "is_lean": True, "__module__": kind.__module__})


def _normalised(states: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The states at a root mean square of 1, and the factor that brought them there."""
    states = states.float()
    factor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
    factor = factor.div_(states.shape[-1]).add_(epsilon).rsqrt_()
    return (states * factor).to(dtype), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        unit, factor = _normalised(states, epsilon, dtype)
        context.save_for_backward(unit, factor, weight)
        return unit * weight.to(dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        unit, factor, weight = context.saved_tensors
        of_weight = (gradient * unit).flatten(0, -2).sum(0) if context.needs_input_grad[1] else None
        of_unit = gradient * weight.to(unit.dtype)
        along = (of_unit * unit).sum(-1, keepdim=True).div_(-unit.shape[-1])
        return of_unit.addcmul_(unit, along).float().mul_(factor), of_weight, None, None


def _each_kind(norms: list[nn.Module]) -> list[nn.Module]:
    return list({(type(part), part.get_parameter("weight").shape): part for part in norms}.values())


@torch.inference_mode(False)
@torch.enable_grad()
def _fault(norm: Any) -> str | None:
    """Tries a copy with other weights, since a sharded model's own are not whole here."""
    values = torch.randn(9, *norm.get_parameter("weight").shape, generator=torch.Generator().manual_seed(0))
    weight, states = nn.Parameter(values[0].clone()), (values[1:5] / 300).requires_grad_()  # Epsilon shows in these.
    trial = copy.copy(norm)
    trial._parameters = {"weight": weight}

    def results(kind: Any) -> list[Tensor]:
        output = kind.forward(trial, states)
        return [output, *torch.autograd.grad((output * values[5:]).sum(), [states, weight])]

    return fast_paths.disagreement(results(_lean(norm.__class__)), results(norm.__class__), torch.float32)
