"""Divides a run's rows between training and evaluation, so that held out means unseen."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mopd.base.errors import blaming
from mopd.config import DomainConfig, RunConfig
from mopd.config.choices import Choice
from mopd.config.division import Division
from mopd.config.keeping import Earlier
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.data import Row, stored_rows
from mopd.data.files import digest
from mopd.data.holdout import divide, hold_out
from mopd.data.marks import Marker, Marks, digest_images, prompt_hashes
from mopd.data.routing import choose_filters
from mopd.data.rows import Rows as Stored
from mopd.runs.decisions import (
    begun_manifest,
    is_from_before_plans,
    kept_choices,
    read_pins,
    stored_plan,
)
from mopd.runs.lineage import Lineage

# mopd holds out a fifth of a domain's different prompts by itself, within these bounds.
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.2, 20, 200
SPLITS = ("train", "eval", "test")
DECIDE_THE_ROWS = {"filter", "fields", "prompt_template", "holdout", "holdout_seed"}

Rows = dict[tuple[str, str], Sequence[Row]]  # by domain and split


class Divided(NamedTuple):
    config: ResolvedConfig
    rows: Rows
    choices: Sequence[Choice] = ()
    warnings: Sequence[str] = ()


def divide_rows(given: RunConfig, holds_out: bool = True) -> Divided:
    """A run that has begun keeps its commits, its choices and its division.

    Without `holds_out`, no `holdout` is chosen.
    """
    config = resolve(given, read_pins(given.output), kept_choices(given))
    manifest = begun_manifest(given.output)
    rows = _read(config.domains, config.domains)
    if "rows" in manifest and manifest["rows"]["of"] == _digest_inputs(config.domains):
        return _divided(config, rows, stored_plan(manifest).divisions)
    may_hold_out = [name for name in config.domains if holds_out and not manifest and config.may_hold_out(name)]
    is_scored = bool(may_hold_out) or any(domain.has("eval") or domain.test for domain in config.domains.values())
    # Finding the teachers that rows name takes a pass, which also marks the rows if no other domain shares them.
    sources, markers = Counter(domain.train for domain in config.domains.values()), dict[tuple[str, str], Marker]()
    for name, domain in config.trained_domains.items():
        markers |= {(name, "train"): Marker(rows[name, "train"])} if is_scored and sources[domain.train] == 1 else {}
    trained_rows = {n: markers.get((n, "train"), rows[n, "train"]) for n in config.trained_domains}
    filters = choose_filters(config.domains, config.teaching, trained_rows)
    config = resolve(config, config.plan, config.choices.adding(choices := list(filters.values())))
    rows |= _read(config.domains, filters)
    if not is_scored:
        return _divided(config, rows, dict.fromkeys(config.domains, Division()), choices)
    marks = {}
    for (name, split), part in rows.items():
        with blaming(f"domains.{name}.{split}"):
            is_marked = (name, split) in markers and name not in filters
            marks[name, split] = markers[name, split].marks() if is_marked else Marks.of(part)
    choices += (sizes := [_choose_size(name, marks[name, "train"]) for name in may_hold_out])
    config = resolve(config, config.plan, config.choices.adding(sizes))
    lineage = Lineage(config.domains, {name: marks[name, "train"] for name in config.trained_domains})
    # A run from before plans has its held-out rows already, and has trained on whatever its other domains held out.
    own = str(given.output) if is_from_before_plans(manifest) else None
    models = [config.student.model, *(name for t in config.teachers.values() for name in (t.model, t.adapter))]
    divisions = _hold_out(config.domains, models, rows, marks, None if own else lineage)
    divisions |= _held_out_before(config.domains, config.student.model, marks)
    marks |= {(name, "eval"): marks[name, "train"][d.held_out] for name, d in divisions.items() if d.held_out}
    scored, trained = Marks.joined(part for (_, split), part in marks.items() if split != "train"), []
    for name in config.trained_domains:
        kept = np.delete(np.arange(len(marks[name, "train"])), list(divisions[name].held_out))
        twins = marks[name, "train"][kept].among(scored)
        # If most of its rows are scored, the user means to score training rows, and the scores say so.
        if 0 < twins.sum() <= len(kept) / 2:
            divisions[name], first = replace(divisions[name], left_out=kept[twins].tolist()), int(kept[twins][0])
            reason = f"{name} leaves out {twins.sum():,} of its training rows, whose prompts are held out"
            choices.append(Choice({}, f"{reason} (such as {rows[name, 'train'][first].where})."))
            kept = kept[~twins]
        trained.append(marks[name, "train"][kept])
    by_student, warnings = Marks.joined([*trained, lineage.trained_rows(config.student.model, own)]), []
    for name in (name for name in config.domains if (name, "eval") in marks):
        teacher = (
            config.teachers[config.teaching.routes[name]]
            if config.teaching.distils and name in config.teaching.routes
            else None
        )
        by_teacher = lineage.trained_rows(teacher.model, teacher.adapter) if teacher else Marks.of(())
        seen = {"teacher": by_teacher, "student": by_student}
        found = {who: np.flatnonzero(marks[name, "eval"].among(known)).tolist() for who, known in seen.items()}
        divisions[name] = replace(divisions[name], seen=found)
        warnings += [
            f"domains.{name}: {len(numbers):,} of its {len(marks[name, 'eval']):,} evaluation rows are among those "
            f"that the {who} trains on, which inflates the score; give the domain `eval` rows that are new to it."
            for who, numbers in found.items()
            if numbers
        ]
        if (name, "test") in marks and (shared := marks[name, "test"].among(marks[name, "eval"]).sum()):
            warnings.append(f"domains.{name}.test: {shared:,} of its prompts are also development (`eval`) prompts.")
    return _divided(config, rows, divisions, choices, warnings)


def scored_rows(given: RunConfig) -> Divided:
    """For a command that only scores `eval` or `test` files. It does without the training data."""
    config = resolve(given, read_pins(given.output), kept_choices(given))
    rows = _read(config.domains, config.domains, SPLITS[1:])
    routed = {name: part for (name, _), part in rows.items() if config.domains[name].is_trained}
    filters = choose_filters(config.domains, config.teaching, routed)
    config = resolve(config, config.plan, config.choices.adding(list(filters.values())))
    return Divided(config, rows | _read(config.domains, filters, SPLITS[1:]))


def count_updates(config: RunConfig) -> int:
    """The length of the run. Under `training.epochs`, that takes a pass over the data that the run began with."""
    return (divide_rows(config).config if config.training.epochs else config).training.updates


def describe_rows(domains: Mapping[str, DomainConfig], divisions: Mapping[str, Division]) -> dict[str, Any]:
    """The manifest's `rows`."""
    return {"of": _digest_inputs(domains), "domains": {name: asdict(d) for name, d in divisions.items()}}


