"""The chart, `mopd submit` and `mopd run` start the same roles. These tests need helm, and no cluster."""

import copy
from collections import Counter
from functools import reduce
from typing import get_args

import pytest
import yaml
from kube import CHART, GPU, ROOT, component, of_kind, render

from mopd.base.run_folder import write_document
from mopd.config import ObjectiveConfig
from mopd.config.campaign_file import load_campaign
from mopd.config.config_file import build_config, load_config
from mopd.demo import puzzle_recipe
from mopd.launch.cluster.plan import make_plan
from mopd.launch.cluster.site import load_site
from mopd.launch.local.layout import lay_out
from mopd.prepare.topology import Topology
from mopd.rpc.process import argument_parser
from mopd.runs.manifest import public_settings

ON_GPUS = {"gpu": {"enabled": True}, "workers": {"nodeSelector": {"pool": "gpu"}}}
FILES = {file: yaml.safe_load(file.read_text()) for file in sorted((ROOT / "recipes").rglob("*.yaml"))}
CAMPAIGNS = [file for file, tree in FILES.items() if "variants" in tree]
RECIPES = [file for file in FILES if file not in CAMPAIGNS and file.name != "site.yaml"]


def teachers_in(command):
    return frozenset(part.removeprefix("--name=") for part in command if part.startswith("--name="))


def on_one_machine(config, folder):
    """How many processes `mopd run` starts of each service, for which teachers, and with how many GPUs each."""
    layout, started = lay_out(Topology.of(config), folder, folder, 64, 30), Counter()
    for service in (layout.trainer, *layout.others):
        (program,) = (part.removeprefix("mopd_") for part in service.command if part.startswith("mopd_"))
        gpus = service.environment.get("CUDA_VISIBLE_DEVICES")
        started[program, teachers_in(service.command), len(gpus.split(",")) if gpus else 0] += 1
    return started


def in_pods(documents):
    """The same for the chart. The trainer's pods count as one, as its ranks do."""
    started = Counter()
    for workload in of_kind(documents, "Deployment", "Job").values():
        if component(workload) in ("trainer", "rollout", "teacher", "buffer"):
            spec, containers = workload["spec"], workload["spec"]["template"]["spec"]["containers"]
            gpus = spec.get("parallelism", 1) * sum(c["resources"].get("limits", {}).get(GPU, 0) for c in containers)
            started[component(workload), teachers_in(containers[0]["args"]), gpus] += spec.get("replicas", 1)
    return started


def config_in(documents, folder, overrides=()):
    (folder / "config.yaml").write_text(of_kind(documents, "ConfigMap")["mopd"]["data"]["config.yaml"], "utf-8")
    return load_config(folder / "config.yaml", overrides)


def compare(tree, folder):
    """Gives the same config to both launchers, and returns it with the chart's objects."""
    documents = render({"config": tree, **ON_GPUS})
    config = build_config(copy.deepcopy(tree), ["output=/runs/mopd"], "the test", folder)
    written = config_in(documents, folder)
    assert written == config and written.model_dump(exclude_unset=True) == config.model_dump(exclude_unset=True)
    assert in_pods(documents) == on_one_machine(config, folder)
    loads = 1 if config.is_set("timeouts.startup") else Topology.of(config).loads
    (job,) = (each for each in of_kind(documents, "Job").values() if component(each) == "trainer")
    arguments = argument_parser("trainer").parse_known_args(job["spec"]["template"]["spec"]["containers"][0]["args"])[0]
    assert config_in(documents, folder, arguments.overrides).timeouts.startup == loads * config.timeouts.startup
    return config, documents


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda file: str(file.relative_to(ROOT / "recipes")))
def test_a_recipe(recipe, tmp_path):
    compare(FILES[recipe], tmp_path)


@pytest.mark.parametrize("campaign", CAMPAIGNS, ids=lambda file: file.name)
def test_each_variant_of_a_campaign(campaign, tmp_path):
    base = campaign.parent / FILES[campaign]["config"]
    if base.resolve() == ROOT / "runs/demo/run.yaml":  # `mopd demo` writes this file.
        (base := tmp_path / "run.yaml").write_text(yaml.safe_dump(puzzle_recipe.distillation()))
    for config in dict(load_campaign(campaign, config=base).runs).values():
        compare(config.model_dump(mode="json", exclude_unset=True), tmp_path)


@pytest.mark.parametrize("file", sorted(CHART.glob("values*.yaml")), ids=lambda file: file.name)
def test_a_values_file_of_the_chart(file, tmp_path):
    """A file whose name goes on from another's is used after that one."""
    extended = CHART / f"{file.stem.rpartition('-')[0]}.yaml"
    is_addition = extended.name.startswith("values-")
    documents = render(yaml.safe_load(file.read_text()), extended) if is_addition else render(ON_GPUS, file)
    assert in_pods(documents) == on_one_machine(config_in(documents, tmp_path), tmp_path)


