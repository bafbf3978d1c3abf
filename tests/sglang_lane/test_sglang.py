"""The sglang engine against real SGLang servers on a CPU. `make test-sglang` installs SGLang and runs these."""

import asyncio
import json
import time
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers
from safetensors.torch import load_file
from structlog.testing import capture_logs

from episodes import games, tool_calling
from launching import launched, read_json, read_lines, write_config
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder
from mopd.base.system import kill_family
from mopd.config import LoraConfig, ModelConfig, OpenaiEngineConfig, SglangEngineConfig, TimeoutsConfig
from mopd.config.start import Start
from mopd.engines import Query, Request, Served, create_engine
from mopd.engines.openai import engine as openai_engine
from mopd.engines.sglang import engine as sglang_engine
from mopd.engines.sglang import liveness, replies
from mopd.engines.sglang.liveness import Allowance, find_hang
from mopd.engines.sglang.server import port_of
from mopd.evaluation.offline import score_model
from mopd.models import lora
from mopd.prepare.merged_start import write_merge
from mopd.reports.comparing import runs, testing
from mopd.samples.prompt import Prompt
from mopd.v1.buffer_pb2 import Weights
from mopd.weights.groups import Group
from mopd.weights.route import UnavailableError
from mopd.weights.tensors import save_weights
from mopd_rollout.student import Student
from mopd_trainer.learning import versions
from mopd_trainer.records.metrics import describe_update
from rig import rig, running
from scorers.merged_stops import assert_engine_merges
from servers import serving
from sglang_lane.serving import COMMAND
from support import (
    EOS,
    WORDS,
    fixed_logits,
    free_port,
    ids,
    load_engine,
    load_tokenizer,
    make_config,
    merged_by_peft,
    reference_logprobs,
    write_adapter,
    write_model,
)
from weights import ends

TIMEOUTS = TimeoutsConfig(engine=60, reconnect=1, startup=400)
SHAPE = {"hidden_size": 64, "max_position_embeddings": 1024}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module", autouse=True)
def environment():
    assert Path(COMMAND[0]).exists(), "SGLang is not installed; run `make test-sglang`"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEAM_KEY", "a-test-key")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / name, seed, **SHAPE) for seed, name in enumerate(["student", "left", "right"])}


@pytest.fixture(scope="module")
def url(models, environment, tmp_path_factory):
    """A team's server, which the tests attach to."""
    port, log = free_port(), tmp_path_factory.mktemp("sglang") / "server.log"
    flags = f"--host 127.0.0.1 --port {port} --admin-api-key a-test-key"
    flags += " --enable-lora --max-lora-rank 8 --lora-target-modules all"
    command, url = [*COMMAND, "--model-path", models["student"], *flags.split()], f"http://127.0.0.1:{port}"
    with serving(command, f"{url}/ready", log):
        yield url


@pytest.fixture
def one_model(url):
    """Unloads the adapters that other tests have left, which the OpenAI route lists as models of their own."""
    headers = {"Authorization": "Bearer a-test-key", "Content-Type": "application/json"}
    with urllib.request.urlopen(f"{url}/v1/models", timeout=60) as reply:
        _, *adapters = json.load(reply)["data"]
    for adapter in adapters:
        body = json.dumps({"lora_name": adapter["id"]}).encode()
        urllib.request.urlopen(urllib.request.Request(f"{url}/unload_lora_adapter", body, headers), timeout=60).close()


def whole(path):
    return {"model.safetensors": load_engine(path).model.module.state_dict()}


def version_of(path, folder):
    folder.mkdir(exist_ok=True)
    save_weights(whole(path), folder)
    return folder


@asynccontextmanager
async def attached(url, path, scratch, tokenizer=None, **served):
    """An engine on the shared server, which is first given this model's weights as version 0."""
    config, source = SglangEngineConfig(url=url, admin_key_env="TEAM_KEY"), ModelConfig(model=path)
    engine = await create_engine(config, Served(source, tokenizer or load_tokenizer(path)), TIMEOUTS)
    await engine.load(version_of(path, scratch / "initial"), 0)
    if served:
        await engine.server.close()
        engine = await create_engine(config, Served(source, load_tokenizer(path), **served), TIMEOUTS)
    async with running(engine.run()):
        await asyncio.sleep(0)
        yield engine


def routed(tmp_path, models, route, *overrides):
    settings = [f"training.address=127.0.0.1:{free_port()}", "timeouts.engine=20"]
    return make_config(
        tmp_path, models, *settings, f"rollout={{weights: {route}, engine: {{type: sglang}}}}", *overrides
    )


