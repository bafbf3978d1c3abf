"""The buffer's policy, and the contract of its stores. Everything here runs on both."""

import random
import uuid
from collections import Counter

import pytest
import redis
from prometheus_client import REGISTRY

from buffer.ledgers import LEASE_SECONDS, Buffer
from mopd.base.order import PromptOrder
from mopd.rpc.clients.buffer import FencedError, HopelessError, RunLostError
from mopd.v1 import buffer_pb2 as pb
from mopd_buffer import metrics
from mopd_buffer.ledger import Ledger
from mopd_buffer.store import MemoryStore, RedisStore, StoreError


@pytest.fixture(params=["memory", "redis"])
def connect(request):
    """Gives a new connection to one store each time, as a restarted buffer would make."""
    if request.param == "memory":
        store = MemoryStore()
        return lambda: store
    url, namespace = request.getfixturevalue("redis_url"), uuid.uuid4().hex
    return lambda: RedisStore(url, namespace)


def test_a_store_commits_reads_back_and_clears(connect):
    store = connect()
    store.commit({"a": b"1", "b": b"\xff\x00"}, {"p": b"x", "q": b""})
    store.commit({"a": None, "missing": None}, {"p": None})
    other = connect()
    assert (other.records(), other.payloads(["p", "q"])) == ({"b": b"\xff\x00"}, [None, b""])
    other.commit({"c": b"3"}, {}, clear=True)
    assert (other.records(), other.payloads(["q"])) == ({"c": b"3"}, [None])


@pytest.mark.parametrize("change", ["emptied", "written by another"])
def test_redis_refuses_a_commit_over_state_that_it_did_not_read(redis_url, change):
    namespace = uuid.uuid4().hex
    store, other = RedisStore(redis_url, namespace), RedisStore(redis_url, namespace)
    store.commit({"a": b"1"}, {})
    if change == "emptied":
        redis.Redis.from_url(redis_url).flushall()
    else:
        other.records()
        other.commit({"a": b"2"}, {})
    with pytest.raises(StoreError):
        store.commit({"b": b"1"}, {})
    assert "b" not in other.records()


def test_every_epoch_is_another_shuffle_of_all_the_rows():
    order = PromptOrder(0, "a", 20)
    epochs = [[order.locate(20 * epoch + i) for i in range(20)] for epoch in (0, 1)]
    assert [sorted(epoch) for epoch in epochs] == [[(epoch, row) for row in range(20)] for epoch in (0, 1)]
    assert [row for _, row in epochs[0]] != [row for _, row in epochs[1]]
    assert epochs[0] != [PromptOrder(1, "a", 20).locate(i) for i in range(20)]


@pytest.mark.parametrize("max_lag", [0, 1, 2])
def test_a_slot_is_leased_only_to_weights_that_can_fill_it_in_time(connect, max_lag):
    buffer = Buffer(connect, max_lag=max_lag)
    leases = buffer.lease()
    assert Counter(lease.update for lease in leases) == dict.fromkeys(range(1, max_lag + 2), 3)
    for lease in leases:
        buffer.put(lease)
    buffer.train()
    assert buffer.lease(version=0) == []
    assert [lease.update for lease in buffer.lease(version=1)] == [max_lag + 2] * 3


def test_a_run_that_ends_early_drops_the_prompts_ahead_and_a_longer_one_issues_them_again(connect):
    buffer = Buffer(connect)
    for lease in buffer.lease():
        buffer.put(lease)
    buffer.train()
    bad, late, _ = buffer.lease()
    buffer.drop(bad)
    with pytest.raises(FencedError):
        buffer.ledger.end(0)
    for _ in range(2):  # The call may be retried.
        buffer.ledger.end(1)
        buffer.restart()
    assert buffer.put(late) == pb.PUT_OUTCOME_LOST and buffer.lease() == []
    assert buffer.ledger.totals() == pb.Ledger(issued=10, trained=3, dropped={"run_ended": 6, "bad": 1})
    assert buffer.ledger.updates == 1 and buffer.store.payloads(["slot:2:0"]) == [None]
    buffer.open(1, buffer.progress)
    assert (late.domain, late.row) in [(lease.domain, lease.row) for lease in buffer.lease()]


def test_nothing_is_issued_beyond_the_last_update(connect):
    buffer = Buffer(connect, max_lag=5, updates=2)
    for lease in buffer.lease():
        buffer.put(lease)
    buffer.train(), buffer.train()
    assert buffer.ledger.totals() == pb.Ledger(issued=6, trained=6)


