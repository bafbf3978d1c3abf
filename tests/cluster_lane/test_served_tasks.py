"""A run in pods uses real MCP and OpenEnv servers, from a command and behind a Service."""

import json

import pytest
from kube import ROOT, of_kind, render, until
from releases import Run

from episodes.tool_calling import write_caller
from support import write_rows

LANE, TOKEN = ROOT / "tests/server_lane", "a-key-9f8e7d6c5b4a"
PORTS = {"mcp": 8000, "openenv": 8001}
VARIABLES = [{"secretRef": {"name": "servers"}}]
# The lane's servers take a socket. A client that comes while one starts waits for it.
SERVE = """
import os, socket, sys
listener = socket.create_server(("", {port}))
listener.set_inheritable(True)
os.execv(sys.executable, [sys.executable, "/runs/inputs/{kind}_server.py", str(listener.fileno())])
"""


def servers(values):
    """A pod with both servers, its Service, and the Secret that has their key."""
    documents, labels = render(values), {"app": "servers", "mopd/volume": "mopd-run"}
    (pod,) = of_kind(documents, "Pod").values()  # `helm test`'s has the volume, and the right node.
    image = of_kind(documents, "Deployment")["mopd-rollout"]["spec"]["template"]["spec"]["containers"][0]["image"]
    common = pod["spec"]["containers"][0] | {"image": image, "args": [], "env": [], "envFrom": VARIABLES}
    pod["metadata"] = {"name": "servers", "labels": labels}
    pod["spec"]["terminationGracePeriodSeconds"] = 0
    pod["spec"]["containers"] = [
        common
        | {"name": kind, "command": ["python", "-c", SERVE.format(kind=kind, port=port)], "resources": {}}
        | {"readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1}}
        for kind, port in PORTS.items()
    ]
    named = {"apiVersion": "v1", "metadata": {"name": "servers"}}
    ports = [{"name": kind, "port": port} for kind, port in PORTS.items()]
    variables = {"SERVER_TOKEN": TOKEN, "SERVER_FOLDER": "/tmp", "SERVER_ONLY_ADDS": "1"}
    service = named | {"kind": "Service", "spec": {"clusterIP": "None", "selector": labels, "ports": ports}}
    return named | {"kind": "Secret", "stringData": variables}, service, pod


def served_values(folder):
    """Writes the files that /runs/inputs must have."""
    write_caller(folder / "model")
    write_rows(folder / "rows.jsonl", [{"prompt": str(n), "label": "5", "secret": "5"} for n in range(8)])
    for name in ("guard.py", "mcp_server.py", "openenv_server.py"):
        (folder / name).write_text((LANE / name).read_text())
    rows, key = {"train": "/runs/inputs/rows.jsonl", "samples_per_update": 48}, {"api_key_env": "SERVER_TOKEN"}
    domains = {
        "http": rows | {"task": "exact", "tools": [{"mcp": f"http://servers:{PORTS['mcp']}/mcp", **key}]},
        "command": rows | {"task": "exact", "tools": [{"mcp": ["python", "./mcp_server.py"]}]},
        "game": rows | {"task": {"openenv": f"http://servers:{PORTS['openenv']}", "observation": "text", **key}},
    }
    config = {
        "student": {"model": "/runs/inputs/model"},
        "domains": domains,
        "objective": {"type": "grpo", "group_size": 4},
        "sampling": {"max_tokens": 3, "max_turns": 3},
        "training": {"updates": 2, "max_lag": 0, "learning_rate": 1e-3, "device": "cpu"},
    }
    files = {"mcp_server.py": (LANE / "mcp_server.py").read_text()}
    return {"config": config, "files": files, "workers": {"envFrom": VARIABLES}}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_in_pods_calls_tools_and_plays_episodes_on_servers(namespace, tmp_path):
    run = Run(namespace, values := served_values(tmp_path))
    namespace.kubectl("cp", tmp_path, "shell:/runs/inputs")
    namespace.apply(*servers(values))
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod/servers")
    namespace.install(values)

    assert until("the Job to end", run.ending)["type"] == "Complete"
    summary, updates = json.loads(run.shell("cat /runs/mopd/summary.json")), run.read("metrics.jsonl")
    assert (summary["updates"], summary["ledger"]["dropped"]) == (2, {})
    for name in ("http", "command"):
        counts = [update["domains"][name]["metrics"] for update in updates]
        assert sum(count["tool_calls"] - count["tool_errors"] for count in counts) > 0
        assert not any(count["tool_errors.exception"] or count["tool_errors.timeout"] for count in counts)
    assert [update["domains"]["game"]["metrics"] for update in updates] == [{"invalid_actions": 0}] * 2
    assert not run.shell(f"grep -rl {TOKEN} /runs/mopd || true")
