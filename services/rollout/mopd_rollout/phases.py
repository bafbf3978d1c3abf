"""Gives each lease to the sampler of its phase of the run, under the settings that the trainer has chosen."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mopd.base.errors import CrashError
from mopd.base.run_folder import RunFolder, read_if_whole
from mopd.config import DomainConfig, RunConfig
from mopd.config.choices import Choices
from mopd.config.division import ROWS, Division, name_divisions
from mopd.config.plan import Plan
from mopd.config.resolved import resolve
from mopd.config.start import START, Start
from mopd.data import Row, stored_rows
from mopd.data.holdout import divide
from mopd.engines import Engine
from mopd.runs.decisions import read_pins, stored_plan
from mopd.runs.watching import ReplicaWatch
from mopd.samples.sample import Group
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd_rollout.gathering import Gathering
from mopd_rollout.sampler import Sampler
from mopd_rollout.warmup import WarmupSampler


class Phases:
    def __init__(
        self,
        config: RunConfig,
        engine: Engine,
        tokenizer: Tokenizer,
        rows: Mapping[str, Sequence[Row]],
        gathering: Gathering | None = None,
    ) -> None:
        """`config` is the user's, with nothing filled in, and `rows` are undivided. Call `adopt` before any lease."""
        self._config, self._engine, self._tokenizer, self._stored = config, engine, tokenizer, rows
        self._gathering = gathering
        self._settings: str | None = None
        self._watch = ReplicaWatch(config.output, config.student, config.named_code)

    async def adopt(self, settings: str) -> Start:
        """Takes the settings with which the trainer opened the run or a trial. It waits for the teachers."""
        await asyncio.to_thread(self._watch.check)
        chosen = json.loads(settings or "{}")
        if (start := Start(**chosen.pop(START, {}))).trial_of:
            self._tokenizer.set_stops(resolve(self._config, choices=Choices(chosen)).sampling)
        elif settings != self._settings:
            await self._make_samplers(chosen)
        self._settings = settings
        return start

    async def _make_samplers(self, chosen: dict[str, Any]) -> None:
        plan = await asyncio.to_thread(self._plan, chosen.pop(ROWS, None))
        config = resolve(self._config, plan, Choices(chosen))
        rows = await asyncio.to_thread(self._training_rows, config.domains, plan.divisions)
        self._tokenizer.set_stops(config.sampling)
        self._warmup_updates = config.training.teacher_warmup
        scorers, lag = Scorers(self._tokenizer, config.episode_rules, config.contacts), config.training.max_lag
        shared = config.episode_rules, config.seed, self._engine, self._tokenizer, rows
        connected = await scorers.connect(config.phase, lag)
        self._warmup = self._on_policy = Sampler(config.phase, *shared, connected, gathering=self._gathering)
        if self._warmup_updates:  # A teacher scores what it has just written, so those samples are not gathered.
            phase = config.warmup_phase
            templates = {name: scorers.template(phase.teaching, name) for name in phase.teaching.routed}
            connected = await scorers.connect(phase, lag)
            self._warmup = WarmupSampler(phase, *shared, connected, templates, config.replied_domains)

    async def sample(self, lease: Lease) -> Group:
        return await (self._warmup if lease.update <= self._warmup_updates else self._on_policy).sample(lease)

    def _plan(self, divisions_name: str | None) -> Plan:
        if not divisions_name:
            return read_pins(self._config.output)
        plan = stored_plan(read_if_whole(path := RunFolder(self._config.output).manifest))
        if name_divisions(plan.divisions) != divisions_name:
            raise CrashError(f"{path} is not the trainer's yet; do the trainer and this replica share a volume?")
        return plan

    def _training_rows(
        self, domains: Mapping[str, DomainConfig], divisions: Mapping[str, Division]
    ) -> dict[str, Sequence[Row]]:
        filtered = (name for name in self._stored if domains[name].filter != self._config.domains[name].filter)
        rows = {**self._stored, **stored_rows({name: domains[name] for name in filtered}, "train")}
        return {name: divide(own, divisions.get(name, Division()))[0] for name, own in rows.items()}
