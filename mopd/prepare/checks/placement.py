"""Chooses a run's placement by the memory plan, and describes that plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.base.system import usable_memory
from mopd.config import Placement
from mopd.prepare.memory.demand import REDIS_BASE_MIB, REDIS_COPIES, Demand
from mopd.prepare.memory.estimate import COPY_RATE, GIB, Estimate, Planner
from mopd.prepare.memory.fitting import advise
from mopd.prepare.topology import Topology

MEANINGS = {
    "apart": "every role keeps its GPU memory",
    "teacher_turns": "the teachers take turns, and wait in host memory",
    "turns": "rollout, scoring and training take turns, and wait in host memory",
}


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_bytes: float  # of the smallest
    host_bytes: float | None = None
    is_even: bool = True  # If some GPUs are larger, a run may fit although the plan does not.

    @classmethod
    def here(cls) -> "Hardware | None":
        sizes = [torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())]
        return cls(len(sizes), min(sizes), usable_memory(), max(sizes) - min(sizes) < GIB) if sizes else None


class Planned(NamedTuple):
    placement: Placement
    notes: list[str]
    warnings: list[str]


def plan_memory(topology: Topology, chooses: bool, hardware: Hardware, demand: Demand, refuses: bool) -> Planned:
    """If it `chooses`, the placement is the fastest that fits. Unless it `refuses`, what does not fit is a warning."""
    planner = Planner(hardware.gpus, hardware.gpu_bytes, demand, hardware.host_bytes)
    estimate = planner.choose(topology.alternatives if chooses else [topology])
    faults = [] if estimate.fits else [*estimate.faults, advise(topology, chooses, planner)]
    if faults and refuses and hardware.is_even:
        lead = "no placement fits" if chooses else f"placement {topology.placement} does not fit"
        *causes, advice = faults
        more = [f"There are {len(causes) - 3} more such faults."] * (len(causes) > 3)
        lines = [f"{lead} by the memory plan; to run all the same, set check_memory=false.", *causes[:3], *more, advice]
        raise InputError("\n  ".join(lines))
    return Planned(estimate.topology.placement, list(_describe(estimate, hardware)), estimate.warnings + faults)


def describe_buffer(demand: Demand, buffer_mib: float) -> list[str]:
    if not (waiting := demand.waiting_bytes / 2**20):
        return []
    held = min(waiting, buffer_mib)
    rest = f"; long ones wait in the run's folder, and take up to {waiting / 1024:,.1f} GiB" * (held < waiting)
    return [
        f"buffer: up to {held:,.1f} MiB of samples; give Redis {REDIS_BASE_MIB + REDIS_COPIES * held:,.0f} MiB{rest}"
    ]


def _describe(estimate: Estimate, hardware: Hardware) -> Iterator[str]:
    if not estimate.phases:  # No role is on a GPU.
        return
    placement = estimate.topology.placement
    leaves_some = placement == "turns" and len(estimate.phases) < hardware.gpus
    more = "; to use every GPU, raise training.ranks and rollout.replicas" * leaves_some
    yield f"placement: {placement}, so {MEANINGS[placement]}{more}"
    if total := sum(estimate.host.values()):
        staged, ample = estimate.checkpoint / GIB, estimate.checkpoint / GIB / limits.STAGING_SHARE
        checkpoint = f", and {staged:.1f} more for a checkpoint if it has {ample:,.0f}" * (staged >= 0.05)
        yield f"host: about {total / GIB:.1f} GiB ({_parts(estimate.host)}){checkpoint}"
    if estimate.copy_seconds:
        yield f"copies: up to {estimate.copy_seconds:.1f} s an update, at {COPY_RATE / 1e9:.0f} GB/s"
    for gpu, phases in estimate.phases.items():
        for phase, sizes in phases.items():
            where, total = f"GPU {gpu}{phase and f', {phase}'}", sum(sizes.values())
            yield f"{where}: about {total / GIB:.1f} of {hardware.gpu_bytes / GIB:.1f} GiB ({_parts(sizes)})"


def _parts(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items() if size)
