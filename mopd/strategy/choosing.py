"""Measures, applies the rule and records the result, once for each run."""

from dataclasses import asdict
from typing import Any

from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import AdvantageConfig, CandidateConfig, DistillationConfig, RunConfig, TopkKlConfig
from mopd.config.choices import is_open, with_choices
from mopd.evaluation import merged_start
from mopd.runs.manifest import add_to_manifest, pinned, public_settings
from mopd.strategy import measuring, rule


def prepare(config: RunConfig) -> dict[str, Any]:
    """Called by the trainer. Writes any merged start, and returns the run's choices. A resumed run keeps its own."""
    folder = RunFolder(config.output)
    if folder.checkpointed_updates():
        record: dict[str, Any] = read_document(folder.manifest).get("choices", {})
        merged_start.prepare(with_choices(config, record.get("settings", {})))
        return record
    choices, measured = rule.choose_stops(measuring.stop_tokens(pinned(config))), dict[str, Any]()
    if config.is_auto:
        weights = measuring.compare_weights(pinned(config))
        choices += rule.choose_start(config, weights, merged_start.can_choose_scale(config))
    started = with_choices(config, _settings(choices))
    merged_start.prepare(started)
    if config.is_auto:
        answers = measuring.compare_answers(merged_start.starting(started, trains=True))
        choices += rule.choose_training(started, weights, answers)
        measured = {"weights": asdict(weights), "answers": {name: asdict(found) for name, found in answers.items()}}
    if not choices:
        return {}
    record = {
        "settings": _settings(choices),
        "reasons": [choice.describe() for choice in choices],
        "measured": measured,
    }
    occasional = [key for key in rule.OCCASIONAL_KEYS if is_open(config, key)]
    record["open"] = rule.open_keys(config) + _own_objective_keys(config) + occasional
    add_to_manifest(folder, config=public_settings(with_choices(pinned(config), record["settings"])), choices=record)
    log.info("chosen", **record)
    return record


def _own_objective_keys(config: RunConfig) -> list[str]:
    """The keys that come with whichever objective mopd chooses."""
    keys = {key for kind in (CandidateConfig, TopkKlConfig, AdvantageConfig) for key in kind.model_fields}
    keys -= DistillationConfig.model_fields.keys()
    return [f"objective.{key}" for key in sorted(keys - {"type"}) if config.chooses_objective]


def _settings(choices: list[rule.Choice]) -> dict[str, Any]:
    return {key: value for choice in choices for key, value in choice.settings.items()}
