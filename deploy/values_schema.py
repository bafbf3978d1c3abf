"""Writes what the chart knows of mopd: helm/values.schema.json, and helm/mopd.json.

Run `make chart-schema` after adding a chart value, a key of the run config, a built-in objective or engine, or after
changing a default.
"""

import json
from pathlib import Path
from typing import Any, get_args

import yaml

from mopd.base import secrecy
from mopd.config import DomainConfig, ExtrapolateConfig, ObjectiveConfig, RunConfig, TeacherConfig, weight_routes
from mopd.config.engines import BuiltInEngine
from mopd.config.models import REFERENCE_SUFFIX, SHARED_WITH_REFERENCE
from mopd.prepare.memory import demand

Schema = dict[str, Any]

PATH = Path(__file__).parent / "helm" / "values.schema.json"
FACTS_PATH = PATH.with_name("mopd.json")
TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
NAME = {"type": "string", "minLength": 1}
SIZE = {"type": "string", "pattern": r"^[0-9.]+[KMGT]i?$"}
# Kubernetes' own structures, which the API server checks.
OBJECT = {"type": "object"}
# The settings that the templates read, apart from those of the domains and the teachers.
READ: dict[str, Any] = {
    "restarts": True,
    "objective": {"type", "top_k"},
    "sampling": {"max_tokens"},
    "training": {"ranks", "max_lag"},
    "rollout": {"replicas"},
    "buffer": {"max_mib"},
    "timeouts": {"startup", "shutdown"},
}


