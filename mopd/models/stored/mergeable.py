"""Whether a teacher can be merged with the student, as far as configs tell."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mopd import hub
from mopd.base.errors import InputError, blaming
from mopd.base.run_folder import RunFolder
from mopd.config import ModelConfig, SamplingConfig, TeacherConfig
from mopd.models import lora
from mopd.models.stored.weight_files import falsely_tied
from mopd.text.compatibility import compare_tokens
from mopd.text.tokenizer import Tokenizer

# The settings that change what a model computes from the same weights.
ARITHMETIC = re.compile(
    r"rope_(parameters|local_base_freq)|rotary_pct|no_rope_layers|layer_types|sliding_window|\w*softcapping"
    r"|hidden_act\w*|activation_function|\w+_(eps|epsilon|multiplier|scalar)|logits?_scal\w+"
    r"|num_attention_heads|n_head|num_experts_per_tok|norm_topk_prob|routed_scaling_factor"
)


@dataclass(frozen=True)
class Merge:
    student: ModelConfig
    teachers: Mapping[str, TeacherConfig]
    sampling: SamplingConfig  # It has the tokenizers' settings.
    output: Path  # the folder of the run that starts from it
    # By teacher, the model from which its difference is taken, if that is not the student.
    bases: Mapping[str, ModelConfig] = field(default_factory=dict)


def check_mergeable(merge: Merge) -> None:
    """Refuses, by name, a teacher that no model of the student's architecture equals. It reads no weights."""
    with blaming("student"):
        hub.check_dequantizer(merge.student)
    tokenizer, ours = Tokenizer(merge.student, merge.sampling), _shapes(merge.student)
    # A run that has begun has its merge already.
    settings = {} if RunFolder(merge.output).has_begun() else _arithmetic(merge.student)
    for name, teacher in merge.teachers.items():
        if not teacher.has_weights:
            raise InputError(
                f"student.merge: the weights of teacher {name} are at its server, so they cannot be merged; "
                "name the others in student.merge.teachers"
            )
        with blaming(f"teachers.{name}"):
            theirs, vocabulary = _shapes(teacher.source), Tokenizer.for_teacher(teacher, merge.sampling).describe()
        _compare(name, "another shape", ours, theirs)
        own = _arithmetic(teacher.source)
        _compare(name, "another setting", settings, {key: own.get(key, value) for key, value in settings.items()})
        compare_tokens(name, tokenizer.describe(), vocabulary)
        with blaming(f"student.merge: teachers.{name}"):
            hub.check_dequantizer(teacher.source)
            if teacher.adapter:
                adapted_skeleton(teacher)


def may_change_tensors(student: ModelConfig, teachers: Iterable[TeacherConfig]) -> bool:
    """Whether the merge may have other tensors than the student: unquantised ones, or a head that is no longer tied."""

    def may_untie(teacher: TeacherConfig) -> bool:
        if not hub.is_tied(hub.skeleton(teacher.source, torch.float32)) or falsely_tied(teacher.source):
            return True
        if not teacher.adapter:
            return False
        with hub.reading("adapter", teacher.adapter):
            return lora.may_untie(str(lora.adapter_file(teacher.adapter, teacher.adapter_revision).parent))

    module = hub.skeleton(student, torch.float32)
    return bool(hub.quantization(module.config)) or (hub.is_tied(module) and any(map(may_untie, teachers)))


def adapted_skeleton(teacher: TeacherConfig) -> tuple[Any, dict[str, Any]]:
    """The teacher on the meta device, and its adapter's layers by path. Refuses an adapter that no merge equals."""
    import peft

    adapter, module = str(teacher.adapter), hub.skeleton(teacher.source, torch.float32)
    settings = lora.read_adapter_config(adapter, teacher.adapter_revision)
    lora.refuse_activated(adapter, settings)
    cure = "name the other teachers in student.merge.teachers"
    if settings.layer_replication:
        raise InputError(f"its adapter repeats layers, so it is of another shape than the student; {cure}")
    # These options alone decide where the layers are, and what scales them. Others need real weights.
    plain = {key: getattr(settings, key) for key in lora.LAYOUT_OPTIONS | {"target_parameters"}}
    with hub.reading("adapter", adapter), torch.device("meta"):
        peft.inject_adapter_in_model(peft.LoraConfig(**plain), module)
    layers = {path: part for path, part in module.named_modules() if isinstance(part, peft.tuners.lora.LoraLayer)}
    bare = (path for path, part in layers.items() if getattr(part.get_base_layer(), "bias", None) is None)
    if settings.lora_bias and (path := next(bare, None)):
        raise InputError(f"its adapter adds a bias to {path} (`lora_bias`), which has none in the student; {cure}")
    return module, layers


def _compare(teacher: str, what: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if odd := next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None):
        raise InputError(
            f"student.merge: teacher {teacher} has {what} than the student: {odd} is "
            f"{theirs.get(odd, 'absent')} in it, and {ours.get(odd, 'absent')} in the student. Only teachers of "
            "student.model's architecture can be merged; name those in student.merge.teachers"
        )


def _shapes(source: ModelConfig) -> dict[str, list[int]]:
    """The parameters' shapes. Tied weights appear under each of their names."""
    parameters = hub.skeleton(source, torch.float32).named_parameters(remove_duplicate=False)
    return {name: list(tensor.shape) for name, tensor in parameters}


def _arithmetic(source: ModelConfig) -> dict[str, Any]:
    settings = hub.load_model_config(source).get_text_config(decoder=True).to_dict()
    return {key: value for key, value in settings.items() if ARITHMETIC.fullmatch(key)}
