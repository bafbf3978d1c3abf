"""Adds up what a run's roles need of each GPU, phase by phase, and of the host."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.config import StudentConfig
from mopd.models.architecture import Architecture
from mopd.models.mixtures.expert_division import check_division
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.needs import Needs
from mopd.prepare.topology import Role, Topology

GIB = 2**30
# The GPU memory that a process uses apart from its tensors. NCCL is assumed to need the same again.
CUDA_CONTEXT = 0.6 * GIB
# A server that has released its memory keeps its context, NCCL's buffers and its attention's workspace.
SLEEPING_SERVER = 2 * GIB
COPY_RATE = 25e9  # bytes a second between pinned memory and one GPU, as PCIe 4 gives
PHASES = {"rollout": "rollout", "teacher": "scoring", "trainer": "training"}
WAITING = "waiting roles"

Sizes = dict[str, float]  # bytes, by role or by purpose


@dataclass
class Estimate:
    topology: Topology
    # By GPU and phase. If the roles take no turns, there is one phase, which has no name.
    phases: dict[int, dict[str, Sizes]] = field(default_factory=dict)
    shares: Sizes = field(default_factory=dict)  # by role, the least `memory_share` that holds it
    host: Sizes = field(default_factory=lambda: defaultdict(float))
    checkpoint: float = 0  # what staging one adds, on a host whose size is not known
    copy_seconds: float = 0  # in one update, on the busiest GPU
    faults: list[str] = field(default_factory=list)  # why it does not fit
    warnings: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return not self.faults

    def peak(self, gpu: int) -> float:
        return max(sum(sizes.values()) for sizes in self.phases[gpu].values())


class Planner:
    """For `count` GPUs of `size` bytes, on a host that has `host` bytes if that is known."""

    def __init__(self, count: int, size: float, demand: Demand, host: float | None = None) -> None:
        self.count, self.size, self.demand, self._host, self._needs = count, size, demand, host, Needs(demand)

    def choose(self, topologies: Sequence[Topology]) -> Estimate:
        """The first that fits, or else the last."""
        for topology in topologies:
            if (estimate := self.estimate(topology)).fits:
                break
        return estimate

    def estimate(self, topology: Topology, assigned: dict[str, list[tuple[int, ...]]] | None = None) -> Estimate:
        """`assigned` has the roles to count and their GPUs. By default, those are the ones that `mopd run` gives."""
        estimate, assigned = Estimate(topology), assigned or topology.assign_gpus(self.count)
        roles = [role for role in topology.roles if any(assigned.get(role.key, ()))]
        tenants, copied = defaultdict[int, list[tuple[Role, float, float]]](list), defaultdict[int, float](float)
        for role in roles:
            need, gpus = self._needs.of(topology, role), [gpu for gpus in assigned[role.key] for gpu in gpus]
            footprint = self._footprint(estimate, role, need.tensors)
            for gpu in gpus:
                tenants[gpu].append((role, *footprint))
                copied[gpu] += need.copied
            for purpose, size in (need.host | {f"pinned {role.kind}": need.parked * len(gpus)}).items():
                estimate.host[purpose] += size
            if role.kind == "trainer":
                estimate.checkpoint = self._needs.checkpoint(topology)
        estimate.copy_seconds = max(copied.values(), default=0) / COPY_RATE
        for gpu in sorted(tenants):
            estimate.phases[gpu] = _phases(tenants[gpu], topology.placement == "turns")
            self._judge_gpu(estimate, gpu, {role.key for role in roles if role.fills_share})
        if self._host:
            self._judge_host(estimate, self._host)
        return estimate

    def expert_ranks(self, student: StudentConfig, ranks: int) -> list[int]:
        """The numbers of ranks, out of so many, among which the student's experts can be divided."""
        architecture, counts = Architecture(self._needs.outline(student, student.lora)), []
        for count in (count for count in range(2, ranks + 1) if not ranks % count):
            with suppress(InputError):
                check_division(architecture, count)
                counts.append(count)
        return counts

    def _footprint(self, estimate: Estimate, role: Role, tensors: float) -> tuple[float, float]:
        """What a role takes of a GPU in its turn, and between turns."""
        share, whole = role.memory_share, self.size
        if role.fills_share and share:  # Its share is of the memory that is left after its server's CUDA context.
            whole, servers = whole - CUDA_CONTEXT, max(1, len(role.models))
            awake = 2 * CUDA_CONTEXT + max(tensors, share * whole) + (servers - 1) * SLEEPING_SERVER
            asleep: float = servers * SLEEPING_SERVER
        else:
            has_nccl = role.kind == "trainer" and estimate.topology.training.ranks > 1
            asleep = CUDA_CONTEXT * (2 if has_nccl else 1)
            awake = asleep + tensors
        estimate.shares[role.key] = tensors / whole
        if share and tensors > share * whole:
            estimate.faults.append(
                f"{role.key} needs about {tensors / GIB:.1f} GiB, over its memory_share of {share * whole / GIB:.1f}."
            )
        return awake, asleep

    def _judge_gpu(self, estimate: Estimate, gpu: int, servers: set[str]) -> None:
        for phase, sizes in estimate.phases[gpu].items():
            working = [key for key in sizes if key != WAITING]
            if (total := sum(sizes.values())) > self.size:
                estimate.faults.append(
                    f"GPU {gpu} cannot fit {', '.join(working)}{' in its turn' * bool(phase)}: "
                    f"about {total / GIB:.1f} of {self.size / GIB:.1f} GiB."
                )
            elif len(working) > 1 and servers.intersection(working):
                estimate.warnings.append(
                    f"SGLang shares GPU {gpu}, and counts what others take as it starts against its own memory_share. "
                    "If it finds no room for its cache, raise its share and cap it with --max-total-tokens."
                )

    def _judge_host(self, estimate: Estimate, memory: float) -> None:
        staged, estimate.checkpoint = estimate.checkpoint, 0
        estimate.host["checkpoint"] = staged * (staged <= limits.STAGING_SHARE * memory)
        if (total := sum(estimate.host.values())) > memory:
            cure = "; switch off training.offload_optimizer, or use LoRA" if estimate.host["optimiser"] else ""
            # The rest is an upper bound on what passes through.
            lasting = sum(
                size for purpose, size in estimate.host.items() if purpose.startswith(("pinned", "optimiser"))
            )
            (estimate.faults if lasting > memory else estimate.warnings).append(
                f"The run needs about {total / GIB:.1f} GiB of host memory, and this machine has "
                f"{memory / GIB:.1f}{cure}."
            )


def _phases(tenants: Sequence[tuple[Role, float, float]], by_turns: bool) -> dict[str, Sizes]:
    """Takes each process of one GPU, with what it needs in its turn and between turns."""
    kinds = [kind for kind in PHASES if any(role.kind == kind for role, _, _ in tenants)] if by_turns else [""]
    phases = {}
    for kind in kinds:
        sizes = phases[PHASES.get(kind, "")] = defaultdict[str, float](float)
        for role, awake, asleep in sorted(tenants, key=lambda tenant: kind not in ("", tenant[0].kind)):
            key, size = (role.key, awake) if kind in ("", role.kind) else (WAITING, asleep)
            sizes[key] += size
    return {phase: dict(sizes) for phase, sizes in phases.items()}
