"""A checkpoint is written from the live tensors while the next update's gradient is computed."""

import errno
from threading import Timer
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from mopd.base.errors import RunError
from mopd.base.run_folder import RunFolder, damage, write_document
from mopd.runs.checkpoint_files import StoredTensors
from mopd.runs.export import Live, export, export_verified
from mopd.runs.manifest import add_to_manifest, write_manifest
from mopd.runs.tracking import Trackers
from mopd_trainer import tensor_writer
from mopd_trainer.loop import train
from mopd_trainer.records import record as record_module
from mopd_trainer.records.history import History
from overlap_worker import check_overlap, held_writer
from parts import record_of
from rig import flat_weights
from support import make_config, scored_sample, write_model
from trainer.saving import start


def test_a_checkpoint_has_its_own_update_although_the_next_has_begun(tmp_path, models):
    check_overlap(make_config(tmp_path, models))


def test_a_staged_checkpoint_lets_the_weights_change_at_once(saved, monkeypatch):
    learner, checkpoints = start(saved.config)
    checkpoints.restore()
    with held_writer():
        with monkeypatch.context() as patch:
            patch.setattr(learner.student.mesh.ranks, "device", torch.device("cuda"))
            checkpoints.save(History(update=4))
        assert not checkpoints.is_reading
        learner.step(5, [[scored_sample(4, 5)]])
    checkpoints.settle()
    assert checkpoints.restore().update == 4
    assert torch.equal(flat_weights(learner), saved.weights[3])


def test_a_write_that_fails_frees_the_optimiser_is_raised_and_leaves_nothing(saved, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_writer, "_write", full)
    saved.checkpoints.save(History(update=4))
    saved.checkpoints.wait_for_tensors()
    with pytest.raises(RunError, match=r"cannot write .*update-000004: .*No space left"):
        saved.checkpoints.settle()
    assert sorted(path.name for path in saved.folder.checkpoints.iterdir()) == [f"update-00000{i}" for i in (1, 2, 3)]


def test_a_crash_waits_for_the_checkpoint_that_is_being_written(saved):
    trainer = Mock(saver=Mock(shutdown_seconds=600, checkpoints=saved.checkpoints))
    with held_writer() as release:
        saved.checkpoints.save(History(update=4))
        trainer.publish.side_effect = torch.OutOfMemoryError
        Timer(0.2, release).start()
        with pytest.raises(torch.OutOfMemoryError):
            train(trainer)
        assert saved.folder.checkpointed_updates() == [1, 2, 3, 4]


def test_a_tied_head_is_stored_once_and_a_live_export_is_the_checkpoints(tmp_path, models):
    config = make_config(tmp_path, {**models, "student": write_model(tmp_path / "tied", tie_word_embeddings=True)})
    config.output.mkdir()
    (learner, checkpoints), path = start(config), RunFolder(config.output).checkpoint(1)
    learner.step(1, [[scored_sample(4, 1)]])
    tensors = learner.student.state()
    with held_writer() as release:

        def await_checkpoint():
            assert not (tmp_path / "live").exists()
            release()
            checkpoints.settle()

        checkpoints.save(History(update=1))
        live = Live(tensors, learner.student.describe, await_checkpoint)
        export_verified(path, tmp_path / "live", tmp_path / "adapter", "bfloat16", False, "", {}, live)
    export(path, tmp_path / "stored", tmp_path / "adapter", "bfloat16")
    files = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("live", "stored")]
    assert files[0] == files[1] and "lm_head.weight" not in load_file(tmp_path / "live/model.safetensors")

    stored = StoredTensors(path)
    assert stored.are_one("model.lm_head.weight", "model.model.embed_tokens.weight") and not damage(path)
    assert not stored.are_one("model.model.norm.weight", "model.model.layers.0.input_layernorm.weight")
    dcp.load({"model": (read := {name: torch.empty_like(t) for name, t in tensors.items()})}, checkpoint_id=path)
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_waiting_for_a_checkpoint_is_not_counted_as_training(tmp_path, models, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(record_module.time, "monotonic", lambda: now[0])
    record = record_of(make_config(tmp_path, models), History())
    with record.timing("train"):
        now[0] += 1
        with record.timing("checkpoint"):
            now[0] += 10
        assert record.phase == "train"
        now[0] += 2
    assert record.history.seconds == {"train": 3, "checkpoint": 10}


def test_an_extension_that_was_killed_still_knows_the_exported_checkpoint(tmp_path, models):
    config = make_config(tmp_path, models, "training.updates=40")
    (folder := RunFolder(config.output)).model.mkdir(parents=True)
    write_manifest(config)
    add_to_manifest(folder, export_update=6)
    write_document(folder.summary, {"status": "running", "updates": 6})
    write_manifest(config)
    # It resumes from a checkpoint that was saved before its end, from its last, or from before one that is torn.
    for history, exported in ((History(update=6), 6), (History(update=40, sound_until=40), 6), (History(update=4), 0)):
        record = record_of(config, history, Trackers(folder, config.tracking, {}, history.update))
        assert record.health.sound_until >= exported and record.exported == exported
