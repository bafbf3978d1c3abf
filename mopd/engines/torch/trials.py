"""Chooses a decoder as an engine starts, by the checks that each passes."""

from collections.abc import Collection
from functools import partial
from itertools import product

import numpy as np
import torch

from mopd.base.logs import log
from mopd.engines.base import Request
from mopd.engines.stream import Stream
from mopd.engines.torch import lookups
from mopd.engines.torch.caches import Cache, StaticCache
from mopd.engines.torch.decoding import Decoder
from mopd.engines.torch.graphs import Graphs
from mopd.engines.torch.packed_decoding import PackedDecoder
from mopd.engines.torch.routes import routes_fault
from mopd.models import fast_paths
from mopd.models.batch import Batch, Pair
from mopd.models.model import CausalModel
from mopd.text.tokenizer import Tokenizer

PACKED, STATIC, COMPILED, GRAPHS = "packed_decoding", "static_decoding", "compiled_decoding", "cuda_graphs"
GRAPH_DEVICES = ("cuda",)
# A typical log-probability's magnitude, in nats. A decoder's error tolerance is a fraction of this.
TYPICAL_LOGPROB = 4
PADDING = 4
# So that one of the trial's prompts is read in two chunks.
CHUNK = 5


def best_decoder(model: CausalModel, tokenizer: Tokenizer, kept_tokens: int, tunes: bool) -> Decoder | PackedDecoder:
    """The fastest decoder that passes its checks. Only with `tunes` does it try those that are made for GPUs."""
    if model.packs and not model.switch:  # When LongRoPE switches, only the general decoder reads a row again.
        cache = lookups.LookupCache if lookups.serves(model.device, model.module.dtype) else Cache
        trial = partial(_fault, PackedDecoder(model, cache(), chunk=CHUNK), model, tokenizer, model.trial, [2, 4, 3])
        if fast_paths.passes(PACKED, trial):
            return (tunes and _tuned_decoder(model, tokenizer, kept_tokens)) or PackedDecoder(model, cache())
    return _general_decoder(model, tokenizer)


def _tuned_decoder(model: CausalModel, tokenizer: Tokenizer, kept_tokens: int) -> PackedDecoder | None:
    """Returns a decoder that uses static shapes, compilation and CUDA graphs, each only if it passes its check."""

    def static(paths: Collection[str], on_trial: bool) -> PackedDecoder:
        graphs = partial(Graphs, model.device, on_trial) if GRAPHS in paths else None
        cache = StaticCache(0 if on_trial else kept_tokens, graphs)
        return PackedDecoder(model, cache, COMPILED if COMPILED in paths else None)

    paths: list[str] = []
    for name in (STATIC, COMPILED, GRAPHS) if model.device.type in GRAPH_DEVICES else (STATIC, COMPILED):
        trial = partial(_fault, static([*paths, name], on_trial=True), model, tokenizer, model.trial, [2, 7, 12])
        if fast_paths.wanted(name, model.device) and fast_paths.passes(name, trial):
            paths.append(name)
        elif name == STATIC:
            return None
    return static(paths, on_trial=False)


def _general_decoder(model: CausalModel, tokenizer: Tokenizer) -> Decoder:
    """The fastest decoder under which each sample has the scores that it has alone.

    It gives up padding first, then the cache, and at last batches.
    """
    if model.takes_left_padding and (cause := _padding_fault(model)):
        log.warning("decoding_without_padding", cause=cause)
        model.takes_left_padding = False
    paddings = [True, False] if model.takes_left_padding else [False]
    for caches, pads in product((True, False) if model.takes_batches else (), paddings):
        model.takes_left_padding = pads
        try:
            decoder = Decoder(model, caches)
            cause = _fault(decoder, model, tokenizer, model.uneven, [2, 4, 3])
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            cause = fast_paths.failure(error)
        if not cause:
            return decoder
        log.warning("decoder_replaced", padding=pads, cache=caches, cause=cause)
    model.takes_batches = False
    return Decoder(model, caches=False)


@torch.inference_mode()
def _fault(
    decoder: Decoder | PackedDecoder, model: CausalModel, tokenizer: Tokenizer, trial: list[Pair], limits: list[int]
) -> str | None:
    """Checks a decoder by rescoring its own tokens. Rounding could make a second decoder sample different ones.

    The prompts take turns with the `limits` on their answers, so that rows leave a batch while others go on.
    """
    prompts = [sample.prompt for sample in trial]
    requests = [
        Request(prompt, limits[i % len(limits)], seed=i, candidates=2, routes_from=0)
        for i, prompt in enumerate(prompts)
    ]
    streams = [Stream(request, tokenizer, context=2**30) for request in requests]
    for part in decoder.plan(streams, 2**30):
        decoder.prefill(part)
    while not all(stream.done for stream in streams):
        decoder.step()
    answers = [stream.result() for stream in streams]
    batch = model.batch([Pair(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)])
    scores = model.logprobs(model.states(batch)).cpu().numpy()
    ids = np.concatenate([np.c_[answer.tokens, answer.candidates] for answer in answers])
    said = np.concatenate([np.c_[answer.logprobs, answer.candidate_logprobs] for answer in answers])
    gap = float(np.sqrt(np.square(said - np.take_along_axis(scores, ids, 1)).mean()))
    if gap <= TYPICAL_LOGPROB * fast_paths.TOLERANCES[model.module.dtype]:
        return routes_fault(model.routers, answers, batch.places)
    return f"its log-probabilities differ from those of a scoring pass by {gap:.3g} nats"


@torch.inference_mode()
def _padding_fault(model: CausalModel) -> str | None:
    """Compares a first token's state with and without padding before it.

    Both are rows of one pass, and attend to one place, so they are rounded alike. That shows a leak even in bf16.
    """
    ids = torch.zeros(2, PADDING + 1, dtype=torch.long, device=model.device)
    mask = torch.ones_like(ids)
    ids[0, 0] = ids[1, -1] = int(model.trial[0].prompt.ids[0])
    mask[1, :-1] = 0
    hidden, _ = model.forward(Batch(ids, (mask.cumsum(1) - 1).clamp(min=0), mask))
    strict = torch.float32 if hidden.dtype == torch.float32 else torch.float16
    return fast_paths.disagreement([hidden[1, -1]], [hidden[0, 0]], strict)
