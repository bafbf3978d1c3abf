"""By default a teacher reads everything but the student's replies under its own chat template."""

import asyncio
import json

import numpy as np
import pytest

from mopd.base.errors import InputError
from mopd.data import Row
from mopd.evaluation.asking import Evaluation
from mopd.evaluation.held_out_kl import HeldOutKl
from mopd.prepare.checks.check import check
from mopd.prepare.checks.showing import show_rows
from mopd.rpc.clients.teacher import TeacherClient
from mopd.samples.sample import FLAG, FLOAT, INT
from mopd.samples.wire import pack, unpack
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd.v1.generation_pb2 import Answer
from rig import make_sampler, rig, teacher_service
from support import EOS, TEMPLATE, WORDS, fixed_logits, make_config, reference_logprobs, write_model, write_rows

# It opens each message with 90 91, and each reply with 92.
OTHER = "{% for m in messages %}90 91 {{ m.content }} <eos> {% endfor %}{% if add_generation_prompt %}92 {% endif %}"
AGAIN = """
from mopd.environments import Turn
class Again:
    def __init__(self, row): self.left = ["4", "3"]
    def start(self): return "1 2"
    def respond(self, reply): return Turn(self.left.pop() if self.left else None)
"""


def ids(text):
    return [WORDS.index(word) for word in text.split()]


@pytest.fixture
def configure(tmp_path, models):
    (tmp_path / "again.py").write_text(AGAIN)

    def configure(*overrides, episodes=False, prompt="1 2", student=None, template=OTHER, **teacher):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "why": "7"}])
        task = f", task: '{tmp_path}/again.py:Again'" * episodes
        chosen = {**models, "left": write_model(tmp_path / "teacher", seed=5, template=template, **teacher)}
        if student is not None:
            chosen["student"] = write_model(tmp_path / "student", **student)
        domain = f"domains={{a: {{train: {rows}, teacher: left{task}}}}}"
        return make_config(tmp_path, chosen, domain, "sampling.max_tokens=3", *overrides)

    return configure


def sample(config, warms_up=False):
    """The teacher is reached by its address alone."""

    async def main():
        async with rig(config) as system:
            left = system.config.teachers["left"].model_copy(update={"model": None})
            served = system.config.model_copy(update={"teachers": {"left": left}})
            sampler = await make_sampler(served, system.engine, Tokenizer(config.student, config.sampling), warms_up)
            return await sampler.sample(Lease(domain="a", update=1))

    return asyncio.run(main())[0]


def as_the_teacher_reads(scored):
    """The episode's tokens after the teacher's prompt, and the places of the student's among them."""
    replies = np.split(scored.response, np.flatnonzero(np.diff(scored.mask)) + 1)[::2]
    tokens, places = [], []
    for reply, said in zip(replies, ["3", "4", None], strict=True):
        places += range(len(tokens), len(tokens) + len(reply))
        tokens += reply.tolist() + ([EOS] * int(reply[-1] != EOS) + ids(f"90 91 {said} <eos> 92") if said else [])
    return tokens, places


@pytest.mark.parametrize(
    ("overrides", "settings", "read"),
    [
        ([], {}, "90 91 1 2 <eos> 92"),
        (["domains.a.hint={field: why, template: '{prompt} {hint}'}"], {}, "90 91 1 2 7 <eos> 92"),
        ([], {"template": None}, "1 2"),
        ([], {"student": {"template": None}}, "90 91 1 2 <eos> 92"),
        (["teachers.left.chat_template=student"], {}, "<user> 1 2 <eos> <assistant>"),
        (
            ["objective={type: grpo, kl_coeff: 0.1, reference: left, group_size: 2}"],
            {"episodes": True},
            "<user> 1 2 <eos> <assistant>",
        ),
    ],
)
def test_the_prompt_is_in_the_teachers_template_unless_it_is_a_reference_or_told_otherwise(
    configure, overrides, settings, read
):
    config = configure(*overrides, **settings)
    scored = sample(config)
    table = reference_logprobs(config.teachers["left"].model, ids(read), scored.response)
    np.testing.assert_allclose(scored.teacher_logprobs, table[range(len(table)), scored.response], atol=1e-5)
    is_warned = any("another chat template" in warning for warning in check(config).warnings)
    assert is_warned == ("teachers.left.chat_template=student" in overrides)


def test_one_template_that_prints_each_models_own_stop_token_counts_as_another(configure):
    template = TEMPLATE.replace("<eos>", "{{ eos_token }}")
    config = configure(student={"template": template}, template=template, eos=WORDS.index("95"))
    scored = sample(config)
    table = reference_logprobs(config.teachers["left"].model, ids("<user> 1 2 95 <assistant>"), scored.response)
    np.testing.assert_allclose(scored.teacher_logprobs, table[range(len(table)), scored.response], atol=1e-5)


def test_a_teacher_with_the_students_template_is_asked_for_nothing_but_scores(configure, monkeypatch):
    for call in ("encode", "spell"):
        monkeypatch.delattr(TeacherClient, call)
    config = configure(template=TEMPLATE, episodes=True)
    scored = sample(config)
    table = reference_logprobs(config.teachers["left"].model, scored.prompt.ids, scored.response)
    np.testing.assert_allclose(scored.teacher_logprobs, table[range(len(table)), scored.response], atol=1e-5)


