"""Whole runs with a reward in verl's form, and what `mopd samples` shows of them."""

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launching import command, read_json, read_lines
from support import WORDS, reference_logprobs, write_rows

REWARDS = """
def plain(response, row):
    return sum(word.isdigit() and int(word) % 2 == int(row["label"]) for word in response.split())

def parts(response, row):
    score = plain(response, row)
    return {"score": score, "acc": score > 1, "twice": 2 * score, "pred": response, "ratio": float("nan")}
"""


def write_config(folder, models, rows, objective, **domain):
    data = {"train": write_rows(folder / "train.jsonl", rows[:16]), "eval": write_rows(folder / "dev.jsonl", rows[16:])}
    tree = {
        "output": "run",
        "strategy": "manual",
        "student": {"model": models["student"]},
        "domains": {"a": {**data, "samples_per_update": 16, **domain}},
        "objective": {"type": objective},
        "sampling": {"max_tokens": 4},
        "rollout": {"engine": {"device": "cpu"}},
        "training": {"updates": 3, "learning_rate": 1e-2, "max_lag": 0, "device": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return folder / "run.yaml"


def test_a_dict_trains_as_its_score_does_and_its_parts_reach_every_tracker(tmp_path, models, train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"{n} {n + 3}", "label": str(n % 2)} for n in range(28)]
    config = write_config(tmp_path, models, rows, "grpo", task="rewards.py:plain")
    plain, run = tmp_path / "run", tmp_path / "parts"
    train(config)
    tracking = "tracking={tensorboard: true, wandb: {project: tests}}"
    train(config, f"output={run}", f"domains.a.task={tmp_path}/rewards.py:parts", tracking)

    ours, theirs, start = (
        load_file(f"{f}/model.safetensors") for f in (run / "model", plain / "model", models["student"])
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not any(torch.equal(ours[name], start[name]) for name in start)
    updates = [row["domains"]["a"] for row in read_lines(run / "metrics.jsonl")]
    assert all(row["metrics"].keys() == {"acc", "twice"} for row in updates)
    twice = [2 * row["reward"] for row in read_lines(plain / "metrics.jsonl")]
    assert [row["metrics"]["twice"] for row in updates] == twice and min(twice) > 0
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("domains/a/metrics/twice")] == pytest.approx(twice)
    final = read_json(run / "summary.json")["eval"]["a"]["final"]
    assert board.Scalars("eval/a/metrics/twice")[-1].value == pytest.approx(2 * final)
    [sent] = run.glob("wandb/offline-run-*/*.wandb")
    assert b"domains/a/metrics/twice" in sent.read_bytes() and b"eval/a/metrics/acc" in sent.read_bytes()

    worst = min(read_lines(run / "samples/version-000003.jsonl"), key=lambda line: line["reward"])
    shown, row = command("samples", run, "--worst", 1), rows[16 + worst["row"]]
    title = f"{tmp_path}/dev.jsonl, line {worst['row'] + 1}: reward {worst['reward']:g} (before "
    assert title in shown and title in (run / "report.html").read_text()
    assert f"prompt  | {row['prompt']}\n  label   | {row['label']}\n  answer  | {worst['response']}" in shown
    assert f"twice {2 * worst['reward']:g}\n" in shown
    (run / "samples/version-000003.jsonl").unlink()  # as if the domain had no held-out rows
    lowest = min(line["reward"] for line in read_lines(run / "samples/update-000003.jsonl"))
    assert f"twice {2 * lowest:g}\n" in (shown := command("samples", run, "--worst", 1)) and "of update 3" in shown


def test_the_worst_row_of_sft_has_the_highest_loss_under_transformers(tmp_path, models, train):
    rows = [{"prompt": str(n), "completion": " ".join(map(str, range(n, n + 1 + n % 4)))} for n in range(24)]
    train(write_config(tmp_path, models, rows, "sft"))

    def loss(row):
        texts = f"<user> {row['prompt']} <eos> <assistant>", f"{row['completion']} <eos>"
        prompt, reply = (list(map(WORDS.index, text.split())) for text in texts)
        return -reference_logprobs(tmp_path / "run/model", prompt, reply)[np.arange(len(reply)), reply].mean()

    worst = max(rows[16:], key=loss)
    _, _, title, prompt, label, *_ = command("samples", tmp_path / "run").splitlines()
    assert f": loss {loss(worst):.3g} (before " in title
    assert (prompt, label) == (f"  prompt  | {worst['prompt']}", f"  label   | {worst['completion']}")