def numbered(version):
    return Weights(incarnation=1, version=version)


def chosen(path, prompt, tokens):
    return reference_logprobs(path, prompt, tokens)[np.arange(len(tokens)), tokens]


def test_several_stop_tokens_count_as_one_action(url, models, tmp_path):
    async def main():
        async with attached(url, models["student"], tmp_path) as engine:
            await assert_engine_merges(engine, models["student"])

    asyncio.run(main())


def never_stop(model):
    model.lm_head.weight[EOS] = 0
    model.lm_head.weight *= 4


def test_generation_and_scores_equal_the_torch_engines(url, models, tmp_path, monkeypatch):
    monkeypatch.setattr(sglang_engine, "PIECE_TOKENS", 4)
    shapes = [(1, 9), (3, 1), (17, 4), (6, 14)]
    requests = [
        Request(Prompt(ids(p, p)), t, temperature, candidates=5) for p, t in shapes for temperature in (0.0, 1.0)
    ]

    async def main():
        local = load_engine(models["student"])
        async with attached(url, models["student"], tmp_path) as engine, running(local.run()):
            for request, answer in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
                query = Query(request.prompt, answer.tokens, answer.candidates)
                expected = await local.score(query)
                for actual in [
                    (answer.logprobs, answer.candidate_logprobs, answer.candidates),
                    await engine.score(query),
                ]:
                    for ours, theirs in zip(actual, expected, strict=True):
                        np.testing.assert_allclose(ours, theirs, atol=1e-4)
                bare = await engine.score(Query(request.prompt, answer.tokens, answer.candidates[:, :0]))
                np.testing.assert_allclose(bare[0], expected[0], atol=1e-4)
                ranking = Query(request.prompt, answer.tokens, answer.candidates[:, :0], top_k=5)
                for ours, theirs in zip(await engine.score(ranking), await local.score(ranking), strict=True):
                    np.testing.assert_allclose(ours, theirs, atol=1e-4)
                if request.temperature == 0:
                    greedy = await local.generate(request)
                    assert (answer.tokens.tolist(), answer.truncated) == (greedy.tokens.tolist(), greedy.truncated)
                    assert answer.candidates.tolist() == greedy.candidates.tolist()

    asyncio.run(main())


def test_temperature_stops_and_ids_that_the_tokenizer_lacks(url, tmp_path, monkeypatch):
    monkeypatch.setattr(sglang_engine, "PIECE_TOKENS", 2)
    seven = WORDS.index("7")
    path = write_model(
        tmp_path / "model",
        words=WORDS[:99],
        vocab_size=100,
        edit=fixed_logits({99: 30, seven: 2, EOS: 0}, rest=-100),
        **SHAPE,
    )

    async def main():
        async with attached(url, path, tmp_path) as engine:
            sampled = await asyncio.gather(
                *(engine.generate(Request(Prompt(ids(2)), 30, 0.5, candidates=128)) for _ in range(12))
            )
            return sampled, await engine.generate(Request(Prompt(ids(2)), 30, 0.0, stop=("7 7 7",)))

    sampled, stopped = asyncio.run(main())
    assert {round(float(p), 4) for a in sampled for p in a.logprobs[a.tokens == seven]} == {-0.0181}
    assert all(99 not in a.tokens and 99 not in a.candidates for a in sampled)
    assert all(EOS not in a.tokens[:-1] and a.truncated == (a.tokens[-1] != EOS) for a in sampled)
    assert (stopped.tokens.tolist(), stopped.truncated) == ([seven] * 3, False)


def test_long_tables_of_scores_come_in_the_forms_that_are_quick_to_read(url, models, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "table", lambda rows: pytest.fail("the scores came as a list for each token"))

    async def main():
        async with attached(url, models["left"], tmp_path) as engine:
            answer = await engine.generate(Request(Prompt(ids(4)), 6, candidates=3))
            query = Query(Prompt(ids(4)), answer.tokens, answer.candidates)
            ranked = await engine.score(Query(Prompt(ids(4)), answer.tokens, answer.candidates[:, :0], top_k=3))
            return answer, (await engine.score(query))[1], ranked[1]

    answer, scored, ranked = asyncio.run(main())
    np.testing.assert_allclose([scored, ranked], [answer.candidate_logprobs] * 2, atol=1e-4)


def test_top_k_and_top_p_narrow_what_is_drawn(url, tmp_path):
    path = write_model(tmp_path / "model", edit=fixed_logits({10: 0.2, 11: 0.1, 12: 0}, rest=-50), **SHAPE)

    async def drawn():
        async with attached(url, path, tmp_path) as engine:
            limits = [{}, {"top_k": 2}, {"top_p": 0.1}]
            return [set((await engine.generate(Request(Prompt(ids(3)), 60, **limit))).tokens) for limit in limits]

    assert asyncio.run(drawn()) == [{10, 11, 12}, {10, 11}, {10}]


