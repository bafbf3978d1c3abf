"""Turns a run's config into the same work for TRL, runs `trl_side.py` on it, and finds TRL's fastest settings."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from measuring import measure
from mopd.base.order import PromptOrder
from mopd.base.run_folder import find_model, to_json, write_text
from mopd.config import RunConfig
from mopd.config.resolved import ResolvedConfig
from mopd.data import rows_by_domain
from mopd.episodes.replies import reply_sample
from mopd.models import flops
from mopd.models.model import pick_device
from mopd.text.tokenizer import Tokenizer

Job = dict[str, Any]
# `ends` has the time at which each update ended, from the first prompt on, and `tokens` each one's response tokens.
Result = dict[str, Any]

# Of the arithmetic. Either way the trained weights are in float32, as mopd's are.
TYPES = ("bfloat16", "float32")
# The switches of a trainer's config that may make it faster. GRPO's continuous batching is not tried, because on a CPU
# it is many times slower, and fills the memory with its cache.
SWITCHES = {"sft": ["padding_free"]}
# A type in which matrices are multiplied so many times more slowly than in the other is not tried.
EMULATED = 3
# A trial is ended once its process has lasted so many times as long as the best one's, or has all but filled the host.
PATIENCE, LEAST_FREE_BYTES = 1.1, 2**30


def add_python(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment that has TRL")


def add_settings(parser: argparse.ArgumentParser) -> None:
    """The arguments that `Search` reads."""
    types = "by default both, less one that this machine only emulates"
    parser.add_argument("--trl-dtype", nargs="+", choices=TYPES, help=types)
    sizes = "the samples in one of TRL's backward passes. The search starts at the first"
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", default=[4, 1, 2, 8, 16], help=sizes)


def check_teachers(config: RunConfig) -> None:
    if any(t.adapter or not t.model for t in config.teachers.values()) or any(d.hint for d in config.domains.values()):
        raise SystemExit("TRL must be able to load the teachers, so give each a whole `model`, and use no `hint`")


def describe(config: ResolvedConfig, start: str) -> Job:
    """The same rows, limits and schedule, from the model `start`. An update is one backward pass."""
    training, teaching = config.training, config.teaching
    samples = sum(domain.samples_per_update for domain in config.trained_domains.values())
    taught = config.trained_domains if teaching.distils else {}
    return {
        "method": "distillation" if teaching.distils else "grpo" if config.generates else "sft",
        "model": find_model(start),
        "teachers": {name: find_model(str(config.teachers[teaching.routes[name]].model)) for name in taught},
        "rows": _rows(config),
        "samples": samples,
        "group_size": _group_size(config),
        "updates": training.updates,
        "max_tokens": config.longest_reply,
        "learning_rate": training.learning_rate,
        "schedule": training.schedule.type,
        "warmup_updates": training.schedule.warmup_updates,
        "seed": config.seed,
        "settings": {"dtype": "bfloat16" if training.dtype == "bfloat16" else "float32", "micro_batch": samples},
    }


def _group_size(config: RunConfig) -> int:
    """TRL's distillation answers each of its rows once."""
    return 1 if config.teaching.distils else config.objective.needs.group_size


