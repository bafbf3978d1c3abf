"""No lane runs the benchmarks. Here each is imported, and `make lint` checks their calls with mypy."""

import importlib
import runpy
from argparse import Namespace
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# It runs in the environment that has TRL.
ELSEWHERE = {"trl_side"}


@pytest.fixture(autouse=True)
def on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize("name", sorted({path.stem for path in BENCHMARKS.glob("*.py")} - ELSEWHERE))
def test_a_benchmark_imports_and_says_what_it_measures(name):
    assert runpy.run_path(str(BENCHMARKS / f"{name}.py"))["__doc__"]


@pytest.mark.parametrize(
    ("cost", "is_flagged"),
    [
        (lambda size: 8.0, False),
        (lambda size: 8 + size / 1000, False),
        (lambda size: 8 + size, False),
        (lambda size: 8 + size**1.5, True),
        (lambda size: 8 + size**2 / 500, True),  # still less than ten times the small input's cost
    ],
)
def test_growth_is_seen_behind_a_long_start(cost, is_flagged):
    commands, sizes = runpy.run_path(str(BENCHMARKS / "commands.py")), [1, 10, 100]
    growth = commands["growth"](sizes, list(map(cost, sizes)))
    assert (growth > commands["TOLERANCE"]) == is_flagged


@pytest.mark.parametrize(
    ("seconds", "tried", "best"),
    [
        ({4: 5, 8: 4, 16: 6}, [4, 8, 16], 8),
        ({4: 5, 8: 6, 2: 4, 1: 3}, [4, 8, 2, 1], 1),
        ({4: 5, 8: 6, 2: 7}, [4, 8, 2], 4),
        ({4: None, 2: None, 1: 9}, [4, 2, 1], 1),  # Two run out of memory.
    ],
)
def test_the_search_of_trls_settings_goes_on_while_it_gains(monkeypatch, tmp_path, seconds, tried, best):
    trl_jobs = importlib.import_module("trl_jobs")

    def run(job, *_):
        assert (job["updates"], job["rows"]) == (1, [0, 1])
        if not (taken := seconds[job["settings"]["micro_batch"]]):
            raise SystemExit("torch.OutOfMemoryError")
        taken -= job["settings"]["dtype"] == "float32"
        return {"settings": job["settings"], "seconds": taken, "ends": [taken], "tokens": [1]}

    monkeypatch.setattr(trl_jobs, "run", run)
    search = trl_jobs.Search({"method": "grpo", "samples": 16, "updates": 3, "rows": [*range(6)]}, tmp_path, "", 1, 0)
    found = search.best(Namespace(trl_micro_batch=[4, 1, 2, 3, 8, 16], trl_dtype=["bfloat16", "float32"]))
    assert found == {"dtype": "float32", "micro_batch": best}
    assert [trial["settings"]["micro_batch"] for trial in search.trials] == [*tried, best]


@pytest.mark.parametrize(
    ("ours", "theirs"), [([0, 100], [100]), ([0, 30], [30, 60, 90, 100]), ([0, 50, 70], [50, 70, 90, 100])]
)
def test_trl_is_evaluated_where_mopd_was_and_then_as_often(ours, theirs):
    assert importlib.import_module("student").evaluated_updates(ours, 100) == theirs
