"""The plan against a traced update, the shipped configs against the plan, and the settings that it finds."""

import shlex
from functools import partial, reduce
from pathlib import Path

import peft
import pytest
import transformers
import yaml

from mopd.config.config_file import build_config
from mopd.prepare.checks.placement import Hardware
from mopd.prepare.memory.estimate import GIB
from planning import estimate_gpus, host_bytes, plan
from support import make_config, write_adapter
from tracing import check_plan

ROOT = Path(__file__).parents[2]
ROLES = ("training", "rollout.engine", "teachers.left.engine", "teachers.right.engine")
ON_GPUS = [f"{key}.device=auto" for key in ROLES]
H100 = 79.1 * GIB  # what torch can use of an 80 GB GPU


def shaped(folder, kind, **sizes):
    """A model that has a config and no weights."""
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(folder)
    return str(folder)


def merged(first, second):
    """As Helm merges values."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: merged(first.get(key), value) for key, value in second.items()}


def shipped(files, models):
    """The config of a recipe or of chart values, with these folders in place of its hub models, and all its values."""
    values = reduce(merged, (yaml.safe_load((ROOT / file).read_text()) for file in files))
    tree = {"output": "run", **values.get("config", values)}
    for role in (tree["student"], *tree["teachers"].values()):
        role["model"] = next(folder for name, folder in models.items() if name in role["model"])
    return build_config(tree, [], files[0], ROOT), values


def test_the_plan_is_within_15_percent_of_a_traced_update(tmp_path):
    """`model_lane/test_traced_memory.py` has more kinds of model, adapters and ranks."""
    check_plan(tmp_path, "llama", {"num_hidden_layers": 1}, lora=False)


def test_the_campaign_fits_80_gb_gpus_with_the_values_for_them(tmp_path):
    # transformers' defaults are the sizes of Qwen3.6-35B-A3B.
    models = {"35B-A3B": shaped(tmp_path, "qwen3_5_moe", vision_config={"out_hidden_size": 2048})}
    files = ["deploy/helm/values-campaign.yaml", "deploy/helm/values-campaign-80gb.yaml"]
    assert not estimate_gpus(shipped(files[:1], models)[0], 16, H100, 2048).fits
    config, values = shipped(files, models)
    estimate = estimate_gpus(config, 16, H100, 2048)
    assert (estimate.faults + estimate.warnings, len(estimate.phases)) == ([], 16)
    assert estimate.shares["teachers.countdown"] + 0.05 < config.teachers["countdown"].engine.memory_share
    limit = int(values["trainer"]["resources"]["limits"]["memory"].removesuffix("Gi")) * GIB
    assert 8 * 34e9 < sum(host_bytes(config).values()) < 0.8 * limit


@pytest.mark.parametrize(("file", "gpus"), [("recipes/single-gpu.yaml", 1), ("deploy/helm/values-gpu.yaml", 4)])
def test_the_small_runs_fit_24_gb_gpus(tmp_path, file, gpus):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    smollm2 = {"360M": (960, 2560, 32, 15, 5), "1.7B": (2048, 8192, 24, 32, 32)}
    models = {
        name: shaped(
            tmp_path / name, "llama", vocab_size=49152, tie_word_embeddings=True, **dict(zip(names, sizes, strict=True))
        )
        for name, sizes in smollm2.items()
    }
    assert estimate_gpus(shipped([file], models)[0], gpus, 22 * GIB, 768).fits


@pytest.fixture
def large(tmp_path, models):
    """Makes configs whose models have 3.5 billion parameters in two layers."""
    folder = shaped(tmp_path / "large", "llama", num_hidden_layers=2, hidden_size=8192, intermediate_size=49152)
    scoring = ["domains.a.eval=null", "domains.b.eval=null", "sampling.max_tokens=512"]
    return lambda *overrides: make_config(tmp_path, dict.fromkeys(models, folder), *ON_GPUS, *scoring, *overrides)


CHECKPOINTING = "training.activation_checkpointing=true"
SGLANG = "teachers.left.engine={type: sglang, memory_share: 0.05}"


def warnings_of(config, hardware):
    return plan(config, hardware, refuses=False).warnings


@pytest.mark.parametrize(
    ("gpus", "gib", "overrides", "keys"),
    [
        (4, 86, ["training.micro_batch_tokens=16384"], ["training.activation_checkpointing"]),
        (4, 80, ["training.micro_batch_tokens=65536", CHECKPOINTING], ["training.micro_batch_tokens"]),
        (4, 48, [], ["training.offload_optimizer"]),
        (4, 80, [SGLANG], ["teachers.left.engine.memory_share"]),
        (11, 32, ["training.gpus=[0]", "training.offload_optimizer=true"], ["training.ranks", "training.gpus"]),
        (4, 24, ["rollout.weights=delta"], ["student.lora.rank", "rollout.weights"]),
    ],
)
def test_a_plan_that_does_not_fit_names_overrides_that_do(large, gpus, gib, overrides, keys):
    hardware = Hardware(gpus, gib * GIB)
    *problems, advice = warnings_of(large(*overrides), hardware)
    found = shlex.split(advice.splitlines()[0].partition("it fits with: ")[2])
    assert problems and [override.partition("=")[0] for override in found] == keys
    assert warnings_of(large(*overrides, *found), hardware) == []


def test_experts_are_divided_if_a_whole_layer_is_what_does_not_fit(tmp_path, models):
    sizes = {"num_hidden_layers": 2, "num_experts": 256, "moe_intermediate_size": 2048}  # 3 billion in a layer
    folder, hardware = shaped(tmp_path / "wide", "qwen3_moe", **sizes), Hardware(11, 36 * GIB)
    settings = [*ON_GPUS, "domains.a.eval=null", "domains.b.eval=null", "training.ranks=8"]
    config = partial(make_config, tmp_path, dict.fromkeys(models, folder), *settings)
    found = shlex.split(warnings_of(config(), hardware)[-1].splitlines()[0].partition("it fits with: ")[2])
    assert found[-1] == "training.expert_ranks=2" and warnings_of(config(*found), hardware) == []


def test_a_plan_says_when_nothing_fits(large):
    assert warnings_of(large(), Hardware(1, 6 * GIB))[-1].startswith("No settings fit this run on 1 GPU of 6")


def test_sglang_is_planned_at_the_share_that_it_is_given_by_default(large):
    estimate = estimate_gpus(large("teachers.left.engine={type: sglang}"), 4, 8 * GIB, 1024)
    assert "teachers.left needs about 6.5 GiB, over its memory_share of 6.3." in estimate.faults


def test_offload_moves_the_moments_from_the_gpus_to_the_host(large):
    plain, offloaded = large("training.ranks=2"), large("training.ranks=2", "training.offload_optimizer=true")
    before, after = (estimate_gpus(config, 5, H100, 1024).peak(0) for config in (plain, offloaded))
    assert 2 * (before - after) == pytest.approx(host_bytes(offloaded)["optimiser"], rel=0.06)
    assert host_bytes(plain)["optimiser"] == 0
    assert warnings_of(plain, Hardware(5, H100, 40 * GIB)) == []
    [warning] = warnings_of(offloaded, Hardware(5, H100, 40 * GIB))
    assert "of host memory, and this machine has 40.0; switch off training.offload_optimizer" in warning


def test_the_host_never_holds_a_whole_model_that_it_does_not_publish(tmp_path, models):
    folder = shaped(tmp_path / "deep", "llama", num_hidden_layers=32)  # 6.7 billion parameters
    sft = ["objective.type=sft", "domains.a.eval=null", "domains.b.eval=null"]
    host = host_bytes(make_config(tmp_path, dict.fromkeys(models, folder), *ON_GPUS, *sft))
    assert 4 * 0.2e9 < sum(host.values()) < 6.7e9


def test_a_teacher_that_answers_the_eval_rows_has_a_cache_for_them(tmp_path, large):
    rows = ["domains.a.eval=" + str(tmp_path / "a-dev.jsonl"), "evaluation.max_prompts=100"]
    shares = estimate_gpus(large(*rows), 4, H100, 1024).shares
    keys_and_values = 100 * 1024 * 2 * 2 * 8192 * 2
    assert keys_and_values < (shares["teachers.left"] - shares["teachers.right"]) * H100 < 2 * keys_and_values


def test_an_adapter_that_cannot_share_its_base_is_counted_with_a_copy(tmp_path, models):
    def planned(right):
        adapters = {"left": plain, "right": right}
        teachers = [f"teachers.{name}={{model: {models['left']}, adapter: {path}}}" for name, path in adapters.items()]
        same = ["domains.a.eval=null", "domains.b.eval=null"]
        return estimate_gpus(make_config(tmp_path, models, *teachers, *ON_GPUS, *same), 3, H100, 64).shares

    plain, unusual = (write_adapter(tmp_path / name, models["left"], 0) for name in ("plain", "unusual"))
    peft.LoraConfig(task_type="CAUSAL_LM", r=8, use_dora=True).save_pretrained(unusual)
    assert planned(unusual)["teachers.left"] == 2 * planned(plain)["teachers.left"]
