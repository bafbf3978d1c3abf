"""Decides which of a process's models have their weights on its device, and which of those is at work.

A model whose weights are there has a *seat*. With two seats, the next model is copied in while one works. A model works
for as long as it has calls, so calls are served in groups by model. It keeps its seat until it has had all of an
update's samples, so that it is copied in only once for them.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import prometheus_client

from mopd.base.logs import log
from mopd.engines import Engine, Holder

# An idle model keeps its seat this long for calls whose number is not known, such as those of an evaluation.
LINGER_SECONDS = 0.25
# A call may overtake only those that came up to this long before it, so that no model starves.
OVERTAKING_SECONDS = 30.0
REMEMBERED_UPDATES = 64

COPIES = prometheus_client.Counter("mopd_teacher_copies", "Copies of a model's weights to the device", ["teacher"])


class _Place(NamedTuple):
    """A call's place in the queue."""

    since: float  # when it came, or when the first call of its update did
    came: float
    update: int


@dataclass(eq=False)
class Model:
    name: str
    engine: Engine
    waiting: dict[asyncio.Future[None], _Place] = field(default_factory=dict)
    calls: int = 0  # that are under way
    used_at: float = -math.inf
    missing: dict[tuple[str, int], int] = field(default_factory=dict)  # samples yet to come, by teacher and update

    @property
    def awaits_samples(self) -> bool:
        return any(count > 0 for count in self.missing.values())


class Rota:
    def __init__(self, seats: int, holder: Holder | None = None, patience: float = 0) -> None:
        """`holder` says when the seats are the teachers' at all, if they take turns with the other roles.

        An idle model waits up to `patience` seconds for samples that are late.
        """
        self._seats, self.holder, self._patience = seats, holder or Holder(), patience
        self.holder.tenants.append(self)
        self._models: list[Model] = []
        self._seated: list[Model] = []
        self._updates: dict[int, float] = {}
        self._changed = asyncio.Event()
        self._copying: asyncio.Task[None] | None = None
        self._pauses = 0
        self.copies = Counter[str]()

    @property
    def progress(self) -> int:
        """It also changes while the model at work waits for a tool or a reward, which have deadlines of their own."""
        self._pauses += any(model.calls and not model.engine.busy for model in self._seated)
        waits = self._pauses + self.holder.progress
        return waits + self.copies.total() + sum(model.engine.progress for model in self._models)

    async def add(self, name: str, start: Callable[[], Awaitable[Engine]]) -> Model:
        """Starts a model's engine in a free seat. Add the models one at a time, before any call."""
        async with self.holder.held():
            if len(self._seated) == self._seats:
                await self._seated.pop().engine.release()
            self._models.append(model := Model(name, await start()))
            self._seated.append(model)
        COPIES.labels(name)
        return model

    @asynccontextmanager
    async def turn(self, model: Model, update: int = 0, samples: int = 0, teacher: str = "") -> AsyncIterator[None]:
        """Waits until the model's engine may be called. The calls of one `update` never have to yield to each other.

        `samples` is how many calls the update makes to this `teacher` of the model's, if that is known.
        """
        if update and samples:
            model.missing[teacher, update] = model.missing.get((teacher, update), samples) - 1
            _keep_latest(model.missing)
        async with self.holder.held(), self._queued(model, update):
            yield

    @asynccontextmanager
    async def _queued(self, model: Model, update: int) -> AsyncIterator[None]:
        admitted, now = asyncio.get_running_loop().create_future(), time.monotonic()
        model.waiting[admitted] = _Place(self._updates.setdefault(update, now) if update else now, now, update)
        _keep_latest(self._updates)
        self._changed.set()
        try:
            await admitted
            yield
        finally:
            if model.waiting.pop(admitted, None) is None:
                model.calls, model.used_at = model.calls - 1, time.monotonic()
            self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._changed.clear()
                while self._admit():  # Later calls may be due then.
                    pass
                due, pause = self._due(), None
                if not self._copying and (following := next((m for m in due if m not in self._seated), None)):
                    idle = (model for model in self._seated if not model.calls and model not in due)
                    leaving = min(idle, key=lambda model: (model.awaits_samples, model.used_at), default=None)
                    if len(self._seated) < self._seats:
                        self._copying = tasks.create_task(self._seat(following))
                    elif leaving and (pause := self._lingering(leaving, following)) <= 0:
                        self._unseat(leaving)
                        self._copying, pause = tasks.create_task(self._seat(following, leaving)), None
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._changed.wait()

    async def release(self) -> None:
        """Gives up every seat, while no call waits or is under way."""
        if self._copying:  # for a call that was given up
            await asyncio.wait([self._copying])
        while self._seated:
            await self._seated.pop().engine.release()

    async def resume(self) -> None:
        """No model is copied in until a call needs it."""

    def _due(self) -> dict[Model, list[asyncio.Future[None]]]:
        """The calls that may start next, by model, in the order in which the models should work."""
        firsts = {model: min(model.waiting.values()) for model in self._models if model.waiting}
        latest = min((place.since for place in firsts.values()), default=0) + OVERTAKING_SECONDS
        models = sorted((model for model in firsts if firsts[model].since <= latest), key=firsts.__getitem__)
        return {model: [call for call, place in model.waiting.items() if place.since <= latest] for model in models}

    def _admit(self) -> bool:
        """Starts the due calls of the model that is at work, or else of the next one. Returns whether it had any."""
        due = self._due()
        ready = [*(model for model in self._seated if model.calls), *(model for model in due if model in self._seated)]
        if not ready or (model := ready[0]) not in due:
            return False
        for admitted in due[model]:
            del model.waiting[admitted]
            model.calls += 1
            if not admitted.cancelled():
                admitted.set_result(None)
        return True

    def _lingering(self, idle: Model, following: Model) -> float:
        """For how much longer an idle model keeps its seat. Its calls may be behind those of the `following` one."""
        seconds = max(LINGER_SECONDS, self._patience * idle.awaits_samples)
        return max(idle.used_at, min(following.waiting.values()).came) + seconds - time.monotonic()

    def _unseat(self, model: Model) -> None:
        if model.awaits_samples:  # They are lost, or another replica has them. Such waits must not add up.
            model.missing, self._patience = dict.fromkeys(model.missing, 0), self._patience / 2
        self._seated.remove(model)

    async def _seat(self, model: Model, leaving: Model | None = None) -> None:
        start, updates = time.monotonic(), {place.update for place in model.waiting.values()} - {0}
        with self.holder.copying():
            if leaving:
                await leaving.engine.release()
            await model.engine.resume()
        self._seated.append(model)
        self._copying = None
        self.copies[model.name] += 1
        COPIES.labels(model.name).inc()
        seconds = round(time.monotonic() - start, 3)
        log.info("teacher_copied", teacher=model.name, update=min(updates, default=None), seconds=seconds)
        self._changed.set()


def _keep_latest(by_update: dict[Any, Any]) -> None:
    if len(by_update) > REMEMBERED_UPDATES:
        del by_update[next(iter(by_update))]
