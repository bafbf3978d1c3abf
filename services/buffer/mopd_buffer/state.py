"""What the ledger remembers, and its form in the store."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from mopd.v1.buffer_pb2 import Progress


class Record:
    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**json.loads(data))


@dataclass
class Slot(Record):
    """The place of one prompt in one update."""

    update: int
    index: int
    domain: str
    position: int  # in the domain's prompt order
    state: Literal["open", "leased", "filled"] = "open"
    lease_id: str = ""
    replica: str = ""
    deadline: float = 0.0
    leased_at: float = 0.0
    expiries: int = 0  # of this prompt's leases
    dropped: list[tuple[int, str]] = field(default_factory=list)  # earlier prompts of this slot: position, reason
    size: int = 0  # of its payload, in bytes
    scoring: bool = False  # whether its replica last said that its samples were with a teacher
    gathered: bool = False  # whether its samples are generated, for teachers that take turns
    failure: str = ""  # the run's first error of a task, if it happened in this slot

    @property
    def key(self) -> str:
        return f"slot:{self.update}:{self.index}"

    def is_held(self, now: float) -> bool:
        return self.state == "leased" and now < self.deadline

    def is_generated(self, now: float) -> bool:
        return self.state == "filled" or (self.gathered and self.is_held(now))


@dataclass
class Counters(Record):
    issued: int
    cursors: dict[str, int]  # each domain's next position
    wasted: dict[str, int] = field(default_factory=dict)


def settle(before: Progress, slots: Iterable[Slot]) -> Progress:
    """The progress once these slots are trained."""
    after = Progress()
    after.CopyFrom(before)
    for slot in slots:
        domain = after.domains[slot.domain]
        after.first_failure = after.first_failure or slot.failure
        domain.trained += 1
        domain.settled.append(slot.position)
        for position, reason in slot.dropped:
            domain.dropped[reason] += 1
            domain.settled.append(position)
    for domain in after.domains.values():
        settled = set(domain.settled)
        while domain.floor in settled:
            settled.remove(domain.floor)
            domain.floor += 1
        domain.settled[:] = sorted(settled)
    return after
