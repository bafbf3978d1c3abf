"""Real pods train tiny random models, and are taken away meanwhile."""

import json

import pytest
from kube import component, until

from support import write_adapter

UPDATES = 30
CALL_THE_BUFFER = """
import grpc
try:
    grpc.insecure_channel("mopd-buffer:7410").unary_unary("/mopd.v1.BufferService/Open")(b"", timeout=30)
except grpc.RpcError as error:
    print(error.code().name)
"""
SCRAPE = """
import http.client, socket
server = http.client.HTTPConnection(socket.gethostname(), {port})
server.request("GET", "/metrics")
print(server.getresponse().read().decode())
"""


@pytest.mark.timeout(1200)
def test_a_run_survives_the_loss_of_each_kind_of_pod(namespace, tiny):
    config = tiny.values["config"]
    config["restarts"] = 0  # One spent retry would fail the Job.
    config["log_level"] = "debug"
    config["domains"]["a"] |= {"task": "./reward.py:paced", "grade_training": True}
    config["training"] |= {"updates": UPDATES, "ranks": 2, "max_lag": 0, "eval_every": 0, "checkpoint_every": 0}
    config["rollout"]["replicas"] = 2
    tiny.values["trainer"] = {"nodes": 2}
    namespace.install(tiny.values)
    tiny.advance(1)

    assert namespace.helm("test", "mopd", "--logs").stdout.count("refuses a call without it") == 5
    assert (
        namespace.kubectl("exec", tiny.trainer(0), "--", "python", "-c", CALL_THE_BUFFER).stdout == "UNAUTHENTICATED\n"
    )

    rollouts = until("both replicas", lambda: len(ready := namespace.ready_pods("rollout")) == 2 and ready)
    namespace.kubectl("delete", "pod", rollouts[0])
    for role in ("teacher", "buffer"):
        tiny.delete(namespace.ready_pods(role)[0])
    tiny.delete(tiny.trainer(1))
    before = tiny.trainer(0)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": before}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{before}/eviction"
    namespace.kubectl("create", "--raw", path, "--filename=-", text=json.dumps(eviction))
    tiny.shell("touch /runs/hurry")
    tiny.assert_whole(UPDATES)
    tiny.wait_until_idle()

    # Three starts, and each stop saved a checkpoint: no update was made twice.
    events = tiny.read("logs/mopd-trainer-*.log")
    assert [(event["service"], event["event"]) for event in events].count(("trainer-0", "starting")) == 3
    assert sorted(event["update"] for event in events if event["event"] == "update") == list(range(1, UPDATES + 1))
    (replacement,) = {
        name.removesuffix(".log") for name in tiny.shell("ls /runs/mopd/logs").split() if "rollout" in name
    } - {*rollouts}
    assert "generated" in [event["event"] for event in tiny.read(f"logs/{replacement}.log")]
    sample = next(event["sample"] for event in events if event["event"] == "trained")
    story = tiny.shell(f"""grep -l '"{sample}"' /runs/mopd/logs/*""")
    assert all(role in story for role in ("rollout", "teacher", "buffer", "trainer"))
    assert f"completed {UPDATES} updates" in namespace.helm("test", "mopd", "--logs").stdout

    namespace.helm("uninstall", "mopd", "--wait")
    (claim,) = namespace.get("pvc")
    assert component(claim) == "run" and "deletionTimestamp" not in claim["metadata"]


@pytest.mark.timeout(600)
def test_auto_chooses_in_pods_and_goes_back_without_spending_a_retry(namespace, tiny):
    config = tiny.values["config"] | {"strategy": "auto", "restarts": 0}
    config["domains"]["b"]["teacher"] = "left"
    config["teachers"]["left"]["extrapolate"] = {"reference": config["student"]["model"]}
    config["training"] |= {"updates": 2, "ranks": 2, "learning_rate": 0.6, "eval_every": 0, "max_lag": 0}
    namespace.install(tiny.values | {"config": config, "trainer": {"nodes": 2}})
    tiny.assert_whole(2)
    rows = [(row.get("teacher_warmup"), row["learning_rate"]) for row in tiny.read("metrics.jsonl")]
    assert rows == [(True, pytest.approx(0.2)), (None, pytest.approx(0.1))]
    assert "progress" in [event["event"] for event in tiny.read("logs/mopd-teacher-left-reference-*.log")]


@pytest.mark.timeout(600)
def test_adapters_on_one_base_are_served_by_one_pod(namespace, tiny, tmp_path):
    config = tiny.values["config"]
    config["log_level"] = "debug"
    for seed, (name, teacher) in enumerate(config["teachers"].items()):
        adapter = write_adapter(tmp_path / f"{name}-adapter", tmp_path / "student", seed)
        namespace.kubectl("cp", adapter, f"shell:/runs/inputs/{name}-adapter")
        teacher |= {"model": config["student"]["model"], "adapter": f"/runs/inputs/{name}-adapter"}
    namespace.install(tiny.values)
    tiny.assert_whole(3)
    assert len(namespace.get("deployments", "teacher")) == 1
    assert {event["domain"] for event in tiny.read("logs/mopd-teacher-*.log") if event["event"] == "scored"} == {
        "a",
        "b",
    }


