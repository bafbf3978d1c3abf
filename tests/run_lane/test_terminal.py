"""A run does not depend on the terminal that started it."""

import json
import os
import pty
import signal
import subprocess
import time

import pytest

from launching import ENDLESS, MOPD, ONE_TEACHER, launched, read_json, read_lines, write_config


@pytest.mark.parametrize("opened", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_a_run_completes_after_whatever_read_its_output_has_gone(tmp_path, models, opened):
    reader, writer = opened()
    command = [*MOPD, "run", write_config(tmp_path, models), ONE_TEACHER]
    with subprocess.Popen(command, stdout=writer, stderr=writer, start_new_session=True) as run:
        os.close(writer)
        assert os.read(reader, 1)
        os.close(reader)
    assert run.returncode == 0
    assert read_json(tmp_path / "run/summary.json")["status"] == "completed"


def test_no_service_is_restarted_because_the_command_was_suspended(tmp_path, models):
    with launched(write_config(tmp_path, models), ONE_TEACHER, "timeouts.watchdog=6", *ENDLESS) as run:
        run.wait_for_update(1)
        time.sleep(4)  # until every service has answered a health check
        run.process.send_signal(signal.SIGSTOP)
        time.sleep(10)
        run.process.send_signal(signal.SIGCONT)
        run.wait_for_update(len(read_lines(run.output / "metrics.jsonl")) + 5)
        run.process.terminate()
        status, errors = run.finish()
    assert status == 130
    assert "Restarting" not in errors


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_during_a_campaigns_checks_leaves_no_traceback(tmp_path, models, number, status):
    campaign, temporary = tmp_path / "campaign.yaml", tmp_path / "temporary"
    settings = {"config": str(write_config(tmp_path, models)), "output": "out", "seeds": [0], "variants": {"a": {}}}
    campaign.write_text(json.dumps(settings))
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([*MOPD, "campaign", campaign], stderr=subprocess.PIPE, text=True, env=environment) as run:
        while not list(temporary.glob("mopd-*/request")):
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.05)
        time.sleep(0.2)  # It now waits for the nursery's imports.
        run.send_signal(number)
        errors = run.communicate()[1]
    assert (run.returncode, errors.split()) == (status, ["Checking", "a"])
    assert number == signal.SIGKILL or not list(temporary.glob("mopd-*"))
