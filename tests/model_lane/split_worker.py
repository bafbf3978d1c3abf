"""Saves what one SGD step changes under each layout of four ranks. Runs under torchrun."""

import sys
from pathlib import Path

import torch

from mopd.config.config_file import load_config
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from partition_worker import OBJECTIVES, batch, step
from parts import checkpoints_of, save_now
from rig import flat_weights, make_learner
from support import scored_sample

# The test models have two heads of keys, which four ranks must copy.
LAYOUTS = {
    "hsdp": ["training.shard_ranks=2"],
    "unsharded copies": ["training.shard_ranks=1"],
    "split in four": ["training.sequence_ranks=4"],
    "both": ["training.shard_ranks=2", "training.sequence_ranks=2"],
}
FAMILIES = ("qwen3_moe", "gemma3_text", "gpt_oss", "lfm2", "qwen3_next")
# Those that differ from their family's usual test model. Four ranks need four heads of linear attention.
CHANGES = {"qwen3_next": {"linear_num_value_heads": 4}, "lfm2": {"conv_bias": True}}


def steps(path, ranks, *layout):
    def run(objective, budget, groups, *more):
        return step(path, ranks, OBJECTIVES[objective], budget, groups, *layout, *more)

    found = {name: run(name, 10, batch()) for name in ("candidate", "ppo")}
    found["clipped"] = run("advantage", 4096, batch(), "training.max_grad_norm=0.1")
    adapted = "student.lora.rank=4", "training.activation_checkpointing=true"
    found["lora"] = run("sft", 10, batch(), *adapted)
    found["one token"] = run("sft", 4096, [[scored_sample(1, 0)]])  # Most ranks have nothing but padding.
    # Sinks and mixers meet the layout only where tokens are split.
    splits = not layout or any("sequence_ranks" in setting for setting in layout)
    if splits:
        found["hybrid lora"] = run("sft", 4096, batch(), *adapted, f"student.model={path.with_name('qwen3_next')}")
    kinds = FAMILIES if splits else FAMILIES[:2]
    return found | {kind: run("grpo", 4096, batch(), f"student.model={path.with_name(kind)}") for kind in kinds}


def resumed(path, ranks, layouts):
    """Trains one update under each layout in turn, from the checkpoint of the one before."""
    for update, layout in enumerate(layouts, 1):
        config = load_config(path, [f"output={path.with_name(f'resumed-{ranks.count}')}", *layout])
        config.output.mkdir(exist_ok=True)
        checkpoints = checkpoints_of(config, learner := make_learner(config, ranks))
        assert checkpoints.restore().update == update - 1
        learner.step(update, batch())
        save_now(checkpoints, History(update=update))
    return flat_weights(learner)


if __name__ == "__main__":
    config_path, joined = Path(sys.argv[1]), Ranks.join("cpu", patience=240)
    layouts = {name: ["training.ranks=4", *layout] for name, layout in LAYOUTS.items()}
    results = {name: steps(config_path, joined, *layout) for name, layout in layouts.items()}
    weights = resumed(config_path, joined, [layouts["both"], [], layouts["hsdp"]])
    torch.save((results, weights), config_path.with_name(f"rank-{joined.rank}.pt"))
    joined.leave()
