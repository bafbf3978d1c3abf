"""Scores a model against the best one so far, and stops after a part of the rows if it is clearly no better."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from mopd.evaluation.asking import Answered, Ask, Evaluation, answer_some
from mopd.evaluation.estimates import paired_interval
from mopd.evaluation.held_out import HeldOut
from mopd.rpc.channels import together

FIRST_SHARE, FIRST_ROWS = 0.25, 16  # of each domain's rows, and at least so many
# With fewer rows in all, waiting twice for the longest answer costs more than a part of them can save.
FEWEST_ROWS = 256
ALIKE = 0.05  # Models whose rewards differ on at most this share of the rows are too close for more rows to matter.


async def race(
    ask: Ask, sets: Mapping[str, HeldOut], best: Mapping[str, Evaluation]
) -> tuple[dict[str, dict[str, Any]], dict[str, Evaluation]]:
    """By domain, its `score` and its answers, which are those that it would give to all the rows at once.

    If it is stopped, it has no answers. Its score is then the best one's plus its difference on the rows `answered`.
    """
    known: dict[str, Answered] = {name: {} for name in sets}
    if best and sum(len(part.rows) for part in sets.values()) >= FEWEST_ROWS:
        answered = await together(answer_some(ask, part.asking, part.rows, _first_rows(part)) for part in sets.values())
        known = dict(zip(sets, answered, strict=True))
        pairs = {name: _pairs(best[name], known[name]) for name in sets}
        if all(len(own) > 1 for own in pairs.values()) and _is_no_better(list(pairs.values())):
            gaps = {name: fmean(ours - theirs for theirs, ours in own) for name, own in pairs.items()}
            return {n: {"score": best[n].figures()["score"] + gaps[n], "answered": len(known[n])} for n in sets}, {}

    async def finish(part: HeldOut, first: Answered) -> Evaluation:
        rows = range(len(part.rows))
        answers = first | await answer_some(ask, part.asking, part.rows, (row for row in rows if row not in first))
        return Evaluation(part.rows, [answer for row in rows for answer in answers[row]], part.asking.settings.samples)

    found = dict(zip(sets, await together(finish(sets[name], known[name]) for name in sets), strict=True))
    return {name: {"score": own.figures()["score"]} for name, own in found.items()}, found


def _is_no_better(domains: list[list[tuple[float, float]]]) -> bool:
    """It is clearly worse, or it is alike and not ahead. If the best always scores the same, none is alike."""
    pairs = [pair for own in domains for pair in own]
    is_alike = fmean(theirs != ours for theirs, ours in pairs) <= ALIKE and len({theirs for theirs, _ in pairs}) > 1
    low, high = paired_interval(domains)
    return high < 0 or (is_alike and low + high <= 0)


def _first_rows(part: HeldOut) -> list[int]:
    return part.draw(max(FIRST_ROWS, round(FIRST_SHARE * len(part.rows))))


def _pairs(best: Evaluation, answered: Answered) -> list[tuple[float, float]]:
    """The best model's reward and this one's, on each row where the task scored both."""
    theirs = best.rewards()
    ours = {row: [answer.reward for answer in own if answer.HasField("reward")] for row, own in answered.items()}
    return [(fmean(theirs[row]), fmean(own)) for row, own in ours.items() if own and theirs[row]]
