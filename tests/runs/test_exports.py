"""Export = trained, and nothing damaged is passed on."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from architectures import write_architecture
from models.storage import block_fp8, change_config
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import seal
from mopd.prepare.checks.check import check
from mopd.prepare.merged_start import write_merge
from mopd.runs.export import export, find_checkpoint
from mopd_trainer.records.history import History
from parts import save_now
from support import TEMPLATE, make_config, reference_logprobs, scored_sample, write_model
from trainer.saving import flip_a_bit_of_a_weight, start


def train_and_export(folder, models, *overrides):
    """Returns the export's tensors, after checking that plain transformers gives it the trainer's scores."""
    config = make_config(folder, models | {"student": str(folder / "base")}, "objective.type=sft", *overrides)
    config.output.mkdir()
    (learner, checkpoints), sample = start(config), scored_sample(9, 0)
    learner.step(1, [[sample]])
    save_now(checkpoints, History(update=1))
    export(find_checkpoint(config.output), folder / "out", folder / "adapter", "float32")
    with torch.no_grad():
        trained = learner.student.model.logprobs(learner.student.response_states([sample]))
    np.testing.assert_allclose(
        reference_logprobs(folder / "out", sample.prompt.ids, sample.response), trained, atol=1e-4
    )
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


@pytest.mark.slow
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


def as_an_earlier_transformers_wrote_it(folder):
    """Returns the files that describe the model."""
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 100000, "torch_dtype": "bfloat16", "transformers_version": "4.40.1", "mine": [1]}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": (folder / "chat_template.jinja").read_text(),
    }
    (folder / "chat_template.jinja").unlink()
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": 1, "temperature": 0.6, "do_sample": True},
        "tokenizer_config.json": settings,
        "special_tokens_map.json": {"eos_token": "<eos>", "unk_token": "<unk>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return files


@pytest.mark.parametrize("way", ["full", "lora", "merge"])
def test_the_originals_files_are_kept_but_for_what_training_changed(tmp_path, models, way):
    write_model(base := tmp_path / "base")
    expected = as_an_earlier_transformers_wrote_it(base)
    expected["config.json"]["torch_dtype"] = "float32"
    if way == "merge":
        teacher = f"teachers.left.model={base}", "student.merge={scale: 1, teachers: [left]}"
        write_merge(make_config(tmp_path, models | {"student": str(base)}, *teacher), tmp_path / "out")
    else:
        train_and_export(tmp_path, models, "sampling.stop_token_ids=[2]", *["student.lora={}"] * (way == "lora"))
        expected["generation_config.json"]["eos_token_id"] = [1, 2]
    assert {name: json.loads((tmp_path / "out" / name).read_text()) for name in expected} == expected
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert not (tmp_path / "out/chat_template.jinja").exists()


def test_a_tokenizer_from_another_folder_is_exported_with_all_its_templates(tmp_path, models):
    write_model(tmp_path / "base", template=None)
    write_model(tmp_path / "tokens", template=(templates := {"default": TEMPLATE, "tool_use": TEMPLATE + " "}))
    train_and_export(tmp_path, models, f"student.tokenizer={tmp_path / 'tokens'}")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


def test_code_that_the_config_names_is_exported_although_mopd_did_not_run_it(tmp_path, models):
    write_model(base := tmp_path / "base")
    change_config(base, auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    code = {"modeling_own.py": "from .layers import Own\n", "layers.py": "raise SystemExit\n"}
    for name, text in {**code, "train.py": ""}.items():
        (base / name).write_text(text)
    train_and_export(tmp_path, models)
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("*.py")} == code


@pytest.mark.parametrize("overrides", [[], ["student.lora={}"]], ids=["full", "lora"])
def test_the_export_of_a_quantised_student_is_not_declared_quantised(tmp_path, models, overrides):
    write_model(tmp_path / "base")
    block_fp8(tmp_path / "base")
    tensors, config = train_and_export(tmp_path, models, *overrides)
    assert "quantization_config" not in config and not any("scale" in name for name in tensors)


def test_an_export_that_would_load_as_another_model_is_not_written(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mopd.models.stored.weight_writer.raw_bytes", lambda tensor: tensor.half().float().numpy().tobytes()
    )
    with pytest.raises(RunError, match="transformers would load another"):
        export(saved.folder.checkpoint(3), tmp_path / "out", tmp_path / "adapter", "float32")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "is_earlier"), [("__0_0.distcp", False), ("__0_0.distcp", True), ("model/tokenizer.json", False)]
)
def test_a_damaged_checkpoint_is_neither_exported_nor_taken_as_a_model(saved, tmp_path, name, is_earlier):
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


def test_a_checkpoint_of_another_torch_is_refused_and_left_alone(saved, tmp_path, monkeypatch):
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


def test_pruning_leaves_what_the_user_put_in_a_checkpoint(saved):
    (saved.folder.checkpoint(1) / "mine.gguf").write_text("mine")
    saved.checkpoints.prune(best=None, in_use=None)
    assert saved.folder.checkpointed_updates() == [2, 3]
    assert [path.read_text() for path in saved.folder.checkpoints.glob("kept-*/**/*.*")] == ["mine"]
