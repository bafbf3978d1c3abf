"""Models with random weights, for tests of a machine that need no download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

STOP = 1
# A mixture of experts with linear attention, as the reference campaign's student is, and small sizes for those parts.
HYBRID = "qwen3_5_moe_text"
HYBRID_SIZES: dict[str, Any] = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID_SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID_SIZES |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 64}
HYBRID_SIZES |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def write_model(folder: Path, kind: str, sizes: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Path:
    """Its weights have bf16's values, as most published ones do, so that `dtype: auto` treats it as it does those."""
    config = write_outline(folder, kind, sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    model.save_pretrained(folder)
    return folder


def write_outline(folder: Path, kind: str, sizes: Mapping[str, Any]) -> Any:
    """Writes a model's config, and a tokenizer with a word for each id: the number itself, from 2 up."""
    words = ["<unk>", "<stop>", *map(str, range(2, sizes["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": words[0], "eos_token": words[STOP], "pad_token": words[STOP]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, **sizes, eos_token_id=STOP, bos_token_id=None, pad_token_id=None)
    config.save_pretrained(folder)
    return config
