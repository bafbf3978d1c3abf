"""A run's evaluations in plain transformers, as a callback that stops TRL once its student is good enough."""

import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from mopd.evaluation.estimates import recovery
from mopd.tasks import TASKS
from plain_side import answers


def mean_recovery(scores: Mapping[str, float], domains: Mapping[str, Mapping[str, Any]]) -> float:
    """Each of `domains` has the scores `baseline` and `teacher`."""
    shares = [recovery(known["baseline"], scores[name], known["teacher"]) for name, known in domains.items()]
    if None in shares:
        raise SystemExit("recovery is not defined, since a teacher scores no more than the base model on its domain")
    return fmean(share or 0 for share in shares)


class Scoring(TrainerCallback):
    """It scores what mopd scores: the base model, each teacher, the start, and the student at the same updates."""

    def __init__(self, plan: dict[str, Any], trainer: Any, dtype: torch.dtype) -> None:
        self._plan, self._trainer, self._dtype = plan, trainer, dtype
        self.found: dict[str, Any] = {"evaluations": [], "evaluation_seconds": 0.0}

    def on_train_begin(self, *_: object, **__: object) -> None:
        domains, teachers = self._plan["domains"], self._trainer.teacher_models
        if self._plan["base"]:
            base = AutoModelForCausalLM.from_pretrained(self._plan["base"], dtype=self._dtype)
            self.found["base"] = {name: self._score(base.to(self._trainer.model.device), name) for name in domains}
        self.found["teachers"] = {name: self._score(teachers[name], name) for name in domains}
        self._evaluate(0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        if state.global_step in self._plan["updates"] and self._evaluate(state.global_step):
            control.should_training_stop = True

    def _evaluate(self, update: int) -> bool:
        scores = {name: self._score(self._trainer.model, name) for name in self._plan["domains"]}
        self._trainer.model.train()
        share = mean_recovery(scores, self._plan["domains"])
        self.found["evaluations"].append({"update": update, "scores": scores, "recovery": share})
        return bool(share >= self._plan["target"])

    def _score(self, model: Any, domain: str) -> float:
        held_out, tokenizer = self._plan["domains"][domain], self._trainer.processing_class
        rows, grader = held_out["rows"], TASKS[held_out["task"]]
        prompts, start = [row["input_ids"] for row in rows], time.monotonic()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            said = answers(model.eval(), tokenizer, prompts, held_out["max_tokens"], self._plan["stops"], sample=False)
        self.found["evaluation_seconds"] += time.monotonic() - start
        return fmean(grader(row["label"])(answer.text) for row, answer in zip(rows, said, strict=True))
