"""A domain's tools, whether they are functions or come from MCP servers."""

import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mopd.base.errors import InputError, blaming
from mopd.base.locations import is_url
from mopd.base.storage import with_variables
from mopd.config.servers import McpConfig, Tool
from mopd.servers import access, mcp_client, mcp_sessions
from mopd.tasks import hosts
from mopd.tasks.tools import load_tool, tool_job
from mopd.tasks.user_code import TaskError, TimedOutError
from mopd.tasks.worker_process import NotLoadedError
from mopd.tasks.workers import Job, Workers


class UnavailableError(NotLoadedError):
    """A server failed. That says nothing about the model, so the episode is given up and gets no reward."""


@dataclass(frozen=True)
class Offered:
    source: Tool
    schema: dict[str, Any]  # as chat templates take it

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    async def call(self, arguments: Mapping[str, Any], seconds: float) -> dict[str, str]:
        """Returns `{"text": ...}`, or `{"faults": ...}` for arguments that do not fit.

        Raises NotLoadedError if the tool could not be used at all, and another TaskError if this call failed.
        """
        if isinstance(self.source, str):
            try:
                return dict(await hosts.do("tools", tool_job(self.source, arguments, seconds)))
            except NotLoadedError as error:
                raise NotLoadedError(f"the tool {self.source} was not loaded: it {error}") from None
        known = [tool["function"] for tool in schemas(self.source)]
        work = functools.partial(mcp_client.call, known=known, name=self.name, arguments=arguments, seconds=seconds)
        try:
            result = await hosts.do("servers", _job(self.source, work, seconds))
        except TaskError as error:
            raise UnavailableError(f"the MCP server {self.source} {error}") from None
        if "is_late" in result:
            raise TimedOutError
        if "failure" in result:
            raise TaskError(f"failed: {result['failure']}")
        return dict(result)


def load_tools(domain: str, sources: Iterable[Tool]) -> dict[str, Offered]:
    """A domain's tools, under the names by which the model calls them."""
    found: dict[str, Offered] = {}
    with blaming(f"domains.{domain}.tools"):
        for tool in offered(sources):
            if (other := found.setdefault(tool.name, tool)) is not tool:
                raise InputError(
                    f"{other.source} and {tool.source} both have a tool {tool.name}, and the model calls a tool by "
                    "its name; rename one"
                )
    return found


def offered(sources: Iterable[Tool]) -> Iterator[Offered]:
    for source in sources:
        found = [load_tool(source).schema] if isinstance(source, str) else schemas(source)
        yield from (Offered(source, schema) for schema in found)


@functools.cache
def schemas(server: McpConfig) -> list[dict[str, Any]]:
    """A process asks once, so that all its prompts show the same tools. The worker ends with this function."""
    access.require("mcp")
    if (is_command := isinstance(server.mcp, tuple)) and not shutil.which(server.mcp[0]):
        raise InputError(f"there is no program {server.mcp[0]} to start the MCP server; install it, or give its path")
    try:
        functions = Workers(1).submit(_job(server, mcp_client.list_tools, 0)).result()
    except TaskError as error:
        cure = "check that the command starts it" if is_command else "start it, and check its URL and api_key_env"
        raise InputError(f"the MCP server {server} {error}; {cure}") from None
    if not functions:
        raise InputError(f"the MCP server {server} offers no tools")
    return [{"type": "function", "function": function} for function in functions]


def _job(server: McpConfig, work: Callable[..., Any], seconds: float) -> Job:
    """The client keeps the time of a call itself."""
    target = _filled(server.mcp) if isinstance(server.mcp, str) else tuple(map(_filled, server.mcp))
    address = mcp_sessions.Address(target, tuple(access.headers(server).items()), os.environ.get("PYTHONPATH", ""))
    return Job("mcp", mcp_sessions.load, functools.partial(work, address), mcp_client.longest(seconds))


def _filled(word: str) -> str:
    return with_variables(word) if is_url(word) else word
