"""The checks that read every row, in one pass that keeps two numbers for each."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mopd.base.errors import InputError, blaming
from mopd.checks.templated import Frames
from mopd.config import HintConfig, RunConfig, as_text
from mopd.data import Messages, Row, read_splits
from mopd.data.cells import is_blank
from mopd.data.hints import hinted
from mopd.data.messages import OTHER_TOOLS
from mopd.data.row import as_messages, before_last_reply, dig
from mopd.environments import ENVIRONMENTS
from mopd.models.chat_template import END_THINK
from mopd.playing.referee import judges_training, try_task
from mopd.tasks import TASKS
from mopd.tasks.tools import load_tools

# Tokenising a large file would take minutes, so only this many of the longest rows, by bytes, are tokenised.
LONGEST_ROWS = 32
# A chat template may fail on one kind of row, such as those with tool calls, so one row of each kind is tried too.
KINDS = 128
# This many rows, spread over the file, have their own reply graded against their label.
LABELS_TRIED = 256
# Where Slime, Miles and TRL say which teacher a row is for.
TEACHER_FIELDS = ("metadata.opd_teacher", "teacher_id")
# In a large file, only a sample of the later rows is checked for its teacher, since each teacher has many rows.
EVERY_ROW_UP_TO, THEN_EVERY = 10_000, 17


@dataclass
class Survey:
    rows: Sequence[Row]
    at_risk: list[Row]  # the first row, the first of each other kind, and then the longest
    prompts: np.ndarray  # a hash of each row's
    sizes: np.ndarray | None = None  # each row's bytes of text; an environment's rows have none

    @property
    def has_episodes(self) -> bool:
        return self.sizes is None


def survey_data(config: RunConfig, frames: Frames | None = None) -> tuple[dict[tuple[str, str], Survey], list[str]]:
    """A survey of each domain's splits, and warnings. Raises InputError for the first bad row."""
    surveys: dict[tuple[str, str], Survey] = {}
    warnings: list[str] = []
    read: dict[str, dict[str, Sequence[Row]]] = {name: {} for name in config.domains}
    for name, domain in config.domains.items():
        load_tools(name, domain.tools)
    for name, split in itertools.product(config.domains, ("train", "eval", "test")):
        if config.domains[name].has(split):
            key = f"domains.{name}.{split if getattr(config.domains[name], split) else 'holdout'}"
            if split not in read[name]:
                with blaming(key):
                    read[name] |= read_splits(config.domains[name], split)
            rows = read[name][split]
            hint = config.domains[name].hint if split == "train" and name in config.routes else None
            judges = split != "train" or judges_training(config, name)
            opening = try_task(config, name, rows[0], judges) if config.samples or split != "train" else None
            if opening and config.domains[name].system_prompt:
                raise InputError(f"domains.{name}.system_prompt: an environment writes its own messages; remove it")
            with blaming(key):
                surveys[name, split] = (
                    _survey_episodes(config.domains[name].task, rows, opening, hint)
                    if opening
                    else _survey(config, name, split, rows, hint, warnings, frames)
                )
    training = [survey for (_, split), survey in surveys.items() if split == "train"]
    for (name, split), survey in surveys.items():
        if split != "train" and training and (overlap := _overlap(survey, training, "training")):
            warnings.append(f"domains.{name}.{split}: {overlap}")
        development = surveys.get((name, "eval")) if split == "test" else None
        if development and (overlap := _overlap(survey, [development], "development")):
            warnings.append(f"domains.{name}.test: {overlap}")
    return surveys, warnings


def _survey_episodes(task: str | None, rows: Sequence[Row], opening: Row, hint: HintConfig | None) -> Survey:
    """The user's own environment may be costly to start, so it is tried on the first row alone."""
    episodes = array("q")
    for row in rows:
        if task in ENVIRONMENTS:
            with row.blamed():
                ENVIRONMENTS[task](row.fields)
        hinted(opening.prompt, row, hint)
        episodes.append(hash(repr(row.fields)))
    return Survey(rows, [Row(opening.where, rows[0].fields | opening.fields)], np.asarray(episodes))


