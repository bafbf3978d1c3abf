"""Runs the commands of a rendered SGLang pod as local processes. These tests need helm, and no cluster."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from kube import component, of_kind, render

from architectures import EXPERTS
from mopd.base.errors import CrashError
from mopd.config.config_file import load_config
from mopd.config.engines import SGLANG_SHARE
from mopd.config.resolved import resolve
from mopd.engines import Served, create_engine
from mopd.engines.sglang import liveness, nccl
from mopd.engines.sglang import server as sglang_server
from mopd.evaluation.trials import keeps_its_merge
from mopd.launch.pods.sglang_files import write_files
from support import write_adapter, write_model

KEY = "the-admin-key"
TEXT = '{{ fail "no" }} $(HOME) $$ `id` \'"\\ é 😀\nnext'
# In the server's place, this records how it was started and prints its arguments and the file with its key.
RECORDER = (
    "import json, os, sys; print(sys.argv, open(sys.argv[-1]).read()); "
    "json.dump([sys.argv[2:], os.environ['SGLANG_WARMUP_TIMEOUT']], open(sys.argv[1], 'w'))"
)


class Pod:
    """One role's pod, with a folder in the place of its mounts."""

    def __init__(self, config, role, folder):
        self.folder, self.record = folder, folder.parent / "record.json"
        self.recorder = [sys.executable, "-c", RECORDER, str(self.record)]
        documents = render({"config": config, "sglang": {"command": self.recorder}})
        (spec,) = (
            d["spec"]["template"]["spec"] for d in of_kind(documents, "Deployment").values() if component(d) == role
        )
        self.init = [container["name"] for container in spec["initContainers"]]
        self.containers = {container["name"]: container for container in spec["initContainers"] + spec["containers"]}
        folder.mkdir()
        self.config = folder / "config.yaml"
        self.config.write_text(self.local(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"]), "utf-8")

    def local(self, text):
        for path, local in (("/etc/mopd/", ""), ("/runs/", "runs/"), ("/tmp/sglang-", "sglang-")):
            text = text.replace(path, f"{self.folder}/{local}")
        return text

    def run(self, name):
        """Returns the container's log."""
        container = self.containers[name]
        assert {"name": "tmp", "mountPath": "/tmp"} in container["volumeMounts"]
        keys = [
            v["name"]
            for v in container["env"]
            if v.get("valueFrom", {}).get("secretKeyRef", {}).get("key") == "sglang-key"
        ]
        command = [self.local(part) for part in container["command"] + container.get("args", [])]
        environment = os.environ | dict.fromkeys(keys, KEY)
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def write_files(self, teachers):
        """Does the init container's work in this process."""
        overrides = [part for part in self.containers["sglang-files"]["args"] if "=" in part and part[0] != "-"]
        write_files(load_config(self.config, overrides), teachers, self.folder / "sglang-start")

    def started_locally(self, engine, served, timeouts):
        """What the recorder gets from a service under `mopd run`, with the pod's port and without the key's file."""
        with pytest.raises(CrashError, match="SGLang exited with status 0"):
            asyncio.run(create_engine(engine.model_copy(update={"command": self.recorder}), served, timeouts))
        (*arguments, _, _), timeout = json.loads(self.record.read_text())
        arguments[arguments.index("--port") + 1] = "30000"
        return arguments, timeout


def run_config(model, student=None, teacher=None, rollout=None):
    return {
        "student": {"model": model, **(student or {})},
        "teachers": {"a": {"model": model, **(teacher or {})}},
        "domains": {"a": {"train": "/data/a.jsonl"}},
        "rollout": rollout or {},
        "timeouts": {"startup": 123},
    }


@pytest.mark.parametrize("role", ["rollout", "teacher"])
def test_sglang_starts_in_a_pod_as_it_does_under_mopd_run_and_the_key_stays_out_of_files_and_logs(role, tmp_path):
    model = write_model(tmp_path / "model")
    adapter = write_adapter(tmp_path / "adapter", model, seed=0)
    flags = ["--max-total-tokens", 1_000_000, "--chat-template", TEXT]
    engine = {"type": "sglang", "tensor_parallel": 2, "memory_share": 0.5, "flags": flags, "admin_key_env": "MY_KEY"}
    student = {"tokenizer": model, "revision": "v1", "trust_remote_code": True, "lora": {"rank": 4}}
    tree = run_config(model, student, {"adapter": adapter, "engine": engine}, {"replicas": 3, "engine": engine})
    other = write_adapter(tmp_path / "other", model, seed=1)
    tree["teachers"]["b"], tree["domains"]["b"] = tree["teachers"]["a"] | {"adapter": other}, tree["domains"]["a"]
    pod = Pod(tree, role, tmp_path / "pod")
    logs = "".join(pod.run(name) for name in (*pod.init, "sglang"))
    (*arguments, flag, _), timeout = json.loads(pod.record.read_text())

    config = load_config(pod.config)
    served = {
        "rollout": Served(config.student, None, config.student.lora),
        "teacher": Served(config.teachers["a"].source, None, adapters={"a": adapter, "b": other}, frozen=True),
    }
    assert (arguments, timeout) == pod.started_locally(config.rollout.engine, served[role], config.timeouts)
    assert arguments[-4:] == ["--max-total-tokens", "1000000", "--chat-template", TEXT]
    assert arguments[arguments.index("--max-lora-rank") + 1] == {"rollout": "4", "teacher": "8"}[role]
    assert (flag, float(timeout)) == ("--config", 123) and KEY not in pod.record.read_text()
    assert '{"admin-api-key": "<redacted>"}' in logs and KEY not in logs
    assert not any(KEY.encode() in file.read_bytes() for file in pod.folder.rglob("*") if file.is_file())


def test_a_replica_that_receives_broadcasts_learns_sglangs_nccl(tmp_path):
    rollout = {"weights": "broadcast", "engine": {"type": "sglang"}}
    pod = Pod(run_config(write_model(tmp_path / "model"), rollout=rollout), "rollout", tmp_path / "pod")
    assert pod.init == ["sglang-files", "sglang-nccl"]
    for name in ("sglang-files", "rollout"):
        assert 'rollout.engine.admin_key_env="SGLANG_ADMIN_API_KEY"' in pod.containers[name]["args"]
    assert pod.containers["sglang-nccl"]["image"] == pod.containers["sglang"]["image"]
    pod.run("sglang-files")
    script = pod.folder / "sglang-start/print_nccl.py"
    assert script.read_text() == nccl.PRINT_NCCL
    (file,) = (v["value"] for v in pod.containers["rollout"]["env"] if v["name"] == nccl.FILE_VARIABLE)
    for program, version in (("print('2.30.1')", "2.30.1\n"), ("raise OSError('no NCCL')", "")):
        script.write_text(program)
        pod.run("sglang-nccl")
        assert Path(pod.local(file)).read_text() == version


def test_the_liveness_probe_fails_after_the_configs_allowance_and_leaves_the_cause(tmp_path):
    tree = run_config(write_model(tmp_path / "model"), teacher={"engine": {"type": "sglang"}})
    pod = Pod(tree | {"timeouts": {"teacher": 0.5}}, "teacher", tmp_path / "pod")
    pod.write_files(["a"])
    _, script = pod.containers["sglang"]["livenessProbe"]["exec"]["command"]
    settings, message = pod.folder / "sglang-start" / liveness.SETTINGS, tmp_path / "termination-log"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings.write_text(settings.read_text().replace("30000", str(silent.getsockname()[1])))
        command = [sys.executable, "-IS", pod.local(script)]  # It has only the standard library, as in SGLang's image.
        done = subprocess.run(command, env={"MOPD_CAUSE_FILE": message}, capture_output=True, text=True, timeout=60)
    cause = "SGLang generated no token for 0.5 s (timeouts.teacher)"
    assert (done.returncode, done.stderr.strip(), json.loads(message.read_text())["cause"]) == (1, cause, cause)
    assert {"name": sglang_server.IN_POD_VARIABLE, "value": "1"} in pod.containers["teacher"]["env"]


def test_sglang_is_given_a_hub_tokenizer_at_its_own_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(sglang_server, "fetch_files", lambda name, revision, _file: f"/cache/{name}@{revision}")
    monkeypatch.setattr(
        "mopd.prepare.merged_start.served_student", lambda config: config.student
    )  # It would ask the Hub.
    monkeypatch.setattr("mopd.text.tokenizer.Tokenizer", lambda *_: None)
    monkeypatch.setattr("mopd.engines.sglang.images.flags", lambda _: [])  # They depend on the Hub's config.
    student = {"revision": "v1", "tokenizer": "org/b", "tokenizer_revision": "v2"}
    pod = Pod(run_config("org/a", student, rollout={"engine": {"type": "sglang"}}), "rollout", tmp_path / "pod")
    pod.write_files([])
    pod.run("sglang")
    arguments = " ".join(json.loads(pod.record.read_text())[0])
    assert "--model-path org/a --tokenizer-path /cache/org/b@v2 --revision v1" in arguments
    assert f"--dtype bfloat16 --mem-fraction-static {SGLANG_SHARE}" in arguments


@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_the_trainer_and_rollout_both_know_that_the_server_waits_for_the_merge(role, tmp_path, monkeypatch):
    """Or else the trainer would wait for a trial, and the server for the merge that comes after it."""
    model = write_model(tmp_path / "model", kind="qwen3_moe", **EXPERTS)
    tree = run_config(model, {"lora": {}, "merge": {"scale": 1}}, rollout={"engine": {"type": "sglang"}})
    documents = render({"config": tree})
    (workload,) = (d for d in of_kind(documents, "Job", "Deployment").values() if component(d) == role)
    container = workload["spec"]["template"]["spec"]["containers"][0]
    for variable in (v for v in container["env"] if v["name"] == sglang_server.IN_POD_VARIABLE):
        monkeypatch.setenv(variable["name"], variable["value"])
    (file := tmp_path / "config.yaml").write_text(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"])
    overrides = [part for part in container["args"] if "=" in part and part[0] != "-"]
    assert keeps_its_merge(resolve(load_config(file, overrides)))
