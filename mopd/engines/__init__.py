"""What runs a model for rollout replicas and teachers. Other code imports nothing from an engine's own folder."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mopd.config import TeacherEngineConfig, TimeoutsConfig
from mopd.engines.backend import Backend, backend_of, in_process, load_in_process
from mopd.engines.base import Engine, Generation, OtherModelError, Query, Request, Served
from mopd.engines.sharing import Holder, holding
from mopd.rpc.causes import first_cause

__all__ = [
    "Backend",
    "Engine",
    "Generation",
    "Holder",
    "OtherModelError",
    "Query",
    "Request",
    "Served",
    "backend_of",
    "create_engine",
    "holding",
    "in_process",
    "load_in_process",
    "release",
    "running",
]


async def create_engine(config: TeacherEngineConfig, served: Served, timeouts: TimeoutsConfig) -> Engine:
    return await backend_of(config).start(served, timeouts)


@asynccontextmanager
async def running(engine: Engine | Holder) -> AsyncIterator[None]:
    """Runs the engine while the block lasts. Its end stops a server that was started."""
    try:
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(engine.run())
            await asyncio.sleep(0)
            yield
            task.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def release(engine: Engine) -> None:
    """Has an engine that will not be used give up its connections and processes."""
    async with running(engine):
        pass
