"""The chart's pods for roles that take turns, as helm renders them. tests/cluster_lane trains in one."""

import pytest
import yaml

from cluster_lane.kube import CHART, GPU, component, of_kind, render, run
from launch.sites import plan
from mopd.base.errors import InputError
from mopd.base.system import GPUS_VARIABLE
from mopd.config.config_file import load_config
from mopd.launch.cluster import capacity
from mopd.launch.cluster.submit import demands
from mopd.launch.pods.companions import Companions
from mopd.rpc.process import argument_parser
from mopd.rpc.serving import Ports

pytestmark = pytest.mark.slow

SGLANG = ["/opt/sglang/bin/python", "-m", "sglang.launch_server"]
WIDE = {"type": "sglang", "tensor_parallel": 2}
TEACHERS = {
    "a": {"model": "org/a"},
    "b": {"model": "org/b"},
    "c": {"model": "org/c", "engine": WIDE},
    "d": {"model": "org/d", "engine": WIDE},
    "far": {"model": "org/far", "engine": {"type": "sglang", "url": "http://far:30000"}},
    "small": {"model": "org/small", "gpus": 0},
}


def values_of(placement, **changes):
    config = {
        "placement": placement,
        "student": {"model": "org/student"},
        "teachers": TEACHERS,
        "domains": {name: {"train": "/data/rows.jsonl"} for name in TEACHERS},
        "rollout": {"replicas": 2},
    }
    return {
        "config": config | changes.pop("config", {}),
        "gpu": {"enabled": True},
        "workers": {"nodeSelector": {"pool": "gpu"}},
        "sglang": {"command": SGLANG},
        **changes,
    }


def containers(documents):
    found = of_kind(documents, "Deployment", "Job").items()
    return {
        "trainer" if component(d) == "trainer" else n: d["spec"]["template"]["spec"]["containers"] for n, d in found
    }


def gpus(documents):
    limits = {n: [c["resources"].get("limits", {}).get(GPU) for c in own] for n, own in containers(documents).items()}
    return {name: count for name, counts in limits.items() for count in counts if count}


