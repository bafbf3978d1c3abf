import asyncio

import pytest

from mopd.samples.encoding import unpack_group
from mopd.v1.buffer_pb2 import Progress
from rollout.replicas import Trainer, buffer, configure, replica


@pytest.mark.slow
def test_a_trainer_that_is_ahead_takes_no_batch_of_a_run_that_was_opened_again(tmp_path, models):
    """That run knows nothing of the first update, and could give its prompts out a second time."""
    config = configure(tmp_path, models, "training.max_lag=2", "sampling.max_tokens=2")

    async def main():
        async with buffer(config), replica(config):
            trainer, evaluation = Trainer(config), asyncio.create_task(asyncio.sleep(100))
            await trainer.publish()
            progress, *payloads = await trainer.batches.take_before(1, evaluation)
            await trainer.publisher.void("the store was lost")
            await trainer.publisher.confirm()
            assert await trainer.batches.take_before(2, evaluation) == []
            trainer.version, trainer.progress = 1, Progress.FromString(progress)
            await trainer.publish()
            second = await trainer.update()
            await trainer.publisher.flush()
            first = [sample for payload in payloads for sample in unpack_group(payload, trainer.folder)]
            assert trainer.history.ledger["trained"] == 6
            return ({sample.prompt.ids.tobytes() for sample in batch} for batch in (first, second))

    first, second = asyncio.run(main())
    assert len(first) == len(second) == 3 and first.isdisjoint(second)
