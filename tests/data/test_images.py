"""From rows as people have them to messages with images, and on to other processes."""

import base64
import csv
import http.server
import io
import json
import pickle
import threading

import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image as Pillow

from data.data_files import configure, prompts, write
from mopd.base import limits
from mopd.base.errors import InputError
from mopd.config.from_python import validated
from mopd.config.resolved import resolve
from mopd.data import Row, image_digests, image_store, images
from mopd.data.images import Image, images_of, parts_of
from mopd.data.marks import prompt_hash
from mopd.evaluation.held_out import held_out_sets
from mopd.launch.cluster.shipping import Shipment
from mopd.prepare.checks.images import check_student
from mopd.runs.dividing import divide_rows
from mopd.samples.encoding import pack_group, unpack_group
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Sample
from mopd.samples.wire import sent_prompt
from parts import domain_rows, survey_of


def drawn(seed, size=(6, 4), kind="PNG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Pillow.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


CAT, DOG = drawn(1), drawn(2)
cat, dog = Image.of(CAT), Image.of(DOG)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/cat.png").write_bytes(CAT)
    (tmp_path / "pictures/dog").write_bytes(DOG)
    monkeypatch.setattr(image_store, "_shared", tmp_path / "shared")
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))


def user(*parts, **more):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content, **more}


def config_of(folder, rows, file="a.jsonl", **domain):
    write(folder / file, rows)
    return configure(folder, train=file, **domain)


def parts(prompt):
    return [part for message in prompt for part in parts_of(message)]


ANY, PATHS = {"type": "image"}, ["pictures/cat.png", "pictures/dog"]
LAYOUTS = {
    "no marks": ({"prompt": "Who?", "images": PATHS}, [cat, dog, "Who?"]),
    "marks": ({"prompt": "A<image>B<image>", "images": PATHS}, ["A", cat, "B", dog]),
    "no suffix": ({"prompt": "Who?", "Image": PATHS[1]}, [dog, "Who?"]),
    "base64": ({"prompt": "Who?", "image": base64.b64encode(CAT).decode()}, [cat, "Who?"]),
    "datasets": ({"prompt": "Who?", "image": {"bytes": None, "path": PATHS[0]}}, [cat, "Who?"]),
    "verl": ({"prompt": [{"role": "user", "content": "A<image>"}], "images": [{"image": PATHS[0]}]}, ["A", cat]),
    "LLaVA": ({"image": PATHS[0], "conversations": [{"from": "human", "value": "<image>\nA"}]}, [cat, "\nA"]),
    "Alpaca": ({"instruction": "<image>A", "input": "B", "images": PATHS[:1]}, [cat, "A\n\nB"]),
    "TRL": ({"messages": [user("A", ANY), user(ANY, "B")], "images": PATHS}, ["A", cat, dog, "B"]),
    "numbered": ({"prompt": [user(ANY | {"index": 1}, "A", ANY | {"index": 0})], "images": PATHS}, [dog, "A", cat]),
    "transformers": ({"prompt": [user(ANY | {"path": PATHS[0]}, "A", ANY | {"image": PATHS[1]})]}, [cat, "A", dog]),
    "OpenAI": ({"messages": [user("A", {"type": "image_url", "image_url": {"url": cat.data_url()}})]}, ["A", cat]),
    "Ollama": ({"messages": [{"role": "user", "content": "A", "images": PATHS[:1]}]}, [cat, "A"]),
    "repeated": ({"prompt": [user(ANY | {"path": PATHS[0]}, "A")], "images": PATHS[:1]}, [cat, "A"]),
}


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_images_their_places_here_and_after_a_call(tmp_path, layout, file):
    fields, expected = LAYOUTS[layout]
    config = config_of(tmp_path, [fields], file)
    [row] = domain_rows(config, "a", "train")
    assert parts(row.prompt) == expected and divide_rows(config).config.has_images
    sent = row.to_json()
    assert "base64" not in sent and "iVBOR" not in sent
    for text in (sent, image_store.inlined(sent)):
        prompt = Row.parse("there", text).prompt
        assert parts(prompt) == expected
        assert [image.data() for image in images_of(prompt)] == [image.data() for image in images_of(row.prompt)]


