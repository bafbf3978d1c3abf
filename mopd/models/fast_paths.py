"""Compares a fast path with the general path before it is used, and remembers which paths this process takes."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mopd.base.logs import log

USED = "used"
# The environment variable that lists, with commas between them, the fast paths to leave out. `all` leaves out each.
SWITCHED_OFF = "MOPD_GENERAL_PATHS"
# This variable lists GPU fast paths to use on a CPU too. That is for testing them, and gains little speed.
SWITCHED_ON = "MOPD_FAST_PATHS"
# The largest error allowed, as a share of the norm of the general path's result, for each type of arithmetic.
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1, torch.float16: 0.02}

Results = Callable[[], Sequence[Tensor]]

# For each fast path that this process has tried: `USED`, or the reason why the general path runs in its place.
verdicts: dict[str, str] = {}


def wanted(name: str, device: torch.device) -> bool:
    """Whether to try a fast path that is made for GPUs."""
    return device.type == "cuda" or _listed(name, SWITCHED_ON)


def is_switched_off(name: str) -> bool:
    return _listed(name, SWITCHED_OFF)


def proves(name: str, fast: Results, general: Results, dtype: torch.dtype) -> bool:
    """Whether `fast` runs and returns the tensors that `general` returns, when both compute in `dtype`."""
    expected = general()
    return passes(name, lambda: disagreement(fast(), expected, dtype))


def passes(name: str, fault: Callable[[], str | None]) -> bool:
    """Runs `fault`, which tries the fast path and returns any problem. Records and returns whether the path passed."""
    if is_switched_off(name):
        verdicts[name] = f"{SWITCHED_OFF} switches it off"
        return False
    verdicts[name] = USED  # A path that gives up in the course of its trial replaces this.
    try:
        cause = fault()
    except Exception as error:  # Compilers, drivers and kernels each have their own kinds of error.
        cause = failure(error)
    if cause:
        replace(name, cause)
    return verdicts[name] == USED


def replace(name: str, cause: str) -> None:
    """Records that the general path runs in place of this one."""
    verdicts[name] = cause
    log.warning("fast_path_replaced", path=name, cause=cause)


def failure(error: Exception) -> str:
    return f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def arithmetic(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which these weights are multiplied, taking any active autocast into account."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weights


def _listed(name: str, variable: str) -> bool:
    return bool({name, "all"} & set(os.environ.get(variable, "").split(",")))


def disagreement(results: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    """Says how the results differ from those expected, if arithmetic in `dtype` does not account for it."""
    for result, right in zip(results, expected, strict=True):
        if result.shape != right.shape:
            return f"it returned a tensor of shape {list(result.shape)} in place of {list(right.shape)}"
        gap, size = float((result.detach().float() - right.detach()).norm()), float(right.detach().float().norm())
        if not gap <= TOLERANCES[dtype] * size:  # Written this way, it also catches NaN.
            return f"it differs from the general path by {gap:.3g}, in a result whose norm is {size:.3g}"
    return None
