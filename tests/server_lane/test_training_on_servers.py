"""A whole run on real servers, each of which is killed in the middle of an episode."""

import json
import random

import pytest
import torch
import yaml
from loopback import COMMAND, TOKEN

from episodes.tool_calling import CALLS, SHORT_TEMPLATE, WORDS
from launching import command, mopd, read_json, read_lines
from support import write_model, write_rows


def pretrain(model):
    """Teaches habits that RL can strengthen: it sometimes calls the tool, and sometimes repeats the game's word."""
    rng, optimizer = random.Random(0), torch.optim.AdamW(model.parameters(), 1e-2)

    def text():
        other, asked, answer = rng.randrange(8), rng.randint(1, 4), rng.randrange(8)
        guesses = rng.choices([1, 2, 3, 4, asked], k=2)
        if rng.random() < 0.3:
            return f"<user> {other} " + "<user> ".join(f"{asked} <eos> <assistant> {guess} <eos> " for guess in guesses)
        call = f"{CALLS[asked - 1]} <eos> <tool> {answer} <eos> <assistant>" * (rng.random() < 1 / 3)
        return f"add <user> {other} {asked} <eos> <assistant> {call} {answer} <eos>"

    for step in range(200):
        ids = torch.tensor([([*map(WORDS.index, text().split())] + [-100] * 14)[:14] for _ in range(32)])
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        with torch.enable_grad():
            model(ids.clamp(min=0), labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def write_splits(folder, name, row):
    """A row is a number after another that does not matter. No held-out pair is trained on."""
    pairs = [(other, asked) for other in range(8) for asked in range(1, 5)]
    splits = {"train": [p for p in pairs if sum(p) % 4], "eval": [p for p in pairs if not sum(p) % 4]}
    return {key: write_rows(folder / f"{name}-{key}.jsonl", [row(*p) for p in some]) for key, some in splits.items()}


@pytest.mark.timeout(900)
def test_a_tiny_model_learns_from_each_server_and_a_kill_costs_only_counted_prompts(
    tmp_path, fuses, serve, monkeypatch
):
    monkeypatch.setenv("SERVER_ONLY_ADDS", "1")
    tools, game = serve("mcp", SERVER_STATELESS="1"), serve("openenv", SERVER_SESSIONS="16")
    for server in (tools, game):
        server.after_death(away=3)
    for name, call in {"http": 80, "command": 120, "openenv": 300}.items():
        (fuses / f"kill-{name}").write_text(str(call))
    sums = write_splits(tmp_path, "sums", lambda other, asked: {"prompt": f"{other} {asked}", "label": str(asked + 1)})
    words = write_splits(tmp_path, "words", lambda other, asked: {"prompt": str(other), "secret": str(asked)})
    domains = {
        "http": sums | {"task": "exact", "tools": [tools.config]},
        "command": sums | {"task": "exact", "tools": [COMMAND]},
        "game": words | {"task": game.config | {"observation": "text"}},
    }
    config = {
        "output": "run",
        "student": {"model": write_model(tmp_path / "model", words=WORDS, template=SHORT_TEMPLATE, edit=pretrain)},
        "domains": {name: domain | {"samples_per_update": 32} for name, domain in domains.items()},
        "objective": {"type": "grpo", "group_size": 8},
        "sampling": {"max_tokens": 3, "max_turns": 3},
        "evaluation": {"temperature": 1, "samples": 8},
        "training": {"updates": 16, "learning_rate": 2e-3, "device": "cpu", "max_lag": 0, "eval_every": 0},
    }
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    mopd("run", path, seconds=800)

    run = tmp_path / "run"
    summary, updates = read_json(run / "summary.json"), read_lines(run / "metrics.jsonl")
    first, last = (summary["evaluations"][place]["domains"] for place in (0, -1))
    print(summary["ledger"], first, last, sep="\n")
    assert not list(fuses.iterdir()) and 3 <= summary["ledger"]["dropped"]["environment_failed"] <= 12
    for name in domains:
        assert last[name]["score"] > first[name]["score"] + 0.25
        assert first[name]["failed"] == last[name]["failed"] == last[name]["seen_by_student"] == 0
        assert max(update["domains"][name]["reward"] for update in updates) <= 1
    for name in ("http", "command"):
        assert last[name]["metrics"]["tool_calls"] > first[name]["metrics"]["tool_calls"] + 0.25
        for metrics in (update["domains"][name]["metrics"] for update in updates):
            assert metrics["tool_errors.exception"] == metrics["tool_errors.timeout"] == 0

    scores = json.loads(command("eval", path, "--model", run, "--json"))
    assert all(scores[name]["score"] > first[name]["score"] + 0.25 for name in domains)
    command("generate", path, "--model", run, "--min-reward", 1, "--out", run / "rows.jsonl")
    rows = read_lines(run / "rows.jsonl")
    assert {row["domain"] for row in rows} == set(domains)
    assert any(message["role"] == "tool" for row in rows for message in row.get("messages", ()))
    moved = {"http.tools": [COMMAND], "game.task.openenv": game.config["openenv"] + "/"}
    overrides = (f"domains.{key}={json.dumps(value)}" for key, value in moved.items())
    assert "resuming after update 16" in mopd("run", path, "training.updates=17", *overrides).stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())
