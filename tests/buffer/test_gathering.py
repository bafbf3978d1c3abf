"""Samples wait for the rest of their update, if teachers take turns."""

import pytest

from buffer.ledgers import LEASE_SECONDS, Buffer
from mopd_buffer.store import MemoryStore


@pytest.fixture
def buffer():
    store = MemoryStore()
    return Buffer(lambda: store)


def gather(buffer, *leases):
    """Returns whether they may be scored."""
    buffer.ledger.gather(lease_ids := {lease.id for lease in leases})
    return not buffer.ledger.early(lease_ids)


def test_an_update_is_scored_once_each_of_its_slots_is_generated_or_filled(buffer):
    first, second, third, later, *_ = buffer.lease()
    assert not gather(buffer, first, later)
    buffer.put(second)
    buffer.drop(third)
    assert not gather(buffer, first)
    assert gather(buffer, first, *buffer.lease())
    assert not gather(buffer, later)


@pytest.mark.parametrize("batched", [False, True])
def test_leases_that_wait_leave_room_for_the_rest_of_their_update(buffer, batched):
    waiting = []
    for slot in range(3):
        waiting += buffer.lease(capacity=1, batched=batched)
        assert not buffer.lease(capacity=1, batched=batched)
        assert (waiting[-1].slot, gather(buffer, *waiting)) == (slot, slot == 2)


def test_the_samples_of_a_lost_replica_are_generated_again_first(buffer):
    lost, kept = buffer.lease("lost", capacity=1), buffer.lease(capacity=2)
    assert not gather(buffer, *lost)
    buffer.now += LEASE_SECONDS
    buffer.ledger.renew([lease.id for lease in kept])
    assert not gather(buffer, *kept)
    [again] = buffer.lease(capacity=1)
    assert not gather(buffer, *kept)
    buffer.restart()  # Replicas say at each call what they have generated.
    assert not gather(buffer, again)
    assert gather(buffer, *kept)
