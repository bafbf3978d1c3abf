"""Which GPUs and cores each role gets, and whether it fits. None of this needs a GPU."""

import json
from pathlib import Path

import pytest
import transformers

from mopd.base.errors import InputError
from mopd.config.config_file import load_config
from mopd.launch.local.layout import lay_out
from mopd.models import cores
from mopd.prepare.checks.check import check
from mopd.prepare.checks.placement import Hardware
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.estimate import GIB
from mopd.prepare.topology import Topology
from mopd.samples.encoding import array_bytes
from planning import estimate_gpus
from prepare.on_gpus import ON_GPUS
from support import make_config, scored_sample

RECIPES = Path(__file__).parents[2] / "recipes"


def test_the_campaign_fills_sixteen_gpus():
    assert Topology.of(load_config(RECIPES / "campaign.yaml")).assign_gpus(16) == {
        "training": [(0, 1, 2, 3, 4, 5, 6, 7)],
        "rollout": [(8, 9), (10, 11), (12, 13)],
        "teachers.countdown": [(14,)],
        "teachers.graph_color": [(15,)],
    }


@pytest.mark.parametrize(
    ("count", "overrides", "expected"),
    [
        (1, [], [[(0,)], [(0,)], [(0,)], [(0,)]]),
        (3, [], [[(0,)], [(1,)], [(2,)], [(0,)]]),
        (4, ["training.gpus=[0]", "rollout.replicas=2", "rollout.gpus=[1, 1]"], [[(0,)], [(1,), (1,)], [(2,)], [(3,)]]),
        (
            2,
            ["teachers.left.gpus=0", "teachers.right.engine={type: sglang, url: 'http://a'}"],
            [[(0,)], [(1,)], [()], [()]],
        ),
    ],
)
def test_roles_take_free_gpus_and_then_share(tmp_path, models, count, overrides, expected):
    topology = Topology.of(make_config(tmp_path, models, *ON_GPUS, *overrides))
    assert list(topology.assign_gpus(count).values()) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.ranks=3"], "training: needs 3 GPUs at once, and 2"),
        (["training.ranks=2", "training.gpus=[0, 0]"], "cannot share a GPU"),
        (["rollout.gpus=[2]"], r"rollout\.gpus: names GPU 2, and there are 2"),
        (["rollout.gpus=[0, 1]"], "lists 2 GPUs, and its processes need 1"),
        (["teachers.left.gpus=2"], "its engine uses 1"),
        (
            ["rollout={weights: broadcast, gpus: [0], engine: {type: sglang}}", "training.gpus=[0]"],
            "NCCL cannot broadcast",
        ),
    ],
)
def test_an_impossible_layout_is_refused(tmp_path, models, overrides, message):
    with pytest.raises(InputError, match=message):
        Topology.of(make_config(tmp_path, models, *ON_GPUS, *overrides)).assign_gpus(2)


def test_each_process_sees_only_its_own_of_the_visible_gpus(tmp_path, models, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    config = make_config(tmp_path, models, *ON_GPUS, "training.ranks=2", "teachers.right.gpus=0")
    layout = lay_out(Topology.of(config), tmp_path, tmp_path, 4, 30)
    seen = {
        service.name: service.environment.get("CUDA_VISIBLE_DEVICES") for service in [layout.trainer, *layout.others]
    }
    assert seen == {"trainer": "4,5", "buffer": None, "rollout-0": "6", "teacher-left": "7", "teacher-right": ""}


@pytest.mark.parametrize(
    ("overrides", "gpus", "threads", "seats"),
    [
        ([], 0, [6, 6, 6, 6], [0, 1, 2, 3]),
        (["training.ranks=2", "rollout.replicas=2"], 0, [4, 4, 4, 4, 4], [0, 2, 3, 4, 5]),
        (["training.max_lag=0", "rollout.replicas=2"], 0, [24, 12, 12, 12, 12], []),
        (["training.device=auto"], 4, [24, 24, 12, 12], []),
    ],
)
def test_only_stages_that_overlap_on_a_cpu_get_seats_and_stages_that_take_turns_get_every_core(
    tmp_path, models, monkeypatch, overrides, gpus, threads, seats
):
    monkeypatch.setenv("OMP_NUM_THREADS", "24")
    layout = lay_out(Topology.of(make_config(tmp_path, models, *overrides)), tmp_path, tmp_path, gpus, 1)
    given = [service.environment for service in [layout.trainer, *layout.others] if service.name != "buffer"]
    assert [int(each["OMP_NUM_THREADS"]) for each in given] == threads
    found = [json.loads(each[cores.VARIABLE])[1:] for each in given if cores.VARIABLE in each]
    assert found == [[24, seats[-1] + 1, seat] for seat in seats]
    assert all(each["LOCAL_RANK"] == "0" for each in given if seats)  # An inherited one would move the seat.


def test_memory_is_summed_by_gpu_with_a_warning_where_it_cannot_fit(tmp_path, models):
    transformers.LlamaConfig().save_pretrained(tmp_path / "7b")  # 6.74 billion parameters, and no weights to load
    large = dict.fromkeys(models, str(tmp_path / "7b"))

    def estimate(count, *overrides):
        overrides = [*ON_GPUS, "training.activation_checkpointing=true", "rollout.engine.cache_tokens=8192", *overrides]
        overrides += ["domains.a.eval=null", "domains.b.eval=null"]  # so that the teachers only score
        return estimate_gpus(make_config(tmp_path, large, *overrides), count, 80 * GIB, 1024)

    alone = estimate(1)
    assert list(alone.phases[0][""]) == ["training", "rollout", "teachers.left", "teachers.right"]
    assert 16 * 6.74e9 < alone.phases[0][""]["training"] < 20 * 6.74e9
    assert 2 * 6.74e9 < alone.phases[0][""]["teachers.left"] < 2.5 * 6.74e9
    assert [warning[:16] for warning in alone.faults] == ["GPU 0 cannot fit"]
    assert estimate(1, "student.lora.rank=16").faults == estimate(7, "training.ranks=4").faults == []
    [warning] = estimate(7, "training.ranks=4", "teachers.left.engine.memory_share=0.1").faults
    assert warning.startswith("teachers.left needs about")
    sharing = [
        f"teachers.{name}={{model: {large[name]}, gpus: [5], engine: {{type: sglang}}}}" for name in ("left", "right")
    ]
    assert estimate(6, "training.ranks=4", *sharing).faults[0].startswith("GPU 5 cannot fit")
    halves = [f"teachers.{name}.engine.memory_share=0.4" for name in ("left", "right")]
    [warning] = estimate(6, "training.ranks=4", *sharing, *halves).warnings
    assert warning.startswith("SGLang shares GPU 5")


def test_check_shows_the_plan_for_another_machine(tmp_path, models):
    notes = check(make_config(tmp_path, models, *ON_GPUS), Hardware(2, 24 * GIB)).notes
    assert [note.split(":")[0] for note in notes[-4:]] == ["placement", "host", "GPU 0", "GPU 1"]


def test_redis_is_sized_by_what_samples_really_weigh(tmp_path, models):
    sample = scored_sample(256, 0, candidates=16)
    size = Demand.of(make_config(tmp_path, models, "sampling.max_tokens=256"), len(sample.prompt)).waiting_bytes
    assert size == pytest.approx(3 * 12 * array_bytes([sample]), rel=0.01)
