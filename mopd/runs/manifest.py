"""`manifest.json`: what a run was started with."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.locations import shown
from mopd.base.run_folder import RunFolder, read_document, read_if_whole, write_document
from mopd.base.secrecy import HIDDEN, redact
from mopd.config import DatasetConfig, DomainConfig, RunConfig
from mopd.config.choices import Choices
from mopd.config.config_file import build_config
from mopd.config.engines import drop_unnamed_key
from mopd.config.moved import relocate
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.data import hub_sets, image_digests
from mopd.data.files import digest
from mopd.runs.code import code_changes, describe_user_code, without_place
from mopd.runs.decisions import kept_choices, read_pins
from mopd.runs.provenance import describe_local_models, describe_models, describe_software
from mopd.runs.relocation import is_recorded

# The entries that a resumed run keeps.
KEPT = (
    "started",
    "export",
    "export_dtype",
    "export_update",
    "merge",
    "choices",
    "rows",
    "images",
    "scoring",
    "baseline",
    "setbacks",
    "fast_paths",
    "served_models",
    "quantized",
)

SECRET = r"[\w-]*(?:key|token|secret|password)"


def describe_run(config: RunConfig, mirrored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The settings and the digests that determine whether two runs are the same run.

    `mirrored` is the manifest in the run's mirror, whose choices count where the output folder has none.
    """
    before = read_if_whole(RunFolder(config.output).manifest)
    choices = Choices({**kept_choices(config, mirrored or {}).settings, **kept_choices(config).settings})
    config = resolve(config, choices=choices)
    with_images = {**(mirrored or {}).get("images", {}), **before.get("images", {})}
    return {
        "config": public_settings(config),
        "images": image_digests(read_pins(config.output).pin_domains(config.domains), with_images),
        "data": pinned_digests(config.output, config.domains, "train", "eval"),
        "models": describe_local_models(config.models, before.get("models", {})),
        "user_code": describe_user_code(config.named_code),
        "scoring": before.get("scoring", 0),
    }


def write_manifest(config: RunConfig, hardware: dict[str, Any] | None = None, updates: int | None = None) -> None:
    """Writes the manifest of a run that `identity.decide` has let go on. `updates` is what its epochs come to.

    Only the trainer passes `hardware`, and only then are the models inspected.
    """
    folder, config = RunFolder(config.output), resolve(config, choices=kept_choices(config))
    before = read_document(folder.manifest) if folder.manifest.exists() else {}
    models = describe_models(config.models, before.get("models", {})) if hardware else {}
    setting: dict[str, Any] = {**describe_software(code := config.named_code), "hardware": hardware}
    earlier = []
    kept: dict[str, Any] = {"started": datetime.now(UTC).isoformat(timespec="seconds")}
    if folder.has_begun():
        saved = folder.saved_updates() or [0]
        kept |= {key: before[key] for key in KEPT if key in before}
        if before and code_changes(
            stored_config(before).named_code, before.get("user_code", {}), code, setting["user_code"]
        ):
            kept["scoring"] = before.get("scoring", 0) + 1
            reopen(folder)
        kept |= {"checkpointed": True} if folder.saved_updates() else {}
        if "export" in before:  # Earlier releases left this to the config, which is about to be replaced.
            kept.setdefault("export_dtype", before["config"]["training"]["export_dtype"])
        earlier = before.get("earlier", [])
        if (last := {key: before.get(key) for key in setting}) != setting:
            earlier.append({"through_update": saved[-1], **last})
    datasets = describe_datasets(config.domains, before.get("datasets", {})) if hardware else before.get("datasets", {})
    config = resolve(config, Plan(models, datasets, updates=updates), config.choices)
    run = {"config": public_settings(config), "data": data_digests(config.domains, "train", "eval", "test")}
    folder.root.mkdir(parents=True, exist_ok=True)
    sources = {"models": models, "datasets": datasets, "inode": folder.root.stat().st_ino}
    write_document(folder.manifest, {**run, **sources, **setting, "earlier": earlier, **kept})


def reopen(folder: RunFolder) -> None:
    """Marks a finished run as under way, so that it is scored again and nothing takes its old scores for final."""
    if (summary := folder.read_summary()).get("status") == "completed":
        write_document(folder.summary, {**summary, "status": "running"})


def record_fast_paths(folder: RunFolder, verdicts: Mapping[str, str]) -> None:
    """`verdicts` is by `<role>/<fast path>`."""
    by_role: dict[str, dict[str, str]] = {}
    for key, verdict in sorted(verdicts.items()):
        role, _, name = key.rpartition("/")
        by_role.setdefault(role, {})[name] = verdict
    add_to_manifest(folder, fast_paths=by_role)


def record_checkpoint(folder: RunFolder) -> None:
    """Notes that the run has had a checkpoint, so that losing them all does not silently restart it from update 0."""
    if folder.manifest.exists() and not read_document(folder.manifest).get("checkpointed"):
        add_to_manifest(folder, checkpointed=True)


def add_to_manifest(folder: RunFolder, **entries: Any) -> None:
    write_document(folder.manifest, {**read_document(folder.manifest), **entries})


def record_test_data(config: RunConfig) -> None:
    """Updates the manifest's test data. Training never reads the test split, so it may change after the run."""
    path, settings = RunFolder(config.output).manifest, public_settings(config)
    manifest = read_document(path)
    data = {key: value for key, value in manifest["data"].items() if not key.endswith(".test")}
    if (data := data | pinned_digests(config.output, config.domains, "test")) != manifest["data"]:
        for name, domain in settings["domains"].items():
            manifest["config"]["domains"][name]["test"] = domain["test"]
        write_document(path, {**manifest, "data": data})