def test_bytes_in_parquet_a_list_in_a_table_and_a_named_column_among_rows_of_text(tmp_path):
    rows = [{"prompt": "A", "figure": None}, {"prompt": "B", "figure": [{"bytes": CAT, "path": "gone.png"}]}]
    config = config_of(tmp_path, rows, "a.parquet", fields={"images": "figure"})
    assert prompts(config) == ["A", [{"role": "user", "content": "<image>B", "images": [cat]}]]
    assert domain_rows(config, "a", "train")[1].plain_fields["figure"][0]["bytes"] == cat.data_url()
    with pytest.raises(InputError, match=r"no row has `figures`.*`fields.images`"):
        prompts(configure(tmp_path, train="a.parquet", fields={"images": "figures"}))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "images"], ["A", ""], ["B", repr(PATHS)], ["C", PATHS[0]]])
    assert list(map(images_of, prompts(configure(tmp_path, train="a.csv")))) == [(), (cat, dog), (cat,)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": "gone.png"}, r"cannot read the image .*gone\.png: No such file.*`ignore_columns: \[image\]`"),
        ({"prompt": "<image>", "image": "pictures"}, "pictures is not a file"),
        ({"prompt": "<image>", "image": "a.jsonl"}, r"a\.jsonl is damaged, or in none of the formats"),
        ({"image": images.data_url(drawn(3, (40, 40))[:2000])}, "an image is damaged .*truncated"),
        ({"image": "data:image/png;base64,A"}, "not valid base64"),
        ({"image": images.data_url(drawn(3, (60, 60)))}, "larger than the limit of 9,000 bytes"),
        ({"image": images.data_url(drawn(3, (50, 50)))}, "more than the limit of 2,000 pixels"),
        ({"images": PATHS * 2}, "more than the limit of 3 images"),
        ({"prompt": "<image>", "images": PATHS}, "`prompt` has 1 `<image>` mark for 2 images"),
        ({"prompt": [user(ANY, "<image>")], "images": PATHS[:1]}, "`prompt` has 2 `<image>` marks for 1 image;"),
        ({"prompt": [user(ANY, "A")]}, "1 `<image>` mark for 0 images"),
        ({"prompt": [user(ANY | {"index": 1})], "images": PATHS}, r"numbered \[1\], and the row has 2"),
        ({"image": PATHS[0], "images": PATHS}, "both `image` and `images`"),
        ({"image": "https://me:secret@example.invalid/a"}, r"image https://example\.invalid/a is remote.*fetch_images"),
        ({"prompt": [user("A"), {"role": "assistant", "content": "<image>"}], "image": PATHS[0]}, ".* in a reply"),
        ({"prompt": None, "messages": '[{"role": "user"}]', "image": PATHS[0]}, "no `prompt` or `messages` to show"),
        ({"messages": [user(ANY | {"path": PATHS[0]})]}, "only one of `prompt` and `messages`"),
    ],
)
def test_a_bad_image_is_refused_with_its_file_and_row(tmp_path, monkeypatch, fields, message):
    for name, limit in {"IMAGE_BYTES": 9000, "IMAGE_PIXELS": 2000, "IMAGES": 3}.items():
        monkeypatch.setattr(limits, name, limit)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{message}"):
        survey_of(config_of(tmp_path, [{"prompt": "A"}, {"prompt": "B", **fields}]))


