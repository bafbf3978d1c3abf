"""Real teachers that take turns in one process, over gRPC."""

import asyncio
import time
from collections import Counter

import pytest
import torch
from structlog.testing import capture_logs

from loops import in_a_loop
from mopd.base.errors import InputError
from mopd.engines.torch.engine import TorchEngine
from mopd.rpc.clients import score_batches
from mopd_rollout.gathering import Gathering
from mopd_rollout.sampler import Sampler
from mopd_teacher import rota
from rig import teacher_client, teacher_service
from rollout.replicas import Trainer, services
from support import free_port, scored_sample, write_model
from teachers.comparing import assert_as_apart, config_of

# In float32, a model that is stored in bf16 has memory of its own. Otherwise its weights are a file's, and stay put.
ENGINE = "engine: {device: cpu, dtype: float32}"


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Two differ only in their configs, and the last has another shape and a tied head."""
    folder, rope = tmp_path_factory.mktemp("teachers"), {"rope_type": "default", "rope_theta": 50.0}
    kinds = {"x": {}, "y": {"rope_parameters": rope}, "z": {"hidden_size": 48, "tie_word_embeddings": True}}
    paths = {name: write_model(folder / name, 5, dtype=torch.bfloat16, **kind) for name, kind in kinds.items()}
    return {name: f"model: {path}, {ENGINE}" for name, path in paths.items()}


@in_a_loop
async def test_they_score_and_answer_to_the_last_bit_as_they_do_apart(tmp_path, models, teachers, monkeypatch):
    monkeypatch.setattr(rota, "LINGER_SECONDS", 0.02)
    await assert_as_apart(tmp_path, models, teachers, least_copies=2)


@in_a_loop
async def test_without_that_placement_whole_models_share_no_process(tmp_path, models, teachers):
    with pytest.raises(InputError, match="placement: teacher_turns"):
        async with teacher_service(config_of(tmp_path, models, teachers), *teachers):
            pass


@in_a_loop
async def test_a_teacher_may_wait_for_its_turn_longer_than_its_deadline(tmp_path, models, teachers, monkeypatch):
    score = TorchEngine._score
    monkeypatch.setattr(TorchEngine, "_score", lambda *arguments: time.sleep(0.05) or score(*arguments))
    async with teacher_service(config_of(tmp_path, models, teachers, "placement=teacher_turns"), *teachers) as host:
        first, second = (teacher_client(name, host.address, attempts=1, seconds=1) for name in "xy")
        work, start = asyncio.gather(*(first.score(scored_sample(3, i), alone=True) for i in range(40))), time.time()
        while not host.status()["busy"]:
            await asyncio.sleep(0.01)
        await second.score(scored_sample(3, 0))
        assert time.time() - start > 2
        await work


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["training.max_lag=1"],
        ["training.max_lag=0", "rollout.schedule=batched", "teachers.x.extrapolate.reference=z"],
    ],
)
@in_a_loop
async def test_each_is_copied_at_most_once_an_update(tmp_path, models, teachers, monkeypatch, overrides):
    """Two replicas have room for 4 of an update's 9 prompts, and one call is in flight.

    One sample is generated late, and the first teacher's last one is also sent late.
    """
    play, wait = Sampler._play, Gathering.wait

    async def slowly(sampler, lease, *arguments):
        await asyncio.sleep(0.3 * (lease.slot == 7))
        return await play(sampler, lease, *arguments)

    async def late(gathering, lease):
        await wait(gathering, lease)
        await asyncio.sleep(8 * rota.LINGER_SECONDS * (lease.slot == 6))

    monkeypatch.setattr(Sampler, "_play", slowly)
    monkeypatch.setattr(Gathering, "wait", late)
    monkeypatch.setattr(score_batches, "CALLS", 1)
    monkeypatch.setattr(score_batches, "SAMPLES", 1)
    settings = ["placement=teacher_turns", "rollout.max_leases=2", f"rollout.address=127.0.0.1:{free_port()}"]
    settings += [f"teachers.{name}.engine.prefetch=false" for name in teachers]
    async with services(config_of(tmp_path, models, teachers, *settings, *overrides), replicas=2) as config:
        with capture_logs() as events:
            await (trainer := Trainer(config)).publish()
            for _ in range(2):
                assert Counter(sample.domain for sample in await trainer.update()) == dict.fromkeys(teachers, 3)
    copies = Counter((event["update"], event["teacher"]) for event in events if event["event"] == "teacher_copied")
    assert len(copies) >= 2 and set(copies.values()) == {1}, copies
