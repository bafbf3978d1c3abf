"""Trains with the optimiser offloaded and not, across a checkpoint. Runs in a test, or under torchrun."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from mopd.config.config_file import load_config
from mopd_trainer.learning import optimizer
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now
from rig import flat_weights, make_learner
from support import scored_sample


def train(path, ranks, output, offload, updates):
    """Goes on from the checkpoint in `output`, if there is one. Returns the weights."""
    settings = [f"output={path.with_name(output)}", f"training.offload_optimizer={offload}"]
    config = load_config(path, [*settings, "training.weight_decay=0.1", "training.schedule.warmup_updates=3"])
    config.output.mkdir(exist_ok=True)
    learner = make_learner(config, ranks)
    assert isinstance(learner.optimizer, optimizer.HostAdamW) == offload
    checkpoints = checkpoints_of(config, learner)
    assert checkpoints.restore().update == updates[0] - 1
    with patch.object(optimizer, "PIECE", 1024):  # Tensors of less than a piece, of whole pieces, and with a rest.
        for update in updates:
            learner.step(update, [[scored_sample(6, 2 * update + row)] for row in range(2)])
    save_now(checkpoints, History(update=update))
    return flat_weights(learner)


def check_offload(path, ranks):
    expected = train(path, ranks, "plain", False, [1, 2, 3])
    for offload in (True, False):
        assert not torch.equal(train(path, ranks, str(offload), offload, [1, 2]), expected)
        assert torch.equal(train(path, ranks, str(offload), not offload, [3]), expected)


if __name__ == "__main__":
    joined = Ranks.join("cpu", patience=120)
    check_offload(Path(sys.argv[1]), joined)
    joined.leave()
