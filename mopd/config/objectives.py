"""Each objective's settings, and its declaration of what it needs from a run. The trainer has the losses."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mopd.base import limits
from mopd.base.locations import split_task
from mopd.config.base import Section, Share, Text

Reduction = Literal["sequence", "token"]
Ranker = Literal["sampler", "teacher"]
DomainWeights = Literal["none", "static", "gap"]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an objective needs from a run. The rest of mopd reads this, and never asks which objective is running."""

    samples: bool = False
    """The student generates the responses. Otherwise they come from the training rows."""
    group_size: int = 1
    """The number of responses to each prompt."""
    unit_temperature: bool = False
    """The loss is only correct for responses that were sampled at temperature 1."""

    teacher: bool = False
    """Each domain's teacher gives its log-probabilities of the responses."""
    teacher_is_optional: bool = False
    """A config with no `teachers` is accepted, and the teacher's log-probabilities are then 0."""
    reference: str | None = None
    """The name of one entry of `teachers` that scores every domain, as a reference model and not as a teacher."""
    ranked_by: Ranker | None = None
    """Whose top-k tokens the loss reads at each position."""
    top_k: int = 0
    """The number of top-k tokens. They are collected only for `ranked_by`, or for the `gap` domain weights."""
    sampler_top_k_logprobs: bool = True
    """The loss reads the sampler's log-probabilities of its top-k tokens. Otherwise they are not sent."""
    entropy: bool = False
    """The loss reads the student's entropy, and so its whole distribution."""
    normalised: bool = False
    """The loss reads the teacher's top-k probabilities as a distribution, so extrapolation renormalises them."""

    rewards: bool = False
    """Every trained domain has a task. Its rewards become advantages within each group, or through the value head."""
    scale_by_std: bool = True
    """An advantage within a group is divided by the standard deviation of the group's rewards."""
    task_reward_weight: float | None = None
    """The trainer adds this multiple of GRPO's loss. Unless it is None, a domain may set a weight of its own."""
    applies_reward_weight: bool = False
    """The loss applies `task_reward_weight` itself, so the trainer adds nothing."""
    value_head: "PpoConfig | None" = None
    """The student gets a value head. GAE's discounts, the epochs and the minibatches come from these settings."""

    domain_weights: DomainWeights = "none"
    """How the domains are weighted in the loss."""
    max_grad_norm: float = math.inf
    """A limit on the gradient's norm, which applies as well as `training.max_grad_norm`."""
    user_loss: str | None = None
    """The user's function that the loss calls. It is checked before a run, recorded, and never compiled."""

    def __post_init__(self) -> None:
        if not self.samples and (self.teacher or self.reference or self.ranked_by or self.rewards):
            raise ValueError("an objective that needs a teacher, a reference, top-k tokens or rewards needs `samples`")
        if self.teacher and self.reference:
            raise ValueError("one model scores each domain, so an objective cannot need `teacher` and `reference`")
        if self.ranked_by and self.top_k < 1:
            raise ValueError("an objective that sets `ranked_by` must set `top_k`")
        if self.value_head and not self.rewards:
            raise ValueError("an objective that needs a `value_head` needs `rewards`")


class LossConfig(Section):
    reduction: Reduction = "sequence"
    """`sequence` averages the loss over each response and then over responses. `token` averages it over all of the
    update's tokens, so long responses count for more."""

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def is_own(self) -> bool:
        """Whether the loss is the user's function, or that of an objective which a package registers."""
        return bool(self.needs.user_loss) or type(self).__module__ != __name__


class SampledConfig(LossConfig):
    group_size: PositiveInt = 1
    """The number of responses to each prompt. It must be 2 or more where their rewards are compared."""

    @property
    def needs(self) -> Needs:
        return Needs(samples=True, group_size=self.group_size)


class ClipConfig(Section):
    clip_low: PositiveFloat = 0.2
    """PPO's probability ratio is clipped at 1 - `clip_low`."""
    clip_high: PositiveFloat = 0.2
    """PPO's probability ratio is clipped at 1 + `clip_high`."""


class DistillationConfig(SampledConfig):
    top_k: Annotated[int, Field(ge=1, le=limits.CANDIDATES)] = 16
    """The number of likeliest tokens (candidates) that the teacher scores at each position, for the losses that read
    them. Raise it if `candidate_mass` in the metrics is low."""
    domain_weights: DomainWeights = "none"
    """How [the domains are weighted](objectives.md#domain-weights) in the loss."""
    task_reward_weight: NonNegativeFloat = 0.0
    """The weight of [the task's reward](objectives.md#adding-the-tasks-reward) beside the distillation loss."""

    @property
    def needs(self) -> Needs:
        return replace(
            super().needs,
            teacher=True,
            top_k=self.top_k,
            domain_weights=self.domain_weights,
            task_reward_weight=self.task_reward_weight,
        )


class CandidateConfig(ClipConfig, DistillationConfig):
    type: Literal["candidate"] = "candidate"
    refresh: bool = True
    """Whether the advantages come from the student's current log-probabilities, or else from `old_logprobs`."""
    old_logprobs: Literal["sampler", "learner"] = "sampler"
    """The old policy in PPO's ratio: the log-probabilities that were recorded during generation, or the trainer's own
    before the update."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """Upper bound of PPO's probability ratio for tokens whose advantage is negative, as in dual-clip PPO."""

    @property
    def needs(self) -> Needs:
        reads = self.old_logprobs == "sampler"
        return replace(super().needs, ranked_by="sampler", unit_temperature=True, sampler_top_k_logprobs=reads)


