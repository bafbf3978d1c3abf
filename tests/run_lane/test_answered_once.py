"""Whole runs in which a frozen model is not asked what it has answered before."""

from launching import read_json, read_lines, write_config


def known(run):
    return sum(event["count"] for event in read_lines(run / "logs/trainer-0.log") if event["event"] == "answers_known")


def test_a_teacher_that_an_earlier_run_made_is_not_scored_again_and_nor_is_their_base(tmp_path, train, models):
    config, first, second = write_config(tmp_path, models), tmp_path / "first", tmp_path / "second"
    shared = ["training.updates=1", "log_level=debug"]
    train(config, *shared, f"output={first}")
    train(config, *shared, f"output={second}", f"teachers.left.model={first}", "seed=1")
    # The base has answered all 12 rows, and so has the other teacher its 6. The export has the 6 of its domain.
    assert (known(first), known(second)) == (0, 12 + 6 + 6)
    exported, teachers = (
        read_lines(path) for path in (first / "samples/version-000001.jsonl", second / "samples/teachers.jsonl")
    )
    assert [line["response"] for line in exported[:6]] == [line["response"] for line in teachers[:6]]
    assert read_json(second / "summary.json")["eval"]["a"]["teacher"] is not None
