"""Calls to a teacher: each with a deadline, and a bounded number of attempts."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np
import prometheus_client

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.base.errors import RunError
from mopd.base.logs import log, sample_fields
from mopd.base.run_folder import RunFolder
from mopd.config.teaching import Contact
from mopd.data import image_store
from mopd.data.images import images_of
from mopd.data.messages import as_fields
from mopd.rpc.channels import SECONDS_BUCKETS, connect, local_address, with_token
from mopd.rpc.clients.score_batches import ScoreBatches, was_taken
from mopd.rpc.retrying import UNANSWERED, Retries, explain, may_pass, persist
from mopd.rpc.tokens import run_token
from mopd.samples.prompt import Prompt
from mopd.samples.sample import FLOAT, INT, Sample
from mopd.samples.wire import pack, pack_prompt, some_questions, unpack
from mopd.v1 import generation_pb2, teacher_pb2
from mopd.v1.teacher_pb2_grpc import TeacherServiceStub

T = TypeVar("T")

PAUSE = 0.25  # seconds after the first attempt to score has failed

ATTEMPTS = prometheus_client.Counter("mopd_teacher_client_attempts", "Scoring attempts", ["teacher", "status"])
ENDED = prometheus_client.Gauge(
    "mopd_teacher_client_attempt_timestamp_seconds", "When a scoring attempt last ended so", ["teacher", "status"]
)
LATENCY = prometheus_client.Histogram(
    "mopd_teacher_client_seconds", "Time of one scoring attempt", ["teacher"], buckets=SECONDS_BUCKETS
)


class TeacherError(RunError):
    """The teacher could not be reached, refused a call, or gave an answer of the wrong shape."""


class NonFiniteScoresError(TeacherError):
    """The answer has the right shape, and holds NaN or an infinity."""


class TeacherClient:
    def __init__(self, contact: Contact) -> None:
        self.name, self._attempts, self._timeouts = contact.name, contact.teacher.attempts, contact.timeouts
        # A teacher with a `model` is started by this run. After a crash, it needs time to load the model again.
        self._restart_seconds = self._timeouts.startup if contact.teacher.model else self._timeouts.reconnect
        address = contact.teacher.address or local_address("teacher")
        self._peer = f"teacher {self.name} at {address}"
        self._description: teacher_pb2.DescribeResponse | None = None
        self._asking, self._output = asyncio.Lock(), contact.output
        self._returning: asyncio.Task[teacher_pb2.DescribeResponse] | None = None
        self._stub = with_token(TeacherServiceStub(connect(address)), run_token(contact.output))
        self._batches = ScoreBatches(self._stub, self._timeouts.teacher)
        for status in (grpc.StatusCode.OK, *UNANSWERED):  # Start at 0, since rate() misses a series' first value.
            ATTEMPTS.labels(self.name, status.name)
            ENDED.labels(self.name, status.name)

    async def describe(self, patience: float) -> teacher_pb2.DescribeResponse:
        """Waits up to `patience` seconds for the teacher to be there."""
        request = teacher_pb2.DescribeRequest(teacher=self.name)
        return await self._call(
            lambda: self._stub.Describe(request, timeout=10), patience, "refused to describe itself"
        )

    async def description(self) -> teacher_pb2.DescribeResponse:
        """Like `describe`, but the teacher is asked only once."""
        async with self._asking:
            if self._description is None:
                self._description = await self.describe(self._timeouts.startup)
        return self._description

    async def stop_ids(self) -> frozenset[int]:
        """The ids on which the teacher ends a turn."""
        return frozenset((await self.description()).stop_ids)

    async def top_k_limit(self) -> int:
        """How many of its likeliest tokens the teacher can name at a position."""
        teacher = await self.description()
        return teacher.top_k_limit if teacher.HasField("top_k_limit") else limits.CANDIDATES

    async def solve(
        self, questions: generation_pb2.Questions, patience: float | None = None, update: int = 0
    ) -> list[generation_pb2.Answer]:
        patience = self._timeouts.startup if patience is None else patience
        request = teacher_pb2.SolveRequest(questions=questions, teacher=self.name, update=update)
        for prompt in request.questions.prompts:
            prompt.images[:] = [await self._with_images(image) for image in prompt.images]
            if prompt.row:
                prompt.row = await self._with_images(prompt.row)
        if (count := len(questions.prompts)) > 1 and request.ByteSize() > limits.MESSAGE_BYTES:  # with images' bytes
            halves = (some_questions(questions, part) for part in (range(count // 2), range(count // 2, count)))
            return [answer for half in halves for answer in await self.solve(half, patience, update)]
        return list((await self._call(lambda: self._stub.Solve(request), patience, "refused to generate")).answers)

    async def encode(self, prompt: str | list[dict[str, Any]]) -> Prompt:
        """Tokenises a prompt with the teacher's own chat template. Raises ValueError if the template rejects it."""
        row = await self._with_images(image_store.to_json(as_fields(prompt)))
        request = teacher_pb2.EncodeRequest(row=row, teacher=self.name)
        call = partial(self._stub.Encode, request, timeout=self._timeouts.teacher)
        reply = await self._call(call, self._restart_seconds, "refused the prompt", if_invalid=ValueError)
        return Prompt(unpack(reply.prompt.ids, INT), reply.prompt.key, images_of(prompt))

    async def spell(
        self, reply: bytes | list[int], stops: bool = False, said: list[dict[str, Any]] | None = None
    ) -> teacher_pb2.SpellResponse:
        """Takes a reply as text or as the teacher's ids, and returns both, with the tokens of what is `said` next."""
        text, tokens = (reply, []) if isinstance(reply, bytes) else (b"", reply)
        request = teacher_pb2.SpellRequest(
            teacher=self.name, text=text, tokens=tokens, stops=stops, said=json.dumps(said) if said else ""
        )
        call = partial(self._stub.Spell, request, timeout=self._timeouts.teacher)
        return await self._call(call, self._restart_seconds, "cannot read a reply in its own tokens")

    async def score(
        self,
        sample: Sample,
        top_k: int = 0,
        temperature: float = 1.0,
        alone: bool = False,
        stop_action: tuple[int, ...] = (),
        update_samples: int = 0,
    ) -> tuple[Array, Array, Array]:
        """The teacher's log-probabilities of the response [T] and of the candidates [T, K], and the candidates' ids.

        The candidates are the teacher's own `top_k` tokens, or else the sample's. If it has none, K is 0.
        """
        request = teacher_pb2.ScoreRequest(
            teacher=self.name,
            sample_id=sample.id,
            domain=sample.domain,
            prompt=pack_prompt(sample.prompt),
            response=pack(sample.response, INT),
            candidates=pack(sample.candidates, INT),
            temperature=temperature,
            alone=alone,
            top_k=top_k,
            stop_action=stop_action,
            update_samples=update_samples,
        )
        request.prompt.images[:] = [await self._with_images(image) for image in request.prompt.images]
        reply = await self._scores(request)
        # Ids and scores are both four bytes wide.
        if len(reply.candidates) != top_k * len(request.response):
            raise TeacherError(f"{self._peer} did not name its top {top_k} at each token of sample {sample.id}")
        named = reply.candidates or request.candidates
        for scores, ids in ((reply.logprobs, request.response), (reply.candidate_logprobs, named)):
            if len(scores) != len(ids):
                raise TeacherError(
                    f"{self._peer} returned {len(scores) // 4} scores for {len(ids) // 4} tokens of sample {sample.id}"
                )
        tokens = unpack(reply.logprobs, FLOAT)
        candidates = unpack(reply.candidate_logprobs, FLOAT, len(sample.response))
        if not (np.isfinite(tokens).all() and np.isfinite(candidates).all()):
            raise NonFiniteScoresError(f"{self._peer} returned scores that are not finite for sample {sample.id}")
        return tokens, candidates, unpack(named, INT, len(sample.response))

    async def _with_images(self, text: str) -> str:
        """A teacher that does not share this process's folder of images, such as another run's, gets their bytes."""
        if image_store.PREFIX not in text:
            return text
        is_of_run = image_store.is_shared_through(RunFolder(self._output).images)
        is_shared = is_of_run and (await self.description()).output == str(self._output)
        return text if is_shared else image_store.inlined(text)

    async def _call(
        self,
        call: Callable[[], Awaitable[T]],
        patience: float,
        refusal: str,
        if_invalid: type[Exception] = TeacherError,
    ) -> T:
        try:
            return await persist(call, self._peer, patience)
        except grpc.aio.AioRpcError as error:
            kind = if_invalid if error.code() == grpc.StatusCode.INVALID_ARGUMENT else TeacherError
            raise kind(f"{self._peer} {refusal}: {explain(error)}") from error

    async def _scores(self, request: teacher_pb2.ScoreRequest) -> teacher_pb2.ScoreResponse:
        """A call that reaches no teacher uses none of the `attempts`. It waits for one to come back."""
        patience = self._restart_seconds
        attempts, absence = Retries(pause=PAUSE, longest=64 * PAUSE), Retries(patience)
        while True:
            start = time.monotonic()
            try:
                reply = await self._batches.score(request)
            except grpc.aio.AioRpcError as error:
                self._record(request, attempts.attempt, error.code(), start)
                if not may_pass(error):
                    raise TeacherError(f"{self._peer} refused sample {request.sample_id}: {explain(error)}") from error
                if not was_taken(error):
                    if not await absence.wait():  # A proxy may go on choosing a dead replica, while another answers.
                        raise RunError(f"waited {patience:g} s for {self._peer}: {explain(error)}") from error
                    await self._wait_for_return()
                elif attempts.attempt == self._attempts:
                    raise TeacherError(f"{self._peer} failed {self._attempts} attempts: {explain(error)}") from error
                else:
                    await attempts.wait()
                    absence = Retries(patience)
            else:
                self._record(request, attempts.attempt, grpc.StatusCode.OK, start)
                return reply

    async def _wait_for_return(self) -> None:
        """All samples wait on one small call, so that they are not sent over and over."""
        if self._returning is None or self._returning.done():
            self._returning = asyncio.create_task(self.describe(self._restart_seconds))
        await asyncio.shield(self._returning)

    def _record(self, request: teacher_pb2.ScoreRequest, attempt: int, status: grpc.StatusCode, start: float) -> None:
        seconds = time.monotonic() - start
        ATTEMPTS.labels(self.name, status.name).inc()
        ENDED.labels(self.name, status.name).set_to_current_time()
        LATENCY.labels(self.name).observe(seconds)
        (log.debug if status == grpc.StatusCode.OK else log.warning)(
            "teacher_attempt",
            teacher=self.name,
            **sample_fields(request.sample_id, request.domain),
            attempt=attempt,
            status=status.name,
            seconds=round(seconds, 3),
        )
