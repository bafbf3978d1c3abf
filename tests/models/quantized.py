"""Plain transformers with bitsandbytes, as the oracle for `quantize`."""

import numpy as np
import torch
import transformers

from mopd.config import ModelConfig, TorchEngineConfig
from mopd.engines import Query, Served
from mopd.engines.torch.engine import TorchEngine
from support import load_tokenizer

KINDS = ["nf4", "int8"]


def by_transformers(path, kind, dtype=torch.float32, auto=transformers.AutoModelForCausalLM):
    """In training mode, bitsandbytes' layers on a CPU leave their inputs unrounded. Nothing else is in that mode."""
    options = {"load_in_8bit": True} if kind == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    settings = transformers.BitsAndBytesConfig(**options, bnb_4bit_compute_dtype=dtype)
    model = auto.from_pretrained(path, dtype=dtype, quantization_config=settings, device_map="cpu")
    for part in library_layers(model).values():
        part.train()
    return model


def library_layers(model):
    return {name: part for name, part in model.named_modules() if type(part).__name__ in ("Linear4bit", "Linear8bitLt")}


@torch.no_grad()
def logprobs(model, prompt, response):
    logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0]
    return logits[len(prompt) - 1 : -1].float().log_softmax(-1).numpy()


def chosen(model, query):
    return logprobs(model, query.prompt.ids, query.response)[np.arange(len(query.response)), query.response]


def teacher_engine(path, kind, adapters=None, **settings):
    served = Served(ModelConfig(model=path, quantize=kind), load_tokenizer(path), adapters=adapters or {}, frozen=True)
    return TorchEngine.create(TorchEngineConfig(device="cpu", **settings), served)


def query(prompt, response, adapter=""):
    return Query(prompt, response, np.zeros((len(response), 0), np.int32), adapter=adapter)
