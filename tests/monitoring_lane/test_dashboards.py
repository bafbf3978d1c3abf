import json
import os
import re
import sys
from pathlib import Path

import jsonschema
import pytest
from monitoring import (
    DEPLOY,
    NAMESPACE,
    call,
    interpolate,
    of_kind,
    panels,
    promtool_test,
    render,
    scraped,
    series,
    workloads,
)

from mopd.base import turns
from mopd_teacher import rota
from observing import GRAFANAS_OWN, dashboard_files


def read_all(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.iterdir()}


def test_the_json_is_current(tmp_path):
    call(sys.executable, DEPLOY / "dashboards.py", tmp_path)
    assert read_all(tmp_path) == read_all(DEPLOY / "helm/dashboards"), "run `make dashboards`"


def test_dashboards_pass_the_schema():
    assert "GRAFANA_SCHEMA" in os.environ, "set GRAFANA_SCHEMA to grafana-foundation-sdk's dashboard JSON schema"
    schema = json.loads(Path(os.environ["GRAFANA_SCHEMA"]).read_text())
    boards = read_all(DEPLOY / "helm/dashboards") | dashboard_files(render())
    assert len(boards) == 4
    for board in boards.values():
        jsonschema.validate(board, schema)
        used = set(re.findall(r"\$\{?(\w+)", json.dumps(board))) - set(GRAFANAS_OWN)
        assert used == {variable["name"] for variable in board["templating"]["list"]}


def test_each_release_has_its_own_dashboards():
    seen = []
    for namespace, release in [("ml", "merge"), ("other", "merge"), ("ml", "1234"), ("ml", "x" * 40)]:
        for name, board in dashboard_files(render(namespace=namespace, release=release)).items():
            chosen = {variable["name"]: variable.get("current") for variable in board["templating"]["list"]}
            assert (chosen["namespace"]["value"], chosen["release"]["value"]) == (namespace, release)
            assert len(board["uid"]) <= 40  # Grafana's limit
            seen += [name, board["uid"], board["title"]]
    assert len(set(seen)) == 4 * 2 * 3


def test_labels_reach_their_objects():
    flags = [f"--set=monitoring.{part}.labels.for={part}" for part in ("podMonitor", "alerts", "dashboards")]
    objects = render(*flags, "--set=monitoring.dashboards.annotations.grafana_folder=Training")
    labelled = [(item["kind"], label) for item in objects if (label := item["metadata"].get("labels", {}).get("for"))]
    expected = [("ConfigMap", "dashboards")] * 2 + [("PodMonitor", "podMonitor"), ("PrometheusRule", "alerts")]
    assert sorted(labelled) == expected
    annotations = [item["metadata"].get("annotations") for item in of_kind("ConfigMap", objects)]
    assert annotations.count({"grafana_folder": "Training"}) == 2


@pytest.mark.parametrize(
    ("wait", "lag", "generate", "score", "answer"),
    [
        (3, 2, 10, 900, "Trainer"),
        (20, 2, 900, 10, "Rollout"),
        (20, 2, 10, 900, "Teachers"),
        (20, 0, 900, 10, "Trainer"),
        (40, 0, 900, 10, "Rollout"),
        (60, None, None, None, "Rollout"),  # No replica has started.
        (None, None, 900, 10, None),  # There is no trainer.
    ],
)
def test_the_bottleneck(tmp_path, wait, lag, generate, score, answer):
    """Times are seconds in each minute."""
    inputs = {}
    if wait is not None:
        inputs[scraped("mopd_trainer_update")] = "1x10"
        for phase, seconds in {"wait": wait, "train": 60 - wait}.items():
            inputs[scraped("mopd_trainer_phase_seconds_total", phase=phase)] = f"0+{seconds}x10"
    if lag is not None:
        inputs[scraped("mopd_trainer_figure", figure="max_lag")] = f"{lag}x10"
    if generate is not None:
        for stage, seconds in {"generate": generate, "score": score}.items():
            inputs[scraped("mopd_rollout_stage_seconds_total", stage=stage)] = f"0+{seconds}x10"
    panel = panels()["Bottleneck"]
    words = panel["fieldConfig"]["defaults"]["mappings"][0]["options"]
    codes = {word["text"]: int(code) for code, word in words.items()}
    gives = {"{}": codes[answer]} if answer else {}
    promtool_test(tmp_path, inputs, [(interpolate(panel["targets"][0]["expr"]), 10, gives)])


@pytest.mark.parametrize(("target", "prefix"), [(0, ""), (1, "exported_")])
def test_gpu_panels_show_this_release_alone(tmp_path, target, prefix):
    """The series are made up, in the DCGM exporter's form."""

    def pods(objects):
        roles = ("rollout", "teacher", "trainer")
        return [item["metadata"]["name"] + "-0-x7k2p" for role in roles for item in workloads(objects, role)]

    ours, theirs = pods(render()), pods(render(release="merge-2"))
    assert len(ours) >= 3
    inputs, checks = {}, []
    for title, metric, shown in [("GPU use", "DCGM_FI_DEV_GPU_UTIL", 30), ("GPU memory", "DCGM_FI_DEV_FB_USED", 40)]:
        for pod in ours + theirs:
            for namespace, gpu, value in [(NAMESPACE, 0, 20), (NAMESPACE, 1, 40), ("other", 2, 99)]:
                labels = {"namespace": "gpu-operator", "pod": "dcgm", f"{prefix}namespace": namespace}
                inputs[series(metric, gpu=gpu, **labels | {f"{prefix}pod": pod})] = str(value)
        queries = [interpolate(each["expr"]) for each in panels()[title]["targets"]]
        checks.append((queries[target], 0, {series("", **{f"{prefix}pod": pod}): shown for pod in ours}))
        checks.append((queries[1 - target], 0, {}))
    promtool_test(tmp_path, inputs, checks)


def test_the_panels_of_turns_read_the_metrics_of_the_services(tmp_path):
    def name(metric):
        return metric.describe()[0].name

    inputs = {
        scraped(name(turns.HELD), role="rollout"): "1x10",
        scraped(name(turns.SECONDS) + "_total", role="trainer", activity="copy"): "0+6x10",
        scraped(name(turns.SECONDS) + "_total", role="trainer", activity="wait"): "0+30x10",
        scraped(name(rota.COPIES) + "_total", teacher="maths"): "0+3x10",
    }
    shown = {
        "GPU turns": {series("", role="rollout"): 1},
        "GPU time lost to copies": {series("", role="trainer"): 0.1},
        "GPU copies of teachers a minute": {series("", teacher="maths"): 3},
    }
    checks = [(interpolate(panels()[title]["targets"][0]["expr"]), 10, gives) for title, gives in shown.items()]
    promtool_test(tmp_path, inputs, checks)
