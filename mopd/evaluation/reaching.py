"""Whether a student has reached its teachers, so that a run of no set length may end. docs/strategy.md has the rule."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from mopd.base.run_folder import RunFolder
from mopd.evaluation.estimates import paired_interval
from mopd.evaluation.verdict import MOST_FAILED, Scores, by_row, failed_share

RECOVERY = 0.95  # that every domain must show
# A run looks several times, and a few rows can show that by luck. So the mean's interval must also lie above this.
SURE_RECOVERY = 0.9
KEPT_LOSS = 0.02  # A domain that is kept from an earlier run must have lost less than this of its score.

Pairs = Sequence[tuple[float, float]]  # each row's score for the teacher and for the student


def reached(folder: RunFolder, scores: Scores, trained: Collection[str]) -> dict[str, Any] | None:
    """The summary's `reached_teachers`, if the last evaluation shows that in all the `trained` domains."""
    kept = {name: figures for name, figures in scores.items() if figures.get("kept") and name in trained}
    trained = [name for name in trained if name not in kept]
    if not (all(name in scores and _can_tell(scores[name]) for name in trained) and all(map(_holds, kept.values()))):
        return None
    version = max(figures["version"] for figures in scores.values())
    theirs, ours = (
        by_row(folder.samples / f"{name}.jsonl", "reward") for name in ("teachers", f"version-{version:06d}")
    )
    pairs = {}
    for name in trained:  # A teacher's prompt may have a hint, so rows are paired by their numbers alone.
        teacher = {row: score for (row, _), score in theirs[name].items()}
        pairs[name] = [(teacher[row], score) for (row, _), score in ours[name].items() if row in teacher]
    return weigh(pairs, {name: scores[name]["teacher"] - scores[name]["baseline"] for name in trained})


def weigh(pairs: Mapping[str, Pairs], leads: Mapping[str, float]) -> dict[str, Any] | None:
    """The mean recovery and its 95% interval, if they are enough. `leads` are the teachers' over the baseline."""
    if any(len(own) < 2 for own in pairs.values()):
        return None
    recoveries, centres, spreads = [], [], []
    for name, own in pairs.items():
        low, high = (1 + gap / leads[name] for gap in paired_interval([own]))
        recoveries.append(1 + fmean(student - teacher for teacher, student in own) / leads[name])
        centres.append((low + high) / 2)
        spreads.append((high - low) / 2)
    centre, spread = fmean(centres), math.hypot(*spreads) / len(spreads)
    if round(min(recoveries), 9) < RECOVERY or centre - spread < SURE_RECOVERY:
        return None
    return {"recovery": fmean(recoveries), "interval": [centre - spread, centre + spread]}


def describe(found: Mapping[str, Any], planned: int) -> str:
    """For the verdict."""
    low, high = found["interval"]
    return (
        f"The run stopped before its {planned:,} updates, because it had reached its teachers, with a mean recovery of "
        f"{found['recovery']:.2f} (95% interval: {low:.2f} to {high:.2f}). These rows chose when to stop, so the "
        "scores on them may be a little high. To go on, set training.updates."
    )


def _holds(figures: Mapping[str, Any]) -> bool:
    before, now = figures["baseline"], figures["final"]
    return None not in (before, now) and round(before - now, 9) < KEPT_LOSS and failed_share(figures) <= MOST_FAILED


def _can_tell(figures: Mapping[str, Any]) -> bool:
    """A score says nothing of what is left to learn if the teacher has no lead, or the student has seen the rows."""
    failed = max(failed_share(figures, key) for key in ("failed", "baseline_failed", "teacher_failed"))
    return figures["recovery"] is not None and not figures.get("seen_by_student") and failed <= MOST_FAILED
