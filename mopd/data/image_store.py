"""How an image reaches another process: as a reference to a folder in which each file is named by its digest.

A reference holds nothing but that digest, so whoever sends one cannot name any other file.
"""

import base64
import binascii
import functools
import json
import re
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mopd.data.images import Image

PREFIX = "mopd-image:"
REFERENCE = re.compile(f"{PREFIX}([0-9a-f]{{64}})")

_shared: Path | None = None


def share_through(folder: Path) -> None:
    """A run's services name the same folder. Any other process has a temporary one, which only it reads."""
    global _shared
    _shared = folder


def is_shared_through(folder: Path) -> bool:
    return _shared == folder


def refer(image: Image) -> str:
    """Puts the image in the folder, as a link if it has a file already."""
    path, source = _folder() / image.digest, image.source
    # A link that an earlier start left may lead to a file that has changed since.
    if source != path and not (path.exists() and (not path.is_symlink() or path.readlink() == source)):
        put(path, source)
    return PREFIX + image.digest


def on_disk(value: Any) -> Any:
    """An image that holds its bytes leaves them in the folder. Any other value stays as it is."""
    return resolve(refer(value)) if isinstance(value, Image) and isinstance(value.source, bytes) else value


def put(path: Path, source: Path | bytes) -> None:
    """Any number of processes may do this at once, and a reader sees none of the file or all of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    if isinstance(source, Path):
        scratch.symlink_to(source.absolute())
    else:
        scratch.write_bytes(source)
    scratch.replace(path)


def resolve(text: str) -> Image:
    """Takes a reference or a data URL, and raises ValueError for anything else."""
    if found := REFERENCE.fullmatch(text):
        return Image(found[1], _folder() / found[1])
    if not (head := re.match(r"data:[^,]{0,200};base64,", text)):
        raise ValueError("a call gives an image as a data URL in base64, and not as a path or an address")
    return from_base64(text[head.end() :])


def from_base64(text: str) -> Image:
    try:
        return Image.of(base64.b64decode(text))
    except binascii.Error as error:
        raise ValueError(f"an image is not valid base64 ({error}); replace it") from error


def inlined(text: str) -> str:
    """A reference, or JSON that holds some, for a process that does not share the folder."""
    return REFERENCE.sub(lambda found: resolve(found[0]).data_url(), text)


def to_json(value: Any) -> str:
    return json.dumps(value, default=refer)


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists and dicts, in which `change` has been applied to every other value."""
    if isinstance(value, dict):
        return {key: replaced(item, change) for key, item in value.items()}
    return [replaced(item, change) for item in value] if isinstance(value, list) else change(value)


def as_texts(value: Any, write: Callable[[Image], str]) -> Any:
    """A copy that JSON can hold."""
    return replaced(value, lambda item: write(item) if isinstance(item, Image) else item)


def _folder() -> Path:
    return _shared or Path(_temporary().name)


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mopd-")
