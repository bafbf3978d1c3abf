"""What the chart makes of its values. These need helm, and no cluster."""

import copy
from pathlib import Path
from typing import get_args

import pytest
import yaml
from kube import CHART, ROOT, component, of_kind, render, run

from launch.sites import plan
from mopd.base.system import GPUS_VARIABLE
from mopd.config import ObjectiveConfig
from mopd.config.config_file import build_config, load_config
from mopd.demo import puzzle_recipe
from mopd.launch.cluster.plan import make_plan
from mopd.launch.cluster.site import load_site
from mopd.rpc.process import argument_parser

FILES = sorted(CHART.glob("values*.yaml"))
OWN = {
    "student": {"model": "org/student"},
    "teachers": {"Maths_2": {"model": "org/teacher"}},
    "domains": {"maths": {"train": "/data/maths.jsonl", "teacher": "Maths_2"}},
}
ON_GPUS = {"gpu": {"enabled": True}, "workers": {"nodeSelector": {"pool": "gpu"}}}


def pods(documents):
    return {name: d["spec"]["template"]["spec"] for name, d in of_kind(documents, "Deployment", "Job").items()}


def pod_of(documents, role):
    (found,) = (d for d in of_kind(documents, "Deployment", "Job").values() if component(d) == role)
    return found["spec"]["template"]["spec"]


