"""`mopd doctor`: a report on this machine, in plain text that can be pasted into a bug report."""

import platform
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch

from mopd.base.errors import InputError
from mopd.base.system import kill_family
from mopd.config import EngineConfig, ModelConfig, RolloutConfig, RunConfig, TrainingConfig
from mopd.models import fast_paths, flops
from mopd.models.devices import driver_cuda, quick, why_no_cuda
from mopd.models.model import pick_device
from mopd.models.precision import cpu_multiplies_bf16
from mopd.runs.hardware import describe_hardware

PACKAGES = (
    "mopd",
    "torch",
    "transformers",
    "peft",
    "grpcio",
    "triton",
    "sglang",
    "flash-linear-attention",
    "causal-conv1d",
)
GIB = 2**30


class Line(NamedTuple):
    subject: str
    text: str
    failed: bool = False


def examine(config: RunConfig | None, seconds: float, only_quick: bool = False) -> Iterator[Line]:
    """The trials that are still running after `seconds` are ended, and fail."""
    deadline = time.monotonic() + seconds
    yield from _software()
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not devices:
        yield Line("GPU", f"none: {why_no_cuda()}")
    training, rollout = (config.training, config.rollout) if config else (TrainingConfig(), RolloutConfig())
    try:
        device = pick_device(training.device)
        for each in devices or [device]:
            quick(each)
            yield Line(str(each), f"{_describe(each)}; it computes correctly")
    except InputError as error:
        yield Line("device", str(error), failed=True)
        return
    if not only_quick:
        yield from _rates(device)
        ranks = len(devices) if device.type == "cuda" else 2
        yield from _trials(config.student if config else None, training, rollout.engine, ranks, deadline)


def _software() -> Iterator[Line]:
    hardware = describe_hardware()
    yield Line("system", f"{hardware['platform']}, Python {platform.python_version()}")
    yield Line("host", f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['memory_bytes'] / GIB:.0f} GiB")
    for name in PACKAGES:
        yield Line(name, torch.__version__ if name == "torch" else _version(name))
    if torch.version.cuda:
        driver = "{}.{}".format(*found) if (found := driver_cuda()) else "missing"
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        yield Line("CUDA", f"{torch.version.cuda} in torch, {driver} in the driver; NCCL {nccl}")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {gpu.total_memory / GIB:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"


def _rates(device: torch.device) -> Iterator[Line]:
    on_gpu = device.type == "cuda"
    types = ["bfloat16"] if on_gpu else ["float32", "bfloat16"] if cpu_multiplies_bf16() else ["float32"]
    for name in types:
        rate = flops.matrix_rate(device, getattr(torch, name), 8192 if on_gpu else 1024)
        yield Line("matrix product", f"{rate / 1e9:,.0f} GFLOP/s in {name}")
    source, target = torch.ones(2, 2**28 if on_gpu else 2**25, device=device)
    rate = 2 * source.nbytes / flops.best_seconds(lambda: target.copy_(source))
    yield Line("memory", f"{rate / 1e9:,.1f} GB/s read and written in a copy")


def _trials(
    student: ModelConfig | None, training: TrainingConfig, engine: EngineConfig, ranks: int, deadline: float
) -> Iterator[Line]:
    from mopd.launch.doctor.trials import start_trials  # The quick part does without transformers.

    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(prefix="mopd-doctor-") as scratch:
        trials = start_trials(Path(scratch), student, training, engine, ranks)
        try:
            results = {name: trial.finish(deadline) for name, trial in trials.items()}
        finally:
            for trial in trials.values():
                if trial.process.poll() is None:
                    kill_family(trial.process.pid)
    done = {"engine": "it starts", "trainer": f"it makes an update on {ranks} rank{'s' * (ranks > 1)}"}
    for name, (found, cause) in results.items():
        yield Line(name, cause or done[name], failed=bool(cause))
        if rate := found.get("all_reduce_bytes_per_second"):
            yield Line("  all-reduce", f"the sum is right, at {rate / 1e9:,.2f} GB/s")
        for path, verdict in found.get("fast_paths", {}).items():
            used = verdict == fast_paths.USED
            yield Line(f"  {path}", "agrees with the general path" if used else f"not used: {verdict}")
