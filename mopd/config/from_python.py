"""Makes a config from what a Python program passes: a path, a dict or a RunConfig, and a dict of overrides."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError, blaming
from mopd.config import RunConfig, Section
from mopd.config.config_file import Tree, build_config, read_tree, set_key
from mopd.config.python_rows import are_rows, write_rows
from mopd.tasks import pickled

AnyConfig = str | os.PathLike[str] | Mapping[str, Any] | RunConfig


@contextmanager
def validated(config: AnyConfig, overrides: Mapping[str, Any] | None) -> Iterator[RunConfig]:
    """Yields a validated config. Callables, and rows that were given as objects, are in files that last for the block.

    Paths in a file are relative to that file, and all others to the working directory. The arguments are not changed.
    """
    origin = "the config"
    if isinstance(config, RunConfig):
        tree = _plain(config)
    elif isinstance(config, Mapping):
        _set_keys(tree := {}, config, origin)
    elif isinstance(config, str | os.PathLike):
        tree, origin = read_tree(Path(config).expanduser()), str(config)
    else:
        raise InputError(f"a config is a path, a dict or a RunConfig, not a {type(config).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise InputError("overrides: give a dict of dotted keys, such as {'training.updates': 10}")
    _set_keys(tree, overrides or {}, "overrides")
    with tempfile.TemporaryDirectory(prefix="mopd-") as scratch:
        _pickle_tasks(tree.get("domains"), Path(scratch))
        _store_rows(tree.get("domains"), Path(scratch))
        yield build_config(tree, [], origin, Path.cwd())


def _set_keys(tree: Tree, values: Mapping[str, Any], origin: str) -> None:
    for key, value in values.items():
        if not (isinstance(key, str) and all(key.split("."))):
            raise InputError(f"{origin}: {key!r} is not a key, such as 'training.updates'")
        set_key(tree, key, _plain(value), origin)


def _plain(value: Any) -> Any:
    """A copy that is made of what YAML would give: dicts, lists, and text for paths."""
    if isinstance(value, Section):
        # Defaults are left out, so that an override can still change a section's `type`.
        value = {key: item for key, item in value if key in value.model_fields_set}
    if callable(value):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _store_rows(domains: Any, folder: Path) -> None:
    for place, (name, domain) in enumerate(domains.items()) if isinstance(domains, dict) else ():
        for split in ("train", "eval", "test") if isinstance(domain, dict) else ():
            if are_rows(domain.get(split)):
                images = fields.get("images") if isinstance(fields := domain.get("fields"), dict) else None
                with blaming(f"domains.{name}.{split}"):
                    domain[split] = write_rows(domain[split], folder / f"{split}-{place}.jsonl", images)


def _pickle_tasks(domains: Any, folder: Path) -> None:
    """The tree is not validated yet, so anything may be of the wrong type."""
    for name, domain in domains.items() if isinstance(domains, dict) else ():
        if isinstance(domain, dict) and callable(domain.get("task")):
            with blaming(f"domains.{name}.task"):
                domain["task"] = pickled.write(domain["task"], folder, str(name))
        tools = domain.get("tools") if isinstance(domain, dict) else None
        for place, tool in enumerate(tools) if isinstance(tools, list) else ():
            if callable(tool):
                with blaming(f"domains.{name}.tools"):
                    domain["tools"][place] = pickled.write(tool, folder, f"{name}.tool{place}", is_tool=True)
