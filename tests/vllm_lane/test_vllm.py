"""A teacher at a real vLLM server on a CPU. `make test-vllm` installs vLLM and runs these."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

import vision_models
from engines.shown import favouring, largest_difference, prompts
from launching import ONE_TEACHER, launched, mopd, read_json, read_lines, write_config
from mopd.base.errors import InputError
from mopd.config import ModelConfig, OpenaiEngineConfig, TimeoutsConfig
from mopd.engines import Query, Request, Served, create_engine
from mopd.evaluation.generating import Job, generate
from mopd.prepare.checks.check import check
from mopd.samples.prompt import Prompt
from rig import rig, running
from servers import VLLM_ENVIRONMENT, serving
from support import (
    EOS,
    WORDS,
    free_port,
    ids,
    load_engine,
    load_tokenizer,
    make_config,
    reference_logprobs,
    write_model,
)

PYTHON = Path(__file__).parents[2] / ".tools/vllm/bin/python"
KEY = "a-key-of-the-lane"
FLAGS = "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 16"
# vLLM's attention on a CPU takes heads that are 64 wide.
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}
FORWARD = "objective={type: topk_kl, direction: forward}"

pytestmark = pytest.mark.timeout(1500)


class Vllm(ExitStack):
    """One address, at which a test may close the server and start another model."""

    def __init__(self, folder):
        super().__init__()
        self.port, self.folder = free_port(), folder
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self, model, *flags):
        command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--port", str(self.port)]
        command += [*FLAGS.split(), *flags, "--served-model-name", "teacher", "alias"]
        environment = os.environ | VLLM_ENVIRONMENT | {"VLLM_API_KEY": KEY, "VLLM_CACHE_ROOT": str(self.folder)}
        health = f"http://127.0.0.1:{self.port}/health"
        self.enter_context(serving(command, health, self.folder / "server.log", env=environment))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / name, seed, **SHAPE) for seed, name in enumerate(["student", "left", "right"])}


@pytest.fixture(scope="module")
def tokens_only(models, tmp_path_factory):
    """The served model's folder, without its weights."""
    folder = tmp_path_factory.mktemp("served") / "model"
    return str(shutil.copytree(models["left"], folder, ignore=shutil.ignore_patterns("*.safetensors")))


