"""A run that goes wrong says so, and a message says only what it means."""

import json
import socket

import pytest

from launching import mopd, read_json, write_config
from mopd.base import terminal
from mopd.base.errors import InputError
from mopd.config.config_file import load_config
from mopd.config.resolved import resolve
from mopd.prepare.checks.check import check
from parts import distances_of, health_of
from support import make_config

STEADY = {"reverse_kl": 0.5, "entropy": 1.0, "candidate_mass": 0.95, "reward": 0.8, "truncated": 2}


def signs(config, *phases):
    """The kinds of warning after each phase, in which these figures hold for four updates."""
    health, found = health_of(config), []
    for phase in (STEADY | changes for changes in phases):
        row = {"loss": phase.get("loss", 1), "samples": {"a": 32}, "tokens": {"a": 200}, "domains": {"a": phase}}
        found.append([health.add(row) for _ in range(4)][-1])
    return found


@pytest.mark.parametrize(
    ("change", "kind", "cure"),
    [
        ({"reverse_kl": 2.5}, "diverged", "learning_rate than 0.01"),
        ({"entropy": 3.5}, "collapsed", "student.merge"),
        ({"reward": 0.1}, "collapsed", "learning_rate"),
        ({"truncated": 20}, "truncated", "sampling.max_tokens"),
        ({"candidate_mass": 0.4}, "low_coverage", "objective.top_k"),
    ],
)
def test_each_sign_is_named_with_its_cure_while_it_lasts(tmp_path, models, change, kind, cure):
    before, during, after = signs(make_config(tmp_path, models), {}, change, {})
    assert before == after == {} and list(during) == [kind] and cure in during[kind]


def test_a_run_that_learns_or_only_wavers_gets_no_warning(tmp_path, models):
    phases = [{"truncated": 32, "reward": 0}, {"reverse_kl": 1.2, "reward": 0.7}, {"reverse_kl": 0, "entropy": 0}]
    assert signs(make_config(tmp_path, models), *phases) == [{}] * 3


def test_a_sign_must_last_and_forward_kl_may_spread_the_student_while_its_loss_falls(tmp_path, models):
    wild = {"reverse_kl": 5, "entropy": 4}
    long = make_config(tmp_path, models, "training.updates=300")
    assert list(map(bool, signs(long, {}, wild, {}, wild, wild, wild))) == [False] * 5 + [True]
    forward = make_config(tmp_path, models, "objective={type: topk_kl, direction: forward}")
    assert list(map(bool, signs(forward, {}, wild | {"loss": 0.5}, wild | {"loss": 2}))) == [False, False, True]


def test_a_student_may_leave_its_recent_samples_far_behind_but_not_for_good(tmp_path, models):
    health = health_of(make_config(tmp_path, models, "training.updates=40"))

    def warned(*mismatches):
        return [bool(health.add({"max_lag": 2, "logprob_mismatch": nats})) for nats in mismatches]

    # The first updates of the guessing recipe at a rate of 3e-3, in a run that went on to learn.
    assert not any(warned(0.01, 5.8, 16.5, 2.1, 1.7, 16.3, 9.4, 1.3)) and not health.ruin
    assert warned(*[16] * 10) == [False] * 9 + [True]
    assert (health.sound_until, warned(*[16] * 9), health.ruin) == (8, [True] * 9, None)
    assert warned(16) and "16 nats a token from its own recent samples" in health.ruin


def test_under_forward_kl_a_student_may_ramble_for_a_while_and_not_for_good(tmp_path, models):
    forward = make_config(tmp_path, models, "objective={type: topk_kl, direction: forward}", "training.updates=300")
    found = signs(forward, {}, *[{"truncated": 20, "loss": 0.5}] * 9)
    assert found[:8] == [{}] * 8 and list(found[-1]) == ["truncated"]


def test_the_best_checkpoint_is_named_when_the_last_is_clearly_worse():
    from mopd.evaluation.health import last_is_worse

    def verdict(*scores):
        domains = [{"a": {"score": score, "interval": [score - 0.05, score + 0.05]}} for score in scores]
        return last_is_worse([{"version": n, "domains": figures} for n, figures in enumerate(domains)], best=1)

    assert "against 80.0% after update 1" in verdict(0.1, 0.8, 0.6) and "--best" in verdict(0.1, 0.8, 0.6)
    assert verdict(0.1, 0.8, 0.75) is None and "before training" in verdict(0.5, 0.1, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["1e6", "1e12"])
