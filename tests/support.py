"""Tiny models, data and configs."""

import json
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from mopd.base.run_folder import read_document
from mopd.base.system import free_ports
from mopd.config import ModelConfig, SamplingConfig, TorchEngineConfig
from mopd.config.config_file import build_config
from mopd.engines import Served
from mopd.engines.torch.engine import TorchEngine
from mopd.runs.identity import compare_runs
from mopd.runs.manifest import describe_run
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd.text.tokenizer import Tokenizer

EOS = 1
WORDS = ["<unk>", "<eos>", "<user>", "<assistant>", *map(str, range(96))]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def free_port():
    return next(free_ports())


def write_model(
    folder, seed=0, *, words=WORDS, eos=EOS, template=TEMPLATE, kind="llama", dtype=None, edit=None, **settings
):
    """A random model, sharp enough that a wrong position or mask shows. Its pad token is its stop token."""
    backend = Backend(models.WordLevel({word: i for i, word in enumerate(words) if word}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token=words[eos], pad_token=words[eos], chat_template=template
    ).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
    if kind not in ("gpt2", "bloom", "mamba", "openai-gpt"):
        sizes |= {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"max_position_embeddings": 256}
    ids = {"eos_token_id": eos, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **{**sizes, **ids, **settings})
    )
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def nudged(size, *seeds):
    """An `edit` that adds noise to the weights, once for each seed."""

    def edit(model):
        for seed in seeds:
            torch.manual_seed(seed)
            for parameter in model.parameters():
                parameter += size * torch.randn_like(parameter)

    return edit


def merged_by_peft(module, adapter):
    import peft

    return peft.PeftModel.from_pretrained(module, adapter).merge_and_unload()


def write_adapter(folder, base, seed):
    import peft

    torch.manual_seed(seed)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings).save_pretrained(folder)
    return str(folder)


def fixed_logits(logits, rest=0.0):
    """An `edit` that makes a Llama give these logits, by id, whatever it reads."""

    def edit(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.fill_(1.0)  # So every hidden state is all ones.
        width = model.config.hidden_size
        model.lm_head.weight.fill_(rest / width)
        for token, logit in logits.items():
            model.lm_head.weight[token] = logit / width

    return edit


def load_tokenizer(path, **sampling):
    return Tokenizer(ModelConfig(model=path), SamplingConfig(**sampling))


def load_engine(path, **settings):
    return TorchEngine.create(
        TorchEngineConfig(device="cpu", **settings), Served(ModelConfig(model=path), load_tokenizer(path))
    )


def reference_logprobs(path, prompt, response, vocabulary=None):
    """[T, vocabulary] from transformers alone: one unpadded sequence through the model's own forward."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0]
    return logits[len(prompt) - 1 : -1, :vocabulary].log_softmax(-1).numpy()


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(4, len(WORDS), length).astype(np.int32)


def scored_sample(length, seed, domain="a", reward=0.0, candidates=4):
    """A sample with made-up sampler and teacher scores."""
    rng = np.random.default_rng(seed)

    def scores(*shape):
        return -rng.uniform(3, 6, shape).astype(np.float32)

    return Sample(
        id=str(seed),
        domain=domain,
        prompt=Prompt(ids(2 + seed % 5, seed + 1000)),
        response=ids(length, seed),
        mask=np.ones(length, bool),
        logprobs=scores(length),
        versions=np.zeros(length, np.int32),
        candidates=np.stack([rng.permutation(len(WORDS))[:candidates] for _ in range(length)]).astype(np.int32),
        candidate_logprobs=scores(length, candidates),
        teacher_logprobs=scores(length),
        teacher_candidate_logprobs=scores(length, candidates),
        reward=reward,
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def puzzle_rows(count, seed):
    """Prompts of uneven length. The puzzle has one number, which is the target, so "7" alone is a right answer."""
    rng = random.Random(seed)
    label = {"domain": "countdown", "numbers": [7], "target": 7}
    prompts = (" ".join(str(rng.randrange(96)) for _ in range(rng.randint(1, 12))) for _ in range(count))
    return [{"prompt": prompt, "completion": "7", "label": json.dumps(label)} for prompt in prompts]


def recipe(folder, models):
    """A two-domain distillation, as the tree of a config file."""
    domains = {
        name: {
            "train": write_rows(folder / f"{name}-train.jsonl", puzzle_rows(20, seed)),
            "eval": write_rows(folder / f"{name}-dev.jsonl", puzzle_rows(6, seed + 10)),
            "task": "countdown",
            "teacher": teacher,
            "samples_per_update": quota,
        }
        for seed, (name, teacher, quota) in enumerate([("a", "left", 8), ("b", "right", 4)])
    }
    return {
        "output": str(folder / "run"),
        "strategy": "manual",
        "student": {"model": models["student"]},
        "teachers": {name: {"model": models[name], "engine": {"device": "cpu"}} for name in ("left", "right")},
        "domains": domains,
        "sampling": {"max_tokens": 8},
        "rollout": {"engine": {"device": "cpu"}},
        "training": {"updates": 3, "learning_rate": 1e-2, "device": "cpu"},
    }


def make_config(folder, models, *overrides):
    return build_config(recipe(folder, models), overrides, "test", folder)


def differences(config):
    """How the config's settings, data, models and code differ from those of the run in its output folder."""
    return compare_runs(read_document(config.output / "manifest.json"), describe_run(config))
