"""Finds a run's models after they have moved together with the run."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, find_model, read_if_whole
from mopd.config.moved import is_recorded_file, places
from mopd.runs.provenance import describe_folder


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
    tried = [place for name in (known["name"], base) for place in places(name, manifest, run.resolve())]
    if not (present := [place for place in dict.fromkeys(tried) if Path(place).is_dir()]):
        fault = f"{known['name']}, which is gone"
    elif same := next((place for place in present if is_recorded("student.model", place, manifest)), None):
        return find_model(same)
    else:
        fault = f"{present[0]}, which has other files now"
    raise InputError(
        f"the adapter of the run in {run} was trained on {fault}; put that model back, "
        "or repeat `mopd run` with student.model set to a copy of it"
    )


def is_recorded(key: str, path: str, manifest: Mapping[str, Any]) -> bool:
    """Whether the path holds what the run had under this key."""
    with suppress(InputError, OSError):
        if known := manifest.get("models", {}).get(key):
            return bool(describe_folder(key, path, known)["sha256"] == known.get("sha256"))
        return is_recorded_file(key, path, manifest)
    return False