def parse(documents, folder, container=None):
    """The config as the real parser reads it: alone, or with a container's arguments."""
    path = folder / "config.yaml"
    path.write_text(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"], "utf-8")
    arguments = argument_parser("trainer").parse_known_args(container["args"])[0].overrides if container else []
    return load_config(path, arguments)


def gpus(pod):
    return sum(c["resources"].get("limits", {}).get("nvidia.com/gpu", 0) for c in pod["containers"])


def init_containers(pod):
    return {container["name"]: container for container in pod.get("initContainers", [])}


def environment(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def refusal(*options):
    result = run("helm", "template", CHART, *options, check=False)
    assert result.returncode
    return result.stderr


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_each_services_config_passes_the_real_parser_and_leads_to_the_others(file, tmp_path):
    documents = render(file=file)
    services = {
        f"{name}:{s['spec']['ports'][0]['port']}"
        for name, s in of_kind(documents, "Service").items()
        if "ports" in s["spec"]
    }
    containers = [
        c
        for pod in pods(documents).values()
        for c in pod["containers"]
        if c["name"] in ("trainer", "rollout", "teacher", "buffer")
    ]
    assert len(containers) == 5
    for container in containers:
        config = parse(documents, tmp_path, container)
        sections = [config.buffer, config.rollout, config.training, *config.teachers.values()]
        addresses = {section.address.removeprefix("dns:///") for section in sections}
        assert addresses | {config.buffer.redis_url.removeprefix("redis://")} == services
        assert config.timeouts.reconnect == config.timeouts.startup
    trainer = pod_of(documents, "trainer")
    assert trainer["terminationGracePeriodSeconds"] == config.timeouts.shutdown + 30
    (shm,) = (volume["emptyDir"] for volume in trainer["volumes"] if volume["name"] == "shm")
    assert shm["medium"] == "Memory" and shm["sizeLimit"].endswith("Gi")


def test_the_bare_chart_is_the_demo(tmp_path):
    expected = build_config(puzzle_recipe.distillation(), ["output=/runs/mopd"], "the demo", Path("/runs/mopd.demo"))
    documents = render()
    assert parse(documents, tmp_path) == expected
    assert pod_of(documents, "prepare")["containers"][0]["command"][-1] == "/runs/mopd.demo"
    assert parse(render({"config": {"training": {"updates": 5}}}), tmp_path).training.max_lag == 2


def test_the_campaign_is_the_recipe(tmp_path):
    recipe = load_config(ROOT / "recipes/campaign.yaml", ["output=/runs/mopd"])
    commands = [f"{key}.engine.command=null" for key in ("rollout", *(f"teachers.{name}" for name in recipe.teachers))]
    expected = build_config(recipe.model_dump(mode="json"), commands, "the recipe", tmp_path)
    assert parse(render(file=CHART / "values-campaign.yaml"), tmp_path) == expected


def test_a_users_config_arrives_as_written_with_nothing_of_the_demo(tmp_path):
    text = '{{ fail "no" }} $(HOME) <|end|> \'"\\ é 😀\n'
    config = {
        **OWN,
        "seed": str(2**61 + 1),
        "sampling": {"stop": [text], "chat_template_args": {"budget": 1_000_000, "think": False}},
        "training": {"learning_rate": 1e-7, "updates": 1_000_000, "max_grad_norm": None, "max_lag": 0},
        "timeouts": {"reconnect": 5},
    }
    documents = render({"config": config, "files": {"reward.py": text}})
    assert parse(documents, tmp_path) == build_config(config, ["output=/runs/mopd"], "the test", tmp_path)
    assert parse(documents, tmp_path, pod_of(documents, "buffer")["containers"][0]).timeouts.reconnect == 5
    assert of_kind(documents, "ConfigMap")["mopd"]["data"]["reward.py"] == text
    assert "mopd-teacher-maths-2" in pods(documents)
    assert "prepare" not in map(component, documents)
    assert not any("initContainers" in pod for pod in pods(documents).values())


@pytest.mark.parametrize(
    ("change", "roles"),
    [
        ({"objective": {"type": "sft"}, "strategy": "manual"}, {"trainer", "watcher"}),
        ({"objective": {"type": "sft"}}, {"trainer", "rollout", "buffer", "redis", "watcher"}),
        ({"objective": {"type": "grpo"}}, {"trainer", "rollout", "buffer", "redis", "watcher"}),
        ({"teachers": {"Maths_2": {"address": "far:7412"}}}, {"trainer", "rollout", "buffer", "redis", "watcher"}),
    ],
)
def test_only_the_pods_that_the_config_needs_are_made(change, roles):
    assert {component(d) for d in of_kind(render({"config": OWN | change}), "Deployment", "Job").values()} == roles


TYPES = [kind.model_construct().type for kind in get_args(ObjectiveConfig)]
ROUTED = OWN | {
    "teachers": {name: {"model": "org/teacher"} for name in ("maths", "named", "other", "reference", "spare")},
    "domains": {
        "maths": {"train": "/data/maths.jsonl", "task": "countdown"},
        "other": {"train": "/data/other.jsonl", "task": "countdown", "teacher": "named"},
    },
}


def started(documents):
    """Whether there is a rollout service, and which teachers there are."""
    made = pods(documents)
    return "mopd-rollout" in made, {name.removeprefix("mopd-teacher-") for name in made if "-teacher-" in name}


def test_no_template_names_an_objective():
    for template in filter(Path.is_file, (CHART / "templates").rglob("*")):
        assert not [name for name in TYPES if f'"{name}"' in template.read_text()], template.name


def test_a_type_that_the_chart_does_not_know_gets_every_service_unless_needs_names_fewer():
    config = ROUTED | {"objective": {"type": "mine", "my_weight": 2}}
    documents = render({"config": config})
    assert started(documents) == (True, set(ROUTED["teachers"]))
    assert yaml.safe_load(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"])["objective"]["my_weight"] == 2
    assert started(render({"config": config, "needs": {"teachers": ["spare"]}})) == (True, {"spare"})
    assert started(render({"config": config, "needs": {"rollout": False, "teachers": []}})) == (False, set())


@pytest.mark.parametrize(
    "objective", [{"type": "candidate"}, {"type": "sft"}, {"type": "grpo", "kl_coeff": 0.1}], ids=str
)
def test_mopd_submit_tells_the_chart_which_services_to_start(objective, tmp_path):
    config = build_config(ROUTED | {"objective": objective}, ["output=run"], "the test", tmp_path)
    values = make_plan(config, load_site(ROOT / "recipes/site.yaml"), "mopd").values
    values["config"]["objective"] = {"type": "mine"}  # So that the chart cannot work it out.
    assert started(render(values)) == (config.needs_rollout, set(config.teaching.active))


SERVED = {"model": "org/teacher", "engine": {"type": "openai", "url": "http://vllm.serving:8000/v1"}}


@pytest.mark.parametrize("variable", [None, "TEAM_KEY"])
def test_a_served_teacher_gets_no_gpu_and_is_the_only_pod_with_its_key(variable, tmp_path):
    engine = SERVED["engine"] | ({"api_key_env": variable} if variable else {})
    teacher = SERVED | {"engine": engine, "extrapolate": {"reference": "org/base"}}
    tree = OWN | {"teachers": {"Maths_2": teacher}, "objective": {"type": "advantage"}}
    documents = render({"config": tree, "teacher": {"apiKeySecret": "vllm", "gpus": 1}, **ON_GPUS})
    pod, reference = (pods(documents)[f"mopd-teacher-maths-2{suffix}"] for suffix in ("", "-reference"))
    (service,) = pod["containers"]
    assert (gpus(pod), init_containers(pod), gpus(reference)) == (0, {}, 1)
    secret = {"secretKeyRef": {"name": "vllm", "key": "api-key"}}
    assert {"name": variable or "OPENAI_API_KEY", "valueFrom": secret} in service["env"]
    assert [name for name, other in pods(documents).items() if "api-key" in str(other)] == ["mopd-teacher-maths-2"]
    assert parse(documents, tmp_path).teachers == build_config(tree, ["output=run"], "the test", tmp_path).teachers
    used = parse(documents, tmp_path, service).teachers["Maths_2"].engine
    assert (used.url, used.api_key_env) == (engine["url"], variable or "OPENAI_API_KEY")


def test_neither_the_network_policy_nor_the_mesh_stands_between_a_teacher_and_its_server():
    tree = OWN | {"teachers": {"Maths_2": SERVED}, "objective": {"type": "advantage"}}
    documents = render({"config": tree, "mesh": {"enabled": True}})
    policies = of_kind(documents, "NetworkPolicy")
    assert "mopd-teacher-maths-2" in policies
    assert all(policy["spec"]["policyTypes"] == ["Ingress"] for policy in policies.values())
    pod = of_kind(documents, "Deployment")["mopd-teacher-maths-2"]["spec"]["template"]
    assert "8000" not in pod["metadata"]["annotations"]["traffic.sidecar.istio.io/includeOutboundPorts"]
    assert "OPENAI_API_KEY" not in environment(pod["spec"]["containers"][0])


def test_mopd_submit_plans_no_gpu_for_a_served_teacher_and_passes_its_secret_on(tmp_path):
    tree = OWN | {"teachers": {"Maths_2": SERVED}, "objective": {"type": "advantage"}}
    data = "domains.maths.train=s3://bucket/maths.jsonl"
    config, site = (
        build_config(copy.deepcopy(tree), ["output=run", data], "the test", tmp_path),
        load_site(ROOT / "recipes/site.yaml"),
    )
    site = site.model_copy(update={"values": {"teachers": {"Maths_2": {"apiKeySecret": "vllm"}}}})
    planned = make_plan(config, site, "mopd")
    assert [(worker.pods, worker.gpus) for worker in planned.workers if worker.role.teachers] == [(1, 0)]
    pod = pod_of(render(planned.values), "teacher")
    assert gpus(pod) == 0 and "OPENAI_API_KEY" in environment(pod["containers"][0])


def test_sglangs_container_has_the_gpus_and_not_the_token(tmp_path):
    rollout = {"replicas": 3, "engine": {"type": "sglang", "tensor_parallel": 2}}
    documents = render({"config": {**OWN, "rollout": rollout}, **ON_GPUS})
    pod = pod_of(documents, "rollout")
    (service, sglang), files = pod["containers"], init_containers(pod)["sglang-files"]
    assert list(init_containers(pod)) == ["check-gpus", "sglang-files"]
    assert [gpus({"containers": [container]}) for container in (files, service, sglang)] == [0, 0, 2]
    assert (files["image"], files["args"]) == (service["image"], service["args"])
    assert parse(documents, tmp_path, service).rollout.engine.url == "http://127.0.0.1:30000"
    assert ["MOPD_TOKEN" in environment(container) for container in (service, sglang)] == [True, False]
    assert sglang["startupProbe"]["periodSeconds"] * sglang["startupProbe"]["failureThreshold"] == 2 * 900


def test_each_pod_with_gpus_checks_them_first_and_cannot_carry_on_without_them():
    rollout = {"engine": {"type": "sglang", "tensor_parallel": 2}}
    config = OWN | {"rollout": rollout, "training": {"ranks": 4}}
    workers = ON_GPUS["workers"] | {"runtimeClassName": "nvidia"}
    documents = render(ON_GPUS | {"config": config, "workers": workers})
    for role, section, count in [
        ("trainer", "training", 4),
        ("rollout", "rollout", 2),
        ("teacher", "teachers.Maths_2", 1),
    ]:
        pod = pod_of(documents, role)
        check, owner = pod["initContainers"][0], pod["containers"][-1]
        assert (check["command"][-1], pod["runtimeClassName"]) == ("mopd.launch.pods.gpus", "nvidia")
        assert check["args"] == ["/etc/mopd/config.yaml", f"--section={section}", f"--gpus={count}"]
        assert "/mopd-cuda:" in check["image"] and check["resources"] == owner["resources"]
        assert environment(owner)[GPUS_VARIABLE] == str(count)
    assert GPUS_VARIABLE not in environment(pod_of(documents, "rollout")["containers"][0])
    assert not {"runtimeClassName", "initContainers"} & pod_of(documents, "buffer").keys()
    unchecked = render(ON_GPUS | {"config": OWN, "gpu": {"enabled": True, "checkMemory": False}})
    assert pod_of(unchecked, "trainer")["initContainers"][0]["args"][-1] == "--any-size"


def test_only_a_replica_that_receives_broadcasts_asks_for_sglangs_nccl():
    documents = render(file=CHART / "values-campaign.yaml")
    assert not gpus({"containers": [init_containers(pod_of(documents, "rollout"))["sglang-nccl"]]})
    assert [name for name, pod in pods(documents).items() if "sglang-nccl" in init_containers(pod)] == ["mopd-rollout"]


def test_the_cuda_image_has_the_torch_of_the_charts_sglang():
    torch_of = {"v1.0.1": "2.15.0"}  # as each release's metadata pins it
    tag = yaml.safe_load((CHART / "values.yaml").read_text())["images"]["sglang"].rpartition(":")[2]
    assert f"ARG CUDA_TORCH_VERSION={torch_of[tag]}\n" in (ROOT / "deploy/Dockerfile").read_text()


def test_held_out_rows_give_sft_a_rollout_service_and_a_domain_that_is_only_evaluated_needs_no_teacher(tmp_path):
    maths = {"train": {"dataset": "org/set", "subset": "main"}, "holdout": 0.1, "prompt_template": "{{ q }}\n$(HOME)"}
    documents = render({"config": OWN | {"domains": {"maths": maths}, "objective": {"type": "sft"}}})
    assert pod_of(documents, "rollout")
    assert parse(documents, tmp_path).domains["maths"].prompt_template == maths["prompt_template"]
    documents = render({"config": OWN | {"domains": OWN["domains"] | {"other": {"eval": "/data/other.csv"}}}})
    assert pod_of(documents, "teacher") and parse(documents, tmp_path).teaching.routes == {"maths": "Maths_2"}


def test_pod_settings_come_in_layers():
    documents = render(
        {
            "config": OWN,
            "defaults": {"nodeSelector": {"pool": "cpu", "zone": "a"}, "imagePullSecrets": ["pull"]},
            "storage": {"accessMode": "ReadWriteMany", "existingClaim": "shared"},
            "workers": {"nodeSelector": {"pool": "gpu"}, "env": [{"name": "A", "value": "1"}], "hfTokenSecret": "hub"},
            "trainer": {"labels": {"kueue.x-k8s.io/queue-name": "q"}, "schedulerName": "volcano"},
            "teacher": {"gpus": 1, "env": [{"name": "A", "value": "2"}], "rdma": {"resources": {"rdma/ib": 1}}},
            "teachers": {"Maths_2": {"gpus": 2, "modelCacheClaim": "models", "serviceAccountName": "mine"}},
            "redis": {"url": "rediss://far:6380/1", "passwordSecret": "far"},
        }
    )
    buffer, teacher = pod_of(documents, "buffer"), pod_of(documents, "teacher")
    assert (buffer["nodeSelector"], teacher["nodeSelector"]) == (
        {"pool": "cpu", "zone": "a"},
        {"pool": "gpu", "zone": "a"},
    )
    assert (teacher["imagePullSecrets"], teacher["serviceAccountName"]) == ([{"name": "pull"}], "mine")
    (container,) = teacher["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2, "rdma/ib": 1}
    assert [variable["value"] for variable in container["env"] if variable["name"] in ("A", "HF_HOME")] == [
        "/model-cache",
        "2",
    ]
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}} in container["env"]
    (job,) = of_kind(documents, "Job").values()
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert job["spec"]["template"]["spec"]["schedulerName"] == "volcano"
    assert 'buffer.redis_url="rediss://far:6380/1"' in buffer["containers"][0]["args"]
    assert not of_kind(documents, "PersistentVolumeClaim") and "mopd-redis" not in pods(documents)


def test_the_configs_redis_password_is_left_out():
    assert "hunter2" not in str(render({"config": OWN | {"buffer": {"redis_url": "redis://:hunter2@db"}}}))


def test_both_claims_take_the_storage_class():
    claims = of_kind(render({"storage": {"storageClass": "fast"}}), "PersistentVolumeClaim")
    assert [claim["spec"]["storageClassName"] for claim in claims.values()] == ["fast", "fast"]


def test_the_job_is_replaced_when_it_changes_and_not_for_more_replicas():
    def job(change):
        return set(of_kind(render({"config": OWN | change}), "Job"))

    assert job({}) == job({"rollout": {"replicas": 4}}) != job({"training": {"updates": 41}})


@pytest.mark.parametrize(("route", "collective"), [("disk", ["trainer"]), ("broadcast", ["trainer", "rollout"])])
def test_a_replica_reaches_the_trainers_port_and_only_a_collective_route_opens_the_others(route, collective):
    documents = render({"config": OWN | {"rollout": {"weights": route, "engine": {"type": "sglang"}}}})
    (replica, *_) = of_kind(documents, "Deployment")["mopd-rollout"]["spec"]["template"]["spec"]["containers"]
    assert 'training.address="dns:///mopd-trainer:7413"' in replica["args"]

    def admitted(role, ports):
        rules = of_kind(documents, "NetworkPolicy")[f"mopd-{role}"]["spec"]["ingress"]
        selectors = [rule["from"][0]["podSelector"] for rule in rules if rule.get("ports") == ports]
        return [caller for selector in selectors for caller in selector["matchExpressions"][0]["values"]]

    assert "rollout" in admitted("trainer", [{"port": 7413}])
    for role in ("trainer", "rollout", "buffer"):
        assert admitted(role, None) == (collective if role in collective else [])


def test_the_mesh_and_the_network_admit_only_each_services_callers():
    documents = render({"config": OWN, "mesh": {"enabled": True}})
    both = {"trainer", "rollout"}
    callers = {
        "buffer": both,
        "teacher-maths-2": both,
        "rollout": {"trainer"},
        "trainer": {"rollout"},
        "redis": {"buffer"},
    }
    for name, roles in callers.items():
        rules = of_kind(documents, "AuthorizationPolicy")[f"mopd-{name}"]["spec"]["rules"]
        principals = {rule["from"][0]["source"]["principals"][0] for rule in rules if "to" not in rule}
        assert principals == {f"cluster.local/ns/default/sa/mopd-{role}" for role in roles}
        rule = of_kind(documents, "NetworkPolicy")[f"mopd-{name}"]["spec"]["ingress"][0]
        assert set(rule["from"][0]["podSelector"]["matchExpressions"][0]["values"]) - {"test"} == roles
    services = of_kind(documents, "Service")
    assert of_kind(documents, "PeerAuthentication")["mopd"]["spec"]["mtls"] == {"mode": "STRICT"}
    ports = {component(s): str(s["spec"]["ports"][0]["port"]) for s in services.values() if "ports" in s["spec"]}
    for workload in of_kind(documents, "Deployment", "Job").values():
        pod = workload["spec"]["template"]["metadata"]
        assert pod["labels"]["sidecar.istio.io/inject"] == str(component(workload) in ports).lower()
        if component(workload) in ports:
            proxied = {key.rpartition("/")[2]: value for key, value in pod["annotations"].items()}
            assert proxied["includeInboundPorts"] == ports[component(workload)]
            assert set(proxied["includeOutboundPorts"].split(",")) == set(ports.values())
            assert (proxied["includeOutboundIPRanges"], proxied["nativeSidecar"]) == ("", "true")
    routes = of_kind(documents, "VirtualService")
    assert len(routes) == 4
    for route in routes.values():
        assert route["spec"]["http"][0]["retries"] == {"attempts": 0}
        assert "clusterIP" not in services[route["spec"]["hosts"][0]]["spec"]  # Envoy does not balance a headless one.
    assert of_kind(render({"config": OWN}), "Service")["mopd-rollout"]["spec"]["clusterIP"] == "None"


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("trainer.nodeSelecter.pool=a", "nodeSelecter"),
        ("rollouts.gpus=1", "rollouts"),
        ("config.training.update=3", "update"),
        ("config.teachers.countdown.engine.typ=sglang", "typ"),
        ("config.objective.topk=3", "topk"),
        ("config.objective.type=grpo,config.objective.kl_coef=1", "kl_coef"),
        ("needs.teachers={countdwon}", "countdwon"),
        ("teachers.countdwon.gpus=1", "countdwon"),
        ("storage.accessMode=RWX", "accessMode"),
        ("gpu.enabled=true", "workers.nodeSelector"),
        ("trainer.nodes=2", "config.training.ranks"),
        ("trainer.gpus=1,config.training.ranks=2", "trainer.gpus"),
        ("redis.url=redis://:secret@far", "url"),
        (f"config.seed={2**60}", "seed"),
        ("config.teachers.graph-color.model=org/a,config.domains.countdown.teacher=graph-color", "rename one"),
    ],
)
def test_a_wrong_value_fails_and_is_named(setting, named):
    assert named in refusal("--set", setting)