def _rows(config: ResolvedConfig) -> list[dict[str, Any]]:
    """What mopd takes, update after update. SFT's are tokens, and sorted by length, so that TRL pads little."""
    by_update: list[list[dict[str, Any]]] = [[] for _ in range(config.training.updates)]
    tokenizer = Tokenizer(config.student, config.sampling)
    for name, rows in rows_by_domain(config.trained_domains, config.divisions).items():
        order = PromptOrder(config.seed, name, len(rows))
        quota = config.domains[name].samples_per_update // _group_size(config)
        for position, index in enumerate(order.first(config.training.updates * quota)):
            if config.generates:
                row = {"prompt": rows[index].prompt, "teacher_id": name}
            else:
                sample = reply_sample(tokenizer, name, rows[index])
                labels = [-100] * len(sample.prompt) + np.where(sample.mask, sample.response, -100).tolist()
                row = {"input_ids": sample.prompt.followed_by(sample.response).ids.tolist(), "labels": labels}
            by_update[position // quota].append(row)
    return [row for rows in by_update for row in sorted(rows, key=lambda row: len(row.get("input_ids", ())))]


def command(job: Job, folder: Path, python: str) -> list[str | Path]:
    """Writes the job into the folder, and returns the command that does it."""
    write_text(folder / "job.json", to_json(job))
    (folder / "result.json").unlink(missing_ok=True)
    return [python, Path(__file__).with_name("trl_side.py"), folder]


def run(job: Job, folder: Path, python: str, until: Callable[[], bool] = bool) -> Result:
    """The result has no `ends` if TRL was stopped by `until`."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]  # for mopd's graders
    usage = measure(command(job, folder, python), folder / "trl.out", until, PYTHONPATH=os.pathsep.join(paths))
    return result_of(folder) | {"settings": job["settings"], "seconds": usage.seconds, "peak_bytes": usage.peak_bytes}


def result_of(folder: Path) -> Result:
    return dict(json.loads(path.read_bytes())) if (path := folder / "result.json").exists() else {}


def timed(result: Result, warm_up: int) -> tuple[float, int]:
    """The seconds and the response tokens of the updates after the first `warm_up`."""
    return result["ends"][-1] - [0, *result["ends"]][warm_up], sum(result["tokens"][warm_up:])


def fastest(results: Iterable[Result], warm_up: int) -> Result:
    return min(results, key=lambda result: np.divide(*timed(result, warm_up)))


def title(settings: dict[str, Any]) -> str:
    switches = "".join(f" and {name}" for name, value in settings.items() if value is True)
    return f"TRL in {settings['dtype']} with micro-batches of {settings['micro_batch']}{switches}"


def matrix_rate(dtype: str) -> float:
    device, kind = pick_device("auto"), getattr(torch, dtype)
    if device.type == "cuda":
        return flops.peak_rate(device, kind)
    rate = flops.matrix_rate(device, kind, 256)
    return flops.matrix_rate(device, kind, 2048) if rate > 2e10 else rate  # An emulated type would take minutes.


def types_by_rate() -> list[str]:
    """The faster first. A type that this machine only emulates is left out."""
    rates = {dtype: matrix_rate(dtype) for dtype in TYPES}
    fastest_first = sorted(rates, key=rates.__getitem__, reverse=True)
    return [dtype for dtype in fastest_first if EMULATED * rates[dtype] >= max(rates.values())]


class Search:
    """Finds TRL's fastest settings in trials on a job's first `updates`, of which `warm_up` are not timed.

    A trial is ended once it is clearly slower than the best so far.
    """

    def __init__(self, job: Job, folder: Path, python: str, updates: int, warm_up: int) -> None:
        updates = min(updates, job["updates"])
        rows = job["rows"][: len(job["rows"]) * updates // job["updates"]]
        self._job: Job = job | {"updates": updates, "rows": rows}
        self._folder, self._python, self._warm_up = folder, python, warm_up
        self._whole = job["updates"] / updates  # the job's length, in trials
        self._best: Result = {}
        self.trials: list[dict[str, Any]] = []  # `seconds` is None for one that was ended

    def best(self, arguments: argparse.Namespace, deadline: float = math.inf) -> dict[str, Any]:
        """Varies the size for as long as that gains, then the type, then each switch.

        It starts no trial that would leave too little time for the whole job before the `deadline`.
        """
        if not (sizes := [size for size in arguments.trl_micro_batch if self._job["samples"] % size == 0]):
            raise SystemExit(f"no --trl-micro-batch divides an update's {self._job['samples']} samples")
        dtype, *other_types = arguments.trl_dtype or types_by_rate()
        first = {"dtype": dtype, "micro_batch": sizes[0]}
        changes: list[dict[str, Any]] = [{"dtype": other} for other in other_types]
        changes += [{switch: True} for switch in SWITCHES.get(self._job["method"], ())]
        if len(sizes) == 1 and not changes:
            return first

        def gains(change: dict[str, Any]) -> bool:
            has_time = time.monotonic() + (1 + self._whole) * self._best.get("seconds", 0) < deadline
            return has_time and self._wins(self._best.get("settings", first) | change)

        larger, smaller = sorted(n for n in sizes if n > sizes[0]), sorted(n for n in sizes if n < sizes[0])[::-1]
        if not (gains({}) and list(takewhile(gains, ({"micro_batch": size} for size in larger)))):
            list(takewhile(lambda size: gains({"micro_batch": size}) or not self._best, smaller))
        for change in changes:
            gains(change)
        return dict(self._best.get("settings", first))

    def _wins(self, settings: dict[str, Any]) -> bool:
        limit = time.monotonic() + PATIENCE * self._best.get("seconds", math.inf)

        def is_lost() -> bool:
            return time.monotonic() > limit or psutil.virtual_memory().available < LEAST_FREE_BYTES

        try:
            result = run(self._job | {"settings": settings}, self._folder, self._python, is_lost)
        except SystemExit as failure:
            if "OutOfMemoryError" not in str(failure):
                raise
            result = {}
        # Not by the token: the types sample different answers, and a padded batch costs as much as its longest.
        seconds = timed(result, self._warm_up)[0] if "ends" in result else None
        self.trials.append({"settings": settings, "seconds": seconds})
        outcome = f"took {seconds:.1f} s" if seconds else "was too slow, or ran out of memory"
        print(f"A trial of {title(settings)} {outcome}.", flush=True)
        if wins := bool(seconds and (not self._best or seconds < timed(self._best, self._warm_up)[0])):
            self._best = result
        return wins
