"""The rules that span a config's sections. Each raises ValueError, with the key to change."""

from collections.abc import Mapping, Sequence

from mopd.base import limits
from mopd.base.locations import split_task
from mopd.config.domains import DomainConfig
from mopd.config.models import StudentConfig, TeacherConfig
from mopd.config.phase import Phase
from mopd.config.services import BufferConfig, RolloutConfig, TimeoutsConfig
from mopd.config.training import SamplingConfig
from mopd.environments import ENVIRONMENTS
from mopd.tasks import TASKS

BUILT_IN_TASKS = (*TASKS, *ENVIRONMENTS)


def engine_can_do_it(rollout: RolloutConfig, student: StudentConfig) -> None:
    engine = rollout.engine.capabilities
    if engine.url and rollout.replicas > 1:
        raise ValueError("rollout.replicas: replicas would overwrite each other's weights at one engine.url; use 1")
    if not rollout.weight_route.suits(engine) or (student.lora and not rollout.weight_route.takes_adapters):
        raise ValueError(f"rollout.weights: {rollout.weights} {rollout.weight_route.refusal}")
    if student.quantize and not engine.quantizes:
        raise ValueError(
            f"student.quantize: {engine.name} would not sample from the base that the trainer has; "
            "set rollout.engine.type to torch, or remove it"
        )


def roles_can_take_turns(rollout: RolloutConfig, teachers: Mapping[str, TeacherConfig]) -> None:
    if rollout.weight_route.collective:
        raise ValueError(
            f"rollout.weights: {rollout.weights} needs the trainer and rollout on GPUs at once, and with "
            "`placement: turns` they never are; use disk"
        )
    engines = {"rollout": rollout.engine} | {f"teachers.{n}": t.engine for n, t in teachers.items() if not t.address}
    for key, engine in engines.items():
        if not ((can := engine.capabilities).takes_turns or can.url):
            raise ValueError(f"{key}.engine: it cannot release its memory, as `placement: turns` needs; use torch")


def reference_sees_the_same(student: StudentConfig, phase: Phase) -> None:
    reference = phase.teaching.teachers.get(name := phase.needs.reference or "")
    if reference and reference.model == student.model and (reference.processor or {}) != (student.processor or {}):
        raise ValueError(
            f"teachers.{name}.processor: the KL penalty would compare the student with a reference that sees other "
            "pixels; give it the same settings as student.processor"
        )


def routes_are_reported(rollout: RolloutConfig, phase: Phase) -> None:
    if not phase.needs.samples:
        raise ValueError(f"training.replay_routes: {phase.objective.type} samples nothing, so has no routes; remove it")
    if not (engine := rollout.engine.capabilities).reports_routes:
        raise ValueError(
            f"training.replay_routes: {engine.name} does not report the experts that it chose; "
            "remove it, or set rollout.engine.type to torch or sglang"
        )


def domains_are_complete(domains: Mapping[str, DomainConfig], phase: Phase) -> None:
    needs, kind, teachers = phase.needs, phase.objective.type, phase.teaching.teachers
    for name, domain in domains.items():
        if isinstance(domain.task, str) and domain.task not in BUILT_IN_TASKS and not split_task(domain.task):
            raise ValueError(
                f"domains.{name}.task: no task {domain.task!r}; choose from {', '.join(BUILT_IN_TASKS)}, "
                "or name a reward function or an environment as file.py:name, or a server as {openenv: URL}"
            )
        if domain.task_reward_weight is not None and needs.task_reward_weight is None:
            raise ValueError(
                f"domains.{name}.task_reward_weight: it adds the reward to a distillation loss, "
                f"and {kind} is not one; remove it"
            )
        if domain.is_trained and phase.needs_reward(name) and domain.task is None:
            raise ValueError(f"domains.{name}.task: {kind} trains on rewards, so name a task")
        if domain.train and domain.samples_per_update % needs.group_size:
            raise ValueError(
                f"domains.{name}.samples_per_update: {domain.samples_per_update} would split a group; "
                f"use a multiple of objective.group_size ({needs.group_size})"
            )
    if needs.reference and needs.reference not in teachers:
        raise ValueError(
            f"objective: with these settings {kind} needs a reference model, which a teacher "
            f"serves, so set teachers.{needs.reference}.model to the student's starting model"
        )
    for name, teacher in phase.teaching.routes.items():
        if teacher not in teachers:
            known = ", ".join(teachers) or "none"
            raise ValueError(f"domains.{name}.teacher: no teacher {teacher!r} under `teachers` (it has: {known})")


