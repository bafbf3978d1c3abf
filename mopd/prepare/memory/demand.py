"""The most that a run's samples ask of memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from mopd.config import ModelConfig, RunConfig
from mopd.data.images import Image
from mopd.hub import skeleton
from mopd.models.architecture import Architecture
from mopd.models.mixtures.routers import Router, find_routers
from mopd.prepare.strategy import measuring
from mopd.samples.sample import ARRAYS

PROMPT_TOKEN_BYTES = 4
# A response's token has an id, a mask, a log-probability and a version.
TOKEN_BYTES = 4 + 1 + 4 + 4
SCORE_BYTES = 4
# A top-k token has an id, and the sampler's and the teacher's log-probabilities.
CANDIDATE_BYTES = 12
# Redis's allocator, and its copy while it saves, come on top of the payloads.
REDIS_BASE_MIB, REDIS_COPIES = 64, 3
MANY = 2**30


@dataclass(frozen=True)
class Demand:
    sample_tokens: int  # in the longest
    waiting_bytes: int  # in the buffer or on the volume: the whole lag window, at full length
    sampled: int  # the answers that the student writes for one update
    evaluated: int  # and for one evaluation
    questions: Counter[str]  # by teacher, the answers that it is asked for at once
    warming: Counter[str]  # by teacher, those that it writes for one update, if there may be a warm-up
    image: Image | None  # the largest

    @classmethod
    def of(
        cls,
        config: RunConfig,
        prompt_tokens: int,
        image: Image | None = None,
        eval_rows: Mapping[str, int] | None = None,
    ) -> Self:
        """A domain that is not in `eval_rows` is taken to have as many as `evaluation.max_prompts` allows."""
        routes, reply, questions = config.teaching.routes, config.longest_reply, Counter[str]()
        token = TOKEN_BYTES + SCORE_BYTES * bool(routes) + CANDIDATE_BYTES * config.phase.candidates
        batch = sum(domain.samples_per_update for domain in config.trained_domains.values())
        routed = _route_bytes(config.student) if config.training.replay_routes else 0
        sample = (PROMPT_TOKEN_BYTES + routed) * prompt_tokens + (token + routed) * reply
        waiting = (config.training.max_lag + 1) * batch * sample
        is_open = config.is_auto and config.teaching.distils and not config.is_set("training.teacher_warmup")
        may_warm_up, warming = is_open or config.training.teacher_warmup, Counter[str]()
        most, samples = config.evaluation.max_prompts or MANY, config.evaluation.samples
        rows = {n: min(most, (eval_rows or {}).get(n, most)) * d.has("eval") for n, d in config.domains.items()}
        evaluated = sum(rows.values()) * (samples + config.teaching.distils)  # The KL may take an answer of its own.
        if config.is_auto and config.teaching.distils:
            evaluated = max(evaluated, measuring.PROMPTS)
        for name, teacher in routes.items():  # A teacher answers the `eval` rows of its domains' tasks.
            if config.domains[name].task:
                questions[teacher] += rows[name] * samples
            if may_warm_up and name in config.trained_domains:
                warming[teacher] += config.domains[name].samples_per_update
        tokens, sampled = prompt_tokens + reply * config.needs_rollout, batch * config.generates
        return cls(tokens, waiting * config.generates, sampled, evaluated, questions, warming, image)


def _route_bytes(student: ModelConfig) -> int:
    """Of one token's routes."""
    architecture = Architecture(skeleton(student, torch.float32))
    highest = [Router(module, layer).experts - 1 for layer, _, module in find_routers(architecture)]
    return ARRAYS["routes"].cast(np.array(highest)).nbytes * (architecture.experts_per_token or 1)