@pytest.mark.parametrize(
    ("rows", "for_text", "for_vision"),
    [
        ([{"prompt": "<svg><image></svg>"}], None, None),
        ([{"prompt": "A", "image": "python:3.11-slim"}, {"prompt": "B", "image": 7}], None, "is no image and no file"),
        ([{"prompt": "<image>", "images": []}], None, "mark, and no image"),
        ([{"prompt": "<image>"}, {"prompt": "A", "image": PATHS[0]}], "mark, and no image", "mark, and no image"),
        ([{"prompt": "A", "image": PATHS[0]}], "the student reads only text", None),
    ],
)
def test_what_only_looks_like_an_image_is_text_to_a_model_of_text(tmp_path, rows, for_text, for_vision):
    survey = survey_of(config_of(tmp_path, rows))[0]["a", "train"]
    for sees_images, refusal in enumerate([for_text, for_vision]):
        if refusal:
            with pytest.raises(InputError, match=rf"a\.jsonl, line 1: .*{refusal}"):
                check_student(survey.images, bool(sees_images))
        else:
            check_student(survey.images, bool(sees_images))
    assert for_text or [row.prompt for row in survey.rows] == [row["prompt"] for row in rows]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_upright_as_transformers_loads_it(tmp_path, kind):
    from transformers.image_utils import load_image

    (exif := Pillow.Exif())[images.ORIENTATION] = 6
    (path := tmp_path / "turned").write_bytes(drawn(4, kind=kind, exif=exif))
    assert Image.of(path).size == (4, 6)
    assert np.array_equal(Image.of(path).picture(), load_image(str(path)))


def test_a_picture_is_decoded_once_until_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(images, "DECODED_BYTES", 9000)  # two of these
    first, second = cat.picture(), dog.picture()
    assert Image.of(CAT).picture() is first
    Image.of(drawn(5)).picture()
    assert cat.picture() is first and dog.picture() is not second


def test_rows_are_the_same_only_if_their_images_are(tmp_path):
    rows = [{"prompt": "Who?", "image": image} for image in (PATHS[0], cat.data_url(), PATHS[1])]
    config = config_of(tmp_path, rows)
    by_path, embedded, other = map(prompt_hash, domain_rows(config, "a", "train"))
    assert by_path == embedded != other
    before = divide_rows(config).config.plan.images
    assert image_digests(config.domains, before) == before
    (tmp_path / PATHS[1]).write_bytes(drawn(6))
    assert image_digests(config.domains, before).keys() == before.keys() != {}
    assert image_digests(config.domains, before) != before


def test_a_sample_carries_references_and_no_bytes(tmp_path):
    shown = (Image.of(tmp_path / PATHS[0]), Image.of(large := drawn(7, (50, 50))))
    sample = Sample("s", "a", Prompt(np.arange(3), images=shown), np.arange(2), np.ones(2, bool))
    payload = pack_group([sample])
    assert len(payload) < 1000 < len(large)
    [received] = unpack_group(payload, tmp_path)
    assert received.prompt == sample.prompt and [image.data() for image in received.prompt.images] == [CAT, large]
    (tmp_path / PATHS[0]).write_bytes(DOG)
    with pytest.raises(ValueError, match="has changed since"):
        received.prompt.images[0].data()


@pytest.mark.parametrize("split", [{"eval": "a.parquet"}, {"holdout": 20}])
def test_held_out_rows_do_not_hold_their_images(tmp_path, split):
    drawings = [drawn(seed, (100, 100)) for seed in range(21)]
    rows = [{"prompt": "A", "image": {"bytes": data, "path": ""}} for data in drawings]
    kept = held_out_sets(resolve(config_of(tmp_path, rows, "a.parquet", **split)))["a"].rows
    assert len(kept) >= 20 and len(pickle.dumps(kept)) < len(drawings[0])
    assert len({image.data() for row in kept for image in images_of(row.prompt)} & set(drawings)) == len(kept)


