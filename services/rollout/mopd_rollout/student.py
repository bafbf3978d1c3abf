"""A replica's engine, and the model that it holds beneath the versions: `student.model` or a merge."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from mopd import hub
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder, read_if_whole
from mopd.base.system import release_memory
from mopd.config import EngineConfig, ModelConfig
from mopd.config.start import Start
from mopd.engines import Backend, Engine, Holder, Served, backend_of
from mopd.rpc.retrying import AwayError
from mopd.weights.route import UnavailableError


class Student:
    """Its engine loads another model in place if it can, and is otherwise started again on that model."""

    def __init__(
        self,
        config: EngineConfig,
        served: Served,
        start_engine: Callable[[Served], Awaitable[Engine]],
        run: RunFolder,
        find_base: Callable[[], ModelConfig],
        holder: Holder | None = None,
    ) -> None:
        """`find_base` gives `student.model` as it is loaded."""
        self._backend, self._url, self._served = backend_of(config), config.capabilities.url, served
        self._start_engine, self._run, self._find_base = start_engine, run, find_base
        # A server that was running already has whichever weights it was given last.
        self._model = None if self._url else served.source.model
        self._has_version = self._has_moved = False
        self._engine: Engine | None = None
        self._running: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._holder = holder or Holder()
        self._holder.tenants.append(current := cast(Engine, _Current(self)))
        self.engine = self._holder.share(current)

    async def start(self) -> None:
        self._form = await asyncio.to_thread(_form, self._backend, self._served.source)
        async with self._holder.held():
            self._engine = await self._start_engine(self._served)
        self._running = asyncio.create_task(self._engine.run())
        self._running.add_done_callback(self._ended)
        await asyncio.sleep(0)  # An engine that is cancelled before it has run would keep its processes.

    async def run(self) -> None:
        """Raises the failure of whichever engine it has."""
        await self._failure

    async def stop(self) -> None:
        running, self._running, self._engine = self._running, None, None
        if running:
            running.cancel()
            await asyncio.wait([running])

    async def begin(self, start: Start) -> None:
        """Gets ready for an incarnation. Raises UnavailableError if its model is not on the volume, or no longer."""
        if start.trial_of and not self.is_own_trial(start):
            raise UnavailableError(self._run.incarnation)  # The store may still have an earlier run's trial.
        if not (start.folder or start.trial_of) and await self._is_as_started():  # Versions are all that it needs.
            self._has_version = True
            return
        if folder := self._folder(start.folder):
            source = self._served.source.model_copy(update={"model": str(folder), "revision": None})
        else:
            source = await asyncio.to_thread(self._find_base)
        try:
            if await self._must_load(source, start):
                self._model, self._has_moved = None, True
                async with self._holder.held():
                    await self._load(source)
                self._model, self._has_version = source.model, False
        except (InputError, RunError, OSError):
            self._folder(start.folder)  # The trainer removes a trial's merge once other replicas have answered.
            raise
        self._has_version |= not start.trial_of

    def is_own_trial(self, start: Start) -> bool:
        return bool(start.trial_of) and start.trial_of == read_if_whole(self._run.incarnation).get("run_id")

    async def _is_as_started(self) -> bool:
        """A server that was running already may have been started on another model, or given one by an earlier run."""
        return not self._has_moved and (not self._url or await self._backend.holds(self._engine, self._served.source))

    def _folder(self, name: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RunError(f"the buffer names the model {name}, which is not within {self._run.start}")
        if name and not (self._run.start / name).exists():
            raise UnavailableError(self._run.start / name)
        return self._run.start / name if name else None

    async def _must_load(self, source: ModelConfig, start: Start) -> bool:
        if start.trial_of:
            return source.model != self._model or self._has_version
        if bool(self._served.lora) or await asyncio.to_thread(_stores_buffers, source):
            return source.model != self._model
        return not (self._engine and await self._is_like(source))  # Versions replace every parameter.

    async def _is_like(self, source: ModelConfig) -> bool:
        """Whether the engine has a place, of the right type, for each of this model's tensors."""
        return await asyncio.to_thread(_form, self._backend, source) == self._form

    async def _load(self, source: ModelConfig) -> None:
        if (
            self._engine
            and await self._is_like(source)
            and await self._backend.load_model(self._engine, self._served, source)
        ):
            return
        if self._url:
            raise InputError(
                f"student.merge: the server at {self._url} cannot change from {self._served.source.model} to "
                f"{source.model}, as when only one is quantised or has a tied head; "
                "write the merge with `mopd merge`, and name that as student.model"
            )
        await self.stop()
        gc.collect()  # The next model needs the last one's memory.
        torch.cuda.empty_cache()
        release_memory()
        self._served = replace(self._served, source=source)
        await self.start()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not (task.cancelled() or self._failure.done()) and (error := task.exception()):
            self._failure.set_exception(error)


class _Current:
    """Stands for the student's engine of the moment, so that the rest of the replica can keep one reference."""

    def __init__(self, student: Student) -> None:
        self._student = student

    def __getattr__(self, name: str) -> Any:
        return getattr(self._student._engine or _NoEngine(), name)


class _NoEngine:
    """What a replica's status and its leases read while an engine starts. Any other use has to be tried again."""

    busy, progress = True, 0

    async def release(self) -> None:
        """It has no memory."""

    resume = release

    def __getattr__(self, name: str) -> Any:
        raise AwayError("the replica is stopping, or is starting its engine on another model")


def _form(backend: Backend[Any], source: ModelConfig) -> tuple[bool, Any, str | None]:
    """The ways in which a merge's tensors can differ from its base's, other than in their values."""
    config = hub.load_model_config(source)
    return bool(hub.tying_parts(config)), hub.quantization(config), backend.precision_for(source)


def _stores_buffers(source: ModelConfig) -> bool:
    """Such as the biases that balance a router. A merge may change them, and no version has them."""
    module = hub.skeleton(source, torch.float32)
    return not module.state_dict().keys().isdisjoint(dict(module.named_buffers()))
