"""Loads and calls the user's own reward functions, environments, tools and losses."""

import asyncio
import ctypes
import functools
import hashlib
import importlib.util
import inspect
import json
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from mopd.base import limits
from mopd.base.errors import RunError
from mopd.base.locations import is_pickled, split_task
from mopd.base.secrecy import redact
from mopd.tasks import pickled
from mopd.tasks.code_files import digest_code, drop_bytecode

# Rewards are trained on in fp32, where more than this is infinite.
LARGEST = 3e38
# cloudpickle puts this in place of a function's file name, and keeps its line numbers.
PICKLED_CODE = "<dynamic-code>"
# What `expect` was told. It is in the environment, so that grading workers inherit it.
EXPECTED_VARIABLE = "MOPD_EXPECTED_CODE"

_once = threading.Lock()
_interrupted: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class TaskError(RunError):
    """The user's reward function or environment raised, hung, or returned something that it may not."""


class TimedOutError(TaskError):
    """The user's code gave no answer in time."""


async def call(work: Callable[[], Any], seconds: float) -> Any:
    """Runs sync or async code where it cannot block the caller's event loop, unless it holds the interpreter's lock."""
    users: UsersLoop | None = None
    try:
        async with asyncio.timeout(seconds):
            value = await _in_thread(work)
            if inspect.isawaitable(value):
                users = _users_loop()
                value = await users.run(value)
    except TimeoutError:
        if users:
            await users.abandon_if_blocked()
        raise TimedOutError(f"gave no answer in {seconds:g} s (timeouts.reward)") from None
    return value


async def _in_thread(call: Callable[[], Any]) -> Any:
    """A new thread for each call, since calls that hang would use up a pool."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(describe_failure(error))

    thread = threading.Thread(target=run, name="reward", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        if not result.done():  # An endless loop would take the interpreter from every later call.
            _interrupt(thread)


async def any_goes_on() -> bool:
    """Whether a call that was too slow still runs, as it does until it comes to its next line of Python."""
    for _ in range(10):
        if not any(thread.is_alive() for thread in _interrupted):
            return False
        await asyncio.sleep(0.05)
    return True


def _interrupt(thread: threading.Thread) -> None:
    _interrupted.add(thread)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


class UsersLoop:
    """One loop, so that async functions can share clients; not the service's, which a blocking call would stall."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rewards", daemon=True)
        self._thread.start()

    async def run(self, value: Awaitable[Any]) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(value), self._loop))

    async def abandon_if_blocked(self) -> None:
        """Later calls then get a new loop, and do not queue behind the one that blocks."""
        try:
            await asyncio.wait_for(self.run(asyncio.sleep(0)), 1)
        except TimeoutError:
            if _users_loop() is self:
                _users_loop.cache_clear()
                _interrupt(self._thread)


_users_loop = functools.cache(UsersLoop)


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except BaseException as error:
        raise describe_failure(error) from None


def then(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts what a sync or async function has returned. For an async one, the result is to be awaited."""

    async def later() -> Any:
        return convert(await value)

    return later() if inspect.isawaitable(value) else convert(value)


def as_number(value: Any, within: str = "") -> float:
    try:
        if hasattr(value, "__float__") and abs(number := float(value)) < LARGEST:
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    said = repr(value) if value is None or isinstance(value, float) else f"a value of type {type(value).__name__}"
    raise TaskError(f"returned {within}{said}, not a finite number")


def as_metrics(reported: Mapping[Any, Any]) -> dict[str, float]:
    most = limits.NAME_CHARACTERS
    if len(reported) > limits.METRICS or not all(
        isinstance(name, str) and name.isprintable() and 0 < len(name) <= most for name in reported
    ):
        raise TaskError(
            f"may report up to {limits.METRICS} metrics, each named by text of 1 to {most} printable characters"
        )
    return {name: as_number(value) for name, value in reported.items()}


def as_reward(value: Any) -> dict[str, Any]:
    """The fields of a `Turn`, from a number or from a dict with a `score`.

    The dict's other numbers are metrics. Whatever else it holds, such as the answer that was found, is left out.
    """
    if not isinstance(value, Mapping):
        return {"reward": as_number(value)}
    if "score" not in value:
        raise TaskError("returned a dict with no `score`; put the reward under that key")
    numbers = {}
    for name in value.keys() - {"score"}:
        with suppress(TaskError):
            numbers[name] = as_number(value[name])
    return {"reward": as_number(value["score"], "a dict whose `score` is "), "metrics": as_metrics(numbers)}


def describe_failure(error: BaseException) -> TaskError:
    if isinstance(error, TaskError):
        return error
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename == PICKLED_CODE or _is_users(f.filename)
    ]
    place = f" ({_home_of(frames[-1])}, line {frames[-1].lineno})" if frames else ""
    return TaskError(f"raised {type(error).__name__}: {redact(str(error))[:500]}{place}")


def _home_of(frame: traceback.FrameSummary) -> str:
    return frame.name if frame.filename == PICKLED_CODE else Path(frame.filename).name


def _is_users(file: str) -> bool:
    return not file.startswith(("<", str(Path(__file__).parents[1]) + "/")) and "/mopd_trainer/" not in file


def expect(digests: Mapping[str, Mapping[str, str]]) -> None:
    """From now on, `load` refuses a file or module whose digest is not this. Code is loaded only when first needed."""
    joint = {home: _joint(files) for home, files in digests.items() if files}
    os.environ[EXPECTED_VARIABLE] = json.dumps(joint)


def _joint(digests: Mapping[str, str]) -> str:
    """One digest for any number of files, since the size of a variable is limited."""
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def load(task: str) -> Any:
    """The function or class that a task names."""
    parts = split_task(task)
    assert parts, "the config allows no other task"
    home, name = parts
    with _once:
        if is_pickled(home):
            return _unpickle(home)
        module = _import(home)
    if not callable(function := getattr(module, name, None)):
        raise TaskError(f"does not exist: {home} has no function or class {name}")
    return function


@functools.cache
def _unpickle(path: str) -> Any:
    try:
        file = pickled.open_private(path)
    except OSError:
        raise TaskError(
            "was a Python callable, which exists only during the call of mopd.train or mopd.evaluate that was given "
            "it; pass it to one of them again, or define it in a file and name it as file.py:name"
        ) from None
    with file:
        return pickled.read(file)


@functools.cache
def _import(home: str) -> Any:
    expected = json.loads(os.environ.get(EXPECTED_VARIABLE, "{}")).get(home)
    if expected and expected != _joint(digest_code(home)):
        raise TaskError("has changed since the run started; put it back, or repeat the command with on_change=continue")
    drop_bytecode(home)
    return _run_file(home) if home.endswith(".py") else importlib.import_module(home)


def _run_file(path: str) -> Any:
    if not Path(path).is_file():
        raise TaskError("does not exist: no such file")
    # Named by its path, so that a file called math.py does not take the place of that module.
    spec = importlib.util.spec_from_file_location(f"reward:{path.replace('.', '_')}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))  # It may import the files beside it.
    spec.loader.exec_module(module)
    return module