def test_what_would_kill_or_corrupt_the_server_is_refused_and_it_lives(url, models, tmp_path):
    async def main():
        async with attached(url, models["student"], tmp_path) as engine:
            for call, message in [
                (engine.generate(Request(Prompt(np.array([5, 100])), 1)), "token id 100"),
                (engine.generate(Request(Prompt(ids(1023)), 1)), "context"),
                (engine.score(Query(Prompt(ids(2)), np.array([7000]), np.array([[4]]))), "token id 7000"),
                (engine.score(Query(Prompt(ids(2)), ids(1), np.array([[-1]]))), "token id -1"),
            ]:
                with pytest.raises(ValueError, match=message):
                    await call
            partial = version_of(models["left"], tmp_path / "partial")
            (partial / "model.safetensors").write_bytes(b"")
            with pytest.raises(UnavailableError):
                await engine.load(partial, 1)
            # Both at the very end of the context.
            answer = await engine.generate(Request(Prompt(ids(engine.context - 2)), 50))
            await engine.score(Query(Prompt(ids(engine.context - 2)), answer.tokens, answer.tokens[:, None]))
            return answer

    assert set(asyncio.run(main()).versions) == {0}


def test_a_wrong_key_or_another_tokenizer_is_named(url, models, tmp_path, monkeypatch):
    async def attach(path):
        async with attached(url, path, tmp_path):
            pass

    with pytest.raises(InputError, match=r"id 4 is '0' to SGLang .* and '95'"):
        asyncio.run(attach(write_model(tmp_path / "other", words=[*WORDS[:4], *WORDS[:3:-1]], **SHAPE)))
    monkeypatch.setenv("TEAM_KEY", "wrong")
    with pytest.raises(InputError, match=r"engine\.admin_key_env"):
        asyncio.run(attach(models["student"]))


@pytest.mark.parametrize("route", ["disk", "delta", "broadcast", "lora"])
def test_the_sampler_agrees_with_the_trainer_after_each_of_three_updates(url, models, tmp_path, monkeypatch, route):
    monkeypatch.setattr(versions, "BUCKET_BYTES", 50_000)
    overrides = [
        f"rollout.engine={{type: sglang, url: '{url}', admin_key_env: TEAM_KEY}}",
        *["student.lora.rank=8"] * (route == "lora"),
    ]
    config = routed(tmp_path, models, "disk" if route == "lora" else route, *overrides)

    async def main():
        async with (
            attached(url, models["student"], tmp_path),
            rig(config) as system,
            ends.served_sender(config) as sender,
        ):
            receiver, routes = ends.receiver(config, system.engine), []
            for update in range(1, 5):
                # The prompts repeat, so a cache that outlived its weights would show.
                if route == "lora":
                    row, _ = await system.update()
                else:
                    groups, system.version = await system.sample(), update
                    row = describe_update(update, groups, system.learner.step(update, groups))
                    await sender.send(update, system.learner.student.snapshot())
                    routes.append(await receiver.receive(numbered(update)))
                assert row["logprob_mismatch"] < 1e-4
                assert row["max_lag"] == row["mean_lag"] == 0
                assert row["grad_norm"] > 0.01
            receiver.close()
            assert route == "lora" or routes[1:] == [route] * 3

    asyncio.run(main())


@pytest.mark.parametrize("how", ["in flight", "drained", "aborted", "lora"])
def test_a_response_that_spans_an_update_carries_the_right_versions(url, tmp_path, how):
    old, new = (write_model(tmp_path / str(seed), seed, edit=never_stop, **SHAPE) for seed in (0, 1))
    folder, served = version_of(new, tmp_path / "version"), {}
    if how == "lora":
        folder, served = Path(write_adapter(tmp_path / "adapter", old, 0)), {"lora": LoraConfig(rank=8)}
        merged_by_peft(transformers.AutoModelForCausalLM.from_pretrained(old), folder).save_pretrained(new)
        save_weights({}, folder)
        write_adapter(tmp_path / "first", old, 0)

    async def main():
        async with attached(url, old, tmp_path, **served) as engine:
            if how == "lora":
                zeros = {name: tensor * 0 for name, tensor in load_file(folder / lora.FILE).items()}
                save_weights({lora.FILE: zeros}, tmp_path / "first")
                await engine.load(tmp_path / "first", 0)
            await engine.generate(Request(Prompt(ids(4)), 2))
            answer = asyncio.create_task(engine.generate(Request(Prompt(ids(4)), 500, 0.0)))
            await asyncio.sleep(0.3)
            if how == "aborted":
                await engine.server.control("/abort_request", abort_all=True)
                await asyncio.sleep(0.2)
            await engine.load(folder, 7, drain=how == "drained")
            return await answer

    answer = asyncio.run(main())
    assert len(answer.tokens) == 500
    assert answer.versions.tolist() == sorted(answer.versions)
    assert set(answer.versions) == ({0} if how == "drained" else {0, 7})
    before, after = (chosen(path, ids(4), answer.tokens) for path in (old, new))
    np.testing.assert_allclose(answer.logprobs, np.where(answer.versions == 0, before, after), atol=1e-3)


