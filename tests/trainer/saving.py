"""A trainer's parts, and a checkpoint of them."""

from types import SimpleNamespace

import pytest

from mopd.base.run_folder import RunFolder
from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now
from rig import flat_weights, make_learner
from support import make_config, scored_sample


def start(config):
    learner = make_learner(config)
    return learner, checkpoints_of(config, learner)


@pytest.fixture
def saved(tmp_path, models):
    """A run with a checkpoint after each of three updates, and the weights of each."""
    config = make_config(tmp_path, models)
    config.output.mkdir()
    (learner, checkpoints), weights = start(config), {}
    for update in (1, 2, 3):
        learner.step(update, [[scored_sample(4, update)]])
        save_now(checkpoints, History(update=update))
        weights[update] = flat_weights(learner)
    return SimpleNamespace(config=config, folder=RunFolder(config.output), weights=weights, checkpoints=checkpoints)


def flip_a_bit_of_a_weight(path, weights):
    data = bytearray(path.read_bytes())
    data[data.index(weights[:4].numpy().tobytes())] ^= 1
    path.write_bytes(data)
