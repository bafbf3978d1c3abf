"""Replay of routes from a real SGLang server on a CPU."""

import asyncio
import json

import numpy as np
import pytest

from episodes import games
from mopd.engines.sglang import engine as sglang_engine
from replaying import REPLAY, Received, own_routes, read_tokens, sent, write_mixture
from rig import rig
from sglang_lane.serving import COMMAND

pytestmark = pytest.mark.timeout(900)


def test_episodes_fetched_in_pieces_are_trained_on_the_servers_experts(tmp_path, models, monkeypatch):
    monkeypatch.setattr(sglang_engine, "PIECE_TOKENS", 3)
    student = write_mixture(tmp_path / "student", hidden_size=64, head_dim=16, max_position_embeddings=1024)
    (tmp_path / "games.py").write_text(games.ENVIRONMENTS)
    engine = f"rollout.engine={{type: sglang, dtype: float32, command: {json.dumps(COMMAND)}}}"
    config = games.configure(tmp_path, {**models, "student": student}, f"{tmp_path}/games.py:Three", engine, REPLAY)

    async def main():
        async with rig(config) as system:
            stale = await system.sample()
            row, samples = await system.update()
            received = Received(system.learner.student.model)
            return row, samples, stale, system.learner.step(2, stale), received

    row, samples, stale, step, received = asyncio.run(main())
    assert row["route_mismatch"] == 0 and row["logprob_mismatch"] < 1e-4
    for sample in samples:
        assert sample.active_tokens < len(sample.response) and sample.routes.dtype == np.uint8
        np.testing.assert_array_equal(sample.routes, own_routes(student, read_tokens(sample)))
    assert step.routing["route_mismatch"] > 0.01 and received.first == sent(s for group in stale for s in group)
