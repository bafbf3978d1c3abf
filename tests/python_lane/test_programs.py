"""The Python API in real programs: a notebook, a thread, and scripts that fail or are interrupted."""

import json
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
import yaml
from nbclient import NotebookClient

import launching
import mopd
from support import puzzle_rows, write_rows

# The program adopts its orphaned descendants, so that a process which outlives its parent is noticed too.
PRELUDE = """
import ctypes, json, os, signal, tempfile, threading, time
from pathlib import Path
import psutil
import mopd

assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
config = json.loads(Path("config.json").read_text())

def handlers():
    return [signal.getsignal(number) for number in signal.valid_signals()]

def assert_clean(before):
    assert handlers() == before
    assert not list(Path(tempfile.gettempdir()).glob("mopd-*"))
    family = psutil.Process().children(recursive=True)
    deadline = time.monotonic() + 5  # SIGKILL takes a moment to end a process.
    while left := [process.cmdline() for process in family if process.status() != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, left

def signal_when(path, number):
    def send():
        while not (Path(path).exists() and Path(path).stat().st_size):
            time.sleep(0.05)
        os.kill(os.getpid(), number)
    threading.Thread(target=send, daemon=True).start()
"""


@pytest.fixture(autouse=True)
def config(tmp_path, models, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    rows = write_rows(tmp_path / "rows.jsonl", puzzle_rows(40, 0))
    tree = {
        "output": "run",
        "student": {"model": models["student"]},
        "domains": {"a": {"train": rows, "holdout": 8, "samples_per_update": 32}},
        "objective": {"type": "grpo", "group_size": 8},
        "sampling": {"max_tokens": 4},
        "rollout": {"engine": {"device": "cpu"}},
        "training": {"updates": 2, "learning_rate": 1e-2, "max_lag": 0, "device": "cpu"},
    }
    (tmp_path / "config.json").write_text(json.dumps(tree))
    return tree


def script(tmp_path, text):
    """It is not in the working directory, so only the script itself can import the files beside it."""
    (tmp_path / "code").mkdir(exist_ok=True)
    (tmp_path / "code/program.py").write_text(PRELUDE + text)
    return [sys.executable, "code/program.py"]


def run_script(tmp_path, text, status=0):
    done = subprocess.run(script(tmp_path, text), capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stderr
    return done


def test_a_notebook_trains_with_a_lambda_as_its_reward():
    cells = [
        PRELUDE + "import asyncio, torch\nassert asyncio.get_running_loop().is_running()",
        "config['domains']['a']['task'] = lambda response, row: sum(w.startswith(digit) for w in response.split()) / 4",
        "digit, before = '1', handlers()\nrun = mopd.train(config, {'training.updates': 20})\nassert_clean(before)",
        "before = handlers()\nscores = mopd.evaluate(config, run.model_path)\nassert_clean(before)",
        "print(scores['a']['score'])",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=280).execute()
    scores = mopd.open_run("run").summary["eval"]["a"]
    assert scores["baseline"] < 0.4 and scores["final"] > 0.7
    assert float(notebook.cells[-1].outputs[0].text) == pytest.approx(scores["final"])
    assert "grpo 20/20" in json.dumps(notebook.cells[2].outputs)


def test_a_thread_trains_quietly_with_a_closure_in_the_grading_workers(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text("def total(text):\n    return sum(text.encode())\n")
    done = run_script(
        tmp_path,
        """
from concurrent.futures import ThreadPoolExecutor
import neighbour

def scaled(factor):
    def reward(response, row):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only a worker's main thread may do this.
        return factor * neighbour.total(response)
    return reward

overrides, before = {"domains.a.task": scaled(0.125), "grading.own_functions": "process"}, handlers()
run = ThreadPoolExecutor().submit(mopd.train, config, overrides, progress=False).result()
assert_clean(before)
assert run == mopd.open_run("run") == mopd.train(config, overrides, progress=False)
assert "torch" not in __import__("sys").modules
""",
    )
    assert (done.stdout, done.stderr) == ("", "")
    answers = launching.read_lines(tmp_path / "run/samples/version-000002.jsonl")
    assert answers and all(answer["reward"] == sum(answer["response"].encode()) / 8 for answer in answers)
    # None of these has the function.
    for command in ("verify", "report", "compare"):
        launching.mopd(command, "run")
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(mopd.open_run("run").manifest["config"]))
    assert "was a Python callable" in launching.mopd("check", "again.yaml", status=2).stderr


def test_signals_save_a_checkpoint_and_then_have_their_usual_effect_and_another_program_resumes(tmp_path):
    run_script(
        tmp_path,
        """
signal.signal(signal.SIGINT, signal.default_int_handler)
config["domains"]["a"]["task"], before = lambda response, row: len(response), handlers()
signal_when("run/metrics.jsonl", signal.SIGINT)
try:
    mopd.train(config, {"training.updates": 100_000})
except KeyboardInterrupt:
    assert_clean(before)
    raise SystemExit(7)
""",
        status=7,
    )
    stopped = mopd.open_run("run").summary
    assert stopped["status"] == "interrupted" and stopped["updates"] > 0
    done = run_script(
        tmp_path,
        f"""
config["domains"]["a"]["task"] = lambda response, row: len(response)
signal_when("run/checkpoints/update-{stopped["updates"] + 1:06d}", signal.SIGTERM)
mopd.train(config, {{"training.updates": 100_000, "training.checkpoint_every": 1, "training.keep_checkpoints": 99}})
""",
        status=-signal.SIGTERM,
    )
    assert f"resuming after update {stopped['updates']}" in done.stderr
    summary = mopd.open_run("run").summary
    assert summary["status"] == "interrupted" and summary["updates"] > stopped["updates"]
    assert not list(tmp_path.glob("temporary/mopd-*"))


def test_failures_and_an_interrupted_check_leave_nothing_behind(tmp_path):
    done = run_script(
        tmp_path,
        """
signal.signal(signal.SIGINT, signal.default_int_handler)
before = handlers()

def stuck(response, row):
    Path("stuck").write_text("yes")
    time.sleep(1000)

signal_when("stuck", signal.SIGINT)
for task, overrides in [
    (stuck, {"grading.own_functions": "process"}),
    (lambda response, row: row["missing"], {}),
    (lambda response, row: os.kill(os.getppid(), signal.SIGKILL), {"domains.a.try_task": False, "restarts": 0}),
]:
    try:
        mopd.train(config, {"domains.a.task": task, **overrides})
    except (KeyboardInterrupt, mopd.InputError, mopd.RunError) as error:
        print(isinstance(error, mopd.RunError), isinstance(error, mopd.InputError), str(error).partition("\\n")[0])
    assert_clean(before)
""",
    )
    interrupted, refused, failed = done.stdout.splitlines()
    assert interrupted == "False False "
    assert (
        refused.startswith("False True domains.a.task: ") and "raised KeyError: 'missing' (<lambda>, line " in refused
    )
    assert failed == "True False rollout-0 was killed by SIGKILL"
    assert mopd.open_run("run").summary["status"] == "failed"


def test_an_evaluation_ends_when_its_caller_is_killed(tmp_path):
    text = """
config["domains"]["a"]["task"] = lambda response, row: Path("stuck").touch() or time.sleep(1000)
overrides = {"grading.own_functions": "process", "grading.workers": 1, "timeouts.reward": 999}
mopd.evaluate(config, config["student"]["model"], overrides=overrides)
"""
    with subprocess.Popen(script(tmp_path, text)) as program:
        while not (tmp_path / "stuck").exists():
            assert program.poll() is None
            time.sleep(0.1)
        family = psutil.Process(program.pid).children(recursive=True)
        program.kill()
    assert len(family) == 2  # the evaluation and its grading worker
    deadline = time.monotonic() + 30
    while any(map(launching.is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
