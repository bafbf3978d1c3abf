"""The failures that reach a user as one message and an exit status."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mopd.base.secrecy import redact


class MopdError(Exception):
    """A failure whose message explains it fully, so it is shown without a traceback."""

    exit_status = 1
    retry = False  # whether starting the service again may help

    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(MopdError):
    """Bad configuration or input. The message names the file, row or key, and the cure."""

    exit_status = 2


class RunError(MopdError):
    """The run failed. The message names what failed, or what was waited for."""


class CrashError(RunError):
    """A process crashed or hung."""

    retry = True


class PeerLostError(CrashError):
    """A trainer rank lost contact with another rank. The other rank's failure is the real cause."""

    exit_status = 75


class SetbackError(CrashError):
    """The run diverged, and the trainer is to be started again from an earlier checkpoint. It spends no retry."""

    exit_status = 76


class Interrupted(MopdError):
    """A signal asked the run to stop."""

    exit_status = 130
    retry = True


class Signalled(Interrupted):
    """The launcher received this signal, and stopped the run."""

    def __init__(self, number: int) -> None:
        super().__init__("Interrupted. The same command resumes the run from its last checkpoint.")
        self.number = number


def parse_event(line: str) -> dict[str, Any]:
    """Returns the fields of a JSON log line, or an empty dict for any other line, such as one from a library."""
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict):
            return event
    return {}


def root_cause(lines: Iterable[str]) -> dict[str, Any]:
    """Picks the `fatal` event that caused the other processes to fail. Returns an empty dict if there is none."""
    order = [kind.exit_status for kind in (InputError, SetbackError, RunError, Interrupted, PeerLostError)]
    events = [event for event in map(parse_event, lines) if event.get("exit_status") in order]
    return min(events, key=lambda event: order.index(event["exit_status"]), default={})


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Turns a failure in the block into an InputError whose message starts with this config key."""
    try:
        yield
    except MopdError as error:
        raise InputError(f"{key}: {error}") from error
