"""base + scale * the sum of each teacher's difference from the base, written tensor by tensor."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from mopd.base.errors import InputError, blaming
from mopd.base.system import release_memory
from mopd.config import TeacherConfig
from mopd.models import cores
from mopd.models.stored.differences import Difference, Weights, base_weights, differences
from mopd.models.stored.mergeable import Merge, check_mergeable
from mopd.models.stored.model_files import copy_model_files, describe_weights
from mopd.models.stored.weight_writer import write_weights
from mopd.text.tokenizer import Tokenizer

PIECE = 2**19  # the elements that are worked on at once
SAMPLED_ROWS = 32


@contextmanager
def merger(merge: Merge, scratch: Path) -> Iterator[Callable[[float, Path], None]]:
    """Yields a function that writes the merge at a scale into an empty folder."""
    with _reading(merge, scratch) as (base, found):
        # The merge keeps a tie only if the student and every teacher, as they are loaded, keep it.
        tied = all(_are_equal(base, found, *names) for names in base.ties)
        copies = {a if b not in base.aliases else b for a, b in base.ties} if tied else set()

        @cores.working()
        def write(scale: float, dest: Path) -> None:
            _write_weights(base, [name for name in base.shapes if name not in copies], found, scale, dest)
            copy_model_files(merge.student, Tokenizer(merge.student, merge.sampling), dest)
            describe_weights(dest, torch.float32, tied)

        yield write


@contextmanager
def _reading(merge: Merge, scratch: Path) -> Iterator[tuple[Weights, list[Difference]]]:
    check_mergeable(merge)
    with tempfile.TemporaryDirectory(prefix=".loaded-", dir=scratch) as folder:
        with blaming("student"):
            base, found = base_weights(merge.student, Path(folder, "student")), []
        for name, teacher in merge.teachers.items():
            with blaming(f"student.merge: teachers.{name}"):
                found += differences(base, teacher, Path(folder, "teachers", name))
                if source := merge.bases.get(name):  # teacher - source = (teacher - student) - (source - student)
                    theirs = TeacherConfig(**source.model_dump(include={"model", "revision", "trust_remote_code"}))
                    found.append(partial(_subtract, differences(base, theirs, Path(folder, "bases", name))))
        release_memory()
        yield base, found


def movement(merge: Merge, scratch: Path) -> tuple[float, float] | None:
    """How far the merge at scale 1 is from the student, or None if its teachers cannot be merged with the student.

    Returns the root mean square of the difference, and that as a share of the student's own. Each is the median over
    the matrices that differ, of which only the first rows are read.
    """
    if (sizes := _sizes(merge, scratch)) is None:
        return None
    return (median(size for size, _ in sizes), median(share for _, share in sizes)) if sizes else (0.0, 0.0)


def distance(merge: Merge, scratch: Path) -> float:
    """As `movement`, but summed over the matrices, so that merges which change different ones can be compared."""
    return math.inf if (sizes := _sizes(merge, scratch)) is None else math.hypot(*(size for size, _ in sizes))


def _sizes(merge: Merge, scratch: Path) -> list[tuple[float, float]] | None:
    sizes = []
    try:
        with _reading(merge, scratch) as (base, found):
            for tensor, shape in base.shapes.items():
                rows = slice(0, min(shape[0], SAMPLED_ROWS)) if len(shape) >= 2 else None
                if not rows or tensor in base.aliases or not (start := base.read(tensor, rows)).is_floating_point():
                    continue
                if (moved := _root_mean_square(_total(found, tensor, rows, start := start.float()))) > 0:
                    sizes.append((moved, moved / max(_root_mean_square(start), moved / 2)))
    except InputError:
        return None
    return sizes


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _write_weights(base: Weights, stored: list[str], found: list[Difference], scale: float, dest: Path) -> None:
    def like(name: str) -> Tensor:
        sample = base.read(name, slice(0, 1) if base.shapes[name] else None)
        dtype = torch.float32 if sample.is_floating_point() else sample.dtype
        return torch.empty(base.shapes[name], dtype=dtype, device="meta")

    merged = ((name, _merged(base, found, scale, name)) for name in stored)
    write_weights(dest, {name: like(name) for name in stored}, merged)
    release_memory()


def _merged(base: Weights, found: list[Difference], scale: float, name: str) -> Tensor:
    merged = torch.empty(base.shapes[name], dtype=torch.float32)
    for rows in _pieces(base.shapes[name]):
        if not (start := base.read(name, rows)).is_floating_point():
            return base.read(name)
        merged[rows or ...] = _total(found, name, rows, start := start.float()).mul_(scale).add_(start)
    return merged


def _are_equal(base: Weights, found: list[Difference], first: str, second: str) -> bool:
    """Whether two tensors are equal in the merge at every scale."""

    def parts(name: str, rows: slice | None) -> Tensor:
        return torch.stack([start := base.read(name, rows).float(), _total(found, name, rows, start)])

    return all(torch.equal(parts(first, rows), parts(second, rows)) for rows in _pieces(base.shapes[first]))


def _total(found: list[Difference], name: str, rows: slice | None, start: Tensor) -> Tensor:
    total = torch.zeros_like(start)
    for add in found:
        add(total, name, rows, start)
    return total


def _subtract(found: list[Difference], total: Tensor, name: str, rows: slice | None, start: Tensor) -> None:
    total -= _total(found, name, rows, start)


def _pieces(shape: tuple[int, ...]) -> list[slice | None]:
    step = max(1, PIECE // max(1, math.prod(shape[1:])))
    return [slice(row, min(row + step, shape[0])) for row in range(0, shape[0], step)] if shape else [None]
