"""Whole runs that train on while a version is evaluated."""

import signal

from safetensors.torch import load_file

from launching import ONE_TEACHER, command, launched, read_json, read_lines, write_config
from support import write_rows

# It holds up the evaluation of every fourth version until the trainer is `ahead` of it, and gives the updates so far.
WAITING = """
import pathlib, time

def waiting(response, row):
    run = pathlib.Path(__file__).with_name("run")
    version = 4 * len(list(run.glob("samples/version-*.jsonl")))
    made = lambda: (run / "metrics.jsonl").read_text().count("\\n")
    while made() < min(8, version + row["ahead"]) or (version and run.with_name("hold").exists()):
        time.sleep(0.02)
    time.sleep(0.3)
    return made()
"""
SHARED = [ONE_TEACHER, "training.updates=8", "training.eval_every=4", "training.checkpoint_every=0"]


def overlapping(folder, ahead):
    (folder / "reward.py").write_text(WAITING)
    rows = write_rows(folder / "c.jsonl", [{"prompt": "1", "ahead": ahead}])
    domain = f"domains.c={{eval: {rows}, task: {folder}/reward.py:waiting, try_task: false}}"
    return [domain, "training.overlap_evaluation=true"]


def updates_at_each_evaluation(run):
    return {each["version"]: each["domains"]["c"]["score"] for each in read_json(run / "summary.json")["evaluations"]}


def test_at_lag_0_it_gains_one_update_and_changes_no_weight_answer_or_checkpoint(tmp_path, train, models):
    config, settings = write_config(tmp_path, models), [*SHARED, "training.max_lag=0"]
    train(config, *settings, f"output={tmp_path}/waited")
    train(config, *settings, *overlapping(tmp_path, 1))
    assert updates_at_each_evaluation(tmp_path / "run") == {0: 1, 4: 5, 8: 8}

    def results(run):
        command("export", run / "checkpoints/update-000004", run / "fourth")
        weights = (load_file(run / name / "model.safetensors") for name in ("fourth", "model"))
        answers = (line["response"] for line in read_lines(run / "samples/version-000004.jsonl")[:12])
        return [[tensor.tolist() for tensor in each.values()] for each in weights], list(answers)

    assert results(tmp_path / "run") == results(tmp_path / "waited")


def test_sft_goes_on_for_as_long_as_the_evaluation_takes(tmp_path, train, models):
    settings = ["objective={type: sft}", "teachers={}", "domains.a.teacher=null", "domains.b.teacher=null"]
    train(write_config(tmp_path, models), *SHARED, *settings, *overlapping(tmp_path, 4))
    assert updates_at_each_evaluation(tmp_path / "run") == {0: 4, 4: 8, 8: 8}

    # The checkpoint has its own scores, and nothing of the updates that were made while they were measured.
    history = read_json((fourth := tmp_path / "run/checkpoints/update-000004") / "history.json")
    assert [each["version"] for each in history["evaluations"]] == [0, 4]
    assert (history["update"], history["ledger"]["trained"]) == (4, 48)
    assert "for 4 updates" in (card := (fourth / "model/README.md").read_text()) and "after update 4." in card


def test_a_run_that_is_stopped_ahead_of_an_evaluation_makes_it_again(tmp_path, train, models):
    config, settings = write_config(tmp_path, models), [*SHARED, "training.max_lag=1", *overlapping(tmp_path, 2)]
    (tmp_path / "hold").touch()
    with launched(config, *settings, "training.ranks=2") as run:
        run.wait_for_update(6)
        run.process.send_signal(signal.SIGTERM)
        run.finish()
    assert [path.name for path in run.output.glob("checkpoints/*")] == ["update-000004"]
    (tmp_path / "hold").unlink()
    train(config, *settings)
    assert updates_at_each_evaluation(run.output) == {0: 2, 4: 6, 8: 8}
    assert read_json(run.output / "summary.json")["ledger"] == {
        "issued": 96,
        "trained": 96,
        "pending": 0,
        "dropped": {},
    }
