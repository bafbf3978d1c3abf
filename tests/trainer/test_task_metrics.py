"""The metrics that a task reports reach the trackers, whose series stay bounded."""

from dataclasses import asdict

from prometheus_client import REGISTRY

from launching import read_lines
from mopd.base.run_folder import RunFolder
from mopd.runs.tracking import Trackers
from mopd.samples.sample import mean_metrics
from mopd_trainer.records.history import History
from mopd_trainer.records.metrics import describe_update
from parts import record_of
from rig import make_learner
from support import make_config, scored_sample


def test_of_too_many_names_the_most_often_reported_are_kept():
    means = mean_metrics({f"answer {n}": 1, "right": n % 2} for n in range(1000))
    assert len(means) == 256 and means["right"] == 0.5


def test_a_task_that_makes_new_names_has_256_series_across_a_restart(tmp_path, models):
    config, history, domain = make_config(tmp_path, models), History(), "a"
    folder, sample = RunFolder(config.output), scored_sample(3, 0, domain)
    step = make_learner(config).step(1, [[sample]])
    for update in (1, 2, 3):
        history = History(**asdict(history))
        record = record_of(config, history, Trackers(folder, config.tracking, {}, history.update))
        sample.metrics = {"made.right": update} | {f"made.{update}.{n}": 1 for n in range(200)}
        record.add(describe_update(update, [[sample]], step), {})
        assert ("too_many_metrics" in history.warnings) == (update > 1)
    assert [len(row["domains"][domain]["metrics"]) for row in read_lines(folder.metrics)] == [201, 56, 1]
    figures = {"score": 1, "prompts": 1, "truncated": 0, "failed": 0, "metrics": {"made.right": 0.5, "made.late": 1}}
    history.evaluations.append({"version": 3, "domains": {domain: figures}})
    record.evaluated(3)
    series = {
        (each.labels["split"], each.labels["metric"]): each.value
        for family in REGISTRY.restricted_registry(["mopd_trainer_task_metric"]).collect()
        for each in family.samples
        if each.labels["metric"].startswith("made.")
    }
    assert (series["train", "made.right"], series["eval", "made.right"], len(series)) == (3, 0.5, 256 + 1)
