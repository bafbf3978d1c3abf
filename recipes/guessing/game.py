"""The game: find a secret word in three guesses. Each wrong guess earns one more of its letters."""

from typing import Any

from mopd.environments import Turn

# Four words share each first letter, and no two share their first two letters.
WORDS = (
    *("back", "blood", "book", "brain"),
    *("cell", "child", "city", "color"),
    *("family", "field", "food", "future"),
    *("hand", "heart", "history", "home"),
    *("land", "level", "light", "loss"),
    *("market", "method", "mind", "money"),
    *("paper", "people", "place", "power"),
    *("school", "side", "source", "state"),
)
GUESSES = 3


class Guess:
    """Each row is like {"prompt": "What word?", "secret": "heart"}."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row, self.guesses = row, 0

    def start(self) -> Any:
        return self.row["prompt"]  # When the teacher is evaluated, this has its hint.

    def respond(self, reply: str) -> Turn:
        self.guesses += 1
        secret = self.row["secret"]
        if (has_won := reply.strip() == secret) or self.guesses == GUESSES:
            return Turn(reward=float(has_won), metrics={"guesses": self.guesses})
        return Turn(secret[: self.guesses])
