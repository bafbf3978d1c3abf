"""Which processes a run needs on one machine, with their ports and their share of the cores."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mopd.base import turns
from mopd.base.system import free_ports, usable_cores
from mopd.config import RunConfig
from mopd.config.config_file import build_config, dump_config
from mopd.launch.torchrun import SHUTDOWN_VARIABLE
from mopd.models.cores import seat_environment
from mopd.prepare.topology import Role, Topology

HOST = "127.0.0.1"
# Every service has these variables, unless the user has set them.
DEFAULTS = {
    "GRPC_VERBOSITY": "NONE",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch then takes huge pages, which spares large tensors their page faults.
    "OMP_WAIT_POLICY": "PASSIVE",  # A thread that spins while it waits takes the core that it is waiting for.
}


@dataclass(frozen=True)
class Service:
    name: str
    command: list[str]
    port: int
    output: Path  # where its standard output and error go
    scratch: Path  # a private folder, emptied at each start
    environment: dict[str, str] = field(default_factory=dict)
    logs: dict[str, Path] = field(default_factory=dict)  # its ranks' own, by their names
    module: list[str] = field(default_factory=list)  # the module and arguments by which a nursery may run it instead


@dataclass(frozen=True)
class Layout:
    trainer: Service
    others: list[Service]
    config: Path  # where the services read the run's config
    overrides: list[str]  # what that file must add to it, such as their addresses
    loads: int = 1  # the topology's

    def write_config(self, config: RunConfig) -> None:
        tree, home = config.model_dump(mode="json", exclude_unset=True), self.config.parent
        if self.loads > 1:
            tree["timeouts"] = {"startup": self.loads * config.timeouts.startup} | tree.get("timeouts", {})
        self.config.write_text(dump_config(build_config(tree, self.overrides, "the layout", home), home), "utf-8")


def share_cores(topology: Topology, cores: int, has_gpus: bool, scratch: Path) -> dict[str, list[dict[str, str]]]:
    """By role, the variables that give each replica its threads."""
    roles = [role for role in topology.roles if not role.teachers or any(t.has_weights for t in role.teachers.values())]
    sizes = {role.key: role.replicas if role.engine else topology.training.ranks for role in roles}
    shared = {role.key: [_threads(1)] * role.replicas for role in topology.roles}
    seats, taken = sum(sizes.values()), 0
    for role in roles:
        if has_gpus or not topology.overlaps:
            # Roles that take turns each have every core, and so do those on GPUs, which seldom want them at once.
            # The number never changes, since it decides how sums round.
            # For that reason, teachers that share a process at lag 0 count as they would apart.
            peers = (other for other in roles if other.kind == role.kind)
            together = sum(sizes[peer.key] * (1 if topology.may_lag else len(peer.models) or 1) for peer in peers)
            shared[role.key] = [_threads(max(1, cores // together))] * role.replicas
        else:
            shared[role.key] = [
                _threads(max(1, cores // seats)) | seat_environment(scratch, cores, seats, number)
                for number in range(taken, taken + role.replicas)
            ]
        taken += sizes[role.key]
    return shared


def lay_out(topology: Topology, logs: Path, scratch: Path, gpu_count: int, shutdown: int) -> Layout:
    """`scratch` is a private folder that lasts as long as the run. A trainer gets `shutdown` seconds to stop."""
    ports, config = free_ports(), scratch / "config.yaml"
    gpus = topology.assign_gpus(gpu_count) if gpu_count else {}
    cores, has_gpus = int(os.environ.get("OMP_NUM_THREADS") or usable_cores()), any(map(any, gpus.values()))
    threads = {"buffer": [_threads(1)]} | share_cores(topology, cores, has_gpus, scratch)
    overrides: list[str] = []
    others: list[Service] = []

    def arguments(port: int) -> list[str]:
        return [str(config), "--host", HOST, "--port", str(port), "--exit-with-stdin"]

    def environment_of(key: str, replica: int) -> dict[str, str]:
        shared = {turns.VARIABLE: str(scratch / "turns")} if topology.placement == "turns" else {}
        return shared | threads[key][replica] | (_visible(gpus[key][replica]) if key in gpus else {})

    def add(kind: str, keys: Sequence[str], names: list[str], *extra: str) -> None:
        chosen = {name: next(ports) for name in names}
        overrides.extend(
            f"{key}.address=ipv4:" + ",".join(f"{HOST}:{port}" for port in chosen.values()) for key in keys
        )
        for replica, (name, port) in enumerate(chosen.items()):
            # -P keeps the working directory's files from shadowing what the service imports.
            command = [sys.executable, "-P", "-m", f"mopd_{kind}", *extra, *arguments(port)]
            own = environment_of(keys[0], replica)
            if kind == "rollout" and topology.rollout.weight_route.keeps_local_copy:
                own["TMPDIR"] = str(scratch / name)  # So its copy goes even if it is killed.
            others.append(Service(name, command, port, logs / f"{name}.log", scratch / name, own, module=command[3:]))

    if topology.has_rollout:
        add("buffer", ["buffer"], ["buffer"])
    for role in (role for role in topology.roles if role.engine):
        add(role.kind, role.keys, _process_names(role), *(f"--name={name}" for name in role.teachers))
    port = next(ports)
    overrides.append(f"training.address={HOST}:{port}")
    if gpus and gpus["training"][0]:
        overrides.append(f"rollout.weights={topology.rollout.weights_beside_a_gpu_trainer}")

    count = topology.training.ranks
    command, environment = torchrun(count, scratch / "trainer")
    rank = ["mopd_trainer", *arguments(port), "--log-file", str(logs / "trainer.log")]
    command += ["-P", "-m", *rank]
    environment |= environment_of("training", 0)
    environment[SHUTDOWN_VARIABLE] = str(shutdown)
    # A lone rank has no others to meet, so it can do without torchrun.
    alone = rank if count == 1 else []
    environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"} if alone else {}
    ranks = {f"trainer-{number}": logs / f"trainer-{number}.log" for number in range(count)}
    trainer = Service("trainer", command, port, logs / "torchrun.out", scratch / "trainer", environment, ranks, alone)
    return Layout(trainer, others, config, overrides, topology.loads)


def _process_names(role: Role) -> list[str]:
    name = "-".join([role.kind, *list(role.teachers)[:1]])
    return [name] if role.teachers and role.replicas == 1 else [f"{name}-{i}" for i in range(role.replicas)]


def nursery_environment() -> dict[str, str]:
    return {**DEFAULTS, **os.environ, **_threads(1)}


def torchrun(ranks: int, scratch: Path) -> tuple[list[str], dict[str, str]]:
    """The command, short of Python's arguments, and the environment that run ranks on this machine's loopback."""
    # Both rendezvous go through files, since torch's TCP store would listen on every interface.
    command = [
        *(sys.executable, "-P", "-m", "mopd.launch.torchrun", "--nnodes=1", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch / 'torchrun'}"),
        *(f"--local-addr={HOST}", f"--log-dir={scratch}", "--no-python", sys.executable),
    ]
    loopback = socket.if_indextoname(1)
    return command, {
        "MOPD_RENDEZVOUS": f"file://{scratch / 'ranks'}",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(count), "MKL_NUM_THREADS": str(count), "OPENBLAS_NUM_THREADS": "1"}


def _visible(gpus: tuple[int, ...]) -> dict[str, str]:
    """A config's indexes count within the GPUs that this process sees."""
    outer = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": ",".join(outer.split(",")[i] if outer else str(i) for i in gpus)}
