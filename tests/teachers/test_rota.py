"""The order in which a process's models work and are copied. The engines only record what is done with them."""

import asyncio
from contextlib import asynccontextmanager
from itertools import groupby

import pytest

from loops import in_a_loop
from mopd.rpc.channels import together
from mopd_teacher import rota as rota_module
from mopd_teacher.rota import Rota
from rig import running


class Device:
    def __init__(self, seats):
        self.seats, self.held, self.working, self.events = seats, set(), [], []

    def order(self, kind):
        return "".join(name for name, _ in groupby(name for what, name in self.events if what == kind))


class Recorder:
    progress, busy = 0, False

    def __init__(self, name, device):
        self.name, self.device = name, device
        self._take()

    async def release(self):
        assert self.name not in self.device.working
        self.device.held.remove(self.name)

    async def resume(self):
        self._take()
        self.device.events.append(("copy", self.name))
        await asyncio.sleep(0.002)

    async def work(self, seconds):
        assert self.name in self.device.held and set(self.device.working) <= {self.name}
        self.device.working.append(self.name)
        self.device.events.append(("work", self.name))
        try:
            await asyncio.sleep(seconds)
        finally:
            self.device.working.remove(self.name)
        self.device.events.append(("done", self.name))

    def _take(self):
        self.device.held.add(self.name)
        assert len(self.device.held) <= self.device.seats


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(rota_module, "LINGER_SECONDS", 0.02)


@asynccontextmanager
async def taking_turns(names, seats, patience=0):
    """Yields the rota with every seat free, its device, and a function that makes one call."""
    rota, device, models = Rota(seats, patience=patience), Device(seats), {}
    for name in names:

        async def start(name=name):
            return Recorder(name, device)

        models[name] = await rota.add(name, start)
    await rota.release()

    async def call(name, update=0, seconds=0.0, samples=0, teacher=""):
        async with rota.turn(models[name], update, samples, teacher):
            await models[name].engine.work(seconds)

    async with asyncio.timeout(60), running(rota.run()):
        yield rota, device, call


@pytest.mark.parametrize("seats", [1, 2])
@in_a_loop
async def test_calls_are_served_in_groups_and_each_model_is_copied_at_most_once_an_update(seats):
    async with taking_turns("abcd", seats) as (rota, device, call):
        await asyncio.gather(*(call(name, 1) for name in "abcd" * 5))
        assert device.order("work") == device.order("copy") == "abcd"
        device.events.clear()
        await asyncio.gather(*(call(name, 2) for name in "abcd" * 5))
    assert len(device.order("work")) == 4
    assert device.order("copy") == "abcd"[:-seats]  # Those that had a seat went first.
    assert rota.copies.total() == 8 - seats


@in_a_loop
async def test_a_model_keeps_its_seat_if_its_calls_come_just_after_anothers(monkeypatch):
    monkeypatch.setattr(rota_module, "LINGER_SECONDS", 0.25)
    async with taking_turns("ab", 1) as (_, device, call):
        await call("a", 1)
        await asyncio.sleep(0.3)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(call("b", 2))
            await asyncio.sleep(0.01)
            await call("a", 2)
    assert device.order("copy") == "ab"


@pytest.mark.parametrize("seats", [1, 2])
@in_a_loop
async def test_a_model_keeps_its_seat_until_each_of_its_teachers_has_had_all_its_samples(seats):
    async with taking_turns("abc", seats, patience=600) as (_, device, call), asyncio.TaskGroup() as tasks:
        for teacher, samples in {"first adapter": 1, "second adapter": 2}.items():
            await call("a", 1, samples=samples, teacher=teacher)
        for name in "bc":
            tasks.create_task(call(name, 1, samples=1))
        await asyncio.sleep(5 * rota_module.LINGER_SECONDS)
        await call("a", 1, samples=2, teacher="second adapter")
    assert [name for what, name in device.events if what == "copy"] == list("abc")


@in_a_loop
async def test_samples_that_never_come_hold_the_others_up_for_a_bounded_time_in_all(monkeypatch):
    monkeypatch.setattr(rota_module, "LINGER_SECONDS", 0)
    async with taking_turns("ab", 1, patience=0.1) as (rota, _, call), asyncio.timeout(20):
        for update in range(1, 20):  # as on a replica that gets half of them
            await asyncio.gather(*(call(name, update, samples=2) for name in "ab"))
    assert rota._patience < 0.001


@in_a_loop
async def test_the_next_model_is_copied_while_one_works():
    async with taking_turns("abc", 2) as (_, device, call):
        await asyncio.gather(call("a"), call("b", seconds=0.3), call("c"))
    assert device.events.index(("work", "b")) < device.events.index(("copy", "c")) < device.events.index(("done", "b"))


@in_a_loop
async def test_an_updates_calls_share_one_stay_however_late_its_client_sends_them(monkeypatch):
    monkeypatch.setattr(rota_module, "OVERTAKING_SECONDS", 0)
    monkeypatch.setattr(rota_module, "LINGER_SECONDS", 0.25)

    async def client(name):  # It has one call in flight.
        for _ in range(5):
            await call(name, 1)
            await asyncio.sleep(0)

    async with taking_turns("abc", 1) as (_, device, call):
        await asyncio.gather(*map(client, "abc"))
    assert device.order("copy") == "abc"


@pytest.mark.parametrize("counts_updates", [False, True])
@in_a_loop
async def test_models_that_are_never_idle_starve_no_other(monkeypatch, counts_updates):
    monkeypatch.setattr(rota_module, "OVERTAKING_SECONDS", 0.05)

    async def flood(name):
        for update in range(1, 2**30):
            await call(name, update * counts_updates, 0.002)

    async with taking_turns("abc", 2) as (_, device, call), running(together(map(flood, "aab"))):
        await asyncio.sleep(0.02)
        await asyncio.wait_for(call("c"), 10)
    assert set(device.order("done")) == set("abc")


@in_a_loop
async def test_calls_that_are_given_up_hold_no_seat():
    async with taking_turns("abc", 1) as (rota, device, call):
        calls = [asyncio.create_task(call(name, seconds=600)) for name in "aab"]
        while not device.working:
            await asyncio.sleep(0.001)
        assert rota.progress != rota.progress  # Its engine is idle, as it is while a tool runs.
        for task in calls:
            task.cancel()
        await call("c")
        assert rota.progress == rota.progress
        await rota.release()
    assert (device.order("copy"), device.held) == ("ac", set())
