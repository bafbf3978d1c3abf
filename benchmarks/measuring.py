"""What the benchmarks share: a command's time and peak memory, and `build/bench.json`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mopd.base.run_folder import to_json, write_text
from mopd.base.system import kill_family
from mopd.config import RunConfig
from mopd.config.config_file import dump_config

BUILD = Path(__file__).parents[1] / "build"
RESULTS = BUILD / "bench.json"
MOPD = [sys.executable, "-m", "mopd"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GB = 1e9


def summed_pss(process: psutil.Process) -> int:
    """Of a process and all its descendants. A page that several share counts once in all."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # of the summed PSS


def measure(command: Sequence[str | Path], output: Path, until: Callable[[], bool] = bool, **environment: str) -> Usage:
    """Runs a command to its end, or kills it once `until` holds. It looks at least every second."""
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Or TRL would report each of its runs to the Hub.
    start, peak = time.monotonic(), 0
    with output.open("wb") as file:
        child = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env={**os.environ, **environment})
    try:
        while child.poll() is None and not until():
            with suppress(psutil.Error):
                peak = max(peak, summed_pss(psutil.Process(child.pid)))
            with suppress(subprocess.TimeoutExpired):
                child.wait(min(1, 0.01 + (time.monotonic() - start) / 20))
        seconds = time.monotonic() - start
        if child.poll():
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output.read_text()[-4000:]}")
    finally:
        if child.poll() is None:
            kill_family(child.pid)
            child.wait()
    return Usage(seconds, peak)


def run_for_peak(command: list[str], output: Path, **environment: str) -> int:
    return measure(command, output, bool, **environment).peak_bytes


def write_config(config: RunConfig, path: Path) -> Path:
    write_text(path, dump_config(config, path.parent))
    return path


def record(figures: dict[str, Any]) -> None:
    """Adds a benchmark's figures to those of the others."""
    others = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    write_text(RESULTS, to_json(others | figures, indent=2))
