"""Teachers over gRPC: one frozen model, several adapters on one base, or several models that take turns."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc

from mopd.base import limits
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder
from mopd.config import RunConfig
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.data.image_store import share_through
from mopd.engines import OtherModelError
from mopd.rpc.channels import together
from mopd.rpc.clients.score_batches import TAKEN
from mopd.rpc.serving import Context, Host
from mopd.runs.stored_models import Loadable
from mopd.runs.watching import TeacherWatch
from mopd.v1 import teacher_pb2 as pb
from mopd.v1.teacher_pb2_grpc import add_TeacherServiceServicer_to_server
from mopd_teacher.loading import load_teachers, make_rota, models_of
from mopd_teacher.rota import Rota
from mopd_teacher.teacher import REFUSALS, Teacher


class UnknownTeacherError(InputError):
    """The request names a teacher that another service holds."""


class TeacherService:
    def __init__(self, teachers: Mapping[str, Teacher], rota: Rota | None = None) -> None:
        self._teachers, self._rota = teachers, rota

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
            return await self._named(request.teacher).solve(request)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with _refusing(context):
            return self._named(request.teacher).description

    def status(self) -> dict[str, Any]:
        teachers = self._teachers.values()
        return {
            "scored": sum(teacher.scored for teacher in teachers),
            "busy": any(teacher.engine.busy for teacher in teachers),
            "adapters": [teacher.adapter for teacher in teachers if teacher.adapter],
            **({"copies": self._rota.copies} if self._rota else {}),
        }

    async def _score(self, index: int, request: pb.ScoreRequest) -> pb.Scored:
        """A sample that is refused does not end the call of the others."""
        try:
            return pb.Scored(index=index, scores=await self._named(request.teacher).score(request))
        except REFUSALS as error:
            return pb.Scored(index=index, code=_code(error).value[0], cause=str(error))

    def _progress(self) -> int:
        waits = self._rota.progress if self._rota else 0
        return waits + sum(teacher.engine.progress for teacher in self._teachers.values())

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
    models, rota = models_of(config, names), make_rota(config, names, host.ports.grpc)
    config = resolve(config, Plan(teachers=await asyncio.to_thread(loadable.teachers, watch.teachers)))
    async with AsyncExitStack() as engines:
        service = TeacherService(await load_teachers(config, models, rota, engines), rota)
        host.status = service.status
        await host.serve("TeacherService", add_TeacherServiceServicer_to_server, service)
        await together([watch.run(), *([rota.run()] if rota else [])])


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
