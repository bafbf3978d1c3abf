"""What every loss takes and returns."""

import torch
from torch import Tensor

from mopd.scorers.tokens import Tokens

__all__ = ["Loss", "Tokens", "entropy"]

Loss = tuple[Tensor, dict[str, Tensor]]


def entropy(logprobs: Tensor) -> Tensor:
    """[T, vocabulary] to [T]. The floor keeps a masked logit from giving 0 times infinity."""
    return -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=-1e9))
