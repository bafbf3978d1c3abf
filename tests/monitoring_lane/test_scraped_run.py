"""One real run under a real Prometheus. It trains, stalls on a frozen teacher, and then completes.

Its services are processes, and the watcher's pod is made up. tests/cluster_lane/test_monitoring.py has real pods.
"""

import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from monitoring import FULLNAME, NAMESPACE, RELEASE, VARIABLES, interpolate, of_kind, panels, render, workloads

from launching import read_json, read_lines
from mopd.base.system import free_ports
from mopd.launch.pods.exporter import Exporter
from observing import LEGEND, META, dashboard_files, meta, running_prometheus, scrape_config
from support import puzzle_rows, recipe, write_rows

UPDATES = 40
STALL = 10  # seconds, which stand in for the minutes of the alerts and the panels
WINDOW = f"{STALL // 2}s"
PART = '<b>"a" / {é}\\'  # A reward's part may have any printable name.
ROLES = {"buffer": "buffer", "rollout": "rollout", "left": "teacher", "right": "teacher", "trainer": "trainer"}


def run_config(folder, models, ports):
    config = recipe(folder, models) | {"buffer": {}, "timeouts": {"teacher": 2}}
    rows = puzzle_rows(20, 0)
    rows[0]["prompt"] = "1 " * 300  # It is too long, so there are drops.
    write_rows(Path(config["domains"]["a"]["train"]), rows)
    (folder / "rewards.py").write_text(f"def parts(response, row): return {{'score': 0, {PART!r}: len(response)}}")
    config["domains"]["a"] |= {"task": f"{folder}/rewards.py:parts", "grade_training": True}
    config["training"] |= {"updates": UPDATES, "learning_rate": 1e-4, "eval_every": 0, "checkpoint_every": 15}
    for teacher in config["teachers"].values():
        teacher["attempts"] = 100
    sections = {"buffer": config["buffer"], "rollout": config["rollout"], "trainer": config["training"]}
    for name, section in (sections | config["teachers"]).items():
        section["address"] = f"127.0.0.1:{ports[name]}"
    return config


def scrape_job(release, pods):
    """`pods` lists a component, a port and the pod's annotations. Labels come from the chart's own pod templates."""
    objects, targets = render("--set=monitoring.podMonitor.interval=1s", release=release), []
    for component, port, annotations in pods:
        workload = workloads(objects, component)[0]
        template = workload["spec"]["template"]
        found = {META + "namespace": NAMESPACE, META + "pod_name": f"{workload['metadata']['name']}-{port}"}
        found |= {meta("label", key): value for key, value in template["metadata"]["labels"].items()}
        found |= {meta("annotation", key): value for key, value in annotations.items()}
        for declared in (each for container in template["spec"]["containers"] for each in container.get("ports", [])):
            labels = found | {META + "pod_container_port_name": declared["name"]}
            targets.append({"targets": [f"127.0.0.1:{port}"], "labels": labels})
    return scrape_config(objects) | {"static_configs": targets}


def prometheus_config(ports, watchers_port, unused_port):
    index = "batch.kubernetes.io/job-completion-index"
    pods = [(role, ports[name], {index: "0"} if role == "trainer" else {}) for name, role in ROLES.items()]
    pods.append(("watcher", watchers_port, {}))
    pods.append(("trainer", unused_port, {index: "1"}))  # A second trainer pod listens on nothing.
    # A second release has the same series, which would double any sum that forgot to choose. The trainer is left out,
    # since it would take that release's scrape for the last one of its own.
    twins = [pod for pod in pods if pod[0] != "trainer"]
    return {"scrape_configs": [scrape_job(RELEASE, pods), scrape_job("twin", twins)]}


