"""The run's record: what has happened so far, `metrics.jsonl` and `summary.json`. Only rank 0 writes."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

from mopd.base import limits
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_if_whole, readable_lines, to_json, write_document, write_text
from mopd.base.secrecy import redact
from mopd.config import TrainingConfig
from mopd.config.phase import Phase
from mopd.evaluation import reaching
from mopd.evaluation.health import Health, last_is_worse
from mopd.evaluation.verdict import judge, not_measured
from mopd.models import fast_paths
from mopd.models.fast_paths import USED
from mopd.prepare.checks.distance import describe_distances
from mopd.reports.run import try_report
from mopd.rpc.causes import TASK_FAILURES
from mopd.rpc.process import LAST_WORDS
from mopd.runs.manifest import record_fast_paths
from mopd.runs.tracking import Trackers
from mopd_trainer.records import bottleneck, gauges
from mopd_trainer.records.history import History
from mopd_trainer.records.metrics import rates

HEADLINES = ("loss", "grad_norm", "reverse_kl", "logprob_mismatch", "reward", "candidate_mass")


class Record:
    def __init__(
        self,
        folder: RunFolder,
        history: History,
        training: TrainingConfig,
        phase: Phase,
        trackers: Trackers | None,
        *,
        is_auto: bool,
        is_merged: bool,
    ) -> None:
        """Only the rank that writes has `trackers`."""
        self._folder, self._training, self._trained, self._is_auto = folder, training, phase, is_auto
        self._trackers = trackers
        self.history = history
        self.last_update = training.updates
        self.exported = 0  # If the run is extended, it keeps this update's checkpoint, and never goes back beyond it.
        self._reached: dict[str, Any] | None = None
        self.phase = "startup"
        self.waiting_for = ""
        self.headlines: dict[str, float] = {}
        self._fast_paths: dict[str, str] = {}
        self.on_phase: Callable[[str], None] = lambda _: None
        self._seconds_at_last_row = dict(history.seconds)
        self._timed_since: float | None = None
        self._clock, self._counted_at = threading.Lock(), time.monotonic()
        if trackers:
            gauges.begin(history.update, phase.domains)
            gauges.show_totals(history, training.updates)
            # Updates after the checkpoint are about to be made again.
            kept = [row for row in readable_lines(self._folder.metrics) if 0 < row.get("update", 0) <= history.update]
            write_text(self._folder.metrics, "".join(map(to_json, kept)))
            self.health = Health(training, phase, is_auto, is_merged)
            for row in kept:
                self.health.add(row)
            # A checkpoint may be older than the run's end there. Earlier releases noted the end only in the checkpoint.
            ended = read_if_whole(folder.manifest).get("export_update", history.sound_until * folder.model.exists())
            self.exported = ended if ended <= history.update and ended < training.updates else 0
            self.health.sound_until = max(self.health.sound_until, history.sound_until, self.exported)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Within another phase, it stops that one's clock. After a failure, `phase` stays the one that failed."""
        outer = self.phase if self._timed_since is not None else None
        self._enter(phase)
        try:
            yield
        finally:
            self._stop_timing()
            self.waiting_for = ""
        if outer:
            self._enter(outer)

    def spend(self, phase: str, seconds: float) -> None:
        self.history.seconds[phase] = self.history.seconds.get(phase, 0.0) + seconds

    def count_time(self) -> None:
        """Brings the counters up to now, so that a phase shows while it lasts. Scrapes call it from their thread."""
        with self._clock:
            now = time.monotonic()
            gauges.SECONDS.labels(self.phase).inc(now - self._counted_at)
            self._counted_at = now

    def add(self, row: dict[str, Any], progress: dict[str, Any]) -> None:
        """Counts an update as done."""
        history = self.history
        history.update, history.progress = row["update"], progress
        if reason := row["skipped"]:
            history.skipped[reason] = history.skipped.get(reason, 0) + 1
        history.failed_rewards += row.get("failed_rewards", 0)
        for stage, seconds in row["stage_seconds"].items():
            history.stage_seconds[stage] = history.stage_seconds.get(stage, 0.0) + seconds
        if not self._trackers:
            return
        phases = {name: total - self._seconds_at_last_row.get(name, 0) for name, total in history.seconds.items()}
        self._seconds_at_last_row = dict(history.seconds)
        phases = {name: round(seconds, 4) for name, seconds in phases.items() if seconds}
        row = {**row, "seconds": round(sum(phases.values()), 4), "seconds_by_phase": phases}
        row["domains"] = self._followed(row["domains"], "metrics")
        row |= rates(row) | ({"scoring": history.scoring} if history.scoring else {})
        with self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(row))
        self._trackers.add(history.update, row)
        if history.update == self._training.teacher_warmup + 1:
            self._report_distances(row["domains"])
        self.headlines = {name: row[name] for name in HEADLINES if row.get(name) is not None}
        gauges.show_update(row)
        gauges.show_totals(history, self._training.updates)
        gauges.show_health(found := self.health.add(row))
        self._note_end()
        if "no_signal" in history.warnings and "no_signal" not in found:
            history.warnings = {kind: text for kind, text in history.warnings.items() if kind != "no_signal"}
        for kind, message in found.items():
            self.warn(kind, f"at update {history.update}, {message}")
        log.info("update", update=history.update, skipped=reason, **self.headlines)

    def note_fast_paths(self, of_groups: Iterable[Mapping[str, str]]) -> None:
        """Updates the manifest's list of fast paths.

        If replicas differ, it records the reason of one that fell back.
        """
        known = self._fast_paths | {f"training/{name}": verdict for name, verdict in fast_paths.verdicts.items()}
        for verdicts in of_groups:
            known |= {key: verdict for key, verdict in verdicts.items() if known.get(key, USED) == USED}
        if self._trackers and known != self._fast_paths and self._folder.manifest.exists():
            record_fast_paths(self._folder, known)
        self._fast_paths = known

    def warn(self, kind: str, message: str) -> None:
        """Gives a warning once: in the log and the status now, and later in the summary and the report."""
        if kind not in self.history.warnings:
            self.history.warnings = {**self.history.warnings, kind: message}  # Another thread reads it.
            log.warning("going_wrong", kind=kind, cause=message)

    def evaluated(self, version: int) -> None:
        if self._trackers:
            scores = self._followed(self.history.scores(), "metrics", "baseline_metrics")
            self._trackers.add(version, {"eval": scores})
            gauges.show_task_metrics(scores, "eval")
            self._trackers.add_answers(version, self._folder.samples / f"version-{version:06d}.jsonl")
        self.summarise("running")

    def find_reached(self) -> dict[str, Any] | None:
        return reaching.reached(self._folder, self.history.scores(), self._trained.domains)

    def end_early(self, reached: dict[str, Any]) -> None:
        """Makes the current update the last."""
        self.last_update, self._reached = self.history.update, reached
        if self._trackers:
            self._note_end()
            gauges.show_totals(self.history, self.last_update)
            log.info("reached_teachers", update=self.last_update, **reached)

    def verdict(self, status: str = "running") -> dict[str, Any]:
        history = self.history
        if status == "failed" and [e["version"] for e in history.evaluations[-1:]] != [history.update]:
            return not_measured("The run failed before its last weights were evaluated.")
        has_base = bool(history.base) or history.baseline is not None
        verdict = judge(self._folder, history.scores(), has_base, bool(history.merge))
        if self._reached:
            verdict["text"] += f" {reaching.describe(self._reached, self._training.updates)}"
        return verdict

    def finish(self, status: str, cause: str | None = None) -> None:
        self.summarise(status, cause)
        if self._trackers:
            try_report(self._folder.root)
            self._trackers.close(failed=status == "failed")

    def summarise(self, status: str, cause: str | None = None) -> None:
        if not self._trackers:
            return
        history = self.history
        best = history.best(self._folder.checkpointed_updates())
        worse = last_is_worse(history.evaluations, best) if status != "running" else None
        dropped = sum(history.ledger["dropped"].get(reason, 0) for reason in TASK_FAILURES)
        summary: dict[str, Any] = {
            "status": status,
            "cause": cause and redact(cause),
            "verdict": self.verdict(status),
            "objective": self._trained.objective.type,
            "updates": history.update,
            "reached_teachers": self._reached,
            "last_update": self.headlines,
            "skipped_updates": history.skipped,
            "warnings": history.warnings | ({"last_is_worse": worse} if worse else {}),
            "failed_rewards": history.failed_rewards + dropped,
            "merge": {key: history.merge[key] for key in ("scale", "teachers", "trials")} if history.merge else None,
            "choices": history.choices,
            "eval": history.scores(),
            "teacher_kl": history.teacher_kl,
            "quantized": history.quantized,
            "best_checkpoint": str(self._folder.checkpoint(best).relative_to(self._folder.root)) if best else None,
            "ledger": history.ledger,
            "wasted": history.wasted,
            "seconds": {name: round(seconds, 3) for name, seconds in history.seconds.items()},
            **bottleneck.describe(history.seconds, history.stage_seconds),
            "published": history.published,
            "evaluations": history.evaluations,
        }
        LAST_WORDS["verdict"] = summary["verdict"]["text"]
        gauges.show_summary(summary)
        gauges.show_checkpoint(self._folder)
        write_document(self._folder.summary, summary)

    def status(self) -> dict[str, Any]:
        progress = {"update": self.history.update, "updates": self.last_update}
        return {**progress, "phase": self.phase, "waiting_for": self.waiting_for, **self.headlines}

    def _enter(self, phase: str) -> None:
        self._stop_timing()
        self.count_time()
        self.phase, self._timed_since = phase, time.monotonic()
        self.on_phase(phase)

    def _stop_timing(self) -> None:
        if self._timed_since is not None:
            self.spend(self.phase, time.monotonic() - self._timed_since)
            self._timed_since = None

    def _followed(self, domains: Mapping[str, Mapping[str, Any]], *keys: str) -> dict[str, dict[str, Any]]:
        """Each domain's figures, with only the run's first names of metrics under `keys`.

        A name is a series in every tracker, and a task may make a new one from each answer.
        """
        found = {domain: dict(figures) for domain, figures in domains.items()}
        for domain, key in product(found, keys):
            known, metrics = self.history.metric_names.setdefault(domain, []), found[domain][key]
            known += [name for name in metrics if name not in known][: limits.METRICS - len(known)]
            found[domain][key] = {name: mean for name, mean in metrics.items() if name in known}
            if len(found[domain][key]) < len(metrics):
                self.warn(
                    "too_many_metrics",
                    f"the task of {domain} has reported over {limits.METRICS} names of metrics, and only the first are "
                    "tracked; use the same names for every answer.",
                )
        return found

    def _note_end(self) -> None:
        if self.history.update == self.last_update and not self.health.ruin:
            self.history.sound_until = self.last_update  # If the run is extended, it never goes back beyond this.

    def _report_distances(self, domains: dict[str, dict[str, Any]]) -> None:
        """Reports each teacher's KL from the student on the first batch that the student generated."""
        kl = {name: figures["reverse_kl"] for name, figures in domains.items() if figures["reverse_kl"] is not None}
        if kl:
            self.history.teacher_kl = kl
            log.info("teacher_kl", domains=kl)
            for warning in describe_distances(kl, self._training, self._trained, self._is_auto)[1]:
                log.warning("teacher_is_far", cause=warning)
