"""Checkpoints that are damaged, too many or too large, and the watchdog that ends a hung rank."""

import errno
import json
import queue
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs
from torch.distributed.checkpoint import FileSystemReader

from mopd.base.errors import CrashError, InputError, RunError
from mopd.base.run_folder import RunFolder
from mopd.config import ModelConfig
from mopd.hub import load_module
from mopd.prepare.checks.check import check
from mopd.runs.export import export
from mopd.runs.tracking import Trackers
from mopd_trainer import watchdog as watchdog_module
from mopd_trainer.learning.schedule import learning_rate
from mopd_trainer.records.history import History
from mopd_trainer.watchdog import Watchdog
from parts import record_of, save_now
from rig import flat_weights
from support import make_config, scored_sample, write_model
from trainer.saving import flip_a_bit_of_a_weight, start


def zero_some_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.distcp", lambda path, _: path.write_bytes(b"")),
        ("*.distcp", lambda path, _: zero_some_bytes(path)),
        ("*.distcp", flip_a_bit_of_a_weight),
        (".metadata", lambda path, _: path.unlink()),
        (".metadata", lambda path, _: path.write_bytes(bytes(path.stat().st_size))),
        ("history.json", lambda path, _: path.write_bytes(bytes(path.stat().st_size))),
        ("files.json", lambda path, _: path.write_text("{")),
    ],
)
def test_a_torn_checkpoint_is_set_aside_for_the_one_before(saved, pattern, damage):
    damage(next(saved.folder.checkpoint(3).glob(pattern)), saved.weights[3])
    learner, checkpoints = start(saved.config)
    assert checkpoints.restore().update == 2
    assert torch.equal(flat_weights(learner), saved.weights[2])
    assert len(list(saved.folder.checkpoints.glob("torn-update-000003-*"))) == 1
    learner.step(3, [[scored_sample(4, 3)]])  # The optimiser's state is update 2's as well.
    assert torch.equal(flat_weights(learner), saved.weights[3])


def test_weights_from_a_damaged_checkpoint_are_never_trained_on(saved):
    for update, weights in saved.weights.items():
        flip_a_bit_of_a_weight(next(saved.folder.checkpoint(update).glob("*.distcp")), weights)
    with pytest.raises(InputError, match=r"is damaged .* to start again"):
        start(saved.config)[1].restore()
    assert saved.folder.checkpointed_updates() == [1, 2, 3]


def test_a_checkpoint_does_not_bring_back_a_fast_path_that_was_replaced(saved, monkeypatch):
    monkeypatch.setenv("MOPD_GENERAL_PATHS", "fused_optimizer")
    learner, checkpoints = start(saved.config)
    assert checkpoints.restore().update == 3
    assert learner.optimizer.param_groups[0]["fused"] is False
    assert learner.step(4, [[scored_sample(4, 4)]]).skipped is None


def test_a_read_that_fails_is_not_taken_for_damage(saved, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(FileSystemReader, "read_data", stale)
    with pytest.raises(CrashError, match="Stale file handle"):
        start(saved.config)[1].restore()
    assert saved.folder.saved_updates() == [1, 2, 3]


def test_checkpoints_of_another_model_are_refused_and_left_alone(saved, tmp_path, models):
    config = make_config(tmp_path, {**models, "student": write_model(tmp_path / "wider", hidden_size=64)})
    with pytest.raises(InputError, match=r"does not fit student\.model"):
        start(config)[1].restore()
    assert saved.folder.saved_updates() == [1, 2, 3]


def test_the_last_checkpoints_and_the_best_are_kept(saved):
    def history(*scores):
        domains = [{"a": {"score": score}, "b": {"score": None}} for score in scores]
        return History(evaluations=[{"version": i, "domains": figures} for i, figures in enumerate(domains)])

    assert [history(0.9, 0.5, 0.4).best(), history(0.1, 0.5, 0.5).best(), history(None, None).best()] == [1, 2, None]
    save_now(saved.checkpoints, History(update=4))
    saved.checkpoints.prune(best=1, in_use=saved.folder.checkpoint(2))
    assert saved.folder.saved_updates() == [1, 2, 3, 4]
    saved.checkpoints.prune(best=1, in_use=None)
    assert saved.folder.saved_updates() == [1, 3, 4]


def test_free_space_is_checked_before_a_checkpoint_is_written(saved, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(RunError, match=r"no space for a checkpoint .* needs 16 MiB, and 1 MiB are free"):
        save_now(saved.checkpoints, History(update=4))
    assert sorted(path.name for path in saved.folder.checkpoints.iterdir()) == [f"update-00000{i}" for i in (1, 2, 3)]
    assert saved.folder.saved_updates() == [1, 2, 3]


def test_rows_after_the_checkpoint_and_torn_rows_leave_the_metrics(tmp_path, models):
    config = make_config(tmp_path, models)
    config.output.mkdir()
    metrics = RunFolder(config.output).metrics
    metrics.write_bytes(b'{"update": 1}\n{"update": 2}\n{"update": 3}\n\0\xff\0\n{"upda')
    record_of(config, History(update=2), Trackers(RunFolder(config.output), config.tracking, {}, 2))
    assert metrics.read_text() == '{"update": 1}\n{"update": 2}\n'


def test_the_watchdog_logs_the_stacks_of_a_hung_rank_and_tells_the_others_where_it_is(tmp_path, models, monkeypatch):
    monkeypatch.setattr(watchdog_module, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog_module.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    config, failures = make_config(tmp_path, models, "timeouts.watchdog=0.3"), queue.Queue()
    watchdog = Watchdog(tmp_path / "ranks", config.timeouts, rank=1, count=2)

    class Hanging:
        @property
        def schedule(self):
            failures.put(failures.get(timeout=60))
            return config.training.schedule

        def __getattr__(self, name):
            return getattr(config.training, name)

    with capture_logs() as events:
        watchdog.start(failures.put)
        threading.Event().wait(0.6)  # Loading may take longer.
        assert failures.empty()
        watchdog.enter("train")
        learning_rate(Hanging(), 1)  # It hangs in a subfolder's code.
    failure = failures.get()
    assert failure.retry
    assert "rank 1 made no progress for 0.3 s (timeouts.watchdog) in phase train, at schedule.py" in str(failure)
    assert "test_the_watchdog_logs" in events[-1]["stacks"]["MainThread"]
    seen = Watchdog(tmp_path / "ranks", config.timeouts, rank=0, count=2).ranks()
    assert (seen[0]["phase"], seen[1]["phase"]) == ("startup", "train")


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, models):
    folder = Path(write_model(tmp_path / "custom"))
    (folder / "custom.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "custom.OwnConfig", "AutoModelForCausalLM": "custom.Own"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="set `trust_remote_code: true`"):
        check(make_config(tmp_path, {**models, "student": str(folder)}))
    assert not (tmp_path / "ran").exists()

    config = make_config(tmp_path, {**models, "student": str(folder)}, "student.trust_remote_code=true")
    config.output.mkdir()
    save_now(start(config)[1], History(update=1))
    export(RunFolder(config.output).checkpoint(1), tmp_path / "out", tmp_path / "adapter", "float32", True)
    assert type(load_module(ModelConfig(model=str(tmp_path / "out"), trust_remote_code=True), "auto")).__name__ == "Own"
