"""The checks that read every row, in one pass that keeps two numbers for each."""

import math
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mopd.base.errors import InputError, blaming
from mopd.config.domains import UNREAD
from mopd.config.episode_rules import EpisodeRules
from mopd.config.phase import Phase
from mopd.data import Messages, Row
from mopd.data.cells import is_blank
from mopd.data.columns import refusal, unread
from mopd.data.hints import for_teacher, hinted
from mopd.data.images import MARK
from mopd.data.messages import NOT_IMAGES, OTHER_TOOLS
from mopd.data.row import as_messages
from mopd.data.shaping import Shaper
from mopd.environments import ENVIRONMENTS
from mopd.episodes.referee import NO_IMAGES, judges_training, try_task
from mopd.prepare.checks.images import Sightings
from mopd.prepare.checks.templated import Frames
from mopd.prepare.checks.use import Use
from mopd.runs.dividing import Rows
from mopd.tasks import TASKS
from mopd.tasks.answers import END_THINK

# Tokenising a large file would take minutes, so of the rows that must fit, only this many of the longest are.
LONGEST_ROWS = 32
# A chat template may fail on one kind of row, such as those with tool calls, so one row of each kind is tried too.
KINDS = 128
# This many rows, spread over the file, have their own reply graded against their label.
LABELS_TRIED = 256


@dataclass
class Survey:
    use: Use
    rows: Sequence[Row]
    at_risk: list[Row]  # the first row, the first of each other kind, and then the longest
    sizes: np.ndarray | None = None  # each row's bytes of text; an environment's rows have none
    forms: np.ndarray | None = None  # a number shared by rows of one kind, count of turns and sizes of images
    images: Sightings = field(default_factory=Sightings)

    @property
    def has_episodes(self) -> bool:
        return self.sizes is None


def survey_data(
    read: Rows, phase: Phase, rules: EpisodeRules, frames: Frames | None = None
) -> tuple[list[Survey], list[str]]:
    """A survey of each domain's splits, and warnings. Raises InputError for the first bad row."""
    surveys: list[Survey] = []
    warnings: list[str] = []
    for (name, split), rows in read.items():
        use = Use(name, split, phase, rules)
        judges = not use.is_trained or judges_training(phase, rules, name)
        opening = None if use.is_sft else try_task(rules, name, rows[0], judges)
        if opening and use.domain.system_prompt and isinstance(use.domain.task, str):
            raise InputError(f"domains.{name}.system_prompt: an environment writes its own messages; remove it")
        with blaming(f"domains.{name}.{split if getattr(use.domain, split) else 'holdout'}"):
            surveys.append(_survey_episodes(use, rows, opening) if opening else _survey(use, rows, warnings, frames))
    return surveys, warnings


def _survey_episodes(use: Use, rows: Sequence[Row], opening: Row) -> Survey:
    """The user's own environment may be costly to start, so it is tried on the first row alone."""
    for row in rows:
        if row.has_images:
            raise InputError(f"{row.where}: {NO_IMAGES}")
        if isinstance(use.domain.task, str) and use.domain.task in ENVIRONMENTS:
            with row.blamed():
                ENVIRONMENTS[use.domain.task](row.fields)
        hinted(opening.prompt, row, use.hint if use.is_trained else None)
    return Survey(use, rows, [Row(opening.where, rows[0].fields | opening.fields)])


