"""`mopd check --show`: rows as the model reads them, with the tokens that are trained marked."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from rich.text import Text

from mopd.base.terminal import printable
from mopd.config import RunConfig
from mopd.config.resolved import resolve
from mopd.data import Messages, Row, rows_by_domain
from mopd.data.hints import hinted
from mopd.data.images import images_of
from mopd.episodes.referee import try_task
from mopd.prepare.checks.templated import own_template
from mopd.prepare.checks.use import Use
from mopd.runs.plan import plan_run
from mopd.runs.stored_models import described_plan
from mopd.tasks import TASKS
from mopd.text.tokenizer import Tokenizer

OPEN, CLOSE = "⟦", "⟧"


def show_rows(given: RunConfig, count: int) -> Iterator[Text]:
    config = plan_run(given).config
    config = resolve(config, described_plan(config.plan, config.student, config.used_teachers), config.choices)
    tokenizer = Tokenizer(config.student, config.sampling)
    yield Text(f"\nThe model reads each row as follows. What is between {OPEN} and {CLOSE} is trained.")
    for name, domain in config.domains.items():
        split = next(split for split in (*["train"] * domain.is_trained, "eval", "test", "train") if domain.has(split))
        use, teacher = Use(name, split, config.phase, config.episode_rules), None
        if use.teacher:
            settings = config.teachers[use.teacher]
            teacher = own_template(config.teaching, use.teacher, settings, tokenizer, config.sampling)
        for row in islice(rows_by_domain({name: domain}, config.divisions, split)[name], count):
            yield Text(f"\n{name} {split}: {printable(row.where)}", style="bold")
            try:
                yield from _show(use, tokenizer, teacher, row)
            except ValueError as error:
                yield Text(f"This row is dropped: {error}")


def _read(tokenizer: Tokenizer, prompt: str | Messages) -> str:
    return printable("".join(tokenizer.pieces(tokenizer.encode_prompt(prompt).tolist())))


def _show(use: Use, tokenizer: Tokenizer, teacher: Tokenizer | None, row: Row) -> Iterator[Text]:
    if use.is_sft:
        ids, mask = tokenizer.encode_conversation(row.conversation)
        pieces = zip(tokenizer.pieces(ids.tolist()), mask.tolist(), strict=True)
        runs = [(printable("".join(p for p, _ in run)), on) for on, run in groupby(pieces, key=lambda piece: piece[1])]
        yield Text.assemble(*((f"{OPEN}{part}{CLOSE}", "green") if on else part for part, on in runs))
    else:
        prompt = (try_task(use.rules, use.name, row, judges=False) or row).prompt
        reply = f"{OPEN}the student's reply, of up to {use.rules.max_tokens(use.name)} tokens{CLOSE}" * use.is_trained
        yield Text.assemble(_read(tokenizer, prompt), (reply, "green"))
        if use.is_trained and (use.hint or teacher):
            reader = teacher or tokenizer
            yield Text(f"The teacher reads: {_read(reader, hinted(prompt, row, use.hint))}")
    for image in images_of(row.conversation if use.is_sft else row.prompt) if row.has_images else ():
        place = image.source if isinstance(image.source, Path) else "in the row"
        yield Text(printable(f"Image of {image.size[0]} x {image.size[1]} pixels: {place}"), style="dim")
    if use.domain.task in TASKS and row.label is not None:
        yield Text(f"Label for {use.domain.task}: {row.label!r}", style="dim")
