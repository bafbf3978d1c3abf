"""The type in which a model computes. `auto` is the fastest one that keeps what the model has learnt."""

from functools import cache

import torch
from torch import Tensor

from mopd import hub
from mopd.base.logs import log
from mopd.config import ModelConfig
from mopd.models import fast_paths
from mopd.models.stored.weight_files import WeightFiles

NAME = "cpu_bfloat16"
# A narrower model spends its time between its products, and gains nothing from faster ones.
NARROWEST = 512
# These families' logits lie near -100, where bf16 has steps of half a nat.
LARGE_LOGITS = ("gpt2",)
# Rounding moves arbitrary values by a quarter of a step on average. Values that it moves by less than this lie beside
# the steps: they began in bf16, and training has changed them by so little that rounding would undo most of it.
BESIDE_THE_STEPS = 0.15
# How many of a model's matrices are looked at, and how many rows of each.
MATRICES, ROWS = 8, 16
# The largest weights have the widest steps, so they still lie beside them after training has scattered the others.
LARGEST = 64
FINE_CHANGES = "its float32 weights differ from bf16 ones by so little that rounding would undo their training"
UNKNOWN_CHANGES = "its weights use float32's precision, so they may hold a fine-tuning that rounding would drown"


def pick_dtype(name: str, device: torch.device, source: ModelConfig) -> torch.dtype:
    """The type that the setting `name` gives this model on this device."""
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    return torch.bfloat16 if device.type == "cuda" else cpu_dtype(source)


def cpu_dtype(source: ModelConfig) -> torch.dtype:
    """The type that `auto` gives this model on this machine's CPU."""
    return torch.bfloat16 if _gains_on_cpu(source) and not rounding_risk(source) else torch.float32


def adopt_dtype(name: str, device: torch.device, source: ModelConfig) -> torch.dtype:
    """As `pick_dtype`, for the process that computes with the model. It records the choice, and warns of a loss."""
    dtype = pick_dtype(name, device, source)
    if name == "auto" and device.type == "cpu":
        if _gains_on_cpu(source):
            fast_paths.verdicts[NAME] = rounding_risk(source) or fast_paths.USED
    elif dtype == torch.bfloat16 and rounding_risk(source) == FINE_CHANGES:
        log.warning("weights_rounded", model=source.model, cause=f"{FINE_CHANGES}; set `dtype: float32`")
    log.info("precision", model=source.model, dtype=str(dtype).removeprefix("torch."))
    return dtype


@cache
def cpu_multiplies_bf16() -> bool:
    """Whether torch's products use this processor's bf16 instructions.

    torch also claims support where oneDNN only emulates them, as it does under ONEDNN_MAX_CPU_ISA. The instructions
    take a subnormal number for zero and the emulation does not, so one product tells which is at work.
    """
    features = torch.cpu.get_capabilities()
    subnormal, large = (torch.full((64, 64), 2.0**power, device="cpu").bfloat16() for power in (-130, 100))
    return bool(features.get("avx512_bf16") or features.get("amx_bf16")) and not (subnormal @ large).any()


def rounding_risk(source: ModelConfig) -> str | None:
    """Why bf16 may lose the model's training, unless its weights are bf16 ones, or are clearly far from such a start.

    If they did not begin in bf16, nothing in their files shows how little they differ from their base.
    """
    if not _is_stored_in_float32(source):
        return None
    files = WeightFiles(source)
    matrices = sorted(name for name, shape in files.shapes.items() if len(shape) == 2)
    rows = (files.read(name, slice(0, ROWS)) for name in matrices[:: max(1, len(matrices) // MATRICES)])
    weights = torch.cat([torch.zeros(0), *(part.flatten() for part in rows if part.dtype == torch.float32)])
    moves = _rounding(weights)
    if moves[moves > 0].mean() < BESIDE_THE_STEPS:  # If nothing moves, the mean is NaN.
        return FINE_CHANGES
    largest = weights.abs().topk(min(LARGEST, len(weights))).indices
    return UNKNOWN_CHANGES if moves[largest].mean() >= BESIDE_THE_STEPS else None


def _gains_on_cpu(source: ModelConfig) -> bool:
    text = (config := hub.load_model_config(source)).get_text_config(decoder=True)
    is_too_coarse = config.dtype == torch.float16 or text.model_type in LARGE_LOGITS  # float16 has three more bits.
    suits = getattr(text, "hidden_size", 0) >= NARROWEST and not is_too_coarse
    return suits and cpu_multiplies_bf16() and not fast_paths.is_switched_off(NAME)


def _is_stored_in_float32(source: ModelConfig) -> bool:
    config = hub.load_model_config(source)
    return config.dtype == torch.float32 and not (hub.quantization(config) or hasattr(config, "transformers_weights"))


def _rounding(weights: Tensor) -> Tensor:
    """How far rounding to bf16 moves each weight, in steps of that type."""
    steps = torch.frexp(weights).mantissa * 2**8
    return (steps - steps.round()).abs()
