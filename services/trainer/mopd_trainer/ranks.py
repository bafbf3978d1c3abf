"""The trainer's processes, and the few ways in which they talk. With one rank, every method is local."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mopd.base.errors import Interrupted, MopdError, PeerLostError, RunError
from mopd.models.model import pick_device


class Ranks:
    def __init__(self, device: torch.device, rank: int = 0, count: int = 1, patience: timedelta | None = None) -> None:
        self.device, self.rank, self.count, self._patience = device, rank, count, patience
        self.group: dist.ProcessGroup | None = None  # None is the training's.
        self.leads = rank == 0
        self.on_meeting: Callable[[], None] = lambda: None  # Each meeting of the ranks is a sign of progress.

    @classmethod
    def join(cls, device_name: str, patience: float) -> "Ranks":
        """Meets the other ranks that torchrun started."""
        rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        device = pick_device(device_name)
        if device.type == "cuda":
            device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
            torch.cuda.set_device(device)
        if count > 1:
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                # torch's TCP store listens on every interface, so on one machine the launcher names a file instead.
                init_method=os.environ.get("MOPD_RENDEZVOUS", "env://"),
                rank=rank,
                world_size=count,
                timeout=timedelta(seconds=patience),
            )
        return cls(device, rank, count, timedelta(seconds=patience))

    def apart(self) -> "Ranks":
        """The same ranks for another thread, whose meetings never mix with these. Every rank must call it."""
        other = Ranks(self.device, self.rank, self.count, self._patience)
        if self.count > 1:
            other.group = dist.new_group(backend="gloo", timeout=self._patience)
        return other

    def leave(self) -> NoReturn:
        """Ends this process with success. An ordinary exit may abort, if one of gloo's threads is freeing a tensor."""
        os._exit(0)

    def follow(self, start: Callable[[], Future[Any]], stop: threading.Event) -> Sequence[bytes]:
        """Like `lead`, for work that waits on other services. A signal to any rank stops all of them meanwhile."""
        future = start() if self.leads else None
        while True:
            done = future is not None and bool(wait([future], timeout=0.2).done)
            states = self.gather([done, stop.is_set()])
            if states[0][0]:
                return self.lead(lambda: future.result() if future else None)
            if any(stopped for _, stopped in states):
                if future:
                    future.cancel()
                raise Interrupted("stopped by a signal")

    def lead(self, work: Callable[[], Sequence[bytes] | None]) -> Sequence[bytes]:
        """Rank 0 does the work. Every rank gets its result, or stops as it stopped."""
        failure, parts = None, list[bytes]()
        if self.leads:
            try:
                parts += work() or []
            except MopdError as error:
                failure = error
            except OSError as error:
                failure = RunError(f"cannot use the run's folder: {error}")
        sizes, cause = self.gather([[len(part) for part in parts], failure and str(failure)])[0]
        if cause is not None:
            raise failure or PeerLostError(f"rank 0 failed: {cause}")
        if self.count == 1 or not sizes:
            return parts
        data = _to_tensor(b"".join(parts), sum(sizes))
        dist.broadcast(data, src=0, group=self.group)
        return [part.numpy().tobytes() for part in data.split(sizes)]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON: no pickle crosses a socket."""
        self.on_meeting()
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        size = torch.tensor(len(text))
        dist.all_reduce(size, dist.ReduceOp.MAX, self.group)
        texts = [torch.empty(int(size), dtype=torch.uint8) for _ in range(self.count)]
        dist.all_gather(texts, _to_tensor(text.ljust(int(size)), int(size)), self.group)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def add(self, figures: Mapping[str, float]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for part in self.gather(figures):
            for name, value in part.items():
                totals[name] += value
        return totals

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's CPU tensor."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor


def _to_tensor(data: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(size, dtype=torch.uint8)


def is_lost_peer(error: Exception) -> bool:
    """Gloo raises a plain RuntimeError when a connection ends."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
