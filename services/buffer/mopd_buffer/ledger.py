"""The buffer's policy: quotas, admission by lag, leases, and the count of every prompt.

Each update is a fixed list of slots, so its quotas hold by construction. Only the next `max_lag + 1` updates have
slots, which bounds memory, and a slot is leased only to a replica whose weights are new enough to fill it in time.
"""

import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from operator import attrgetter

from mopd.base import limits
from mopd.base.order import PromptOrder
from mopd.rpc.causes import TASK_FAILURES
from mopd.rpc.clients.buffer import FencedError, HopelessError, RunLostError
from mopd.v1 import buffer_pb2 as pb
from mopd_buffer.state import Counters, Slot, settle
from mopd_buffer.store import Changes, Store

MAX_EXPIRIES = 3
PIECE_SLOTS = 256


def lag(update: int, version: int) -> int:
    """The lag of a sample whose oldest token is from `version`, when `update` trains it."""
    return (update - 1) - version


class Ledger:
    """Works on a copy of the store's records and writes each change through. After a StoreError, make a new one."""

    def __init__(self, store: Store, lease_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._lease_seconds, self._clock = store, lease_seconds, clock
        self._seen: dict[str, float] = {}
        self._run = pb.OpenRequest()
        self._counters = Counters(0, {})
        self._updates: dict[int, list[Slot]] = {}
        self._first_failure = ""
        self.payload_bytes = 0  # in the store
        if records := store.records():
            self._adopt(pb.OpenRequest.FromString(records.pop("run")), Counters.from_bytes(records.pop("counters")))
            for slot in sorted(map(Slot.from_bytes, records.values()), key=lambda slot: (slot.update, slot.index)):
                # Restart the leases' timers: replicas could not renew while the buffer was down, and the clock may
                # differ.
                slot.leased_at, slot.deadline = clock(), clock() + lease_seconds
                self._updates.setdefault(slot.update, []).append(slot)
                self.payload_bytes += slot.size
                self._first_failure = self._first_failure or slot.failure

    @property
    def weights(self) -> pb.Weights | None:
        """The current version, if a run is open."""
        return self._run.weights if self._run.run_id else None

    def settings_for(self, held: pb.Weights) -> str:
        """The trainer's chosen settings, unless a replica that holds these weights has them already."""
        return "" if held.incarnation == self._run.weights.incarnation else self._run.settings

    @property
    def wasted(self) -> dict[str, int]:
        return self._counters.wasted

    @property
    def updates(self) -> int:
        return self._run.updates

    @property
    def domains(self) -> list[str]:
        return [domain.name for domain in self._run.domains]

    def shuffling(self) -> list[Future[Sequence[int]]]:
        """The unfinished shuffles that the next leases need."""
        shuffles = (self._orders[name].shuffle_at(self._counters.cursors[name]) for name in self.domains)
        return [shuffle for shuffle in shuffles if not shuffle.done()]

    def open(self, request: pb.OpenRequest) -> None:
        if request.run_id == self._run.run_id and request.weights.incarnation <= self._run.weights.incarnation:
            self._check_incarnation(request.weights.incarnation)
            return
        run = pb.OpenRequest()
        run.CopyFrom(request)
        progress = {domain.name: run.progress.domains[domain.name] for domain in run.domains}
        issued = sum(domain.floor + len(domain.settled) for domain in progress.values())
        self._adopt(run, Counters(issued, {name: domain.floor for name, domain in progress.items()}))
        self._store.commit(self._records(self._extend_window(), run=True), {}, clear=True)

    def lease(self, request: pb.LeaseRequest) -> list[pb.Lease]:
        replica = request.replica
        own = [slot for slot in self.slots() if slot.replica == replica and slot.state == "leased"]
        if request.HasField("held"):
            _release(own, set(request.held.ids))
        now = self._clock()
        self._seen = {name: seen for name, seen in self._seen.items() if now - seen <= self._lease_seconds}
        if request.capacity:  # One that has yet to load the weights counts too, so that the others leave it its share.
            self._seen[replica] = now
        if self.weights is None or request.weights.incarnation != self.weights.incarnation:
            return []
        granted = self._admit(request, own, now)
        for slot in granted:
            if slot.state == "leased":
                self._waste("expired")
                slot.expiries += 1
                if slot.expiries == MAX_EXPIRIES:
                    self._drop(slot, "lease_expired")
            slot.state, slot.replica, slot.lease_id = "leased", request.replica, uuid.uuid4().hex
            slot.leased_at, slot.deadline, slot.scoring, slot.gathered = now, now + self._lease_seconds, False, False
        if granted:
            self._store.commit(self._records(granted), {})
        return [self._describe(slot) for slot in granted]

    def renew(self, lease_ids: Sequence[str], scoring_ids: Sequence[str] = ()) -> list[str]:
        """Extends the leases, and returns those that are no longer valid."""
        lost, scoring = set(lease_ids), set(scoring_ids)
        for slot in self.slots():
            if slot.lease_id in lost:
                lost.remove(slot.lease_id)
                slot.deadline, slot.scoring = self._clock() + self._lease_seconds, slot.lease_id in scoring
        return sorted(lost)

    def gather(self, lease_ids: Container[str]) -> set[str]:
        """Notes that these leases are generated. Returns the replicas that thus have room for more."""
        slots = [slot for slot in self.slots() if slot.lease_id in lease_ids and not slot.gathered]
        for slot in slots:
            slot.gathered = True
        return {slot.replica for slot in slots}

    def early(self, lease_ids: Container[str]) -> list[str]:
        """Those of the leases whose update has prompts that are yet to be generated."""
        now = self._clock()
        unfinished = (slots for slots in self._updates.values() if not all(slot.is_generated(now) for slot in slots))
        return [slot.lease_id for slots in unfinished for slot in slots if slot.lease_id in lease_ids]

    def put_many(self, requests: Sequence[pb.PutRequest]) -> list["pb.PutOutcome.ValueType"]:
        changed: list[Slot] = []
        payloads: dict[str, bytes] = {}
        outcomes = [self._settle(request, changed, payloads) for request in requests]
        if changed:
            self._store.commit(self._records(changed), payloads)
        return outcomes

    def _settle(
        self, request: pb.PutRequest, changed: list[Slot], payloads: dict[str, bytes]
    ) -> "pb.PutOutcome.ValueType":
        slots = self._updates.get(request.lease.update, [])
        slot = slots[request.lease.slot] if 0 <= request.lease.slot < len(slots) else None
        if slot is None or not slot.lease_id or slot.lease_id != request.lease.id:
            return pb.PUT_OUTCOME_LOST
        if slot.state != "leased":
            return pb.PUT_OUTCOME_DUPLICATE
        if request.WhichOneof("result") != "payload":
            self._drop(slot, request.drop_reason or "unspecified")
            if request.cause:
                self._first_causes.setdefault(slot.domain, request.cause)
            if request.drop_reason in TASK_FAILURES:
                self._note_failure(slot, request.cause)
            outcome = pb.PUT_OUTCOME_DROPPED
        elif not 0 <= lag(slot.update, request.oldest_version) <= self._run.max_lag:
            self._waste("stale")
            slot.state, outcome = "open", pb.PUT_OUTCOME_STALE
        else:
            payloads[slot.key] = request.payload
            slot.size = len(payloads[slot.key])
            self.payload_bytes += slot.size
            self._drops_in_a_row[slot.domain].clear()
            self._first_causes.pop(slot.domain, None)
            self._note_failure(slot, request.cause)
            slot.state, outcome = "filled", pb.PUT_OUTCOME_ACCEPTED
        changed.append(slot)
        return outcome

    def waiting(self, incarnation: int, update: int) -> str:
        """Describes what an update's batch is still waiting for. Returns an empty string once the batch is complete."""
        missing = [slot for slot in self._through(incarnation, update) if slot.state != "filled"]
        short = Counter(slot.domain for slot in missing)
        for domain in self._run.domains:
            drops = self._drops_in_a_row[domain.name]
            # Give up only after several full lag windows of drops, so that a burst of long responses does not end the
            # run.
            if short[domain.name] and drops.total() >= 64 + 4 * domain.quota * (self._run.max_lag + 1):
                reasons = ", ".join(f"{count} {reason}" for reason, count in drops.items())
                first = f". The first: {cause}" if (cause := self._first_causes.get(domain.name)) else ""
                raise HopelessError(f"domain {domain.name} dropped {drops.total()} prompts in a row: {reasons}{first}")
        if not missing:
            return "" if update in self._updates else f"the announcement of version {update - 1 - self._run.max_lag}"
        return self.describe_missing(missing)

    def describe_missing(self, missing: Sequence[Slot]) -> str:
        short = Counter(slot.domain for slot in missing)
        lacks = ", ".join(f"{count} prompts of {domain}" for domain, count in short.items())
        if oldest := self.oldest_lease(missing):
            return f"{lacks}; the oldest is leased to {oldest[0]}, for {oldest[1]:.0f} s so far"
        return lacks and f"{lacks}; leased to no rollout replica"

    def is_whole(self, update: int) -> bool:
        # From the end, where the slots that fill last are.
        return all(slot.state == "filled" for slot in reversed(self._updates.get(update, [])))

    def holders(self, leases: Iterable[pb.Lease]) -> set[str]:
        """The replicas that have just completed these leases, provided that there are open slots left for them."""
        left = "open" in map(attrgetter("state"), self.slots())
        return {self._updates[lease.update][lease.slot].replica for lease in leases if left}

    def first_missing(self) -> list[Slot]:
        """The unfilled slots of the first update that has any."""
        by_update = ([slot for slot in slots if slot.state != "filled"] for slots in self._updates.values())
        return next(filter(None, by_update), [])

    def oldest_lease(self, slots: Iterable[Slot]) -> tuple[str, float] | None:
        """The replica that holds the oldest lease, and the lease's age in seconds."""
        now = self._clock()
        oldest = min((slot for slot in slots if slot.is_held(now)), key=lambda slot: slot.leased_at, default=None)
        return (oldest.replica, now - oldest.leased_at) if oldest else None

    def progress_after(self, incarnation: int, update: int) -> pb.Progress:
        return settle(self._run.progress, self._through(incarnation, update))

    def pieces(self, update: int, size: int) -> list[list[Slot]]:
        """An update's slots in order, in pieces whose payloads have at most `size` bytes unless one alone has more."""
        pieces, room = list[list[Slot]](), 0
        for slot in self._updates[update]:
            if not pieces or slot.size > room or len(pieces[-1]) == PIECE_SLOTS:
                pieces.append([])
                room = size
            pieces[-1].append(slot)
            room -= slot.size
        return pieces

    def read(self, incarnation: int, slots: Sequence[Slot]) -> list[bytes]:
        """The payloads of some slots of one update. They may come from a ledger that has since been read again."""
        self._check_incarnation(incarnation)
        now = self._updates.get(slots[0].update)
        if now and all(now[slot.index].lease_id == slot.lease_id for slot in slots):
            payloads = [found for found in self._store.payloads([slot.key for slot in slots]) if found is not None]
            if len(payloads) == len(slots):
                return payloads
        raise RunLostError(f"the store has lost samples of update {slots[0].update}")

    def announce(self, weights: pb.Weights) -> None:
        """Counts the updates up to this version as trained, and opens the slots that it admits."""
        self._check_incarnation(weights.incarnation)
        if weights.version <= self._run.weights.version:
            return
        if weights.version > self._run.updates:
            raise FencedError(f"version {weights.version} is past the run's last, {self._run.updates}")
        updates = range(self._run.weights.version + 1, weights.version + 1)
        done = [slot for slot in self.slots() if slot.update in updates]
        if sum(slot.state == "filled" for slot in done) != len(updates) * self._batch_size:
            raise RunLostError(f"the store does not have the whole batch of version {weights.version}")
        self._updates = {update: slots for update, slots in self._updates.items() if update > weights.version}
        self._run.progress.CopyFrom(settle(self._run.progress, done))
        self._run.weights.version = weights.version
        self.payload_bytes -= sum(slot.size for slot in done)
        gone = dict.fromkeys(slot.key for slot in done)
        self._store.commit({**gone, **self._records(self._extend_window(), run=True)}, gone)

    def end(self, version: int) -> None:
        """Makes the current version the last. No checkpoint has these drops, so a longer run issues them again."""
        if version != self._run.weights.version:
            raise FencedError(f"the run cannot end at version {version}; it is at {self._run.weights.version}")
        ahead, self._updates, self.payload_bytes = list(self.slots()), {}, 0
        for slot in ahead:
            for reason in (*(reason for _, reason in slot.dropped), "run_ended"):
                self._run.progress.domains[slot.domain].dropped[reason] += 1
        self._run.updates, gone = version, dict.fromkeys(slot.key for slot in ahead)
        self._store.commit({**gone, **self._records([], run=True)}, gone)

    def totals(self) -> pb.Ledger:
        slots, domains = list(self.slots()), self._run.progress.domains.values()
        dropped = Counter(reason for slot in slots for _, reason in slot.dropped)
        for domain in domains:
            dropped.update(dict(domain.dropped))
        trained = sum(domain.trained for domain in domains)
        counts = pb.Ledger(issued=self._counters.issued, trained=trained, pending=len(slots), dropped=dropped)
        counts.first_failure = self._first_failure
        return counts

    def slots(self) -> Iterator[Slot]:
        """Every pending slot, the most urgent first."""
        return chain.from_iterable(self._updates.values())

    def _admit(self, request: pb.LeaseRequest, own: list[Slot], now: float) -> list[Slot]:
        """The free slots that this replica may take."""
        held = Counter(slot.update for slot in own if slot.is_held(now) and not slot.gathered)
        if request.batched and held:
            return []
        # Cap each replica's share. Otherwise the first to load a version would take the whole update while others idle.
        share = math.ceil(self._batch_size / max(1, len(self._seen)))
        granted: list[Slot] = []
        for update, slots in self._updates.items():
            if lag(update, request.weights.version) > self._run.max_lag or (request.batched and granted):
                break
            # Payloads pass their share only if a replica cannot write to the volume.
            if self._run.payload_bytes <= self.payload_bytes and update > self._run.weights.version + 1:
                break
            room = min(share - held[update], request.capacity - held.total() - len(granted))
            if room > 0:
                free = (s for s in slots if s.state != "filled" and (s.state == "open" or s.deadline <= now))
                granted += islice(free, room)
        return granted

    def _extend_window(self) -> list[Slot]:
        version, added = self._run.weights.version, []
        # Interleave the domains evenly, so that any consecutive slots have each domain in proportion.
        places = sorted((i / domain.quota, domain.name) for domain in self._run.domains for i in range(domain.quota))
        for update in range(version + 1, min(version + 1 + self._run.max_lag, self._run.updates) + 1):
            if update not in self._updates:
                self._updates[update] = [Slot(update, i, name, self._issue(name)) for i, (_, name) in enumerate(places)]
                added += self._updates[update]
        return added

    def _issue(self, domain: str) -> int:
        position = self._counters.cursors[domain]
        while position in self._settled_before[domain]:
            position += 1
        self._counters.cursors[domain] = position + 1
        self._counters.issued += 1
        return position

    def _drop(self, slot: Slot, reason: str) -> None:
        slot.dropped.append((slot.position, reason))
        slot.position, slot.state, slot.expiries = self._issue(slot.domain), "open", 0
        self._drops_in_a_row[slot.domain][reason] += 1

    def _note_failure(self, slot: Slot, cause: str) -> None:
        """The slot carries it into the run's progress, which checkpoints store."""
        if not self._first_failure:
            self._first_failure = slot.failure = cause

    def _waste(self, reason: str) -> None:
        self._counters.wasted[reason] = self._counters.wasted.get(reason, 0) + 1

    def _adopt(self, run: pb.OpenRequest, counters: Counters) -> None:
        self._run, self._counters, self._updates, self.payload_bytes = run, counters, {}, 0
        self._batch_size = sum(domain.quota for domain in run.domains)
        share = -(-run.payload_bytes // max(1, self._batch_size * (run.max_lag + 1)))
        self._slot_bytes = min(share, limits.INLINE_BYTES)
        self._orders = {domain.name: PromptOrder(run.seed, domain.name, domain.rows) for domain in run.domains}
        self._drops_in_a_row: dict[str, Counter[str]] = {name: Counter() for name in self._orders}
        self._first_causes: dict[str, str] = {}  # of each domain's drops in a row
        self._first_failure = run.progress.first_failure
        self._settled_before = {name: set(run.progress.domains[name].settled) for name in self._orders}
        for name, cursor in counters.cursors.items():
            counters.cursors[name] = max(cursor, run.progress.domains[name].floor)

    def _records(self, slots: Iterable[Slot], run: bool = False) -> Changes:
        records = {"counters": self._counters.to_bytes(), **{slot.key: slot.to_bytes() for slot in slots}}
        return {**records, "run": self._run.SerializeToString()} if run else records

    def _describe(self, slot: Slot) -> pb.Lease:
        epoch, row = self._orders[slot.domain].locate(slot.position)
        return pb.Lease(
            id=slot.lease_id,
            incarnation=self._run.weights.incarnation,
            update=slot.update,
            slot=slot.index,
            domain=slot.domain,
            epoch=epoch,
            row=row,
            payload_bytes=self._slot_bytes,
        )

    def _through(self, incarnation: int, update: int) -> list[Slot]:
        """The slots up to this update's. The trainer takes a batch while the version before is still being written."""
        self._check_incarnation(incarnation)
        if not self._run.weights.version < update <= self._run.updates:
            raise FencedError(f"update {update} is out of turn; the run is at version {self._run.weights.version}")
        return [slot for slot in self.slots() if slot.update <= update]

    def _check_incarnation(self, incarnation: int) -> None:
        if self.weights is None or incarnation > self.weights.incarnation:
            raise RunLostError(f"incarnation {incarnation} is not open")
        if incarnation < self.weights.incarnation:
            raise FencedError(f"incarnation {self.weights.incarnation} has replaced {incarnation}")


def _release(slots: Iterable[Slot], kept: set[str]) -> None:
    """Releases leases as expired, so that a prompt which crashes every replica is eventually dropped."""
    for slot in slots:
        if slot.lease_id not in kept:
            slot.deadline = -math.inf
