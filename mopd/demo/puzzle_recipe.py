"""The configs of the puzzle demo's stages. Their paths are relative to the demo's folder."""

from typing import Any

Recipe = dict[str, Any]

DOMAINS = ("countdown", "graph_color")
RANDOM_MODEL = "models/random"
BASE_MODEL = "stages/base/model"
SAMPLING = {"max_tokens": 10}


def teacher_model(domain: str) -> str:
    return f"stages/{domain}/model"


def preparation() -> dict[str, Recipe]:
    """The configs of the runs that make the base model and the teachers, by title, in the order that they run."""
    pretrain = {**_training(900, 2e-3, warmup_updates=50), "betas": [0.9, 0.98], "weight_decay": 0.1}
    return {
        "pre-train (sft)": _sft("pretrain", RANDOM_MODEL, "solutions", (48, 16), pretrain),
        "base (sft)": _sft("base", "stages/pretrain/model", "careless", (32, 32), _training(120, 6e-4)),
        **{f"{domain} teacher (grpo)": _grpo(domain) for domain in DOMAINS},
    }


def distillation() -> Recipe:
    return {
        "output": "run",
        "seed": 0,
        "student": {"model": BASE_MODEL},
        "teachers": {domain: {"model": teacher_model(domain)} for domain in DOMAINS},
        "domains": {
            domain: {
                "train": f"data/{domain}-train.jsonl",
                "eval": f"data/{domain}-dev.jsonl",
                "test": f"data/{domain}-test.jsonl",
                "task": domain,
                "teacher": domain,
                "samples_per_update": 64,
            }
            for domain in DOMAINS
        },
        "objective": {"type": "candidate"},
        "sampling": dict(SAMPLING),
        "training": {**_training(40, 3e-4), "max_lag": 2, "eval_every": 10, "checkpoint_every": 20},
    }


def _sft(stage: str, model: str, rows: str, quotas: tuple[int, int], training: Recipe) -> Recipe:
    return {
        "output": f"stages/{stage}",
        "student": {"model": model},
        "domains": {
            domain: {"train": f"data/{domain}-{rows}.jsonl", "samples_per_update": quota}
            for domain, quota in zip(DOMAINS, quotas, strict=True)
        },
        "objective": {"type": "sft"},
        "training": {**training, "checkpoint_every": 500},
    }


def _grpo(domain: str) -> Recipe:
    return {
        "output": f"stages/{domain}",
        "student": {"model": BASE_MODEL},
        "forget": "all",
        "domains": {domain: {"train": f"data/{domain}-train.jsonl", "task": domain, "samples_per_update": 192}},
        "objective": {"type": "grpo", "group_size": 8},
        "sampling": dict(SAMPLING),
        # Trained harder, a teacher drops the careless habit in the other domain too, and is no longer a specialist.
        "training": {**_training(40, 2e-4), "max_lag": 1},
    }


def _training(updates: int, learning_rate: float, **schedule: int) -> Recipe:
    return {"updates": updates, "learning_rate": learning_rate, "schedule": {"type": "linear", **schedule}}
