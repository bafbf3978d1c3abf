"""Splits a domain's training rows in two, by a seeded hash of each prompt.

A prompt's hash does not depend on its place in the file or on the file's format, and its duplicates share it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mopd.base.errors import InputError
from mopd.config.division import Division
from mopd.data.row import Row


class Subset(Sequence[Row]):
    def __init__(self, rows: Sequence[Row], indexes: np.ndarray) -> None:
        self._rows, self._indexes = rows, indexes

    def __len__(self) -> int:
        return len(self._indexes)

    def __iter__(self) -> Iterator[Row]:
        if (np.diff(self._indexes) < 0).any():
            return (self._rows[index] for index in self._indexes.tolist())
        kept = np.zeros(len(self._rows), bool)  # One pass reads each page once.
        kept[self._indexes] = True
        return (row for row, is_kept in zip(self._rows, kept, strict=True) if is_kept)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        return self._rows[int(self._indexes[index])]


def divide(rows: Sequence[Row], division: Division) -> tuple[Sequence[Row], Subset]:
    """Returns the training rows in file order, and the held-out rows."""
    is_whole = not (division.held_out or division.left_out)
    training = rows if is_whole else Subset(rows, training_rows(len(rows), division))
    return training, Subset(rows, np.array(division.held_out, int))


def training_rows(count: int, division: Division) -> np.ndarray:
    """Which of so many rows are trained on."""
    return np.delete(np.arange(count), np.array([*division.held_out, *division.left_out], int))


def hold_out(hashes: np.ndarray, size: float, avoided: np.ndarray | None = None) -> list[int]:
    """Takes each row's prompt hash. Returns the rows to hold out, shuffled so that any prefix is a fair sample.

    The rows that `avoided` flags are taken only if the others make up less than half of what is wanted.
    """
    wanted = int(size) if size >= 1 else max(1, round(size * len(hashes)))
    order = np.argsort(hashes, kind="stable")
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    is_avoided = np.zeros(len(starts), bool) if avoided is None else np.logical_or.reduceat(avoided[order], starts)
    held: list[int] = []
    for prompts in (~is_avoided, is_avoided):
        if 2 * len(held) >= wanted:
            break
        for start, count in zip(starts[prompts], counts[prompts], strict=True):
            if len(held) + count <= wanted:  # A prompt's duplicates go with it.
                held += order[start : start + count].tolist()
            if len(held) == wanted:
                break
    held = held or order[: counts[0]].tolist()
    if len(held) == len(hashes):
        raise InputError(f"`holdout` takes all {len(hashes):,} rows ({len(counts):,} different prompts); lower it")
    return held
