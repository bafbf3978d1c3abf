"""`mopd submit`, `status` and `fetch`, as a user runs them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from kube import CHART, ROOT, SITE_VALUES, of_kind, render, run, until
from safetensors.torch import load_file

from launching import mopd, read_json, read_lines
from mopd.demo import puzzle_data, tiny_model
from mopd.launch.cluster.volume import RunVolume
from pictured_runs import assert_pictures_were_seen, write_pictured_run
from support import recipe, write_model

# It gives less after the first checkpoint. After the second, it holds the run until the test lets it go.
REWARD = """
import os, time
from pathlib import Path
from rules.points import POINTS

def score(response, row):
    while os.path.exists("/runs/tiny/checkpoints/update-000002") and not os.path.exists("/data/go"):
        time.sleep(0.2)
    bonus = float((Path(__file__).parent / "bonus.txt").read_text())
    return POINTS + bonus * (not os.path.exists("/runs/tiny/checkpoints/update-000001"))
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


def shell_pod(name, values):
    """One of the pods that mopd reaches a volume through."""
    (volume,) = RunVolume.among(render(values))
    return volume.pod("upload") | {"metadata": {"name": name}}


def start_shell(namespace, claim):
    """A pod in which a new claim is /runs."""
    storage = of_kind(render({"storage": {"size": "1Gi"}}), "PersistentVolumeClaim")["mopd-run"]["spec"]
    pod = shell_pod("shell", {"storage": {"existingClaim": claim, "accessMode": "ReadWriteMany"}})
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim}, "spec": storage}, pod
    )
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod/shell")


def weights(folder):
    return load_file(folder / "model.safetensors")


def differ(first, second):
    assert first.keys() == second.keys()
    return not first["lm_head.weight"].equal(second["lm_head.weight"])


