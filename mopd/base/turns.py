"""Who holds the devices under `placement: turns`, and when.

The processes of one role hold them together, and roles get them in the order in which they asked. A process says that
it waits or holds by locking a file of its own, in a folder that all of them share. No call here blocks, and the system
frees the locks of a process that is killed.
"""

import asyncio
import fcntl
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Literal

from prometheus_client import Counter, Gauge

from mopd.base.errors import RunError
from mopd.base.logs import log
from mopd.base.run_folder import FORMAT_VERSION, read_if_whole, scratch_path, to_json

VARIABLE = "MOPD_TURNS"  # the folder, if it is not the run's own
POLL_SECONDS = 0.01
# The lock of a killed holder is free before its memory is, and before the launcher has ended its SGLang server.
DYING_SECONDS = 5.0

HELD = Gauge("mopd_turn_held", "1 while this process has its turn on the devices", ["role"])
SECONDS = Counter("mopd_turn_seconds", "Time spent waiting for a turn, and copying for one", ["role", "activity"])


class Turn:
    """One process's claim on the devices."""

    def __init__(self, folder: Path, role: str, name: str, patience: float) -> None:
        """`name` is the same after a restart. A wait fails once the holders have made no progress for `patience`."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._role, self._patience = folder, role, patience
        self._files = {kind: folder / f"{role}.{name}.{kind}" for kind in ("waits", "holds", "seconds")}
        self._waits, self._holds = (self._files[kind].open("ab", buffering=0) for kind in ("waits", "holds"))
        self._is_waiting = self.is_held = False
        self._killed: dict[tuple[Path, int], float] = {}  # when each was first found
        self._news, self._news_at = 0, 0.0  # the holders' last sign of progress, and when it was seen
        self._seconds = {"wait": 0.0, "copy": 0.0} | read_if_whole(self._files["seconds"])

    def try_take(self) -> bool:
        """Joins the queue, and takes the devices if it is this role's turn. Repeat it until it returns True."""
        if not self._is_waiting and not self.is_held:
            os.utime(self._files["waits"])
            self._is_waiting, self._news = _lock(self._waits.fileno()), 0
        if self._is_waiting and self._is_next() and _lock(self._holds.fileno()):
            if self._of_others(self._holders()):  # Another role went ahead at the same moment.
                fcntl.flock(self._holds, fcntl.LOCK_UN)
                return False
            self._holds.write(b"1")  # Only `give` takes this back, so it shows that a holder was killed.
            fcntl.flock(self._waits, fcntl.LOCK_UN)
            self._is_waiting, self.is_held = False, True
            HELD.labels(self._role).set(1)
            log.debug("turn_taken")
        return self.is_held

    def give(self) -> None:
        """Call it once this process's memory on the devices is free."""
        log.debug("turn_given")
        HELD.labels(self._role).set(0)
        self._holds.truncate(0)
        fcntl.flock(self._holds, fcntl.LOCK_UN)
        self.is_held = False

    def is_wanted(self) -> bool:
        """Whether another role waits."""
        return bool(self._of_others(self._waiters()))

    def beat(self) -> None:
        """Shows those that wait that this process is making progress."""
        if self.is_held:
            os.utime(self._files["holds"])

    @contextmanager
    def timing(self, activity: Literal["wait", "copy"]) -> Iterator[None]:
        """Adds to the totals that `spent` reads."""
        start = time.monotonic()
        yield
        SECONDS.labels(self._role, activity).inc(seconds := time.monotonic() - start)
        self._seconds[activity] += seconds
        document = {"format_version": FORMAT_VERSION, **self._seconds}  # `write_document` would wait for the disk.
        scratch_path(path := self._files["seconds"]).write_text(to_json(document))
        scratch_path(path).replace(path)

    def spent(self) -> dict[tuple[str, str, str], float]:
        """The seconds of every process so far, by role, process and activity."""
        files = {path: read_if_whole(path) for path in self._folder.glob("*.seconds")}
        return {(_role(path), path.stem, name): own[name] for path, own in files.items() for name in own}

    def is_awaited(self) -> bool:
        """Whether any process waits."""
        return bool(self._waiters())

    def _is_next(self) -> bool:
        if holders := self._holders():
            if not (ahead := self._of_others(holders)):
                return True
        else:
            own = _place(self._files["waits"])
            ahead = [path for path in self._of_others(self._waiters()) if _place(path) < own]
        self._check_progress(ahead)
        return not ahead

    def _check_progress(self, ahead: list[Path]) -> None:
        news, now = max((path.stat().st_mtime_ns for path in ahead), default=0), time.monotonic()
        if news != self._news:
            self._news, self._news_at = news, now
        elif ahead and now - self._news_at > self._patience:
            raise RunError(
                f"waited {self._patience:g} s (timeouts.startup and timeouts.batch) for a turn on the devices, "
                f"in which the {_role(ahead[0])} service made no progress"
            )

    def _holders(self) -> list[Path]:
        return [path for path in self._folder.glob("*.holds") if _is_locked(path) or self._is_dying(path)]

    def _is_dying(self, path: Path) -> bool:
        if not (found := path.stat()).st_size:
            return False
        now = time.monotonic()
        return now - self._killed.setdefault((path, found.st_mtime_ns), now) < DYING_SECONDS

    def _waiters(self) -> list[Path]:
        return [path for path in self._folder.glob("*.waits") if _is_locked(path)]

    def _of_others(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if _role(path) != self._role]


_own: Turn | None = None  # this process's
_stopped = 0.0  # for how long its `clock` has stood still


def join(output: Path, role: str, name: object, patience: float) -> Turn:
    """Makes this process one that takes turns. From now on, its `clock` stands still while any process waits."""
    global _own
    _own = turn = Turn(Path(os.environ.get(VARIABLE) or output / ".turns"), role, str(name), patience)

    def count() -> None:
        global _stopped
        while True:
            start = time.monotonic()
            time.sleep(10 * POLL_SECONDS)
            _stopped += (time.monotonic() - start) * turn.is_awaited()

    threading.Thread(target=count, name="turns", daemon=True).start()
    return turn


@contextmanager
def borrowing() -> Iterator[None]:
    """Waits for a turn, if this process takes turns. It is for work that precedes the process's own model.

    The block must wait for no other service, and must leave the device empty. If it fails, the process must end.
    """
    while _own and not _own.try_take():
        time.sleep(POLL_SECONDS)
    yield
    if _own:
        _own.give()


def clock() -> float:
    """The time by which deadlines are set. Waiting for a turn has a limit of its own, and counts against no other."""
    return time.monotonic() - _stopped


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """`asyncio.timeout` by `clock`."""
    loop, end = asyncio.get_running_loop(), clock() + seconds
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := end - clock()) > 0:
            timer = loop.call_later(left, check)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, check)
        try:
            yield
        finally:
            timer.cancel()


def _role(path: Path) -> str:
    return path.name.partition(".")[0]


def _place(path: Path) -> tuple[int, str]:
    """In the queue."""
    return path.stat().st_mtime_ns, path.name


def _lock(file: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    """The test is a shared lock, so that two tests never take each other for the file's owner."""
    with path.open("rb") as file:
        return not _lock(file.fileno(), fcntl.LOCK_SH)
