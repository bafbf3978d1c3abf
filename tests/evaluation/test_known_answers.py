"""A frozen model is asked each question once, and no other model or question gets its answer."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest

from mopd.base.errors import RunError
from mopd.base.run_folder import RunFolder, write_document
from mopd.config import EvaluationConfig
from mopd.config.resolved import resolve
from mopd.data import Row
from mopd.evaluation.asking import Asking, answer_some, evaluate
from mopd.evaluation.frozen import FrozenModels
from mopd.evaluation.held_out import HeldOut, held_out_sets
from mopd.evaluation.known_answers import ANSWERS, KnownAnswers
from mopd.evaluation.rambling import evaluate_untrained
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.provenance import describe_models
from mopd.tasks import TASKS
from mopd.v1.generation_pb2 import Answer
from rig import teacher_service
from support import make_config

GREEDY = Asking("a", EvaluationConfig(), 16, seed=0, task="exact")
SAMPLED = replace(GREEDY, settings=EvaluationConfig(temperature=0.7, samples=2))


def rows_of(replies, label="yes"):
    return [Row(f"row {n}", {"prompt": reply.encode().hex(), "label": label}) for n, reply in enumerate(replies)]


ROWS = rows_of("x" * length for length in (3, 12, 20, 5))


class Parrot:
    """It writes what its prompt spells in hexadecimal, one character a token, and then stops."""

    def __init__(self, fails=False):
        self.asked, self.tokens, self.fails = 0, 0, fails

    async def __call__(self, questions):
        answers, limit = [], questions.max_tokens
        for n, prompt in enumerate(questions.prompts):
            reply = bytes.fromhex((row := json.loads(prompt.row))["prompt"]).decode()
            answer = Answer(text=reply[:limit], truncated=len(reply) >= limit, failed=self.fails)
            answer.mask, answer.reward = b"\1" * min(limit, len(reply) + 1), TASKS["exact"](row["label"])(answer.text)
            answer.metrics["seed"] = (questions.seed + n) % 997 if questions.temperature else 0
            answers.append(answer)
        self.asked, self.tokens = self.asked + len(answers), self.tokens + sum(len(a.mask) for a in answers)
        return answers


def asked(known, asking=GREEDY, rows=ROWS, **how):
    """How many prompts reach the model. The answers must be those that it would give."""
    found = asyncio.run(evaluate(known.around(model := Parrot(**how)), asking, rows))
    assert found == asyncio.run(evaluate(Parrot(**how), asking, rows))
    return model.asked


@pytest.mark.parametrize(
    ("first", "changes", "again"),
    [
        (GREEDY, {"seed": 1, "domain": "b"}, 0),
        (GREEDY, {"max_tokens": 32}, 1),
        (GREEDY, {"max_tokens": 12}, 2),
        (GREEDY, {"task": "choice"}, 4),
        (GREEDY, {"has_tools": True}, 4),
        (SAMPLED, {}, 0),
        (SAMPLED, {"seed": 1}, 8),
        (SAMPLED, {"settings": EvaluationConfig(temperature=0.7, samples=2, top_k=5)}, 8),
    ],
)
def test_a_question_is_asked_again_only_if_its_answer_could_differ(tmp_path, first, changes, again):
    assert asked(KnownAnswers("run", tmp_path / "a"), first) == 4 * first.settings.samples
    assert asked(KnownAnswers("another run", tmp_path / "b", [tmp_path / "a"]), replace(first, **changes)) == again


def test_the_rest_of_a_sampled_evaluation_keeps_its_seeds_and_another_label_is_graded_again():
    asyncio.run(answer_some((known := KnownAnswers("run")).around(Parrot()), SAMPLED, ROWS, [0, 2]))
    assert asked(known, SAMPLED) == 4
    assert asked(known) == 4 == asked(known, rows=[Row(row.where, {**row.fields, "label": "xxx"}) for row in ROWS])


def test_what_the_users_code_graded_stays_in_its_run_and_a_failure_is_not_kept(tmp_path):
    own = replace(GREEDY, task="reward.py:reward")
    assert asked(KnownAnswers("run", tmp_path / "a"), own, fails=True) == 4
    assert [asked(KnownAnswers(run, tmp_path / "a"), own) for run in ("run", "run", "another")] == [4, 0, 4]


def test_a_torn_file_loses_only_its_last_answer(tmp_path):
    asked(KnownAnswers("run", file := tmp_path / "a"))
    file.write_text('{"key": 1}\n' + file.read_text()[:-9])
    assert [asked(KnownAnswers("run", file)) for _ in range(2)] == [1, 0]


def begun(folder, models, *overrides, **manifest):
    folder.mkdir(parents=True, exist_ok=True)
    config = resolve(make_config(folder, models, *overrides))
    write_document(RunFolder(config.output).manifest, {"models": describe_models(config.models, {}), **manifest})
    return config


def test_a_campaigns_runs_share_the_answers_of_the_same_files_settings_and_software(tmp_path, models):
    (tmp_path / ANSWERS).mkdir()
    moved = {name: str(shutil.copytree(path, tmp_path / "moved" / name)) for name, path in models.items()}

    def frozen(*overrides, models=models, **manifest):
        return FrozenModels(begun(tmp_path / "variant", models, *overrides, **manifest))

    assert [asked(known) for known in (frozen().base(), frozen("student.merge={}").merge(1))] == [4, 4]
    same = ["seed=3", "training.learning_rate=1", "sampling.temperature=1", f"output={tmp_path}/other/run"]
    assert asked(frozen(*same, models=moved, started="later").start()) == 0
    assert asked(frozen("student.merge={}", *same, models=moved, merge={"scale": 1.0}).start()) == 0
    others = [
        asked(frozen(models=models | {"student": models["left"]}).base()),
        asked(frozen(f"student.tokenizer={models['left']}").base()),
        asked(frozen("rollout.engine.dtype=bfloat16").base()),
        *(asked(frozen("student.lora={}", f"student.quantize={kind}").base()) for kind in ("nf4", "int8")),
        asked(frozen("student.processor={do_resize: false}").base()),
        asked(frozen("sampling.stop=['7']").base()),
        asked(frozen("sampling.chat_template_args={think: true}").base()),
        asked(frozen(packages={"torch": "3"}).base()),
        asked(frozen(source="edited").base()),
        asked(frozen("student.merge={}").merge(0.5)),
        asked(frozen("student.merge.teachers=[left]").merge(1)),
        asked(frozen("student.merge={}", models=models | {"right": models["left"]}).merge(1)),
        *(asked(frozen("student.trust_remote_code=true", started=n).base()) for n in (1, 2)),
        *(
            asked(frozen(f"rollout.engine={{type: sglang, {where}}}", started=n).base())
            for where in ("url: 'http://127.0.0.1:1'", "command: [other/bin/sglang]", "")  # The last is the chart's.
            for n in (1, 2)
        ),
    ]
    assert others == [4] * len(others)


def test_nothing_is_kept_of_a_model_whose_files_have_changed(tmp_path, models):
    config = begun(tmp_path, models | {"student": str(shutil.copytree(models["student"], tmp_path / "student"))})
    known = FrozenModels(config).base()
    shutil.copy(f"{models['left']}/model.safetensors", tmp_path / "student")
    with pytest.raises(RunError, match="changed during the run"):
        asked(known)
    assert not (config.output / ANSWERS).exists()


@pytest.mark.parametrize(("started_for", "calls"), [("run", 1), ("another", 2)])
def test_only_the_runs_own_teacher_service_is_known_to_have_its_files(tmp_path, models, started_for, calls):
    config, solved = begun(tmp_path, models, "sampling.max_tokens=2"), []

    class Counted(TeacherClient):
        def solve(self, questions):
            solved.append(questions)
            return super().solve(questions)

    async def main():
        served = make_config(tmp_path, models, f"output={tmp_path / started_for}")
        async with teacher_service(served, "left") as host:
            clients = {
                "a": Counted(make_config(tmp_path, models, f"teachers.left.address={host.address}").contacts["left"])
            }
            return [await FrozenModels(config).score_teachers(clients, held_out_sets(config)) for _ in range(2)]

    first, second = asyncio.run(main())
    assert len(solved) == calls and first["a"].figures() == second["a"].figures()


RAMBLE = "no, and then it goes on for ever and ever" * 2


@pytest.mark.parametrize(
    ("first", "last", "is_cut"),
    [
        (RAMBLE, ["certain", "   certain ", "cert", "certainly", "no"], True),
        (RAMBLE, [" <answer>certain</answer>"], False),
        ("So <answer>no</answer>", ["It must be <answer>certain</answer>"], False),
    ],
)
def test_an_untrained_model_gets_its_full_score_from_few_tokens(first, last, is_cut):
    rows, asking = rows_of([first, *[RAMBLE] * 80, *last], "certain"), replace(GREEDY, max_tokens=64)
    found = asyncio.run(evaluate_untrained(brief := Parrot(), HeldOut(rows, asking, None, 0, {})))
    whole = asyncio.run(evaluate(full := Parrot(), asking, rows))
    assert found.rewards() == whole.rewards() and whole.figures()["score"] > 0
    assert (brief.tokens < full.tokens / 4) == is_cut


def figures_of(replies):
    """Of the baseline, and of the same model with no answer cut short."""
    rows, asking = rows_of(replies, "certain"), replace(GREEDY, max_tokens=64)
    found = asyncio.run(evaluate_untrained(Parrot(), HeldOut(rows, asking, None, 0, {})))
    return found.figures(), asyncio.run(evaluate(Parrot(), asking, rows)).figures()


def test_a_model_that_ends_its_answers_has_none_cut_short():
    found, whole = figures_of(["certain", "doubtful"] * 20)
    assert found == whole and whole["truncated"] == 0


def test_answers_that_were_cut_short_are_counted_and_change_neither_the_length_nor_the_truncation():
    found, whole = figures_of([RAMBLE, RAMBLE, RAMBLE, "doubtful"] * 10)
    assert found == whole | {"cut_short": 32}


@pytest.mark.parametrize("sign", [" <answer>no</answer>", "certainly <answer>no</answer>"])
def test_a_tag_in_any_answer_gives_every_answer_its_full_length(sign):
    found, whole = figures_of([*[RAMBLE] * 38, sign, "It must be <answer>certain</answer>"])
    assert found == whole and whole["score"] > 0
