"""The jobs of `eval`, `generate`, `merge` and `export` in plain transformers and peft: python plain_side.py JOB.json

The file has the `command`, and that function's arguments. Nothing of mopd is imported.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from arbitrary_reward import reward

# Of prompts that are sorted by length. A batch lasts as long as its longest answer.
BATCH = 64


class Answer(NamedTuple):
    text: str
    truncated: bool


def answers(
    model: Any, tokenizer: Any, prompts: Sequence[list[int]], max_tokens: int, stops: list[int], sample: bool
) -> list[Answer]:
    """In the prompts' order. They are greedy, or sampled from the whole vocabulary at temperature 1."""
    drawing = {"do_sample": True, "top_k": 0} if sample else {"do_sample": False}
    settings = GenerationConfig(**drawing, max_new_tokens=max_tokens, eos_token_id=stops, pad_token_id=stops[0])
    order, found = sorted(range(len(prompts)), key=lambda place: len(prompts[place])), {}
    for batch in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
        read = tokenizer.pad({"input_ids": [prompts[i] for i in batch]}, padding_side="left", return_tensors="pt")
        said = model.generate(**read.to(model.device), generation_config=settings)[:, read["input_ids"].shape[1] :]
        for place, tokens in zip(batch, said.tolist(), strict=True):
            end = next((index for index, token in enumerate(tokens) if token in stops), None)
            found[place] = Answer(tokenizer.decode(tokens[:end]), end is None)
    return [found[place] for place in range(len(prompts))]


def _answer_file(model: str, dtype: str, rows: str, max_tokens: int) -> list[tuple[str, Answer]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), AutoTokenizer.from_pretrained(model)
    prompts = [json.loads(line)["prompt"] for line in Path(rows).read_text().splitlines()]
    ids, stops = tokenizer(prompts)["input_ids"], [tokenizer.eos_token_id]
    return list(zip(prompts, answers(loaded.to(device), tokenizer, ids, max_tokens, stops, sample=True), strict=True))


def evaluate(**asked: Any) -> None:
    print(fmean(reward(answer.text, {}) for _, answer in _answer_file(**asked)))


def generate(out: str, **asked: Any) -> None:
    kept = ((prompt, answer.text) for prompt, answer in _answer_file(**asked) if not answer.truncated)
    rows = ({"prompt": prompt, "completion": text, "reward": reward(text, {})} for prompt, text in kept)
    Path(out).write_text("".join(json.dumps(row) + "\n" for row in rows))


@torch.no_grad()
def merge(model: str, teachers: list[str], scale: float, out: str) -> None:
    base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    others = [AutoModelForCausalLM.from_pretrained(teacher, dtype="auto").parameters() for teacher in teachers]
    for start, *trained in zip(base.parameters(), *others, strict=True):
        start.add_(sum(each - start for each in trained), alpha=scale)
    _save(base, model, out)


def export(model: str, adapter: str, out: str) -> None:
    from peft import PeftModel  # The other jobs do not pay for this import.

    base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    _save(PeftModel.from_pretrained(base, adapter).merge_and_unload(), model, out)


def _save(module: Any, tokenizer: str, out: str) -> None:
    module.save_pretrained(out)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(out)


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_bytes())
    globals()[job.pop("command")](**job)
