"""Episodes on real OpenEnv servers."""

import asyncio
import json
from contextlib import closing

import pytest
from loopback import Served

from episodes.tool_calling import configure
from mopd.base.errors import InputError
from mopd.episodes.referee import Referee, try_task
from mopd.runs.identity import compare_runs
from mopd.runs.manifest import describe_run
from mopd.tasks.user_code import TaskError
from parts import domain_rows


@pytest.fixture(scope="module")
def game(fuses):
    with closing(Served("openenv", SERVER_SESSIONS="2")) as server:
        yield server.config


def with_task(folder, task, *overrides, **fields):
    rows = [{"secret": "7", **fields}]
    return configure(folder, "model", f"domains.a.task={json.dumps(task)}", *overrides, tools=(), rows=rows)


def referee(config):
    return Referee.of(config.episode_rules, "a", domain_rows(config, "a")[0])


async def episode(config, *replies, pause=0):
    """What the model reads, and the turns."""
    async with referee(config) as one:
        opening = await one.start()
        await asyncio.sleep(pause)
        return opening, [await one.respond(reply) for reply in replies]


def contents(messages):
    return messages and [(message["role"], message["content"]) for message in messages]


def test_the_row_opens_the_episode_and_each_reply_is_an_action(tmp_path, game):
    config = with_task(tmp_path, game, "domains.a.system_prompt=Be brief.", prompt="Repeat it.")
    opening, turns = asyncio.run(episode(config, "<think>6?</think> 7", "8"))
    assert contents(opening) == [("system", "Be brief."), ("user", 'Repeat it.\n\n{"text": "7", "turn": 0}')]
    assert [(contents(t.message), t.reward) for t in turns] == [
        ([("user", '{"text": "7", "turn": 1}')], 0.5),
        (None, 0),
    ]
    config = with_task(tmp_path, game | {"observation": "text"}, "domains.a.max_result_characters=18")
    opening, [turn] = asyncio.run(episode(config, "long"))
    assert contents(opening + turn.message) == [("user", "7"), ("user", "longlonglong [cut]")]


@pytest.mark.parametrize(
    ("action", "bad", "good"),
    [("count", "seven", "7"), ("pair", '{"word": "7"}', '```json\n{"word":"7","times":1}```')],
)
def test_an_invalid_action_is_counted_and_the_episode_goes_on(tmp_path, game, serve, action, bad, good):
    other = with_task(tmp_path, task := serve("openenv", SERVER_ACTION=action).config)
    _, turns = asyncio.run(episode(other, bad, "NaN", good, good))
    assert turns[0].message[0]["content"].startswith("Error: the action is not valid. ")
    assert [turn.reward for turn in turns] == [0, 0, 0.5, 0.5] and turns[-1].metrics == {"invalid_actions": 2}
    changes = compare_runs(describe_run(with_task(tmp_path, game)), describe_run(other))
    assert changes == ["domains.a.task has other schemas on its server"]
    _, turns = asyncio.run(episode(with_task(tmp_path, task | {"invalid_reward": -2}), bad, good))
    assert [turn.reward for turn in turns] == [-2, 0.5]


@pytest.mark.parametrize(("reply", "code"), [("raise", "EXECUTION_ERROR"), ("misbuild", "VALIDATION_ERROR")])
def test_a_servers_own_error_is_not_taken_for_an_invalid_action(tmp_path, game, reply, code):
    with pytest.raises(TaskError, match=code):
        asyncio.run(episode(with_task(tmp_path, game), reply))


def test_episodes_wait_for_a_session_beyond_the_timeout_but_not_for_one_that_never_comes(tmp_path, game):
    config = with_task(tmp_path, game, "timeouts.reward=2")

    async def crowd():
        return await asyncio.gather(*(episode(config, "7", "7", pause=1) for _ in range(8)))

    assert [sum(turn.reward for turn in turns) for _, turns in asyncio.run(crowd())] == [1] * 8

    async def crowded_out():
        elsewhere = with_task(tmp_path, game | {"openenv": game["openenv"] + "/"})  # as if by another process
        async with referee(elsewhere) as first, referee(elsewhere) as second:
            await asyncio.gather(first.start(), second.start())
            await episode(config)

    with pytest.raises(TaskError, match=r"no free session for 2 s.*max_concurrent_envs"):
        asyncio.run(crowded_out())


def test_a_server_that_hangs_or_is_killed_fails_the_episode_even_if_it_comes_back(tmp_path, game, serve):
    server = serve("openenv")
    config = with_task(tmp_path, server.config)
    assert compare_runs(describe_run(with_task(tmp_path, game)), describe_run(config)) == []
    with pytest.raises(TaskError, match="gave no answer in 2 s"):
        asyncio.run(episode(with_task(tmp_path, server.config, "timeouts.reward=2"), "hang"))

    async def interrupted():
        async with referee(config) as one:
            await one.start()
            server.after_death(away=2)
            server.kill()
            await asyncio.sleep(0.5)  # The next episode finds nothing there, and waits.
            assert (await episode(config, "7"))[1][0].reward == 0.5
            await one.respond("7")

    with pytest.raises(TaskError, match=r"the environment http.* raised ConnectionClosed"):
        asyncio.run(interrupted())
    server.close()
    with pytest.raises(TaskError, match=r"could not be reached: .*Connect call failed"):
        asyncio.run(episode(with_task(tmp_path, server.config, "timeouts.reward=1")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api_key_env": None}, "gave no schemas .*401"),
        ({"action": "move"}, "has no `move`; set `action` to one of: word"),
        ({"observation": "board"}, "has no `board` in its observation; set `observation` to one of: text, turn"),
    ],
)
def test_the_check_refuses_settings_that_the_server_does_not_take(tmp_path, game, settings, message):
    config = with_task(tmp_path, game | settings)
    with pytest.raises(InputError, match=rf"domains\.a\.task: .*{message}"):
        try_task(config.episode_rules, "a", domain_rows(config, "a")[0])
