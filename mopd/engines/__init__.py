"""What runs a model for rollout replicas and teachers."""

import asyncio

from mopd.config import OpenaiEngineConfig, SglangEngineConfig, TeacherEngineConfig, TimeoutsConfig
from mopd.engines.base import Engine, Generation, Query, Request, Served
from mopd.engines.openai.chat import ChatEngine
from mopd.engines.openai.engine import OpenaiEngine
from mopd.engines.sglang.engine import SglangEngine
from mopd.engines.torch.engine import TorchEngine

__all__ = ["Engine", "Generation", "Query", "Request", "Served", "create_engine"]


async def create_engine(config: TeacherEngineConfig, served: Served, timeouts: TimeoutsConfig) -> Engine:
    if isinstance(config, OpenaiEngineConfig):
        return await (ChatEngine if config.api == "chat" else OpenaiEngine).create(config, served, timeouts)
    if isinstance(config, SglangEngineConfig):
        return await SglangEngine.create(config, served, timeouts)
    return await asyncio.to_thread(TorchEngine.create, config, served)
