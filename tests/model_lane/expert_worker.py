"""Saves what SGD changes when the experts are divided among two or four ranks. Runs under torchrun."""

import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from architectures import MORE, write_architecture
from mopd.config.config_file import load_config
from mopd.models import fast_paths
from mopd.models.mixtures.expert_division import beneath_adapters
from mopd.models.packed.packing import Pack
from mopd_trainer.learning.sharding import gathered, local
from mopd_trainer.ranks import Ranks
from mopd_trainer.records.history import History
from partition_worker import OBJECTIVES, batch
from parts import checkpoints_of, save_now
from replaying import REPLAY, routed_groups, write_mixture
from rig import flat_weights, make_learner
from support import scored_sample, write_model

FAMILIES = ("qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "mixtral")
RECOMPUTED, BF16 = "training.activation_checkpointing=true", "training.dtype=bfloat16"
ON_EXPERTS = "student.lora={rank: 4, targets: [o_proj, gate_up_proj, down_proj]}"

ATTEND = Pack.attend
BROKEN = {"": ATTEND, "raises": lambda *_: 1 / 0, "disagrees": lambda *inputs: 2 * ATTEND(*inputs)}


class Case(NamedTuple):
    model: str
    settings: tuple[str, ...] = ()
    objective: str = "sft"
    updates: int = 1
    lone: bool = False  # One sample of three tokens, so that other ranks have none, and some experts no token.
    general: str = ""  # a fast path to leave out
    broken: str = ""  # what a pack's attention does on the last rank alone, during the start-up check


# An adapter's first update moves only one of its two factors.
CASES = {kind: Case(kind) for kind in FAMILIES} | {
    "starved": Case("starved"),
    "starved, recomputed": Case("starved", (RECOMPUTED, ON_EXPERTS), updates=2),
    "starved, in a loop": Case("starved", general="grouped_experts"),
    "LoRA, in a loop": Case("starved", (ON_EXPERTS,), updates=2, general="grouped_experts"),
    "replayed": Case("routed", (REPLAY, RECOMPUTED), "grpo"),
    "check raises": Case("qwen3_5_moe", broken="raises"),
    "check disagrees": Case("qwen3_moe", broken="disagrees"),
    "lone": Case("qwen3_moe", lone=True),
    "clipped": Case("qwen3_moe", ("training.max_grad_norm=0.1", RECOMPUTED), "candidate"),
    "ppo": Case("qwen3_moe", objective="ppo"),
    "bf16": Case("all chosen", (BF16, RECOMPUTED)),
    "bf16 with LoRA": Case("all chosen", (BF16, ON_EXPERTS), updates=2),
    "LoRA on attention": Case("qwen3_moe", ("student.lora.rank=4",), updates=2),
    "LoRA on experts": Case("gpt_oss", (ON_EXPERTS,), updates=2),
    "two experts": Case("all chosen"),
}
# For each number of ranks: `expert_ranks`, other settings, and cases.
LAYOUTS = {
    2: {"two": (2, [], [name for name in CASES if name != "two experts"])},
    4: {
        "four": (4, [], ["qwen3_5_moe", "starved", "lone"]),
        "sharded further": (2, [], ["two experts", "starved, recomputed", "clipped", "check raises"]),
        "copies": (2, ["training.shard_ranks=2"], ["clipped"]),
        "split": (2, ["training.sequence_ranks=2"], ["replayed"]),
    },
}
# The layouts of one run's updates, on each number of ranks in turn.
RESUMED = {
    2: {1: ["training.expert_ranks=2"]},
    4: {
        2: ["training.expert_ranks=2", "training.offload_optimizer=true"],
        3: ["training.expert_ranks=2", "training.shard_ranks=2"],
        4: ["training.expert_ranks=4"],
    },
    1: {5: []},
}


class Result(NamedTuple):
    changes: torch.Tensor
    loss: float
    norm: float
    unmoved: int  # how many of the last layer's experts did not change
    kept: float  # the share of that layer's expert weights that the rank has between passes
    in_pass: float  # and in a pass


def write_models(folder):
    def starve(model):  # Every token chooses the first two experts.
        model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10

    for kind in FAMILIES:
        write_architecture(folder / kind, kind)
    write_mixture(folder / "routed", "deepseek_v3")
    write_model(folder / "starved", kind="deepseek_v3", edit=starve, **MORE["deepseek_v3"])
    write_model(folder / "all chosen", kind="mixtral", num_local_experts=2)  # No rounding changes its routes.


def train(path, ranks, case, *layout):
    settings = ["training.optimizer=sgd", "training.learning_rate=0.5", "training.max_grad_norm=null"]
    settings += [f"student.model={path.with_name(case.model)}", f"objective={OBJECTIVES[case.objective]}"]
    config = load_config(path, [*settings, "training.micro_batch_tokens=40", *case.settings, *layout])
    attend = BROKEN[case.broken if ranks.rank == ranks.count - 1 else ""]
    with patch.dict(os.environ, {fast_paths.SWITCHED_OFF: case.general}), patch.object(Pack, "attend", attend):
        learner, shares = make_learner(config, ranks), []
    assert learner.student.model.packs != bool(case.broken)
    assert (fast_paths.verdicts["grouped_experts"] == fast_paths.USED) != bool(case.general)
    experts = beneath_adapters(learner.student.model.architecture.layers[-1].experts[0])

    def share(*_):
        stacks = list(experts.parameters())
        shares.append(sum(local(stack).numel() for stack in stacks) / sum(stack.numel() for stack in stacks))

    experts.register_forward_pre_hook(share)
    before, stack = flat_weights(learner), gathered(experts.down_proj.detach()).clone()
    groups = routed_groups() if REPLAY in case.settings else [[scored_sample(1, 0)]] if case.lone else batch()
    for update in range(1, case.updates + 1):
        step = learner.step(update, groups)
    share()
    unmoved = int((gathered(experts.down_proj.detach()) == stack).flatten(1).all(1).sum())
    return Result(flat_weights(learner) - before, step.loss, step.grad_norm, unmoved, shares[-1], max(shares[:-1]))


def resume(path, ranks, output, layouts):
    """Makes each update of AdamW under its own layout, from the checkpoint of the one before."""
    for update, layout in layouts.items():
        settings = [f"output={path.with_name(output)}", f"student.model={path.with_name('gpt_oss')}"]
        config = load_config(path, [*settings, f"training.ranks={ranks.count}", *layout])
        config.output.mkdir(exist_ok=True)
        checkpoints = checkpoints_of(config, learner := make_learner(config, ranks))
        assert checkpoints.restore().update == update - 1
        learner.step(update, batch())
        save_now(checkpoints, History(update=update))
    return learner


if __name__ == "__main__":
    config_path, joined, results = Path(sys.argv[1]), Ranks.join("cpu", patience=240), {}
    for title, (size, others, names) in LAYOUTS[joined.count].items():
        chosen = [f"training.ranks={joined.count}", f"training.expert_ranks={size}", *others]
        results[title] = {name: tuple(train(config_path, joined, CASES[name], *chosen)) for name in names}
    resume(config_path, joined, "resumed", RESUMED[joined.count])
    torch.save(results, config_path.with_name(f"rank-{joined.rank}-of-{joined.count}.pt"))
    joined.leave()