def test_the_earlier_student_has_a_pod_if_the_config_lists_it(tmp_path):
    old = build_config(run_of({"a": {}}, {"a": {}}), ["output=" + str(tmp_path / "old")], "the test", tmp_path)
    write_document(old.output / "manifest.json", {"config": public_settings(old), "data": {}})
    earlier = {"model": str(old.output)}
    config, _ = compare(run_of({"b": {}, "earlier": earlier}, {"b": {}}, {"student": earlier}), tmp_path)
    assert config.teaching.routes == {"b": "b", "a": "earlier"}


def merged(first, second):
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: merged(first.get(key), value) for key, value in second.items()}


def run_of(teachers, domains, *changes):
    """Each teacher has a model and each domain has rows and a task, unless it says otherwise."""
    tree = {
        "student": {"model": "org/student"},
        "teachers": {name: {"model": "org/teacher"} | teacher for name, teacher in teachers.items()},
        "domains": {name: {"train": "/data/rows.jsonl", "task": "exact"} | domain for name, domain in domains.items()},
    }
    return reduce(merged, changes, tree)


def each_with_a_domain(*changes, **teachers):
    return run_of(teachers, {name: {} for name in teachers}, *changes)


def routed(objective, **domains):
    teachers = {name: {} for name in ("maths", "named", "other", "reference", "spare")}
    return run_of(teachers, {"maths": {}, "other": {"teacher": "named"}} | domains, {"objective": objective})


def sft(domain, *changes):
    return run_of({}, {"a": domain}, {"objective": {"type": "sft"}}, *changes)


def beyond(reference="org/base", **settings):
    return {"extrapolate": {"reference": reference, **settings}}


EVALUATED = {"train": None, "eval": "/data/held.jsonl"}
MANUAL, ADVANTAGE = {"strategy": "manual"}, {"objective": {"type": "advantage"}}
SGLANG = {"engine": {"type": "sglang", "tensor_parallel": 2}}
ATTACHED = {"engine": {"type": "sglang", "tensor_parallel": 2, "url": "http://far:30000"}}
SERVED = {"engine": {"type": "openai", "url": "http://far:8000/v1"}}
TEACHER_TURNS = {"placement": "teacher_turns"}
TWO, CPU = {"replicas": 2}, {"device": "cpu"}
LEFT, RIGHT = {"adapter": "org/left"}, {"adapter": "org/right"}
CUSTOM = {"type": "custom", "loss": "/data/losses.py:damped"}
OBJECTIVES = [
    {},
    *({"type": name} for kind in get_args(ObjectiveConfig) if (name := kind.model_construct().type) != "custom"),
    CUSTOM,
    *({"type": "grpo", "kl_coeff": weight} for weight in (0, "1e-3", 0.1)),
    {"type": "grpo", "kl_coeff": 0.1, "reference": "spare"},
]
# Each case has the teachers of each process that it starts, or None if it starts only the trainer.
CASES = {
    "sft under auto": (sft({}), ""),
    "sft under auto, with no task": (sft({"task": None}), ""),
    "sft under manual": (sft({}, MANUAL), None),
    "sft with a rate": (sft({}, {"training": {"learning_rate": 1e-5}}), None),
    "sft with a rate, under auto": (sft({}, {"training": {"learning_rate": 1e-5}, "strategy": "auto"}), ""),
    "sft that holds nothing out": (sft({"holdout": None}), None),
    "sft that holds rows out": (sft({"holdout": 0.1}, MANUAL), ""),
    "sft with eval rows": (sft({"eval": "/data/held.jsonl"}, MANUAL), ""),
    "sft with test rows": (sft({"test": "/data/held.jsonl"}, MANUAL), None),
    "sft with an extrapolated teacher": (sft({}, {"teachers": {"a": {"model": "org/teacher"} | beyond()}}), ""),
    "one teacher for all domains": (run_of({"only": {}}, {"a": {}, "b": {}}), "only"),
    "one teacher and its reference": (run_of({"only": beyond()}, {"a": {}}), "only only-reference"),
    "one teacher and a named reference": (run_of({"only": beyond("base"), "base": {}}, {"a": {}}), "only base"),
    "a domain that is only evaluated": (run_of({"a": {}, "b": {}, "c": {}}, {"a": {}, "b": EVALUATED}), "a b"),
    "a loss with no teacher": (run_of({}, {"a": {}}, {"objective": CUSTOM}), ""),
    "equal teachers": (each_with_a_domain(a={}, b={}), "a b"),
    "adapters on one base": (each_with_a_domain(b=LEFT, a=RIGHT | {"adapter_revision": "v2"}, c={}), "a+b c"),
    "adapters in sglang": (
        each_with_a_domain(a=LEFT | SGLANG | TWO, b=RIGHT | SGLANG | TWO),
        "a+b",
    ),
    "an adapter with defaults written out": (
        each_with_a_domain(a=LEFT, b=RIGHT | {"replicas": 1, "revision": None, "engine": {"cache_tokens": 131_072}}),
        "a+b",
    ),
    "adapters on two bases": (each_with_a_domain(a=LEFT, b=RIGHT | {"model": "org/other"}), "a b"),
    "adapters with other settings": (each_with_a_domain(a=LEFT, b=RIGHT | {"engine": {"kept_tokens": 0}}), "a b"),
    "equal references": (each_with_a_domain(a=beyond(), b=beyond(factor=2)), "a b a-reference+b-reference"),
    "references in two formats": (
        each_with_a_domain(a=beyond() | {"quantize": "nf4"}, b=beyond()),
        "a b a-reference b-reference",
    ),
    "adapters that take turns with a model": (each_with_a_domain(TEACHER_TURNS, a=LEFT, b=RIGHT, c={}), "a+b+c"),
    "two references": (each_with_a_domain(a=beyond(), b=beyond("org/other")), "a b a-reference b-reference"),
    "extrapolated adapters": (
        each_with_a_domain(a=LEFT | beyond(), b=RIGHT | beyond(factor=1.25)),
        "a+b a-reference+b-reference",
    ),
    "a factor of 1": (each_with_a_domain(a=beyond(factor=1)), "a"),
    "a penalty's reference that is extrapolated": (
        run_of({"reference": beyond()}, {"a": {}}, {"objective": {"type": "grpo", "kl_coeff": 0.1}}),
        "reference",
    ),
    "a teacher at an address": (each_with_a_domain(a={"address": "far:7412"} | beyond(), b={}), "a-reference b"),
    "an attached teacher": (each_with_a_domain(a=ATTACHED | beyond() | {"revision": "v2"}), "a a-reference"),
    "a served teacher": (each_with_a_domain(ADVANTAGE, a=SERVED | beyond() | TWO), "a a-reference"),
    "attached rollout": (each_with_a_domain({"rollout": ATTACHED}, a={}), "a"),
    "roles off the GPUs": (
        each_with_a_domain({"training": CPU}, a={"gpus": 0}, b={"gpus": []}, c={"engine": CPU}),
        "a b c",
    ),
    "teachers that take turns": (
        each_with_a_domain(TEACHER_TURNS, a=beyond(), b=LEFT, c=TWO, d=SGLANG, e=ATTACHED, f=ATTACHED),
        "a+a-reference+b c d e f",
    ),
    "ranks and replicas": (
        each_with_a_domain({"training": {"ranks": 16}, "rollout": SGLANG | TWO}, a={}),
        "a",
    ),
}


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_an_objective(objective, tmp_path):
    compare(routed(objective, spare=EVALUATED), tmp_path)


