"""What the check passes does not fail later for a cause that it could have seen."""

import io
import json
import shutil
import signal
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from chats import say
from mopd import cli
from mopd.__main__ import main
from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder, seal, write_text
from mopd.prepare.checks.check import check
from mopd.runs.manifest import write_manifest
from mopd.text.tokenizer import Tokenizer
from planning import estimate_disk
from support import TEMPLATE, make_config, recipe, write_model, write_rows

# Each word is one token, so these rows have many bytes and few tokens.
WORDY = [{"prompt": f"{n} {'w' * 400}", "completion": "7"} for n in range(40)]
DENSE = {"prompt": "1 " * 148, "completion": "7"}


def configure(folder, models, split, rows, *overrides):
    plain = write_rows(folder / "plain.jsonl", [{"prompt": "2 2", "completion": "7", "hint": "3"}])
    files = {"train": plain, split: write_rows(folder / "rows.jsonl", rows)}
    domain = f"domains={{a: { {**files, 'teacher': 'left', 'task': 'exact'} }}}"
    return make_config(folder, models, domain, "sampling.context=128", *overrides)


@pytest.mark.parametrize(
    ("split", "objective"), [("train", "candidate"), ("train", "sft"), ("eval", "candidate"), ("test", "sft")]
)
def test_a_row_with_few_bytes_and_many_tokens_is_refused(tmp_path, models, split, objective):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 41: its 15\d tokens do not fit a context of 128"):
        check(configure(tmp_path, models, split, [*WORDY, DENSE], f"objective.type={objective}"))


def test_the_tokens_that_a_template_adds_to_each_turn_count(tmp_path, models):
    model = write_model(tmp_path / "model", template=TEMPLATE.replace("<eos>", "5 " * 20 + "<eos>"))
    short, long = ({"prompt": [*[say("user", "1"), say("assistant", "2")] * n, say("user", "1")]} for n in (2, 3))
    rows = [row | {"label": "7"} for row in [*WORDY, short, long]]
    with pytest.raises(InputError, match=r"line 42: its 162 tokens"):
        check(configure(tmp_path, dict.fromkeys(models, model), "eval", rows))


def test_a_scored_row_must_fit_its_teacher_with_its_hint(tmp_path, models):
    rows = [{"prompt": "1", "label": "7"}, {"prompt": "3", "label": "7", "hint": "1 " * 300}]
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: its 305 tokens do not fit"):
        check(configure(tmp_path, models, "eval", rows, "domains.a.hint={field: hint}"))


def test_every_dropped_row_is_counted(tmp_path, models):
    rows = [DENSE | {"prompt": "1 " * 300}, *WORDY * 26, DENSE]
    assert (
        "2 of 1,042 rows do not fit"
        in check(configure(tmp_path, models, "train", rows, "sampling.overlong=drop")).warnings[0]
    )


def test_rows_whose_bytes_cannot_pass_the_context_are_not_tokenised(tmp_path, models, monkeypatch):
    encode, spy = Tokenizer.encode_prompt, Mock()
    monkeypatch.setattr(Tokenizer, "encode_prompt", lambda self, prompt: (spy(), encode(self, prompt))[1])
    check(configure(tmp_path, models, "train", [{"prompt": f"{n} " * 20, "label": "7"} for n in range(1000)]))
    assert 0 < spy.call_count < 50


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))


@pytest.mark.parametrize("machine", [True, False], ids=["here", "in a pod"])
def test_a_disk_that_is_too_small_is_refused(tmp_path, models, monkeypatch, machine):
    leave_free(monkeypatch, 8 * 2**20)
    with pytest.raises(InputError, match=r"output: the run needs up to \d+ MiB.* has 8 MiB free; .*keep_checkpoints"):
        check(make_config(tmp_path, models), machine=machine)


def test_a_disk_that_only_the_longest_samples_would_fill_is_a_warning(tmp_path, models, monkeypatch):
    leave_free(monkeypatch, estimate_disk(config := make_config(tmp_path, models)))
    [warning] = check(config).warnings
    assert "output: with long samples, the run may need" in warning


def test_a_run_is_not_charged_for_checkpoints_that_it_will_not_write(tmp_path, models):
    def needs(*overrides):
        return estimate_disk(make_config(tmp_path, models, "training.keep_checkpoints=9", *overrides))

    one = needs("training.checkpoint_every=2") - needs()
    assert one > 0 and needs("training.checkpoint_every=1") == needs("training.eval_every=1") == needs() + 2 * one


def test_a_resumed_run_needs_room_for_what_it_has_yet_to_write(tmp_path, models, monkeypatch):
    config = make_config(tmp_path, models, "training.checkpoint_every=1")
    write_manifest(config)
    write_text((saved := RunFolder(config.output).checkpoint(2)) / "history.json", "{}")
    (saved / "weights").write_bytes(bytes(200_000))
    seal(saved)
    leave_free(monkeypatch, estimate_disk(config) - 200_000)
    assert "output: a checkpoint after update 2" in check(config).notes
    leave_free(monkeypatch, 2**20)
    with pytest.raises(InputError, match="has 1 MiB free"):
        check(config)


def test_rows_are_shown_on_a_terminal_that_lacks_their_characters(tmp_path, models, monkeypatch):
    (path := tmp_path / "run.yaml").write_text(json.dumps(recipe(tmp_path, models)))
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    monkeypatch.setattr(cli, "main", lambda: cli.app(["check", str(path), "--show", "1"], standalone_mode=False))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The tests' own process keeps its handlers.
    main()
    assert rb"\u27e6the student's reply" in terminal.buffer.getvalue()