class ReferenceKlConfig(DistillationConfig):
    type: Literal["reference_kl"] = "reference_kl"
    reduction: Reduction = "token"
    max_probability_drop: PositiveFloat = 0.2
    """A token gets no gradient from the teacher once its probability has fallen by more than this since it was
    sampled."""
    drift_penalty: NonNegativeFloat = 0.001
    """The weight of the squared change in each token's log-probability since it was sampled."""


class AdvantageConfig(ClipConfig, DistillationConfig):
    type: Literal["advantage"] = "advantage"
    beta: NonNegativeFloat = 1.0
    """The weight of the reverse KL from the teacher, which is subtracted from each token's advantage."""
    old_logprobs: Literal["sampler", "learner"] = "learner"
    """The old policy in PPO's ratio and in the reverse KL."""
    importance_sampling: bool = False
    """Whether to correct for stale samples by truncated importance sampling. It has no effect with `old_logprobs:
    sampler`."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, applies_reward_weight=True)


class TopkKlConfig(DistillationConfig):
    type: Literal["topk_kl"] = "topk_kl"
    direction: Literal["reverse", "forward"] = "reverse"
    """`reverse` is KL(student ‖ teacher), and `forward` is KL(teacher ‖ student), which suits a far teacher."""

    @property
    def needs(self) -> Needs:
        ranked_by: Ranker = "teacher" if self.direction == "forward" else "sampler"
        return replace(super().needs, ranked_by=ranked_by, normalised=True, sampler_top_k_logprobs=False)


def _names_a_function(loss: str) -> str:
    if not split_task(loss):
        raise ValueError("name a function, as file.py:name or package.module:name")
    return loss


class CustomConfig(DistillationConfig):
    type: Literal["custom"] = "custom"
    loss: Annotated[str, AfterValidator(_names_a_function)]
    """[Your loss function](objectives.md#your-own-objective), as `file.py:name` or `package.module:name`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Any settings for your loss function, which reads them as `config.options`."""
    candidates: Ranker | None = None
    """Whose top-k tokens your loss function gets as `tokens.candidates`. By default it gets none."""
    rewards: bool = False
    """Whether your loss function gets each response's advantage within its group, as `tokens.task_advantage`."""

    @property
    def needs(self) -> Needs:
        return replace(
            super().needs,
            teacher_is_optional=True,
            ranked_by=self.candidates,
            rewards=self.rewards,
            user_loss=getattr(self, "loss", None),  # The chart's generator asks an instance that has only its defaults.
        )


class GrpoConfig(ClipConfig, SampledConfig):
    type: Literal["grpo"] = "grpo"
    group_size: Annotated[int, Field(ge=2)] = 8
    scale_by_std: bool = True
    """Whether to divide each advantage by the standard deviation of its group's rewards."""
    cispo: bool = False
    """Whether to use the CISPO loss, which caps the importance weight and leaves every token its gradient."""
    entropy_coeff: NonNegativeFloat = 0.0
    """The weight of the entropy bonus, which keeps the student exploring."""
    kl_coeff: NonNegativeFloat = 0.0
    """The weight of the KL penalty that keeps the student near a reference model."""
    reference: Text = "reference"
    """The entry of `teachers` that serves that reference. Set its `model` to the student's starting model."""

    @property
    def needs(self) -> Needs:
        reference = self.reference if self.kl_coeff else None
        return replace(
            super().needs,
            rewards=True,
            scale_by_std=self.scale_by_std,
            reference=reference,
            entropy=bool(self.entropy_coeff),
        )


class PpoConfig(SampledConfig):
    type: Literal["ppo"] = "ppo"
    reduction: Reduction = "token"
    gamma: Share = 0.99
    """The discount factor for rewards. It applies at every generated token, so use 1 for long responses."""
    gae_lambda: Share = 0.95
    """The lambda of generalised advantage estimation (GAE), which also applies at every token."""
    clip_param: PositiveFloat = 0.2
    """PPO's probability ratio is clipped at 1 ± `clip_param`."""
    vf_coeff: NonNegativeFloat = 0.5
    """The weight of the value head's squared error."""
    entropy_coeff: NonNegativeFloat = 0.01
    """The weight of the entropy bonus, which keeps the student exploring."""
    max_grad_norm: PositiveFloat = 0.5
    """The gradient's norm is clipped to this value or to `training.max_grad_norm`, whichever is lower."""
    epochs: PositiveInt = 2
    """The number of passes that PPO makes over each update's batch."""
    minibatches: PositiveInt = 2
    """The number of optimiser steps in each pass."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, rewards=True, value_head=self, entropy=True, max_grad_norm=self.max_grad_norm)


class SftConfig(LossConfig):
    type: Literal["sft"] = "sft"
    reduction: Reduction = "token"


# The built-in objectives. The loss of each is the file of the trainer's objectives/ that is named after its `type`.
ObjectiveConfig = (
    CandidateConfig
    | ReferenceKlConfig
    | AdvantageConfig
    | TopkKlConfig
    | CustomConfig
    | GrpoConfig
    | PpoConfig
    | SftConfig
)
