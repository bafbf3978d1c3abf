"""Whether a teacher can score a student's tokens, and under whose chat template it reads them."""

from mopd.base.errors import InputError
from mopd.config import SamplingConfig
from mopd.config.teaching import Teaching
from mopd.v1.teacher_pb2 import DescribeResponse


def compare_teacher(
    teaching: Teaching, sampling: SamplingConfig, name: str, student: DescribeResponse, teacher: DescribeResponse
) -> list[str]:
    """`compare_tokens` for a run's teacher. A reference model only has to share the vocabulary."""
    read_by = [other for other, entry in teaching.references.items() if entry == name] + [name] * (
        name in teaching.routed
    )
    if all(teaching.teachers[other].vocabulary == "own" for other in read_by or [name]):
        if not teacher.stop_ids:
            raise InputError(f"teachers.{name}: it has no stop token with which to score the end of a reply")
        return []
    warnings = compare_tokens(
        name, student, teacher, teaching.teachers[name].chat_template or "own", merges_stops(teaching, sampling)
    )
    return warnings if name in teaching.routed else []


def templates_differ(student: DescribeResponse, teacher: DescribeResponse) -> bool:
    """One template writes different prompts for two models whose `bos_token` or `eos_token` differs, if it reads it."""
    ours, theirs = student.template_tokens, teacher.template_tokens
    return student.chat_template != teacher.chat_template or any(ours[k] != theirs[k] for k in ours if k in theirs)


def reads_own_template(teaching: Teaching, name: str, student: DescribeResponse, teacher: DescribeResponse) -> bool:
    """Whether this teacher's prompts are made with its own template. Otherwise it reads the student's very ids."""
    settings = teaching.teachers[name]
    if "own" in (settings.chat_template, settings.vocabulary):
        return True
    # A KL penalty compares the student with its reference on one and the same prompt.
    return not (settings.chat_template or teaching.is_reference) and templates_differ(student, teacher)


def compare_reference(name: str, teacher: DescribeResponse, reference: DescribeResponse) -> None:
    """The reference model of a teacher with its own vocabulary reads that teacher's tokens."""
    if any(reference.tokens.get(i) != token for i, token in teacher.tokens.items()):
        raise InputError(f"teachers.{name}.extrapolate.reference: it must have the same tokenizer as {name}")


def merges_stops(teaching: Teaching, sampling: SamplingConfig) -> bool:
    return teaching.distils and sampling.merge_stops is not False


def compare_tokens(
    name: str, student: DescribeResponse, teacher: DescribeResponse, template: str = "student", one_stop: bool = False
) -> list[str]:
    """Raises InputError if any of the student's token ids means something else to the teacher. Returns warnings."""
    ours, theirs = student.tokens, teacher.tokens
    differing = () if _only_tokens(student) == _only_tokens(teacher) else (i for i in ours if theirs.get(i) != ours[i])
    if (i := min(differing, default=None)) is not None:
        meaning = f"is {theirs[i]!r} to the teacher" if i in theirs else "the teacher does not have it"
        raise InputError(
            f"teacher {name} does not share the student's tokenizer: id {i} is {ours[i]!r} to the student, and "
            f"{meaning}. Use a teacher with the same vocabulary, or distil from this one with "
            f"teachers.{name}.vocabulary=own."
        )
    warnings = []
    if set(student.stop_ids) != set(teacher.stop_ids) and not (
        one_stop and set(teacher.stop_ids) < set(student.stop_ids)
    ):
        student_ends, teacher_ends = (
            ", ".join(f"{i} ({model.tokens[i]!r})" for i in model.stop_ids) or "nothing" for model in (student, teacher)
        )
        warning = f"the student ends its turn on id {student_ends}; teacher {name} on id {teacher_ends}."
        if unheard := sorted(i for i in set(teacher.stop_ids) - set(student.stop_ids) if i in ours):
            cure = (
                "A new run counts them as one action, and adds"
                if one_stop
                else "The student will learn not to stop: set"
            )
            warning += f" {cure} sampling.stop_token_ids={unheard}."
        warnings.append(warning)
    if templates_differ(student, teacher) and template == "student":
        warnings.append(
            f"teacher {name} has another chat template than the student, whose prompts it will score; "
            f"set teachers.{name}.chat_template=own to format them with the teacher's template."
        )
    return warnings


def _only_tokens(description: DescribeResponse) -> DescribeResponse:
    """protobuf compares two messages far sooner than Python compares their maps."""
    (bare := DescribeResponse()).CopyFrom(description)
    for field, _ in description.ListFields():
        if field.name != "tokens":
            bare.ClearField(field.name)  # type: ignore[arg-type]
    return bare
