"""Reads each distinct tokenizer once in a process.

Reading one takes from half a second to several. The start of a run asks for one about twenty times, and the student's,
the teachers' and the merge's are often copies of the same files.
"""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from mopd.base.run_folder import sha256
from mopd.hub import find_file
from mopd.v1.teacher_pb2 import DescribeResponse

KEPT = 4
# No tokenizer reads these. Any other file may be one of its own.
UNREAD = ("*.safetensors", "*.bin", "*.index.json", "*.md", ".*", "generation_config.json", "merge.json")
LARGEST_HASHED = 2**26


@dataclass(frozen=True)
class Files:
    """Equal to any others that would give the same tokenizer."""

    name: str = field(compare=False)
    revision: str | None = field(compare=False)
    trust_remote_code: bool
    content: Hashable


class Vocabulary:
    """What follows from a tokenizer's files and the width of a model's head. Its users share it, and only read it."""

    def __init__(self, inner: Any, width: int) -> None:
        self._inner, vocabulary = inner, inner.get_vocab()
        self.is_empty = vocabulary.keys() <= set(inner.all_special_tokens)
        # An id counts only if the tokenizer has a token for it and the model's head has a logit for it.
        self.tokens: dict[int, str] = {i: token for token, i in vocabulary.items() if i < width}
        self.known = np.zeros(max(self.tokens, default=0) + 1, dtype=bool)
        self.known[list(self.tokens)] = True

    def tokenizer(self) -> Any:
        """It has attributes of its own, such as the chat template, and shares the tables."""
        return copy.copy(self._inner)

    @cached_property
    def described(self) -> DescribeResponse:
        return DescribeResponse(tokens=self.tokens)


def read_vocabulary(name: str, revision: str | None, trust_remote_code: bool, width: int) -> Vocabulary:
    return _read(Files(name, revision, trust_remote_code, _content(name, revision)), width)


@lru_cache(KEPT)
def _read(files: Files, width: int) -> Vocabulary:
    options: dict[str, Any] = {"revision": files.revision, "trust_remote_code": files.trust_remote_code}
    return Vocabulary(transformers.AutoTokenizer.from_pretrained(files.name, **options), width)


def _content(name: str, revision: str | None) -> Hashable:
    if not (folder := Path(name)).is_dir():
        # The cached file's path names the commit. A repository that has no such file is read each time.
        return find_file(name, revision, "tokenizer_config.json") or object()
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    read = (path for path in paths if path.is_file() and not any(map(path.match, UNREAD)))
    return frozenset((path.relative_to(folder), _mark(path)) for path in read)


def _mark(path: Path) -> Hashable:
    """A large file, such as weights in another format, is known by its place and its time."""
    stat = path.stat()
    return sha256(path) if stat.st_size <= LARGEST_HASHED else (path.absolute(), stat.st_size, stat.st_ctime_ns)
