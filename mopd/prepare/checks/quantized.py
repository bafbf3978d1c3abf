"""Whether the models that have `quantize` can be quantised, and whether that is worth it."""

from collections.abc import Mapping

import torch

from mopd.base.errors import blaming
from mopd.config import StudentConfig, TeacherConfig
from mopd.hub import skeleton
from mopd.models import lora, quantization

# A model gains little if it keeps more than this share of its size in bf16.
LITTLE_GAIN = 0.8


def check_quantized(student: StudentConfig, teachers: Mapping[str, TeacherConfig], runs_here: bool) -> list[str]:
    """Returns the warnings."""
    models = {"student": student} | {f"teachers.{name}": teacher for name, teacher in teachers.items()}
    warnings = []
    for key, model in ((key, model) for key, model in models.items() if model.quantize):
        with blaming(key):
            if runs_here:
                quantization.check_installed()
            if isinstance(model, TeacherConfig) and model.adapter:
                lora.refuse_on_quantized(model.adapter, model.adapter_revision)
            module = skeleton(model.source if isinstance(model, TeacherConfig) else model, torch.bfloat16)
            after, before = (quantization.weight_bytes(module, kind, 2) for kind in (model.quantize, None))
        if after > LITTLE_GAIN * before:
            warnings.append(
                f"{key}.quantize: the model keeps {after / before:.0%} of its size, "
                "since embeddings, the head and routed experts are not quantised."
            )
    return warnings
