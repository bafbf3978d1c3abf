"""Images on an SGLang server, which runs the model's processor itself."""

import json
import math
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from mopd.base.arrays import Array
from mopd.base.errors import InputError, RunError
from mopd.config import ModelConfig
from mopd.engines.base import Query, Served
from mopd.engines.images import for_server
from mopd.engines.sglang import replies
from mopd.hub import load_model_config
from mopd.samples.prompt import Prompt
from mopd.text.processor import Processor

# SGLang expands these models' placeholders among the ids that it is sent. It decodes Gemma 3's ids and tokenises them
# again, has its own ways with the pixels of LLaVA and Qwen2-VL, and takes only text with SmolVLM's images.
KEEPS_IDS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# The most scores that one call asks for, where each position gets those of every position's candidates.
SPAN_SCORES = 2**18

# Scores a query with these options. It returns the log-probabilities of the response, and the metadata.
Read = Callable[[Query, dict[str, Any]], Awaitable[tuple[Array, Any]]]


@cache
def check_model(source: ModelConfig) -> None:
    if (kind := load_model_config(source).model_type) not in KEEPS_IDS:
        raise InputError(
            f"with images, SGLang does not read the exact tokens and pixels that a model of type {kind} is trained on; "
            f"use the torch engine, or a model of one of the types {', '.join(KEEPS_IDS)}"
        )


def flags(served: Served) -> list[str]:
    """They change nothing for text."""
    if load_model_config(served.source).model_type not in KEEPS_IDS:
        return []
    # Without the first, the server looks for images in the decoded text, where an answer may spell `<image>`.
    found = ["--enable-token-space-processor", "--image-processor-backend", "pil"]
    settings = _settings(served.tokenizer.processor)
    return [*found, "--mm-process-config", json.dumps({"image": settings})] if settings else found


def check_settings(served: Served, url: str, info: dict[str, Any]) -> None:
    """Other settings may change the pixels and leave the ids as they are, which no reply would show."""
    theirs = (info.get("mm_process_config") or {}).get("image") or {}
    if served.tokenizer.processor.settings and theirs != _settings(served.tokenizer.processor):
        raise InputError(f"SGLang at {url} has other `processor` settings; start it with {shlex.join(flags(served))}")


def _settings(processor: Processor) -> dict[str, Any]:
    """The server passes them in each call, where `min_pixels` and `max_pixels` must be given as `size`."""
    if not processor.settings:
        return {}
    ours = json.loads(processor.inner.image_processor.to_json_string())
    return {key: ours[key] for key in sorted({"size", *processor.image_settings} - {"min_pixels", "max_pixels"})}


async def inputs(prompt: Prompt, served: Served) -> dict[str, Any]:
    """A request's `logprob_start_len` counts the prompt's own ids, and not these."""
    if not prompt.images:
        return {"input_ids": prompt.ids.tolist()}
    check_model(served.source)  # `mopd eval` and `mopd generate` come here with no check of the run.
    ids, urls = await for_server(prompt, served.tokenizer)
    return {"input_ids": ids, "image_data": urls, "return_prompt_token_ids": True}


def check_read(reply: dict[str, Any], prompt: Prompt, served: Served, url: str) -> None:
    """A server with other settings expands an image in another way, and one with no tower ignores it."""
    if prompt.images and (read := reply.get("prompt_token_ids") or []) != prompt.ids.tolist():
        raise RunError(
            f"SGLang at {url} read {len(read)} tokens that are not the {len(prompt)} of a prompt with images; "
            f"start it with {shlex.join(flags(served))}"
        )


async def read_candidates(read: Read, query: Query, wanted: Array) -> tuple[Array, replies.Table | None]:
    """The response's scores, and those of the `wanted` ids [T, K]. It asks for all of a span's ids at each position.

    With images the server refuses a list of ids for each position. It wants as many lists as there are tokens after
    `logprob_start_len`, and counts those both before and after it expands the placeholders.
    """
    length, parts = math.isqrt(SPAN_SCORES // wanted.shape[1]), []
    for start in range(0, len(wanted), length):  # In turn, so that the server's cache has all that precedes a span.
        prompt, own = query.prompt.followed_by(query.response[:start]), wanted[start : start + length]
        span, ids = replace(query, prompt=prompt, response=query.response[start : start + length]), np.unique(own)
        tokens, meta = await read(span, {"token_ids_logprob": ids})
        if not (found := replies.given(meta)) or found[0].shape != (len(own), len(ids)):
            return tokens, None
        parts.append([tokens, *(np.take_along_axis(table, np.searchsorted(ids, own), 1) for table in found)])
    tokens, scores, named = map(np.concatenate, zip(*parts, strict=True))
    return tokens, (scores, named)
