"""One episode's task, behind one interface: an environment, a puzzle's verifier, or the user's reward function."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.config import DomainConfig, GradingConfig
from mopd.config.episode_rules import EpisodeRules
from mopd.config.phase import Phase
from mopd.config.servers import OpenEnvConfig, Task
from mopd.data import Row
from mopd.data.messages import Messages, as_fields, read_messages
from mopd.data.row import as_messages
from mopd.environments import ENVIRONMENTS, Turn
from mopd.environments.base import Said
from mopd.episodes.hosted import HostedEnvironment, not_messages
from mopd.episodes.served import ServedEnvironment
from mopd.tasks import TASKS, hosts, maths, workers
from mopd.tasks.user_code import TaskError
from mopd.tasks.worker_process import StuckError
from mopd.tasks.workers import Job

DEFAULT_GRADING = GradingConfig()
NO_IMAGES = (
    "the row has images, and an environment writes its own messages, which are text; "
    "set the domain's `ignore_columns: [images]` if they are meant for the environment"
)


class UngradedError(TaskError):
    """A built-in grader got stuck on an answer. In training the answer scores 0, and the run continues."""


class Referee:
    """Raises InputError for a row that the task cannot use, and TaskError if the user's code fails or hangs."""

    def __init__(
        self,
        task: Task | None,
        row: Row,
        seconds: float,
        grading: GradingConfig = DEFAULT_GRADING,
        judges: bool = True,
        characters: int = DomainConfig.model_fields["max_result_characters"].default,
    ) -> None:
        """Without `judges`, the user's own reward function is loaded and never called, and the episode has no task."""
        self._judges, self._characters = judges, characters
        self.task, self.row, self._seconds, self._grading = task, row, seconds, grading
        self.environment: Any = None  # A task of one turn has none.

    @classmethod
    def of(cls, rules: EpisodeRules, domain: str, row: Row, judges: bool = True) -> "Referee":
        settings = rules.domains[domain]
        return cls(settings.task, row, rules.reward_seconds, rules.grading, judges, settings.max_result_characters)

    async def start(self) -> Said:
        task, fields = self.task, self.row.fields
        if isinstance(task, OpenEnvConfig):
            self._refuse_images()
            self.environment = ServedEnvironment(task, self._seconds, self._characters)
            return self.row.with_tools(await self._wait(self.environment.open(self.row)))
        if task in ENVIRONMENTS:
            with self.row.blamed():
                environment = self.environment = ENVIRONMENTS[task](fields)
            opening = environment.start()
            return self.row.with_tools(as_messages(opening)) if self.row.column("tools") else opening
        if not task or task in TASKS:
            return self.row.prompt
        if not await self._do(Job.of_task(task, None, self._seconds)):  # It is a function.
            self.task = task if self._judges else None
            return self.row.prompt
        self._refuse_images()
        self.environment = HostedEnvironment(task, self._seconds)
        return self.row.with_tools(self._said(await self._wait(self.environment.start(fields))))

    async def respond(self, reply: str) -> Turn:
        if self.task is None:
            return Turn()
        if isinstance(self.task, str) and self.task in TASKS:
            grade = self.row.grader(self.task)
            if self.task != "math":
                return Turn(reward=grade(reply))
            row, seconds = {"label": self.row.label}, min(self._seconds, maths.SECONDS)
            return Turn(**await self._do(Job.reward(maths.SCORE, reply, row, seconds)))
        if self.task in ENVIRONMENTS:
            turn: Turn = self.environment.respond(reply)
            return turn
        if isinstance(self.task, str) and self.environment is None:
            return Turn(**await self._do(Job.reward(self.task, reply, self.row.plain_fields, self._seconds)))
        turn = await self._wait(self.environment.respond(reply))
        return turn if turn.message is None else replace(turn, message=self._said(turn.message))

    async def __aenter__(self) -> "Referee":
        return self

    async def __aexit__(self, *_error: object) -> None:
        """Lets the user's environment release what it holds, however its episode ended."""
        if isinstance(self.environment, HostedEnvironment):
            try:
                await asyncio.shield(self._wait(self.environment.close()))
            except TaskError as error:  # The episode has been played, and stands.
                log.warning("environment_not_closed", cause=str(error))

    def failure(self, cause: str) -> TaskError:
        kind = "environment" if self.environment else "reward function"
        return TaskError(f"{self.row.where}: the {'grader' if self.task in TASKS else kind} {self.task} {cause}")

    def _refuse_images(self) -> None:
        if self.row.has_images:
            raise InputError(f"{self.row.where}: {NO_IMAGES}")

    async def _do(self, job: Job) -> Any:
        if self.task in TASKS or self._grading.own_functions == "process":
            return await self._wait(asyncio.wrap_future(workers.shared(self._grading.workers).submit(job)))
        return await self._wait(hosts.do("tasks", job))

    async def _wait(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except TaskError as error:
            failure = self.failure(str(error))
            is_answers_fault = self.task in TASKS and isinstance(error, StuckError)
            raise (UngradedError(str(failure)) if is_answers_fault else failure) from None

    def _said(self, said: Any) -> Messages:
        try:
            return read_messages("it", as_messages(said))
        except ValueError:
            raise self.failure(not_messages(said)) from None


def judges_training(phase: Phase, rules: EpisodeRules, domain: str) -> bool:
    """Whether the user's own reward function, which may cost money, is called on this domain's training samples."""
    return not phase.is_warmup and (phase.needs_reward(domain) or rules.domains[domain].grade_training)


def try_task(rules: EpisodeRules, domain: str, row: Row, judges: bool = True) -> Row | None:
    """Tries the task on this row with a dummy answer, raising InputError on failure.

    Returns an environment's opening. `judges` is as for `Referee`.
    """
    referee = Referee.of(rules, domain, row, judges)

    async def one_turn() -> Said:
        async with referee:
            opening = await referee.start()
            if rules.domains[domain].try_task:
                await referee.respond("I do not know.")
            return opening

    try:
        opening = asyncio.run(one_turn())
    except TaskError as error:
        raise InputError(f"domains.{domain}.task: {error}") from error
    return Row(row.where, as_fields(opening)) if referee.environment is not None else None
