"""recipes/guessing: the game is what its README says, and its two methods get the same treatment."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mopd.config.campaign_file import load_campaign
from mopd.config.config_file import load_config
from mopd.data import Row
from mopd.data.hints import for_teacher

RECIPE = Path(__file__).parents[1] / "recipes/guessing"


@pytest.fixture
def game():
    return SimpleNamespace(**runpy.run_path(str(RECIPE / "game.py")))


@pytest.fixture
def rows(game, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "game", game)
    runpy.run_path(str(RECIPE / "prepare.py"))["write_rows"](tmp_path)
    return {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in tmp_path.glob("*.jsonl")}


def wins(game, player):
    """Of one game for each secret. `player` gets the replies so far."""
    total = 0
    for secret in game.WORDS:
        episode, replies = game.Guess({"secret": secret}), []
        while (turn := episode.respond(f" {player(replies)}")).message:
            replies.append(turn.message)
        total += turn.reward
    return total


def test_a_player_that_reads_the_replies_always_wins_and_one_that_does_not_seldom_does(game):
    assert wins(game, lambda replies: next(w for w in game.WORDS if w.startswith(["", *replies][-1]))) == 32
    assert wins(game, lambda replies: game.WORDS[len(replies)]) == 3
    assert wins(game, lambda replies: " ".join(game.WORDS)) == 0


def test_only_the_teacher_reads_the_secret_and_as_its_lessons_show_it(game, rows):
    hint = load_config(RECIPE / "student.yaml").domains["guessing"].hint
    lessons = {(row["messages"][0]["content"], row["messages"][-1]["content"]) for row in rows["lessons"]}
    for name in ("train", "dev", "test"):
        assert len({game.Guess(row).start() for row in rows[name]}) == 1
        hinted = (for_teacher(Row(name, row), hint).fields for row in rows[name])
        assert {(game.Guess(row).start()[0]["content"], row["secret"]) for row in hinted} == lessons


def test_each_method_tries_the_same_rates_without_the_test_games_and_repeats_one_of_its_trials():
    tried, final = (dict(load_campaign(RECIPE / f"{name}.yaml").runs) for name in ("tuning", "campaign"))
    rates = {"on-policy": set(), "sft": set()}
    for name, config in tried.items():
        training = config.training
        rates[method := name.rsplit("-", 2)[0]].add(training.learning_rate)
        assert training.teacher_warmup == (training.updates if method == "sft" else 0)
        assert not config.domains["guessing"].test
    assert rates["on-policy"] == rates["sft"] and len(rates["sft"]) > 1
    assert [name.rsplit("-", 2)[0] for name in final] == list(rates)
    differing = {"seed": True, "output": True, "domains": {"guessing": {"test"}}}
    for name, config in final.items():
        assert config.model_dump(exclude=differing) == tried[name].model_dump(exclude=differing)
