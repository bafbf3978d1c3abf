"""Converts the message formats found in data files to the one that chat templates take."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from mopd.config.domains import MEDIA_COLUMN
from mopd.data.cells import decoded, is_blank
from mopd.data.images import IMAGES, Image

Messages = list[dict[str, Any]]

# A row with this field has a prompt that is used as it is, with no chat template.
UNTEMPLATED = "mopd_untemplated"
# This field lists the columns of a row that are hidden from the model.
IGNORED = "mopd_ignored"
# A row with this field had a `tools` column that differs from the domain's tools, which have replaced it.
OTHER_TOOLS = "mopd_other_tools"
# A row with this field opens an episode on a server, so its other fields matter as much as any prompt.
SERVED = "mopd_served"
# This field names a row's `image` or `images` column if that holds something else, which no model gets.
NOT_IMAGES = "mopd_not_images"
# When a reply continues a prefill from the prompt, this field is the prefill's length in characters.
GIVEN = "mopd_given"
REASONING = ("reasoning_content", "reasoning", "thinking")
TEXT_ONLY = "and mopd gives a model only text, and the images of a row's prompt; remove that, or remove the row"
OPEN_REASONING = "a prompt that ends within the reasoning must have it in `content`, after <think>"


class Chat(list[dict[str, Any]]):
    """A list of messages, with the tools and settings that affect how they are rendered."""

    def __init__(self, messages: Iterable[dict[str, Any]], tools: Any = None, untemplated: bool = False) -> None:
        super().__init__(messages)
        self.tools, self.untemplated = tools, untemplated

    @classmethod
    def like(cls, other: object, messages: Iterable[dict[str, Any]]) -> "Chat":
        return cls(messages, getattr(other, "tools", None), getattr(other, "untemplated", False))


def as_fields(prompt: str | Messages) -> dict[str, Any]:
    """A row that has this prompt."""
    more = {"tools": prompt.tools, UNTEMPLATED: prompt.untemplated} if isinstance(prompt, Chat) else {}
    return {"prompt": prompt, **{key: value for key, value in more.items() if value}}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Returns a list of tool schemas, parsing JSON text if needed. Returns None for any other value."""
    tools = decoded(tools)
    return tools if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools) else None


def read_messages(key: str, items: Any) -> Messages:
    """Raises ValueError, naming `key`, for anything that is not messages."""
    if not (isinstance(items, list) and items):
        raise _not_messages(key)
    return items if all(map(_is_plain, items)) else [_read(key, item) for item in items]


def _is_plain(item: Any) -> bool:
    return (
        type(item) is dict
        and len(item) == 2
        and type(item.get("content")) is str
        and item.get("role") in ("user", "assistant", "system")
    )


def _read(key: str, item: Any) -> dict[str, Any]:
    if not (isinstance(item, dict) and isinstance(role := item.get("role"), str)):
        raise _not_messages(key)
    # A template would write "Assistant" into the text as it is, and SFT would not train on that turn.
    if not _is_role(role):
        raise ValueError(f"{role!r} is not a role; write system, user, assistant or tool")
    is_attached = isinstance(images := item.get(IMAGES), list) and all(isinstance(image, Image) for image in images)
    others = (name for name in item if MEDIA_COLUMN.fullmatch(name) and not (name == IMAGES and is_attached))
    if media := next((name for name in others if not is_blank(item[name])), None):
        raise ValueError(f"`{key}` has a message with `{media}`, {TEXT_ONLY}")
    # Parquet gives every message every key, and templates ask whether `tool_calls` is there.
    message = {name: value for name, value in item.items() if value is not None and value != []}
    if not is_attached:
        message.pop(IMAGES, None)
    message["content"] = _text(key, message.get("content", "" if role == "assistant" else None))
    for blank in [key for key in REASONING if isinstance(message.get(key), str) and not message[key].strip()]:
        del message[blank]  # For blank reasoning, a template would open a second thinking block.
    if role == "assistant" and "step_loss_mask" in message:  # Slime's name for it
        message.setdefault("weight", message.pop("step_loss_mask"))
    if role == "assistant" and message.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's `weight` is 0 or 1, not {message['weight']!r}")
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = parse_if_text("a tool call's `tool_calls`", calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _text(key: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise _not_messages(key)
    for part in content:
        if part.get("type") not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise ValueError(f"`{key}` has a content part of type {part.get('type')!r}, {TEXT_ONLY}")
    return "".join(part["text"] for part in content)


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's format has the arguments as JSON text. Servers parse that before they apply a template."""
    if isinstance(call, dict) and "function" not in call:
        call = {**{key: call[key] for key in call.keys() & {"id"}}, "type": "function", "function": call}
    if not (isinstance(call, dict) and isinstance(function := call["function"], dict) and function.get("name")):
        raise ValueError("a tool call should be {type: function, function: {name, arguments}}")
    arguments = parse_if_text("a tool call's `arguments`", function.get("arguments") or {})
    return {**call, "function": {**function, "arguments": arguments}}


def parse_if_text(what: str, value: Any) -> Any:
    try:
        return from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from error


def _not_messages(key: str) -> ValueError:
    return ValueError(f"`{key}` should be a list of messages, each with a `role` and text `content`")


@functools.lru_cache(maxsize=64)
def _is_role(role: str) -> bool:
    return bool(re.fullmatch("[a-z_]+", role))
