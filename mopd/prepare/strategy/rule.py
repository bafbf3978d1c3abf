"""Turns measurements of the student and its teachers into settings. docs/strategy.md explains each rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mopd.base import limits
from mopd.config.choices import STOP_IDS, Choice
from mopd.config.resolved import ResolvedConfig
from mopd.prepare.strategy import rates
from mopd.prepare.strategy.rates import Size
from mopd.text.label_lengths import limit_for

DISTILLATION_KEYS = ("student.merge", "training.teacher_warmup", "objective.type", "objective.top_k")
KEYS = ("training.learning_rate", "training.schedule.type")
# These are chosen only in some cases, and otherwise keep their defaults.
OCCASIONAL_KEYS = ("objective.reduction", "training.schedule.on_policy_ratio", "training.eval_every")

# A teacher whose weights differ from the student's by less than this share of their size was trained from them.
DESCENDED = 0.3
# The student is far from a teacher above this reverse KL, in nats per token, or below this coverage of its own top 16.
FAR, NEAR_COVERAGE = 1.0, 0.9
TOP_KS, ENOUGH_COVERAGE = (16, 32, 64, 128), 0.99
WARMUP_SHARE = 0.5  # of the updates
SAMPLED_RATE = 0.2  # the share of a warm-up's rate that an objective on the sampled token gets after it
# Between two evaluations on rows that mopd held out, a run trains on this many times as many samples as one answers.
TRAINED_PER_EVALUATED = 8
TRAINED_PER_LOOK = 2  # in its place, if an evaluation may end the run
UNMERGED = "The student starts from student.model, because"


@dataclass(frozen=True)
class Stops:
    student: set[int]
    teachers: set[int]  # those of the teachers' stop tokens that the student has
    foreign: set[int]  # and those that it lacks


@dataclass(frozen=True)
class Weights:
    size: Size  # the student's
    # For each teacher that has the student's shape: the root mean square of its difference from the student, and that
    # as a share of the student's own.
    moved: dict[str, float]
    shares: dict[str, float]
    # For a teacher that is nearer to a model that the student was made from: that model, which takes its place above.
    bases: dict[str, str] = field(default_factory=dict)

    @property
    def descended(self) -> list[str]:
        return [name for name, share in self.shares.items() if 0 < share < DESCENDED]


@dataclass(frozen=True)
class Answers:
    """One domain's figures, as means over the tokens of the student's answers."""

    reverse_kl: float
    # The probability that each model gives to its own top K tokens, for each of `TOP_KS`.
    student_coverage: list[float]
    teacher_coverage: list[float]

    @property
    def is_far(self) -> bool:
        return not (self.reverse_kl <= FAR and self.student_coverage[0] >= NEAR_COVERAGE)


def open_keys(config: ResolvedConfig) -> list[str]:
    limits = (f"domains.{name}.max_tokens" for name in config.trained_domains)
    keys = (*DISTILLATION_KEYS, *KEYS, *limits) if config.teaching.distils else KEYS
    return [key for key in keys if config.is_auto and config.is_open(key)]


def choose_limits(
    config: ResolvedConfig, labels: Mapping[str, int], teachers: Mapping[str, int], continues_text: bool
) -> list[Choice]:
    """Takes, by domain, the tokens of the longest label and of the longest answer that its teacher finished.

    A student that `continues_text` has no chat template. Until it is trained, it writes on as far as any limit allows.
    """
    choices = []
    for name, domain in config.domains.items():
        label, answer = labels.get(name, 0), teachers.get(name, 0)
        limit, is_imitated = limit_for(max(label, answer)), answer or (domain.is_trained and not config.generates)
        may_fall = continues_text and domain.task == "exact" and label and is_imitated
        limit = min(limit, limits.CANDIDATE_SCORES // max(*TOP_KS, config.phase.candidates))
        if (answer and limit > config.max_tokens(name)) or (may_fall and limit < config.max_tokens(name)):
            found = {"the longest label": label, "the teacher's longest answer": answer}
            sizes = " and ".join(f"{what} ({tokens:,} tokens)" for what, tokens in found.items() if tokens)
            choices.append(Choice({f"domains.{name}.max_tokens": limit}, f"It leaves room for {sizes}."))
    return _open(config, choices)


def choose_evaluations(config: ResolvedConfig, held_out: int) -> list[Choice]:
    """`held_out` counts the rows that mopd has held out by itself."""
    answers = held_out * config.evaluation.samples
    trained = (TRAINED_PER_LOOK if config.may_stop_early else TRAINED_PER_EVALUATED) * answers
    every = trained // sum(domain.samples_per_update for domain in config.trained_domains.values())
    choice = Choice({"training.eval_every": every}, "Evaluating more often would take much of the run's time.")
    return _open(config, [choice] * (every > config.training.eval_every))


def choose_end(config: ResolvedConfig) -> list[Choice]:
    reason = (
        f"With no training.updates, the run makes {config.training.updates}, or ends at an evaluation which shows that "
        "it has reached its teachers."
    )
    return [Choice({}, reason)] * (config.may_stop_early and config.evaluates)


def choose_without_teachers(config: ResolvedConfig, size: Size) -> list[Choice]:
    rate, reason = rates.without_teachers(size, config.generates, bool(config.student.lora))
    return _open(config, [Choice({"training.learning_rate": rate}, reason), *_choose_schedule(config)])


def choose_stops(stops: Stops) -> list[Choice]:
    if len(ids := sorted(stops.student | stops.teachers | stops.foreign)) < 2:
        return []
    added = sorted(stops.teachers - stops.student)
    settings = {"sampling.merge_stops": True} | ({STOP_IDS: added} if added else {})
    return [Choice(settings, f"The student and its teachers end turns on the ids {ids}, which count as one action.")]


def choose_start(config: ResolvedConfig, weights: Weights, has_held_out: bool) -> list[Choice]:
    if not config.is_open("student.merge"):
        return []
    names = weights.descended
    if config.student.lora:
        return [Choice({}, f"{UNMERGED} its adapter would otherwise need a merged base.")]
    if not names:
        return [Choice({}, f"{UNMERGED} no teacher's weights appear to have been trained from it.")]
    if len(config.teaching.routed) == 1:
        return [Choice({}, f"{UNMERGED} a merge with its only teacher would just copy that teacher.")]
    share = max(weights.shares[name] for name in names)
    # The new domains alone would choose a scale that leaves nothing of the kept ones.
    is_judged = has_held_out and all(d.task and d.has("eval") for d in config.trained_domains.values() if d.kept)
    merge = {"scale": "auto" if is_judged else 1 / (len(names) + config.keeps), "teachers": names}
    bases = " or ".join(dict.fromkeys(weights.bases.get(name, "the student") for name in names))
    reason = f"These teachers were trained from {bases}: training changed its weights by at most {share:.1%}."
    return [Choice({"student.merge": merge}, reason)]


def choose_training(
    config: ResolvedConfig, weights: Weights, answers: Mapping[str, Answers], offered: Mapping[str, int]
) -> list[Choice]:
    """`answers` were sampled from the start that was chosen. With none, the teachers count as far.

    `offered` is the size of the top K that each teacher names, of those that cannot score the student's.
    """
    is_far = not answers or any(found.is_far for found in answers.values())
    distance = _describe_distance(answers, is_far)
    choices = []
    if (is_far or config.replied_domains) and (warmup := int(WARMUP_SHARE * config.training.updates)):
        whose = "rows' own replies" if config.replied_domains else "teachers' own answers"
        reason = f"{distance} It first learns from the {whose}."
        choices.append(Choice({"training.teacher_warmup": warmup}, reason))
    may_rank = config.chooses_objective or config.phase.uses_teacher_top_k
    limited = [name for name, count in offered.items() if not may_rank or count < config.warmup_phase.candidates]
    goes_forward = (is_far and config.objective.needs.domain_weights != "gap") or bool(offered and not limited)
    if limited:
        reason = f"Teacher {limited[0]} can score only the sampled token, which is all that this objective needs."
        choices.append(Choice({"objective.type": "advantage"}, reason))
    elif goes_forward:
        objective = {"objective.type": "topk_kl", "objective.direction": "forward"}
        reason = "Forward KL also teaches the tokens that a far student never tries."
        if not is_far:
            reason = f"The server of teacher {next(iter(offered))} names its own top K, and cannot score the student's."
        choices.append(Choice(objective, reason))
        if config.student.merge and config.chooses_objective:
            reason = "Every token counts equally, which favours the long answers that a merge most often gets wrong."
            choices.append(Choice({"objective.reduction": "token"}, reason))
    elif is_far:
        reason = "`domain_weights: gap` rules out forward KL, and this is the safest reverse KL for a far student."
        choices.append(Choice({"objective.type": "topk_kl"}, reason))
    else:
        kind = "candidate" if config.sampling.temperature == 1 else "topk_kl"
        choices.append(Choice({"objective.type": kind}, f"{distance} Reverse KL on its own answers is enough."))
    by_teacher = goes_forward if config.chooses_objective else config.phase.uses_teacher_top_k
    if answers and (is_far or (not limited and (config.chooses_objective or config.phase.candidates))):
        most = min(filter(None, offered.values()), default=limits.CANDIDATES)
        choices.append(_choose_top_k(config, answers, by_teacher, most))
    teaching = {teacher for name, teacher in config.teaching.routes.items() if not config.domains[name].kept}
    moved = max(weights.moved.values()) if weights.descended and set(weights.descended) == teaching else None
    start = rates.Start(is_far, bool(config.student.merge), moved)
    is_forward = by_teacher and not limited
    rate, reason = rates.distilling(weights.size, is_forward, start, config.training.updates, bool(config.student.lora))
    choices.append(Choice({"training.learning_rate": rate}, reason))
    if limited and is_far and config.is_open("training.learning_rate"):
        reason = "The sampled token alone gives noisy gradients, so the rate steps down after any warm-up."
        choices.append(Choice({"training.schedule.on_policy_ratio": SAMPLED_RATE}, reason))
    return _open(config, [*choices, *_choose_schedule(config)])


def _choose_schedule(config: ResolvedConfig) -> list[Choice]:
    choices = []
    if rising := config.training.updates // 20:
        choices.append(Choice({"training.schedule.warmup_updates": rising}, "The rate rises while AdamW settles."))
    return [*choices, Choice({"training.schedule.type": "linear"}, "A falling rate averages out the batches' noise.")]


def _open(config: ResolvedConfig, choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if all(config.is_open(key) for key in choice.settings)]


def _describe_distance(answers: Mapping[str, Answers], is_far: bool) -> str:
    if not answers:
        return "The student could not be measured, so it is taken to be far from its teachers."
    name, worst = max(answers.items(), key=lambda item: (item[1].is_far, item[1].reverse_kl))
    return (
        f"The student is {'far from' if is_far else 'near'} its teachers: on {name} its reverse KL is "
        f"{worst.reverse_kl:.2f} nats a token, and its top {TOP_KS[0]} tokens hold {worst.student_coverage[0]:.0%} of "
        "its probability."
    )


def _choose_top_k(config: ResolvedConfig, answers: Mapping[str, Answers], by_teacher: bool, most: int) -> Choice:
    each = [found.teacher_coverage if by_teacher else found.student_coverage for found in answers.values()]
    coverage = dict(zip(TOP_KS, map(min, zip(*each, strict=True)), strict=True))
    allowed = [k for k in TOP_KS if k <= most and k * config.longest_reply <= limits.CANDIDATE_SCORES]
    top_k = next((k for k in allowed if coverage[k] >= ENOUGH_COVERAGE), max(allowed, default=TOP_KS[0]))
    whose = "teacher's" if by_teacher else "student's"
    reason = f"These tokens hold {coverage[top_k]:.1%} of the {whose} probability, in the domain where they hold least."
    return Choice({"objective.top_k": top_k}, reason)
