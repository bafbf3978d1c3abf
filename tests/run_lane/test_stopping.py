"""A run of no set length ends once it has reached its teachers, and then counts as finished everywhere."""

import pytest

from launching import command, read_json, read_lines
from mopd.config.config_file import load_config
from mopd.launch.campaign import _is_finished
from mopd.launch.pods.trainer import Pod
from mopd.rpc.serving import Ports
from skills import answering, questions, summary_of, write_run


def test_it_stops_stays_finished_and_goes_on_to_a_set_length(tmp_path, train, models, monkeypatch):
    teachers = {"only": {"model": answering(tmp_path / "teacher", "7")}}
    training = {"eval_every": 2, "ranks": 2, "learning_rate": 3e-3}
    config, run = (
        write_run(tmp_path, models["student"], questions(300), teachers=teachers, training=training),
        tmp_path / "run",
    )
    assert "or ends at an evaluation" in train(config)
    summary = summary_of(config)
    made, scores = summary["updates"], [found["domains"]["a"]["score"] for found in summary["evaluations"]]
    assert summary["status"] == "completed" and 2 < made < 30
    assert max(scores[:-1]) < 0.97 and scores[-1] >= 0.95 and summary["eval"]["a"]["version"] == made
    assert summary["reached_teachers"]["recovery"] == pytest.approx(summary["eval"]["a"]["recovery"])
    ahead = {"run_ended": 3 * 32}
    assert summary["ledger"] == {"issued": 32 * (made + 3), "trained": 32 * made, "pending": 0, "dropped": ahead}
    assert "stopped before its 40 updates" in (verdict := summary["verdict"]["text"])
    assert verdict in (run / "model/README.md").read_text()
    assert read_json(run / f"checkpoints/update-{made:06d}/history.json")["sound_until"] == made
    assert read_json(run / "manifest.json")["export_update"] == made
    assert (run / f"samples/update-{made:06d}.jsonl").exists()
    monkeypatch.chdir(tmp_path)  # The comparison is written there.
    assert f"stopped after {made} updates" in " ".join(command("compare", run).split())

    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")
    for settings, is_finished in (([], True), (["training.updates=40"], False)):
        given = load_config(config, settings)
        assert _is_finished(given) == Pod(given, 1, "pods", [], Ports())._is_finished() == is_finished
    assert "already finished" in train(config)

    train(config, f"training.updates={made + 5}", "training.ranks=1")
    summary, total = summary_of(config), 32 * (made + 5)
    assert [row["update"] for row in read_lines(run / "metrics.jsonl")] == list(range(1, made + 6))
    assert summary["ledger"] == {"issued": total, "trained": total, "pending": 0, "dropped": {}}
    assert not summary["reached_teachers"] and "stopped" not in summary["verdict"]["text"]

    train(config, "training.ranks=1", "training.eval_every=1")  # Resumed at an evaluation that is enough
    assert summary_of(config)["updates"] == made + 5 and summary_of(config)["reached_teachers"]
