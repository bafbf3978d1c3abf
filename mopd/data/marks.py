"""Hashes by which a row is recognised in another split, another domain or an earlier run."""

import hashlib
import json
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mopd.base.errors import InputError
from mopd.data.image_rows import ASKING
from mopd.data.images import MARK, images_of
from mopd.data.messages import SERVED
from mopd.data.row import Messages, Row


@dataclass(frozen=True)
class Marks:
    """Two rows are the same if they have the same prompt, or are the same line of a file under two templates."""

    prompts: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Marks":
        return Marker(rows).marks()

    @classmethod
    def joined(cls, parts: Iterable["Marks"]) -> "Marks":
        every = [cls.of(()), *parts]
        return cls(np.concatenate([part.prompts for part in every]), np.concatenate([part.places for part in every]))

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Sequence[int] | np.ndarray) -> "Marks":
        return Marks(self.prompts[numbers := np.asarray(rows, int)], self.places[numbers])

    def among(self, others: "Marks") -> np.ndarray:
        """For each row, whether it is one of the others."""
        found: np.ndarray = np.isin(self.prompts, others.prompts) | np.isin(self.places, others.places)
        return found


class Marker:
    """Marks rows as they go by, so that a pass that is made for another purpose need not be made again."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows
        self._marks: Marks | None = None

    def __iter__(self) -> Iterator[Row]:
        prompts, places = array("Q"), array("q")
        for row in self._rows:
            prompts.append(prompt_hash(row))
            # Two URLs may differ only in their queries, which `where` leaves out.
            places.append(hash(prompts[-1] if row.where.startswith("http") else row.where))
            yield row
        self._marks = Marks(np.asarray(prompts), np.asarray(places))

    def marks(self) -> Marks:
        if self._marks is None:
            deque(self, maxlen=0)
        assert self._marks is not None
        return self._marks


def prompt_hash(row: Row, seed: int = 0) -> int:
    """It ignores the system message, letter case and extra spaces, and does not depend on the file's format.

    An image counts by its digest.
    """
    try:
        text = _whole(row.served_fields) if SERVED in row.fields else _asked(row.prompt)
    except InputError:  # An environment's row has no prompt, and any other row's fault is reported by the checks.
        text = _whole(row.fields)
    words = f"{seed} {' '.join(text.casefold().split())}"
    return int.from_bytes(hashlib.blake2b(words.encode(errors="surrogatepass"), digest_size=8).digest())


def _whole(fields: dict[str, Any]) -> str:
    return json.dumps({key: str(value) for key, value in fields.items() if value is not None}, sort_keys=True)


def _asked(said: str | Messages) -> str:
    if isinstance(said, str):
        return said
    messages = [message for message in said if message["role"] != "system"]
    text = " ".join([message["content"] for message in messages])
    return " ".join([text, *(image.digest for image in images_of(messages))]) if MARK in text else text


def digest_images(rows: Iterable[Row]) -> str | None:
    """One digest of all the images that the rows show, in their order. It is None if they show none."""
    digest, count = hashlib.sha256(), 0
    for row in rows:
        for key in (key for key in ASKING if isinstance(row.fields.get(key), list)):
            for image in images_of(message for message in row.fields[key] if isinstance(message, dict)):
                digest.update(str(getattr(image, "digest", "")).encode())
                count += 1
    return digest.hexdigest() if count else None


def prompt_hashes(rows: Sequence[Row], seed: int) -> np.ndarray:
    return np.fromiter((prompt_hash(row, seed) for row in rows), np.uint64, len(rows))
