import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

from mopd.rpc import retrying


def test_patience_counts_from_the_first_failure_and_not_from_the_start_of_a_long_call(monkeypatch):
    now = 0
    monkeypatch.setattr(retrying, "turns", SimpleNamespace(clock=lambda: now))
    retries = retrying.Retries(seconds=10, pause=0)
    for now in (1000, 1009, 1010):  # when each attempt fails
        assert asyncio.run(retries.wait()) == (now < 1010)
    assert retries.attempt == 3


def test_no_wait_depends_on_a_channels_state_and_no_service_answers_internal():
    root = Path(__file__).parents[2]
    files = [path for folder in ("mopd", "services") for path in (root / folder).rglob("*.py")]
    wrong = re.compile(r"wait_for_ready=True|channel_ready|get_state\(|abort\(\s*grpc.StatusCode.INTERNAL")
    assert files and [str(path) for path in files if wrong.search(path.read_text())] == []
