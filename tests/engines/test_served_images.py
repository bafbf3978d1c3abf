"""What a server is sent of a prompt's images, and which servers are refused. The lanes have the real ones."""

import asyncio
import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as Pillow

from engines.served_teachers import call
from engines.shown import prompts
from mopd.base.errors import InputError, RunError
from mopd.config import ModelConfig
from mopd.engines import Query, Request, Served
from mopd.engines.sglang import images, replies
from mopd.prepare.checks.check import check
from openai_stand_in import table, true_scores
from support import WORDS, load_tokenizer, make_config, write_rows
from vision_models import IMAGE, write_picture, write_seeing

RESPONSE = np.array([9, 20, 7], np.int32)
TOKENS = 16  # of an image


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    path = write_seeing(tmp_path_factory.mktemp("llava"), "llava")
    return Served(ModelConfig(model=path), load_tokenizer(path))


@pytest.fixture
def seeing(server, llava):
    server.words = [llava.tokenizer.tokens.get(i, "") for i in range(len(WORDS))]
    server.expansion, server.max_logprobs = (IMAGE, TOKENS), 4
    return server


def configure(folder, models, model, *overrides):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "What?", "image": write_picture(folder / "a.png", 0).name}])
    domains = f"domains={{a: {{train: {rows}, holdout: null}}}}"
    return make_config(
        folder, models, f"student.model={model}", f"teachers={{a: {{model: {model}}}}}", domains, *overrides
    )


def decoded(url):
    assert url.startswith("data:image/png;base64,")
    return Pillow.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_a_teacher_gets_one_placeholder_and_one_upright_opaque_picture_for_each_image(seeing, llava, tmp_path):
    query = Query(prompt := prompts(tmp_path, llava.tokenizer)[2], RESPONSE, np.zeros((3, 0), np.int32), top_k=2)
    chosen, _, top = call(seeing, llava, lambda engine: engine.score(query))
    np.testing.assert_allclose(chosen, true_scores(prompt.ids, RESPONSE), atol=1e-5)
    assert top.tolist() == np.argsort(-table()[[prompt.ids[-1], *RESPONSE[:-1]]])[:, :2].tolist()
    [body] = seeing.requests
    turned, clear = (decoded(part["url"]) for part in body["content_parts"])
    assert body["token_ids"].count(IMAGE) == 2 and clear.mode == "RGB" and not turned.getexif()
    np.testing.assert_array_equal(turned, np.rot90(Pillow.open(tmp_path / "turned.jpg"), -1))
    with pytest.raises(ValueError, match="an image after a reply"):
        call(seeing, llava, lambda engine: engine.score(replace(query, response=np.array([9, IMAGE, 7], np.int32))))


def test_a_chat_has_each_image_in_its_place(seeing, llava, tmp_path):
    prompt = prompts(tmp_path, llava.tokenizer)[2]
    said = [{"role": "user", "content": "Is <image> like <image>?", "images": prompt.images}]
    call(seeing, llava, lambda engine: engine.generate(Request(prompt, 4, opening=said)), api="chat")
    [message] = seeing.requests[0]["messages"]
    parts = [part.get("text") or decoded(part["image_url"]["url"]).size for part in message.pop("content")]
    assert parts == ["Is ", (20, 64), " like ", (30, 30), "?"] and message == {"role": "user"}


def test_check_refuses_a_teachers_server_that_cannot_score_images_as_the_model_does(seeing, llava, models, tmp_path):
    engine = f"teachers.a.engine={json.dumps({'type': 'openai', 'url': seeing.url})}"
    config = configure(tmp_path, models, llava.source.model, engine, "objective.type=advantage")
    check(config)
    seeing.expansion = (IMAGE, TOKENS + 1)
    with pytest.raises(InputError, match=r"teachers\.a\.engine: .* tokens that are not the .* --mm-processor-kwargs"):
        check(config)
    seeing.expansion = None
    with pytest.raises(InputError, match=r"teachers\.a\.engine: .* 404.* start vLLM with --enable-scale-out"):
        check(config)


@pytest.mark.parametrize("role", ["rollout", "teachers.a"])
def test_check_refuses_sglang_for_a_model_whose_tokens_or_pixels_it_would_change(llava, models, tmp_path, role):
    config = configure(tmp_path, models, llava.source.model, f"{role}.engine={{type: sglang}}")
    with pytest.raises(InputError, match=rf"{role}\.engine: with images, SGLang .* type llava .* use the torch engine"):
        check(config, machine=False)


def test_sglangs_scores_of_all_of_a_spans_candidates_are_put_back_in_their_places(llava, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "SPAN_SCORES", 8)
    prompt, wanted = prompts(tmp_path, llava.tokenizer)[0], np.array([[30, 5], [5, 5], [8, 40]], np.int32)

    async def read(span, options):
        ids, before = options["token_ids_logprob"], [span.prompt.ids[-1], *span.response[:-1]]
        assert len(before) <= 2 and span.prompt.images == prompt.images
        given = table()[before][:, ids], np.tile(ids, (len(before), 1))
        return true_scores(span.prompt.ids, span.response), {replies.GIVEN: given}

    tokens, (scores, named) = asyncio.run(images.read_candidates(read, Query(prompt, RESPONSE, wanted), wanted))
    np.testing.assert_array_equal(tokens, true_scores(prompt.ids, RESPONSE))
    np.testing.assert_array_equal(scores, np.take_along_axis(table()[[prompt.ids[-1], *RESPONSE[:-1]]], wanted, 1))
    np.testing.assert_array_equal(named, wanted)
    with pytest.raises(RunError, match="read 0 tokens"):
        images.check_read({}, prompt, llava, "URL")
    with pytest.raises(InputError, match="use the torch engine"):
        asyncio.run(images.inputs(prompt, llava))
