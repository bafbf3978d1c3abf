"""`mopd verify`: whether a run's data and export are still what its manifest says."""

from collections.abc import Sequence
from pathlib import Path

from mopd.base.errors import InputError
from mopd.base.locations import shown
from mopd.base.ownership import KEPT
from mopd.data import image_digests
from mopd.data.files import digest, listed
from mopd.runs.manifest import read_run
from mopd.runs.provenance import describe_files


def verify(root: Path, overrides: Sequence[str] = ()) -> list[str]:
    """Returns what matched. Raises InputError, naming all that did not. Overrides say where data has moved to."""
    manifest, config = read_run(root, overrides)
    matched, faults = [], []
    for key, expected in manifest["data"].items():
        _, name, split = key.split(".")
        source = getattr(config.domains.get(name), split, None) or ()
        try:
            if digest(source, split) != expected:
                faults.append(f"{key}: {', '.join(map(shown, listed(source)))} differs from the data that the run read")
            elif (images := manifest.get("images", {}).get(key)) and image_digests(config.domains, [key])[
                key
            ] != images:
                faults.append(f"{key}: its images differ from those that the run read")
            else:
                matched.append(key)
        except InputError as error:
            faults.append(f"{key}: {error}; if it has moved, add {key}=PATH")
    if not manifest.get("export"):
        faults.append("the run has exported no model; `mopd run` finishes it")
    for folder, expected_files in manifest.get("export", {}).items():
        found = describe_files(root / folder) if (root / folder).is_dir() else {}
        for file in sorted(name for name in expected_files.keys() | found.keys() if not name.endswith(KEPT)):
            if file not in found or file not in expected_files:
                faults.append(f"{folder}/{file} " + ("is not the run's" if file in found else "is missing"))
            elif found[file]["sha256"] != expected_files[file]:
                faults.append(f"{folder}/{file} has changed")
            else:
                matched.append(f"{folder}/{file}")
    if faults:
        raise InputError(f"{root} does not match its manifest:" + "".join(f"\n  {fault}" for fault in faults))
    return matched
