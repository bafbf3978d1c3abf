"""Opens a session with an MCP server, alike in versions 1 and 2 of the SDK. OpenEnv does not allow version 2."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mopd.base import secrecy

TETHER = Path(__file__).with_name("tether.py")


class Address(NamedTuple):
    target: str | tuple[str, ...]  # a URL or a command
    headers: tuple[tuple[str, str], ...]
    python_path: str  # The service's. A worker's own would give a command mopd's packages in place of its own.


@functools.cache
def load() -> None:
    import_module("mcp")
    if _is_version_1():
        _fail_unanswered_requests()
        _cancel_abandoned_requests()


@asynccontextmanager
async def session(address: Address) -> AsyncIterator[Any]:
    import mcp

    target, headers, python_path = address
    transport = _http(target, dict(headers)) if isinstance(target, str) else _command(target, python_path)
    async with transport as streams, mcp.ClientSession(*streams[:2]) as opened:
        await opened.initialize()
        yield opened


@asynccontextmanager
async def _http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    from mcp.client.streamable_http import streamable_http_client

    async def check(response: Any) -> None:
        """The SDK would hide the status, which says what is wrong with a URL or a key."""
        if response.is_error and response.request.method == "POST":
            response.raise_for_status()

    httpx, options = ("httpx", {}) if _is_version_1() else ("httpx2", {"max_sse_event_size": None})
    library = import_module(httpx)
    # No call waits for another's connection, or takes one that the server is about to close as idle.
    limits = library.Limits(max_connections=None, keepalive_expiry=1)
    client = library.AsyncClient(headers=headers, timeout=None, limits=limits, event_hooks={"response": [check]})
    async with client, streamable_http_client(url, http_client=client, **options) as streams:
        yield streams


@asynccontextmanager
async def _command(words: tuple[str, ...], python_path: str) -> AsyncIterator[Any]:
    import mcp

    variables = {**os.environ, "PYTHONPATH": python_path}
    command = mcp.StdioServerParameters(command=sys.executable, args=["-IS", str(TETHER), *words], env=variables)
    reading, writing = os.pipe()
    threading.Thread(target=_relay, args=(reading,), name="server's log", daemon=True).start()
    with os.fdopen(writing, "w") as log:
        async with mcp.stdio_client(command, log) as streams:
            yield streams


def _relay(descriptor: int) -> None:
    """A command's log passes through this process, which hides any secret in it."""
    with os.fdopen(descriptor, errors="replace") as log:
        for line in log:
            sys.stderr.write(secrecy.redact_line(line))


def _is_version_1() -> bool:
    return version("mcp").startswith("1.")


def _fail_unanswered_requests() -> None:
    """Version 1 goes on waiting after a reply over HTTP has broken off, so a dead server would pass for a slow tool."""
    from mcp import types
    from mcp.client.streamable_http import StreamableHTTPTransport
    from mcp.shared.message import SessionMessage

    post = StreamableHTTPTransport._handle_post_request
    cause = types.ErrorData(code=types.CONNECTION_CLOSED, message="the reply ended without an answer")

    async def post_and_end(transport: Any, context: Any) -> None:
        await post(transport, context)
        if isinstance(request := context.session_message.message.root, types.JSONRPCRequest):
            error = types.JSONRPCError(jsonrpc="2.0", id=request.id, error=cause)
            # The session ignores this if it has had the answer.
            await context.read_stream_writer.send(SessionMessage(types.JSONRPCMessage(error)))

    StreamableHTTPTransport._handle_post_request = post_and_end


def _cancel_abandoned_requests() -> None:
    """Version 1 does not tell the server, where a tool that hangs would go on for ever."""
    from mcp import ClientSession, types

    send = ClientSession.send_request

    async def send_or_cancel(sender: Any, *arguments: Any, **options: Any) -> Any:
        notice = types.CancelledNotification(params=types.CancelledNotificationParams(requestId=sender._request_id))
        try:
            return await send(sender, *arguments, **options)
        except asyncio.CancelledError:
            with suppress(Exception):  # The connection may be lost.
                await asyncio.wait_for(sender.send_notification(types.ClientNotification(notice)), 1)
            raise

    ClientSession.send_request = send_or_cancel
