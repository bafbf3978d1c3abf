"""The start-up check of a faster attention over a pack."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from mopd.models import fast_paths
from mopd.models.packed.attention import Options
from mopd.models.packed.packing import Pack
from mopd.models.packed.probe import Design


@torch.enable_grad()
def proves(name: str, make: Callable[[Pack], Any], designs: Collection[Design], pack: Pack, dtype: torch.dtype) -> bool:
    """Compares an attention's output and gradients with `Pack.attend`'s, for each design and a short window."""
    random = torch.Generator().manual_seed(0)

    def drawn(heads: int, width: int) -> Tensor:
        return torch.randn(1, heads, pack.ids.shape[1], width, generator=random).to(pack.device, dtype).requires_grad_()

    cases = [
        (drawn(d.heads, d.width), drawn(d.key_heads, d.width), drawn(d.key_heads, d.value_width), d) for d in designs
    ]

    def results(attend: Any) -> list[Tensor]:
        found = []
        for *states, design in cases:
            output = attend(None, *states, Options(design.width**-0.5, design.window and 3))
            found += [output, *torch.autograd.grad(output.square().sum(), states)]
        return found

    return fast_paths.proves(name, lambda: results(make(pack)), lambda: results(pack.attend), dtype)
