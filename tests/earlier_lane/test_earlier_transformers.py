"""Whatever loaded the original loads the export: here, transformers 4.57 in an environment of its own."""

import subprocess
from pathlib import Path

import pytest
import torch
from other_side import read

from mopd.prepare.merged_start import write_merge
from mopd.runs.export import export, find_checkpoint
from mopd_trainer.records.history import History
from parts import save_now
from support import make_config, scored_sample
from trainer.saving import start

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".tools/earlier/bin/python"
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("way", ["full", "lora", "merge"])
def test_an_export_of_smollm2_has_the_same_ids_and_scores_there(tmp_path, way):
    models = {"student": BASE, "left": INSTRUCT, "right": INSTRUCT}
    if way == "merge":
        settings = f"student.tokenizer={INSTRUCT}", "student.merge={scale: 0.5, teachers: [left]}"
        write_merge(make_config(tmp_path, models, *settings), tmp_path / "out")
    else:
        settings = (
            [f"student.tokenizer={INSTRUCT}", "student.lora={}"] if way == "lora" else [f"student.model={INSTRUCT}"]
        )
        config = make_config(tmp_path, models, "objective.type=sft", "training.optimizer=sgd", *settings)
        config.output.mkdir()
        learner, checkpoints = start(config)
        learner.step(1, [[scored_sample(9, 0)]])
        save_now(checkpoints, History(update=1))
        export(find_checkpoint(config.output), tmp_path / "out", tmp_path / "adapter", "bfloat16")
    subprocess.run([PYTHON, HERE / "other_side.py", tmp_path / "result", tmp_path / "out"], check=True)
    version, there = torch.load(tmp_path / "result")
    here = read(tmp_path / "out")
    assert version.startswith("4.57.") and len(here["ids"]) > 200
    gap = (there.pop("scores") - here.pop("scores")).abs().max()
    print(f"The scores differ by at most {gap:.2g} nats.")
    assert there == here and gap < 1e-3
