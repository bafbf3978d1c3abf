"""FSDP2: each rank keeps a slice of every parameter, and gathers a layer only while it runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from mopd.models.architecture import blocks
from mopd_trainer.learning.mesh import Mesh

T = TypeVar("T")


class Root(nn.Module):
    """Holds the embeddings and the head whole while a piece of work runs, so that the head can run in chunks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        # FSDP gathers the head in bf16, and in that type a long sample's later chunks would round away.
        for parameter in self.parameters() if torch.is_grad_enabled() else ():
            if parameter.requires_grad and parameter.dtype != torch.float32 and not isinstance(parameter, DTensor):
                parameter.grad_dtype = torch.float32
                # FSDP wants one type of gradient in a unit, and would give an unused parameter zeros in bf16.
                parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
        return work()


def shard(
    root: Root,
    values_of: Callable[[str], Tensor] | None,
    mesh: Mesh,
    compute: torch.dtype,
    experts: Sequence[nn.Module] = (),
    layered: nn.Module | None = None,
) -> None:
    """Shards a skeleton, and fills it one tensor at a time from `values_of`, which only rank 0 has.

    transformers can shard a model as it reads it, but an adapter or a value head that is added afterwards stays outside
    FSDP, and the head cannot run apart from the backbone. If only the layers of `layered` are gathered one at a time,
    the rest is whole throughout a pass, and each rank may run it as often as it needs.
    """
    policy = partial(MixedPrecisionPolicy, param_dtype=compute, reduce_dtype=torch.float32)
    for part in [*experts, *blocks(layered or root.module), root]:
        if part in experts:  # These are already divided among ranks. Their routers' weights may be in fp32.
            grid, uncast = mesh.expert_weights, policy(cast_forward_inputs=False)
            unit = fully_shard(part, mesh=grid, mp_policy=uncast, shard_placement_fn=partial(_evenly, grid))
        else:
            unit = fully_shard(part, mesh=mesh.weights, mp_policy=policy())
        # The loss is already divided by the whole batch's count, so gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        # An expert may be idle on one rank and not on another, and the ranks must still reduce the same gradients.
        if hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            part.register_forward_hook(_give_every_parameter_a_gradient, prepend=True)
    tied = _ties(root)
    root.to_empty(device=mesh.ranks.device)
    assert _ties(root) == tied, "to_empty untied shared parameters"
    with torch.no_grad():
        for name, tensor in [*root.module.named_parameters(), *root.module.named_buffers()]:
            full = torch.empty(tensor.shape, dtype=tensor.dtype, device=mesh.ranks.device)
            if values_of:
                full.copy_(values_of(name))
            dist.broadcast(full, src=0)
            if isinstance(tensor, DTensor):
                full = distribute_tensor(full, tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(full)


def local(tensor: Tensor) -> Tensor:
    """This rank's slice."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The whole tensor. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _evenly(grid: Any, stack: Tensor) -> Shard:
    """Shards a rank's experts along the first dimension that splits evenly, since they may be fewer than the ranks."""
    return Shard(next((dim for dim, size in enumerate(local(stack).shape) if not size % grid.size(-1)), 0))


def _give_every_parameter_a_gradient(unit: nn.Module, _inputs: object, output: object) -> None:
    """For torch 2.11, which reduces only the gradients that exist. It runs while the unit's parameters are gathered."""
    whole = [p for p in unit.parameters() if p.requires_grad and not isinstance(p, DTensor)]

    def fill(_gradient: Tensor) -> None:
        for parameter in whole:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    # The zeros are made when the backward pass reaches the unit, so that only one layer's exist at a time.
    states = output[0] if isinstance(output, tuple | list) else output
    if isinstance(states, Tensor) and states.requires_grad:
        states.register_hook(fill)


def _ties(module: nn.Module) -> int:
    return len(list(module.named_parameters(remove_duplicate=False))) - len(list(module.parameters()))
