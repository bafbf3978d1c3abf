"""Rows with images, from a Python program's pictures to the report, through real services."""

import asyncio
import json
import shutil
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image as Pillow

import mopd
from launching import read_json
from mopd.base import limits
from mopd.base.errors import InputError
from mopd.base.run_folder import read_lines, write_document
from mopd.config import DomainConfig
from mopd.config.config_file import build_config
from mopd.data import stored_rows
from mopd.data.image_store import put
from mopd.data.images import Image, images_of
from mopd.evaluation.generating import Job, generate
from mopd.evaluation.offline import score_model
from mopd.prepare.checks.check import check
from mopd.reports.comparing.comparison import compare
from mopd.reports.comparing.runs import find_runs
from mopd.rpc.clients.teacher import TeacherError
from mopd.runs.verify import verify
from mopd.samples.sample import Sample
from mopd.v1.generation_pb2 import Questions
from mopd_teacher.teacher import Teacher
from planning import estimate_disk
from rig import teacher_client, teacher_service
from support import write_model, write_rows
from vision_models import LETTERS, Plain, write_picture, write_seeing

CPU = {"engine": {"device": "cpu", "dtype": "float32"}}
TRAINING = {"updates": 2, "learning_rate": 1e-3, "device": "cpu", "dtype": "float32"}


@pytest.fixture
def tree(tmp_path):
    """The teacher `eye` cuts images into other tokens than the student does, and `ear` reads only text."""
    student, eye = (write_seeing(tmp_path / name, "qwen3_5", seed) for seed, name in enumerate(["student", "eye"]))
    ear = write_model(tmp_path / "ear", words=["<unk>", "<eos>", "<user>", "<assistant>", *LETTERS[:62]])
    (tmp_path / "pictures").mkdir()
    names = [write_picture(tmp_path / f"pictures/{n}.png", n, (32, 16 + 8 * (n % 3))).name for n in range(12)]
    rows = [{"prompt": "What?", "label": "a", "image": f"pictures/{name}"} for name in names]
    shown = {"train": write_rows(tmp_path / "shown.jsonl", rows), "holdout": 3, "task": "exact", "teacher": "eye"}
    told = {"train": write_rows(tmp_path / "told.jsonl", [{"prompt": "a b"}, {"prompt": "b c"}]), "teacher": "ear"}
    return {
        "output": str(tmp_path / "run"),
        "student": {"model": student},
        "teachers": {
            "eye": {"model": eye, "processor": {"size": {"shortest_edge": 64, "longest_edge": 128}}, **CPU},
            "ear": {"model": ear, "vocabulary": "own", **CPU},
        },
        "domains": {"shown": shown | {"samples_per_update": 4}, "told": told | {"samples_per_update": 2}},
        "sampling": {"max_tokens": 4},
        "rollout": CPU,
        "training": TRAINING | {"teacher_warmup": 1, "updates": 3},
    }


def test_a_distillation_with_a_teacher_of_images_and_one_of_text(tmp_path, tree, nursery):
    run = mopd.train(tree, progress=False)
    assert run.summary["ledger"]["trained"] == 18 and run.summary["eval"]["shown"]["teacher"] is not None
    examples = read_lines(run.path / "samples/update-000003.jsonl")
    assert {(line["domain"], len(line.get("images", ()))) for line in examples} == {("shown", 1), ("told", 0)}
    assert run.report_path.read_text().count('src="data:image/webp') == 8
    assert not (run.path / ".images").exists() and "domains.shown.train" in verify(run.path)
    write_picture(tmp_path / "pictures/0.png", 99)
    with pytest.raises(InputError, match=r"domains\.shown\.train has other images"):
        mopd.train(tree, progress=False)
    with pytest.raises(InputError, match="its images differ"):
        verify(run.path)
    later = tree | {
        "output": "later",
        "student": {"model": str(run.path)},
        "domains": {"told": tree["domains"]["told"]},
    }
    with pytest.raises(InputError, match=r"shown\.jsonl has other images than the run in"):
        check(build_config(later | {"teachers": {"ear": tree["teachers"]["ear"]}}, [], "test", tmp_path))


