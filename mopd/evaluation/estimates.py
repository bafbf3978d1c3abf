"""What a set of rewards says about a model: intervals for its score and its change, pass@k and recovery."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, pvariance, stdev
from typing import Any

Z = NormalDist().inv_cdf(0.975)


def interval(scores: Sequence[float]) -> list[float] | None:
    """A 95% confidence interval for the mean score. Returns None for a single score that is neither 0 nor 1.

    If every score is 0 or 1, this is Wilson's interval, which remains valid at 0% and 100%.
    """
    count, mean = len(scores), fmean(scores)
    if set(scores) <= {0, 1}:
        spread = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2))
        low, high = ((mean + Z**2 / (2 * count) + side) / (1 + Z**2 / count) for side in (-spread, spread))
    elif count > 1:
        spread = Z * stdev(scores) / math.sqrt(count)
        low, high = mean - spread, mean + spread
    else:
        return None
    if min(scores) >= 0 and max(scores) <= 1:
        low, high = max(low, 0), min(high, 1)
    return [round(low, 9), round(high, 9)]


def paired_interval(domains: Sequence[Sequence[tuple[float, float]]]) -> tuple[float, float]:
    """A 95% interval for the mean over domains of the change. Each has two or more rows' figures, before and after.

    Where every figure is 0 or 1, this is Bonett and Price's interval, which stays wide if no row has changed.
    Otherwise it is Student's.
    """
    centres, variances, limit = [], [], 1.0
    for pairs in domains:
        changes, count = [after - before for before, after in pairs], len(pairs)
        if {value for pair in pairs for value in pair} <= {0, 1}:
            changes, count = [*changes, 1, -1], count + 2
            variances.append(Z**2 * pvariance(changes) / count)
        else:
            free = count - 1  # The series for Student's quantile is within 1% from 3 degrees of freedom up.
            t = {1: 12.71, 2: 4.3}.get(free, Z + 2.372 / free + 2.823 / free**2 + 2.556 / free**3)
            variances.append(t**2 * stdev(changes) ** 2 / count)
            limit = math.inf
        centres.append(fmean(changes))
    spread = math.sqrt(sum(variances)) / len(domains)
    return round(max(fmean(centres) - spread, -limit), 9), round(min(fmean(centres) + spread, limit), 9)


def token_mean(rows: Sequence[tuple[float, int]]) -> tuple[float | None, list[float | None]]:
    """Takes each row's sum over its tokens, and their number. Returns the mean over all tokens, and each row's figure.

    The rows' figures have that mean, and its variance by the delta method, so intervals can treat them as scores.
    """
    if not (sizes := [size for _, size in rows if size]):
        return None, [None] * len(rows)
    mean, usual = sum(total for total, _ in rows) / sum(sizes), fmean(sizes)
    return mean, [mean + (total - mean * size) / usual if size else None for total, size in rows]


def pass_at_k(rewards: Sequence[Sequence[float]]) -> dict[str, float]:
    """The chance that at least one of k answers has a reward of 1 or more, from each prompt's n answers.

    The estimate is the unbiased one of Chen et al. (2021), for k = 1, 2, 4 and so on, and for n.
    """
    n, wrong = len(rewards[0]), [sum(reward < 1 for reward in answers) for answers in rewards]
    sizes = sorted({*(2**power for power in range(n.bit_length())), n})
    return {str(k): fmean(1 - math.comb(count, k) / math.comb(n, k) for count in wrong) for k in sizes}


def merit(domains: Mapping[str, Mapping[str, Any]]) -> float | None:
    """The figure that ranks models: the mean score, or if no domain has a task, minus the mean held-out loss or KL."""
    for figure, sign in (("score", 1), ("loss", -1), ("reverse_kl", -1)):
        if values := [figures[figure] for figures in domains.values() if figures.get(figure) is not None]:
            return sign * fmean(values) if all(map(math.isfinite, values)) else -math.inf
    return None


def recovery(baseline: float | None, final: float | None, teacher: float | None) -> float | None:
    """The share of the teacher's lead that the student gained. None unless the teacher leads."""
    if baseline is None or final is None or teacher is None or teacher <= baseline:
        return None
    return (final - baseline) / (teacher - baseline)
