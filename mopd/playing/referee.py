"""One episode's task, behind one interface: an environment, a puzzle's verifier, or the user's reward function."""

import asyncio
import copy
import inspect
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.config import GradingConfig, RunConfig
from mopd.data import Row
from mopd.data.messages import Messages, as_fields, read_messages
from mopd.data.row import as_messages
from mopd.environments import ENVIRONMENTS, Turn
from mopd.environments.base import Said
from mopd.tasks import TASKS, maths, user_code, workers
from mopd.tasks.user_code import TaskError

LARGEST = user_code.LARGEST
DEFAULT_GRADING = GradingConfig()


class UngradedError(TaskError):
    """A built-in grader got stuck on an answer. In training the answer scores 0, and the run continues."""


class Referee:
    """Raises InputError for a row that the task cannot use, and TaskError if the user's code fails or hangs."""

    def __init__(
        self, task: str | None, row: Row, seconds: float, grading: GradingConfig = DEFAULT_GRADING, judges: bool = True
    ) -> None:
        """Without `judges`, the user's own reward function is loaded and never called, and the episode has no task."""
        self._judges = judges
        self.task, self.row, self._seconds, self._grading = task, row, seconds, grading
        self.environment: Any = None  # A task of one turn has none.
        self._function: Any = None

    async def start(self) -> Said:
        task, fields = self.task, self.row.fields
        if task in ENVIRONMENTS:
            with self.row.blamed():
                environment = self.environment = ENVIRONMENTS[task](fields)
            opening = environment.start()
            return self.row.with_tools(as_messages(opening)) if self.row.column("tools") else opening
        if not task or task in TASKS:
            return self.row.prompt
        # An environment keeps its state between turns, so it stays in this process.
        if self._grading.own_functions != "process" or await self._wait(self._workers.is_class(task)):
            self._function = await self._call(lambda: user_code.load(task))
        if not inspect.isclass(self._function):
            self.task = task if self._judges else None
            return self.row.prompt
        make: Any = self._function
        self.environment = await self._call(lambda: make(copy.deepcopy(fields)))
        return self.row.with_tools(self._said(await self._call(lambda: self.environment.start())))

    async def respond(self, reply: str) -> Turn:
        if self.task is None:
            return Turn()
        if self.task in TASKS:
            grade = self.row.grader(self.task)
            if self.task != "math":
                return Turn(reward=grade(reply))
            row, seconds = {"label": self.row.label}, min(self._seconds, maths.SECONDS)
            return Turn(reward=await self._wait(self._workers.call(maths.SCORE, reply, row, seconds)))
        if self.task in ENVIRONMENTS:
            turn: Turn = self.environment.respond(reply)
            return turn
        if self.environment is None and self._function is None:
            return Turn(reward=await self._wait(self._workers.call(self.task, reply, self.row.fields, self._seconds)))
        if self.environment is None:
            fields = self.row.fields
            return Turn(reward=self._number(await self._call(lambda: self._function(reply, copy.deepcopy(fields)))))
        return self._turn(await self._call(lambda: self.environment.respond(reply)))

    async def close(self) -> None:
        """Lets the user's environment release what it holds, however its episode ended."""
        if self._function and callable(close := getattr(self.environment, "close", None)):
            try:
                await asyncio.shield(self._call(close))
            except TaskError as error:  # The episode has been played, and stands.
                log.warning("environment_not_closed", cause=str(error))

    def failure(self, cause: str) -> TaskError:
        kind = "environment" if inspect.isclass(self._function) or self.environment else "reward function"
        return TaskError(f"{self.row.where}: the {'grader' if self.task in TASKS else kind} {self.task} {cause}")

    @property
    def _workers(self) -> workers.Workers:
        return workers.shared(self._grading.workers)

    async def _wait(self, call: Future[Any]) -> Any:
        try:
            return await asyncio.wrap_future(call)
        except TaskError as error:
            failure = self.failure(str(error))
            is_answers_fault = self.task in TASKS and isinstance(error, workers.StuckError)
            raise (UngradedError(str(failure)) if is_answers_fault else failure) from None

    async def _call(self, work: Any) -> Any:
        try:
            return await user_code.call(work, self._seconds)
        except TaskError as error:
            raise self.failure(str(error)) from None

    def _turn(self, turn: Any) -> Turn:
        if not (isinstance(turn, Turn) and isinstance(turn.metrics, Mapping)):
            raise self.failure(f"returned a value of type {type(turn).__name__}, not a Turn with a mapping of metrics")
        if (
            not all(isinstance(name, str) and name.isprintable() for name in turn.metrics)
            or len(turn.metrics) > limits.METRICS
        ):
            raise self.failure(f"may report up to {limits.METRICS} metrics, each named by text")
        metrics = {name: self._number(value) for name, value in turn.metrics.items()}
        return Turn(None if turn.message is None else self._said(turn.message), self._number(turn.reward), metrics)

    def _said(self, said: Any) -> Messages:
        try:
            return read_messages("it", as_messages(said))
        except ValueError:
            raise self.failure(f"said a value of type {type(said).__name__}, not text or a list of messages") from None

    def _number(self, value: Any) -> float:
        try:
            return user_code.as_number(value)
        except TaskError as error:
            raise self.failure(str(error)) from None


def judges_training(config: RunConfig, domain: str) -> bool:
    """Whether the user's own reward function, which may cost money, is called on this domain's training samples."""
    return config.needs_reward(domain) or config.domains[domain].grade_training


def try_task(config: RunConfig, domain: str, row: Row, judges: bool = True) -> Row | None:
    """Tries the task on this row with a dummy answer, raising InputError on failure.

    Returns an environment's opening. `judges` is as for `Referee`.
    """
    referee = Referee(config.domains[domain].task, row, config.timeouts.reward, config.grading, judges)

    async def one_turn() -> Said:
        try:
            opening = await referee.start()
            if config.domains[domain].try_task:
                await referee.respond("I do not know.")
            return opening
        finally:
            await referee.close()

    try:
        opening = asyncio.run(one_turn())
    except TaskError as error:
        raise InputError(f"domains.{domain}.task: {error}") from error
    return Row(row.where, as_fields(opening)) if referee.environment is not None else None
