"""`manifest.json`: what a run was started with, and whether a config is still that run."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.locations import shown, split_task
from mopd.base.logs import redact
from mopd.base.run_folder import RunFolder, digest_files, read_document, write_document
from mopd.config import DatasetConfig, RunConfig
from mopd.config.config_file import build_config
from mopd.data import with_updates
from mopd.data.files import digest
from mopd.data.pins import describe_datasets, pin_datasets
from mopd.runs.decisions import settled
from mopd.runs.provenance import describe_files, describe_models, describe_software, pin, refuse_changes

# Settings that may differ when a run is resumed: they change how it runs, not what it learns or how that is measured.
MAY_CHANGE = (
    "output",
    "mirror",
    "restarts",
    "on_change",
    "buffer.*",
    "timeouts.*",
    "tracking.*",
    "*.address",
    "rollout.replicas",
    "rollout.weights",
    "rollout.full_weights_every",
    "*.gpus",
    "rollout.max_leases",
    "rollout.engine.*",
    "teachers.*.attempts",
    "teachers.*.replicas",
    "teachers.*.engine.*",
    "training.updates",
    "training.epochs",
    "sampling.overlong",
    "grading.*",
    "domains.*.try_task",
    "domains.*.grade_training",
    "domains.*.ignore_columns",  # Earlier releases ignored these, and a run that they began may go on so.
    "training.ranks",
    "training.shard_ranks",
    "training.sequence_ranks",
    "training.device",
    "training.memory_share",
    "training.activation_checkpointing",
    "training.offload_optimizer",
    "training.pack",
    "training.export_dtype",
    "training.micro_batch_tokens",
    "training.eval_every",
    "training.checkpoint_every",
    "training.keep_checkpoints",
    # Data is compared by content, so that files may move.
    "domains.*.train",
    "domains.*.eval",
    "domains.*.test",
)

# The entries that a resumed run keeps.
KEPT = (
    "started",
    "export",
    "export_dtype",
    "merge",
    "choices",
    "rows",
    "scoring",
    "baseline",
    "setbacks",
    "fast_paths",
)

SECRET = r"[\w-]*(?:key|token|secret|password)"
HIDDEN = "<redacted>"


def describe_run(config: RunConfig) -> dict[str, Any]:
    """The settings and data digests that determine whether two runs are the same run."""
    return {"config": public_settings(settled(config)), "data": data_digests(pinned(config), "train", "eval")}


def write_manifest(config: RunConfig, hardware: dict[str, Any] | None = None) -> None:
    """Writes the manifest. Only the trainer passes `hardware`, and only then are the models inspected."""
    folder, config = RunFolder(config.output), settled(config)
    before = read_document(folder.manifest) if folder.manifest.exists() else {}
    models = describe_models(config, before.get("models", {})) if hardware else {}
    setting, earlier = {**describe_software(config), "hardware": hardware}, []
    kept: dict[str, Any] = {"started": datetime.now(UTC).isoformat(timespec="seconds")}
    if folder.has_begun():
        saved = folder.saved_updates() or [0]
        refuse_changes(before.get("models", {}), models)
        kept |= {key: before[key] for key in KEPT if key in before}
        kept |= {"checkpointed": True} if folder.saved_updates() else {}
        if "export" in before:  # Earlier releases left this to the config, which is about to be replaced.
            kept.setdefault("export_dtype", before["config"]["training"]["export_dtype"])
        earlier = before.get("earlier", [])
        if (last := {key: before.get(key) for key in setting}) != setting:
            earlier.append({"through_update": saved[-1], **last})
    datasets = describe_datasets(config, before.get("datasets", {})) if hardware else before.get("datasets", {})
    config = pin_datasets(pin(config, models), datasets)
    run = {"config": public_settings(config), "data": data_digests(config, "train", "eval", "test")}
    sources = {"models": models, "datasets": datasets}
    write_document(folder.manifest, {**run, **sources, **setting, "earlier": earlier, **kept})


def record_merge(folder: RunFolder, merge: dict[str, Any]) -> None:
    add_to_manifest(folder, merge=merge)


def record_fast_paths(folder: RunFolder, verdicts: Mapping[str, str]) -> None:
    """`verdicts` is by `<role>/<fast path>`."""
    by_role: dict[str, dict[str, str]] = {}
    for key, verdict in sorted(verdicts.items()):
        role, _, name = key.rpartition("/")
        by_role.setdefault(role, {})[name] = verdict
    add_to_manifest(folder, fast_paths=by_role)


def record_export(
    folder: RunFolder, written: Mapping[str, Collection[str]] | None = None, dtype: str | None = None
) -> None:
    """`written` names the files in `model` and `adapter` that are the run's. Without it, all are."""
    export = {
        path.name: digest_files(path, (written or {}).get(path.name) or describe_files(path))
        for path in (folder.model, folder.adapter)
        if path.is_dir() and (not written or path.name in written)
    }
    add_to_manifest(folder, export=export, **({"export_dtype": dtype} if dtype else {}))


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
    if (data := data | data_digests(pinned(config), "test")) != manifest["data"]:
        for name, domain in settings["domains"].items():
            manifest["config"]["domains"][name]["test"] = domain["test"]
        write_document(path, {**manifest, "data": data})


