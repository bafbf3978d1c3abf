"""The ids of messages with images, against each family's own processor."""

import json
import shutil

import numpy as np
import pytest
import torch

from engines.driving import generate, use
from mopd.base.errors import InputError
from mopd.config import ModelConfig, SamplingConfig
from mopd.data.images import images_of
from mopd.engines.base import Request
from mopd.models.stored.model_files import copy_model_files
from mopd.samples.prompt import make_prompt
from mopd.text.tokenizer import Tokenizer
from support import load_engine, load_tokenizer
from vision_models import BOS, IMAGE, TESTED, Plain


@pytest.mark.parametrize("kind", TESTED)
def test_ids_are_those_of_the_models_own_processor(seeing, pictured, kind):
    tokenizer, plain = load_tokenizer(str(seeing / kind)), Plain(seeing / kind)
    for chat in pictured:
        prompt = tokenizer.encode_prompt(chat[:-1])
        assert prompt.tolist() == plain.inputs(chat[:-1])["input_ids"][0].tolist()
        ids, mask = tokenizer.encode_conversation(chat)
        assert ids.tolist() == plain.inputs(chat)["input_ids"][0, : len(ids)].tolist()
        assert tokenizer.inner.decode(ids[mask]) == "".join(f"{m['content']}<eos>" for m in chat[1::2])
        written = tokenizer.inner.decode(tokenizer.processor.collapse(prompt, images_of(chat)))
        assert written.removeprefix("<bos>") == tokenizer.template.prompt(chat[:-1]).removeprefix("<bos>")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvlm", {"do_image_splitting": False, "image_seq_len": 1, "max_image_size": {"longest_edge": 8}}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 128}}),
    ],
)
def test_a_processors_settings_are_kept_in_the_models_files(tmp_path, seeing, pictured, kind, settings):
    source = ModelConfig(model=str(seeing / kind), processor=settings)
    copy_model_files(source, tokenizer := Tokenizer(source, SamplingConfig()), tmp_path)
    (tmp_path / "model.safetensors").symlink_to(seeing / kind / "model.safetensors")
    prompt, original = make_prompt(pictured[0][:1], tokenizer), load_engine(str(seeing / kind))
    assert prompt.ids.tolist() == Plain(tmp_path).inputs(pictured[0][:1])["input_ids"][0].tolist()
    [said] = generate(load_engine(str(tmp_path)), [Request(prompt, 1)])
    np.testing.assert_allclose(
        said.logprobs, Plain(tmp_path).logprobs(pictured[0][:1], said.tokens)[0, said.tokens], 1e-5
    )

    async def with_other_settings():
        with pytest.raises(ValueError, match="the same `processor` settings"):
            await original.generate(Request(prompt, 1))

    use(original, with_other_settings)


@pytest.mark.parametrize(("kind", "key"), [("smolvlm", "do_image_spliting"), ("gemma3", "do_pan_and_scan")])
def test_a_setting_that_would_do_nothing_is_refused(seeing, pictured, kind, key):
    tokenizer = Tokenizer(ModelConfig(model=str(seeing / kind), processor={key: True}), SamplingConfig())
    with pytest.raises(InputError, match=f"processor.{key}"):
        tokenizer.encode_prompt(pictured[0][:1])


def test_images_and_their_tokens_must_go_together(seeing, pictured, models):
    with pytest.raises(ValueError, match="reads only text"):
        load_tokenizer(models["student"]).encode_prompt(pictured[0][:1])
    tokenizer, [message] = load_tokenizer(str(seeing / "qwen3_5")), pictured[0][:1]
    twice = make_prompt([message | {"content": "<image><image>", "images": 2 * message["images"]}], tokenizer)
    with pytest.raises(ValueError, match="the same `processor` settings"):  # as if it made twice as many of each
        tokenizer.check_images(twice.ids, 2 * twice.images)
    with pytest.raises(ValueError, match="2 times for 1 images"):
        tokenizer.encode_prompt([message | {"content": "<image> and <|image_pad|>"}])


@pytest.mark.parametrize(("kind", "token"), [("qwen3_5", "<|image_pad|>"), ("smolvlm", "<image>")])
def test_a_row_of_text_may_spell_the_image_token(seeing, kind, token):
    tokenizer, plain = load_tokenizer(str(seeing / kind)), Plain(seeing / kind)
    prompt = make_prompt(chat := [{"role": "user", "content": f"What is {token}?"}], tokenizer)
    assert IMAGE in prompt.ids
    [said] = generate(load_engine(str(seeing / kind)), [Request(prompt, 1)])
    expected = plain.model(torch.tensor(prompt.ids)[None].long()).logits[0, -1].log_softmax(-1)[said.tokens[0]]
    assert said.logprobs[0] == pytest.approx(expected.item(), abs=1e-4)
    assert ["and no image" in caution for caution in tokenizer.cautions(chat, False)] == [True] * (token == "<image>")


@pytest.mark.parametrize("tokenizers", [None, "{{ messages[0].content }}"])
def test_rows_of_text_take_the_template_that_only_the_processor_has(tmp_path, seeing, pictured, tokenizers):
    """As in LLaVA's first files, it marks the replies, and leaves the first token to the processor."""
    shutil.copytree(seeing / "llava", tmp_path, dirs_exist_ok=True)
    turn = "{{ m.role }}:{% if m.role == 'user' %}{{ m.content[0].text }}{% else %}{% generation %}"
    turn += "{{ m.content[0].text }}<eos>{% endgeneration %}{% endif %}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "chat_template.jinja").unlink()
    if tokenizers:
        (tmp_path / "chat_template.jinja").write_text(tokenizers)
    tokenizer, plain, chat = load_tokenizer(str(tmp_path)), Plain(tmp_path), pictured[-1]
    assert tokenizer.encode_prompt(chat[0]["content"]).tolist() == plain.inputs(chat[:1])["input_ids"][0].tolist()
    ids, mask = tokenizer.encode_conversation(chat)
    assert ids[0] == BOS and ids.tolist() == plain.inputs(chat)["input_ids"][0].tolist()
    assert tokenizer.inner.decode(ids[mask]) == chat[1]["content"] + "<eos>"
