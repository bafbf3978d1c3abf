"""`strategy: auto`: what it measures, what it chooses, and how a run that diverges goes back."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from launching import ONE_TEACHER, read_json, read_lines
from mopd.base.errors import InputError, RunError, SetbackError
from mopd.config import RunConfig, TopkKlConfig
from mopd.config.choices import Choices
from mopd.config.config_file import build_config, dump_config, load_config
from mopd.config.resolved import resolve
from mopd.launch.pods.blame import blame
from mopd.prepare.checks.check import check
from mopd.prepare.strategy import measuring, rule
from mopd.prepare.strategy.rates import WIDTH_RATE, Size
from mopd.runs.manifest import write_manifest
from parts import distances_of, health_of
from rollout.replicas import beside_services
from support import WORDS, differences, fixed_logits, nudged, recipe, write_adapter, write_model

NEAR = rule.Answers(0.3, [0.97, 0.995, 1, 1], [0.999, 1, 1, 1])
FAR = rule.Answers(3.0, [0.7, 0.8, 0.9, 0.95], [0.95, 0.98, 0.992, 1])
SIZE = Size(width=1000, parameters=10**8)
OWN = rule.Weights(SIZE, {"left": 1e-4, "right": 2e-4}, {"left": 0.01, "right": 0.02})
FOREIGN = rule.Weights(SIZE, {"left": 0.1}, {"left": 1.4})


def auto_recipe(folder, models):
    return recipe(folder, models) | {"strategy": "auto", "training": {"updates": 4, "device": "cpu"}}


def auto(folder, models, *overrides):
    return build_config(auto_recipe(folder, models), overrides, "test", folder)


def decided(config, weights, answers):
    start = Choices().adding(rule.choose_start(resolve(config), weights, True))
    offered = measuring.top_k_limits(config.teaching, config.contacts)
    choices = rule.choose_training(resolve(config, choices=start), weights, answers, offered)
    return resolve(config, choices=start.adding(choices))


@pytest.fixture(scope="module")
def family(models, tmp_path_factory):
    """Teachers that are the student with a little noise on its weights."""
    folder = tmp_path_factory.mktemp("family")
    return models | {name: write_model(folder / name, edit=nudged(0.01, n)) for n, name in enumerate(["left", "right"])}


def test_near_descendants_are_merged_and_distilled_on_policy(tmp_path, models):
    config = decided(auto(tmp_path, models, "training.updates=100"), OWN, {"a": NEAR, "b": NEAR})
    assert (config.student.merge.scale, list(config.merged_teachers)) == ("auto", ["left", "right"])
    assert (config.objective.type, config.phase.candidates, config.training.teacher_warmup) == ("candidate", 32, 0)
    assert config.training.learning_rate == pytest.approx(2e-4 / 10)


@pytest.mark.parametrize(
    ("settings", "rate"), [([], 5e-5), (["student.merge={scale: 1}"], 5e-5), (["student.merge=null"], 2e-4)]
)
def test_a_merged_start_gets_a_gentle_rate_however_far_the_teachers_moved(tmp_path, models, settings, rate):
    far_moved = rule.Weights(SIZE, {"left": 1e-2, "right": 2e-2}, {"left": 0.1, "right": 0.2})
    config = decided(auto(tmp_path, models, "training.updates=100", *settings), far_moved, {"a": NEAR, "b": FAR})
    assert config.training.learning_rate == pytest.approx(rate)


@pytest.mark.parametrize(
    ("settings", "answers", "reduction"),
    [
        ([], FAR, "token"),
        ([], NEAR, "sequence"),
        (["student.merge=null"], FAR, "sequence"),
        (["objective.type=topk_kl"], FAR, "sequence"),
        (["objective.reduction=sequence"], FAR, "sequence"),
    ],
)
def test_a_merge_that_is_still_far_counts_every_token_equally(tmp_path, models, settings, answers, reduction):
    assert decided(auto(tmp_path, models, *settings), OWN, {"a": answers}).objective.reduction == reduction


@pytest.mark.parametrize(
    ("settings", "answers", "ratio"),
    [
        (["teachers.left.vocabulary=own"], FAR, 0.2),
        (["teachers.left.vocabulary=own"], NEAR, 1),
        (["teachers.left.vocabulary=own", "training.learning_rate=1e-5"], FAR, 1),
        ([], FAR, 1),
    ],
)
def test_the_rate_steps_down_if_only_the_sampled_token_is_scored(tmp_path, models, settings, answers, ratio):
    config = decided(auto(tmp_path, models, *settings), FOREIGN, {"a": answers})
    assert config.training.schedule.on_policy_ratio == ratio


@pytest.mark.parametrize("answers", [{"a": NEAR, "b": FAR}, {}], ids=["one is far", "not measured"])
def test_far_strangers_give_a_warm_up_and_forward_kl(tmp_path, models, answers):
    config = decided(auto(tmp_path, models, "training.updates=100"), FOREIGN, answers)
    assert (config.student.merge, config.phase.uses_teacher_top_k, config.phase.candidates) == (
        None,
        True,
        64 if answers else 16,
    )
    assert 0 < config.training.teacher_warmup < 100
    assert config.training.learning_rate == pytest.approx(WIDTH_RATE / 1000)


def test_what_the_user_set_is_kept_even_if_it_is_the_default(tmp_path, models):
    settings = ["student.merge=null", "objective={type: candidate, top_k: 16}", "training.learning_rate=1e-6"]
    config = auto(tmp_path, models, *settings, "training.teacher_warmup=0", "training.schedule.type=constant")
    assert rule.open_keys(resolve(config)) == []
    assert decided(config, OWN, {"a": FAR}).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("setting", "kind"), [("objective.top_k=8", "topk_kl"), ("objective.refresh=true", "candidate")]
)
def test_a_key_of_every_objective_leaves_the_type_open_also_in_a_dumped_config(tmp_path, models, setting, kind):
    (tmp_path / "dumped.yaml").write_text(dump_config(auto(tmp_path, models, setting), tmp_path))
    assert decided(load_config(tmp_path / "dumped.yaml"), FOREIGN, {"a": FAR}).objective.type == kind


def test_an_objective_from_python_is_kept(tmp_path, models):
    config = RunConfig(**auto_recipe(tmp_path, models), objective=TopkKlConfig())
    assert decided(config, FOREIGN, {"a": FAR}).objective.direction == "reverse"


def test_another_temperature_gets_an_objective_that_allows_it(tmp_path, models):
    config = auto(tmp_path, models, "sampling.temperature=0.7")
    assert decided(config, OWN, {"a": NEAR}).objective.type == "topk_kl"
    write_manifest(config)  # It is written before the choice is made, and the next start must be able to read it.
    assert differences(config) == []


def test_the_choices_fit_the_settings_beside_them(tmp_path, models):
    settings = ["objective.domain_weights=gap", "training.schedule.warmup_updates=3"]
    config = decided(auto(tmp_path, models, *settings), FOREIGN, {"a": FAR})
    assert (config.objective.type, config.phase.uses_teacher_top_k) == ("topk_kl", False)
    assert (config.training.schedule.type, config.training.schedule.warmup_updates) == ("linear", 3)


def test_negative_rewards_after_a_warm_up_are_no_collapse(tmp_path, models):
    health = health_of(auto(tmp_path, models, "training.updates=40"))
    for update in range(1, 41):
        figures = {"truncated": 0, "reward": None if update <= 10 else -1.0}
        row = {"update": update, "loss": 1, "samples": {"a": 64}, "tokens": {"a": 64}, "domains": {"a": figures}}
        assert health.add(row | {"teacher_warmup": update <= 10}) == {}
    assert health.sound_until == 37


@pytest.mark.parametrize("setting", ["student.lora={}", "domains.b.teacher=left"])
def test_an_adapter_or_a_single_teacher_is_not_merged(tmp_path, models, setting):
    assert decided(auto(tmp_path, models, setting), OWN, {"a": NEAR}).student.merge is None


def test_a_rate_is_not_chosen_for_another_optimiser(tmp_path, models):
    with pytest.raises(InputError, match="only for adamw"):
        check(auto(tmp_path, models, "training.optimizer=sgd"))


def test_the_far_teacher_warning_names_the_key(tmp_path, models):
    assert "`strategy: auto`" in distances_of(auto(tmp_path, models, "strategy=manual"), {"a": 3.0})[1][0]


@pytest.mark.parametrize(("warmup", "verb"), [(0, "set"), (2, "raise")])
def test_no_warning_names_an_objective_that_a_teacher_rules_out(tmp_path, models, warmup, verb):
    settings = ["strategy=manual", "objective.type=advantage", "teachers.right.vocabulary=own"]
    config = auto(tmp_path, models, *settings, f"training.teacher_warmup={warmup}")
    [warning] = distances_of(config, {"a": 3.0})[1]
    assert f"{verb} `training.teacher_warmup`" in warning and "topk_kl" not in warning
    diverged = health_of(config).add({"update": 3, "weight_growth": 100})["diverged"]
    assert "`training.teacher_warmup`" in diverged and "topk_kl" not in diverged


def test_weights_tell_descendants_from_strangers(tmp_path, models, family):
    teachers = {
        "noisy": {"model": family["left"]},
        "adapted": {"model": models["student"], "adapter": write_adapter(tmp_path / "adapter", models["student"], 0)},
        "same": {"model": models["student"]},
        "stranger": {"model": models["left"]},
        "wider": {"model": write_model(tmp_path / "wider", hidden_size=64)},
    }
    tree = auto_recipe(tmp_path, models)
    tree |= {"teachers": teachers, "domains": {name: tree["domains"]["a"] | {"teacher": name} for name in teachers}}
    (tmp_path / "run").mkdir()
    weights = measuring.compare_weights(build_config(tree, [], "test", tmp_path))
    assert (weights.size.width, weights.moved["noisy"]) == (32, pytest.approx(0.01, rel=0.05))
    assert weights.shares["stranger"] == pytest.approx(2**0.5, rel=0.05)
    assert weights.moved["same"] == 0 < weights.moved["adapted"] and "wider" not in weights.moved
    assert set(weights.descended) - {"adapted"} == {"noisy"}


def test_answers_give_the_kl_and_the_coverages(tmp_path):
    logits = {"student": {9: 4}, "left": {10: 5}, "right": {9: 4}}
    paths = {name: write_model(tmp_path / name, edit=fixed_logits(found)) for name, found in logits.items()}
    p, q = (np.r_[np.exp(top), np.ones(len(WORDS) - 1)] / (np.exp(top) + len(WORDS) - 1) for top in (4, 5))

    config = auto(tmp_path, paths, "sampling.max_tokens=32")
    answers = beside_services(config, lambda config: measuring.compare_answers(resolve(config), {}))
    assert answers["a"].reverse_kl == pytest.approx((p * np.log(p / np.roll(q, 1))).sum(), abs=0.2)
    assert answers["b"].reverse_kl == pytest.approx(0, abs=1e-4)
    assert answers["a"].student_coverage == pytest.approx([p[:k].sum() for k in rule.TOP_KS], abs=1e-3)
    assert answers["a"].teacher_coverage == pytest.approx([q[:k].sum() for k in rule.TOP_KS], abs=1e-3)


def test_a_run_prints_its_choices_and_keeps_them_when_it_resumes_from_its_mirror(tmp_path, train, family):
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(auto_recipe(tmp_path, family)))
    mirror, output = f"mirror=file://{tmp_path}/mirror", tmp_path / "run"
    errors = train(config, mirror)
    manifest = read_json(output / "manifest.json")
    assert all(reason in errors for reason in manifest["choices"]["reasons"]) and "were trained from" in errors
    assert manifest["merge"]["teachers"] == manifest["config"]["student"]["merge"]["teachers"] == ["left", "right"]
    assert "objective.reduction" in manifest["choices"]["open"]  # Seeds that chose differently are one variant.
    rate = manifest["choices"]["settings"]["training.learning_rate"]
    assert read_lines(output / "metrics.jsonl")[0]["learning_rate"] == rate
    with pytest.raises(InputError, match="holds another run"):
        train(config, "training.learning_rate=1")
    output.rename(tmp_path / "lost")
    train(config, mirror, "training.updates=8")  # A new run of 8 updates would get another rate.
    resumed = read_json(output / "manifest.json")
    assert resumed["choices"] == manifest["choices"] and resumed["config"]["training"]["learning_rate"] == rate
    assert read_lines(output / "metrics.jsonl")[4]["learning_rate"] == pytest.approx(rate / 2)


def test_a_run_that_diverges_goes_back_on_every_rank(tmp_path, train, models):
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(auto_recipe(tmp_path, models)))
    settings = ["training.learning_rate=0.6", "training.ranks=2", "restarts=0", "domains.b.teacher=left"]
    said = train(config, *settings, "training.max_lag=0", "training.updates=2")
    setbacks, summary = read_json(tmp_path / "run/manifest.json")["setbacks"], read_json(tmp_path / "run/summary.json")
    assert [setback["learning_rate"] for setback in setbacks] == pytest.approx([0.2])
    assert "The run went back to update 0" in said
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert ([row["update"] for row in rows], rows[0]["learning_rate"]) == ([1, 2], pytest.approx(0.2))
    assert summary["ledger"] == {"issued": 24, "trained": 24, "pending": 0, "dropped": {}}
    optimizer = dcp.FileSystemReader(tmp_path / "run/checkpoints/update-000002")
    steps = {key: torch.zeros(()) for key in optimizer.read_metadata().state_dict_metadata if key.endswith(".step")}
    dcp.load(steps, storage_reader=optimizer, no_dist=True)
    assert {float(step) for step in steps.values()} == {2}
    assert "diverged" not in summary["warnings"]


def test_a_run_that_diverges_a_fourth_time_fails(tmp_path, train, models):
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(auto_recipe(tmp_path, models)))
    with pytest.raises(RunError, match=r"lower training\.learning_rate than 3\.7.*No model was written"):
        train(config, "training.learning_rate=100", ONE_TEACHER, "training.teacher_warmup=0", "training.max_lag=0")
    assert len(read_json(tmp_path / "run/manifest.json")["setbacks"]) == 4 and not (tmp_path / "run/model").exists()


def test_no_trainer_pod_spends_a_retry_on_a_setback():
    own = f'{{"exit_status": {SetbackError.exit_status}, "cause": "went back"}}'
    peer = {"exit_status": SetbackError.exit_status, "cause": "went back"}
    for causes, left in (([own], None), ([own], peer), ([], peer)):
        assert repr(blame(causes, 1, left)) == repr(SetbackError("went back"))
