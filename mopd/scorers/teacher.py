"""Scores samples with a teacher service, which reads their very tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.config import HintConfig
from mopd.data import Messages, Row
from mopd.data.hints import find_hint, hinted
from mopd.rpc.clients.teacher import TeacherClient
from mopd.samples.prompt import Prompt, make_prompt
from mopd.samples.sample import Sample
from mopd.scorers.own_template import TeacherTemplate
from mopd.text.tokenizer import UNLIMITED, Tokenizer

NO_PROBABILITY = -104.0  # a log-probability whose exponential is 0 in float32


@dataclass
class TeacherScorer:
    name: str
    client: TeacherClient
    tokenizer: Tokenizer  # the student's
    template: TeacherTemplate
    hint: HintConfig | None = None
    hint_is_optional: bool = False  # whether a row that has no hint is scored without one, and not refused
    top_k: int = 0  # how many of its own top tokens the teacher returns; at 0, it scores the sample's candidates
    temperature: float = 1.0
    alone: bool = False  # whether each sample gets a forward pass of its own on a CPU
    context: int = UNLIMITED
    fast_paths: Mapping[str, str] = field(default_factory=dict)
    own_tokens: bool = False  # whether samples come in the teacher's tokens, so that the stop action is the teacher's
    update_samples: int = 0  # that the teacher scores for each update, if they come together

    @property
    def count(self) -> int:
        """`top_k`, or the size of the student's vocabulary if that is less."""
        return self.top_k and min(self.top_k, int(self.tokenizer.known.sum()))

    async def prompt(self, opening: str | Messages, row: Row, student_prompt: Prompt) -> Prompt:
        hint = self.hint if self.hint and (not self.hint_is_optional or find_hint(row, self.hint)) else None
        if student_prompt.images or await self.template.is_own():  # Its own processor says how it reads an image.
            return await self.client.encode(hinted(opening, row, hint))
        return make_prompt(hinted(opening, row, hint), self.tokenizer) if hint else student_prompt

    async def score(self, sample: Sample, prompt: Prompt) -> dict[str, Array]:
        known, top_k = self.tokenizer.known, self.count
        stops, foreign = self.tokenizer.stop_action, list[int]()
        if self.own_tokens:
            stops = tuple(sorted(theirs)) if len(theirs := await self.client.stop_ids()) > 1 else ()
        elif self.template.merges_stops and self.tokenizer.stop_ids:
            foreign = [i for i in await self.client.stop_ids() if i not in self.tokenizer.tokens]
            stops = tuple(sorted({*self.tokenizer.stop_ids, *foreign})) if foreign else stops
        chosen, scores, ids = await self.client.score(
            replace(sample, prompt=prompt), top_k, self.temperature, self.alone, stops, self.update_samples
        )
        arrays = {"teacher_logprobs": chosen}
        if top_k:
            if foreign:  # If a position's first stop is one that the student lacks, it becomes the student's own.
                is_first = np.isin(ids, stops).cumsum(1) == 1
                has_own = np.isin(ids, list(self.tokenizer.stop_ids)).any(1, keepdims=True)
                ids[np.isin(ids, foreign) & is_first & ~has_own] = self.tokenizer.end_of_text()
            arrays["candidates"], arrays["teacher_candidate_logprobs"] = _within(known, ids, scores, stops)
        elif sample.candidates is not None:
            arrays["teacher_candidate_logprobs"] = scores
        return arrays


def _within(known: Array, ids: Array, scores: Array, stops: tuple[int, ...]) -> tuple[Array, Array]:
    """Replaces each of the teacher's top ids that the student lacks by an unused id with zero probability."""
    foreign = (ids < 0) | (ids >= len(known)) | ~known.take(ids, mode="clip")
    for row in np.flatnonzero(foreign.any(1)):
        spare = np.setdiff1d(np.flatnonzero(known)[: ids.shape[1] + len(stops)], ids[row])
        spare = spare[np.argsort(np.isin(spare, stops), kind="stable")]  # A stop would be taken for the whole action.
        ids[row, foreign[row]], scores[row, foreign[row]] = spare[: foreign[row].sum()], NO_PROBABILITY
    return ids, scores


def check_offered(name: str, wanted: int, limit: int) -> None:
    """Raises InputError if the objective wants more of this teacher's top-k tokens than its server names."""
    if wanted and not limit:
        raise InputError(
            f"objective: the server of teacher {name} names no top-k tokens, as vLLM does with `prompt_logprobs`; "
            "use advantage or reference_kl"
        )
    if wanted > limit:
        raise InputError(
            f"objective.top_k: the server of teacher {name} names at most {limit} top-k tokens; "
            f"use that many, or start vLLM with --max-logprobs {wanted}"
        )
