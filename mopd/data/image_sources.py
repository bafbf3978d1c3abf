"""Finds the image that a data file names: in the row itself, in a file, or at a URL."""

import asyncio
import functools
import hashlib
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from mopd.base import limits
from mopd.base.locations import is_url, shown
from mopd.base.storage import explain
from mopd.data.image_store import from_base64, put, resolve
from mopd.data.images import Image, media_type, unknown_format

WEB, STORES = ("http", "https"), ("s3", "gs", "hf")
KEPT_DIGESTS = 2**17  # The checks pass over the rows several times, and need not read each file again.
# How PNG, JPEG, GIF and WebP begin. Some tables hold an image in base64, with nothing to say so.
_BASE64 = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")
_SUFFIX = re.compile(r"\.(a?png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|heif|svg|pdf|dcm|p[bgp]m)$", re.IGNORECASE)


def find(text: str, file: str, fetches: bool) -> Image:
    """`file` is the data file that has the text. Raises ValueError if there is no such image."""
    if (location := locate(text, file)) is None:
        if _is_binary(text):
            raise unknown_format("an image")
        return resolve(text) if text.startswith("data:") else from_base64(text)
    if isinstance(location, Path):
        return _of_file(location)
    if not fetches:
        raise ValueError(f"the image {shown(location)} is remote; set the domain's `fetch_images: true` to download it")
    return _of_file(_fetch(location, file.partition("://")[0]))


def locate(text: str, file: str) -> Path | str | None:
    """The image's path or URL, or None if the text holds the image itself."""
    if text.startswith(("data:", *_BASE64)) or _is_binary(text):
        return None
    text, file = text.strip().removeprefix("file://"), file.removeprefix("file://")
    if is_url(text):
        return text
    if not is_url(file) or text.startswith("/"):
        return Path(os.path.abspath(Path(file).parent / text))  # noqa: PTH100 - links stay as they are named
    scheme, _, place = file.partition("://")
    return f"{scheme}://" + posixpath.normpath(f"{posixpath.dirname(place)}/{quote(text) if scheme in WEB else text}")


def names_image(value: object, file: str) -> bool:
    """A column called `image` may hold something else, such as a caption or the name of a container's image."""
    if isinstance(value, list):
        return any(names_image(item, file) for item in value)
    if not isinstance(value, str):
        return isinstance(value, dict)
    location = locate(value, file)
    if location is None or is_url(value) or _SUFFIX.search(value.strip()):
        return True
    return isinstance(location, Path) and os.path.isfile(location)  # noqa: PTH113 - it takes a name of any length


def fetched_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "mopd", "images")


def _is_binary(text: str) -> bool:
    """Parquet's bytes come as text, unless they begin as an image does."""
    return "\0" in text or "\ufffd" in text


def _of_file(path: Path) -> Image:
    try:
        found = path.stat()
    except OSError as error:
        cure = "; a path is relative to the data file" * isinstance(error, FileNotFoundError)
        raise ValueError(f"cannot read the image {str(path)[:500]}: {error.strerror}{cure}") from error
    return Image(_digest(str(path), hash((found.st_ino, found.st_size, found.st_ctime_ns))), path)


@functools.lru_cache(maxsize=KEPT_DIGESTS)
def _digest(path: str, _stamp: int) -> str:
    return Image.of(Path(path)).digest


def _fetch(url: str, own_scheme: str) -> Path:
    """Each image is downloaded once, so that all of a run's services see the same one."""
    path = fetched_folder() / hashlib.sha256(url.encode()).hexdigest()
    if path.exists():
        return path
    name = f"the image {shown(url)}"
    if (scheme := url.partition("://")[0].lower()) not in (*WEB, *STORES, own_scheme):
        raise ValueError(f"{name} cannot be fetched; its URL must begin with one of {', '.join([*WEB, *STORES])}")
    try:
        with ThreadPoolExecutor(1) as thread:  # This thread may be running an event loop.
            data = thread.submit(asyncio.run, _download(url, scheme)).result()
    except TimeoutError:
        raise ValueError(f"{name} did not arrive within the limit of {limits.IMAGE_SECONDS} seconds") from None
    except Exception as error:  # The clients' errors have no common base.
        raise ValueError(f"cannot fetch {name}: {explain(error, url)}") from error
    if len(data) > limits.IMAGE_BYTES:
        raise ValueError(f"{name} is larger than the limit of {limits.IMAGE_BYTES:,} bytes; shrink it")
    if not media_type(data):
        raise unknown_format(name)
    try:
        put(path, data)
    except OSError as error:
        raise ValueError(f"cannot keep {name} in {path.parent}: {error.strerror}; set HF_HOME") from error
    return path


async def _download(url: str, scheme: str) -> bytes:
    """It stops one byte past the limit. Unlike a URL in the config, a row's may not name an environment variable."""
    import aiohttp
    import fsspec

    if scheme not in WEB:
        return bytes(fsspec.filesystem(scheme).cat_file(url, start=0, end=limits.IMAGE_BYTES + 1))
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(limits.IMAGE_SECONDS), trust_env=True) as session,
        session.get(url, raise_for_status=True) as reply,
    ):
        try:
            return await reply.content.readexactly(limits.IMAGE_BYTES + 1)
        except asyncio.IncompleteReadError as end:
            return end.partial
