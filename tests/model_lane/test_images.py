"""Models that see images, against plain transformers and against the invariants."""

import asyncio
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import image_passes
from engines.driving import generate, use
from image_passes import TOWER, UNUSUAL, samples_of, step
from mopd.base.errors import InputError
from mopd.data import images
from mopd.engines.base import Query, Request
from mopd.engines.torch import drawing, packed_decoding
from mopd.models import fast_paths, vision
from mopd.samples.prompt import make_prompt
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from support import load_engine, load_tokenizer
from vision_models import IMAGE, TESTED, Plain, write_picture, write_seeing


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*product(TESTED, [[TOWER]]), *product(UNUSUAL, [[], [TOWER, "training.pack=false"]])],
    ids=str,
)
def test_sfts_loss_and_gradient_are_those_of_plain_transformers(seeing, pictured, kind, settings):
    samples, plain = samples_of(seeing / kind, pictured), Plain(seeing / kind)
    changes, loss = step(seeing / kind, samples, *settings)
    total = sum(sample.active_tokens for sample in samples)
    expected = sum(plain.loss(chat, s) * s.active_tokens / total for chat, s in zip(pictured, samples, strict=True))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    language = {*plain.model.get_decoder().parameters(), plain.model.lm_head.weight}
    assert max(p.grad.abs().max() for p in plain.model.parameters() if p not in language and p.grad is not None) > 1e-3
    for name, weight in plain.model.named_parameters():
        learns = weight.grad is not None and (settings or weight in language)
        torch.testing.assert_close(changes[name], -weight.grad if learns else 0 * weight, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "way"), [*product(TESTED, ["packed"]), *product(UNUSUAL, ["in chunks", "general"]), ("qwen3_5", "static")]
)
def test_an_engine_samples_and_scores_as_plain_transformers(seeing, pictured, monkeypatch, kind, way):
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, "packing" if way == "general" else "")
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding" if way == "static" else "")
    monkeypatch.setattr(packed_decoding, "LEAST_CHUNK", 1)
    engine, plain = (
        load_engine(str(seeing / kind), batch_tokens=7 if way == "in chunks" else 4096),
        Plain(seeing / kind),
    )
    assert isinstance(engine._decoder, packed_decoding.PackedDecoder) == (way != "general")
    asked = [chat[:-1] for chat in pictured]
    prompts = [make_prompt(chat, load_tokenizer(str(seeing / kind))) for chat in asked]

    async def answer(seed, prompt):
        said = await engine.generate(Request(prompt, 4 + seed, seed=seed))
        return said, await engine.score(Query(prompt, said.tokens, np.zeros((len(said.tokens), 0), np.int32)))

    results = use(engine, lambda: asyncio.gather(*(answer(*pair) for pair in enumerate(prompts))))
    for chat, (said, scores) in zip(asked, results, strict=True):
        expected = plain.logprobs(chat, said.tokens)[np.arange(len(said.tokens)), said.tokens]
        np.testing.assert_allclose(said.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scores[0], expected, atol=3e-5)


def test_a_model_never_samples_an_image_token_however_likely(tmp_path, pictured):
    path = write_seeing(tmp_path, "llava")
    engine, prompt = load_engine(path), make_prompt(pictured[0][:1], load_tokenizer(path))
    engine.model.module.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(IMAGE), 200))
    ways = [{"temperature": 0}, {}, {"top_k": 1}]
    for said in generate(engine, [Request(prompt, 6, candidates=1, **way) for way in ways]):
        assert set(said.candidates.ravel()) == {IMAGE}
        assert IMAGE not in said.tokens and -250 < said.logprobs.min() <= said.logprobs.max() < -150


def test_the_other_tokens_are_drawn_in_their_proportions_with_one_pass_over_the_vocabulary(seeing):
    model, rows = load_engine(str(seeing / "gemma3")).model, 4000
    logits = torch.randn(model.vocabulary, generator=torch.Generator().manual_seed(0))
    logits[model.unsampled], model.logits = 5, lambda hidden: logits.expand(len(hidden), -1)
    allowed = logits.index_fill(0, model.unsampled, -torch.inf)

    def shares(temperature, top_k):
        settings = torch.tensor([[temperature, top_k or np.inf, 1, (n + 0.5) / rows] for n in range(rows)])
        with torch.profiler.profile() as profile:
            picked = drawing.pick(model, torch.zeros(rows, 1), settings, drawing.Method(2, False, True, top_k))
        calls = {event.key: event.count for event in profile.key_averages()}
        assert (calls["aten::log_softmax"], calls["aten::topk"]) == (1, 1 + bool(top_k))
        assert set(picked[:, 0, 1:].unique().tolist()) == set(model.unsampled.tolist())
        torch.testing.assert_close(picked[:, 1], logits.log_softmax(0)[picked[:, 0].long()])
        return picked[:, 0, 0].long().bincount(minlength=model.vocabulary) / rows

    for temperature, top_k, most in [(1, 0, model.vocabulary), (1, 3, 3), (0, 0, 1)]:
        expected = allowed.where(allowed >= allowed.topk(most).values[-1], -torch.inf).softmax(0)
        torch.testing.assert_close(shares(temperature, top_k), expected, atol=1 / rows, rtol=0)


