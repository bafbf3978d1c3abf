"""Writes the recipe's games, the teacher's lessons and a pruned SmolLM2: python prepare.py FOLDER"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from game import GUESSES, WORDS, Guess

MODEL, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M", 2, 2560
OPENING = "What word?"
GAMES = {"train": 1280, "dev": 128, "test": 320}
LESSONS = 2400
# SmolLM2-135M has no chat template. With this one, a guess is a word and a stop token.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ' ' + message.content }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def write_rows(folder: Path) -> None:
    """Each set of games has every secret equally often."""
    files = {
        name: [{"prompt": OPENING, "secret": WORDS[i % len(WORDS)]} for i in range(size)]
        for name, size in GAMES.items()
    }
    draw = random.Random(0)
    files["lessons"] = [lesson(draw) for _ in range(LESSONS)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def lesson(draw: random.Random) -> dict[str, Any]:
    """A game whose opening has the hint. Only its last guess, which is right, is trained on.

    The wrong guesses before it prepare the teacher to advise a student at any turn.
    """
    secret, *wrong = draw.sample(WORDS, 1 + draw.randrange(GUESSES))
    game = Guess({"secret": secret})
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"{OPENING} {secret}"}]
    for guess in wrong:
        messages.append({"role": "assistant", "content": guess, "weight": 0})
        messages.append({"role": "user", "content": game.respond(guess).message})
    return {"messages": [*messages, {"role": "assistant", "content": secret}]}


def write_model(folder: Path) -> None:
    """Keeps the first layers, and the first tokens, which are the bytes and BPE's commonest merges."""
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    whole = AutoTokenizer.from_pretrained(MODEL)
    described = json.loads(whole.backend_tokenizer.to_str())
    bpe = described["model"]
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < TOKENS}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    backend = Tokenizer.from_str(json.dumps(described))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT_TEMPLATE, eos_token=whole.eos_token
    )
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS)
    model.resize_token_embeddings(TOKENS)
    model.save_pretrained(folder)


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]) / "data")
    write_model(Path(sys.argv[1]) / "pruned")
