"""`mopd submit`, `status` and `fetch`, as a user runs them."""

import json
from pathlib import Path

import pytest
import yaml
from kube import CHART, ROOT, SITE_VALUES, run, until
from safetensors.torch import load_file

from launching import mopd, read_json, read_lines
from mopd.launch.cluster.fetch import reader_pod
from mopd.launch.cluster.site import load_site
from support import recipe, write_model

# It holds the run in its first update until the test has seen it there.
REWARD = """
import os, socket, time
from points import POINTS

def score(response, row):
    while "rollout" in socket.gethostname() and not os.path.exists("/data/go"):
        time.sleep(0.2)
    return POINTS  # {{ .Release.Name }} $(HOME)
"""


def write_site(folder, namespace, **changes):
    """For the current context, with its default storage class."""
    values = yaml.safe_load(Path(SITE_VALUES).read_text()) if SITE_VALUES else {}
    images, storage = values.setdefault("images", {}), values.pop("storage", {})
    classes = namespace.get("storageclasses")
    default = [c["metadata"]["name"] for c in classes if 'is-default-class": "true"' in json.dumps(c["metadata"])]
    site = {
        "context": run("kubectl", "config", "current-context").stdout.strip(),
        "namespace": namespace.name,
        "images": {
            "registry": images.pop("registry", "localhost"),
            "tag": images.pop("tag", yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]),
        },
        "storage": {
            "storage_class": storage.get("storageClass") or default[0],
            "size": "1Gi",
            "access_mode": "ReadWriteOnce",
        },
        "pools": {"services": {"node_selector": {}}, "workers": {"node_selector": {}, "gpus_per_node": 0}},
        "values": values,
    }
    (folder / "site.yaml").write_text(yaml.safe_dump(site | changes))
    return folder / "site.yaml"


def start_shell(namespace, site):
    """A pod in which the new claim `data` is /runs."""
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    storage["storageClassName"] = site.storage.storage_class
    pod = reader_pod(site, "data", None) | {"metadata": {"name": "shell"}}
    del pod["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"]
    del pod["spec"]["containers"][0]["volumeMounts"][0]["readOnly"]
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": storage}
    namespace.apply(claim, pod)
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod/shell")


@pytest.mark.timeout(900)
def test_a_run_with_the_users_task_is_submitted_watched_and_fetched(namespace, tmp_path, monkeypatch):
    inputs = tmp_path / "data/inputs"
    models = {name: write_model(inputs / name, seed) for seed, name in enumerate(["student", "left"])}
    config = recipe(inputs, models | {"right": None})
    del config["teachers"]["right"], config["domains"]["b"], config["domains"]["a"]["eval"]
    config["domains"]["a"] |= {"task": "reward.py:score", "grade_training": True}
    config |= {"output": "runs/tiny", "timeouts": {"reward": 600}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "points.py").write_text("POINTS = 0.625")
    site = write_site(tmp_path, namespace, volumes=[{"claim": "data", "path": "/data", "local_path": "data"}])
    monkeypatch.setenv("MOPD_SITE", str(site))
    submit = ["submit", tmp_path / "run.yaml", "training.updates=2", "--submit"]

    def ended():
        (job,) = namespace.get("jobs")
        return any(condition["type"] in ("Complete", "Failed") for condition in job["status"].get("conditions", []))

    assert "volumes.0.claim: there is no claim data" in mopd(*submit, status=2).stderr
    start_shell(namespace, load_site(site))
    mopd(*submit, "objective.type=sft")  # One pod, which finds that the data is not there yet.
    until("the Job to fail", ended)
    assert "tiny: failed: domains.a.train" in mopd("status").stdout

    namespace.kubectl("cp", inputs, "shell:/runs/inputs")
    assert "Shipped code: reward.py, points.py" in mopd(*submit).stdout
    (job,) = namespace.get("jobs")
    assert "the run tiny is live" in mopd(*submit, "seed=1", status=2).stderr
    assert [again["metadata"]["uid"] for again in namespace.get("jobs")] == [job["metadata"]["uid"]]

    logs = ("logs", f"job/{job['metadata']['name']}")
    until("the trainer to listen", lambda: '"ready"' in namespace.kubectl(*logs, check=False).stdout)
    status = mopd("status").stdout
    assert "tiny: running, update 0/2" in status and "mopd-tiny-rollout" in status
    namespace.kubectl("exec", "shell", "--", "touch", "/runs/go")
    until("the Job to end", ended)
    assert "tiny: completed" in mopd("status", "tiny").stdout

    namespace.helm("uninstall", "tiny", "--wait", "--cascade=foreground")
    assert "tiny: uninstalled" in mopd("status").stdout
    dest = tmp_path / "results"
    mopd("fetch", "tiny", dest)
    assert read_json(dest / "summary.json")["status"] == "completed"
    assert [(row["update"], row["reward"]) for row in read_lines(dest / "metrics.jsonl")] == [(1, 0.625), (2, 0.625)]
    assert {log.name.split("-")[2] for log in (dest / "logs").iterdir()} == {"buffer", "rollout", "teacher", "trainer"}
    assert any((dest / "samples").iterdir()) and not (dest / "checkpoints").exists()
    trained, initial = (load_file(folder / "model.safetensors") for folder in (dest / "model", inputs / "student"))
    assert trained.keys() == initial.keys() and not trained["lm_head.weight"].equal(initial["lm_head.weight"])
    until("the reader to go", lambda: [pod["metadata"]["name"] for pod in namespace.get("pods")] == ["shell"], 60)


