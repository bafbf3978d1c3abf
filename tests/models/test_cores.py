"""Processes with seats divide the cores by who has work."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from mopd.models import cores

CORES = 7
# It holds a seat as a service does, and spares itself the import of torch.
OTHER = """
import sys
from mopd.models import cores
cores.Seat.adjust = lambda self: None
while input():
    with cores.working():
        input("working\\n")
    print("idle", flush=True)
"""


@pytest.fixture
def seated(tmp_path, monkeypatch):
    """Gives this process seat 1 of 3, and yields a function that starts a process on another."""

    def start(number, rank=0):
        environment = cores.seat_environment(tmp_path, CORES, 3, number) | {"LOCAL_RANK": str(rank)}
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            other = subprocess.Popen([sys.executable, "-c", OTHER], stdin=-1, stdout=-1, text=True)
        stack.enter_context(other)
        stack.callback(other.kill)
        return other

    monkeypatch.setenv(cores.VARIABLE, cores.seat_environment(tmp_path, CORES, 3, 1)[cores.VARIABLE])
    cores._own_seat.cache_clear()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cores._own_seat.cache_clear)
        yield start


def turn(other, state):
    print("go", file=other.stdin, flush=True)
    assert other.stdout.readline().strip() == state


@cores.working()
def threads():
    return torch.get_num_threads()


def test_the_cores_go_to_those_that_work_and_a_frozen_or_killed_process_holds_nobody_up(seated):
    first, last = seated(0), seated(0, rank=2)
    assert threads() == 7
    turn(last, "working")
    assert threads() == 4  # The earlier seat has the spare core.
    turn(first, "working")
    assert threads() == 2
    turn(last, "idle")
    assert threads() == 3
    first.send_signal(signal.SIGSTOP)
    assert threads() == 3
    first.kill()
    first.wait()
    assert threads() == 7


def test_the_threads_follow_the_work_within_a_forward_and_a_backward_pass(seated):
    other, seen = seated(0), []

    def note(state):
        seen.append(torch.get_num_threads())
        turn(other, state)

    class Layer(torch.nn.Module):
        def __init__(self, forward, backward):
            super().__init__()
            self.states = forward, backward

        def forward(self, values):
            note(self.states[0])
            (inner := values + 1).register_hook(lambda _: note(self.states[1]))
            return inner + 1

    model = torch.nn.Sequential(Layer("working", "idle"), Layer("idle", "working"))
    cores.adjust_between(model)
    with cores.working():
        model(torch.zeros(1, requires_grad=True)).backward()
    assert seen == [7, 3, 7, 3]


def test_the_trainers_peak_counts_every_core_that_it_may_get(seated):
    assert cores.teams(2) == CORES  # It measures one thread's rate here.


def test_a_process_with_no_seat_keeps_its_threads():
    assert threads() == 1 and cores.teams(2) == 2
