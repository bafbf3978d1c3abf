"""mopd overwrites only what it wrote, and says so when it falls back or would start again."""

import shutil

import pytest
import torch

from launching import command, read_json, read_lines
from mopd.base.errors import InputError, RunError
from mopd.base.run_folder import RunFolder, atomic_folder, seal
from mopd.base.storage import filesystem
from mopd.config.config_file import load_config
from mopd.config.resolved import resolve
from mopd.prepare import merged_start
from mopd.prepare.checks.check import check
from mopd.runs.manifest import write_manifest
from mopd.runs.mirror_store import MirrorStore
from mopd.runs.verify import verify
from mopd.weights.volume import Volume, remove_versions
from mopd_trainer.checkpoints import remove_checkpoint
from mopd_trainer.records.history import History
from parts import save_now
from runs.mirrored import Run, fail_on, intercept
from support import make_config

MINE = "the user's own"


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MINE)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run.yaml", ["demo"]),
        ("results.json", ["demo"]),
        ("run/report.html", ["demo"]),
        ("distil.yaml", ["demo", "tictactoe"]),
        ("manifest.json", ["data", "puzzles"]),
        ("graph12-dev.jsonl.gz", ["data", "puzzles"]),
        ("tictactoe-sft.jsonl", ["data", "tictactoe", "--games", "1"]),
    ],
)
def test_a_command_refuses_before_it_writes_over_the_users_file(tmp_path, monkeypatch, name, arguments):
    for demo in ("puzzles", "tictactoe"):
        monkeypatch.setattr(f"mopd.demo.{demo}._write_inputs", lambda _: pytest.fail("it began to write"))
    mine = plant(tmp_path / name)
    with pytest.raises(InputError, match=f"would overwrite {mine}"):
        command(*arguments, "--out", tmp_path)
    assert [path for path in tmp_path.rglob("[!.]*") if path.is_file()] == [mine] and mine.read_text() == MINE


def test_a_command_may_write_over_its_own_files(tmp_path):
    for games in "12":
        command("data", "tictactoe", "--games", games, "--out", tmp_path)
    assert len(read_lines(tmp_path / "tictactoe-sft.jsonl")) == 2


@pytest.mark.parametrize("name", ["report.html", "token", "test.json"])
def test_a_run_refuses_a_folder_with_the_users_file(tmp_path, models, name):
    with pytest.raises(InputError, match=f"would overwrite {plant(tmp_path / 'run' / name)}"):
        check(make_config(tmp_path, models))


@pytest.mark.parametrize("model", ["student", "left"])
def test_a_run_refuses_a_models_folder(tmp_path, models, model):
    with pytest.raises(InputError, match=r"output: the run would write into (student|teachers\.left)\.model"):
        check(make_config(tmp_path, models, f"output={models[model]}"))


def test_a_comparison_and_a_report_leave_the_users_pages(stored):
    for page, arguments in [("mine.html", ["compare", "--out", stored / "mine.html"]), ("run/report.html", ["report"])]:
        with pytest.raises(InputError, match=f"would overwrite {plant(stored / page)}"):
            command(*arguments, stored / "run")


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: next(folder.glob("*/*.distcp")).write_bytes(b"")])
def test_a_run_that_has_lost_its_checkpoints_does_not_start_again_by_itself(stored, damage):
    shutil.rmtree(stored / "run/model")
    damage(stored / "run/checkpoints")
    with pytest.raises(InputError, match="to start again from update 0"):
        check(load_config(stored / "run.yaml", ["training.updates=4"]))


@pytest.mark.slow
def test_a_finished_run_is_exported_again_if_its_model_is_empty_or_of_another_dtype(stored):
    weights, mine = stored / "run/model/model.safetensors", plant(stored / "run/model/student-q4.gguf")
    whole, card = weights.read_bytes(), plant(stored / "run/model/README.md")
    command("run", stored / "run.yaml")
    assert card.read_text() == MINE
    weights.write_bytes(b"")
    command("run", stored / "run.yaml")
    assert weights.read_bytes() == whole
    command("run", stored / "run.yaml", "training.export_dtype=bfloat16")
    assert weights.stat().st_size < 0.6 * len(whole)
    assert mine.read_text() == card.with_name("README.md.kept").read_text() == MINE
    mine.unlink()
    assert verify(stored / "run")


