import asyncio
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, seal, write_text
from mopd.cli import app
from mopd.prepare.checks.check import check
from mopd.runs.manifest import write_manifest
from rig import teacher_service
from support import WORDS, free_port, load_engine, make_config, puzzle_rows, recipe, write_model, write_rows

SWAPPED = [*WORDS[:40], WORDS[41], WORDS[40], *WORDS[42:]]


def with_teacher(tmp_path, models, **settings):
    return make_config(tmp_path, {**models, "right": write_model(tmp_path / "teacher", **settings)})


@pytest.mark.parametrize(("share", "verdict"), [(0.5, "is ready to run."), (1e-6, "may run out of memory")])
def test_the_command_calls_a_config_ready_only_if_it_fits(tmp_path, models, share, verdict):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(recipe(tmp_path, models)))
    overrides = ["training.device=auto", f"training.memory_share={share}", f"check_memory={share == 0.5}"]
    result = CliRunner().invoke(app, ["check", str(path), "--gpus", "1", *overrides], catch_exceptions=False)
    assert result.exit_code == 0
    assert verdict in result.stdout.splitlines()[-1]


def test_a_good_config_has_no_warnings_and_writes_nothing(tmp_path, models):
    config = make_config(tmp_path, models)
    findings = check(config)
    assert findings.warnings == []
    assert "a train: 20 rows of up to about 15 tokens, teacher left" in findings.notes
    assert not config.output.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [(SWAPPED, "id 40 is '36' to the student, and is '37' to the teacher"), (WORDS[:90], "id 90 .* does not have it")],
)
def test_a_teacher_with_other_tokens_is_refused_by_name_and_id(tmp_path, models, words, message):
    with pytest.raises(InputError, match=f"teacher right .*{message}"):
        check(with_teacher(tmp_path, models, words=words))


def test_a_teacher_at_an_address_is_checked_too(tmp_path, models):
    async def main():
        async with teacher_service(with_teacher(tmp_path, models, words=SWAPPED), "right") as host:
            await asyncio.to_thread(
                check, make_config(tmp_path, models, f"teachers.right={{address: '{host.address}'}}")
            )

    with pytest.raises(InputError, match=r"teacher right .*id 40"):
        asyncio.run(main())


def test_a_teacher_may_have_more_tokens(tmp_path, models):
    assert check(with_teacher(tmp_path, models, words=[*WORDS, "extra"])).warnings == []


def test_different_stop_tokens_are_both_named(tmp_path, models):
    [warning] = check(with_teacher(tmp_path, models, eos=3)).warnings
    assert "the student ends its turn on id 1 ('<eos>'); teacher right on id 3 ('<assistant>')" in warning
    assert "sampling.stop_token_ids=[3]" in warning


def test_a_different_chat_template_is_a_warning_if_the_teacher_is_told_not_to_use_it(tmp_path, models):
    teacher = write_model(tmp_path / "teacher", template="{{ messages[0].content }}")
    config = make_config(tmp_path, {**models, "right": teacher}, "teachers.right.chat_template=student")
    [warning] = check(config).warnings
    assert "teacher right has another chat template" in warning


def test_a_share_that_nothing_reads_is_a_warning(tmp_path, models):
    [warning] = check(make_config(tmp_path, models, "domains.b.share=3")).warnings
    assert warning.startswith("domains.b.share has no effect without objective.domain_weights")
    assert not check(make_config(tmp_path, models, "domains.b.share=3", "objective.domain_weights=static")).warnings


def test_a_prompt_must_fit_its_teachers_context(tmp_path, models):
    with pytest.raises(InputError, match=r"b-train\.jsonl, line \d+: its 15 tokens do not fit a context of 10"):
        check(with_teacher(tmp_path, models, max_position_embeddings=10))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("domains.b.eval=/nowhere/dev.jsonl", r"domains\.b\.eval: cannot read /nowhere/dev\.jsonl: No such file"),
        ("domains.b.train=puzzles:chess", "no such set; choose from countdown4-train"),
        ("domains.b.task=graph_color", r"b-train\.jsonl, line 1: "),
        ("student.model=/nowhere/model", "student: cannot load the model /nowhere/model: no such folder"),
        ("teachers.left.tokenizer=/nowhere", r"teachers\.left: cannot load the tokenizer /nowhere"),
        ("buffer.redis_url=redis://127.0.0.1:abc", r"buffer\.redis_url: Port"),
        ("rollout.engine={type: sglang, command: [/nowhere/python]}", r"rollout\.engine\.command"),
        ("rollout={weights: broadcast, engine: {type: sglang, url: 'http://elsewhere'}}", "another host"),
        ("student.lora={targets: [qproj]}", "no layer qproj; choose from down_proj"),
        ("teachers.left.adapter=/nowhere", "cannot load the adapter /nowhere"),
        ("sampling.stop_token_ids=[100]", "the student has no token 100"),
        ("rollout.engine.device=cuda:99", r"rollout\.engine\.device: device cuda:99"),
        (f"output={__file__}/run", "not a folder"),
    ],
)
def test_a_missing_or_wrong_input_is_named(tmp_path, models, override, message):
    with pytest.raises(InputError, match=message):
        check(make_config(tmp_path, models, override))


