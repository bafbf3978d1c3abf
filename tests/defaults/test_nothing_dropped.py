"""What a row holds for the model reaches the model, or the row is refused with a cure."""

import pytest

from chats import TOOLS, say
from data.data_files import configure, write
from mopd.base.errors import InputError
from mopd.prepare.checks.check import check
from parts import survey_of
from support import TEMPLATE, make_config, write_model, write_rows


def survey(folder, rows, file="a.jsonl", **settings):
    write(folder / file, rows)
    surveys, warnings = survey_of(configure(folder, train=file, **settings))
    assert warnings == []
    return surveys["a", "train"].rows


@pytest.mark.parametrize(
    ("file", "column", "empty", "value"),
    [
        ("a.jsonl", "images", [], ["cat.png"]),
        ("a.jsonl", "image", "", "cat.png"),
        ("a.jsonl", "Image_URL", None, "cat.png"),
        ("a.jsonl", "videos", "[]", ["cat.mp4"]),
        ("a.parquet", "image_1", {"bytes": None, "path": None}, {"bytes": b"\x89PNG", "path": None}),
        ("a.parquet", "audio", None, {"array": [0.0, 0.5], "sampling_rate": 16000}),
    ],
)
def test_unreadable_media_are_refused_unless_the_column_is_ignored(tmp_path, file, column, empty, value):
    rows = [{"prompt": "1", column: empty}, {"prompt": "What is this?", column: value}]
    with pytest.raises(InputError, match=rf"{file}, (line 3|row 2): .*`{column}`.*`ignore_columns: \[{column}\]`"):
        survey(tmp_path, rows, file)
    assert len(survey(tmp_path, rows, file, ignore_columns=[column])) == 2


@pytest.mark.parametrize(
    "message",
    [
        say("user", "What is this?", videos=["cat.mp4"]),
        say("user", [{"type": "text", "text": "What is this?"}, {"type": "input_audio", "input_audio": {}}]),
    ],
)
def test_a_message_with_video_or_audio_is_refused(tmp_path, message):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: .*only text, and the images"):
        survey(tmp_path, [{"prompt": [message]}])


def test_a_column_that_a_template_prints_is_text_whatever_its_name(tmp_path):
    [row] = survey(tmp_path, [{"video": "Cats", "image_id": 7}], prompt_template="Review {{ video }}")
    assert row.prompt == "Review Cats"


@pytest.mark.parametrize(
    ("template", "empty", "name"),
    [
        ("{{ q }} {{ context }}", " ", "context"),
        ("{% if q %}{{ q }}{% endif %} {{ context.strip() }}", "", "context"),
        ("{{ q }} {{ row['context'] | upper }}", "", "context"),
        ("{{ q }} {% for part in context %}{{ part }}{% endfor %}", [], "context"),
        ("{{ q }} {{ context.text }}", {"text": "", "id": 1}, r"context\.text"),
    ],
)
def test_a_printed_column_that_is_empty_in_every_row_is_refused(tmp_path, template, empty, name):
    rows = [{"q": "1", "context": empty}] * 100
    with pytest.raises(InputError, match=rf"a\.jsonl: prompt_template prints `{name}`, which is empty in every row"):
        survey(tmp_path, rows, prompt_template=template)
    filled = {"q": "2", "context": {"text": "3"} if isinstance(empty, dict) else "3"}
    assert survey(tmp_path, [*rows, filled], prompt_template=template)[-1].prompt == "2 3"


def test_the_replys_template_is_held_to_the_same_rule(tmp_path):
    with pytest.raises(InputError, match="completion_template prints `why`, which is empty in every row"):
        survey(tmp_path, [{"prompt": "1", "a": "2", "why": ""}], completion_template="{{ why }} {{ a }}")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1", "tools": ["search"]},
        {"prompt": "1", "system": {"text": "2"}},
        {"prompt": [say("system", "2"), say("user", "1")], "system": "3"},
    ],
)
def test_a_column_for_the_model_that_cannot_reach_it_is_refused(tmp_path, row):
    column = max(row)
    with pytest.raises(InputError, match=rf"line 1: `{column}` .*`ignore_columns: \[{column}\]`"):
        survey(tmp_path, [row])
    assert len(survey(tmp_path, [row], ignore_columns=[column])) == 1


@pytest.mark.parametrize("objective", ["candidate", "sft"])
@pytest.mark.parametrize(
    ("template", "more", "message"),
    [
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "2"},
            "leaves out the system",
        ),
        (TEMPLATE, {"tools": TOOLS}, "does not print `tools`"),
        (None, {"tools": TOOLS}, "no chat template to print `tools`"),
    ],
)
def test_a_system_message_or_tools_that_the_template_drops_are_refused(
    tmp_path, models, objective, template, more, message
):
    model = write_model(tmp_path / "model", template=template)
    rows = write_rows(tmp_path / "a.jsonl", [(plain := {"prompt": "1", "completion": "2"}), plain | more])
    domain = f"domains={{a: {{train: {rows}, teacher: left}}}}"
    with pytest.raises(InputError, match=f"line 2: .*{message}.*ignore_columns"):
        check(make_config(tmp_path, dict.fromkeys(models, model), domain, f"objective.type={objective}"))


def test_labels_that_score_every_rows_own_reply_0_are_refused_and_a_few_wrong_replies_are_not(tmp_path):
    rows = [{"prompt": str(n), "completion": "yes", "label": 1} for n in range(9)]
    with pytest.raises(InputError, match=r"line 1: exact gives 0 to the row's own reply 'yes'.*`fields\.label`"):
        survey(tmp_path, rows, task="exact")
    assert len(survey(tmp_path, rows, task="exact", fields={"label": "label"})) == 9
    assert len(survey(tmp_path, [*rows, rows[0] | {"label": "yes"}], task="exact")) == 10
