"""Whole runs whose processes are killed, and whose checkpoints are damaged."""

import random
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

import chaos
from launching import ENDLESS, ONE_TEACHER, is_alive, launched, mopd, read_json, read_lines, write_config
from mopd.base.run_folder import RunFolder
from support import fixed_logits, write_model


def test_a_run_completes_through_a_fault_in_each_service_and_in_redis(tmp_path, models):
    faults = [
        ("teacher", "kill"),
        ("redis", "roll back"),
        ("trainer", "kill"),
        ("torchrun", "kill"),  # On one rank, the trainer's parent is the nursery.
        ("buffer", "kill"),
        ("rollout", "freeze"),
    ]
    shape = {"ranks": 1, "replicas": 1, "max_lag": 1, "store": "redis", "schedule": "continuous"}
    assert chaos.survive(tmp_path, models, faults, random.Random(1), **shape) == faults


def test_at_lag_0_a_killed_run_with_a_torn_checkpoint_resumes_to_the_weights_of_an_unbroken_one(tmp_path, models):
    config = write_config(tmp_path, models)
    settings = [ONE_TEACHER, "training.max_lag=0", "training.updates=40", "training.checkpoint_every=2"]
    settings += ["training.eval_every=3", "training.schedule.type=cosine", "training.keep_checkpoints=3"]
    mopd("run", config, *settings, f"output={tmp_path / 'unbroken'}")
    with launched(config, *settings) as run:
        run.wait_for_update(7)
        run.process.kill()
        deadline = time.monotonic() + 60
        while any(map(is_alive, run.family)) and time.monotonic() < deadline:
            time.sleep(0.1)
        run.finish()  # No service outlives its launcher.
    *_, before, torn = sorted(run.output.glob("checkpoints/update-*"))
    tensors = next(torn.glob("*.distcp"))
    tensors.write_bytes(tensors.read_bytes()[:1000])
    errors = mopd("run", config, *settings).stderr
    assert f"{torn} is torn" in errors
    assert f"resuming after update {int(before.name[-6:])}" in errors

    outputs = [tmp_path / "unbroken", run.output]
    torch.testing.assert_close(
        *(load_file(output / "model/model.safetensors") for output in outputs), atol=1e-5, rtol=0
    )
    losses = [[(row["update"], row["loss"]) for row in read_lines(output / "metrics.jsonl")] for output in outputs]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("service", "restarts", "every", "named"),
    [
        ("teacher-left", 1, 0, "teacher-left was killed by SIGKILL, after 1 restarts"),
        ("trainer-0", 0, 2, "trainer was killed by SIGKILL"),
    ],
)
def test_a_service_that_keeps_dying_ends_the_run_with_its_name_and_its_log(
    tmp_path, models, service, restarts, every, named
):
    settings = [ONE_TEACHER, f"restarts={restarts}", "training.max_lag=0", f"training.checkpoint_every={every}"]
    with launched(write_config(tmp_path, models), *settings, *ENDLESS) as run:
        run.wait_for_update(3)
        killed = set()
        while run.process.poll() is None:
            if (pid := run.event(service, "starting")["pid"]) not in killed:
                killed.add(pid)
                run.signal_service(service, signal.SIGKILL)
            time.sleep(0.05)
        status, errors = run.finish()
    assert status == 1
    assert f"error: {named}" in errors
    assert f"The end of {run.output}/logs/{service}.log:\n  20" in errors  # A log line begins with its date.
    assert read_json(run.output / "summary.json")["status"] == "failed"
    # A trainer that outlives the failure saves all its updates. One that is killed loses those since its checkpoint,
    # and the next may still have been on its way to the disk.
    made = read_lines(run.output / "metrics.jsonl")[-1]["update"]
    assert made - 2 * every <= RunFolder(run.output).saved_updates()[-1] <= made


def test_a_replica_that_hangs_without_stopping_is_restarted(tmp_path, models, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes, signal\n"
        "signal.signal(signal.SIGUSR2, lambda *_: ctypes.PyDLL(None).sleep(1000))  # It keeps the interpreter's lock.\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with launched(write_config(tmp_path, models), "timeouts.watchdog=6", *ENDLESS) as run:
        run.wait_for_update(1)
        time.sleep(8)  # until it has answered a health check
        run.signal_service("rollout-0", signal.SIGUSR2)
        run.wait_for_update(len(read_lines(run.output / "metrics.jsonl")) + 5)
        run.process.terminate()
        status, errors = run.finish()
    assert status == 130
    assert "rollout-0 answered no health check for 6 s. Restarting it" in errors


def test_a_teacher_that_only_returns_nan_fails_the_run_with_that_cause_and_no_restart(tmp_path, models):
    broken = write_model(tmp_path / "broken", edit=fixed_logits({9: float("nan")}))
    config = write_config(tmp_path, {**models, "left": broken})
    errors = mopd("run", config, ONE_TEACHER, "domains.a.eval=null", "domains.b.eval=null", status=1).stderr
    assert "prompts in a row" in errors
    assert "teacher_not_finite" in errors
    assert "Restarting" not in errors
    assert read_lines(tmp_path / "run/metrics.jsonl") == []
