"""The time and peak memory of each command, on a small input and on one ten times as large.

Where TRL or plain transformers can do the same job, they are measured too, from their command to its end.

Most of a small job's cost is its start, which would hide any growth. So each command also runs on a still smaller
input, and the benchmark fails if a unit of input costs more in the second step than in the first.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import transformers
import typer

import trl_jobs
from command_jobs import Jobs, Sides
from measuring import BUILD, MOPD, measure
from mopd.base import terminal
from mopd.base.run_folder import to_json, write_text
from mopd.cli import app
from mopd.config import TimeoutsConfig
from mopd.launch.local.sharing import shared_nursery
from mopd.runs.hardware import describe_hardware

# A unit of input may cost so many times more in the second step.
TOLERANCE = 1.5
# A difference between two runs that is under this share of the smallest run's figure may be noise.
NOISE = 0.1
HELP = "help"

# How each command is made, the unit of its input, and its small input.
CASES: dict[str, tuple[Callable[[Jobs, int], Sides], str, int]] = {
    "check": (Jobs.check, "rows", 20_000),
    "eval": (Jobs.evaluate, "rows", 100),
    "generate": (Jobs.generate, "rows", 100),
    "merge": (Jobs.merge, "layers", 4),
    "export": (Jobs.export, "layers", 4),
    "report": (Jobs.report, "updates", 2000),
    **{name: (partial(Jobs.run, objective=name), "updates", 5) for name in ("sft", "grpo", "ppo")},
    "mopd.train": (Jobs.distil_in_python, "updates", 5),
}


def growth(sizes: Sequence[int], costs: Sequence[float]) -> float:
    """The cost of a unit of input in the second step, over that in the first. It is at most 1 if the cost is linear."""
    first = max(costs[1] - costs[0], NOISE * costs[0]) / (sizes[1] - sizes[0])
    return (costs[2] - costs[1]) / (sizes[2] - sizes[1]) / first


def examine(name: str, scratch: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    make, unit, small = CASES[name]
    small = max(2, round(small * arguments.scale))
    sizes, ours, theirs = [max(1, small // 10), small, 10 * small], [], []
    for size in sizes:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            sides = make(Jobs(Path(folder), arguments.trl_python, arguments.dtype), size)
            ours.append(asdict(measure(sides.ours, scratch / "ours.out")))
            if sides.theirs and size >= small:
                theirs.append(asdict(measure(sides.theirs, scratch / "theirs.out")))
        print(f"{name} took {ours[-1]['seconds']:.1f} s on {size:,} {unit}.", flush=True)
    grown = {key: growth(sizes, [run[key] for run in ours]) for key in ("seconds", "peak_bytes")}
    flagged = [key for key, ratio in grown.items() if ratio > TOLERANCE]
    return {"unit": unit, "sizes": sizes, "mopd": ours, "other": theirs, "growth": grown, "flagged": flagged}


def time_help(scratch: Path) -> dict[str, float]:
    """The best of three, for `mopd` and for each of its commands."""
    names = ["", *typer.main.get_group(app).commands]
    seconds = {
        f"mopd {name}".strip(): min(
            measure([*MOPD, *name.split(), "--help"], scratch / "out").seconds for _ in range(3)
        )
        for name in names
    }
    print(f"mopd --help took {seconds['mopd']:.2f} s, and the slowest command's took {max(seconds.values()):.2f} s.")
    return seconds


def show(results: dict[str, dict[str, Any]], dtype: str) -> None:
    def pair(runs: Sequence[dict[str, float]], key: str, unit: float, digits: int) -> str:
        return ", ".join(f"{run[key] / unit:.{digits}f}" for run in runs[-2:]) or "-"

    rows = [
        [
            name,
            "{:,}, {:,} {}".format(*found["sizes"][1:], found["unit"]),
            *(pair(found[side], "seconds", 1, 1) for side in ("mopd", "other")),
            *(pair(found[side], "peak_bytes", 1e6, 0) for side in ("mopd", "other")),
        ]
        for name, found in results.items()
    ]
    note = f"The other side is TRL or plain transformers, which train and generate in {dtype}."
    terminal.print_table("Commands", ["command", "input", "seconds", "other's", "MB", "other's"], rows, note)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=[HELP, *CASES], default=[HELP, *CASES])
    parser.add_argument("--scale", type=float, default=1, help="of every input. Larger ones show slighter growth")
    trl_jobs.add_python(parser)
    kind = "the other side's; by default, the one in which this machine multiplies matrices faster"
    parser.add_argument("--dtype", choices=trl_jobs.TYPES, help=kind)
    parser.add_argument("--out", type=Path, default=BUILD / "commands.json")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.dtype = arguments.dtype or trl_jobs.types_by_rate()[0]
    transformers.logging.disable_progress_bar()
    # The nursery serves only the runs that are made off the clock.
    with tempfile.TemporaryDirectory() as folder, shared_nursery(TimeoutsConfig().startup):
        scratch = Path(folder)
        results = {name: examine(name, scratch, arguments) for name in arguments.commands if name != HELP}
        asking = time_help(scratch) if HELP in arguments.commands else {}
    found = {"help_seconds": asking, "commands": results, "other_dtype": arguments.dtype}
    write_text(arguments.out, to_json(found | {"hardware": describe_hardware()}, indent=2))
    show(results, arguments.dtype)
    if flagged := [f"{key} of {name}" for name, result in results.items() for key in result["flagged"]]:
        raise SystemExit(f"These costs grow faster than their input: {', '.join(flagged)}")


if __name__ == "__main__":
    main()