def read_run(root: Path, overrides: Sequence[str] = ()) -> tuple[dict[str, Any], RunConfig]:
    """A run's manifest, and the config in it. The folder may have moved, together with what the run read."""
    if not (path := RunFolder(root).manifest).exists():
        raise InputError(f"{root} is not a run's folder: it has no {path.name}")
    manifest = read_document(path)
    if not all(isinstance(manifest.get(key), dict) for key in ("config", "data")):
        raise InputError(f"{root} is not a run's folder: its {path.name} has no `config` and `data`")
    relocate(tree := _stored_settings(manifest), manifest, root := root.resolve(), is_recorded)
    return manifest, build_config({**tree, "output": str(root)}, overrides, str(path), root, is_stored=True)


def stored_config(manifest: Mapping[str, Any]) -> RunConfig:
    """The config in a manifest, with defaults for keys that were added since. Raises ValueError if it has none."""
    if not isinstance(manifest.get("config"), dict):
        raise ValueError("the manifest has no config")
    return RunConfig.model_validate(_stored_settings(manifest))


def _stored_settings(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier releases stored no strategy for a run whose settings mopd did not choose."""
    # In a manifest that mopd did not write, a URL could name a variable, whose value would then be sent there.
    tree = {**_public(manifest["config"]), "strategy": manifest["config"].get("strategy") or "manual"}
    for engine in (teacher.get("engine", {}) for teacher in tree.get("teachers", {}).values()):
        drop_unnamed_key(engine)
    return tree


def check_training_rows(output: Path, domains: Mapping[str, DomainConfig]) -> None:
    """A lease names a row by its number, so a replica that starts late must read the rows that the run began with."""
    if (path := RunFolder(output).manifest).exists():
        known = read_document(path)["data"]
        for key, found in data_digests(domains, "train").items():
            if known.get(key) != found:
                raise InputError(f"{key} has other rows than when the run started; put them back, or start a new run")


def public_settings(config: RunConfig) -> dict[str, Any]:
    """The config without its secrets."""
    settings = dict(_public(config.model_dump(mode="json", exclude={"buffer": {"redis_url"}})))
    settings["strategy"] = "auto" if config.is_auto else "manual"
    if config.chooses_objective:  # With its defaults filled in, it would be read back as the user's choice.
        settings["objective"] = config.objective.model_dump(mode="json", exclude_unset=True, exclude={"type"})
    if "options" in settings["objective"]:
        settings["objective"]["options"] = _public_options(settings["objective"]["options"])
    return settings


def _public_options(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public_options(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_public_options(item, key) for item in value]
    return HIDDEN if isinstance(value, str) and re.fullmatch(f"{SECRET}s?", key, re.IGNORECASE) else value


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in (_public_arguments(value) if key in ("flags", "command", "mcp") else value)]
    return shown(value) if isinstance(value, str) and not key.endswith(("_template", "_prompt")) else value


def _public_arguments(arguments: list[Any]) -> Iterator[Any]:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(f"-{SECRET}", str(before), re.IGNORECASE):
            yield HIDDEN
        elif isinstance(argument, str):
            # The secret may be within one argument: after =, in a shell's command, or in JSON.
            yield re.sub(rf"""({SECRET}["']?[=: ]\s*)\S+""", rf"\1{HIDDEN}", redact(argument), flags=re.IGNORECASE)
        else:
            yield argument


def meaning(config: RunConfig) -> dict[str, Any]:
    tree = public_settings(config)
    for name, domain in config.domains.items():
        for split in ("train", "eval", "test"):
            if isinstance(source := getattr(domain, split), DatasetConfig):
                tree["domains"][name][split] = str(source)
    settings = dict(flatten(tree))
    if loss := settings.get("objective.loss"):
        settings["objective.loss"] = without_place(loss)
    for name, domain in config.domains.items():
        settings[f"domains.{name}.task"] = domain.task and without_place(domain.task)
        settings[f"domains.{name}.tools"] = list(map(without_place, domain.tools))
        for key in ("openenv", "api_key_env"):
            settings.pop(f"domains.{name}.task.{key}", None)
    return settings


def describe_datasets(domains: Mapping[str, DomainConfig], before: Mapping[str, Any]) -> dict[str, Any]:
    """Finds the commit of each Hub data set. `before` is this function's result from the run's previous start."""
    found, pinned = {}, Plan(datasets=before).pin_domains(domains)
    for name, split in product(domains, ("train", "eval", "test")):
        if not hub_sets.is_on_hub(source := getattr(domains[name], split)):
            continue
        key = f"domains.{name}.{split}"
        if key in before and getattr(pinned[name], split).revision == before[key]["revision"]:
            found[key] = before[key]
        else:
            commit = hub_sets.commit(source.dataset, source.revision)
            found[key] = {"name": source.dataset, "requested": source.revision, "revision": commit}
    return found


def data_digests(domains: Mapping[str, DomainConfig], *splits: str) -> dict[str, str]:
    digested = cache(digest)  # Domains may share a file.
    return {
        f"domains.{name}.{split}": digested(source, split)
        for name, domain in domains.items()
        for split in splits
        if (source := getattr(domain, split))
    }


def pinned_digests(output: Path, domains: Mapping[str, DomainConfig], *splits: str) -> dict[str, str]:
    """With each Hub data set at the commit that the run in `output` began with."""
    return data_digests(read_pins(output).pin_domains(domains), *splits)


def flatten(tree: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
