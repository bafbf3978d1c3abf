"""Whether the student and its teacher can read a split's rows, and whether they fit the context."""

import numpy as np

from mopd.base.errors import InputError
from mopd.checks.data import Survey
from mopd.checks.teacher_prompts import TeacherPrompts
from mopd.config import RunConfig
from mopd.data import Row
from mopd.data.hints import hinted
from mopd.data.row import as_messages
from mopd.models.tokenizer import UNLIMITED, Tokenizer, TooLongError

# Overlong rows are counted from the longest in bytes downward, until this many in a row have fitted.
FITTING_ROWS = 1024


def check_lengths(
    config: RunConfig,
    student: Tokenizer,
    name: str,
    split: str,
    survey: Survey,
    context: int,
    notes: list[str],
    warnings: list[str],
    theirs: TeacherPrompts | None = None,
) -> int:
    """Checks that the split's rows fit the context. Returns the length in tokens of the longest row that is kept.

    `theirs` is given if the domain's teacher reads prompts under its own template.
    """
    sft, drops = split == "train" and not config.samples, config.sampling.overlong == "drop"
    hint = config.domains[name].hint if split == "train" and name in config.routes else None
    room = context - (not sft)

    def tokens(row: Row) -> int:
        with row.blamed():
            try:
                if sft:
                    return len(student.encode_conversation(row.conversation)[0])
                prompt = hinted(row.prompt, row, hint)
                if theirs:
                    return max(len(student.encode_prompt(row.prompt)), len(theirs.encode(prompt)))
                return len(student.encode_prompt(prompt))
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
    if drops and survey.sizes is not None and max(lengths.values()) > room:
        overlong, fitted, lengths = [], 0, {}
        for index in np.argsort(-survey.sizes, kind="stable"):
            if (length := tokens(row := survey.rows[int(index)])) > room:
                overlong.append(row.where)
                fitted = 0
            else:
                lengths[row.where], fitted = length, fitted + 1
            if fitted == FITTING_ROWS:
                break
        if not lengths:
            raise InputError(f"domains.{name}.{split}: no row fits a context of {context}; shorten the rows")
        count -= len(overlong)
        warnings.append(
            f"domains.{name}.{split}: {len(overlong):,} of {len(survey.rows):,} rows do not fit a context of "
            f"{context}, and are dropped (such as {next(iter(overlong), survey.at_risk[0].where)})."
        )
    where = max(lengths, key=lengths.__getitem__)
    if (longest := lengths[where]) > room:
        raise InputError(
            f"{where}: its {longest} tokens do not fit a context of {context}; shorten or remove the row, "
            "or set `sampling.overlong: drop`"
        )
    if split == "train" and not sft and longest + config.max_tokens(name) > context:
        warnings.append(f"{where}: a context of {context} leaves {context - longest} tokens for the response.")
    teacher = f", teacher {config.routes[name]}" if split == "train" and config.routes else ""
    notes.append(f"{name} {split}: {count:,} rows of up to about {longest} tokens{teacher}")
    return longest
