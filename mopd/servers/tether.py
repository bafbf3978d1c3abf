"""Runs a command, and ends it with all that it has started once its standard input is closed.

The MCP SDK starts a server in a session of its own, which no kill of a worker reaches. This runs with no packages.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 1.0

if __name__ == "__main__":
    server = subprocess.Popen(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.close(1)  # The client then notices when the server ends.
    watch = select.poll()
    watch.register(0, select.POLLHUP)
    watch.poll()
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        os.killpg(os.getpid(), number)