def test_put_take_announce_and_open_can_all_be_repeated(connect):
    buffer = Buffer(connect, max_lag=0)
    first, *rest = buffer.lease()
    assert [buffer.drop(first), buffer.drop(first)] == [pb.PUT_OUTCOME_DROPPED, pb.PUT_OUTCOME_DUPLICATE]
    buffer.ledger.open(buffer.opening)
    for lease in [*rest, *buffer.lease()]:
        assert [buffer.put(lease), buffer.put(lease)] == [pb.PUT_OUTCOME_ACCEPTED, pb.PUT_OUTCOME_DUPLICATE]
    assert buffer.take(1) == buffer.take(1)
    buffer.train()
    buffer.ledger.announce(buffer.weights())
    assert buffer.ledger.totals() == pb.Ledger(issued=7, trained=3, pending=3, dropped={"bad": 1})


def test_a_stale_sample_is_rejected_and_counted_and_its_prompt_is_leased_again(connect):
    buffer = Buffer(connect, max_lag=0)
    buffer.open(version=4)
    lease = buffer.lease()[0]
    assert buffer.put(lease, version=3) == pb.PUT_OUTCOME_STALE
    [again] = buffer.lease()
    assert (again.domain, again.row, again.slot) == (lease.domain, lease.row, lease.slot)
    assert (buffer.ledger.wasted, buffer.ledger.totals().issued) == ({"stale": 1}, 3)


def test_a_renewed_lease_outlasts_its_period_and_a_silent_one_goes_to_another_replica(connect):
    buffer = Buffer(connect, {"a": 2}, max_lag=0)
    kept, silent = buffer.lease()
    for _ in range(5):
        buffer.now += 0.9 * LEASE_SECONDS
        assert buffer.ledger.renew([kept.id]) == []
    [again] = buffer.lease("other")
    assert again.row == silent.row
    assert buffer.ledger.renew([kept.id, silent.id]) == [silent.id]
    assert [buffer.put(lease) for lease in (silent, kept, again)] == [
        pb.PUT_OUTCOME_LOST,
        *[pb.PUT_OUTCOME_ACCEPTED] * 2,
    ]


def test_a_prompt_whose_leases_keep_expiring_is_dropped(connect):
    buffer, rows = Buffer(connect, {"a": 1}, max_lag=0), []
    for _ in range(4):
        rows += [lease.row for lease in buffer.lease()]
        buffer.now += LEASE_SECONDS
    assert rows[0] == rows[1] == rows[2] != rows[3]
    assert buffer.ledger.totals() == pb.Ledger(issued=2, pending=1, dropped={"lease_expired": 1})


def test_a_replica_that_no_longer_holds_a_lease_frees_it_at_once(connect):
    buffer = Buffer(connect, max_lag=0)
    kept, *lost = buffer.lease("r")
    assert "1 prompts of b; the oldest is leased to r, for 0 s" in buffer.waiting()
    assert buffer.ledger.lease(pb.LeaseRequest(replica="r", held={"ids": [kept.id]})) == []
    assert [lease.slot for lease in buffer.lease("r")] == [lease.slot for lease in lost]


def test_a_domain_that_drops_everything_fails_with_its_reason(connect):
    buffer = Buffer(connect, {"a": 1}, max_lag=0)
    with pytest.raises(HopelessError, match="domain a dropped 68 prompts in a row: 68 teacher_not_finite"):
        for _ in range(100):
            buffer.drop(*buffer.lease(), "teacher_not_finite")
            assert buffer.waiting() == "1 prompts of a; leased to no rollout replica"


def test_leases_are_capped_and_shared_among_replicas(connect):
    buffer = Buffer(connect, {"a": 4, "b": 4}, max_lag=0)
    assert [len(buffer.lease("one", capacity=2)) for _ in range(2)] == [2, 0]
    assert Counter(lease.domain for lease in buffer.lease("two")) == {"a": 2, "b": 2}
    assert len(buffer.lease("one")) == 2


def test_a_batched_replica_gets_one_update_at_a_time(connect):
    buffer = Buffer(connect, max_lag=2)
    *most, last = leases = buffer.lease(batched=True)
    assert {lease.update for lease in leases} == {1}
    for lease in most:
        buffer.put(lease)
    assert buffer.lease(batched=True) == []
    buffer.put(last)
    assert {lease.update for lease in buffer.lease(batched=True)} == {2}


