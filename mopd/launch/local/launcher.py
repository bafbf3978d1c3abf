"""Starts a run's services on this machine, watches them, and leaves none behind."""

import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from mopd.base.errors import InputError, Interrupted, MopdError, Signalled
from mopd.base.run_folder import TRAINER_LOCK, RunFolder, lock, read_document, write_document
from mopd.config import RunConfig
from mopd.evaluation.verdict import not_measured
from mopd.launch.local.layout import HOST, lay_out
from mopd.launch.local.nursery import Nursery
from mopd.launch.local.processes import Process
from mopd.launch.local.reporter import TERMINAL, Reporter
from mopd.launch.local.supervisor import Supervisor
from mopd.prepare.topology import Topology
from mopd.reports.run import try_report
from mopd.rpc.channels import CHANNEL_OPTIONS, with_token
from mopd.rpc.tokens import TOKEN_VARIABLE, share_token
from mopd.runs.manifest import write_manifest
from mopd.v1.trainer_pb2 import GetStatusRequest, GetStatusResponse
from mopd.v1.trainer_pb2_grpc import TrainerServiceStub

Show = Callable[[GetStatusResponse], None]


def launch(
    config: RunConfig, gpus: int, show: Show, nursery: Nursery | None = None, reporter: Reporter = TERMINAL
) -> dict[str, Any]:
    """Runs a checked config to its end and returns the summary. `show` is called with the trainer's status."""
    folder = RunFolder(config.output)
    with lock(folder.root), _signals() as signals, tempfile.TemporaryDirectory(prefix="mopd-") as scratch:
        folder.logs.mkdir(exist_ok=True)
        before = folder.read_summary()
        try:
            layout = lay_out(Topology.of(config), folder.logs, Path(scratch), gpus, config.timeouts.shutdown)
            layout.write_config(config)
            restarts, patience = config.restarts, config.timeouts.watchdog
            with (
                _token(folder) as token,
                closing(Supervisor(layout, {TOKEN_VARIABLE: token}, restarts, patience, nursery, reporter)) as run,
            ):
                run.start()
                _watch(run, token, signals, show, config.timeouts.shutdown)
        except MopdError as error:
            with suppress(OSError, InputError):  # The disk may be full, or the folder another trainer's.
                # A finished run stays so if this start ended before the trainer took it up.
                if before.get("status") != "completed" or folder.read_summary() != before:
                    _record_end(config, error)
            raise
    return read_document(folder.summary)


def _watch(run: Supervisor, token: str, signals: list[int], show: Show, grace: float) -> None:
    status = GetStatusResponse()
    with grpc.insecure_channel(f"{HOST}:{run.trainer.service.port}", CHANNEL_OPTIONS) as channel:
        stub = with_token(TrainerServiceStub(channel), token)
        try:
            while run.trainer.status != 0:
                if signals:
                    raise Signalled(signals[0])
                run.mend(status.update)
                try:
                    show(status := stub.GetStatus(GetStatusRequest(), timeout=1))
                except grpc.RpcError:
                    run.trainer.track_children()  # It is starting.
                time.sleep(0.2)
        finally:
            trainer = run.trainer
            # Until its port opens, a trainer has nothing to save. The channel may learn of that a second late.
            if trainer.status is None and not trainer.is_frozen() and _is_listening(trainer.service.port):
                status.phase = "saving a checkpoint (Ctrl-C again to skip)"
                show(status)
                _stop(trainer, signals, grace)


@contextmanager
def _token(folder: RunFolder) -> Iterator[str]:
    """The run's token. While the run lasts, its owner's own clients can read it from the folder."""
    token, is_new = share_token(folder)
    try:
        yield token
    finally:
        if is_new:  # Or else services that were started by hand may still be using it.
            folder.token.unlink(missing_ok=True)


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


def _stop(trainer: Process, signals: list[int], grace: float) -> None:
    """Lets the trainer checkpoint. A second Ctrl-C does not wait for that."""
    trainer.terminate()
    deadline = time.monotonic() + grace
    while trainer.status is None and time.monotonic() < deadline and len(signals) < 2:
        time.sleep(0.05)


def _record_end(config: RunConfig, error: MopdError) -> None:
    """Writes the cause into the summary, since the trainer may be dead or unaware that another service failed."""
    folder = RunFolder(config.output)
    with lock(folder.root, TRAINER_LOCK):
        if not folder.manifest.exists():
            write_manifest(config)
        blank = {"updates": 0, "eval": {}, "ledger": {"issued": 0, "trained": 0, "pending": 0, "dropped": {}}}
        summary = folder.read_summary() or blank | {"verdict": not_measured("The run ended before it trained.")}
        status = "interrupted" if isinstance(error, Interrupted) else "failed"
        write_document(folder.summary, {**summary, "status": status, "cause": str(error).splitlines()[0]})
        try_report(folder.root)


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects the signals that ask for a stop, so that none interrupts the clean-up. It restores the handlers."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal is no reason to stop.
        numbers.append(signal.SIGHUP)
    # Only the main thread may set a handler, and Python cannot restore one that a C library has set.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in numbers if is_main and signal.getsignal(number) is not None]
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
