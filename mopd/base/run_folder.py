"""Where a run keeps things, and how it writes them so that no reader sees half a file."""

import fcntl
import hashlib
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError, parse_event
from mopd.base.readable import check_readable

FORMAT_VERSION = 1
INDEX = "files.json"
MODEL_FILES = "model"  # in a checkpoint: all of a Hugging Face folder but the weights
ADAPTER_PROCESSOR = "processor_settings.json"  # beside an adapter that was trained with `student.processor`
TRAINER_LOCK = ".trainer.lock"


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"
        self.metrics = root / "metrics.jsonl"
        self.summary = root / "summary.json"
        self.report = root / "report.html"
        self.test = root / "test.json"
        self.incarnation = root / "incarnation.json"
        self.model = root / "model"
        self.adapter = root / "adapter"
        self.checkpoints = root / "checkpoints"
        self.weights = root / "weights"
        self.samples = root / "samples"
        self.logs = root / "logs"
        self.ranks = root / ".ranks"
        self.payloads = root / ".payloads"  # the arrays of samples that are too large for the buffer
        self.images = root / ".images"  # those that the services send each other, by digest
        self.token = root / "token"
        self.start = root / "start"

    def version(self, incarnation: int, version: int) -> Path:
        return self.weights / f"{incarnation:04d}-{version:06d}"

    def checkpoint(self, update: int) -> Path:
        return self.checkpoints / f"update-{update:06d}"

    def set_aside(self, update: int, why: str = "torn") -> Path:
        """Renames a bad checkpoint so that nothing loads or prunes it, and returns its new path."""
        path = self.checkpoint(update)
        return path.rename(path.with_name(f"{why}-{path.name}-{uuid.uuid4().hex[:6]}"))

    def is_finished(self, updates: int, may_stop_early: bool) -> bool:
        summary = self.read_summary() if self.model.exists() else {}
        has_stopped = may_stop_early and bool(summary.get("reached_teachers"))
        return summary.get("status") == "completed" and (has_stopped or summary["updates"] == updates)

    def has_begun(self) -> bool:
        """Whether the run's settings are fixed: it has a checkpoint or a model, or has gone back to its start."""
        return bool(self.checkpointed_updates()) or self.model.exists() or self.is_back_at_start()

    def is_back_at_start(self) -> bool:
        """Whether the run has diverged, and is trying again from its starting weights."""
        manifest = read_if_whole(self.manifest)
        setbacks = manifest.get("setbacks", [])
        return bool(setbacks) and not (setbacks[-1].get("stopped") or manifest.get("checkpointed"))

    def read_summary(self) -> dict[str, Any]:
        """Returns the summary, or an empty dict if it is missing or damaged. It can be rebuilt from a checkpoint."""
        return read_if_whole(self.summary)

    def saved_updates(self) -> list[int]:
        """The updates that have a whole checkpoint, oldest first."""
        return [update for update in self.checkpointed_updates() if is_whole(self.checkpoint(update))]

    def checkpointed_updates(self) -> list[int]:
        """The updates that have a checkpoint folder, complete or not, oldest first."""
        numbers = (path.name.removeprefix("update-") for path in self.checkpoints.glob("update-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())


def is_checkpoint(path: Path) -> bool:
    return (path / "history.json").is_file() and (path / MODEL_FILES).is_dir()


def run_of(model: Path) -> RunFolder:
    """Where the run is that made a model, if one did. It takes the folder of a run, its export or its checkpoint."""
    if is_checkpoint(model):
        return RunFolder(model.parent.parent)
    is_export = model.name in ("model", "adapter") and not RunFolder(model).manifest.is_file()
    return RunFolder(model.parent if is_export else model)


def find_model(name: str) -> str:
    """Resolves a run's folder to its export, or to its latest checkpoint if unfinished. Other names pass through."""
    folder = RunFolder(Path(name))
    check_readable(folder.root, with_files=False)
    if not folder.manifest.is_file() or any((folder.root / f).exists() for f in ("config.json", "adapter_config.json")):
        return name
    if folder.model.is_dir() and folder.read_summary().get("status", "completed") == "completed":
        return str(folder.model)
    if saved := folder.saved_updates():
        return str(folder.checkpoint(saved[-1]))
    raise InputError(f"the run in {name} has no model or checkpoint yet; finish it with `mopd run`")


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that can be written to")


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, which takes the place of `path` only if the block finishes.

    Whatever is in `path` by then is kept under another name.
    """
    scratch = scratch_path(path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if any(path.glob("*")):
            keep_aside(path)
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def keep_aside(folder: Path) -> Path:
    """Renames a folder that holds files of the user's, and returns its new path."""
    names = (folder.with_name(f"kept-{folder.name}{f'-{n}' * bool(n)}") for n in count())
    return folder.rename(next(name for name in names if not name.exists()))


def seal(folder: Path, digests: bool = False, known: Mapping[str, str] | None = None) -> None:
    """Writes an index of the files' sizes, and optionally digests, so that readers can detect an incomplete folder.

    Files whose digests are `known` are not read.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / INDEX)
    index: dict[str, Any] = {"bytes": {str(path.relative_to(folder)): path.stat().st_size for path in files}}
    if digests:
        unread = [name for name in index["bytes"] if name not in (known or ())]
        index["sha256"] = {**digest_files(folder, unread), **(known or {})}
    write_document(folder / INDEX, index)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_files(folder: Path, names: Collection[str]) -> dict[str, Any]:
    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(sha256, (folder / name for name in names)), strict=True))


def sealed_digests(folder: Path) -> dict[str, str]:
    """The digests in a folder's index. Checkpoints from earlier releases record only sizes, so they have none."""
    return dict(read_if_whole(folder / INDEX).get("sha256", {}))


def damage(folder: Path) -> str | None:
    """Describes the first missing or changed file in a sealed folder, if any. Call it before reading a checkpoint."""
    try:
        present = {str(path.relative_to(folder)) for path in whole_files(folder)}
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{error.filename} is missing" if error.filename else str(error)
    expected = {name: digest for name, digest in sealed_digests(folder).items() if name in present}
    changed = (name for name, digest in digest_files(folder, expected).items() if digest != expected[name])
    return next((f"{folder / name} has changed since it was written" for name in changed), None)


def whole_files(folder: Path) -> list[Path]:
    """Lists a sealed folder's files.

    Raises FileNotFoundError if one is incomplete, as can happen on a network volume.
    """
    try:
        sizes = dict(json.loads((folder / INDEX).read_bytes())["bytes"])
    except (ValueError, KeyError, TypeError) as error:
        raise FileNotFoundError(f"{folder / INDEX} is incomplete") from error
    for name, size in sizes.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or (folder / name).stat().st_size != size:
            raise FileNotFoundError(f"{folder / name} is incomplete")
    return [folder / name for name in sizes]


def is_whole(folder: Path) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return bool(whole_files(folder))
    return False


def flush(*paths: Path) -> None:
    """Syncs files or folders to the disk, so that they survive a crash of the machine."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def lock(folder: Path, name: str = ".lock", patience: float = 0) -> Iterator[None]:
    """Creates the folder and holds an exclusive lock on it, waiting up to `patience` seconds for the lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / name).open("w")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    deadline = time.monotonic() + patience
    with file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError as error:
                if time.monotonic() >= deadline:
                    raise InputError(
                        f"another mopd command is using {folder}; wait for it, or choose another"
                    ) from error
            time.sleep(0.2)
        yield


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(path)
    scratch.write_text(text, encoding="utf-8")
    flush(scratch)
    scratch.replace(path)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False) + "\n"


def write_document(path: Path, document: dict[str, Any]) -> None:
    write_text(path, to_json({"format_version": FORMAT_VERSION, **document}, indent=2))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A file of JSON lines that mopd wrote. A last line that is still being written is left out."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged ({getattr(error, 'strerror', error)})") from error


def readable_lines(path: Path) -> list[dict[str, Any]]:
    """Reads a file of JSON lines, and skips any line that a crash has left incomplete."""
    lines = path.read_text("utf-8", "replace").split("\n")[:-1] if path.exists() else []
    return list(filter(None, map(parse_event, lines)))


def read_if_whole(path: Path) -> dict[str, Any]:
    """Reads a JSON document. Returns an empty dict if a crash has left it missing, empty or cut off."""
    try:
        is_whole = "format_version" in json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}
    return read_document(path) if is_whole else {}


def read_document(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        version = document.pop("format_version")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing, damaged or not mopd's ({error})") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version} and this mopd reads {FORMAT_VERSION}; upgrade mopd")
    return document


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