def test_teachers_may_be_adapters_on_one_server(url, models, tmp_path):
    base, query = models["student"], (ids(5), ids(6, 1), ids(12).reshape(6, 2))
    adapters = {name: write_adapter(tmp_path / name, base, seed) for seed, name in enumerate(["left", "right"])}

    async def main():
        async with attached(url, base, tmp_path, adapters=adapters) as engine:
            return await asyncio.gather(
                *(engine.score(Query(Prompt(query[0]), *query[1:], adapter=name)) for name in adapters)
            )

    for adapter, (scores, *_) in zip(adapters.values(), asyncio.run(main()), strict=True):
        merged_by_peft(transformers.AutoModelForCausalLM.from_pretrained(base), adapter).save_pretrained(
            tmp_path / "merged"
        )
        np.testing.assert_allclose(scores, chosen(tmp_path / "merged", *query[:2]), atol=1e-4)


def test_after_a_broadcast_fails_halfway_nothing_is_sampled_until_the_volume_is_loaded(
    url, models, tmp_path, monkeypatch
):
    tensors = list(load_engine(models["left"]).model.module.state_dict().items())
    snapshot, send = {"1.safetensors": dict(tensors[:9]), "2.safetensors": dict(tensors[9:])}, Group.send
    config = routed(tmp_path, models, "broadcast")

    def cut_off(group, index, staging):
        if index == 1:
            raise RuntimeError("the link went down")
        send(group, index, staging)

    async def main():
        async with attached(url, models["student"], tmp_path) as engine, ends.served_sender(config) as sender:
            receiver = ends.receiver(config, engine)
            await sender.send(0, whole(models["student"]))
            await receiver.receive(numbered(0))
            await sender.send(1, snapshot)
            (folder := RunFolder(config.output).version(1, 1)).mkdir()  # The volume does not show it whole yet.
            with monkeypatch.context() as patch, pytest.raises(UnavailableError):
                patch.setattr(Group, "send", cut_off)
                await receiver.receive(numbered(1))
            waiting = asyncio.create_task(engine.generate(Request(Prompt(ids(4)), 5)))
            assert not (await asyncio.wait([waiting], timeout=1))[0]
            folder.rmdir()
            await sender.send(1, whole(models["right"]))
            assert await receiver.receive(numbered(1)) == "disk"
            from_disk = await waiting
            await sender.send(2, snapshot)
            assert await receiver.receive(numbered(2)) == "broadcast"
            return from_disk, await engine.generate(Request(Prompt(ids(4)), 5))

    for version, (name, answer) in enumerate(zip(["right", "left"], asyncio.run(main()), strict=True), 1):
        assert set(answer.versions) == {version}
        np.testing.assert_allclose(answer.logprobs, chosen(models[name], ids(4), answer.tokens), atol=1e-4)


def test_a_server_that_dies_during_a_broadcast_ends_its_replica_and_no_other(url, models, tmp_path, monkeypatch):
    path, config, send = models["student"], routed(tmp_path, models, "broadcast"), Group.send

    async def main():
        with capture_logs() as events:
            served = Served(ModelConfig(model=path), load_tokenizer(path))
            doomed = await create_engine(SglangEngineConfig(command=COMMAND), served, TIMEOUTS)
        [pid] = [event["pid"] for event in events if event["event"] == "sglang_started"]
        assert "a-test-key" not in json.dumps(events) + Path(f"/proc/{pid}/cmdline").read_text()
        async with attached(url, path, tmp_path) as healthy, ends.served_sender(config) as sender:
            receiver, other = ends.receiver(config, healthy), ends.receiver(config, doomed, "doomed")
            await sender.send(0, whole(path))
            await asyncio.gather(receiver.receive(numbered(0)), other.receive(numbered(0)))
            await sender.send(1, whole(models["left"]))
            with monkeypatch.context() as patch, pytest.raises(RunError):
                patch.setattr(Group, "send", lambda *given: (kill_family(pid), send(*given)))
                await other.receive(numbered(1))
            with pytest.raises(RunError, match="SGLang exited with status -9"):
                await doomed.run()
            assert await receiver.receive(numbered(1)) == "broadcast"
            return await healthy.generate(Request(Prompt(ids(4)), 5))

    answer = asyncio.run(main())
    np.testing.assert_allclose(answer.logprobs, chosen(models["left"], ids(4), answer.tokens), atol=1e-4)


