"""Changes what a method of one module does."""

import copy
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

# Takes the method of the module's class, and returns the one to use in its place.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def override(module: Any, method: str, wrap: Wrap) -> None:
    """Doing so again changes nothing. Modules share a subclass, since a method of each one's own is compiled anew."""
    if wrap not in getattr(module, "overrides", ()):
        module.__class__ = _subclass(module.__class__, method, wrap)


def detached(module: Any, path: str) -> tuple[Any, Any]:
    """Copies of a model and of its part at `path`, whose attributes can be changed. They share the model's weights."""
    model = part = copy.copy(module)
    for name in path.split("."):
        part._modules = {**part._modules, name: copy.copy(part._modules[name])}
        part = part.get_submodule(name)
    return model, part


@cache
def _subclass(kind: Any, method: str, wrap: Wrap) -> type:
    own = getattr(kind, method)
    marks = {"overrides": (*getattr(kind, "overrides", ()), wrap), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), {method: wraps(own)(wrap(own)), **marks})