def test_a_run_is_submitted_only_if_each_pod_has_a_node(namespace, gpu_pool, tmp_path):
    pool = {"node_selector": {"pool": gpu_pool}, "tolerations": [{"operator": "Exists"}]}
    storage = {"storage_class": gpu_pool, "size": "1Ti", "access_mode": "ReadWriteMany"}
    pools = {"services": pool, "workers": pool | {"gpus_per_node": 8}}
    site = write_site(tmp_path, namespace, pools=pools, storage=storage)
    submit = ["submit", ROOT / "recipes/campaign.yaml", "--site", site, "--submit"]

    def mark_ready():
        """A cluster soon marks a node without a kubelet as not ready again."""
        ready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        namespace.kubectl("patch", "node", f"{gpu_pool}-a", f"{gpu_pool}-b", "--subresource=status", f"--patch={ready}")

    # With a GPU taken on each node, 14 are free, but the trainer's 8 are nowhere.
    for letter in "ab":
        pod = reader_pod(load_site(site), "none", None) | {"metadata": {"name": f"other-{letter}"}}
        pod["spec"] |= {"nodeName": f"{gpu_pool}-{letter}"}
        pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 1
        namespace.apply(pod)
    mark_ready()
    refusal = mopd(*submit, "rollout.replicas=1", status=1)
    assert "Total: 12 GPUs" in refusal.stdout
    assert "mopd-campaign-trainer" in refusal.stderr and "2 nodes with 7 of the 8 GPUs free" in refusal.stderr
    namespace.kubectl("delete", "pods", "--all", "--force")

    namespace.kubectl("create", "quota", "team", "--hard=requests.nvidia.com/gpu=15")
    until("the quota to count", lambda: namespace.get("quota")[0]["status"].get("used"), 60)
    assert "needs 16 GPUs, and the quota team has 15 left" in mopd(*submit, status=1).stderr
    namespace.kubectl("delete", "quota", "team")
    assert not namespace.get("jobs,deployments,pvc,secrets")

    def asked():
        containers = [container for pod in namespace.get("pods") for container in pod["spec"]["containers"]]
        return sum(int(c["resources"].get("limits", {}).get("nvidia.com/gpu", 0)) for c in containers)

    mark_ready()
    assert "Total: 16 GPUs" in mopd(*submit).stdout
    until("the pods to ask for the plan's GPUs", lambda: asked() == 16, 60)
    assert "campaign: starting" in mopd("status", "--site", site).stdout
    namespace.helm("uninstall", "campaign")
    namespace.kubectl("delete", "pods", "--all", "--force")  # No kubelet will see them off.


def test_the_plan_refuses_a_misspelt_chart_value_and_shows_no_secret(tmp_path):
    values = {"mesh": {"enabld": True}, "redis": {"url": "redis://:hunter2@db"}}
    (tmp_path / "site.yaml").write_text((ROOT / "recipes/site.yaml").read_text() + yaml.safe_dump({"values": values}))
    result = mopd("submit", ROOT / "recipes/campaign.yaml", "--site", tmp_path / "site.yaml", status=2)
    assert "site.yaml" in result.stderr and "enabld" in result.stderr and "hunter2" not in result.stderr
