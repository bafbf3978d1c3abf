"""A config as the chart's values give it: what pods find of its files, and how errors name its keys."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError, blaming
from mopd.base.locations import split_task
from mopd.base.secrecy import literal_secrets
from mopd.config import RunConfig
from mopd.config.config_file import Tree, build_config, is_code, join_values, path_keys
from mopd.config.models import EARLIER


def is_values(tree: Any) -> bool:
    """Whether a YAML file is for the chart. A campaign's `config` is a path."""
    return isinstance(tree, dict) and "student" not in tree and ("run" in tree or isinstance(tree.get("config"), dict))


@contextmanager
def unpacked(values: Tree, overrides: Sequence[str], origin: str) -> Iterator[RunConfig]:
    """Yields the config in a values file. Its `files` and its output are in folders that last for the block."""
    with tempfile.TemporaryDirectory(prefix="mopd-") as scratch:
        (folder := Path(scratch).resolve() / "files").mkdir()
        with blaming(origin):
            _write_files(values.get("files") or {}, folder)
            tree = join_values("{}" if values.get("run") is None else values["run"], values.get("config") or {})
        # The chart leaves the Redis URL out of `config`, but cannot take it out of a text.
        in_text = {key for key, _ in literal_secrets(join_values(values.get("run") or "{}", {}))}
        if keys := in_text | {key for key, _ in literal_secrets(tree)} - {"buffer.redis_url"}:
            raise InputError(f"{origin}: {min(keys)} holds a secret, and the config would be stored in a ConfigMap")
        config = build_config(tree | {"output": str(folder.with_name("run"))}, overrides, origin, folder)
        with blaming(origin):
            refuse_missing_files(config, folder)
        yield config


def _write_files(files: Any, folder: Path) -> None:
    if not isinstance(files, dict):
        raise InputError("files: should be a section of `NAME: TEXT` pairs")
    for name, text in files.items():
        if not (re.fullmatch(r"\w[\w.-]*", str(name), re.ASCII) and isinstance(text, str)):
            raise InputError(f"files.{name}: should be a file's text, under a name with no folder")
        (folder / str(name)).write_text(text, "utf-8")


def refuse_missing_files(config: RunConfig, folder: Path, mounts: Sequence[Path] = ()) -> None:
    """Relative paths lead to `folder`, which has only the value `files` and any of the trainer's `mounts`."""
    unused = tuple(f"teachers.{name}." for name in config.teachers if name not in config.used_teachers)
    for key, owner, leaf in path_keys(config.model_dump(mode="json")):
        code = split_task(owner[leaf]) if is_code(key) else None
        path = Path(code[0] if code else owner[leaf])
        if key.startswith(unused) or not path.is_relative_to(folder) or any(map(path.is_relative_to, mounts)):
            continue
        name = str(path.relative_to(folder))
        if not (path.exists() or any(folder.glob(name))):
            escaped = name.replace(".", r"\.")
            send = f"add --set-file 'files.{escaped}={name}', " * (code is not None and "/" not in name)
            raise InputError(f"{key}: pods have no {name}; {send}give its path on a volume, or use `mopd submit`")


def refuse_missing_pods(config: RunConfig) -> None:
    """Takes the config with the chart's addresses. Helm cannot read the run whose domains it keeps."""
    if not (kept := ", ".join(name for name, domain in config.domains.items() if domain.kept)):
        return
    fault, is_apart = (
        f"student.model: the run keeps {kept}, for which the chart has started no",
        config.placement != "turns",
    )
    if is_apart and (teacher := config.teaching.active.get(EARLIER)) and not teacher.address:
        raise InputError(f"{fault} teacher; set config.teachers.{EARLIER}.model={config.student.model}, or `forget`")
    if config.needs_rollout and not config.buffer.address:
        raise InputError(f"{fault} rollout; set the value needs.rollout=true, or `forget`")


@contextmanager
def in_chart_keys() -> Iterator[None]:
    """The chart sets `output` from `storage.folder`, and takes overrides under `config`."""
    try:
        yield
    except InputError as error:
        text = re.sub(r"^output(?=:)|(?<=`)output(?=`)", "storage.folder", str(error))
        raise type(error)(text.replace("set on_change=", "set config.on_change=")) from error
