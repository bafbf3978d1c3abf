"""Whether the student and its teacher can read a split's rows, and whether they fit the context."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from mopd.base.errors import InputError
from mopd.data import Row
from mopd.data.hints import for_teacher, hinted
from mopd.data.row import as_messages
from mopd.prepare.checks.data import LONGEST_ROWS, Survey
from mopd.prepare.checks.teacher_prompts import TeacherPrompts
from mopd.text.tokenizer import UNLIMITED, Tokenizer, TooLongError


class Readers(NamedTuple):
    student: Tokenizer
    theirs: TeacherPrompts | None  # if the domain's teacher reads prompts under its own template
    teacher: Tokenizer | None  # if that teacher has files here
    of_images: TeacherPrompts | None = None  # A teacher reads every prompt with images in its own way.


def check_lengths(survey: Survey, readers: Readers, context: int, notes: list[str], warnings: list[str]) -> int:
    """Checks that the split's rows fit the context. Returns the length in tokens of the longest row that is kept."""
    use = survey.use
    name, split, hint, sft, drops = use.name, use.split, use.hint, use.is_sft, use.rules.sampling.overlong == "drop"
    student, theirs, teacher, of_images = readers
    answers = teacher if use.teacher_answers else None
    room = context - (not sft)

    def tokens(row: Row) -> int:
        with row.blamed():
            try:
                if sft:
                    return len(student.encode_conversation(row.conversation)[0])
                prompt = hinted(row.prompt, row, hint) if use.is_trained else for_teacher(row, hint).prompt
                if own := theirs or (of_images if row.has_images else None):
                    return max(len(student.encode_prompt(row.prompt)), len(own.encode(as_messages(prompt))))
                return max(len(reader.encode_prompt(prompt)) for reader in (student, answers) if reader)
            except TooLongError:
                if drops:
                    return UNLIMITED + 1
                raise
            except ValueError as error:
                if columns := [name for name in ("system", "tools") if row.column(name)]:
                    cure = f"if `{columns[0]}` is not meant for the model, name it in the domain's `ignore_columns`"
                    raise ValueError(f"{error}; {cure}") from error
                raise

    lengths, count = {row.where: tokens(row) for row in survey.at_risk}, len(survey.rows)
    cautions: dict[str, str] = {}
    for row in (row for row in survey.at_risk if lengths[row.where] <= room):
        with row.blamed():
            for caution in student.cautions(row.conversation if sft else as_messages(row.prompt), has_reply=sft):
                cautions.setdefault(caution, row.where)
    warnings += [f"{where}: {caution}." for caution, where in cautions.items()]
    overlong: list[str] = []
    where = max(lengths, key=lengths.__getitem__)
    longest = lengths[where]
    if survey.sizes is not None and (drops or longest <= room):
        where, longest = "", 0
        for row in _may_not_fit(survey, tokens, room):
            if (length := lengths.get(row.where) or tokens(row)) > room and drops:
                overlong.append(row.where)
            elif length > longest:
                where, longest = row.where, length
                if longest > room:
                    break
    if len(overlong) == count:
        raise InputError(f"domains.{name}.{split}: no row fits a context of {context}; shorten the rows")
    if overlong:
        warnings.append(
            f"domains.{name}.{split}: {len(overlong):,} of {count:,} rows do not fit a context of {context}, and are "
            f"dropped (such as {overlong[0]})."
        )
    if longest > room:
        raise InputError(
            f"{where}: its {longest} tokens do not fit a context of {context}; shorten or remove the row, "
            "or set `sampling.overlong: drop`"
        )
    if use.is_trained and not sft and longest + use.rules.max_tokens(name) > context:
        warnings.append(f"{where}: a context of {context} leaves {context - longest} tokens for the response.")
    route = f", teacher {use.teacher}" if use.is_trained and use.teacher else ""
    notes.append(f"{name} {split}: {count - len(overlong):,} rows of up to about {longest} tokens{route}")
    return longest


def _may_not_fit(survey: Survey, tokens: Callable[[Row], int], room: int) -> Iterator[Row]:
    """The rows whose bytes could pass the context, longest first, and then the longest of the others.

    A text has no more tokens than bytes. A template adds no more to a row than the tokens of the shortest row of the
    same form, which has as many turns, and so as many of the template's own words, and images of the same sizes.
    """
    assert survey.sizes is not None and survey.forms is not None
    order = np.argsort(-survey.sizes, kind="stable")
    _, firsts = np.unique(survey.forms[order[::-1]], return_index=True)
    added = np.array([tokens(survey.rows[index]) for index in order[::-1][firsts].tolist()], np.int64)
    if survey.images.shown:
        order = np.argsort(-(survey.sizes + added[survey.forms]), kind="stable")
    could = (survey.sizes + added[survey.forms] > room)[order]
    return (survey.rows[int(index)] for index in chain(order[could], order[~could][:LONGEST_ROWS]))
