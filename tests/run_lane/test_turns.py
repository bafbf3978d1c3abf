"""Whole runs whose roles take turns, in real processes."""

import os
import signal
import tempfile
import threading
import time
from collections import Counter
from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file

import chaos
from launching import launched, read_json, read_lines, write_config
from mopd.base.turns import Turn
from support import puzzle_rows, write_rows

UPDATES = 10
SETTINGS = [f"training.updates={UPDATES}", "training.checkpoint_every=2", "training.eval_every=4", "log_level=debug"]
AT_LAG_0 = [*SETTINGS, "training.max_lag=0"]


@pytest.fixture(scope="module")
def configure(models):
    def configure(folder):
        config = write_config(folder, models)
        for seed, name in enumerate(chaos.QUOTAS):
            write_rows(folder / f"{name}-train.jsonl", puzzle_rows(chaos.ROWS, seed))
        return config

    return configure


@pytest.fixture(scope="module")
def apart(tmp_path_factory, configure, train):
    train(configure(folder := tmp_path_factory.mktemp("apart")), *AT_LAG_0, "placement=apart")
    return folder / "run"


def assert_same_weights(*outputs):
    torch.testing.assert_close(*(load_file(output / "model/model.safetensors") for output in outputs), atol=0, rtol=0)


def holders(output):
    """The roles in the order of their turns. It fails if two of them ever held the devices at once."""
    events = [event for name in ("turn_taken", "turn_given") for event in chaos.events(output, "*", name)]
    inside, order = Counter(), []
    for event in sorted(events, key=lambda event: (event["time"], event["event"])):
        role, is_taken = event["service"].partition("-")[0], event["event"] == "turn_taken"
        inside[role] += 1 if is_taken else -1
        if is_taken:
            assert set(+inside) == {role}, event
            order.append(role)
    return [role for role, _ in groupby(order)]


def kill_during(run, holder, victim):
    """The holder is frozen meanwhile, so that the kill cannot miss its turn."""

    def holds():
        events = (event["event"] for event in read_lines(run.output / f"logs/{holder}.log"))
        return [event for event in events if event in ("starting", "turn_taken", "turn_given")][-1] == "turn_taken"

    pid = run.event(holder, "starting")["pid"]
    while True:
        assert run.process.poll() is None
        if holds():
            os.kill(pid, signal.SIGSTOP)
            if is_caught := holds():
                run.signal_service(victim, signal.SIGKILL)
            if not is_caught or victim != holder:
                os.kill(pid, signal.SIGCONT)
            if is_caught:
                return
        time.sleep(0.005)


def test_at_lag_0_teachers_that_take_turns_give_the_same_weights(tmp_path, configure, train, apart):
    train(configure(tmp_path), *AT_LAG_0, "placement=teacher_turns")
    assert_same_weights(apart, tmp_path / "run")


def test_at_lag_0_roles_that_take_turns_give_the_same_weights_and_scores(tmp_path, configure, train, apart):
    train(configure(tmp_path), *AT_LAG_0, "placement=turns")
    assert_same_weights(apart, output := tmp_path / "run")
    for ours, theirs in zip(*(read_json(run / "summary.json")["evaluations"] for run in (output, apart)), strict=True):
        # Timing decides which held-out answers share a teacher's pass, and so how their scores round.
        assert ours["domains"]["a"]["reverse_kl"] == pytest.approx(theirs["domains"]["a"]["reverse_kl"], rel=1e-6)
    copies = Counter((e["teacher"], e["update"]) for e in chaos.events(output, "*", "teacher_copied") if e["update"])
    assert set(copies.values()) == {1}
    assert " ".join(holders(output)).count("rollout teacher trainer") >= UPDATES - 3  # Evaluations add turns.
    seconds = read_lines(output / "metrics.jsonl")[2]["turn_seconds"]
    assert seconds.keys() == {"rollout", "teacher", "trainer"}
    assert all(own["copy"] > 0 and own["wait"] > 0 for own in seconds.values())


def test_a_kill_in_each_phase_loses_no_prompt_and_changes_no_weight(tmp_path, configure, apart):
    # The last two have a replica lose samples that it has generated, and the trainer a model that waits on the host.
    kills = [(service, service) for service in ("rollout-0", "teacher-left", "trainer-0")]
    kills += [("teacher-left", "rollout-0"), ("rollout-0", "trainer-0")]
    with launched(configure(tmp_path), *AT_LAG_0, "placement=turns", "buffer.lease_seconds=3") as run:
        for update, kill in zip((1, 2, 4, 6, 8), kills, strict=True):
            run.wait_for_update(update)
            kill_during(run, *kill)
        status, errors = run.finish(200)
    assert (status, errors.count("was killed by SIGKILL")) == (0, len(kills)), errors
    chaos.check(run.output, UPDATES, max_lag=0)
    assert read_json(run.output / "summary.json")["ledger"]["dropped"] == {}
    assert_same_weights(apart, run.output)


def test_ranks_and_replicas_take_turns_through_trials_a_warm_up_and_a_stop(tmp_path, configure):
    settings = [*SETTINGS, "placement=turns", "training.ranks=2", "rollout.replicas=2", "training.max_lag=2"]
    settings += ["strategy=auto", "training.teacher_warmup=2", "training.checkpoint_every=0", "rollout.max_leases=2"]
    with launched(configure(tmp_path), *settings, "training.updates=1000") as run:
        run.wait_for_update(5)
        run.process.terminate()
        status, errors = run.finish()
    assert status == 130, errors
    rows = read_lines(run.output / "metrics.jsonl")
    assert [row.get("teacher_warmup", False) for row in rows[:3]] == [True, True, False]
    assert all(row["max_lag"] == 0 and row["logprob_mismatch"] < 1e-5 for row in rows[2:])
    assert set(holders(run.output)) == {"rollout", "teacher", "trainer"}
    assert (run.output / f"checkpoints/update-{len(rows):06d}").is_dir()


def test_no_lease_or_deadline_ends_while_each_role_in_turn_is_kept_waiting(tmp_path, configure, train, monkeypatch):
    limits = ["buffer.lease_seconds=2", *(f"timeouts.{name}=6" for name in ("batch", "teacher", "watchdog"))]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def intrude():
        """Takes the turn after each role's, which the next one must then wait for."""
        while len(read_lines(tmp_path / "run/metrics.jsonl")) < 1:
            time.sleep(0.01)
        turn = Turn(next(tmp_path.glob("mopd-*/turns")), "intruder", "0", 60)
        for role in ("rollout", "teacher", "trainer"):
            while not (turn.try_take() and holders(tmp_path / "run")[-1] == role):
                if turn.is_held:
                    turn.give()
                time.sleep(0.01)
            time.sleep(8)
            turn.give()

    threading.Thread(target=intrude, daemon=True).start()
    said = train(configure(tmp_path), *AT_LAG_0, *limits, "placement=turns", "training.eval_every=0")
    rows = [row["turn_seconds"] for row in read_lines(tmp_path / "run/metrics.jsonl")]
    assert all(max(row[role]["wait"] for row in rows) > 6 for role in ("rollout", "teacher", "trainer"))
    assert "Restarting" not in said and read_json(tmp_path / "run/summary.json")["wasted"] == {}
    assert {event["status"] for event in chaos.events(tmp_path / "run", "rollout-*", "teacher_attempt")} == {"OK"}
