"""Scores an untrained model without waiting for the end of answers that are wrong from their first tokens.

A model with no chat template writes on to any limit, which makes its evaluation the longest of a run.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mopd.data import Row
from mopd.evaluation.asking import Ask, Evaluation, answer_some, evaluate
from mopd.evaluation.held_out import HeldOut
from mopd.tasks import labels
from mopd.tasks.answers import CLOSE, END_THINK, OPEN, THINK
from mopd.v1.generation_pb2 import Answer

FIRST_TOKENS = 4
WHOLE_ROWS = 8  # These are answered in full, to see whether the model writes on, and whether it writes tags.
TAGS = (OPEN, CLOSE, THINK, END_THINK)


@dataclass(frozen=True)
class CutShort(Evaluation):
    """`count` of its answers were not waited for, so only its first rows show how long the model's answers are."""

    count: int = 0

    def figures(self) -> dict[str, Any]:
        whole = Evaluation(self.rows[:WHOLE_ROWS], self.answers[:WHOLE_ROWS]).figures()
        lengths = {key: whole[key] for key in ("truncated", "response_tokens")}
        return super().figures() | lengths | {"cut_short": self.count}


async def evaluate_untrained(ask: Ask, part: HeldOut) -> Evaluation:
    """Under `exact`, only tags can save an answer that has left its label, so if none are seen it is cut off there.

    It is only for a model with no chat template, which could open a tag for it. One that has learnt to end its answers
    gives them all in full.
    """
    asking, rows = part.asking, part.rows
    is_plain = asking.task == "exact" and not (asking.has_tools or asking.settings.temperature)
    is_long = asking.max_tokens >= 4 * FIRST_TOKENS and len(rows) >= 4 * WHOLE_ROWS
    if not (is_plain and is_long) or any(_has_tags(str(row.fields)) for row in rows):
        return await evaluate(ask, asking, rows)
    answers = list((await evaluate(ask, asking, rows[:WHOLE_ROWS])).answers)

    def writes_tags() -> bool:
        return any(_has_tags(answer.text) for answer in answers)

    async def finish(numbers: Iterable[int]) -> None:
        for n, (answer,) in (await answer_some(ask, asking, rows, numbers)).items():
            answers[n] = answer

    if writes_tags() or 2 * sum(answer.truncated for answer in answers) <= WHOLE_ROWS:
        return Evaluation(rows, [*answers, *(await evaluate(ask, asking, rows[WHOLE_ROWS:])).answers])
    answers += (await evaluate(ask, replace(asking, max_tokens=FIRST_TOKENS), rows[WHOLE_ROWS:])).answers
    begun = {n for n in range(WHOLE_ROWS, len(rows)) if answers[n].truncated}
    wrong = {n for n in begun if not _may_be_right(rows[n], answers[n])}
    await finish(sorted(begun - wrong))
    if wrong and not writes_tags():
        return CutShort(rows, answers, count=len(wrong))
    await finish(sorted(wrong))
    return Evaluation(rows, answers)


def _has_tags(text: str) -> bool:
    return any(tag in text for tag in TAGS)


def _may_be_right(row: Row, begun: Answer) -> bool:
    """The last token may be a part of a character, and a stop string may have begun after the label."""
    text, accepted = begun.text.rstrip("\ufffd").strip(), map(str.strip, labels.texts(row.label, "exact"))
    return "<" in text or any(label.startswith(text) or text.startswith(label) for label in accepted)
