"""The reverse KL from a teacher on held-out prompts, estimated as it is on the training samples."""

import json
from collections.abc import Awaitable
from dataclasses import replace

import numpy as np

from mopd.base.arrays import Array
from mopd.data import Row
from mopd.data.row import as_messages
from mopd.evaluation.asking import Ask, Asking, Evaluation, evaluate
from mopd.evaluation.held_out import HeldOut
from mopd.rpc.channels import together
from mopd.rpc.clients.teacher import NonFiniteScoresError, TeacherClient
from mopd.samples.prompt import make_prompt
from mopd.samples.sample import Sample
from mopd.samples.wire import answered_sample
from mopd.scorers import Scorer
from mopd.scorers.alignment import EXCESS
from mopd.tasks import TASKS
from mopd.text.tokenizer import Tokenizer
from mopd.v1.generation_pb2 import Answer

# Beside a task's score the KL decides little, so it is taken on so many rows, and exactly over so many tokens.
SCORED_ROWS, CANDIDATES = 32, 16
ANSWER_CANDIDATES = 2**17  # the most that one answer names


class HeldOutKl:
    def __init__(self, tokenizer: Tokenizer, scorer: Scorer, teacher: TeacherClient, scores_top_k: bool) -> None:
        self._tokenizer, self._scorer, self._teacher, self._scores_top_k = tokenizer, scorer, teacher, scores_top_k

    async def measure(self, ask: Ask, part: HeldOut, scored: Awaitable[Evaluation]) -> list[tuple[float, int]]:
        """For an answer to each row at temperature 1: its student minus teacher log-probability, and its length.

        `scored` gives the evaluation's own answers. A row that is left out has the length 0.
        """
        asking, settings, domain = part.asking, part.asking.settings, part.asking.domain
        if (settings.temperature, settings.top_p, settings.top_k) == (1, 1, None):
            return await self.of(await scored, domain)
        # Only the answers show whether the user's own task is an environment. No other task is needed to sample.
        is_environment = asking.task not in (None, *TASKS) and any(answer.opening for answer in (await scored).answers)
        numbers = part.draw(SCORED_ROWS if asking.task else len(part.rows))
        asking = asking.sampled(keeps_task=is_environment)
        if len(numbers) < len(part.rows) and not (is_environment or asking.has_tools):
            asking = self.naming(asking, CANDIDATES)
        sampled = await evaluate(ask, asking, [part.rows[number] for number in numbers])
        found = dict(zip(numbers, await self.of(sampled, domain), strict=True))
        return [found.get(number, (0.0, 0)) for number in range(len(part.rows))]

    def naming(self, asking: Asking, most: int) -> Asking:
        """Asks also for the likeliest tokens at each position, if the teacher can score them."""
        return replace(asking, candidates=min(most, ANSWER_CANDIDATES // asking.max_tokens) * self._scores_top_k)

    async def of(self, sampled: Evaluation, domain: str) -> list[tuple[float, int]]:
        """The same for answers that were sampled at temperature 1. Any candidates that they name count exactly."""
        context = self._scorer.context = (await self._teacher.description()).context
        pairs = zip(sampled.rows, sampled.answers[:: sampled.samples], strict=True)
        each = await together(self._gaps(domain, row, answer, context) for row, answer in pairs)
        return [(float(gaps.sum(dtype=np.float64)), gaps.size) for gaps in each]

    async def _gaps(self, domain: str, row: Row, answer: Answer, context: int) -> Array:
        """Nothing for an answer that the teacher cannot score, which training would drop."""
        nothing = np.zeros(0, np.float32)
        if not answer.tokens:
            return nothing
        opening = row.with_tools(as_messages(json.loads(answer.opening))) if answer.opening else row.prompt
        try:
            prompt = await self._scorer.prompt(opening, row, make_prompt(opening, self._tokenizer))
        except ValueError:
            return nothing
        room = slice(max(0, context - len(prompt)))
        whole = answered_sample(answer, prompt)
        sample = replace(whole, id="evaluation", domain=domain, response=whole.response[room])
        sample.attach({name: values[room] for name, values in whole.arrays.items()})
        if not sample.active_tokens:
            return nothing
        try:
            scores = await self._scorer.score(sample, prompt)
        except NonFiniteScoresError:
            return nothing
        gaps: Array = sample.arrays["logprobs"] - scores["teacher_logprobs"] + scores.get(EXCESS, 0)
        if sample.candidates is not None:
            gaps = _with_candidates(gaps, sample, scores["teacher_candidate_logprobs"], self._tokenizer.stop_action)
        return gaps[scores.get("mask", sample.mask)]


def candidate_masses(sample: Sample, stop_action: tuple[int, ...]) -> Array:
    """[T, K]: the probability of each candidate. Every stop has the whole action's, so only the first one counts."""
    is_stop = np.isin(sample.arrays["candidates"], stop_action)
    masses = np.exp(sample.arrays["candidate_logprobs"], dtype=np.float64)
    return np.where(is_stop & (is_stop.cumsum(1) > 1), 0, masses)


def _with_candidates(gaps: Array, sample: Sample, theirs: Array, stop_action: tuple[int, ...]) -> Array:
    """The candidates' own part of the KL, plus the sampled token's gap where it is none of them. It stays unbiased."""
    candidates, ours = sample.arrays["candidates"], sample.arrays["candidate_logprobs"]
    masses = candidate_masses(sample, stop_action)
    is_named = (candidates == sample.response[:, None]).any(1)
    is_named |= np.isin(sample.response, stop_action) & np.isin(candidates, stop_action).any(1)
    differences = np.subtract(ours, theirs, out=np.zeros_like(masses), where=masses > 0)
    total: Array = (masses * differences).sum(1) + np.where(is_named, 0, gaps)
    return total
