"""The trainer's Prometheus metrics."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import Counter, Gauge

from mopd.base.run_folder import INDEX, RunFolder, whole_files
from mopd.evaluation.health import KINDS
from mopd_trainer.records.history import History

UPDATE = Gauge("mopd_trainer_update", "The last finished update")
UPDATES = Gauge("mopd_trainer_updates", "The run's last update")
PROGRESS = Gauge("mopd_trainer_progress_timestamp_seconds", "When the last update finished, or else the start")
LEFT = Gauge("mopd_trainer_seconds_left", "The time to the last update, at the run's mean pace; NaN until it has one")
SAVED = Gauge("mopd_trainer_checkpoint_timestamp_seconds", "When the last checkpoint was written, or else the start")
SAVED_BYTES = Gauge("mopd_trainer_checkpoint_bytes", "The size of the last checkpoint")
FIGURES = Gauge("mopd_trainer_figure", "The last update's figures", ["figure"])
DOMAIN_FIGURES = Gauge("mopd_trainer_domain_figure", "The last update's figures, by domain", ["domain", "figure"])
TASK_METRICS = Gauge(
    "mopd_trainer_task_metric",
    "The mean of a metric that a task reports, in the last update or evaluation that had it",
    ["domain", "split", "metric"],
)
LAYER_FIGURES = Gauge(
    "mopd_trainer_layer_figure", "The last update's figures, by layer of experts", ["layer", "figure"]
)
SCORES = Gauge("mopd_trainer_eval_score", "The last evaluation", ["domain", "model"])
UNSCORED = Gauge("mopd_trainer_eval_failed", "The answers of the last evaluation on which the task failed", ["domain"])
VERDICT = Gauge(
    "mopd_trainer_verdict", "1 for the verdict after the last evaluation, and 0 for earlier ones", ["verdict"]
)
FAILED_REWARDS = Gauge("mopd_trainer_failed_rewards", "The run's trained samples on which the task failed")
RANK_PHASES = Gauge("mopd_trainer_rank_phase_seconds", "How long each rank has been in its phase", ["rank", "phase"])
SECONDS = Counter("mopd_trainer_phase_seconds", "Time by phase", ["phase"])
TOKENS = Counter("mopd_trainer_tokens", "Response tokens trained", ["domain"])
SKIPPED = Counter("mopd_trainer_skipped_updates", "Updates that changed no weight", ["reason"])
WARNINGS = Gauge("mopd_trainer_warning", "1 while the metrics show this sign of a run that goes wrong", ["kind"])
LEFT.set(math.nan)

_BY_DOMAIN = (
    "reward",
    "reverse_kl",
    "entropy",
    "logprob_mismatch",
    "max_lag",
    "mean_lag",
    "equal_reward_groups",
    "aligned",
)
_OVERALL = (*_BY_DOMAIN, "loss", "grad_norm", "learning_rate", "candidate_mass", "value_loss", "mfu")
_OF_EXPERTS = ("route_mismatch", "expert_balance")
_verdicts: set[str] = set()


def begin(update: int, domains: Iterable[str]) -> None:
    """Counters start at 0, since a rate misses the first value of a series."""
    UPDATE.set(update)
    PROGRESS.set_to_current_time()
    SAVED.set_to_current_time()
    for domain in domains:
        TOKENS.labels(domain)
    show_health(())
    for reason in ("no_active_tokens", "gradient_not_finite"):
        SKIPPED.labels(reason)
    for phase in ("startup", "wait", "train", "publish", "evaluate", "checkpoint", "export"):
        SECONDS.labels(phase)


def show_update(row: Mapping[str, Any]) -> None:
    """Takes a row of `metrics.jsonl`."""
    UPDATE.set(row["update"])
    PROGRESS.set_to_current_time()
    if row["skipped"]:
        SKIPPED.labels(row["skipped"]).inc()
    for name in (*_OVERALL, *_OF_EXPERTS):
        if row.get(name) is not None:
            FIGURES.labels(name).set(row[name])
    for layer, figures in row.get("expert_layers", {}).items():
        for name, value in figures.items():
            LAYER_FIGURES.labels(layer, name).set(value)
    for domain, figures in row["domains"].items():
        tokens, samples = row["tokens"][domain], row["samples"][domain]
        TOKENS.labels(domain).inc(tokens)
        shown = {name: figures[name] for name in _BY_DOMAIN if figures.get(name) is not None}
        shown |= {"response_tokens": tokens / samples, "truncated_share": figures["truncated"] / samples}
        for name, value in shown.items():
            DOMAIN_FIGURES.labels(domain, name).set(value)
    show_task_metrics(row["domains"], "train")


def show_task_metrics(domains: Mapping[str, Mapping[str, Any]], split: str) -> None:
    for domain, figures in domains.items():
        for name, mean in figures["metrics"].items():
            TASK_METRICS.labels(domain, split, name).set(mean)


def show_health(found: Collection[str]) -> None:
    for kind in KINDS:
        WARNINGS.labels(kind).set(kind in found)


def show_totals(history: History, updates: int) -> None:
    """These count from the run's start, and not from this trainer's."""
    seconds = sum(spent for phase, spent in history.seconds.items() if phase not in ("startup", "export"))
    UPDATES.set(updates)
    LEFT.set(seconds / history.update * (updates - history.update) if history.update else math.nan)
    FAILED_REWARDS.set(history.failed_rewards)


def show_summary(summary: Mapping[str, Any]) -> None:
    for domain, figures in summary["eval"].items():
        UNSCORED.labels(domain).set(figures["failed"])
        for model, key in (("baseline", "baseline"), ("student", "final"), ("teacher", "teacher")):
            if figures[key] is not None:
                SCORES.labels(domain, model).set(figures[key])
    _verdicts.add(verdict := summary["verdict"]["outcome"])
    for each in _verdicts:  # One that was only removed would still be the last value of its series.
        VERDICT.labels(each).set(each == verdict)


def show_checkpoint(folder: RunFolder) -> None:
    with suppress(OSError):
        for path in map(folder.checkpoint, folder.checkpointed_updates()[-1:]):
            SAVED_BYTES.set(sum(file.stat().st_size for file in whole_files(path)))
            SAVED.set((path / INDEX).stat().st_mtime)


def show_ranks(ranks: Mapping[int, Mapping[str, Any]]) -> None:
    RANK_PHASES.clear()
    for rank, report in ranks.items():
        RANK_PHASES.labels(rank, report["phase"]).set(report["seconds"])
