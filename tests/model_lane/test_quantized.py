"""`quantize` on a real model, on other families, with the GPU's fast paths, and in whole runs."""

import asyncio
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from architectures import write_architecture
from cuda_stand_ins import use_graphs
from engines.driving import generate, use
from image_passes import conversations
from launching import read_json, read_lines, write_config
from models.quantized import KINDS, by_transformers, chosen, library_layers, query, teacher_engine
from models.storage import load
from mopd.base.errors import InputError
from mopd.config import TeacherConfig
from mopd.engines import Query, Request
from mopd.models import fast_paths, quantization
from mopd.models.batch import Pair
from mopd.prepare.quantized_teachers import compare
from mopd.samples.prompt import Prompt, make_prompt
from support import ids, load_tokenizer, merged_by_peft
from vision_models import write_seeing

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QLORA = ["student.quantize=nf4", "student.lora.rank=4"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_teacher_scores_as_transformers_does(kind):
    tokenizer, engine = load_tokenizer(REAL), teacher_engine(REAL, kind, dtype="float32")
    texts = {"What is 17 + 25?": "17 plus 25 is 42.", "Name a colour.": "Blue, like the sky on a clear day."}
    asked = [query(Prompt(tokenizer.encode_prompt(p)), tokenizer.encode_prompt(a)[-16:]) for p, a in texts.items()]
    found, theirs = use(engine, lambda: asyncio.gather(*map(engine.score, asked))), by_transformers(REAL, kind)
    gaps = np.concatenate([scores - chosen(theirs, one) for one, (scores, *_) in zip(asked, found, strict=True)])
    print(f"{kind}: the largest gap is {np.abs(gaps).max():.2g} nats, over {len(gaps)} tokens")
    assert np.abs(gaps).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "kind"), [("gpt2", "nf4"), ("opt", "int8"), ("qwen3_next", "int8"), ("deepseek_v3", "nf4")]
)
def test_other_families_have_the_layers_and_the_answers_of_transformers(tmp_path, family, kind):
    path, requests = write_architecture(tmp_path, family), [Request(Prompt(ids(3 + n, n)), 6, seed=n) for n in range(2)]
    engine, theirs = teacher_engine(path, kind), by_transformers(path, kind)
    module = engine.model.module
    assert set(quantization.layers_of(module)) == set(map(module.get_submodule, library_layers(theirs)))
    for request, answer in zip(requests, generate(engine, requests), strict=True):
        np.testing.assert_allclose(answer.logprobs, chosen(theirs, query(request.prompt, answer.tokens)), atol=2e-4)


def test_the_distance_from_the_original_includes_a_towers(tmp_path):
    write_seeing(path := tmp_path / "model", "smolvlm")
    tokenizer, chat = load_tokenizer(str(path)), conversations(tmp_path / "pictures")[0]
    prompt, token = make_prompt(chat[:-1], tokenizer), np.array([9], np.int32)
    everything = Query(prompt, token, np.arange(len(tokenizer.known), dtype=np.int32)[None])
    engines = [teacher_engine(str(path), kind) for kind in ("nf4", None)]
    ours, theirs = (use(engine, partial(engine.score, everything))[1] for engine in engines)
    teacher = TeacherConfig(model=str(path), quantize="nf4")
    found = compare(teacher, tokenizer, {"a": [Pair(prompt, token)]}, torch.device("cpu"))
    assert found["a"]["kl"] == pytest.approx((np.exp(ours) * (ours - theirs)).sum(), rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_replays_in_graphs(models, monkeypatch, verdicts, kind):
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding,cuda_graphs")
    graphs = use_graphs(monkeypatch)
    teacher_engine(models["student"], kind)
    assert any(graph.replays for graph in graphs) and verdicts["cuda_graphs"] == "used"


@pytest.mark.parametrize("kind", KINDS)
def test_layers_compile_as_one_graph_that_keeps_no_unpacked_weight(models, kind):
    with quantization.afterwards(module := load(models["student"]), kind, torch.device("cpu")):
        mlp, inputs, kept = module.model.layers[0].mlp, torch.randn(1, 5, 32, requires_grad=True), []
    program = torch.compile(mlp, dynamic=True, fullgraph=True, backend="aot_eager_decomp_partition")
    with torch.autocast("cpu", torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            outputs = program(inputs)
        expected = mlp(inputs)
    ours, plain = (torch.autograd.grad(each.square().sum(), inputs) for each in (outputs, expected))
    assert not fast_paths.disagreement([outputs, *ours], [expected, *plain], torch.bfloat16)
    assert max(tensor.numel() for tensor in kept if tensor.is_floating_point()) < 32 * 64


def test_a_run_on_two_ranks_reports_resumes_on_one_and_exports_for_the_original_base(tmp_path, models, train):
    config, run = write_config(tmp_path, models), tmp_path / "run"
    settings = [*QLORA, "teachers.left.quantize=int8", "training.max_lag=0"]
    train(config, *settings, "training.ranks=2", "training.updates=2")
    first = read_json(run / "summary.json")["quantized"]
    train(config, *settings, "training.activation_checkpointing=true")
    rows = read_lines(run / "metrics.jsonl")
    assert len(rows) == 3 and max(row["logprob_mismatch"] for row in rows) < 1e-4
    assert read_json(run / "summary.json")["quantized"] == first
    assert (list(first), list(first["left"]["domains"])) == (["left"], ["a"])
    assert 0 < (kl := first["left"]["domains"]["a"]["kl"]) < 0.01
    assert f"in int8, teacher left is {kl:.2g} nats" in (run / "report.html").read_text()
    merged = merged_by_peft(load(models["student"]), run / "adapter")
    torch.testing.assert_close(load(run / "model").state_dict(), merged.state_dict())
    assert not merged.model.layers[0].mlp.up_proj.weight.equal(
        load(models["student"]).model.layers[0].mlp.up_proj.weight
    )
    assert "quantization_config" not in read_json(run / "model/config.json")
    with pytest.raises(InputError, match=r"student\.quantize was nf4 and is int8"):
        train(config, *settings, "student.quantize=int8")


def test_an_adapter_does_not_import_bitsandbytes_and_quantising_fetches_no_kernel(models):
    script = """
import sys, kernels, torch
from mopd import hub
from mopd.config import LoraConfig, ModelConfig
from mopd.models import lora, quantization
fetched = []
kernels.get_kernel = lambda *names, **_: fetched.append(names)
module = hub.load_module(source := ModelConfig(model=sys.argv[1]), torch.float32)
with quantization.afterwards(module, "nf4", "cpu"):
    lora.add_adapter(module, LoraConfig(), source)
    assert "bitsandbytes" not in sys.modules
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels and not fetched
"""
    subprocess.run([sys.executable, "-c", script, models["student"]], check=True)
