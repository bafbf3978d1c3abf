"""Whether a run has improved its student, from the answers that it recorded before and after training."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from mopd.base.run_folder import RunFolder, read_document, readable_lines, write_document
from mopd.evaluation.estimates import paired_interval

Scores = Mapping[str, Mapping[str, Any]]  # the summary's `eval`
# A figure's key in a line of `samples/`, its name in a sentence, and whether more of it is better.
FIGURES = {
    "score": ("reward", "score", True),
    "loss": ("loss", "held-out loss", False),
    "reverse_kl": ("reverse_kl", "held-out KL from the teachers", False),
}
MOST_FAILED = 0.05


def not_measured(why: str) -> dict[str, Any]:
    return {"outcome": "not measured", "text": f"Verdict: not measured. {why}"}


def failed_share(figures: Mapping[str, Any], failed: str = "failed") -> float:
    return float(figures[failed] / (figures["prompts"] * figures.get("samples", 1))) if figures.get(failed) else 0.0


def caveats(scores: Scores) -> list[str]:
    """What a reader must know wherever these scores are shown."""
    found = []
    for name, figures in scores.items():
        for who in ("student", "teacher"):
            if seen := figures.get(f"seen_by_{who}"):
                found.append(
                    f"The {who} has trained on {seen:,} of the {figures['prompts']:,} rows of {name}, "
                    "so its score there is not on held-out rows."
                )
        for key, whose in {"failed": "student", "baseline_failed": "baseline", "teacher_failed": "teacher"}.items():
            if figures.get(key):
                found.append(
                    f"The task of {name} failed on {figures[key]:,} of the {whose}'s answers, which are not scored."
                )
        if error := figures.get("first_error"):
            found.append(f"Its first error was: {error}.")
    if any(figures.get("chose_scale") for figures in scores.values()):
        found.append("These rows also chose the merge's scale, so the scores on them may be a little high.")
    return found


def judge(folder: RunFolder, scores: Scores, has_base: bool, is_merge: bool) -> dict[str, Any]:
    """The summary's `verdict`. With `has_base`, the baseline's rewards are those in `base.jsonl`."""
    if not scores:
        return not_measured("To get one, give a domain `eval` rows or a `holdout`, and a `task` for a score.")
    if not (version := max(figures["version"] for figures in scores.values())):
        return not_measured("The student has not been evaluated since training began.")
    for name, figures in scores.items():
        if (share := max(failed_share(figures), failed_share(figures, "baseline_failed"))) > MOST_FAILED:
            return not_measured(
                f"The task of {name} failed on {share:.0%} of the answers, and a verdict allows {MOST_FAILED:.0%}. "
                "Mend it, and run again with `on_change: continue`. " + " ".join(caveats(scores))
            )
    for figure, (key, _, _) in FIGURES.items():
        start = "base" if has_base and figure == "score" else f"version-{0:06d}"
        before, after = (by_row(folder.samples / f"{name}.jsonl", key) for name in (start, f"version-{version:06d}"))
        pairs = {
            name: [(before[name][row], now) for row, now in after[name].items() if row in before[name]]
            for name in scores
        }
        if pairs := {name: part for name, part in pairs.items() if len(part) > 1}:
            return _compare(figure, pairs, scores, from_merge=is_merge and start != "base")
    return not_measured(
        "No two held-out rows have a figure from both before and after training. To get one, give a domain a `task` "
        "and more `eval` rows, and score student.model and the run with `mopd eval`."
    )


def recall(folder: RunFolder) -> dict[str, Any]:
    """A finished run's verdict. If its release gave none, one is added to its summary now."""
    if "verdict" not in (summary := folder.read_summary()):
        merge = read_document(folder.manifest).get("merge", {})
        summary["verdict"] = judge(folder, summary["eval"], bool(merge.get("base")), bool(merge))
        with suppress(OSError):  # The folder may be read-only.
            write_document(folder.summary, summary)
    return dict(summary["verdict"])


