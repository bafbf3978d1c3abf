"""Finds a run's data, models and code after they have moved together with the run."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.locations import split_task
from mopd.base.run_folder import RunFolder, find_model, read_if_whole, sha256
from mopd.config.config_file import Tree, is_code, path_keys
from mopd.runs.provenance import describe_folder


def relocate(tree: Tree, manifest: Mapping[str, Any], root: Path) -> None:
    """Changes the paths in a copy of the manifest's config to where their files are, now that the run is in `root`."""
    for name, owner, key in path_keys(tree):
        parts = split_task(owner[key]) if is_code(name) else None
        path = parts[0] if parts else owner[key]
        if name == "output" or len(places := _places(path, manifest, root)) == 1:
            continue
        if len(present := [place for place in places if any(iglob(place)) or Path(place).exists()]) > 1:  # noqa: PTH207
            present = [place for place in present if _is_recorded(name, place, manifest)]
        if present:
            owner[key] = f"{present[0]}:{parts[1]}" if parts else present[0]


def find_base(base: str, run: Path) -> str:
    """The model that an adapter of this run was trained on. `base` is the name that the adapter has for it."""
    if not Path(base).is_absolute():
        return base
    if re.search(r"/start/(merge|checkpoint)-[0-9a-f]{12}$", base):  # The run made it.
        for path in (RunFolder(run).start / Path(base).name, Path(base)):
            if path.is_dir():
                return str(path.resolve())
        raise InputError(
            f"the adapter was trained on {base}, which is gone; `mopd run` with the run's config writes it again"
        )
    manifest = read_if_whole(RunFolder(run).manifest)
    known = manifest.get("models", {}).get("student.model", {})
    if "sha256" not in known or not manifest["config"]["student"].get("lora"):
        return base
    places = [place for name in (known["name"], base) for place in _places(name, manifest, run.resolve())]
    if not (present := [place for place in dict.fromkeys(places) if Path(place).is_dir()]):
        fault = f"{known['name']}, which is gone"
    elif same := next((place for place in present if _is_recorded("student.model", place, manifest)), None):
        return find_model(same)
    else:
        fault = f"{present[0]}, which has other files now"
    raise InputError(
        f"the adapter of the run in {run} was trained on {fault}; put that model back, "
        "or repeat `mopd run` with student.model set to a copy of it"
    )


def _places(path: str, manifest: Mapping[str, Any], root: Path) -> list[str]:
    """Where a path may be now: where it was, and at the same place relative to the run."""
    if not Path(path).is_absolute():  # It is a Hub id, a URL or a module.
        return [path]
    moved = os.path.normpath(root / os.path.relpath(path, manifest["config"].get("output", root)))
    return list(dict.fromkeys([path, moved]))


def _is_recorded(key: str, path: str, manifest: Mapping[str, Any]) -> bool:
    """Whether the path holds what the run had under this key."""
    with suppress(InputError, OSError):
        if known := manifest.get("models", {}).get(key):
            return bool(describe_folder(key, path, known)["sha256"] == known.get("sha256"))
        return sha256(Path(path)) in [*manifest["data"].values(), *manifest.get("user_code", {}).values()]
    return False
