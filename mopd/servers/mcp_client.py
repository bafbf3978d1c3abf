"""Lists and calls an MCP server's tools, in a worker process. It uses only what versions 1 and 2 of the SDK share."""

import asyncio
import json
import os
import sys
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, NamedTuple

from mopd.base import secrecy
from mopd.servers.json_schemas import find_faults
from mopd.tasks.user_code import TaskError

CONNECT_SECONDS = 60.0
PING_SECONDS = 2.0  # between pings while a call waits
SILENT_SECONDS = 5.0  # for the answer to a ping, after a call has gone wrong
SPARE_SECONDS = CONNECT_SECONDS + 2 * SILENT_SECONDS
METHOD_NOT_FOUND, INVALID_PARAMS = -32601, -32602  # JSON-RPC's codes

Function = dict[str, Any]  # a tool's name, description and parameters


class Address(NamedTuple):
    target: str | tuple[str, ...]  # a URL or a command
    headers: tuple[tuple[str, str], ...]
    python_path: str  # The service's. A worker's own would give a command mopd's packages in place of its own.


def load() -> None:
    import_module("mcp")


async def list_tools(address: Address) -> list[Function]:
    connection = await _connected(address)
    await connection.close()
    return connection.functions


async def call(
    address: Address, known: list[Function], name: str, arguments: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """Returns the call's `text`, `faults`, `failure` or `is_late`. Raises TaskError if the server is at fault.

    `known` are the tools that the model was shown.
    """
    if faults := find_faults(next(each["parameters"] for each in known if each["name"] == name), arguments):
        return {"faults": faults}
    connection = await _connected(address)
    if connection.functions != known:
        await connection.close()  # The next call asks again.
        raise TaskError("has other tools than when the run started; put them back, or start the run again")
    return await connection.call(name, dict(arguments), seconds)


_connections: dict[Address, "_Connection"] = {}


async def _connected(address: Address) -> "_Connection":
    """All calls share one connection, and the first call after it is lost makes another."""
    if address not in _connections or _connections[address].is_lost:
        _connections[address] = _Connection(address)
    await (connection := _connections[address]).open()
    return connection


class _Connection:
    """A task of its own holds the session, since the SDK cancels whichever task entered it when the transport fails."""

    def __init__(self, address: Address) -> None:
        self.functions: list[Function] = []
        self._session: Any = None
        self._calls, loop = 0, asyncio.get_running_loop()
        self._opened: asyncio.Future[None] = loop.create_future()
        self._lost: asyncio.Future[str] = loop.create_future()  # with the cause
        self._holder = asyncio.create_task(self._hold(address))

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def open(self) -> None:
        if not await self._wait(self._opened, CONNECT_SECONDS):
            self._lose(f"gave no answer in {CONNECT_SECONDS:g} s")
            raise TaskError(f"could not be reached: it {self._lost.result()}")

    async def close(self) -> None:
        self._lose("was disconnected")
        await asyncio.wait([self._holder], timeout=SILENT_SECONDS)

    async def call(self, name: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
        self._calls += 1
        answer = asyncio.create_task(self._session.call_tool(name, arguments))
        try:
            is_answered = await self._wait(answer, seconds)
        finally:
            self._calls -= 1
            answer.cancel()
        error = answer.exception() if is_answered else None
        if is_answered and not error:
            return _outcome(answer.result().model_dump(mode="json", by_alias=True))
        if error and _code(error) == INVALID_PARAMS:
            return {"faults": str(error).rstrip(".")}
        await self._check()  # The SDK leaves a call waiting if its server dies, and that is not the tool's timeout.
        if error:
            raise TaskError(_cause(error))
        return {"is_late": True}

    async def _wait(self, future: asyncio.Future[Any], seconds: float) -> bool:
        await asyncio.wait([future, self._lost], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return future.done() and not future.cancelled()

    async def _check(self) -> None:
        """Raises TaskError unless the server still answers."""
        if not await self._wait(ping := asyncio.create_task(self._ping()), SILENT_SECONDS):
            ping.cancel()
            self._lose(f"answered no ping in {SILENT_SECONDS:g} s")
        if self.is_lost:
            raise TaskError(f"was lost: it {self._lost.result()}")

    async def _ping(self) -> None:
        try:
            await self._session.send_ping()
        except Exception as error:
            if _code(error) != METHOD_NOT_FOUND:
                self._lose(_cause(error))

    def _lose(self, cause: str) -> None:
        if not self.is_lost:
            self._lost.set_result(cause)
            self._holder.cancel()

    async def _hold(self, address: Address) -> None:
        import mcp

        try:
            async with _transport(address) as streams, mcp.ClientSession(*streams[:2]) as self._session:
                await self._session.initialize()
                self.functions = await _functions(self._session)
                self._opened.set_result(None)
                while True:
                    await asyncio.sleep(PING_SECONDS)
                    if self._calls:
                        await self._ping()
        except Exception as error:
            self._lose(_cause(error))


@asynccontextmanager
async def _transport(address: Address) -> AsyncIterator[Any]:
    import mcp
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client

    if isinstance(address.target, str):
        http = create_mcp_http_client(dict(address.headers))
        http.timeout = None  # Otherwise, one slow call would end the session of all the others.
        async with http, streamable_http_client(address.target, http_client=http) as streams:
            yield streams
        return
    program, *arguments = address.target
    variables = {**os.environ, "PYTHONPATH": address.python_path}
    command = mcp.StdioServerParameters(command=program, args=arguments, env=variables)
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


async def _functions(session: Any) -> list[Function]:
    """In the order of their names, since a server need not keep to one."""
    import jsonschema
    import mcp.types

    tools, params = [], None
    while True:
        page = (await session.list_tools(params=params)).model_dump(mode="json", by_alias=True)
        tools += page["tools"]
        if not page["nextCursor"]:
            break
        params = mcp.types.PaginatedRequestParams(cursor=page["nextCursor"])
    functions = []
    for tool in sorted(tools, key=lambda tool: tool["name"]):
        schema = tool["inputSchema"] | {"properties": tool["inputSchema"].get("properties") or {}}
        jsonschema.validators.validator_for(schema).check_schema(schema)
        functions.append({"name": tool["name"], "description": tool["description"] or "", "parameters": schema})
    return list(secrecy.hide(functions))


def _outcome(result: Mapping[str, Any]) -> dict[str, str]:
    """The model reads only text, so anything else, such as an image, is merely named."""
    parts = [part.get("resource", part).get("text", part.get("uri", f"[{part['type']}]")) for part in result["content"]]
    if not parts and result["structuredContent"] is not None:
        parts = [json.dumps(result["structuredContent"], ensure_ascii=False)]
    return {"failure" if result["isError"] else "text": "\n".join(parts)}


def _code(error: BaseException) -> int | None:
    return getattr(getattr(error, "error", None), "code", None)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    said = secrecy.redact(str(error)).partition("\n")[0][:500]
    return f"failed with {type(error).__name__}: {said}".removesuffix(": ")
