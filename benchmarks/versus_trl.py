"""mopd and TRL in turns, on the same rows with the same limits: distillation, SFT or GRPO.

TRL gets the type and the micro-batch size that are fastest in short trials. `make bench` runs the CPU's workload, where
mopd has its default settings, and `make bench-gpu` the GPU's.
"""

import argparse
import json
import math
import os
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import trl_jobs
import workloads
from measuring import GB, MOPD, measure, record, write_config
from mopd import hub
from mopd.base.errors import parse_event
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import RunConfig
from mopd.config.config_file import build_config
from mopd.models import flops
from mopd.models.architecture import Architecture
from mopd.models.model import pick_device
from mopd.models.precision import pick_dtype
from mopd.runs.hardware import describe_hardware
from mopd.runs.plan import plan_run
from mopd.text.tokenizer import Tokenizer
from trl_jobs import Job, Result

# A method's arithmetic, in plain forward passes: one to generate, one to score and three to train.
PASSES = {"distillation": 5, "grpo": 4, "sft": 3}


def run_mopd(config: RunConfig, scratch: Path) -> Result:
    """The clock starts when the replica has version 0 and may lease its first prompt, or SFT's trainer is ready."""
    usage = measure([*MOPD, "run", write_config(config, scratch / "run.yaml")], scratch / "mopd.out")
    folder = RunFolder(config.output)

    def times(log: str, event: str, **fields: object) -> list[datetime]:
        events = map(parse_event, (folder.logs / log).read_text().splitlines())
        wanted = (fields | {"event": event}).items()
        return [datetime.fromisoformat(line["time"]) for line in events if wanted <= line.items()]

    starts = (
        times("rollout-0.log", "weights_loaded", version=0) if config.generates else times("trainer-0.log", "ready")
    )
    start = starts[0]
    rows = list(map(json.loads, folder.metrics.read_text().splitlines()))
    assert len(rows) == config.training.updates and not any(row["skipped"] for row in rows)
    return {
        "ends": [(end - start).total_seconds() for end in times("trainer-0.log", "update")],
        "tokens": [sum(row["tokens"].values()) for row in rows],
        "peak_bytes": usage.peak_bytes,
        "trainer_flops": [row["flops"] for row in rows],
        "trainer_seconds": [row["seconds_by_phase"] for row in rows],
        "stage_seconds": [row["stage_seconds"] for row in rows],
        "fast_paths": read_document(folder.manifest)["fast_paths"],
    }


def check_same_work(config: RunConfig, warm_up: int) -> None:
    if config.sampling.temperature != 1 or config.student.lora:
        raise SystemExit("TRL's side trains all weights at temperature 1, so mopd's must too")
    if any(teacher.model != config.student.model for teacher in config.teachers.values()):
        raise SystemExit("the arithmetic limit takes each teacher to be the student, so set teachers.NAME.model to it")
    if warm_up and config.generates and config.training.max_lag:
        raise SystemExit("mopd would generate timed samples during the --warm-up, so set training.max_lag=0")