def process_of(url, part):
    """The shared server's HTTP process, or one of its workers."""
    (server,) = (child for child in psutil.Process().children() if str(port_of(url)) in child.cmdline())
    return server if part == "http" else next(c for c in server.children() if f"sglang::{part}" in c.cmdline()[0])


@pytest.mark.parametrize(
    ("part", "paused"), [("http", False), ("scheduler", False), ("detokenizer", False), ("scheduler", True)]
)
def test_a_server_with_a_stopped_process_is_found_to_hang(url, models, tmp_path, monkeypatch, part, paused):
    monkeypatch.setattr(liveness, "POLL_SECONDS", 0.2)
    process, short, long = process_of(url, part), Allowance(2, "short"), Allowance(60, "long")

    async def main():
        async with attached(url, models["student"], tmp_path) as engine:
            if paused:
                await engine.server.control("/pause_generation", mode="retract")
            await engine.server.get("/server_info")  # Nothing earlier is still on its way.
            process.suspend()
            try:
                return await find_hang(port_of(url), "", *((long, short) if paused else (short, long)))
            finally:
                process.resume()
                await engine.server.control("/continue_generation")

    fault = "was paused, and gave no answer" if paused else "generated no token"
    assert asyncio.run(main()) == f"SGLang {fault} for 2 s (timeouts.short)"


def test_a_server_that_is_idle_or_loads_weights_or_has_a_long_queue_does_not_hang(url, models, tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "POLL_SECONDS", 0.2)
    scheduler, step = process_of(url, "scheduler"), Allowance(5, "engine")

    def look():
        return asyncio.create_task(find_hang(port_of(url), "", step, Allowance(60, "startup")))

    async def main():
        async with attached(url, models["student"], tmp_path) as engine:
            assert await look() is None
            await engine.server.control("/pause_generation", mode="retract")
            scheduler.suspend()  # It answers nothing while it reads a large model.
            try:
                assert not (await asyncio.wait([looking := look()], timeout=step.seconds + 1))[0]
            finally:
                scheduler.resume()
            assert await looking is None  # It is still paused.
            await engine.server.control("/continue_generation")
            # Each pass takes a second, so the request takes far longer than the allowance.
            await engine.server.control("/slow_down", forward_sleep_time=1)
            body = {"input_ids": ids(900).tolist(), "sampling_params": {"max_new_tokens": 100, "ignore_eos": True}}
            answer, start = asyncio.create_task(engine.server.post("/generate", body)), time.monotonic()
            try:
                while time.monotonic() < start + step.seconds + 2:
                    assert await look() is None
                assert not answer.done()
            finally:
                await engine.server.control("/slow_down", forward_sleep_time=None)
            await answer

    asyncio.run(main())


def test_a_server_that_cannot_start_is_reported_with_its_last_words(models):
    served = Served(ModelConfig(model=models["student"]), load_tokenizer(models["student"]))
    with pytest.raises(RunError, match=r"SGLang exited with status 2: .*--no-such-flag"):
        asyncio.run(create_engine(SglangEngineConfig(command=COMMAND, flags=["--no-such-flag"]), served, TIMEOUTS))


def test_episodes_of_several_turns_are_sampled_and_scored_exactly(url, models, tmp_path):
    (tmp_path / "games.py").write_text(games.ENVIRONMENTS)
    engines = [
        f"{role}.engine={{type: sglang, url: '{url}', admin_key_env: TEAM_KEY}}"
        for role in ("rollout", "teachers.left")
    ]
    own_teacher = {**models, "left": models["student"]}  # One server is both.
    config = games.configure(tmp_path, own_teacher, f"{tmp_path}/games.py:Three", *engines)

    async def main():
        async with attached(url, models["student"], tmp_path), rig(config) as system:
            return await system.update()

    row, samples = asyncio.run(main())
    assert row["domains"]["a"]["metrics"] == {"turns": 3}
    assert row["logprob_mismatch"] < 1e-4
    for sample in samples:
        assert sample.active_tokens < len(sample.response)
        scores = sample.teacher_candidate_logprobs, sample.candidate_logprobs
        np.testing.assert_allclose(*(values[sample.mask] for values in scores), atol=1e-4)


