"""The two ports of every service: gRPC with health checks and reflection, and HTTP for probes and metrics."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import grpc
import uvicorn
from fastapi import FastAPI, Request, Response
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mopd.base import limits
from mopd.base.errors import RunError
from mopd.base.logs import log
from mopd.base.run_folder import to_json
from mopd.base.secrecy import redact
from mopd.rpc import scrapes
from mopd.rpc.channels import SERVER_OPTIONS
from mopd.rpc.gate import Gate
from mopd.rpc.tokens import run_token

Context = grpc.aio.ServicerContext
Registration = Callable[[Any, grpc.aio.Server], None]


@dataclass(frozen=True)
class Ports:
    """The host and ports that a service listens on. Port 0 means any free port."""

    host: str = "127.0.0.1"
    grpc: int = 0
    http: int = 0
    http_host: str = ""  # if it is not `host`


class Host:
    """A service's two servers. HTTP probes work while a model loads, and `serve` then opens gRPC and reports ready."""

    def __init__(self, ports: Ports, message_bytes: int = limits.MESSAGE_BYTES) -> None:
        self.ports = ports
        self._options = [*SERVER_OPTIONS, ("grpc.max_receive_message_length", message_bytes)]
        self._services: list[str] = []
        self.status: Callable[[], dict[str, Any]] = dict
        self.observe: Callable[[], None] = lambda: None  # sets gauges before each scrape
        self.address = ""
        self.http_address = ""

    @cached_property
    def _server(self) -> grpc.aio.Server:
        """Created lazily, because a server that was never started prints an error when Python exits."""
        return grpc.aio.server(interceptors=[Gate(run_token())], options=self._options)

    def add(self, name: str, register: Registration, servicer: object) -> None:
        """Adds `mopd.v1.<name>`, given its generated registration function."""
        register(servicer, self._server)
        self._services.append(f"mopd.v1.{name}")

    async def serve(self, name: str, register: Registration, servicer: object) -> None:
        """Adds the last service, and opens the port."""
        self.add(name, register, servicer)
        checks = health.aio.HealthServicer()
        for service in self._services:
            await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        try:
            port = self._server.add_insecure_port(f"{self.ports.host}:{self.ports.grpc}")
        except RuntimeError as error:
            raise RunError(f"cannot listen on {self.ports.host}:{self.ports.grpc}; is the port taken?") from error
        await self._server.start()
        self.address = f"{self.ports.host}:{port}"
        log.info("ready", address=self.address, http=self.http_address)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Host"]:
        host = self.ports.http_host or self.ports.host
        try:
            listener = socket.create_server((host, self.ports.http))
        except OSError as error:
            raise RunError(f"cannot listen on {host}:{self.ports.http}: {error.strerror}") from error
        self.http_address = f"{host}:{listener.getsockname()[1]}"
        web = _WebServer(uvicorn.Config(self._app(), log_config=None, access_log=False, lifespan="off"))
        serving = asyncio.create_task(web.serve([listener]))
        try:
            yield self
        finally:
            web.should_exit = True
            if self._services:
                await self._server.stop(grace=None)
            await serving

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/healthz")
        async def healthz() -> Response:
            return Response("ok\n")

        @app.get("/readyz")
        async def readyz() -> Response:
            return Response("ready\n") if self.address else Response("starting\n", status_code=503)

        @app.get("/metrics")
        async def metrics(request: Request) -> Response:
            if request.client and scrapes.HEADER in request.headers:
                scrapes.note_scrape(request.client.host)
            self.observe()
            return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

        @app.get("/status")
        async def status() -> Response:
            document = to_json({"ready": bool(self.address), **self.status()})
            return Response(redact(document), media_type="application/json")

        return app


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keeps uvicorn from installing signal handlers, since the service has its own."""
        yield
