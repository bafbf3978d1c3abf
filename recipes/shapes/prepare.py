"""Draws the recipe's pictures, and writes their rows: python prepare.py FOLDER"""

import json
import math
import random
import sys
from itertools import combinations
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256  # pixels
# Each is a multiple of the number of answers, so every set has each answer equally often.
SIZES = {"train": 200, "dev": 40, "test": 160}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
PLACES = {"Top": (128, 48), "Bottom": (128, 208), "Left": (48, 128), "Right": (208, 128), "Middle": (128, 128)}


def discs(answer: str, canvas: ImageDraw.ImageDraw, draw: random.Random) -> None:
    """So many discs, none of which touches another."""
    while True:
        found = [((draw.uniform(36, 220), draw.uniform(36, 220)), draw.uniform(22, 34)) for _ in range(COUNTS[answer])]
        if all(math.dist(a, b) > r + s + 8 for (a, r), (b, s) in combinations(found, 2)):
            break
    for centre, radius in found:
        canvas.circle(centre, radius, draw.choice(COLOURS))


def shape(answer: str, canvas: ImageDraw.ImageDraw, draw: random.Random) -> None:
    """A black triangle, square or hexagon, at any angle, somewhere near that place."""
    x, y = (centre + draw.uniform(-16, 16) for centre in PLACES[answer])
    corners, angle = draw.choice([3, 4, 6]), draw.randrange(360)
    canvas.regular_polygon((x, y, draw.uniform(18, 30)), corners, angle, "black")


DOMAINS = {
    "counting": ("How many circles?", COUNTS, discs),
    "position": ("Top, bottom, left, right or middle?", PLACES, shape),
}


def write_domain(folder: Path, name: str) -> None:
    (question, answers, paint), draw = DOMAINS[name], random.Random(name)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    files = {}
    for split, size in SIZES.items():
        files[split] = []
        for index, answer in enumerate(list(answers) * (size // len(answers))):
            picture = Image.new("RGB", (SIDE, SIDE), "white")
            paint(answer, ImageDraw.Draw(picture), draw)
            picture.save(folder / (path := f"pictures/{split}-{index}.png"))
            files[split].append({"image": path, "prompt": question, "completion": answer})
    # The control: the test rows, with their pictures dealt out at random.
    paths = draw.sample([row["image"] for row in files["test"]], len(files["test"]))
    files["shuffled"] = [row | {"image": path} for row, path in zip(files["test"], paths, strict=True)]
    for split, rows in files.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    for domain in DOMAINS:
        write_domain(Path(sys.argv[1]) / "data" / domain, domain)
