"""The placement that the plan chooses, what it prints, and what it refuses. No model here has weights."""

import re
import shlex
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import yaml

from launching import command
from mopd.base import limits
from mopd.base.errors import InputError
from mopd.config.config_file import load_config
from mopd.engines.torch.backend import STATIC_ROOM
from mopd.launch.local import run as local_run
from mopd.launch.local.layout import lay_out
from mopd.launch.pods.gpus import check_memory
from mopd.prepare.checks.check import check
from mopd.prepare.checks.placement import Hardware
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.estimate import CUDA_CONTEXT, GIB, SLEEPING_SERVER, WAITING, Planner
from mopd.prepare.memory.needs import Needs
from mopd.prepare.topology import Topology
from planning import plan
from prepare.on_gpus import ON_GPUS
from support import make_config, recipe

# 3.5 billion weights in two layers, which take 6.5 GiB in bf16.
LARGE = {"num_hidden_layers": 2, "hidden_size": 8192, "intermediate_size": 49152}
WEIGHTS = 6.5 * GIB
NAMES = ("left", "right", "third", "fourth")


@pytest.fixture
def folder(tmp_path, models):
    shutil.copytree(models["student"], tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.LlamaConfig(**LARGE).save_pretrained(tmp_path / "large")
    return str(tmp_path / "large")


@pytest.fixture
def large(tmp_path, models, folder):
    """Makes configs of a LoRA student and four teachers that only score."""
    more = [f"teachers.{name}={{model: {folder}}}" for name in NAMES[2:]]
    more += [f"domains.{name}={{train: {tmp_path / 'a-train.jsonl'}}}" for name in NAMES[2:]]
    more += [*ON_GPUS, "domains.a.eval=null", "domains.b.eval=null", "student.lora={}"]
    return lambda *overrides: make_config(tmp_path, dict.fromkeys(models, folder), *more, *overrides)


def estimate(config, count=1, host=None):
    return Planner(count, 80 * GIB, Demand.of(config, 512), host).estimate(Topology.of(config))


@pytest.mark.parametrize(
    ("placement", "count", "expected"),
    [
        ("apart", 2, [0, 1, 0, 1, 0, 1]),
        ("teacher_turns", 1, [0, 0, 0]),
        ("teacher_turns", 2, [0, 1, 1]),
        ("teacher_turns", 3, [0, 1, 2]),
        ("turns", 3, [0, 0, 0]),
    ],
)
def test_the_placement_decides_the_processes_and_their_gpus(large, placement, count, expected):
    assigned = Topology.of(large(f"placement={placement}")).assign_gpus(count)
    assert list(assigned.values()) == [[(gpu,)] for gpu in expected]


def test_a_teacher_keeps_its_own_gpu_engine_or_server_under_turns(large):
    own = ["teachers.right.gpus=[1]", "teachers.third.engine={type: sglang, url: 'http://127.0.0.1:1'}"]
    assert Topology.of(large("placement=turns", *own)).assign_gpus(2) == {
        "training": [(0,)],
        "rollout": [(0,)],
        "teachers.left": [(0,)],
        "teachers.right": [(1,)],
        "teachers.third": [()],
    }


def test_auto_takes_the_fastest_placement_that_fits(large):
    chosen = [plan(large(), Hardware(1, gib * GIB)).placement for gib in (80, 50, 24)]
    assert chosen == ["apart", "teacher_turns", "turns"]


def test_turns_are_neither_chosen_nor_allowed_with_a_broadcast(large):
    settings = ["student.lora=null", "rollout={weights: broadcast, engine: {type: sglang}}"]
    assert [each.placement for each in Topology.of(large(*settings)).alternatives] == ["apart", "teacher_turns"]
    with pytest.raises(InputError, match=r"rollout\.weights: broadcast .* use disk"):
        large(*settings, "placement=turns")


def test_a_phase_has_its_own_roles_and_what_the_others_leave_behind(large):
    phases = estimate(large("placement=turns")).phases[0]
    assert list(phases) == ["rollout", "scoring", "training"]
    assert [sizes[WAITING] for sizes in phases.values()] == pytest.approx([2 * CUDA_CONTEXT] * 3)
    one_seat = estimate(large("placement=turns", *(f"teachers.{n}.engine.prefetch=false" for n in NAMES))).phases[0]
    assert phases["scoring"]["teachers.left"] - one_seat["scoring"]["teachers.left"] == pytest.approx(WEIGHTS, rel=0.02)
    served = estimate(large("placement=turns", *(f"teachers.{name}.engine={{type: sglang}}" for name in NAMES)))
    assert served.phases[0]["training"][WAITING] == pytest.approx(CUDA_CONTEXT + 4 * SLEEPING_SERVER)
    assert served.phases[0]["scoring"]["teachers.left"] > 0.85 * 80 * GIB + 3 * SLEEPING_SERVER
    assert served.warnings == []


def test_the_host_holds_what_waits_and_the_copies_take_time(large):
    apart, teachers, turns = (estimate(large(f"placement={name}")) for name in ("apart", "teacher_turns", "turns"))
    pinned = [sum(size for key, size in each.host.items() if "pinned" in key) for each in (apart, teachers, turns)]
    assert pinned == pytest.approx([0, 4 * WEIGHTS, 6 * WEIGHTS], rel=0.02)
    seconds = [each.copy_seconds for each in (apart, teachers, turns)]
    assert seconds == pytest.approx([size / 25e9 for size in pinned], rel=0.02)
    # The weights and both moments, in fp32.
    full = estimate(large("placement=turns", "student.lora=null"))
    assert full.host["pinned trainer"] == full.checkpoint == pytest.approx(6 * WEIGHTS, rel=0.02)


def test_a_teacher_has_a_cache_for_a_warm_up_that_mopd_may_choose(large):
    def teacher(*overrides):
        phases = estimate(large("strategy=auto", "sampling.max_tokens=512", *overrides)).phases[0]
        return sum(sizes.get("teachers.left", 0) for sizes in phases.values())

    row = 1024 * 2 * 2 * 8192 * 2
    # Its domain has 8 samples in an update. Only if the roles overlap are those of three under way at once.
    for placement, rows in {"apart": 24, "turns": 8}.items():
        one = [f"placement={placement}", *(f"domains.{name}.samples_per_update=1" for name in NAMES[2:])]
        assert teacher(*one) - teacher(*one, "training.teacher_warmup=0") == pytest.approx(rows * row, rel=0.15)


def test_rollout_has_a_cache_only_for_the_answers_that_can_be_under_way(large):
    def rows(*overrides, eval_rows=None):
        config = large("sampling.max_tokens=512", *(f"domains.{n}.samples_per_update=1" for n in NAMES[2:]), *overrides)
        planner = Planner(1, 80 * GIB, Demand.of(config, 512, eval_rows=eval_rows))
        shares = planner.estimate(Topology.of(config)).shares
        return shares["rollout"] * 80 * GIB / (STATIC_ROOM * 1024 * 2 * 2 * 8192 * 2)

    evaluated = ["training.max_lag=0", "domains.a.holdout=10"]
    counts = [
        rows("training.max_lag=2"),  # An update has 14 samples.
        rows("training.max_lag=2", "placement=turns"),
        rows(*evaluated, eval_rows={"a": 10}),  # Each is answered for its score, and for the KL.
        rows(*evaluated, "evaluation.max_prompts=4", eval_rows={"a": 10}),
        rows(*evaluated),
    ]
    assert [count - rows("rollout.engine.cache_tokens=1") + 1 for count in counts] == pytest.approx(
        [42, 14, 34, 22, 128]
    )


def test_neither_check_nor_a_pod_refuses_a_run_for_a_cache_that_it_cannot_fill(tmp_path, models, folder, monkeypatch):
    monkeypatch.setattr("mopd.launch.pods.gpus.usable_memory", lambda: 100 * GIB)
    settings = [*ON_GPUS, "student.lora={}", "placement=turns", "training.micro_batch_tokens=256"]
    config = make_config(tmp_path, dict.fromkeys(models, folder), *settings, "sampling.max_tokens=1000")
    assert check(config, Hardware(1, 21 * GIB)).placement == "turns"
    check_memory(config, "training", 21 * GIB)


def test_a_host_too_small_only_for_what_passes_through_gets_a_warning(large):
    [warning] = plan(large(), Hardware(1, 24 * GIB, 45 * GIB)).warnings
    assert "of host memory, and this machine has 45.0" in warning


def test_a_checkpoint_is_counted_where_the_trainer_would_stage_it(large):
    config = large("student.lora=null", "placement=turns")
    staged = [estimate(config, host=gib * GIB).host["checkpoint"] for gib in (300, 500)]
    assert staged == pytest.approx([0, 6 * WEIGHTS], rel=0.02)


def test_a_pod_whose_roles_take_turns_needs_room_for_a_checkpoint_that_it_would_stage(tmp_path, models, monkeypatch):
    config = make_config(tmp_path, models, *ON_GPUS, "placement=turns")
    monkeypatch.setattr("mopd.launch.pods.gpus.usable_memory", lambda: GIB)
    check_memory(config, "training", 40 * GIB)
    monkeypatch.setattr(limits, "STAGING_SHARE", 1)
    monkeypatch.setattr(Needs, "checkpoint", lambda *_: GIB)
    with pytest.raises(InputError, match="of host memory"):
        check_memory(config, "training", 40 * GIB)


def test_quantised_weights_are_counted_at_their_size(large):
    plain = estimate(large("placement=turns"))
    rounded = estimate(
        large("placement=turns", "student.quantize=nf4", *(f"teachers.{n}.quantize=int8" for n in NAMES))
    )
    in_layers = 2 * (4 * 8192 * 8192 + 3 * 8192 * 49152)
    saved = {key: (plain.host[key] - rounded.host[key]) / in_layers for key in plain.host if "pinned" in key}
    nf4 = 2 - 1 / 2 - 4 / 64
    assert saved == pytest.approx({"pinned trainer": nf4, "pinned rollout": nf4, "pinned teacher": 4}, rel=0.01)
    for phase, sizes in plain.phases[0].items():
        assert sum(rounded.phases[0][phase].values()) < sum(sizes.values()) - 3 * GIB


@pytest.mark.parametrize(
    ("gib", "host", "overrides", "keys"),
    [
        (24, None, ["placement=apart"], [{"placement"}]),
        (18, None, ["domains.a.samples_per_update=256"], [{"cache_tokens"}, {"quantize"}]),
        (24, 32 * GIB, [], [{"quantize"}]),
        (24, 32 * GIB, ["teachers.left.extrapolate.reference=FOLDER"], [{"quantize"}]),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(large, folder, gib, host, overrides, keys):
    hardware, overrides = Hardware(1, gib * GIB, host), [each.replace("FOLDER", folder) for each in overrides]
    with pytest.raises(InputError, match="by the memory plan") as refusal:
        plan(large(*overrides), hardware)
    options = list(map(shlex.split, re.findall("it fits with: (.*)", str(refusal.value))))
    assert [{re.search(r"(\w+)=", each)[1] for each in option} for option in options] == keys
    for option in options:
        assert plan(large(*overrides, *option), hardware).notes  # It is no longer refused.


def test_a_small_gpu_beside_large_ones_is_no_reason_to_refuse_a_run(large, monkeypatch):
    sizes = [80 * GIB, 4 * GIB]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: len(sizes))
        patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=sizes[index]))
        uneven = Hardware.here()
        sizes[0] = sizes[1]
        even = Hardware.here()
    assert plan(large(), uneven).warnings
    with pytest.raises(InputError, match="no placement fits"):
        plan(large(), even)


