"""A prompt, one response to it, and their named arrays."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from statistics import fmean
from typing import Annotated, Any, get_args

import numpy as np

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.samples.prompt import Prompt

INT, FLOAT, FLAG = "<i4", "<f4", "?"


class Axis(StrEnum):
    """The tokens for which an array has a row each."""

    PROMPT = "prompt"
    RESPONSE = "response"
    BOTH = "prompt and response"
    READ = "input"  # all but the response's last, from which nothing is predicted


@dataclass(frozen=True)
class ArrayType:
    dtype: str
    axis: Axis = Axis.RESPONSE
    narrows: bool = False  # It takes a byte for each value if that is enough.

    def cast(self, values: Array) -> Array:
        return np.ascontiguousarray(values, "u1" if self.narrows and values.max(initial=0) < 256 else self.dtype)


@dataclass(frozen=True)
class Versions:
    """Of the weights that sampled a response."""

    oldest: int
    is_mixed: bool  # The response ended under another version than it began with.


@dataclass(eq=False)
class Outline(ABC):
    """What is known of a sample without its arrays, which may still lie in a file. It is enough to plan an update."""

    id: str
    domain: str
    reward: float | None = field(default=None, kw_only=True)
    truncated: bool = field(default=False, kw_only=True)
    failed: bool = field(default=False, kw_only=True)  # The task raised an error, or timed out.
    metrics: dict[str, float] = field(default_factory=dict, kw_only=True)  # reported by the task
    seconds: dict[str, float] = field(default_factory=dict, kw_only=True)  # that the sample's group spent in each stage
    # Only on a group's first sample: whether each `<role>/<fast path>` was used, or the reason why it was not.
    fast_paths: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def length(self) -> int:
        """Of the prompt and the response together."""

    @property
    @abstractmethod
    def active_tokens(self) -> int: ...

    @property
    @abstractmethod
    def sampled_by(self) -> Versions | None: ...

    @property
    @abstractmethod
    def array_names(self) -> Collection[str]: ...

    @property
    @abstractmethod
    def origin(self) -> Hashable:
        """Samples of the same origin have the same prompt."""

    @abstractmethod
    def read(self, only: Collection[str] | None = None) -> "Sample":
        """The sample with its tokens and mask, and at least the other arrays that `only` names: by default, all."""

    @property
    def signal_names(self) -> set[str]:
        return set(self.array_names) - ARRAYS.keys()


@dataclass(eq=False)
class Sample(Outline):
    """A prompt of P tokens and one response of T tokens, with the top K tokens (candidates) at each position.

    In an episode of several turns, the response also holds the environment's tokens, which the mask leaves out.
    A sample for SFT has no log-probabilities, since no model sampled or scored it.
    """

    prompt: Prompt
    response: Annotated[Array, ArrayType(INT)]  # [T]
    mask: Annotated[Array, ArrayType(FLAG)]  # [T], true where the token carries loss
    logprobs: Annotated[Array | None, ArrayType(FLOAT)] = None  # [T], the student's, when it sampled each token
    versions: Annotated[Array | None, ArrayType(INT)] = None  # [T], of the weights that sampled each token
    candidates: Annotated[Array | None, ArrayType(INT)] = None  # [T, K], the sampler's top K or the teacher's
    candidate_logprobs: Annotated[Array | None, ArrayType(FLOAT)] = None  # [T, K]
    teacher_logprobs: Annotated[Array | None, ArrayType(FLOAT)] = None  # [T]
    teacher_candidate_logprobs: Annotated[Array | None, ArrayType(FLOAT)] = None  # [T, K]
    rewards: Annotated[Array | None, ArrayType(FLOAT)] = None  # [T], on each turn's last token, if several
    # [P + T - 1, layers with experts, experts for each token], in rising order: those that the sampler chose
    routes: Annotated[Array | None, ArrayType("<u2", Axis.READ, narrows=True)] = None
    # Further arrays, [T] or [T, ...], by name. A loss reads one with `Tokens.signal(name)`.
    signals: dict[str, Array] = field(default_factory=dict)
    # The chat messages behind each stretch of the environment's tokens. Scorers read them, and they are not sent on.
    said: list[list[dict[str, Any]]] = field(default_factory=list)
    # The response as chat messages, for people to read. It is empty unless there is an environment or a tool.
    turns: list[dict[str, Any]] = field(default_factory=list)
    failure: str = ""  # why its task failed, if it is trained on all the same; it goes to the ledger, not the trainer

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: values for name in ARRAYS if (values := getattr(self, name)) is not None} | self.signals

    def attach(self, arrays: Mapping[str, Array]) -> None:
        """Stores arrays by name: each in the field of that name if there is one, and else as a signal."""
        lengths = {Axis.PROMPT: len(self.prompt), Axis.RESPONSE: len(self.response)}
        lengths |= {Axis.BOTH: self.length, Axis.READ: self.length - 1}
        for name, values in arrays.items():
            kind = ARRAYS.get(name, SIGNAL)
            rows = lengths[kind.axis]
            if values.shape[:1] != (rows,):
                raise ValueError(
                    f"the array {name} of sample {self.id} has the shape {list(values.shape)}, "
                    f"and needs one row for each of the {rows} {kind.axis} tokens"
                )
            (vars(self) if name in ARRAYS else self.signals)[name] = kind.cast(values)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def active_tokens(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def sampled_by(self) -> Versions | None:
        versions = self.versions
        return None if versions is None else Versions(int(versions.min()), bool(versions[0] != versions[-1]))

    @property
    def array_names(self) -> Collection[str]:
        return self.arrays.keys()

    @property
    def origin(self) -> Hashable:
        return self.prompt

    def read(self, only: Collection[str] | None = None) -> "Sample":
        return self


# The arrays that have a field in `Sample`. A new one needs only its line there, and any other name is a signal.
ARRAYS = {part.name: kind for part in fields(Sample) for kind in get_args(part.type) if isinstance(kind, ArrayType)}
SIGNAL = ArrayType(FLOAT)

Group = list[Sample]
Outlines = Sequence[Outline]  # a group as the trainer holds it


def mean_metrics(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the episodes that report it. Of too many metrics, the most often reported are kept."""
    values = defaultdict(list)
    for report in reports:
        for name, value in report.items():
            values[name].append(value)
    kept = sorted(values, key=lambda name: (-len(values[name]), name))[: limits.METRICS]
    return {name: fmean(values[name]) for name in sorted(kept)}
