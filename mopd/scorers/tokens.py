"""What a loss reads of the samples and their scores, token by token."""

from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from mopd.scorers.alignment import UNALIGNED


@dataclass(frozen=True)
class Tokens:
    """T trained tokens, from any number of samples. An array that the run does not collect is zeros, or has K = 0."""

    ids: Tensor  # [T], the sampled token
    sampler: Tensor  # [T], its log-probability when it was sampled
    teacher: Tensor  # [T], its log-probability under the teacher
    candidates: Tensor  # [T, K], the sampler's top K, or the teacher's if the objective asks for those
    sampler_candidates: Tensor  # [T, K], their log-probabilities when sampling; K = 0 if the teacher chose them
    teacher_candidates: Tensor  # [T, K], their log-probabilities under the teacher
    task_advantage: Tensor  # [T]: of the sample within its group, or in PPO of the token
    returns: Tensor = field(default_factory=lambda: torch.zeros(0))  # [T] in PPO
    values: Tensor = field(default_factory=lambda: torch.zeros(0))  # [T] in PPO, with their gradient
    # [T], the `task_reward_weight` of each token's domain. It is empty unless some domain has its own.
    reward_weight: Tensor = field(default_factory=lambda: torch.zeros(0))
    signals: dict[str, Tensor] = field(default_factory=dict)  # `Sample.signals`; read them with `signal`

    @classmethod
    def of(cls, **columns: Tensor) -> "Tokens":
        """The columns that are not given are empty."""
        empty = {column.name: torch.zeros(0) for column in fields(cls) if column.name != "signals"}
        return cls(**empty | columns, signals={})

    def __getitem__(self, positions: slice) -> "Tokens":
        columns = {name: tensor[positions] for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}
        return replace(self, **columns, signals={name: tensor[positions] for name, tensor in self.signals.items()})

    def signal(self, name: str, *shape: int) -> Tensor:
        """A named array [T, *shape] from a scorer. It is zero at the tokens of samples that do not have it.

        Domains may have different scorers, so a whole micro-batch may lack a signal that others have.
        """
        if name in self.signals:
            return self.signals[name]
        return torch.zeros(self.ids.shape[0], *shape, device=self.ids.device)

    @property
    def aligned(self) -> Tensor:
        """[T]: 0 where a teacher with another tokenizer could not score the token, and otherwise 1."""
        return 1 - Tokens.signal(self, UNALIGNED)  # It means the same in a run that has no such teacher.

    def weight_of_reward(self, objectives: float) -> Tensor | float:
        return self.reward_weight if len(self.reward_weight) else objectives

    def chosen(self, logprobs: Tensor) -> Tensor:
        """The sampled tokens' entries [T] in log-probabilities [T, vocabulary]."""
        return logprobs.gather(1, self.ids[:, None]).squeeze(1)
