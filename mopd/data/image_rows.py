"""Gives a row's images to the messages that show them, whichever layout the row has them in."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mopd.base import limits
from mopd.data.cells import is_blank, structure
from mopd.data.image_store import replaced
from mopd.data.images import IMAGES, MARK, Image

Find = Callable[[str], Image]

ASKING = ("prompt", "messages")  # the fields that may show images
IMAGE_PARTS = ("image", "image_url", "input_image")
# The keys under which `datasets`, transformers, verl and the chat APIs have an image. Its bytes come before its path.
_HOLDERS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path")


def image_columns(fields: Mapping[str, Any]) -> list[str]:
    return _image_columns(tuple(fields))


def has_own_images(fields: Mapping[str, Any]) -> bool:
    """Whether a message has images, in its parts or under a key. Every row is asked, so plain ones are quick."""
    for key in ASKING:
        if type(messages := fields.get(key)) is list:
            for m in messages:
                if type(m) is dict and (len(m) > 2 or type(m.get("content")) is list) and _shows(m):
                    return True
    return False


def has_marks(fields: Mapping[str, Any]) -> bool:
    return any(MARK in str(fields.get(key)) for key in ASKING)


def attach(fields: dict[str, Any], columns: list[str], find: Find) -> None:
    """Takes the images of these columns and of the messages. Raises ValueError for any that has no place.

    Wherever else the row holds an image's bytes, they are replaced too, so that it can be sent by reference.
    """
    if len(columns) > 1:
        raise ValueError(
            f"the row has both `{columns[0]}` and `{columns[1]}`; name one as the domain's `fields.images`"
        )
    found: dict[str, Image] = {}

    def image(value: Any) -> Image:
        if isinstance(source := _source(value), Image):
            return source
        if not isinstance(source, str):
            raise ValueError(f"an image is a path, a URL or its bytes, and not {str(value)[:60]}")
        if source not in found:
            if len(found) == limits.IMAGES:
                raise _too_many()
            found[source] = find(source)
        return found[source]

    pool = [image(value) for column in columns for value in listed(fields[column])]
    keys = [key for key in ASKING if isinstance(fields.get(key), list | str if key == "prompt" else list)]
    keys = [key for key in keys if fields[key]]
    if not keys:
        raise ValueError("the row has images, and no `prompt` or `messages` to show them in")
    for key in keys:
        said = [{"role": "user", "content": fields[key]}] if isinstance(fields[key], str) else fields[key]
        if all(isinstance(message, dict) for message in said):  # Anything else is refused when it is read.
            fields[key] = _placed(key, said, pool, image)
    if len({has_own_images({key: fields[key]}) for key in keys}) > 1:
        raise ValueError("only one of `prompt` and `messages` shows the row's images; remove the other")
    if embedded := {text: own for text, own in found.items() if isinstance(own.source, bytes)}:
        fields |= replaced(fields, lambda value: embedded.get(value, value) if isinstance(value, str) else value)


def _placed(key: str, said: list[dict[str, Any]], pool: list[Image], image: Callable[[Any], Image]) -> list[Any]:
    read = [_read(message, image) for message in said]
    slots = [slot for _, own in read for slot in own]
    wanted = [slot for slot in slots if not isinstance(slot, Image)]
    is_numbered = bool(wanted) and None not in wanted
    if pool and not slots:  # As in TRL, they go before the first question.
        if (first := next((i for i, (m, _) in enumerate(read) if m.get("role") == "user"), None)) is None:
            raise ValueError(f"the row has images, and `{key}` has no message from the user to show them in")
        read[first] = _opened_with(read[first][0], len(pool)), [None] * len(pool)
    elif is_numbered:
        if set(wanted) != set(range(len(pool))):
            raise ValueError(f"`{key}` shows the images numbered {wanted}, and the row has {len(pool)}, from 0 on")
    elif len(wanted) != len(pool) and slots != pool:  # A column may also repeat the messages' own images.
        raise _miscounted(key, len(wanted), len(pool))
    if max(len(slots), len(pool)) > limits.IMAGES:
        raise _too_many()
    rest, messages = iter(pool), []
    for message, own in read:
        images = [s if isinstance(s, Image) else pool[s or 0] if is_numbered else next(rest) for s in own]
        if images and message.get("role") == "assistant":
            raise ValueError(f"`{key}` has an image or an `{MARK}` mark in a reply, and a model can only read images")
        messages.append(message | {IMAGES: images} if images else message)
    return messages


def _read(message: dict[str, Any], image: Callable[[Any], Image]) -> tuple[dict[str, Any], list[Image | int | None]]:
    """The message with marks for images. For each mark: its image, its number in the row's column, or None."""
    content, slots = message.get("content"), list[Image | int | None]()
    own = [image(value) for name in image_columns(message) for value in listed(message[name])]
    message = {name: value for name, value in message.items() if name not in image_columns(message)}
    if isinstance(content, list):
        parts = []
        for part in content:
            if _is_image(part):
                slots.append(_number(part) if _source(part) is None else image(part))
            elif isinstance(part, dict) and isinstance(part.get("text"), str):
                slots += [None] * part["text"].count(MARK)
            parts.append({"type": "text", "text": MARK} if _is_image(part) else part)
        message["content"] = parts
    elif isinstance(content, str):
        slots = [None] * content.count(MARK)
    if own and not slots:
        return _opened_with(message, len(own)), list(own)
    if own and (len(slots) != len(own) or any(isinstance(slot, Image) for slot in slots)):
        raise _miscounted("a message", len(slots), len(own))
    return message, list(own) or slots


def _opened_with(message: dict[str, Any], count: int) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [{"type": "text", "text": MARK * count}, *content]}
    return message | {"content": MARK * count + content if isinstance(content, str) else content}


def _shows(message: dict[str, Any]) -> bool:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    return any(map(_is_image, parts)) or not all(is_blank(message[name]) for name in image_columns(message))


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _number(part: dict[str, Any]) -> int | None:
    """pandas makes a float of a number whose column has nulls."""
    return int(index) if isinstance(index := part.get("index"), int | float) and not is_blank(index) else None


def _source(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return next((_source(value[key]) for key in _HOLDERS if not is_blank(value.get(key))), None)


def listed(value: Any) -> list[Any]:
    """A table's cell holds a list as text. A name such as `[1].png` is none."""
    value = value if (parsed := structure(value)) is None else parsed
    return [item for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]


def _miscounted(what: str, marks: int, images: int) -> ValueError:
    what = f"`{what}`" if what in ASKING else what
    counts = f"{marks} `{MARK}` mark{'s' * (marks != 1)} for {images} image{'s' * (images != 1)}"
    return ValueError(f"{what} has {counts}; give each image one mark, or leave out every mark")


def _too_many() -> ValueError:
    return ValueError(f"the row has more than the limit of {limits.IMAGES} images; divide or remove it")


@functools.lru_cache(maxsize=256)
def _image_columns(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if column in ("image", IMAGES, "Image", "Images")]
