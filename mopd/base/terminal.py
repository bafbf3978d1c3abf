"""Prints to the terminal. Names, paths and messages are printed as plain text, never as markup."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text


def printable(text: str) -> str:
    """Escapes control characters, so that text from a row, a model or an exception cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: repr(found[0])[1:-1], text)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def _write_buffer(self) -> None:
        """A closed pipe or terminal loses the output, and does not end the work."""
        try:
            super()._write_buffer()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.file.fileno())


out = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_wide = _Console(markup=False, highlight=False, emoji=False, width=400)


@contextmanager
def progress_bar(title: str, total: int, transient: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count so far and a note.

    When the output is not a terminal, a bar that is not `transient` prints a line at every 10%.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=err, disable=not err.is_terminal, transient=transient) as progress:
        task, tenths = progress.add_task(title, total=total, note="starting"), 0

        def advance(done: int, note: str) -> None:
            nonlocal tenths
            progress.update(task, completed=done, note=note)
            if not (err.is_terminal or transient) and 10 * done // total > tenths:
                tenths = 10 * done // total
                err.print(f"{title} {done}/{total} {note}".rstrip())

        yield advance


@contextmanager
def byte_counter(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes each further count of bytes. It shows only on a terminal."""
    columns = (TextColumn(title, markup=False), BarColumn(bar_width=20), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=err, disable=not err.is_terminal, transient=True) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total))


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> None:
    table = rich.table.Table(box=box.SIMPLE_HEAD, collapse_padding=len(header) > 7, pad_edge=len(header) <= 7)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    out.print(f"\n{title}", style="bold")
    if note:
        out.print(note)
    # In a file or a pipe, there is no width to fit.
    (out if out.is_terminal else _wide).print(table, soft_wrap=False)


def warn(message: str) -> None:
    err.print(f"warning: {message}", style="yellow")