def test_a_ruinous_learning_rate_is_named_on_the_terminal_in_the_summary_and_in_the_report(tmp_path, models, rate):
    settings = "domains.b.teacher=left", f"training.learning_rate={rate}", "training.max_lag=0"
    errors = mopd("run", write_config(tmp_path, models), *settings, status=1).stderr
    warning = read_json(tmp_path / "run/summary.json")["warnings"]["diverged"]
    assert "at update 1, the run has diverged" in warning and f"learning_rate than {float(rate):g}" in warning
    assert warning in errors and warning[:60] in (tmp_path / "run/report.html").read_text()


def test_terminal_escapes_are_shown_as_text(capsys):
    terminal.warn("raised \x1b[2J\x9b1m")
    terminal.print_table("title", ["a"], [["\x1b]0;x\x07"]])
    out, err = capsys.readouterr()
    assert r"raised \x1b[2J\x9b1m" in err and r"\x1b]0;x\x07" in out


def test_yaml_that_is_too_deep_is_refused_and_names_stay_as_typed(tmp_path):
    (path := tmp_path / "run.yaml").write_text("seed: " + "[" * 5000 + "]" * 5000)
    with pytest.raises(InputError, match="nested too deeply"):
        load_config(path)
    domains = "{010: {train: a, teacher: no, filter: {code: 007}}, no: {train: a}}"
    path.write_text(f"{{output: o, student: {{model: m}}, teachers: {{no: {{model: m}}}}, domains: {domains}}}")
    config = load_config(path, ["domains.no.teacher=no"])
    assert (config.teaching.routes, config.domains["010"].filter) == ({"010": "no", "no": "no"}, {"code": ("007",)})


def test_a_negative_estimate_of_the_kl_is_shown_as_it_is(tmp_path, models):
    assert "-0.042 nats" in distances_of(make_config(tmp_path, models), {"a": -0.042})[0][0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("teachers.left.address=HOST", r"teachers\.left\.address: .*teacher left at"),
        ("teachers.left.address=http://HOST", "is a URL"),
        ("teachers.left.engine={type: sglang, url: 'http://HOST'}", r"teachers\.left\.engine\.url: .*did not answer"),
        ("rollout.engine={type: sglang, url: 'http://HOST'}", r"rollout\.engine\.url"),
    ],
)
def test_the_check_refuses_a_server_that_is_not_there(tmp_path, models, override, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        overrides = override.replace("HOST", f"127.0.0.1:{closed.getsockname()[1]}"), "timeouts.reconnect=0.1"
        with pytest.raises(InputError, match=message):
            check(make_config(tmp_path, models, *overrides))


SHOP = """
from mopd.environments import Turn

class Shop:
    def __init__(self, row): self.file = open(row["file"], "a", buffering=1)
    def start(self): return "1 2"
    def respond(self, reply):
        self.file.write("r")
        return Turn()
    async def close(self): self.file.write("c")
"""


def test_an_environment_is_closed_its_trial_can_be_switched_off_and_its_samples_have_their_prompt(tmp_path, models):
    from mopd.evaluation.held_out import held_out_sets
    from mopd.evaluation.offline import answer_rows

    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"file": str(calls := tmp_path / "calls")}))
    domain = f"domains={{a: {{train: {tmp_path}/rows.jsonl, task: '{tmp_path}/shop.py:Shop', teacher: left}}}}"
    check(make_config(tmp_path, models, domain))
    check(
        config := make_config(
            tmp_path, models, domain, "domains.a.try_task=false", f"domains.a.eval={tmp_path}/rows.jsonl"
        )
    )
    assert calls.read_text() == "rc" + "cc"
    [example] = answer_rows(config, config.student, None, held_out_sets(resolve(config)))["a"].examples("a")
    assert example["prompt"] == [{"role": "user", "content": "1 2"}] and calls.read_text().endswith("crc")
