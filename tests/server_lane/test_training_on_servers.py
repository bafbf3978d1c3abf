"""A whole run on real servers, each of which is killed in the middle of an episode."""

import random
from statistics import fmean

import pytest
import torch
import yaml
from loopback import COMMAND, TOKEN

from episodes.tool_calling import CALLS, SHORT_TEMPLATE, WORDS
from launching import mopd, read_json, read_lines
from support import write_model, write_rows


def pretrain(model):
    """Teaches habits that RL can strengthen: it sometimes calls the tool, and sometimes repeats the game's word."""
    rng, optimizer = random.Random(0), torch.optim.AdamW(model.parameters(), 1e-2)

    def text():
        asked, answer = rng.randint(1, 4), rng.randrange(8)
        guesses = rng.choices([1, 2, 3, 4, asked], k=2)
        if rng.random() < 0.3:
            return "".join(f"<user> {asked} <eos> <assistant> {guess} <eos> " for guess in guesses)
        call = f"{CALLS[asked - 1]} <eos> <tool> {answer} <eos> <assistant>" * (rng.random() < 1 / 3)
        return f"add <user> {asked} <eos> <assistant> {call} {answer} <eos>"

    for step in range(200):
        ids = torch.tensor([([*map(WORDS.index, text().split())] + [-100] * 13)[:13] for _ in range(32)])
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        with torch.enable_grad():
            model(ids.clamp(min=0), labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.timeout(900)
def test_a_tiny_model_learns_from_each_server_and_a_kill_costs_only_counted_prompts(
    tmp_path, fuses, serve, monkeypatch
):
    monkeypatch.setenv("SERVER_ONLY_ADDS", "1")
    tools, game = serve("mcp"), serve("openenv", SERVER_SESSIONS="16")
    for server in (tools, game):
        server.after_death(starts_again=True)
    for name, call in {"http": 40, "command": 80, "openenv": 300}.items():
        (fuses / f"kill-{name}").write_text(str(call))
    rows = [{"prompt": str(n % 4 + 1), "label": str(n % 4 + 2), "id": n} for n in range(64)]
    write_rows(tmp_path / "sums.jsonl", rows)
    write_rows(tmp_path / "words.jsonl", [{"secret": row["prompt"], "id": row["id"]} for row in rows])
    sums = {"train": "sums.jsonl", "eval": "sums.jsonl", "task": "exact", "samples_per_update": 32}
    words = sums | {"train": "words.jsonl", "eval": "words.jsonl", "task": game.config | {"observation": "text"}}
    model = write_model(tmp_path / "model", words=WORDS, template=SHORT_TEMPLATE, edit=pretrain)
    config = {
        "output": "run",
        "student": {"model": model},
        "domains": {"http": sums | {"tools": [tools.config]}, "command": sums | {"tools": [COMMAND]}, "game": words},
        "objective": {"type": "grpo", "group_size": 8},
        "sampling": {"max_tokens": 3, "max_turns": 3},
        "evaluation": {"temperature": 1},
        "training": {"updates": 16, "learning_rate": 2e-3, "device": "cpu", "max_lag": 0, "eval_every": 0},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    mopd("run", tmp_path / "run.yaml", seconds=800)

    run = tmp_path / "run"
    summary, updates = read_json(run / "summary.json"), read_lines(run / "metrics.jsonl")
    first, last = (summary["evaluations"][place]["domains"] for place in (0, -1))
    print(summary["ledger"], first, last, sep="\n")
    assert not list(fuses.iterdir()) and summary["ledger"]["dropped"]["environment_failed"] >= 3
    for name in config["domains"]:
        rewards = [update["domains"][name]["reward"] for update in updates]
        print(name, rewards)
        assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.25 and max(rewards) <= 1
    for name in ("http", "command"):
        assert last[name]["metrics"]["tool_calls"] > first[name]["metrics"]["tool_calls"] + 0.25
        for metrics in (update["domains"][name]["metrics"] for update in updates):
            assert metrics["tool_errors.exception"] == metrics["tool_errors.timeout"] == 0
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
