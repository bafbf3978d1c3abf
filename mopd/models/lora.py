"""LoRA adapters, through peft. peft is slow to import, so it is imported only when an adapter is used."""

import re
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from mopd.base.errors import InputError
from mopd.config import LoraConfig, ModelConfig, TeacherConfig
from mopd.hub import as_declared, fetch_files, reading
from mopd.models import fast_paths, token_rows
from mopd.models.architecture import Architecture

FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
LOW_RANK = re.compile(r"\.lora_[AB]\.weight$")
IN_A_LAYER = re.compile(r"\.\d+\.")
# The inputs of Qwen3.5's linear attention, for which SGLang 1.0.1 refuses an adapter.
NOT_IN_SGLANG = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}
# The settings that say where an adapter's layers are and how each is scaled.
LAYOUT_OPTIONS = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
LAYOUT_OPTIONS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
# With those that say only how it was trained.
PLAIN_OPTIONS = LAYOUT_OPTIONS | {"lora_dropout", "init_lora_weights", "inference_mode", "task_type"}
PLAIN_OPTIONS |= {"base_model_name_or_path", "revision", "auto_mapping", "peft_version"}
# transformers stacks each projection of the routed experts into one tensor. These are the Hub's names for its parts.
EXPERT_PARTS = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["w2"]]}


class Reach(NamedTuple):
    """What a student's adapter may train beside linear layers."""

    tokens: tuple[int, ...] = ()  # their rows of the embedding and the head
    experts: bool = True  # the routed experts that `lora.targets` names


def add_adapter(module: Any, lora: LoraConfig, base: ModelConfig, reach: Reach | None = None) -> Any:
    """Freezes the model and gives it a new fp32 adapter. Returns peft's description of that."""
    peft, reach = _import_peft(), reach or Reach()
    linear = {id(part) for part in module.get_decoder().modules() if _is_projection(part)}
    linear.discard(id(module.get_output_embeddings()))
    paths = [path for path, part in module.named_modules() if id(part) in linear]
    names = {path.rpartition(".")[2] for path in paths}
    routed = {p for layer in Architecture(module).layers for part in layer.experts for p in part.parameters()}
    stacks = [path for path, p in module.named_parameters() if p in routed and p.ndim == 3 and reach.experts]
    parts = _expert_targets({path.rpartition(".")[2] for path in stacks}, set(lora.targets or ()), names)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        # Whole paths, since a vision tower may have layers of the same names.
        target_modules=[path for path in paths if path.rpartition(".")[2] in (lora.targets or names - NOT_IN_SGLANG)],
        target_parameters=[path for path in stacks if path.rpartition(".")[2] in parts] or None,
        # As in peft, a tensor that holds two projections has the rank of both, at the same scale.
        rank_pattern={rf".*\.experts\.{name}": lora.rank * count for name, count in parts.items() if count > 1},
        alpha_pattern={rf".*\.experts\.{name}": lora.alpha * count for name, count in parts.items() if count > 1},
    )
    peft.inject_adapter_in_model(config, module)
    if reach.tokens:
        config.trainable_token_indices = token_rows.add_rows(module, reach.tokens)
    for parameter in adapter_parameters(module).values():
        parameter.data = parameter.data.float()
    config.base_model_name_or_path, config.revision = base.model, base.revision
    return config


def _expert_targets(stacks: Collection[str], targets: set[str], linear: set[str]) -> dict[str, int]:
    """The experts' tensors that the targets name, each with how many projections it stands for.

    Refuses a target that names neither one of those nor a linear layer.
    """
    spellings = [(name, parts) for name in sorted(stacks) for parts in [[name], *EXPERT_PARTS.get(name, ())]]
    found = [(name, parts) for name, parts in spellings if targets.issuperset(parts)]
    for target in sorted(targets.difference(linear, *(parts for _, parts in found))):
        if whole := next((parts for _, parts in spellings if target in parts), None):
            raise InputError(f"lora.targets: the experts' {' and '.join(whole)} are one tensor; name both")
        choices = linear.union(*(EXPERT_PARTS[name][0] if name == "gate_up_proj" else [name] for name in stacks))
        raise InputError(f"lora.targets: no layer {target}; choose from {', '.join(sorted(choices))}")
    return {name: len(parts) for name, parts in found}


def adapter_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of `add_adapter`, under their names in peft's files."""
    return {stored_name(name): p for name, p in module.named_parameters() if ".lora_" in name and ".default." in name}


def stored_name(name: str) -> str:
    return "base_model.model." + name.replace(".default.", ".")


def fetch_adapter(teacher: TeacherConfig) -> str | None:
    """A pinned adapter is loaded from the hub's cache, since SGLang takes no revision for one."""
    if not (teacher.adapter and teacher.adapter_revision) or teacher.engine.capabilities.url:
        return teacher.adapter
    with reading("adapter", teacher.adapter):
        return fetch_files(teacher.adapter, teacher.adapter_revision, ADAPTER_CONFIG, FILE)


def adapter_file(adapter: str, revision: str | None = None) -> Path:
    """The file of an adapter's weights, with its config beside it."""
    try:
        return Path(fetch_files(adapter, revision, ADAPTER_CONFIG, FILE), FILE)
    except OSError:
        return Path(fetch_files(adapter, revision, ADAPTER_CONFIG, "adapter_model.bin"), "adapter_model.bin")


def read_adapter_config(adapter: str, revision: str | None = None) -> Any:
    peft = _import_peft()
    with reading("adapter", adapter):
        config = peft.PeftConfig.from_pretrained(adapter, revision=revision)
    if not isinstance(config, peft.LoraConfig):
        raise InputError(f"the adapter {adapter} is not a LoRA adapter")
    return config


