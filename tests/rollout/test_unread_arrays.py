"""A replica leaves out the arrays that the objective does not read."""

import asyncio

import pytest
import torch

from mopd.v1.buffer_pb2 import Lease
from rig import flat_weights, make_learner, rig
from support import make_config


@pytest.mark.parametrize(
    ("objective", "is_sent"),
    [
        ("{type: candidate}", True),
        ("{type: candidate, old_logprobs: learner}", False),
        ("{type: topk_kl}", False),
        ("{type: topk_kl, domain_weights: gap}", True),
    ],
)
def test_the_samplers_top_k_scores_are_sent_only_if_the_update_depends_on_them(tmp_path, models, objective, is_sent):
    config = make_config(tmp_path, models, f"objective={objective}")

    async def sample():
        async with rig(config) as system:
            return [
                [await system.sampler.sample(Lease(update=1, domain=name, payload_bytes=size)) for name in "ab"]
                for size in (0, 1000)  # A trainer of the first release sets no size, and gets every array.
            ]

    whole, trimmed = asyncio.run(sample())
    assert all(sample.candidate_logprobs is not None for [sample] in whole)
    assert {sample.candidate_logprobs is not None for [sample] in trimmed} == {is_sent}
    learners = make_learner(config), make_learner(config)
    for learner, groups in zip(learners, (whole, trimmed), strict=True):
        assert learner.step(1, groups).grad_norm > 0
    assert torch.equal(*map(flat_weights, learners))