def test_runs_are_compared_only_on_the_same_pictures(tmp_path, tree, nursery):
    """The second run has a copy of the first's files, and then other pictures."""
    for split, numbers in {"train": (0, 1), "eval": (2, 3), "test": (4, 5)}.items():
        rows = [{"prompt": "What?", "completion": "a", "image": f"pictures/{n}.png"} for n in numbers]
        write_rows(tmp_path / f"{split}.jsonl", rows)
    domain = {split: str(tmp_path / f"{split}.jsonl") for split in ("train", "eval", "test")} | {"task": "exact"}
    settings = {"domains": {"a": domain}, "teachers": {}, "objective": {"type": "sft"}, "training": TRAINING}
    first = mopd.train(tree | settings, progress=False).path
    second, manifest = shutil.copytree(first, tmp_path / "copy/run"), read_json(first / "manifest.json")
    for split in ("eval", "train"):
        write_document(
            second / "manifest.json", manifest | {"images": manifest["images"] | {f"domains.a.{split}": "0"}}
        )
        with pytest.raises(InputError, match=rf"different data \(the images of domains\.a\.{split}\)"):
            compare(find_runs([first, second]))
    found = compare(find_runs([first, second]), any_training_data=True)
    assert len(found["variants"]) == 2 and "domains.a.train (images)" in found["differences"]

    shutil.copytree(tmp_path / "pictures", tmp_path / "copy/pictures")
    manifest["config"]["domains"]["a"]["test"] = str(shutil.copy(domain["test"], tmp_path / "copy"))
    write_document(second / "manifest.json", manifest)
    assert compare(find_runs([first, second]), "test")["prompts"] == {"a": 2}
    write_picture(tmp_path / "copy/pictures/5.png", 99)
    with pytest.raises(InputError, match=r"different data \(the images of domains\.a\.test\)"):
        compare(find_runs([first, second]), "test")


def test_a_teacher_of_text_is_refused_for_images_and_a_large_image_counts_in_the_context(tmp_path, tree):
    with pytest.raises(InputError, match=r"shown\.jsonl, line 1: .*teacher ear reads only text"):
        check(
            build_config(deepcopy(tree), ["domains.shown.teacher=ear", "domains.shown.holdout=null"], "test", tmp_path)
        )
    write_picture(tmp_path / "pictures/7.png", 7, (160, 160))
    overrides = ["sampling.context=60", "student.processor={size: {shortest_edge: 64, longest_edge: 99999}}"]
    with pytest.raises(InputError, match=r"shown\.jsonl, line 8: its 4\d\d tokens do not fit a context of 60"):
        check(build_config(tree, overrides, "test", tmp_path))


def test_the_disk_must_hold_the_embedded_images_that_the_run_will_read(tmp_path, tree, monkeypatch):
    """Each of twelve pictures takes 0.75 MiB, and is in two rows."""
    files = [write_picture(tmp_path / f"pictures/{n}.png", n, (512, 512)) for n in range(12)]
    tree["domains"] = {"shown": {"train": "shown.jsonl", "teacher": "eye", "samples_per_update": 4}}
    tree |= {"strategy": "manual", "training": TRAINING}

    def checked(name, updates, spare_mib):
        write_rows(tmp_path / "shown.jsonl", [{"prompt": q, "image": name(file)} for file in files for q in "ab"])
        config = build_config(deepcopy(tree), [f"training.updates={updates}"], "test", tmp_path)
        free = estimate_disk(config) + spare_mib * 2**20
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        check(config, machine=False)

    def embedded(file):
        return Image.of(file).data_url()

    checked(str, 50, 1)
    for updates, mib in [(1, 3), (50, 9)]:
        with pytest.raises(InputError, match=f"with {mib} MiB for images"):
            checked(embedded, updates, mib - 1)
    for file in files[:4]:  # A run that was stopped has left these.
        put(tmp_path / "run/.images" / Image.of(file).digest, file.read_bytes())
    checked(embedded, 50, 7)


