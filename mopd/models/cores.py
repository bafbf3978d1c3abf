"""Gives a machine's cores to whichever of a run's processes have work.

Each process has a seat, which is a file that it locks while it computes. Between two layers it counts the locked seats
and takes its part of the cores. Nobody ever waits for a lock, and the system frees those of a killed process, so a
process that dies or freezes costs the others at most its part.

Only `mopd run` hands out seats. In a process that has none, nothing here has any effect.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

VARIABLE = "MOPD_SEAT"


def seat_environment(folder: Path, cores: int, seats: int, number: int) -> dict[str, str]:
    """For the process that has seat `number`. Under torchrun, the ranks have that seat and the following ones.

    torchrun sets each rank's own LOCAL_RANK. One that was inherited from the launcher would move a service's seat.
    """
    return {VARIABLE: json.dumps([str(folder), cores, seats, number]), "LOCAL_RANK": "0"}


class Seat:
    def __init__(self, folder: str, cores: int, seats: int, number: int) -> None:
        self.cores, self._number, self._works = cores, number, False
        self._files = [os.open(Path(folder, f"seat-{i}"), os.O_RDWR | os.O_CREAT, 0o600) for i in range(seats)]

    @contextmanager
    def working(self) -> Iterator[None]:
        self._works = True
        _tries(own := self._files[self._number], os.F_TLOCK)
        try:
            self.adjust()
            yield
        finally:
            self._works = False
            _tries(own, os.F_ULOCK)

    def adjust(self) -> None:
        """Sets the threads with which the calling thread computes."""
        import torch  # The launcher imports this module, and has no torch.

        if self._works:
            busy = [i for i, file in enumerate(self._files) if i == self._number or not _tries(file, os.F_TEST)]
            part, spare = divmod(self.cores, len(busy))
            if (threads := max(1, part + (busy.index(self._number) < spare))) != torch.get_num_threads():
                torch.set_num_threads(threads)


@contextmanager
def working() -> Iterator[None]:
    """Marks work that computes and waits for no other service. It is also a decorator."""
    if seat := _own_seat():
        with seat.working():
            yield
    else:
        yield


def adjust_between(layers: Iterable[Any]) -> None:
    """A pass can take seconds, so the threads are set again after each of these modules, forward and backward."""
    if not (seat := _own_seat()):
        return

    def adjust(_layer: object, _inputs: object, output: Any) -> None:
        seat.adjust()
        if getattr(states := output[0] if isinstance(output, tuple) else output, "requires_grad", False):
            states.register_hook(lambda _gradient: seat.adjust())

    for layer in layers:
        layer.register_forward_hook(adjust)


def teams(ranks: int) -> float:
    """How many times the calling thread's present threads the trainer's ranks may have in all."""
    import torch

    return max(ranks, seat.cores / torch.get_num_threads()) if (seat := _own_seat()) else ranks


@cache
def _own_seat() -> Seat | None:
    if VARIABLE not in os.environ:
        return None
    folder, cores, seats, number = json.loads(os.environ[VARIABLE])
    return Seat(folder, cores, seats, number + int(os.environ.get("LOCAL_RANK", "0")))


def _tries(file: int, command: int) -> bool:
    """On a file system with no locks, every seat thus counts as taken, and the parts are fixed."""
    with suppress(OSError):
        os.lockf(file, command, 0)
        return True
    return False