def test_a_teacher_that_does_not_answer_is_named(tmp_path, models):
    absent = f"teachers.left={{address: '127.0.0.1:{free_port()}'}}"
    with pytest.raises(InputError, match=r"teachers\.left: waited 0\.1 s for teacher left"):
        check(make_config(tmp_path, models, absent, "timeouts.reconnect=0.1"))


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("model.safetensors", None, "has no weights"),
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1",
            r"cannot load the file model\.safetensors",
        ),
        ("config.json", b"{", "cannot load the model"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_model_folder_is_refused(tmp_path, models, pattern, content, message):
    config = with_teacher(tmp_path, models)
    for path in (tmp_path / "teacher").glob(pattern):
        path.write_bytes(content) if content else path.unlink()
    with pytest.raises(InputError, match=rf"teachers\.right: .*{message}"):
        check(config)


def test_a_model_that_lacks_a_tensor_is_refused_and_not_filled_at_random(tmp_path):
    file = Path(write_model(tmp_path)) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != "lm_head.weight"}, file)
    with pytest.raises(InputError, match=r"lacks 1 of its tensors, such as lm_head\.weight"):
        load_engine(str(tmp_path))


def test_a_prompt_over_the_context_is_refused_by_file_and_row(tmp_path, models):
    rows = write_rows(tmp_path / "long.jsonl", [*puzzle_rows(99, 0), {**puzzle_rows(1, 0)[0], "prompt": "1 " * 300}])
    with pytest.raises(InputError, match=r"long\.jsonl, line 100: its 303 tokens do not fit a context of 256"):
        check(make_config(tmp_path, models, f"domains.a.train={rows}"))


def test_the_reward_function_is_tried(tmp_path, models):
    (tmp_path / "mine.py").write_text("def score(response, row): return row['answer']")
    with pytest.raises(
        InputError, match=r"domains\.a\.task: .*a-train\.jsonl, line 1: .*mine\.py:score raised KeyError"
    ):
        check(
            make_config(tmp_path, models, f"domains.a.task={tmp_path}/mine.py:score", "domains.a.grade_training=true")
        )


def test_a_mirror_that_cannot_be_written_stops_a_new_run_and_not_a_resume(tmp_path, models):
    config = make_config(tmp_path, models, f"mirror=file://{tmp_path}/a-train.jsonl/run")
    with pytest.raises(InputError, match="mirror: cannot write to"):
        check(config)
    write_manifest(config)
    write_text(RunFolder(config.output).checkpoint(2) / "history.json", "{}")
    seal(RunFolder(config.output).checkpoint(2))
    [warning] = check(config).warnings
    assert warning.startswith("mirror: cannot write to")


def test_a_folder_that_is_not_a_run_is_not_overwritten(tmp_path, models):
    (tmp_path / "run/model").mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite"):
        check(make_config(tmp_path, models))


def test_a_run_resumes_only_under_a_config_that_means_the_same(tmp_path, models):
    config = make_config(tmp_path, models, "buffer.redis_url=redis://:secret@127.0.0.1")
    write_manifest(config)
    folder = RunFolder(config.output)
    assert "secret" not in folder.manifest.read_text()
    write_text(folder.checkpoint(2) / "history.json", "{}")
    seal(folder.checkpoint(2))
    harmless = ["training.updates=9", "training.ranks=2", "rollout.replicas=3", "timeouts.batch=500"]
    assert "output: a checkpoint after update 2" in check(make_config(tmp_path, models, *harmless)).notes
    other_rows = write_rows(tmp_path / "other.jsonl", [{"prompt": "1"}])
    for overrides, message in [
        (["objective.type=advantage"], r"\(objective\.type was candidate and is advantage\)"),
        (["seed=1"], "seed was 0 and is 1"),
        ([f"domains.a.train={other_rows}", "domains.a.task=null"], r"domains\.a\.train has other rows"),
        (["training.updates=1"], "has already made 2"),
    ]:
        with pytest.raises(InputError, match=message):
            check(make_config(tmp_path, models, *overrides))
