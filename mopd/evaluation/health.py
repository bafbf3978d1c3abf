"""Tells from the rows of `metrics.jsonl` that a run is going wrong, and what to do about it.

One update's figures are noisy, so each is pooled over the latest updates, and compared with the run's start.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from mopd.config import TrainingConfig
from mopd.config.phase import Phase
from mopd.evaluation.estimates import merit
from mopd.evaluation.signal import Signal
from mopd.evaluation.verdict import MOST_FAILED, failed_share

Row = Mapping[str, Any]

KINDS = ("diverged", "collapsed", "truncated", "low_coverage", "no_signal")
RUINOUS = KINDS[:2]
WINDOW_SAMPLES = 64
WINDOW_UPDATES = 3
# One healthy update changes the norm of the weights by far less than a hundredth.
WEIGHT_GROWTH = 1.5
RISE_NATS = 1.0  # of the KL or the loss, on top of doubling
ENTROPY_RISE = 1.5
NEARER = 0.9  # A KL has clearly fallen when it is below this share of what it was.
# Runs often stumble early and recover, so a sign must last this many updates. A shorter run is warned sooner.
PATIENCE = 10
# While forward KL spreads a student out, it rambles for longer. One that never stops again is still reported.
SPREADING_PATIENCE = 30
MISMATCH_NATS = 10.0
TRUNCATED_RISE = 0.3
COVERAGE = 0.7


class Health:
    def __init__(self, training: TrainingConfig, phase: Phase, is_auto: bool, is_merged: bool) -> None:
        self._training, self._phase, self._is_auto, self._is_merged = training, phase, is_auto, is_merged
        self._recent: dict[str, deque[Row]] = defaultdict(deque)  # by domain
        self._first: dict[str, dict[str, float]] = {}
        self._lasted: dict[str, Counter[str]] = defaultdict(Counter)  # by domain and kind, in updates
        self._patience = min(PATIENCE, max(1, training.updates // 4))
        # Stopping a manual run only saves time, and one that is far from its teacher may recover after a long stumble.
        self._endurance = PATIENCE if is_auto else max(PATIENCE, training.updates // 2)
        self._best_reward: dict[str, float] = {}
        self._lowest: dict[str, dict[str, float]] = defaultdict(dict)  # by domain, its KL and its loss
        self._opening: dict[str, dict[str, float]] = {}  # by domain, the figures of its first update alone
        self._warms_up, self._scoring, self._updates = False, 0, 0
        self._troubled = 0  # the updates in a row that have had a ruinous sign
        self._strayed = 0  # those in a row in which the student was far from its own recent samples
        self.signal = Signal(training, phase)
        self.ruin: str | None = None  # how the run has diverged or collapsed, if it has by now
        self.sound_until = 0  # the last update that is known to be before any such trouble

    def add(self, row: Row) -> dict[str, str]:
        """Takes each update's row in turn. Returns what is wrong now: a message for each of `KINDS` that applies."""
        # A warm-up's figures cannot be compared with later ones, nor those of one reward function with another's.
        if (phase := (bool(row.get("teacher_warmup")), row.get("scoring", 0))) != (self._warms_up, self._scoring):
            self._warms_up, self._scoring = phase
            for state in (self._recent, self._first, self._lasted, self._best_reward, self._lowest, self._opening):
                state.clear()
        is_astray = bool(row.get("max_lag")) and (row.get("logprob_mismatch") or 0) > MISMATCH_NATS
        self._strayed = (self._strayed + 1) * is_astray
        found, self._updates = list(self._of_update(row)), self._updates + 1
        if warning := self.signal.add(row):
            found.append(("no_signal", warning))
        for name, figures in row.get("domains", {}).items():
            recent = self._recent[name]
            recent.append(
                {**figures, "samples": row["samples"][name], "tokens": row["tokens"][name], "loss": row["loss"]}
            )
            while len(recent) > WINDOW_UPDATES and _samples(recent) - recent[0]["samples"] >= WINDOW_SAMPLES:
                recent.popleft()
            now = _pooled(recent)
            self._opening.setdefault(name, now)
            # Take the baseline from as few updates as possible, since a run can diverge within its first window.
            if name not in self._first and _samples(recent) >= WINDOW_SAMPLES / 2:
                self._first[name] = now
            elif len(recent) >= WINDOW_UPDATES and _samples(recent) >= WINDOW_SAMPLES:
                signs = dict(self._of_domain(name, self._first[name], now))
                for figure in now.keys() & {"reverse_kl", "loss"} if not self._phase.uses_teacher_top_k else ():
                    before = self._lowest[name].get(figure, self._first[name].get(figure, math.inf))
                    self._lowest[name][figure] = min(before, now[figure])
                ages = self._lasted[name] = Counter({kind: self._lasted[name][kind] + 1 for kind in signs})
                patience = dict.fromkeys(signs, self._patience)
                if self._is_spreading(self._first[name], now):
                    patience["truncated"] = min(SPREADING_PATIENCE, max(1, self._training.updates // 4))
                found += [sign for sign in signs.items() if ages[sign[0]] >= patience[sign[0]]]
        # A stumble gets a warning. The run is given up only if the sign lasts, or the weights have been blown up.
        trouble = next((cause for kind, cause in found if kind in RUINOUS), None)
        self._troubled = (self._troubled + 1) * bool(trouble)
        in_domains = (each[kind] for each in self._lasted.values() for kind in RUINOUS)
        lasted = max([self._troubled, self._strayed, *in_domains])
        is_blown_up = (row.get("weight_growth") or 1) > WEIGHT_GROWTH
        self.ruin = trouble if lasted >= self._endurance or is_blown_up else None
        if not lasted:
            pooled = max(map(len, self._recent.values()), default=0)  # Trouble in these updates may not show yet.
            self.sound_until = max(self.sound_until, self._updates - pooled)
        return {kind: f"{cause}. {self.cure()}" if kind in RUINOUS else cause for kind, cause in reversed(found)}

    def conclude(self, evaluations: Sequence[Row]) -> str | None:
        """How the last weights are ruined, if they are. There is no time left to recover, so a sign need not last.

        A domain's evaluations have the last word if they show anything, since they show the last update too.
        """
        last = evaluations[-1]["domains"] if len(evaluations) > 1 else {}
        spreads = self._phase.uses_teacher_top_k or self._warms_up
        for name, recent in self._recent.items():
            now = _pooled(list(recent)[len(recent) == self._updates > 1 :])
            first = self._first[name] if self._updates > len(recent) and name in self._first else self._opening[name]
            if name in last:
                is_learning = (spreads or not self._phase.needs.samples) and now.get("loss", 0) < first.get("loss", 0)
                history = [(e["version"], e["domains"][name]) for e in evaluations]
                if fall := _fall(name, history, is_learning, spreads):
                    self.sound_until = min(self.sound_until, fall[0])
                    return self._diverged(fall[1])[1]
                if _clears([figures for _, figures in history], spreads):
                    continue
            if _samples(recent) >= WINDOW_SAMPLES / 4:
                without_reward = {figure: value for figure, value in now.items() if figure != "reward"}
                if cause := next(
                    (c for kind, c in self._of_domain(name, first, without_reward) if kind in RUINOUS), None
                ):
                    self.sound_until = min(self.sound_until, self._updates - len(recent))
                    return cause
        return None

    def _of_update(self, row: Row) -> Iterator[tuple[str, str]]:
        if (growth := row.get("weight_growth") or 1) > WEIGHT_GROWTH:
            yield self._diverged(f"one update made the weights {growth:.3g} times as large")
        if self._strayed >= self._patience:  # A student that learns fast also leaves its samples behind, for a while.
            mismatch = row["logprob_mismatch"]
            yield self._diverged(f"the student has moved {mismatch:.3g} nats a token from its own recent samples")

    def _of_domain(self, name: str, first: Mapping[str, float], now: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        phase, before = self._phase, {**first, **self._lowest[name]}
        # A student that nears its teacher is doing as it was told, even if the teacher is unsure or wrong.
        follows = phase.teaching.distils and now.get("reverse_kl", 0) < NEARER * first.get("reverse_kl", 0)
        follows |= self._is_spreading(first, now)

        def has_risen(figure: str, factor: float, nats: float = RISE_NATS) -> bool:
            both = figure in now and figure in before
            return both and not self._is_spreading(first, now) and now[figure] > factor * max(before[figure], 0) + nats

        def change(figure: str) -> str:
            return f"from {before[figure]:.2f} to {now[figure]:.2f}"

        if phase.needs.teacher and has_risen("reverse_kl", 2):
            yield self._diverged(f"the KL from the teacher of {name} rose {change('reverse_kl')} nats a token")
        if (self._warms_up or not phase.needs.samples) and has_risen("loss", 2):
            yield self._diverged(f"the loss rose {change('loss')}")
        best = self._best_reward[name] = max(self._best_reward.get(name, first.get("reward", 0)), now.get("reward", 0))
        if phase.needs.samples and not (self._warms_up or follows) and has_risen("entropy", 1.5, ENTROPY_RISE):
            cause = f"its answers on {name} are turning to noise: their entropy rose {change('entropy')} nats"
            yield "collapsed", f"the student is collapsing: {cause}"
        elif "reward" in now and not follows and best - now["reward"] > max(best / 2, 0.25, 6 * now["reward_error"]):
            cause = f"its reward on {name} fell from {best:.2f} to {now['reward']:.2f}"
            yield "collapsed", f"the student is collapsing: {cause}"
        if not self._warms_up and now["truncated"] > first["truncated"] + TRUNCATED_RISE:
            yield (
                "truncated",
                f"the share of truncated answers on {name} rose from {first['truncated']:.0%} to "
                f"{now['truncated']:.0%}. "
                "If they should be longer, raise sampling.max_tokens. If the student has stopped ending them, see that "
                "sampling.stop_token_ids has the teacher's stop token.",
            )
        if now.get("candidate_mass", 1) < COVERAGE:
            yield (
                "low_coverage",
                f"the loss sees only {now['candidate_mass']:.0%} of the probability on {name}, in the top "
                f"{phase.candidates} tokens. Raise objective.top_k.",
            )

    def _is_spreading(self, first: Mapping[str, float], now: Mapping[str, float]) -> bool:
        """Forward KL spreads the student out on its way, and while that loss falls, nothing is wrong."""
        return self._phase.uses_teacher_top_k and now.get("loss", 0) < first.get("loss", 0)

    def _diverged(self, cause: str) -> tuple[str, str]:
        return "diverged", f"the run has diverged: {cause}"

    def cure(self) -> str:
        phase = self._phase
        cure = f"Start again with a lower training.learning_rate than {self._training.learning_rate:g}"
        if not phase.needs.teacher or phase.uses_teacher_top_k:
            return f"{cure}."
        if not all(map(phase.teaching.scores_top_k, phase.teaching.routed)):  # Such a teacher rules out forward KL.
            return f"{cure}. If the teacher is far away, give more updates to `training.teacher_warmup`."
        start = "`strategy: auto`, " * (not self._is_auto) + "`student.merge` or " * (not self._is_merged)
        return f"{cure}. If the teacher is far away, use {start}'objective={{type: topk_kl, direction: forward}}'."


def _fall(name: str, history: Sequence[tuple[int, Row]], is_learning: bool, spreads: bool) -> tuple[int, str] | None:
    """From a domain's evaluations by version: the last version that was sound, and how the last one is far worse."""
    (start_version, start), (_, last) = history[0], history[-1]
    for figure, title in {"loss": "loss", "reverse_kl": "KL from the teacher"}.items():
        before, after = start.get(figure), last.get(figure)
        if before is None or after is None or (spreads and figure != "loss"):
            continue
        if not after <= (limit := 2 * max(before, 0) + RISE_NATS):
            sound = max(version for version, found in history if (found.get(figure) or 0) <= limit)
            return sound, f"the held-out {title} on {name} rose from {before:.2f} to {after:.2f} nats"
    scored = [(v, found) for v, found in history if found["score"] is not None and failed_share(found) <= MOST_FAILED]
    if len(scored) < 2 or scored[-1][1] is not last:
        return None
    version, best = max(reversed(scored[:-1]), key=lambda item: item[1]["score"])
    figures = (figure for figure in ("loss", "reverse_kl") if None not in (best.get(figure), last.get(figure)))
    nearer = [last[figure] < best[figure] for figure in figures]
    # A student may rightly be made to unlearn what its start could do. It then gets nearer to its data or its teacher.
    if any(nearer) or (is_learning and (spreads or not nearer) and version == start_version):
        return None
    if last["score"] < (floor := best["score"] - max(abs(best["score"]) / 2, 0.25, _spread(best) + _spread(last))):
        sound = max(version for version, found in scored if found["score"] >= floor)
        return sound, f"its held-out score on {name} fell from {best['score']:.2f} to {last['score']:.2f}"
    return None


def _clears(history: Sequence[Row], spreads: bool) -> bool:
    """Whether evaluations in which `_fall` found nothing would have shown ruined weights."""
    start, last = history[0], history[-1]
    if any(None not in (start.get(f), last.get(f)) for f in (("loss",) if spreads else ("loss", "reverse_kl"))):
        return True
    return bool(last["score"]) and last["score"] > max(found["score"] or 0 for found in history) / 2


def last_is_worse(evaluations: Sequence[Row], best: int | None) -> str | None:
    """Returns a warning if the last evaluation is significantly below that of version `best`, or of the start."""
    if not evaluations:
        return None
    last = evaluations[-1]
    for other in (e for version in (best, 0) for e in evaluations if e["version"] == version):
        before, after = merit(other["domains"]), merit(last["domains"])
        if before is None or after is None:
            continue
        spreads = [
            _spread(figures) for e in (other, last) for figures in e["domains"].values() if figures["score"] is not None
        ]
        if spreads and before - after > math.hypot(*spreads) / (len(spreads) / 2):
            gap = f"scores {after:.1%} on average, against {before:.1%}"
        elif not spreads and before - after > 0.1 + abs(before) / 4:
            gap = f"has a held-out loss or KL of {-after:.3f}, against {-before:.3f}"
        else:
            continue
        if other["version"]:
            return f"the last model {gap} after update {best}. `mopd export RUN DEST --best` writes that checkpoint."
        return f"the last model {gap} before training."
    return None


def _spread(figures: Row) -> float:
    """Half the width of a score's 95% interval."""
    low, high = figures.get("interval") or (-math.inf, math.inf)
    return float(high - low) / 2


def _samples(rows: Sequence[Row]) -> int:
    return sum(row["samples"] for row in rows)


def _pooled(rows: Sequence[Row]) -> dict[str, float]:
    pooled = {"truncated": sum(row["truncated"] for row in rows) / _samples(rows)}
    for figure in ("reverse_kl", "entropy", "candidate_mass", "loss", "reward"):
        weight = "samples" if figure == "reward" else "tokens"
        if total := sum(row[weight] for row in rows if row.get(figure) is not None):
            pooled[figure] = sum(row[figure] * row[weight] for row in rows if row.get(figure) is not None) / total
    if rewards := [row["reward"] for row in rows if row.get("reward") is not None]:
        # Rewards can have any scale, so estimate their noise from the differences between consecutive updates.
        steps = sorted(abs(a - b) for a, b in pairwise(rewards)) or [0]
        pooled["reward_error"] = steps[(len(steps) - 1) // 2] / math.sqrt(len(rewards))
    return pooled
