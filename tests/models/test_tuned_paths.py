"""The GPU's fast paths, on a CPU. The compiled ones are in model_lane/test_compiled.py."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention.varlen import varlen_attn
from torch.utils.flop_counter import FlopCounterMode

from architectures import write_architecture
from cuda_stand_ins import Recording, use_flash_attention, use_graphs
from engines.driving import after_steps, generate, never_stop, use
from models.families import family
from models.tuned_paths import assert_as_transformers
from mopd.engines import Query, Request
from mopd.engines.torch import caches, drawing, lookups, trials
from mopd.models import fast_paths, flops
from mopd.models.architecture import Architecture
from mopd.models.kernels import linear, varlen
from mopd.models.packed import attention, packing
from mopd.samples.prompt import Prompt
from mopd.weights.tensors import save_weights
from rig import flat_weights, make_learner
from support import ids, load_engine, make_config, reference_logprobs, scored_sample, write_model

pytestmark = pytest.mark.usefixtures("verdicts")

CPU_PATHS = ["packing", *[lookups.NAME] * lookups.USABLE, trials.PACKED]


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding,cuda_graphs")
    monkeypatch.setattr(caches, "WIDTH_STEP", 16)
    monkeypatch.setattr(caches, "FEWEST_ROWS", 2)
    use_flash_attention(monkeypatch)
    return use_graphs(monkeypatch)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
def test_the_tuned_engine_answers_and_scores_as_the_general_one(tmp_path, monkeypatch, graphs, verdicts, kind):
    path = write_architecture(tmp_path, kind)
    styles = [{}, {"temperature": 0.0}, {"temperature": 0.7, "candidates": 3}, {"top_p": 0.8}, {"top_k": 4}]
    requests = [
        Request(Prompt(prompt), [3, 40, 20, 1][i % 4], seed=i, **styles[i % 5])
        for i, prompt in enumerate(family(1, 10))
    ]
    tuned = load_engine(path, max_batch_size=5)  # Rows join, leave from the middle, and outgrow the cache.
    assert verdicts == dict.fromkeys([*CPU_PATHS, varlen.NAME, trials.STATIC, trials.GRAPHS], "used")
    graphs.clear()
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, "all")
    general = load_engine(path)
    assert not general.model.packs

    async def both(engine, request):
        answer = await engine.generate(request)
        return answer, (await engine.score(Query(request.prompt, answer.tokens, answer.tokens[:, None])))[0]

    results = [use(e, lambda e=e: asyncio.gather(*(both(e, r) for r in requests))) for e in (tuned, general)]
    for (answer, scores), (expected, expected_scores) in zip(*results, strict=True):
        assert answer.tokens.tolist() == expected.tokens.tolist()
        assert np.array_equal(answer.candidates, expected.candidates)
        np.testing.assert_allclose(np.r_[answer.logprobs, scores], np.r_[expected.logprobs, expected_scores], atol=2e-4)
    assert sum(graph.replays for graph in graphs) > 2 * len(graphs) > 2


def test_graphs_outlive_a_change_of_weights_and_read_the_new_ones(tmp_path, graphs):
    old, new = (write_model(tmp_path / str(seed), seed, edit=never_stop) for seed in (0, 1))
    save_weights({"model.safetensors": load_engine(new).model.module.state_dict()}, tmp_path)
    engine, request = load_engine(old), Request(Prompt(ids(4)), 40)
    generate(engine, [request])
    recorded = len(graphs)
    engine._wake = asyncio.Event()  # for another event loop

    async def work():
        answer = asyncio.create_task(engine.generate(request))
        await after_steps(engine, engine.progress + 2)
        await engine.load(tmp_path, 7)
        return await answer

    answer = use(engine, work)
    before, after = (
        reference_logprobs(path, ids(4), answer.tokens)[np.arange(40), answer.tokens] for path in (old, new)
    )
    np.testing.assert_allclose(answer.logprobs, np.where(answer.versions == 0, before, after), atol=1e-4)
    assert set(answer.versions) == {0, 7} and len(graphs) == recorded


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_variable_length_attention_trains_as_padded_batches_do(tmp_path, monkeypatch, models, verdicts, kind):
    use_flash_attention(monkeypatch)
    samples = [scored_sample(len(sequence), 0) for sequence in family(2)]
    for sample, sequence in zip(samples, family(2), strict=True):
        sample.response = sequence
    models, weights = {**models, "student": write_architecture(tmp_path / "base", kind)}, []
    for pack in (True, False):
        settings = ["training={optimizer: sgd, learning_rate: 1, device: cpu}", f"training.pack={pack}"]
        learner = make_learner(make_config(tmp_path, models, "objective.type=sft", *settings))
        learner.step(1, [samples])
        weights.append(flat_weights(learner))
    assert verdicts[varlen.NAME] == "used"
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def from_the_top_left(query, key, value, query_ends, key_ends, *longest, **options):
    """It takes the ends of the queries for those of the keys."""
    return varlen_attn(query, key, value, query_ends, query_ends, *longest, **options)


def refuse(*_, **__):
    raise RuntimeError("no kernel image is available")


def wait_for_the_device(*arguments, pick=drawing.pick):
    return pick(*arguments) + 0 * arguments[1].sum().item()


FAULTS = {
    "misaligned kernel": (varlen.NAME, varlen, "varlen_attn", from_the_top_left, "differs from the general path"),
    "missing kernel": (varlen.NAME, varlen, "varlen_attn", refuse, "no kernel image"),
    "stale graph": (trials.GRAPHS, Recording, "replay", lambda graph: None, "nats"),
    "wait in a graph": (trials.GRAPHS, drawing, "pick", wait_for_the_device, "not permitted"),
    "short cache": (trials.STATIC, caches, "width_for", lambda tokens: 9, "nats"),
    "lost row": (trials.PACKED, caches.Cache, "move", lambda *_: None, "nats"),
    "leaking pack": (
        "packing",
        packing.Pack,
        "attend",
        lambda _pack, _layer, *given: attention.causal(*given),
        "dif",
    ),
    "wrong product": ("onednn", linear, "multiply", lambda left, right: 1.1 * left @ right.T, "differs"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_fast_path_is_caught_and_replaced(models, monkeypatch, graphs, verdicts, fault):
    name, owner, attribute, broken, cause = FAULTS[fault]
    monkeypatch.setattr(linear, "USABLE", name == "onednn")
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(owner, attribute, broken)
    engine = load_engine(models["student"])
    assert [path for path, verdict in verdicts.items() if verdict != "used"] == [name] and cause in verdicts[name]
    requests = [Request(Prompt(prompt), 12, seed=i) for i, prompt in enumerate(family(3, 4))]
    assert_as_transformers(models["student"], requests, generate(engine, requests))


def test_a_packed_model_can_decode_on_the_general_path_and_still_score_in_packs(tmp_path, monkeypatch):
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, trials.PACKED)
    engine = load_engine(path := write_architecture(tmp_path, "gemma3_text"))
    requests = [Request(Prompt(prompt), 12, seed=i) for i, prompt in enumerate(family(3, 4))]
    assert_as_transformers(path, requests, generate(engine, requests))
    assert engine._decoder._caches and engine.model.takes_left_padding
    assert engine.model.packs


def test_a_cpu_takes_the_gpus_paths_only_when_it_is_asked_to(models, verdicts):
    load_engine(models["student"])
    assert list(verdicts) == CPU_PATHS


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_flops_of_a_pass_are_those_that_torch_counts(tmp_path, kind):
    path = write_architecture(tmp_path, kind)
    module = transformers.AutoModelForCausalLM.from_pretrained(
        path, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        module(input_ids=torch.from_numpy(ids(50)).long()[None])
    costs = flops.Costs.of(Architecture(module))
    masked = costs.pair * 50 * 49 / 2  # Eager attention computes these too.
    assert costs.forward([range(50)], 50) + masked == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_an_updates_flops_count_a_shared_prompt_once(tmp_path, models):
    learner, sample = make_learner(make_config(tmp_path, models, "objective.type=sft")), scored_sample(1, 0)
    sample.prompt = Prompt(ids(100))
    one, eight = (learner.step(1, [[sample] * count]).flops for count in (1, 8))
    costs = flops.Costs.of(learner.student.model.architecture)
    assert (one, eight) == (3 * costs.forward([range(100)], 1), 3 * costs.forward([range(100)], 8))
