"""The bytes that `rollout.weights: delta` publishes, in a real run on SmolLM2-135M in bf16 at a rate of 1e-6."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import MODEL, record, run_for_peak
from mopd.base.errors import parse_event
from mopd.base.run_folder import RunFolder, read_document
from mopd.config.config_file import build_config, dump_config

RUN = {
    "output": "run",
    "strategy": "manual",
    "student": {"model": MODEL.removesuffix("-Instruct"), "tokenizer": MODEL},
    "teachers": {"countdown": {"model": MODEL}},
    "domains": {"countdown": {"train": "puzzles:countdown4-train", "samples_per_update": 2}},
    "sampling": {"max_tokens": 16},
    "rollout": {"weights": "delta", "engine": {"dtype": "bfloat16"}},
    "training": {"updates": 19, "learning_rate": 1e-6, "max_lag": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config = build_config(RUN, parser.parse_args().overrides, "the benchmark", scratch)
        (scratch / "run.yaml").write_text(dump_config(config, scratch))
        run_for_peak([sys.executable, "-m", "mopd", "run", str(scratch / "run.yaml")], scratch / "out")
        folder = RunFolder(config.output)
        events = map(parse_event, (folder.logs / "trainer-0.log").read_text().splitlines())
        sizes = [event["bytes"] for event in events if event.get("event") == "published"]
        totals = read_document(folder.summary)["published"]
    # A version that was written whole because too much had changed counts as a delta.
    whole, deltas = sizes[0], [size for i, size in enumerate(sizes) if i % config.rollout.full_weights_every]
    ratios = {"mean_ratio": whole / fmean(deltas), "worst_ratio": whole / max(deltas)}
    record({"deltas": {**ratios, **totals, "bytes_by_version": sizes}})
    print(
        f"A whole version is {whole / 1e6:.0f} MB and a delta {fmean(deltas) / 1e6:.2f} MB: "
        f"{ratios['mean_ratio']:.0f} times smaller, and at worst {ratios['worst_ratio']:.0f}. With the whole ones, "
        f"{len(sizes)} versions took {totals['bytes'] / 1e6:.0f} MB in place of {totals['full_bytes'] / 1e6:.0f}."
    )


if __name__ == "__main__":
    main()
