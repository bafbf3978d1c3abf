"""The one place where a run's plan and its choices are filled into the user's config."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field, InstanceOf

from mopd.base.errors import InputError
from mopd.config.choices import CHOSEN, STOP_IDS, Choices
from mopd.config.config_file import set_key, validate
from mopd.config.division import Division
from mopd.config.plan import Plan
from mopd.config.run import RunConfig


class ResolvedConfig(RunConfig):
    """The config as a run reads it, with the three things that `resolve` made it from."""

    given: RunConfig = Field(exclude=True, repr=False)
    plan: InstanceOf[Plan] = Field(exclude=True, repr=False)
    choices: InstanceOf[Choices] = Field(exclude=True, repr=False)

    @property
    def divisions(self) -> Mapping[str, Division]:
        return self.plan.divisions

    @property
    def has_images(self) -> bool:
        return bool(self.plan.images)

    def is_open(self, key: str) -> bool:
        """Whether mopd may choose this setting."""
        return _is_open(self.given, key)


def resolve(config: RunConfig, plan: Plan | None = None, choices: Choices | None = None) -> ResolvedConfig:
    """Always starts from the config as the user wrote it, so nothing is left of an earlier plan or earlier choices.

    The chosen settings come first, then the commits, then the folders that the models are loaded from, and last the
    number of updates and the rate after setbacks.
    """
    given = config.given if isinstance(config, ResolvedConfig) else config
    plan, choices = plan or Plan(), choices or Choices()
    origin = "the run's chosen settings"
    chosen = validate(RunConfig, _chosen_tree(given, choices.settings, origin), origin) if choices.settings else given
    student = plan.pin_model("student", chosen.student)
    teachers = {name: plan.pin_model(f"teachers.{name}", teacher) for name, teacher in chosen.teachers.items()}
    if plan.student:
        student = student.model_copy(update={"model": plan.student.model, "revision": plan.student.revision})
    training: dict[str, Any] = (
        {"updates": plan.updates, "epochs": None} if plan.updates and given.training.epochs else {}
    )
    training |= {"learning_rate": choices.lowered_rate} if choices.lowered_rate else {}
    sections: dict[str, Any] = dict(chosen) | {
        "student": student,
        "teachers": teachers | dict(plan.teachers),
        "domains": plan.pin_domains(chosen.domains),
        "training": chosen.training.model_copy(update=training),
    }
    were_set = chosen.model_fields_set | ({"training"} if training else set())
    return ResolvedConfig.model_construct(were_set, **sections, given=given, plan=plan, choices=choices)


def _chosen_tree(given: RunConfig, settings: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """What the user has set stays as it is, except that stop tokens and filters add up."""
    tree = given.model_dump(mode="json", exclude_unset=True)
    tree["strategy"] = "auto" if given.is_auto else "manual"  # A chosen objective and rate would make it manual.
    for key, value in settings.items():
        if not any(fnmatchcase(key, pattern) for pattern in CHOSEN):
            raise InputError(f"{origin} include {key}, which mopd never chooses; remove it from the run's manifest")
        if key == STOP_IDS:
            set_key(tree, key, list(dict.fromkeys([*given.sampling.stop_token_ids, *value])), origin)
        elif key.startswith("domains.") and (name := key.split(".")[1]) not in given.domains:
            continue
        elif key.endswith(".filter"):
            set_key(tree, key, value | given.domains[name].filter, origin)
        elif _is_open(given, key):
            set_key(tree, key, value, origin)
    return tree


def _is_open(given: RunConfig, key: str) -> bool:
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
