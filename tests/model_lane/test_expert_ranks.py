"""The partition invariant with divided experts, on two and four ranks over gloo."""

import expert_worker
import numpy as np
import pytest
import torch
from expert_worker import CASES, LAYOUTS, RESUMED, Result

from launching import write_config
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from rig import flat_weights

ALONE = Ranks(torch.device("cpu"))


def launch(path, count, meeting):
    """What each rank has found, by layout and case."""
    run_ranks(expert_worker, count, meeting, path)
    return [torch.load(path.with_name(f"rank-{rank}-of-{count}.pt")) for rank in range(count)]


def assert_same_update(found, expected, is_bf16, label):
    assert expected.changes.abs().max() > 1e-3
    if is_bf16:  # One rank rounds less, since it has no copy of the weights in bf16.
        assert (found.changes - expected.changes).norm() < 0.05 * expected.changes.norm(), label
    else:
        np.testing.assert_allclose(found.changes, expected.changes, atol=1e-5, rtol=1e-4, err_msg=label)
    figures = pytest.approx((expected.loss, expected.norm), rel=0.02 if is_bf16 else 1e-5, abs=1e-6)
    assert (found.loss, found.norm) == figures, label


def assert_same_learner(found, expected):
    assert (flat_weights(found) - flat_weights(expected)).abs().mean() < 1e-5  # Five steps move a weight by about 3e-2.
    for ours, theirs in zip(found.student.parameters, expected.student.parameters, strict=True):
        for name, state in expected.optimizer.state[theirs].items():
            assert (found.optimizer.state[ours][name] - state).norm() <= 0.02 * state.norm() + 1e-6, name


def test_divided_experts_give_one_ranks_update_and_resume_under_other_layouts(tmp_path, tmp_path_factory, models):
    """It is one test so that the ranks are launched only once."""
    path = write_config(tmp_path, models)
    expert_worker.write_models(tmp_path)
    alone = {name: expert_worker.train(path, ALONE, case) for name, case in CASES.items()}
    assert [alone[name].unmoved for name in ("qwen3_moe", "starved")] == [0, 2]  # So some ranks get no token at all.
    assert alone["lone"].unmoved > 0
    for count, layouts in LAYOUTS.items():
        for results in launch(path, count, tmp_path_factory.mktemp("meeting")):
            for layout, (size, _, cases) in layouts.items():
                for case in cases:
                    found, label = Result(*results[layout][case]), f"{layout}: {case}"
                    assert_same_update(found, alone[case], "bf16" in case, label)
                    assert (found.kept, found.in_pass) == (1 / (2 if layout == "copies" else count), 1 / size), label
    resumed = expert_worker.resume(path, ALONE, "resumed", RESUMED[1])
    assert_same_learner(resumed, expert_worker.resume(path, ALONE, "plain", dict.fromkeys(range(1, 6), ())))
