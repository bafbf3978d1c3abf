import asyncio
import re
from pathlib import Path

import pytest

from mopd.base.errors import InputError
from mopd.config import GradingConfig
from mopd.config.config_file import build_config, dump_config, load_config
from mopd.data import Row
from mopd.environments import Turn
from mopd.episodes.referee import DEFAULT_GRADING, Referee, try_task
from mopd.runs.manifest import write_manifest
from mopd.tasks.user_code import TaskError
from support import differences

ROW = Row("rows.jsonl, line 7", {"prompt": "1 + 1", "label": "2"})
FUNCTIONS = """
import asyncio, os, sys, threading
import numpy
from beside import HALF

def exact(response, row): return response == row.pop("label")
async def later(response, row): return await asyncio.sleep(0, numpy.float32(HALF))
def raises(response, row): return row["answer"]
async def times_out(response, row): raise TimeoutError("the judge is away")
def exits(response, row): sys.exit(3)
async def exits_later(response, row): sys.exit(3)
def gives(response, row): return eval(response)
def waits(response, row): return threading.Event().wait(20 if response else 0)
async def sleeps(response, row): return await asyncio.sleep(20 if response else 0, 0)
async def blocks(response, row): return threading.Event().wait(20 if response else 0)
def spins(response, row):
    while response: pass
    return 0
def pid(response, row): return os.getpid()
def spinning(response, row): return sum(frame.f_code.co_name == "spins" for frame in sys._current_frames().values())
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "beside.py").write_text("HALF = 0.5")
    (tmp_path / "math.py").write_text(FUNCTIONS, "utf-8-sig", newline="\r\n")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1"}')
    return tmp_path / "math.py"


async def reward(task, row, response, seconds):
    referee = Referee(task, row, seconds)
    await referee.start()
    return (await referee.respond(response)).reward


def score(task, response="2", row=ROW, seconds=30):
    return asyncio.run(reward(task, row, response, seconds))


def config_with(task, folder):
    domains = {"a": {"train": "rows.jsonl", "task": task}}
    tree = {"output": "run", "student": {"model": "m"}, "objective": {"type": "grpo"}, "domains": domains}
    return build_config(tree, [], "test", folder)


def test_a_function_may_be_plain_or_async_in_a_file_or_a_module_and_cannot_change_the_row(file):
    assert [score(f"{file}:exact", response) for response in "23"] == [1, 0]
    assert score(f"{file}:later") == 0.5
    assert [score("operator:is_not"), score("operator:is_")] == [1, 0]


@pytest.mark.parametrize(
    ("function", "response", "cause"),
    [
        ("raises", "", r"raised KeyError: 'answer' \(math\.py, line 8\)"),
        ("times_out", "", "raised TimeoutError: the judge is away"),
        ("exits", "", "raised SystemExit"),
        ("exits_later", "", "raised SystemExit"),
        ("absent", "", "does not exist: .* has no function or class absent"),
        ("gives", "float('nan')", "returned nan, not a finite number"),
        ("gives", "-1e300", "returned -1e"),
        ("gives", "10**999", "returned a value of type int"),
        ("gives", "None", "returned None"),
        ("gives", "'1'", "returned a value of type str"),
        ("gives", "numpy.ones(2)", "returned a value of type ndarray"),
        ("gives", "{'reward': 1}", "returned a dict with no `score`"),
        ("gives", "{'score': None, 'acc': 1}", "returned a dict whose `score` is None, not a finite number"),
        ("gives", "{'score': 1, **{f'a{n}': n for n in range(257)}}", "may report up to 256 metrics"),
        ("gives", "{'score': 1, 'a' * 257: 1}", "may report up to 256 metrics, each named by text of 1 to 256"),
        ("gives", "{'score': 1, 7: 1}", "may report up to 256 metrics, each named by text"),
        ("gives", "{'score': 1, chr(27): 1}", "may report up to 256 metrics, each named by text"),
    ],
)
def test_a_failure_names_the_row_and_the_function(file, function, response, cause):
    with pytest.raises(TaskError, match=rf"^rows\.jsonl, line 7: the reward function \S+math\.py:{function} {cause}"):
        score(f"{file}:{function}", response)


@pytest.mark.parametrize("place", [DEFAULT_GRADING, GradingConfig(own_functions="process")])
def test_a_dicts_score_is_the_reward_and_its_other_numbers_are_metrics(file, place):
    given = "{'score': -1, 'acc': numpy.True_, 'length': 3, 'pred': '7', 'found': None, 'ratio': numpy.nan, 'all': [1]}"
    turn = asyncio.run(Referee(f"{file}:gives", ROW, 30, place).respond(given))
    assert turn == Turn(reward=-1, metrics={"acc": 1, "length": 3})


@pytest.mark.parametrize(("function", "calls"), [("waits", 64), ("sleeps", 64), ("spins", 2), ("blocks", 2)])
def test_calls_that_hang_time_out_and_do_not_hold_up_later_ones(file, function, calls):
    task = f"{file}:{function}"

    async def hang():
        return await asyncio.gather(*(reward(task, ROW, "hang", 0.1) for _ in range(calls)), return_exceptions=True)

    assert score(task, "") == 0
    before = score(f"{file}:pid")
    assert all("gave no answer in 0.1 s" in str(error) for error in asyncio.run(hang()))
    assert score(task, "", seconds=10) == 0
    if function == "spins":
        assert (score(f"{file}:pid"), score(f"{file}:spinning")) == (before, 0)


def test_the_file_is_anchored_like_other_paths_and_may_move_before_a_resume(file):
    config = config_with("math.py:exact", file.parent)
    assert config.domains["a"].task == f"{file}:exact"
    assert config_with("package.module:exact", file.parent).domains["a"].task == "package.module:exact"
    (file.parent / "run.yaml").write_text(text := dump_config(config, file.parent))
    assert "./math.py:exact" in text and load_config(file.parent / "run.yaml") == config
    write_manifest(config)
    assert differences(config_with("elsewhere/math.py:exact", file.parent)) == []
    assert differences(config_with("other.py:exact", file.parent))
    assert differences(config_with("math.py:later", file.parent)) == [
        "domains.a.task was math.py:exact and is math.py:later"
    ]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("math.py", "name a reward function or an environment as file.py:name"),
        ("absent.py:exact", "no such file"),
        ("absent.module:exact", "No module named 'absent'"),
        ("broken.py:exact", r"SyntaxError: .*broken\.py, line 1"),
        ("math.py:raises", "KeyError"),
    ],
)
def test_a_function_that_cannot_work_is_bad_input(file, task, message):
    (file.parent / "broken.py").write_text("def exact(:")
    with pytest.raises(InputError, match=rf"domains\.a\.task: .*{message}"):
        try_task(config_with(task, file.parent).episode_rules, "a", ROW)


def test_the_examples_in_the_docs_work(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/tasks.md").read_text(), re.DOTALL)
    (tmp_path / "examples.py").write_text(blocks[0] + blocks[1])
    (tmp_path / "my_rewards.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': solution_str == ground_truth}\n"
        "def reward_func(completions, label, **kwargs): return [a == b for a, b in zip(completions, label)]\n"
        "async def custom_rm(args, sample): return sample.response == sample.label\n"
    )
    row = Row("here", {**ROW.fields, "data_source": "sums", "reward_model": {"ground_truth": "2"}})
    for function in ("exact", "from_verl", "from_trl", "from_slime"):
        assert [score(f"{tmp_path}/examples.py:{function}", response, row) for response in "23"] == [1, 0]