def figures(config: RunConfig, job: Job, run: Result, warm_up: int, rate: float) -> Result:
    """`rate` is the device's in the type that the run used."""
    seconds, tokens = trl_jobs.timed(run, warm_up)
    tokenizer, rows = Tokenizer(config.student, config.sampling), job["rows"]
    timed = rows[len(rows) * warm_up // config.training.updates :]
    if config.generates:
        read = tokens + job["group_size"] * sum(len(tokenizer.encode_prompt(row["prompt"])) for row in timed)
    else:
        read = sum(len(row["input_ids"]) for row in timed)
    costs = flops.Costs.of(Architecture(hub.skeleton(config.student, torch.float32)))
    arithmetic = PASSES[job["method"]] * (costs.token * read + costs.logits * tokens)
    found = {
        "tokens_per_second": tokens / seconds,
        "seconds_per_update": seconds / (config.training.updates - warm_up),
        "share_of_arithmetic_limit": arithmetic / rate / seconds,
    }
    if "trainer_flops" in run:
        training = fmean(phases["train"] for phases in run["trainer_seconds"][warm_up:])
        found["trainer_mfu"] = fmean(run["trainer_flops"][warm_up:]) / training / rate
    return found | run


def show(name: str, result: Result) -> None:
    mfu = f", trainer MFU {result['trainer_mfu']:.0%}" if "trainer_mfu" in result else ""
    print(
        f"{name}: {result['tokens_per_second']:,.1f} response tokens a second, "
        f"{result['seconds_per_update']:.1f} s an update, {result['peak_bytes'] / GB:.2f} GB of host memory, "
        f"{result['share_of_arithmetic_limit']:.0%} of the arithmetic limit{mfu}",
        flush=True,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the workload's config")
    parser.add_argument("--workload", choices=["cpu", "gpu", "gpu-shrunk"], default="cpu")
    parser.add_argument("--method", choices=PASSES, default="distillation")
    trl_jobs.add_python(parser)
    trl_jobs.add_settings(parser)
    parser.add_argument("--warm-up", type=int, default=0, help="updates that are not timed")
    parser.add_argument("--seconds", type=float, default=math.inf, help="cut TRL's trials short to end by then")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each system, of which the fastest counts")
    return parser.parse_intermixed_args()


def main() -> None:
    arguments = parse_arguments()
    deadline, method, warm_up = time.monotonic() + arguments.seconds, arguments.method, arguments.warm_up
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as name:
        scratch, device = Path(name), pick_device("auto")
        tree = workloads.cpu() if arguments.workload == "cpu" else workloads.gpu(scratch, arguments.workload != "gpu")
        if method != "distillation":
            tree = workloads.as_sft(tree, scratch) if method == "sft" else workloads.as_grpo(tree)
        config = build_config(tree, arguments.overrides, "bench", scratch)
        check_same_work(config, warm_up)
        job = trl_jobs.describe(plan_run(config).config, config.student.model)
        our_type = str(pick_dtype(config.training.dtype, device, config.student)).removeprefix("torch.")
        rates, our_runs, their_runs = dict.fromkeys(trl_jobs.TYPES, 0.0), [], []
        search, settings = trl_jobs.Search(job, scratch, arguments.trl_python, warm_up + 1, warm_up), dict[str, Any]()
        for number in range(arguments.rounds):
            our_runs.append(run_mopd(config.model_copy(update={"output": scratch / f"run-{number}"}), scratch))
            # A shared host's rate wavers, so it is measured in every round, and the highest is the limit.
            rates = {kind: max(rate, trl_jobs.matrix_rate(kind)) for kind, rate in rates.items()}
            settings = settings or search.best(arguments, deadline)
            their_runs.append(trl_jobs.run(job | {"settings": settings}, scratch, arguments.trl_python))
        mine = [figures(config, job, run, warm_up, rates[our_type]) for run in our_runs]
        theirs = [figures(config, job, run, warm_up, rates[run["settings"]["dtype"]]) for run in their_runs]
    for result in [*mine, *theirs]:
        show(trl_jobs.title(result["settings"]) if "settings" in result else f"mopd in {our_type}", result)
    ours, best = trl_jobs.fastest(mine, warm_up), trl_jobs.fastest(theirs, warm_up)
    ratios = {
        "throughput_ratio": ours["tokens_per_second"] / best["tokens_per_second"],
        "memory_ratio": ours["peak_bytes"] / best["peak_bytes"],
    }
    print(
        f"In {method}, mopd has {ratios['throughput_ratio']:.2f} times the throughput of "
        f"{trl_jobs.title(settings)}, in {ratios['memory_ratio']:.0%} of its host memory."
    )
    print("The arithmetic limit is for", ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {k}" for k, rate in rates.items()))
    workload = {**tree, "overrides": arguments.overrides, "warm_up": warm_up, "matrix_flops": rates}
    found = {**ratios, "mopd": ours, "trl": best, "trl_trials": search.trials}
    found |= {"workload": workload, "hardware": describe_hardware()}
    record(found if method == "distillation" else {method: found})


if __name__ == "__main__":
    main()
