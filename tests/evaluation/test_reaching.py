"""When a student counts as having reached its teachers, and which runs may stop for that."""

import random

import pytest

from mopd.base.run_folder import RunFolder
from mopd.config.choices import settings_of
from mopd.config.resolved import resolve
from mopd.evaluation.reaching import reached, weigh
from mopd.prepare.strategy.rule import choose_evaluations
from support import make_config, write_rows

OPEN = "strategy=auto", "training={}"


def rows(both, lost=0, won=0, neither=0):
    return [(1, 1)] * both + [(1, 0)] * lost + [(0, 1)] * won + [(0, 0)] * neither


@pytest.mark.parametrize(
    ("domains", "stops"),
    [
        ([rows(150, 6, 4, 40), rows(130, 10, 8, 52)], True),
        ([rows(8, neither=2)] * 2, False),  # equal, but on too few rows
        ([rows(7000, 600, 0, 2400)] * 2, False),  # surely above 0.9, and surely short
        ([rows(1400, 150, 0, 450), rows(1400, 0, 300, 300)], False),  # The mean hides a domain.
    ],
)
def test_the_mean_must_be_sure_and_no_domain_short(domains, stops):
    assert bool(weigh(dict(enumerate(domains)), dict.fromkeys(range(2), 0.75))) == stops


@pytest.mark.parametrize(("recovery", "least", "most"), [(0.9, 0, 0.05), (1, 0.95, 1)])
def test_three_looks_at_200_rows_seldom_mistake_a_student(recovery, least, most):
    """Each look is independent, which is the worst case. The student also solves 4% of rows that its teacher fails."""
    draw, lost = random.Random(0).choices, 0.04 + 0.75 * (1 - recovery)

    def look():
        weights = [0.75 - lost, lost, 0.04, 0.21]
        return weigh({name: draw(rows(1, 1, 1, 1), weights, k=200) for name in "ab"}, dict.fromkeys("ab", 0.75))

    assert least <= sum(any(look() for _ in range(3)) for _ in range(200)) / 200 <= most


@pytest.mark.parametrize(
    ("change", "trained", "stops"),
    [
        ({}, ["a"], True),
        ({}, ["a", "unscored"], False),
        ({"seen_by_student": 1}, ["a"], False),
        ({"teacher_failed": 10}, ["a"], False),
        ({"baseline": 1, "recovery": None}, ["a"], False),
    ],
)
def test_only_scores_that_can_tell_end_a_run(tmp_path, change, trained, stops):
    (folder := RunFolder(tmp_path)).samples.mkdir()
    for name, prompt in {"teachers": "with a hint", "version-000010": "without"}.items():
        lines = [{"domain": "a", "row": row, "prompt": prompt, "reward": 1} for row in range(100)]
        write_rows(folder.samples / f"{name}.jsonl", lines)
    figures = {"version": 10, "prompts": 100, "baseline": 0, "teacher": 1, "recovery": 1}
    assert bool(reached(folder, {"a": figures | change}, trained)) == stops
    for final, holds in ((0.69, True), (0.68, False)):
        old = figures | {"kept": True, "baseline": 0.7, "final": final, "recovery": None}
        assert bool(reached(folder, {"a": figures | change, "old": old}, [*trained, "old"])) == (stops and holds)


@pytest.mark.parametrize(
    ("settings", "may_stop"),
    [
        ([], True),
        (["training.updates=40"], False),
        (["training.epochs=1"], False),
        (["strategy=manual"], False),
        (["domains.a.task=null"], False),
        (["objective={type: sft}"], False),
        (["objective={type: advantage, group_size: 4, task_reward_weight: 0.5}"], False),
        (["teachers.left.extrapolate={reference: right}"], False),
    ],
)
def test_only_a_run_of_no_set_length_that_aims_at_its_teachers_may_stop(tmp_path, models, settings, may_stop):
    assert make_config(tmp_path, models, *OPEN, *settings).may_stop_early == may_stop


def test_a_run_that_may_stop_is_evaluated_more_often(tmp_path, models):
    def every(*settings):
        config = resolve(make_config(tmp_path, models, *OPEN, *settings))
        return settings_of(choose_evaluations(config, 120))["training.eval_every"]

    assert (every(), every("training.updates=40")) == (20, 80)
