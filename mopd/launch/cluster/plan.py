"""What a config becomes on a site: its workers, their GPUs, and the chart's values. It needs no cluster."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mopd.base.errors import InputError
from mopd.config import RunConfig
from mopd.config.config_file import Tree
from mopd.launch.cluster.shipping import Shipment, ship
from mopd.launch.cluster.site import Site
from mopd.prepare.topology import Role, Topology

SERVICES = ("buffer", "redis", "watcher")


@dataclass(frozen=True)
class Worker:
    role: Role
    pods: int
    gpus: int  # for each pod
    companions: Sequence[Role] = ()  # the others in its pod, with which it takes turns

    @property
    def roles(self) -> list[Role]:
        return [self.role, *self.companions]


@dataclass(frozen=True)
class Plan:
    name: str
    workers: list[Worker]
    shipment: Shipment
    values: Tree

    @property
    def gpus(self) -> int:
        return sum(worker.pods * worker.gpus for worker in self.workers)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,51}[a-z0-9])?", name):
        raise InputError(f"{name!r} cannot name a run: use up to 53 lower-case letters, digits, and inner `-` or `.`")
    return name


def make_plan(config: RunConfig, site: Site, name: str) -> Plan:
    roles = Topology.of(config).roles
    # Under `turns`, only a teacher at a server has a pod of its own.
    apart = [r for r in roles if config.placement != "turns" or (r.teachers and r.engine and r.engine.capabilities.url)]
    workers = [_worker(role, site.pools.of(role.kind).gpus_per_node) for role in apart]
    if together := [role for role in roles if role not in apart]:
        workers.insert(0, _taking_turns(together, site.pools.of("trainer").gpus_per_node))
    shipment = ship(config, site)
    values = _with_extras(_values(site, name, workers, shipment.config), site.values, "values")
    plan = Plan(name, workers, shipment, values)
    most = min((site.pools.of(worker.role.kind).gpus_per_node for worker in workers if worker.gpus), default=0)
    if site.storage.access_mode == "ReadWriteOnce" and plan.gpus > most:
        raise InputError(
            f"the run needs {plan.gpus} GPUs, and a ReadWriteOnce volume keeps it on one node of {most}; "
            "give the site ReadWriteMany `storage`" + ", or set `placement: turns`" * (not together)
        )
    is_anywhere = not site.pools.of("trainer").node_selector
    if site.storage.access_mode == "ReadWriteOnce" and plan.gpus and shipment.bundles and is_anywhere:
        raise InputError(
            "pools.workers.node_selector: name the GPU nodes, or use ReadWriteMany `storage`. Otherwise the upload "
            "may take the ReadWriteOnce volume to a node without GPUs"
        )
    return plan


def _worker(role: Role, per_node: int) -> Worker:
    """It has its GPUs to itself. The trainer's ranks take the fewest pods that can hold equal parts of them."""
    if role.needed_gpus is None:
        raise InputError(f"{role.key}.engine.device: a pod sees only its own GPUs, so write `cuda` or `auto`")
    if role.device == "cuda" and not per_node:
        raise InputError(f"{role.key}: its device is cuda, so its pool in the site file needs `gpus_per_node` above 0")
    pods, gpus = role.replicas, role.gpus if per_node else 0
    if role.kind == "trainer" and gpus:
        pods = next(count for count in range(1, gpus + 1) if gpus % count == 0 and gpus // count <= per_node)
        gpus //= pods
    if gpus > per_node:
        raise InputError(f"{role.key}.engine.tensor_parallel: a replica needs {gpus} GPUs, and a node has {per_node}")
    return Worker(role, pods, gpus)


def _taking_turns(roles: list[Role], per_node: int) -> Worker:
    """The trainer and the rest, in one pod that has the GPUs of the kind of role that needs the most."""
    needed = Counter[str]()
    for role in roles:
        if role.indexes:
            raise InputError(f"{role.key}.gpus: with `placement: turns` all share the pod's GPUs; remove the list")
        worker = _worker(role, per_node)
        needed[role.kind] += worker.pods * worker.gpus
    ((kind, gpus),) = needed.most_common(1)
    if gpus > per_node:
        raise InputError(
            f"placement: with `turns` the roles share one pod, and the {kind} role needs {gpus} GPUs where a node has "
            f"{per_node}; use fewer ranks or replicas, or `teacher_turns`"
        )
    return Worker(roles[0], 1, gpus, roles[1:])


def site_values(site: Site, name: str) -> Tree:
    """The values that do not depend on a config. They say where the run's volume is, and how pods reach it."""
    workers = site.pools.of("trainer")
    values = _common_values(site, name) | {
        "trainer": workers.placement,
        "gpu": {"enabled": bool(workers.gpus_per_node)},
    }
    return _with_extras(values, {key: value for key, value in site.values.items() if key != "teachers"}, "values")


def _common_values(site: Site, name: str) -> Tree:
    storage, volumes = site.storage, {f"site-{index}": volume for index, volume in enumerate(site.volumes)}
    source = {"existingClaim": storage.claim or "", "storageClass": storage.storage_class or ""}
    values: Tree = {
        "images": site.images.model_dump(include={"registry", "tag"}, exclude_none=True),
        "storage": {"accessMode": storage.access_mode, "folder": name, **source},
        "defaults": {"imagePullSecrets": list(site.images.pull_secrets)},
        "workers": {
            "volumes": [  # Read-only here too, or fsGroup would change the owner of every file.
                {"name": key, "persistentVolumeClaim": {"claimName": v.claim, "readOnly": v.read_only}}
                for key, v in volumes.items()
            ],
            "volumeMounts": [{"name": key, "mountPath": v.path, "readOnly": v.read_only} for key, v in volumes.items()],
        },
        **dict.fromkeys(SERVICES, site.pools.services.placement),
    }
    if storage.size:
        values["storage"]["size"] = storage.size
    if storage.claim and not (isinstance(redis := site.values.get("redis"), dict) and "persistence" in redis):
        values["redis"] = {**values["redis"], "persistence": {"enabled": False}}  # The site names no storage class.
    if site.hf_token_secret:
        values["workers"]["hfTokenSecret"] = site.hf_token_secret
    return values


def _values(site: Site, name: str, workers: list[Worker], config: Tree) -> Tree:
    values: Tree = {
        "config": config,
        "needs": {
            "rollout": any(role.kind == "rollout" for worker in workers for role in worker.roles),
            "teachers": [name for worker in workers for role in worker.roles for name in role.teachers],
        },
        "gpu": {"enabled": any(worker.gpus for worker in workers)},
        "teachers": {},
        **_common_values(site, name),
    }
    for worker in workers:
        settings = {**site.pools.of(worker.role.kind).placement, "gpus": worker.gpus}
        if worker.role.teachers:
            values["teachers"] |= dict.fromkeys(worker.role.teachers, settings)
        else:
            values[worker.role.kind] = settings | ({"nodes": worker.pods} if worker.role.kind == "trainer" else {})
    return values


def _with_extras(values: Tree, extras: Tree, path: str) -> Tree:
    """The site's `values` may add to the plan's. If they could replace them, the printed plan would be untrue."""
    merged = dict(values)
    for key, extra in extras.items():
        ours, where = values.get(key), f"{path}.{key}"
        if key not in values:
            merged[key] = extra
        elif isinstance(ours, dict) and isinstance(extra, dict) and where not in ("values.config", "values.needs"):
            merged[key] = _with_extras(ours, extra, where)
        elif isinstance(ours, list) and isinstance(extra, list):
            merged[key] = ours + extra
        else:
            raise InputError(f"{where} in the site file: the config or the site's other keys decide this; remove it")
    return merged
