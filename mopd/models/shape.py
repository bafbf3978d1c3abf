"""The sizes of a model that decide its memory, from its config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mopd import hub
from mopd.config import LoraConfig, ModelConfig
from mopd.models import lora
from mopd.models.architecture import Architecture, blocks
from mopd.models.cache_sizes import LayerCache
from mopd.models.packed.packing import can_pack


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    largest_layer: int
    outside_layers: int
    width: int
    experts_per_token: int
    caches: tuple[LayerCache, ...]
    packs: bool

    def row_bytes(self, tokens: float, value_bytes: int) -> float:
        """What decoding keeps of a sequence that has room for so many tokens."""
        return sum(cache.row_bytes(tokens, value_bytes) for cache in self.caches)


def outline(source: ModelConfig, adapter: LoraConfig | None = None, trains_tower: bool = False) -> Any:
    """The model's skeleton, in which only what the trainer would train has `requires_grad`."""
    module = hub.skeleton(source, torch.float32)
    if adapter:
        with torch.device("meta"):
            lora.add_adapter(module, adapter, source)
    elif not trains_tower:
        Architecture(module).freeze_tower()
    return module


def count(module: nn.Module, trained: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained)


def shape_of(module: Any) -> Shape:
    architecture, sizes = Architecture(module), [count(block) for block in blocks(module)]
    return Shape(
        parameters=count(module),
        trained=count(module, trained=True),
        largest_layer=max(sizes, default=0),
        outside_layers=count(module) - sum(sizes),
        width=architecture.text.hidden_size,
        experts_per_token=architecture.experts_per_token or 0,
        caches=tuple(map(LayerCache.of, architecture.layers)),
        packs=can_pack(architecture),
    )
