import os
import subprocess
import sys

import pytest
import torch
from structlog.testing import capture_logs

from mopd.config import ModelConfig
from mopd.models import fast_paths, precision
from tests.support import write_model

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def trained_by(step):
    """Weights that began in bf16, and then each moved by about `step`."""

    def edit(model):
        for weight in model.parameters():
            weight.copy_(weight.bfloat16() + step * torch.randn_like(weight))

    return edit


def source(folder, width=512, **settings):
    settings = {"edit": trained_by(0), **settings}
    return ModelConfig(model=write_model(folder, hidden_size=width, num_hidden_layers=1, **settings))


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(precision, "cpu_multiplies_bf16", lambda: True)
    monkeypatch.setattr(fast_paths, "verdicts", {})


def test_auto_is_bf16_for_a_wide_model_on_a_processor_that_has_it(tmp_path, native, monkeypatch):
    wide, tiny = source(tmp_path / "wide"), source(tmp_path / "tiny", 32)
    assert precision.adopt_dtype("auto", CPU, tiny) == torch.float32 and not fast_paths.verdicts
    assert precision.adopt_dtype("float32", CPU, wide) == torch.float32 and not fast_paths.verdicts
    assert precision.pick_dtype("auto", GPU, tiny) == precision.pick_dtype("bfloat16", CPU, tiny) == torch.bfloat16
    assert precision.adopt_dtype("auto", CPU, wide) == torch.bfloat16
    assert fast_paths.verdicts == {"cpu_bfloat16": "used"}
    with monkeypatch.context() as patch:
        patch.setenv(fast_paths.SWITCHED_OFF, "cpu_bfloat16")
        assert precision.pick_dtype("auto", CPU, wide) == torch.float32
    monkeypatch.setattr(precision, "cpu_multiplies_bf16", lambda: False)
    assert precision.pick_dtype("auto", CPU, wide) == torch.float32


def test_a_cpu_keeps_float32_for_a_family_whose_logits_are_too_large_for_bf16(tmp_path, native):
    model = source(tmp_path, kind="gpt2", n_head=4, n_positions=16)
    assert precision.adopt_dtype("auto", CPU, model) == torch.float32
    assert precision.pick_dtype("bfloat16", CPU, model) == torch.bfloat16


def test_a_cpu_keeps_float32_for_weights_that_are_stored_in_float16(tmp_path, native):
    model = source(tmp_path, edit=torch.nn.Module.half)
    assert precision.adopt_dtype("auto", CPU, model) == torch.float32


@pytest.mark.parametrize(("step", "dtype"), [(0, torch.bfloat16), (1e-5, torch.float32), (4e-4, torch.bfloat16)])
def test_training_that_rounding_would_undo_keeps_float32_or_is_warned_of(tmp_path, native, step, dtype):
    teacher = source(tmp_path, edit=trained_by(step))
    assert precision.adopt_dtype("auto", CPU, teacher) == dtype
    assert (fast_paths.verdicts["cpu_bfloat16"] == "used") == (dtype == torch.bfloat16)
    with capture_logs() as events:
        assert precision.adopt_dtype("auto", GPU, teacher) == torch.bfloat16
    assert ("weights_rounded" in [event["event"] for event in events]) == (dtype == torch.float32)


def test_a_cpu_keeps_float32_for_a_float32_base_and_for_its_light_fine_tuning(tmp_path, native):
    def tune(model):
        for weight in model.parameters():
            weight += 1e-5 * torch.randn_like(weight)

    for model in (source(tmp_path / "base", edit=None), source(tmp_path / "tuned", edit=tune)):
        assert precision.adopt_dtype("auto", CPU, model) == torch.float32
        assert fast_paths.verdicts == {"cpu_bfloat16": precision.UNKNOWN_CHANGES}


@pytest.mark.slow
def test_emulated_bf16_does_not_count():
    asking = "from mopd.models.precision import cpu_multiplies_bf16 as ask; print(ask())"
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
    assert subprocess.check_output([sys.executable, "-c", asking], env=limited, text=True) == "False\n"
    if "ONEDNN_MAX_CPU_ISA" not in os.environ:
        assert precision.cpu_multiplies_bf16() == bool(torch.cpu.get_capabilities().get("avx512_bf16"))
