"""Reads prompts and SFT conversations from files, folders and Hub data sets, here or at a URL."""

import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from mopd.base.errors import InputError, blaming
from mopd.base.locations import BUILT_IN, shown
from mopd.config import DomainConfig, RunConfig
from mopd.config.division import Division
from mopd.data import files, parquet, table, text
from mopd.data.holdout import divide, hold_out
from mopd.data.marks import prompt_hashes
from mopd.data.row import Messages, Row
from mopd.data.rows import Rows
from mopd.data.selection import Selection
from mopd.data.shaping import Shaper
from mopd.tasks import puzzle_sets
from mopd.tasks.tools import load_tools

__all__ = ["Messages", "Row", "domain_rows", "read_rows"]

TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
COLUMNAR = {".parquet": parquet.pages, ".pq": parquet.pages}
COLUMNAR |= dict.fromkeys([".arrow", ".feather", ".ipc"], parquet.arrow_pages)
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def domain_rows(config: RunConfig, name: str, split: str = "train") -> Sequence[Row]:
    """Until the run's rows are divided, `holdout` looks at this domain alone."""
    domain = config.domains[name]
    stored = "train" if split == "eval" and domain.holdout else split
    rows, division = stored_rows(name, domain, stored), config.divisions.get(name)
    if stored != "train":
        return rows
    if division is None:
        division = Division(
            hold_out(prompt_hashes(rows, domain.holdout_seed), domain.holdout) if domain.holdout else ()
        )
    return divide(rows, division)[split == "eval"]


def stored_rows(name: str, domain: DomainConfig, split: str) -> Sequence[Row]:
    """The rows of a split's files that pass the domain's filter, before any are held out."""
    load_tools(name, domain.tools)
    paths = domain.fields.model_dump(exclude_none=True)
    # A held-out file often has one domain's rows only, so it may lack the filter's fields.
    selection = Selection(domain.filter, optional=split != "train")
    with blaming(f"domains.{name}.{split}"):
        return read_rows(getattr(domain, split), selection, paths, split, Shaper(paths, domain))


def read_rows(
    source: files.Source,
    selection: Selection | None = None,
    paths: Mapping[str, str] | None = None,
    split: str = "train",
    shaper: Shaper | None = None,
) -> Sequence[Row]:
    """The rows of files, folders, globs, URLs, data sets and built-in sets such as `puzzles:countdown4-dev`."""
    selection, shaper = selection or Selection({}), shaper or Shaper(paths or {})
    rows, named = Rows(paths or {}, shaper), ", ".join(map(shown, files.listed(source)))
    for location in files.expand(source, split):
        _add(rows, location, selection, shaper)
        if selection.does_not_apply():
            _add(rows, location, Selection({}), shaper)
    if not rows:
        raise InputError(f"{named}: {selection.explain() or 'the file has no rows'}")
    shaper.check_fields(named, rows.as_stored())
    return rows


def with_updates(config: RunConfig, rows: Mapping[str, int] | None = None) -> RunConfig:
    """Converts `training.epochs` to `training.updates`. `rows` has the length of each domain's epoch."""
    if not config.training.epochs:
        return config
    updates = 1
    for name, domain in config.trained_domains.items():
        count = rows[name] if rows else len(domain_rows(config, name))
        prompts = domain.samples_per_update // config.group_size
        updates = max(updates, math.ceil(Fraction(str(config.training.epochs)) * count / prompts))
    return config.model_copy(
        update={"training": config.training.model_copy(update={"updates": updates, "epochs": None})}
    )


def _add(rows: Rows, location: str, selection: Selection, shaper: Shaper) -> None:
    name, suffix = shown(location), files.suffix(location)
    if location.startswith(BUILT_IN):
        made = enumerate(puzzle_sets.rows(location.removeprefix(BUILT_IN)), 1)
        lines = ((f"row {number}", json.dumps(row).encode()) for number, row in made)
        rows.add(name, text.pages(name, lines, selection), text.read_page)
        return
    if suffix in SPREADSHEETS:
        raise InputError(f'{name} is a spreadsheet; save it as "CSV UTF-8"')
    with files.local_copy(location) as path:
        files.verify(location, path)
        if suffix in COLUMNAR:
            rows.add(name, COLUMNAR[suffix](path, selection, name), parquet.read_page)
            return
        with files.open_bytes(location, path) as stream:
            if suffix in TABLES:
                rows.add(name, table.pages(name, stream, TABLES[suffix], selection, shaper), table.read_page)
            else:
                records = text.records(name, stream, by_line=suffix != ".json")
                rows.add(name, text.pages(name, records, selection), text.read_page)