def test_opening_voids_older_work_and_fences_the_older_trainer(connect):
    buffer = Buffer(connect)
    first_opening, (old, *_) = buffer.opening, buffer.lease()
    buffer.open()
    assert buffer.put(old) == pb.PUT_OUTCOME_LOST
    assert buffer.ledger.lease(pb.LeaseRequest(replica="r", weights=first_opening.weights, capacity=9)) == []
    for late_call in (
        lambda: buffer.ledger.open(first_opening),
        lambda: buffer.ledger.waiting(1, 1),
        lambda: buffer.ledger.announce(pb.Weights(incarnation=1, version=1)),
    ):
        with pytest.raises(FencedError, match="incarnation 2 has replaced 1"):
            late_call()
    first_opening.run_id = "another run"
    buffer.ledger.open(first_opening)
    assert buffer.ledger.weights.incarnation == 1


def test_a_version_cannot_be_announced_before_its_batch_is_whole(connect):
    buffer = Buffer(connect)
    with pytest.raises(RunLostError, match="does not have the whole batch of version 1"):
        buffer.ledger.announce(buffer.weights(1))


def test_a_batch_can_be_taken_before_the_version_before_it_is_announced(connect):
    buffer = Buffer(connect, max_lag=1)
    for lease in buffer.lease():
        buffer.put(lease)
    assert (buffer.ledger.waiting(1, 2), buffer.ledger.waiting(1, 3)) == ("", "the announcement of version 1")
    early = buffer.take(2)
    buffer.train()
    assert buffer.take(2) == early


def test_an_empty_store_says_that_no_run_is_open(connect):
    with pytest.raises(RunLostError):
        Ledger(connect(), LEASE_SECONDS).waiting(1, 1)


def test_a_fast_domain_waits_for_one_that_is_five_times_slower(connect):
    buffer, running, fast_ready = Buffer(connect, {"fast": 3, "slow": 3}, max_lag=1), [], []
    for tick in range(60):
        running += [(tick + (5 if lease.domain == "slow" else 0), lease, buffer.version) for lease in buffer.lease()]
        for _, lease, version in (job for job in running if job[0] == tick):
            assert buffer.put(lease, version) == pb.PUT_OUTCOME_ACCEPTED
        fast_ready.append(sum(slot.domain == "fast" and slot.state == "filled" for slot in buffer.ledger.slots()))
        assert len(buffer.store.records()) <= 2 + 12
        if not buffer.waiting():
            batch = buffer.train()
            assert Counter(prompt[0] for prompt, _ in batch) == {"fast": 3, "slow": 3}
            assert all(lag <= 1 for _, lag in batch)
    assert buffer.version >= 15
    assert max(fast_ready) == 6
    assert (buffer.ledger.wasted, dict(buffer.ledger.totals().dropped)) == ({}, {})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_quota_lag_and_ledger_hold_under_any_order_of_events(connect, seed):
    rng = random.Random(seed)
    quotas, rows, max_lag = (
        {name: rng.randint(1, 4) for name in "abc"[: rng.randint(1, 3)]},
        rng.randint(1, 9),
        seed % 3,
    )
    buffer = Buffer(connect, quotas, rows, max_lag, updates=15)
    held, done, trained, checkpoint = [], [], [], (0, None, [])

    def lease():
        version = rng.randint(max(0, buffer.version - 3), buffer.version)
        for granted in buffer.lease(rng.choice("xyz"), version, rng.randint(1, 12), batched=rng.random() < 0.2):
            assert 0 <= granted.update - 1 - version <= max_lag
            held.append((granted, version))

    def settle():
        if held:
            done.append(job := held.pop(rng.randrange(len(held))))
            luck = rng.random()
            if luck < 0.1:
                buffer.drop(job[0])
            elif luck < 0.95:  # Otherwise the replica died.
                buffer.put(job[0], job[1] - (9 if luck < 0.15 else 0))

    def repeat():
        if done:
            buffer.put(*rng.choice(done))

    def train():
        nonlocal checkpoint
        if not buffer.waiting():
            batch = buffer.train()
            assert Counter(prompt[0] for prompt, _ in batch) == quotas
            assert all(0 <= lag <= max_lag for _, lag in batch)
            trained.extend(prompt for prompt, _ in batch)
            if rng.random() < 0.6:
                checkpoint = (buffer.version, buffer.progress, list(trained))

    def wait():
        buffer.ledger.renew([job[0].id for job in held if rng.random() < 0.5])
        buffer.now += rng.uniform(0, LEASE_SECONDS)

    def restart_buffer():
        before = buffer.ledger.totals()
        buffer.restart()
        assert buffer.ledger.totals() == before

    def restart_trainer():
        version, progress, trained[:] = checkpoint
        buffer.open(version, progress)

    def lose_store():
        buffer.store.commit({}, {}, clear=True)
        buffer.restart()
        with pytest.raises(RunLostError):
            buffer.waiting()
        buffer.open(buffer.version, buffer.progress)

    events = {
        lease: 20,
        settle: 50,
        repeat: 4,
        train: 15,
        wait: 4,
        restart_buffer: 2,
        restart_trainer: 0.7,
        lose_store: 0.7,
    }
    for _ in range(20_000):
        rng.choices(list(events), list(events.values()))[0]()
        totals = buffer.ledger.totals()
        assert totals.issued == totals.trained + totals.pending + sum(totals.dropped.values())
        assert totals.trained == len(trained) == len(set(trained))
        assert totals.pending <= (max_lag + 1) * sum(quotas.values())
        if buffer.version == 15:
            break
    assert (buffer.version, totals.pending) == (15, 0)
    # No prompt was skipped: those not trained, up to the last one issued, are as many as were dropped.
    for name, progress in buffer.progress.domains.items():
        order = PromptOrder(3, name, rows)
        positions = [*range(progress.floor), *progress.settled]
        prompts = {(name, *order.locate(position)) for position in positions}
        ours = {prompt for prompt in trained if prompt[0] == name}
        assert ours <= prompts
        assert len(prompts - ours) == sum(progress.dropped.values())
        assert len(progress.settled) <= sum(progress.dropped.values()) + (max_lag + 1) * quotas[name]
    assert buffer.store.payloads([f"slot:{u}:{i}" for u in range(17) for i in range(12)]) == [None] * 17 * 12


