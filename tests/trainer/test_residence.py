"""A trainer that gives up its device between updates."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from mopd.base.errors import RunError
from mopd.base.turns import Turn
from mopd_trainer.records.history import History
from mopd_trainer.tenancy import Tenancy, wait_for_turn
from parts import record_of, save_now
from rig import flat_weights
from support import make_config, scored_sample
from trainer.saving import start


def resident_bytes(learner):
    moments = [tensor for state in learner.optimizer.state.values() for tensor in state.values() if tensor.ndim]
    gradients = [parameter.grad for parameter in learner.student.parameters if parameter.grad is not None]
    tensors = [*learner.student.module.parameters(), *moments, *gradients]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize(
    "settings",
    [[], ["student.lora={}"], ["training.optimizer=sgd"], ["training.offload_optimizer=true"], ["objective.type=ppo"]],
    ids=str,
)
def test_turns_change_no_update_and_a_checkpoint_needs_no_turn(tmp_path, models, settings):
    config = make_config(tmp_path, models, *settings)
    config.output.mkdir()
    (plain, _), (learner, checkpoints), history = start(config), start(config), History()
    for parameter in learner.student.module.parameters():  # On a CPU, those that are mapped from a file would stay.
        parameter.data = parameter.data.clone()
    turn, other = (Turn(tmp_path / "turns", role, "0", 60) for role in ("trainer", "rollout"))
    assert turn.try_take()
    tenancy = Tenancy(turn, learner, checkpoints, record_of(config, history), threading.Event())

    def learn(update, *learners):
        for each in learners:
            each.step(update, [[scored_sample(4, update, reward=1.0)], [scored_sample(5, update + 9)]])

    for history.update in (0, 1, 2):
        if history.update:
            tenancy.take()
            learn(history.update, plain, learner)
        tenancy.give()
        assert resident_bytes(learner) == 0
    assert other.try_take()
    save_now(checkpoints, history)
    other.give()
    tenancy.take()
    resumed, restoring = start(config)
    assert restoring.restore().update == 2
    before = flat_weights(plain)
    learn(3, plain, learner, resumed)
    assert not torch.equal(flat_weights(plain), before)
    assert torch.equal(flat_weights(learner), flat_weights(plain))
    assert torch.equal(flat_weights(resumed), flat_weights(plain))


def test_all_ranks_stop_together_when_one_has_waited_too_long(tmp_path):
    """Under the chart each pod has a queue of its own. A rank that left alone would begin the checkpoint alone."""
    values, meeting = [None, None], threading.Barrier(2, timeout=5)
    assert (stuck := Turn(tmp_path / "1", "rollout", "0", 60)).try_take()

    def wait(rank):
        def gather(value):
            values[rank] = value
            meeting.wait()
            found = list(values)
            meeting.wait()
            return found

        with pytest.raises(RunError, match="the rollout service made no progress"):
            turn = Turn(tmp_path / str(rank), "trainer", str(rank), 0.05)
            wait_for_turn(turn, SimpleNamespace(gather=gather), threading.Event())

    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(wait, range(2)))
    assert stuck.is_held