@pytest.fixture(scope="module")
def vllm(models, tmp_path_factory):
    assert PYTHON.exists(), "vLLM is not installed; run `make test-vllm`"
    with Vllm(tmp_path_factory.mktemp("vllm")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEACHER_KEY", KEY)
        server.start(models["left"])
        yield server


def settings(vllm, **more):
    return {"type": "openai", "url": vllm.url, "served_model": "alias", "api_key_env": "TEACHER_KEY", **more}


def teacher(vllm, model, **more):
    entry = yaml.safe_dump({"model": model, "engine": settings(vllm, **more)}, default_flow_style=True)
    return [f"teachers.left={entry}", ONE_TEACHER]


def attach(vllm, model, **more):
    served = Served(ModelConfig(model=model), load_tokenizer(model))
    return create_engine(OpenaiEngineConfig(**settings(vllm, **more)), served, TimeoutsConfig(reconnect=5))


def query(prompt, response, **more):
    return Query(Prompt(prompt), response, np.zeros((len(response), 0), np.int32), **more)


def test_scores_and_the_top_k_are_those_of_transformers(vllm, models, tokens_only):
    async def main():
        async with running((engine := await attach(vllm, tokens_only)).run()):
            assert (engine.served_model, engine.top_k_limit, engine.context) == ("teacher", 20, 248)
            lengths = [(1, 1, 1), (17, 14, 20), (200, 48, 16), (6, 9, 0)]
            queries = [query(ids(p, p), ids(r, r + 1), top_k=k) for p, r, k in lengths]
            return zip(queries, await asyncio.gather(*map(engine.score, queries)), strict=True)

    for asked, (chosen, scores, top) in asyncio.run(main()):
        rows = reference_logprobs(models["left"], asked.prompt.ids, asked.response)
        np.testing.assert_allclose(chosen, rows[np.arange(len(rows)), asked.response], atol=1e-4)
        np.testing.assert_allclose(scores, -np.sort(-rows)[:, : asked.top_k], atol=1e-4)
        np.testing.assert_allclose(scores, np.take_along_axis(rows, top, 1), atol=1e-4)


def test_stops_and_greedy_answers_are_those_of_the_torch_engine(vllm, models, tokens_only):
    async def main():
        local, engine = load_engine(models["left"]), await attach(vllm, tokens_only)
        async with running(local.run()), running(engine.run()):
            asked = query(ids(6), np.array([99, 3, 20, EOS], np.int32), stop_action=(EOS, 3, 99))
            np.testing.assert_allclose((await engine.score(asked))[0], (await local.score(asked))[0], atol=1e-4)
            written = (await local.generate(Request(Prompt(ids(5)), 10, 0.0))).tokens
            for stop in ((), (*"abcd", f"{WORDS[written[3]]} {WORDS[written[4]]}")):
                request = Request(Prompt(ids(5)), 10, 0.0, stop=stop)
                ours, theirs = await engine.generate(request), await local.generate(request)
                assert (ours.tokens.tolist(), ours.truncated) == (theirs.tokens.tolist(), theirs.truncated)

    asyncio.run(main())


@pytest.mark.parametrize("objective", ["objective.type=advantage", FORWARD])
def test_a_teacher_that_equals_the_student_has_no_kl(vllm, models, tokens_only, tmp_path, objective):
    async def update(student):
        config = make_config(tmp_path, models, *teacher(vllm, tokens_only), objective, f"student.model={student}")
        async with rig(config) as system:
            return (await system.update())[0]

    same, other = (asyncio.run(update(models[name])) for name in ("left", "student"))
    print(f"{objective}: a KL of {same['reverse_kl']:.2g}, and a loss of {same['loss']:.2g}")
    assert abs(same["reverse_kl"]) < 1e-5 and abs(same["loss"]) < 1e-5
    assert other["reverse_kl"] > 0.5 and other["loss"] > 0.5


def test_check_knows_the_servers_top_k_and_its_key(vllm, models, tokens_only, tmp_path, monkeypatch):
    def checked(*overrides):
        return check(make_config(tmp_path, models, *teacher(vllm, tokens_only), FORWARD, *overrides))

    assert "teachers.left: its server names up to 20 top-k tokens" in checked().notes
    with pytest.raises(InputError, match=r"at most 20 .* --max-logprobs 21"):
        checked("objective.top_k=21")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(InputError, match=r"401.*engine\.api_key_env"):
        checked("teachers.left.engine.api_key_env=null")


def test_the_chat_route_writes_the_answers_of_the_model_itself(vllm, models, tokens_only, tmp_path):
    async def chat_and_torch():
        local, engine = load_engine(models["left"]), await attach(vllm, tokens_only, api="chat")
        tokenizer, prompts = load_tokenizer(tokens_only), [f"{n} {n + 7}" for n in range(8)]
        requests = [Request(Prompt(tokenizer.encode_prompt(text)), 60, 0.0, opening=text) for text in prompts]
        async with running(local.run()), running(engine.run()):
            return [await asyncio.gather(*map(each.generate, requests)) for each in (engine, local)]

    for ours, theirs in zip(*asyncio.run(chat_and_torch()), strict=True):
        # A chat's text leaves out the special tokens, of which <unk> is one.
        assert [t for t in ours.tokens if t] == [t for t in theirs.tokens if t] and ours.truncated == theirs.truncated
    config = make_config(tmp_path, models, *teacher(vllm, tokens_only, api="chat"), "sampling.max_tokens=200")
    counts = generate(config, Job(None, max_prompts=8), out := tmp_path / "answers.jsonl")
    assert len(read_lines(out)) == counts["a"]["written"] + counts["b"]["written"] > 0


def test_with_images_scores_and_answers_are_those_of_the_torch_engine(vllm, tmp_path, monkeypatch):
    """`vllm` sets the key, and this model gets a server of its own."""
    monkeypatch.setitem(vision_models.TEXT, "head_dim", 64)
    model = vision_models.write_seeing(tmp_path / "model", "smolvlm", edit=favouring([vision_models.IMAGE], -10))
    shown, server = prompts(tmp_path, load_tokenizer(model)), Vllm(tmp_path)
    said = [{"role": "user", "content": "Is <image> like <image>?", "images": shown[2].images}]

    async def main():
        local, engine, chat = load_engine(model), await attach(server, model), await attach(server, model, api="chat")
        async with running(local.run()), running(engine.run()), running(chat.run()):
            print("largest difference:", difference := await largest_difference(engine, local, shown, candidates=0))
            assert difference < 1e-4
            request, decode = Request(shown[2], 10, 0.0, opening=said), load_tokenizer(model).inner.decode
            ours, theirs = await chat.generate(request), await local.generate(request)
            assert decode(ours.tokens, skip_special_tokens=True) == decode(theirs.tokens, skip_special_tokens=True)

    with server:
        server.start(model, "--enable-scale-out")
        asyncio.run(main())


def test_a_run_chooses_the_servers_top_k_and_learns_from_it(vllm, models, tokens_only, tmp_path):
    overrides = [*teacher(vllm, tokens_only), "strategy=auto", "training.updates=24", "training.teacher_warmup=2"]
    mopd("run", write_config(tmp_path, models), *overrides, "training.learning_rate=2e-3", seconds=1200)
    manifest, rows = read_json(tmp_path / "run/manifest.json"), read_lines(tmp_path / "run/metrics.jsonl")
    objective = {"type": "topk_kl", "direction": "forward", "top_k": 16}
    assert manifest["config"]["objective"].items() >= objective.items()
    assert manifest["served_models"] == {"left": "teacher"}
    first, last = (np.mean([row["loss"] for row in part]) for part in (rows[2:5], rows[-3:]))
    print(f"The forward KL fell from {first:.3f} to {last:.3f}.")
    assert last < 0.7 * first
    files = (file for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert not [file for file in files if KEY.encode() in file.read_bytes()]


def test_a_run_stops_when_the_server_comes_back_with_other_weights(vllm, models, tokens_only, tmp_path):
    """It is the last test, since it leaves the server with another model."""
    overrides = [*teacher(vllm, tokens_only), FORWARD, "training.updates=100000", "training.eval_every=0"]
    timeouts = "timeouts={reconnect: 900, teacher: 900, batch: 1200}"
    with launched(write_config(tmp_path, models), *overrides, timeouts) as run:
        run.wait_for_update(2, seconds=600)
        vllm.close()
        vllm.start(models["right"])
        status, errors = run.finish(300)
    assert status == 1 and f"from {models['left']}, and now serves it from {models['right']}" in " ".join(
        errors.split()
    )
