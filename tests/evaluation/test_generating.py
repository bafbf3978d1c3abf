"""`mopd generate`."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
import transformers

from launching import command, read_lines, write_config
from mopd.base.errors import InputError
from mopd.episodes.play import Player
from mopd.evaluation import generating
from mopd.evaluation.generating import Job, generate
from mopd.prepare.checks.check import check
from parts import domain_rows
from rig import teacher_service
from support import EOS, WORDS, fixed_logits, load_tokenizer, make_config, write_model, write_rows

SEVEN = WORDS.index("7")


@pytest.fixture(scope="module")
def brief(models, tmp_path_factory):
    """Teachers that soon stop. The left one says only 7, which is right if said once, and the other only 8."""
    folder = tmp_path_factory.mktemp("brief")
    edits = {"left": {SEVEN: 30, EOS: 30}, "right": {SEVEN + 1: 30, EOS: 30}}
    return models | {name: write_model(folder / name, edit=fixed_logits(logits)) for name, logits in edits.items()}


def sft(tmp_path, models, out):
    return make_config(tmp_path, models, "objective.type=sft", f"domains={{all: {{train: {out}}}}}")


def test_greedy_answers_are_those_of_transformers(tmp_path, models):
    config, out = make_config(tmp_path, models, "sampling.stop=['1']", "sampling.max_tokens=40"), tmp_path / "a.jsonl"
    counts, tokenizer = generate(config, Job(models["left"], temperature=0), out), load_tokenizer(models["left"])
    assert [count.total() for count in counts.values()] == [20, 20]
    model = transformers.AutoModelForCausalLM.from_pretrained(models["left"])
    for row in read_lines(out):
        assert row["prompt"] == domain_rows(config, row["domain"])[row["row"]].prompt
        prompt = torch.tensor([tokenizer.encode_prompt(row["prompt"]).tolist()])
        said = tokenizer.decode(model.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :])
        assert said.startswith(row["completion"]) and ("1" in row["completion"] or said == row["completion"])


@pytest.mark.slow
def test_each_teacher_answers_its_domain_and_sft_reads_the_rows(tmp_path, brief):
    out = tmp_path / "answers.jsonl"
    printed = command("generate", write_config(tmp_path, brief), "--teachers", "--samples", 4, "--out", out)
    rows = read_lines(out)
    assert {(row["domain"], word) for row in rows for word in row["completion"].split()} == {("a", "7"), ("b", "8")}
    assert all(row["reward"] == (row["completion"] == "7") for row in rows)
    assert "empty" in printed and [path.name for path in tmp_path.glob(".*")] == []
    assert [row.reply for row in domain_rows(sft(tmp_path, brief, out), "all")] == [row["completion"] for row in rows]
    assert check(sft(tmp_path, brief, out)).warnings == []


def test_rewards_filter_and_every_answer_is_counted(tmp_path, brief):
    job = Job(None, samples=8, min_reward=1, max_prompts=10)
    counts = generate(make_config(tmp_path, brief, "sampling.max_tokens=3"), job, out := tmp_path / "right.jsonl")
    rows = read_lines(out)
    assert {(row["domain"], row["completion"]) for row in rows} == {("a", "7")}
    assert counts["a"].keys() == {"written", "truncated", "low reward"}
    assert (counts["a"]["written"], counts["a"].total(), counts["b"].total()) == (len(rows), 80, 80)
    assert len({row["row"] for row in rows}) <= 10 < max(row["row"] for row in rows)


@pytest.mark.slow
def test_an_interrupted_call_resumes_to_the_same_file_and_refuses_other_settings(tmp_path, brief, monkeypatch):
    monkeypatch.setattr(generating, "PART_ANSWERS", 16)
    config, job, real, calls = make_config(tmp_path, brief), Job(None, samples=2), generating.evaluate, []
    generate(config, job, whole := tmp_path / "whole.jsonl")

    async def evaluate(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise OSError("the disk went away")
        return await real(*arguments)

    monkeypatch.setattr(generating, "evaluate", evaluate)
    with pytest.raises(OSError, match="went away"):
        generate(config, job, out := tmp_path / "resumed.jsonl")
    assert not out.exists()
    with pytest.raises(InputError, match="whose samples was different"):
        generate(config, Job(None, samples=3), out)
    with pytest.raises(InputError, match=r"whose teachers\.left\.quantize was different"):
        generate(make_config(tmp_path, brief, "teachers.left.quantize=int8"), job, out)
    with pytest.raises(InputError, match=r"whose teachers\.left\.processor\.do_resize was different"):
        generate(make_config(tmp_path, brief, "teachers.left.processor={do_resize: false}"), job, out)
    generate(config, job, out)
    # Of the six parts, only the one that failed and the one that was under way beside it are asked again.
    assert (len(calls), out.read_text()) == (8, whole.read_text())


def test_the_next_part_is_answered_while_one_waits_and_the_rows_keep_their_order(tmp_path, brief, monkeypatch):
    monkeypatch.setattr(generating, "PART_ANSWERS", 4)
    real, calls, under_way, most, last_is_asked = generating.evaluate, [], 0, 0, asyncio.Event()

    async def evaluate(*arguments):
        nonlocal under_way, most
        calls.append(arguments)
        most = max(most, under_way := under_way + 1)
        if len(calls) == 1:
            await asyncio.wait_for(last_is_asked.wait(), 60)
        elif len(calls) == 10:
            last_is_asked.set()
        found = await real(*arguments)
        under_way -= 1
        return found

    monkeypatch.setattr(generating, "evaluate", evaluate)
    generate(make_config(tmp_path, brief), Job(brief["left"]), out := tmp_path / "answers.jsonl")
    rows = [(row["domain"], row["row"]) for row in read_lines(out)]
    assert most == 2 and rows == sorted(set(rows)) and rows[0] < ("a", 4)


def test_a_teacher_at_an_address_answers(tmp_path, brief):
    async def main():
        async with teacher_service(make_config(tmp_path, brief), "left") as host:
            config = make_config(tmp_path, brief, f"teachers.right={{address: '{host.address}'}}")
            await asyncio.to_thread(generate, config, Job(None), tmp_path / "served.jsonl")

    asyncio.run(main())
    assert {
        w for row in read_lines(tmp_path / "served.jsonl") if row["domain"] == "b" for w in row["completion"].split()
    } == {"7"}


ASKS_TWICE = """
from mopd.environments import Turn

