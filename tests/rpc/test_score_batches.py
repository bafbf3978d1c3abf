"""Several samples in one call to a teacher, back-pressure, and the deadline on progress."""

import asyncio
import selectors
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import numpy as np
import pytest

from mopd.rpc.clients import score_batches
from mopd.rpc.clients.teacher import TeacherError
from mopd.rpc.serving import Host, Ports
from mopd.samples.sample import FLOAT, INT
from mopd.samples.wire import pack, unpack
from mopd.v1.teacher_pb2 import ScoreRequest
from mopd.v1.teacher_pb2_grpc import add_TeacherServiceServicer_to_server
from mopd_teacher.server import TeacherService
from mopd_teacher.teacher import Teacher
from rig import teacher_client, teacher_service
from support import make_config, scored_sample


class Stalling:
    """An engine that holds every query until it is released."""

    context, busy, progress = 256, True, 0

    def __init__(self):
        self.released, self.held = asyncio.Event(), 0

    async def score(self, query):
        self.held += 1
        try:
            await self.released.wait()
        finally:
            self.held -= 1
        return -query.response.astype(np.float32), np.zeros(query.candidates.shape), query.candidates


@asynccontextmanager
async def stalling(seconds):
    async with Host(Ports()).running() as host, asyncio.timeout(120):
        service = TeacherService({"slow": Teacher(engine := Stalling(), None, None, None)})
        await host.serve("TeacherService", add_TeacherServiceServicer_to_server, service)
        yield engine, teacher_client("slow", host.address, attempts=1, seconds=seconds)


class SkippingSelector(selectors.DefaultSelector):
    """Time passes only when the loop has nothing to do, and then skips to its next timer."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could wake the loop"
        self.now += timeout
        return []


def skipping_loop():
    loop = asyncio.SelectorEventLoop(selector := SkippingSelector())
    loop.time = lambda: selector.now
    return loop


def called_directly(service):
    """A stub without a network, whose delays a skipping clock would take for silence."""

    def score_many(request):
        replies = asyncio.Queue()
        context = SimpleNamespace(write=replies.put, send_initial_metadata=AsyncMock())
        call = asyncio.create_task(service.ScoreMany(request, context))
        call.add_done_callback(lambda _: replies.put_nowait(grpc.aio.EOF))
        return SimpleNamespace(read=replies.get, cancel=call.cancel)

    return SimpleNamespace(ScoreMany=score_many)


def test_a_teacher_that_is_only_slow_fails_no_attempt_and_gets_a_bounded_queue():
    engine, most = Stalling(), score_batches.CALLS * score_batches.SAMPLES
    service = TeacherService({"slow": Teacher(engine, None, None, None)})
    batches = score_batches.ScoreBatches(called_directly(service), seconds=2)

    async def main():
        requests = (ScoreRequest(response=pack([token], INT)) for token in range(most + 100))
        scoring = asyncio.gather(*map(batches.score, requests))
        for _ in range(10):  # This outlasts the deadline.
            await asyncio.sleep(1)
            engine.progress += 1
        assert engine.held == most
        engine.released.set()
        return await scoring

    with asyncio.Runner(loop_factory=skipping_loop) as runner:
        replies = runner.run(main())
    assert [unpack(reply.logprobs, FLOAT).item() for reply in replies] == [-token for token in range(most + 100)]


def test_the_bytes_of_images_count_in_the_size_of_a_call():
    request, sizes = ScoreRequest(prompt={"images": ["x" * (score_batches.BYTES // 2)]}), []

    def score_many(call):
        sizes.append(len(call.requests))
        return SimpleNamespace(read=AsyncMock(return_value=grpc.aio.EOF), cancel=lambda: None)

    async def main():
        batches = score_batches.ScoreBatches(SimpleNamespace(ScoreMany=score_many), seconds=2)
        await asyncio.gather(*(batches.score(request) for _ in range(5)), return_exceptions=True)

    asyncio.run(main())
    assert sizes == [2, 2, 1]


def test_a_teacher_that_makes_no_progress_fails_the_waiting_samples_too_and_drops_its_work(monkeypatch):
    monkeypatch.setattr(score_batches, "CALLS", 1)
    monkeypatch.setattr(score_batches, "SAMPLES", 1)

    async def main():
        async with stalling(seconds=0.5) as (engine, client):
            # One after another, they would take longer than this block may.
            errors = await asyncio.gather(
                *(client.score(scored_sample(1, 0)) for _ in range(500)), return_exceptions=True
            )
            while engine.held:
                await asyncio.sleep(0.01)
            return errors

    for error in asyncio.run(main()):
        assert isinstance(error, TeacherError)
        assert "no progress for 0.5 s (timeouts.teacher)" in str(error)


def test_samples_that_share_a_call_get_the_bits_that_they_get_alone_and_a_bad_one_fails_alone(
    tmp_path, models, monkeypatch
):
    samples, bad, calls = [scored_sample(length, length) for length in (9, 1, 4, 30)], scored_sample(3, 0), []
    bad.response[1], score_many = 5000, TeacherService.ScoreMany

    async def counted(service, request, context):
        calls.append(len(request.requests))
        await score_many(service, request, context)

    monkeypatch.setattr(TeacherService, "ScoreMany", counted)

    async def main():
        async with teacher_service(make_config(tmp_path, models), "left") as host:
            client = teacher_client("left", host.address)
            shared = await asyncio.gather(
                *(client.score(s, alone=True) for s in [bad, *samples]), return_exceptions=True
            )
            return shared, [await client.score(sample) for sample in samples]

    (refusal, *shared), singly = asyncio.run(main())
    assert calls == [5, 1, 1, 1, 1]
    np.testing.assert_equal(shared, singly)
    with pytest.raises(TeacherError, match="refused sample 0: INVALID_ARGUMENT: token id 5000"):
        raise refusal
