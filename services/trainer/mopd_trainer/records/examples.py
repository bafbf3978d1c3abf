"""An update's samples, or a few of them, written so that they can be read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from mopd.base.run_folder import to_json, write_text
from mopd.samples.encoding import TURNS
from mopd.samples.sample import Outlines, Sample
from mopd.text.tokenizer import Tokenizer

EXAMPLES = 32
SPELT_OUT_TOKENS = 1024
THUMBNAILS = 8  # of one example
REPEATS = re.compile(r"(<[^<>]{1,40}>)\1{3,}")  # An image takes hundreds of one token.
SHOWN = ("mask", "versions", "logprobs", "teacher_logprobs", TURNS)


def write_examples(path: Path, groups: Sequence[Outlines], tokenizer: Tokenizer) -> None:
    by_domain = defaultdict(list)
    for sample, *_ in groups:
        by_domain[sample.domain].append(sample)
    in_turns = [sample for sample in chain(*zip_longest(*by_domain.values())) if sample]
    write_text(path, "".join(to_json(_describe(sample.read(SHOWN), tokenizer)) for sample in in_turns[:EXAMPLES]))


def write_rollouts(path: Path, groups: Sequence[Outlines], tokenizer: Tokenizer) -> None:
    """Every sample, with its tokens and their scores."""
    samples = (sample.read(SHOWN) for group in groups for sample in group)
    lines = (
        _texts(sample, tokenizer)
        | {"prompt_ids": sample.prompt.ids.tolist(), "response_ids": sample.response.tolist()}
        | {name: values.tolist() for name in SHOWN if (values := sample.arrays.get(name)) is not None}
        for sample in samples
    )
    write_text(path, "".join(map(to_json, lines)))


def _texts(sample: Sample, tokenizer: Tokenizer) -> dict[str, Any]:
    prompt = tokenizer.decode(sample.prompt.ids)
    return {
        "id": sample.id,
        "domain": sample.domain,
        "prompt": REPEATS.sub(_counted, prompt) if sample.prompt.images else prompt,
        **({"images": list(map(str, sample.prompt.images))} if sample.prompt.images else {}),
        "response": tokenizer.decode(sample.response),
        "reward": sample.reward,
        "metrics": sample.metrics,
        "truncated": sample.truncated,
        **({"turns": sample.turns} if sample.turns else {}),
    }


def _counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]}*{len(repeats[0]) // len(repeats[1])}"


def _describe(sample: Sample, tokenizer: Tokenizer) -> dict[str, Any]:
    example = _texts(sample, tokenizer)
    if images := sample.prompt.images[:THUMBNAILS]:
        example["thumbnails"] = [image.thumbnail() for image in images]
    if sample.logprobs is None or sample.teacher_logprobs is None:
        return example
    gaps = zip((sample.logprobs - sample.teacher_logprobs)[:SPELT_OUT_TOKENS].tolist(), sample.mask, strict=False)
    return example | {
        "tokens": tokenizer.pieces(sample.response[:SPELT_OUT_TOKENS].tolist()),
        "disagreement": [round(gap, 3) if active else None for gap, active in gaps],
        "length": len(sample.response),
    }
