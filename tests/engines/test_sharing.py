"""Whose turn it is, on real locks, and what a service's engines do about it."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mopd.base import turns
from mopd.base.errors import RunError
from mopd.base.turns import Turn
from mopd.engines import Holder, holding, running, sharing


@pytest.fixture
def turn(tmp_path):
    return lambda role, name="0", patience=60: Turn(tmp_path, role, name, patience)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class Recording:
    """An engine that notes its calls, and fails one that finds its memory released."""

    progress = 0

    def __init__(self):
        self.calls, self.is_resident = [], True

    async def score(self, query):
        assert self.is_resident
        self.calls.append(query)

    async def release(self):
        self.is_resident = False
        await asyncio.sleep(0.02)
        self.calls.append("release")

    async def resume(self):
        await asyncio.sleep(0.02)
        self.calls += ["resume"] * (not self.is_resident)
        self.is_resident = True


def shared(turn):
    holder, engine = Holder(turn), Recording()
    holder.tenants.append(engine)
    return holder, engine, holder.share(engine)


def test_a_role_holds_together_and_the_others_follow_in_the_order_in_which_they_asked(turn):
    first, second, trainer, teacher = turn("rollout"), turn("rollout", "1"), turn("trainer"), turn("teacher")
    assert first.try_take() and not first.is_wanted()
    assert not trainer.try_take()
    time.sleep(0.02)
    assert not teacher.try_take()
    assert second.try_take() and first.is_wanted()
    first.give()
    assert not trainer.try_take()
    second.give()
    assert [each.try_take() for each in (first, teacher, trainer)] == [False, False, True]
    trainer.give()
    assert [each.try_take() for each in (first, teacher)] == [False, True]


def test_roles_that_race_never_hold_at_once(turn):
    inside = set()

    def work(role):
        own = turn(role)
        for _ in range(40):
            while not own.try_take():
                time.sleep(0)
            inside.add(role)
            time.sleep(0.0005)
            assert inside == {role}
            inside.remove(role)
            own.give()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, ["rollout", "teacher", "trainer"]))


def test_a_killed_holder_loses_the_devices_once_its_memory_has_had_time_to_go(turn, tmp_path, monkeypatch):
    code = "import sys, pathlib, mopd.base.turns as t\n"
    code += "print((own := t.Turn(pathlib.Path(sys.argv[1]), 'rollout', '0', 9)).try_take(), flush=True); input()"
    trainer = turn("trainer")
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1, text=True) as holder:
        assert "True\n" in holder.stdout
        with monkeypatch.context() as patch:
            patch.setattr(turns, "DYING_SECONDS", 0)
            assert not trainer.try_take()
        holder.kill()
    assert not trainer.try_take()
    monkeypatch.setattr(turns, "DYING_SECONDS", 0)
    assert trainer.try_take()


def test_a_wait_lasts_while_the_holder_makes_progress_and_then_fails_with_its_name(turn):
    rollout, trainer = turn("rollout"), turn("trainer", patience=0.01)
    assert rollout.try_take()
    for _ in range(4):
        rollout.beat()
        assert not trainer.try_take()
        time.sleep(0.03)
    with pytest.raises(RunError, match="the rollout service made no progress"):
        trainer.try_take()


def test_a_deadline_does_not_count_the_time_in_which_a_role_waits(tmp_path):
    code = """
import asyncio, pathlib, sys
from mopd.base import turns

async def main():
    own = turns.join(output := pathlib.Path(sys.argv[1]), "trainer", 0, 60)
    rollout, teacher = (turns.Turn(output / ".turns", role, "0", 60) for role in ("rollout", "teacher"))
    assert rollout.try_take() and not teacher.try_take()
    async with turns.timeout(0.6):
        await asyncio.sleep(1)
        rollout.give()
        print(teacher.try_take())
        await asyncio.sleep(30)

asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=False)
    assert (result.stdout.splitlines()[-1], result.stderr.splitlines()[-1]) == ("True", "TimeoutError")


def test_an_engine_is_released_only_for_another_role_and_its_calls_wait_with_rising_progress(turn):
    async def main():
        (holder, engine, sharer), trainer = shared(turn("teacher")), turn("trainer")
        async with running(holder):
            await sharer.score("first")
            await asyncio.sleep(2 * sharing.LINGER_SECONDS)
            assert engine.calls == ["first"]
            await until(trainer.try_take)
            assert engine.calls == ["first", "release"]
            waiting, before = asyncio.create_task(sharer.score("second")), sharer.progress
            await asyncio.sleep(0.05)
            assert not waiting.done() and sharer.progress > before
            trainer.give()
            await waiting
            assert engine.calls[2:] == ["resume", "second"]
            before = sharer.progress
            await asyncio.sleep(0.02)
            assert sharer.progress == before  # or an engine that hangs in its turn would keep its leases
        spent = trainer.spent()
        assert spent["teacher", "teacher.0", "wait"] >= 0.04 and spent["teacher", "teacher.0", "copy"] >= 0.05

    asyncio.run(main())


def test_a_turn_is_kept_between_an_episodes_calls_and_a_call_that_meets_a_release_waits_for_the_next(turn):
    async def main():
        (holder, engine, sharer), trainer = shared(turn("rollout")), turn("trainer")
        async with running(holder):
            async with holding(sharer):
                assert not trainer.try_take()
                await asyncio.sleep(2 * sharing.LINGER_SECONDS)
                assert engine.is_resident
            await until(lambda: not engine.is_resident)
            late = asyncio.create_task(sharer.score("late"))
            await until(trainer.try_take)
            trainer.give()
            await late
        assert engine.calls == ["release", "resume", "late"]

    asyncio.run(main())
