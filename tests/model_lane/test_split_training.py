"""The partition invariant with split sequences and with HSDP, on four ranks over gloo."""

import numpy as np
import pytest
import split_worker
import torch
import yaml

from architectures import write_architecture
from mopd.base.errors import InputError
from mopd.prepare.checks.check import check
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from support import make_config, recipe


def test_no_layout_of_the_ranks_changes_the_update(tmp_path, models):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(recipe(tmp_path, models)))
    for kind in split_worker.FAMILIES:
        write_architecture(tmp_path / kind, kind, **split_worker.CHANGES.get(kind, {}))
    run_ranks(split_worker, 4, tmp_path, path)
    alone = Ranks(torch.device("cpu"))
    expected, trained = split_worker.steps(path, alone), split_worker.resumed(path, alone, [[]] * 3)
    for rank in range(4):
        results, weights = torch.load(tmp_path / f"rank-{rank}.pt")
        assert (weights - trained).abs().mean() < 1e-5  # AdamW's three steps move a weight by about 2e-2.
        for layout, steps in results.items():
            for name, (change, loss) in steps.items():
                assert expected[name][0].abs().max() > 1e-3
                np.testing.assert_allclose(change, expected[name][0], atol=1e-5, rtol=1e-4, err_msg=f"{layout}: {name}")
                assert loss == pytest.approx(expected[name][1], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", ["training.ranks=4", "training.shard_ranks=3"], "shard_ranks.* must divide `ranks`"),
        ("llama", ["training.sequence_ranks=2"], "sequence_ranks.* must divide `ranks`"),
        ("llama", ["training.ranks=3", "training.sequence_ranks=3"], "must divide the student's 4 attention heads"),
        ("llama", ["training.ranks=2", "training.sequence_ranks=2", "training.pack=false"], "needs `pack: true`"),
        ("bloom", ["training.ranks=2", "training.sequence_ranks=2"], "only in a model that packs.*bloom"),
        ("qwen3_next", ["training.ranks=4", "training.sequence_ranks=4"], "student's 2 heads of linear attention"),
        ("falcon_h1", ["training.ranks=2", "training.sequence_ranks=2"], "has no state-space layers.*falcon_h1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_the_run(tmp_path, models, kind, settings, message):
    student = write_architecture(tmp_path / "student", kind)
    with pytest.raises(InputError, match=message):
        check(make_config(tmp_path, {**models, "student": student}, *settings), machine=False)
