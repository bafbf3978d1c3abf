"""Runs that were stored with the defaults of commit 98f36ee."""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launching import read_json, read_lines
from mopd.runs.dividing import divide_rows
from mopd.runs.fixes import list_fixes
from support import make_config, write_rows


@pytest.fixture
def stored(tmp_path):
    """Two finished runs of two updates, and the weights that `plain` had when that release extended it to four."""
    with tarfile.open(Path(__file__).parents[1] / "released/defaults.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for manifest in tmp_path.glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace("$ROOT", str(tmp_path)))
    return tmp_path


def test_it_is_extended_to_the_weights_that_its_release_reached(stored, train):
    before = load_file(stored / "plain/model/model.safetensors")
    for updates in (3, 4):
        assert "fix" not in train(stored / "plain.yaml", f"training.updates={updates}").replace(str(stored), "")
    ours, theirs = (load_file(stored / path) for path in ("plain/model/model.safetensors", "extended.safetensors"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)  # One update moves a weight by 1e-6.
    assert max((ours[name] - before[name]).abs().max() for name in ours) > 1e-6
    assert read_json(stored / "plain/summary.json")["verdict"]["outcome"] == "not measured"


def test_a_finished_one_gets_its_verdict(stored, train):
    assert "already finished" in train(stored / "touched.yaml")
    assert read_json(stored / "touched/summary.json")["verdict"]["outcome"] == "no measurable change"


def test_one_that_a_fault_touched_goes_on_with_the_fix_and_says_so(stored, train):
    train(stored / "touched.yaml", mirror := f"mirror=file://{stored}/mirror")  # It is copied as it was stored.
    said = train(stored / "touched.yaml", "training.updates=3", "tracking.keep_rollouts=true", mirror)
    summary = read_json(stored / "touched/summary.json")
    for fix in ("name several teachers", "takes a random sample", "Teacher y scores under its own chat template"):
        assert fix in said and fix in str(summary["warnings"])
    for sample in read_lines(stored / "touched/samples/rollouts-000003.jsonl"):
        assert "xy"[int(sample["prompt"].split()[2]) % 2] == sample["domain"]
    base, last = (read_lines(stored / f"touched/samples/{name}.jsonl") for name in ("base", "version-000003"))
    assert [line["prompt"] for line in base] == [line["prompt"] for line in last]
    assert (summary["verdict"]["rows"], [evaluation["version"] for evaluation in summary["evaluations"]]) == (12, [3])
    assert "resuming after update 3" in train(stored / "touched.yaml", "training.updates=4", mirror)


@pytest.mark.parametrize(
    ("row", "overrides", "said"),
    [
        ({"prompt": "1 2"}, [], None),
        ({"prompt": "1 2", "system_prompt": "3"}, [], "The model reads the `system_prompt` of a's rows"),
        ({"prompt": "1 2", "system_prompt": "3"}, ["domains.a.ignore_columns=[system_prompt]"], None),
        ({"instruction": "1", "input": "2", "context": "3"}, [], "The model reads the `context` of a's rows"),
        ({"prompt": "1 2", "label": "7"}, ["domains.a.task=math"], "The task of a marks only the answer"),
    ],
)
def test_a_stored_run_is_told_if_its_rows_are_read_or_graded_otherwise(tmp_path, models, row, overrides, said):
    data = [f"domains.a.train={write_rows(tmp_path / 'rows.jsonl', [row])}", "domains.a.eval=null"]
    config = make_config(tmp_path, models, *data, "domains.a.task=null", *overrides)
    changes = [fix.change for fix in list_fixes(config, divide_rows(config).rows, [], [])]
    assert [change.startswith(said) for change in changes] == [True] * bool(said)
