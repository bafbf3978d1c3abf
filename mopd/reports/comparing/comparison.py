"""Puts several runs side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from mopd.base.errors import InputError
from mopd.base.run_folder import read_lines
from mopd.evaluation.held_out import Split
from mopd.evaluation.verdict import MOST_FAILED, caveats
from mopd.reports.comparing.runs import Run, Scores, group, short_names
from mopd.reports.comparing.statistics import Rewards, analyse
from mopd.reports.comparing.testing import Tester, describe_images, describe_seen

Variants = Mapping[str, list[Run]]


def compare(
    runs: Sequence[Run], split: Split = "eval", any_training_data: bool = False, trusted: bool = True
) -> dict[str, Any]:
    runs = list({run.folder.root.resolve(): run for run in runs}.values())
    for part in dict.fromkeys(["eval", split, *["train"] * (not any_training_data)]):
        check_same_data({str(run.folder.root): run.data(part) for run in runs}, part)
    if split == "test" and not any(domain.test and domain.task for domain in runs[0].config.domains.values()):
        raise InputError(f"no domain of {runs[0].folder.root} has a `test` file and a `task`")
    tester, variants = Tester(trusted), group(runs)
    found = {run: tester.scores(run) if split == "test" else run.development_scores() for run in runs}
    if split == "test":
        check_same_data({str(run.folder.root): describe_images(run) for run in runs}, split)
    updates, scores = {run: update for run, (update, _) in found.items()}, {run: s for run, (_, s) in found.items()}
    if lacking := [run for run in runs if scores[run].keys() != scores[runs[0]].keys()]:
        raise InputError(f"{lacking[0].folder.root} and {runs[0].folder.root} have not evaluated the same domains")
    notes = _leave_out_failures(scores)
    rewards = {domain: _rewards(variants, scores, domain) for domain in scores[runs[0]]}
    figures, pairs = analyse(rewards) if rewards else ({}, [])
    picks = {name: _mean(run.development_score(updates[run]) for run in members) for name, members in variants.items()}
    best = max((name for name in picks if picks[name] is not None), key=lambda name: picks[name] or 0.0, default=None)
    names = dict(zip(runs, short_names([run.folder.root.resolve() for run in runs]), strict=True))
    return {
        "split": split,
        "prompts": {domain: len(part["final"]) for domain, part in scores[runs[0]].items()},
        "best": best,
        "variants": {
            name: {"scores": figures.get(name, {}), "development_score": picks[name], **_describe(members, rewards)}
            for name, members in variants.items()
        },
        "pairs": pairs,
        "differences": _differences(variants),
        "runs": [
            {"name": names[run], "variant": name, **_describe_run(run, updates[run], scores[run])}
            for name, members in variants.items()
            for run in members
        ],
        "notes": _notes(variants, scores, names, split, best) + notes,
    }


def check_same_data(data: Mapping[str, Mapping[str, object]], split: str) -> None:
    """Raises InputError unless all runs read the same data. `data` maps each run's name to `describe_data`'s result."""
    (first, ours), *others = data.items()
    for name, theirs in others:
        if key := next((key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)), None):
            cure = (
                "pass --any-training-data if that is intended" if split == "train" else "their scores cannot be paired"
            )
            raise InputError(f"{first} and {name} have different data ({key}); {cure}")


def _leave_out_failures(scores: Mapping[Run, Scores]) -> list[str]:
    """Keeps only the prompts on which every model was scored, so that they stay paired. Returns notes."""
    notes = []
    for domain in next(iter(scores.values())):
        for run, found in scores.items():
            for model, rewards in found[domain].items():
                if rewards.count(None) > MOST_FAILED * len(rewards):
                    raise InputError(
                        f"{run.folder.root}: the task of {domain} failed on {rewards.count(None):,} of "
                        f"{len(rewards):,} prompts for the {model} model, and a comparison allows {MOST_FAILED:.0%}; "
                        "`mopd eval` shows the first error"
                    )
        every = [rewards for found in scores.values() for rewards in found[domain].values()]
        if failed := {place for rewards in every for place, reward in enumerate(rewards) if reward is None}:
            notes.append(f"The task failed on {len(failed):,} prompts of {domain}, which are left out for every model.")
            for rewards in every:
                rewards[:] = [reward for place, reward in enumerate(rewards) if place not in failed]
    return notes


def _rewards(variants: Variants, scores: Mapping[Run, Scores], domain: str) -> Rewards:
    """Uses the domain's strongest teacher for every variant, so that recovery is comparable across variants."""
    baselines, finals = (
        {name: np.array([scores[run][domain][model] for run in members]) for name, members in variants.items()}
        for model in ("baseline", "final")
    )

    def strength(members: list[Run]) -> float:
        """The teacher's score, on the development split if the domain has one."""
        known = _mean(run.summary["eval"].get(domain, {}).get("teacher") for run in members)
        return fmean(fmean(scores[run][domain]["teacher"]) for run in members) if known is None else known

    taught = [members for members in variants.values() if all(scores[run][domain].get("teacher") for run in members)]
    teacher = [scores[run][domain]["teacher"] for run in max(taught, key=strength, default=[])]
    return Rewards(baselines, finals, np.mean(teacher, axis=0) if teacher else None)