def test_redis_gets_the_memory_that_the_config_needs_unless_the_user_says():
    def requested(config=None, **values):
        [container] = pod_of(render({"config": {**OWN, **(config or {})}, **values}), "redis")["containers"]
        return container["resources"]["requests"].get("memory")

    long = {"sampling": {"max_tokens": 16_384}}
    assert requested() == f"{64 + 3 * (3 * 64 * (4096 + 209 * 256) // 2**20 + 1)}Mi"
    assert (requested(long), requested(long | {"buffer": {"max_mib": 512}})) == ("832Mi", "1600Mi")
    assert requested(long, redis={"resources": {"requests": {"memory": "3Gi"}}}) == "3Gi"
    assert requested(long, redis={"resources": {"limits": {"memory": "200Mi"}}}) is None


def test_autoscalers_follow_each_roles_own_backlog():
    config = {**OWN, "rollout": {"replicas": 2}}
    assert not of_kind(render({"config": config}), "HorizontalPodAutoscaler")
    documents = render(
        {"config": config, "autoscaling": {"rollout": {"maxReplicas": 8}, "teachers": {"maxReplicas": 3}}}
    )
    scalers = {component(d): d["spec"] for d in of_kind(documents, "HorizontalPodAutoscaler").values()}
    assert {role: (s["minReplicas"], s["maxReplicas"]) for role, s in scalers.items()} == {
        "rollout": (2, 8),
        "teacher": (1, 3),
    }
    for role, spec in scalers.items():
        assert component(of_kind(documents, "Deployment")[spec["scaleTargetRef"]["name"]]) == role
    rollout, teacher = (
        scalers[role]["metrics"][0]["external"]["metric"]["selector"] for role in ("rollout", "teacher")
    )
    assert (rollout["matchLabels"]["stage"], teacher["matchLabels"]["stage"]) == ("generate", "score")
    assert teacher["matchExpressions"] == [{"key": "domain", "operator": "In", "values": ["maths"]}]


@pytest.mark.parametrize(
    ("storage", "classes"), [({"storage_class": "fast", "size": "1Gi"}, ["fast", "fast"]), ({"claim": "runs"}, [])]
)
def test_mopd_submit_takes_no_volume_of_the_clusters_default_class(storage, classes, tmp_path):
    documents = render(plan(tmp_path, storage=storage | {"access_mode": "ReadWriteMany"}).values)
    claims = of_kind(documents, "PersistentVolumeClaim").values()
    assert [claim["spec"].get("storageClassName") for claim in claims] == classes
