"""Gives each lease to the sampler of its phase of the run, under the settings that the trainer has chosen."""

import asyncio
import json
from collections.abc import Mapping, Sequence

from mopd.base.samples import Group
from mopd.config import RunConfig
from mopd.config.choices import with_choices
from mopd.data import Row
from mopd.engines import Engine
from mopd.models.tokenizer import Tokenizer
from mopd.runs.watching import ReplicaWatch
from mopd.scorers import connect_scorers
from mopd.v1.buffer_pb2 import Lease
from mopd_rollout.sampler import Sampler
from mopd_rollout.warmup import WarmupSampler


class Phases:
    def __init__(
        self, config: RunConfig, engine: Engine, tokenizer: Tokenizer, rows: Mapping[str, Sequence[Row]]
    ) -> None:
        """`config` is the user's, with nothing filled in. Call `adopt` before the first lease."""
        self._config, self._engine, self._tokenizer, self._rows = config, engine, tokenizer, rows
        self._settings: str | None = None
        self._watch = ReplicaWatch(config)

    async def adopt(self, settings: str) -> None:
        """Takes the settings with which the trainer opened the run. It waits for the teachers."""
        if self._settings is not None:  # The first call comes before any trainer has opened the run.
            await asyncio.to_thread(self._watch.check)
        if settings == self._settings:
            return
        config = with_choices(self._config, json.loads(settings or "{}"))
        self._tokenizer.set_stops(config.sampling)
        self._warmup_updates = config.training.teacher_warmup
        self._on_policy = await self._sampler(Sampler, config)
        self._warmup = await self._sampler(WarmupSampler, config.warmup) if self._warmup_updates else self._on_policy
        self._settings = settings

    async def sample(self, lease: Lease) -> Group:
        return await (self._warmup if lease.update <= self._warmup_updates else self._on_policy).sample(lease)

    async def _sampler(self, kind: type[Sampler], config: RunConfig) -> Sampler:
        scorers = await connect_scorers(config, self._tokenizer)
        context = min(self._engine.context, config.sampling.context or self._engine.context)
        contexts = {
            name: min(context, scorers[name].context) if name in scorers else context for name in config.domains
        }
        return kind(config, self._engine, self._tokenizer, scorers, contexts, self._rows)