def _describe(members: Sequence[Run], domains: Iterable[str]) -> dict[str, Any]:
    """Means over a variant's runs."""
    evaluations = [evaluation for run in members for evaluation in run.summary.get("evaluations", [])]
    phases = dict.fromkeys(phase for run in members for phase in run.summary["seconds"])
    rows = [row for run in members for row in read_lines(run.folder.metrics)]
    return {
        "seconds": {phase: fmean(run.summary["seconds"].get(phase, 0) for run in members) for phase in phases},
        "curves": {
            domain: _curve((e["version"], e["domains"].get(domain, {}).get("score")) for e in evaluations)
            for domain in domains
        },
        "reverse_kl": _curve((row["update"], row["reverse_kl"]) for row in rows),
    }


def _describe_run(run: Run, update: int, scores: Scores) -> dict[str, Any]:
    ledger, finals = run.summary["ledger"], {domain: fmean(part["final"]) for domain, part in scores.items()}
    return {
        "path": str(run.folder.root),
        "seed": run.config.seed,
        "status": run.summary["status"],
        "update": update,
        "scores": finals,
        "mean": _mean(finals.values()),
        "seconds": run.summary["seconds"],
        "trained": ledger["trained"],
        "wasted": dict(Counter(run.summary["wasted"]) + Counter(ledger["dropped"])),
    }


def _differences(variants: Variants) -> dict[str, dict[str, str]]:
    """The settings that differ, by key and variant. A key is compared only among the variants to which it applies."""
    values: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for name, members in variants.items():
        for run in members:
            for key, value in (run.settings() | run.surroundings()).items():
                values[key][name][value] = None
    return {
        key: {name: " / ".join(found.get(name, "-")) for name in variants}
        for key, found in values.items()
        if len({value for part in found.values() for value in part}) > 1
        or (len(found) < len(variants) and not _follows_from_another(key, values))
    }


def _follows_from_another(key: str, values: Mapping[str, Mapping[str, Mapping[str, None]]]) -> bool:
    """Whether a key is missing from some variants only because they have another `type`, or use another teacher."""
    section = key.rpartition(".")[0]
    types = {value for part in values.get(f"{section}.type", {}).values() for value in part}
    unused = (
        key.startswith("teachers.")
        and values.get(f"teachers.{key.split('.')[1]}.model", {}).keys() == values[key].keys()
    )
    return len(types) > 1 or (unused and not key.endswith(".model"))


def _notes(
    variants: Variants, scores: Mapping[Run, Scores], names: Mapping[Run, str], split: Split, best: str | None
) -> list[str]:
    runs = list(scores)
    notes = [f"{run.folder.root} is {run.summary['status']}." for run in runs if run.summary["status"] != "completed"]
    notes += [
        f"{run.folder.root} stopped after {run.summary['updates']:,} updates, having reached its teachers on the "
        "development split. To compare runs of one length, set training.updates."
        for run in runs
        if run.summary.get("reached_teachers")
    ]
    if not scores[runs[0]]:
        return [*notes, "There are no scores, which need a domain with an `eval` file and a `task`."]
    if split == "test":
        notes.append("Each run's checkpoint was picked on the development split.")
        notes += _attributed({names[run]: describe_seen(run) for run in runs})
    else:
        notes += _attributed({names[run]: caveats(run.summary["eval"]) for run in runs})
    if best and len(variants) > 1:
        notes.append(f"On the development split, {best} has the highest mean.")
    if any(len({run.teacher(domain) for run in runs}) > 1 for domain in scores[runs[0]]):
        notes.append("The runs have different teachers or hints. Recovery is against each domain's strongest.")
    if len(variants) > 1 and any(len(members) == 1 for members in variants.values()):
        notes.append("With one seed, an interval covers the choice of prompts, but not variation between runs.")
    return notes


def _attributed(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Takes each run's notes by its name, and gives each note once. Unless it holds for all, it names its runs."""
    whose: dict[str, dict[str, None]] = defaultdict(dict)
    for name, own in notes.items():
        for note in own:
            whose[note][name] = None
    return [note if len(names) == len(notes) else f"{', '.join(names)}: {note}" for note, names in whose.items()]


def _curve(points: Iterable[tuple[int, float | None]]) -> list[tuple[int, float | None]]:
    by_update = defaultdict(list)
    for update, value in points:
        by_update[update].append(value)
    return [(update, _mean(values)) for update, values in sorted(by_update.items())]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
