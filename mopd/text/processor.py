"""A vision model's own processor, which says what ids stand for an image and what its tower reads."""

import inspect
import json
from bisect import bisect_left
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import transformers

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.config import ModelConfig
from mopd.data.images import Image
from mopd.hub import find_file, has_vision, load_model_config, reading

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# Of the ids that a config may name, those that a model or a server would replace with an image or a video.
PLACEHOLDERS = ("image_token_id", "video_token_id", "boi_token_id")
KEPT_SIZES = 4096
PROCESSOR_CONFIG, PROCESSOR_TEMPLATE = "processor_config.json", "chat_template.json"


class Expansion(NamedTuple):
    """What the processor writes in place of one image's placeholder."""

    text: str
    tokens: int  # how many of its ids the image's features replace


class Processor:
    """It is loaded for the first image, so a run on text never loads it."""

    def __init__(self, source: ModelConfig, model: Any, tokens: Container[int] = ()) -> None:
        """`model` is the model's config, and `tokens` has the ids of its vocabulary."""
        self.name, self.settings = source.model, source.processor or {}
        self._source = source
        # The id whose embedding an image's features replace.
        self.token_id: int | None = getattr(model, "image_token_id", None)
        # The ids that stand for an image. A model never samples them, although they keep their probabilities.
        named = {getattr(model, name, None) for name in PLACEHOLDERS if has_vision(model)}
        self.unsampled: list[int] = sorted(token for token in named if token is not None and token in tokens)

    @cached_property
    def inner(self) -> Any:
        source = self._source
        files = ModelConfig(model=source.model, revision=source.revision, trust_remote_code=source.trust_remote_code)
        inner = _load(files, json.dumps(self.settings, sort_keys=True))
        if self.token_id is None or not getattr(inner, "image_token", None):
            raise InputError(f"{self.name} has no token that stands for an image, so mopd can give it only text")
        return inner

    def own_template(self) -> str | None:
        """The chat template that earlier transformers kept apart from the tokenizer's. Later files are read by both."""
        with reading("processor of", self.name):
            files = (
                find_file(self.name, self._source.revision, file) for file in (PROCESSOR_CONFIG, PROCESSOR_TEMPLATE)
            )
            templates = (json.loads(Path(file).read_bytes()).get("chat_template") for file in files if file)
            return next(filter(None, templates), None)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self.inner.image_token)

    @property
    def placeholder_id(self) -> int:
        return int(self.inner.tokenizer.convert_tokens_to_ids(self.placeholder))

    @property
    def image_settings(self) -> dict[str, Any]:
        """The user's settings that belong to the image processor. The others are the processor's own."""
        return _for_images(type(self.inner), self.settings) if self.settings else {}

    def rgb(self, image: Image) -> "Picture":
        """The picture with its transparency resolved as this processor does it."""
        from PIL.Image import Image as Picture
        from PIL.Image import fromarray

        if (picture := image.picture()).mode == "RGB" and "transparency" not in picture.info:
            return picture
        converted = self.inner.image_processor.convert_to_rgb(picture)
        return converted if isinstance(converted, Picture) else fromarray(converted)

    def inputs(self, text: str, images: Sequence[Image]) -> dict[str, Any]:
        """The model's arguments for a text that has a placeholder for each image."""
        pictures = [list(map(self.rgb, images))]
        return dict(self.inner(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt"))

    def expansion(self, image: Image) -> Expansion:
        return _expansion(self.inner, self.token_id, image.size)

    def expand(self, text: str, images: Sequence[Image]) -> tuple[str, Callable[[int], int]]:
        """The text with each placeholder expanded, and a function from a position in the old text to that in it."""
        *before, last = text.split(self.placeholder)
        if len(before) != len(images):
            raise ValueError(
                f"the chat template of {self.name} writes `{self.placeholder}` {len(before)} times for {len(images)} "
                "images; remove that token from the text, and put images only in a user's message"
            )
        texts, width = [self.expansion(image).text for image in images], len(self.placeholder)
        starts = [end - width for end in accumulate(len(part) + width for part in before)]
        growth = [0, *accumulate(len(part) - width for part in texts)]
        expanded = "".join(part + added for part, added in zip(before, texts, strict=True)) + last
        return expanded, lambda place: place + growth[bisect_left(starts, place)]

    def collapse(self, ids: Array, images: Sequence[Image]) -> list[int]:
        """The ids with one placeholder for each image, as the template wrote them, for a server that expands them."""
        tokenizer, done, left = self.inner.tokenizer, list[int](), ids.tolist()
        encode = partial(tokenizer.encode, add_special_tokens=False)
        for text in (self.expansion(image).text for image in images):
            # Gemma's has blank lines around it, which are one token with any that adjoin them.
            lead, core, trail = text.partition(text.strip())
            own = encode(core)
            found = (i for i, token in enumerate(left) if token == own[0] and left[i : i + len(own)] == own)
            if (start := next(found, None)) is None:
                raise ValueError(f"the ids do not have an image's tokens as the processor of {self.name} writes them")
            before, left = left[:start], left[start + len(own) :]
            if lead:
                before[-1:] = encode(tokenizer.decode(before[-1:]).removesuffix(lead))
            if trail:
                left[:1] = encode(tokenizer.decode(left[:1]).removeprefix(trail))
            done += [*before, self.placeholder_id]
        return done + left

    def check(self, ids: Array, images: Sequence[Image]) -> None:
        """Raises ValueError unless the ids have the tokens of the images, as it writes them."""
        expected = sum(self.expansion(image).tokens for image in images)
        if (count := int(np.count_nonzero(ids == self.token_id))) != expected:
            raise ValueError(
                f"the ids have {count} image tokens, and the processor of {self.name} makes {expected} of these "
                "images; give the models that read the same ids the same `processor` settings"
            )


@lru_cache(KEPT_SIZES)
def _expansion(inner: Any, token_id: int, size: tuple[int, int]) -> Expansion:
    """It depends only on the size, so most images of a data set need no processing to be counted."""
    from PIL.Image import new

    options = {"add_special_tokens": False, "return_text_replacement_offsets": True}
    found = inner(text=[inner.image_token], images=[[new("RGB", size)]], **options)
    return Expansion(found["text_replacement_offsets"][0][0]["replacement"], found["input_ids"][0].count(token_id))


@lru_cache(4)
def _load(source: ModelConfig, given: str) -> Any:
    """`AutoProcessor` would also load the processor of videos, which needs torchvision."""
    settings, name = json.loads(given), source.model
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    with reading("processor of", name):
        stored, _ = transformers.ProcessorMixin.get_processor_dict(name, revision=source.revision)
        kind = getattr(transformers, stored.get("processor_class") or "", None)
        kind = kind or transformers.PROCESSOR_MAPPING[type(load_model_config(source))]
        # Pillow's pixels are the same on a machine that has torchvision and on one that has not.
        images = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **options)
        stored_images, _ = images.get_image_processor_dict(name, revision=source.revision)
        for_images = _for_images(kind, settings)
        parts = dict.fromkeys(kind.get_attributes()) | {
            "image_processor": images.from_dict(stored_images | for_images),  # as from an export's files
            "tokenizer": transformers.AutoTokenizer.from_pretrained(name, **options),
        }
        own = {key: value for key, value in (stored | settings).items() if key in inspect.signature(kind).parameters}
        inner = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**own | parts)
        # The processor passes these in each call, whatever the files say.
        fixed = inner._merge_kwargs(inner.valid_processor_kwargs)["images_kwargs"]
    known = images.to_dict().keys() | images.valid_kwargs.__annotations__.keys()
    if wrong := sorted(for_images.keys() - (known - fixed.keys())):
        raise InputError(f"processor.{wrong[0]}: the processor of {name} reads no such setting from its files")
    return inner


def _for_images(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    own = inspect.signature(kind).parameters.keys() - {"chat_template", *kind.get_attributes()}
    return {key: value for key, value in settings.items() if key not in own}
