"""The learning rate. It depends on the update's number alone, so a resumed run needs no state for it."""

import math

from mopd.config import TrainingConfig


def learning_rate(training: TrainingConfig, update: int) -> float:
    """Peaks at the end of the warm-up, and would reach `final_ratio` of the peak one update after the last."""
    schedule = training.schedule
    peak = training.learning_rate * (schedule.on_policy_ratio if 0 < training.teacher_warmup < update else 1)
    if update <= schedule.warmup_updates:
        return peak * update / schedule.warmup_updates
    done = (update - 1 - schedule.warmup_updates) / (training.updates - schedule.warmup_updates)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule.type]
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * left)
