"""Held out means unseen, and a score says what it rests on."""

import random

import pytest

from launching import command, read_json, read_lines
from mopd.api import evaluate_config
from mopd.base.errors import InputError
from mopd.config.config_file import load_config
from mopd.config.resolved import resolve
from mopd.evaluation.held_out import held_out_sets
from mopd.prepare.checks.check import check
from mopd.reports import display
from skills import answering, questions, summary_of, write_run
from support import write_rows

MANUAL = {"strategy": "manual", "training": {"updates": 2, "max_lag": 0}, "tracking": {"keep_rollouts": True}}


def prompts(path, domain=None):
    lines = (line for line in read_lines(path) if domain in (None, line["domain"]))
    return {line["prompt"].removeprefix("<user> ").partition(" <eos>")[0] for line in lines}


def trained(run, domain=None):
    return set().union(*(prompts(path, domain) for path in run.glob("samples/rollouts-*")))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, train, models):
    """A run that has trained on 64 of 128 rows."""
    folder, sections = tmp_path_factory.mktemp("teacher"), MANUAL | {"objective": {"type": "sft"}}
    train(write_run(folder, models["left"], questions(128, completion="7"), **sections))
    return folder / "run"


def test_rows_that_the_teacher_has_not_seen_are_held_out(tmp_path, train, models, teacher):
    from mopd.base.order import PromptOrder

    rows = questions(128, completion="7")
    seen = {rows[PromptOrder(0, "a", 128).locate(place)[1]]["prompt"] for place in range(64)}
    sections = MANUAL | {"teachers": {"t": {"model": str(teacher)}}}
    train(config := write_run(tmp_path, models["student"], rows, domain={"holdout": 32}, **sections))
    held = prompts(tmp_path / "run/samples/teachers.jsonl")
    assert len(held) == 32 and not held & (seen | trained(tmp_path / "run"))
    assert summary_of(config)["eval"]["a"]["seen_by_teacher"] == 0
    assert evaluate_config(load_config(config), str(teacher / "model"), "eval", False)["a"]["seen_in_training"] == 0


def test_a_score_on_rows_that_were_seen_is_marked_wherever_it_is_shown(tmp_path, train, models, teacher, capsys):
    rows = questions(128, completion="7")
    domain = {"eval": write_rows(tmp_path / "eval.jsonl", rows)}
    sections = MANUAL | {"teachers": {"t": {"model": str(teacher / "model")}}}
    config = write_run(tmp_path, models["student"], rows, domain=domain, **sections)
    assert "inflates the score" in train(config)
    figures = summary_of(config)["eval"]["a"]
    assert (figures["seen_by_teacher"], figures["seen_by_student"]) == (64, 128)
    display.print_summary(summary_of(config))
    pages = [(tmp_path / "run" / name).read_text() for name in ("report.html", "model/README.md")]
    assert all("teacher has trained on 64 of the 128 rows" in text for text in [capsys.readouterr().out, *pages])
    assert evaluate_config(load_config(config), str(teacher), "eval", False)["a"]["seen_in_training"] == 64


def test_no_domain_trains_on_a_prompt_that_any_domain_is_scored_on(tmp_path, train, models):
    rows, sections = questions(64), MANUAL | {"teachers": {"t": {"model": models["left"]}}}
    config = write_run(tmp_path, models["student"], rows, domain={"holdout": 8}, **sections)
    shouted = write_rows(tmp_path / "b.jsonl", [row | {"system": "1"} for row in reversed(rows)])
    tests = [write_rows(tmp_path / f"{n}.jsonl", rows[n : n + 4]) for n in (0, 4)]
    train(config, f"domains.b={{train: {shouted}, eval: {tests[0]}, test: {tests[1]}, samples_per_update: 32}}")
    scored = prompts(tmp_path / "run/samples/version-000000.jsonl") | {row["prompt"] for row in rows[:8]}
    read = [line["prompt"] for path in tmp_path.glob("run/samples/rollouts-*") for line in read_lines(path)]
    assert len(read) == 128 and not [text for text in read if any(f"<user> {p} <eos>" in text for p in scored)]


def test_max_prompts_takes_a_sample_that_the_runs_seed_does_not_change(tmp_path, models):
    rows = questions(50, label="1") + questions(50, 50, label="2")
    domain, sections = {"eval": write_rows(tmp_path / "eval.jsonl", rows)}, {"evaluation": {"max_prompts": 30}}
    path = write_run(
        tmp_path, models["student"], questions(4, 100), domain=domain, objective={"type": "grpo"}, **sections
    )
    seeded = (resolve(load_config(path, [f"seed={n}"])) for n in (0, 1))
    first, second = ([row.label for row in held_out_sets(config)["a"].rows] for config in seeded)
    assert first == second and len(first) == 30 and 8 < first.count("1") < 22


