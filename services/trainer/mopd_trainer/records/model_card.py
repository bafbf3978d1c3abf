"""The README of an exported model: where it came from, and how it scored."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mopd.config import RunConfig
from mopd.reports.display import decimal, percent


def model_card(
    config: RunConfig, manifest: Mapping[str, Any], update: int, scores: Mapping[str, Any], verdict: str = ""
) -> str:
    """`scores` is the summary's `eval`. A folder is shown by the end of its path alone, since cards get published."""
    models, objective = manifest["models"], config.objective.type
    header: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["mopd", objective],
    }
    if "revision" in models["student.model"]:
        header["base_model"] = models["student.model"]["name"]
    lineage = [
        [key, model["name"], f"commit {model['revision']}"]
        if "revision" in model
        else [key, "/".join(Path(model["name"]).parts[-2:]), f"SHA-256 {model['sha256']}"]
        for key, model in models.items()
    ]
    domains = [
        [
            name,
            config.teaching.routes.get(name, "-"),
            str(domain.samples_per_update),
            manifest["data"][f"domains.{name}.train"],
        ]
        for name, domain in config.trained_domains.items()
    ]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_text(config.output.name)}",
        f"Trained by mopd for {update} updates with the `{objective}` objective, at a learning rate of "
        f"{config.training.learning_rate:g} and seed {config.seed}. "
        f"mopd's source had the digest `{manifest['source']}`.",
        "## Lineage",
        _table(["Role", "Model", "Exactly"], lineage),
        _table(["Domain", "Teacher", "Samples an update", "SHA-256 of its training data"], domains),
    ]
    if merge := manifest.get("merge"):
        parts.append(f"It started from a merge of {_text(', '.join(merge['teachers']))} at scale {merge['scale']:g}.")
    if kind := config.student.quantize:
        parts.append(
            f"Its adapter was trained and scored on the base quantised to {kind}. "
            "These files are for the original weights, with which its scores may differ."
        )
    # An error's text may name this machine's files.
    parts += ["## Scores", _text(re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", verdict))]
    if scores:
        rows = [
            [
                name,
                str(s["prompts"]),
                *(percent(s[key]) for key in ("baseline", "final", "teacher")),
                decimal(s["recovery"]),
            ]
            for name, s in scores.items()
        ]
        version = next(iter(scores.values()))["version"]
        parts += [
            f"Mean rewards on the development split, at temperature {config.evaluation.temperature:g}, "
            f"after update {version}.",
            _table(["Domain", "Prompts", "Baseline", "Trained", "Teacher", "Recovery"], rows),
        ]
    return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
