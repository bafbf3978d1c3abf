"""An MCP server on the official SDK, of either version. It serves HTTP if it is given a socket's descriptor."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import uvicorn

try:
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import FastMCP as Server

server = Server("test", log_level="ERROR")
FOLDER = Path(os.environ["SERVER_FOLDER"])
calls = 0


@server.tool(description=os.environ.get("SERVER_DESCRIPTION", "Adds two numbers."))
def add(a: int, b: int = 1) -> int:
    global calls
    calls += 1
    fuse = FOLDER / ("kill-http" if sys.argv[1:] else "kill-command")
    if fuse.exists() and calls >= int(fuse.read_text()):
        fuse.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return a + b


if not os.environ.get("SERVER_ONLY_ADDS"):

    @server.tool()
    def echo(text: str, times: int = 1) -> str:
        return text * times if times else str(1 / times)

    @server.tool()
    async def hang() -> str:
        await asyncio.Event().wait()

    @server.tool()
    def leak() -> str:
        print("logged", os.environ["SERVER_TOKEN"], file=sys.stderr, flush=True)
        return f"said {os.environ['SERVER_TOKEN']}"


if sys.argv[1:]:
    from guard import guarded

    uvicorn.run(guarded(server.streamable_http_app()), fd=int(sys.argv[1]), log_level="error")
else:
    server.run()
