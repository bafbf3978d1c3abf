"""A split's rows, kept as compressed pages in a temporary file and parsed when they are asked for.

So every format has random access in little memory, and a file that changes during a run does not change the run.
"""

import copy
import marshal
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.data.row import Row
from mopd.data.shaping import Shaper

PAGE_ROWS = 64
PAGE_BYTES = 2**20  # A page of long rows ends early, with the row that passes this size.
IN_MEMORY_BYTES = 32 * 2**20
RENDERED_BYTES = 8 * 2**20  # how much of its templates' output a split keeps, compressed

# Parses a slice of a page, and gives each row's position in its file and its fields.
ReadPage = Callable[[bytes, slice], Iterable[tuple[str, dict[str, Any]]]]
T = TypeVar("T")


def paged(rows: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    page, held = list[T](), 0
    for row in rows:
        page.append(row)
        if (held := held + size(row)) >= PAGE_BYTES or len(page) == PAGE_ROWS:
            yield page
            page, held = [], 0
    if page:
        yield page


def too_long(where: str, cure: str = "shorten or remove it") -> InputError:
    limit = f"the limit of {limits.ROW_CHARACTERS:,} characters for a line, a row or a cell"
    return InputError(f"{where}: the row is longer than {limit}; {cure}")


def bounded_lines(name: str, text: IO[str]) -> Iterator[str]:
    """A small compressed file may hold a line that would fill the memory, so no line is read past the limit."""
    most = limits.ROW_CHARACTERS
    for number, line in enumerate(iter(partial(text.readline, most + 2), ""), 1):
        if len(line) > most and line[most] != "\n":
            raise too_long(f"{name}, line {number}")
        yield line


def _names_images(page: bytes) -> bool:
    return b"mage" in page and page.count(b"mage") > page.count(b" image")


class _Page(NamedTuple):
    first: int
    offset: int
    stored: int
    size: int
    file: str
    read: ReadPage
    names_images: bool  # whether it has the word "image" anywhere but in a sentence


class Rows(Sequence[Row]):
    def __init__(self, shaper: Shaper) -> None:
        self._shaper, self._codec = shaper, pyarrow.Codec("zstd", 1)
        self._pages: list[_Page] = []
        self._count = 0
        self._owner: Rows | None = None
        self._rendered, self._room = dict[int, tuple[bytes, int]](), RENDERED_BYTES  # by a page's first row
        self._lock = threading.Lock()
        self._spool = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 - it lives as long as the rows
        weakref.finalize(self, self._spool.close)

    def shaped_by(self, shaper: Shaper) -> "Rows":
        """The same stored rows, as another domain reads them. No row may be added afterwards."""
        view = copy.copy(self)
        view._shaper, view._owner = shaper, self  # The file is closed when its owner goes.
        view._rendered, view._room = {}, RENDERED_BYTES
        return view

    def add(self, file: str, count: int, page: bytes, read: ReadPage) -> None:
        offset = self._spool.seek(0, 2)
        stored = self._spool.write(self._codec.compress(page, asbytes=True))
        self._pages.append(_Page(self._count, offset, stored, len(page), file, read, _names_images(page)))
        self._count += count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        """Templates take most of a pass's time, and the checks make several passes, so their output is kept."""
        for page in self._pages:
            with self._lock:
                kept = self._rendered.get(page.first)
                texts = marshal.loads(self._codec.decompress(*kept)) if kept else [{} for _ in range(PAGE_ROWS)]
            yield from self._read(page, slice(0, PAGE_ROWS), texts)
            if texts[0] and not kept and self._room > 0:
                with self._lock:
                    packed = self._codec.compress(whole := marshal.dumps(texts), asbytes=True)
                    self._rendered[page.first], self._room = (packed, len(whole)), self._room - len(packed)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        at = range(self._count)[index]
        page = self._pages[bisect_right(self._pages, at, key=lambda page: page.first) - 1]
        return next(self._read(page, slice(at - page.first, at - page.first + 1), [{}]))

    def with_images(self) -> Iterator[Row]:
        """The rows that have images. Pages of text are passed over unread."""
        for page in (page for page in self._pages if page.names_images or self._shaper.names_images):
            rows = self._read(page, slice(0, PAGE_ROWS), [{} for _ in range(PAGE_ROWS)])
            yield from (row for row in rows if row.has_images)

    def as_stored(self) -> Iterator[dict[str, Any]]:
        """Each row's fields as its file has them."""
        return (fields for page in self._pages for _, fields in self._parse(page, slice(0, PAGE_ROWS)))

    def _read(self, page: _Page, part: slice, texts: Iterable[dict[str, str]]) -> Iterator[Row]:
        for (place, fields), rendered in zip(self._parse(page, part), texts, strict=False):
            yield self._shaper.row(page.file, place, fields, rendered, page.names_images)

    def _parse(self, page: _Page, part: slice) -> Iterable[tuple[str, dict[str, Any]]]:
        with self._lock:
            self._spool.seek(page.offset)
            data = self._codec.decompress(self._spool.read(page.stored), page.size, asbytes=True)
        return page.read(data, part)
