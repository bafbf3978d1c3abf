"""Measures how long the teachers' answers are."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from mopd.base.errors import InputError
from mopd.base.order import PromptOrder
from mopd.config import EvaluationConfig, SamplingConfig
from mopd.config.episode_rules import EpisodeRules
from mopd.config.teaching import Contact
from mopd.data import Row
from mopd.data.hints import for_teacher
from mopd.episodes.referee import try_task
from mopd.evaluation.asking import Asking, evaluate
from mopd.evaluation.lengths import Room
from mopd.rpc.clients.teacher import TeacherClient, TeacherError
from mopd.text.label_lengths import count_tokens
from mopd.text.tokenizer import Tokenizer

# Each round's number of prompts and token limit. A later round repeats some of those whose answers were cut off.
ROUNDS = ((32, 256), (8, 1024), (4, 4096), (2, 32768))
# A teacher with no chat template that has finished no answer by this length is taken to be one that never stops.
NEVER_STOPS = 1024


def longest_answers(
    rows: Mapping[str, Sequence[Row]],
    teachers: Mapping[str, Contact],
    rules: EpisodeRules,
    student: Tokenizer,
    seed: int,
) -> dict[str, int]:
    """By domain, the longest answer or first reply that its teacher finished, in the student's tokens.

    `rows` and `teachers` are by domain too.
    """
    prompts = {name: first_prompts(rules, name, own, student, seed) for name, own in rows.items()}

    async def ask_all() -> list[int]:
        asked = (_longest(teachers[name], name, own, student, rules.sampling, seed) for name, own in prompts.items())
        return await asyncio.gather(*asked)

    return dict(zip(prompts, asyncio.run(ask_all()), strict=True))


def first_prompts(rules: EpisodeRules, domain: str, rows: Sequence[Row], student: Tokenizer, seed: int) -> list[Row]:
    """A few that the run trains on first, as a teacher reads them. Those of an environment are its openings."""
    order, settings = PromptOrder(seed, domain, len(rows)), rules.domains[domain]
    chosen = [rows[number] for number in order.first(ROUNDS[0][0])]
    opening = partial(try_task, rules, domain, judges=False)
    try:
        if first := opening(chosen[0]):
            chosen = [first, *filter(None, map(opening, chosen[1:4]))]
    except InputError:  # Training drops and counts such a row.
        return []
    room = Room(student, student, rules.sampling.context)
    return [for_teacher(row, settings.hint) for row in chosen if room.fits(row, settings.task)]


async def _longest(
    contact: Contact, domain: str, prompts: list[Row], student: Tokenizer, sampling: SamplingConfig, seed: int
) -> int:
    client, patience = TeacherClient(contact), contact.timeouts.startup
    teacher, longest = await client.description(), 0
    context = min(teacher.context, student.context, sampling.context or student.context)
    settings = EvaluationConfig(temperature=sampling.temperature)
    for count, limit in ROUNDS:
        asking = Asking(domain, settings, min(limit, context), seed)
        try:
            found = await evaluate(partial(client.solve, patience=patience), asking, prompts[:count])
        except TeacherError:  # It refuses one of the prompts, which training will name.
            break
        longest = max([longest, *(count_tokens(student, a.text) + 1 for a in found.answers if not a.truncated)])
        prompts = [row for row, answer in zip(found.rows, found.answers, strict=True) if answer.truncated]
        # One answer in 32 may run on by chance.
        if len(prompts) <= count // 32 or limit >= context:
            break
        if limit >= NEVER_STOPS and not (longest or teacher.chat_template):
            break
    return longest
