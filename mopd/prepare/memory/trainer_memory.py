"""Estimates the peak bytes of one trainer rank's tensors. `benchmarks/memory_plan.py` checks it against a trace."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from mopd.config import Quantization, TrainingConfig
from mopd.models import quantization
from mopd.models.architecture import Architecture, Layer, is_delta_rule
from mopd.models.kernels.delta_rule import CHUNK
from mopd.models.mixtures.expert_division import beneath_adapters
from mopd.models.model import ACTIVATIONS, CHUNK_LOGITS
from mopd.models.packed import packing
from mopd.models.shape import Shape, count, shape_of

# The names of the projections that write a block's result back to the residual stream.
CLOSING = {"o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out", "w2"}


@dataclass(frozen=True)
class Pass:
    """One micro-batch's forward and backward pass."""

    value: int  # bytes of a value in a matrix product
    weight: int  # bytes of a weight as a layer sees it, and so of a value in the residual stream
    copies_inputs: bool  # Autocast gives each trained projection a bf16 copy of an fp32 input.
    packed: bool
    sample_tokens: int
    expert_ranks: int
    architecture: Architecture
    quantized: frozenset[nn.Module]  # Every rank has these layers whole.


def resting_tensors(training: TrainingConfig, module: Any, quantize: Quantization | None) -> tuple[float, float]:
    """What a rank has on its GPU between two updates: the bytes that an update changes, and the others."""
    shape, shards = shape_of(module), training.shard_ranks or training.ranks
    # A trained weight has AdamW's two moments beside it from the first step on, all in fp32.
    each = 12 if training.optimizer == "adamw" and not training.offload_optimizer else 4
    frozen = 2 if _is_adapted(module) and training.dtype != "float32" else 4
    replaced = sum(part.weight.numel() for part in quantization.quantizable(module)) if quantize else 0
    sharded = (shape.parameters - shape.trained - replaced) * frozen
    if _is_adapted(module) and training.ranks == 1:  # Several ranks shard ordinary weights.
        sharded -= quantization.saved_by_files(module, frozen)
    return shape.trained * each / shards, sharded / shards + quantization.weight_bytes(module, quantize, 0)


def checkpoint_bytes(shape: Shape, training: TrainingConfig, is_adapter: bool) -> int:
    return 4 * (shape.trained if is_adapter else shape.parameters) + 8 * shape.trained * (training.optimizer == "adamw")


