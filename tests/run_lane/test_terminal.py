"""A run does not depend on the terminal that started it."""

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
