"""A real SGLang server releases and resumes its memory. Its launcher for CPUs spoils what a GPU would unmap."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

from gpu_lane.turns import QUERY, check_turns
from launching import mopd, read_json, read_lines, write_config
from mopd.base.errors import RunError
from mopd.base.run_folder import seal
from mopd.config import LoraConfig, ModelConfig, SglangEngineConfig, TimeoutsConfig
from mopd.engines import Request, Served, create_engine, running
from mopd.engines.sglang import liveness
from mopd.engines.sglang.liveness import Allowance, find_hang
from mopd.engines.sglang.server import port_of
from sglang_lane.serving import COMMAND
from support import load_tokenizer, reference_logprobs, write_adapter, write_model

SHAPE = {"hidden_size": 64, "max_position_embeddings": 1024}

pytestmark = [pytest.mark.timeout(1200), pytest.mark.slow]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / name, seed, **SHAPE) for seed, name in enumerate(["student", "left", "right"])}


def test_a_server_keeps_its_weights_and_its_adapter_and_is_not_taken_to_hang(models, tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "POLL_SECONDS", 0.2)
    path, adapter = models["student"], write_adapter(tmp_path / "adapter", models["student"], 0)
    served = Served(ModelConfig(model=path), load_tokenizer(path), LoraConfig(rank=8), takes_turns=True)

    async def scenario(engine):
        server = engine.server

        async def readable():
            """It stands for the memory in use: the launcher fills released tensors with NaN, which JSON has as null."""
            asked = {"name": "model.norm.weight", "truncate_size": 1}
            return None not in await server._call("POST", "/get_weights_by_name", asked, server._admin_key)

        async def assert_scores_as(model):
            await check_turns(engine, 1, readable)
            expected = reference_logprobs(model, QUERY.prompt.ids, QUERY.response)[np.arange(20), QUERY.response]
            np.testing.assert_allclose((await engine.score(QUERY))[0], expected, atol=1e-4)

        await assert_scores_as(path)
        seal(Path(adapter))
        await engine.load(Path(adapter), 1)
        await assert_scores_as(adapter)
        await engine.drop_adapter()
        await engine.load_base(models["left"])
        await assert_scores_as(models["left"])

        # A request that is given up is still running in the server when the release comes.
        await server.control("/slow_down", forward_sleep_time=0.2)
        abandoned = asyncio.create_task(engine.generate(Request(QUERY.prompt, 500, temperature=0)))
        await asyncio.sleep(0.5)
        assert abandoned.cancel()
        await engine.release()
        await engine.release()
        await server.control("/slow_down", forward_sleep_time=None)
        assert await find_hang(port_of(server.url), "", Allowance(10, "step"), Allowance(60, "load")) is None
        await engine.resume()
        await engine.resume()
        await assert_scores_as(models["left"])

        # Weights that may be half loaded answer nothing, also after a turn.
        with pytest.raises(RunError):
            async with engine._updating(drain=False):
                raise RunError("the load fails")
        await engine.release()
        await engine.resume()
        with pytest.raises(ConnectionError, match="503"):
            await server.get("/ready")
        await engine.load_base(models["right"])
        await assert_scores_as(models["right"])

    async def main():
        engine = await create_engine(SglangEngineConfig(command=COMMAND), served, TimeoutsConfig())
        await engine.release()  # before it runs
        await engine.resume()
        async with running(engine):
            await scenario(engine)

    asyncio.run(main())


def test_a_whole_run_takes_turns_with_sglang_as_rollout_and_as_both_teachers(models, tmp_path):
    engine = json.dumps({"type": "sglang", "command": COMMAND})
    settings = [f"rollout={{engine: {engine}}}"]
    settings += [f"teachers.{name}={{model: {models[name]}, engine: {engine}}}" for name in ("left", "right")]
    mopd("run", write_config(tmp_path, models), "placement=turns", *settings, seconds=1100)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(rows) == 3 and all(row["logprob_mismatch"] < 1e-4 and not row["skipped"] for row in rows)
    ledger = read_json(tmp_path / "run/summary.json")["ledger"]
    assert ledger == {"issued": 36, "trained": 36, "pending": 0, "dropped": {}}
    events = read_lines(tmp_path / "run/logs/teacher-left.log")
    copied = [event["teacher"] for event in events if event["event"] == "teacher_copied"]
    assert min(copied.count("left"), copied.count("right")) >= 3
