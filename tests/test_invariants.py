"""Self-teacher, sampler = trainer, and partition. The fourth, the ledger, is in test_ledger.py and test_runs.py."""

import asyncio

import numpy as np
import pytest
import torch
import yaml

import partition_worker
from architectures import PRODUCTION, write_architecture
from mopd.config.config_file import load_config
from mopd.models import model as model_module
from mopd.tasks import TASKS
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from rig import flat_weights, make_learner, rig
from support import WORDS, make_config, recipe, write_model

DISTILLING = [
    ["objective.type=candidate"],
    ["objective.type=reference_kl"],
    ["objective.type=advantage"],
    ["objective.type=topk_kl"],
    ["objective={type: topk_kl, direction: forward}", "sampling.temperature=0.7"],
    ["objective.type=advantage", "sampling.temperature=0.7"],
]
GRPO = ["objective={type: grpo, group_size: 4}", "sampling.temperature=1.3"]
PPO = ["objective.type=ppo", "sampling.temperature=0.8"]


@pytest.mark.slow
@pytest.mark.parametrize("batch_tokens", [1, 40, 4096])
@pytest.mark.parametrize("overrides", DISTILLING, ids=str)
def test_a_student_that_is_its_own_teacher_has_nothing_to_learn(tmp_path, models, overrides, batch_tokens):
    shapes = [f"{key}.engine.batch_tokens={batch_tokens}" for key in ("rollout", "teachers.left", "teachers.right")]
    config = make_config(tmp_path, dict.fromkeys(models, models["student"]), *overrides, *shapes)

    async def main():
        async with rig(config) as system:
            return await system.update()

    row, samples = asyncio.run(main())
    for sample in samples:
        np.testing.assert_allclose(sample.teacher_logprobs, sample.logprobs, atol=2e-5)
        if config.phase.candidates and config.phase.sends_candidate_logprobs:
            np.testing.assert_allclose(sample.teacher_candidate_logprobs, sample.candidate_logprobs, atol=2e-5)
    assert abs(row["reverse_kl"]) < 1e-5
    assert row["grad_norm"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [*DISTILLING, GRPO, PPO], ids=str)
def test_the_sampler_agrees_with_the_trainer_after_every_update(tmp_path, models, monkeypatch, overrides):
    monkeypatch.setitem(TASKS, "countdown", lambda label: lambda text: len(text) % 2)
    # Dropout and tied embeddings are two ways for them to part.
    student = write_model(tmp_path / "student", attention_dropout=0.5, tie_word_embeddings=True)
    config = make_config(tmp_path, {**models, "student": student}, *overrides)

    async def main():
        async with rig(config) as system:
            return [(await system.update())[0] for _ in range(3)]

    for row in asyncio.run(main()):
        assert row["logprob_mismatch"] < 1e-5
        assert row["grad_norm"] > 0.01
        assert (row["max_lag"], row["skipped"]) == (0, None)


@pytest.mark.slow
def test_micro_batches_packing_head_chunks_and_sharding_do_not_change_the_gradient(tmp_path, models, monkeypatch):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(recipe(tmp_path, models)))
    for kind in PRODUCTION:
        write_architecture(tmp_path / kind, kind)
    run_ranks(partition_worker, 1, tmp_path, path, nodes=2)
    results = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    whole = partition_worker.all_steps(path, Ranks(torch.device("cpu")))
    monkeypatch.setitem(model_module.CHUNK_LOGITS, "cpu", 7 * len(WORDS))
    results += [whole, partition_worker.all_steps(path, Ranks(torch.device("cpu")))]
    for result in results:
        for (objective, _), (change, loss) in result.items():
            expected_change, expected_loss = whole[objective, 4096]
            assert expected_change.abs().max() > 0.01
            if objective.startswith("bf16"):  # Its rounding does depend on the partition.
                assert (change - expected_change).norm() < 0.1 * expected_change.norm(), objective
                continue
            np.testing.assert_allclose(change, expected_change, atol=1e-5, rtol=1e-4, err_msg=objective)
            assert loss == pytest.approx(expected_loss, abs=1e-5)


def test_the_gradient_is_that_of_the_models_own_loss(tmp_path, models):
    """Ties the partitions, which are compared with each other, to transformers' own cross-entropy."""
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(recipe(tmp_path, models)))
    groups = partition_worker.batch()
    change, _ = partition_worker.step(path, Ranks(torch.device("cpu")), "{type: sft}", 80, groups)
    learner = make_learner(load_config(path))
    for sample in (sample for group in groups for sample in group):
        tokens = torch.tensor([[*sample.prompt.ids, *sample.response]])
        labels = torch.tensor([[-100] * len(sample.prompt) + sample.response.tolist()])
        (learner.student.model.module(input_ids=tokens, labels=labels).loss * len(sample.response) / 64).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in learner.student.model.module.parameters()])
    assert gradient.shape == flat_weights(learner).shape
    torch.testing.assert_close(change, -gradient, atol=1e-5, rtol=1e-4)
