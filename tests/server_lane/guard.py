"""Makes a test's server ask for a bearer token."""

import os

from starlette.responses import Response


def guarded(app):
    async def guard(scope, receive, send):
        wanted = (b"authorization", f"Bearer {os.environ['SERVER_TOKEN']}".encode())
        is_allowed = scope["type"] == "lifespan" or wanted in scope["headers"]
        await (app if is_allowed else Response(status_code=401))(scope, receive, send)

    return guard
