"""Runs under either version of transformers, and imports nothing of mopd's: `other_side.py RESULT FOLDER`."""

import sys

import torch
import transformers

TEXT = "In 1905,  Émile's café sold 12,345 croissants.\n\n\tNobody counted <|im_end|> them again. " * 8
MESSAGES = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "That is many."}]


@torch.no_grad()
def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(MESSAGES, return_dict=True)["input_ids"]
    logprobs = model(input_ids=torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return {
        "ids": ids,
        "plain ids": tokenizer(TEXT)["input_ids"],
        "stops": model.generation_config.eos_token_id,
        "scores": logprobs.gather(1, torch.tensor(ids[1:])[:, None]),
    }


if __name__ == "__main__":
    torch.save((transformers.__version__, read(sys.argv[2])), sys.argv[1])
