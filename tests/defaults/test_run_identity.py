"""A score belongs to what produced it. The tests share one real LoRA run, which each finds as it was left."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import mopd
from launching import read_json
from mopd.base.errors import InputError, RunError
from mopd.cli.results import campaign as run_campaign_command
from mopd.config.campaign_file import load_campaign
from mopd.config.config_file import load_config
from mopd.evaluation.offline import score_model
from mopd.launch import campaign
from mopd.launch.changes import check_next_run
from mopd.launch.local.launcher import launch
from mopd.launch.pods import check as pod_check
from mopd.launch.pods.trainer import Pod
from mopd.prepare.checks.check import check
from mopd.prepare.finished import mend_export
from mopd.reports.comparing.comparison import compare
from mopd.reports.comparing.runs import find_runs
from mopd.rpc.serving import Ports
from mopd.runs import provenance
from mopd.runs.export import export, find_checkpoint
from mopd.runs.verify import verify
from support import puzzle_rows, write_model, write_rows

REWARDS = "from marks import MARK\n\ndef score(response, row):\n    return MARK\n"
CONFIG = {
    "output": "out/v/seed-0",
    "strategy": "manual",
    "student": {"model": "./base", "lora": {"rank": 2}},
    "teachers": {"a": {"model": "./teacher"}, "unused": {"model": "./base"}},
    "domains": {"a": {"task": "rewards.py:score", "samples_per_update": 4}},
    "sampling": {"max_tokens": 2},
    "training": {"updates": 1, "learning_rate": 1e-3},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, train):
    home = tmp_path_factory.mktemp("identity")
    (folder := home / "work/project").mkdir(parents=True)
    write_model(folder / "base"), write_model(folder / "teacher", seed=1)
    for seed, split in enumerate(("train", "eval", "test")):
        write_rows(folder / f"{split}.jsonl", puzzle_rows(4, seed))
    splits = {split: f"{split}.jsonl" for split in ("train", "eval", "test")}
    (folder / "run.yaml").write_text(yaml.safe_dump(CONFIG | {"domains": {"a": CONFIG["domains"]["a"] | splits}}))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "marks.py").write_text("MARK = 1.0\n")
    (folder / "campaign.yaml").write_text("config: run.yaml\noutput: out\nvariants: {v: {}}")
    train(folder / "run.yaml")
    compare(find_runs([folder / "out"]), "test")
    shutil.copytree(home / "work", home / "kept")
    return home


@pytest.fixture
def project(trained):
    shutil.rmtree(trained / "work")
    return shutil.copytree(trained / "kept", trained / "work") / "project"


def run_of(project):
    return project / CONFIG["output"]


def configured(project, *overrides):
    return load_config(project / "run.yaml", overrides)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_reward(project):
    (project / "rewards.py").write_text(REWARDS.replace("return MARK", "return 0.0"))


def edit_import(project):
    (project / "marks.py").write_text("MARK = 0.0  # edited\n")


def retrain_teacher(project):
    write_model(project / "teacher", seed=5)


@pytest.mark.parametrize(
    ("change", "overrides", "named"),
    [
        (edit_reward, [], r"domains\.a\.task.*on_change=restart.*on_change=continue"),
        (edit_import, ["training.updates=2"], r"domains\.a\.task.*marks\.py"),
        (retrain_teacher, [], r"teachers\.a\.model.*on_change=restart"),
        (retrain_teacher, ["training.updates=2", "on_change=continue"], r"teachers\.a\.model"),
    ],
)
def test_a_change_is_refused_and_nothing_is_written(project, train, change, overrides, named):
    change(project)
    before = contents(project / "out")
    with pytest.raises(InputError, match=named):
        check(configured(project, *overrides))
    with pytest.raises(InputError, match=named):
        train(project / "run.yaml", *overrides)
    with pytest.raises(InputError, match=named):  # It is not retried, as a store that is down would be.
        pod_check.main(configured(project, *overrides), None)
    with pytest.raises(InputError, match=named):
        campaign.run_campaign(load_campaign(project / "campaign.yaml", overrides))
    assert contents(project / "out") == before | {project / "out/.lock": b""}


def test_a_change_after_the_checks_leaves_a_completed_run_completed(project):
    retrain_teacher(project)
    with pytest.raises(InputError, match=r"teachers\.a\.model"):
        launch(configured(project, "training.updates=2"), 0, lambda _: None)
    assert read_json(run_of(project) / "summary.json")["status"] == "completed"


def test_restart_moves_the_run_aside_once_every_check_has_passed(project, train):
    edit_reward(project)
    run, first, second = (run_of(project).with_name(f"seed-0{end}") for end in ("", ".1", ".2"))
    first.mkdir()
    before = contents(run)
    notes = check_next_run(configured(project, "on_change=restart")).notes
    assert any(f"would move to {second}" in note for note in notes)
    with pytest.raises(InputError, match="stop_token_ids"):
        train(project / "run.yaml", "on_change=restart", "sampling.stop_token_ids=[5000]")
    inside = shutil.copy(project / "train.jsonl", run / "rows.jsonl")
    with pytest.raises(InputError, match=r"domains\.a\.train.*would move"):
        train(project / "run.yaml", "on_change=restart", f"domains.a.train={inside}")
    inside.unlink()
    assert contents(run) == before and not second.exists()
    assert str(second) in train(project / "run.yaml", "on_change=restart")
    assert [read_json(path / "summary.json")["eval"]["a"]["final"] for path in (second, run)] == [1, 0]
    assert [found.folder.root for found in find_runs([project / "out"])] == [run]


def test_continue_takes_up_a_finished_run_and_its_mirror_once(project, train):
    settings = ["on_change=continue", f"mirror=file://{project}/mirror"]
    assert "already finished" in train(project / "run.yaml", *settings)
    edit_import(project)
    assert "already finished" not in train(project / "run.yaml", *settings)
    assert "already finished" in train(project / "run.yaml", *settings)
    for folder in (run_of(project), project / "mirror"):
        assert read_json(folder / "manifest.json")["scoring"] == 1
        assert read_json(folder / "summary.json")["status"] == "completed"


@pytest.mark.parametrize("on_change", ["restart", "continue"])
def test_no_trainer_pod_takes_a_changed_run_for_finished(project, monkeypatch, on_change):
    edit_reward(project)
    config, attempts = configured(project, f"on_change={on_change}"), []
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "1")

    async def attempt(pod):
        attempts.append(pod)

    async def both():
        second = asyncio.create_task(Pod(config, 1, "pods", [], Ports())._work())
        await asyncio.sleep(0.5)  # The first pod's checks take longer than the second pod's start.
        await asyncio.to_thread(pod_check.main, config, None)
        await second

    monkeypatch.setattr(Pod, "_attempt", attempt)
    asyncio.run(both())
    assert len(attempts) == 1 and run_of(project).with_name("seed-0.1").exists() == (on_change == "restart")


def test_another_lambda_is_another_run(project, nursery):
    def settings(mark):
        return {"domains.a.task": lambda response, row: mark, "output": project / "lambdas"}

    assert mopd.train(project / "run.yaml", settings(1.0), progress=False).summary["eval"]["a"]["final"] == 1
    assert mopd.train(project / "run.yaml", settings(1.0), progress=False).summary["status"] == "completed"
    with pytest.raises(InputError, match=r"domains\.a\.task"):
        mopd.train(project / "run.yaml", settings(0.0), progress=False)


def test_a_stored_run_without_a_digest_is_compared_by_name(project):
    manifest = read_json(path := run_of(project) / "manifest.json")
    manifest["config"]["strategy"] = None
    manifest["config"]["teachers"]["a"]["chat_template"] = "student"
    manifest.pop("rows", None)
    path.write_text(json.dumps(manifest | {"user_code": {}}))
    edit_reward(project)
    assert check(configured(project)).notes == check(configured(project, "on_change=restart")).notes
    shutil.copy(project / "rewards.py", project / "other.py")
    with pytest.raises(InputError, match=r"was rewards\.py:score and is other\.py:score"):
        check(configured(project, f"domains.a.task={project}/other.py:score"))


def test_a_model_that_was_copied_is_read_once(project, train, monkeypatch):
    train(project / "run.yaml")  # The fixture's copy has new times, so another process reads it here.
    read = []
    monkeypatch.setattr(provenance, "sha256", lambda path: read.append(path.name) or "")
    check(configured(project.rename(project.with_name("renamed"))))
    assert "model.safetensors" not in read


def test_an_adapter_is_never_put_on_other_weights(project, tmp_path):
    run = run_of(project)
    write_model(project / "base", seed=7)
    before, checkpoint = contents(run / "model"), find_checkpoint(run)
    as_teacher = configured(project, f"output={tmp_path}/next", f"teachers.a.model={checkpoint}")
    for use in (
        lambda: export(checkpoint, tmp_path / "model", tmp_path / "adapter", "float32"),
        lambda: mend_export(configured(project, "training.export_dtype=bfloat16")),
        lambda: score_model(configured(project), str(checkpoint), "eval"),
        lambda: score_model(configured(project), str(run / "adapter"), "eval"),
        lambda: check(as_teacher),
    ):
        with pytest.raises(InputError, match=r"base.* has other files"):
            use()
    assert contents(run / "model") == before and not (tmp_path / "model").exists()


@pytest.mark.parametrize("old_place_is_reused", [False, True])
def test_a_renamed_folder_exports_verifies_and_compares(project, tmp_path, old_place_is_reused):
    run = run_of(project.rename(project.with_name("renamed")))
    if old_place_is_reused:
        write_model(project / "base", seed=7), write_rows(project / "train.jsonl", puzzle_rows(4, 9))
        edit_reward(project)
    export(find_checkpoint(run), tmp_path / "model", tmp_path / "adapter", "float32")
    weights = [load_file(folder / "model/model.safetensors") for folder in (tmp_path, run)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert Path(read_json(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"]).parent.name == "renamed"
    assert "domains.a.train" in verify(run)
    (run / "test.json").unlink()
    assert compare(find_runs([run]), "test")["runs"][0]["mean"] == 1


def test_a_renamed_folder_resumes(project, train):
    renamed = project.rename(project.with_name("renamed"))
    assert "resuming after update 1" in train(renamed / "run.yaml", "training.updates=2")
    assert read_json(run_of(renamed) / "summary.json")["updates"] == 2


def test_a_base_that_moved_alone_is_found_through_the_config(project, train):
    base = (project / "base").rename(project / "elsewhere")
    said = train(project / "run.yaml", f"student.model={base}", "training.export_dtype=bfloat16")
    assert "exported again" in said


def test_test_scores_are_not_kept_or_made_for_other_code_or_weights(project):
    run = run_of(project)
    edit_import(project)
    with pytest.raises(InputError, match=r"marks\.py.*on_change=continue"):
        compare(find_runs([run]), "test")
    (project / "marks.py").write_text("MARK = 1.0\n")
    (run / "test.json").unlink()
    shutil.copy(project / "teacher/model.safetensors", run / "model")
    with pytest.raises(InputError, match=r"model\.safetensors is not what the run wrote"):
        compare(find_runs([run]), "test")


def test_a_campaign_compares_the_variants_that_finished_and_then_fails(project, monkeypatch):
    def diverge(config, title):
        raise RunError("the run diverged")

    monkeypatch.setattr(campaign, "run", diverge)
    path = project / "campaign.yaml"
    path.write_text("config: run.yaml\noutput: out\nvariants: {v: {}, wild: {training.learning_rate: 9}}")
    with pytest.raises(RunError, match="wild, seed 0: the run diverged"):
        run_campaign_command(path)
    assert list(read_json(project / "out/comparison.json")["variants"]) == ["v"]
    assert (project / "out/comparison.html").exists()
