"""`mopd eval`: scores a model with no services, in this process or in a server."""

import asyncio
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from mopd.base.errors import InputError
from mopd.base.run_folder import RunFolder
from mopd.base.terminal import progress_bar
from mopd.config import ModelConfig, RunConfig, TeacherEngineConfig
from mopd.config.episode_rules import EpisodeRules
from mopd.config.resolved import ResolvedConfig
from mopd.data.marks import Marks
from mopd.engines import Engine, Query, Served, backend_of, create_engine, running
from mopd.episodes.answering import Answerer
from mopd.episodes.referee import try_task
from mopd.episodes.replies import held_out_replies, mean_loss
from mopd.evaluation.asking import Evaluation, evaluate
from mopd.evaluation.exact_kl import reverse_kls, teacher_tokenizer
from mopd.evaluation.held_out import HeldOut, Split, held_out_sets
from mopd.evaluation.loading import KnownModels
from mopd.models.model import CausalModel
from mopd.rpc.channels import together
from mopd.runs.dividing import divide_rows, scored_rows
from mopd.runs.lineage import Lineage
from mopd.runs.plan import plan_run
from mopd.runs.served_models import check_served_model
from mopd.samples.sample import Sample
from mopd.tasks import TASKS
from mopd.text.tokenizer import Tokenizer
from mopd.v1.generation_pb2 import Answer, Questions


def score_model(
    config: RunConfig,
    model: str,
    split: Split,
    kl: bool = False,
    statistics: bool = False,
    only: Collection[str] | None = None,
) -> dict[str, dict[str, Any]]:
    """Each domain's figures, for a model, a run or a checkpoint.

    `kl` adds the exact reverse KL from its teacher, on answers sampled at temperature 1. `statistics` adds intervals,
    pass@k, the counts of overlong and seen rows, and under `sft` the loss. `kl` uses the torch engine whatever
    the config says, since no server returns the whole vocabulary. `only` limits the domains.
    """
    holds_out = split == "eval" and any(d.holdout or config.may_hold_out(name) for name, d in config.domains.items())
    if not isinstance(config, ResolvedConfig):
        config = plan_run(config, divide_rows if holds_out else scored_rows).config
    if not (sets := held_out_sets(config, split, only)):
        raise InputError(f"no domain of the config has `{split}` rows")
    known = KnownModels(config.student, config.teachers, config.rollout.engine)
    source, adapter = known.find_source(model)
    with known.serving(source, adapter, config.sampling, kl, known.served_teacher(model)) as serving:
        evaluations, measured = _answer(config, *serving, sets, kl=kl, loss=statistics and not config.generates)
    scores = {
        name: found.figures() | (_statistics(found) if statistics else {}) | measured[name]
        for name, found in evaluations.items()
    }
    if statistics:
        seen = Lineage(config.domains).trained_rows(model)
        for name, part in sets.items():
            scores[name] |= {"overlong": part.overlong, "seen_in_training": int(Marks.of(part.rows).among(seen).sum())}
    return scores


def _statistics(evaluation: Evaluation) -> dict[str, Any]:
    found = evaluation.statistics()
    low, high = found.pop("interval") or (None, None)
    if evaluation.samples == 1:  # pass@1 is the score.
        del found["pass_at_k"]
    return {**found, "interval_low": low, "interval_high": high}


def answer_rows(
    config: RunConfig,
    source: ModelConfig,
    adapter: str | None,
    sets: Mapping[str, HeldOut],
    teacher: str = "",
) -> dict[str, Evaluation]:
    """`teacher` names the one that answers. A server must then have the model that the config's run began with."""
    known = KnownModels(config.student, config.teachers, config.rollout.engine)
    with known.serving(source, adapter, config.sampling, False, teacher) as serving:
        return _answer(config, *serving, sets, teacher)[0]


