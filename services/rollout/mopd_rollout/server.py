"""Starts a replica, and serves `Generate`."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

import grpc
import numpy as np

from mopd.base import turns
from mopd.base.errors import CrashError, InputError
from mopd.base.run_folder import RunFolder
from mopd.config import RunConfig
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.data import stored_rows
from mopd.data.image_store import share_through
from mopd.engines import Engine, Holder, Query, Served, create_engine, running
from mopd.episodes.answering import Answerer
from mopd.prepare.merged_start import base_student, served_student
from mopd.rpc.clients.buffer import BufferClient
from mopd.rpc.process import join_turns
from mopd.rpc.retrying import AwayError
from mopd.rpc.serving import Context, Host
from mopd.runs.decisions import read_pins
from mopd.runs.manifest import check_training_rows
from mopd.samples.sample import FLOAT, INT
from mopd.samples.wire import pack, sent_prompt, unpack
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer
from mopd.v1 import rollout_pb2 as pb
from mopd.v1.buffer_pb2 import Weights
from mopd.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from mopd.weights.route import Replica, make_receiver
from mopd_rollout import stages
from mopd_rollout.follower import Follower
from mopd_rollout.gathering import Gathering
from mopd_rollout.phases import Phases
from mopd_rollout.student import Student
from mopd_rollout.worker import Worker


class RolloutService:
    def __init__(self, follower: Follower, engine: Engine, answerer: Answerer, patience: float) -> None:
        self._follower, self._engine, self._answerer, self._patience = follower, engine, answerer, patience

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        wanted, exact = request.weights, request.HasField("weights")
        async with _refusing(InputError, context):
            self._answerer.check(request.questions)
            await self._wait_for(wanted, exact, context)
            answers = await self._answerer.answer(request.questions)
        if exact and any((unpack(answer.versions, INT) != wanted.version).any() for answer in answers):
            await _refuse_replaced(wanted, context)
        return pb.GenerateResponse(answers=answers)

    async def Read(self, request: pb.ReadRequest, context: Context) -> pb.ReadResponse:
        exact = request.HasField("weights")
        await self._wait_for(request.weights, exact, context)
        async with _refusing(ValueError, context):
            prompt, response = sent_prompt(request.prompt, request.images), unpack(request.response, INT)
            logprobs, *_ = await self._engine.score(Query(prompt, response, np.zeros((len(response), 0), np.int32)))
        await self._wait_for(request.weights, exact, context)
        return pb.ReadResponse(logprobs=pack(logprobs, FLOAT))

    async def _wait_for(self, wanted: Weights, exact: bool, context: Context) -> None:
        try:
            async with turns.timeout(self._patience):
                held = await self._follower.wait_for(wanted.incarnation, wanted.version)
        except TimeoutError:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"waited {self._patience:g} s for version {wanted.version}")
        if exact and (held.version != wanted.version or wanted.incarnation not in (0, held.incarnation)):
            await _refuse_replaced(wanted, context)


@asynccontextmanager
async def _refusing(invalid: type[Exception], context: Context) -> AsyncIterator[None]:
    try:
        yield
    except invalid as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except AwayError as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


async def _refuse_replaced(wanted: Weights, context: Context) -> None:
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"version {wanted.version} has been replaced")


async def serve(given: RunConfig, host: Host) -> None:
    share_through(RunFolder(given.output).images)
    source = await asyncio.to_thread(served_student, resolve(given))
    config = resolve(given, replace(read_pins(given.output), student=source))
    tokenizer = await asyncio.to_thread(Tokenizer, config.student, config.sampling)
    is_attached = config.rollout.engine.capabilities.url  # Then its server is on none of the run's devices.
    holder = Holder(None if is_attached else join_turns(config, "rollout", host.ports.grpc or None))
    served = Served(source, tokenizer, config.student.lora, reports_routes=config.training.replay_routes)
    student = Student(
        config.rollout.engine,
        replace(served, takes_turns=holder.takes_turns),
        lambda served: create_engine(config.rollout.engine, served, config.timeouts),
        RunFolder(config.output),
        partial(base_student, given),
        holder,
    )
    try:
        async with running(holder):
            await student.start()
            await _serve(config, student, tokenizer, host)
    finally:
        await student.stop()


async def _serve(config: ResolvedConfig, student: Student, tokenizer: Tokenizer, host: Host) -> None:
    engine, buffer = student.engine, BufferClient(config.buffer.address, config.timeouts)
    gathering = Gathering(buffer.gather) if config.teachers_take_turns else None
    try:
        rows = await asyncio.to_thread(stored_rows, config.trained_domains if config.generates else {}, "train")
        phases = Phases(config.given, engine, tokenizer, rows, gathering)
    except InputError as error:  # The data passed the run's checks, so its store is probably down for a while.
        raise CrashError(str(error)) from error
    # A teacher that does not fit is reported even before the run opens.
    await Scorers(tokenizer, config.episode_rules, config.contacts).check(config.phase)
    # A replica that restarts keeps its name, and so frees its old leases with its first call.
    name = f"{socket.gethostname()}:{host.ports.grpc}" if host.ports.grpc else f"{socket.gethostname()}-{os.getpid()}"
    rollout = config.rollout
    replica = Replica(name, RunFolder(config.output), rollout.schedule == "batched", config.training, config.timeouts)
    with closing(make_receiver(rollout.weight_route, replica, engine)) as receiver:
        check_rows = partial(check_training_rows, config.output, config.domains)
        follower = Follower(student, receiver, config.timeouts, check_rows)
        worker = Worker(replica, engine, follower, phases, buffer, rollout.max_leases, config.buffer.lease_seconds)
        host.status, host.observe = worker.status, stages.observe
        async with asyncio.TaskGroup() as tasks:
            answerer = Answerer(engine, tokenizer, config.episode_rules, config.training.max_lag)
            service = RolloutService(follower, engine, answerer, config.timeouts.evaluation)
            tasks.create_task(student.run())
            tasks.create_task(worker.run())
            if gathering:
                tasks.create_task(gathering.run())
            await follower.has_loaded.wait()
            await host.serve("RolloutService", add_RolloutServiceServicer_to_server, service)
