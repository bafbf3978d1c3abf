"""A run, as a comparison reads it from its folder."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from mopd.base import terminal
from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, read_document, read_lines
from mopd.config import DomainConfig, RunConfig
from mopd.config.plan import Plan
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.evaluation.held_out import held_out_sets
from mopd.evaluation.verdict import baseline_file
from mopd.runs.code import changed_files, digests_of
from mopd.runs.decisions import is_from_before_plans, kept_choices, stored_plan
from mopd.runs.identity import MAY_CHANGE
from mopd.runs.manifest import meaning, read_run, stored_config

# These keys give a run's location or seed, and do not define a variant. Data is compared by digest instead.
NOT_SETTINGS = (
    "output",
    "seed",
    "mirror",
    "on_change",
    "log_level",
    "placement",
    "check_memory",
    "buffer.namespace",
    "tracking.*",
    "*.address",
    "*.train",
    "*.eval",
    "*.test",
)

# By domain and then by model (baseline, final, teacher), the reward of each prompt. It is None if the task failed.
Scores = dict[str, dict[str, list[Any]]]


@dataclass(eq=False)
class _Code:
    """A task's digests, which equal those of a run that recorded fewer if they agree on the rest."""

    digests: Mapping[str, str]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and not changed_files(self.digests, other.digests)


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    manifest: dict[str, Any]
    config: ResolvedConfig
    summary: dict[str, Any]

    @classmethod
    def read(cls, root: Path, given: RunConfig | None = None) -> "Run":
        """The config that the run was `given` has what a manifest leaves out, such as the credentials of a URL."""
        manifest, stored = read_run(root)
        summary = read_document(RunFolder(root).summary)
        if not summary["updates"]:
            raise InputError(f"{root} has made no update, so there is nothing to compare")
        plan = stored_plan(manifest)
        config = resolve(given, plan, kept_choices(given)) if given else resolve(stored, Plan(divisions=plan.divisions))
        return cls(RunFolder(root), manifest, config, summary)

    def settings(self) -> dict[str, str]:
        """The settings that the run used, leaving out teachers that no domain routes to."""
        config = stored_config(self.manifest)
        config = config.model_copy(update={"teachers": config.teaching.active})
        settings = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in meaning(config).items()
            if not any(fnmatchcase(key, pattern) for pattern in NOT_SETTINGS)
        }
        settings |= {f"domains.{domain}.teacher": teacher for domain, teacher in config.teaching.routes.items()}
        settings |= {key: digest[:12] for key, digest in self.manifest["data"].items() if key.endswith(".train")}
        images = self.manifest.get("images", {})
        settings |= {f"{key} (images)": digest[:12] for key, digest in images.items() if key.endswith(".train")}
        for key, model in self.manifest.get("models", {}).items():
            if "sha256" in model:  # A folder may have moved, or been written again.
                settings[key] = f"{'/'.join(Path(model['name']).parts[-2:])} {model['sha256'][:12]}"
        return settings | {f"{key} (file)": digest[:12] for key, digest in self.manifest.get("user_code", {}).items()}

    def teacher(self, domain: str) -> tuple[str | None, ...]:
        settings, name = self.settings(), self.config.teaching.routes.get(domain)
        hint = self.config.domains[domain].hint
        keys = ("model", "adapter", "engine.served_model")
        return *(settings.get(f"teachers.{name}.{key}") for key in keys), repr(hint)

    def surroundings(self) -> dict[str, str]:
        packages, hardware = self.manifest.get("packages", {}), self.manifest.get("hardware") or {}
        return {
            "mopd's source": self.manifest.get("source", "")[:12],
            **{name: packages.get(name, "") for name in ("torch", "transformers")},
            "hardware": ", ".join(hardware.get("gpus") or [f"{hardware.get('cores')} cores of {hardware.get('cpu')}"]),
        }

    def data(self, split: str) -> dict[str, object]:
        found, code = describe_data(self.config, self.manifest["data"], split), self.manifest.get("user_code", {})
        for name, domain in self.config.domains.items():
            images = self.manifest.get("images", {}).get(f"domains.{name}.{_stored(domain, split)}")
            found[f"the images of domains.{name}.{split}"] = images
        for name, division in self.config.divisions.items() if split == "eval" else ():
            found |= {f"the held-out rows of {name}": list(division.held_out)} if division.is_steered else {}
        if split == "eval" and self.config.evaluation.max_prompts and is_from_before_plans(self.manifest):
            has_files = any(domain.eval for domain in self.config.domains.values())
            found |= {"the rows that evaluation.max_prompts took": "the first"} if has_files else {}
        tasks = (key for key in found if key.endswith(".task"))
        return found | {f"the code of {key}": _Code(digests_of(key, code)) for key in tasks}

    def development_score(self, update: int) -> float | None:
        found = (e["domains"].values() for e in self.summary.get("evaluations", []) if e["version"] == update)
        scores = [figures["score"] for domains in found for figures in domains if figures["score"] is not None]
        return fmean(scores) if scores else None

    def development_scores(self) -> tuple[int, Scores]:
        """The last evaluated update, and the rewards that the run recorded."""
        if not (evaluations := self.summary.get("evaluations")):
            return self.summary["updates"], {}
        first, last = (evaluations[index]["version"] for index in (0, -1))
        files = {"baseline": baseline_file(self.manifest, first), "final": f"version-{last:06d}", "teacher": "teachers"}
        scores: Scores = defaultdict(lambda: defaultdict(list))
        for model, name in files.items():
            if model != "teacher" or any(s["teacher"] is not None for s in self.summary["eval"].values()):
                lines = read_lines(self.folder.samples / f"{name}.jsonl")
                answers = (line for line in lines if line["reward"] is not None or "error" in line)
                for (domain, _), same in groupby(answers, key=lambda answer: (answer["domain"], answer["row"])):
                    rewards = [answer["reward"] for answer in same if answer["reward"] is not None]
                    scores[domain][model].append(fmean(rewards) if rewards else None)
        for domain, figures in self.summary["eval"].items():
            if any(figures[model] is not None and len(scores[domain][model]) != figures["prompts"] for model in files):
                raise InputError(f"{self.folder.samples} does not have all {figures['prompts']} answers of {domain}")
        return last, scores


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs in these folders. A campaign's or a variant's folder is expanded to the runs inside it."""
    runs = []
    for folder in folders:
        inside = sorted({*folder.glob("seed-*/manifest.json"), *folder.glob("*/seed-*/manifest.json")})
        roots = [path.parent for path in inside if _is_seed(path.parent)]
        begun = [
            root for root in roots if any(RunFolder(root).checkpointed_updates()) or RunFolder(root).model.exists()
        ]
        runs += [Run.read(root) for root in begun or roots or [folder]]
        for root in sorted(set(roots) - set(begun or roots)):
            terminal.warn(f"{root} has no checkpoint yet, and is left out.")
    return runs


def describe_data(config: ResolvedConfig, digests: Mapping[str, str], split: str) -> dict[str, object]:
    """Everything that determines which rows of a split a run reads, and how answers to held-out rows are scored."""
    found: dict[str, object] = {}
    for name, domain in config.domains.items():
        stored = _stored(domain, split)
        if digest := digests.get(f"domains.{name}.{stored}"):
            keys = ["filter", "fields", *["holdout", "holdout_seed"] * (stored == "train" and bool(domain.holdout))]
            # The prompts decide which rows are held out, and the replies may be the labels.
            keys += ["prompt_template"] * (stored == "train" and bool(domain.holdout))
            keys += ["completion_template"] * bool(domain.completion_template)
            found |= {f"domains.{name}.{split}": digest, **{f"domains.{name}.{k}": getattr(domain, k) for k in keys}}
            if split != "train":
                found[f"domains.{name}.task"] = meaning(config)[f"domains.{name}.task"]
                found["evaluation.max_prompts"] = config.evaluation.max_prompts
                if config.sampling.overlong == "drop" and (kept := _kept_rows(config, name, split)):
                    found[f"the {split} rows of {name} that fit the context"] = kept
    return found


def _stored(domain: DomainConfig, split: str) -> str:
    """The split whose files have these rows."""
    return "train" if split == "eval" and domain.holdout else split


def _kept_rows(config: ResolvedConfig, domain: str, split: Any) -> str | None:
    """A digest of the rows kept, if `sampling.overlong` drops any. Runs with different contexts may keep other rows."""
    with suppress(InputError):  # The data or a model may have moved since the run.
        kept = held_out_sets(config, split, [domain])[domain]
        places = [row.where.rpartition(", ")[2] for row in kept.rows]
        return hashlib.sha256(json.dumps(places).encode()).hexdigest() if kept.overlong else None
    return None


def group(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seeds are one variant. It is named by its first run's folder."""
    variants: dict[tuple[Path | None, str], list[Run]] = defaultdict(list)
    for run in runs:
        home, settings = _campaign_folder(run), run.settings()
        settings |= {key: model["sha256"] for key, model in run.manifest.get("models", {}).items() if "sha256" in model}
        if run.config.is_auto:  # Its choices depend on the seed, so only what the user set defines the variant.
            left_open = tuple(run.manifest.get("choices", {}).get("open", ()))
            settings = {key: value for key, value in settings.items() if not key.startswith(left_open)}
        if home:  # A campaign may have been resumed with different timeouts or replicas.
            settings = {key: value for key, value in settings.items() if not _is_operational(key)}
            recorded = [set(other.manifest.get("user_code", {})) for other in runs if _campaign_folder(other) == home]
            for key in set.union(*recorded) - set.intersection(*recorded):  # Earlier releases recorded fewer files.
                settings.pop(f"{key} (file)", None)
        variants[home, json.dumps(settings, sort_keys=True)].append(run)
    folders = [home or members[0].folder.root.resolve() for (home, _), members in variants.items()]
    if len(set(folders)) < len(folders):
        folders = [members[0].folder.root.resolve() for members in variants.values()]
    return dict(zip(short_names(folders), variants.values(), strict=True))


def short_names(folders: Sequence[Path]) -> list[str]:
    """The shortest path suffixes that tell the folders apart."""
    length = 1
    while len({folder.parts[-length:] for folder in folders}) < len(set(folders)):
        length += 1
    return [str(Path(*folder.parts[-length:])) for folder in folders]


def _is_operational(key: str) -> bool:
    matters = key == "training.updates" or key.endswith((".train", ".served_model"))
    return not matters and any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE)


def _campaign_folder(run: Run) -> Path | None:
    root = run.folder.root.resolve()
    return root.parent if _is_seed(root) else None


def _is_seed(root: Path) -> bool:
    """A run that `on_change: restart` has moved aside, such as `seed-0.1`, is no longer part of its campaign."""
    return bool(re.fullmatch(r"seed-\d+", root.name))
