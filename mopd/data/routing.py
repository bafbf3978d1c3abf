"""Sends each row of a mixed file to the teacher that it names."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice

from mopd.base.errors import InputError
from mopd.config import DomainConfig, as_text
from mopd.config.choices import Choice
from mopd.config.teaching import Teaching
from mopd.data.row import Row, dig

# Where Slime, Miles and TRL say which teacher a row is for.
TEACHER_FIELDS = ("metadata.opd_teacher", "teacher_id")
FIRST_ROWS = 1024  # in which such a field is looked for


def choose_filters(
    domains: Mapping[str, DomainConfig], teaching: Teaching, rows: Mapping[str, Iterable[Row]]
) -> dict[str, Choice]:
    """Takes each trained domain's rows, and returns the filters that domains need. No row is left without a domain."""
    if not teaching.distils:
        return {}
    rehearsing = {teaching.routes[name] for name in rows if domains[name].kept}
    is_alone = len(teaching.teachers.keys() - set(teaching.references.values()) - rehearsing) == 1
    choices, taken, passed_on = {}, set[int](), dict[int, tuple[str, Row]]()
    # Domains that have the same files and the same filter have the same rows, so one of them is read for all.
    alike = {name: domains[name].model_dump_json(include={"train", "eval", "test", "filter"}) for name in rows}
    twins = {key: rows[name] for name, key in alike.items()}
    fields = {key: _teacher_field(own) for key, own in twins.items()}
    first_rows = cache(lambda key: _first_rows(twins[key], fields[key] or ""))
    for name in (name for name in rows if not domains[name].kept):  # A kept one has its earlier run's rows.
        domain, teacher, field = domains[name], teaching.routes[name], fields[alike[name]]
        named = {} if field is None or field in domain.filter else first_rows(alike[name])
        if is_alone and teacher not in named:  # The names are those of another config.
            continue
        if len(named.keys() - {None}) < 2:
            if not domain.teacher and (other := next(iter(named.keys() & teaching.teachers.keys() - {teacher}), None)):
                raise InputError(
                    f"{named[other].where}: the row names teacher {other}, and domains.{name} goes to {teacher}; "
                    f"set domains.{name}.teacher to the one that you want"
                )
            continue
        cure = f"give each domain a filter, such as `filter: {{{field}: {next(filter(None, named))}}}`"
        if None in named:
            raise InputError(f"{named[None].where}: the row has no `{field}`, though others name teachers; {cure}")
        if teacher not in named:
            names = ", ".join(sorted(filter(None, named))[:8])
            raise InputError(f"domains.{name}.train: its rows name the teachers {names}, and not {teacher}; {cure}")
        reason = f"Its rows name several teachers, and these are the ones for {teacher}."
        choices[name] = Choice({f"domains.{name}.filter": {field: [teacher]}}, reason)
        passed_on |= {hash(row.where): (cure, row) for other, row in named.items() if other != teacher}
    wanted = {key: [row for row in own if hash(row.where) in passed_on] for key, own in twins.items() if passed_on}
    for name in rows if passed_on else ():
        field = fields[alike[name]] if name in choices else None
        taken |= {hash(r.where) for r in wanted[alike[name]] if not field or _named(r, field) == teaching.routes[name]}
    for cure, row in (passed_on[place] for place in passed_on if place not in taken):
        raise InputError(f"{row.where}: no domain of the teacher that this row names reads it; add one, or {cure}")
    return choices


def _teacher_field(rows: Iterable[Row]) -> str | None:
    found = {field for row in islice(rows, FIRST_ROWS) for field in TEACHER_FIELDS if _named(row, field) is not None}
    return next((field for field in TEACHER_FIELDS if field in found), None)


def _first_rows(rows: Iterable[Row], field: str) -> dict[str | None, Row]:
    """The first row that names each teacher, and under None the first that names none."""
    found: dict[str | None, Row] = {}
    for row in rows:
        found.setdefault(_named(row, field), row)
    return found


def _named(row: Row, field: str) -> str | None:
    return None if (value := dig(row.fields, field)) in (None, "") else as_text(value)