def unusual(adapter: str) -> str | None:
    """Names any feature of the adapter beyond plain LoRA (a scaled B A added to linear layers), or returns None.

    Such an adapter may modify its base model as it loads, so it cannot share that base with other adapters.
    """
    return _beyond(adapter, PLAIN_OPTIONS, lambda name: bool(LOW_RANK.search(name)) and ".experts." not in name)


def merges_by_tensor(adapter: str) -> bool:
    """Whether it is of the trainer's kind: plain LoRA within the layers, experts included, and some tokens' rows."""

    def is_known(name: str) -> bool:
        return bool(LOW_RANK.search(name) and IN_A_LAYER.search(name)) or name.endswith("trainable_tokens_delta")

    return not _beyond(adapter, PLAIN_OPTIONS | {"target_parameters", "trainable_token_indices"}, is_known)


def may_untie(adapter: str) -> bool:
    """Whether merging it may change a tied head and its embeddings in different ways."""
    return not merges_by_tensor(adapter) and bool(_odd_tensor(adapter, lambda name: bool(IN_A_LAYER.search(name))))


def _beyond(adapter: str, options: set[str], is_known: Callable[[str], bool]) -> str | None:
    return odd_option(adapter, options=options) or _odd_tensor(adapter, is_known)


def odd_option(adapter: str, revision: str | None = None, options: set[str] = PLAIN_OPTIONS) -> str | None:
    """The part of `unusual` that needs only the adapter's config."""
    import peft

    settings, usual = read_adapter_config(adapter, revision).to_dict(), peft.LoraConfig().to_dict()
    if settings["init_lora_weights"] not in (True, False, "gaussian"):
        return f"init_lora_weights={settings['init_lora_weights']}"
    return next((str(k) for k, v in settings.items() if k not in options and v and v != usual.get(k)), None)


def _odd_tensor(adapter: str, is_known: Callable[[str], bool]) -> str | None:
    with reading("adapter", adapter):
        if (file := adapter_file(adapter)).suffix != ".safetensors":
            return file.name
        with safe_open(file, "pt") as opened:
            names = list(opened.keys())
    return next((f"the tensor {name}" for name in names if not is_known(name)), None)


def load_alone(module: Any, adapter: str) -> Any:
    """The model with this one adapter, as peft makes it, whatever its options."""
    return with_adapter(module, adapter).get_base_model()


def with_adapter(module: Any, adapter: str) -> Any:
    """peft's model, as its own users get it. Refuses an adapter that was made for another base."""
    import peft

    refuse_activated(adapter, read_adapter_config(adapter))
    with reading("adapter", adapter), as_declared(module), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        model = peft.PeftModel.from_pretrained(module, adapter, torch_device="cpu")
        report = model.load_adapter(adapter, "default", torch_device="cpu")  # Only this call says what did not fit.
    if report.unexpected_keys:
        raise InputError(f"the adapter {adapter} was made for another base: see {report.unexpected_keys[0]}")
    return model


def refuse_activated(adapter: str, settings: Any) -> None:
    if getattr(settings, "alora_invocation_tokens", None):
        raise InputError(f"the adapter {adapter} is an activated LoRA, which only peft's own forward pass can apply")


def refuse_on_quantized(adapter: str, revision: str | None = None) -> None:
    settings = read_adapter_config(adapter, revision)
    if settings.layer_replication or any(name.endswith("weight") for name in settings.target_parameters or ()):
        raise InputError(f"the adapter {adapter} repeats layers or replaces their weights; remove `quantize`")


def load_adapter(module: Any, name: str, adapter: str) -> None:
    """Adds a trained adapter, which `module.set_adapter(name)` selects."""
    with reading("adapter", adapter):
        report = module.load_adapter(adapter, adapter_name=name)
    # transformers 5.19 also lists the tensors of the adapters that were loaded before.
    missing = [key for key in report.missing_keys if f".{name}." in f"{key}."]
    if wrong := sorted([*missing, *report.unexpected_keys]):
        raise InputError(f"the adapter {adapter} was made for another base: see {wrong[0]}")


@torch.no_grad()
def merge_exactly(module: Any, adapter: str) -> Any:
    """The plain model that scores as the adapted one does, whatever the adapter's options. No weights stay tied."""
    model, ids = with_adapter(module, adapter), torch.arange(16)[None] % module.get_input_embeddings().weight.shape[0]
    expected, seen = model(input_ids=ids, use_cache=False).logits, set[int]()
    for part in model.modules():  # Merged into a tied weight, what adapts the embeddings would change the head too.
        if isinstance(weight := part._parameters.get("weight"), nn.Parameter):
            if id(weight) in seen:
                part.weight = nn.Parameter(weight.clone(), requires_grad=False)
            seen.add(id(weight))
    with reading("adapter", adapter):
        merged = model.merge_and_unload()
    if fast_paths.disagreement([merged(input_ids=ids, use_cache=False).logits], [expected], torch.float32):
        raise InputError(
            f"the adapter {adapter} scores otherwise once peft has merged it; "
            "name the other teachers in student.merge.teachers"
        )
    return merged


def _import_peft() -> Any:
    """peft would import bitsandbytes wherever that is installed, which on some CPUs downloads a kernel and runs it.

    No model can have that library's layers unless it has been imported already.
    """
    import peft

    tuner = peft.tuners.lora.model
    tuner.is_bnb_available = tuner.is_bnb_4bit_available = lambda: "bitsandbytes" in sys.modules
    return peft


def _is_projection(part: nn.Module) -> bool:
    # GPT-2 calls its projections Conv1D. A layer with one output is a gate, which has no low rank to find.
    return type(part).__name__ == "Conv1D" or (isinstance(part, nn.Linear) and part.out_features > 1)
