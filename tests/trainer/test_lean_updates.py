"""The paths that a CPU takes for a wide model, against the general ones."""

import numpy as np
import pytest
import torch

from mopd.models import fast_paths
from mopd.models.kernels import linear, norms, tiles
from mopd.models.packed.attention import Options
from mopd.models.packed.packing import Pack
from mopd.samples.prompt import Prompt
from mopd_trainer.learning import shortlist
from rig import flat_weights, make_learner
from support import WORDS, ids, make_config, scored_sample, write_model

pytestmark = pytest.mark.skipif(not linear.USABLE, reason="this torch has no MKL to replace")

PATHS = {linear.NAME, norms.NAME, tiles.NAME, shortlist.NAME}
SGD = "training={optimizer: sgd, learning_rate: 0.1, max_grad_norm: null, device: cpu, micro_batch_tokens: 60}"


@pytest.fixture(autouse=True)
def as_if_wide(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(linear, "_block_rows", lambda weight: 24)
    monkeypatch.setattr(shortlist, "BLOCK", 5 * len(WORDS))
    monkeypatch.setattr(fast_paths, "verdicts", {})


def train(config):
    """What two updates change, and the second one's figures."""
    learner, groups = make_learner(config), [[scored_sample(5 + 4 * n, n, reward=n % 3) for n in range(6)]]
    before, (_, step) = flat_weights(learner), [learner.step(update, groups) for update in (1, 2)]
    return flat_weights(learner) - before, {name: sums["a"] for name, sums in step.sums.items()}


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        (["objective={type: topk_kl, top_k: 4}", "sampling={stop_token_ids: [7, 9], merge_stops: true}"], 1e-4),
        (["objective={type: grpo, group_size: 2}", "sampling.temperature=0.7"], 1e-4),
        (["objective={type: grpo, group_size: 2, entropy_coeff: 0.5}"], 1e-4),
        (["objective.type=sft", "training.dtype=bfloat16", "training.activation_checkpointing=true"], 0.05),
    ],
)
def test_updates_are_those_of_the_general_paths(tmp_path, models, monkeypatch, settings, error):
    path = write_model(tmp_path / "student", kind="qwen3", head_dim=8, vocab_size=len(WORDS) + 3)
    config = make_config(tmp_path, {**models, "student": path}, SGD, *settings)
    change, figures = train(config)
    used = {name for name, verdict in fast_paths.verdicts.items() if verdict == fast_paths.USED}
    assert PATHS - used == ({shortlist.NAME} if "entropy" in settings[0] else set())
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, ",".join(PATHS))
    expected, right = train(config)
    assert (change - expected).norm() < error * expected.norm()
    assert figures == pytest.approx(right, rel=error)


@pytest.mark.parametrize("options", [Options(0.3), Options(0.3, window=7), Options(0.3, chunk=8)])
def test_tiles_attend_as_whole_sequences_do(monkeypatch, options):
    monkeypatch.setattr(tiles, "PAIRS", 100)
    monkeypatch.setattr(tiles, "MOST_KEPT", 16)
    shared, lengths = ids(40), [(40, 9), (40, 0), (25, 30), (25, 1), (3, 5), (0, 2), (0, 13), (12, 0)]
    sequences = [np.concatenate([shared[:start], ids(own, seed + 1)]) for seed, (start, own) in enumerate(lengths)]
    pack = Pack(list(map(Prompt, sequences)), torch.device("cpu"))
    states = [
        torch.randn(1, heads, pack.ids.shape[1], width).requires_grad_() for heads, width in [(6, 8), (2, 8), (2, 4)]
    ]
    outputs = [attend(None, *states, options) for attend in (tiles.Attention(pack, 4), pack.attend)]
    ours, theirs = ([output, *torch.autograd.grad(output.square().sum(), states)] for output in outputs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_norm_that_only_looks_like_llamas_is_left_alone():
    class OffsetRMSNorm(torch.nn.RMSNorm):
        variance_epsilon = 1e-6

        def forward(self, states):
            return torch.rms_norm(states, [8], 1 + self.weight, 1e-6)

    norms.accelerate(norm := OffsetRMSNorm(8))
    assert type(norm) is OffsetRMSNorm and "differs from the general path" in fast_paths.verdicts[norms.NAME]


def test_a_fused_step_clips_as_a_plain_one_does(tmp_path, models, monkeypatch):
    config = make_config(tmp_path, models, "objective.type=sft", "training.max_grad_norm=1e-7")  # near Adam's epsilon
    change, _ = train(config)
    assert fast_paths.verdicts["fused_optimizer"] == fast_paths.USED
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, "fused_optimizer")
    expected, _ = train(config)
    assert (change - expected).norm() < 0.01 * expected.norm()
