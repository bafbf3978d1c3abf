"""What has happened in a run so far."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from mopd.evaluation.estimates import merit, recovery
from mopd.evaluation.verdict import MOST_FAILED, failed_share

HELD_OUT = ("loss", "reverse_kl")
SEEN = ("seen_by_student", "seen_by_teacher")


@dataclass
class History:
    """Everything that a checkpoint stores apart from its tensors."""

    update: int = 0
    progress: dict[str, Any] = field(default_factory=dict)  # which prompts are settled: a Progress message, as JSON
    ledger: dict[str, Any] = field(default_factory=lambda: {"issued": 0, "trained": 0, "pending": 0, "dropped": {}})
    wasted: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # {version, domains: {name: figures}}
    teachers: dict[str, dict[str, Any]] = field(default_factory=dict)  # each domain's teacher's figures
    seconds: dict[str, float] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)  # of the trained samples, summed over their prompts
    published: dict[str, int] = field(default_factory=lambda: {"bytes": 0, "full_bytes": 0})
    teacher_kl: dict[str, float] = field(default_factory=dict)  # by domain, on the first batch
    merge: dict[str, Any] = field(default_factory=dict)  # the manifest's record of a merged start
    quantized: dict[str, Any] = field(default_factory=dict)  # the manifest's distances of teachers from originals
    choices: list[str] = field(default_factory=list)  # the settings that mopd chose, each with its reason
    sound_until: int = 0  # the update at which the run last reached its end without diverging
    failed_rewards: int = 0  # trained samples on which the task raised or hung
    warnings: dict[str, str] = field(default_factory=dict)  # by kind, the first of each
    incarnation: dict[str, Any] = field(default_factory=dict)  # a copy of incarnation.json, in case that is lost
    scoring: int = 0  # the manifest's, when these evaluations were made
    baseline: dict[str, Any] | None = None  # by domain, the figures of `student.model`, if it was scored again
    metric_names: dict[str, list[str]] = field(default_factory=dict)  # by domain, those that the trackers follow

    @property
    def base(self) -> dict[str, Any]:
        """By domain, the figures of `student.model` where they are not those of version 0."""
        return self.merge.get("base", {}) if self.baseline is None else self.baseline

    def score_again(self, scoring: int, baseline: dict[str, Any], has_tasks: bool) -> None:
        """Forgets the scores that an earlier reward, limit or choice of rows gave."""
        self.scoring, self.baseline, self.teachers = scoring, baseline, {}
        if has_tasks:
            self.evaluations = []

    def scores(self) -> dict[str, dict[str, Any]]:
        """By domain: the first and the last evaluation, and the teacher's.

        After a merged start the baseline is still `student.model`, and the first evaluation is `merged`.
        """
        if not self.evaluations:
            return {}
        first, last = self.evaluations[0], self.evaluations[-1]
        scores = {}
        for name, figures in last["domains"].items():
            start, base = {} if first["version"] else first["domains"][name], self.base.get(name)
            models = {"baseline": base or start, "final": figures, "teacher": self.teachers.get(name, {})}
            three = {model: found.get("score") for model, found in models.items()}
            recovered = None if figures.get("kept") else recovery(**three)  # Then its teacher is its baseline.
            scores[name] = {**three, "recovery": recovered, "version": last["version"]}
            scores[name] |= {key: figures[key] for key in ("prompts", "truncated", "failed", "metrics")}
            scores[name] |= {
                key: figures[key] for key in ("samples", "overlong", "kept", *HELD_OUT, *SEEN) if key in figures
            }
            scores[name] |= {f"start_{key}": start[key] for key in HELD_OUT if key in start}
            scores[name] |= {
                "baseline_metrics": models["baseline"].get("metrics", {}),
                "baseline_failed": models["baseline"].get("failed", 0),
                "teacher_failed": models["teacher"].get("failed", 0),
                "first_error": next(filter(None, (found.get("first_error") for found in models.values())), None),
                "chose_scale": bool(self.merge.get("trials")),
                "intervals": {model: found.get("interval") for model, found in models.items()},
                "pass_at_k": figures.get("pass_at_k", {}),
                "baseline_pass_at_k": models["baseline"].get("pass_at_k", {}),
                "teacher_pass_at_k": models["teacher"].get("pass_at_k", {}),
                **({"merged": start["score"]} if self.merge and base and start else {}),
            }
        return scores

    def best(self, among: Collection[int] | None = None) -> int | None:
        """The trained version with the best evaluation. In a tie, the latest one wins."""
        merits = [
            (merit(evaluation["domains"]), evaluation["version"])
            for evaluation in self.evaluations
            if among is None or evaluation["version"] in among
            if max(map(failed_share, evaluation["domains"].values()), default=0) <= MOST_FAILED
        ]
        ranked = [(worth, version) for worth, version in merits if worth is not None and version > 0]
        return max(ranked)[1] if ranked else None
