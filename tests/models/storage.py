"""The forms in which a model's weights may be stored. Each function rewrites a model's folder."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

BLOCK = 16


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def change_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def put_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def plain(folder):
    pass


def half(folder):
    put_tensors(folder, {name: tensor.bfloat16() for name, tensor in take_tensors(folder).items()})


def pickled(folder):
    torch.save(take_tensors(folder), folder / "pytorch_model.bin")


def sharded(folder):
    model = load(folder).apply(lambda part: [setattr(p, "data", p.data.clone()) for p in part.parameters(False)])
    take_tensors(folder)
    model.save_pretrained(folder, max_shard_size="20KB")


def as_in_memory(folder):
    """Experts are then stacked, where the Hub has a tensor for each."""
    tensors = {name: parameter.detach().clone() for name, parameter in load(folder).named_parameters()}
    take_tensors(folder)
    put_tensors(folder, tensors)


def without_prefix(folder):
    put_tensors(folder, {name.removeprefix("model."): tensor for name, tensor in take_tensors(folder).items()})


def block_fp8(folder):
    """As DeepSeek-V3 and Qwen3's FP8 models are stored."""
    tensors = take_tensors(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    put_tensors(folder, tensors)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    change_config(folder, quantization_config=method)


FORMS = [plain, half, pickled, sharded, as_in_memory, without_prefix, block_fp8]
