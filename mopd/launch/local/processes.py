"""Starts and stops a run's processes, and says why one died."""

import math
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from mopd.base.errors import CrashError, InputError, MopdError, RunError, SetbackError, parse_event, root_cause
from mopd.launch.local.layout import DEFAULTS, HOST, Service
from mopd.launch.local.nursery import Forked, Nursery
from mopd.rpc.channels import CHANNEL_OPTIONS
from mopd.rpc.process import CAUSE_VARIABLE

TAIL_LINES = 8
FROZEN_SECONDS = 15
EXAMINE_SECONDS = 3
STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Process:
    def __init__(self, service: Service, environment: dict[str, str], nursery: Nursery | None) -> None:
        """The user's own variables win over the defaults, but not over `environment`."""
        self.service = service
        shutil.rmtree(service.scratch, ignore_errors=True)
        service.scratch.mkdir()
        self._causes = service.scratch / "causes"
        paths = [*service.logs.values(), service.output]
        self._log_starts = {path: path.stat().st_size if path.exists() else 0 for path in paths}
        variables = {**DEFAULTS, **os.environ, **environment, **service.environment, CAUSE_VARIABLE: str(self._causes)}
        self._child, self._killed, self._reaped = _start(service, variables, nursery), False, False
        self._family = {psutil.Process(self._child.pid)}
        self._examined_at = time.monotonic()
        self._channel = grpc.insecure_channel(f"{HOST}:{service.port}", CHANNEL_OPTIONS)
        # The examinations in a row that found it stopped, and that it did not answer.
        self._stopped = 0
        self._unanswered = -math.inf  # Until a service first answers, its own startup deadlines apply.

    @property
    def status(self) -> int | None:
        return self._child.poll()

    def examine(self) -> None:
        """Every few seconds, looks for new children and for stopped ones, and sends a health check."""
        if time.monotonic() - self._examined_at > EXAMINE_SECONDS:
            self._examined_at = time.monotonic()
            self.track_children()
            self._stopped = self._stopped + 1 if any(_status(member) in STOPPED for member in self._family) else 0
            self._unanswered += 1
            self._check = HealthStub(self._channel).Check.future(HealthCheckRequest(), timeout=EXAMINE_SECONDS)
            self._check.add_done_callback(self._heard)

    def _heard(self, check: grpc.Future) -> None:
        if not check.cancelled() and not check.exception():
            self._unanswered = 0

    def is_frozen(self) -> bool:
        """Whether it or a rank has been stopped, by SIGSTOP or a debugger, for too long."""
        return _span(self._stopped) >= FROZEN_SECONDS

    def is_silent(self, seconds: float) -> bool:
        return _span(self._unanswered) >= seconds

    def terminate(self) -> None:
        self._child.terminate()

    def track_children(self) -> None:
        """Remembers any SGLang, and torchrun's ranks, which have sessions of their own and could outlive it."""
        for member in list(self._family):
            with suppress(psutil.Error):
                self._family.update(member.children(recursive=True))

    def kill(self) -> None:
        """Ends the process and all that it started."""
        self.begin_killing()
        if not self._reaped:
            self._reaped = True
            self._child.communicate()
            psutil.wait_procs([member for member in self._family if _status(member) != psutil.STATUS_ZOMBIE], timeout=5)

    def begin_killing(self) -> None:
        """It does not wait, as a process takes a while to give up its memory."""
        if self._killed:  # Another process may have its id by now.
            return
        self._killed = True
        self._channel.close()
        self.track_children()
        for member in self._family:
            with suppress(psutil.Error):
                member.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)  # what it started in its own group, and left when it died

    def failure(self, how: str = "") -> MopdError:
        event = root_cause(_tail(self._causes, 0))
        if event.get("exit_status") == InputError.exit_status:
            return InputError(f"{self.service.name}: {event['cause']}")
        if event.get("exit_status") == SetbackError.exit_status:
            return SetbackError(event["cause"])
        status = self.status or 0
        how = how or (f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}")
        if event.get("exit_status") == RunError.exit_status:
            how, shown = f"failed: {event['cause']}", [self.service.logs.get(event["service"], self.service.output)]
        else:  # Ranks that stopped because another died are not the cause. torchrun's output names that one.
            event, shown = {}, [next(iter(self._log_starts)), self.service.output]
        message = f"{self.service.name} {how}"
        for path in dict.fromkeys(shown):
            lines = _tail(path, self._log_starts[path])[-TAIL_LINES:]
            message += f"\n\nThe end of {path}:\n" + "\n".join(map(_readable, lines))
        return (CrashError if event.get("retry", True) else RunError)(message)


def _span(examinations: float) -> float:
    """The seconds from the first to the last. They are counted and not timed, since the launcher may be suspended."""
    return (examinations - 1) * EXAMINE_SECONDS


def _start(service: Service, variables: dict[str, str], nursery: Nursery | None) -> subprocess.Popen[bytes] | Forked:
    """In a session of its own, Ctrl-C reaches only the launcher, which stops things in order.

    If the launcher is killed, the service's standard input closes, and it exits by itself.
    """
    files = dict.fromkeys((1, 2), service.output)
    if nursery and service.module and (forked := nursery.fork(service.name, service.module, variables, files)):
        return forked
    with service.output.open("ab") as output:
        return subprocess.Popen(
            service.command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=variables, start_new_session=True
        )


def _tail(path: Path, start: int) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - 2**18))
        return file.read().decode(errors="replace").splitlines()


def _status(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return process.status()
    return psutil.STATUS_ZOMBIE


def _readable(line: str) -> str:
    if not (event := parse_event(line)):
        return f"  {line[:300]}"
    trace = str(event.pop("exception", "")).splitlines()[-TAIL_LINES:]
    head = " ".join(str(event.pop(key, "")) for key in ("time", "level", "event"))
    details = " ".join(f"{key}={value}" for key, value in event.items() if key != "service")
    return "\n    ".join([f"  {head} {details}"[:300], *trace])