def trainer_tensors(
    training: TrainingConfig, module: Any, sample_tokens: int, quantize: Quantization | None = None
) -> float:
    """The bytes that persist through an update, plus the peak of the temporary tensors in one micro-batch."""
    shape, architecture, sharded = shape_of(module), Architecture(module), training.ranks > 1
    layers = [layer.module for layer in architecture.layers]
    head, value, adapted = _head(module), 4 if training.dtype == "float32" else 2, _is_adapted(module)
    one = Pass(
        value=value,
        weight=value if sharded or adapted else 4,
        copies_inputs=value == 2 and not sharded,
        packed=training.pack and packing.can_pack(architecture),
        sample_tokens=sample_tokens,
        expert_ranks=training.expert_ranks,
        architecture=architecture,
        quantized=frozenset(quantization.quantizable(module) if quantize else ()),
    )
    # If the model has several copies, the micro-batches' gradients add up apart until the copies exchange them.
    shards = training.shard_ranks or training.ranks
    gradients = 4 * shape.trained / shards * (1 + (shards < training.ranks))
    unpacked = value * quantization.unpacked_values(module) if quantize else 0
    lasting = sum(resting_tensors(training, module, quantize)) + gradients + unpacked

    tokens = max(training.micro_batch_tokens, math.ceil(sample_tokens / training.sequence_ranks))
    stream: float = tokens * shape.width * one.weight
    activations = [tokens * _kept(layer, one) for layer in architecture.layers]
    # Autocast's bf16 copies of the trained projections.
    copies = [2 * _projection_weights(layer) * one.copies_inputs for layer in layers]
    stacks = [sum(_copies_of_experts(part, one) for part in layer.experts) for layer in architecture.layers]
    whole_layer = max(map(sum, zip(activations, copies, stacks, strict=True)), default=0)
    if training.activation_checkpointing:
        kept, again = len(layers) * stream, whole_layer
    else:
        kept, again = sum(activations) + sum(copies) + sum(stacks), 0
    kept += tokens * shape.width * (4 + 2 * one.weight)  # the last norm, and the states that the head reads
    if training.sequence_ranks > 1:  # Each rank has the whole pack's last states, the responses' and their gradient.
        kept += 3 * training.sequence_ranks * stream
    # An operation holds an operand and a result, and a layer's two widest are about a quarter of all it keeps.
    passing = max(activations, default=0) / 4
    if training.expert_ranks > 1:  # A token is sent to each of its experts, and received there.
        passing += 2 * (architecture.experts_per_token or 1) * stream
    table = 0 if adapted else head.weight.numel()
    # Autocast holds its copies until the forward pass ends, even those of layers that are to be computed again.
    forward = kept + passing + (sum(copies) if again else 0)
    # A chunk's logits, and in fp32 its log-probabilities and the three terms of its entropy. When those are gone, the
    # chunk's part of the head's gradient is made, and converted to fp32.
    logits = min(CHUNK_LOGITS["cuda"], tokens * len(head.weight))
    loss = logits * (value + 4 * 4) + 2 * table * one.copies_inputs
    in_head = kept + stream + max(loss, logits * value + table * (4 + 2 * (value == 2)))
    backward = kept + again + passing
    if not sharded:  # A weight's gradient exists twice while it is added to the sum.
        largest = max((p.numel() for layer in layers for p in layer.parameters() if p.requires_grad), default=0)
        return lasting + max(forward, in_head, backward + 4 * largest)

    # FSDP keeps the weights outside the layers unsharded throughout, along with their full fp32 gradient.
    outside_gradient = shape.trained - sum(count(layer, trained=True) for layer in layers)
    layer_gradient = max((_gathered(layer, one, trained=True) for layer in architecture.layers), default=0)
    largest_layer = max((_gathered(layer, one) for layer in architecture.layers), default=0)
    outside = shape.outside_layers * value + 4 * outside_gradient
    # FSDP holds the current layer and the next. In the forward pass, it also holds the current one's gather buffer.
    forward += 3 * largest_layer * value
    # A gradient is whole until it has been reduced, from an fp32 copy that stays until the next one's is made. By
    # then, what the layer kept is gone.
    released = stream if again else min(activations, default=0)
    backward += (2 * largest_layer + layer_gradient) * value + max(0, 4 * layer_gradient - released)
    last = max(4 * layer_gradient + table * (value + 4), 4 * outside_gradient - shape.outside_layers * value)
    return lasting + outside + max(forward, in_head, backward, last)


def _head(module: Any) -> Any:
    return module.get_output_embeddings() or module.get_input_embeddings()


def _is_adapted(module: Any) -> bool:
    return not _head(module).weight.requires_grad


def _gathered(layer: Layer, one: Pass, trained: bool = False) -> int:
    """The weights of a layer that a rank holds while it runs. It never has other ranks' experts."""
    experts = sum(count(beneath_adapters(part), trained) for part in layer.experts)
    whole = sum(count(part, trained) for part in layer.module.modules() if part in one.quantized)
    return count(layer.module, trained) - whole - experts + experts // one.expert_ranks


def _kept(layer: Layer, one: Pass) -> float:
    """The bytes that a layer keeps of each token for its backward pass."""
    routed = sum(_kept_by_experts(part, one) for part in layer.experts if _is_stack(part))
    if not layer.has_plain_mixer and not any("Attention" in type(part).__name__ for part in layer.module.children()):
        return routed + ACTIVATIONS * one.architecture.text.hidden_size * one.value
    return routed + sum(_kept_by(block, one) for block in _blocks(layer.module))


def _kept_by_experts(part: nn.Module, one: Pass) -> float:
    """A rank's experts are taken to get as many tokens as it sends."""
    # Each of a token's experts keeps its gate, its up projection, their activation and its result, and if it is
    # trained or adapted the inputs of its two products.
    width, trains = one.architecture.text.hidden_size, bool(count(part, trained=True))
    inner: int = beneath_adapters(part).down_proj[0].numel() // width
    return (one.architecture.experts_per_token or 1) * (3 * inner + width + trains * (inner + width)) * one.value


