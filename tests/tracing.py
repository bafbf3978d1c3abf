"""The memory benchmark's comparison, at sizes that a test can afford."""

from pathlib import Path

import pytest
import transformers

from mopd.models.shape import outline
from mopd.prepare.memory.trainer_memory import trainer_tensors
from planning import host_bytes


def check_plan(folder, kind, sizes, lora, **training):
    """With a small vocabulary and a large micro-batch, much of the peak is activations, which are the hard part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        from memory_plan import configure
        from memory_trace import trace

    transformers.AutoConfig.for_model(kind, vocab_size=1024, pad_token_id=None, **sizes).save_pretrained(folder)
    config = configure(folder, lora, micro_batch_tokens=16384, **training)
    traced, host = trace(config, 4096)
    planned = trainer_tensors(config.training, outline(config.student, config.student.lora), 4096)
    assert planned == pytest.approx(traced, rel=0.15)
    assert host * config.training.ranks == pytest.approx(host_bytes(config)["optimiser"], rel=1e-3)
