import asyncio
import json
import random

import pytest

from mopd.config import EvaluationConfig
from mopd.data import Row
from mopd.evaluation.asking import Asking, evaluate
from mopd.evaluation.estimates import merit
from mopd.evaluation.held_out import HeldOut
from mopd.evaluation.racing import race
from mopd.v1.generation_pb2 import Answer


def held_out(count, seed=0, samples=1):
    """Two domains, each sorted from its easiest row to its hardest."""
    rows = [Row(f"row {n}", {"prompt": str(n / count)}) for n in range(count)]
    settings = EvaluationConfig(samples=samples, temperature=1.0)
    return {name: HeldOut(rows, Asking(name, settings, 8, seed), None, 0, {}) for name in "ab"}


class Model:
    """It solves a row if its skill, with some luck that the prompt's seed decides, is above the row's difficulty."""

    def __init__(self, skill):
        self.skill, self.answers = skill, 0

    async def __call__(self, questions):
        self.answers += len(questions.prompts)
        lucks = (random.Random(f"{self.skill} {questions.seed + i}").gauss(0, 0.15) for i in range(10**6))
        hardness = (float(json.loads(prompt.row)["prompt"]) for prompt in questions.prompts)
        return [Answer(reward=self.skill + luck > h, text=str(luck)) for h, luck in zip(hardness, lucks, strict=False)]


def against(best, model, sets):
    async def main():
        return await race(model, sets, (await race(Model(best), sets, {}))[1])

    return asyncio.run(main())


def test_a_model_that_goes_on_gives_the_answers_that_it_gives_to_all_rows_at_once():
    sets, model = held_out(150, samples=2), Model(0.7)
    figures, answers = against(0.6, model, sets)
    assert model.answers == 600
    for name, part in sets.items():
        whole = asyncio.run(evaluate(Model(0.7), part.asking, part.rows))
        assert answers[name] == whole and figures[name] == {"score": whole.figures()["score"]}


@pytest.mark.parametrize(("rows", "answered"), [(200, 100), (100, 200)])
def test_a_clearly_worse_model_answers_a_quarter_of_many_rows(rows, answered):
    figures, answers = against(0.9, model := Model(0.6), held_out(rows))
    assert model.answers == answered and bool(answers) == (rows == 100)
    assert merit(figures) == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize(("best", "skill", "goes_on"), [(0.6, 0.6, False), (0.6, 0.64, True), (-1, -1, True)])
def test_a_model_that_differs_on_few_rows_goes_on_only_if_it_is_ahead_or_the_rows_show_nothing(best, skill, goes_on):
    def steady(skill):
        async def ask(questions):
            return [Answer(reward=skill > float(json.loads(prompt.row)["prompt"])) for prompt in questions.prompts]

        return ask

    async def main(sets):
        return await race(steady(skill), sets, (await race(steady(best), sets, {}))[1])

    assert bool(asyncio.run(main(held_out(200)))[1]) == goes_on


def test_a_model_that_is_a_little_better_is_not_stopped():
    assert all(against(0.6, Model(0.63), held_out(128, seed))[1] for seed in range(20))
