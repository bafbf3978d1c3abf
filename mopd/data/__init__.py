"""Reads prompts and SFT conversations from files, folders and Hub data sets, here or at a URL."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mopd.base.errors import InputError, blaming
from mopd.config import DomainConfig
from mopd.config.division import Division
from mopd.data import files
from mopd.data.holdout import divide, hold_out
from mopd.data.image_sources import find, locate
from mopd.data.images import Image
from mopd.data.marks import digest_images, prompt_hashes
from mopd.data.reading import Reader, fill
from mopd.data.row import Messages, Row
from mopd.data.rows import Rows
from mopd.data.selection import Selection
from mopd.data.shaping import Shaper
from mopd.servers.tools import load_tools

__all__ = ["Messages", "Row"]


def rows_by_domain(
    domains: Mapping[str, DomainConfig], divisions: Mapping[str, Division], split: str = "train"
) -> dict[str, Sequence[Row]]:
    """A file that the domains share is read once. The `holdout` of one that has no division looks at it alone."""
    divided = {name: d for name, d in domains.items() if split == "train" or (split == "eval" and d.holdout)}
    found = dict[str, Sequence[Row]](
        stored_rows({name: d for name, d in domains.items() if name not in divided}, split)
    )
    for name, rows in stored_rows(divided, "train").items():
        size, seed = domains[name].holdout, domains[name].holdout_seed
        if (division := divisions.get(name)) is None:
            division = Division(hold_out(prompt_hashes(rows, seed), size) if size else ())
        found[name] = divide(rows, division)[split == "eval"]
    return {name: found[name] for name in domains}


def image_digests(domains: Mapping[str, DomainConfig], keys: Iterable[str]) -> dict[str, str | None]:
    """For each key such as `domains.a.train` that the domains have, one digest of that split's images."""
    found = {}
    for key in keys:
        _, name, split = key.split(".")
        if getattr(domains.get(name), split, None):
            rows = stored_rows({name: domains[name]}, split)[name]
            with blaming(key):
                found[key] = digest_images(rows.with_images())
    return found


def image_files(domain: DomainConfig, source: files.Source, split: str) -> set[tuple[Path, Path | None]]:
    """The local files of the images in a source. None is fetched.

    Each comes with the folder that a row's path has reached after any `..`, or with None if that path is absolute.
    """
    found = set[tuple[Path, Path | None]]()

    def note(text: str, file: str) -> Image:
        if isinstance(path := locate(text, file), Path):
            find(text, file, fetches=False)  # Only an image is uploaded, whatever file a row names.
            named = Path(os.path.normpath(text.strip().removeprefix("file://")))
            depth = sum(part != ".." for part in named.parts)
            found.add((path, None if named.is_absolute() else path.parents[depth - 1]))
        return Image("", b"")

    reader = Reader(
        Selection(domain.filter, optional=split != "train"), Shaper(domain.model_copy(update={"tools": ()}), note)
    )
    with suppress(InputError):  # The pods' check reports a file that cannot be read.
        fill(source, split, [reader])
    deque(reader.rows.with_images(), maxlen=0)
    return found


def stored_rows(domains: Mapping[str, DomainConfig], split: str) -> dict[str, Rows]:
    """The rows of a split's files that pass each domain's filter, before any are held out."""
    by_source: dict[files.Source, dict[str, Reader]] = defaultdict(dict)
    for name, domain in domains.items():
        load_tools(name, domain.tools)
        # A held-out file often has one domain's rows only, so it may lack the filter's fields.
        selection = Selection(domain.filter, optional=split != "train")
        with blaming(f"domains.{name}.{split}"):
            shaper = Shaper(domain)
        by_source[getattr(domain, split)][name] = Reader(selection, shaper)
    found: dict[str, Rows] = {}
    for source, readers in by_source.items():
        with blaming(f"domains.{next(iter(readers))}.{split}"):
            fill(source, split, list(readers.values()))
        for name, reader in readers.items():
            with blaming(f"domains.{name}.{split}"):
                found[name] = reader.result(source)
    return {name: found[name] for name in domains}
