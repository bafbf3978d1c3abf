"""Writes the third domain's rows into a folder. The task is to say three numbers backwards, in the demo's words."""

import itertools
import json
import random
import sys
from pathlib import Path

HELD_OUT = 500  # Rows in each of dev and test.


def write(out: Path) -> None:
    triples = list(itertools.product(range(1, 21), repeat=3))
    random.Random(0).shuffle(triples)
    rows = [json.dumps({"prompt": f"from {a} {b} {c}", "completion": f"{c} {b} {a}"}) + "\n" for a, b, c in triples]
    parts = {"dev": rows[:HELD_OUT], "test": rows[HELD_OUT : 2 * HELD_OUT], "train": rows[2 * HELD_OUT :]}
    out.mkdir(parents=True, exist_ok=True)
    for split, part in parts.items():
        (out / f"reverse-{split}.jsonl").write_text("".join(part))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
