"""One row, in any of the layouts that Slime, Miles, verl, TRL and SFT sets use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from mopd.base.errors import InputError
from mopd.config import as_text
from mopd.data import image_store
from mopd.data.cells import decoded, is_blank, is_null
from mopd.data.image_rows import attach, has_own_images, image_columns
from mopd.data.images import Image
from mopd.data.messages import (
    GIVEN,
    IGNORED,
    OPEN_REASONING,
    OTHER_TOOLS,
    REASONING,
    SERVED,
    UNTEMPLATED,
    Chat,
    Messages,
    read_messages,
    read_tools,
)
from mopd.tasks import TASKS, Grader

VERL_LABEL = "reward_model.ground_truth"
_SETTINGS = ("system", "tools", UNTEMPLATED)


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    fields: dict[str, Any]
    paths: Mapping[str, str] = field(default_factory=dict)  # where the config says that a field comes from

    @classmethod
    def parse(cls, where: str, text: str) -> "Row":
        """A row from a call. Its images are references or data URLs, so it cannot name a file."""
        row = cls(where, fields := parse_fields(where, text.encode(errors="surrogatepass")))
        with row.blamed():
            if image_store.PREFIX in text:
                fields |= image_store.replaced(fields, _referred)
            columns = [column for column in image_columns(fields) if not is_blank(row.column(column))]
            if columns or has_own_images(fields):
                attach(fields, columns, image_store.resolve)
        return row

    def to_json(self) -> str:
        """For `parse`. By now, a column of images has been given to the messages, or is not meant for them."""
        read = [column for column in image_columns(self.fields) if column not in self.fields.get(IGNORED, ())]
        return image_store.to_json(
            self.fields | {IGNORED: [*self.fields.get(IGNORED, ()), *read]} if read else self.fields
        )

    def on_disk(self) -> "Row":
        """For a row that is kept long, which would otherwise hold the bytes of the images in it."""
        return replace(self, fields=image_store.replaced(self.fields, image_store.on_disk)) if self.has_images else self

    @property
    def has_images(self) -> bool:
        return has_own_images(self.fields)

    @property
    def plain_fields(self) -> dict[str, Any]:
        """For the user's code, which gets the messages' images, and any that the row holds itself, as data URLs."""
        with self.blamed():
            return image_store.as_texts(self.fields, Image.data_url) if self.has_images else self.fields

    @property
    def served_fields(self) -> dict[str, Any]:
        """What an environment's server gets."""
        return {k: v for k, v in self.fields.items() if k not in (*_SETTINGS, IGNORED, OTHER_TOOLS, SERVED)}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports a ValueError as this row's fault."""
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.where}: {error}") from error

    @property
    def prompt(self) -> str | Messages:
        """`prompt`, or else `messages` without the reply that ends them, after the row's `system` message."""
        key = "prompt" if self._has("prompt") or not self._has("messages") else "messages"
        if (prompt := self.fields.get(key)) is None:
            raise self._missing("prompt")
        if isinstance(prompt, str) and key == "prompt":
            if prompt.strip():
                return prompt if self.fields.keys().isdisjoint(_SETTINGS) else self._or_text(prompt)
        else:
            messages = self._messages(key)
            if key == "messages" and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            for message in reversed(messages):
                if message["role"] != "system" and message["content"].strip():
                    return messages if self.fields.keys().isdisjoint(_SETTINGS) else self._chat(messages)
        raise InputError(f"{self.where}: " + ("`prompt` is empty" if key == "prompt" else "`messages` asks nothing"))

    @property
    def conversation(self) -> Messages:
        """What SFT trains on: `messages`, or `prompt` and `completion`."""
        if "completion" not in self.paths and self._has("messages"):
            messages = self._chat(self._messages("messages"))
            if self.paths.get("prompt") == "prompt":  # A template has made the prompt, and the reply is the row's.
                messages = Chat.like(asked := as_messages(self.prompt), [*asked, messages[-1]])
        elif self._has("completion") and not is_null(self.fields["completion"]):
            asked, completion = as_messages(self.prompt), self.fields["completion"]
            # Accept numbers, so that a numeric column trains the same from CSV and from other formats.
            is_text = isinstance(completion, str | int | float)
            reply = [{"role": "assistant", "content": as_text(completion)}] if is_text else None
            if not asked[-1]["content"] and not asked[-1].keys().isdisjoint(REASONING):
                raise InputError(f"{self.where}: {OPEN_REASONING}")
            messages = _continued(asked, reply or self._messages("completion"))
            messages = Chat.like(asked, messages) if isinstance(asked, Chat) else messages
        else:
            raise InputError(
                f"{self.where}: sft needs `messages`, or `prompt` and `completion` (the row has: {self.present}); "
                "set the domain's `completion_template` or `fields.completion`"
            )
        if not any(message["role"] == "assistant" and message.get("weight", 1) for message in messages[1:]):
            raise InputError(f"{self.where}: no assistant reply to train on")
        return messages

    @property
    def system(self) -> str | None:
        system = self.column("system")
        return system if isinstance(system, str) and system.strip() else None

    @property
    def reply(self) -> str | None:
        """What the row gives as the answer to its prompt, if anything."""
        said = self.fields.get("completion")
        if isinstance(said, str | int | float):
            return None if is_null(said) else as_text(said)
        said = said or self.fields.get("messages")
        last = said[-1] if isinstance(said, list) and said else None
        with suppress(ValueError):
            if (last := read_messages("", [last])[0])["role"] == "assistant":
                return str(last["content"])
        return None

    @property
    def label(self) -> Any:
        """What a built-in task checks an answer against. Without a label, that is the row's reply."""
        label = self.fields["label"] if self._has("label") else dig(self.fields, VERL_LABEL)
        return self.reply if is_null(label) else label

    @property
    def present(self) -> str:
        return ", ".join(name for name, value in self.fields.items() if not is_null(value)) or "nothing"

    def grader(self, task: str) -> Grader:
        """The built-in task's grader for this row's label."""
        if (label := self.label) is None:
            raise InputError(f"{self._missing('label')} for the task {task}")
        try:
            return TASKS[task](label)
        except ValueError as error:
            is_reply = self.fields.get("label") is None and dig(self.fields, VERL_LABEL) is None
            cause = f"no `label`, and its reply cannot be used as one: {error}" if is_reply else error
            raise InputError(f"{self.where}: {cause}") from error

    def column(self, name: str) -> Any:
        """The value of a column that is meant for the model, unless the config says that it is not."""
        value = self.fields.get(name)
        return None if value is None or is_null(value) or name in self.fields.get(IGNORED, ()) else value

    def with_tools(self, messages: Messages) -> Messages:
        tools = self.column("tools") and read_tools(self.fields["tools"])
        return Chat(messages, tools) if tools else messages

    def _chat(self, messages: Messages) -> Messages:
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return Chat(messages, untemplated=True) if self.fields.get(UNTEMPLATED) else self.with_tools(messages)

    def _or_text(self, prompt: str) -> str | Messages:
        messages = self._chat(as_messages(prompt))
        return messages if len(messages) > 1 or isinstance(messages, Chat) else prompt

    def _has(self, key: str) -> bool:
        """Whether the field is present and not null. Raises if the config names this field and the row lacks it."""
        if self.fields.get(key) is None and key in self.paths:
            raise self._missing(self.paths[key], key)
        return self.fields.get(key) is not None

    def _missing(self, path: str, key: str | None = None) -> InputError:
        cure = f"set the domain's `fields.{key or path}`" + " or `prompt_template`" * ((key or path) == "prompt")
        return InputError(f"{self.where}: no `{path}` (the row has: {self.present}); {cure}")

    def _messages(self, key: str) -> Messages:
        try:
            messages = read_messages(key, self.fields[key])
        except ValueError as error:
            raise InputError(f"{self.where}: {error}") from error
        if "reasoning" in self.fields.get(IGNORED, ()):
            return [{name: value for name, value in m.items() if name not in REASONING} for m in messages]
        return messages


