"""Keeps a replica's engine at the version that the buffer names, and knows which one it holds."""

import asyncio
from collections.abc import Callable

import prometheus_client

from mopd.base import turns
from mopd.base.errors import RunError
from mopd.base.logs import log
from mopd.config import TimeoutsConfig
from mopd.config.start import Start
from mopd.rpc.channels import SECONDS_BUCKETS
from mopd.v1.buffer_pb2 import Weights
from mopd.weights.route import Receiver, UnavailableError
from mopd_rollout.student import Student

LOAD_SECONDS = prometheus_client.Histogram(
    "mopd_rollout_weight_load_seconds", "Time to take up a new version", buckets=SECONDS_BUCKETS
)
VERSION = prometheus_client.Gauge("mopd_rollout_version", "The version that this replica holds")
PAUSE_SECONDS = 0.2  # before the buffer is asked again, if the version that it named is of no use


class Follower:
    def __init__(
        self, student: Student, receiver: Receiver, timeouts: TimeoutsConfig, check: Callable[[], None]
    ) -> None:
        """`check` runs after the first load, by when the trainer has written its manifest."""
        self._student, self._receiver, self._timeouts, self._check = student, receiver, timeouts, check
        self.start = Start()  # of the incarnation that the buffer named last
        self.weights: Weights | None = None
        self._is_trial = False
        self.settled = asyncio.Event()  # clear while a version loads
        self.has_loaded = asyncio.Event()  # a version or a trial
        self._loaded = asyncio.Condition()
        self._missing_since: float | None = None

    async def follow(self, weights: Weights) -> None:
        """Versions only rise within an incarnation, so a lower one comes from a store that lost its latest writes."""
        held = self.weights
        is_news = not held or weights.incarnation != held.incarnation or weights.version > held.version
        if weights != held and not (is_news and await self._load(weights)):
            await asyncio.sleep(PAUSE_SECONDS)

    async def wait_for(self, incarnation: int, version: int) -> Weights:
        """Waits until the replica holds these weights or later ones, and returns what it holds.

        Incarnation 0 stands for any that is not a trial.
        """
        async with self._loaded:
            while (held := self.weights) is None or (
                held.incarnation < incarnation
                or (incarnation in (0, held.incarnation) and held.version < version)
                or (self._is_trial and not incarnation)
            ):
                await self._loaded.wait()
        return held

    async def _load(self, weights: Weights) -> bool:
        start, seconds = turns.clock(), self._timeouts.batch
        if begins := not self.weights or weights.incarnation != self.weights.incarnation:
            seconds = max(seconds, self._timeouts.startup)  # It comes from the volume, as slowly as a server's own.
            self._is_trial |= bool(self.start.trial_of)
        self.settled.clear()
        try:
            async with turns.timeout(seconds):
                if begins:
                    await self._student.begin(self.start)
                route = "" if self.start.trial_of else await self._receiver.receive(weights)
        except UnavailableError as error:
            # A trial of this run that is missing has ended. The next may be long in coming, and the trainer times it.
            is_between_trials = self._student.is_own_trial(self.start)
            self._missing_since = start if is_between_trials else self._missing_since or start
            if start - self._missing_since > self._timeouts.startup:
                raise RunError(f"waited for {error}; do the trainer and this replica share a volume?") from error
            return False
        except TimeoutError as error:
            raise RunError(f"waited {seconds:g} s (timeouts.batch) for version {weights.version} to load") from error
        finally:
            self.settled.set()
        if self.weights is None:
            await asyncio.to_thread(self._check)
        if self.start.trial_of:
            log.info("trial_loaded", incarnation=weights.incarnation, model=self.start.folder or "student.model")
        else:
            LOAD_SECONDS.observe(turns.clock() - start)
            VERSION.set(weights.version)
            log.info("weights_loaded", incarnation=weights.incarnation, version=weights.version, route=route)
        self._missing_since = None
        self.has_loaded.set()
        async with self._loaded:
            self.weights, self._is_trial = weights, bool(self.start.trial_of)
            self._loaded.notify_all()
        return True