def _copies_of_experts(part: nn.Module, one: Pass) -> float:
    """Master weights are multiplied as a copy in bf16, which the backward pass needs too."""
    return (one.weight != one.value and _is_stack(part)) * count(part) * one.value


def _is_stack(part: nn.Module) -> bool:
    return isinstance(getattr(beneath_adapters(part), "down_proj", None), nn.Parameter)


def _blocks(part: nn.Module) -> list[nn.Module]:
    """A module and all within it, down to its projections, whose adapters are part of them."""
    return (
        []
        if _sizes(part) or _is_stack(part)
        else [part, *(block for child in part.children() for block in _blocks(child))]
    )


def _kept_by(block: Any, one: Pass) -> float:
    if not (projections := {name: part for name, part in block.named_children() if _sizes(part)}):
        return _norms(block, one, {})
    opening = [part for name, part in projections.items() if name not in CLOSING]
    closing = [part for name, part in projections.items() if name in CLOSING]
    inner = sum(_sizes(part)[0] for part in closing)
    # Its projections' results, and if it combines several of them, attention's output or the gate's activation.
    values = sum(_sizes(part)[1] for part in opening)
    values += inner if values > inner else 0
    # A projection that is trained keeps its input as well.
    inputs = [_sizes(part)[0] for part in opening if count(part, trained=True)]
    values += sum(inputs) if one.copies_inputs else max(inputs, default=0)
    attends = "Attention" in type(block).__name__
    if not attends or one.packed:  # Otherwise that input is attention's own output.
        values += sum(_sizes(part)[0] for part in closing if count(part, trained=True))
    extra = _norms(block, one, projections)
    if is_delta_rule(block):
        extra += _delta_rule(block, one)
    elif attends and not one.packed:
        extra += _unpacked_attention(block, one)
    return values * one.value + extra


def _unpacked_attention(block: Any, one: Pass) -> float:
    """What transformers' own attention keeps that grows with a sample's length."""
    if one.architecture.text._attn_implementation == "eager":  # the scores, in fp32 and again for the product
        return max(layer.heads for layer in one.architecture.layers) * one.sample_tokens * (4 + one.value)
    has_mask = (getattr(block, "sliding_window", None) or math.inf) < one.sample_tokens
    return has_mask * one.sample_tokens * one.value


def _norms(block: Any, one: Pass, projections: dict[str, nn.Module]) -> float:
    """A norm keeps its input in fp32, and if it is trained the normalised values too."""
    total = 0
    for name, part in block.named_children():
        if type(part).__name__.endswith("Norm") and getattr(part, "weight", None) is not None:
            if before := projections.get(name.replace("_norm", "_proj")):  # It is applied to each head.
                total += _sizes(before)[1] * (4 + part.weight.requires_grad * one.value)
            else:
                total += part.weight.numel() * (4 + part.weight.requires_grad * one.weight)
    return total


def _delta_rule(block: Any, one: Pass) -> float:
    """As it is computed without flash-linear-attention, which keeps less."""
    chunk = CHUNK["cuda"]  # transformers' own has this length too.
    if one.packed:  # All is in fp32.
        forms = 4 * block.key_dim + (8 + 3) * block.value_dim  # the operands of its products, and of the gated norm
        in_chunks = 2 * block.head_k_dim * block.value_dim / chunk + 7 * chunk * block.num_v_heads  # states, scores
        return float(4 * (forms + in_chunks) + block.conv_dim * one.value)
    in_fp32 = 8 + 3  # forms of the queries, keys and values, and the gated norm's input, gate and activation
    operands = 9  # of its matrix products
    states = block.head_k_dim / chunk * (4 + 2 * one.value)  # one for each chunk
    scores = chunk / block.head_v_dim * (2 * 4 + 3 * one.value)  # within a chunk
    return float(block.value_dim * (4 * in_fp32 + operands * one.value + states + scores) + block.conv_dim * one.value)


def _sizes(part: Any) -> tuple[int, ...]:
    """The widths of a projection's input and output. Anything else has none."""
    if _is_stack(part):  # peft's wrapper has widths too.
        return ()
    if type(part).__name__ == "Conv1D":
        return tuple(part.weight.shape)
    return (part.in_features, part.out_features) if hasattr(part, "in_features") else ()


def _projection_weights(layer: nn.Module) -> int:
    return sum(p.numel() for p in layer.parameters() if p.requires_grad and p.dim() == 2)
