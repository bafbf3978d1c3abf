"""Rows that a Python program passes in place of a file. The services are other processes, and need a file."""

import base64
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError

# The keys whose texts may be the paths of images.
PATH_KEYS = {"image", "images", "image_url", "url", "path"}


def are_rows(source: object) -> bool:
    """Whether it is a list of dicts, or a data set of `datasets`."""
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], Mapping)
    return hasattr(source, "features") and isinstance(source, Iterable)


def write_rows(rows: Iterable[Any], path: Path, images: str | None) -> str:
    """`images` is the domain's `fields.images`. The same rows give the same bytes, so that a run can resume."""
    keys = PATH_KEYS | set(str(images).split(".") if images else ())
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            try:
                file.write(json.dumps(_plain(row, keys, False)) + "\n")
            except (TypeError, ValueError, OSError) as error:
                raise InputError(f"row {number} cannot be stored: {error}") from error
    return str(path)


def _plain(value: Any, keys: set[str], may_be_path: bool) -> Any:
    from PIL import Image, ImageOps

    if isinstance(value, Mapping):
        return {key: _plain(item, keys, key in keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, keys, may_be_path) for item in value]
    if isinstance(value, Image.Image):
        upright, file = ImageOps.exif_transpose(value), io.BytesIO()
        is_held = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")  # by PNG, which loses nothing
        (upright if is_held else upright.convert("RGB")).save(file, "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, str) and may_be_path and os.path.isfile(value):  # noqa: PTH113 - it takes a text of any length
        return str(Path(value).absolute())  # It is relative to the working directory, and not to the new file.
    return value.tolist() if hasattr(value, "tolist") else value
