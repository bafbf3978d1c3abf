"""Estimates what images add to a role's memory. A vision tower's weights are counted with the rest of the model's."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from mopd.config import ModelConfig, TrainingConfig
from mopd.data.images import Image
from mopd.hub import has_vision
from mopd.models.architecture import Architecture, blocks
from mopd.text.processor import Processor


@dataclass(frozen=True)
class Tower:
    """Counts of values, for one image. A tower reads one at a time."""

    passing: float = 0  # its pixels, and one layer's activations
    kept: float = 0  # every layer's, for each of its tokens
    weights: int = 0

    @classmethod
    def of(cls, source: ModelConfig, module: Any, image: Image | None) -> Self:
        if not (image and has_vision(module.config)):
            return cls()
        processor, vision = Processor(source, module.config), module.config.vision_config
        pixels = processor.inputs(processor.placeholder, [image])["pixel_values"].numel()
        patches = pixels / (3 * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1))
        decoder = set(blocks(module.get_decoder()))
        layers = [patches * _values(block) for block in blocks(module) if block not in decoder]
        weights = sum(parameter.numel() for parameter in Architecture(module).tower)
        return cls(pixels + max(layers, default=0), (pixels + sum(layers)) / processor.expansion(image).tokens, weights)

    def training_bytes(self, training: TrainingConfig, sample_tokens: int) -> float:
        """A micro-batch is taken to be all images. Under FSDP the tower is whole on every rank, with any gradient."""
        value, trains = 4 if training.dtype == "float32" else 2, training.train_tower
        whole = (training.ranks > 1) * self.weights * (value + 4 * trains)
        return whole + value * (self.passing + trains * self.kept * max(training.micro_batch_tokens, sample_tokens))


def _values(block: nn.Module) -> int:
    """For each patch: the inputs and the results of a layer's projections."""
    return sum(part.in_features + part.out_features for part in block.modules() if isinstance(part, nn.Linear))
