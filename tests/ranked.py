"""Runs a test's worker on several ranks."""

import os
import subprocess
import sys

from mopd.launch.local.layout import torchrun


def run_ranks(worker, ranks, scratch, *arguments, nodes=1):
    """`worker` is a module. Each of the `nodes` is a torchrun agent with `ranks` ranks, and they meet in `scratch`."""
    command, environment = torchrun(ranks, scratch)
    command = [part.replace("--nnodes=1", f"--nnodes={nodes}") for part in command] + [worker.__file__, *arguments]
    # With more threads, each rank would take every core, and spin while it waits for the others.
    environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    agents = [subprocess.Popen(command, env=environment) for _ in range(nodes)]
    assert [agent.wait() for agent in agents] == [0] * nodes
