"""Plans, measures, applies the rule and records the result, once for each run."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document
from mopd.config import AdvantageConfig, CandidateConfig, DistillationConfig, RunConfig, TopkKlConfig
from mopd.config.choices import Choice, Choices, settings_of
from mopd.config.resolved import ResolvedConfig, resolve
from mopd.config.teaching import Contact
from mopd.evaluation import baseline
from mopd.evaluation.trials import keeps_its_merge
from mopd.prepare import merge_scales, merged_start, quantized_teachers
from mopd.prepare.strategy import measuring, rule
from mopd.prepare.strategy.answer_lengths import longest_answers
from mopd.runs.decisions import is_from_before_plans
from mopd.runs.dividing import describe_rows
from mopd.runs.manifest import add_to_manifest, public_settings
from mopd.runs.plan import Planned, plan_run
from mopd.runs.served_models import served_models
from mopd.runs.stored_models import described_student
from mopd.text.compatibility import merges_stops
from mopd.text.tokenizer import Tokenizer

MOST_TRIALS = len(merge_scales.SCALES) + 3  # with the teachers' average, the base and the start


def prepare(config: RunConfig) -> None:
    """Called by the trainer. Writes any merged start, and records what was decided. A begun run keeps its decisions."""
    plan = plan_run(config)
    _record_served_models(RunFolder(config.output), [config.contacts[name] for name in plan.config.teaching.active])
    quantized_teachers.measure(plan.config)
    if RunFolder(config.output).has_begun():
        _resume(plan)
    else:
        _choose(plan)


def _record_served_models(folder: RunFolder, contacts: Iterable[Contact]) -> None:
    """A teacher's service compares its server with this record each time that it starts."""
    known = served_models(folder)
    if unknown := [contact for contact in contacts if not (contact.teacher.has_weights or contact.name in known)]:
        found = {contact.name: model for contact in unknown if (model := measuring.served_model(contact))}
        add_to_manifest(folder, served_models=known | found)


def _resume(plan: Planned) -> None:
    folder = RunFolder(plan.config.output)
    if is_from_before_plans(manifest := read_document(folder.manifest)):
        record = {"reasons": [], **manifest.get("choices", {}), "fixes": [fix.describe() for fix in plan.fixes]}
        record["settings"] = record.get("settings", {}) | settings_of(plan.choices)
        scoring = manifest.get("scoring", 0) + any(fix.voids_scores for fix in plan.fixes)
        _record(plan.config, record, scoring=scoring)
    merged_start.prepare(plan.config)
    baseline.renew(plan.config)


def choose_unmeasured(plan: Planned) -> list[Choice]:
    """What `auto` chooses from the files alone. That is everything, unless the run distils."""
    if not (config := plan.config).is_auto:
        return []
    if config.training.optimizer != "adamw" and config.is_open("training.learning_rate"):
        raise InputError("training.learning_rate: mopd can choose it only for adamw, so set it")
    chosen = (name for name, domain in config.domains.items() if domain.holdout != config.given.domains[name].holdout)
    choices = rule.choose_evaluations(config, sum(len(plan.rows[name, "eval"]) for name in chosen))
    if config.teaching.distils:
        return choices + rule.choose_end(config)
    student = described_student(config.student)
    choices += rule.choose_limits(config, plan.labels, {}, not Tokenizer(student, config.sampling).chat_template)
    return choices + rule.choose_without_teachers(config, measuring.model_size(student))


def _choose(plan: Planned) -> None:
    config, measured = plan.config, dict[str, Any]()
    choices, teaching = choose_unmeasured(plan), config.teaching
    if teaching.distils:
        student = Tokenizer(described_student(config.student), config.sampling)
    if merges_stops(teaching, config.sampling):
        choices += rule.choose_stops(measuring.stop_tokens(student, teaching, config.sampling, config.contacts))
    if measures := config.is_auto and teaching.distils:
        rows = {n: plan.rows[n, "train"] for n in config.trained_domains if config.is_open(f"domains.{n}.max_tokens")}
        teachers = {name: config.contacts[teaching.routes[name]] for name in rows}
        with ThreadPoolExecutor(1) as thread:  # This process would only wait while the teachers answer.
            comparing = thread.submit(measuring.compare_weights, config)
            lengths = longest_answers(rows, teachers, config.episode_rules, student, config.seed)
            weights = comparing.result()
        choices += rule.choose_limits(config, plan.labels, lengths, not student.chat_template)
        choices += _choose_start(config, weights)
    merged_start.prepare(started := resolve(config, config.plan, config.choices.adding(choices)))
    if measures:
        loading = replace(config.plan, student=merged_start.starting_student(started))
        offered = measuring.top_k_limits(teaching, config.contacts)
        answers = measuring.compare_answers(resolve(config, loading, started.choices), offered)
        choices += rule.choose_training(started, weights, answers, offered)
        measured = {"weights": asdict(weights), "answers": {name: asdict(found) for name, found in answers.items()}}
        measured["answer_tokens"] = lengths
    chosen = Choices().adding([*plan.choices, *choices])
    record = {"settings": chosen.settings, "reasons": chosen.reasons}
    left_open = rule.open_keys(config) + _own_objective_keys() * config.chooses_objective
    left_open += [key for key in rule.OCCASIONAL_KEYS if config.is_open(key)]
    _record(resolve(config, config.plan, chosen), {**record, "measured": measured, "open": left_open})
    if chosen.reasons:
        log.info("chosen", **record, measured=measured)


def _choose_start(config: ResolvedConfig, weights: rule.Weights) -> list[Choice]:
    """Rollout's server has been started on student.model, since no replica could know of a merge."""
    choices = rule.choose_start(config, weights, merged_start.can_choose_scale(config.domains, config.phase))
    if choices and keeps_its_merge(resolve(config, config.plan, config.choices.adding(choices))):
        return [Choice({}, f"{rule.UNMERGED} rollout's server could not change to the merge.")]
    return choices


def _record(config: ResolvedConfig, choices: dict[str, Any], **more: Any) -> None:
    settings, rows = public_settings(config), describe_rows(config.domains, config.divisions)
    more |= {"images": config.plan.images} if config.has_images else {}
    add_to_manifest(RunFolder(config.output), config=settings, choices=choices, rows=rows, **more)


def _own_objective_keys() -> list[str]:
    """The keys that come with whichever objective mopd chooses."""
    keys = {key for kind in (CandidateConfig, TopkKlConfig, AdvantageConfig) for key in kind.model_fields}
    keys -= DistillationConfig.model_fields.keys()
    return [f"objective.{key}" for key in sorted(keys - {"type"})]
