"""Which stage set a run's pace."""

from collections.abc import Mapping
from typing import Any

PHASES = {
    "train": "trainer",
    "publish": "weights",
    "evaluate": "evaluation",
    "checkpoint": "checkpoints",
    "turn": "turns",
}
# A trainer that waits for less than this share of its time is kept busy, and faster sampling would gain little.
LITTLE_WAIT = 0.2


def describe(phases: Mapping[str, float], stages: Mapping[str, float]) -> dict[str, Any]:
    """Names the bottleneck from the seconds by trainer phase and by stage. Start-up and export are ignored."""
    wait, working = phases.get("wait", 0.0), {phase: phases.get(phase, 0.0) for phase in PHASES}
    total, found = wait + sum(working.values()), None
    if phases.get("train"):
        phase = max(working, key=working.__getitem__)
        waited = f"The trainer waited for samples {wait / total:.0%} of the time"
        if stages and wait >= LITTLE_WAIT * total and wait >= working[phase] * (phase != "train"):
            # Rollout sees every prompt and a teacher sees only its own, so compare rollout with all teachers together.
            teachers = {stage: seconds for stage, seconds in stages.items() if stage != "rollout"}
            slow = teachers if sum(teachers.values()) > stages.get("rollout", 0.0) else stages
            stage = max(slow, key=slow.__getitem__)
            share = stages[stage] / sum(stages.values())
            found = {"stage": stage, "reason": f"{waited}, and they spent {share:.0%} of theirs there."}
        else:
            found = {
                "stage": PHASES[phase],
                "reason": f"{waited}, and spent {working[phase] / total:.0%} in `{phase}`.",
            }
    return {"stage_seconds": {stage: round(seconds, 3) for stage, seconds in stages.items()}, "bottleneck": found}