def test_a_damaged_run_goes_on_from_what_is_whole_says_so_and_keeps_the_users_file(stored, train):
    run, mine = stored / "run", plant(stored / "run/model/student-q4.gguf")
    # A later checkpoint, in which one bit of a weight has flipped.
    later = shutil.copytree(run / "checkpoints/update-000002", run / "checkpoints/update-000003")
    data, weights = bytearray((later / "__0_0.distcp").read_bytes()), (run / "model/model.safetensors").read_bytes()
    data[data.index(weights[-1000:-984])] ^= 1
    (later / "__0_0.distcp").write_bytes(data)
    for name in ("summary.json", "incarnation.json"):
        (run / name).write_text("")
    others = ["weights/notes.txt", "weights/0001-000001/a.safetensors", ".payloads/1/notes.txt", "logs/a", "samples/a"]
    for name in others:
        plant(run / name)
    errors = train(stored / "run.yaml", "training.updates=4")
    assert "update-000003 was damaged" in errors and "went on after update 2" in errors
    assert [row["update"] for row in read_lines(run / "metrics.jsonl")] == [1, 2, 3, 4]
    assert mine.read_text() == MINE and mine.name not in read_json(run / "manifest.json")["export"]["model"]
    assert len(planted(run)) == 1 + len(others)
    assert {path for name in ("weights", ".payloads") for path in files(run / name)} <= set(planted(run))


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def planted(folder):
    return [path for path in files(folder) if path.read_bytes() == MINE.encode()]


def test_versions_of_the_weights_go_and_the_users_files_among_them_stay(tmp_path, models):
    config = make_config(tmp_path, models)
    folder, snapshot = RunFolder(config.output), {"model.safetensors": {"a": torch.ones(2)}}
    plant(folder.weights / "mine.safetensors")
    volume = Volume(folder, 1, None, {"bytes": 0, "full_bytes": 0})
    for version in (0, 1, 1, 2, 3, 4, 5):
        volume.write(version, snapshot)
        plant(folder.version(1, version) / "mine.safetensors")
    remove_versions(folder)
    assert files(folder.weights) == planted(folder.weights) and len(files(folder.weights)) == 8


def test_saving_and_pruning_checkpoints_leaves_the_users_files_and_links(saved, tmp_path):
    folder = saved.folder
    for path in (folder.checkpoint(3) / "a", folder.checkpoints / ".download.partial/a", folder.checkpoint(1) / "a"):
        plant(path)
    (folder.checkpoint(1) / "files.json").write_text("")
    (folder.checkpoint(2) / "link").symlink_to(tmp_path / "elsewhere")
    save_now(saved.checkpoints, History(update=3))
    for update in (1, 2):
        remove_checkpoint(folder.checkpoint(update))
    assert len(planted(folder.root)) == 3 and (folder.checkpoints / "kept-update-000002/link").is_symlink()
    assert list(folder.checkpoints.glob("*/*.distcp")) == [folder.checkpoint(3) / "__0_0.distcp"]


def test_an_earlier_merge_goes_and_the_users_file_in_it_stays(tmp_path, models, monkeypatch):
    monkeypatch.setattr(merged_start, "score_base", lambda _: {})
    for scale in (1, 0.5):
        write_manifest(config := make_config(tmp_path, models, f"student.merge.scale={scale}"))
        merged_start.prepare(resolve(config))
        plant(next(config.output.glob("start/merge-*")) / "mine.gguf")
    assert len(planted(config.output)) == 2 and len(list(config.output.glob("start/*/*.safetensors"))) == 1


def test_a_file_that_appears_while_a_folder_is_being_written_is_kept(tmp_path):
    with atomic_folder(tmp_path / "out") as scratch:
        (scratch / "ours").touch()
        plant(tmp_path / "out/mine")
    assert planted(tmp_path) and (tmp_path / "out/ours").exists()


def test_the_mirror_loses_only_what_mopd_put_there(tmp_path, url, monkeypatch):
    run, (there, root) = Run(tmp_path / "a", url).begin().save(1), filesystem(url)
    (old := run.folder.model / "old.safetensors").parent.mkdir()
    old.write_text("old")
    run.mirror.finish()
    for name in ("model", "checkpoints/update-000001"):
        there.pipe_file(f"{root}/{name}/mine.gguf", MINE.encode())
    with monkeypatch.context() as patch, pytest.raises(RunError):  # It leaves half a checkpoint there.
        intercept(patch, url, "put_file", fail_on("config.json"))
        run.save(2).mirror.finish()
    old.rename(old.with_name("new.safetensors"))
    seal(run.save(3).folder.checkpoint(3), digests=True)
    plant(run.folder.checkpoint(3) / "mine.gguf")
    for update in (1, 2):
        shutil.rmtree(run.folder.checkpoint(update))
    run.mirror.finish()
    assert set(MirrorStore(url).sizes("model")) == {"mine.gguf", "new.safetensors", "files.json"}
    assert [name for name in MirrorStore(url).sizes("checkpoints") if "03/" not in name] == ["update-000001/mine.gguf"]
    (again := Run(tmp_path / "b", url)).mirror.restore()
    remove_checkpoint(again.folder.checkpoint(3))
    assert planted(again.folder.checkpoints)