def read(documents, container, folder):
    """Its arguments, and its config."""
    (folder / "config.yaml").write_text(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"])
    arguments = argument_parser("trainer").parse_known_args(container["args"])[0]
    return arguments, load_config(folder / "config.yaml", arguments.overrides)


@pytest.fixture(scope="module")
def turns():
    own = {"env": [{"name": "OWN", "value": "1"}], "resources": {"limits": {"memory": "1Gi"}}}
    on = {"enabled": True}
    trainer = {"resources": {"limits": {"memory": "200Gi"}}}
    return render(values_of("turns", teachers={"b": own}, trainer=trainer, mesh=on, monitoring={"podMonitor": on}))


@pytest.mark.parametrize(
    ("placement", "timeouts", "seconds"),
    [("apart", {}, 900), ("teacher_turns", {}, 1800), ("turns", {}, 1800), ("turns", {"startup": 70}, 70)],
)
def test_teachers_that_load_one_after_another_each_get_the_time_to_start(tmp_path, placement, timeouts, seconds):
    documents = render(values_of(placement, config={"timeouts": timeouts}))
    assert read(documents, containers(documents)["trainer"][0], tmp_path)[1].timeouts.startup == seconds


def test_teachers_that_take_turns_have_one_container_and_one_address(tmp_path):
    documents = render(values_of("teacher_turns"))
    assert gpus(documents) == {"trainer": 1, "mopd-rollout": 1, "mopd-teacher-a": 1, "mopd-teacher-c": 2}
    (container,) = containers(documents)["mopd-teacher-c"]  # No second container could see its GPUs.
    assert container["args"][-2:] == ["--name=c", "--name=d"]
    assert not container["securityContext"]["readOnlyRootFilesystem"]
    teachers = read(documents, container, tmp_path)[1].teachers
    assert teachers["a"].address == teachers["b"].address != teachers["c"].address == teachers["d"].address
    assert {(teachers[name].engine.url, teachers[name].engine.command) for name in "cd"} == {(None, tuple(SGLANG))}


def test_roles_that_take_turns_ask_once_for_the_gpus_of_the_largest(turns):
    assert gpus(turns) == {"trainer": 3}
    assert set(containers(turns)) == {"trainer", "mopd-teacher-far", "mopd-buffer", "mopd-redis", "mopd-watcher"}
    (container,) = containers(turns)["trainer"]
    assert container["resources"]["limits"]["memory"] == "200Gi"
    variables = {variable["name"] for variable in container["env"]}
    assert "OWN" in variables and "MOPD_SGLANG_IN_POD" not in variables


def test_the_trainers_pod_starts_the_rest_on_its_gpus_and_only_their_metrics_are_open(turns, tmp_path, monkeypatch):
    (container,) = containers(turns)["trainer"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(GPUS_VARIABLE, next(v["value"] for v in container["env"] if v["name"] == GPUS_VARIABLE))
    given, config = read(turns, container, tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    companions = Companions(config, Ports(given.host, given.port, given.http_port), scratch)
    services = companions.layout.others
    assert {s.name: (s.environment["CUDA_VISIBLE_DEVICES"], s.environment[GPUS_VARIABLE]) for s in services} == {
        **{"rollout-0": ("0", "1"), "rollout-1": ("1", "1")},
        **{"teacher-a": ("0", "1"), "teacher-c": ("1,2", "2"), "teacher-small": ("", "")},
    }
    assert companions.environment["CUDA_VISIBLE_DEVICES"] == "0"
    assert len({own["MOPD_TURNS"] for own in (companions.environment, *(s.environment for s in services))}) == 1

    theirs = load_config(companions.layout.config)
    assert theirs.buffer.address == "dns:///mopd-buffer-mesh:7410" and theirs.training.address == "127.0.0.1:7413"
    assert theirs.teachers["far"].address == "dns:///mopd-teacher-far-mesh:7412"
    assert theirs.teachers["d"].engine.command == tuple(SGLANG)

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    _, *endpoints = of_kind(turns, "PodMonitor")["mopd"]["spec"]["podMetricsEndpoints"]
    scraped = {
        ports[endpoint["port"]]: rule["replacement"]
        for endpoint in endpoints
        for rule in endpoint["relabelings"]
        if rule.get("targetLabel") == "component"
    }
    started = [argument_parser("rollout").parse_known_args(service.command[4:])[0] for service in services]
    assert scraped == {own.http_port: s.name.partition("-")[0] for own, s in zip(started, services, strict=True)}
    assert {(own.host, own.http_host) for own in started} == {("127.0.0.1", "0.0.0.0")}
    rules = of_kind(turns, "NetworkPolicy")["mopd-trainer"]["spec"]["ingress"]
    assert {port["port"] for rule in rules for port in rule.get("ports", ())} == {7413, 8080, *scraped}


def test_the_pods_that_remain_admit_the_trainers_and_take_no_turn(turns, tmp_path):
    for name in ("mopd-buffer", "mopd-teacher-far"):
        rules = of_kind(turns, "AuthorizationPolicy")[name]["spec"]["rules"]
        callers = [rule["from"][0]["source"]["principals"] for rule in rules if "to" not in rule]
        assert callers == [["cluster.local/ns/default/sa/mopd-trainer"]]
    placements = [
        read(turns, containers(turns)[n][0], tmp_path)[1].placement for n in ("mopd-buffer", "mopd-teacher-far")
    ]
    assert placements == ["turns", "apart"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"trainer": {"nodes": 2}, "config": {"training": {"ranks": 2}}}, "share one pod, so it must be 1"),
        ({"trainer": {"gpus": 2}}, "2 is too few, since config.placement puts 3"),
        ({"config": {"rollout": {"gpus": [1]}}}, "config.rollout.gpus"),
        ({"autoscaling": {"rollout": {"maxReplicas": 3}}}, "config.rollout runs in the trainer's pod"),
        ({"sglang": {}}, "config.teachers.c takes turns, so SGLang must run in mopd's container"),
    ],
)
def test_what_one_pod_cannot_do_is_refused(changes, cause):
    result = run(
        "helm", "template", CHART, "--values=-", text=yaml.safe_dump(values_of("turns", **changes)), check=False
    )
    assert result.returncode and cause in result.stderr


def test_submit_plans_and_reserves_the_one_pod(tmp_path):
    planned = plan(tmp_path, "placement=turns", "training.ranks=4", "rollout.replicas=6")
    assert [([role.kind for role in w.roles], w.pods, w.gpus) for w in planned.workers] == [
        (["trainer", "rollout", "teacher"], 1, 6)
    ]
    wanted = demands(render(planned.values), one_node=False)
    assert sum(capacity.requests(spec)[GPU] for demand in wanted for spec in demand.specs) == planned.gpus == 6
    with pytest.raises(InputError, match="the trainer role needs 16 GPUs where a node has 8"):
        plan(tmp_path, "placement=turns", "training.ranks=16")
    with pytest.raises(InputError, match=r"rollout\.gpus: .* remove the list"):
        plan(tmp_path, "placement=turns", "rollout.gpus=[0]")
