"""Runs the `mopd` command as a user does, and reads what it leaves."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import structlog
import yaml
from typer.testing import CliRunner

from mopd.base.logs import silence_events
from mopd.cli import app
from support import recipe

MOPD = [sys.executable, "-m", "mopd"]
ENDLESS = ["training.updates=100000", "training.eval_every=0"]
ONE_TEACHER = "domains.b.teacher=left"


def write_config(folder, models):
    (folder / "run.yaml").write_text(yaml.safe_dump(recipe(folder, models)))
    return folder / "run.yaml"


def mopd(*arguments, status=0, seconds=280):
    result = subprocess.run([*MOPD, *map(str, arguments)], capture_output=True, text=True, timeout=seconds)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def command(*arguments):
    """In this process, which has imported torch already. Events are silenced, as the program's `main` does it."""
    logging = structlog.get_config()
    silence_events()
    try:
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        structlog.configure(**logging)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_lines(path):
    """A last line that is still being written is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_json(path):
    return json.loads(path.read_text())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launched:
    def __init__(self, config, overrides, program):
        self.output = config.parent / "run"
        command = [*program, "run", str(config), *overrides]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        self.family = []

    def wait_for_update(self, update, seconds=200):
        deadline, metrics = time.monotonic() + seconds, self.output / "metrics.jsonl"
        while (metrics.read_bytes().count(b"\n") if metrics.exists() else 0) < update:
            assert self.process.poll() is None, self.process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        self.note_family()

    def note_family(self):
        with suppress(psutil.NoSuchProcess):
            self.family = list({*self.family, *psutil.Process(self.process.pid).children(recursive=True)})

    def event(self, service, name):
        return [event for event in read_lines(self.output / f"logs/{service}.log") if event["event"] == name][-1]

    def signal_service(self, service, number):
        os.kill(self.event(service, "starting")["pid"], number)

    def finish(self, seconds=60):
        """The exit status and standard error. Fails if the run leaves a process behind."""
        _, errors = self.process.communicate(timeout=seconds)
        assert self.family
        assert [process.cmdline() for process in self.family if is_alive(process)] == []
        return self.process.returncode, errors


@contextmanager
def launched(config, *overrides, program=MOPD):
    run = Launched(config, overrides, program)
    try:
        yield run
    finally:
        run.process.kill()
        run.process.communicate()
