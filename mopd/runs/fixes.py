"""What changes for a stored run that one of its release's wrong defaults has touched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mopd.base.locations import split_task
from mopd.base.run_folder import RunFolder
from mopd.config import DomainConfig, RunConfig
from mopd.config.choices import Choice
from mopd.config.domains import OTHER_NAMES
from mopd.data.cells import is_blank
from mopd.runs.dividing import Rows
from mopd.runs.stored_models import described_student, described_teachers
from mopd.tasks import TASKS
from mopd.text.compatibility import templates_differ
from mopd.text.tokenizer import Tokenizer


class Fix(NamedTuple):
    change: str
    voids_scores: bool  # whether the run's earlier scores cannot be compared with new ones

    def describe(self) -> str:
        again = " Its baseline and its teachers are scored again." * self.voids_scores
        return f"an earlier release began this run, and any further training has this fix. {self.change}{again}"


def list_fixes(config: RunConfig, rows: Rows, of_rows: Sequence[Choice], of_limits: Sequence[Choice]) -> list[Fix]:
    """Takes the choices that the run's plan has made, all of which are new to the run."""
    reshuffled = " The rest of this epoch is shuffled again."
    fixes = [Fix(choice.describe() + reshuffled, bool(choice.settings)) for choice in of_rows]
    fixes += [Fix(choice.describe(), True) for choice in of_limits]
    return [*fixes, *_column_fixes(config.domains, rows), *_other_fixes(config)]


def _column_fixes(domains: Mapping[str, DomainConfig], rows: Rows) -> Iterator[Fix]:
    found = {
        (name, column)
        for (name, _), part in rows.items()
        for row in part
        for column in _once_dropped(row.fields)
        if column not in domains[name].ignore_columns
    }
    for name, column in sorted(found):
        yield Fix(f"The model reads the `{column}` of {name}'s rows, which used to be dropped.", True)


def _once_dropped(fields: Mapping[str, Any]) -> Iterator[str]:
    filled = {column for column, value in fields.items() if not is_blank(value)}
    yield from (column for column, name in OTHER_NAMES.items() if {column, name} <= filled)
    if "context" in filled and {"instruction", "input"} <= fields.keys():
        yield "context"
    if "step_loss_mask" in str(fields.get("messages")):
        yield "step_loss_mask"


def _other_fixes(config: RunConfig) -> Iterator[Fix]:
    if config.evaluation.max_prompts and any(domain.eval for domain in config.domains.values()):
        yield Fix("`evaluation.max_prompts` takes a random sample of the rows, and not the first ones.", True)
    evaluations = RunFolder(config.output).read_summary().get("evaluations", [])
    if any(figures.get("failed") for evaluation in evaluations for figures in evaluation["domains"].values()):
        yield Fix("An answer on which the task fails is not scored, where it used to score 0.", True)
    for name, domain in config.domains.items():
        if domain.task in ("math", "choice") or (domain.task in TASKS and config.sampling.stop):
            yield Fix(f"The task of {name} marks only the answer, and some answers get another mark.", True)
    for name, domain in config.trained_domains.items() if config.generates else ():
        is_own = isinstance(domain.task, str) and split_task(domain.task)
        if is_own and not (config.phase.needs_reward(name) or domain.grade_training):
            yield Fix(f"A reward function of {name} grades training samples only with `grade_training`.", False)
    teachers = described_teachers(config.teaching.routed) if config.teaching.distils else {}
    if open_ones := {
        name: t for name, t in teachers.items() if t.model and not t.chat_template and t.vocabulary != "own"
    }:
        ours = Tokenizer(described_student(config.student), config.sampling).describe()
        for name, teacher in open_ones.items():
            if templates_differ(ours, Tokenizer.for_teacher(teacher, config.sampling).describe()):
                yield Fix(f"Teacher {name} scores under its own chat template, and not the student's.", False)
