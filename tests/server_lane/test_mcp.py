"""Tools from real MCP servers, over HTTP and from a command."""

import asyncio
import json
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from loopback import COMMAND, TOKEN, Served

from episodes.tool_calling import calling, configure, play, results
from launching import is_alive
from mopd.base.errors import InputError
from mopd.runs.identity import compare_runs
from mopd.runs.manifest import describe_run
from mopd.servers.tools import load_tools
from parts import domain_rows

KILLED_SERVICE = """
import asyncio, os, signal, sys
from mopd.config.servers import McpConfig
from mopd.servers.tools import load_tools

add = load_tools("a", [McpConfig(mcp=["sh", "-c", sys.argv[1]])])["add"]
assert asyncio.run(add.call({"a": 4}, 60)) == {"text": "5"}
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def http(fuses):
    with closing(Served("mcp")) as server:
        yield server.config


@pytest.fixture(params=["http", "command"])
def server(request, http):
    return http if request.param == "http" else COMMAND


def with_tools(folder, tokenizer, *tools, seconds=60):
    overrides = f"domains.a.tools={json.dumps(tools)}", "domains.a.max_result_characters=200"
    return configure(folder, tokenizer.name, *overrides, f"timeouts.tool={seconds}")


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def counts(sample):
    return {name: count for name, count in sample.metrics.items() if count}


def test_the_model_sees_the_servers_tools_and_their_results_and_errors(tmp_path, chatty, server):
    config = with_tools(tmp_path, chatty, server, f"{tmp_path}/tools.py:unlisted")
    shown = {tool["function"]["name"]: tool["function"] for tool in domain_rows(config, "a")[0].prompt.tools}
    assert list(shown) == ["add", "echo", "hang", "leak", "meet", "unlisted"]
    assert (shown["add"]["description"], shown["add"]["parameters"]["required"]) == ("Adds two numbers.", ["a"])
    calls = [calling("add", a=4), calling("echo", text="a", times=2 * 10**6), calling("add", a="two")]
    sample = play(config, chatty, "".join([*calls, calling("echo", text="a", times=0), calling("other")]), "5")
    added, long, wrong, failed, _ = results(sample)
    assert (added, long, sample.reward) == ("5", "a" * 194 + " [cut]", 1)
    assert wrong == "Error: wrong arguments for add. a: 'two' is not of type 'integer'."
    assert failed.startswith("Error: echo failed: ")
    errors = {f"tool_errors.{kind}": 1 for kind in ("arguments", "exception", "unknown")}
    assert counts(sample) == {"tool_calls": 5, "tool_errors": 3, **errors}


def test_a_tool_that_hangs_on_a_live_server_is_a_timeout_and_is_interrupted(tmp_path, chatty, fuses, server):
    sample = play(with_tools(tmp_path, chatty, server, seconds=1), chatty, calling("hang"), "5")
    assert results(sample) == ["Error: hang gave no answer in 1 s."]
    assert (sample.metrics["tool_errors.timeout"], sample.reward) == (1, 1)
    wait_until((fuses / "interrupted").exists)
    (fuses / "interrupted").unlink()


def test_no_call_waits_for_another(tmp_path, chatty, server):
    meet = load_tools("a", with_tools(tmp_path, chatty, server).domains["a"].tools)["meet"]

    async def crowd():
        return await asyncio.gather(*(meet.call({}, 30) for _ in range(120)))

    assert asyncio.run(crowd()) == [{"text": "met"}] * 120


def test_no_secret_reaches_the_model_the_log_or_the_manifest(tmp_path, chatty, capfd, monkeypatch, http):
    monkeypatch.setattr("mopd.tasks.hosts._hosts", {})  # A new host writes to this test's capture.
    for server in (COMMAND, http | {"mcp": http["mcp"] + "?key=${SERVER_TOKEN}"}):
        config = with_tools(tmp_path, chatty, server)
        assert results(play(config, chatty, calling("leak"), "5")) == ["said <redacted>"]
        assert TOKEN not in json.dumps(describe_run(config))
    logged = capfd.readouterr().err
    assert "logged <redacted>" in logged and TOKEN not in logged


@pytest.mark.parametrize("fate", ["stateless and back at once", "away for a while", "command"])
def test_an_episode_whose_server_is_killed_fails_and_the_next_waits_for_it(tmp_path, chatty, fuses, serve, fate):
    is_stateless = fate.startswith("stateless")
    server = None if fate == "command" else serve("mcp", **{"SERVER_STATELESS": "1"} if is_stateless else {})
    config = with_tools(tmp_path, chatty, server.config if server else COMMAND, seconds=30)
    assert play(config, chatty, calling("add", a=4), "5").reward == 1
    if server:
        server.after_death(away=0 if is_stateless else 2)
    (fuses / ("kill-http" if server else "kill-command")).write_text("0")
    sample = play(config, chatty, calling("add", a=4), "5")
    assert sample.failed and sample.reward is None and not sample.said
    assert play(config, chatty, calling("add", a=4), "5").reward == 1


def test_every_episode_fails_once_a_server_has_stayed_away(tmp_path, chatty, serve):
    server = serve("mcp")
    config = with_tools(tmp_path, chatty, server.config, seconds=1)
    assert play(config, chatty, calling("add", a=4), "5").reward == 1
    server.close()
    assert all(play(config, chatty, calling("add", a=4), "5").failed for _ in range(3))


def test_a_command_that_will_not_end_does_not_outlive_a_killed_service(tmp_path):
    stubborn = f"trap '' TERM; sleep 100 & echo $$ $! >> {tmp_path}/ids; {shlex.join(COMMAND['mcp'])}; wait"
    assert subprocess.run([sys.executable, "-c", KILLED_SERVICE, stubborn]).returncode == -signal.SIGKILL
    ids = list(map(int, (tmp_path / "ids").read_text().split()))
    assert len(ids) == 4  # One copy lists the tools, and another is called.
    wait_until(lambda: not any(psutil.pid_exists(each) and is_alive(psutil.Process(each)) for each in ids))


def test_a_run_is_tied_to_the_schemas_and_not_to_the_address(tmp_path, chatty, http, serve):
    other = serve("mcp", SERVER_DESCRIPTION="Subtracts.")
    first, moved, changed = (describe_run(with_tools(tmp_path, chatty, s)) for s in (http, COMMAND, other.config))
    assert compare_runs(first, moved) == []
    assert compare_runs(first, changed) == ["domains.a.tools.0 has other schemas on its server"]
    other.kill()
    other.start()
    assert play(with_tools(tmp_path, chatty, other.config), chatty, calling("add", a=4), "5").failed


def test_a_server_that_cannot_be_used_is_refused_with_its_key(tmp_path, chatty, http):
    for tools, message in (
        ([{"mcp": http["mcp"]}], "the MCP server http.* could not be reached.*401 Unauthorized.*api_key_env"),
        ([http | {"mcp": http["mcp"] + "s"}], "could not be reached.*404 Not Found.*check its URL"),
        ([http | {"api_key_env": "NOT_SET"}], "NOT_SET, which is not set"),
        ([{"mcp": ["no-such-program"]}], "there is no program no-such-program"),
        ([{"mcp": ["true", "pg://me:${NOT_SET}@db"]}], "NOT_SET, which is not set"),
        ([{"mcp": ["false"]}], "false could not be reached.*check that the command starts it"),
        ([http, f"{tmp_path}/tools.py:add"], "both have a tool add"),
    ):
        with pytest.raises(InputError, match=rf"domains\.a\.tools: .*{message}"):
            load_tools("a", with_tools(tmp_path, chatty, *tools).domains["a"].tools)
