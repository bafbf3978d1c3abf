"""A config may be only so large, with its aliases written out."""

import pytest

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.config.config_file import build_config, read_yaml


def levels(count, shape):
    lines = [f"l{n}: &l{n} " + shape([f"*l{n - 1}"] * 9) for n in range(1, count)]
    return "\n".join(["l0: &l0 {a: b}", *lines])


def as_list(items):
    return f"[{', '.join(items)}]"


def as_mapping(items):
    return "{" + ", ".join(f"k{n}: {item}" for n, item in enumerate(items)) + "}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (levels(7, as_list), r"line 6: .*limit of 200,000 keys and values"),
        (levels(7, as_mapping), r"line 6: .*limit of 200,000 keys and values"),
        (levels(7, lambda items: f"{{<<: {as_list(items)}}}"), "limit of 200,000 keys and values"),
        (f"a: &a {'x' * 10_000}\nb: {as_list(['*a'] * 500)}", r"line 2: .*limit of 4,194,304 characters"),
        ("#" * (2**22 + 1), "limit of 4,194,304 bytes"),
        ("a: &a [*a]", "contains itself"),
    ],
    ids=["lists", "mappings", "merges", "text", "file", "loop"],
)
def test_a_config_that_expands_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"run\.yaml.*{message}"):
        read_yaml(tmp_path / "run.yaml", "config")


def test_an_override_has_the_same_limit(tmp_path):
    with pytest.raises(InputError, match="limit of 200,000"):
        build_config({}, [f"sampling.chat_template_args={levels(7, as_list)}"], "test", tmp_path)


def test_aliases_count_as_what_they_stand_for(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("a: &a [1, 2]\nb: *a")
    monkeypatch.setattr(limits, "CONFIG_VALUES", 9)
    assert read_yaml(tmp_path / "run.yaml", "config") == {"a": [1, 2], "b": [1, 2]}
    monkeypatch.setattr(limits, "CONFIG_VALUES", 8)
    with pytest.raises(InputError, match="limit of 8 "):
        read_yaml(tmp_path / "run.yaml", "config")
