"""Peak memory as the images of a data set grow in number: python benchmarks/images.py

A process does what a run does with every row: it plans, checks and decodes, and sends each by reference.
"""

import argparse
import io
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image

from mopd.data.images import data_url

FORMS = ["paths", "data-urls", "parquet"]
GROUP_ROWS = 100  # as `datasets` writes images
# Run in a new process, which then reports its own peak: `getrusage` would count this one's too.
MEASURED = """
import re, sys
from pathlib import Path
from mopd.config.config_file import build_config
from mopd.prepare.checks.data import survey_data
from mopd.runs.dividing import divide_rows

domain = {"train": sys.argv[1], "holdout": 20}
tree = {"output": "run", "student": {"model": "m"}, "objective": {"type": "sft"}, "domains": {"a": domain}}
config, rows, *_ = divide_rows(build_config(tree, [], "the benchmark", Path(sys.argv[1]).parent))
survey_data(rows, config.phase, config.episode_rules)
for row in rows["a", "train"]:
    row.to_json()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def photographs(count: int, side: int) -> Iterator[bytes]:
    """Coarse noise, of which no two files share any bytes."""
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST).save(file := io.BytesIO(), "JPEG")
        yield file.getvalue()


def write(folder: Path, form: str, files: list[Path]) -> Path:
    row = {"prompt": "What is this?", "completion": "Noise."}
    if form == "parquet":
        schema = pyarrow.Table.from_pylist([row | {"image": {"bytes": b"", "path": ""}}]).schema
        with pyarrow.parquet.ParquetWriter(path := folder / "rows.parquet", schema) as writer:
            for start in range(0, len(files), GROUP_ROWS):
                cells = ({"bytes": file.read_bytes(), "path": file.name} for file in files[start : start + GROUP_ROWS])
                writer.write_table(pyarrow.Table.from_pylist([row | {"image": cell} for cell in cells], schema))
        return path
    with (path := folder / "rows.jsonl").open("w") as lines:
        for file in files:
            print(
                json.dumps(row | {"image": file.name if form == "paths" else data_url(file.read_bytes())}), file=lines
            )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=FORMS)
    parser.add_argument("--images", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--side", type=int, default=512, help="in pixels")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.jpg") for number in range(max(args.images))]
        for file, data in zip(files, photographs(len(files), args.side), strict=True):
            file.write_bytes(data)
        for form, count in ((form, count) for form in args.forms for count in args.images):
            command = [sys.executable, "-c", MEASURED, str(write(Path(folder), form, files[:count]))]
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1]) / 1024
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            size = sum(file.stat().st_size for file in files[:count]) / 2**20
            print(f"{form}, {count:,} images, {size:.0f} MiB: peak {peak:.0f} MiB, {seconds:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
