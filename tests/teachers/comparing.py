"""Compares teachers that take turns in one process with the same teachers apart."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np

from mopd.prepare.topology import Topology
from mopd.v1.generation_pb2 import Questions
from rig import teacher_client, teacher_service
from support import make_config, scored_sample


def config_of(tmp_path, models, teachers, *overrides):
    """`teachers` has each one's settings, as the text of a YAML mapping's entries. Each has a domain."""
    entries = ", ".join(f"{name}: {{{settings}}}" for name, settings in teachers.items())
    domains = ", ".join(f"{name}: {{train: {tmp_path}/a-train.jsonl, samples_per_update: 3}}" for name in teachers)
    return make_config(tmp_path, models, f"teachers={{{entries}}}", f"domains={{{domains}}}", *overrides)


async def results(config):
    """Each teacher's scores and answers in two rounds, and the copies that were made for them."""

    async def ask(client, round_):
        samples = [scored_sample(3 + 5 * seed, seed + round_) for seed in range(3)]
        scores = await asyncio.gather(*(client.score(sample, alone=True) for sample in samples))
        questions = Questions(max_tokens=6, temperature=1, seed=round_)
        questions.prompts.add(text="1 2 3")
        return scores, [answer.SerializeToString() for answer in await client.solve(questions)]

    async with AsyncExitStack() as stack:
        clients, hosts = {}, []
        for names in Topology.of(config).teachers:
            hosts.append(host := await stack.enter_async_context(teacher_service(config, *names)))
            clients |= {name: teacher_client(name, host.address) for name in names}
        asked = [ask(clients[name], round_) for round_ in (0, 1) for name in config.teachers]
        found = [*await asyncio.gather(*asked[: len(clients)]), *await asyncio.gather(*asked[len(clients) :])]
        return found, sum(sum(host.status().get("copies", {}).values()) for host in hosts)


async def assert_as_apart(tmp_path, models, teachers, least_copies):
    expected, copies = await results(config_of(tmp_path, models, teachers, "placement=apart"))
    assert copies == 0
    assert len({scores[0][0].tobytes() for scores, _ in expected}) == len(expected)  # No two teachers are alike.
    found, copies = await results(config_of(tmp_path, models, teachers, "placement=teacher_turns"))
    np.testing.assert_equal(found, expected)
    assert copies >= least_copies
