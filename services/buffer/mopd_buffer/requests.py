"""What makes a request to the buffer well formed. Each check raises ValueError."""

import re
from collections.abc import Sequence

from mopd.base import limits
from mopd.rpc.causes import CAUSE_CHARACTERS
from mopd.v1 import buffer_pb2 as pb


def check_open(request: pb.OpenRequest) -> None:
    _name("run_id", request.run_id)
    _within("updates", request.updates, 1, 2**31)
    _within("max_lag", request.max_lag, 0, 2**31)
    _within("weights.incarnation", request.weights.incarnation, 1, 2**31)
    _within("weights.version", request.weights.version, 0, request.updates)
    _within("the length of `settings`", len(request.settings), 0, limits.SETTINGS_CHARACTERS)
    _within("the length of `progress.first_failure`", len(request.progress.first_failure), 0, CAUSE_CHARACTERS)
    _within("payload_bytes", request.payload_bytes, 1, 2**62)
    _within("the number of domains", len(request.domains), 0, limits.DOMAINS)
    if len({domain.name for domain in request.domains}) < len(request.domains):
        raise ValueError("two domains have one name")
    for domain in request.domains:
        _name("a domain's name", domain.name)
        _within(f"the rows of {domain.name}", domain.rows, 1, limits.ROWS)
        _within(f"the quota of {domain.name}", domain.quota, 1, limits.SLOTS)
    for progress in request.progress.domains.values():
        for count in (progress.floor, progress.trained, *progress.settled, *progress.dropped.values()):
            _within("a count or position in `progress`", count, 0, 2**48)
    window = min(request.max_lag + 1, request.updates) * max(1, sum(domain.quota for domain in request.domains))
    _within("the prompts of max_lag + 1 updates", window, 0, limits.SLOTS)


def check_lease(request: pb.LeaseRequest) -> None:
    _name("replica", request.replica)
    _within("capacity", request.capacity, 0, 2**31)
    _within("weights.version", request.weights.version, 0, 2**31)
    _within("the number of held leases", len(request.held.ids), 0, limits.SLOTS)
    _within("wait_seconds", request.wait_seconds, 0, limits.WAIT_SECONDS)


def check_renew(request: pb.RenewRequest) -> None:
    _within("the number of leases", max(len(request.lease_ids), len(request.scoring_ids)), 0, limits.SLOTS)


def check_gather(request: pb.GatherRequest) -> None:
    _within("the number of leases", len(request.lease_ids), 0, limits.SLOTS)


def check_puts(puts: Sequence[pb.PutRequest]) -> None:
    _within("the number of puts", len(puts), 1, limits.PUTS)
    for put in puts:
        check_put(put)


def check_put(request: pb.PutRequest) -> None:
    for name in (request.lease.id, request.lease.domain, *request.sample_ids):
        _name("an id or a domain", name)
    _within("the number of samples", len(request.sample_ids), 0, 2**16)
    _within("the length of `cause`", len(request.cause), 0, CAUSE_CHARACTERS)
    if request.WhichOneof("result") == "payload":
        _within("the payload's size", len(request.payload), 1, limits.PAYLOAD_BYTES)
    elif not re.fullmatch("[a-z_]{1,64}", request.drop_reason):
        raise ValueError("give a payload, or a drop_reason of up to 64 small letters and underscores")


def check_take(request: pb.TakeRequest) -> None:
    _within("wait_seconds", request.wait_seconds, 0, limits.WAIT_SECONDS)


def _name(what: str, text: str) -> None:
    _within(f"the length of {what}", len(text), 1, limits.NAME_CHARACTERS)


def _within(what: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:  # NaN fails too.
        raise ValueError(f"{what} is {value}, and must be from {least} to {most}")
