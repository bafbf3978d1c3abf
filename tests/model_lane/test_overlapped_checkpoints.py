"""The ranks write a checkpoint together while they train together."""

import overlap_worker
from launching import write_config
from mopd.base.run_folder import RunFolder, damage, sealed_digests
from ranked import run_ranks


def test_two_ranks_train_while_they_save_and_stop_together_if_one_cannot(tmp_path, models):
    run_ranks(overlap_worker, 2, tmp_path, write_config(tmp_path, models))
    checkpoint = RunFolder(tmp_path / "run").checkpoint(1)
    assert {"__0_0.distcp", "__1_0.distcp"} < set(sealed_digests(checkpoint)) and not damage(checkpoint)