def mixed(tmp_path, models, rows):
    teachers = {"x": {"model": models["left"]}, "y": {"model": models["right"]}}
    both = {name: {"train": "run.jsonl", "samples_per_update": 8} for name in teachers}
    return write_run(tmp_path, models["student"], rows, teachers=teachers, domains=both, **MANUAL)


def test_each_row_goes_to_the_teacher_that_it_names(tmp_path, train, models):
    rows = {name: questions(16, 16 * n, metadata={"opd_teacher": name}) for n, name in enumerate("xy")}
    train(mixed(tmp_path, models, rows["y"] + rows["x"]))
    for name, own in rows.items():
        assert trained(tmp_path / "run", name) == {row["prompt"] for row in own}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x", "y", "z"], r"line 3: no domain of the teacher that this row names"),
        (["x", "y", None], r"line 3: the row has no `teacher_id`"),
        ([0, 1], r"domains\.x\.train: its rows name the teachers 0, 1, and not x; .*filter"),
        (["y", "y"], r"line 1: the row names teacher y, and domains\.x goes to x"),
    ],
)
def test_a_row_that_would_reach_no_teacher_or_another_is_refused(tmp_path, models, names, message):
    rows = [row | {"teacher_id": name} for row, name in zip(questions(3), names, strict=False)]
    with pytest.raises(InputError, match=message):
        check(load_config(mixed(tmp_path, models, rows)))


FLAKY = """
def reward(response, row):
    if row.get("breaks") and response != "I do not know.":
        raise KeyError("the judge is down")
    return float(response.strip() == "7")
"""


@pytest.mark.parametrize(("broken", "outcome"), [(2, "no measurable change"), (3, "not measured")])
def test_a_row_whose_grader_fails_is_counted_and_not_scored(tmp_path, train, capsys, broken, outcome):
    (tmp_path / "flaky.py").write_text(FLAKY)
    held = write_rows(tmp_path / "eval.jsonl", questions(40 - broken) + questions(broken, 40, breaks=True))
    model, domain = answering(tmp_path / "model", "7", 4), {"eval": held, "task": "flaky.py:reward"}
    rows = questions(12, 50) + questions(4, 70, breaks=True)
    train(config := write_run(tmp_path, model, rows, domain=domain, objective={"type": "grpo"}, **MANUAL))
    summary = summary_of(config)
    assert (summary["eval"]["a"]["final"], summary["eval"]["a"]["failed"]) == (1, broken)
    assert summary["failed_rewards"] == summary["ledger"]["dropped"]["reward_failed"] > 0
    assert summary["verdict"]["outcome"] == outcome and "the judge is down" in summary["verdict"]["text"]
    display.print_summary(summary)
    assert "the judge is down" in capsys.readouterr().err
    scores = evaluate_config(load_config(config), model, "eval", False)["a"]
    assert (scores["score"], scores["failed"]) == (1, broken)


COIN = """
import zlib
def flip(response, row):
    return zlib.crc32(f"{response} {row['prompt']}".encode()) >> 7 & 1
"""


def test_the_best_checkpoints_card_says_that_its_rows_chose_it_and_gives_the_test_score(tmp_path, train, models):
    (tmp_path / "coin.py").write_text(COIN)
    domain = {"holdout": 32, "task": "coin.py:flip", "test": write_rows(tmp_path / "test.jsonl", questions(64, 200))}
    sections = {"objective": {"type": "grpo"}, "training": {"updates": 3, "learning_rate": 0.01, "eval_every": 1}}
    train(write_run(tmp_path, models["student"], questions(64), domain=domain, **sections))
    command("export", tmp_path / "run", tmp_path / "best", "--best")
    card, rewards = (tmp_path / "best/README.md").read_text(), read_json(tmp_path / "run/test.json")["domains"]["a"]
    assert "These rows also chose this checkpoint" in card
    assert f"| a | 64 | {sum(rewards['baseline']) / 64:.1%} | {sum(rewards['final']) / 64:.1%} |" in card


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("rows", [8, 200])
def test_the_verdicts_interval_seldom_finds_a_change_that_is_not_there(binary, rows):
    from mopd.evaluation.estimates import paired_interval

    rng = random.Random(0)

    def found(gain):
        def draw(shift):
            return float(rng.random() < 0.3 + shift) if binary else rng.gauss(shift, 0.4)

        intervals = (paired_interval([[(draw(0), draw(gain)) for _ in range(rows)]]) for _ in range(400))
        return sum(not low <= 0 <= high for low, high in intervals) / 400

    assert found(0) < 0.08 and found(0.65) > 0.6


def test_a_share_of_right_answers_changes_by_at_most_100_points():
    from mopd.evaluation.estimates import paired_interval

    assert paired_interval([[(0, 1)] * 32])[1] == 1
    assert paired_interval([[(1, 0)] * 32])[0] == -1
    assert paired_interval([[(0, 1)] * 32, [(0, 5), (0, 6)] * 16])[0] > 1
