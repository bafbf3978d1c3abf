"""Models that see images, against plain transformers and against the invariants."""

import asyncio

import numpy as np
import pytest
import torch

import image_passes
from engines.driving import generate, use
from image_passes import TOWER, conversations, samples_of, step
from mopd.base.errors import InputError
from mopd.config import ModelConfig, SamplingConfig
from mopd.data.images import images_of
from mopd.engines.base import Query, Request
from mopd.engines.torch import packed_decoding
from mopd.models import fast_paths, vision
from mopd.models.stored.model_files import copy_model_files
from mopd.samples.prompt import make_prompt
from mopd.text.tokenizer import Tokenizer
from mopd_trainer.ranks import Ranks
from ranked import run_ranks
from support import load_engine, load_tokenizer
from vision_models import IMAGE, SEEING, Plain, write_seeing

ALL = [*SEEING, "qwen2_5_vl"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    for kind in ALL:
        write_seeing(folder / kind, kind)
    return folder


@pytest.fixture(scope="module")
def chats(home):
    return conversations(home / "pictures")


@pytest.mark.parametrize("kind", ALL)
def test_ids_are_those_of_the_models_own_processor(home, chats, kind):
    tokenizer, plain = load_tokenizer(str(home / kind)), Plain(home / kind)
    for chat in chats[:-1]:
        prompt = tokenizer.encode_prompt(chat[:-1])
        assert prompt.tolist() == plain.inputs(chat[:-1])["input_ids"][0].tolist()
        ids, mask = tokenizer.encode_conversation(chat)
        assert ids.tolist() == plain.inputs(chat)["input_ids"][0, : len(ids)].tolist()
        assert tokenizer.inner.decode(ids[mask]) == "".join(f"{m['content']}<eos>" for m in chat[1::2])
        written = tokenizer.inner.decode(tokenizer.processor.collapse(prompt, images_of(chat)))
        assert written.removeprefix("<bos>") == tokenizer.template.prompt(chat[:-1]).removeprefix("<bos>")


@pytest.mark.parametrize("settings", [[], [TOWER], [TOWER, "training.pack=false"]], ids=str)
@pytest.mark.parametrize("kind", ALL)
def test_sfts_loss_and_gradient_are_those_of_plain_transformers(home, chats, kind, settings):
    chats = chats[:-1] if kind == "llava" else chats  # For text alone, its tokenizer and its processor differ.
    samples, plain = samples_of(home / kind, chats), Plain(home / kind)
    changes, loss = step(home / kind, samples, *settings)
    total = sum(sample.active_tokens for sample in samples)
    expected = sum(plain.loss(chat, s) * s.active_tokens / total for chat, s in zip(chats, samples, strict=True))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    language = {*plain.model.get_decoder().parameters(), plain.model.lm_head.weight}
    assert max(p.grad.abs().max() for p in plain.model.parameters() if p not in language and p.grad is not None) > 1e-3
    for name, weight in plain.model.named_parameters():
        learns = weight.grad is not None and (settings or weight in language)
        torch.testing.assert_close(changes[name], -weight.grad if learns else 0 * weight, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("way", ["packed", "in chunks", "static", "general"])
@pytest.mark.parametrize("kind", ALL)
def test_an_engine_samples_and_scores_as_plain_transformers(home, chats, monkeypatch, kind, way):
    monkeypatch.setenv(fast_paths.SWITCHED_OFF, "packing" if way == "general" else "")
    monkeypatch.setenv(fast_paths.SWITCHED_ON, "static_decoding" if way == "static" else "")
    monkeypatch.setattr(packed_decoding, "LEAST_CHUNK", 1)
    engine, plain = load_engine(str(home / kind), batch_tokens=7 if way == "in chunks" else 4096), Plain(home / kind)
    assert isinstance(engine._decoder, packed_decoding.PackedDecoder) == (way != "general")
    asked = [chat[:-1] for chat in (chats[:-1] if kind == "llava" else chats)]
    prompts = [make_prompt(chat, load_tokenizer(str(home / kind))) for chat in asked]

    async def answer(seed, prompt):
        said = await engine.generate(Request(prompt, 4 + seed, seed=seed))
        return said, await engine.score(Query(prompt, said.tokens, np.zeros((len(said.tokens), 0), np.int32)))

    results = use(engine, lambda: asyncio.gather(*(answer(*pair) for pair in enumerate(prompts))))
    for chat, (said, scores) in zip(asked, results, strict=True):
        expected = plain.logprobs(chat, said.tokens)[np.arange(len(said.tokens)), said.tokens]
        np.testing.assert_allclose(said.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scores[0], expected, atol=3e-5)


def test_a_model_never_samples_an_image_token_however_likely(tmp_path, chats):
    path = write_seeing(tmp_path, "llava")
    engine, prompt = load_engine(path), make_prompt(chats[0][:1], load_tokenizer(path))
    engine.model.module.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(IMAGE), 200))
    ways = [{"temperature": 0}, {}, {"top_k": 1}]
    for said in generate(engine, [Request(prompt, 6, candidates=1, **way) for way in ways]):
        assert set(said.candidates.ravel()) == {IMAGE}
        assert IMAGE not in said.tokens and -250 < said.logprobs.min() <= said.logprobs.max() < -150