def test_check_plans_from_configs_and_tokenizers_alone(tmp_path, models, folder):
    peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    tree = recipe(tmp_path, dict.fromkeys(models, folder)) | {"strategy": "auto", "training": {}, "rollout": {}}
    tree["teachers"] = {"left": {"model": folder}, "right": {"model": folder, "adapter": str(tmp_path / "adapter")}}
    tree["student"]["lora"] = {}
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    printed = command("check", path, "--gpus=1", "--gpu-memory=24")
    heads = [line.split(":")[0] for line in printed.splitlines()]
    assert {"host", "copies", "GPU 0, rollout", "GPU 0, scoring", "GPU 0, training"} < set(heads)
    assert "placement: turns" in printed and "lacks weights" in " ".join(printed.split())
    with pytest.raises(InputError, match="has no weights"):
        command("check", path)


def test_the_chart_does_not_choose_so_its_check_names_the_placement(large):
    with pytest.raises(InputError, match="it fits with: placement=turns"):
        check(large(), Hardware(1, 24 * GIB), for_pods=True)


def test_a_run_gives_its_services_the_chosen_placement_or_starts_none(tmp_path, models, monkeypatch):
    def launched(config, *_):
        raise StopIteration(config.placement)

    def placement(gib):
        monkeypatch.setattr(Hardware, "here", lambda: Hardware(1, gib * GIB))
        with pytest.raises(StopIteration) as started:
            local_run._run(make_config(tmp_path, models, *ON_GPUS), "run", None, local_run.TERMINAL)
        return started.value.value

    monkeypatch.setattr(local_run, "call_isolated", lambda _, function, *arguments, nursery: function(*arguments))
    monkeypatch.setattr(local_run, "launch", launched)
    assert [placement(24), placement(5)] == ["auto", "turns"]
    with pytest.raises(InputError, match="no placement fits"):
        placement(1)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "mxfp4"}, 4),
        ({"quant_method": "gptq", "bits": 3}, 3),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, 4),
    ],
)
def test_files_that_are_quantised_already_are_counted_at_their_size(large, folder, settings, bits):
    plain = estimate(config := large("placement=turns")).host
    transformers.LlamaConfig(**LARGE, quantization_config=settings).save_pretrained(folder)
    stored, in_layers = estimate(config).host, 2 * (4 * 8192 * 8192 + 3 * 8192 * 49152)
    saved = [(plain[key] - stored[key]) / in_layers for key in ("pinned trainer", "pinned rollout", "pinned teacher")]
    each = 2 - (bits + 0.5) / 8
    assert saved == pytest.approx([each, each, 4 * each])


@pytest.mark.parametrize(
    ("overrides", "seconds"),
    [([], 900), (["placement=teacher_turns"], 3600), (["placement=turns", "timeouts.startup=70"], 70)],
)
def test_teachers_that_load_one_after_another_each_get_the_time_to_start(tmp_path, large, overrides, seconds):
    config = large("timeouts={}", *overrides)
    layout = lay_out(Topology.of(config), tmp_path, tmp_path, 1, 30)
    layout.write_config(config)
    assert load_config(layout.config).timeouts.startup == seconds