def test_episodes_with_tools_are_sampled_exactly(tmp_path):
    model = tool_calling.write_caller(tmp_path / "caller", **SHAPE)  # The shared server has another tokenizer.
    engine = f"rollout.engine={{type: sglang, command: {json.dumps(COMMAND)}}}"
    config = tool_calling.configure(tmp_path, model, engine, tools=["add"])

    async def main():
        async with rig(config) as system:
            return await system.update()

    tool_calling.assert_exact_tool_episodes(*asyncio.run(main()), model, model)


def test_eval_answers_in_a_server_of_its_own_as_the_torch_engine_does_and_stops_it(models, tmp_path):
    sft = ["objective.type=sft", "evaluation.max_prompts=3"]
    expected = score_model(make_config(tmp_path, models, *sft), models["student"], "eval", statistics=True)
    config = make_config(tmp_path, models, *sft, f"rollout.engine={{type: sglang, command: {json.dumps(COMMAND)}}}")
    with capture_logs() as events:
        scores = score_model(config, models["student"], "eval", statistics=True)
    [pid] = [event["pid"] for event in events if event["event"] == "sglang_started"]
    assert not psutil.pid_exists(pid)
    for domain, figures in expected.items():
        for key in ("score", "response_tokens", "truncated", "loss"):
            assert scores[domain][key] == pytest.approx(figures[key], abs=1e-3)


@pytest.mark.usefixtures("one_model")
def test_the_openai_route_scores_and_answers_as_the_torch_engine_does(url, models, tmp_path, monkeypatch):
    monkeypatch.setattr(openai_engine, "PIECE_TOKENS", 4)
    path, settings, last = models["left"], OpenaiEngineConfig(url=f"{url}/v1"), len(WORDS) - 1
    responses = [ids(1), ids(14, 1), np.array([last, 3, 20, EOS], np.int32)]
    queries = [
        Query(Prompt(ids(length, length)), response, np.zeros((len(response), 0), np.int32), stop_action=stops)
        for length, response in zip((1, 17, 6), responses, strict=True)
        for stops in ((), (EOS, 3, last))
    ]
    other = write_model(tmp_path / "other", words=[*WORDS[:4], *WORDS[:3:-1]], **SHAPE)

    async def main():
        local = load_engine(path)
        async with attached(url, path, tmp_path), running(local.run()):
            with pytest.raises(InputError, match=r"id 5 is '1' to the server at .* and '94'"):
                await create_engine(settings, Served(ModelConfig(model=other), load_tokenizer(other)), TIMEOUTS)
            engine = await create_engine(settings, Served(ModelConfig(model=path), load_tokenizer(path)), TIMEOUTS)
            async with running(engine.run()):
                queries.append(Query(Prompt(ids(engine.context - 2)), ids(2), np.zeros((2, 0), np.int32)))
                for query, (scores, *_) in zip(queries, await asyncio.gather(*map(engine.score, queries)), strict=True):
                    np.testing.assert_allclose(scores, (await local.score(query))[0], atol=1e-4)
                written = (await local.generate(Request(Prompt(ids(5)), 10, 0.0))).tokens
                for stop in ((), (f"{WORDS[written[3]]} {WORDS[written[4]]}",)):
                    request = Request(Prompt(ids(5)), 10, 0.0, stop=stop)
                    ours, theirs = await engine.generate(request), await local.generate(request)
                    assert (ours.tokens.tolist(), ours.truncated) == (theirs.tokens.tolist(), theirs.truncated)
                    np.testing.assert_allclose(ours.logprobs, chosen(path, ids(5), ours.tokens), atol=1e-4)
                narrowed = await engine.generate(Request(Prompt(ids(5)), 10, 0.7, top_k=1))
                assert narrowed.tokens.tolist() == written.tolist()

    asyncio.run(main())


@pytest.mark.parametrize("vocabulary", ["student", "own"])
@pytest.mark.usefixtures("one_model")
def test_samples_get_the_same_scores_at_the_openai_route_as_from_torch(url, models, tmp_path, vocabulary):
    overrides = ["domains.b.teacher=left", "objective.type=advantage", f"teachers.left.vocabulary={vocabulary}"]

    async def scores(*engine):
        async with rig(make_config(tmp_path, models, *overrides, *engine)) as system:
            return np.concatenate([sample.teacher_logprobs for (sample,) in await system.sample()])

    async def main():
        async with attached(url, models["left"], tmp_path):
            return await scores(f"teachers.left.engine={{type: openai, url: '{url}/v1'}}"), await scores()

    np.testing.assert_allclose(*asyncio.run(main()), atol=1e-4)


