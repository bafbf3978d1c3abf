"""The optimiser's offload on a real GPU."""

import pytest
import torch

from mopd_trainer.records.history import History
from parts import checkpoints_of, save_now
from rig import flat_weights, make_learner
from support import make_config, scored_sample


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_moments_stay_on_the_host_and_the_weights_are_those_without_offload(tmp_path, models):
    def train(offload, output, updates):
        settings = ["training.device=cuda", "training.dtype=float32", f"training.offload_optimizer={offload}"]
        config = make_config(tmp_path, models, *settings, f"output={tmp_path / output}")
        config.output.mkdir(exist_ok=True)
        learner = make_learner(config)
        checkpoints = checkpoints_of(config, learner)
        checkpoints.restore()
        start = flat_weights(learner)
        for update in updates:
            learner.step(update, [[scored_sample(6, update)]])
        save_now(checkpoints, History(update=update))
        places = {state["exp_avg"].device.type for state in learner.optimizer.state.values()}
        assert places == {"cpu" if offload else "cuda"}
        return flat_weights(learner) - start

    expected = train(False, "plain", [1, 2, 3])
    change = train(True, "mixed", [1]) + train(False, "mixed", [2]) + train(True, "mixed", [3])
    assert (change - expected).norm() < 0.01 * expected.norm()
