"""`vocabulary: own`, through the real teacher service, with plain transformers as the oracle."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers

from chats import write_tokenizer
from mopd.base.errors import InputError
from mopd.config import AdvantageConfig, ReferenceKlConfig
from mopd.data import Row
from mopd.prepare.checks.check import check
from mopd.prepare.strategy.choosing import prepare
from mopd.runs.manifest import write_manifest
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd.scorers import alignment
from mopd.scorers.alignment import UNALIGNED
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd_trainer.objectives import advantage, reference_kl
from mopd_trainer.objectives.tokens import Tokens
from rig import connect_scorers, make_sampler, rig
from rollout.replicas import beside_services
from support import WORDS, make_config, reference_logprobs, write_model

OWN = ["teachers.left.vocabulary=own", "objective.type=advantage"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
AGAIN = """
from mopd.environments import Turn
class Again:
    def __init__(self, row): self.left = ["Again?"]
    def start(self): return "Go."
    def respond(self, reply): return Turn(self.left.pop() if self.left else None)
"""


def write_family(folder, template, special, text, seed, **settings):
    """A random Llama with a byte-level tokenizer trained on `text`. Its turns end on `special[-1]`."""
    tokenizer, _ = write_tokenizer(folder, template, special, special[-1:], text=text)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = tokenizer.convert_tokens_to_ids(["</s>", special[-1]])
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=ends, initializer_range=0.2, **sizes, **settings
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    student = write_family(
        folder / "student", CHATML, ["<|im_start|>", "<|im_end|>"], ["un", "believ", "able", " yes"], 0
    )
    left = write_family(folder / "left", GEMMA, ["<turn>", "<end>"], ["unbelievable"], 1)
    return {"student": student, "left": left, "right": student}


def run(config, work):
    async def main():
        async with rig(config) as system:
            return await work(system, Tokenizer(config.student, config.sampling))

    return asyncio.run(main())


def score(config, parts, said=(), prompt="Is it?"):
    """The arrays of a sample whose replies, and what lies between them, are these lists of ids."""

    async def work(system, tokenizer):
        scorer, response = (
            (await connect_scorers(system.config, tokenizer))["a"],
            np.concatenate(parts).astype(np.int32),
        )
        mask = np.repeat(np.arange(len(parts)) % 2 == 0, list(map(len, parts)))
        sample = Sample(
            "0", "a", Prompt(tokenizer.encode_prompt(prompt)), response, mask, np.full(len(mask), -4, np.float32)
        )
        sample.said = list(said)
        return await scorer.score(sample, await scorer.prompt(prompt, Row("row", {}), sample.prompt))

    return run(config, work)


def test_a_student_whose_ids_are_permuted_has_nothing_to_learn_from_itself(tmp_path, models):
    order = np.random.default_rng(0).permutation(len(WORDS)).tolist()
    student = transformers.AutoModelForCausalLM.from_pretrained(models["student"]).state_dict()

    def permute(model):
        model.load_state_dict({k: v[order] if "embed" in k or "lm_head" in k else v for k, v in student.items()})

    twin = write_model(tmp_path / "twin", words=[WORDS[i] for i in order], eos=order.index(1), edit=permute)
    config = make_config(tmp_path, {**models, "left": twin}, *OWN, "sampling.max_tokens=40")
    row, samples = run(config, lambda system, _: system.update())
    ours = [sample for sample in samples if sample.domain == "a"]
    assert any(not sample.truncated for sample in ours) and row["domains"]["a"]["aligned"] == 1
    for sample in ours:
        np.testing.assert_allclose(sample.teacher_logprobs, sample.logprobs, atol=1e-4)
    assert "aligned" not in row["domains"]["b"] and row["domains"]["b"]["reverse_kl"] > 0.1


@pytest.mark.parametrize("objective", ["advantage", "reference_kl"])
def test_with_equal_tokenizers_and_no_clipping_the_update_is_the_ordinary_one(tmp_path, models, monkeypatch, objective):
    monkeypatch.setattr(alignment, "CLIP", np.inf)
    rows = []
    for vocabulary in ("student", "own"):
        settings = f"objective.type={objective}", f"teachers.left.vocabulary={vocabulary}", "training.max_lag=0"
        rows.append(run(make_config(tmp_path, models, *settings), lambda system, _: system.update()))
    (ordinary, before), (own, after) = rows
    assert [s.teacher_logprobs.tolist() for s in after] == [s.teacher_logprobs.tolist() for s in before]
    for figure in ("loss", "grad_norm", "reverse_kl"):  # The sampler's rounding depends on what shared its batches.
        assert own[figure] == pytest.approx(ordinary[figure], rel=1e-5)


def test_the_teacher_reads_an_episode_as_its_own_template_writes_it(tmp_path, families):
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(families[name]) for name in ("student", "left"))
    first, between, last = ["un", "believ", "able", "<|im_end|>"], ["<|im_start|>"], ["Ġyes", "ð"]  # ð is the byte F0.
    said = [{"role": "user", "content": "Really?"}]
    arrays = score(
        make_config(tmp_path, families, *OWN), [ours.convert_tokens_to_ids(p) for p in (first, between, last)], [said]
    )

    chat = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "unbelievable"}, *said]
    # This template writes a space before a past reply, which the model did not.
    texts = [theirs.apply_chat_template(part, tokenize=False, add_generation_prompt=True) for part in (chat[:1], chat)]
    prompt, whole = (
        theirs.encode(t.replace(": unb", ":unb"), add_special_tokens=False) for t in (texts[0], texts[1] + " yes")
    )
    response, yes = whole[len(prompt) :], len(theirs.encode(" yes", add_special_tokens=False))
    assert theirs.convert_ids_to_tokens(response[:2]) == ["unbelievable", "<end>"] and yes > 1
    table = reference_logprobs(families["left"], prompt, response)
    chosen = table[range(len(response)), response]
    stop = np.logaddexp.reduce(table[1, theirs.convert_tokens_to_ids(["</s>", "<end>"])])
    gaps = np.clip([*[chosen[0] + 12] * 3, stop + 4, 0, chosen[-yes:].sum() + 4, 0], -5, 5)
    np.testing.assert_allclose(arrays["teacher_logprobs"] + 4, gaps, atol=1e-4)
    assert arrays[UNALIGNED].tolist() == [0, 0, 0, 0, 1, 0, 1]
    kl = (-4 - arrays["teacher_logprobs"] + arrays[alignment.EXCESS]).sum()
    assert kl == pytest.approx(-20 - chosen[0] - stop - chosen[-yes:].sum(), abs=1e-3)


def test_text_beyond_the_teachers_context_is_unaligned(tmp_path, families):
    short = write_family(
        tmp_path / "short", GEMMA, ["<turn>", "<end>"], ["unbelievable"], 1, max_position_embeddings=32
    )
    yes = transformers.AutoTokenizer.from_pretrained(families["student"]).convert_tokens_to_ids(["Ġyes"] * 12)
    flags = score(make_config(tmp_path, {**families, "left": short}, *OWN), [yes])[UNALIGNED].tolist()
    assert flags == sorted(flags) and 0 < sum(flags) < 12


def test_extrapolation_happens_in_the_teachers_tokens(tmp_path, families):
    base = write_family(tmp_path / "base", GEMMA, ["<turn>", "<end>"], ["unbelievable"], 2)
    reply = [transformers.AutoTokenizer.from_pretrained(families["student"]).convert_tokens_to_ids(["x", "z"])]
    beyond = f"teachers.left.extrapolate={{reference: '{base}', factor: 1.25}}"
    t, r, target = (
        score(make_config(tmp_path, {**families, "left": model}, *OWN, *more), reply)["teacher_logprobs"]
        for model, more in [(families["left"], []), (base, []), (families["left"], [beyond])]
    )
    np.testing.assert_allclose(target, t + 0.25 * (t - r), atol=1e-5)
    with pytest.raises(InputError, match="same tokenizer as left"):
        score(make_config(tmp_path, families, *OWN, beyond.replace(base, families["student"])), reply)


@pytest.mark.parametrize(
    ("loss", "config"), [(advantage.loss, AdvantageConfig()), (reference_kl.loss, ReferenceKlConfig(drift_penalty=0))]
)
def test_an_unaligned_token_gets_no_gradient_even_from_a_stale_sample(loss, config):
    logprobs, stale = torch.full((2, 2), 0.5).log().requires_grad_(), torch.full((2,), 0.45).log()
    tokens = Tokens.of(ids=torch.tensor([0, 0]), sampler=stale, teacher=stale, task_advantage=torch.zeros(2))
    tokens.signals[UNALIGNED] = torch.tensor([0.0, 1.0])
    loss(config, logprobs, tokens)[0].sum().backward()
    assert (logprobs.grad[:, 0] != 0).tolist() == [True, False]


def test_a_warm_up_is_sft_on_the_text_of_the_teachers_episode(tmp_path, families):
    (tmp_path / "again.py").write_text(AGAIN)
    settings = "training.teacher_warmup=1", f"domains.a.task={tmp_path}/again.py:Again", "sampling.max_tokens=30"
    config, asked = make_config(tmp_path, families, *OWN, *settings), []

    async def work(system, tokenizer):
        system.sampler = await make_sampler(system.config, system.engine, tokenizer, warms_up=True)
        client = system.sampler.templates["left"].client
        solve = client.solve

        async def overheard(questions, update):
            asked.append((questions.prompts[0].tokens, answers := await solve(questions, update=update)))
            return answers

        client.solve = overheard
        (sample,) = await system.sampler.sample(Lease(update=1, domain="a"))
        return tokenizer, sample, *await system.update()

    tokenizer, sample, row, samples = run(config, work)
    theirs = transformers.AutoTokenizer.from_pretrained(families["left"])
    (_, (answer,)), (history, _) = asked[:2]
    reply = tokenizer.decode(sample.response[: sample.mask.argmin()])
    assert reply[:8].replace("?", "") and answer.text.replace("\ufffd", "").replace("?", "").startswith(
        reply[:8].replace("?", "")
    )
    assert theirs.decode(np.frombuffer(history, "<i4")).endswith("<end><turn>user: Again?<end><turn>assistant:")
    losses = [
        -reference_logprobs(families["student"], s.prompt.ids, s.response)[range(len(s.response)), s.response][
            s.mask
        ].mean()
        for s in samples
        if s.domain == "a"
    ]
    assert row["loss"] == pytest.approx(sum(losses) / len(samples), abs=1e-3)  # The other teacher is the student.


def test_auto_chooses_an_objective_that_the_teacher_can_serve(tmp_path, families):
    config = make_config(tmp_path, families, OWN[0], "strategy=auto", "student.merge=null", "training.updates=4")
    config.output.mkdir()
    write_manifest(config)
    beside_services(config, prepare)
    record = json.loads((config.output / "manifest.json").read_text())["choices"]
    assert record["settings"]["objective.type"] == "advantage" and record["settings"]["training.teacher_warmup"] == 2
    assert "objective.direction" not in record["settings"] and record["measured"]["answers"]["a"]["reverse_kl"] > 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], r"teachers\.left\.vocabulary=own"),
        (OWN[:1], "objective.type: candidate needs scores of the top K.* teacher left .*use advantage or reference_kl"),
        ([OWN[0], "objective={type: topk_kl, direction: forward}"], "topk_kl needs scores of the top K"),
        ([*OWN, "objective.domain_weights=gap"], "gap needs scores of the top K.*use static"),
    ],
)
def test_a_refusal_names_the_way_out(tmp_path, families, settings, message):
    with pytest.raises(InputError, match=message):
        check(make_config(tmp_path, families, *settings), machine=False)
