"""Worker processes that make one call at a time, where a function may use signals, and is killed if it is stuck."""

import functools
import inspect
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from mopd.tasks import user_code
from mopd.tasks.worker_process import Call, WorkerProcess, loading

# Starting Python and importing a function's libraries do not count against its time.
LOAD_SECONDS = 120.0


@dataclass(frozen=True)
class Job:
    """A call of the user's code. `load` is made first, once in each process for each `name`."""

    name: str
    load: Call
    call: Call | None  # Without it, the job's result is that of `load`.
    seconds: float

    @classmethod
    def of_task(cls, task: str, call: Call | None, seconds: float) -> "Job":
        """Without a call, the result is whether the task is a class."""
        return cls(task, functools.partial(_is_class, task), call, seconds)

    @classmethod
    def reward(cls, task: str, response: str, row: dict[str, Any], seconds: float) -> "Job":
        """Its result has the fields of a `Turn`."""
        return cls.of_task(task, functools.partial(_reward, task, response, row), seconds)

    @property
    def load_seconds(self) -> float:
        return max(self.seconds, LOAD_SECONDS)


class Workers:
    """Each thread has one worker, which it starts when it is first needed and again after a kill."""

    def __init__(self, count: int) -> None:
        self._threads, self._mine = ThreadPoolExecutor(count, "grader"), threading.local()

    def submit(self, job: Job) -> Future[Any]:
        """The time starts when a worker takes the job."""
        return self._threads.submit(self._do, job)

    def _do(self, job: Job) -> Any:
        mine = self._mine
        if not hasattr(mine, "process") or mine.process.has_ended:
            mine.process, mine.loaded = WorkerProcess(together=False), {}
        if job.name not in mine.loaded:
            with loading():
                mine.loaded[job.name] = _answer(mine.process, job.load, job.load_seconds)
        return _answer(mine.process, job.call, job.seconds) if job.call else mine.loaded[job.name]


@functools.cache
def shared(count: int = 2) -> Workers:
    return Workers(count)


def _answer(process: WorkerProcess, call: Call, seconds: float) -> Any:
    if not wait([future := process.ask(call, seconds)], seconds).done:
        process.give_up(seconds)
    return future.result()


def _is_class(task: str) -> bool:
    return inspect.isclass(user_code.load(task))


def _reward(task: str, response: str, row: dict[str, Any]) -> Any:
    return user_code.then(user_code.load(task)(response, row), user_code.as_reward)
