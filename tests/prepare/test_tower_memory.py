"""The memory plan's term for images."""

import pytest
import torch

from mopd.config import ModelConfig
from mopd.data.images import Image
from mopd.models.shape import outline
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.needs import Needs
from mopd.prepare.memory.tower_memory import Tower
from mopd.prepare.topology import Topology
from support import make_config
from vision_models import FAMILIES, IMAGE, Plain, write_picture, write_seeing


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5", "gemma3", "llava"])
def test_the_estimate_is_near_what_autograd_keeps_of_a_trained_tower(tmp_path, kind, monkeypatch):
    tower = FAMILIES[kind]["config"][2]  # As in a real one, its layers must outweigh its two ends.
    monkeypatch.setitem(tower, "depth" if "depth" in tower else "num_hidden_layers", 12)
    monkeypatch.setitem(tower, "intermediate_size", 4 * tower["hidden_size"])
    source = ModelConfig(model=write_seeing(tmp_path / "model", kind))
    image, plain, kept = Image.of(write_picture(tmp_path / "a.png", 0, (64, 48))), Plain(source.model), {}
    inputs = plain.inputs([{"role": "user", "content": "<image>", "images": [image]}])
    weights = {parameter.data_ptr() for parameter in plain.model.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage
        return tensor

    pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        plain.model.model.get_image_features(**pixels)
    estimate = 4 * Tower.of(source, outline(source), image).kept * int((inputs["input_ids"] == IMAGE).sum())
    print(kind, ratio := estimate / sum(storage.nbytes() for storage in kept.values()))
    assert 0.7 < ratio < 1.4


def test_each_role_that_sees_images_needs_more_for_a_larger_one_and_the_trainer_for_its_tower(tmp_path, models):
    path = write_seeing(tmp_path / "model", "qwen3_5")
    small, large = (Image.of(write_picture(tmp_path / f"{side}.png", 0, (side, side))) for side in (16, 32))

    def needs(image, *overrides):
        on_gpus = [f"{role}.engine.device=auto" for role in ("rollout", "teachers.left", "teachers.right")]
        config = make_config(tmp_path, models | {"student": path, "left": path}, *on_gpus, *overrides)
        topology, found = Topology.of(config), Needs(Demand.of(config, 64, image))
        return {role.key: found.of(topology, role).tensors for role in topology.roles}

    none, less, more = needs(None), needs(small), needs(large)
    assert {key for key in none if none[key] < less[key] < more[key]} == {"training", "rollout", "teachers.left"}
    assert needs(large, "training.train_tower=true")["training"] > more["training"] + 2**20