@pytest.mark.timeout(900)
def test_the_tutorial_takes_one_config_to_a_fetched_student_in_three_commands(namespace, tmp_path):
    section = (ROOT / "docs/tutorial.md").read_text().split("Train on Kubernetes\n")[1]
    files, commands = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert len(commands.splitlines()) <= 3

    # The demo's data and its kind of model, untrained. Only this user can read them.
    demo = tmp_path / "runs/demo"
    puzzle_data.write(demo / "data")
    for seed, stage in enumerate(["base", "graph_color"]):
        tiny_model.write(demo / "stages" / stage / "model", puzzle_data.words(), seed, layers=1)
    run("chmod", "-R", "go=", demo)

    # This cluster takes the place of kind's, under its name and with the values that it needs in every release.
    kubeconfig = json.loads(run("kubectl", "config", "view", "--minify", "--flatten", "--output=json").stdout)
    kubeconfig["contexts"][0]["name"] = "kind-kind"
    kubeconfig["contexts"][0]["context"]["namespace"] = namespace.name
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig | {"current-context": ""}))
    (tools := tmp_path / "tools").mkdir()
    if SITE_VALUES:
        more = f'case $1 in install | template) set -- "$@" --values="{Path(SITE_VALUES).resolve()}";; esac'
        (tools / "helm").write_text(f'#!/bin/sh\n{more}\nexec "{shutil.which("helm")}" "$@"\n')
        (tools / "helm").chmod(0o755)
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = ["env", "--unset=MOPD_SITE", f"--chdir={tmp_path}", f"PATH={path}", f"KUBECONFIG={tmp_path}/kubeconfig"]

    result = run(*env, "bash", "-euc", files + commands, seconds=850)
    print(result.stdout, result.stderr)
    assert f"Using context kind-kind, namespace {namespace.name}." in result.stderr
    assert re.search(r"^colors: (starting|running)", result.stdout, re.MULTILINE)
    dest = tmp_path / "runs/fetched"
    summary, manifest = read_json(dest / "summary.json"), read_json(dest / "manifest.json")
    assert (summary["status"], summary["updates"], summary["failed_rewards"]) == ("completed", 10, 0)
    assert manifest["config"]["domains"]["graph_color"]["task"].endswith("/reward.py:edges")
    assert summary["eval"]["graph_color"]["prompts"] == 50 and summary["eval"]["graph_color"]["final"] is not None
    assert differ(weights(dest / "model"), weights(demo / "stages/base/model"))
    assert {"buffer", "rollout", "teacher", "trainer"} <= {log.name.split("-")[2] for log in (dest / "logs").iterdir()}


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_run_with_local_files_is_fetched_while_live_stopped_finished_and_extended(namespace, tmp_path, monkeypatch):
    models = {name: write_model(tmp_path / name, seed) for seed, name in enumerate(["student", "left"])}
    config = recipe(tmp_path, models | {"right": None})
    del config["teachers"]["right"], config["domains"]["b"]
    config["domains"]["a"] |= {"task": "reward.py:score", "grade_training": True, "eval": "/data/dev.jsonl"}
    config["training"] |= {"updates": 4, "checkpoint_every": 1, "keep_checkpoints": 6, "eval_every": 1}
    config |= {"output": "runs/tiny", "timeouts": {"reward": 600, "shutdown": 5}}
    (tmp_path / "rules").mkdir()
    files = {"reward.py": REWARD, "rules/__init__.py": "", "rules/points.py": "POINTS = 0.5", "bonus.txt": "0.125"}
    for name, text in (files | {"run.yaml": yaml.safe_dump(config), ".env": "KEY=hunter2"}).items():
        (tmp_path / name).write_text(text)
    run("chmod", "-R", "go=", tmp_path)
    volumes = [{"claim": "data", "path": "/data"}]
    site = write_site(tmp_path, namespace, volumes=volumes)
    submit, dest = ["submit", tmp_path / "run.yaml", "--site", site, "--submit"], tmp_path / "results"
    monkeypatch.delenv("MOPD_SITE", raising=False)

    def fetch(*options, **more):
        return mopd("fetch", "tiny", dest, "--namespace", namespace.name, *options, seconds=700, **more)

    assert "volumes.0.claim: there is no claim data" in mopd(*submit, status=2).stderr
    start_shell(namespace, "data")
    assert "Uploaded" in mopd(*submit, "objective.type=sft").stdout  # It finds that the volume lacks its rows.
    assert "tiny: failed: domains.a.eval" in fetch("--wait=10", status=1).stdout

    run("chmod", "a+r", tmp_path / "a-dev.jsonl")
    namespace.kubectl("cp", tmp_path / "a-dev.jsonl", "shell:/runs/dev.jsonl")
    assert "has all the inputs already" in mopd(*submit).stdout
    (job,) = namespace.get("jobs")
    assert "the run tiny is live" in mopd(*submit, "seed=1", status=2).stderr
    assert [again["metadata"]["uid"] for again in namespace.get("jobs")] == [job["metadata"]["uid"]]

    look = ["exec", f"job/{job['metadata']['name']}", "--", "ls", "/runs/tiny/checkpoints"]
    until("two checkpoints", lambda: "\nupdate-000002" in namespace.kubectl(*look, check=False).stdout, 600)
    assert "tiny: running, update" in mopd("status", "--site", site).stdout
    assert "checkpoint of update 1. The run has not finished." in fetch("--best").stdout
    best = weights(dest / "model")
    assert differ(best, weights(tmp_path / "student"))

    namespace.helm("uninstall", "tiny", "--wait", "--cascade=foreground")
    assert "tiny: uninstalled" in mopd("status", "--namespace", namespace.name).stdout
    assert re.search("checkpoint of update [23]", fetch().stdout)
    assert differ(last := weights(dest / "model"), best)
    assert "those that it has: 1, 2" in fetch("--update=9", status=2).stderr

    # Another placement changes the claim's annotation, which Helm must own although mopd made the claim.
    pool = {"node_selector": {"kubernetes.io/os": "linux"}}
    write_site(tmp_path, namespace, volumes=volumes, pools={"services": pool, "workers": pool | {"gpus_per_node": 0}})
    (dest / "model/README.md").write_text("mine")
    namespace.kubectl("exec", "shell", "--", "touch", "/runs/go")
    for updates in (4, 5):
        assert "has all the inputs already" in mopd(*submit, f"training.updates={updates}").stdout
        assert "is the run's final model" in fetch("--wait=10").stdout
        assert differ(last, last := weights(dest / "model"))
        rewards = [row["reward"] for row in read_lines(dest / "metrics.jsonl")]
        assert (len(rewards), rewards[0], rewards[-1]) == (updates, 0.625, 0.5)
    assert (dest / "model/README.md.kept").read_text() == "mine"
    assert any('"resumed"' in log.read_text() for log in (dest / "logs").iterdir())
    until(
        "mopd's own pods to go",
        lambda: not re.search("mopd-(upload|fetch|export)", namespace.kubectl("get", "pods").stdout),
        60,
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pictures_in_files_and_in_rows_reach_rollout_the_teacher_and_the_trainer(namespace, tmp_path, monkeypatch):
    monkeypatch.delenv("MOPD_SITE", raising=False)
    config = write_pictured_run(tmp_path)
    run("chmod", "-R", "go=", tmp_path)
    mopd("submit", config, "--site", write_site(tmp_path, namespace), "--submit")
    mopd("fetch", "seeing", tmp_path / "results", "--namespace", namespace.name, "--wait=10", seconds=700)
    assert_pictures_were_seen(tmp_path, tmp_path / "results")


def test_a_release_on_a_shared_claim_is_fetched_after_an_uninstall_with_no_site_file(namespace, tmp_path, monkeypatch):
    monkeypatch.delenv("MOPD_SITE", raising=False)
    start_shell(namespace, "shared")
    namespace.kubectl("exec", "shell", "--", "sh", "-c", "mkdir -p /runs/mine/logs; echo line > /runs/mine/logs/a.log")
    storage = {"existingClaim": "shared", "folder": "mine"}
    namespace.apply(*(item for item in render({"storage": storage}) if "helm.sh/resource-policy" in str(item)))
    assert "mopd: uninstalled" in mopd("status", "-n", namespace.name).stdout
    result = mopd("fetch", "mopd", tmp_path / "dest", "-n", namespace.name)
    assert (tmp_path / "dest/logs/a.log").read_text() == "line\n" and "has no checkpoint yet" in result.stderr
    assert "no volume holds a run mine" in mopd("fetch", "mine", tmp_path, "-n", namespace.name, status=2).stderr
    site = write_site(tmp_path, namespace, storage={"claim": "shared", "access_mode": "ReadWriteOnce"})
    mopd("fetch", "mine", tmp_path / "by-site", "--site", site)
    assert (tmp_path / "by-site/logs/a.log").read_text() == "line\n"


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
        pod = shell_pod(f"other-{letter}", {"storage": {"accessMode": "ReadWriteMany"}})
        pod["spec"] |= {"nodeName": f"{gpu_pool}-{letter}", "tolerations": pool["tolerations"]}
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
