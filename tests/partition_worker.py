"""Saves what one SGD step changes, for each objective, architecture and micro-batch size. Runs under torchrun."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from architectures import PRODUCTION
from mopd.config import TrainingConfig
from mopd.config.config_file import load_config
from mopd.models.kernels import linear
from mopd.models.model import CHUNK_LOGITS
from mopd.samples.encoding import pack_group, unpack_group
from mopd_trainer.learning import sharding
from mopd_trainer.learning.mesh import Mesh
from mopd_trainer.ranks import Ranks
from offload_worker import check_offload
from rig import flat_weights, make_learner
from support import WORDS, scored_sample

OBJECTIVES = {
    "candidate": "{type: candidate, domain_weights: gap}",
    "reference_kl": "{type: reference_kl, domain_weights: static}",
    "advantage": "{type: advantage}",
    "topk_kl": "{type: topk_kl, group_size: 2, task_reward_weight: 0.5}",
    "grpo": "{type: grpo, group_size: 2}",
    "ppo": "{type: ppo, max_grad_norm: 0.1}",  # two epochs of two minibatches
    "sft": "{type: sft}",
}
BUDGETS = (1, 45, 4096)  # four micro-batches, two, and one


def batch():
    """Replies of 1, 2, 30 and 31 tokens."""
    return [
        [scored_sample(1, 0, "a", reward=1.0), scored_sample(30, 1, "a")],
        [scored_sample(2, 2, "b"), scored_sample(31, 3, "b", reward=1.0)],
    ]


def step(path, ranks, objective, budget, groups, *overrides):
    sgd = ["training.optimizer=sgd", "training.learning_rate=1", "training.max_grad_norm=null"]
    config = load_config(path, [*sgd, *overrides, f"objective={objective}", f"training.micro_batch_tokens={budget}"])
    learner = make_learner(config, ranks)
    before, result = flat_weights(learner), learner.step(1, groups)
    return flat_weights(learner) - before, result.loss


def step_in_many_chunks(path, ranks):
    """The head's change, from 600 like gradients on each of two ranks. A sum in bf16 stops growing after 256."""
    samples = [scored_sample(200, seed) for seed in range(6)]
    for sample in samples:
        sample.response[:] = 9
    with patch.dict(CHUNK_LOGITS, {"cpu": 1} if ranks.count > 1 else {}):
        change, loss = step(path, ranks, "{type: sft}", 4096, [samples], "training.dtype=bfloat16")
    return change[-32 * len(WORDS) :], loss


class Experts(torch.nn.Module):
    """A layer in which each row goes to one expert, so that the others may have no gradient at all."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleDict({str(expert): torch.nn.Linear(4, 4) for expert in range(3)})

    def forward(self, states, expert):
        return self.experts[str(expert)](states).tanh()


def step_with_idle_experts(ranks):
    """Expert 0 has the first row and expert 1 the second, so on two ranks each is idle on one. Expert 2 has none."""

    def build():
        torch.manual_seed(0)
        return torch.nn.ModuleDict({"layers": torch.nn.ModuleList([Experts(), Experts()]), "outer": Experts()})

    def loss(row):
        states = torch.arange(4.0) - row
        for layer in [*model["layers"], model["outer"]]:
            states = layer(states, row)
        return states.sum()

    root = sharding.Root(model := build())
    if ranks.count > 1:
        sharding.shard(
            root, build().get_parameter if ranks.leads else None, Mesh(ranks, TrainingConfig()), torch.float32
        )
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for row in range(ranks.rank, 2, ranks.count):
        root(partial(loss, row)).backward()
    return torch.cat([sharding.gathered(parameter.grad).flatten() for parameter in model.parameters()]), 0.0


def steps_as_if_wide(path, ranks):
    """Through the paths that a CPU takes for a wide model."""
    ways = {"wide": [], "bf16 and wide": ["training.dtype=bfloat16"]}
    with patch.object(linear, "SMALLEST_WEIGHT", 1):
        return {(name, 4096): step(path, ranks, "{type: sft}", 4096, batch(), *way) for name, way in ways.items()}


def variants(folder):
    full = {kind: [f"student.model={folder / kind}"] for kind in PRODUCTION}
    return full | {f"{kind} with LoRA": [*full[kind], "student.lora.rank=4"] for kind in ("qwen3", "qwen3_5_moe")}


def all_steps(path, ranks):
    steps = {(name, b): step(path, ranks, text, b, batch()) for name, text in OBJECTIVES.items() for b in BUDGETS}
    for name, overrides in variants(path.parent).items():
        steps[name, 4096] = step(path, ranks, "{type: advantage}", 4096, batch(), *overrides)
        # Packed or padded together, and then each sample alone, with its activations recomputed.
        alone = [*overrides, "training.activation_checkpointing=true", "training.pack=false"]
        steps[name, 1] = step(path, ranks, "{type: advantage}", 1, batch(), *alone)
    for name, overrides in {"bf16": [], "bf16 with LoRA": ["student.lora.rank=4"]}.items():
        steps[name, 4096] = step(path, ranks, "{type: sft}", 4096, batch(), "training.dtype=bfloat16", *overrides)
    steps |= steps_as_if_wide(path, ranks)
    steps["bf16 in chunks", 4096] = step_in_many_chunks(path, ranks)
    steps["ppo with LoRA", 4096] = step(path, ranks, OBJECTIVES["ppo"], 4096, batch(), "student.lora.rank=4")
    for name in ("candidate", "ppo"):  # Each rank reads its samples from files.
        folder = path.parent / f"payloads-{ranks.count}-{ranks.rank}"
        stored = [unpack_group(pack_group(group, folder, str(i)), folder) for i, group in enumerate(batch())]
        steps[name, "stored"] = step(path, ranks, OBJECTIVES[name], 45, stored)
    steps["idle experts", 4096] = step_with_idle_experts(ranks)
    # With one sample, a second rank has nothing to do.
    return {**steps, ("lone", 4096): step(path, ranks, "{type: sft}", 4096, [[scored_sample(5, 0)]])}


if __name__ == "__main__":
    config_path, joined = Path(sys.argv[1]), Ranks.join("cpu", patience=120)
    torch.save(all_steps(config_path, joined), config_path.with_name(f"rank-{joined.rank}.pt"))
    check_offload(config_path, joined)
    joined.leave()
