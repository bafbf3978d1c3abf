"""Trained = served: SFT's ids and mask, and rollouts' prompts, against plain transformers."""

import asyncio
import json
import random
import re

import datasets
import pyarrow
import pyarrow.feather
import pytest

from chats import PHRASES, TOOLS, call, say, write_tokenizer
from data.data_files import write
from data.tables import table
from mopd.base.errors import InputError
from mopd.data import Row
from mopd.prepare.checks.check import check
from parts import read_rows
from rig import rig
from support import TEMPLATE, WORDS, load_tokenizer, make_config, write_model, write_rows

# « and » stand around what the assistant says. The oracle has {% generation %} there.
REPLY = (
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %} CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
)
TEMPLATES = {
    "chatml": "{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}«" + REPLY + "<|end|>»"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
    # No generation prompt, spaces that join the next word, and the tools move to the last user turn.
    "inst": "<s>{% for m in messages %}{% if m.role == 'assistant' %}« " + REPLY + "</s>»{% else %}"
    "{% if tools and m.role == 'user' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "[TOOLS] {{ tools | tojson }}{% endif %} [{{ m.role }}] {{ m.content | trim }} [/{{ m.role }}]"
    "{% endif %}{% endfor %}",
}
R1 = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content.split('</think>')[-1] }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> <think> {% endif %}"
)
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + TEMPLATE
THINKING = [*WORDS, "<think>", "</think>", "weather", "time", "<tool>"]


def conversation(rng):
    messages = [say("system", rng.choice(PHRASES))] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(say("user", rng.choice(PHRASES)))
        if rng.random() < 0.4:
            calls = rng.sample([call(city=rng.choice(PHRASES)), call("time", zone="<|end|>")], rng.randint(1, 2))
            messages += [say("assistant", rng.choice(["", "a"]), tool_calls=calls), say("tool", rng.choice(PHRASES))]
        more = {"reasoning_content": rng.choice(PHRASES)} if rng.random() < 0.3 else {}
        messages.append(say("assistant", rng.choice([*PHRASES, "", "a <|end|> a"]), **more))
    return {
        "messages": messages[: -2 if messages[-2]["role"] == "tool" and rng.random() < 0.3 else None],
        "tools": rng.choice([None, TOOLS[:1], TOOLS]),
    }


def as_openai(row):
    """Null content, content parts, and arguments as JSON text."""

    def convert(message):
        calls = [
            c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
            for c in message.get("tool_calls", ())
        ]
        parts = [{"type": "text", "text": text} for text in (message["content"][:1], message["content"][1:])]
        return message | {"content": parts if message["content"] else None, "tool_calls": calls}

    return row | {"messages": list(map(convert, row["messages"]))}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("chats"), random.Random(0)
    rows = [conversation(rng) for _ in range(30)]
    files = [write(folder / name, rows) for name in ("a.jsonl", "a.json", "a.parquet")]
    files += [write(folder / name, list(map(as_openai, rows))) for name in ("b.jsonl", "b.parquet")]
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), folder / "a.arrow")
    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    cells = [[json.dumps(row["messages"]), json.dumps(row["tools"] or [])] for row in rows]
    (folder / "a.csv").write_text(table(["messages", "tools"], cells))
    return rows, [read_rows(str(file)) for file in [*files, folder / "a.arrow", folder / "saved", folder / "a.csv"]]


@pytest.mark.slow
@pytest.mark.parametrize("marked", [False, True], ids=["unmarked", "marked"])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "words"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_trained_ids_and_mask_are_those_of_plain_transformers_in_every_format(tmp_path, stored, name, kind, marked):
    oracle = TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    template = oracle if marked else re.sub("[«»]", "", TEMPLATES[name])
    text = [*PHRASES, *(f"assistant\n{phrase}] {phrase}" for phrase in PHRASES), json.dumps(TOOLS)]
    plain, ours = write_tokenizer(tmp_path, template, ["<|turn|>"], ["<|end|>"], kind, text)
    rows, files = stored
    for index, row in enumerate(rows):
        options = {"tools": row["tools"], "chat_template": oracle}
        expected = plain.apply_chat_template(row["messages"], return_assistant_tokens_mask=True, **options)
        asked = plain.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, **options)["input_ids"]
        for found in (file[index] for file in files[index % 2 :: 2]):
            ids, mask = ours.encode_conversation(found.conversation)
            assert ids.tolist() == expected["input_ids"][: len(ids)], found.where
            assert mask.tolist() + [0] * (len(expected["input_ids"]) - len(ids)) == expected["assistant_masks"], (
                found.where
            )
            assert ours.encode_prompt(found.prompt).tolist() == asked


def shown(tokenizer, **fields):
    ids, mask = tokenizer.encode_conversation(Row("here", fields).conversation)
    return " ".join(f"[{THINKING[i]}]" if on else THINKING[i] for i, on in zip(ids, mask, strict=True))


def checked(folder, models, rows, *overrides, objective="sft", **model):
    student = write_model(folder / "student", **{"words": THINKING, **model})
    domain = f"domains={{a: {{train: {write_rows(folder / 'rows.jsonl', rows)}, teacher: left}}}}"
    return check(
        make_config(folder, dict.fromkeys(models, student), domain, f"objective.type={objective}", *overrides)
    ).warnings


PLAIN = [{"messages": [say("user", "1 " * 9), say("assistant", "2")]}] * 50