class Processes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self.started = folder, {}

    def start(self, name, *command):
        with (self._folder / f"{name}.log").open("w") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self.started[name] = self.enter_context(process)
        self.callback(process.kill)

    def wait_until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            for name, process in self.started.items():
                assert not process.poll(), (self._folder / f"{name}.log").read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder, ports = tmp_path_factory.mktemp("scraped"), free_ports()
    grpc, http = ({name: next(ports) for name in ROLES} for _ in range(2))
    (folder / "run.yaml").write_text(yaml.safe_dump(run_config(folder, models, grpc)))
    exporter = Exporter()
    exporter.serve(watcher := next(ports), "127.0.0.1")
    container = {"resources": {"limits": {"memory": "1Gi"}}}
    spec = {"restartPolicy": "Always", "containers": [container]}
    pod = {"metadata": {"name": "a-pod"}, "spec": spec, "status": {"phase": "Running"}}

    with Processes(folder) as processes, running_prometheus(folder, prometheus_config(http, watcher, next(ports))) as p:
        for name, role in ROLES.items():
            flags = [f"--port={grpc[name]}", f"--http-port={http[name]}", *[f"--name={name}"] * (role == "teacher")]
            processes.start(name, sys.executable, "-m", f"mopd_{role}", "run.yaml", *flags)

        def report(state):
            exporter.show(state, [pod])
            shown = f'mopd_job_state_timestamp_seconds{{release="{RELEASE}", state="{state}"}}'
            processes.wait_until(lambda: p.query(shown))

        def stall(update, seconds):
            """Returns a moment at which the trainer had waited this long."""
            processes.wait_until(lambda: len(read_lines(folder / "run/metrics.jsonl")) >= update)
            processes.started["right"].send_signal(signal.SIGSTOP)
            waited = (
                f'mopd_trainer_rank_phase_seconds{{phase="wait"}} > {seconds} and on () mopd_trainer_update >= {update}'
            )
            processes.wait_until(lambda: p.query(waited))
            moment = time.time()
            time.sleep(1.5)  # A scrape is dated by its start, so those under way must end before the thaw.
            processes.started["right"].send_signal(signal.SIGCONT)
            return moment

        report("Failed")  # An earlier Job did.
        report("Running")
        stall(2, 2)  # The run could outpace Prometheus, which must see each counter before it can see it rise.
        stalled = stall(UPDATES // 2, STALL)
        processes.wait_until(lambda: processes.started["trainer"].poll() == 0)
        report("Complete")
        processes.wait_until(lambda: p.query('up{component="trainer"} == 0'))
        yield SimpleNamespace(prometheus=p, folder=folder, ports=grpc, stalled=stalled, completed=time.time())


def shown(run, title, window=WINDOW, moment=None):
    """What a panel shows, by legend. It is in the stall by default."""
    return run.prometheus.show(panels()[title]["targets"], VARIABLES | {"window": window}, time=moment or run.stalled)


def test_every_query_has_data(run):
    targets = [(title, each) for title, panel in panels().items() for each in panel["targets"]]
    # Prometheus has no rules here, and neither a kubelet nor a GPU to scrape.
    absent = "ALERTS|container_|DCGM_|mopd_turn_|mopd_teacher_copies"  # No role takes turns, either.
    targets = [(title, each) for title, each in targets if not re.search(absent, each["expr"])]
    assert targets
    empty = []
    for title, target in targets:
        found = run.prometheus.query(interpolate(target["expr"]), time=run.stalled)
        legend = set(LEGEND.findall(target["legendFormat"]))
        if not found or not all(math.isfinite(value) and set(labels) == legend for labels, value in found):
            empty.append((title, target["legendFormat"], found))
    assert empty == []


def test_every_query_chooses_one_release():
    for title, panel in panels().items():
        for target in panel["targets"]:
            for selector in re.findall(r"\b(?:mopd_\w+|up)\b(\{.*?\})?", target["expr"]):
                assert 'namespace="$namespace", release="$release"' in selector, title


def test_the_variables_offer_each_release(run):
    for board in dashboard_files(render()).values():
        offered = {}
        for variable in board["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                offered[label] = run.prometheus.ask(f"label/{label}/values", **{"match[]": interpolate(selector)})
        assert offered.pop("fullname", [FULLNAME]) == [FULLNAME]
        assert offered == {"namespace": [NAMESPACE], "release": [RELEASE, "twin"]}


def test_the_panels_agree_with_the_record(run):
    update = shown(run, "Update")
    assert update["Target"] == UPDATES
    row = read_lines(run.folder / "run/metrics.jsonl")[int(update["Done"]) - 1]
    assert shown(run, "Loss") == {"Loss": pytest.approx(row["loss"])}
    for title, figure in {"Reverse KL": "reverse_kl", "Entropy": "entropy", "Reward": "reward"}.items():
        assert shown(run, title) == pytest.approx({name: each[figure] for name, each in row["domains"].items()})
    lengths = {name: row["tokens"][name] / count for name, count in row["samples"].items()}
    assert shown(run, "Response length") == pytest.approx(lengths)
    parts = shown(run, "Task metrics")
    assert parts[f"a, train: {PART}"] == pytest.approx(row["domains"]["a"]["metrics"][PART]) and len(parts) == 2
    assert shown(run, "Pods that answer") == {"buffer": 1, "rollout": 1, "teacher": 1, "trainer": 1, "watcher": 1}
    assert list(shown(run, "Outcome")) == ["Running"]


def test_the_panels_say_how_the_run_ended(run):
    def last(title):
        return shown(run, title, moment=run.completed)

    summary = read_json(run.folder / "run/summary.json")
    assert last("Update") == {"Done": UPDATES, "Target": UPDATES}
    assert list(last("Outcome")) == ["Complete"]
    assert list(last("Verdict")) == [summary["verdict"]["outcome"]] != list(shown(run, "Verdict"))
    assert last("Latest accuracy")["a: student"] == pytest.approx(summary["eval"]["a"]["final"])


def test_the_panels_say_what_a_stall_waits_for(run):
    words = panels()["Bottleneck"]["fieldConfig"]["defaults"]["mappings"][0]["options"]
    assert words[f"{shown(run, 'Bottleneck')['Bottleneck']:g}"]["text"] == "Teachers"
    assert {domain for domain, prompts in shown(run, "Short domains").items() if prompts} == {"b"}
    assert list(shown(run, "Each rank's phase")) == ["Rank 0: wait"]
    (holder,) = shown(run, "Oldest lease")
    assert holder.endswith(f":{run.ports['rollout']}")
    assert shown(run, "Teacher retries a minute", "5m")["right: DEADLINE_EXCEEDED"] > 0


def test_the_alerts_read_real_series(run):
    (rules,) = of_kind("PrometheusRule", render("--set-json=monitoring.alerts.maxMismatch=1e-12"))

    def holding(moment):
        found = {}
        for rule in rules["spec"]["groups"][0]["rules"]:
            query = re.sub(r"\b\d+m\b", f"{STALL - 2}s", rule["expr"])
            if results := run.prometheus.query(query, time=moment):
                found[rule["alert"]] = sorted(value for labels, _ in results for value in labels.values())
        return found

    assert "MopdRunStalled" not in holding(run.stalled - STALL)
    assert holding(run.stalled) == {
        "MopdRunStalled": [],
        "MopdTeacherDown": ["right"],
        "MopdTeacherErrors": ["right"],
        "MopdDomainStarved": ["b"],
        "MopdSamplerMismatch": ["a", "b"],
        "MopdRunGoingWrong": ["low_coverage"],  # A random model's top 16 tokens hold about half of the probability.
    }
    assert holding(run.completed) == {}


def test_the_run_has_every_series_that_an_alert_reads(run):
    (rules,) = of_kind("PrometheusRule", render())
    for rule in rules["spec"]["groups"][0]["rules"]:
        for selector in re.findall(r"\b(?:mopd_\w+|up)\{.*?\}", rule["expr"]):
            assert run.prometheus.ask("series", **{"match[]": selector}), selector
