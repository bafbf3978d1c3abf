"""The engine's prepacked weights, its attention by lookups, and its choices among a vocabulary."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from engines.cached_states import assert_scores, plain_model, write_long_memory
from engines.driving import generate, use
from mopd.engines import Request
from mopd.engines.torch import lookups
from mopd.engines.torch.caches import KEYS, VALUES
from mopd.engines.torch.steps import Step
from mopd.models import ranking
from mopd.models.kernels import fused_layers, linear, prepacked
from mopd.models.packed.attention import Options
from mopd.samples.prompt import Prompt
from support import ids, load_engine, write_model

on_x86 = pytest.mark.skipif(not (linear.USABLE and lookups.USABLE), reason="these paths are for x86")
REQUESTS = [Request(Prompt(ids(2 + 5 * i, i)), 12, seed=i) for i in range(3)]


@pytest.fixture
def small_weights(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1)


def assert_answers_as(engine, model):
    for request, answer in zip(REQUESTS, generate(engine, REQUESTS), strict=True):
        assert_scores(model, request, answer)


@on_x86
def test_prepacked_weights_take_a_new_version_and_let_go_of_their_file(tmp_path, small_weights, verdicts):
    old, new = (write_model(tmp_path / str(seed), seed, kind="qwen2") for seed in (0, 1))
    engine = load_engine(old)
    assert verdicts[prepacked.NAME] == verdicts[lookups.NAME] == "used"
    assert sum(parameter.is_mkldnn for parameter in engine.model.module.parameters()) == 2 * 7
    assert old not in Path("/proc/self/maps").read_text()
    model = plain_model(new)

    async def work():
        await engine.load(dict(model.named_parameters()), 1)
        return await engine.generate(REQUESTS[1])

    assert_scores(model, REQUESTS[1], use(engine, work))


@on_x86
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {}), ("mistral", {"sliding_window": 4})],
)
def test_fused_layers_answer_as_transformers(tmp_path, small_weights, verdicts, kind, settings):
    engine = load_engine(path := write_long_memory(tmp_path, kind, num_hidden_layers=2, **settings))
    assert verdicts[fused_layers.NAME] == "used"
    assert_answers_as(engine, plain_model(path))


@on_x86
def test_layers_that_compute_otherwise_are_not_fused(models, monkeypatch, small_weights, verdicts):
    kind = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(kind, "forward", lambda self, states, own=kind.forward: 2 * own(self, states))
    engine = load_engine(models["student"])
    assert "differs" in verdicts[fused_layers.NAME] and verdicts[prepacked.NAME] == "used"
    assert_answers_as(engine, plain_model(models["student"]))


@on_x86
def test_a_model_that_reads_a_weight_itself_keeps_plain_ones(models, monkeypatch, small_weights, verdicts):
    kind = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(kind, "forward", lambda self, states: self.up_proj(states) @ self.down_proj.weight.T)
    engine = load_engine(models["student"])
    assert "failed" in verdicts[prepacked.NAME]
    assert_answers_as(engine, plain_model(models["student"]))


@on_x86
def test_broken_lookups_are_replaced_by_torchs_attention(models, monkeypatch, verdicts):
    monkeypatch.setattr(lookups, "_sums", lambda *given, sums=lookups._sums: 0.8 * sums(*given))
    engine = load_engine(models["student"])
    assert "differs" in verdicts[lookups.NAME] and verdicts["packed_decoding"] == "used"
    assert_answers_as(engine, plain_model(models["student"]))


@on_x86
def test_lookups_in_bf16_keep_the_differences_between_large_scores():
    """Qwen2's keys have a large bias. Rounded to bf16 as they are, these scores would be off by up to 2 nats."""
    random = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(2, heads, count, 16, generator=random) for heads, count in [(4, 1), (2, 9), (2, 9)]
    )
    query[..., 0], keys[..., 0] = 30, 100
    query, keys, values = query.bfloat16(), keys.bfloat16(), values.bfloat16()
    where = torch.arange(2), torch.tensor([[8], [8]]), torch.arange(9), None

    def attend(step, held_keys, dtype):
        given = (part.to(dtype) for part in (query, keys[:, :, -1:], values[:, :, -1:]))
        return step.attend({KEYS: held_keys, VALUES: values.to(dtype)}, *given, Options(0.25))

    fast = attend(lookups.LookupStep(*where), lookups._transposed_keys(keys, *keys.shape).copy_(keys), torch.bfloat16)
    torch.testing.assert_close(fast.float(), attend(Step(*where), keys.float(), torch.float32), atol=0.03, rtol=0)


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("vocabulary", [100, 9001, 16384])
def test_the_top_ids_are_torchs_even_when_they_crowd_into_one_block(vocabulary, count):
    values = torch.rand(3, vocabulary, dtype=torch.float64) - 5
    values[1, 40:60] += 1
    values[2, -3:] += 1
    assert torch.equal(ranking.top(values, count), values.topk(count).indices)


@pytest.mark.parametrize("vocabulary", [5, 300, 1024])
def test_a_draw_follows_the_running_sum_and_never_takes_a_weight_of_zero(vocabulary):
    random = np.random.default_rng(0)
    weights = random.integers(0, 3, (200, vocabulary)).astype(np.float32)
    weights[:, 0], weights[:, 2], weights[:, -2:] = 0, 1, 0
    shares = np.r_[0, np.nextafter(1, 0), random.random(198)]
    expected = [
        np.searchsorted(sums, share * sums[-1], "right") for sums, share in zip(weights.cumsum(1), shares, strict=True)
    ]
    expected[1] = np.flatnonzero(weights[1])[-1]
    assert ranking.drawn(torch.from_numpy(weights), torch.from_numpy(shares)[:, None])[:, 0].tolist() == expected
