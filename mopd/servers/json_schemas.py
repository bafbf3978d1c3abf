"""Checks what a model wrote against a server's JSON schema, so that its own faults never reach the server."""

from collections.abc import Mapping
from typing import Any

FAULTS = 5  # that the model is told of


def check(schema: Mapping[str, Any], owner: str) -> None:
    """A schema's own fault would otherwise be taken for the model's."""
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"the schema of {owner} is not valid: {error.message}") from None


def faults(schema: Mapping[str, Any], value: Any) -> str:
    """Why a value does not fit a JSON schema. The empty registry keeps a `$ref` from being fetched."""
    import jsonschema
    import referencing

    errors = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry()).iter_errors(value)
    return "; ".join([f"{'.'.join(map(str, e.path))}: {e.message}".removeprefix(": ") for e in errors][:FAULTS])