def section(**keys: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": keys}


def map_of(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def at_least(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum}


def defined(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


QUANTITIES = map_of({"type": ["string", "number"]})
RESOURCES = section(requests=QUANTITIES, limits=QUANTITIES)
POD = {
    **dict.fromkeys(["nodeSelector", "labels", "annotations", "serviceAccountAnnotations"], map_of(TEXT)),
    **dict.fromkeys(["tolerations", "env", "envFrom", "volumes", "volumeMounts"], list_of(OBJECT)),
    **dict.fromkeys(["schedulerName", "priorityClassName", "runtimeClassName", "serviceAccountName"], TEXT),
    **dict.fromkeys(["modelCacheClaim", "hfTokenSecret"], TEXT),
    "affinity": section(nodeAffinity=OBJECT, podAffinity=OBJECT, podAntiAffinity=OBJECT),
    "resources": RESOURCES,
    "imagePullSecrets": list_of(NAME),
    "shmSize": {**SIZE, "pattern": f"^$|{SIZE['pattern']}"},
    "rdma": section(resources=QUANTITIES, ipcLock=FLAG),
}


def role(**keys: Schema) -> Schema:
    return section(**{key: defined(key) for key in POD}, **keys)


def keys_of(schema: Schema, definitions: Schema) -> Schema:
    """Only the keys of a pydantic schema, with variants merged. `mopd check` judges the values, and explains better."""
    if "$ref" in schema:
        return keys_of(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if variants := schema.get("anyOf") or schema.get("oneOf"):
        sections = [keys_of(variant, definitions).get("properties", {}) for variant in variants]
        keys = {key: value for keys in sections for key, value in keys.items()}
    else:
        keys = {key: keys_of(value, definitions) for key, value in schema.get("properties", {}).items()}
    if keys:
        return {"additionalProperties": False, "properties": keys}
    named = [*schema.get("patternProperties", {}).values()]
    return {"additionalProperties": keys_of(named[0], definitions)} if named else {}


def objective_needs() -> dict[str, Any]:
    """What each built-in type needs at its default settings, found by asking a run with one domain and its teacher."""
    types = {}
    for kind in get_args(ObjectiveConfig):
        objective = kind.model_construct()
        run = RunConfig.model_construct(
            objective=objective, domains={"a": DomainConfig(train="a")}, teachers={"a": TeacherConfig(model="a")}
        )
        reference = getattr(objective, "reference", None)
        types[objective.type] = {"samples": run.generates, "teacher": bool(run.teaching.routes), "reference": reference}
    return types


def render_facts() -> str:
    """All that the templates take from mopd, so that none of them restates it."""
    engines = [kind.model_construct(url=None) for kind in get_args(BuiltInEngine)]
    teacher = TeacherConfig.model_construct().model_dump(mode="json")
    values = yaml.safe_load(PATH.with_name("values.yaml").read_text("utf-8"))
    facts = {
        # The values that an upgrade may not forget, with their defaults. A template cannot read values.yaml.
        "kept_values": {
            "images": {key: values["images"][key] for key in ("registry", "tag")},
            "storage": values["storage"],
            "gpu": {"enabled": values["gpu"]["enabled"]},
        },
        "objectives": objective_needs(),
        "defaults": RunConfig.model_construct().model_dump(mode="json", include=READ),
        "domain": DomainConfig.model_construct().model_dump(include={"samples_per_update"}),
        # Teachers share a pod if their settings are equal, so the chart needs every default of theirs.
        "teacher": teacher | {"engine": {"type": teacher["engine"]["type"]}},
        "extrapolate": ExtrapolateConfig.model_construct().model_dump(),
        "engines": {engine.type: engine.model_dump(mode="json") for engine in engines},
        "engines_without_weights": [engine.type for engine in engines if not engine.capabilities.has_weights],
        "engines_that_take_turns": [engine.type for engine in engines if engine.capabilities.takes_turns],
        "collective_routes": [name for name, route in weight_routes.BUILT_IN.items() if route.collective],
        "references": {"suffix": REFERENCE_SUFFIX, "shared": sorted(SHARED_WITH_REFERENCE)},
        "buffer": {
            "prompt_token_bytes": demand.PROMPT_TOKEN_BYTES,
            "token_bytes": demand.TOKEN_BYTES + demand.SCORE_BYTES,
            "candidate_bytes": demand.CANDIDATE_BYTES,
            "redis_base_mib": demand.REDIS_BASE_MIB,
            "redis_copies": demand.REDIS_COPIES,
        },
        "secrets": {
            "variable": secrecy.VARIABLE.pattern,
            "location_keys": secrecy.LOCATION_KEYS,
            "in_url": secrecy.IN_URL,
            "argument_keys": secrecy.ARGUMENT_KEYS,
            "in_arguments": secrecy.IN_ARGUMENTS,
        },
    }
    return json.dumps(facts, indent=2, sort_keys=True) + "\n"


def run_config() -> Schema:
    full = RunConfig.model_json_schema()
    keys = keys_of(full, full["$defs"])["properties"]
    # A type of the user's own has keys that only mopd can check.
    known = keys["objective"]["properties"]
    keys["objective"] = {
        "properties": known,
        "if": {"properties": {"type": {"enum": sorted(objective_needs())}}},
        "then": {"additionalProperties": False, "properties": {key: {} for key in known}},
    }
    # Helm holds numbers as doubles, and would round a larger seed. In quotes, it passes unchanged.
    return section(**{**keys, "seed": {"maximum": 2**53 - 1}})


def render() -> str:
    values = section(
        run={"type": ["string", "null"]},
        config=run_config(),
        files={**map_of(TEXT), "propertyNames": {"pattern": r"^\w[\w.-]*$", "not": {"const": "config.yaml"}}},
        needs=section(rollout=FLAG, teachers=list_of(NAME)),
        images=section(
            **dict.fromkeys(["registry", "cpu", "cuda", "buffer", "redis", "sglang"], NAME),
            tag=TEXT,
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
        ),
        gpu=section(enabled=FLAG, resource=NAME, checkMemory=FLAG),
        storage=section(
            existingClaim=TEXT,
            storageClass=TEXT,
            size=SIZE,
            accessMode={"enum": ["ReadWriteOnce", "ReadWriteMany"]},
            folder={**TEXT, "pattern": r"^(\w[\w.-]*)?$"},
        ),
        defaults=role(),
        workers=role(),
        trainer=role(gpus=at_least(0), nodes=at_least(1)),
        rollout=defined("engine"),
        teacher=defined("teacher"),
        teachers=map_of(defined("teacher")),
        sglang=section(command=list_of(NAME), serviceResources=RESOURCES),
        buffer=role(),
        redis=role(
            url={**TEXT, "pattern": r"^$|^rediss?://([^:@]+@)?[^@]+$"},  # A password belongs in a Secret.
            passwordSecret=TEXT,
            persistence=section(enabled=FLAG, existingClaim=TEXT, storageClass=TEXT, size=SIZE),
        ),
        autoscaling=section(
            **dict.fromkeys(["rollout", "teachers"], section(maxReplicas=at_least(0), backlog=at_least(1))),
            scaleDownSeconds={**at_least(0), "maximum": 3600},
        ),
        watcher=role(enabled=FLAG),
        prepare=role(waitSeconds=at_least(1)),
        check=role(enabled=FLAG),
        auth=section(existingSecret=TEXT),
        podSecurityContext=OBJECT,
        networkPolicy=section(enabled=FLAG, metricsFrom=list_of(OBJECT)),
        mesh=section(enabled=FLAG, trustDomain=NAME),
        monitoring=section(
            podMonitor=section(enabled=FLAG, interval={**TEXT, "pattern": "^[0-9]+[sm]$"}, labels=map_of(TEXT)),
            alerts=section(
                enabled=FLAG,
                labels=map_of(TEXT),
                stalledMinutes=at_least(2),
                maxMismatch={"type": "number", "exclusiveMinimum": 0},
            ),
            dashboards=section(enabled=FLAG, labels=map_of(TEXT), annotations=map_of(TEXT)),
        ),
        **{"global": OBJECT},  # Helm passes it to a subchart.
    )
    definitions = {**POD, "engine": role(gpus=at_least(0)), "teacher": role(gpus=at_least(0), apiKeySecret=TEXT)}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **values, "definitions": definitions}
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    PATH.write_text(render(), "utf-8")
    FACTS_PATH.write_text(render_facts(), "utf-8")
