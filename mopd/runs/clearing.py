"""Removes what a run needs only while it trains. Any file of the user's among it stays."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from mopd.base.ownership import remove_sealed
from mopd.base.run_folder import RunFolder

VERSION = r"\d{4,}-\d{6,}"
LEASE = "[0-9a-f]" * 32


def remove_version(path: Path) -> None:
    with suppress(OSError):  # It may be gone, or a network volume may keep a file that a replica has open.
        remove_sealed(path, also=["adapter_config.json"])


def remove_versions(folder: RunFolder) -> None:
    for path in list(folder.weights.glob("*")):
        if re.fullmatch(VERSION, path.name):
            remove_version(path)
        elif re.fullmatch(rf"\.{VERSION}\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)
    _remove_if_empty(folder.weights)


def remove_payloads(folder: RunFolder, through_update: int | None = None) -> None:
    """Removes the samples' arrays up to and including those of an update, or else all of them."""
    for update in [path for path in folder.payloads.glob("*") if path.name.isdecimal()]:
        if through_update is None or int(update.name) <= through_update:
            with suppress(OSError):
                for path in list(update.glob(LEASE)):
                    path.unlink(missing_ok=True)
            _remove_if_empty(update)
    if through_update is None:
        _remove_if_empty(folder.payloads)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
