"""Reads back the settings that mopd chose when a run began."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.config.choices import with_choices
from mopd.config.division import Division

ROWS = "rows"  # among the settings that the replicas get


def settled(config: RunConfig, manifest: Mapping[str, Any] | None = None) -> RunConfig:
    """Returns the config with the settings that mopd chose when the run began.

    Unless a manifest is passed, they count only once the run has begun. Until then the config may still change,
    and each start chooses afresh.
    """
    folder = RunFolder(config.output)
    with suppress(InputError):  # A damaged manifest, or a config that has changed, is reported by the checks.
        if manifest is None:
            manifest = read_document(folder.manifest) if folder.has_begun() else {}
        return with_choices(config, stored_settings(manifest))
    return config


def stored_settings(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A run keeps its strategy as it keeps its choices. A manifest that names none is of a manual run."""
    strategy = {"strategy": manifest["config"].get("strategy") or "manual"} if "config" in manifest else {}
    return strategy | dict(manifest.get("choices", {}).get("settings", {}))


def stored_divisions(manifest: Mapping[str, Any]) -> dict[str, Division]:
    return {name: Division(**record) for name, record in manifest.get("rows", {}).get("domains", {}).items()}


def name_rows(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Divisions are too long to send to the replicas, which get this name for them and read them from the manifest."""
    divisions = stored_divisions(manifest)
    if not any(division.held_out or division.left_out for division in divisions.values()):
        return {}
    return {ROWS: hashlib.sha256(json.dumps(manifest["rows"], sort_keys=True).encode()).hexdigest()}


def is_from_before_plans(manifest: Mapping[str, Any]) -> bool:
    """Whether a release that had other defaults wrote this manifest. Such a release did not record `rows`."""
    return "config" in manifest and "rows" not in manifest
