"""The answer equals the label as mathematics, which `equality.py` decides in a worker process."""

from collections.abc import Callable

from mopd.tasks import labels, workers
from mopd.tasks.user_code import TaskError

SCORE = "mopd.tasks.equality:score"
# An honest answer takes milliseconds. One such as 9^9^9^9 takes for ever.
SECONDS = 10.0


def grader(label: object) -> Callable[[str], float]:
    row = {"label": labels.texts(label, "math")}

    def grade(response: str) -> float:
        try:
            return float(workers.shared().submit(workers.Job.reward(SCORE, response, row, SECONDS)).result()["reward"])
        except TaskError:
            return 0.0

    return grade
