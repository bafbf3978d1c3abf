"""What a model is made of. It is read from the modules and their shapes, so a model on the meta device will do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from mopd.hub import has_vision
from mopd.models import quantization

FULL, LINEAR = "full_attention", "linear_attention"
# The usual name in a config, and those of Gemma 4 and Aria.
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk")


@dataclass(frozen=True)
class Layer:
    module: Any
    config: Any  # the decoder's, with any sizes that this layer has of its own, as in Gemma 4
    kind: str  # as in transformers' `layer_types`, such as "linear_attention" or "conv"
    attention: Any  # the module that attends to earlier keys and values, or None
    mixer: Any  # the module that mixes along the sequence by a convolution or a recurrence, or None
    window: int | None  # how many tokens its attention sees, if not all
    experts: list[nn.Module]  # the modules that hold its routed experts

    @property
    def heads(self) -> int:
        return getattr(self.config, "num_attention_heads", None) or 1

    @property
    def key_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.heads

    @property
    def head_width(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads

    @property
    def has_plain_mixer(self) -> bool:
        """Whether its mixer is only a convolution, or one followed by the gated delta rule."""
        return self.mixer is not None and (self.kind == "conv" or is_delta_rule(self.mixer))


class Architecture:
    def __init__(self, module: Any) -> None:
        self.module, self.text = module, module.config.get_text_config(decoder=True)
        self.family: str = module.config.model_type

    @cached_property
    def layers(self) -> list[Layer]:
        """The decoder's, without those of a vision tower."""
        declared = dict(enumerate(getattr(self.text, "layer_types", None) or ()))
        configs = list(self.text.per_layer_config) if self.text.is_heterogeneous else [self.text]
        found = enumerate(blocks(self.module.get_decoder()))
        return [self._read(block, configs[min(i, len(configs) - 1)], declared.get(i)) for i, block in found]

    @property
    def distinct_layers(self) -> list[Layer]:
        """One layer of each design, to stand for the others in a check."""
        return list({(layer.kind, bool(layer.experts)): layer for layer in self.layers}.values())

    @property
    def experts_per_token(self) -> int | None:
        count = next(filter(None, (getattr(self.text, name, None) for name in EXPERTS_PER_TOKEN)), None)
        return max(count) if isinstance(count, list) else count  # Hunyuan has one for each layer.

    @property
    def rope_switch(self) -> int | None:
        """The longest sequence that has the short rotary factors, if the model has LongRoPE."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        kinds = [rope, *(part for part in rope.values() if isinstance(part, dict))]
        return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)

    @property
    def has_standard_attention(self) -> bool:
        """Whether the decoder's config chooses the attention of every layer, through transformers' interface.

        A model's own code has its own attention, and the layers that an adapter repeats have copies of the config.
        """
        if not type(self.module).__module__.startswith("transformers.models."):
            return False
        has_one_config = all(getattr(layer.attention, "config", self.text) is self.text for layer in self.layers)
        return has_one_config and bool(self.module._can_set_attn_implementation())

    @cached_property
    def decoder_path(self) -> str:
        decoder = self.module.get_decoder()
        return next(path for path, part in self.module.named_modules() if part is decoder)

    @property
    def tower(self) -> list[nn.Parameter]:
        """The weights outside the language model: those of any vision tower, with its projector."""
        if not has_vision(self.module.config):
            return []
        language = {*self.module.get_decoder().parameters(), *self.module.get_output_embeddings().parameters()}
        return [parameter for parameter in self.module.parameters() if parameter not in language]

    def freeze_tower(self) -> None:
        for parameter in self.tower:
            parameter.requires_grad_(False)

    def _read(self, block: nn.Module, config: Any, declared: str | None) -> Layer:
        parts: dict[str, Any] = dict(block.named_modules())
        # Linear attention and state spaces begin with a convolution too.
        mixer = next((part for part in parts.values() if any(isinstance(c, nn.Conv1d) for c in part.children())), None)
        others = ((name, part) for name, part in parts.items() if not mixer or part not in mixer.modules())
        named = (part for name, part in others if "attn" in name or "Attention" in type(part).__name__)
        attention = next((part for part in named if any(part.children())), None)  # A norm may be named after it.
        kind = declared or (FULL if attention else "other")
        attends = attention is not None and kind != LINEAR
        # A config with no `layer_types`, such as Mistral's, has one window for all its layers.
        slides = attends and (declared is None or "sliding" in declared)
        return Layer(
            block,
            config,
            kind,
            attention if attends else None,
            mixer,
            window=getattr(config, "sliding_window", None) if slides else None,
            experts=[part for name, part in parts.items() if name.rpartition(".")[2] == "experts"],
        )


def blocks(module: nn.Module) -> list[nn.Module]:
    """The layers of the decoder and of any vision tower: the members of each outermost list of modules."""
    if isinstance(module, nn.ModuleList):
        return [member for member in module if list(member.parameters()) or quantization.layers_of(member)]
    return [block for child in module.children() for block in blocks(child)]


def is_delta_rule(part: nn.Module) -> bool:
    """Whether it is linear attention of Qwen3.5's kind."""
    return type(part).__name__.endswith("GatedDeltaNet") and hasattr(part, "value_dim")
