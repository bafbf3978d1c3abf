"""Moves the student and its optimiser between the device and the host, when roles take turns."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from mopd.models import quantization
from mopd.models.parking import Parking
from mopd_trainer.learning.learner import Learner
from mopd_trainer.learning.sharding import local


class Residence:
    """Each rank moves its own slices. Between `release` and `resume`, only `on_host` may read the tensors."""

    def __init__(self, learner: Learner) -> None:
        self._student, self._optimizer = learner.student, learner.optimizer
        self._parking = Parking(learner.student.mesh.ranks.device)
        self.resume = self._parking.fetch

    @torch.no_grad()
    def release(self) -> None:
        """What is frozen is copied out only the first time. Gradients are zero between updates, and are dropped."""
        self._optimizer.zero_grad()
        module = self._student.module
        moments = [tensor for state in self._optimizer.state.values() for tensor in state.values() if tensor.ndim]
        # A forward pass may change a buffer, unless it holds a quantised weight.
        plain = (part for part in module.modules() if not isinstance(part, quantization.Linear))
        changed = [*self._student.parameters, *moments, *(own for part in plain for own in part.buffers(False))]
        self._parking.park(map(local, [*module.parameters(), *module.buffers(), *moments]), map(local, changed))

    @torch.no_grad()
    def on_host(self, state: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state from before `release`, with views of the host's copies. The next one changes them."""

        def view(tensor: Tensor) -> Tensor:
            own = self._parking.on_host(local(tensor))
            # `from_local` would move it to the mesh's device.
            return DTensor(own, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else own

        moved: dict[str, Any] = tree_map_only(Tensor, view, state)
        return moved
