"""Whether the rows have the replies that `training.warmup_answers: data` trains on."""

import heapq
from collections.abc import Sequence

from mopd.base.errors import InputError, blaming
from mopd.config.resolved import ResolvedConfig
from mopd.data import Row
from mopd.episodes.replies import answered, last_reply
from mopd.prepare.checks.data import LONGEST_ROWS, Survey
from mopd.text.tokenizer import Tokenizer, TooLongError

KEY = "training.warmup_answers"


def check_replies(config: ResolvedConfig, surveys: Sequence[Survey], student: Tokenizer) -> list[str]:
    """Returns warnings."""
    if not (names := config.replied_domains):
        return []
    if not config.teaching.distils:
        raise InputError(f"{KEY}: it is for distillation, and {config.objective.type} has no teacher here; remove it")
    if not (config.training.teacher_warmup or (config.is_auto and config.is_open("training.teacher_warmup"))):
        raise InputError(f"{KEY}: the run has no warm-up; set training.teacher_warmup to a number of updates")
    warnings = []
    for survey in (survey for survey in surveys if survey.use.is_trained and survey.use.name in names):
        name, limit = survey.use.name, config.max_tokens(survey.use.name)
        if survey.has_episodes or survey.use.domain.tools:
            raise InputError(
                f"{KEY}: {name} has tools or an environment, whose episodes a row's reply cannot stand for; "
                "use `teacher`, or train on the rows with sft first"
            )
        with blaming(f"domains.{name}.train"):
            longest = heapq.nlargest(LONGEST_ROWS, survey.rows, lambda row: len(str(answered(row)[-1])))
            lengths = {row.where: _tokens(student, row) for row in (survey.at_risk[0], *longest)}
        if lengths[where := max(lengths, key=lengths.__getitem__)] > limit:
            warnings.append(
                f"{where}: the warm-up cuts its reply of {lengths[where]:,} tokens at {limit:,}, as it does any other "
                f"that is longer; raise domains.{name}.max_tokens."
            )
    return warnings


def _tokens(student: Tokenizer, row: Row) -> int:
    with row.blamed():
        try:
            prompt = student.encode_prompt(row.prompt)
        except TooLongError:  # The check of lengths refuses or drops this row.
            return 0
    return len(last_reply(student, row, prompt))
