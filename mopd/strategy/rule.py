"""Turns measurements of the student and its teachers into settings. docs/strategy.md explains each rule."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mopd.base import limits
from mopd.config import RunConfig
from mopd.config.choices import STOP_IDS, is_open

KEYS = (
    "student.merge",
    "training.teacher_warmup",
    "objective.type",
    "objective.top_k",
    "training.learning_rate",
    "training.schedule.type",
)
# These are chosen only in some cases, and otherwise keep their defaults.
OCCASIONAL_KEYS = ("objective.reduction", "training.schedule.on_policy_ratio")

# A teacher whose weights differ from the student's by less than this share of their size was trained from them.
DESCENDED = 0.3
# The student is far from a teacher above this reverse KL, in nats per token, or below this coverage of its own top 16.
FAR, NEAR_COVERAGE = 1.0, 0.9
TOP_KS, ENOUGH_COVERAGE = (16, 32, 64, 128), 0.99
WARMUP_SHARE = 0.5  # of the updates
# AdamW's rate for learning a new skill falls with the model's width, and is about this over the hidden size.
WIDTH_RATE = 0.2
# In n updates at a given rate, AdamW moves a weight by about the rate times the square root of n, over this.
MOVEMENT_RATE = 1.0
MERGED_RATE = 0.25  # the most that a merged start gets, as a share of the highest rate
NEAR_RATE = 0.1  # the share of the highest rate for a near teacher whose weights tell nothing
SAMPLED_RATE = 0.2  # the share of a warm-up's rate that an objective on the sampled token gets after it
LORA_RATE = 10.0  # an adapter's rate, as a multiple of that for full weights


@dataclass(frozen=True)
class Choice:
    settings: dict[str, Any]  # by dotted key; empty if the choice is to leave things as they are
    reason: str

    def describe(self) -> str:
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in self.settings.items())
        return f"{settings}: {self.reason}" if settings else self.reason


@dataclass(frozen=True)
class Stops:
    student: set[int]
    teachers: set[int]  # those of the teachers' stop tokens that the student has
    foreign: set[int]  # and those that it lacks


@dataclass(frozen=True)
class Weights:
    width: int  # the student's hidden size
    # For each teacher that has the student's shape: the root mean square of its difference from the student, and that
    # as a share of the student's own.
    moved: dict[str, float]
    shares: dict[str, float]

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


def open_keys(config: RunConfig) -> list[str]:
    return [key for key in KEYS if config.is_auto and is_open(config, key)]


def choose_stops(stops: Stops) -> list[Choice]:
    if len(ids := sorted(stops.student | stops.teachers | stops.foreign)) < 2:
        return []
    added = sorted(stops.teachers - stops.student)
    settings = {"sampling.merge_stops": True} | ({STOP_IDS: added} if added else {})
    return [Choice(settings, f"The student and its teachers end turns on the ids {ids}, which count as one action.")]


def choose_start(config: RunConfig, weights: Weights, has_held_out: bool) -> list[Choice]:
    if not is_open(config, "student.merge"):
        return []
    names, plain = weights.descended, "The student starts from student.model, because"
    if config.student.lora:
        return [Choice({}, f"{plain} its adapter would otherwise need a merged base.")]
    if not names:
        return [Choice({}, f"{plain} no teacher's weights appear to have been trained from it.")]
    if len(config.routed_teachers) == 1:
        return [Choice({}, f"{plain} a merge with its only teacher would just copy that teacher.")]
    share = max(weights.shares[name] for name in names)
    merge = {"scale": "auto" if has_held_out else 1 / len(names), "teachers": names}
    reason = f"These teachers were trained from the student: training changed its weights by at most {share:.1%}."
    return [Choice({"student.merge": merge}, reason)]


def choose_training(config: RunConfig, weights: Weights, answers: Mapping[str, Answers]) -> list[Choice]:
    """`answers` were sampled from the start that was chosen. With none, the teachers count as far."""
    is_far = not answers or any(found.is_far for found in answers.values())
    distance = _describe_distance(answers, is_far)
    choices = []
    if is_far and (warmup := int(WARMUP_SHARE * config.training.updates)):
        reason = f"{distance} It first learns from the teachers' own answers."
        choices.append(Choice({"training.teacher_warmup": warmup}, reason))
    goes_forward = is_far and config.objective.needs.domain_weights != "gap"
    if limited := [name for name in config.routed_teachers if not config.scores_top_k(name)]:
        reason = f"Teacher {limited[0]} can score only the sampled token, which is all that this objective needs."
        choices.append(Choice({"objective.type": "advantage"}, reason))
    elif goes_forward:
        objective = {"objective.type": "topk_kl", "objective.direction": "forward"}
        choices.append(Choice(objective, "Forward KL also teaches the tokens that a far student never tries."))
        if config.student.merge and config.chooses_objective:
            reason = "Every token counts equally, which favours the long answers that a merge most often gets wrong."
            choices.append(Choice({"objective.reduction": "token"}, reason))
    elif is_far:
        reason = "`domain_weights: gap` rules out forward KL, and this is the safest reverse KL for a far student."
        choices.append(Choice({"objective.type": "topk_kl"}, reason))
    else:
        kind = "candidate" if config.sampling.temperature == 1 else "topk_kl"
        choices.append(Choice({"objective.type": kind}, f"{distance} Reverse KL on its own answers is enough."))
    by_teacher = goes_forward if config.chooses_objective else config.teacher_ranks
    if answers and (is_far or (not limited and (config.chooses_objective or config.candidates))):
        choices.append(_choose_top_k(config, answers, by_teacher))
    choices.append(_choose_rate(config, weights, is_far))
    if limited and is_far and is_open(config, "training.learning_rate"):
        reason = "The sampled token alone gives noisy gradients, so the rate steps down after any warm-up."
        choices.append(Choice({"training.schedule.on_policy_ratio": SAMPLED_RATE}, reason))
    if rising := config.training.updates // 20:
        choices.append(Choice({"training.schedule.warmup_updates": rising}, "The rate rises while AdamW settles."))
    choices.append(Choice({"training.schedule.type": "linear"}, "A falling rate averages out the batches' noise."))
    return [choice for choice in choices if all(is_open(config, key) for key in choice.settings)]


def _describe_distance(answers: Mapping[str, Answers], is_far: bool) -> str:
    if not answers:
        return "The student could not be measured, so it is taken to be far from its teachers."
    name, worst = max(answers.items(), key=lambda item: (item[1].is_far, item[1].reverse_kl))
    return (
        f"The student is {'far from' if is_far else 'near'} its teachers: on {name} its reverse KL is "
        f"{worst.reverse_kl:.2f} nats a token, and its top {TOP_KS[0]} tokens hold {worst.student_coverage[0]:.0%} of "
        "its probability."
    )


def _choose_top_k(config: RunConfig, answers: Mapping[str, Answers], by_teacher: bool) -> Choice:
    each = [found.teacher_coverage if by_teacher else found.student_coverage for found in answers.values()]
    coverage = dict(zip(TOP_KS, map(min, zip(*each, strict=True)), strict=True))
    allowed = [k for k in TOP_KS if k * config.longest_reply <= limits.CANDIDATE_SCORES]
    top_k = next((k for k in allowed if coverage[k] >= ENOUGH_COVERAGE), max(allowed, default=TOP_KS[0]))
    whose = "teacher's" if by_teacher else "student's"
    reason = f"These tokens hold {coverage[top_k]:.1%} of the {whose} probability, in the domain where they hold least."
    return Choice({"objective.top_k": top_k}, reason)


def _choose_rate(config: RunConfig, weights: Weights, is_far: bool) -> Choice:
    rate, updates = WIDTH_RATE / weights.width, config.training.updates
    reason = f"This is the highest rate that suits a model with a hidden size of {weights.width}."
    if set(weights.descended) == config.routed_teachers.keys():
        if config.student.merge:
            rate, reason = (
                MERGED_RATE * rate,
                "A merge already holds the skills, which a higher rate would wear away, so it gets a quarter of the "
                f"highest rate for a hidden size of {weights.width}.",
            )
        moved = max(weights.moved.values())
        if (enough := MOVEMENT_RATE * moved / math.sqrt(updates)) < rate:
            rate, reason = (
                enough,
                f"In {updates} updates, it can move the weights as far as the teachers' moved ({moved:.2g}).",
            )
    elif not is_far:
        rate, reason = (
            NEAR_RATE * rate,
            f"A near student needs a tenth of the highest rate for a hidden size of {weights.width}.",
        )
    if config.student.lora:
        rate, reason = LORA_RATE * rate, f"{reason} An adapter takes {LORA_RATE:g} times that."
    return Choice({"training.learning_rate": float(f"{rate:.2g}")}, reason)
