"""Scores an untrained model without waiting for the end of answers that are wrong from their first tokens.

A model with no chat template writes on to any limit, which makes its evaluation the longest of a run.
"""

from dataclasses import replace

from mopd.data import Row
from mopd.evaluation.asking import Ask, Evaluation, answer_some, evaluate
from mopd.evaluation.held_out import HeldOut
from mopd.rpc.channels import together
from mopd.tasks import labels
from mopd.tasks.answers import CLOSE, END_THINK, OPEN, THINK
from mopd.v1.generation_pb2 import Answer

FIRST_TOKENS = 4
WHOLE_ROWS = 8  # These are answered in full, to see whether the model writes tags.
TAGS = (OPEN, CLOSE, THINK, END_THINK)


async def evaluate_untrained(ask: Ask, part: HeldOut) -> Evaluation:
    """Under `exact`, only tags can save an answer that has left its label, so one that shows none is cut off there.

    It is only for a model with no chat template, which could open a tag for it.
    """
    asking, rows = part.asking, part.rows
    is_plain = asking.task == "exact" and not (asking.has_tools or asking.settings.temperature)
    is_long = asking.max_tokens >= 4 * FIRST_TOKENS and len(rows) >= 4 * WHOLE_ROWS
    if not (is_plain and is_long) or any(_has_tags(str(row.fields)) for row in rows):
        return await evaluate(ask, asking, rows)
    brief = replace(asking, max_tokens=FIRST_TOKENS)
    whole, begun = await together([evaluate(ask, asking, rows[:WHOLE_ROWS]), evaluate(ask, brief, rows[WHOLE_ROWS:])])
    answers, writes_tags = [*whole.answers, *begun.answers], any(_has_tags(answer.text) for answer in whole.answers)
    cut = (n for n in range(WHOLE_ROWS, len(rows)) if answers[n].truncated)
    again = await answer_some(ask, asking, rows, (n for n in cut if writes_tags or _may_be_right(rows[n], answers[n])))
    return Evaluation(rows, [again[n][0] if n in again else answer for n, answer in enumerate(answers)])


def _has_tags(text: str) -> bool:
    return any(tag in text for tag in TAGS)


def _may_be_right(row: Row, begun: Answer) -> bool:
    """The last token may be a part of a character, and a stop string may have begun after the label."""
    text, accepted = begun.text.rstrip("\ufffd").strip(), map(str.strip, labels.texts(row.label, "exact"))
    return "<" in text or any(label.startswith(text) or text.startswith(label) for label in accepted)
