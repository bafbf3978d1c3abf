"""The program of a worker process. It makes each call that comes on standard input, and ends when that closes."""

import asyncio
import faulthandler
import inspect
import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TextIO

from mopd.base import secrecy
from mopd.tasks import user_code

# If the service is killed while this is stuck, nothing else would end it.
ORPHAN_SECONDS = 30

Request = tuple[int, bytes, float]  # a call's number, the pickled call, and its seconds


def serve_one_at_a_time(requests: BinaryIO, replies: TextIO) -> None:
    """Each call runs on the main thread, and only the service's kill ends one that is too slow."""
    loop = asyncio.new_event_loop()
    for number, call, seconds in _read(requests):
        faulthandler.dump_traceback_later(seconds + ORPHAN_SECONDS, exit=True)
        try:
            value = _make(call)
            reply = {"value": loop.run_until_complete(value) if inspect.isawaitable(value) else value}
        except (Exception, SystemExit) as error:
            reply = {"failure": str(user_code.describe_failure(error))}
        faulthandler.cancel_dump_traceback_later()
        _reply(replies, number, reply)


async def serve_together(requests: BinaryIO, replies: TextIO) -> None:
    """Each call has a thread or a place on the users' event loop, and is interrupted if it is too slow."""
    loop, longest = asyncio.get_running_loop(), 0.0

    async def answer(number: int, call: bytes, seconds: float) -> None:
        nonlocal longest
        if seconds > longest:
            faulthandler.dump_traceback_later((longest := seconds) + ORPHAN_SECONDS, exit=True)
        try:
            reply = {"value": await user_code.call(partial(_make, call), seconds)}
        except user_code.TimedOutError as error:
            reply = {"failure": str(error), "is_late": True, "goes_on": await user_code.any_goes_on()}
        except user_code.TaskError as error:
            reply = {"failure": str(error)}
        _reply(replies, number, reply)

    def accept() -> None:
        for request in _read(requests):
            asyncio.run_coroutine_threadsafe(answer(*request), loop)
        _end()

    threading.Thread(target=accept, name="requests", daemon=True).start()
    while True:
        faulthandler.dump_traceback_later(longest + ORPHAN_SECONDS, exit=True)
        await asyncio.sleep(ORPHAN_SECONDS / 6)


def _read(requests: BinaryIO) -> Iterator[Request]:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(requests)


def _make(call: bytes) -> Any:
    function, learnt = pickle.loads(call)
    secrecy.inherit(*learnt)
    return function()


def _reply(replies: TextIO, number: int, reply: dict[str, Any]) -> None:
    """All that the user's code says leaves through here, so no secret in it reaches a model, a sample or a log."""
    print(json.dumps({"number": number, **{key: secrecy.hide(reply[key]) for key in reply}}), file=replies, flush=True)


def _end() -> None:
    """A function may have left a thread or a process behind. A worker leads its own group of processes."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # A function may print.
    secrecy.guard_output()
    if sys.argv[1] == "together":
        asyncio.run(serve_together(*pipes))
    else:
        serve_one_at_a_time(*pipes)
    _end()
