"""Ports, cores, memory and processes on this machine."""

import atexit
import ctypes
import gc
import math
import os
import random
import shutil
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# The chart sets this variable in a container that was given GPUs, so that it fails if torch cannot use them.
GPUS_VARIABLE = "MOPD_GPUS"
PORTS = range(20_000, 32_000)  # These lie below the ephemeral range, so no outgoing connection takes one.
CLAIMS = 128  # how many of its latest ports a process keeps from the others
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names for two of malloc's settings
LARGEST_IN_HEAP = 2**25  # glibc's own threshold also rises to this, and it then keeps twice as much free.
_claims: deque[socket.socket] = deque()


def free_ports(among: range = PORTS) -> Iterator[int]:
    """Yields free TCP ports. Each stays claimed, so that no other run picks it before its server has started."""
    for port in random.SystemRandom().sample(among, len(among)):
        claim = socket.socket(type=socket.SOCK_DGRAM)  # The UDP port of the same number serves as a lock.
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > CLAIMS:
            _claims.popleft().close()
        yield port


def usable_cores() -> int:
    """The number of cores that this process may use, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # There is no such file, or its quota is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """The bytes of this machine's memory, within its container's limit."""
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # There is no such file, or its limit is "max".
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def free_bytes(folder: Path) -> int:
    """The room on the disk that holds this folder, or that will hold it."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def release_memory() -> None:
    """Returns freed memory to the system for the other services to use. glibc would otherwise keep it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps freed memory meanwhile. glibc would return each pass's activations, and the next would fault them in."""
    tune = getattr(ctypes.CDLL(None), "mallopt", lambda _setting, _value: 0)
    tune(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)
    tune(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        tune(M_TRIM_THRESHOLD, 2 * LARGEST_IN_HEAP)


def collect_seldom() -> None:
    """torch and transformers make a great many long-lived objects, which the collector would scan over and over."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # It would also take them apart one by one at the exit.


def kill_family(pid: int, including_it: bool = True) -> None:
    """Kills a process's descendants, and the process."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [*process.children(recursive=True), *[process] * including_it]:
            with suppress(psutil.Error):
                member.kill()
