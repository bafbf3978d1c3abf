"""The four invariants on the most used causal families, each with its unusual options on."""

import asyncio
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from architectures import FAMILIES, write_architecture
from buffer.ledgers import Buffer
from mopd.samples.encoding import pack_group, unpack_group
from mopd.v1 import buffer_pb2 as pb
from mopd_buffer.store import MemoryStore
from mopd_trainer.records.metrics import describe_update
from rig import flat_weights, make_learner, rig
from support import load_engine, make_config, reference_logprobs, scored_sample

TABLE = (Path(__file__).parents[2] / "docs/models.md").read_text()
SGD = "training={optimizer: sgd, learning_rate: 0.1, max_grad_norm: null, device: cpu}"


@pytest.mark.parametrize("kind", FAMILIES)
def test_self_teacher_sampler_equals_trainer_partition_and_ledger(tmp_path, models, kind):
    base = write_architecture(tmp_path / "base", kind)
    settings = [SGD, "sampling.max_tokens=12", "domains.b.teacher=left", "domains.a.samples_per_update=4"]
    config = make_config(tmp_path, dict.fromkeys(models, base), *settings)
    buffer = Buffer(MemoryStore, {"a": 4, "b": 4}, rows=20, max_lag=0, updates=1)

    async def main():
        async with rig(config) as system:
            leases = buffer.lease()
            for lease, group in zip(leases, await asyncio.gather(*map(system.sampler.sample, leases)), strict=True):
                buffer.ledger.put_many([pb.PutRequest(lease=lease, payload=pack_group(group))])
            groups = [unpack_group(payload, tmp_path) for payload in buffer.take(1)[1]]
            rows = [describe_update(1, groups, system.learner.step(1, groups))]
            system.learner.step(1, [[scored_sample(5, 0)]])  # It has nothing to learn from itself.
            await system.publish()
            return groups, [*rows, (await system.update())[0]], system

    groups, rows, system = asyncio.run(main())
    for [sample] in groups:
        np.testing.assert_allclose(sample.teacher_logprobs, sample.logprobs, atol=1e-4)
    assert max(row["logprob_mismatch"] for row in rows) < 1e-4 and rows[1]["grad_norm"] > 1e-4
    buffer.ledger.announce(buffer.weights(1))
    ledger = buffer.ledger.totals()
    assert (ledger.issued, ledger.trained, ledger.pending, rows[0]["samples"]) == (8, 8, 0, {"a": 4, "b": 4})

    batch, steps = [[scored_sample(length, seed)] for seed, length in enumerate([1, 12, 14, 30])], []
    for tokens in (1, 4096):
        learner = make_learner(
            make_config(tmp_path, dict.fromkeys(models, base), *settings, f"training.micro_batch_tokens={tokens}")
        )
        steps.append((learner.step(1, batch).loss, flat_weights(learner)))
    torch.testing.assert_close(*steps, atol=1e-4, rtol=1e-3)

    model = system.engine.model
    found = [model.packs, model.packs or system.engine._decoder._caches]
    assert re.search(rf"`{kind}`[^|\n]*\| " + r" \| ".join("yes" if on else "no" for on in found), TABLE), found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_no_sound_family_is_slowed_by_the_checks_of_its_batches(tmp_path, kind, dtype):
    model = load_engine(write_architecture(tmp_path, kind), dtype=dtype).model
    assert model.takes_batches
    assert model.takes_left_padding == (kind not in ("bloom", "mamba", "recurrent_gemma", "rwkv"))


def test_under_longrope_each_row_of_sft_has_the_loss_that_it_has_alone(tmp_path, models):
    base = write_architecture(tmp_path / "base", "phi3")
    samples = [scored_sample(14, 0), scored_sample(17, 5)]  # 16 and 19 tokens
    scores = [
        reference_logprobs(base, s.prompt.ids, s.response)[np.arange(len(s.response)), s.response] for s in samples
    ]
    learner = make_learner(make_config(tmp_path, dict.fromkeys(models, base), "objective.type=sft"))
    assert learner.step(1, [[s] for s in samples]).loss == pytest.approx(-np.concatenate(scores).mean(), abs=1e-5)
