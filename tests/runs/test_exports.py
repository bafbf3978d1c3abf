"""Export = trained, and nothing damaged is passed on."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from architectures import write_architecture
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import seal
from mopd.checks.check import check
from mopd.runs.export import export, find_checkpoint
from mopd_trainer.records.history import History
from support import make_config, reference_logprobs, scored_sample, write_model
from trainer.test_checkpoints import flip_a_bit_of_a_weight, saved, start  # noqa: F401


def change_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))


def train_and_export(folder, models, *overrides):
    """Returns the export's tensors, after checking that plain transformers gives it the trainer's scores."""
    config = make_config(folder, models | {"student": str(folder / "base")}, "objective.type=sft", *overrides)
    config.output.mkdir()
    (learner, checkpoints), sample = start(config), scored_sample(9, 0)
    learner.step(1, [[sample]])
    checkpoints.save(History(update=1))
    export(find_checkpoint(config.output), folder / "out", folder / "adapter", "float32")
    with torch.no_grad():
        trained = learner.student.model.logprobs(learner.student.response_states([sample]))
    np.testing.assert_allclose(reference_logprobs(folder / "out", sample.prompt, sample.response), trained, atol=1e-4)
    return load_file(folder / "out/model.safetensors"), json.loads((folder / "out/config.json").read_text())


@pytest.mark.parametrize("overrides", [[], ["student.lora={}"]], ids=["full", "lora"])
def test_a_head_of_its_own_survives_a_config_that_says_it_is_tied(tmp_path, models, overrides):
    write_model(tmp_path / "base")
    change_config(tmp_path / "base", tie_word_embeddings=True)
    tensors, config = train_and_export(tmp_path, models, *overrides)
    assert "lm_head.weight" in tensors and not config["tie_word_embeddings"]
    served = make_config(
        tmp_path, models | {"student": str(tmp_path / "base")}, "rollout.engine={type: sglang}", "output=/tmp/unused"
    )
    with pytest.raises(InputError, match="which SGLang would ignore"):
        check(served, machine=False)


@pytest.mark.parametrize("overrides", [[], ["student.lora={}"]], ids=["full", "lora"])
@pytest.mark.parametrize("has_head", [True, False])
def test_the_export_has_the_prediction_head_that_its_config_declares(tmp_path, models, has_head, overrides):
    write_architecture(base := tmp_path / "base", "qwen3_5_moe")
    head = (
        {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(2, 2)}
        if has_head
        else {}
    )
    save_file(before := load_file(base / "model.safetensors") | head, tmp_path / "weights", {"format": "pt"})
    (tmp_path / "weights").replace(base / "model.safetensors")
    change_config(base, mtp_num_hidden_layers=1)
    tensors, config = train_and_export(tmp_path, models, *overrides)
    assert tensors.keys() == before.keys() and all(torch.equal(tensors[name], head[name]) for name in head)
    assert config["text_config"]["mtp_num_hidden_layers"] == has_head


def test_an_export_that_would_load_as_another_model_is_not_written(saved, tmp_path, monkeypatch):  # noqa: F811
    def lossy(tensors, *arguments, **options):
        save_file({name: tensor.half().float() for name, tensor in tensors.items()}, *arguments, **options)

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", lossy)
    with pytest.raises(RunError, match="transformers would load another"):
        export(saved.folder.checkpoint(3), tmp_path / "out", tmp_path / "adapter", "float32")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "is_earlier"), [("__0_0.distcp", False), ("__0_0.distcp", True), ("model/tokenizer.json", False)]
)
def test_a_damaged_checkpoint_is_neither_exported_nor_taken_as_a_model(saved, tmp_path, name, is_earlier):  # noqa: F811
    checkpoint = saved.folder.checkpoint(3)
    if is_earlier:  # Its index has only sizes.
        seal(checkpoint)
    if name.endswith(".json"):
        (checkpoint / name).write_text((checkpoint / name).read_text().replace('"7"', '"x"'))
    else:
        flip_a_bit_of_a_weight(checkpoint / name, saved.weights[3])
    with pytest.raises(InputError, match=r"update-000003/.*\.(distcp|json)"):
        export(checkpoint, tmp_path / "out", tmp_path / "adapter", "float32")
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_of_another_torch_is_refused_and_left_alone(saved, tmp_path, monkeypatch):  # noqa: F811
    newer, checkpoint = types.ModuleType("torch.newer"), saved.folder.checkpoint(3)
    newer.Metadata = type("Metadata", (), {"__module__": "torch.newer"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch.newer", newer)
        (checkpoint / ".metadata").write_bytes(pickle.dumps(newer.Metadata()))
    sums = json.loads((checkpoint / "checksum.json").read_text())
    (checkpoint / "checksum.json").write_text(json.dumps(sums | {"torch": "9.0"}))
    seal(checkpoint)
    for read in (
        start(saved.config)[1].restore,
        lambda: export(checkpoint, tmp_path / "out", tmp_path / "a", "float32"),
    ):
        with pytest.raises(InputError, match=rf"written by torch 9\.0, and torch {torch.__version__[:4]}"):
            read()
    assert saved.folder.saved_updates() == [1, 2, 3]


def test_pruning_leaves_what_the_user_put_in_a_checkpoint(saved):  # noqa: F811
    (saved.folder.checkpoint(1) / "mine.gguf").write_text("mine")
    saved.checkpoints.prune(best=None, in_use=None)
    assert saved.folder.checkpointed_updates() == [2, 3]
    assert [path.read_text() for path in saved.folder.checkpoints.glob("kept-*/**/*.*")] == ["mine"]
