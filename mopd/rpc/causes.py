"""Why something failed, and the words in which one service tells another so."""

from mopd.base.secrecy import redact

CAUSE_CHARACTERS = 1000
# The ledger's reasons for a prompt that was dropped because its task raised, hung or returned no number.
REWARD_FAILED, ENVIRONMENT_FAILED = TASK_FAILURES = ("reward_failed", "environment_failed")


def sendable(error: object) -> str:
    """An error's text, short and with no secrets. It is cut last, since half a secret would not be recognised."""
    return redact(str(error)).encode(errors="replace").decode()[:CAUSE_CHARACTERS]


def first_cause(error: Exception) -> Exception:
    """The failure that brought down a task group."""
    return first_cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