def _answer(
    config: RunConfig,
    settings: TeacherEngineConfig,
    served: Served,
    sets: Mapping[str, HeldOut],
    teacher: str = "",
    kl: bool = False,
    loss: bool = False,
) -> tuple[dict[str, Evaluation], dict[str, dict[str, float | None]]]:
    """By domain: the graded answers, and SFT's `loss` and the `reverse_kl`, if those are asked for."""
    tokenizer, teaching, adapter, answered = served.tokenizer, config.teaching, "".join(served.adapters), 0
    for part in sets.values():
        _check_rows(config.episode_rules, part, tokenizer, one_turn=kl)
    # A domain that is only evaluated may have no teacher.
    taught = [name for name in sets if name in teaching.routes or config.domains[name].is_trained] or list(sets)
    theirs = {name: teacher_tokenizer(teaching, config.sampling, name, tokenizer) for name in taught if kl}
    measured: dict[str, dict[str, float | None]] = {name: {} for name in sets}
    local = backend_of(settings).load(served)

    async def ask(answerer: Answerer, questions: Questions) -> list[Answer]:
        nonlocal answered
        answers = await answerer.answer(questions, adapter)
        answered += len(answers)
        advance(answered, "")
        return answers

    async def ask_all() -> tuple[dict[str, Evaluation], dict[str, Evaluation]]:
        engine = local or await create_engine(settings, served, config.timeouts)
        async with running(engine):
            if engine.served_model:
                check_served_model(RunFolder(config.output), teacher, engine.served_model)
            asking = partial(ask, Answerer(engine, tokenizer, config.episode_rules, config.training.max_lag))
            jobs = [(part.asking, part.rows) for part in sets.values()]
            jobs += [(sets[name].asking.sampled(), sets[name].rows) for name in theirs]
            # All at once, so that the engine's batch runs empty only at the end.
            found = await together(evaluate(asking, *job) for job in jobs)
            graded, sampled = dict(zip(sets, found, strict=False)), dict(zip(theirs, found[len(sets) :], strict=True))
            for name, part in sets.items() if loss else ():
                context = min(engine.context, config.sampling.context or engine.context)
                replies = held_out_replies(tokenizer, name, part.rows, context)
                if not (replies and settings.capabilities.scores):
                    measured[name]["loss"] = None
                elif local:
                    measured[name]["loss"] = _mean_loss(local.model, replies, config.training.micro_batch_tokens)
                else:
                    measured[name]["loss"] = await _scored_loss(engine, replies, adapter)
        return graded, sampled

    total = sum(len(part.rows) * (part.asking.settings.samples + (name in theirs)) for name, part in sets.items())
    with progress_bar("answers", total, True) as advance:
        graded, sampled = asyncio.run(ask_all())
    for route in dict.fromkeys(teaching.routes[name] for name in sampled):
        assert local, "`kl` chooses the torch engine"
        own = {name: (sets[name], found) for name, found in sampled.items() if teaching.routes[name] == route}
        budget = config.training.micro_batch_tokens
        for name, nats in reverse_kls(teaching, route, own, local.model, tokenizer, theirs[min(own)], budget).items():
            measured[name]["reverse_kl"] = nats
    return graded, measured


@torch.inference_mode()
def _mean_loss(model: CausalModel, samples: list[Sample], budget: int) -> float:
    total = 0.0
    for batch in model.micro_batches(samples, lambda sample: sample.prompt.followed_by(sample.response), budget):
        active = torch.from_numpy(np.concatenate([sample.mask for sample in batch])).to(model.device)
        ids = torch.from_numpy(np.concatenate([sample.response for sample in batch])).to(model.device)[active].long()
        states = model.states(model.batch(batch, as_sampled=False))[active]
        total -= sum(float(model.logprobs(states[c]).gather(1, ids[c, None]).sum()) for c in model.chunks(len(ids)))
    return total / sum(sample.active_tokens for sample in samples)


async def _scored_loss(engine: Engine, samples: list[Sample], adapter: str) -> float:
    queries = (Query(s.prompt, s.response, np.zeros((len(s.response), 0), np.int32), adapter=adapter) for s in samples)
    return mean_loss(samples, [logprobs for logprobs, *_ in await together(map(engine.score, queries))])


def _check_rows(rules: EpisodeRules, held_out: HeldOut, tokenizer: Tokenizer, one_turn: bool) -> None:
    """Validates the rows before generation, while an error can still name the file and line."""
    domain, task = held_out.asking.domain, held_out.asking.task
    opening = try_task(rules, domain, held_out.rows[0])
    if one_turn and opening:
        raise InputError(f"--kl is for answers of one turn, and the task of the domain {domain} is an environment")
    if one_turn and held_out.asking.has_tools:
        raise InputError(f"--kl is for answers of one turn, and the domain {domain} has `tools`")
    for row in [opening] if opening else held_out.rows:
        if isinstance(task, str) and task in TASKS:
            row.grader(task)
        with row.blamed():
            if (length := len(tokenizer.encode_prompt(row.prompt))) >= tokenizer.context:
                cure = "shorten or remove the row, or set `sampling.overlong: drop`"
                raise ValueError(f"its {length} tokens do not fit a context of {tokenizer.context}; {cure}")
