"""A run's worst answers and those that got worse, for `mopd samples` and the report. It reads only the run's folder."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from mopd.base.errors import InputError
from mopd.base.excerpts import shortened
from mopd.base.readable import check_readable
from mopd.base.run_folder import RunFolder, read_document, readable_lines
from mopd.base.terminal import out
from mopd.evaluation.verdict import baseline_file, row_key

# A line's keys, of which the first that a domain has ranks its rows: each one's name, and its sign if more is better.
FIGURES = {"reward": ("reward", 1), "row_loss": ("loss", -1), "row_reverse_kl": ("KL", -1)}

Line = Mapping[str, Any]  # of a file in the run's `samples/`


class Card(NamedTuple):
    title: str
    texts: dict[str, str]


class Section(NamedTuple):
    domain: str
    title: str
    cards: list[Card]


@dataclass(frozen=True, eq=False)
class Answered:
    """One row's answers, of which each model has given `evaluation.samples` or none."""

    name: str
    now: Sequence[Line]
    before: Sequence[Line] = ()
    teacher: Sequence[Line] = ()

    def fall(self, key: str) -> float:
        before, now = _mean(self.before, key), _mean(self.now, key)
        return 0 if before is None or now is None else FIGURES[key][1] * (before - now)

    def rank(self, key: str) -> tuple[float, ...]:
        """Among equals, a row that the teacher gets right comes first, since training could have mended it."""
        now, teacher, kl = _mean(self.now, key), _mean(self.teacher, "reward"), _mean(self.now, "row_reverse_kl")
        return FIGURES[key][1] * (now or 0), -(teacher or 0), -(kl or 0)

    def card(self) -> Card:
        """Of several answers, it shows the student's worst and the others' best."""
        worst = min(self.now, key=_worth)
        figures = []
        for key, (name, _) in FIGURES.items():
            if (now := _mean(self.now, key)) is not None:
                others = {"before": _mean(self.before, key), "teacher": _mean(self.teacher, key)}
                beside = ", ".join(f"{who} {value:.3g}" for who, value in others.items() if value is not None)
                figures.append(f"{name} {now:.3g}" + f" ({beside})" * bool(beside))
        figures += [f"the worst of {len(self.now)} answers"] * (len(self.now) > 1)
        answers = {"answer": [worst], "before": self.before, "teacher": self.teacher}
        texts = {"prompt": worst.get("asked", worst["prompt"]), "label": worst.get("label")}
        texts |= {who: _answer(max(lines, key=_worth)) for who, lines in answers.items() if lines}
        metrics = ", ".join(f"{name} {value:.3g}" for name, value in sorted(worst.get("metrics", {}).items()))
        texts |= {"metrics": metrics or None, "error": worst.get("error")}
        title = ": ".join(filter(None, (" ".join(self.name.split()), ", ".join(figures))))
        return Card(title, {name: shortened(text) for name, text in texts.items() if text is not None})


def find(root: Path, domain: str | None, count: int) -> list[Section]:
    """The rows of the last evaluation. A run that has had none gives its latest training samples."""
    folder = RunFolder(root)
    check_readable(root, with_files=False)
    check_readable(folder.samples)
    if not folder.manifest.exists():
        raise InputError(f"{root} is not a run's folder: it has no {folder.manifest.name}")
    summary = folder.read_summary()
    sections = list(held_out(folder, read_document(folder.manifest), summary, count))
    evaluated = {section.domain for section in sections}
    # A run that has no summary yet may have made its first update.
    for update, path in list(training_examples(folder, max(summary.get("updates", 0), 1)).items())[-1:]:
        for name, lines in _grouped(readable_lines(path)).items():
            rows = [Answered(f"sample {line['id']}", [_with_kl(line)]) for line in lines]
            sections += () if name in evaluated else _sections(name, rows, f"samples of update {update}", count)
    if not sections:
        raise InputError(f"{folder.samples} has no answers; wait for an evaluation, or give a domain `eval` rows")
    if domain is not None and domain not in (names := dict.fromkeys(section.domain for section in sections)):
        raise InputError(f"--domain: {root} has no answers of {domain!r}; choose from {', '.join(names)}")
    return [section for section in sections if domain in (None, section.domain)]


def show(sections: Iterable[Section]) -> None:
    """Every line of a text is behind a bar, so that none can pass for a line of mopd's."""
    for section in sections:
        out.print(section.title, style="bold", end="\n\n")
        for card in section.cards:
            out.print(card.title, style="cyan")
            for name, text in card.texts.items():
                out.print(f"  {name:8}| " + f"\n{'':10}| ".join(text.split("\n")))
            out.print()


