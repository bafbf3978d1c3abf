"""Tools from real MCP servers, over HTTP and from a command."""

import json
import time
from contextlib import closing

import pytest
from loopback import COMMAND, TOKEN, Served

from episodes.tool_calling import calling, configure, play, results
from mopd.base.errors import InputError
from mopd.runs.identity import compare_runs
from mopd.runs.manifest import describe_run
from mopd.servers.tools import load_tools
from parts import domain_rows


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


def counts(sample):
    return {name: count for name, count in sample.metrics.items() if count}


def test_the_model_sees_the_servers_tools_and_their_results_and_errors(tmp_path, chatty, server):
    config = with_tools(tmp_path, chatty, server, f"{tmp_path}/tools.py:unlisted")
    shown = {tool["function"]["name"]: tool["function"] for tool in domain_rows(config, "a")[0].prompt.tools}
    assert list(shown) == ["add", "echo", "hang", "leak", "unlisted"]
    assert (shown["add"]["description"], shown["add"]["parameters"]["required"]) == ("Adds two numbers.", ["a"])
    calls = [calling("add", a=4), calling("echo", text="a", times=10**5), calling("add", a="two")]
    sample = play(config, chatty, "".join([*calls, calling("echo", text="a", times=0), calling("other")]), "5")
    added, long, wrong, failed, _ = results(sample)
    assert (added, long, sample.reward) == ("5", "a" * 194 + " [cut]", 1)
    assert wrong == "Error: wrong arguments for add. a: 'two' is not of type 'integer'."
    assert failed.startswith("Error: echo failed: ")
    errors = {f"tool_errors.{kind}": 1 for kind in ("arguments", "exception", "unknown")}
    assert counts(sample) == {"tool_calls": 5, "tool_errors": 3, **errors}


def test_a_tool_that_hangs_on_a_live_server_is_a_timeout(tmp_path, chatty, server):
    sample = play(with_tools(tmp_path, chatty, server, seconds=0.2), chatty, calling("hang"), "5")
    assert results(sample) == ["Error: hang gave no answer in 0.2 s."]
    assert (sample.metrics["tool_errors.timeout"], sample.reward) == (1, 1)


def test_no_secret_reaches_the_model_the_log_or_the_manifest(tmp_path, chatty, capfd, monkeypatch, http):
    monkeypatch.setattr("mopd.tasks.hosts._hosts", {})  # A new host writes to this test's capture.
    for server in (COMMAND, http | {"mcp": http["mcp"] + "?key=${SERVER_TOKEN}"}):
        config = with_tools(tmp_path, chatty, server)
        assert results(play(config, chatty, calling("leak"), "5")) == ["said <redacted>"]
        assert TOKEN not in json.dumps(describe_run(config))
    logged = capfd.readouterr().err
    assert "logged <redacted>" in logged and TOKEN not in logged


@pytest.mark.parametrize("fate", ["stays dead", "comes back", "command"])
def test_an_episode_whose_server_is_killed_fails_without_a_reward(tmp_path, chatty, fuses, serve, fate):
    server = None if fate == "command" else serve("mcp")
    config = with_tools(tmp_path, chatty, server.config if server else COMMAND)
    assert play(config, chatty, calling("add", a=4), "5").reward == 1
    if server:
        server.after_death(starts_again=fate == "comes back")
    (fuses / ("kill-http" if server else "kill-command")).write_text("0")
    start = time.monotonic()
    sample = play(config, chatty, calling("add", a=4), "5")
    assert sample.failed and sample.reward is None and not sample.said
    assert time.monotonic() - start < config.timeouts.tool  # It was not taken for a slow call.
    assert play(config, chatty, calling("add", a=4), "5").reward == (None if fate == "stays dead" else 1)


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
        ([{"mcp": http["mcp"]}], "the MCP server http.* could not be reached.*api_key_env"),
        ([http | {"api_key_env": "NOT_SET"}], "NOT_SET, which is not set"),
        ([{"mcp": ["no-such-program"]}], "no-such-program could not be reached.*No such file"),
        ([{"mcp": ["false"]}], "false could not be reached.*check that the command starts it"),
        ([http, f"{tmp_path}/tools.py:add"], "both have a tool add"),
    ):
        with pytest.raises(InputError, match=rf"domains\.a\.tools: .*{message}"):
            load_tools("a", with_tools(tmp_path, chatty, *tools).domains["a"].tools)
