"""Multi-teacher on-policy distillation. docs/running.md describes the names that are exported here."""

from typing import TYPE_CHECKING, Any

from mopd.base.errors import InputError, RunError

if TYPE_CHECKING:
    from mopd.api import Run, evaluate, open_run, train

__all__ = ["InputError", "Run", "RunError", "evaluate", "open_run", "train"]


def __getattr__(name: str) -> Any:
    """Imports the API when it is first used, so that `import mopd` needs only the standard library."""
    if name not in __all__:
        raise AttributeError(f"module 'mopd' has no attribute {name!r}")
    from mopd import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
