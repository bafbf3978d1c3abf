"""Turns one leased prompt into a group of samples: plays the episodes, and has the domain's scorer score them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import prometheus_client

from mopd.base.errors import InputError, RunError
from mopd.base.logs import SampleLog, log, sample_fields
from mopd.base.order import derive_seed
from mopd.config.episode_rules import EpisodeRules
from mopd.config.phase import Phase
from mopd.data import Row
from mopd.engines import Engine, Request
from mopd.episodes.opening import Opener, Opening
from mopd.episodes.play import Episode, Player
from mopd.episodes.referee import Referee, UngradedError, judges_training
from mopd.episodes.toolbox import toolbox
from mopd.models import fast_paths
from mopd.rpc.causes import ENVIRONMENT_FAILED, REWARD_FAILED, sendable
from mopd.rpc.clients.teacher import NonFiniteScoresError
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Group, Sample
from mopd.scorers import Scorer
from mopd.tasks.user_code import TaskError
from mopd.tasks.worker_process import NotLoadedError
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd_rollout.gathering import Gathering
from mopd_rollout.stages import GENERATE, SCORE

TOKENS = prometheus_client.Counter("mopd_rollout_tokens", "Response tokens generated for training", ["domain"])
GENERATED = SampleLog("generated")


class DropError(Exception):
    """This prompt gives nothing to train on. The ledger counts it under `reason`."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


@dataclass
class Sampler:
    phase: Phase
    rules: EpisodeRules
    seed: int
    engine: Engine
    tokenizer: Tokenizer
    rows: Mapping[str, Sequence[Row]]  # of each domain that is sampled
    scorers: Mapping[str, Scorer]  # of each domain that has one
    gathering: Gathering | None = field(default=None, kw_only=True)  # if teachers take turns

    def __post_init__(self) -> None:
        sampling, self._players = self.rules.sampling, dict[str, Player]()
        most = min(self.engine.context, sampling.context or self.engine.context)
        for name in self.rows:
            context = min(most, self.scorers[name].context) if name in self.scorers else most
            tools = toolbox(self.rules, name, self.tokenizer)
            self._players[name] = Player(self.engine, self.tokenizer, context, sampling.max_turns, tools)

    async def sample(self, lease: Lease) -> Group:
        opener = Opener(self.tokenizer, self.scorers.get(lease.domain))
        members, start = range(self.phase.needs.group_size), time.monotonic()
        try:
            row = self.rows[lease.domain][lease.row]
            played = await GENERATE.run(self._play(lease, member, row, opener) for member in members)
        except InputError as error:
            raise DropError("bad_prompt", str(error)) from error
        except TaskError as error:
            raise DropError(ENVIRONMENT_FAILED, str(error)) from error
        group = [episode.sample for episode, _ in played]
        if self.rules.sampling.truncated == "drop" and any(sample.truncated for sample in group):
            raise DropError("truncated", f"{row.where}: a response reached the token limit")
        if (scorer := self.scorers.get(lease.domain)) and self.gathering:
            await self.gathering.wait(lease)
        seconds = {"rollout": (generated := time.monotonic()) - start}
        if scorer:
            try:
                await SCORE.run((_score(scorer, episode.sample, prompt) for episode, prompt in played), lease.id)
            except NonFiniteScoresError as error:
                raise DropError("teacher_not_finite", f"{row.where}: {error}") from error
            seconds[f"teacher:{scorer.name}"] = time.monotonic() - generated
        for sample in group:
            sample.seconds = seconds
            if not self.phase.sends_candidate_logprobs:
                sample.candidate_logprobs = None
        group[0].fast_paths = {f"rollout/{name}": verdict for name, verdict in fast_paths.verdicts.items()}
        group[0].fast_paths |= scorer.fast_paths if scorer else {}
        return group

    async def _play(self, lease: Lease, member: int, row: Row, opener: Opener) -> tuple[Episode, Prompt]:
        """An episode, and the prompt that its scorer reads."""
        phase, rules, context = self.phase, self.rules, self._players[lease.domain].context
        async with Referee.of(rules, lease.domain, row, judges_training(phase, rules, lease.domain)) as referee:
            opening = await opener.open(referee)
            if (length := max(len(opening.prompt), len(opening.scorers_prompt))) >= context:
                raise DropError("prompt_too_long", f"{row.where}: {length} tokens leave no room in {context}")
            request = Request(
                opening.prompt,
                max_tokens=rules.max_tokens(lease.domain),
                temperature=rules.sampling.temperature,
                # Seed by prompt, not by slot: slots depend on timing, so runs would not repeat.
                seed=derive_seed(self.seed, lease.update, lease.domain, lease.epoch, lease.row, member),
                candidates=0 if phase.uses_teacher_top_k else phase.candidates,
                stop=rules.sampling.stop,
                routes_from=0 if phase.replays_routes else None,
            )
            episode = await self._player(lease, opening).play(referee, request)
        sample = episode.sample
        sample.id, sample.domain = f"{lease.incarnation}-{lease.update}-{lease.slot}-{member}", lease.domain
        TOKENS.labels(lease.domain).inc(sample.active_tokens)
        if sample.logprobs is None or not np.isfinite(sample.logprobs).all():
            raise DropError("sampler_not_finite", f"{row.where}: the student's log-probabilities are not finite")
        if phase.replays_routes and sample.routes is None:
            raise RunError("training.replay_routes: the engine did not report the experts that it chose")
        if isinstance(episode.failure, NotLoadedError) or (episode.failure and referee.environment is not None):
            raise DropError(ENVIRONMENT_FAILED, str(episode.failure))
        # An answer that stalls the grader scores 0. If it were dropped, the model would never be penalised for it.
        if isinstance(episode.failure, UngradedError):
            sample.reward = 0.0
        elif episode.failure and phase.needs_reward(lease.domain):
            raise DropError(REWARD_FAILED, str(episode.failure))
        if episode.failure:
            sample.failure = sendable(episode.failure)
            log.warning("reward_failed", **sample_fields(sample.id, sample.domain), cause=str(episode.failure))
        GENERATED.add(sample.id, sample.domain, sample.active_tokens, row=row.where, reward=sample.reward)
        return episode, opening.scorers_prompt

    def _player(self, lease: Lease, opening: Opening) -> Player:
        """Its context leaves room for the scorer's prompt, if that is the longer one."""
        player = self._players[lease.domain]
        return replace(player, context=player.context - max(0, len(opening.scorers_prompt) - len(opening.prompt)))


async def _score(scorer: Scorer, sample: Sample, prompt: Prompt) -> None:
    sample.attach(await scorer.score(sample, prompt))
