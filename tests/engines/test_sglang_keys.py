"""Which keys go to an SGLang server that mopd attaches to. tests/sglang_lane has the real server."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from mopd.base.errors import InputError
from mopd.config import SglangEngineConfig, TimeoutsConfig
from mopd.engines.sglang.server import SglangServer


@pytest.mark.parametrize(
    ("named", "sent"), [({}, None), ({"api_key_env": "SGLANG_API_KEY"}, "Bearer the-api-key")], ids=["none", "named"]
)
def test_only_a_key_that_the_config_names_is_sent(monkeypatch, named, sent):
    monkeypatch.setenv("SGLANG_API_KEY", "the-api-key")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "the-admin-key")
    seen = []

    async def refuse(request):
        seen.append(request.headers.get("Authorization"))
        return web.Response(status=401)

    async def ask():
        (app := web.Application()).router.add_get("/model_info", refuse)
        async with Server(app) as listener:
            server = SglangServer(SglangEngineConfig(url=str(listener.make_url("")), **named), TimeoutsConfig())
            try:
                await server.get("/model_info")
            finally:
                await server.close()

    with pytest.raises(InputError) as refusal:
        asyncio.run(ask())
    assert seen == [sent]
    assert "engine.admin_key_env" in str(refusal.value)