def test_an_engine_decodes_an_image_once_and_a_broken_one_fails_only_its_call(tmp_path, seeing, monkeypatch):
    engine, tokenizer = load_engine(str(seeing / "llava")), load_tokenizer(str(seeing / "llava"))
    files = [write_picture(tmp_path / name, 90 + n, (64, 64)) for n, name in enumerate(["a.png", "b.jpg", "c.jpg"])]
    files[2].write_bytes(files[2].read_bytes()[:-500])
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda image: decoded.append(image.source) or decode(image))
    monkeypatch.setattr(images, "DECODED_BYTES", 0)  # It keeps one picture.

    def request(file, cut=None):
        prompt = make_prompt([{"role": "user", "content": "<image>", "images": [images.Image.of(file)]}], tokenizer)
        return Request(replace(prompt, ids=prompt.ids[:cut]), 1)

    async def main():
        with pytest.raises(ValueError, match="0 image tokens"):
            await engine.generate(request(files[2], cut=2))
        assert not decoded
        with pytest.raises(ValueError, match=r"c\.jpg is damaged"):
            await engine.generate(request(files[2]))
        await engine.generate(request(write_picture(tmp_path / "first.png", 89)))  # The model is tried on others.
        decoded.clear()
        for file in 3 * files[:2]:
            await engine.generate(request(file))

    use(engine, main)
    assert decoded == files[:2]


def test_features_are_kept_within_a_bound_until_the_tower_changes(seeing, pictured, monkeypatch):
    engine, tokenizer = load_engine(str(seeing / "llava")), load_tokenizer(str(seeing / "llava"))
    first, second = (Request(make_prompt(chat[:1], tokenizer), 1) for chat in pictured[:2])
    weights, passes = {name: p.detach().clone() for name, p in engine.model.module.named_parameters()}, []
    monkeypatch.setattr(vision, "KEPT_BYTES", 16 * 32 * 4)  # one image's

    async def tower_passes(request, changed=None):
        if changed:
            next(tensor for name, tensor in weights.items() if changed in name).add_(0.1)
            await engine.load(weights, 1)
        passes.clear()
        await engine.generate(request)
        return len(passes)

    async def main():
        await engine.generate(first)
        engine.model.module.model.vision_tower.register_forward_hook(lambda *_: passes.append(1))
        calls = [(first,), (first, "lm_head"), (first, "projector"), (second,), (first,)]
        return [await tower_passes(*call) for call in calls]

    assert use(engine, main) == [0, 0, 1, 1, 1]


def test_two_ranks_make_the_step_of_one(seeing):
    run_ranks(image_passes, 2, seeing, seeing)
    whole = image_passes.all_steps(seeing, Ranks(torch.device("cpu")))
    for rank in (0, 1):
        for key, (changes, loss) in torch.load(seeing / f"rank-{rank}.pt").items():
            assert max(change.abs().max() for change in changes.values()) > 0.01
            if "bf16" in key:  # Its rounding does depend on the partition.
                ours, theirs = (torch.cat([t.flatten() for t in part.values()]) for part in (changes, whole[key][0]))
                assert (ours - theirs).norm() < 0.1 * theirs.norm()
                continue
            torch.testing.assert_close(changes, whole[key][0], atol=2e-5, rtol=1e-3, msg=f"{key}: {{}}".format)
            assert loss == pytest.approx(whole[key][1], abs=1e-5)


def test_a_family_whose_images_reach_the_decoder_in_another_way_is_refused(seeing, pictured, monkeypatch):
    monkeypatch.setattr(vision, "CARRIED", vision.CARRIED - {vision.DEEP})
    with pytest.raises(InputError, match=r"cannot give images to a qwen3_vl model.*deepstack"):
        step(seeing / "qwen3_vl", samples_of(seeing / "qwen3_vl", pictured))


def test_a_pass_that_differs_from_plain_transformers_is_refused(seeing, pictured, monkeypatch):
    monkeypatch.setattr(vision.Vision, "ahead", lambda *_: None)
    with pytest.raises(InputError, match=r"cannot give images to a gemma3 model.*differs"):
        step(seeing / "gemma3", samples_of(seeing / "gemma3", pictured))