def test_sft_on_a_programs_pictures_and_rows_generated_from_it(tmp_path, tree, nursery):
    pictures = [Pillow.open(tmp_path / f"pictures/{n}.png") for n in range(4)]
    rows = [{"prompt": "What?", "completion": "a", "image": picture} for picture in [*pictures, None]]
    domain = {"train": rows, "eval": rows[:2], "samples_per_update": 5}
    training = TRAINING | {"updates": 12, "learning_rate": 2e-2}
    settings = {"domains": {"a": domain}, "teachers": {}, "objective": {"type": "sft"}, "training": training}
    run = mopd.train(tree | settings, progress=False)
    assert run.summary["ledger"]["trained"] == 60 and run.metrics[-1]["loss"] < run.metrics[0]["loss"] / 2
    del tree["domains"]["told"], tree["teachers"]["ear"]
    config = build_config(tree, [], "test", tmp_path)
    scores = score_model(config.model_copy(update={"output": tmp_path / "none"}), str(run.model_path), "eval", kl=True)
    assert scores["shown"]["score"] == 1 and scores["shown"]["reverse_kl"] > 0
    (out := tmp_path / "made/rows.jsonl").parent.mkdir()
    generate(config.model_copy(update={"output": tmp_path / "none"}), Job(str(run.model_path), temperature=0), out)
    made = stored_rows({"a": DomainConfig(train=str(out))}, "train")["a"]
    assert read_lines(out)[0]["images"][0].startswith("../pictures/")
    assert len({images_of(row.conversation) for row in made}) == 9


def test_another_runs_teacher_gets_the_bytes_and_opens_no_file_for_a_caller(tmp_path, tree):
    del tree["teachers"]["eye"]["processor"]
    config = build_config(tree, [], "test", tmp_path)
    row, response = stored_rows(config.domains, "train")["shown"][0], np.array([5, 6], np.int32)

    async def ask():
        async with teacher_service(config, "eye") as host:
            client = teacher_client("eye", host.address)
            with_images = client._with_images

            async def from_elsewhere(text):  # The two share this process, and so its folder of images.
                text = await with_images(text)
                shutil.rmtree(config.output / ".images", ignore_errors=True)
                return text

            client._with_images = from_elsewhere
            sample = Sample("s", "shown", await client.encode(row.prompt), response, np.ones(2, bool))
            (questions := Questions(max_tokens=2)).prompts.add(row=row.to_json())
            assert (await client.solve(questions))[0].tokens
            questions.prompts[0].row = json.dumps({"prompt": "What?", "image": str(tmp_path / "pictures/0.png")})
            with pytest.raises(TeacherError, match="not as a path"):
                await client.solve(questions)
            return (await client.score(sample))[0]

    expected = Plain(tree["teachers"]["eye"]["model"]).logprobs(row.prompt, response.tolist())[[0, 1], response]
    np.testing.assert_allclose(asyncio.run(ask()), expected, atol=1e-4)


def test_questions_whose_images_pass_the_limit_of_a_message_go_in_several_calls(tmp_path, tree, monkeypatch):
    config, questions = build_config(tree, [], "test", tmp_path), Questions(max_tokens=4, temperature=1, seed=5)
    for row in stored_rows(config.domains, "train")["shown"]:
        questions.prompts.add(row=json.dumps(row.plain_fields | {"image": None}))

    async def ask():
        async with teacher_service(config, "eye") as host:
            return [answer.tokens for answer in await teacher_client("eye", host.address).solve(questions)]

    whole = asyncio.run(ask())
    monkeypatch.setattr(limits, "MESSAGE_BYTES", size := questions.ByteSize() // 3)
    sizes, solve = [], Teacher.solve
    monkeypatch.setattr(
        Teacher, "solve", lambda self, request: sizes.append(request.ByteSize()) or solve(self, request)
    )
    assert asyncio.run(ask()) == whole and len(set(whole)) > 1 and max(sizes) <= size
