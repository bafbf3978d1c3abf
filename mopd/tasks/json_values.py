"""What the user's code returns, as the values that JSON has."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from mopd.tasks.user_code import TaskError


def as_json(value: Any) -> Any:
    """Raises TaskError for a value that has no such form. Its text would be a memory address, or a guess."""
    if isinstance(value, float) and not math.isfinite(value):
        raise TaskError(f"returned {float(value)}, which JSON has no number for")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {_key(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(as_json, value))
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers. A pandas Series also has labels.
        return as_json(list(value.items()) if hasattr(value, "items") else value.tolist())
    if not isinstance(value, Iterator):  # It may have no end.
        with suppress(ValueError):
            return as_json(to_jsonable_python(value))  # dates, decimals, paths, enums and pydantic's models
    raise TaskError(f"returned a value of type {type(value).__name__}, which has no form in JSON")


def _key(key: Any) -> Any:
    if isinstance(plain := as_json(key), list | dict):
        raise TaskError(f"returned a key of type {type(key).__name__}, which has no form in JSON")
    return plain
