"""Who runs where: a run's roles, what each serves, and its GPUs.

`mopd run`, `mopd submit`, the memory plan and the pods' checks all read this. The chart has the same rules in its
_topology.tpl, and a test holds it to these.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, Self

from mopd.base.errors import InputError
from mopd.config import (
    Gpus,
    Placement,
    RolloutConfig,
    RunConfig,
    StudentConfig,
    TeacherConfig,
    TeacherEngineConfig,
    TrainingConfig,
    rules,
)
from mopd.config.teaching import Teaching


@dataclass(frozen=True)
class Role:
    """The equal replicas that run one model."""

    kind: Literal["trainer", "rollout", "teacher"]
    keys: Sequence[str]  # its sections of the config; teachers that share a process have one each
    replicas: int
    device: str | None  # None if a server runs the model
    memory_share: float | None
    needed_gpus: int | None  # by one replica's ranks or engine; None if its device names one of the machine's GPUs
    given_gpus: Gpus | None  # the config's count or indexes
    engine: TeacherEngineConfig | None = None
    # Its teachers, by the model that they run on. If there are several models, they take turns.
    models: Sequence[Mapping[str, TeacherConfig]] = ()

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        return {name: teacher for teachers in self.models for name, teacher in teachers.items()}

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def fills_share(self) -> bool:
        return bool(self.engine and self.engine.capabilities.fills_share)

    @property
    def gpus(self) -> int:
        """How many GPUs a launcher gives each replica."""
        if not self.needed_gpus or (self.engine and self.given_gpus in (0, ())):
            return 0
        if isinstance(self.given_gpus, int) and self.given_gpus != self.needed_gpus:
            raise InputError(
                f"{self.key}.gpus: its engine uses {self.needed_gpus}; SGLang uses as many as engine.tensor_parallel"
            )
        return self.needed_gpus

    @property
    def indexes(self) -> tuple[int, ...] | None:
        """The GPUs of one machine that the config names for all its replicas."""
        return self.given_gpus if self.gpus and isinstance(self.given_gpus, tuple) else None


@dataclass(frozen=True)
class Topology:
    student: StudentConfig
    training: TrainingConfig
    rollout: RolloutConfig
    has_rollout: bool  # A run has a buffer if and only if it has rollout.
    models: Sequence[Mapping[str, TeacherConfig]]  # the teachers that are started, by the model that they run on
    may_lag: bool
    placement: Placement

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """`mopd run` gives its services the placement that it chose. Where nobody has chosen, `auto` is `apart`."""
        models, may_lag = by_model(config.teaching), config.generates and config.training.max_lag > 0
        placement = "apart" if config.placement == "auto" else config.placement
        return cls(config.student, config.training, config.rollout, config.needs_rollout, models, may_lag, placement)

    @property
    def alternatives(self) -> list[Self]:
        """These roles in each placement that they can have, from the fastest to the most frugal."""
        found = [replace(self, placement="apart"), replace(self, placement="teacher_turns")]
        found = found[: 1 + (len(found[1].teachers) < len(self.models))]
        with suppress(ValueError):
            rules.roles_can_take_turns(self.rollout, {n: t for teachers in self.models for n, t in teachers.items()})
            found += [replace(self, placement="turns")] * self.has_rollout
        return found

    @property
    def overlaps(self) -> bool:
        """False if the roles wait for each other, as they do at lag 0, in SFT and when they take turns."""
        return self.may_lag and self.placement != "turns"

    @property
    def teachers(self) -> list[dict[str, TeacherConfig]]:
        """Those that are started, by process."""
        return [role.teachers for role in self.roles if role.models]

    @property
    def loads(self) -> int:
        """The most teachers that one process may load in turn before it serves. Each gets the default `startup`."""
        in_turn = (role for role in self.roles if len(role.models) > 1 or self.placement == "turns")
        return max([1, *(len(role.teachers) for role in in_turn)])

    @property
    def roles(self) -> list[Role]:
        """The trainer, then any rollout, and then the teachers."""
        training = self.training
        ranks = 0 if training.device == "cpu" else training.ranks
        roles = [Role("trainer", ["training"], 1, training.device, training.memory_share, ranks, training.gpus)]
        if self.has_rollout:
            roles.append(_serving("rollout", {"rollout": self.rollout}, ()))
        for models in _by_process(self.models, self.placement):
            sections = {f"teachers.{name}": teacher for teachers in models for name, teacher in teachers.items()}
            roles.append(_serving("teacher", sections, models))
        return roles

    def assign_gpus(self, available: int) -> dict[str, list[tuple[int, ...]]]:
        """By role, each replica's GPUs on one machine. Roles that name none take free ones, and then share.

        Under `turns`, the trainer, rollout and the teachers each start from the first free GPU. Under `teacher_turns`,
        the others leave the trainer's GPUs to it, if any remain.
        """
        roles = [role for role in self.roles if role.needed_gpus is not None]
        named = {index for role in roles for index in role.indexes or ()}
        order = [index for index in range(available) if index not in named] or list(range(available))
        assigned, used = {}, Counter[str]()
        for role in roles:
            count, indexes = role.replicas * role.gpus, role.indexes
            phase = role.kind if self.placement == "turns" else ""
            if indexes is None:
                if role.gpus > len(order):
                    raise InputError(f"{role.key}: needs {role.gpus} GPUs at once, and {len(order)} are available")
                indexes = tuple(order[(used[phase] + i) % len(order)] for i in range(count))
                used[phase] += count
            elif len(indexes) != count:
                raise InputError(f"{role.key}.gpus: lists {len(indexes)} GPUs, and its processes need {count}")
            elif max(indexes) >= available:
                raise InputError(f"{role.key}.gpus: names GPU {max(indexes)}, and there are {available}")
            assigned[role.key] = [indexes[i * role.gpus : (i + 1) * role.gpus] for i in range(role.replicas)]
            if any(len(set(gpus)) < role.gpus for gpus in assigned[role.key]):
                raise InputError(f"{role.key}.gpus: the ranks of one group cannot share a GPU")
            if role.kind == "trainer" and self.placement == "teacher_turns":
                rest = [index for index in order if index not in indexes]
                if len(rest) >= max([1, *(other.gpus for other in roles[1:])]):
                    order, used[phase] = rest, 0
        first = assigned["training"][0][:1]
        if self.rollout.weight_route.collective and any(set(first) & set(gpus) for gpus in assigned.get("rollout", [])):
            raise InputError(f"rollout.weights: NCCL cannot broadcast within GPU {first[0]}; use disk, or other GPUs")
        return assigned


def by_model(teaching: Teaching) -> list[dict[str, TeacherConfig]]:
    """The teachers to start. Adapters on one base share a copy of it, as do equal reference models."""
    models: dict[object, dict[str, TeacherConfig]] = {}
    for name, teacher in teaching.active.items():
        if not teacher.address:
            base = teacher.model_copy(update={"adapter": None, "adapter_revision": None})
            shares = teacher.shares_base or (name in teaching.references.values() and not teacher.adapter)
            key = (base.model_dump_json(), bool(teacher.adapter)) if shares else name
            models.setdefault(key, {})[name] = teacher
    return list(models.values())


def _by_process(
    models: Sequence[Mapping[str, TeacherConfig]], placement: Placement
) -> list[list[Mapping[str, TeacherConfig]]]:
    """Models take turns in one process if their `engine`, `replicas` and `gpus` are equal, and mopd runs them."""
    processes: dict[object, list[Mapping[str, TeacherConfig]]] = {}
    for number, teachers in enumerate(models):
        first = next(iter(teachers.values()))
        is_alone = placement == "apart" or (can := first.engine.capabilities).url or not can.takes_turns
        key = number if is_alone else first.model_dump_json(include={"engine", "replicas", "gpus"})
        processes.setdefault(key, []).append(teachers)
    return list(processes.values())


def _serving(
    kind: Literal["rollout", "teacher"],
    sections: Mapping[str, RolloutConfig | TeacherConfig],
    models: Sequence[Mapping[str, TeacherConfig]],
) -> Role:
    first = next(iter(sections.values()))
    can = first.engine.capabilities
    return Role(
        kind, list(sections), first.replicas, can.device, can.memory_share, can.gpus, first.gpus, first.engine, models
    )
