"""JSON Lines and JSON, read a piece at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.data.row import parse_fields
from mopd.data.rows import bounded_lines, paged, too_long
from mopd.data.selection import Selection

CHUNK = 2**20
_SPACE = re.compile(r"\s*")

# A row's place in its file, and its JSON on one line.
Record = tuple[str, bytes]


def records(name: str, stream: IO[bytes], by_line: bool) -> Iterator[Record]:
    # Bytes that are not UTF-8 pass through, so that the row that has them can be named.
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text:
        is_array = text.read(CHUNK).lstrip().startswith("[")
        text.seek(0)
        if by_line and not is_array:
            lines = enumerate(bounded_lines(name, text), 1)
            found: Iterable[tuple[str, str]] = ((f"line {number}", line.strip()) for number, line in lines)
        else:
            found = _values(_Scanner(name, text))
        yield from ((place, row.encode(errors="surrogateescape")) for place, row in found if row)


def pages(name: str, found: Iterable[Record], selection: Selection) -> Iterator[tuple[int, bytes]]:
    """Each row is parsed here too, so that a broken one stops a run at its start."""
    kept = (b"%b\t%b" % (at.encode(), row) for at, row in found if selection.keeps(parse_fields(f"{name}, {at}", row)))
    for page in paged(kept, len):
        yield len(page), b"\n".join(page)


def read_page(page: bytes, part: slice) -> Iterator[tuple[str, dict[str, Any]]]:
    for line in page.split(b"\n")[part]:
        place, _, row = line.partition(b"\t")
        yield place.decode(), parse_fields("", row)


def _values(scanner: "_Scanner") -> Iterator[tuple[str, str]]:
    """The items of an array, or values one after another: `datasets` writes JSON Lines under the name .json."""
    if not scanner.skip("["):
        while scanner.peek():
            yield f"line {scanner.line}", scanner.value()
        return
    number = 0
    while not scanner.skip("]"):
        if number and not scanner.skip(","):
            raise scanner.fault("a comma or ] is missing" if scanner.peek() else "the file ends before its ]")
        number += 1
        scanner.peek()
        # An array may be all on one line, so its rows are counted too.
        yield f"row {number}, line {scanner.line}", scanner.value()
    if scanner.peek():
        raise scanner.fault("there is more after the closing ]")


class _Scanner:
    def __init__(self, name: str, text: IO[str]) -> None:
        self._name, self._text, self._decoder = name, text, json.JSONDecoder(parse_int=str)
        self._buffer, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        skipped = 0
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            self._refuse_past_limit(skipped := skipped + len(self._advance(space.end())))
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> str:
        while True:
            try:
                end = self._decoder.raw_decode(self._buffer, self._at)[1]
                self._refuse_past_limit(end - self._at)
                return self._advance(end).replace("\n", " ")
            except RecursionError:
                raise self.fault("nested too deeply") from None
            except json.JSONDecodeError as error:
                # What looks broken may only be cut off by the end of the buffer.
                cut = error.msg.startswith("Unterminated") or error.pos + len("-Infinity") >= len(self._buffer)
                if not (cut and self._fill()):
                    self._advance(error.pos)
                    raise self.fault(error.msg.removesuffix(" at").removesuffix(" starting")) from None

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self._name}, line {self.line}: not valid JSON ({cause})")

    def _refuse_past_limit(self, characters: int) -> None:
        if characters > limits.ROW_CHARACTERS:
            raise too_long(f"{self._name}, line {self.line}")

    def _advance(self, end: int) -> str:
        passed, self._at = self._buffer[self._at : end], end
        self.line += passed.count("\n")
        return passed

    def _fill(self) -> bool:
        self._refuse_past_limit(held := len(self._buffer) - self._at)
        if more := self._text.read(max(CHUNK, min(held, limits.ROW_CHARACTERS - held))):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
