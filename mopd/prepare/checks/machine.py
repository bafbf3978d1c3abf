"""Whether a machine can carry a run: its devices, its programs and its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import torch

from mopd.base.errors import InputError, blaming
from mopd.base.system import usable_memory
from mopd.config import EngineConfig
from mopd.engines import backend_of
from mopd.models.model import pick_device
from mopd.prepare.memory.demand import REDIS_BASE_MIB, REDIS_COPIES, Demand
from mopd.prepare.memory.estimate import GIB, Planner, host_bytes
from mopd.prepare.memory.fitting import advise
from mopd.prepare.topology import Topology


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_bytes: float


def check_machine(topology: Topology, redis_url: str | None) -> list[str]:
    """Devices, programs and Redis. Returns warnings."""
    with blaming("training.device"):
        pick_device(topology.training.device)
    for role in topology.roles:
        if role.engine:
            backend_of(role.engine).check_machine(role.key)
    if redis_url and topology.has_rollout:
        import redis  # Few runs on one machine use it, and it is slow to import.

        from mopd.rpc.clients.redis import connect_redis

        try:
            connect_redis(redis_url).ping()
        except (ValueError, redis.RedisError) as error:
            raise InputError(f"buffer.redis_url: {error}") from error
    return _check_broadcast(topology.rollout.engine) if topology.rollout.weight_route.collective else []


def plan_memory(
    topology: Topology, hardware: Hardware | None, demand: Demand, buffer_mib: float
) -> tuple[list[str], list[str]]:
    """Notes and warnings, for the given hardware or else for this machine's."""
    notes, warnings = [], []
    if waiting := demand.waiting_bytes / 2**20:
        held = min(waiting, buffer_mib)
        needed = REDIS_BASE_MIB + REDIS_COPIES * held
        rest = f"; long ones wait in the run's folder, and take up to {waiting / 1024:,.1f} GiB" * (held < waiting)
        notes.append(f"buffer: up to {held:,.1f} MiB of samples; give Redis {needed:,.0f} MiB{rest}")
    here = hardware is None
    if hardware is None and (count := torch.cuda.device_count()):
        hardware = Hardware(count, min(torch.cuda.get_device_properties(i).total_memory for i in range(count)))
    if hardware:
        planner = Planner(hardware.gpus, hardware.gpu_bytes, demand)
        estimate = planner.estimate(topology)
        warnings += estimate.warnings + ([] if estimate.fits else [advise(topology, planner)])
        if topology.training.device != "cpu":
            host = host_bytes(topology)
            notes.insert(0, f"host: the trainer keeps about {sum(host.values()) / GIB:.1f} GiB ({_parts(host)})")
            if here and sum(host.values()) > (memory := usable_memory()):
                cure = "; switch off training.offload_optimizer, or use LoRA" if host["optimiser"] else ""
                warnings.append(
                    f"The trainer needs about {sum(host.values()) / GIB:.1f} GiB of host memory, and this machine has "
                    f"{memory / GIB:.1f}{cure}."
                )
        for gpu, roles in sorted(estimate.gpus.items()):
            total = sum(roles.values())
            notes.append(f"GPU {gpu}: about {total / GIB:.1f} of {hardware.gpu_bytes / GIB:.1f} GiB ({_parts(roles)})")
    return notes, warnings


def _parts(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in sizes.items() if size)


def _check_broadcast(engine: EngineConfig) -> list[str]:
    if (url := engine.capabilities.url) and urlsplit(url).hostname not in ("127.0.0.1", "localhost"):
        raise InputError("rollout.weights: a server on another host cannot reach the trainer's loopback; use disk")
    return [warning] if torch.cuda.device_count() and (warning := backend_of(engine).broadcast_obstacle()) else []