@pytest.mark.parametrize(("tree", "teachers"), CASES.values(), ids=CASES)
def test_an_edge_case(tree, teachers, tmp_path):
    config, documents = compare(tree, tmp_path)
    started = in_pods(documents)
    assert ({"rollout", "buffer"} <= {program for program, _, _ in started}) == (teachers is not None)
    assert {"+".join(sorted(names)) for _, names, _ in started if names} == set((teachers or "").split())

    plan = make_plan(config, load_site(ROOT / "recipes/site.yaml"), "mopd")
    assert in_pods(render(plan.values)) == started
    assert plan.gpus == sum(gpus * count for (_, _, gpus), count in started.items())


def test_teachers_that_share_a_pod_are_all_reached_there_and_it_has_the_settings_of_each(tmp_path):
    volume = {"volumes": [{"name": "models", "emptyDir": {}}]}
    values = {
        "config": each_with_a_domain(b=LEFT | SGLANG, a=RIGHT | SGLANG, c={}),
        "teachers": {"a": volume | {"labels": {"one": "1"}}, "b": volume | {"labels": {"two": "2"}}},
        "autoscaling": {"teachers": {"maxReplicas": 2}},
    }
    documents = render(values)
    pod = of_kind(documents, "Deployment")["mopd-teacher-a"]["spec"]["template"]
    arguments = argument_parser("teacher").parse_known_args(pod["spec"]["containers"][0]["args"])[0]
    teachers = config_in(documents, tmp_path, arguments.overrides).teachers
    assert teachers["a"].address == teachers["b"].address == "dns:///mopd-teacher-a:7412" != teachers["c"].address
    assert teachers["a"].engine == teachers["b"].engine and teachers["a"].engine.url
    assert {"one", "two"} <= pod["metadata"]["labels"].keys()
    assert [volume["name"] for volume in pod["spec"]["volumes"]].count("models") == 1
    assert followed(documents) == {"mopd-teacher-a": ["a", "b"], "mopd-teacher-c": ["c"]}


def followed(documents):
    """The domains whose backlog each autoscaler follows."""
    scalers = of_kind(documents, "HorizontalPodAutoscaler")
    metrics = {name: scaler["spec"]["metrics"][0]["external"]["metric"] for name, scaler in scalers.items()}
    return {name: metric["selector"]["matchExpressions"][0]["values"] for name, metric in metrics.items()}


def test_the_only_teachers_autoscaler_follows_the_domains_that_do_not_name_it_too():
    tree = run_of({"only": {}}, {"a": {"teacher": "only"}, "b": {}})
    documents = render({"config": tree, "autoscaling": {"teachers": {"maxReplicas": 2}}})
    assert followed(documents) == {"mopd-teacher-only": ["a", "b"]}
