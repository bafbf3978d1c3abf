"""Scores a model on a domain's rows, through anything that answers questions."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from statistics import fmean
from typing import Any

from mopd.base.errors import InputError
from mopd.base.excerpts import shortened
from mopd.base.order import derive_seed
from mopd.config import EvaluationConfig
from mopd.config.servers import Task, task_name
from mopd.data import Row
from mopd.data.image_store import as_texts
from mopd.environments.base import Said
from mopd.evaluation.estimates import interval, pass_at_k
from mopd.rpc.channels import together
from mopd.samples.sample import mean_metrics
from mopd.v1.generation_pb2 import Answer, Prompt, Questions

Ask = Callable[[Questions], Awaitable[list[Answer]]]
Answered = dict[int, list[Answer]]  # by row

# Small enough that the calls spread over the replicas.
PROMPTS_PER_CALL = 64


@dataclass(frozen=True)
class Asking:
    """How a domain's rows are put to a model. Without a `task` no answer is graded, and no environment is played."""

    domain: str
    settings: EvaluationConfig  # of which only the sampling is read
    max_tokens: int
    seed: int
    task: Task | None = None
    has_tools: bool = False
    candidates: int = 0  # how many of the likeliest tokens an answer names at each position
    adds_hint: bool = False  # The model's service adds the domain's hint to the opening that it reads.

    def sampled(self, keeps_task: bool = False) -> "Asking":
        """One answer to each row from the model's own distribution, as a KL needs."""
        return replace(self, settings=EvaluationConfig(temperature=1.0), task=self.task if keeps_task else None)


@dataclass(frozen=True)
class Evaluation:
    rows: Sequence[Row]
    answers: Sequence[Answer]  # `samples` for each row, row after row
    samples: int = 1

    def rewards(self) -> list[list[float]]:
        """The rewards of each row's answers. An answer has none if there is no task, or if the task failed on it."""
        rows = (self.answers[start : start + self.samples] for start in range(0, len(self.answers), self.samples))
        return [[answer.reward for answer in answers if answer.HasField("reward")] for answers in rows]

    def statistics(self) -> dict[str, Any]:
        rewards = list(filter(None, self.rewards()))
        whole = [answers for answers in rewards if len(answers) == self.samples]
        return {
            "samples": self.samples,
            "interval": interval(list(map(fmean, rewards))) if rewards else None,
            "pass_at_k": pass_at_k(whole) if whole else {},
        }

    def examples(self, domain: str) -> Iterator[dict[str, Any]]:
        """The lines of a file in a run's `samples/`."""
        for place, answer in enumerate(self.answers):
            fields = (row := self.rows[index := place // self.samples]).fields
            opening = json.loads(answer.opening) if answer.opening else None
            yield {
                "domain": domain,
                "row": index,
                "prompt": opening or as_texts(fields.get("prompt") or fields.get("messages"), str),
                **_for_people(row, opening),
                "response": answer.text,
                "reward": answer.reward if answer.HasField("reward") else None,
                "metrics": dict(answer.metrics),
                "truncated": answer.truncated,
                **({"error": answer.error} if answer.failed else {}),
                **({"turns": json.loads(answer.turns)} if answer.turns else {}),
            }

    def figures(self) -> dict[str, Any]:
        """`score` is the mean reward of the rows that were scored, or None if there are none."""
        rewards = [fmean(answers) for answers in self.rewards() if answers]
        error = next((answer.error for answer in self.answers if answer.failed), None)
        return {
            "score": fmean(rewards) if rewards else None,
            "prompts": len(self.rows),
            "failed": sum(answer.failed for answer in self.answers),
            **({"first_error": error} if error else {}),
            "truncated": fmean(answer.truncated for answer in self.answers),
            "response_tokens": fmean(sum(answer.mask) for answer in self.answers),
            "metrics": mean_metrics(answer.metrics for answer in self.answers),
        }


def _for_people(row: Row, opening: Said | None) -> dict[str, str]:
    """The row's place, its label, and any messages as the model got them, without the reply that may end the row's.

    They are cut, because a label may hold a whole suite of tests.
    """
    texts = {"where": row.where}
    with suppress(InputError):  # No task has needed the column that the config names.
        if (label := row.label) is not None:
            texts["label"] = shortened(as_texts(label, str))
    with suppress(InputError):  # An environment's row needs no prompt, and has no opening if it failed to start.
        if not isinstance(asked := opening or row.prompt, str):
            texts["asked"] = shortened("\n".join(f"{message['role']}: {message['content']}" for message in asked))
    return texts


async def evaluate(ask: Ask, asking: Asking, rows: Sequence[Row], first: int = 0) -> Evaluation:
    """Rows that are a stretch of a longer list, from its row `first` on, are sampled as they would be in that list."""
    settings = asking.settings
    prompts = [prompt for row in rows for prompt in [Prompt(row=row.to_json(), where=row.where)] * settings.samples]
    calls = [
        Questions(
            prompts=prompts[start : start + PROMPTS_PER_CALL],
            max_tokens=asking.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k or 0,
            seed=derive_seed(asking.seed, "evaluation", asking.domain) + first * settings.samples + start,
            task=task_name(asking.domain, asking.task),
            tools_of=asking.domain if asking.has_tools else "",
            candidates=asking.candidates,
            hint_of=asking.domain if asking.adds_hint else "",
        )
        for start in range(0, len(prompts), PROMPTS_PER_CALL)
    ]
    answers = [answer for answers in await asyncio.gather(*map(ask, calls)) for answer in answers]
    return Evaluation(rows, answers, settings.samples)


async def answer_some(ask: Ask, asking: Asking, rows: Sequence[Row], numbers: Iterable[int]) -> Answered:
    """The answers that these of the rows would get if all were asked at once. `numbers` rise."""
    parts = stretches(numbers)
    found = await together(evaluate(ask, asking, rows[part.start : part.stop], part.start) for part in parts)
    answers = (answer for own in found for answer in own.answers)
    return {row: list(islice(answers, asking.settings.samples)) for part in parts for row in part}


def stretches(numbers: Iterable[int]) -> list[range]:
    """Rising numbers, as the fewest ranges."""
    groups = ([number for _, number in own] for _, own in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [range(own[0], own[-1] + 1) for own in groups]
