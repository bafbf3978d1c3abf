"""Roles that take turns on a real GPU. The driver counts every process's memory, so nothing else may use that GPU."""

import os
import shlex
from importlib.util import find_spec

import pytest

from gpu_lane import turns
from gpu_lane.devices import CUDA, needs
from launching import mopd, read_json, read_lines, write_config

pytestmark = needs(1)

SGLANG = shlex.split(os.environ.get("MOPD_TEST_SGLANG", "")) or None


def test_the_torch_engine_frees_its_memory(tmp_path):
    turns.check_torch_engine(tmp_path, "cuda")


def test_teachers_that_wait_hold_no_memory(tmp_path, models):
    turns.check_teachers(tmp_path, models, "cuda")


@pytest.mark.parametrize("overrides", [[], ["student.lora.rank=4"]], ids=["full", "lora"])
def test_the_trainer_frees_its_memory(tmp_path, models, overrides):
    turns.check_trainer(tmp_path, models, "cuda", *overrides)


@pytest.mark.timeout(1200)
@pytest.mark.skipif(not (SGLANG or find_spec("sglang")), reason="needs SGLang, or its command in MOPD_TEST_SGLANG")
def test_sglang_frees_its_memory(tmp_path):
    turns.check_sglang(tmp_path, SGLANG)


def test_a_whole_run_takes_turns(tmp_path, models):
    mopd("run", write_config(tmp_path, models), *CUDA, "placement=turns")
    assert read_json(tmp_path / "run/summary.json")["status"] == "completed"
    assert all(row["logprob_mismatch"] < 0.1 for row in read_lines(tmp_path / "run/metrics.jsonl"))
