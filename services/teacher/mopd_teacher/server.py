"""One frozen model over gRPC, or several adapters on one base."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc

from mopd.base import limits
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder
from mopd.config import RunConfig
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.data.image_store import share_through
from mopd.engines import Engine, OtherModelError, Served, create_engine, release
from mopd.episodes.answering import Answerer
from mopd.models import lora
from mopd.models.lora import fetch_adapter
from mopd.rpc.channels import together
from mopd.rpc.clients.score_batches import TAKEN
from mopd.rpc.serving import Context, Host
from mopd.runs.served_models import check_served_model
from mopd.runs.stored_models import Loadable
from mopd.runs.watching import TeacherWatch
from mopd.text.tokenizer import Tokenizer
from mopd.v1 import teacher_pb2 as pb
from mopd.v1.teacher_pb2_grpc import add_TeacherServiceServicer_to_server
from mopd_teacher.teacher import REFUSALS, Teacher, describe


class UnknownTeacherError(InputError):
    """The request names a teacher that another service holds."""


class TeacherService:
    def __init__(self, teachers: Mapping[str, Teacher]) -> None:
        self._teachers = teachers

    async def ScoreMany(self, request: pb.ScoreManyRequest, context: Context) -> None:
        """While the samples wait in an engine's queue, it reports progress with empty responses."""
        if len(request.requests) > limits.SCORES or not 0 <= request.report_seconds <= limits.WAIT_SECONDS:
            cause = f"a call has at most {limits.SCORES} samples, and report_seconds of at most {limits.WAIT_SECONDS}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, cause)
        await context.send_initial_metadata([TAKEN])
        pending = {asyncio.create_task(self._score(*pair)) for pair in enumerate(request.requests)}
        seconds, reported = max(request.report_seconds, 0.01) if request.report_seconds else None, self._progress()
        try:
            while pending:
                done, pending = await asyncio.wait(pending, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                if done or self._progress() != reported:
                    reported = self._progress()
                    await context.write(pb.ScoreManyResponse(results=[task.result() for task in done]))
        finally:
            for task in pending:
                task.cancel()

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        async with _refusing(context):
            return self._named(request.teacher).encode(request)

    async def Spell(self, request: pb.SpellRequest, context: Context) -> pb.SpellResponse:
        async with _refusing(context):
            return self._named(request.teacher).spell(request)

    async def Solve(self, request: pb.SolveRequest, context: Context) -> pb.SolveResponse:
        async with _refusing(context):
            teacher = self._named(request.teacher)
            return pb.SolveResponse(answers=await teacher.answerer.answer(request.questions, teacher.adapter))

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with _refusing(context):
            return self._named(request.teacher).description

    def status(self) -> dict[str, Any]:
        teachers = self._teachers.values()
        return {
            "scored": sum(teacher.scored for teacher in teachers),
            "busy": any(teacher.engine.busy for teacher in teachers),
            "adapters": [teacher.adapter for teacher in teachers if teacher.adapter],
        }

    async def _score(self, index: int, request: pb.ScoreRequest) -> pb.Scored:
        """A sample that is refused does not end the call of the others."""
        try:
            return pb.Scored(index=index, scores=await self._named(request.teacher).score(request))
        except REFUSALS as error:
            return pb.Scored(index=index, code=_code(error).value[0], cause=str(error))

    def _progress(self) -> int:
        return sum(teacher.engine.progress for teacher in self._teachers.values())

    def _named(self, name: str) -> Teacher:
        """A service with one teacher answers to any name."""
        if len(self._teachers) == 1:
            [name] = self._teachers
        if name not in self._teachers:
            raise UnknownTeacherError(f"no teacher {name[:200]!r} here, only {', '.join(self._teachers)}")
        return self._teachers[name]


async def serve(config: RunConfig, names: Sequence[str], host: Host) -> None:
    share_through(RunFolder(config.output).images)
    for name in names:
        if name not in config.teachers or config.teachers[name].model is None:
            raise InputError(f"--name {name}: the config has no teachers.{name}.model")
    watch = await asyncio.to_thread(TeacherWatch, config.output, {name: config.teachers[name] for name in names})
    loadable = Loadable(RunFolder(config.output).start, config.timeouts.startup)
    config = resolve(config, Plan(teachers=await asyncio.to_thread(loadable.teachers, watch.teachers)))
    first = config.teachers[names[0]]
    adapters = {name: adapter for name in names if (adapter := fetch_adapter(config.teachers[name]))}
    if len(adapters) not in (0, len(names)) or any(config.teachers[name].source != first.source for name in names):
        raise InputError(f"--name: {', '.join(names)} can share a process only as adapters on one model")
    tokenizer = await asyncio.to_thread(Tokenizer.for_teacher, first, config.sampling)
    takes_any = first.engine.capabilities.applies_any_adapter
    alone = [name for name, adapter in adapters.items() if takes_any and lora.unusual(adapter)]
    groups = [group for group in ([name for name in names if name not in alone], *([name] for name in alone)) if group]
    engines, teachers = [], dict[str, Teacher]()
    for group in groups:
        served = Served(first.source, tokenizer, adapters={n: adapters[n] for n in group if adapters}, frozen=True)
        engines.append(engine := await create_engine(first.engine, served, config.timeouts))
        if engine.served_model:
            await _check_served(engine, RunFolder(config.output), group)
        answerer, description = (
            Answerer(engine, tokenizer, config.episode_rules, config.training.max_lag),
            describe(engine, tokenizer),
        )
        description.output = str(config.output)
        teachers |= {
            name: Teacher(engine, tokenizer, answerer, description, name if adapters else "") for name in group
        }
    service = TeacherService(teachers)
    host.status = service.status
    await host.serve("TeacherService", add_TeacherServiceServicer_to_server, service)
    await together([watch.run(), *(engine.run() for engine in engines)])


async def _check_served(engine: Engine, folder: RunFolder, names: Iterable[str]) -> None:
    try:
        for name in names:
            check_served_model(folder, name, engine.served_model, is_service=True)
    except BaseException:
        await release(engine)
        raise


@asynccontextmanager
async def _refusing(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except REFUSALS as error:
        await context.abort(_code(error), str(error))


def _code(error: Exception) -> grpc.StatusCode:
    """A RunError means that the engine's server is unreachable, so the caller may retry."""
    if isinstance(error, UnknownTeacherError):
        return grpc.StatusCode.NOT_FOUND
    if isinstance(error, OtherModelError):
        return grpc.StatusCode.FAILED_PRECONDITION
    return grpc.StatusCode.UNAVAILABLE if isinstance(error, RunError) else grpc.StatusCode.INVALID_ARGUMENT
