"""`quantize` on a real model, on other families, with the GPU's fast paths, and in whole runs."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest
import torch

from architectures import write_architecture
from cuda_stand_ins import use_flash_attention, use_graphs
from engines.driving import generate, use
from launching import read_json, read_lines, write_config
from models.quantized import KINDS, by_transformers, chosen, library_layers, query, teacher_engine
from models.storage import load
from mopd.base.errors import InputError
from mopd.engines import Request
from mopd.models import fast_paths, quantization
from mopd.models.kernels import compiled
from mopd.samples.prompt import Prompt
from rig import rig
from support import ids, load_tokenizer, make_config, merged_by_peft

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


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_layers_compile_and_replay_in_graphs(tmp_path, models, monkeypatch, verdicts, kind):
    torch._dynamo.reset()
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    paths = ["static_decoding", "cuda_graphs", compiled.NAME]
    monkeypatch.setenv(fast_paths.SWITCHED_ON, ",".join(paths))
    use_flash_attention(monkeypatch)
    graphs = use_graphs(monkeypatch)
    alone = ["objective.type=ppo", "objective.epochs=1", "objective.minibatches=1"]

    async def main():
        async with rig(make_config(tmp_path, models, *QLORA, f"student.quantize={kind}", *alone)) as system:
            return [(await system.update())[0] for _ in range(2)]

    assert all(row["logprob_mismatch"] < 1e-4 for row in asyncio.run(main()))
    assert graphs and {verdicts[name] for name in paths} == {"used"}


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
    assert 0 < first["left"]["domains"]["a"]["kl"] < 0.01
    assert "in int8, teacher left is 0.00" in (run / "report.html").read_text()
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
