"""Reads a run's plan and its choices back from its manifest."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document, read_if_whole
from mopd.config import RunConfig
from mopd.config.choices import Choices
from mopd.config.division import Division
from mopd.config.plan import Plan
from mopd.config.resolved import resolve


def stored_plan(manifest: Mapping[str, Any]) -> Plan:
    divisions = {name: Division(**record) for name, record in manifest.get("rows", {}).get("domains", {}).items()}
    return Plan(manifest.get("models", {}), manifest.get("datasets", {}), divisions, images=manifest.get("images", {}))


def stored_choices(manifest: Mapping[str, Any]) -> Choices:
    """A run keeps its strategy as it keeps its choices. A manifest that names none is of a manual run."""
    strategy = {"strategy": manifest["config"].get("strategy") or "manual"} if "config" in manifest else {}
    record = manifest.get("choices", {})
    settings = strategy | dict(record.get("settings", {}))
    return Choices(settings, record.get("reasons", ()), record.get("fixes", ()), manifest.get("baseline"))


def begun_manifest(output: Path) -> dict[str, Any]:
    """It is empty until the run has begun. Until then the config may still change, and each start decides afresh."""
    return read_if_whole(folder.manifest) if (folder := RunFolder(output)).has_begun() else {}


def read_pins(output: Path) -> Plan:
    """The plan that has only the commits of the run's Hub models and data sets."""
    with suppress(InputError):  # The manifest may be still to come, damaged, or out of a teacher's reach.
        manifest = read_document(RunFolder(output).manifest)
        return Plan(manifest.get("models", {}), manifest.get("datasets", {}))
    return Plan()


def kept_choices(config: RunConfig, manifest: Mapping[str, Any] | None = None) -> Choices:
    """What mopd chose when the run began, or what `manifest` has, if that still fits the config."""
    with suppress(InputError):  # A damaged manifest, or a config that has changed, is reported by the checks.
        manifest = begun_manifest(config.output) if manifest is None else manifest
        return resolve(config, choices=stored_choices(manifest)).choices
    return Choices()


def is_from_before_plans(manifest: Mapping[str, Any]) -> bool:
    """Whether a release that had other defaults wrote this manifest. Such a release did not record `rows`."""
    return "config" in manifest and "rows" not in manifest
