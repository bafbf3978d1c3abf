"""Runs before a pod that has GPUs loads anything: they must compute, and be large enough for its role.

It reads the config without the addresses, so that it sees the role as the plan does.
"""

import resource
from pathlib import Path

from mopd.base.errors import InputError, blaming
from mopd.base.logs import log
from mopd.base.system import usable_memory
from mopd.config import RunConfig
from mopd.config.resolved import resolve
from mopd.prepare.memory.demand import Demand
from mopd.prepare.topology import Topology
from mopd.rpc.process import argument_parser, run_service

RDMA_DEVICES = Path("/dev/infiniband")
STATUS = Path("/proc/self/status")
IPC_LOCK = 1 << 14


def check_gpus(config: RunConfig, key: str, count: int, memory: bool = True) -> None:
    """`key` is the role's section of the config, and `count` is how many GPUs the pod was given."""
    import torch  # It takes seconds to import, so logs are set up first.

    from mopd.launch.pods.check import retried_once_trained
    from mopd.models import devices

    with retried_once_trained(config):
        with blaming(f"{key} was given {count} GPU{'s' * (count > 1)}"):
            for index in range(count):
                devices.quick(torch.device("cuda", index))
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
        if memory and config.check_memory:
            check_memory(config, key, min(gpu.total_memory for gpu in gpus), count)
    if warning := locked_memory_warning():
        log.warning("check", warning=warning)
    log.info("gpus_checked", gpus=[gpu.name for gpu in gpus])


def check_memory(config: RunConfig, key: str, size: float, count: int = 1) -> None:
    """Refuses a pod that the plan cannot fit on its `count` GPUs of `size` bytes, whatever its rows are.

    If its roles take turns, it must also have the host memory in which they wait.
    """
    from mopd.prepare.memory.estimate import GIB, Planner
    from mopd.runs.decisions import read_pins
    from mopd.runs.stored_models import described_plan

    try:
        pinned = resolve(config, read_pins(config.output))
        topology = Topology.of(resolve(config, described_plan(pinned.plan, pinned.student, pinned.used_teachers)))
        demand = Demand.of(config, 0, eval_rows=dict.fromkeys(config.domains, 1))
        takes_turns = topology.placement == "turns"
        planner = Planner(count, size, demand, usable_memory() if takes_turns else None)
        if takes_turns:  # Only the trainer's pod has GPUs, and all roles are in it.
            estimate, key = planner.estimate(topology), "the largest role"
        elif role := next((role for role in topology.roles if key in role.keys and role.needed_gpus), None):
            estimate, takes_turns = planner.estimate(topology, {role.key: [tuple(range(count))]}), len(role.models) > 1
        else:
            return  # The chart's values have given GPUs to a role that needs none.
    except InputError as error:  # Its files may be still to come. If they are wrong, the service will say so.
        log.warning("check", warning=f"The GPUs' size was not checked: {error}")
        return
    cure = "or set gpu.checkMemory to false to try all the same"
    if (needed := max(map(estimate.peak, estimate.phases), default=0)) > size:
        raise InputError(
            f"{key} needs about {needed / GIB:.1f} GiB of each GPU, and this pod's have {size / GIB:.1f}. "
            f"See `mopd check --gpus N --gpu-memory {size / GIB:.0f}`, {cure}"
        )
    if takes_turns and (needed := sum(estimate.host.values())) > (limit := usable_memory()):
        raise InputError(
            f"the models that take turns in this pod need about {needed / GIB:.1f} GiB of host memory, and it may use "
            f"{limit / GIB:.1f}. Raise the memory in its `resources`, {cure}"
        )
    for warning in (*estimate.faults, *estimate.warnings):
        log.warning("check", warning=warning)


def locked_memory_warning() -> str | None:
    """RDMA pins memory. Kubernetes sets no ulimits, and only root keeps a capability that a container is given."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if not RDMA_DEVICES.exists() or limit == resource.RLIM_INFINITY:
        return None
    if int(STATUS.read_text().partition("CapEff:")[2].split()[0], 16) & IPC_LOCK:
        return None
    return (
        f"This pod has an RDMA device and may lock only {limit / 2**20:g} MiB, so NCCL may fail to register memory. "
        "Start the node's container runtime with LimitMEMLOCK=infinity; rdma.ipcLock helps only root."
    )


if __name__ == "__main__":
    parser = argument_parser("trainer")
    parser.add_argument("--section", required=True, help="the role's section of the config")
    parser.add_argument("--gpus", type=int, required=True, help="how many the pod was given")
    parser.add_argument("--any-size", action="store_true", help="do not compare their memory with the plan")
    given = parser.parse_args()
    run_service("gpus", given, lambda config, _: check_gpus(config, given.section, given.gpus, not given.any_size))