def counted(config: RunConfig) -> RunConfig:
    """Returns the config with `training.epochs` converted to updates, using the data that the run began with."""
    return config.model_copy(update={"training": with_updates(pinned(config)).training})


def pinned(config: RunConfig) -> RunConfig:
    """Returns the config with its Hub models and data sets pinned to the commits that the run began with."""
    with suppress(InputError):  # There is none yet, or it is damaged, which the checks report.
        manifest = read_document(RunFolder(config.output).manifest)
        return pin_datasets(pin(config, manifest.get("models", {})), manifest.get("datasets", {}))
    return config


def read_run(root: Path, overrides: Sequence[str] = ()) -> tuple[dict[str, Any], RunConfig]:
    """A run's manifest, and the config in it. The folder may have moved."""
    if not (path := RunFolder(root).manifest).exists():
        raise InputError(f"{root} is not a run's folder: it has no {path.name}")
    manifest = read_document(path)
    if not all(isinstance(manifest.get(key), dict) for key in ("config", "data")):
        raise InputError(f"{root} is not a run's folder: its {path.name} has no `config` and `data`")
    tree = {**copy.deepcopy(manifest["config"]), "output": str(root.resolve())}
    return manifest, build_config(tree, overrides, str(path), root.resolve())


def differences(config: RunConfig) -> list[str]:
    """How the config's meaning differs from that of the run in its output folder."""
    path = RunFolder(config.output).manifest
    try:
        return compare_runs(read_document(path), describe_run(config))
    except ValueError as error:
        raise InputError(f"output: {path} is not a run's; choose another folder") from error


def check_training_rows(config: RunConfig) -> None:
    """A lease names a row by its number, so a replica that starts late must read the rows that the run began with."""
    if (path := RunFolder(config.output).manifest).exists():
        known = read_document(path)["data"]
        for key, found in data_digests(config, "train").items():
            if known.get(key) != found:
                raise InputError(f"{key} has other rows than when the run started; put them back, or start a new run")


def compare_runs(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How two manifests differ in meaning. Raises ValueError if one is not a run's."""
    # Validating an old config gives defaults to keys that were added since.
    configs = (RunConfig.model_validate(manifest.get("config")) for manifest in (before, now))
    old, new = (meaning(pin(config, before.get("models", {}))) for config in configs)
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    found = [
        f"{key} was {old.get(key)} and is {new.get(key)}"
        for key in changed
        if not _may_change(key, old.get(key), new.get(key))
        # A different objective has different keys, so report only the change of type.
        and (key == "objective.type" or not key.startswith("objective.") or "objective.type" not in changed)
    ]
    old, new = before.get("data", {}), now.get("data", {})
    read = (key for key in {**old, **new} if not key.endswith(".test"))  # A run never reads its test split.
    return found + [f"{key} has other rows" for key in read if old.get(key) != new.get(key)]


def _may_change(key: str, old: object, new: object) -> bool:
    if fnmatchcase(key, "teachers.*.engine.served_model") and old and new:  # Another name is another teacher.
        return False
    return any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE)


def public_settings(config: RunConfig) -> dict[str, Any]:
    """The config without its secrets."""
    settings = dict(_public(config.model_dump(mode="json", exclude={"buffer": {"redis_url"}})))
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
        return [_public(item) for item in (_public_arguments(value) if key in ("flags", "command") else value)]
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
    for key in ("objective.loss", *(f"domains.{name}.task" for name in config.domains)):
        if settings.get(key):
            settings[key] = _without_folder(settings[key])
    for name, domain in config.domains.items():
        settings[f"domains.{name}.tools"] = list(map(_without_folder, domain.tools))
    return settings


def _without_folder(code: str) -> str:
    """The user's files may move."""
    return f"{Path(parts[0]).name}:{parts[1]}" if (parts := split_task(code)) else code


def data_digests(config: RunConfig, *splits: str) -> dict[str, str]:
    return {
        f"domains.{name}.{split}": digest(source, split)
        for name, domain in config.domains.items()
        for split in splits
        if (source := getattr(domain, split))
    }


def flatten(tree: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
