"""A replica that was started on the base computes in the type that the trainer picks for the merge."""

import asyncio
from functools import partial

import pytest
import torch

from mopd.base.run_folder import RunFolder, write_document
from mopd.config import ModelConfig, TimeoutsConfig, TorchEngineConfig
from mopd.config.start import Start
from mopd.engines import Served, create_engine
from mopd.models import precision
from mopd_rollout.student import Student
from support import load_tokenizer, write_model


def change_finely(model):
    for weight in model.parameters():
        weight.copy_(weight.bfloat16().float() * 1.0001)


@pytest.mark.parametrize("trial_of", ["", "this"])
def test_a_merge_of_light_fine_tunings_is_not_sampled_in_its_bases_bf16(tmp_path, monkeypatch, trial_of):
    monkeypatch.setattr(precision, "cpu_multiplies_bf16", lambda: True)
    monkeypatch.setattr(precision, "NARROWEST", 1)
    run, config = RunFolder(tmp_path / "run"), TorchEngineConfig(device="cpu")
    base = ModelConfig(model=write_model(tmp_path / "base", dtype=torch.bfloat16))
    write_model(run.start / "merge", edit=change_finely)
    write_document(run.incarnation, {"run_id": "this"})

    async def main():
        create = partial(create_engine, config, timeouts=TimeoutsConfig())
        student = Student(config, Served(base, load_tokenizer(base.model)), create, run, lambda: base)
        await student.start()
        try:
            before = student.engine.model.module.dtype
            await student.begin(Start("merge", trial_of))
            return before, student.engine.model.module.dtype
        finally:
            await student.stop()

    assert asyncio.run(main()) == (torch.bfloat16, torch.float32)
