"""Renders messages with a model's chat template, and finds where each reply is in the text.

A template is a program, so what it does with a conversation is found by trying. The conversation is rendered a second
time with a marker in each of its texts. A marker that does not come out is a text that the template leaves out, and
the markers that do come out say where each turn is.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import jinja2
from transformers.utils import chat_template_utils

from mopd.data.images import IMAGES, MARK, images_of, parts_of
from mopd.data.messages import GIVEN, OPEN_REASONING, REASONING, Chat, Messages
from mopd.data.metering import METER, Meter, WorkError, metered
from mopd.tasks.answers import END_THINK, THINK

# Markers use only letters and digits, which survive Jinja's filters and JSON. `_marked` lists their kinds.
_MARKER = re.compile(r"mopd0mark(\d+)([a-z])\d*x")
STAND_IN = "mopd0reply0x"
# Text is tokenised separately on each side of this marker, so a special token that it divides stays text.
BREAK = "mopd0break0x"
MARKER_START = "mopd0"  # of every kind of marker
_MARKS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError)
_compile_plain: Any = chat_template_utils._compile_jinja_template


@lru_cache
def _compile_metered(source: str) -> jinja2.Template:
    sandbox = _compile_plain.__wrapped__("").environment  # a new one, with the filters and tags of transformers
    return metered(sandbox, source)


def _compile(chat_template: str) -> Any:
    """transformers has no hook for its sandbox, so this takes the place of its compiler, for mopd's own calls only."""
    return (_compile_metered if METER.get(None) else _compile_plain)(chat_template)


chat_template_utils._compile_jinja_template = _compile


@dataclass(frozen=True)
class Reply:
    """One assistant turn, by positions in the text."""

    message: dict[str, Any]
    asked: int  # within the message before it
    start: int  # where the model would begin to write
    said: int  # after its words, or after the name of its last tool call
    thought: int | None  # after its reasoning
    limit: int  # within the next message, or the text's end


@dataclass(frozen=True)
class Rendering:
    text: str
    replies: list[Reply]
    is_plain: bool  # whether the text is the template's own, with no reasoning put back


