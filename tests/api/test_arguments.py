"""What the Python API makes of its arguments, with no service started. tests/python_lane has whole runs."""

import copy
import functools
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import yaml

import mopd
from launching import read_json, read_lines
from mopd.config import DomainConfig, GrpoConfig, RunConfig, StudentConfig
from mopd.config.from_python import validated
from mopd.launch.cluster.plan import make_plan
from mopd.launch.cluster.site import load_site
from mopd.runs.code import describe_user_code
from mopd.runs.identity import compare_runs
from mopd.runs.manifest import public_settings
from mopd.tasks import user_code
from mopd.tasks.workers import Job, Workers

ROOT = Path(__file__).parents[2]


def tree(task="exact", train="rows.jsonl"):
    domains = {"a": {"train": train, "task": task}}
    return {"output": "run", "student": {"model": "team/student"}, "domains": domains, "objective": {"type": "grpo"}}


def resolve(config, overrides=None):
    with validated(config, overrides) as ready:
        return ready


def file_of(config):
    return Path(config.domains["a"].task.rpartition(":")[0])


@pytest.mark.slow
def test_importing_mopd_needs_only_the_standard_library_and_its_functions_need_no_torch():
    program = """
import sys
before = set(sys.modules)
import mopd
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
from mopd import *
print({"torch", "transformers", "cloudpickle"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "{'mopd'}\nset()\n"


def test_the_docs_list_the_exported_names():
    [row] = [line for line in (ROOT / "docs/running.md").read_text().splitlines() if line.startswith("| `mopd` |")]
    assert sorted(row.split("`")[3::2]) == sorted(mopd.__all__)


def test_a_file_a_dict_and_a_run_config_give_one_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(yaml.safe_dump(tree(train=["a.jsonl", "b.jsonl"])))
    given = tree(train=(Path("a.jsonl"), "b.jsonl")) | {"output": Path("run")}
    built = RunConfig(
        output="run",
        student=StudentConfig(model="team/student"),
        domains={"a": DomainConfig(train=("a.jsonl", "b.jsonl"), task="exact")},
        objective=GrpoConfig(),  # Its `type` is a default, and must not be lost.
    )
    before, overrides = copy.deepcopy(given), {"training.updates": 7, "domains.a.eval": Path("dev.jsonl")}
    first, *others = (resolve(form, overrides) for form in ("run.yaml", Path("run.yaml"), given, built))
    assert others == [first] * 3 and given == before
    assert (first.output, first.objective.type, first.training.updates) == (tmp_path / "run", "grpo", 7)
    assert first.domains["a"].train == (str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl"))
    assert resolve(first, {"objective.type": "sft"}).objective.type == "sft"


def test_a_files_paths_start_from_the_file_and_an_overrides_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("configs").mkdir()
    Path("configs/run.yaml").write_text(yaml.safe_dump(tree()))
    domain = resolve("configs/run.yaml", {"domains.a.eval": "dev.jsonl"}).domains["a"]
    assert (domain.train, domain.eval) == (str(tmp_path / "configs/rows.jsonl"), str(tmp_path / "dev.jsonl"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mopd.train(7), "a config is a path, a dict or a RunConfig"),
        (lambda: mopd.train("missing.yaml"), "cannot read the config missing.yaml"),
        (lambda: mopd.train(tree(), ["seed=1"]), "overrides: give a dict"),
        (lambda: mopd.train(tree(), {"training..updates": 1}), "is not a key"),
        (lambda: mopd.train(tree(), {"training.updatse": 1}), r"training\.updatse: unknown key \(did you mean updates"),
        (lambda: mopd.train(tree() | {"training": {"updates": 1, "epochs": 1}}), "remove one of them"),
        (lambda: mopd.train(tree(functools.partial(print, threading.Lock()))), r"domains\.a\.task: .*cannot be sent"),
        (lambda: mopd.evaluate(tree(), "team/student", split="train"), "split: choose"),
        (lambda: mopd.evaluate(tree(), None), "model: give a folder"),
        (lambda: mopd.open_run(ROOT / "docs"), "is not a run's folder"),
    ],
)
def test_bad_arguments_are_input_errors(call, message):
    with pytest.raises(mopd.InputError, match=message):
        call()


def test_a_closure_reaches_a_grading_worker_through_a_private_file_that_is_then_removed():
    weight = 0.25
    with validated(tree(lambda response, row: weight * len(response) + row["bonus"]), None) as config:
        assert [path.stat().st_mode & 0o777 for path in (file_of(config), file_of(config).parent)] == [0o600, 0o700]
        job = Job.reward(config.domains["a"].task, "ab", {"bonus": 1}, 60)
        assert Workers(1).submit(job).result() == {"reward": 1.5}
    assert not file_of(config).parent.exists()
    with pytest.raises(mopd.RunError, match=r"was a Python callable.*pass it to one of them again"):
        user_code.load(config.domains["a"].task)


def test_a_pickle_that_others_could_have_written_is_not_loaded():
    with validated(tree(lambda response, row: 1.0), None) as config:
        file_of(config).chmod(0o666)
        with pytest.raises(mopd.RunError, match="was a Python callable"):
            user_code.load(config.domains["a"].task)


def test_a_run_is_recognised_by_the_digest_and_the_name_of_its_callable():
    def manifest(task):
        with validated(tree(task), None) as config:
            return {"config": public_settings(config), "user_code": describe_user_code(config.named_code)}

    first = manifest(lambda response, row: 1.0)
    assert compare_runs(first, manifest(lambda response, row: 1.0)) == []
    assert compare_runs(first, manifest(lambda response, row: 0.0)) == ["domains.a.task has other code in the callable"]
    assert compare_runs(first, manifest(max)) == ["domains.a.task was a.cloudpickle:lambda and is a.cloudpickle:max"]


def test_a_callable_is_not_submitted_to_a_cluster():
    config = resolve(tree(lambda response, row: 1.0, train="s3://bucket/rows.jsonl"))
    with pytest.raises(mopd.InputError, match=r"domains\.a\.task: a Python callable cannot be sent to pods"):
        make_plan(config, load_site(ROOT / "recipes/site.yaml"), "run")


def test_a_stored_run_opens_and_so_does_one_that_has_only_started(tmp_path):
    with tarfile.open(ROOT / "tests/released/run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = mopd.open_run(str(folder := tmp_path / "run"))
    assert (run.summary, run.manifest) == (read_json(folder / "summary.json"), read_json(folder / "manifest.json"))
    assert run.metrics == read_lines(folder / "metrics.jsonl") and len(run.metrics) == 2
    assert (run.model_path / "model.safetensors").exists()
    (folder / "summary.json").unlink(), (folder / "metrics.jsonl").unlink()
    assert (mopd.open_run(folder).summary, mopd.open_run(folder).metrics) == ({}, [])
