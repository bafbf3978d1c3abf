"""Each production architecture, and LoRA, through whole updates, a checkpoint and the export."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from architectures import PRODUCTION, write_architecture
from mopd.base.errors import InputError
from mopd.base.run_folder import whole_files
from mopd.models import batching, lora
from mopd.rpc.clients.teacher import TeacherError
from mopd.runs.export import export, find_checkpoint
from mopd.weights.route import UnavailableError
from mopd.weights.tensors import load_weights, save_weights
from mopd_trainer.learning import versions
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now
from planning import teachers_by_process
from rig import flat_weights, make_learner, rig, teacher_client, teacher_service
from support import make_config, merged_by_peft, reference_logprobs, scored_sample, write_adapter, write_model

LORA = "student.lora={rank: 4, alpha: 16}"
CPU = Ranks(torch.device("cpu"))


def chosen(path, sample):
    return reference_logprobs(path, sample.prompt.ids, sample.response)[
        np.arange(len(sample.response)), sample.response
    ]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("kind", PRODUCTION)
def test_after_three_large_steps_the_sampler_scores_as_the_exported_model_does(tmp_path, models, kind, overrides):
    base = write_architecture(tmp_path / "base", kind)
    config = make_config(tmp_path, {**models, "student": base}, "training.weight_decay=0.1", *overrides)

    async def main():
        async with rig(config) as system:
            rows = [(await system.update())[0] for _ in range(3)]
            return rows, (await system.sample())[0][0], system.learner

    rows, sample, learner = asyncio.run(main())
    assert all(row["logprob_mismatch"] < 2e-5 and row["skipped"] is None for row in rows)
    assert learner.student.model.packs
    save_now(checkpoints_of(config, learner), History(update=3))
    export(find_checkpoint(config.output), tmp_path / "model", tmp_path / "adapter", "float32")
    np.testing.assert_allclose(sample.logprobs, chosen(tmp_path / "model", sample), atol=1e-4)
    assert np.abs(sample.logprobs - chosen(base, sample)).max() > 0.05

    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "model"))
    assert before.keys() == after.keys()
    tower = [name for name in before if "visual" in name]
    assert bool(tower) == (kind == "qwen3_5_moe") == (tmp_path / "model/preprocessor_config.json").exists()
    assert all(torch.equal(before[name], after[name]) for name in tower)
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "model")]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
    if overrides:
        assert [file.name for file in whole_files(config.output / "3")] == [lora.FILE]
        torch.testing.assert_close(
            load_file(tmp_path / "adapter" / lora.FILE), load_file(config.output / "3" / lora.FILE)
        )

    resumed = make_learner(config)
    checkpoints_of(config, resumed).restore()
    for one in (learner, resumed):
        one.step(4, [[scored_sample(5, 0)]])
    assert torch.equal(flat_weights(learner), flat_weights(resumed))


@pytest.mark.parametrize("kind", PRODUCTION)
def test_sglang_is_sent_the_hubs_names_and_layouts_in_buckets(tmp_path, models, monkeypatch, kind):
    monkeypatch.setattr(versions, "BUCKET_BYTES", 1000)
    base = write_architecture(tmp_path / "base", kind)
    snapshot = make_learner(
        make_config(tmp_path, {**models, "student": base}, "rollout.engine={type: sglang}")
    ).student.snapshot()
    assert len(snapshot) > 2
    (version := tmp_path / "version").mkdir()
    save_weights(snapshot, version)
    published = {name: tensor for file in whole_files(version) for name, tensor in load_file(file).items()}
    torch.testing.assert_close(published, load_file(tmp_path / "base/model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("damage", ["missing", "short"])
def test_an_incomplete_version_is_not_loaded(tmp_path, damage):
    save_weights({f"{name}.safetensors": {name: torch.ones(3)} for name in "ab"}, tmp_path)
    file, parameters = tmp_path / "b.safetensors", {name: torch.zeros(3) for name in "ab"}
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(UnavailableError):
        load_weights(parameters, tmp_path)
    assert not parameters["a"].any()


@pytest.mark.parametrize("overrides", [[], [LORA]], ids=["full", "lora"])
def test_bf16_arithmetic_trains_fp32_weights_and_leaves_a_frozen_base_in_bf16(tmp_path, models, overrides):
    steps = {}
    for dtype in ("float32", "bfloat16"):
        learner = make_learner(
            make_config(tmp_path, models, f"training.dtype={dtype}", "objective.type=sft", *overrides)
        )
        steps[dtype] = learner.step(1, [[scored_sample(30, seed)] for seed in range(4)])
    assert {p.dtype for p in learner.student.parameters} == {torch.float32}
    frozen = {p.dtype for p in learner.student.module.parameters() if not p.requires_grad}
    assert frozen == ({torch.bfloat16} if overrides else set())
    assert steps["bfloat16"].loss != steps["float32"].loss
    assert steps["bfloat16"].grad_norm == pytest.approx(steps["float32"].grad_norm, rel=0.05)


def test_activation_checkpointing_keeps_fewer_activations(tmp_path, models):
    def saved_bytes(*overrides):
        learner, sizes = make_learner(make_config(tmp_path, models, *overrides)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            learner.student.response_states([scored_sample(200, 0)])
        return sum(sizes)

    assert saved_bytes("training.activation_checkpointing=true") < 0.3 * saved_bytes()


def test_ranks_get_about_the_same_number_of_tokens():
    lengths = np.random.default_rng(0).integers(1, 2000, 128).tolist()
    loads = [sum(part) for part in batching.balanced(lengths, int, 8)]
    assert sum(loads) == sum(lengths)
    assert max(loads) < 1.02 * min(loads)


def test_adapters_on_one_base_each_score_as_their_merged_model(tmp_path, models):
    base, sample, expected = models["student"], scored_sample(6, 0), {}
    for seed, name in enumerate(["left", "right"]):
        adapter = write_adapter(tmp_path / name, base, seed)
        merged_by_peft(transformers.AutoModelForCausalLM.from_pretrained(base), adapter).save_pretrained(
            tmp_path / "merged"
        )
        expected[name] = chosen(tmp_path / "merged", sample)
    config = make_config(
        tmp_path, models, *(f"teachers.{n}={{model: {base}, adapter: {tmp_path / n}}}" for n in expected)
    )
    assert teachers_by_process(config) == [["left", "right"]]

    async def main():
        async with teacher_service(config, "left", "right") as host:
            with pytest.raises(TeacherError, match="no teacher 'other' here"):
                await teacher_client("other", host.address).score(sample)
            return await asyncio.gather(*(teacher_client(n, host.address).score(sample) for n in [*expected] * 2))

    assert np.abs(expected["left"] - expected["right"]).max() > 0.05
    for name, (scores, *_) in zip([*expected] * 2, asyncio.run(main()), strict=True):
        np.testing.assert_allclose(scores, expected[name], atol=1e-4)


def test_an_adapter_for_another_base_is_refused(tmp_path, models):
    adapter = write_adapter(tmp_path / "adapter", write_model(tmp_path / "deeper", num_hidden_layers=3), 0)
    with pytest.raises(InputError, match="adapter"):
        lora.load_adapter(transformers.AutoModelForCausalLM.from_pretrained(models["student"]), "teacher", adapter)


def test_exporting_what_is_not_a_whole_checkpoint_names_it(tmp_path, models):
    config = make_config(tmp_path, models)
    with pytest.raises(InputError, match="neither a checkpoint nor a run"):
        find_checkpoint(config.output)
    save_now(checkpoints_of(config, make_learner(config)), History(update=1))
    next(find_checkpoint(config.output).glob("*.distcp")).write_bytes(b"")
    with pytest.raises(InputError, match=r"cannot read the checkpoint .*update-000001"):
        export(find_checkpoint(config.output), tmp_path / "model", tmp_path / "adapter", "float32")
    assert not (tmp_path / "model").exists()
