"""Finds the files that a run's config names, after they have moved together with the run."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import Any

from mopd.base.locations import split_task
from mopd.base.run_folder import sha256
from mopd.config.config_file import Tree, is_code, path_keys

Manifest = Mapping[str, Any]


def relocate(tree: Tree, manifest: Manifest, root: Path, is_recorded: Callable[[str, str, Manifest], bool]) -> None:
    """Changes the paths in a copy of the manifest's config to where their files are, now that the run is in `root`.

    `is_recorded` takes a key and a path, and decides between two places that both exist.
    """
    for name, owner, key in path_keys(tree):
        parts = split_task(owner[key]) if is_code(name) else None
        path = parts[0] if parts else owner[key]
        if name == "output" or len(both := places(path, manifest, root)) == 1:
            continue
        if len(present := [place for place in both if any(iglob(place)) or Path(place).exists()]) > 1:  # noqa: PTH207
            present = [place for place in present if is_recorded(name, place, manifest)]
        if present:
            owner[key] = f"{present[0]}:{parts[1]}" if parts else present[0]


def places(path: str, manifest: Manifest, root: Path) -> list[str]:
    """Where a path may be now: where it was, and at the same place relative to the run."""
    if not Path(path).is_absolute():  # It is a Hub id, a URL or a module.
        return [path]
    moved = os.path.normpath(root / os.path.relpath(path, manifest["config"].get("output", root)))
    return list(dict.fromkeys([path, moved]))


def is_recorded_file(_key: str, path: str, manifest: Manifest) -> bool:
    """Whether the run had this file among its data or its code."""
    with suppress(OSError):
        return sha256(Path(path)) in [*manifest["data"].values(), *manifest.get("user_code", {}).values()]
    return False