class Twice:
    def __init__(self, row): self.turns = 0
    def start(self): return "1 2"
    def respond(self, reply):
        self.turns += 1
        return Turn("3 4" if self.turns == 1 else None, reward=0.5)
"""


def test_an_episode_becomes_a_conversation(tmp_path, brief):
    (tmp_path / "twice.py").write_text(ASKS_TWICE)
    rows = write_rows(tmp_path / "games.jsonl", [{"game": 1}])
    domains = json.dumps({"left": {"train": rows, "task": f"{tmp_path}/twice.py:Twice"}})
    config = make_config(tmp_path, brief, f"domains={domains}", "sampling.stop=['7']")
    generate(config, Job(brief["left"], samples=16), out := tmp_path / "played.jsonl")
    best = max(read_lines(out), key=lambda row: len(str(row)))
    turns = [("user", "1 2"), ("assistant", "7"), ("user", "3 4"), ("assistant", "7")]
    assert ([(m["role"], m["content"]) for m in best["messages"]], best["reward"]) == (turns, 1)
    check(sft(tmp_path, brief, out))


ECHOES = """
from mopd.environments import Turn

class Echo:
    def __init__(self, row): self.row, self.turns = row, 0
    def start(self): return f"{self.row['prompt']} 2"
    def respond(self, reply):
        self.turns += 1
        return Turn(self.row["prompt"] if self.turns == 1 else None)
"""


def test_a_teacher_reads_its_hint_in_an_environment_and_no_row_shows_it(tmp_path, brief, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHOES)
    rows, read, play = write_rows(tmp_path / "games.jsonl", [{"prompt": "1", "secret": "9"}]), [], Player.play
    hint = {"field": "secret", "template": "{prompt} {hint}"}
    domains = json.dumps({"left": {"train": rows, "task": f"{tmp_path}/echo.py:Echo", "hint": hint}})
    config = make_config(tmp_path, brief, f"domains={domains}", "sampling.stop=['7']")
    monkeypatch.setattr(
        Player, "play", lambda self, referee, first: read.append(first.prompt.ids) or play(self, referee, first)
    )
    generate(config, Job(None, samples=16), out := tmp_path / "played.jsonl")
    assert {tuple(ids) for ids in read} == {tuple(load_tokenizer(brief["left"]).encode_prompt("1 2 9"))}
    asked = {tuple(m["content"] for m in row["messages"] if m["role"] == "user") for row in read_lines(out)}
    assert asked == {("1 2", "1")}


@pytest.mark.parametrize(
    ("job", "name", "setting", "message"),
    [
        (Job(None), "a-train.jsonl", "seed=0", "exists already"),
        (Job(None), "new.csv", "seed=0", "end the name"),
        (Job(None, samples=2, temperature=0), "new.jsonl", "seed=0", "greedy answers are all the same"),
        (Job(None, min_reward=1), "new.jsonl", "domains.b.task=null", "domains.b.task: --min-reward needs"),
        (Job(None, min_reward=2), "new.jsonl", "seed=0", r"no answer was kept \(.*low reward"),
    ],
)
def test_bad_requests_are_explained_and_leave_nothing(tmp_path, brief, job, name, setting, message):
    config = make_config(tmp_path, brief, setting)
    before = {path: Path.read_bytes(path) for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        generate(config, job, tmp_path / name)
    assert {path: Path.read_bytes(path) for path in tmp_path.iterdir()} == before
