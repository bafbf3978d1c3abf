"""Which rows fit every model that must answer them."""

from collections.abc import Iterable, Mapping

from mopd.base.errors import InputError
from mopd.config import DomainConfig, HintConfig, SamplingConfig, StudentConfig, TeacherConfig
from mopd.config.servers import Task
from mopd.data import Row
from mopd.data.hints import for_teacher
from mopd.environments import ENVIRONMENTS
from mopd.runs.stored_models import described_student, described_teachers
from mopd.text.tokenizer import Tokenizer, TooLongError


class Room:
    """The context in which both a student and its teacher have to answer."""

    def __init__(self, student: Tokenizer, teacher: Tokenizer, limit: int | None) -> None:
        self._student, self._teacher = student, teacher
        self.context = min(student.context, teacher.context, limit or student.context)

    @classmethod
    def load(cls, student: StudentConfig, teacher: Mapping[str, TeacherConfig], sampling: SamplingConfig) -> "Room":
        """`teacher` has the domain's teacher under its name, if there is one."""
        ours = Tokenizer(described_student(student), sampling)
        theirs = (Tokenizer.for_teacher(t, sampling) for t in described_teachers(teacher).values() if t.model)
        return cls(ours, next(theirs, ours), sampling.context)

    def fits(self, row: Row, task: Task | None, hint: HintConfig | None = None) -> bool:
        if task in ENVIRONMENTS:
            return True
        try:
            prompts = (
                self._student.encode_prompt(row.prompt),
                self._teacher.encode_prompt(for_teacher(row, hint).prompt),
            )
        except TooLongError:
            return False
        except (InputError, ValueError):  # Keep it: it is an environment's row, or its error is reported later.
            return True
        return max(map(len, prompts)) < self.context


def fitting(
    name: str, domain: DomainConfig, rows: Iterable[Row], most: int | None, room: Room
) -> tuple[list[Row], int]:
    """Returns the first `most` rows that fit, and the number skipped."""
    kept, dropped = list[Row](), 0
    for row in rows:
        if len(kept) == most:
            break
        if room.fits(row, domain.task, domain.hint):
            kept.append(row)
        else:
            dropped += 1
    if not kept:
        raise InputError(f"domains.{name}: none of its held-out rows fits a context of {room.context}")
    return kept, dropped
