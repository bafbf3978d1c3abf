"""recipes/shapes: the labels are true of the pictures, no picture is in two sets, and the control is one."""

import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mopd.config.config_file import load_config

RECIPE = Path(__file__).parents[1] / "recipes/shapes"


@pytest.fixture(scope="module", params=["counting", "position"])
def drawn(request, tmp_path_factory):
    folder, recipe = tmp_path_factory.mktemp(request.param), runpy.run_path(str(RECIPE / "prepare.py"))
    recipe["SIZES"]["train"] = 20
    recipe["write_domain"](folder, request.param)
    return folder, {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in folder.glob("*.jsonl")}


def answer(path, question):
    ink = np.asarray(Image.open(path).convert("L")) < 255
    if "many" in question:  # A convex shape has four more corners that turn outward than inward.
        ink = np.pad(ink, 1).astype(np.uint8)
        corners = np.bincount((ink[1:, 1:] + ink[:-1, 1:] + ink[1:, :-1] + ink[:-1, :-1]).ravel(), minlength=4)
        return ["one", "two", "three", "four"][(corners[1] - corners[3] - 2 * _diagonals(ink)) // 4 - 1]
    row, column = (np.argwhere(ink).mean(0) * 3 // len(ink)).astype(int)
    return [[None, "Top", None], ["Left", "Middle", "Right"], [None, "Bottom", None]][row][column]


def _diagonals(ink):
    return int(((ink[1:, 1:] == ink[:-1, :-1]) & (ink[1:, :-1] == ink[:-1, 1:]) & (ink[1:, 1:] != ink[1:, :-1])).sum())


def test_one_who_sees_the_pictures_is_always_right_and_at_chance_when_they_are_shuffled(drawn):
    folder, rows = drawn
    seen = {row["image"]: answer(folder / row["image"], row["prompt"]) for row in rows["test"]}
    right = {
        name: np.mean([seen[row["image"]] == row["completion"] for row in rows[name]]) for name in ("test", "shuffled")
    }
    labels = Counter(row["completion"] for row in rows["test"])
    assert right["test"] == 1 and right["shuffled"] == pytest.approx(1 / len(labels), abs=0.07)
    assert len(set(labels.values())) == 1 and len({row["prompt"] for row in rows["test"]}) == 1


def test_no_picture_is_in_two_sets(drawn):
    folder, rows = drawn
    files = [(folder / row["image"]).read_bytes() for name in ("train", "dev", "test") for row in rows[name]]
    assert len(set(files)) == len(files)


def test_the_specialists_start_from_the_students_model_and_see_what_it_sees():
    student, *specialists = (load_config(RECIPE / f"{name}.yaml") for name in ("student", "counting", "position"))
    assert [config.student for config in specialists] == [student.student] * 2
