"""Whole runs that add a teacher to a finished student."""

import shutil

from launching import read_json, read_lines
from skills import answering, write_run
from support import nudged, write_model, write_rows

SFT = {"objective": {"type": "sft"}}


def test_two_teachers_are_added_in_turn_to_an_adapters_run(tmp_path, train, models):
    """The first one says 9 whatever it reads, so only the rehearsal can keep the answer 7."""
    rate = {"learning_rate": 1e-2, "updates": 15, "max_lag": 0, "eval_every": 0}
    rows = [{"prompt": f"{n} 1", "completion": "7"} for n in range(96)]
    first = write_run(tmp_path, models["student"], rows, "first", {"holdout": 16}, training=rate, **SFT)
    train(first, "student.lora={}", "strategy=manual")
    rows = write_rows(tmp_path / "b.jsonl", [{"prompt": f"{n} 2 2", "completion": "9"} for n in range(96)])
    sections = {
        "teachers": {"nines": {"model": answering(tmp_path / "nines", "9", seed=1)}},
        "domains": {"b": {"train": rows, "task": "exact", "holdout": 16, "samples_per_update": 16}},
        "training": rate | {"learning_rate": 5e-3, "updates": 30, "warmup_answers": "data"},
    }
    said = train(write_run(tmp_path, str(tmp_path / "first"), [], "second", **sections))
    assert "keeps a (16 samples an update)" in said and "learns from the rows' own replies" in said
    summary = read_json(tmp_path / "second/summary.json")
    a, b = summary["eval"]["a"], summary["eval"]["b"]
    assert (a["kept"], a["baseline"], a["final"], a["recovery"], a["seen_by_student"]) == (True, 1, 1, None, 0)
    assert (b["baseline"], b["recovery"], "kept" in b) == (0, 1, False)
    assert "Of the domains that it keeps, a went from 100.0% to 100.0%." in summary["verdict"]["text"]
    before, after = (read_lines(tmp_path / name / "samples/version-000000.jsonl") for name in ("first", "second"))
    assert [line["prompt"] for line in after if line["domain"] == "a"] == [line["prompt"] for line in before]
    assert "a (kept)" in (tmp_path / "second/report.html").read_text()

    # The second was trained from the base, which is two runs back, so the run starts from a merge.
    rows = write_rows(tmp_path / "c.jsonl", [{"prompt": f"{n} 3 3 3", "completion": "5"} for n in range(96)])
    sections = {
        "teachers": {"sibling": {"model": write_model(tmp_path / "sibling", edit=nudged(0.001, 1))}},
        "domains": {"c": {"train": rows, "task": "exact", "holdout": 16, "samples_per_update": 4}},
        "training": {"updates": 1},
    }
    train(third := write_run(tmp_path, str(tmp_path / "second"), [], "third", **sections))
    assert read_json(tmp_path / "third/manifest.json")["merge"]["bases"] == {"sibling": models["student"]}
    shutil.rmtree(tmp_path / "third/start")
    assert "resuming after update 1" in train(third, "training.updates=2")
    scores = read_json(tmp_path / "third/summary.json")["eval"]
    assert [(own["merged"], own["final"], own["version"]) for own in (scores["a"], scores["b"])] == [(1, 1, 2)] * 2
