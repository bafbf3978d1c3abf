"""The settings that mopd chooses for a run, and how they are filled into the user's config."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from mopd.base.errors import InputError
from mopd.config.config_file import set_key, validate
from mopd.config.run import RunConfig

STOP_IDS = "sampling.stop_token_ids"
# Choices are read back from a manifest, which may come from a mirror. No other key is taken, since some run code.
CHOSEN = (
    *("strategy", "student.merge", STOP_IDS, "sampling.merge_stops"),
    *(f"domains.*.{key}" for key in ("filter", "holdout", "max_tokens")),
    *(f"objective.{key}" for key in ("type", "direction", "reduction", "top_k")),
    *(f"training.{key}" for key in ("learning_rate", "eval_every", "teacher_warmup", "schedule.*")),
)


@dataclass(frozen=True)
class Choice:
    settings: dict[str, Any]  # by dotted key; empty if the choice is to leave things as they are
    reason: str

    def describe(self) -> str:
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in self.settings.items())
        return f"{settings}: {self.reason}" if settings else self.reason


def settings_of(choices: Iterable[Choice]) -> dict[str, Any]:
    return {key: value for choice in choices for key, value in choice.settings.items()}


def with_choices(config: RunConfig, settings: Mapping[str, Any]) -> RunConfig:
    """`settings` is by dotted key. What the user has set stays as it is, except that stop tokens and filters add up."""
    if not settings:
        return config
    tree, origin = config.model_dump(mode="json", exclude_unset=True), "the run's chosen settings"
    tree["strategy"] = "auto" if config.is_auto else "manual"  # A chosen objective and rate would make it manual.
    for key, value in settings.items():
        if not any(fnmatchcase(key, pattern) for pattern in CHOSEN):
            raise InputError(f"{origin} include {key}, which mopd never chooses; remove it from the run's manifest")
        if key == STOP_IDS:
            set_key(tree, key, list(dict.fromkeys([*config.sampling.stop_token_ids, *value])), origin)
        elif key.startswith("domains.") and (name := key.split(".")[1]) not in config.domains:
            continue
        elif key.endswith(".filter"):
            set_key(tree, key, value | config.domains[name].filter, origin)
        elif is_open(config, key):
            set_key(tree, key, value, origin)
    return validate(RunConfig, tree, origin).decided(config.given, config.divisions)


def is_open(config: RunConfig, key: str) -> bool:
    """Whether mopd may choose this setting."""
    given = config.given
    if key in ("objective.type", "objective.direction"):
        return given.chooses_objective
    if key == "strategy":
        return given.strategy is None
    if key == "sampling.merge_stops":
        return given.sampling.merge_stops is None
    if key.startswith("domains.") and key.endswith(".max_tokens"):
        return not (given.is_set("sampling.max_tokens") or given.domains[key.split(".")[1]].max_tokens)
    if key.endswith(".holdout") and given.domains[key.split(".")[1]].eval:
        return False
    return not given.is_set(key)
