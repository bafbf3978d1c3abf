"""Lists and calls an MCP server's tools, in a worker process."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from mopd.base import secrecy
from mopd.servers import json_schemas, mcp_sessions
from mopd.servers.mcp_sessions import Address
from mopd.tasks.user_code import TaskError

CONNECT_SECONDS = 60.0
RETRY_SECONDS = 0.5
SILENT_SECONDS = 5.0  # for the answer to a ping, after a call has gone wrong
METHOD_NOT_FOUND, INVALID_PARAMS = -32601, -32602  # JSON-RPC's codes

Function = dict[str, Any]  # a tool's name, description and parameters

_connections: dict[Address, "_Connection"] = {}


def longest(seconds: float) -> float:
    """What a call with this timeout may take in all, if it must first wait for its server."""
    return 2 * seconds + CONNECT_SECONDS + 2 * SILENT_SECONDS


async def list_tools(address: Address) -> list[Function]:
    await (connection := _Connection(address, retry_until=0)).open()
    await connection.close()
    return connection.functions


async def call(
    address: Address, known: list[Function], name: str, arguments: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """Returns the call's `text`, `faults`, `failure` or `is_late`. Raises TaskError if the server is at fault.

    `known` are the tools that the model was shown.
    """
    if faults := json_schemas.faults(next(each["parameters"] for each in known if each["name"] == name), arguments):
        return {"faults": faults}
    await (connection := _shared(address, seconds)).open()
    if connection.functions != known:
        await connection.close()  # The next call asks again.
        raise TaskError("has other tools than when the run started; put them back, or start the run again")
    return await connection.call(name, dict(arguments), seconds)


def _shared(address: Address, seconds: float) -> "_Connection":
    """The first call after a connection is lost makes another.

    A server has `seconds` to come back, or else calls would fail quickly enough to end the run while it starts again.
    """
    last = _connections.get(address)
    if not last or last.is_lost:
        is_still_away = last and not last.was_opened
        _connections[address] = _Connection(address, 0 if is_still_away else time.monotonic() + seconds)
    return _connections[address]


class _Connection:
    """A task of its own holds the session, since the SDK cancels whichever task entered it when the transport fails."""

    def __init__(self, address: Address, retry_until: float) -> None:
        self.functions: list[Function] = []
        self._session: Any = None
        self._retry_until, loop = retry_until, asyncio.get_running_loop()
        self._opened: asyncio.Future[None] = loop.create_future()
        self._lost: asyncio.Future[str] = loop.create_future()  # with the cause
        self._holder = asyncio.create_task(self._hold(address))

    @property
    def was_opened(self) -> bool:
        return self._opened.done()

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def open(self) -> None:
        if not await self._wait(self._opened, max(0, self._retry_until - time.monotonic()) + CONNECT_SECONDS):
            self._lose(f"gave no answer in {CONNECT_SECONDS:g} s")
            raise TaskError(f"could not be reached: it {self._lost.result()}")

    async def close(self) -> None:
        self._lose("was disconnected")
        await asyncio.wait([self._holder], timeout=SILENT_SECONDS)

    async def call(self, name: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
        answer = asyncio.create_task(self._session.call_tool(name, arguments))
        is_answered = await self._wait(answer, seconds)
        answer.cancel()
        error = answer.exception() if is_answered else None
        if is_answered and not error:
            return _outcome(answer.result().model_dump(mode="json", by_alias=True))
        if error and _code(error) == INVALID_PARAMS:
            return {"faults": str(error).rstrip(".")}
        await self._ping()
        if error:
            raise TaskError(_cause(error))
        if self.is_lost:  # A server that is stuck as a whole is not the fault of this call.
            raise TaskError(f"was lost: it {self._lost.result()}")
        return {"is_late": True}

    async def _wait(self, future: asyncio.Future[Any], seconds: float) -> bool:
        await asyncio.wait([future, self._lost], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return future.done() and not future.cancelled()

    async def _ping(self) -> None:
        """The connection is lost unless the server still answers."""
        if not await self._wait(ping := asyncio.create_task(self._session.send_ping()), SILENT_SECONDS):
            ping.cancel()
            self._lose(f"answered no ping in {SILENT_SECONDS:g} s")
        elif (error := ping.exception()) and _code(error) != METHOD_NOT_FOUND:
            self._lose(_cause(error))

    def _lose(self, cause: str) -> None:
        if not self.is_lost:
            self._lost.set_result(cause)
            self._holder.cancel()

    async def _hold(self, address: Address) -> None:
        while not self.is_lost:
            try:
                async with mcp_sessions.session(address) as self._session:
                    self.functions = await _functions(self._session)
                    self._opened.set_result(None)
                    await asyncio.Event().wait()
            except Exception as error:
                if self.was_opened or time.monotonic() > self._retry_until:
                    self._lose(_cause(error))
            await asyncio.sleep(RETRY_SECONDS)


async def _functions(session: Any) -> list[Function]:
    """In the order of their names, since a server need not keep to one."""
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
        json_schemas.check(schema, f"its tool {tool['name']}")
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