def _read(among: Mapping[str, DomainConfig], names: Collection[str], splits: Sequence[str] = SPLITS) -> Rows:
    domains = {name: among[name] for name in names}
    found = {s: stored_rows({name: d for name, d in domains.items() if getattr(d, s)}, s) for s in splits}
    return {(name, split): found[split][name] for name in names for split in splits if name in found[split]}


def _choose_size(name: str, marks: Marks) -> Choice:
    prompts = len(np.unique(marks.prompts))
    if (size := min(MOST_HELD_OUT, int(HELD_OUT_SHARE * prompts))) < FEWEST_HELD_OUT:
        return Choice({}, f"{name} has only {prompts:,} different prompts, so none is held out and it is not scored.")
    return Choice({f"domains.{name}.holdout": size}, "The domain has no `eval` rows, so these show what it learns.")


def _hold_out(
    domains: Mapping[str, DomainConfig],
    models: Sequence[str | None],
    rows: Rows,
    marks: Mapping[tuple[str, str], Marks],
    lineage: Lineage | None,
) -> dict[str, Division]:
    """Passes over test rows, and over rows that any of the config's models has seen, so that its variants agree."""
    divisions = dict.fromkeys(domains, Division())
    tests = [part for (_, split), part in marks.items() if split == "test"]
    for name, domain in domains.items():
        if domain.holdout:
            own, seed = marks[name, "train"], domain.holdout_seed
            hashes = prompt_hashes(rows[name, "train"], seed) if seed else own.prompts
            avoided = (
                own.among(Marks.joined([*tests, lineage.trained_rows(*models)]))
                if lineage and not domain.kept
                else None
            )
            with blaming(f"domains.{name}.holdout"):
                held, plain = hold_out(hashes, domain.holdout, avoided), hold_out(hashes, domain.holdout)
            divisions[name] = Division(held, is_steered=held != plain)
    return divisions


def _held_out_before(
    domains: Mapping[str, DomainConfig], student: str, marks: Mapping[tuple[str, str], Marks]
) -> dict[str, Division]:
    """For kept domains, the rows that their earlier run held out, unless the config now asks for others."""
    kept = {name: domain for name, domain in domains.items() if domain.kept and domain.holdout}
    if not (kept and (earlier := Earlier.of(student))):
        return {}
    return {
        name: Division(old.held_out, is_steered=old.is_steered)
        for name, old in stored_plan(earlier.manifest).divisions.items()
        if name in kept and 0 <= max(old.held_out, default=-1) < len(marks[name, "train"])
        if all(getattr(kept[name], key) == getattr(earlier.domains[name], key) for key in DECIDE_THE_ROWS)
    }


def _divided(
    config: ResolvedConfig,
    rows: Rows,
    divisions: Mapping[str, Division],
    choices: Sequence[Choice] = (),
    warnings: Sequence[str] = (),
) -> Divided:
    epochs, updates, images = Fraction(str(config.training.epochs or 0)), 1, {}
    for (name, split), part in rows.items():
        with blaming(key := f"domains.{name}.{split}"):
            if split != "test" and isinstance(part, Stored) and (found := digest_images(part.with_images())):
                images[key] = found
    for name, domain in ((name, domain) for name, domain in config.domains.items() if domain.train):
        training, held_out = divide(rows.pop((name, "train")), divisions[name])
        rows |= {(name, "eval"): held_out} if domain.holdout else {}
        rows |= {(name, "train"): training} if domain.is_trained else {}
    for name, domain in config.new_domains.items():
        epoch = len(rows[name, "train"]) + len(divisions[name].left_out)  # Those count, as overlong rows do.
        prompts = domain.samples_per_update // config.objective.needs.group_size
        updates = max(updates, math.ceil(epochs * epoch / prompts))
    plan = replace(config.plan, divisions=divisions, images=images, updates=updates if epochs else None)
    in_order = ((name, split) for name in config.domains for split in SPLITS)
    ordered = {key: rows[key] for key in in_order if key in rows}
    return Divided(resolve(config, plan, config.choices), ordered, choices, warnings)


def _digest_inputs(domains: Mapping[str, DomainConfig]) -> str:
    digested = cache(digest)  # Domains may share a file.
    inputs = {
        name: [
            # A run from before `fields.images` keeps its digest.
            domain.model_dump(
                mode="json",
                include=DECIDE_THE_ROWS,
                exclude={"fields": {"images"} - domain.fields.model_dump(exclude_none=True).keys()},
            ),
            *(digested(source, split) for split in ("train", "eval") if (source := getattr(domain, split))),
        ]
        for name, domain in domains.items()
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
