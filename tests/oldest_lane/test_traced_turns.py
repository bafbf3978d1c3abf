"""The plan of each phase against two updates on fake CUDA tensors, as `benchmarks/turns_trace.py` does at 8B."""

from pathlib import Path

import pytest

SIZES = {"num_hidden_layers": 2, "hidden_size": 8192, "intermediate_size": 49152, "vocab_size": 32768}
SIZES |= {"num_attention_heads": 64, "num_key_value_heads": 64}
FEWER = ["sampling.max_tokens=960", "rollout.engine.max_batch_size=64"]
FEWER += [f"domains.{name}.samples_per_update=16" for name in "abcd"]


@pytest.mark.parametrize("overrides", [[], ["student.lora=null", "training.teacher_warmup=0"]], ids=["lora", "full"])
def test_every_phase_and_the_copies_are_within_15_percent_of_the_plan(tmp_path, monkeypatch, overrides):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from turns_trace import compare, configure

    results = compare(configure(tmp_path, "llama", SIZES, *FEWER, *overrides))
    assert len(results) == 8
    if overrides:  # AdamW's state comes with the first step, and the plan is for the updates after it.
        assert results.pop("training 1")["traced"] < 0.85 * results["training 2"]["traced"]
    planned, traced = ({name: sizes[key] for name, sizes in results.items()} for key in ("planned", "traced"))
    assert planned == pytest.approx(traced, rel=0.15)
