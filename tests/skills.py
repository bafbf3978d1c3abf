"""Tiny models that always give one answer, and configs that leave everything else to mopd."""

import yaml

from launching import read_json
from support import WORDS, fixed_logits, write_model, write_rows


def answering(folder, word, sureness=12, **settings):
    """A model that says this word whatever it reads."""
    return write_model(folder, edit=fixed_logits({WORDS.index(word): sureness}), **settings)


def questions(count, start=0, label="7", **more):
    """Rows whose prompts all differ."""
    return [{"prompt": f"{n // 96} {n % 96}", "label": label, **more} for n in range(start, start + count)]


def write_run(folder, student, rows, name="run", domain=None, **sections):
    """Returns the config's path. Its answers have one token, unless `sections` has another `sampling`."""
    own = {"train": write_rows(folder / f"{name}.jsonl", rows), "task": "exact", "samples_per_update": 32}
    tree = {"output": name, "student": {"model": student}, "domains": {"a": own | (domain or {})}}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(tree | {"sampling": {"max_tokens": 1}} | sections))
    return path


def summary_of(config):
    return read_json(config.with_suffix("") / "summary.json")
