"""A conversation's tokens under a chat template, and which of them the assistant says."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from mopd.base.arrays import Array
from mopd.data.images import Image, images_of
from mopd.data.messages import GIVEN, Messages
from mopd.text.chat_template import BREAK, STAND_IN, ChatTemplate

# A text's ids, and a function from a position in the text to the first token that reaches past it.
Placed = tuple[list[int], Callable[[int], int]]


class ReplyMasks:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        stop_ids: Collection[int],
        encode: Callable[[str], list[int]],
        encode_with_places: Callable[[str, Sequence[Image]], Placed],
    ) -> None:
        self._inner, self._template, self._stop_ids, self._encode = tokenizer, template, stop_ids, encode
        self._encode_with_places, self._special = encode_with_places, set(tokenizer.added_tokens_decoder)

    def encode(self, messages: Messages) -> tuple[list[int], Array]:
        """Tokenises the whole text at once. Tokenising it in pieces would give different tokens than serving does."""
        rendering = self._template.conversation(messages)
        ids, token_at = self._encode_with_places(rendering.text, images_of(messages))
        marks = self._template.marks(messages) if rendering.is_plain and BREAK not in rendering.text else None
        marks = marks and [0] * (len(ids) - len(marks)) + marks  # for a token that a processor puts first
        mask, replies, end = np.zeros(len(ids) + 1, bool), rendering.replies, 0
        for reply, following in zip(replies, [*replies[1:], None], strict=True):
            done, start, said = end, max(end, token_at(reply.start)), token_at(reply.said)
            limit = token_at(min(reply.limit, following.start)) if following else len(ids)
            stops = [place for place in range(said, limit) if ids[place] in self._stop_ids]
            if calls := reply.message.get("tool_calls"):  # The arguments may spell a stop token.
                arguments = self._encode(json.dumps(calls[-1]["function"]["arguments"], ensure_ascii=False))
                stops = stops[sum(token in self._stop_ids for token in arguments) :]
            if stops:
                end = stops[0] + 1
            elif following:  # As in gpt-oss, where only the last reply ends in a stop token.
                end = next((place + 1 for place in range(said, limit) if ids[place] in self._special), said)
            else:
                ids.append(self._next_turns_stop(messages, ids[said:]))
                end = len(ids)
            if not reply.message.get("weight", 1):
                continue
            # A template's `{% generation %}` marks may leave out the reasoning. In that case, ignore them.
            if marks is None or (reply.thought and not marks[token_at(reply.thought - 1)]):
                mask[start:end] = True
            else:
                first = start if reply.message.get(GIVEN) else token_at(reply.asked)
                first = max(first, done)
                mask[first:limit], mask[end - 1] = marks[first:limit], True
        return ids, mask[: len(ids)]

    def _next_turns_stop(self, messages: Messages, ending: list[int]) -> int:
        """Finds the stop token for templates like GLM's, where a reply ends with the token that opens the next turn."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        last = {"role": "assistant", "content": STAND_IN}
        text = self._template.render([{"role": "user", "content": "Hello."}, last, {"role": role, "content": "Hello."}])
        following = [i for i in self._encode(text.partition(STAND_IN)[2]) if self._inner.decode([i]).strip()][:1]
        if following and following[0] in self._stop_ids:
            return following[0]
        likely = [token for token in ending if token in self._special][-1:] or following
        cure = "".join(f"=[{token}] for {self._inner.decode([token])}" for token in likely if token in self._special)
        raise ValueError(f"{self._template.name} ends a reply with no stop token; set sampling.stop_token_ids{cure}")
