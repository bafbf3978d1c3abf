"""Prompts with images, on which a server must agree with the torch engine."""

import asyncio
from dataclasses import replace

import numpy as np

from mopd.data.images import Image
from mopd.engines import Query, Request
from mopd.samples.prompt import make_prompt
from vision_models import EOS, write_picture


def prompts(folder, tokenizer):
    """The first two have the same ids. The third has a turned JPEG and a transparent PNG, and the last is text."""
    first, second = (Image.of(write_picture(folder / f"{seed}.png", seed, (40, 24))) for seed in (1, 2))
    turned = Image.of(write_picture(folder / "turned.jpg", 3, (64, 20), turned=True))
    clear = Image.of(write_picture(folder / "clear.png", 4, (30, 30), "RGBA"))
    said = [("<image>What?", [first]), ("<image>What?", [second]), ("Is <image> like <image>?", [turned, clear])]
    chats = [[{"role": "user", "content": text, "images": images}] for text, images in said]
    return [make_prompt(chat, tokenizer) for chat in [*chats, "What?"]]


def favouring(tokens, logit):
    """An `edit` that makes these tokens very likely, or very unlikely, whatever precedes them."""

    def edit(model):
        model.get_input_embeddings().weight[:, 0] = 1
        for layer in model.get_decoder().layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[tokens, 0], model.lm_head.weight[EOS] = 10 * logit, 0

    return edit


async def largest_difference(engine, local, shown, candidates):
    """Between the two engines' log-probabilities, over greedy and sampled answers, and each way to score them."""
    requests = [Request(p, 10, heat, candidates=candidates) for p in shown for heat in (0.0, 1.0)]
    ours, theirs = [], []
    for request, answer in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
        if not request.temperature:
            assert answer.tokens.tolist() == (await local.generate(request)).tokens.tolist()
        bare = Query(request.prompt, answer.tokens, answer.tokens[:, None][:, :0])
        stops = tuple({EOS, int(answer.tokens[0])})
        queries = [bare, replace(bare, top_k=5), replace(bare, stop_action=stops)]
        ours, theirs = [*ours, answer.logprobs], [*theirs, (await local.score(bare))[0]]
        if candidates:
            queries.append(replace(bare, candidates=answer.candidates))
            ours, theirs = [*ours, answer.candidate_logprobs], [*theirs, (await local.score(queries[-1]))[1]]
        for query in queries:
            ours, theirs = [*ours, *await engine.score(query)], [*theirs, *await local.score(query)]
    assert np.abs(theirs[0][0] - (await local.generate(requests[2])).logprobs[0]) > 1e-2, "the image has no effect"
    return max(np.abs(one - other).max(initial=0) for one, other in zip(ours, theirs, strict=True))
