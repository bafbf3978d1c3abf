"""Reads back the settings that mopd chose when a run began."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.config.choices import with_choices


def settled(config: RunConfig, manifest: Mapping[str, Any] | None = None) -> RunConfig:
    """Returns the config with the settings that mopd chose when the run began.

    Unless a manifest is passed, they count only once the run has a checkpoint. Until then the config may still change,
    and each start chooses afresh.
    """
    folder = RunFolder(config.output)
    with suppress(InputError):  # A damaged manifest, or a config that has changed, is reported by the checks.
        if manifest is None:
            manifest = read_document(folder.manifest) if folder.has_begun() else {}
        return with_choices(config, manifest.get("choices", {}).get("settings", {}))
    return config


def is_from_before_plans(manifest: Mapping[str, Any]) -> bool:
    """Whether a release that had other defaults wrote this manifest. Such a release did not record `rows`."""
    return "config" in manifest and "rows" not in manifest
