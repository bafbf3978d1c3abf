"""Calls a function in a process of its own, so that its memory, threads and child processes end with it.

The child is a new program or a fork of the nursery. It never imports the caller's script, which therefore needs no
`__main__` guard. The call and its result travel through a private folder.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mopd.base import secrecy
from mopd.base.errors import MopdError, RunError
from mopd.base.logs import silence_events
from mopd.base.system import collect_seldom, kill_family, usable_cores
from mopd.launch.local.nursery import Nursery

T = TypeVar("T")


def call_isolated(name: str, function: Callable[..., T], *arguments: Any, nursery: Nursery | None = None) -> T:
    """Returns what `function` returns, or raises its MopdError. `name` says what the work is, such as `checks`."""
    with tempfile.TemporaryDirectory(prefix="mopd-") as scratch, ExitStack() as stack:
        request, reply = Path(scratch, "request"), Path(scratch, "reply")
        request.write_bytes(pickle.dumps((function, arguments, secrecy.learnt())))
        command, threads = [__name__, str(request), str(reply)], {"OMP_NUM_THREADS": str(usable_cores())}
        forked = nursery.fork(name, command, threads, {}) if nursery else None
        child = forked or stack.enter_context(_start(command))
        try:
            child.wait()
        except BaseException:
            kill_family(child.pid)
            child.wait()
            raise
        status = child.poll()
        if not reply.exists():
            raise RunError(f"the {name} ended with status {status}")
        result: T | MopdError = pickle.loads(reply.read_bytes())
    if isinstance(result, MopdError):
        raise result
    return result


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    # A notebook's kernel sets FORCE_COLOR, with which a progress bar would send cursor movements into the cell.
    environment = {"GRPC_VERBOSITY": "NONE"} | {key: value for key, value in os.environ.items() if key != "FORCE_COLOR"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *command], stdin=subprocess.PIPE, env=environment, start_new_session=True
    )


def _serve(request: Path, reply: Path) -> NoReturn:
    threading.Thread(target=_exit_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # A reward function may print, and the caller's standard output may be data.
    tempfile.tempdir = str(request.parent)  # The caller removes it, since this process runs no exit handlers.
    collect_seldom()
    silence_events()
    secrecy.guard_output()
    try:
        function, arguments, learnt = pickle.loads(request.read_bytes())
        secrecy.inherit(*learnt)
        reply.write_bytes(pickle.dumps(function(*arguments)))
    except MopdError as error:
        reply.write_bytes(pickle.dumps(error))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        _exit(1)
    _exit(0)


def _exit_with_caller(pipe: int) -> None:
    """Nothing is written to the pipe. It closes when the caller ends, even if the caller is killed."""
    os.read(pipe, 1)
    _exit(1)


def _exit(status: int) -> NoReturn:
    """A reward function may have left a thread or a process behind, and so do the grading workers."""
    kill_family(os.getpid(), including_it=False)
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))
