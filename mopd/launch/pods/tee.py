"""Runs a module, and copies its log to the run's folder, where it outlasts the pod.

python -m mopd.launch.pods.tee OUTPUT MODULE [ARGUMENT ...]
"""

import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from mopd.base.run_folder import RunFolder, to_json
from mopd.base.secrecy import redact_line

# `on_change: restart` moves the folder away, and the log should stay with the new run.
REOPEN_SECONDS = 5


def tee(output: Path, module: str, arguments: list[str]) -> int:
    path = RunFolder(output).logs / f"{socket.gethostname()}.log"
    service = module.removeprefix("mopd_").rpartition(".")[2]

    # Opening is slow on a shared volume. A failure is not cached, so the next line tries again.
    @lru_cache(maxsize=1)
    def file(_period: int) -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)

    def write(line: str) -> None:
        print(line, end="", flush=True)
        with suppress(OSError):  # A volume that is full or read-only is for the checks and the trainer to report.
            file(int(time.monotonic() / REOPEN_SECONDS)).write(line.encode())

    child = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    assert child.stdout
    for line in map(redact_line, child.stdout):
        if line.startswith('{"'):
            write(line)
        elif line.strip():  # from torchrun, or a library's C code
            write(to_json({"service": service, "event": "output", "line": line.rstrip()}))
    if (status := child.wait()) >= 0:
        return status
    cause = f"{service} was ended by {signal.Signals(-status).name}"
    write(to_json({"service": service, "event": "fatal", "cause": cause, "exit_status": 128 - status}))
    return 128 - status


if __name__ == "__main__":
    sys.exit(tee(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
