"""A small distillation on pictures, and plain transformers as the judge of what its services saw."""

import numpy as np
import yaml
from safetensors.torch import load_file

from launching import read_json, read_lines
from mopd.data.images import Image
from support import write_rows
from vision_models import Plain, write_picture, write_seeing

PICTURES, QUESTION = 8, "What is it?"


def write_pictured_run(folder):
    """Each update trains on every row: three name a file, three hold a picture, and one is text."""
    for seed, name in enumerate(["student", "teacher"]):
        write_seeing(folder / name, "smolvlm", seed)
    (folder / "pictures").mkdir()
    (folder / "data").mkdir()
    files = [write_picture(folder / f"pictures/{n}.png", n) for n in range(PICTURES)]
    named = [Image.of(file).data_url() if n % 2 else f"../pictures/{file.name}" for n, file in enumerate(files)]
    rows = [{"prompt": QUESTION, "label": "a", "image": image} for image in [None, *named]]
    write_rows(folder / "data/train.jsonl", rows[:-2])
    write_rows(folder / "data/dev.jsonl", rows[-2:])
    cpu = {"device": "cpu", "dtype": "float32"}
    tree = {
        "output": "runs/seeing",
        "strategy": "manual",
        "student": {"model": "./student"},
        "teachers": {"eye": {"model": "./teacher", "engine": cpu}},
        "domains": {"a": {"train": "data/train.jsonl", "eval": "data/dev.jsonl", "task": "exact"}},
        "sampling": {"max_tokens": 6},
        "rollout": {"engine": cpu},
        "training": cpu | {"updates": 2, "max_lag": 0, "learning_rate": 1e-3, "train_tower": True},
        "tracking": {"keep_rollouts": True},
    }
    tree["domains"]["a"] |= {"teacher": "eye", "samples_per_update": PICTURES - 1}
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return folder / "run.yaml"


def assert_pictures_were_seen(folder, results):
    pictures = [Image.of(folder / f"pictures/{n}.png") for n in range(PICTURES)]
    by_name, samples = {str(image): image for image in pictures}, read_lines(results / "samples/rollouts-000001.jsonl")
    assert sorted(name for sample in samples for name in sample.get("images", ["-"])) == sorted(["-", *by_name][:-2])

    def scores(model, shown, response):
        chat = [{"role": "user", "content": "<image>" * len(shown) + QUESTION, "images": shown}]
        return model.logprobs(chat, response)[range(len(response)), response]

    for key, model in [("logprobs", Plain(folder / "student")), ("teacher_logprobs", Plain(folder / "teacher"))]:
        for sample in samples:
            shown, response = [by_name[name] for name in sample.get("images", ())], sample["response_ids"]
            np.testing.assert_allclose(sample[key], scores(model, shown, response), atol=1e-4)
            assert np.abs(sample[key] - scores(model, pictures[-1:], response)).max() > 1e-2, "any picture would do"

    # The trainer's own log-probabilities are those of rollout, and its gradient has reached the tower.
    assert [row["logprob_mismatch"] < 1e-4 for row in read_lines(results / "metrics.jsonl")] == [True, True]
    before, after = (load_file(model / "model.safetensors") for model in (folder / "student", results / "model"))
    assert not all(after[name].equal(before[name]) for name in before if "vision_model" in name)
    held_out = read_json(results / "summary.json")["eval"]["a"]
    assert held_out["prompts"] == 2 and None not in (held_out["teacher"], held_out["final"])
    assert (results / "report.html").read_text().count('src="data:image/webp') >= PICTURES - 2
