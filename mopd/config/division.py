"""Which of a domain's rows are trained on, and which are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Division:
    held_out: Sequence[int] = ()  # the numbers of the `train` rows that are its `eval` rows, in a random order
    left_out: Sequence[int] = ()  # the numbers of the `train` rows that some domain is scored on
    # For "teacher" and "student", the numbers of the `eval` rows that it has trained on, or will.
    seen: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_steered: bool = False  # whether `held_out` passes over rows that `holdout_seed` alone would have chosen
