"""`training.teacher_warmup`: the first updates train on the teachers' own answers."""

import asyncio

import numpy as np
import pytest

from launching import read_json, read_lines, write_config
from mopd.base.errors import InputError
from mopd.prepare.checks.check import check
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd_rollout.phases import Phases
from mopd_rollout.sampler import DropError
from rig import rig, training_rows
from support import EOS, WORDS, fixed_logits, make_config, reference_logprobs, write_model, write_rows

REPLIES = ["training.teacher_warmup=1", "training.warmup_answers=data"]


async def warmed_up(config, work):
    async with rig(config) as system:
        tokenizer = Tokenizer(config.student, config.sampling)
        system.sampler = Phases(system.config, system.engine, tokenizer, training_rows(config))
        await system.sampler.adopt("")
        return await work(system)


def test_the_loss_is_the_forward_kl_on_the_teachers_answer_and_then_the_objectives(tmp_path, models):
    settings = ["training.teacher_warmup=1", f"objective={{type: advantage, top_k: {len(WORDS)}}}"]

    async def work(system):
        return await system.update(), await system.update()

    (row, samples), (later, _) = asyncio.run(warmed_up(make_config(tmp_path, models, *settings), work))
    losses = []
    for sample in samples:
        teacher = reference_logprobs(
            models["left" if sample.domain == "a" else "right"], sample.prompt.ids, sample.response
        )
        student = reference_logprobs(models["student"], sample.prompt.ids, sample.response)
        np.testing.assert_allclose(sample.logprobs, teacher[range(len(teacher)), sample.response], atol=1e-4)
        losses.append((np.exp(teacher) * (teacher - student)).sum(1).mean())
    assert row["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert (row["teacher_warmup"], row["reward"], row["reverse_kl"], row["max_lag"]) == (True, None, None, 0)
    assert "teacher_warmup" not in later and "clipped" in later and later["logprob_mismatch"] < 1e-5


def test_the_teacher_reads_its_hint_and_the_student_does_not(tmp_path, models):
    config = make_config(tmp_path, models, "training.teacher_warmup=1", "domains.a.hint={field: completion}")
    lease = Lease(update=1, domain="a", row=0)
    (sample,) = asyncio.run(warmed_up(config, lambda system: system.sampler.sample(lease)))
    tokenizer, prompt = Tokenizer(config.student, config.sampling), training_rows(config)["a"][0].prompt
    assert sample.prompt.ids.tolist() == tokenizer.encode_prompt(prompt).tolist()
    hinted = reference_logprobs(models["left"], tokenizer.encode_prompt(f"{prompt}\n\nHint: 7"), sample.response)
    np.testing.assert_allclose(sample.logprobs, hinted[range(len(hinted)), sample.response], atol=1e-4)


@pytest.mark.parametrize(
    ("teacher", "outcome"),
    [
        ({"eos": 3, "edit": fixed_logits({3: 30})}, [EOS]),  # Its stop becomes the student's.
        ({"eos": 3, "edit": fixed_logits({EOS: 30})}, [EOS]),  # The student's stop ends the answer.
        ({"words": [*WORDS, "extra"], "edit": fixed_logits({len(WORDS): 30})}, "teacher_token_unknown"),
    ],
)
def test_the_answer_is_one_that_the_student_could_give(tmp_path, models, teacher, outcome):
    config = make_config(
        tmp_path, {**models, "left": write_model(tmp_path / "t", **teacher)}, "training.teacher_warmup=1"
    )
    try:
        (sample,) = asyncio.run(warmed_up(config, lambda system: system.sampler.sample(Lease(update=1, domain="a"))))
        assert (sample.response.tolist(), sample.truncated) == (outcome, False)
    except DropError as drop:
        assert drop.reason == outcome


def test_the_teacher_scores_the_replies_that_the_rows_have(tmp_path, models):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234", strict=True)]
    rows = [{"prompt": "1 2", "completion": "5 6"}, {"messages": turns}, {"prompt": "3", "completion": "8 " * 9}]
    settings = ["domains.a.task=null", f"domains.a.train={write_rows(tmp_path / 'own.jsonl', rows)}"]
    config = make_config(tmp_path, models, *REPLIES, *settings)

    async def work(system):
        return [(await system.sampler.sample(Lease(update=1, domain="a", row=row)))[0] for row in range(3)]

    samples = asyncio.run(warmed_up(config, work))
    assert [(" ".join(WORDS[i] for i in s.response), s.truncated) for s in samples] == [
        *[("5 6 <eos>", False), ("4 <eos>", False)],
        (" ".join("8" * 8), True),
    ]
    for sample in samples:
        teacher = reference_logprobs(models["left"], sample.prompt.ids, sample.response)
        np.testing.assert_allclose(sample.teacher_candidate_logprobs, -np.sort(-teacher)[:, :16], atol=1e-4)
    assert "line 3: the warm-up cuts its reply of 10 tokens at 8" in "".join(check(config, machine=False).warnings)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("domains.a.train=HERE/bare.jsonl", r"bare\.jsonl, line 2: the row has no reply"),
        ("domains.a.train=HERE/two.jsonl", "does not end in a single reply"),
        ("training.teacher_warmup=0", "the run has no warm-up"),
    ],
)
def test_replies_that_cannot_be_trained_on_are_refused(tmp_path, models, setting, message):
    write_rows(tmp_path / "bare.jsonl", [{"prompt": "1", "completion": "7"}, {"prompt": "2"}])
    write_rows(tmp_path / "two.jsonl", [{"prompt": "1", "completion": [{"role": "assistant", "content": "7"}] * 2}])
    config = make_config(tmp_path, models, *REPLIES, "domains.a.task=null", setting.replace("HERE", str(tmp_path)))
    with pytest.raises(InputError, match=message):
        check(config, machine=False)


def test_it_needs_a_teacher(tmp_path, models):
    with pytest.raises(InputError, match=r"training\.teacher_warmup: it is for distillation"):
        make_config(tmp_path, models, "training.teacher_warmup=1", "objective.type=sft")


def test_one_run_and_one_ledger_across_a_resume_within_the_warm_up(tmp_path, train, models):
    teacher = write_model(tmp_path / "teacher", edit=fixed_logits({WORDS.index("7"): 30}))
    config = write_config(tmp_path, {**models, "left": teacher})
    settings = ["training.teacher_warmup=3", "domains.b.teacher=left", "tracking.keep_rollouts=true"]
    for updates in (2, 5):
        train(config, *settings, f"training.updates={updates}")
    rows, summary = read_lines(tmp_path / "run/metrics.jsonl"), read_json(tmp_path / "run/summary.json")
    assert [row.get("teacher_warmup", False) for row in rows] == [True] * 3 + [False] * 2
    said = [{s["response"] for s in read_lines(tmp_path / f"run/samples/rollouts-00000{n}.jsonl")} for n in (3, 4)]
    assert said[0] == {" ".join("7" * 8)} != said[1]
    assert summary["ledger"] == {"issued": 60, "trained": 60, "pending": 0, "dropped": {}}
    assert summary["teacher_kl"] == {name: figures["reverse_kl"] for name, figures in rows[3]["domains"].items()}
