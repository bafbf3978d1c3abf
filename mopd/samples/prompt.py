"""What a model reads before it writes or scores a response."""

import hashlib
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mopd.base.arrays import Array
from mopd.data import Messages
from mopd.data.images import Image, images_of


@dataclass(frozen=True, eq=False)
class Prompt:
    """Two prompts are equal if a model reads the same in both. It need not read twice what they share."""

    ids: Array  # [P]
    # A digest of whatever the model reads beside the ids. It is empty for text, which the ids say all about.
    key: bytes = b""
    # In the order of their tokens, which `ids` holds as the model's processor writes them. In SFT on several turns, the
    # tokens of the last ones may be in the response.
    images: tuple[Image, ...] = ()

    def __post_init__(self) -> None:
        if self.images and not self.key:
            object.__setattr__(self, "key", hashlib.sha256("".join(i.digest for i in self.images).encode()).digest())

    def __len__(self) -> int:
        return len(self.ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prompt) and self.sort_key == other.sort_key

    def __hash__(self) -> int:
        return hash(self.sort_key)

    @property
    def sort_key(self) -> tuple[bytes, bytes]:
        """It puts each prompt right after the earlier one with which it shares the most."""
        return self.key, self.ids.astype(np.int32, copy=False).tobytes()

    def followed_by(self, tokens: ArrayLike) -> "Prompt":
        """What the model reads for the token that comes after these."""
        return replace(self, ids=np.concatenate([self.ids, np.asarray(tokens, self.ids.dtype)]))

    def shared_with(self, other: "Prompt") -> int:
        """The length of the prefix whose states are the same in both."""
        length = min(len(self), len(other)) if self.key == other.key else 0
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differences[0]) if len(differences) else length


class Encoder(Protocol):
    def encode_prompt(self, prompt: str | Messages) -> Array: ...


def make_prompt(said: str | Messages, tokenizer: Encoder) -> Prompt:
    """Raises ValueError if the tokenizer's chat template cannot express what was said."""
    return Prompt(tokenizer.encode_prompt(said), images=images_of(said))
