"""The user's functions as tools: their schemas, and the arguments that they accept."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from mopd.base.errors import InputError
from mopd.tasks import user_code
from mopd.tasks.json_values import as_json
from mopd.tasks.workers import Job

_CURE = "a tool needs a type hint for each argument, and a docstring that describes each one under `Args:`"


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    described: Callable[..., Any]  # a plain function with the name, arguments and docstring that the model is shown
    parameters: type[BaseModel]

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """As chat templates take it."""
        from transformers.utils import get_json_schema  # Imported late, since making a call does not need it.

        return dict(json.loads(json.dumps(get_json_schema(self.described))))

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Returns the call, ready to run. Raises ValueError for arguments that do not match the type hints."""
        try:
            valid = self.parameters.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ValueError("; ".join(faults)) from None
        fields = self.parameters.model_fields
        given = {str(fields[key].alias): getattr(valid, key) for key in valid.model_fields_set}
        return functools.partial(self.function, **given)


@functools.cache
def load_tool(location: str) -> Tool:
    """Raises InputError if the function cannot be loaded or described."""
    try:
        function = user_code.load(location)
    except (Exception, SystemExit) as error:
        raise InputError(f"the tool {location} {user_code.describe_failure(error)}") from error
    if inspect.isclass(function):
        raise InputError(f"the tool {location} is a class; name a function, or an instance that can be called")
    try:
        tool = _tool(location)
        _ = tool.schema
    except Exception as error:  # Evaluating a type hint may raise anything.
        cause = str(error).partition("\n")[0].rstrip(".!")
        raise InputError(f"the tool {location} has no schema ({cause}); {_CURE}") from error
    return tool


def tool_job(location: str, arguments: Mapping[str, Any], seconds: float) -> Job:
    """Its result is the tool's as `{"text": ...}`, or else `{"faults": ...}` for arguments that do not fit."""
    return Job(location, functools.partial(_load, location), functools.partial(_use, location, arguments), seconds)


def _load(location: str) -> None:
    _tool(location)


def _use(location: str, arguments: Mapping[str, Any]) -> Any:
    try:
        work = _tool(location).bind(arguments)  # A type's validator is the user's code too.
    except ValueError as error:
        return {"faults": str(error)}
    return user_code.then(work(), _as_text)


def _as_text(value: Any) -> dict[str, str]:
    plain = as_json(value)
    return {"text": plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)}


@functools.cache
def _tool(location: str) -> Tool:
    function, name = user_code.load(location), location.rpartition(":")[2]
    # The arguments that a partial has fixed, such as a key, are hidden from the model.
    inner, fixed = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
    if odd := next((p for p in parameters if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)), None):
        raise ValueError(f"a model passes each argument by its name, and `{odd.name}` is {odd.kind.description}")
    code = inner if inspect.isroutine(inner) or hasattr(inner, "__wrapped__") else type(inner).__call__
    hints, text = get_type_hints(code), code.__doc__ or inner.__doc__
    if code.__name__ == "<lambda>":  # It can have neither hints nor a docstring, so the model gets only the names.
        hints = dict.fromkeys((p.name for p in parameters), Any)
        text = f"{text or name}\n\nArgs:\n" + "".join(f"    {p.name}: {p.name}\n" for p in parameters)
    if untyped := next((p.name for p in parameters if p.name not in hints), None):
        raise ValueError(f"the argument `{untyped}` has no type hint")

    def described() -> None: ...  # get_json_schema takes only a plain function.

    described.__name__, described.__doc__ = name, text
    described.__annotations__ = {p.name: hints[p.name] for p in parameters}
    vars(described)["__signature__"] = inspect.Signature([p.replace(annotation=hints[p.name]) for p in parameters])
    # The fields are numbered, since pydantic reserves names such as `schema` and `_id`.
    fields: dict[str, Any] = {
        f"argument{place}": (hints[p.name], Field(... if p.default is p.empty else None, alias=p.name))
        for place, p in enumerate(parameters)
    }
    return Tool(function, described, create_model(name, __config__=ConfigDict(extra="forbid"), **fields))