@pytest.mark.parametrize("objective", ["candidate", "advantage", "topk_kl, direction: forward"])
def test_later_turns_are_in_the_teachers_template(configure, objective):
    config = configure(f"objective={{type: {objective}, top_k: 3}}", episodes=True)
    scored = sample(config)
    tokens, places = as_the_teacher_reads(scored)
    table = reference_logprobs(config.teachers["left"].model, ids("90 91 1 2 <eos> 92"), tokens)[places]
    chosen = table[range(len(places)), scored.response[scored.mask]]
    np.testing.assert_allclose(scored.teacher_logprobs[scored.mask], chosen, atol=1e-5)
    if objective != "advantage":
        top = np.take_along_axis(table, scored.candidates[scored.mask], 1)
        np.testing.assert_allclose(scored.teacher_candidate_logprobs[scored.mask], top, atol=1e-5)
    if "forward" in objective:
        assert scored.candidates[scored.mask][:, 0].tolist() == table.argmax(1).tolist()


def test_the_teachers_end_of_turn_stands_for_the_students_when_they_are_one_action(configure):
    end = WORDS.index("95")
    stops = f"sampling={{merge_stops: true, stop_token_ids: [{end}]}}"
    silent = {"edit": fixed_logits({EOS: 50})}
    config = configure(stops, episodes=True, student=silent, template=OTHER.replace("<eos>", "95"), eos=end)
    scored = sample(config)
    read = ids("95 90 91 3 95 92 95 90 91 4 95 92 <eos>")
    table = reference_logprobs(config.teachers["left"].model, ids("90 91 1 2 95 92"), read)[::6]
    np.testing.assert_allclose(scored.teacher_logprobs[scored.mask], np.logaddexp(*table.T[[EOS, end]]), atol=1e-5)


def test_replies_that_the_teachers_longer_turns_push_out_of_its_context_are_not_trained(configure):
    endless = {"edit": fixed_logits({EOS: -50})}
    scored = sample(configure(episodes=True, student=endless, max_position_embeddings=25))
    # The teacher reads a prompt of 6 tokens, and twice a reply of 3 and a turn of 6. That leaves it 1 token.
    assert (len(scored.response), scored.active_tokens) == (19, 7)
    assert (scored.teacher_logprobs[scored.mask] < 0).all()


def test_in_a_warm_up_the_teacher_writes_every_turn_under_its_own_template(configure, monkeypatch):
    histories, solve = [], TeacherClient.solve

    def noted(client, questions, update):
        histories.append(unpack(questions.prompts[0].tokens, INT).tolist())
        return solve(client, questions, update=update)

    monkeypatch.setattr(TeacherClient, "solve", noted)
    tokens, places = as_the_teacher_reads(sample(configure(episodes=True), warms_up=True))
    starts = [place for place in places if place - 1 not in places]
    assert histories == [ids("90 91 1 2 <eos> 92") + tokens[:start] for start in starts]


def test_the_held_out_kl_of_an_episode_is_under_the_teachers_template(configure):
    config = configure("evaluation.temperature=1", episodes=True)
    turns = [{"role": role, "content": text} for role, text in [("assistant", "5"), ("user", "3"), ("assistant", "6")]]
    answer = Answer(
        tokens=pack(ids("5 <eos> <user> 3 <eos> <assistant> 6"), INT),
        mask=pack([1, 1, 0, 0, 0, 0, 1], FLAG),
        logprobs=pack([0] * 7, FLOAT),
        opening=json.dumps("1 2"),
        turns=json.dumps(turns),
    )

    async def main():
        async with teacher_service(config, "left") as host:
            left = config.teachers["left"].model_copy(update={"address": host.address})
            served = config.model_copy(update={"teachers": {"left": left}})
            tokenizer, client = Tokenizer(config.student, config.sampling), TeacherClient(served.contacts["left"])
            scorer = Scorers(tokenizer, served.episode_rules, served.contacts).for_evaluation(served.teaching, "a")
            return await HeldOutKl(tokenizer, scorer, client, True).of(Evaluation([Row("", {})], [answer]), "a")

    read = ids("5 <eos> 90 91 3 <eos> 92 6")
    table = reference_logprobs(config.teachers["left"].model, ids("90 91 1 2 <eos> 92"), read)
    assert asyncio.run(main()) == [(pytest.approx(-table[range(8), read][[0, 1, 7]].sum(), abs=3e-5), 3)]


@pytest.mark.parametrize("by_address", [False, True])
def test_the_check_counts_the_tokens_that_the_teacher_reads(configure, by_address):
    config = configure(prompt="1 " * 20, template="93 " * 10 + OTHER, max_position_embeddings=30)

    async def main():
        async with teacher_service(config, "left") as host:
            left = config.teachers["left"].model_copy(update={"model": None, "address": host.address})
            await asyncio.to_thread(check, config.model_copy(update={"teachers": {"left": left}}))

    with pytest.raises(InputError, match="line 1: its 34 tokens do not fit a context of 30"):
        asyncio.run(main()) if by_address else check(config)


def test_the_check_refuses_a_template_that_cannot_carry_the_episodes(configure):
    last_only = "90 {{ messages[-1].content }} 92"
    with pytest.raises(InputError, match=r"domains\.a: .* several turns.* teachers\.left\.chat_template=student"):
        check(configure(episodes=True, template=last_only))


def test_show_prints_what_the_teacher_reads(configure):
    assert list(show_rows(configure(), 1))[-1].plain == "The teacher reads: 90 91 1 2 <eos> 92"
