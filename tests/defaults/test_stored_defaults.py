"""Runs that were stored with the defaults of commit 98f36ee."""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launching import read_json, read_lines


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
