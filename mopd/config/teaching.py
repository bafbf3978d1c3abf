"""Which teacher scores each domain, and which other models that takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mopd.config.domains import DomainConfig
from mopd.config.models import REFERENCE_SUFFIX, TeacherConfig, reference_name
from mopd.config.objectives import Needs
from mopd.config.services import TimeoutsConfig


@dataclass(frozen=True)
class Teaching:
    teachers: Mapping[str, TeacherConfig]  # every entry of the config's `teachers`, used or not
    routes: Mapping[str, str]  # each domain's teacher; a domain that is only evaluated may have none
    distils: bool  # False if there is no teacher, or only a reference model that the student is held to
    is_reference: bool = False  # whether the one model that scores every domain is the objective's reference model

    @property
    def references(self) -> dict[str, str]:
        """For each teacher that is extrapolated, the entry of `teachers` that serves its reference model."""
        taught = self.routed if self.distils else {}
        return {name: entry for name in taught if (entry := reference_name(name, self.teachers))}

    @property
    def routed(self) -> dict[str, TeacherConfig]:
        """The teachers that score a domain."""
        return {name: teacher for name, teacher in self.teachers.items() if name in self.routes.values()}

    @property
    def active(self) -> dict[str, TeacherConfig]:
        """The teachers that a run calls: those that score a domain, and their reference models."""
        called = {*self.routes.values(), *self.references.values()}
        return {name: teacher for name, teacher in self.teachers.items() if name in called}

    def scores_top_k(self, name: str) -> bool:
        """Whether this teacher, and any reference model of it, can score tokens that the student did not sample."""
        return all(self.teachers[entry].scores_top_k for entry in (name, self.references.get(name, name)))

    def may_name_top_k(self, name: str) -> bool:
        """Whether this teacher may name its own likeliest tokens. Only its server can say how many, if it has one."""
        reference = self.references.get(name)
        return self.teachers[name].vocabulary == "student" and (not reference or self.teachers[reference].scores_top_k)

    def scoring_temperature(self, name: str, sampling_temperature: float) -> float:
        """The temperature at which this teacher, and any reference model of it, scores the training samples."""
        engines = (self.teachers[entry].engine.capabilities for entry in (name, self.references.get(name, name)))
        return sampling_temperature if all(engine.scores_at_any_temperature for engine in engines) else 1.0


@dataclass(frozen=True)
class Contact:
    """What it takes to call one teacher's service."""

    name: str
    teacher: TeacherConfig
    timeouts: TimeoutsConfig
    output: Path  # the run's folder, which may hold its token


def route(needs: Needs, domains: Mapping[str, DomainConfig], teachers: Mapping[str, TeacherConfig]) -> Teaching:
    """If the objective needs a reference model, that one scores every domain."""
    if needs.reference:
        return Teaching(teachers, dict.fromkeys(domains, needs.reference), needs.teacher, is_reference=True)
    routes = {
        name: teacher_of(name, domain.teacher, teachers)
        for name, domain in domains.items()
        if needs.teacher and (teachers or not needs.teacher_is_optional)
        if domain.is_trained or domain.teacher or name in teachers
    }
    return Teaching(teachers, routes, bool(routes))


def teacher_of(domain: str, named: str | None, teachers: Mapping[str, TeacherConfig]) -> str:
    """The teacher that the domain names, or else the one with the domain's name, or else the only one."""
    others = [name for name in teachers if name not in reference_entries(teachers)]
    return named or (others[0] if len(others) == 1 and domain not in teachers else domain)


def reference_entries(teachers: Mapping[str, TeacherConfig]) -> set[str]:
    extrapolated = {name: teacher.extrapolate for name, teacher in teachers.items() if teacher.extrapolate}
    return {entry for name, how in extrapolated.items() for entry in (how.reference, name + REFERENCE_SUFFIX) if entry}