def _survey(use: Use, rows: Sequence[Row], warnings: list[str], frames: Frames | None) -> Survey:
    name, split, domain, teacher, hint, sft = use.name, use.split, use.domain, use.teacher, use.hint, use.is_sft
    template_args = use.rules.sampling.chat_template_args
    task = str(domain.task) if domain.task in TASKS and not sft else None
    sizes, forms, numbers = array("i"), array("i"), dict[object, int]()
    placed = Shaper(domain).placed
    images = Sightings()
    kinds: dict[object, int] = {}  # the first row of each
    unused: dict[str, str] = {}  # each warning, and the first row that it is about
    for row in rows:
        messages = row.conversation if sft else as_messages(row.prompt)
        if "tools" in row.fields or "system" in row.fields:
            for what in _unused_columns(row, messages, domain.system_prompt):
                unused.setdefault(what, row.where)
        is_framed = frames and frames.check(row, messages, teacher, bool(hint))
        if task:
            row.grader(task)
        if hint:
            read = hinted(messages, row, hint) if split == "train" else as_messages(for_teacher(row, hint).prompt)
        text = "".join([message["content"] for message in (read if hint else messages)])
        if not row.fields.keys().isdisjoint(UNREAD):
            for column, cause in unread(row.fields, text + (row.reply or ""), template_args):
                if column not in placed:
                    raise InputError(f"{row.where}: {refusal(column, cause)}")
        size, first, last = len(text) if text.isascii() else _bytes(text), messages[0], messages[-1]
        if len(messages) <= 2 and len(first) == len(last) == 2 and type(messages) is list:
            kind: object = (len(messages), first["role"], last["role"])
        else:
            kind, size = _kind(messages), size + _other_bytes(messages)
        shapes = images.add(row, messages) if MARK in text or NOT_IMAGES in row.fields else ()
        kind = (kind, is_framed, "<" in text and ("<|" in text, END_THINK in text, MARK in text, len(shapes)))
        if len(kinds) < KINDS:
            kinds.setdefault(kind, len(sizes))
        sizes.append(size)
        forms.append(numbers.setdefault((kind, len(messages), shapes), len(numbers)))
    warnings += [f"domains.{name}.{split}: {what} ({where})." for what, where in unused.items()]
    if task in ("exact", "choice") and not domain.fields.label:
        _check_labels(task, rows)
    longest = np.argsort(-np.asarray(sizes), kind="stable")[:LONGEST_ROWS]
    at_risk = [rows[index] for index in dict.fromkeys([*kinds.values(), *longest.tolist()])]
    at_risk += [images.largest] if images.largest else []
    return Survey(use, rows, at_risk, np.asarray(sizes), np.asarray(forms), images)


def _check_labels(task: str, rows: Sequence[Row]) -> None:
    """Refuses labels against which the rows' own replies are all wrong, as they are if `label` is a class's number."""
    spread = (rows[index] for index in range(0, len(rows), math.ceil(len(rows) / LABELS_TRIED)))
    replied = [row for row in spread if row.reply]
    if replied and not any(row.grader(task)(str(row.reply)) for row in replied):
        row = replied[0]
        raise InputError(
            f"{row.where}: {task} gives 0 to the row's own reply {str(row.reply)[:60]!r}, since its label is "
            f"{str(row.label)[:60]!r}, and so it does in every row that was tried; set `fields.label` to the column "
            "that holds the right answer, even if that is this one"
        )


def _kind(messages: Messages) -> object:
    def describe(m: dict[str, Any]) -> object:
        content, calls = m["content"], len(m.get("tool_calls", ()))
        return m["role"], frozenset(m), bool(content), END_THINK in content, min(calls, 2)

    return frozenset(map(describe, messages[:-1])), describe(messages[-1]), bool(getattr(messages, "tools", None))


def _bytes(text: str) -> int:
    """Some tokenizers normalise a text first, which spells out characters such as ㍿."""
    return max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))


def _other_bytes(messages: Messages) -> int:
    """The bytes of tools, tool calls and reasoning, which also take up the context. They count twice, since a
    template may indent or escape them."""
    others = [value for m in messages if len(m) > 2 for key, value in m.items() if key not in ("role", "content")]
    return 2 * sum(len(str(value).encode()) for value in [*others, *(getattr(messages, "tools", None) or ())])


def _unused_columns(row: Row, messages: Messages, system_prompt: str | None) -> Iterator[str]:
    """Yields what gives way to the config, or to the row's own. Refuses a column that would be lost otherwise."""

    def lost(column: str, cause: str) -> InputError:
        return InputError(f"{row.where}: {refusal(column, cause)}")

    if not is_blank(row.column("tools")) and not getattr(messages, "tools", None):
        raise lost("tools", "is not a list of schemas that a chat template gets")
    if OTHER_TOOLS in row.fields:
        yield "the model is shown the domain's `tools`, and not the other ones in the `tools` column"
    if row.column("system") and not isinstance(row.fields["system"], str):
        raise lost("system", "is not text")
    if row.system and messages[0]["content"] != row.system:
        if row.system != system_prompt:
            raise lost("system", "differs from the system message with which the row's messages begin")
        yield "a row that begins with a system message keeps it, and `system_prompt` is not used"