def baseline_file(manifest: Mapping[str, Any], first: int = 0) -> str:
    """The name of the file in `samples/` that has the baseline's answers. `first` is the first evaluated version."""
    has_base = manifest.get("merge", {}).get("base") or manifest.get("baseline", {}).get("domains")
    return "base" if has_base else f"version-{first:06d}"


def row_key(line: Mapping[str, Any]) -> tuple[int, str]:
    """A row is known by its prompt too, so that other rows are never paired. An environment's opening may vary."""
    return line["row"], "" if "turns" in line else str(line["prompt"])


def by_row(path: Path, key: str) -> dict[str, dict[tuple[int, str], float]]:
    """By domain, each row's mean."""
    values: dict[tuple[str, int, str], list[float]] = defaultdict(list)
    for line in readable_lines(path):
        if line.get(key) is not None:
            values[line["domain"], *row_key(line)].append(line[key])
    found: dict[str, dict[tuple[int, str], float]] = defaultdict(dict)
    for (domain, row, prompt), part in values.items():
        found[domain][row, prompt] = fmean(part)
    return found


def _describe_kept(scores: Scores) -> list[str]:
    """A mean would hide what the old skills have paid for the new ones."""

    def change(figures: Mapping[str, Any]) -> str:
        if None not in (pair := (figures["baseline"], figures["final"])):
            return (
                "went from {:.1%} to {:.1%}".format(*pair)
                if 0 <= min(pair) <= max(pair) <= 1
                else "went from {:.3f} to {:.3f}".format(*pair)
            )
        if None not in (pair := (figures.get("start_loss"), figures.get("loss"))):
            return "went from a held-out loss of {:.3f} to {:.3f}".format(*pair)
        if (kl := figures.get("reverse_kl")) is not None:
            return f"is {kl:.3f} nats a token from the earlier student (held-out KL)"
        return "has no task to score it by"

    kept = [f"{name} {change(figures)}" for name, figures in scores.items() if figures.get("kept")]
    return [f"Of the domains that it keeps, {', and '.join(kept)}."] * bool(kept)


def _compare(
    figure: str, pairs: Mapping[str, list[tuple[float, float]]], scores: Scores, from_merge: bool
) -> dict[str, Any]:
    _, name, rises = FIGURES[figure]

    def outcome(low: float, high: float) -> str:
        return "no measurable change" if low <= 0 <= high else "better" if (low > 0) == rises else "worse"

    before, after = (fmean(fmean(pair[side] for pair in part) for part in pairs.values()) for side in (0, 1))
    low, high = paired_interval(list(pairs.values()))
    by_domain = {domain: outcome(*paired_interval([part])) for domain, part in pairs.items()}
    if figure == "score" and all(0 <= value <= 1 for part in pairs.values() for pair in part for value in pair):
        change = f"{before:.1%} to {after:.1%}, a change of {100 * (after - before):+.1f} points"
        bounds = f"{100 * low:+.1f} to {100 * high:+.1f}"
    else:
        change = (
            f"{before:.3f} to {after:.3f}{' nats a token' * (figure != 'score')}, a change of {after - before:+.3f}"
        )
        bounds = f"{low:+.3f} to {high:+.3f}"
    rows, version = sum(map(len, pairs.values())), max(figures["version"] for figures in scores.values())
    sentences = [
        f"Verdict: {outcome(low, high)}.",
        f"On {rows:,} evaluation rows, the {'mean ' * (len(pairs) > 1)}{name} went from {change} "
        f"(95% interval: {bounds}) in {version:,} updates.",
    ]
    if outcome(low, high) != "worse" and (
        fallen := [domain for domain, found in by_domain.items() if found == "worse"]
    ):
        sentences.append(f"It lost ground on {', '.join(fallen)}.")
    sentences += _describe_kept(scores)
    sentences += ["That is the change from the merge that the run started from."] * from_merge + caveats(scores)
    found = {"figure": figure, "before": before, "after": after, "interval": [low, high], "rows": rows}
    return {"outcome": outcome(low, high), **found, "text": " ".join(sentences)}
