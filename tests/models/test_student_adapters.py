"""A student's adapter reaches routed experts, and the rows of tokens that its base never learnt."""

import asyncio

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from architectures import write_architecture
from models.lora_students import TAG, TARGETS, with_targets, write_base
from models.storage import load
from models.teacher_adapters import scores_by_peft
from mopd.base.errors import InputError
from mopd.engines.base import Query
from mopd.models import lora
from mopd.models.token_rows import tokens_of
from mopd.prepare.checks.check import check
from mopd.runs.export import export, find_checkpoint
from mopd.runs.manifest import write_manifest
from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now, sft_rows_of
from rig import flat_weights, make_learner, rig
from support import EOS, make_config, reference_logprobs, scored_sample, write_rows
from trainer.saving import start

pytestmark = pytest.mark.filterwarnings("ignore")

SFT = "objective.type=sft", "student.lora={rank: 4, alpha: 8}", "training.learning_rate=0.03"


def assert_sampler_export_and_peft_agree(folder, config, system_work):
    """`system_work` trains the rig and returns a sample. Returns the trainer's scores of that sample."""

    async def main():
        async with rig(config) as system:
            sample = await system_work(system)
            query = Query(sample.prompt, sample.response, np.zeros((len(sample.response), 0), np.int32))
            return sample, (await system.engine.score(query))[0], system.learner

    sample, served, learner = asyncio.run(main())
    places = np.arange(len(sample.response)), sample.response
    with torch.no_grad():
        trained = learner.student.model.logprobs(learner.student.response_states([sample])).numpy()[places]
    save_now(checkpoints_of(config, learner), History(update=1))
    export(find_checkpoint(config.output), folder / "out", folder / "adapter", "float32")
    for scores in (
        served,
        reference_logprobs(folder / "out", sample.prompt.ids, sample.response)[places],
        scores_by_peft(config.student.model, folder / "adapter", sample.prompt.ids, sample.response),
    ):
        np.testing.assert_allclose(scores, trained, atol=2e-4)
    resumed, checkpoints = start(config)
    checkpoints.restore()
    assert torch.equal(flat_weights(resumed), flat_weights(learner))
    return trained


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "targets"), [("qwen3_moe", TARGETS), ("deepseek_v3", TARGETS[1:]), ("mixtral", ["w1", "w2", "w3"])]
)
def test_routed_experts_get_the_adapters_that_peft_gives_them(tmp_path, models, kind, targets):
    base = write_architecture(tmp_path / "base", kind)
    config = make_config(tmp_path, models | {"student": base}, with_targets(targets))
    check(config, machine=False)

    async def train(system):
        for _ in range(2):
            row, samples = await system.update()
            assert row["logprob_mismatch"] < 1e-4
        return samples[0]

    assert_sampler_export_and_peft_agree(tmp_path, config, train)
    theirs = peft.get_peft_model(load(base), peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    ours = load_file(tmp_path / "adapter" / lora.FILE)
    assert {n: t.shape for n, t in ours.items()} == {
        n: t.shape for n, t in peft.get_peft_model_state_dict(theirs).items()
    }
    assert {bool(tensor.any()) for name, tensor in ours.items() if ".experts." in name} == {True}


@pytest.mark.parametrize(
    ("targets", "engine", "message"),
    [
        (["gate_proj"], "torch", "gate_proj and up_proj are one tensor"),
        (["dawn_proj"], "torch", "no layer dawn_proj; choose from down_proj, gate_proj"),
        (TARGETS, "sglang", "routed experts.*torch engine"),
    ],
)
def test_targets_among_the_experts_that_cannot_work_are_refused(tmp_path, models, targets, engine, message):
    models = models | {"student": write_architecture(tmp_path / "base", "qwen3_moe")}
    with pytest.raises(InputError, match=message):
        check(make_config(tmp_path, models, with_targets(targets), f"rollout.engine={{type: {engine}}}"), machine=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"tie_word_embeddings": True}, {}, {"kind": "gemma", "head_dim": 8}], ids=["tied", "untied", "scaled"]
)
def test_a_lora_student_learns_the_tokens_that_its_base_never_saw(tmp_path, models, settings):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1", "completion": "7 <user> 8"}] * 2)
    domains = f"domains={{a: {{train: {rows}, samples_per_update: 1}}}}"
    config = make_config(tmp_path, models | {"student": write_base(tmp_path / "base", **settings)}, *SFT, domains)

    async def train(system):
        [[sample]], _ = sft_rows_of(config, system.learner.student.tokenizer).take(History())
        assert sample.response.tolist()[1::2] == [TAG, EOS]
        for update in range(1, 21):
            system.learner.step(update, [[sample]])
            if update % 10 == 0:
                system.version += 1
                await system.publish()
        return sample

    # With three equal rows, neither token could have more than a third.
    assert np.exp(assert_sampler_export_and_peft_agree(tmp_path, config, train)[1::2]).min() > 0.95
    before, after = load(tmp_path / "base"), load(tmp_path / "out")
    assert (before.lm_head.weight != after.lm_head.weight).any(1).nonzero().flatten().tolist() == [EOS, TAG]
    assert before.config.tie_word_embeddings == after.config.tie_word_embeddings


