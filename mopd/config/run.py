"""The config of a whole run, and what follows from it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from mopd.base.locations import is_url, split_task
from mopd.config import rules
from mopd.config.base import Location, Name, Placement, Section, Seed
from mopd.config.domains import DomainConfig
from mopd.config.episode_rules import EpisodeRules
from mopd.config.models import (
    EARLIER,
    StudentConfig,
    TeacherConfig,
    with_references,
)
from mopd.config.objective_types import Objective
from mopd.config.objectives import CandidateConfig, DistillationConfig, TopkKlConfig
from mopd.config.phase import Phase
from mopd.config.servers import Server
from mopd.config.services import BufferConfig, GradingConfig, RolloutConfig, TimeoutsConfig, TrackingConfig
from mopd.config.teaching import Contact, Teaching, reference_entries, route
from mopd.config.training import EvaluationConfig, SamplingConfig, TrainingConfig


def _is_url(location: str) -> str:
    if not is_url(location):
        raise ValueError("should be a URL, such as s3://bucket/run or file:///mnt/run")
    return location


def _names_or_all(names: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(names)
    except ValidationError:
        raise ValueError("should be a list of domains, such as [maths], or all") from None


class RunConfig(Section):
    output: Path
    """The run's folder. If it already holds this run, the run resumes."""
    seed: Seed = 0
    """The random seed. It sets the order of the prompts, the torch engine's samples, and LoRA's initial weights."""
    restarts: NonNegativeInt = 3
    """How many times a failed service is [restarted](reliability.md#failures) with no new update in between."""
    mirror: Annotated[Location, AfterValidator(_is_url)] | None = None
    """A URL, such as `s3://bucket/run`, to which the checkpoints and the final model are
    [copied](reliability.md#the-mirror)."""
    strategy: Literal["auto", "manual"] | None = None
    """With `auto`, mopd [chooses](strategy.md) the settings that the config leaves out. With `manual`, they keep their
    defaults. It is `auto` unless you set both `objective.type` and `training.learning_rate`."""
    on_change: Literal["refuse", "restart", "continue"] = "refuse"
    """What to do if `output` holds a run of [other settings, models, data or
    code](reliability.md#when-something-has-changed)."""
    log_level: Literal["info", "debug"] = "info"
    """With `info`, a service logs a few lines an update. With `debug`, it also logs
    [each sample](runbook.md#reading-logs-and-status)."""
    placement: Literal["auto"] | Placement = "auto"
    """Whether the teachers, or all roles, [take turns](gpus.md#placing-the-roles) on their GPUs. `auto` takes the
    fastest placement that fits."""
    check_memory: bool = True
    """Whether a run that does not fit by [the memory plan](gpus.md#memory) is refused."""
    # `as_begun` is mopd's own word for `all`, in a run that was begun by a release that kept no domains.
    forget: Annotated[tuple[Name, ...] | Literal["all", "as_begun"], WrapValidator(_names_or_all)] = ()
    """The domains of the student's earlier run that are not [kept](teachers.md#adding-a-teacher), or `all`."""
    student: StudentConfig
    """The model that is trained."""
    teachers: Annotated[dict[Name, TeacherConfig], AfterValidator(with_references)] = Field(default_factory=dict)
    """The frozen models that the student learns from, by name. Only those that a domain uses are started."""
    domains: Annotated[dict[Name, DomainConfig], Field(min_length=1)]
    """The data sets, by name. Each pairs its prompts with a teacher, a reward function or both."""
    objective: Objective = CandidateConfig()
    """[The loss](objectives.md), which `objective.type` chooses, and its settings."""
    sampling: SamplingConfig = SamplingConfig()
    """How the student generates the responses that it is trained on."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """How the held-out rows are answered."""
    grading: GradingConfig = GradingConfig()
    """Where the reward functions run."""
    training: TrainingConfig = TrainingConfig()
    """The run's length, the optimiser, the trainer's devices and the checkpoints."""
    rollout: RolloutConfig = RolloutConfig()
    """The replicas that generate the student's responses."""
    buffer: BufferConfig = BufferConfig()
    """The service that hands out prompts and collects samples."""
    tracking: TrackingConfig = TrackingConfig()
    """What is recorded besides `metrics.jsonl`, such as
    [TensorBoard and Weights & Biases](running.md#tensorboard-and-weights--biases) logs."""
    timeouts: TimeoutsConfig = TimeoutsConfig()
    """How many seconds a run waits for each kind of work."""

    @property
    def generates(self) -> bool:
        """Whether the student generates what it trains on."""
        return self.objective.needs.samples

    @property
    def needs_rollout(self) -> bool:
        return self.generates or self.evaluates or any(map(self.may_hold_out, self.domains))

    def may_hold_out(self, domain: str) -> bool:
        """Whether mopd is to hold out rows of this domain by itself, if it has enough."""
        settings = self.domains[domain]
        is_measured = settings.task or not self.generates or self.teaching.distils
        is_open = settings.is_trained and not settings.eval and not self.is_set(f"domains.{domain}.holdout")
        return bool(self.is_auto and is_measured and is_open)

    @property
    def evaluates(self) -> bool:
        return any(domain.has("eval") for domain in self.domains.values())

    @property
    def trained_domains(self) -> dict[str, DomainConfig]:
        return {name: domain for name, domain in self.domains.items() if domain.is_trained}

    @property
    def keeps(self) -> bool:
        """Whether any domain is kept from the student's earlier run."""
        return any(domain.kept for domain in self.domains.values())

    @property
    def new_domains(self) -> dict[str, DomainConfig]:
        """Those that are trained on, and not kept from an earlier run."""
        return {name: domain for name, domain in self.trained_domains.items() if not domain.kept}

    @property
    def replied_domains(self) -> list[str]:
        """Those whose own replies the warm-up trains on."""
        return list(self.new_domains) if self.training.warmup_answers == "data" else []

    def max_tokens(self, domain: str) -> int:
        return self.episode_rules.max_tokens(domain)

    @property
    def episode_rules(self) -> EpisodeRules:
        return EpisodeRules(self.domains, self.sampling, self.grading, self.timeouts.reward, self.timeouts.tool)

    @property
    def contacts(self) -> dict[str, Contact]:
        return {name: Contact(name, teacher, self.timeouts, self.output) for name, teacher in self.teachers.items()}

    @property
    def longest_reply(self) -> int:
        """The highest token limit of any domain that is trained on."""
        return max(map(self.max_tokens, self.trained_domains), default=self.sampling.max_tokens)

    @property
    def teaching(self) -> Teaching:
        return route(self.objective.needs, self.domains, self.teachers)

    @property
    def phase(self) -> Phase:
        """The updates that train on the run's own objective."""
        weights = {name: domain.task_reward_weight for name, domain in self.trained_domains.items()}
        return Phase(self.objective, self.teaching, weights, replays_routes=self.training.replay_routes)

    @property
    def teachers_take_turns(self) -> bool:
        return self.placement in ("teacher_turns", "turns")

    @property
    def merged_teachers(self) -> dict[str, TeacherConfig]:
        return {name: self.teachers[name] for name in self._names_to_merge}

    @property
    def used_teachers(self) -> dict[str, TeacherConfig]:
        """The teachers that the run calls or merges."""
        return self.teaching.active | self.merged_teachers

    @property
    def models(self) -> dict[str, StudentConfig | TeacherConfig]:
        """The sections of the models that the run reads, by dotted key."""
        return {"student": self.student, **{f"teachers.{name}": t for name, t in self.used_teachers.items()}}

    @property
    def named_code(self) -> dict[str, tuple[str, str] | Server]:
        """By key, each of the user's tasks, tools and losses: its file or module and its name, or else its server."""
        named: dict[str, str | Server] = {
            f"domains.{name}.task": domain.task or "" for name, domain in self.domains.items()
        }
        for name, domain in self.domains.items():
            for place, tool in enumerate(domain.tools):
                named[f"domains.{name}.tools.{tool.rpartition(':')[2] if isinstance(tool, str) else place}"] = tool
        named["objective.loss"] = self.objective.needs.user_loss or ""
        found = {key: split_task(code) if isinstance(code, str) else code for key, code in named.items()}
        return {key: code for key, code in found.items() if code}

    @property
    def _names_to_merge(self) -> list[str]:
        if not (merge := self.student.merge):
            return []
        references = reference_entries(self.teachers)
        others = (name for name in self.teachers if not (name == EARLIER and self.keeps))
        return list(merge.teachers or (n for n in others if n not in references or n in self.teaching.routes.values()))

    @property
    def warmup_phase(self) -> Phase:
        """The first `training.teacher_warmup` updates, which train on the teachers' answers by the forward KL."""
        needs = self.objective.needs
        objective = TopkKlConfig(
            direction="forward",
            top_k=needs.top_k or TopkKlConfig().top_k,
            group_size=needs.group_size,
            reduction=self.objective.reduction,
            domain_weights="none" if needs.domain_weights == "none" else "static",
        )
        teaching = route(objective.needs, self.domains, self.teachers)
        return Phase(objective, teaching, dict.fromkeys(self.trained_domains), is_warmup=True)

    @property
    def is_auto(self) -> bool:
        """Whether mopd chooses the settings that the config leaves out."""
        if self.strategy:
            return self.strategy == "auto"
        return not (self.is_set("objective.type") and self.is_set("training.learning_rate"))

    @property
    def may_stop_early(self) -> bool:
        """Whether the run ends once it has reached its teachers: it has no set length, and no aim beyond them."""
        if not self.is_auto or self.is_set("training.updates") or self.training.epochs:
            return False
        phase, is_scored = self.phase, all(domain.task for domain in self.trained_domains.values())
        aims_higher = phase.teaching.references or any(map(phase.needs_reward, phase.domains))
        return phase.teaching.distils and is_scored and not aims_higher

    @property
    def chooses_objective(self) -> bool:
        """Whether `strategy: auto` may choose the objective: the config has no key that belongs to just one."""
        given = self.objective.model_fields_set if self.is_set("objective") else set()
        return self.is_auto and given <= DistillationConfig.model_fields.keys()

    def is_set(self, key: str) -> bool:
        """Whether the user gave this dotted key a value, even if that is its default or null."""
        section: object = self
        for name in key.split("."):
            if isinstance(section, dict) and name in section:
                section = section[name]
            elif not isinstance(section, Section):
                return True
            elif name in section.model_fields_set:
                section = getattr(section, name)
            else:
                return False
        return True

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        phase = first = self.phase
        rules.engine_can_do_it(self.rollout, self.student)
        if self.placement == "turns":
            rules.roles_can_take_turns(self.rollout, phase.teaching.active)
        if self.training.train_tower and self.student.lora:
            raise ValueError("training.train_tower: an adapter leaves the tower frozen; remove it, or student.lora")
        if self.training.replay_routes:
            rules.routes_are_reported(self.rollout, phase)
        rules.domains_are_complete(self.domains, phase)
        rules.reference_sees_the_same(self.student, phase)
        if self.student.merge:
            rules.merge_has_teachers(self._names_to_merge, self.teachers)
        rules.teachers_score_enough(phase, self.chooses_objective)
        rules.objective_can_train(phase, self.sampling, self.chooses_objective)
        if self.training.teacher_warmup:
            rules.has_teachers_to_warm_up(phase)
            first = self.warmup_phase
        rules.scores_fit_a_sample(first.candidates, self.longest_reply, self.sampling)
        rules.lost_work_is_redone(self.buffer, self.timeouts)
        return self