@pytest.mark.timeout(600)
def test_bad_input_fails_at_once_with_its_cause_and_an_upgrade_mends_it(namespace, tiny):
    config = tiny.values["config"]
    config["objective"] = {"type": "grpo", "group_size": 2}
    # The run that follows also shows that the keys for users' own data work in pods.
    config["student"]["merge"] = {"scale": "auto"}
    config["domains"]["a"] = {
        "train": "/runs/inputs/rows.csv",
        "holdout": 4,
        "system_prompt": "1",
        "prompt_template": "{{ text }}",
        "completion_template": "{{ answer }}",
        "task": "./reward.py:varied",
        "max_tokens": 2,
        "samples_per_update": 8,
    }
    config["domains"]["b"] = {"eval": config["domains"]["b"]["eval"], "task": "math", "fields": {"label": "completion"}}
    config["training"] = {"epochs": 1.5, "device": "cpu"}
    config |= {"evaluation": {"samples": 2, "temperature": 1, "top_p": 0.9}, "tracking": {"keep_rollouts": True}}
    right, config["domains"]["a"]["train"] = config["domains"]["a"]["train"], "/runs/inputs/missing.jsonl"
    namespace.install(tiny.values)
    ending = until("the Job to end", tiny.ending)
    assert (ending["type"], ending["reason"]) == ("Failed", "PodFailurePolicy")
    (pod,) = namespace.get("pods", "trainer")
    ended = pod["status"]["containerStatuses"][0]["state"]["terminated"]
    last_line = namespace.kubectl("logs", pod["metadata"]["name"], "--tail=1").stdout
    assert ended["exitCode"] == 2
    for line in (last_line, ended["message"]):
        assert "domains.a.train" in json.loads(line)["cause"] and "missing.jsonl" in json.loads(line)["cause"]
    tiny.wait_until_idle()

    def can(*action):
        account = f"--as=system:serviceaccount:{namespace.name}:mopd-watcher"
        return namespace.kubectl("auth", "can-i", account, *action, check=False).stdout.strip() == "yes"

    assert can("patch", "deployments/mopd-rollout", "--subresource=scale")
    assert not (can("patch", "deployments/mopd-rollout") or can("get", "secrets/mopd") or can("list", "jobs"))

    def secret():
        return json.loads(namespace.kubectl("get", "secret/mopd", "--output=json").stdout)["data"]

    before = secret()
    config["domains"]["a"]["train"] = right
    namespace.install(tiny.values)
    assert secret() == before
    assert until("the Job to end", tiny.ending)["type"] == "Complete"
    assert len(tiny.read("metrics.jsonl")) == 3 and len(tiny.read("samples/rollouts-*")) == 24
    summary = json.loads(tiny.shell("cat /runs/mopd/summary.json"))
    assert len(summary["merge"]["trials"]) == 3 and [s["failed"] for s in summary["eval"].values()] == [0, 0]
    assert [(s["prompts"], list(s["pass_at_k"])) for s in summary["eval"].values()] == [
        (4, ["1", "2"]),
        (6, ["1", "2"]),
    ]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_roles_take_turns_in_one_pod_which_outlasts_a_service_and_is_replaced(namespace, tiny):
    config = tiny.values["config"] | {"placement": "turns", "restarts": 1}
    config["domains"]["a"] |= {"task": "./reward.py:paced", "grade_training": True}
    config["training"] |= {"updates": UPDATES, "eval_every": 0, "checkpoint_every": 0}
    namespace.install(tiny.values | {"config": config})
    tiny.advance(1)
    assert {component(item) for item in namespace.get("deployments")} == {"buffer", "redis", "watcher"}
    assert namespace.helm("test", "mopd", "--logs").stdout.count("refuses a call without it") == 2

    def python(code):
        return namespace.kubectl("exec", tiny.trainer(0), "--", "python", "-c", code).stdout

    def events(name, kind):
        return [event for event in tiny.read(f"logs/{name}.log") if event["event"] == kind]

    for port, role in ((8081, "rollout"), (8082, "teacher")):
        assert f"mopd_{role}_" in python(SCRAPE.format(port=port))
    assert events("rollout-0", "ready")[0]["address"].startswith("127.0.0.1:")

    pod = tiny.trainer(0)
    python(f"import os; os.kill({events('rollout-0', 'starting')[-1]['pid']}, 9)")
    until("rollout to start again", lambda: len(events("rollout-0", "ready")) == 2)
    tiny.advance(1)
    assert tiny.trainer(0) == pod
    namespace.kubectl("delete", "pod", pod)
    tiny.shell("touch /runs/hurry")
    tiny.assert_whole(UPDATES)
    tiny.wait_until_idle()
    assert not tiny.job()["status"].get("failed")
    (restart,) = events("mopd-trainer-*", "restarting")
    assert restart["cause"].startswith("rollout-0 was killed by SIGKILL")
    # The stop saved a checkpoint, so no update was made twice.
    assert sorted(event["update"] for event in events("mopd-trainer-*", "update")) == list(range(1, UPDATES + 1))
    assert len(events("teacher-left", "starting")) == 2