def test_only_rows_that_are_both_untrained_and_taught_are_trained(tmp_path, models):
    def rows(student, *overrides):
        config = make_config(tmp_path, models | {"student": student}, *overrides)
        return tokens_of(make_learner(config).student.adapter.trainable_token_indices)

    base = write_base(tmp_path / "base", tie_word_embeddings=True)
    assert rows(models["student"], *SFT) == []
    assert rows(base, *SFT) == rows(base, "student.lora={}") == [EOS]  # The tag is only in the prompts.
    with pytest.raises(InputError, match=r"never learnt '<eos>'.*rollout.engine"):
        rows(base, *SFT, "rollout.engine={type: sglang}")


@pytest.mark.parametrize("tied", [True, False])
def test_the_check_refuses_the_rows_that_sglang_cannot_take(tmp_path, models, tied):
    base, sglang = write_base(tmp_path / "base", tie_word_embeddings=tied), "rollout.engine={type: sglang}"
    check(make_config(tmp_path, models, *SFT, sglang), machine=False)
    check(make_config(tmp_path, models | {"student": base}, "student.lora={}", sglang), machine=False)
    with pytest.raises(InputError, match=r"never learnt '<eos>'.*rollout.engine"):
        check(make_config(tmp_path, models | {"student": base}, *SFT, sglang), machine=False)


def test_a_run_that_trains_rows_does_not_go_on_under_sglang(tmp_path, models):
    models = models | {"student": write_base(tmp_path / "base")}
    write_manifest(config := make_config(tmp_path, models, "student.lora={}"))
    save_now(start(config)[1], History(update=1))
    config = make_config(tmp_path, models, "student.lora={}", "rollout.engine={type: sglang}")
    with pytest.raises(InputError, match=r"never learnt '<eos>'.*rollout.engine"):
        make_learner(config)


@pytest.mark.parametrize("reach", ["tokens", "experts"])
def test_a_run_whose_adapter_lacks_them_resumes_as_it_began(tmp_path, models, monkeypatch, reach):
    base = write_base(tmp_path / "base") if reach == "tokens" else write_architecture(tmp_path / "base", "deepseek_v3")
    config = make_config(tmp_path, models | {"student": base}, with_targets(TARGETS[1:]))
    config.output.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("mopd.runs.reach.ReachRule.choose", lambda *_: lora.Reach(experts=False))
        learner, checkpoints = start(config)
    learner.step(1, [[scored_sample(5, 0)]])
    save_now(checkpoints, History(update=1))

    async def main():
        async with rig(config) as system:
            checkpoints_of(config, system.learner).restore()
            assert torch.equal(flat_weights(system.learner), flat_weights(learner))
            await system.publish()
            return (await system.update())[0]

    assert asyncio.run(main())["logprob_mismatch"] < 1e-4