def test_features_are_kept_within_a_bound_until_the_tower_changes(home, chats, monkeypatch):
    engine, tokenizer = load_engine(str(home / "llava")), load_tokenizer(str(home / "llava"))
    first, second = (Request(make_prompt(chat[:1], tokenizer), 1) for chat in chats[:2])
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


def test_two_ranks_make_the_step_of_one(home):
    run_ranks(image_passes, 2, home, home)
    whole = image_passes.all_steps(home, Ranks(torch.device("cpu")))
    for rank in (0, 1):
        for key, (changes, loss) in torch.load(home / f"rank-{rank}.pt").items():
            assert max(change.abs().max() for change in changes.values()) > 0.01
            torch.testing.assert_close(changes, whole[key][0], atol=2e-5, rtol=1e-3, msg=f"{key}: {{}}".format)
            assert loss == pytest.approx(whole[key][1], abs=1e-5)


def test_a_family_whose_images_reach_the_decoder_in_another_way_is_refused(tmp_path, chats):
    path = write_seeing(tmp_path, "qwen3_vl")
    with pytest.raises(InputError, match=r"cannot give images to a qwen3_vl model.*deepstack"):
        step(path, samples_of(path, chats))


def test_a_pass_that_differs_from_plain_transformers_is_refused(home, chats, monkeypatch):
    monkeypatch.setattr(vision.Vision, "ahead", lambda *_: None)
    with pytest.raises(InputError, match=r"cannot give images to a gemma3 model.*differs"):
        step(home / "gemma3", samples_of(home / "gemma3", chats))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvlm", {"do_image_splitting": False, "image_seq_len": 1, "max_image_size": {"longest_edge": 8}}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 128}}),
    ],
)
def test_a_processors_settings_are_kept_in_the_models_files(tmp_path, home, chats, kind, settings):
    source = ModelConfig(model=str(home / kind), processor=settings)
    copy_model_files(source, tokenizer := Tokenizer(source, SamplingConfig()), tmp_path)
    (tmp_path / "model.safetensors").symlink_to(home / kind / "model.safetensors")
    prompt, original = make_prompt(chats[0][:1], tokenizer), load_engine(str(home / kind))
    assert prompt.ids.tolist() == Plain(tmp_path).inputs(chats[0][:1])["input_ids"][0].tolist()
    [said] = generate(load_engine(str(tmp_path)), [Request(prompt, 1)])
    np.testing.assert_allclose(said.logprobs, Plain(tmp_path).logprobs(chats[0][:1], said.tokens)[0, said.tokens], 1e-5)

    async def with_other_settings():
        with pytest.raises(ValueError, match="the same `processor` settings"):
            await original.generate(Request(prompt, 1))

    use(original, with_other_settings)


@pytest.mark.parametrize(("kind", "key"), [("smolvlm", "do_image_spliting"), ("gemma3", "do_pan_and_scan")])
def test_a_setting_that_would_do_nothing_is_refused(home, chats, kind, key):
    tokenizer = Tokenizer(ModelConfig(model=str(home / kind), processor={key: True}), SamplingConfig())
    with pytest.raises(InputError, match=f"processor.{key}"):
        tokenizer.encode_prompt(chats[0][:1])


def test_images_and_their_tokens_must_go_together(home, chats, models):
    with pytest.raises(ValueError, match="reads only text"):
        load_tokenizer(models["student"]).encode_prompt(chats[0][:1])
    tokenizer, [message] = load_tokenizer(str(home / "qwen3_5")), chats[0][:1]
    with pytest.raises(ValueError, match="stands for an image, and there is none"):
        tokenizer.encode_prompt("What is <|image_pad|>?")
    with pytest.raises(ValueError, match="2 times for 1 images"):
        tokenizer.encode_prompt([message | {"content": "<image> and <|image_pad|>"}])
