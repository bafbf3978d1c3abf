"""The optimiser, with its state beside the weights or in host memory."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from mopd.config import TrainingConfig
from mopd.models import fast_paths
from mopd_trainer.learning.sharding import local

# How many weights visit the host at one time.
PIECE = 2**24


def make_optimizer(training: TrainingConfig, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    if training.optimizer == "sgd":
        return torch.optim.SGD(parameters, training.learning_rate, weight_decay=training.weight_decay)
    device = torch.device("cpu") if training.offload_optimizer else parameters[0].device
    fused = fast_paths.proves(
        "fused_optimizer", lambda: _trial(device, True), lambda: _trial(device, False), torch.float32
    )
    kind = HostAdamW if training.offload_optimizer else torch.optim.AdamW
    return kind(parameters, training.learning_rate, training.betas, weight_decay=training.weight_decay, fused=fused)


def step_scaled(optimizer: torch.optim.Optimizer, gradients: list[Tensor], factor: float) -> None:
    """A step with this rank's `gradients` times `factor`. A fused step scales them as it reads them."""
    if factor == 1:
        optimizer.step()
        return
    divisor = torch.tensor(1 / factor, device=gradients[0].device)  # Both ways divide, so that they round alike.
    if type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"] and not dist.is_initialized():
        vars(optimizer)["grad_scale"] = divisor  # as GradScaler does
        optimizer.step()
        del vars(optimizer)["grad_scale"]
    else:
        torch._foreach_div_(gradients, divisor)
        optimizer.step()


def _trial(device: torch.device, fused: bool) -> list[Tensor]:
    """What two steps change in a few weights."""
    weights = torch.nn.Parameter(torch.zeros(64, device=device))
    optimizer = torch.optim.AdamW([weights], 0.1, fused=fused)
    for step in (1, 2):
        weights.grad = torch.linspace(-step, 1, len(weights), device=device)
        optimizer.step()
    return [weights]


class HostAdamW(torch.optim.AdamW):
    """AdamW whose moments never leave host memory. Weights and gradients come to them, a piece at a time.

    Its state has the names, shapes and sharding of AdamW's, so either loads the other's checkpoint.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            size = min(PIECE, max((local(parameter).numel() for parameter in trained), default=0))
            # A GPU copies at its full rate only to and from pinned memory.
            staging = torch.empty(2, size, device="cpu", pin_memory=any(local(p).is_cuda for p in trained))
            for parameter in trained:
                self._update(parameter, group, staging)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would move the moments to their parameters' device."""
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                self.state[parameter] = {name: t.cpu() for name, t in state_dict["state"].get(key, {}).items()}

    def _update(self, parameter: Tensor, group: dict[str, Any], staging: Tensor) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device="cpu")
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.zeros_like(parameter, device="cpu")
        tensors: list[Any] = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
        for weight, gradient, mean, square in zip(*(local(t).view(-1).split(PIECE) for t in tensors), strict=True):
            here = staging[:, : len(weight)]
            adamw(
                [here[0].copy_(weight)],
                [here[1].copy_(gradient)],
                [mean],
                [square],
                [],
                [state["step"].clone()],  # Each call counts a step.
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")},
            )
            weight.copy_(here[0])
        state["step"] += 1
