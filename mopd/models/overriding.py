"""Changes what a method of one module does."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

# Takes the method of the module's class, and returns the one to use in its place.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def override(module: Any, method: str, wrap: Wrap) -> None:
    """Doing so again changes nothing. Modules share a subclass, since a method of each one's own is compiled anew."""
    if wrap not in getattr(module, "overrides", ()):
        module.__class__ = _subclass(module.__class__, method, wrap)


@cache
def _subclass(kind: Any, method: str, wrap: Wrap) -> type:
    own = getattr(kind, method)
    marks = {"overrides": (*getattr(kind, "overrides", ()), wrap), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), {method: wraps(own)(wrap(own)), **marks})