def test_a_call_names_no_file_and_cannot_make_two_images_share_a_prefix(tmp_path):
    path = tmp_path / PATHS[0]
    for text in (str(path), path.as_uri(), f"{image_store.PREFIX}../{PATHS[0]}"):
        for fields in ({"prompt": "A", "image": text}, {"prompt": [user(ANY | {"path": text})]}):
            with pytest.raises(InputError, match="there: a call gives an image as a data URL"):
                Row.parse("there", json.dumps(fields))
        with pytest.raises(ValueError, match="a call gives an image as a data URL"):
            sent_prompt(bytes(4), [text])
    first, second = (sent_prompt(bytes(4), [image.data_url()], b"same") for image in (cat, dog))
    assert first.shared_with(second) == 0


def test_a_remote_image_is_fetched_once_and_within_limits(tmp_path, monkeypatch):
    asked, done = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if self.path == "/gone" else 200)
            self.end_headers()
            self.wfile.write({"/large": CAT * 100, "/page": b"<html>"}.get(self.path, CAT))
            done.wait(5 * (self.path == "/slow"))

        def log_message(self, *_):
            pass

    def fetched(name):
        rows = [{"prompt": "A", "image": f"http://127.0.0.1:{server.server_port}/{name}"}]
        return images_of(prompts(config_of(tmp_path, rows, fetch_images=True))[0])

    monkeypatch.setenv("PRIVATE", "private")
    monkeypatch.setattr(limits, "IMAGE_BYTES", 9000)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert fetched("cat?${PRIVATE}") == fetched("cat?${PRIVATE}") == (cat,)
        assert len(asked) == 1 and "private" not in asked[0]
        for name, message in {"gone": "404", "large": "larger than", "page": "none of the formats"}.items():
            with pytest.raises(InputError, match=f"line 1: .*{message}"):
                fetched(name)
        monkeypatch.setattr(limits, "IMAGE_SECONDS", 0.1)
        with pytest.raises(InputError, match="did not arrive within"):
            fetched("slow")
        done.set()
        server.shutdown()


def test_images_are_uploaded_with_their_rows(tmp_path):
    def shipped(*named):
        rows = [{"prompt": "A", "image": image, "part": part} for part, image in enumerate(named)]
        config = config_of(tmp_path, rows, "rows/a.jsonl", filter={"part": 0})
        domains = {"a": config.domains["a"], "b": config.domains["a"].model_copy(update={"filter": {"part": ("1",)}})}
        tree = {"domains": {name: {"train": domain.train} for name, domain in domains.items()}}
        [bundle] = Shipment(tree, [], domains).bundles.values()
        return sorted(bundle.entries)

    (tmp_path / "rows").mkdir()
    assert shipped(dog.data_url(), f"../{PATHS[0]}") == [PATHS[0], "rows/a.jsonl"]
    (tmp_path / "rows/b.png").write_bytes(CAT)
    assert shipped("b.png", dog.data_url()) == ["a.jsonl", "b.png"]
    assert shipped("../rows/b.png", dog.data_url()) == ["rows/a.jsonl", "rows/b.png"]  # It must be in a `rows` there.
    assert shipped("https://example.invalid/a.png", cat.data_url()) == ["a.jsonl"]
    with pytest.raises(InputError, match="pods cannot reach; write its path relative"):
        shipped(str(tmp_path / PATHS[0]))
    (tmp_path / "notes").write_text("private")
    with pytest.raises(InputError, match="none of the formats"):
        shipped("../notes")


def test_python_gives_rows_with_pictures_bytes_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "A", "image": image} for image in (Pillow.open(PATHS[0]), CAT, PATHS[0], tmp_path / PATHS[0])]
    tree = {"output": "run", "student": {"model": "m"}, "objective": {"type": "sft"}, "domains": {"a": {"train": rows}}}
    with validated(tree, None) as config:
        shown = [image.picture() for prompt in prompts(config) for image in images_of(prompt)]
    assert len(shown) == 4 and all(np.array_equal(picture, cat.picture()) for picture in shown)
