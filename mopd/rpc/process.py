"""What every service does as a process: its arguments, its logs, its signals and its exit status."""

import argparse
import asyncio
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from mopd.base import turns
from mopd.base.errors import CrashError, MopdError, RunError
from mopd.base.logs import log, log_as_json, set_level
from mopd.base.run_folder import RunFolder, to_json
from mopd.base.system import collect_seldom, kill_family
from mopd.config import RunConfig
from mopd.config.config_file import load_config
from mopd.rpc.causes import first_cause
from mopd.rpc.channels import PORTS
from mopd.rpc.scrapes import show_room
from mopd.rpc.serving import Ports
from mopd.rpc.tokens import TOKEN_VARIABLE, share_token

CAUSE_VARIABLE = "MOPD_CAUSE_FILE"

LAST_WORDS: dict[str, str] = {}  # fields that the service adds to its last log line

_service = ""


def argument_parser(service: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m mopd_{service}", description=f"The {service} service of a run.")
    parser.add_argument("config", type=Path, help="the run's config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=PORTS[service], help="gRPC (default: %(default)s)")
    parser.add_argument("--http-port", type=int, default=0, help="probes and metrics (default: any free port)")
    parser.add_argument("--http-host", default="", help="the address of that port (default: --host)")
    parser.add_argument("--log-file", type=Path, help="append here instead of standard error")
    parser.add_argument("--exit-with-stdin", action="store_true", help="exit when standard input closes")
    return parser


def run_service(
    name: str, args: argparse.Namespace, main: Callable[[RunConfig, Ports], None], has_token: bool = True
) -> NoReturn:
    """Runs `main` and exits. After a failure, the last log line gives the cause.

    `has_token` is false only for a process that neither serves nor calls a service.
    """
    global _service
    _service = name
    if args.log_file:
        os.dup2(os.open(args.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644), sys.stderr.fileno())
    if args.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    log_as_json(name)
    log.info("starting", pid=os.getpid())
    collect_seldom()
    try:
        config = load_config(args.config, args.overrides)
        set_level(config.log_level)
        show_room(config.output)
        if has_token:
            os.environ[TOKEN_VARIABLE], _ = share_token(RunFolder(config.output))
        main(config, Ports(args.host, args.port, args.http_port, args.http_host))
        log.info("stopped", **LAST_WORDS)
    except Exception as error:
        fail(error)
    # A thread that is inside a forward pass or a collective would hold up an ordinary exit.
    _exit(0)


def join_turns(config: RunConfig, role: str, name: int | None) -> turns.Turn | None:
    """This process's turn on the devices, if roles take turns. `name` is its port or its rank, if it has one."""
    if config.placement != "turns":
        return None
    patience = config.timeouts.startup + config.timeouts.batch
    return turns.join(config.output, role, os.getpid() if name is None else name, patience)


def fail(error: Exception) -> NoReturn:
    """Ends the process, from any thread, with the cause as its last log line."""
    known = error if isinstance(error, MopdError) else CrashError(f"{type(error).__name__}: {error}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        known = RunError(f"the disk is full: {error}")
    fields = {"cause": str(known), "exit_status": known.exit_status, "retry": known.retry}
    leave_word("fatal", **fields)
    with suppress(OSError):
        log.error("fatal", **fields, **LAST_WORDS, exc_info=None if known is error else error)
    _exit(known.exit_status)


def leave_word(event: str, **fields: object) -> None:
    """Uses a separate file, since the log's disk may be full. Kubernetes shows it as the termination message."""
    if path := os.environ.get(CAUSE_VARIABLE):
        with suppress(OSError), Path(path).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(to_json({"service": _service, "event": event, **fields}))


def run_until_signalled(service: Coroutine[Any, Any, None]) -> None:
    """Runs a service until it fails, or SIGTERM or SIGINT arrives."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(service)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, task.cancel)
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        pass
    except ExceptionGroup as group:
        raise first_cause(group) from None


def _exit_with_stdin() -> None:
    while os.read(0, 1024):
        pass
    _exit(1)


def _exit(status: int) -> NoReturn:
    kill_family(os.getpid(), including_it=False)  # an SGLang server, if there is one
    os._exit(status)
