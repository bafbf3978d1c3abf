"""GAE and the terms of PPO and GRPO against values worked by hand, and the library against the service."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from mopd.base.run_folder import RunFolder
from mopd.config import GrpoConfig, ModelConfig, PpoConfig
from mopd.hub import load_module
from mopd.runs.export import export
from mopd_trainer.learning import critic
from mopd_trainer.learning.weighting import Weighted
from mopd_trainer.objectives.ppo import gae
from mopd_trainer.ppo import PPOConfig, PPOTrainer, RolloutBatch, WithValueHead
from mopd_trainer.records.history import History
from mopd_trainer.records.metrics import describe_update
from parts import checkpoints_of, save_now
from rig import flat_weights, make_learner
from support import make_config, scored_sample
from trainer.worked_values import STUDENT, evaluate, position

ENTROPY = 1.142120  # of (.5, .3, .15, .05)


def row(*values):
    return torch.tensor([values], dtype=torch.float64)


def test_gae_by_hand():
    # deltas: 0 + .9*.4 - .5 = -.14;  0 + .9*.3 - .4 = -.13;  1 - .3 = .7.  Then A = delta + .72 A'.
    advantages, returns = gae(row(0, 0, 1), row(0.5, 0.4, 0.3), row(0, 0, 1), row(1, 1, 1), 0.9, 0.8)
    torch.testing.assert_close(advantages, row(0.12928, 0.374, 0.7))
    torch.testing.assert_close(returns, row(0.62928, 0.774, 1.0))


def test_gae_skips_the_environments_tokens_and_stops_at_a_done():
    nan = math.nan
    advantages, _ = gae(
        row(0, 9, 9, 0, 1, 9), row(0.5, nan, 7, 0.4, 0.3, 7), row(0, 1, 0, 0, 0, 0), row(1, 0, 0, 1, 1, 0), 0.9, 0.8
    )
    torch.testing.assert_close(advantages, row(0.12928, 0, 0, 0.374, 0.7, 0))
    advantages, _ = gae(row(2, 0, 1), row(0.5, 0.4, 0.3), row(1, 0, 1), row(1, 1, 1), 0.9, 0.8)
    torch.testing.assert_close(advantages, row(1.5, 0.374, 0.7))


def test_the_service_gives_each_turns_reward_to_its_last_token_and_skips_the_rest():
    episode = replace(scored_sample(5, 0), mask=np.array([1, 0, 0, 1, 1], bool), rewards=np.float32([0.5, 0, 0, 0, 1]))
    batch = [Weighted(episode, 1, 0), Weighted(scored_sample(1, 1, reward=2.0), 1, 0)]
    first, second = critic.with_advantages(
        PpoConfig(gamma=0.9, gae_lambda=0.8), batch, torch.tensor([0.5, 0.4, 0.3, 1])
    )
    np.testing.assert_allclose([*first.returns, *second.returns], [1.12928, 0.774, 1, 2], rtol=1e-6)
    raw = np.array([0.62928, 0.374, 0.7, 1])
    np.testing.assert_allclose(
        [*first.task_advantage, *second.task_advantage], (raw - raw.mean()) / raw.std(), rtol=1e-4
    )


class Fixed(torch.nn.Module):
    """The same distribution at every position, and values of 0, 1, 2, ... along the sequence."""

    def __init__(self, wrap=dict):
        super().__init__()
        self.logits, self.wrap = torch.nn.Parameter(torch.tensor(STUDENT).log()), wrap

    def forward(self, sequences):
        values = torch.arange(4.0).expand(sequences.shape)
        return self.wrap(logits=self.logits.expand(*sequences.shape, -1), values=values)


def rollouts(**changes):
    """Tokens 1 and 2 are the response. What is under the mask must not count."""
    batch = {
        "sequences": torch.tensor([[3, 0, 1, 2]]),
        "response_mask": torch.tensor([[0, 0, 1, 1]]),
        "old_log_probs": torch.tensor([[math.nan, 0.05, 0.2]]).log(),
        "returns": torch.tensor([[99, 2.0, 0.0]]),
        "advantages": torch.tensor([[99, 5.0, 1.0]]),
        "dones": torch.tensor([[0, 0, 1]]),
    }
    return {name: value for name, value in (batch | changes).items() if value is not None}


def library(model, config=None):
    return PPOTrainer(model, torch.optim.SGD(model.parameters(), lr=1), config or PPOConfig())


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace, lambda logits, values: (logits, values[..., None])])
def test_the_ppo_terms_by_hand(wrap):
    # A' = (1, -1) and the ratios are (6, 0.75): the gains are min(6, 1.2) and min(-0.75, -0.8). Errors: -1 and 2.
    expected = {"policy_loss": -0.2, "value_loss": 2.5, "entropy": ENTROPY, "total_loss": -0.2 + 1.25 - 0.01 * ENTROPY}
    loss, terms = library(Fixed(wrap)).train_step(RolloutBatch(**rollouts()))
    assert terms == pytest.approx(expected, abs=1e-5)
    assert loss.item() == terms["total_loss"]


def test_a_step_is_clipped_to_max_grad_norm():
    model = Fixed()
    library(model, PPOConfig(clip_param=10, max_grad_norm=0.25)).train_step(rollouts())
    assert (model.logits - torch.tensor(STUDENT).log()).norm().item() == pytest.approx(0.25, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: None}, f"lacks {name}") for name in rollouts()),
        *(
            ({name: torch.zeros(1, 4)}, rf"{name} must be \[B, L-1\] = \[1, 3\], not \[1, 4\]")
            for name in ("old_log_probs", "returns", "advantages", "dones")
        ),
        ({"response_mask": torch.ones(1, 3)}, r"response_mask must be \[B, L\]"),
        ({"response_mask": torch.tensor([[1, 0, 0, 0]])}, "selects no token"),
        ({"returns": [[0, 0, 0]]}, "returns must be a tensor"),
        ({"advantages": torch.tensor([[0, math.inf, 0]])}, "advantages is not finite"),
    ],
)
def test_a_batch_that_breaks_the_alignment_is_refused_by_its_fields_name(changes, message):
    with pytest.raises(ValueError, match=message):
        library(Fixed()).train_step(rollouts(**changes))


def test_the_library_and_the_service_make_the_same_step(tmp_path, models):
    samples = [scored_sample(length, seed=0, reward=reward) for length, reward in ((6, 1.0), (3, -1.0))]
    settings = [
        "objective={type: ppo, epochs: 1, minibatches: 1}",
        "training.optimizer=sgd",
        "training.learning_rate=1",
    ]
    learner = make_learner(make_config(tmp_path, models, *settings))
    before = flat_weights(learner)
    step = learner.step(1, [[sample] for sample in samples])

    def padded(*parts):  # each after a prompt of two tokens
        return torch.tensor(np.array([np.pad(part, (1, 6 - len(part))) for part in parts]), dtype=torch.float32)

    model = WithValueHead(transformers.AutoModelForCausalLM.from_pretrained(models["student"]))
    trainer, mask = library(model), padded(*(sample.mask for sample in samples))
    rewards = padded(*([0] * (len(s.response) - 1) + [s.reward] for s in samples))
    advantages, returns = trainer.compute_gae(rewards, torch.zeros(2, 7), rewards != 0, mask)
    sequences = torch.tensor(np.array([np.pad([*s.prompt.ids, *s.response], (0, 8 - s.length)) for s in samples]))
    old = padded(*(sample.logprobs for sample in samples))
    _, terms = trainer.train_step(
        RolloutBatch(sequences, torch.nn.functional.pad(mask, (1, 0)), old, returns, advantages, rewards != 0)
    )
    assert step.loss == pytest.approx(terms["total_loss"], abs=1e-5)
    assert (flat_weights(learner) - before).abs().max() > 1e-3
    torch.testing.assert_close(flat_weights(learner), torch.cat([p.detach().flatten() for p in model.parameters()]))


@pytest.mark.parametrize("lora", [[], ["student.lora.rank=4"]], ids=["full", "lora"])
def test_ppo_resumes_with_its_value_head_and_exports_without_it(tmp_path, models, lora):
    config = make_config(tmp_path, models, "objective.type=ppo", *lora)
    config.output.mkdir()
    groups = [[scored_sample(4, seed, reward=seed % 2)] for seed in range(6)]
    first, second = make_learner(config), make_learner(config)
    first.step(1, groups)
    save_now(checkpoints_of(config, first), History(update=1))
    checkpoints_of(config, second).restore()
    assert second.student.module.value_head.weight.abs().max() > 0
    assert first.step(2, groups) == second.step(2, groups)
    export(RunFolder(config.output).checkpoint(1), tmp_path / "model", tmp_path / "adapter", "float32")
    load_module(ModelConfig(model=str(tmp_path / "model")), "auto")
    assert not [path for path in tmp_path.glob("*/*.safetensors") if b"value_head" in path.read_bytes()]


def test_grpos_options_by_hand():
    plain, _, _ = evaluate(GrpoConfig(), position(y=2, advantage=2.0))
    assert plain == pytest.approx(-1.5)
    assert evaluate(GrpoConfig(entropy_coeff=0.1), position(y=2, advantage=2.0))[0] == pytest.approx(
        -1.5 - 0.1 * ENTROPY, abs=1e-6
    )
    # The reference gives 0.05 where the student gives 0.15: 1/3 + ln 3 - 1.
    loss, gradient, figures = evaluate(GrpoConfig(kl_coeff=0.5), position(y=2))
    assert (loss, figures["reference_kl"]) == pytest.approx((0.215973, 0.431946), abs=1e-6)
    assert gradient[2] > 0
    # At a ratio of 6, PPO has no gradient left. CISPO weighs log 0.3 by 1.2.
    assert evaluate(GrpoConfig(), position(y=1, advantage=1.0))[1].abs().max() == 0
    loss, gradient, _ = evaluate(GrpoConfig(cispo=True), position(y=1, advantage=1.0))
    assert (loss, gradient[1].item()) == pytest.approx((-1.2 * math.log(0.3), -1.2 * 0.7))


def test_groups_with_equal_rewards_are_counted(tmp_path, models):
    groups = [
        [scored_sample(2, i, domain, reward) for i, reward in enumerate(rewards)]
        for domain, rewards in [("a", (1, 1)), ("a", (0, 1)), ("b", (0, 0))]
    ]
    learner = make_learner(make_config(tmp_path, models, "objective={type: grpo, group_size: 2}"))
    described = describe_update(1, groups, learner.step(1, groups))
    assert (described["equal_reward_groups"], described["domains"]["a"]["equal_reward_groups"]) == (2, 1)


@pytest.mark.parametrize("length", [1, 2, 5, 64, 257])
def test_gae_equals_its_recurrence(length):
    rewards, values, chances = torch.rand(3, 4, length, generator=torch.Generator().manual_seed(length)).double()
    dones, mask, expected = chances < 0.02, chances < 0.8, torch.zeros(4, length).double()
    for sample in range(4):
        value = advantage = 0
        for t in reversed(mask[sample].nonzero().flatten().tolist()):
            goes_on = 0 if dones[sample, t] else 0.999
            advantage = rewards[sample, t] + goes_on * (value + 0.99 * advantage) - values[sample, t]
            value, expected[sample, t] = values[sample, t], advantage
    torch.testing.assert_close(gae(rewards, values, dones, mask, 0.999, 0.99)[0], expected)
