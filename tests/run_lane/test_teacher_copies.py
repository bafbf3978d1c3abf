"""A whole run whose teachers take turns, in real processes."""

from collections import Counter

import torch

from launching import read_json, read_lines, write_config
from support import write_model


def test_teachers_are_evaluated_and_write_a_warm_up_in_turn(tmp_path, models, train):
    config, names = write_config(tmp_path, models), "wxyz"
    paths = {name: write_model(tmp_path / name, seed, dtype=torch.bfloat16) for seed, name in enumerate(names, 5)}
    domain = f"train: {tmp_path}/a-train.jsonl, eval: {tmp_path}/a-dev.jsonl, task: countdown, samples_per_update: 4"
    teachers = ", ".join(f"{name}: {{model: {path}, engine: {{device: cpu}}}}" for name, path in paths.items())
    domains = ", ".join(f"{name}: {{{domain}}}" for name in names)
    settings = ["placement=teacher_turns", "training.updates=4", "training.teacher_warmup=2", "training.max_lag=0"]
    train(config, f"teachers={{{teachers}}}", f"domains={{{domains}}}", *settings)
    [log] = (tmp_path / "run/logs").glob("teacher*.log")
    events = [event for event in read_lines(log) if event["event"] == "teacher_copied"]
    copies = Counter((event["update"], event["teacher"]) for event in events if event["update"])
    assert {update for update, _ in copies} == {1, 2, 3, 4} and set(copies.values()) == {1}
    assert {line["domain"] for line in read_lines(tmp_path / "run/samples/teachers.jsonl")} == set(names)
    assert read_json(tmp_path / "run/summary.json")["ledger"]["trained"] == 64