@pytest.mark.parametrize("template", ["student", "own"])
def test_tools_reach_the_student_and_the_teacher_in_rollouts(tmp_path, models, template):
    model = write_model(tmp_path / "model", words=THINKING, template=WITH_TOOLS)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1", "tools": json.dumps(TOOLS)}])
    overrides = (
        f"domains={{a: {{train: {rows}, teacher: left, samples_per_update: 1}}}}",
        f"teachers.left.chat_template={template}",
    )

    async def sample():
        async with rig(make_config(tmp_path, dict.fromkeys(models, model), *overrides)) as system:
            return (await system.sample())[0][0]

    found = asyncio.run(sample())
    assert [THINKING[i] for i in found.prompt.ids[:3]] == ["weather", "time", "<user>"]
    assert found.teacher_logprobs == pytest.approx(found.logprobs, abs=1e-5)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (
            say("assistant", None, tool_calls=[call()]),
            r"line 51: the chat template of .*student leaves out the tool call",
        ),
        (say("assistant", "2", reasoning_content="3"), "line 51: .* leaves out the reasoning of message 2"),
        (say("assistant", [{"type": "video"}]), "line 51: `messages` has a content part of type 'video'"),
        (say("assistant", "2", weight=0.5), "line 51: a message's `weight` is 0 or 1"),
        (say("assistant", "2", weight=0), "line 51: no assistant reply"),
    ],
)
def test_a_row_that_the_template_cannot_express_is_refused_wherever_it_is(tmp_path, models, reply, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, models, [*PLAIN, {"messages": [say("user", "1"), reply]}])


def test_reasoning_that_the_template_cuts_is_trained_in_the_last_reply_and_named_in_an_earlier_one(tmp_path, models):
    thought, user = say("assistant", "<think> 2 3 </think> 5"), say("user", "1")
    [warning] = checked(tmp_path, models, [*PLAIN, {"messages": [user, thought, user, thought]}], template=R1)
    assert "line 51" in warning and "cuts the reasoning of an earlier reply" in warning
    tokenizer = load_tokenizer(str(tmp_path / "student"))
    for reply in (thought, say("assistant", "2 3 </think> 5"), say("assistant", "5", reasoning_content="2 3")):
        assert (
            shown(tokenizer, messages=[user, reply])
            == "<user> 1 <eos> <assistant> <think> [2] [3] [</think>] [5] [<eos>]"
        )


def test_the_next_roles_token_may_end_a_reply(tmp_path):
    template = (
        "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer = load_tokenizer(write_model(tmp_path, template=template), stop_token_ids=[WORDS.index("<user>")])
    messages = [say(role, str(n)) for n, role in enumerate(["user", "assistant"] * 2)]
    assert shown(tokenizer, messages=messages) == "<user> 0 <assistant> [1] [<user>] 2 <assistant> [3] [<user>]"


@pytest.mark.parametrize(("template", "opening"), [(TEMPLATE, "<user> 1 <eos> <assistant> 2"), (None, "1 2")])
def test_a_prompt_that_ends_in_the_assistants_words_is_continued(tmp_path, template, opening):
    tokenizer, prompt = (
        load_tokenizer(write_model(tmp_path, template=template)),
        [say("user", "1 "), say("assistant", "2")],
    )
    assert " ".join(WORDS[i] for i in tokenizer.encode_prompt(prompt)) == opening
    assert shown(tokenizer, prompt=prompt, completion=" 3") == f"{opening} [3] [<eos>]"


def test_a_reply_of_weight_0_is_not_trained(models):
    messages = [say("user", "0"), say("assistant", "1", weight=0), say("user", "2"), say("assistant", "3", weight=1)]
    assert shown(load_tokenizer(models["student"]), messages=messages).endswith(
        "1 <eos> <user> 2 <eos> <assistant> [3] [<eos>]"
    )


def test_a_prompt_that_is_templated_already_is_refused_and_can_be_taken_as_it_is(tmp_path, models):
    rows = [{"prompt": "<user> 1 <eos> <assistant>", "completion": " 2"}]
    with pytest.raises(InputError, match="apply_chat_template: false"):
        checked(tmp_path, models, rows)
    assert checked(tmp_path, models, rows, "domains.a.apply_chat_template=false") == []
    tokenizer = load_tokenizer(str(tmp_path / "student"))
    assert shown(tokenizer, **rows[0], mopd_untemplated=True) == "<user> 1 <eos> <assistant> [2] [<eos>]"


def test_tools_that_the_template_does_not_print_are_refused(tmp_path, models):
    with pytest.raises(InputError, match=r"line 51: .*does not print `tools`"):
        checked(tmp_path, models, [*PLAIN, PLAIN[0] | {"tools": TOOLS}], objective="candidate")


def test_a_token_that_the_embeddings_lack_is_refused_in_a_reply(tmp_path, models):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 1: token id 104 is not in the model's vocabulary"):
        checked(tmp_path, models, [{"prompt": "1", "completion": "<tool>"}], vocab_size=104)


def test_sharegpts_function_calls_become_tool_calls(tmp_path):
    values = {"human": "1", "function_call": json.dumps(call(city="2")["function"]), "observation": "3", "gpt": "4"}
    row = {
        "conversations": [{"from": f, "value": v} for f, v in values.items()],
        "tools": json.dumps([TOOLS[0]["function"]]),
    }
    _, asked, result, _ = found = read_rows(write(tmp_path / "a.json", [row]))[0].conversation
    assert found.tools == TOOLS[:1] and asked["tool_calls"][0]["function"] == call(city="2")["function"]
    assert result == say("tool", "3", tool_call_id=asked["tool_calls"][0]["id"])
