"""Starts a real inference server for a lane."""

import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from mopd.base.system import kill_family

VLLM_ENVIRONMENT = {
    # Without these two it would probe a public route, and listen on every interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def serving(command, ready_url, log, **options):
    """The block begins once the URL answers. `options` are those of `Popen`."""
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 600
        while True:
            with suppress(OSError), urllib.request.urlopen(ready_url, timeout=5):
                break
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)
        yield
    finally:
        kill_family(server.pid)
        server.wait()
