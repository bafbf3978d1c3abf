"""Starts the nursery that one or more runs share. It imports little, so that the nursery's own imports begin early."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

from mopd.launch.local.layout import nursery_environment
from mopd.launch.local.nursery import Nursery

_nursery: ContextVar[Nursery | None] = ContextVar("nursery", default=None)


@contextmanager
def shared_nursery(patience: float) -> Iterator[Nursery]:
    """The runs within the block fork their services from one nursery, so only the first waits for the imports."""
    if nursery := _nursery.get():
        yield nursery
        return
    with closing(Nursery(nursery_environment(), patience)) as nursery:
        outer = _nursery.set(nursery)
        try:
            yield nursery
        finally:
            _nursery.reset(outer)