def held_out(folder: RunFolder, manifest: Line, summary: Line, count: int) -> Iterator[Section]:
    """The summary names the version, because a run that went back to a checkpoint leaves the files of later ones."""
    if not (scores := summary.get("eval")):
        return
    version = max(figures["version"] for figures in scores.values())
    last, baseline = f"version-{version:06d}", baseline_file(manifest)
    read = cache(lambda name: _grouped(readable_lines(folder.samples / f"{name}.jsonl")))
    for domain, lines in read(last).items():
        first = baseline if domain in read(baseline) else f"version-{0:06d}"  # The base answers only for a task.
        before = _by_row(read(first).get(domain, ()) if first != last else ())
        # A teacher's prompt may have a hint, so its answers are paired by the row's number alone.
        has_teacher = scores.get(domain, {}).get("teacher") is not None
        teacher = _grouped(read("teachers").get(domain, ()) if has_teacher else (), "row")
        rows = [
            Answered(now[0].get("where", f"row {key[0] + 1}"), now, before.get(key, ()), teacher.get(key[0], ()))
            for key, now in _by_row(lines).items()
        ]
        yield from _sections(domain, rows, f"held-out rows after {version:,} updates", count)


def training_examples(folder: RunFolder, updates: int) -> dict[int, Path]:
    """The files of examples up to this update, oldest first."""
    paths = sorted(folder.samples.glob(f"update-{'[0-9]' * 6}.jsonl"))
    return {update: path for path in paths if (update := int(path.stem.removeprefix("update-"))) <= updates}


def _sections(domain: str, rows: Sequence[Answered], what: str, count: int) -> Iterator[Section]:
    failed = [row for row in rows if any("error" in line for line in row.now)]
    lists: dict[str, Sequence[Answered]] = {}
    if key := next((key for key in FIGURES if any(_mean(row.now, key) is not None for row in rows)), None):
        lists |= _rankings([row for row in rows if _mean(row.now, key) is not None], key, what, count)
    elif len(failed) < len(rows):
        lists[f"the first of {len(rows):,} {what}, which have no figure to rank them by"] = rows
    if failed:
        lists[f"the task failed on {len(failed):,} of {len(rows):,} {what}"] = failed
    for title, listed in lists.items():
        yield Section(domain, f"{domain}: {title}", [row.card() for row in listed[:count]])


def _rankings(rows: Sequence[Answered], key: str, what: str, count: int) -> Iterator[tuple[str, list[Answered]]]:
    """The worst rows, and then the others that got worse, each under its title."""
    (name, sign), ranked = FIGURES[key], sorted(rows, key=lambda row: row.rank(key))
    yield f"the {'lowest' if sign > 0 else 'highest'} {name} of {len(rows):,} {what}", ranked
    falls = {row: row.fall(key) for row in ranked}
    if worse := sum(fall > 0 for fall in falls.values()):
        rest = sorted((row for row in ranked[count:] if falls[row] > 0), key=lambda row: -falls[row])
        above = f" ({worse - len(rest):,} listed above)" * (worse > len(rest))
        better = sum(fall < 0 for fall in falls.values())
        yield f"the {name} got worse on {worse:,} of those rows{above}, and better on {better:,}", rest


def _grouped(lines: Iterable[Line], key: str = "domain") -> dict[Any, list[Line]]:
    found = defaultdict(list)
    for line in lines:
        found[line[key]].append(line)
    return dict(found)


def _by_row(lines: Iterable[Line]) -> dict[tuple[int, str], list[Line]]:
    return {row_key(same[0]): same for same in _grouped(lines, "row").values()}


def _mean(lines: Sequence[Line], key: str) -> float | None:
    values = [line[key] for line in lines if line.get(key) is not None]
    return fmean(values) if values else None


def _worth(line: Line) -> tuple[bool, float]:
    return "error" not in line, line["reward"] or 0


def _with_kl(example: Line) -> Line:
    gaps = [gap for gap in example.get("disagreement", ()) if gap is not None]
    return {**example, "row_reverse_kl": fmean(gaps) if gaps else None}


def _answer(line: Line) -> str:
    text = line["response"]
    if "turns" in line:
        from mopd.reports.steps import steps  # It brings the config and the data readers, which take a while.

        text = "\n".join(f"{step.title}: {step.text}" for step in steps(line["turns"]))
    return str(text) + " [cut off]" * bool(line.get("truncated"))
