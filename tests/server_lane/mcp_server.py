"""An MCP server on the official SDK, of either version. It serves HTTP if it is given a socket's descriptor."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import uvicorn

# With any other host, the server would refuse a cluster's name for it. The socket decides where it listens.
HTTP = {"stateless_http": "SERVER_STATELESS" in os.environ, "host": "server"}
try:
    from mcp.server.mcpserver import MCPServer

    server, app_options = MCPServer("test", log_level="CRITICAL"), HTTP
except ImportError:
    from mcp.server.fastmcp import FastMCP

    server, app_options = FastMCP("test", log_level="CRITICAL", **HTTP), {}

FOLDER = Path(os.environ["SERVER_FOLDER"])
calls, crowd = 0, asyncio.Barrier(120)


@server.tool(description=os.environ.get("SERVER_DESCRIPTION", "Adds two numbers."))
async def add(a: int, b: int = 1) -> int:
    global calls
    calls += 1
    fuse = FOLDER / ("kill-http" if sys.argv[1:] else "kill-command")
    if fuse.exists() and calls >= int(fuse.read_text()):
        fuse.unlink()
        await asyncio.sleep(0.2)  # The reply has begun by then.
        os.kill(os.getpid(), signal.SIGKILL)
    return a + b


if not os.environ.get("SERVER_ONLY_ADDS"):

    @server.tool()
    def echo(text: str, times: int = 1) -> str:
        return text * times if times else str(1 / times)

    @server.tool()
    async def hang() -> str:
        try:
            await asyncio.Event().wait()
        finally:
            (FOLDER / "interrupted").touch()

    @server.tool()
    async def meet() -> str:
        await crowd.wait()
        return "met"

    @server.tool()
    def leak() -> str:
        print("logged", os.environ["SERVER_TOKEN"], file=sys.stderr, flush=True)
        return f"said {os.environ['SERVER_TOKEN']}"


if sys.argv[1:]:
    from guard import guarded

    uvicorn.run(guarded(server.streamable_http_app(**app_options)), fd=int(sys.argv[1]), log_level="error")
else:
    server.run()