def _survey(
    config: RunConfig,
    name: str,
    split: str,
    rows: Sequence[Row],
    hint: HintConfig | None,
    warnings: list[str],
    frames: Frames | None,
) -> Survey:
    domain = config.domains[name]
    sft = split == "train" and not config.samples
    task = domain.task if domain.task in TASKS and not sft else None
    routed = split == "train" and name in config.routes and not domain.filter
    watched = next((path for path in TEACHER_FIELDS if routed and dig(rows[0].fields, path) is not None), None)
    sizes, prompts, teachers = array("i"), array("q"), set[str]()
    kinds: dict[object, int] = {}  # the first row of each
    unused: dict[str, str] = {}  # each warning, and the first row that it is about
    for row in rows:
        messages = row.conversation if sft else as_messages(row.prompt)
        if "tools" in row.fields or "system" in row.fields:
            for what in _unused_columns(row, messages, domain.system_prompt):
                unused.setdefault(what, row.where)
        is_framed = frames and frames.check(name, row, messages)
        if task:
            row.grader(task)
        text = "".join([message["content"] for message in (hinted(messages, row, hint) if hint else messages)])
        size, first, last = len(text) if text.isascii() else len(text.encode()), messages[0], messages[-1]
        if len(messages) <= 2 and len(first) == len(last) == 2 and type(messages) is list:
            kind: object = (len(messages), first["role"], last["role"])
        else:
            kind, size = len(kinds) < KINDS and _kind(messages), size + _other_bytes(messages)
        if len(kinds) < KINDS:
            kinds.setdefault((kind, is_framed, "<" in text and ("<|" in text, END_THINK in text)), len(sizes))
        sizes.append(size)
        asked = before_last_reply(messages) if sft else messages
        prompts.append(hash(tuple([message["content"].strip() for message in asked if message["role"] != "system"])))
        is_looked_at = watched and (len(sizes) <= EVERY_ROW_UP_TO or len(sizes) % THEN_EVERY == 0)
        if watched and is_looked_at and len(teachers) < 8 and (teacher := dig(row.fields, watched)) is not None:
            teachers.add(as_text(teacher))
    warnings += [f"domains.{name}.{split}: {what} ({where})." for what, where in unused.items()]
    if task in ("exact", "choice") and not domain.fields.label:
        _check_labels(task, rows)
    if len(teachers) > 1:
        warnings.append(
            f"domains.{name}.train: its rows name several teachers ({', '.join(sorted(teachers))}), and all go to "
            f"{config.routes[name]}; pick its own with `filter: {{{watched}: {min(teachers)}}}`."
        )
    longest = np.argsort(-np.asarray(sizes), kind="stable")[:LONGEST_ROWS]
    return Survey(
        rows,
        [rows[index] for index in dict.fromkeys([*kinds.values(), *longest.tolist()])],
        np.asarray(prompts),
        np.asarray(sizes),
    )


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


def _other_bytes(messages: Messages) -> int:
    """The bytes of tools, tool calls and reasoning, which also take up the context."""
    others = [value for m in messages if len(m) > 2 for key, value in m.items() if key not in ("role", "content")]
    return sum(len(str(value).encode()) for value in [*others, *(getattr(messages, "tools", None) or ())])


def _unused_columns(row: Row, messages: Messages, system_prompt: str | None) -> Iterator[str]:
    """Yields what gives way to the config, or to the row's own. Refuses a column that would be lost otherwise."""

    def lost(column: str, cause: str) -> InputError:
        cure = f"correct it, or set the domain's `ignore_columns: [{column}]` if it is not meant for the model"
        return InputError(f"{row.where}: `{column}` {cause}; {cure}")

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


def _overlap(held_out: Survey, others: list[Survey], kind: str) -> str:
    shared = np.flatnonzero(np.isin(held_out.prompts, np.concatenate([survey.prompts for survey in others])))
    if not shared.size:
        return ""
    first = int(shared[0])
    twin = next(s.rows[int(i)] for s in others for i in np.flatnonzero(s.prompts == held_out.prompts[first]))
    example = f"{held_out.rows[first].where} is {twin.where}"
    return f"{shared.size:,} of its prompts are also {kind} prompts, which inflates the score ({example})."
