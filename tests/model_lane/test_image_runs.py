"""The invariants of a run, on rows with images. Domain `a` has them, and `b` has only text."""

import asyncio
from itertools import product

import numpy as np
import pytest
import transformers
import yaml

import rig as rigging
from engines.driving import use
from image_passes import TOWER, conversations, learner_of
from launch.whole_runs import assert_whole
from launching import read_json, write_config
from models.quantized import by_transformers, query, teacher_engine
from mopd.base.errors import InputError
from mopd.config import TeacherConfig
from mopd.config.config_file import load_config
from mopd.engines.base import Query
from mopd.evaluation.loading import KnownModels
from mopd.prepare.checks.check import check
from mopd.runs.stored_models import described_teachers
from mopd.samples.prompt import make_prompt
from mopd.tasks import TASKS
from support import load_engine, load_tokenizer, puzzle_rows, recipe, write_rows
from vision_models import BOS, EOS, IMAGE, SEEING, TEXT, Plain, write_picture, write_seeing


def write_run(folder, student, teacher):
    tree = recipe(folder, {"student": student, "left": teacher, "right": teacher})
    pictures = [write_picture(folder / f"{seed}.png", seed, (16 + 8 * seed, 24)).name for seed in range(3)]
    for split, count in (("train", 20), ("dev", 2)):
        rows = [row | {"prompt": f"{split} {n // 2}"} for n, row in enumerate(puzzle_rows(count, 0))]
        write_rows(folder / f"a-{split}.jsonl", [row | {"images": pictures[n % 3 :]} for n, row in enumerate(rows)])
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return folder / "run.yaml"


def updates(monkeypatch, config, count):
    monkeypatch.setattr(rigging, "make_learner", learner_of)
    monkeypatch.setitem(TASKS, "countdown", lambda label: lambda text: sum(text.encode()) % 2)

    async def main():
        async with rigging.rig(config) as system:
            return [await system.update() for _ in range(count)]

    return asyncio.run(main())


@pytest.mark.parametrize("kind", SEEING)
def test_a_student_that_is_its_own_teacher_has_nothing_to_learn(tmp_path, monkeypatch, kind):
    model = write_seeing(tmp_path / "model", kind)
    config = load_config(write_run(tmp_path, model, model), ["objective.type=topk_kl", TOWER])
    [(row, samples)] = updates(monkeypatch, config, 1)
    assert {len(sample.prompt.images) for sample in samples} == {0, 1, 2, 3}
    for sample in samples:
        np.testing.assert_allclose(sample.teacher_logprobs, sample.logprobs, atol=3e-5)
    assert abs(row["reverse_kl"]) < 1e-5 and row["grad_norm"] < 1e-4


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvlm", ["objective={type: grpo, group_size: 4}", TOWER]),
        ("qwen3_5", ["objective={type: grpo, group_size: 4}", "student.lora.rank=4"]),
        ("gemma3", ["objective.type=ppo", TOWER]),
        ("llava", ["objective.type=advantage"]),
    ],
)
def test_the_sampler_agrees_with_the_trainer_after_every_update(tmp_path, monkeypatch, kind, settings):
    student, teacher = (write_seeing(tmp_path / str(seed), kind, seed) for seed in (0, 1))
    for row, _ in updates(monkeypatch, load_config(write_run(tmp_path, student, teacher), settings), 2):
        assert row["logprob_mismatch"] < 1e-5 and row["grad_norm"] > 0.01


def test_a_run_on_two_ranks_from_a_merge_trains_each_prompt_once_and_exports_what_it_served(tmp_path, train):
    student, teacher = (write_seeing(tmp_path / str(seed), "qwen3_5", seed) for seed in (0, 1))
    settings = ["training.ranks=2", "training.updates=2", "training.max_lag=0", "student.merge.scale=0.1", TOWER]
    train(write_run(tmp_path, student, teacher), *settings)
    assert_whole(tmp_path / "run", updates=2, max_lag=0)
    export, chat = str(tmp_path / "run/model"), conversations(tmp_path / "pictures")[3][:1]
    engine, response = load_engine(export), np.arange(10, 14)
    query = Query(make_prompt(chat, load_tokenizer(export)), response, np.zeros((4, 0), np.int32))
    expected = Plain(export).logprobs(chat, response)[range(4), response]
    np.testing.assert_allclose(use(engine, lambda: engine.score(query))[0], expected, atol=3e-5)


