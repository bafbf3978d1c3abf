"""Whether every image can be decoded, and every model that would be shown one can read it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mopd.base.errors import InputError, blaming
from mopd.config import ModelConfig, TeacherEngineConfig
from mopd.data import Messages, Row
from mopd.data.image_rows import image_columns
from mopd.data.images import MARK, Image, images_of
from mopd.data.messages import NOT_IMAGES
from mopd.engines import backend_of
from mopd.prepare.checks.use import Use
from mopd.text.compatibility import templates_differ
from mopd.v1.teacher_pb2 import DescribeResponse

BLOCK = 4096  # the most that a link takes on a disk, or that a file takes beyond its bytes


@dataclass
class Sightings:
    """The first row of each sort in a split. What the last two mean depends on the other rows, and on the model."""

    shown: Row | None = None  # It has images.
    marked: Row | None = None  # It has a mark, and no image.
    unread: Row | None = None  # Its column of images holds something else.
    largest: Row | None = None  # It has the most pixels.
    most: int = 0  # images in a row
    image: Image | None = None  # the largest
    _pixels: int = 0
    # For each image that a row shows: the start of its digest, and the bytes that it takes in a run's `.images/`.
    _marks: "array[int]" = field(default_factory=lambda: array("Q"))
    _room: "array[int]" = field(default_factory=lambda: array("I"))

    def add(self, row: Row, messages: Messages) -> tuple[tuple[int, int], ...]:
        """Decodes the row's images, and returns their sizes."""
        with row.blamed():
            sizes = tuple(image.picture().size for image in images_of(messages))
        if sizes:
            self.shown, self.most = self.shown or row, max(self.most, len(sizes))
            if (pixels := sum(width * height for width, height in sizes)) > self._pixels:
                self.largest, self._pixels = row, pixels
            self.image = _largest([self.image, *images_of(messages)])
            for image in images_of(messages):
                self._marks.append(int(image.digest[:16], 16))
                self._room.append(BLOCK + (len(image.source) if isinstance(image.source, bytes) else 0))
        elif NOT_IMAGES in row.fields:
            self.unread = self.unread or row
        elif not row.has_images:
            self.marked = self.marked or row
        return sizes

    def stored_bytes(self, share: float) -> int:
        """About how much of `.images/` is taken by this share of the rows. An image is there only once."""
        room, (_, firsts) = np.asarray(self._room), np.unique(self._marks, return_index=True)
        return int(min(share * room.sum(), room[firsts].sum()))


def largest_image(sightings: Iterable[Sightings]) -> Image | None:
    return _largest(found.image for found in sightings)


def _largest(images: Iterable[Image | None]) -> Image | None:
    return max(filter(None, images), key=lambda image: image.size[0] * image.size[1], default=None)


def check_engine(key: str, engine: TeacherEngineConfig, source: ModelConfig) -> None:
    """For a role that is shown images."""
    with blaming(f"{key}.engine"):
        backend_of(engine).check_images(source)


def reads(name: str, use: Use) -> bool:
    """Whether this teacher reads the split's rows."""
    return name in (use.teacher, use.phase.teaching.references.get(use.teacher or ""))


def check_student(found: Sightings, sees_images: bool) -> None:
    """Rows that only look as if they had images pass, unless the model or the other rows show that they should."""
    if (row := found.marked) and (found.shown or (sees_images and image_columns(row.fields))):
        raise InputError(f"{row.where}: the row has an `{MARK}` mark, and no image; add the image, or remove the mark")
    if (row := found.unread) and sees_images:
        column = row.fields[NOT_IMAGES]
        raise InputError(
            f"{row.where}: `{column}` is {str(row.fields[column])[:80]!r}, which is no image and no file; correct it, "
            f"or set the domain's `ignore_columns: [{column}]` if it is not meant for the model"
        )
    if (row := found.shown) and not sees_images:
        raise InputError(
            f"{row.where}: the row has an image, and the student reads only text; train a model that sees images, or "
            "set the domain's `ignore_columns: [images]` if the column is not meant for the model"
        )


def check_shown_to(name: str, use: Use, found: Sightings, student: DescribeResponse, teacher: DescribeResponse) -> None:
    """For the teacher `name`, which may have nothing to do with this split."""
    teaching = use.phase.teaching
    if not found.shown or not reads(name, use):
        return
    if not teacher.sees_images:
        raise InputError(
            f"{found.shown.where}: the row has an image, and teacher {name} reads only text; "
            f"give domains.{use.name} a teacher that sees images"
        )
    if teaching.teachers[name].chat_template == "student" and templates_differ(student, teacher):
        raise InputError(
            f"teachers.{name}.chat_template: a teacher reads images under its own template, and "
            f"domains.{use.name} has images; remove this key"
        )
