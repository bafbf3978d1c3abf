"""What mopd sends to an SGLang server, and takes from it. tests/sglang_lane has the real server."""

import asyncio
import socket
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from structlog.testing import capture_logs

from mopd.base.errors import CrashError, InputError, RunError
from mopd.config import LoraConfig, ModelConfig, SglangEngineConfig, TimeoutsConfig
from mopd.engines import Query, Served, backend_of, create_engine, running
from mopd.engines.sglang import liveness
from mopd.engines.sglang.server import IN_POD_VARIABLE, SglangServer, step_allowance
from mopd.samples.prompt import Prompt
from support import free_port, ids, load_tokenizer

# A server whose HTTP process answers, and whose scheduler does not.
WEDGED = """
import http.server, sys, threading

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health_generate":
            threading.Event().wait()
        self.send_response(200)
        self.end_headers()

http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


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


@pytest.mark.parametrize("has_rows", [True, False], ids=["1.0", "0.5"])
def test_a_server_that_ignores_the_rows_of_candidates_is_refused(models, has_rows):
    query = Query(Prompt(ids(2)), ids(3), np.array([[5, 6], [7, 7], [9, 8]]), stop_action=(6, 9))

    async def answer(request):
        reply = {"max_req_input_len": 64, "tp_size": 1}
        if request.path == "/detokenize":
            reply = {"text": [""] * len((await request.json())["tokens"])}
        elif request.path == "/generate":
            body = await request.json()
            scores = [[-1.0, i, None] for i in body["input_ids"][body["logprob_start_len"] :]]
            rows = [None, *([[-i, i, None] for i in row] for row in body["token_ids_logprob_rows"])]
            meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": scores}
            reply = {"meta_info": meta | ({"input_token_ids_logprobs": rows} if has_rows else {})}
        return web.json_response(reply)

    async def score():
        (app := web.Application()).router.add_route("*", "/{route}", answer)
        async with Server(app) as listener:
            served = Served(ModelConfig(model=models["left"]), load_tokenizer(models["left"]))
            engine = await create_engine(SglangEngineConfig(url=str(listener.make_url(""))), served, TimeoutsConfig())
            async with running(engine):
                return await engine.score(query)

    if has_rows:
        stop = np.logaddexp(-6, -9)
        np.testing.assert_allclose(asyncio.run(score())[1], [[-5, stop], [-7, -7], [stop, -8]], rtol=1e-6)
    else:
        with pytest.raises(RunError, match=r"use SGLang 1\.0\.1 or later"):
            asyncio.run(score())


def test_a_call_that_is_never_answered_counts_against_the_checks_patience():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        backend = backend_of(SglangEngineConfig(url=f"http://127.0.0.1:{silent.getsockname()[1]}"))
        with pytest.raises(InputError, match="did not answer; start it"):
            backend.check_server(TimeoutsConfig(), patience=0.5)
        silent.setblocking(False)
        with suppress(BlockingIOError):
            silent.accept()[0].close()
        with pytest.raises(BlockingIOError):  # There was no second call.
            silent.accept()


@pytest.mark.parametrize(
    ("frozen", "teacher", "allowance"), [(False, 1, (5, "engine")), (True, 1, (1, "teacher")), (True, 9, (5, "engine"))]
)
def test_only_a_teachers_forward_pass_is_limited_by_the_wait_of_its_callers(frozen, teacher, allowance):
    served = Served(ModelConfig(model="org/model"), None, frozen=frozen)
    assert step_allowance(served, TimeoutsConfig(engine=5, teacher=teacher)) == allowance


def test_a_server_that_stops_generating_is_killed_and_its_service_is_to_be_restarted(monkeypatch, models):
    monkeypatch.setattr(liveness, "POLL_SECONDS", 0.05)
    served = Served(ModelConfig(model=models["left"]), None, frozen=True)

    async def main():
        config = SglangEngineConfig(command=[sys.executable, "-IS", "-c", WEDGED])
        server = SglangServer(config, TimeoutsConfig(teacher=0.2))
        await server.start(served)
        await asyncio.wait_for(server.supervise(served), 60)

    with capture_logs() as events, pytest.raises(CrashError) as failure:
        asyncio.run(main())
    assert str(failure.value) == "SGLang generated no token for 0.2 s (timeouts.teacher)"
    assert not psutil.pid_exists(next(event["pid"] for event in events if event["event"] == "sglang_started"))


@pytest.mark.parametrize(
    ("holds", "in_pod", "cause"),
    [({"adapters": {"a": "org/a"}}, "", "adapters"), ({"lora": LoraConfig()}, "", "adapters"), ({}, "1", "kubectl")],
    ids=["teachers' adapters", "the student's adapter", "its own pod's server"],
)
def test_a_service_ends_when_a_server_that_it_cannot_do_without_goes_away(monkeypatch, holds, in_pod, cause):
    monkeypatch.setenv(IN_POD_VARIABLE, in_pod)

    async def main():
        server = SglangServer(SglangEngineConfig(url=f"http://127.0.0.1:{free_port()}"), TimeoutsConfig())
        await asyncio.wait_for(server.supervise(Served(ModelConfig(model="org/model"), None, **holds)), 60)

    with pytest.raises(CrashError, match=f"went away.*{cause}"):
        asyncio.run(main())


def test_a_call_that_outlasts_its_engine_fails_in_a_way_that_its_caller_retries():
    async def main():
        server = SglangServer(SglangEngineConfig(url=f"http://127.0.0.1:{free_port()}"), TimeoutsConfig())
        calling = asyncio.create_task(server.post("/generate", {}))
        await asyncio.sleep(0)
        await server.close()
        await calling

    with pytest.raises(CrashError, match="has stopped using SGLang"):
        asyncio.run(main())