@pytest.mark.usefixtures("one_model")
def test_tool_episodes_are_distilled_from_a_served_teacher_with_another_tokenizer(url, tmp_path):
    student = tool_calling.write_caller(tmp_path / "caller")
    teacher = write_model(tmp_path / "teacher", 1, template=tool_calling.SHORT_TEMPLATE, **SHAPE)
    overrides = ["objective.type=advantage", f"teachers.a.model={teacher}", "teachers.a.vocabulary=own"]

    async def update(*engine):
        async with rig(tool_calling.configure(tmp_path, student, *overrides, *engine, tools=["add"])) as system:
            return await system.update()

    async def main():
        async with attached(url, teacher, tmp_path):
            return await update(f"teachers.a.engine={{type: openai, url: '{url}/v1'}}"), await update()

    (row, served), (expected, local) = asyncio.run(main())
    assert row["domains"]["a"]["metrics"]["tool_calls"] > 0 and row["aligned"] > 0
    assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3) and row["grad_norm"] > 0
    for ours, theirs in zip(served, local, strict=True):
        np.testing.assert_allclose(ours.teacher_logprobs, theirs.teacher_logprobs, atol=1e-4)


@pytest.mark.usefixtures("one_model")
def test_a_run_learns_from_a_teacher_at_the_openai_route_whose_weights_it_lacks(url, models, tmp_path, monkeypatch):
    # It likes many tokens, so that most samples carry a signal. Its greedy answer solves the puzzles.
    logits = dict.fromkeys(range(4, 44), 6) | {WORDS.index("7"): 6.5}
    teacher = write_model(tmp_path / "teacher", edit=fixed_logits(logits), **SHAPE)

    async def serve_teacher():
        async with attached(url, teacher, tmp_path):
            pass

    asyncio.run(serve_teacher())
    (Path(teacher) / "model.safetensors").unlink()
    monkeypatch.setenv("TEACHER_KEY", "a-key-of-the-run")
    overrides = [
        f"teachers.left={{model: {teacher}, engine: {{type: openai, url: '{url}/v1', api_key_env: TEACHER_KEY}}}}",
        "domains.b.teacher=left",
        f"domains.a.test={tmp_path}/a-dev.jsonl",
        "objective.type=advantage",
        "sampling={max_tokens: 8, temperature: 0.8}",
        "evaluation.max_tokens=1",
        "domains.a.samples_per_update=16",
        "training.updates=16",
        "training.max_lag=0",
    ]
    with launched(write_config(tmp_path, models), *overrides) as run:
        run.wait_for_update(1, seconds=600)
        status, errors = run.finish(400)
    assert status == 0, errors
    rows, summary = read_lines(run.output / "metrics.jsonl"), read_json(run.output / "summary.json")
    assert np.mean([row["reverse_kl"] for row in rows[-3:]]) < 0.5 * np.mean([row["reverse_kl"] for row in rows[:3]])
    assert summary["ledger"] == {"issued": 320, "trained": 320, "pending": 0, "dropped": {}}
    assert summary["eval"]["a"]["teacher"] == 1
    assert testing.Tester().scores(runs.Run.read(run.output))[1]["a"]["teacher"] == [1] * 6
    assert not [file for file in run.output.rglob("*") if file.is_file() and b"a-key-of-the-run" in file.read_bytes()]


@pytest.mark.parametrize("adapter", ["null", "{rank: 8}"], ids=["full", "adapter"])
def test_a_running_server_tries_a_merge_and_then_trains_from_it(url, models, tmp_path, adapter):
    """As in a pod, the server was started on the base, and holds whichever weights it was given last."""
    engine = f"rollout.engine={{type: sglang, url: '{url}', admin_key_env: TEAM_KEY}}"
    tasks = [f"domains.{name}.task=null" for name in "ab"]
    overrides = ["student.merge={}", f"student.lora={adapter}", "strategy=auto", "sampling.max_tokens=1", *tasks]
    with launched(write_config(tmp_path, models), engine, *overrides, "training={updates: 2, max_lag: 0}") as run:
        run.wait_for_update(1, seconds=600)
        status, errors = run.finish(400)
    assert status == 0, errors
    manifest = read_json(run.output / "manifest.json")
    expected = write_merge(make_config(tmp_path, models, *overrides), tmp_path / "merge")["trials"]
    assert [t["merit"] for t in manifest["merge"]["trials"]] == pytest.approx([t["merit"] for t in expected], abs=1e-3)
    assert manifest["choices"]["measured"]["answers"]["a"]["student_coverage"][-1] == pytest.approx(1, abs=1e-3)
    assert read_lines(run.output / "metrics.jsonl")[-1]["logprob_mismatch"] < 1e-3