def _referred(value: Any) -> Any:
    return image_store.resolve(value) if isinstance(value, str) and image_store.REFERENCE.fullmatch(value) else value


def parse_fields(where: str, text: bytes) -> dict[str, Any]:
    try:
        fields = from_json(text, cache_strings="keys")
    except ValueError as error:
        if b"\0" in text or text.decode(errors="ignore").encode() != text:
            raise InputError(f"{where}: not UTF-8 text; save it as JSON Lines in UTF-8") from error
        cause = str(error).replace(" line 1 column", " column")
        cure = "each line holds one whole object" + (
            "" if b"{" in text[:2] else ", or name a table's file .csv or .tsv"
        )
        raise InputError(f"{where}: not valid JSON ({cause}); {cure}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{where}: a row is a JSON object with a `prompt`, not a {type(fields).__name__}")
    return fields


def dig(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. It leads through objects, lists, and JSON that was stored as text."""
    if isinstance(value, str):
        value = decoded(value)
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:  # A flattened table has the dots in its columns' names.
        return value[path]
    head, dot, rest = path.partition(".")
    return dig(value.get(head), rest) if dot else None


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _continued(asked: Messages, reply: Messages) -> Messages:
    """Appends the reply. If the prompt ends in an assistant prefill, the two are joined into one message."""
    opening = asked[-1]
    if opening["role"] != "assistant" or reply[0]["role"] != "assistant" or opening.get("tool_calls"):
        return asked + reply
    joined = {**opening, **reply[0], "content": opening["content"] + reply[0]["content"]}
    return [*asked[:-1], {**joined, GIVEN: len(opening["content"])}, *reply[1:]]
