"""A replica's port is open for a moment after its engine has stopped, and while it starts one on another model."""

import asyncio
from functools import partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from mopd.base.run_folder import RunFolder
from mopd.engines import Served, create_engine
from mopd.episodes.answering import Answerer
from mopd.rpc.clients.rollout import RolloutClient
from mopd.samples.sample import INT
from mopd.samples.wire import pack
from mopd.v1.buffer_pb2 import Weights
from mopd.v1.generation_pb2 import Questions
from mopd.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from mopd.v1.teacher_pb2 import EncodedPrompt
from mopd_rollout.server import RolloutService
from mopd_rollout.student import Student
from support import load_tokenizer, make_config

WEIGHTS, TOKENS = Weights(incarnation=1), pack(np.array([3, 4]), INT)
CALLS = {
    "generate": lambda client: client.generate(Questions(prompts=[{"text": "1 2"}], max_tokens=2), WEIGHTS),
    "read": lambda client: client.read(EncodedPrompt(ids=TOKENS), TOKENS, WEIGHTS),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_finds_no_engine_is_made_again(tmp_path, models, call):
    config, tokenizer = make_config(tmp_path, models), load_tokenizer(models["student"])

    async def main():
        engine, arrivals = config.rollout.engine, asyncio.Queue()
        create = partial(create_engine, engine, timeouts=config.timeouts)
        student = Student(engine, Served(config.student, tokenizer), create, RunFolder(config.output), None)

        async def wait_for(*_):
            arrivals.put_nowait(None)
            return WEIGHTS

        await student.start()
        answerer, server = Answerer(student.engine, tokenizer, config.episode_rules, 1), grpc.aio.server()
        service = RolloutService(SimpleNamespace(wait_for=wait_for), student.engine, answerer, 10)
        add_RolloutServiceServicer_to_server(service, server)
        client = RolloutClient(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", config.timeouts)
        await server.start()
        await student.stop()
        try:
            async with asyncio.TaskGroup() as tasks:
                reply = tasks.create_task(CALLS[call](client))
                for _attempt in range(2):
                    await arrivals.get()
                await student.start()
            return reply.result()
        finally:
            await server.stop(None)
            await student.stop()

    assert asyncio.run(main())
