"""An export that is made a layer at a time has the tensors that transformers and peft write from the whole model."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from architectures import FAMILIES, write_architecture
from mopd import hub
from mopd.config import ModelConfig
from mopd.runs.export import export, find_checkpoint
from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now
from rig import make_learner
from support import make_config, merged_by_peft

ADAPTERS = {
    "gpt2": "{rank: 2}",
    "qwen3_5_moe": "{rank: 2}",
    "qwen3_moe": "{rank: 2, targets: [q_proj, gate_proj, up_proj, down_proj]}",
}


@pytest.mark.parametrize(("family", "adapter"), [*((family, "null") for family in FAMILIES), *ADAPTERS.items()])
def test_the_export_is_the_whole_models(tmp_path, models, monkeypatch, family, adapter):
    base = write_architecture(tmp_path / "base", family)
    config = make_config(tmp_path, {**models, "student": base}, f"student.lora={adapter}", "training.pack=false")
    learner, whole = make_learner(config), hub.load_module(ModelConfig(model=base), torch.float32)
    for parameter in learner.student.parameters:
        parameter.data.add_(torch.randn_like(parameter))
    save_now(checkpoints_of(config, learner), History(update=1))
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    export(find_checkpoint(config.output), tmp_path / "model", tmp_path / "adapter", "bfloat16")
    if config.student.lora:
        whole = merged_by_peft(whole, tmp_path / "adapter")
    else:
        whole.load_state_dict(learner.student.module.state_dict())
    whole.bfloat16().save_pretrained(tmp_path / "expected")
    found, expected = (load_file(Path(tmp_path, name, "model.safetensors")) for name in ("model", "expected"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
