"""Whether a config is still the run in its output folder, and what `on_change` says to do if it is not."""

import itertools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import DomainConfig, RunConfig
from mopd.config.config_file import path_keys
from mopd.config.models import reference_name
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.data.routing import TEACHER_FIELDS
from mopd.runs.code import code_changes, without_place
from mopd.runs.decisions import is_from_before_plans
from mopd.runs.dividing import count_updates
from mopd.runs.manifest import describe_run, meaning, stored_config
from mopd.runs.provenance import model_changes

# Settings that may differ when a run is resumed: they change how it runs, not what it learns or how that is measured.
MAY_CHANGE = (
    "output",
    "mirror",
    "restarts",
    "on_change",
    "log_level",
    "placement",
    "check_memory",
    "forget",  # The domains that it leaves are compared.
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
    "domains.*.fetch_images",
    "domains.*.grade_training",
    "training.ranks",
    "training.shard_ranks",
    "training.sequence_ranks",
    "training.expert_ranks",
    "training.device",
    "training.dtype",
    "training.memory_share",
    "training.activation_checkpointing",
    "training.offload_optimizer",
    "training.pack",
    "training.export_dtype",
    "training.micro_batch_tokens",
    "training.eval_every",
    "training.overlap_evaluation",
    "training.checkpoint_every",
    "training.keep_checkpoints",
    # Data is compared by content, so that files may move.
    "domains.*.train",
    "domains.*.eval",
    "domains.*.test",
)
# Earlier releases took rows that are now refused until one of these is set, so a run that they began may set them.
CURES = tuple(
    f"domains.*.{key}" for key in ("ignore_columns", "apply_chat_template", *(f"filter.{f}" for f in TEACHER_FIELDS))
)


class ChangedError(InputError):
    """The config cannot go on with the run in its output folder. Trying again cannot help."""


class Decision(NamedTuple):
    """With no changes, the run goes on as it is. With changes and nowhere to move, it goes on with changed code."""

    changes: Sequence[str] = ()
    moves_to: Path | None = None

    @property
    def reasons(self) -> str:
        return "; ".join(self.changes)


def decide(config: RunConfig, unsaved: int = 0) -> Decision:
    """Raises ChangedError unless the config may use its output folder. It writes nothing.

    `unsaved` is the update that a trainer which is still at work will save when it is stopped.
    """
    folder = RunFolder(config.output)
    if not folder.manifest.exists():
        return Decision()
    before = _read_manifest(folder)
    if not (unsaved or folder.has_begun()):
        return Decision()
    others, code = _compare(before, describe_run(config, before))
    changes = [*others, *code]
    if config.on_change == "restart":
        made = max([unsaved, *folder.saved_updates()])
        if not (changes or config.mirror) and made > count_updates(config):  # A mirror would bring it back.
            changes = [f"training.updates is below the {made} that it has made"]
        return Decision(changes, _place_to_move(config) if changes else None)
    if others or (code and config.on_change == "refuse"):
        cures = [f"set on_change=restart to move that run to {next_free_name(folder.root).name} and start again"]
        cures += ["set on_change=continue to go on with the new code and score everything again"] * (not others)
        raise ChangedError(
            f"output: {folder.root} holds another run ({'; '.join(changes)}); "
            f"undo the change, {', '.join(cures)}, or choose another folder"
        )
    return Decision(changes)


def refuse_fewer_updates(root: Path, updates: int, made: int) -> None:
    if made > updates:
        raise ChangedError(
            f"training.updates: the run in {root} has already made {made}; "
            "ask for at least as many, or choose another `output`"
        )


def compare_runs(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What makes `now` another run than `before`. Raises ValueError if one is not a run's manifest.

    Changed code does not, if the run goes on or has gone on with it.
    """
    others, code = _compare(before, now)
    goes_on = now["config"].get("on_change") == "continue" or now.get("scoring", 0) > before.get("scoring", 0)
    return others if goes_on else [*others, *code]


def next_free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not (name.exists() or name.is_symlink()))


def _place_to_move(config: RunConfig) -> Path:
    inputs = [(key, owner[leaf]) for key, owner, leaf in path_keys(config.model_dump(mode="json")) if key != "output"]
    for key, path in [*inputs, ("the working directory", str(Path.cwd()))]:
        if Path(path.removeprefix("file://")).is_relative_to(config.output):
            raise ChangedError(
                f"on_change: {key} is in {config.output}, and would move with the run that is there; "
                "choose another `output`"
            )
    return next_free_name(config.output)


def _read_manifest(folder: RunFolder) -> dict[str, Any]:
    manifest = read_document(folder.manifest)
    try:
        stored_config(manifest)
    except ValueError as error:
        raise InputError(f"output: {folder.manifest} is not a run's; choose another folder") from error
    return manifest


def _compare(before: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The differences in settings, data and models, and those in the user's code."""
    old, new = (resolve(stored_config(manifest), Plan(before.get("models", {}))) for manifest in (before, now))
    models = before.get("models", {}), now.get("models", {})
    by_content = {key for key in models[0] if all("sha256" in each.get(key, {}) for each in models)}
    by_content |= old.named_code.keys() & new.named_code.keys()
    by_content |= {key for key, names in _tool_names(old.domains).items() if _tool_names(new.domains).get(key) == names}
    was, is_now = _settings(old), _settings(new)
    changed = [key for key in {**was, **is_now} if was.get(key) != is_now.get(key) and key not in by_content]
    found = [
        f"{key} was {was.get(key)} and is {is_now.get(key)}"
        for key in changed
        if not _may_change(key, was.get(key), is_now.get(key), is_from_before_plans(before))
        # A different objective has different keys, so report only the change of type.
        and (key == "objective.type" or not key.startswith("objective.") or "objective.type" not in changed)
    ]
    was, is_now = before.get("data", {}), now.get("data", {})
    read = (key for key in {**was, **is_now} if not key.endswith(".test"))  # A run never reads its test split.
    found += [f"{key} has other rows" for key in read if was.get(key) != is_now.get(key)]
    was, is_now = before.get("images", {}), now.get("images", {})
    found += [f"{key} has other images" for key in was if is_now.get(key, was[key]) != was[key]]
    code = code_changes(old.named_code, before.get("user_code", {}), new.named_code, now.get("user_code", {}))
    return found + model_changes(*models), code


def _settings(config: RunConfig) -> dict[str, Any]:
    """Leaves out the teachers that the run does not use. A reference model is compared as the teacher that it is."""
    used = config.used_teachers
    unused = tuple(f"teachers.{name}." for name in config.teachers if name not in used)
    settings = {key: value for key, value in meaning(config).items() if not key.startswith(unused)}
    extrapolated = (name for name in used if used[name].extrapolate)
    return settings | {f"teachers.{n}.extrapolate.reference": reference_name(n, config.teachers) for n in extrapolated}


def _tool_names(domains: Mapping[str, DomainConfig]) -> dict[str, list[str]]:
    return {
        f"domains.{name}.tools": [without_place(tool).rpartition(":")[2] for tool in domain.tools]
        for name, domain in domains.items()
    }


def _may_change(key: str, old: object, new: object, has_old_defaults: bool) -> bool:
    if fnmatchcase(key, "teachers.*.engine.served_model") and old and new:  # Another name is another teacher.
        return False
    if fnmatchcase(key, "teachers.*.chat_template"):  # Earlier releases stored their default, which was `student`.
        return has_old_defaults and (old, new) == ("student", None)
    return any(fnmatchcase(key, pattern) for pattern in (*MAY_CHANGE, *CURES * has_old_defaults))
