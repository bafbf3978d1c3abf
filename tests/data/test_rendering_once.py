"""A split keeps what its templates make of its rows."""

import json

import pytest

from mopd.config import DomainConfig
from mopd.data import rows, stored_rows
from mopd.data.templates import Template

COUNT = 2 * rows.PAGE_ROWS + 5


@pytest.mark.parametrize(("room", "again"), [(rows.RENDERED_BYTES, 0), (1, COUNT - rows.PAGE_ROWS)])
def test_a_second_pass_gives_the_same_rows_and_renders_only_what_had_no_room(tmp_path, monkeypatch, room, again):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(COUNT)))
    rendered, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda self, fields: rendered.append(1) or render(self, fields))
    monkeypatch.setattr(rows, "RENDERED_BYTES", room)
    domains = {
        name: DomainConfig(train=str(tmp_path / "a.jsonl"), prompt_template=name + "{{ n }}") for name in ("a", "b")
    }
    for name, found in stored_rows(domains, "train").items():
        next(iter(found))  # A pass that stops early keeps no half of a page.
        first = list(found)
        assert [row.prompt for row in first] == [f"{name}{n}" for n in range(COUNT)]
        rendered.clear()
        assert list(found) == first and len(rendered) == again
