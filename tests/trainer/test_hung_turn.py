"""A trainer that hangs in its turn on the devices."""

import asyncio
import threading

import pytest
import torch

from mopd.base.errors import RunError
from mopd.base.turns import Turn
from mopd_trainer import server
from mopd_trainer.ranks import Ranks
from mopd_trainer.watchdog import Watchdog
from support import make_config


def test_waiting_for_rank_0_is_no_progress_to_the_role_that_is_next(tmp_path, models, monkeypatch):
    own, rollout = Turn(tmp_path, "trainer", "0", 60), Turn(tmp_path, "rollout", "0", 0.5)
    monkeypatch.setattr(server, "join_turns", lambda *_: own)
    monkeypatch.setattr(asyncio, "set_event_loop", lambda _: None)
    config = make_config(tmp_path, models, "placement=turns")
    rank = server.Rank(config, Ranks(torch.device("cpu")), threading.Event(), Watchdog(tmp_path, config.timeouts, 0, 1))

    async def hang():
        for _ in range(100):
            assert not rollout.try_take()
            await asyncio.sleep(0.05)

    assert own.try_take()
    with pytest.raises(RunError, match="the trainer service made no progress"):
        rank._follow(hang)
    rank._loop.call_soon_threadsafe(rank._loop.stop)