def test_an_adapter_does_not_start_on_the_weights_that_an_earlier_run_left(url, models, tmp_path):
    config, source = SglangEngineConfig(url=url, admin_key_env="TEAM_KEY"), ModelConfig(model=models["student"])
    served = Served(source, load_tokenizer(source.model), LoraConfig(rank=8))

    async def main():
        async with attached(url, models["left"], tmp_path):
            pass
        student = Student(
            config, served, lambda s: create_engine(config, s, TIMEOUTS), RunFolder(tmp_path), lambda: source
        )
        await student.start()
        try:
            await student.begin(Start())
            return await student.engine.score(Query(Prompt(ids(5)), ids(4), np.zeros((4, 0), np.int32)))
        finally:
            await student.stop()

    np.testing.assert_allclose(asyncio.run(main())[0], chosen(source.model, ids(5), ids(4)), atol=1e-3)


def test_a_whole_run_with_sglang_as_rollout_and_as_teachers(url, models, tmp_path):
    teacher = write_model(tmp_path / "teacher", edit=fixed_logits({9: 4}), **SHAPE)

    async def serve_teacher():
        async with attached(url, teacher, tmp_path):
            pass

    asyncio.run(serve_teacher())
    own = f"{{type: sglang, command: {json.dumps(COMMAND)}}}"
    overrides = [
        f"rollout={{weights: broadcast, engine: {own}}}",
        f"teachers.left={{model: {teacher}, engine: {own}}}",
        f"teachers.right={{model: {teacher}, engine: {{type: sglang, url: '{url}', admin_key_env: TEAM_KEY}}}}",
        "training.updates=16",
        "training.max_lag=1",
    ]
    with launched(write_config(tmp_path, models), *overrides) as run:
        run.wait_for_update(1, seconds=600)
        status, errors = run.finish(400)
    assert status == 0, errors
    rows, summary = read_lines(run.output / "metrics.jsonl"), read_json(run.output / "summary.json")
    assert rows[0]["logprob_mismatch"] < 1e-4
    assert np.mean([row["reverse_kl"] for row in rows[-3:]]) < 0.5 * np.mean([row["reverse_kl"] for row in rows[:3]])
    assert summary["ledger"] == {"issued": 192, "trained": 192, "pending": 0, "dropped": {}}
    routes = [
        event["route"] for event in read_lines(run.output / "logs/rollout-0.log") if event["event"] == "weights_loaded"
    ]
    assert routes[0] == "disk"
    assert routes.count("broadcast") > len(routes) / 2


@pytest.mark.slow
def test_a_run_restarts_a_teacher_whose_sglang_stops_generating(models, tmp_path):
    (tmp_path / "reward.py").write_text(
        "import pathlib, time\n\n"
        "def paced(response, row):\n"
        "    time.sleep(0 if pathlib.Path(__file__).with_name('hurry').exists() else 2)\n"
        "    return 0\n"
    )
    # SGLang's own watchdog, which sees some hangs of its scheduler, is kept out of the way.
    engine = {"type": "sglang", "command": COMMAND, "admin_key_env": "TEAM_KEY", "flags": ["--watchdog-timeout", 3600]}
    overrides = [
        f"teachers.left={{model: {models['left']}, engine: {json.dumps(engine)}}}",
        "domains.b.teacher=left",
        f"domains.a.task={tmp_path}/reward.py:paced",
        "domains.a.grade_training=true",
        "training.updates=12",
        "training.max_lag=0",
        "timeouts.teacher=30",
    ]
    with launched(write_config(tmp_path, models), *overrides) as run:
        run.wait_for_update(1, seconds=600)
        # Not by SIGSTOP, since the launcher restarts a service with a stopped process without asking it anything.
        route = run.event("teacher-left", "sglang_started")["url"] + "/slow_down"
        headers = {"Authorization": "Bearer a-test-key", "Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(route, b'{"forward_sleep_time": 3600}', headers), timeout=60
        ).close()
        (tmp_path / "hurry").touch()
        status, errors = run.finish(600)
    assert status == 0, errors
    assert errors.count("SGLang generated no token for 30 s (timeouts.teacher). Restarting it") == 1, errors
    assert read_json(run.output / "summary.json")["ledger"] == {
        "issued": 144,
        "trained": 144,
        "pending": 0,
        "dropped": {},
    }
