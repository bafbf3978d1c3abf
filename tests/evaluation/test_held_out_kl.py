import asyncio
import math

import pytest

from mopd.config.resolved import resolve
from mopd.episodes.answering import Answerer
from mopd.evaluation.estimates import token_mean
from mopd.evaluation.held_out import held_out_sets
from mopd.evaluation.held_out_kl import HeldOutKl
from mopd.scorers import Scorers
from rig import running, teacher_service
from support import fixed_logits, load_engine, load_tokenizer, make_config, puzzle_rows, write_model, write_rows

OURS, THEIRS = (0.8, 0.1, 0.1), (0.5, 0.3, 0.2)


@pytest.mark.parametrize(("task", "rows"), [("countdown", 32), ("null", 40)])
def test_beside_a_task_it_is_taken_on_few_rows_and_exactly_over_the_likeliest_tokens(tmp_path, task, rows):
    def model(name, chances):
        return write_model(tmp_path / name, edit=fixed_logits({4 + i: math.log(p) for i, p in enumerate(chances)}, -30))

    models = {"student": model("student", OURS), **dict.fromkeys(("left", "right"), model("teacher", THEIRS))}
    held_out = write_rows(tmp_path / "many.jsonl", puzzle_rows(40, 5))
    settings = ["sampling.max_tokens=2", f"domains.a.eval={held_out}", f"domains.a.task={task}"]

    async def measure():
        engine, tokenizer = load_engine(models["student"]), load_tokenizer(models["student"])
        async with teacher_service(make_config(tmp_path, models), "left") as host, running(engine.run()):
            config = resolve(make_config(tmp_path, models, *settings, f"teachers.left.address={host.address}"))
            scorers = Scorers(tokenizer, config.episode_rules, config.contacts)
            kl = HeldOutKl(tokenizer, scorers.for_evaluation(config.teaching, "a"), scorers.client("left"), True)
            ask, never = Answerer(engine, tokenizer, config.episode_rules, 1).answer, asyncio.Future()
            return await kl.measure(ask, held_out_sets(config)["a"], never)

    by_row = asyncio.run(measure())
    expected = sum(p * math.log(p / q) for p, q in zip(OURS, THEIRS, strict=True))
    assert len(by_row) == 40 and sum(length > 0 for _, length in by_row) == rows
    assert token_mean(by_row)[0] == pytest.approx(expected, abs=1e-4 if task == "countdown" else 0.2)