def test_each_slot_gets_its_share_of_the_bytes_and_payloads_beyond_it_hold_back_later_updates(connect):
    buffer = Buffer(connect)
    buffer.plan["payload_bytes"] = 12
    buffer.open()
    first, second = buffer.lease(capacity=2)
    assert first.payload_bytes == 2
    buffer.put(first), buffer.put(second)
    buffer.restart()
    assert buffer.ledger.payload_bytes == sum(map(len, buffer.store.payloads(["slot:1:0", "slot:1:1"]))) > 12
    [last] = buffer.lease()  # The next update can still be completed.
    buffer.put(last)
    assert buffer.lease() == []
    buffer.train()
    assert buffer.ledger.payload_bytes == 0
    assert [lease.update for lease in buffer.lease()] == [2, 2, 2, 3, 3, 3]


def test_a_batch_that_changes_between_two_pieces_is_not_mixed(connect):
    buffer = Buffer(connect, max_lag=0)
    for lease in buffer.lease():
        buffer.put(lease)
    pieces = buffer.ledger.pieces(1, size=1)
    buffer.restart()
    assert [buffer.ledger.read(1, piece) for piece in pieces] == [[p] for p in buffer.take(1)[1]]
    buffer.store.commit({}, {}, clear=True)
    buffer.restart()
    buffer.ledger.open(buffer.opening)
    for lease in buffer.lease():
        buffer.put(lease)
    with pytest.raises(RunLostError, match="lost samples of update 1"):
        buffer.ledger.read(1, pieces[1])


def test_the_backlog_tells_prompts_that_are_with_a_teacher_from_the_others(connect):
    buffer = Buffer(connect, quotas={"a": 4})
    leases = buffer.lease(capacity=5)
    held = [lease.id for lease in leases]
    buffer.ledger.renew(held, scoring_ids=held[:3])
    buffer.put(leases[0])
    metrics.observe(buffer.ledger)
    backlog = [{"domain": "a", "stage": stage} for stage in ("generate", "score")]
    assert [REGISTRY.get_sample_value("mopd_buffer_backlog", labels) for labels in backlog] == [5, 2]
    assert REGISTRY.get_sample_value("mopd_buffer_bytes") == len(buffer.store.payloads(["slot:1:0"])[0])


def test_the_order_of_rows_is_the_one_that_stored_runs_have():
    small, large = PromptOrder(0, "a", 8), PromptOrder(1, "a", 70_001)
    assert [small.locate(position)[1] for position in range(16)] == [4, 7, 0, 3, 5, 2, 1, 6, 2, 0, 4, 3, 1, 7, 6, 5]
    assert list(map(large.locate, (0, 1, 70_000, 140_002))) == [(0, 37434), (0, 23108), (0, 6026), (2, 58799)]


def test_the_first_replica_to_load_leaves_a_share_for_one_that_is_still_loading(connect):
    buffer = Buffer(connect, quotas={"a": 8}, max_lag=0)
    assert buffer.ledger.lease(pb.LeaseRequest(replica="loading", capacity=99)) == []
    assert buffer.ledger.lease(pb.LeaseRequest(replica="leaving", held={})) == []
    for lease in (leases := buffer.lease("first")):
        buffer.put(lease)
    assert len(leases) == len(buffer.lease("first")) == 4  # It takes the rest if the other never comes.