def test_a_tower_cannot_be_trained_on_text_or_through_an_adapter(tmp_path, models, train):
    with pytest.raises(InputError, match="no row has an image"):
        train(write_config(tmp_path, models), TOWER)
    with pytest.raises(InputError, match="an adapter leaves the tower frozen"):
        train(write_config(tmp_path, models), TOWER, "student.lora.rank=4")


SMALL = {"size": {"shortest_edge": 64, "longest_edge": 128}}


def test_the_reference_of_a_kl_penalty_must_see_what_the_student_sees(tmp_path):
    model = write_seeing(tmp_path / "model", "qwen3_5")
    settings = ["objective={type: grpo, group_size: 4, kl_coeff: 0.1, reference: left}", f"student.processor={SMALL}"]
    with pytest.raises(InputError, match=r"teachers\.left\.processor"):
        load_config(write_run(tmp_path, model, model), settings)
    load_config(tmp_path / "run.yaml", [*settings, f"teachers.left.processor={SMALL}"])


def test_an_exported_adapter_keeps_the_settings_of_its_processor(tmp_path, train):
    model, adapter = write_seeing(tmp_path / "model", "qwen3_5"), str(tmp_path / "run/adapter")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    tree = {"output": "run", "objective": {"type": "sft"}, "domains": {"a": {"train": "rows.jsonl"}}}
    tree |= {"student": {"model": model, "lora": {}, "processor": SMALL}, "training": {"updates": 1}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    train(tmp_path / "run.yaml")
    config = load_config(tmp_path / "run.yaml", ["student.processor=null"])
    assert KnownModels(config.student, {}, config.rollout.engine).find_source(adapter)[0].processor == SMALL
    for given, expected in [(None, SMALL), ({}, {})]:
        assert described_teachers({"t": TeacherConfig(model=adapter, processor=given)})["t"].processor == expected
    with pytest.raises(InputError, match=r"teachers\.t: .*was trained with `processor: .*128"):
        described_teachers({"t": TeacherConfig(model=model, adapter=adapter)})


@pytest.mark.parametrize("role", ["student", r"teachers\.left"])
def test_the_check_refuses_a_family_whose_layers_attend_to_the_tower(tmp_path, role):
    usual, other = (write_seeing(tmp_path / name, "llava") for name in ("usual", "other"))
    text = TEXT | {"vocab_size": 80, "pad_token_id": 0, "bos_token_id": BOS, "eos_token_id": EOS}
    tower = {"hidden_size": 16, "intermediate_size": 16, "vision_output_dim": 96}
    transformers.MllamaConfig(text_config=text, vision_config=tower, image_token_index=IMAGE).save_pretrained(other)
    path = write_run(tmp_path, *((other, usual) if role == "student" else (usual, other)))
    with pytest.raises(InputError, match=rf"{role}.*cannot give images to a mllama model.*cross_attention_states"):
        check(load_config(path), machine=False)


@pytest.mark.parametrize(("kind", "quantize"), [*product(SEEING, ["nf4"]), ("qwen3_5", "int8")])
def test_a_quantised_model_sees_images_as_in_transformers(seeing, pictured, kind, quantize):
    path, chat, response = str(seeing / kind), pictured[3][:1], np.arange(10, 14)
    engine, plain = teacher_engine(path, quantize), Plain(path)
    original = plain.logprobs(chat, response)[range(4), response]
    plain.model = by_transformers(path, quantize, auto=transformers.AutoModelForImageTextToText)
    expected = plain.logprobs(chat, response)[range(4), response]
    scores, *_ = use(engine, lambda: engine.score(query(make_prompt(chat, load_tokenizer(path)), response)))
    np.testing.assert_allclose(scores, expected, atol=2e-4)
    assert np.abs(expected - original).max() > 2e-3


def test_a_quantised_student_on_two_ranks_learns_from_a_quantised_teacher(tmp_path, train):
    student, teacher = (write_seeing(tmp_path / str(seed), "smolvlm", seed) for seed in (0, 1))
    settings = ["student.quantize=nf4", "student.lora.rank=4", "teachers.left.quantize=int8", "domains.b.teacher=left"]
    train(write_run(tmp_path, student, teacher), *settings, "training.ranks=2", "training.max_lag=0")
    assert_whole(tmp_path / "run", updates=3, max_lag=0)
    assert 0 < read_json(tmp_path / "run/summary.json")["quantized"]["left"]["domains"]["a"]["kl"] < 0.01
