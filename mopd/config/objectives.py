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
    """How the tokens' losses are averaged. `sequence` averages over each response and then over responses, so every
    response counts equally. `token` averages over all of the update's tokens, so long responses count for more."""

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def is_own(self) -> bool:
        """Whether the loss is the user's function, or that of an objective which a package registers."""
        return bool(self.needs.user_loss) or type(self).__module__ != __name__


class SampledConfig(LossConfig):
    group_size: PositiveInt = 1
    """The number of responses that the student generates for each prompt. It must be 2 or more where rewards are
    compared within a group, and each domain's `samples_per_update` must be a multiple of it."""

    @property
    def needs(self) -> Needs:
        return Needs(samples=True, group_size=self.group_size)


class ClipConfig(Section):
    clip_low: PositiveFloat = 0.2
    """Lower bound of PPO's probability ratio: the ratio is clipped at 1 - `clip_low`."""
    clip_high: PositiveFloat = 0.2
    """Upper bound of PPO's probability ratio: the ratio is clipped at 1 + `clip_high`."""


class DistillationConfig(SampledConfig):
    top_k: Annotated[int, Field(ge=1, le=limits.CANDIDATES)] = 16
    """The number of most likely tokens (candidates) that the teacher scores at each position. It is used by
    `candidate`, by `topk_kl`, by `custom` with `candidates`, and by `domain_weights: gap`. Raise it if
    `candidate_mass` in the metrics is low."""
    domain_weights: DomainWeights = "none"
    """How [the domains are weighted](objectives.md#domain-weights) in the loss. `none` gives every domain the weight 1.
    `static` gives each domain its `share` of the loss. `gap` does too, and then favours the domains in which the
    student is furthest from its teacher."""
    task_reward_weight: NonNegativeFloat = 0.0
    """The weight of [the task's reward](objectives.md#adding-the-tasks-reward) beside the distillation loss. Above 0,
    every trained domain needs a `task`, and `group_size` must be 2 or more. A domain may set its own weight."""

    @property
    def needs(self) -> Needs:
        return replace(
            super().needs,
            teacher=True,
            top_k=self.top_k,
            domain_weights=self.domain_weights,
            task_reward_weight=self.task_reward_weight,
        )

    @property
    def ranked_by(self) -> Ranker | None:
        return self.needs.ranked_by


class CandidateConfig(ClipConfig, DistillationConfig):
    type: Literal["candidate"] = "candidate"
    refresh: bool = True
    """Compute each top-k token's advantage from the student's current log-probabilities. If it is false, the advantage
    comes from those that `old_logprobs` names."""
    old_logprobs: Literal["sampler", "learner"] = "sampler"
    """The old policy in PPO's probability ratio. `sampler` takes the log-probabilities that were recorded during
    generation. `learner` takes the trainer's own before the update, so the ratio is 1."""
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
    """The trust region. A token gets no gradient from the teacher once the student's probability of it is more than
    `max_probability_drop` below the probability with which it was sampled."""
    drift_penalty: NonNegativeFloat = 0.001
    """The weight of a penalty on drift: the squared difference between the student's log-probability of each token now
    and when the token was sampled."""


class AdvantageConfig(ClipConfig, DistillationConfig):
    type: Literal["advantage"] = "advantage"
    beta: NonNegativeFloat = 1.0
    """The weight of the reverse KL from the teacher, which is subtracted from each token's advantage."""
    old_logprobs: Literal["sampler", "learner"] = "learner"
    """The old policy in PPO's probability ratio and in the reverse KL. `sampler` takes the log-probabilities that were
    recorded during generation. `learner` takes the trainer's own before the update, so the ratio is 1."""
    importance_sampling: bool = False
    """Correct for stale samples with truncated importance sampling. Each token's loss is multiplied by the old policy's
    probability over the sampler's, up to 2. It has no effect with `old_logprobs: sampler`."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, applies_reward_weight=True)


class TopkKlConfig(DistillationConfig):
    type: Literal["topk_kl"] = "topk_kl"
    direction: Literal["reverse", "forward"] = "reverse"
    """The direction of the KL. `reverse` is KL(student ‖ teacher) over the sampler's top-k tokens. `forward` is
    KL(teacher ‖ student) over the teacher's top-k tokens; use it when the teacher is far from the student."""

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
    """Give your loss function each response's advantage within its group, as `tokens.task_advantage`. Every trained
    domain then needs a `task`, and `group_size` must be 2 or more."""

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
    """Divide each response's advantage by the standard deviation of its group's rewards. If it is false, the advantage
    is the reward minus the group's mean."""
    cispo: bool = False
    """Use the CISPO loss, which caps the importance weight at 1 + `clip_high`. Unlike PPO's clipping, it leaves every
    token its gradient."""
    entropy_coeff: NonNegativeFloat = 0.0
    """The weight of the entropy bonus, which keeps the student exploring."""
    kl_coeff: NonNegativeFloat = 0.0
    """The weight of the KL penalty that keeps the student near a reference model. Above 0, `teachers` needs the entry
    that `reference` names."""
    reference: Text = "reference"
    """The name of the entry of `teachers` that serves the reference model for `kl_coeff`. Set that entry's `model` to
    the student's starting model."""

    @property
    def needs(self) -> Needs:
        reference = self.reference if self.kl_coeff else None
        return replace(super().needs, rewards=True, scale_by_std=self.scale_by_std, reference=reference)


class PpoConfig(SampledConfig):
    type: Literal["ppo"] = "ppo"
    reduction: Reduction = "token"
    gamma: Share = 0.99
    """The discount factor for rewards. It applies at every generated token, so use 1 for long responses."""
    gae_lambda: Share = 0.95
    """The lambda of generalised advantage estimation (GAE), which applies at every generated token. Lower values rely
    more on the value head, and higher values on the rewards."""
    clip_param: PositiveFloat = 0.2
    """Both bounds of PPO's probability ratio: the ratio is clipped at 1 - `clip_param` and 1 + `clip_param`."""
    vf_coeff: NonNegativeFloat = 0.5
    """The weight of the value head's loss, which is its squared error against the returns."""
    entropy_coeff: NonNegativeFloat = 0.01
    """The weight of the entropy bonus, which keeps the student exploring."""
    max_grad_norm: PositiveFloat = 0.5
    """The gradient's norm is clipped to this value or to `training.max_grad_norm`, whichever is lower."""
    epochs: PositiveInt = 2
    """The number of passes that PPO makes over each update's batch."""
    minibatches: PositiveInt = 2
    """The number of minibatches into which each of PPO's passes splits the batch. Each is one optimiser step."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, rewards=True, value_head=self, max_grad_norm=self.max_grad_norm)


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
