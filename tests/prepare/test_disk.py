"""A run is charged only for the files that it can write, since a disk that lacks that room is refused."""

from safetensors.torch import load_file

from mopd.base.run_folder import RunFolder, seal, write_text
from planning import estimate_disk
from support import make_config, write_rows

LONG = "training.updates=100", "training.checkpoint_every=10"


def test_a_run_with_no_scores_keeps_no_best_checkpoint(tmp_path, models):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1", "label": "7"}])

    def needs(keep, **splits):
        domains = f"domains={{a: { {'train': rows, 'teacher': 'left', 'task': 'exact', **splits} }}}"
        return estimate_disk(make_config(tmp_path, models, *LONG, domains, f"training.keep_checkpoints={keep}"))

    assert needs(2) < needs(3) == needs(2, eval=rows)


def test_weights_that_travel_in_memory_are_on_the_disk_once(tmp_path, models):
    def needs(weights):
        return estimate_disk(make_config(tmp_path, models, f"rollout.weights={weights}"))

    assert needs("memory") < needs("disk")


def test_a_run_near_its_end_is_charged_for_the_checkpoints_that_remain(tmp_path, models):
    def needs(update):
        config = make_config(tmp_path, models, *LONG, f"output={tmp_path / str(update)}")
        write_text((saved := RunFolder(config.output).checkpoint(update)) / "history.json", "{}")
        seal(saved)
        return estimate_disk(config)

    assert 0 < needs(90) - needs(100) == needs(80) - needs(90)


def test_checkpoints_at_evaluations_are_kept_to_go_back_to_as_those_on_schedule_are(tmp_path, models):
    def needs(every):
        settings = "training.eval_every=10", f"training.checkpoint_every={every}", "training.overlap_evaluation=true"
        return estimate_disk(make_config(tmp_path, models, *LONG, *settings))

    assert needs(0) == needs(50) == needs(10)


def test_an_extended_run_is_charged_for_its_earlier_export_and_that_ones_checkpoint(tmp_path, models):
    def needs(*overrides):
        return estimate_disk(make_config(tmp_path, models, *LONG, *overrides))

    with_one_more = needs("training.keep_checkpoints=3")
    (tmp_path / "run/model").mkdir(parents=True)
    assert needs() - with_one_more == 4 * sum(
        t.numel() for t in load_file(f"{models['student']}/model.safetensors").values()
    )
