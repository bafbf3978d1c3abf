"""Trains while a checkpoint is being written. Runs in a test, or under torchrun."""

import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from mopd.base.errors import RunError
from mopd.base.run_folder import RunFolder
from mopd.config.config_file import load_config
from mopd_trainer import tensor_writer
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from parts import checkpoints_of
from rig import flat_weights, make_learner
from support import scored_sample


@contextmanager
def held_writer():
    """No tensor is written until the block ends, or calls the function that it is given."""
    released, write = threading.Event(), tensor_writer._write
    with patch.object(tensor_writer, "_write", lambda *arguments: released.wait() and write(*arguments)):
        try:
            yield released.set
        finally:
            released.set()


def batch(update):
    return [[scored_sample(6, 2 * update + row)] for row in range(2)]


def check_overlap(config, ranks=None):
    config.output.mkdir(exist_ok=True)
    learner = make_learner(config, ranks)
    checkpoints, history = checkpoints_of(config, learner), History(update=1)
    learner.step(1, batch(1))
    first = flat_weights(learner)
    with held_writer() as release:

        def before_change():  # The passes, and their collectives, are over.
            assert checkpoints.is_reading and not RunFolder(config.output).checkpointed_updates()
            assert not checkpoints.is_pending(only_if_ended=True)
            release()
            checkpoints.wait_for_tensors()

        checkpoints.save(history)
        history.update, learner.before_change = 2, before_change
        learner.step(2, batch(2))
    second = flat_weights(learner)
    checkpoints.settle()

    resumed = make_learner(config, ranks)
    assert checkpoints_of(config, resumed).restore().update == 1
    assert torch.equal(flat_weights(resumed), first)
    resumed.step(2, batch(2))
    assert torch.equal(flat_weights(resumed), second) and not torch.equal(first, second)
    return checkpoints


def check_failure_of_one_rank(checkpoints, folder, ranks):
    write = tensor_writer._write
    with patch.object(tensor_writer, "_write", side_effect=OSError("its disk failed") if ranks.rank else write):
        checkpoints.save(History(update=2))
        while not checkpoints.is_pending(only_if_ended=True):
            pass
        with pytest.raises(RunError, match=r"cannot write .*update-000002: OSError: its disk failed"):
            checkpoints.settle()
    ranks.gather(None)
    assert list(folder.checkpoints.iterdir()) == [folder.checkpoint(1)]


if __name__ == "__main__":
    joined, loaded = Ranks.join("cpu", patience=120), load_config(Path(sys.argv[1]), [])
    check_failure_of_one_rank(check_overlap(loaded, joined), RunFolder(loaded.output), joined)
    copies = ["training.ranks=2", "training.shard_ranks=1", f"output={loaded.output}-copies"]
    check_overlap(load_config(Path(sys.argv[1]), copies), joined)  # Either rank may write a tensor that both have.
    joined.leave()