class ChatTemplate:
    """Methods raise ValueError for messages that the template cannot express."""

    def __init__(self, tokenizer: Any, name: str, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._source, self.name = str(tokenizer.chat_template or ""), f"the chat template of {name}"

    def prompt(self, messages: Messages) -> str:
        """Renders a prompt that is ready for a reply. If it ends in an assistant prefill, the reply continues that."""
        if len(messages) > 1 or getattr(messages, "tools", None):
            marked = _marked(messages)
            self._refuse_losses(marked, self.render(marked), has_reply=False)
        if messages[-1]["role"] != "assistant":
            return self.render(messages, add_generation_prompt=True)
        if messages[-1].get("tool_calls"):
            raise ValueError("the prompt ends in a tool call; add its result, or remove it")
        opening = messages[-1]
        if THINK in opening["content"] or any(key in opening for key in REASONING):
            # Templates rewrite reasoning, so render a complete reply and cut the prompt from it, exactly as SFT does.
            if not opening["content"]:
                raise ValueError(OPEN_REASONING)
            rest = STAND_IN + f"\n{END_THINK}\n\n{STAND_IN}" * (
                opening["content"].rfind(THINK) > opening["content"].rfind(END_THINK)
            )
            reply = {**opening, "content": opening["content"] + rest, GIVEN: len(opening["content"])}
            whole = self.conversation(Chat.like(messages, [*messages[:-1], reply]))
            return whole.text[: whole.replies[-1].start]
        if not opening["content"]:
            return self.render(Chat.like(messages, messages[:-1]), add_generation_prompt=True)
        return self.render(messages, continue_final_message=True)

    def conversation(self, messages: Messages) -> Rendering:
        """Renders a conversation that ends in a reply, and locates each reply in the text."""
        plain = self.render(messages)
        # Some templates inspect the end of a user's message. For those, put the marker in the middle.
        for marked in (_marked(messages), _marked(messages, inside=True)):
            if _unmarked(text := self.render(marked)) == plain:
                break
        else:
            raise ValueError(f"{self.name} changes the messages' text, so the replies cannot be found in it")
        if is_cut := (len(messages) - 1, "r") in _lost(marked, text):
            text = self._with_reasoning(marked)
        self._refuse_losses(marked, text, has_reply=True)
        return Rendering(_unmarked(text), list(self._replies(messages, marked, text)), not is_cut)

    def marks(self, messages: Messages) -> list[int] | None:
        """For each token of the conversation, whether it is within `{% generation %}`. None if nothing ever is."""
        if not _MARKS.search(self._source) or images_of(messages):  # It would count the tokens before their expansion.
            return None
        found = self._apply(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return list(found["assistant_masks"]) if any(found["assistant_masks"]) else None

    def losses(self, messages: Messages, has_reply: bool) -> Iterator[str]:
        """Yields warnings about parts of the messages that the template drops, but that training can do without."""
        text = self.render(marked := _marked(messages))
        for index, kind in _lost(marked, text):
            if has_reply and index < len(messages) - 1 and messages[index].get("weight", 1):
                what = "the reasoning of an earlier reply" if kind == "r" else "the words before an earlier tool call"
                yield f"{self.name} cuts {what}; to train on that, give the reply a row of its own"
        places = [(int(marker[1]), marker[2]) for marker in _MARKER.finditer(text)]
        for (before, _), (index, kind) in pairwise(places if has_reply else ()):
            if index < before and kind == "c" and messages[index]["role"] == "assistant":
                yield f"{self.name} prints the words of a tool call after its result, where they are not trained"
        last = messages[-1]
        if last["role"] == "assistant" and last["content"][: last.get(GIVEN, 0) if has_reply else None].endswith(" "):
            yield "the assistant's opening words end in a space, which belongs to the reply's first token; remove it"

    def render(self, messages: Messages, **options: Any) -> str:
        return str(self._apply(messages, tokenize=False, **options))

    def _apply(self, messages: Messages, **options: Any) -> Any:
        tools = {"tools": tools} if (tools := getattr(messages, "tools", None)) else {}
        given = [{key: value for key, value in m.items() if key not in (GIVEN, "weight")} for m in messages]
        given = [_in_parts(m) if self._wants_parts or IMAGES in m else m for m in given]
        options = {**self._arguments, "add_generation_prompt": False, **tools, **options}
        try:
            try:
                return self._run(given, options)
            except TypeError:  # DeepSeek's templates add a call's arguments to a string.
                return self._run(list(map(with_text_arguments, given)), options)
        except WorkError:
            raise
        except _REFUSALS as error:
            raise ValueError(f"{self.name} refuses these messages: {str(error)[:300]}") from error

    def _run(self, messages: Messages, options: Mapping[str, Any]) -> Any:
        try:
            with Meter(len(messages)):
                return self._tokenizer.apply_chat_template(messages, **options)
        except WorkError as error:
            raise WorkError(f"{self.name} {error}") from error

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template needs `content` as a list of parts, as those of some vision models do."""

        def prints(content: Any) -> bool:
            try:
                options = {**self._arguments, "tokenize": False}
                return STAND_IN in self._run([{"role": "user", "content": content}], options)
            except WorkError:
                raise
            except _REFUSALS:
                return False

        return not prints(STAND_IN) and prints([{"type": "text", "text": STAND_IN}])

    def _refuse_losses(self, marked: Messages, text: str, has_reply: bool) -> None:
        for index, kind in _lost(marked, text):
            message, is_last = marked[index], has_reply and index == len(marked) - 1
            # Templates drop earlier reasoning on purpose, and some treat the text before a tool call as reasoning.
            is_thought = kind == "r" or (kind == "c" and bool(message.get("tool_calls")))
            if is_thought and not is_last:
                continue
            if message["role"] == "system":
                raise ValueError(
                    f"{self.name} leaves out the system message; move its text into the user's message, "
                    "or name a `tokenizer` whose template prints it"
                )
            if message["role"] == "assistant" and kind == "c" and index < len(marked) - 1:
                raise ValueError(f"{self.name} strips part of an earlier reply; give each reply a row of its own")
            what = {"t": "tool call", "r": "reasoning"}.get(kind, "content")
            raise ValueError(
                f"{self.name} leaves out the {what} of message {index + 1} ({message['role']}); "
                "name a `tokenizer` whose template prints it, or "
                + ("set the domain's `ignore_columns: [reasoning]`" if kind == "r" else "remove it from the row")
            )
        if getattr(marked, "tools", None) and self.render(list(marked)) == self.render(marked):
            raise ValueError(
                f"{self.name} does not print `tools`, so the model would not be told of them; "
                "name a `tokenizer` whose template does"
            )

    def _with_reasoning(self, marked: Messages) -> str:
        """Restores the last reply's reasoning, as the model would write it, for templates that strip even that."""
        last = marked[-1]
        asked, said = self.render(Chat.like(marked, marked[:-1]), add_generation_prompt=True), last["content"]
        if END_THINK not in said:
            if THINK not in self._source and END_THINK not in self._source:
                return self.render(marked)
            said = f"{THINK}\n{next(last[key] for key in REASONING if last.get(key)).strip()}\n{END_THINK}\n\n{said}"
        if asked.rstrip().endswith(END_THINK):
            raise ValueError(
                f"{self.name} has thinking switched off, and the reply has reasoning; see sampling.chat_template_args"
            )
        if asked.rstrip().endswith(THINK):
            said = said.lstrip().removeprefix(THINK)
            said = said.removeprefix(asked[len(asked.rstrip()) :])
        bare = {**{key: value for key, value in last.items() if key not in REASONING}, "content": STAND_IN}
        _, found, ending = self.render(Chat.like(marked, [*marked[:-1], bare])).partition(STAND_IN)
        return asked + said + ending if found else self.render(marked)

    def _replies(self, messages: Messages, marked: Messages, text: str) -> Iterator[Reply]:
        markers, cursor = list(_MARKER.finditer(text)), 0
        # A tool's result may repeat the name of the call, which the assistant said only the first time.
        firsts = sorted({marker[0]: marker for marker in reversed(markers)}.values(), key=lambda marker: marker.start())

        def place(position: int) -> int:
            return position - sum(len(marker[0]) for marker in markers if marker.end() <= position)

        for index in (i for i, message in enumerate(messages) if i and message["role"] == "assistant"):
            asked = self.render(Chat.like(marked, marked[:index]), add_generation_prompt=True)
            # Earlier turns may be rendered otherwise once a later one follows, so only the last is compared.
            opening, anchor = asked, 0
            for marker in reversed(list(_MARKER.finditer(asked))):
                if twins := [twin for twin in markers if twin[0] == marker[0]][asked.count(marker[0]) - 1 :]:
                    opening, anchor = asked[marker.start() :], twins[0].start()
                    break
            start = anchor + _shared_opening(opening, text[anchor:])
            own = [marker for marker in firsts if int(marker[1]) == index and marker.start() >= start]
            start = next((marker.end() for marker in own if marker[2] == "g"), start)
            later = next((m.start() for m in firsts if int(m[1]) > index and m.start() >= start), len(text))
            said = max((marker.end() for marker in own if marker.start() < later), default=start)
            if start < cursor:
                raise ValueError(f"{self.name} rewrites earlier turns; give each reply a row of its own")
            thought = next((place(marker.end()) for marker in own if marker[2] == "r"), None)
            yield Reply(messages[index], place(anchor), place(start), place(said), thought, place(later))
            cursor = said


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts_of(message)]
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def _shared_opening(opening: str, text: str) -> int:
    """The length of the generation prompt that a past reply also has. It may lack the end, such as `<think>`."""
    if text.startswith(opening):
        return len(opening)
    shared = os.path.commonprefix([opening, text])  # noqa: RUF071 - these are texts, not paths
    # Do not end in the middle of a tag, as <think> and <table> would.
    return len(re.sub(r"(?<=[\s>\]:])[^\s>\]:]{1,20}\Z", "", shared))


def _marked(messages: Messages, inside: bool = False) -> Chat:
    """Marks each message's (c)ontent, (r)easoning and (t)ool calls, and the end of any (g)iven opening words."""
    marked = []
    for index, message in enumerate(messages):
        content, changes = message["content"], dict[str, Any]()
        places = {"c": len(content.rstrip())}
        if message["role"] == "assistant":
            thought, _, answer = content.rpartition(END_THINK)
            places = places if answer.strip() else {}
            places |= {"r": len(thought.rstrip())} if thought.replace(THINK, "").strip() else {}
            before = thought.partition(THINK)[0] if THINK in thought else ""
            places |= {"c0": len(before.rstrip())} if before.strip() else {}
            places |= {"g": message[GIVEN]} if message.get(GIVEN) else {}
            for key in (key for key in REASONING if isinstance(message.get(key), str) and message[key].strip()):
                changes[key] = _insert(message[key], len(message[key].rstrip()), f"{index}r")
            if calls := message.get("tool_calls"):
                names = (_insert(call["function"]["name"], None, f"{index}t{n}") for n, call in enumerate(calls))
                functions = ({**call["function"], "name": name} for call, name in zip(calls, names, strict=True))
                changes["tool_calls"] = [{**c, "function": f} for c, f in zip(calls, functions, strict=True)]
        elif IMAGES in message:  # After an image, the marker would be a further part.
            while content[: places["c"]].endswith(MARK):
                places["c"] = len(content[: places["c"] - len(MARK)].rstrip())
            places = places if places["c"] else {}
        elif not content.strip():
            places = {}
        elif inside:
            places = {"c": places["c"] - len(content.strip()) // 2}
        for kind, place in sorted(places.items(), key=lambda item: -item[1]):
            content = _insert(content, place, f"{index}{kind}")
        marked.append({**message, **changes, "content": content})
    return Chat.like(messages, marked)


def _insert(text: str, place: int | None, name: str) -> str:
    return f"{text[:place]}mopd0mark{name}x{text[len(text) if place is None else place :]}"


def _unmarked(text: str) -> str:
    return _MARKER.sub("", text)


def _lost(marked: Messages, text: str) -> list[tuple[int, str]]:
    """Returns the message index and the kind of each marker that is missing from the rendered text."""
    present, given = {marker[0] for marker in _MARKER.finditer(text)}, _MARKER.finditer(json.dumps(marked, default=str))
    return [(int(marker[1]), marker[2]) for marker in given if marker[0] not in present and marker[2] != "g"]


def with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {
            **call,
            "function": {
                **call["function"],
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            },
        }
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