def merge_has_teachers(names: Sequence[str], teachers: Mapping[str, TeacherConfig]) -> None:
    if not teachers:
        raise ValueError("student.merge: the config has no `teachers` to merge")
    for name in names:
        if name not in teachers:
            raise ValueError(f"student.merge.teachers: no teacher {name!r} (it has: {', '.join(teachers)})")
        if not teachers[name].model:
            raise ValueError(
                f"student.merge: teacher {name} is only an address; give it a `model`, "
                "or name the others in student.merge.teachers"
            )


def teachers_score_enough(phase: Phase, chooses_objective: bool) -> None:
    needs, teaching = phase.needs, phase.teaching
    for name, teacher in teaching.routed.items():
        if teaching.scores_top_k(name) or not teacher.engine.capabilities.scores:
            continue  # The checks refuse a teacher that scores nothing.
        why = "has its own vocabulary" if teacher.vocabulary == "own" else "is scored by an OpenAI server"
        limit = f"teacher {name} {why} and can score only the sampled token"
        if needs.domain_weights == "gap":
            raise ValueError(f"objective.domain_weights: gap needs scores of the top K, but {limit}; use static")
        may_rank = teaching.may_name_top_k(name)
        if needs.ranked_by and not chooses_objective and not (may_rank and phase.uses_teacher_top_k):
            others = "advantage, reference_kl or forward topk_kl" if may_rank else "advantage or reference_kl"
            raise ValueError(
                f"objective.type: {phase.objective.type} needs scores of the top K tokens, but {limit}; use {others}"
            )


def objective_can_train(phase: Phase, sampling: SamplingConfig, chooses_objective: bool) -> None:
    needs = phase.needs
    if sampling.top_p != 1:
        raise ValueError("sampling.top_p: must be 1, or samples would not come from the distribution being trained")
    if needs.unit_temperature and not chooses_objective and sampling.temperature != 1:
        raise ValueError(f"sampling.temperature: the {phase.objective.type} objective needs 1")
    if phase.compares_rewards and needs.group_size < 2:
        raise ValueError("objective.group_size: rewards are compared within a group, so use 2 or more")
    if needs.domain_weights == "gap" and (phase.uses_teacher_top_k or not phase.teaching.routes):
        raise ValueError("objective.domain_weights: gap needs a teacher's scores of the sampler's top K; use static")
    if phase.uses_teacher_top_k and not phase.teaching.routes:
        raise ValueError("objective.candidates: the teacher's top-k tokens need a teacher; add one to `teachers`")


def has_teachers_to_warm_up(phase: Phase) -> None:
    if not phase.teaching.distils:
        raise ValueError(
            f"training.teacher_warmup: it is for distillation, and {phase.objective.type} has no teacher here; "
            "remove it"
        )


def scores_fit_a_sample(candidates: int, longest_reply: int, sampling: SamplingConfig) -> None:
    if candidates * longest_reply > limits.CANDIDATE_SCORES:
        key = "sampling.max_tokens" if longest_reply == sampling.max_tokens else "a domain's max_tokens"
        raise ValueError(f"objective.top_k: times {key}, it must be within {limits.CANDIDATE_SCORES}")


def lost_work_is_redone(buffer: BufferConfig, timeouts: TimeoutsConfig) -> None:
    if buffer.lease_seconds * 2 > timeouts.batch:
        raise ValueError(
            "timeouts.batch: must be at least twice buffer.lease_seconds, so that lost work is redone in time"
        )
