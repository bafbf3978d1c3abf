"""A model's tokens: which ids it has, where it stops, and how rows become ids."""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np

from mopd.base import limits
from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.config import ModelConfig, SamplingConfig, TeacherConfig
from mopd.data.images import IMAGES, MARK, Image, images_of
from mopd.data.messages import GIVEN, Chat, Messages
from mopd.data.row import as_messages
from mopd.hub import has_vision, load_generation_config, load_model_config, reading
from mopd.tasks.answers import THINK
from mopd.text.chat_template import BREAK, MARKER_START, STAND_IN, ChatTemplate
from mopd.text.frame import Frame
from mopd.text.processor import Processor
from mopd.text.reply_masks import Placed, ReplyMasks
from mopd.text.seams import decode_onward, encode_onward
from mopd.text.tokenizer_files import read_vocabulary
from mopd.v1.teacher_pb2 import DescribeResponse

UNLIMITED = 2**31 - 1
OPENING = 16  # So many tokens at the end of a prompt hold any `<think>` there, and the spaces after it.
LONE_MARK = f"the row has an `{MARK}` mark and no image, so it is text; if it has one, set `fields.images`"


class TooLongError(ValueError):
    """A text is too long even to tokenise."""


class Tokenizer:
    def __init__(self, source: ModelConfig, sampling: SamplingConfig) -> None:
        model = load_model_config(source)
        self.name = source.tokenizer or source.model
        text = model.get_text_config(decoder=True)
        with reading("tokenizer", self.name):
            revision = source.tokenizer_revision if source.tokenizer else source.revision
            self._vocabulary = read_vocabulary(self.name, revision, source.trust_remote_code, text.vocab_size)
        if self._vocabulary.is_empty:
            raise InputError(f"{self.name} has no tokenizer files; add them, or name a folder or hub id as `tokenizer`")
        self.inner: Any = self._vocabulary.tokenizer()
        self.tokens, self.known = self._vocabulary.tokens, self._vocabulary.known
        ends = load_generation_config(source, model).eos_token_id
        self._own_stops = [self.inner.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        positions = getattr(text, "max_position_embeddings", None) or 0
        self.context: int = positions if positions > 0 else UNLIMITED
        self.sees_images, self.processor = has_vision(model), Processor(source, model, self.tokens)
        if self.sees_images and not source.tokenizer:  # Its processor writes every conversation that it is served.
            self.inner.chat_template = self.processor.own_template() or self.inner.chat_template
        self.chat_template = str(self.inner.chat_template or "")
        self.template = ChatTemplate(self.inner, self.name, sampling.chat_template_args)
        self.template_args = sampling.chat_template_args
        self.response_template: dict[str, Any] | None = getattr(self.inner, "response_template", None)
        self.set_stops(sampling)

    def set_stops(self, sampling: SamplingConfig) -> None:
        self.stop_ids = frozenset(i for i in (*self._own_stops, *sampling.stop_token_ids) if i in self.tokens)
        # The stop tokens that count as one action. It is empty if there are none to merge.
        self.stop_action = tuple(sorted(self.stop_ids)) if sampling.merge_stops and len(self.stop_ids) > 1 else ()
        self._masks = ReplyMasks(self.inner, self.template, self.stop_ids, self._encode, self._encode_with_places)

    @classmethod
    def for_teacher(cls, teacher: TeacherConfig, sampling: SamplingConfig) -> "Tokenizer":
        """A teacher keeps its own stop tokens, so that start-up can compare them with the student's."""
        return cls(teacher.source, sampling.model_copy(update={"stop_token_ids": ()}))

    def describe(self) -> DescribeResponse:
        special = self.inner.special_tokens_map
        description = DescribeResponse(
            stop_ids=sorted(self.stop_ids),
            context=self.context,
            sees_images=self.sees_images,
            chat_template=self.chat_template,
            template_tokens={name: str(token) for name, token in special.items() if name in self.chat_template},
        )
        description.MergeFrom(self._vocabulary.described)
        return description

    @cached_property
    def frame(self) -> Frame:
        return Frame.of(self.template, self.inner) if self.chat_template else Frame()

    def check_ids(self, ids: Array) -> None:
        """Raises ValueError for an id that the model does not have, which would crash its engine."""
        if ids.size and not (ids.min() >= 0 and ids.max() < len(self.known) and self.known[ids].all()):
            unknown = next(i for i in ids.ravel().tolist() if i not in self.tokens)
            token = self.inner.added_tokens_decoder.get(unknown)
            cure = f": the tokenizer adds {token.content}, and the embeddings were not resized for it" if token else ""
            raise ValueError(f"token id {unknown} is not in the model's vocabulary{cure}")

    def encode_prompt(self, prompt: str | Messages) -> Array:
        messages = self._results_as_text(as_messages(prompt))
        self._check_messages(messages)
        images = images_of(messages)
        if not self._is_templated(messages):
            ids = np.array(self._encode(self._join(messages), first=True), np.int32)
        else:
            text = self.template.prompt(messages)
            own = self._encode(self.processor.expand(text, images)[0] if images else text)
            ids = np.array(self._start_for(own) + own, np.int32)
        if not ids.size:
            raise ValueError("the prompt has no tokens")
        self.check_ids(ids)
        self.check_images(ids, images)
        return ids

    def encode_conversation(self, messages: Messages) -> tuple[Array, Array]:
        """Token ids, and a mask that is true on what the assistant says, its end-of-turn token included."""
        messages = self._results_as_text(_through_last_reply(messages))
        self._check_messages(messages)
        ids, mask = self._masks.encode(messages) if self._is_templated(messages) else self._encode_text(messages)
        length = len(mask) - int(mask[::-1].argmax())
        self.check_ids(kept := np.array(ids[:length], np.int32))
        self.check_images(kept, images_of(messages))
        return kept, mask[:length]

    def check_images(self, ids: Array, images: Sequence[Image]) -> None:
        """Raises ValueError unless the ids have the tokens of these images, as this model's processor writes them."""
        if images:
            self._require_tower()
            self.processor.check(ids, images)

    def _require_tower(self) -> None:
        if not self.sees_images:
            raise ValueError(f"it has images, and {self.processor.name} reads only text; use a model that sees images")

    def _check_messages(self, messages: Messages) -> None:
        _check_length(sum(len(message["content"]) for message in messages))  # before a template works on them
        if images_of(messages):
            self._require_tower()
            if not self._is_templated(messages):
                raise ValueError(f"images need a chat template of {self.name}, which says where they go")
        self.frame.refuse_twice(messages)

    def cautions(self, messages: Messages, has_reply: bool) -> list[str]:
        """Returns warnings about messages that the model can read, but probably not as the user intended."""
        is_marked = self.sees_images and not images_of(messages) and any(MARK in m["content"] for m in messages)
        found = [LONE_MARK] * is_marked
        if not self._is_templated(messages):
            return found
        read = _through_last_reply(messages) if has_reply else messages
        return [*found, *self.template.losses(read, has_reply)]

    def _encode_text(self, messages: Messages) -> tuple[list[int], Array]:
        reply, given = messages[-1]["content"], messages[-1].get(GIVEN, 0)
        text = self._join(Chat.like(messages, [*messages[:-1], {"role": "assistant", "content": reply[:given]}]))
        prompt, ids = self._encode(text, first=True), self._encode(text + reply[given:], first=True)
        if not prompt:
            raise ValueError("the prompt has no tokens")
        if ids[: len(prompt)] != prompt:  # A token spans the boundary. Keep the prompt's own tokens, as in serving.
            ids = prompt + self.encode_onward(reply[given:])
        ids += [self.end_of_text()] * (len(ids) == len(prompt) or ids[-1] not in self.stop_ids)
        return ids, np.arange(len(ids)) >= len(prompt)

    def encode_interlude(self, last: int, said: str | Messages) -> Array:
        """The tokens between a reply whose last token is `last` and the next reply: the end of its turn, and `said`.

        They are rendered after a stand-in for the reply, so what the model wrote is never tokenised again, and a
        template that strips old thinking has nothing to strip. A special token that a tool's message spells stays text.
        """
        messages = self._results_as_text(as_messages(said))
        if self.chat_template:
            before = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": STAND_IN}]
            # Any template prints a user's message. Others, such as a tool's, are checked.
            is_plain = [message["role"] for message in messages] == ["user"]
            render = partial(self.template.render, add_generation_prompt=True) if is_plain else self.template.prompt
            try:
                _, found, text = render(Chat.like(messages, [*before, *messages])).partition(STAND_IN)
            except ValueError:
                if messages[0]["role"] != "tool":
                    raise
                return self._encode_result(last, messages)
            if not found:
                raise ValueError("the chat template leaves out earlier replies, so it cannot carry several turns")
            ids = self.encode_onward(text)
            # If the model has ended its turn itself, as the template would have, that is not written twice.
            end = next((i for i, token in enumerate(ids) if token in self.stop_ids), None)
            if end is not None and ids[end] == last and not self.inner.decode(ids[:end]).strip():
                ids = ids[end + 1 :]
        else:
            ids = [self.end_of_text()] * (last not in self.stop_ids) + self.encode_onward(self._join(messages))
        self.check_ids(interlude := np.array(ids, np.int32))
        return interlude

    def _encode_result(self, last: int, messages: Messages) -> Array:
        """Some templates print a tool's result only after its call, so the stand-in for the reply is a call."""
        calls = [
            {
                "id": result.get("tool_call_id", "call00000"),
                "type": "function",
                "function": {"name": result.get("name", "tool"), "arguments": {"argument": STAND_IN}},
            }
            for result in takewhile(lambda message: message["role"] == "tool", messages)
        ]
        call: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self.template.prompt(Chat.like(messages, [{"role": "user", "content": "Hello."}, call, *messages]))
        ids = self._encode(text.rpartition(STAND_IN)[2])
        if (end := next((i for i, token in enumerate(ids) if token in self.stop_ids), None)) is None:
            raise ValueError(f"{self.template.name} ends a tool call with no stop token; set sampling.stop_token_ids")
        self.check_ids(interlude := np.array(ids[end + (ids[end] == last) :], np.int32))
        return interlude

    def _results_as_text(self, messages: Messages) -> Messages:
        """Divides each special token that a tool's message spells, so that a result cannot end a turn or open one."""
        if all(message["role"] != "tool" for message in messages):
            return messages

        def divided(value: Any) -> Any:
            return self._control_starts.sub(rf"\g<0>{BREAK}", value) if isinstance(value, str) else value

        def as_text(message: dict[str, Any]) -> dict[str, Any]:
            texts = message["content"].split(MARK) if IMAGES in message else [message["content"]]
            fields = {key: value if key in ("role", "content") else divided(value) for key, value in message.items()}
            return fields | {"content": MARK.join(map(divided, texts))}

        return Chat.like(messages, (as_text(m) if m["role"] == "tool" else m for m in messages))

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        """Matches the first character of a special token, or of an added one that the chat template writes.

        Qwen's <tool_call> and </tool_response> are of the second kind.
        """
        added = self.inner.added_tokens_decoder.items()
        texts = [t.content for i, t in added if t.special or i in self.stop_ids or t.content in self.chat_template]
        spellings = "|".join(re.escape(text) for text in (MARKER_START, *texts) if len(text.strip()) > 1)
        return re.compile(f"(?={spellings}).", re.DOTALL)

    def decode(self, ids: Sequence[int] | Array, with_stop: bool = False) -> str:
        """A response's text, by default without its stop token.

        Other special tokens stay, since tags such as <answer> can be special.
        """
        tokens = np.asarray(ids, np.int64).tolist()
        return str(
            self.inner.decode(tokens[:-1] if tokens and tokens[-1] in self.stop_ids and not with_stop else tokens)
        )

    def decode_reply(self, prompt: str | Messages, ids: Array) -> str:
        """As `decode`, but a reply that goes on from the prompt's own words keeps the space that it begins with."""
        text, messages = self.decode(ids), as_messages(prompt)
        goes_on = not self._is_templated(messages) or (messages[-1]["role"] == "assistant" and messages[-1]["content"])
        if goes_on and self.tokens.get(first := int(ids[0]), "").startswith("\u2581"):
            return decode_onward(self.inner, [first]).removesuffix(self.inner.decode([first])) + text
        return text

    def opens_reasoning(self, prompt: Array) -> bool:
        return self.decode(prompt[-OPENING:], with_stop=True).rstrip().endswith(THINK)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token, including stop tokens. A character that spans several tokens goes to the last one."""
        pieces, start, done = [], 0, 0
        for end in range(1, len(ids) + 1):
            before, text = self.inner.decode(ids[start:done]), self.inner.decode(ids[start:end])
            if text.endswith("\ufffd") and end < len(ids) and end - done < 4:
                pieces.append("")
            else:
                pieces.append(text[len(before) :])
                start, done = done, end
        return pieces

    def _is_templated(self, messages: Messages) -> bool:
        return bool(self.chat_template) and not getattr(messages, "untemplated", False)

    def _join(self, messages: Messages) -> str:
        """With no template: any system message, an empty line, the prompt, and any opening words of the reply."""
        if getattr(messages, "tools", None):
            raise ValueError(f"{self.name} has no chat template to print `tools`; name a `tokenizer` that has one")
        roles = " ".join(message["role"] for message in messages)
        if not re.fullmatch("(system )?user( assistant)?", roles) or messages[-1].get("tool_calls"):
            if self.chat_template:
                raise ValueError("with `apply_chat_template: false`, a prompt is one text and has one reply")
            raise ValueError(f"{self.name} has no chat template for these messages; name a `tokenizer` that has one")
        return "".join(message["content"] + "\n\n" * (message["role"] == "system") for message in messages)

    def _encode(self, text: str, first: bool = False) -> list[int]:
        _check_text(text)
        # A chat template writes its own beginning-of-text token.
        start, *rest = text.split(BREAK)
        ids: list[int] = list(
            self.inner.encode(start, add_special_tokens=first and not self.chat_template, verbose=False)
        )
        if first and not self.chat_template and len(ids) > 1 and ids[0] == ids[1] == self.inner.bos_token_id:
            del ids[0]  # The text begins with the token that the tokenizer adds.
        if first and not self.chat_template:
            del ids[len(ids) - self._added_ends :]  # The reply goes on from here.
        return ids + [token for part in rest for token in self.encode_onward(part)]

    def encode_onward(self, text: str) -> list[int]:
        """The ids of a text that goes on from earlier ones."""
        return encode_onward(self.inner, self._encode, text)

    @cached_property
    def _added_ends(self) -> int:
        """How many special tokens the tokenizer puts after a text, as with `add_eos_token`."""
        added = self.inner("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return len(list(takewhile(bool, reversed(added)))) if not all(added) else 0

    def _encode_with_places(self, text: str, images: Sequence[Image]) -> Placed:
        """For the text of a whole conversation."""
        text, moved = self.processor.expand(text, images) if images else (text, int)
        ids, token_at = self._place(text)
        start = self._start_for(ids)
        return start + ids, lambda place: len(start) + token_at(moved(place))

    def _place(self, text: str) -> Placed:
        if not self.inner.is_fast or BREAK in text:
            ids = self._encode(text)
            return ids, lambda place: len(os.path.commonprefix([ids, self._encode(text[:place])]))  # noqa: RUF071
        _check_text(text)
        found = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(found["input_ids"]), partial(bisect_right, [end for _, end in found["offset_mapping"]])

    def _start_for(self, ids: list[int]) -> list[int]:
        """Unlike a tokenizer, a processor adds the beginning-of-text token if its template has not."""
        return self._processors_start if ids and ids[:1] != self._processors_start else []

    @cached_property
    def _processors_start(self) -> list[int]:
        bos = self.inner.bos_token_id
        return [bos] if self.sees_images and self.inner.encode("a")[:1] == [bos] else []

    def end_of_text(self) -> int:
        if not self.stop_ids:
            raise ValueError(f"{self.name} has no stop token; set sampling.stop_token_ids")
        return int(self.inner.eos_token_id) if self.inner.eos_token_id in self.stop_ids else min(self.stop_ids)


def _check_length(characters: int) -> None:
    if characters > limits.PROMPT_CHARACTERS:
        raise TooLongError(f"its {characters} characters do not fit the limit of {limits.PROMPT_CHARACTERS}")


def _check_text(text: str) -> None:
    _check_length(len(text))
    text.encode()  # JSON can spell half a surrogate pair, which this reports and the tokenizer would crash on.


def _through_last_reply(messages: Messages) -> Chat:
    trained = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight", 1)]
    if not trained:
        raise ValueError("no assistant reply to train on")
    return Chat.like(messages, messages[: trained[-1] + 1])
