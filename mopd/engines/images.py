"""A prompt's images as a server gets them."""

import asyncio
import base64
import io
from functools import lru_cache

from mopd.data.images import Image
from mopd.engines.base import Query
from mopd.samples.prompt import Prompt
from mopd.text.tokenizer import Tokenizer


async def data_url(image: Image, tokenizer: Tokenizer) -> str:
    return await asyncio.to_thread(_data_url, image, tokenizer)


async def for_server(prompt: Prompt, tokenizer: Tokenizer) -> tuple[list[int], list[str]]:
    """The ids with one placeholder for each image, which the server expands again, and the images."""
    urls = [await data_url(image, tokenizer) for image in prompt.images]
    return tokenizer.processor.collapse(prompt.ids, prompt.images), urls


def check_scorable(query: Query, tokenizer: Tokenizer) -> None:
    """A server may be given only the start of a response, and must then find a place for every image."""
    if query.prompt.images and tokenizer.processor.token_id in query.response:
        raise ValueError("a server cannot score a row that shows an image after a reply; use the torch engine")


@lru_cache(maxsize=8)  # The samples of a group, and the pieces of an answer, show the same images.
def _data_url(image: Image, tokenizer: Tokenizer) -> str:
    """An upright RGB PNG, since servers have their own ways with transparency, and SGLang its own JPEG decoder."""
    picture, file = tokenizer.processor.rgb(image).copy(), io.BytesIO()
    picture.info = {}  # Pillow would write a transparent colour into the file.
    picture.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
