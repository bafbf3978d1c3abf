"""A process that imports torch and transformers once, and forks a run's services from itself.

Each service is thus spared several seconds of imports, and they share the libraries' memory. A forked process cannot
use CUDA, so on a machine with a GPU, and once the nursery has died, services start as ordinary programs.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# Importing these starts no thread that a service needs, and opens no connection.
PRELOADED = (
    "mopd.engines.torch.backend",
    "mopd.prepare.checks.check",  # The services use most of what it imports.
    "mopd.rpc.process",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


class Forked:
    """What the launcher needs of `subprocess.Popen`, for a child of the nursery."""

    def __init__(self, nursery: "Nursery", pid: int) -> None:
        self.pid, self._nursery, self._process = pid, nursery, psutil.Process(pid)
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            reply = self._nursery.ask({"poll": self.pid})
            # An orphan's exit status is lost, so any end counts as a failure.
            self._status = reply["status"] if reply else None if self._is_alive() else 1
        return self._status

    def communicate(self) -> None:
        """Waits until the process has ended, and collects its exit status."""
        while self.poll() is None:
            time.sleep(0.02)

    def wait(self) -> None:
        """Waits without asking the nursery, so a KeyboardInterrupt cannot come between a request and its reply."""
        while self._is_alive():
            time.sleep(0.02)

    def terminate(self) -> None:
        with suppress(psutil.Error):
            self._process.terminate()

    def _is_alive(self) -> bool:
        with suppress(psutil.Error):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False


class Nursery:
    def __init__(self, environment: Mapping[str, str], patience: float) -> None:
        """Libraries read their variables in `environment` as they are imported. `patience` is in seconds."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(patience)
            self._talk = ours.makefile("rw")
            # The services inherit its standard input, and end when that closes, as it does if the launcher is killed.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    def fork(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], files: Mapping[int, Path]
    ) -> Forked | None:
        """Runs `python -m COMMAND...` in a new session, with these files as descriptors. None if it cannot."""
        request = {"name": name, "command": command, "environment": environment}
        reply = self.ask({**request, "files": [(descriptor, str(path)) for descriptor, path in files.items()]})
        return Forked(self, reply["pid"]) if reply else None

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any] | None:
        try:
            print(json.dumps(request), file=self._talk, flush=True)
            return dict(json.loads(self._talk.readline()))
        except (OSError, ValueError):  # It has exited, or does not answer.
            self._end()
            return None

    def close(self) -> None:
        self._end()
        self._process.communicate()

    def _end(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._talk.close()


def serve(connection: socket.socket) -> dict[str, Any]:
    """Answers the launcher. It returns only in a new child, with the request that made it."""
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        os._exit(0)
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Or a child's collector would write to every object, and so copy the pages that they share.
    # The launcher may have been killed during the imports, with a request sent.
    with suppress(ConnectionError), connection, connection.makefile("rw") as talk, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Arrow's allocator has a thread, and expects forks.
        for request in map(json.loads, iter(talk.readline, "")):
            reply: dict[str, int | None]
            if "poll" in request:
                pid, status = os.waitpid(request["poll"], os.WNOHANG)
                reply = {"status": os.waitstatus_to_exitcode(status) if pid else None}
            elif pid := os.fork():
                reply = {"pid": pid}
            else:
                return dict(request)
            print(json.dumps(reply), file=talk, flush=True)
    os._exit(0)


def become(name: str, command: list[str], environment: dict[str, str], files: list[tuple[int, str]]) -> None:
    import torch

    os.setsid()
    for descriptor, path in files:
        opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if descriptor else os.O_RDONLY, 0o666)
        os.dup2(opened, descriptor)
        os.close(opened)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)  # `top` shows this name, and `ps` the nursery's command line.
    os.environ.update(environment)
    tempfile.tempdir = None  # It may have its own TMPDIR.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    child = serve(socket.socket(fileno=int(sys.argv[1])))
    gc.enable()
    become(**child)
