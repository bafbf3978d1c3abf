"""Calls to the rollout replicas."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from mopd.base.errors import RunError
from mopd.config import TimeoutsConfig
from mopd.rpc.channels import connect, local_address, with_token
from mopd.rpc.retrying import explain, persist
from mopd.v1 import buffer_pb2, generation_pb2, rollout_pb2, teacher_pb2
from mopd.v1.rollout_pb2_grpc import RolloutServiceStub


class BadPromptError(RunError):
    """The replica cannot take one of the call's prompts."""


class RolloutClient:
    def __init__(self, address: str | None, timeouts: TimeoutsConfig) -> None:
        address = address or local_address("rollout")
        self._peer = f"rollout at {address}"
        self._stub = with_token(RolloutServiceStub(connect(address)))
        self._patience = timeouts.startup  # A replica that was restarted loads its model again.

    async def generate(
        self, questions: generation_pb2.Questions, weights: buffer_pb2.Weights
    ) -> list[generation_pb2.Answer]:
        """Answers from exactly these weights. The caller sets the deadline."""
        request = rollout_pb2.GenerateRequest(questions=questions, weights=weights)
        return list((await self._call(lambda: self._stub.Generate(request), "generate")).answers)

    async def read(self, prompt: teacher_pb2.EncodedPrompt, response: bytes, weights: buffer_pb2.Weights) -> bytes:
        """The packed log-probabilities of a response's packed tokens, under these weights."""
        request = rollout_pb2.ReadRequest(prompt=prompt.ids, images=prompt.images, response=response, weights=weights)
        return bytes((await self._call(lambda: self._stub.Read(request), "score")).logprobs)

    async def _call(self, call: Callable[[], Awaitable[Any]], work: str) -> Any:
        try:
            return await persist(call, self._peer, self._patience)
        except grpc.aio.AioRpcError as error:
            kind = BadPromptError if error.code() == grpc.StatusCode.INVALID_ARGUMENT else RunError
            raise kind(f"{self._peer} refused to {work}: {explain(error)}") from error
