"""Whether a machine can carry a run: its devices and its programs."""

from urllib.parse import urlsplit

import torch

from mopd.base.errors import InputError, blaming
from mopd.config import EngineConfig
from mopd.engines import backend_of
from mopd.models.model import pick_device
from mopd.prepare.topology import Topology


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


def _check_broadcast(engine: EngineConfig) -> list[str]:
    if (url := engine.capabilities.url) and urlsplit(url).hostname not in ("127.0.0.1", "localhost"):
        raise InputError("rollout.weights: a server on another host cannot reach the trainer's loopback; use disk")
    return [warning] if torch.cuda.device_count() and (warning := backend_of(engine).broadcast_obstacle()) else []
