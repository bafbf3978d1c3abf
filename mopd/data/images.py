"""An image, known by the digest of its file's bytes, and decoded once in a process.

A message shows images if it has the key `images`. Its `content` then has one `<image>` mark for each, in their order.
In any other message, that mark is ordinary text.
"""

import base64
import hashlib
import io
import re
import stat
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mopd.base import limits

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MARK, IMAGES = "<image>", "images"
# How the files of each format begin. Pillow reads many more, some of them by running another program.
FORMATS = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
ORIENTATION = 0x0112  # the EXIF tag, whose values from 5 to 8 turn a picture on its side
THUMBNAIL_PIXELS = 256  # of its longer side
DECODED_BYTES = 2**28  # of the pictures that a process keeps
KEPT_SIZES = 2**14


@dataclass(frozen=True)
class Image:
    """Its methods raise ValueError if the file is missing, broken or too large, or no longer has this digest."""

    digest: str  # SHA-256, in hexadecimal
    source: Path | bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: Path | bytes) -> "Image":
        if not media_type(data := _read(source)):
            raise unknown_format(_name(source))
        return cls(hashlib.sha256(data).hexdigest(), source)

    def __str__(self) -> str:
        return f"sha256:{self.digest}"

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of `picture`. A process reads an image for them once, however many calls name it."""
        if (size := _sizes.get(self.digest)) is None:
            if len(_sizes) >= KEPT_SIZES:
                _sizes.clear()
            size = _sizes[self.digest] = _measure(self)
        return size

    def data_url(self) -> str:
        return data_url(self.data())

    def thumbnail(self) -> str:
        """A data URL of a small copy, for people to look at."""
        picture, file = self.picture().convert("RGBA"), io.BytesIO()
        picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        picture.save(file, "WEBP")
        return data_url(file.getvalue())

    def data(self) -> bytes:
        """The bytes of its file."""
        data = _read(self.source)
        if isinstance(self.source, Path) and hashlib.sha256(data).hexdigest() != self.digest:
            raise ValueError(f"{_name(self.source)} has changed since its row was read")
        return data

    def picture(self) -> "Picture":
        """It is turned upright by its EXIF tag, and keeps its mode, so that a model's processor sees any transparency.

        Callers share it, and must not change it.
        """
        return _pictures.get(self)


def images_of(said: str | Iterable[Mapping[str, Any]]) -> tuple[Image, ...]:
    return () if isinstance(said, str) else tuple(image for message in said for image in message.get(IMAGES, ()))


def parts_of(message: Mapping[str, Any]) -> list[str | Image]:
    """A message's texts and images, in their order. No text is empty, unless it is the only part."""
    if not (images := message.get(IMAGES)):
        return [message["content"]]
    first, *texts = message["content"].split(MARK)
    if len(texts) != len(images):
        raise ValueError(f"a message has {len(texts)} `{MARK}` marks and {len(images)} images")
    return [part for part in (first, *(part for pair in zip(images, texts, strict=True) for part in pair)) if part]


def media_type(data: bytes) -> str | None:
    return next((f"image/{name.lower()}" for name, start in FORMATS.items() if re.match(start, data, re.DOTALL)), None)


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


def unknown_format(name: str) -> ValueError:
    return ValueError(f"{name} is damaged, or in none of the formats {', '.join(FORMATS)}; replace it")


def _name(source: Path | bytes) -> str:
    return f"the image {source}" if isinstance(source, Path) else "an image"


def _read(source: Path | bytes) -> bytes:
    try:
        if isinstance(source, Path) and not stat.S_ISREG(source.stat().st_mode):  # A pipe or a device may never end.
            raise ValueError(f"{_name(source)} is not a file")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > limits.IMAGE_BYTES:
            raise ValueError(f"{_name(source)} is larger than the limit of {limits.IMAGE_BYTES:,} bytes; shrink it")
        return source if isinstance(source, bytes) else source.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {_name(source)}: {error.strerror}") from error


def _measure(image: Image) -> tuple[int, int]:
    """A photograph's header gives its size, so it is not decoded."""
    with _opened(image) as picture:
        if picture.format in ("JPEG", "MPO", "WEBP"):
            width, height = picture.size
            return (height, width) if picture.getexif().get(ORIENTATION) in range(5, 9) else (width, height)
    return image.picture().size


def _decode(image: Image) -> "Picture":
    from PIL import ImageOps

    with _opened(image) as picture:
        return ImageOps.exif_transpose(picture)  # It is a copy, which does not hold on to the file's bytes.


@contextmanager
def _opened(image: Image) -> Iterator["Picture"]:
    from PIL import Image as Pillow

    data, name = image.data(), _name(image.source)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images, and of odd EXIF tags.
            picture = Pillow.open(io.BytesIO(data), formats=list(FORMATS))
            if picture.width * picture.height > limits.IMAGE_PIXELS:
                raise Pillow.DecompressionBombError
            yield picture
    except Pillow.DecompressionBombError:
        raise ValueError(f"{name} has more than the limit of {limits.IMAGE_PIXELS:,} pixels; shrink it") from None
    except Pillow.UnidentifiedImageError:
        raise unknown_format(name) from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ValueError(f"{name} is damaged ({error}); replace it") from error


class _Pictures:
    """The pictures that were used last, up to a number of bytes."""

    def __init__(self) -> None:
        self._kept, self._held, self._lock = OrderedDict[str, "Picture"](), 0, threading.Lock()

    def get(self, image: Image) -> "Picture":
        with self._lock:
            if image.digest not in self._kept:
                self._kept[image.digest] = _decode(image)
                self._held += _bytes(self._kept[image.digest])
            self._kept.move_to_end(image.digest)
            while self._held > DECODED_BYTES and len(self._kept) > 1:
                self._held -= _bytes(self._kept.popitem(last=False)[1])
            return self._kept[image.digest]


def _bytes(picture: "Picture") -> int:
    """Pillow takes up to four for a pixel, and about a page for the rest."""
    return 4 * picture.width * picture.height + 4096


_pictures, _sizes = _Pictures(), dict[str, tuple[int, int]]()
