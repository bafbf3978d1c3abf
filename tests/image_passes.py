"""Conversations with images, and one SGD step on them. Under torchrun, it saves each layout's step."""

import sys
import threading
from pathlib import Path

import pytest
import torch

from mopd.config.config_file import build_config
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.data.images import Image, images_of
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd_trainer.learning.building import build_learner
from mopd_trainer.learning.sharding import gathered
from mopd_trainer.ranks import Ranks
from support import load_tokenizer, write_rows
from vision_models import SEEING, TESTED, write_picture, write_seeing

TOWER, ALONE = "training.train_tower=true", "training.micro_batch_tokens=1"
UNUSUAL = ["qwen3_5", "gemma3", "qwen3_vl"]  # in their positions, their attention, and what their layers take
SPLIT = ["training.sequence_ranks=2", "training.activation_checkpointing=true"]
# What is compared on two ranks and on one: the families, the settings of both, those of the two, and the conversations.
STEPS = {
    "one rank has only text": ([*SEEING, "qwen3_vl"], [TOWER], [], slice(-2, None)),
    "bf16": (["smolvlm"], [TOWER, "training.dtype=bfloat16"], [], slice(-2, None)),
    "frozen": (["smolvlm"], [], [ALONE], slice(None)),
    "split": ([*UNUSUAL, "llava"], [TOWER], SPLIT, slice(None)),
    "adapter": (["llava"], ["student.lora.rank=4"], [], slice(-2, None)),
}


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A folder with a model of each family, under its name."""
    folder = tmp_path_factory.mktemp("seeing")
    for kind in TESTED:
        write_rows(Path(write_seeing(folder / kind, kind), "rows.jsonl"), [{"prompt": "Hi", "completion": "Hello"}])
    return folder


@pytest.fixture(scope="session")
def pictured(seeing):
    return conversations(seeing / "pictures")


def conversations(folder):
    """The first two differ only in their pictures, the third has the first's, and the last has none."""
    folder.mkdir(exist_ok=True)
    wide, other = (Image.of(write_picture(folder / f"{seed}.png", seed)) for seed in (0, 1))
    turned = Image.of(write_picture(folder / "turned.jpg", 2, (40, 16), turned=True))
    clear = Image.of(write_picture(folder / "clear.png", 3, (20, 20), "RGBA"))

    def turn(question, answer, *images):
        asked = {"role": "user", "content": question} | ({"images": list(images)} if images else {})
        return [asked, {"role": "assistant", "content": answer}]

    return [
        turn("<image>What is it?", "A cat.", wide),
        turn("<image>What is it?", "A cat.", other),
        turn("<image>What is in it?", "Noise", wide),
        turn("Is <image> like\n<image>", "No", turned, clear),
        turn("Hi", "Hello") + turn("And <image>?", "Yes", turned) + turn("<image>", "Too", other),
        turn("Say something long with no picture at all.", "Here it is: at some length."),
    ]


def samples_of(model, chats):
    tokenizer, samples = load_tokenizer(str(model)), []
    for number, chat in enumerate(chats):
        ids, mask = tokenizer.encode_conversation(chat)
        start = int(mask.argmax())
        samples.append(Sample(str(number), "a", Prompt(ids[:start], images=images_of(chat)), ids[start:], mask[start:]))
    return samples


def learner_of(config, ranks=None):
    ranks = ranks or Ranks(torch.device("cpu"))
    return build_learner(resolve(config, Plan(images={"domains.a.train": "0"})), ranks, threading.Event())


def step(model, samples, *overrides, ranks=None):
    """The change of each weight under SGD at a rate of 1, and the loss."""
    tree = {
        "output": "run",
        "student": {"model": str(model)},
        "objective": {"type": "sft"},
        "domains": {"a": {"train": "rows.jsonl"}},
        "training": {"optimizer": "sgd", "learning_rate": 1, "max_grad_norm": None, "device": "cpu"},
    }
    learner = learner_of(build_config(tree, overrides, "test", Path(model)), ranks)
    assert learner.student.model.packs == ("training.pack=false" not in overrides)

    def weights():
        return {name: gathered(p.detach()).clone() for name, p in learner.student.module.named_parameters()}

    before, result = weights(), learner.step(1, [[sample] for sample in samples])
    return {name: after - before[name] for name, after in weights().items()}, result.loss


def all_steps(folder, ranks):
    chats, found = conversations(folder / f"pictures-{ranks.count}-{ranks.rank}"), {}
    for name, (kinds, settings, layout, chosen) in STEPS.items():
        layout = ["training.ranks=2", *layout] if ranks.count > 1 else []
        for kind in kinds:
            samples = samples_of(folder / kind, chats[chosen])
            found[kind, name] = step(folder / kind, samples, *settings, *layout, ranks=ranks)
    return found


if __name__ == "__main__":
    home, joined = Path(sys.argv[1]), Ranks.join("cpu", patience=120)
    torch.save(all_steps(home, joined), home / f"rank-{joined.rank}.pt")
    joined.leave()
