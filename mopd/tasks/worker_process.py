"""A service's handle on one worker process. Calls go to it through a private pipe, and JSON values come back."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from queue import SimpleQueue
from typing import Any

from mopd.base import secrecy
from mopd.tasks.user_code import TaskError, TimedOutError

# It is pickled, so it is a partial of a function in a module. The module is imported in the worker.
Call = Callable[[], Any]


class StuckError(TimedOutError):
    """The function gave no answer in time, and its worker was killed."""


class GoesOnError(TimedOutError):
    """The function gave no answer in time, and could not be interrupted. Its worker still answers other calls."""


class LostError(TaskError):
    """The worker ended while it had several calls, so this one may not be at fault."""


class NotLoadedError(TaskError):
    """The user's code could not be loaded in the worker, so the call was never made."""


@contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except LostError:
        raise
    except TaskError as error:
        raise NotLoadedError(str(error)) from None


class WorkerProcess:
    """No method blocks, however stuck the process is. The process is killed when this is no longer referred to."""

    def __init__(self, together: bool) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "mopd.tasks.worker", "together" if together else "alone"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # so that what a function starts is killed with it
        )
        self._line = _Line(process)
        weakref.finalize(self, self._line.end, TaskError("was stopped"))

    @property
    def has_ended(self) -> bool:
        return self._line.has_ended

    def ask(self, call: Call, seconds: float) -> Future[Any]:
        """The caller keeps the time, and calls `give_up` if the future is not done by then."""
        return self._line.ask(pickle.dumps((call, secrecy.learnt())), seconds)

    def give_up(self, seconds: float) -> None:
        self._line.end(StuckError(f"gave no answer in {seconds:g} s, and its worker was killed"))

    def close(self) -> None:
        self._line.end(TaskError("was stopped"))


class _Line:
    """What the threads that write to the process and read from it share."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self._owner, self.has_ended = process, os.getpid(), False
        self._lock, self._numbers = threading.RLock(), count()
        self._waiting: dict[int, Future[Any]] = {}
        self._requests: SimpleQueue[bytes] = SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, name="worker's pipe", daemon=True).start()

    def ask(self, call: bytes, seconds: float) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self.has_ended:
                future.set_exception(_lost())
            else:
                self._waiting[number := next(self._numbers)] = future
                self._requests.put(pickle.dumps((number, call, seconds)))
        return future

    def end(self, error: TaskError | None) -> None:
        """Kills the process. If it had only one call, that fails with `error`, or else with the process's status."""
        with self._lock:
            if self.has_ended or os.getpid() != self._owner:
                return
            self.has_ended, waiting, self._waiting = True, self._waiting, {}
        self._requests.put(b"")
        with suppress(ProcessLookupError, PermissionError):  # It has not been waited for, so the id is still its own.
            os.killpg(self._process.pid, signal.SIGKILL)
        error = error or TaskError(f"ended its worker process with status {self._process.wait()}")
        for future in waiting.values():
            future.set_exception(error if len(waiting) == 1 else _lost())

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            for request in iter(self._requests.get, b""):
                pipe.write(request)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with suppress(ValueError), self._process.stdout as pipe:  # A kill may cut the last line short.
            for reply in map(json.loads, pipe):
                with self._lock:
                    future = self._waiting.pop(reply["number"], None)
                if future and "failure" in reply:
                    late = GoesOnError if reply.get("goes_on") else TimedOutError
                    future.set_exception((late if reply.get("is_late") else TaskError)(reply["failure"]))
                elif future:
                    future.set_result(reply["value"])
        self.end(None)
        self._process.wait()


def _lost() -> LostError:
    return LostError("lost its process, in which it or another call was stuck or crashed")
