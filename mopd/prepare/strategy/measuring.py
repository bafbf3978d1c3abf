"""Measures the student against its teachers before a run: their stop tokens, their weights and a few answers."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from mopd.base.arrays import Array
from mopd.base.errors import InputError
from mopd.base.order import PromptOrder, derive_seed
from mopd.base.run_folder import RunFolder
from mopd.config import AdvantageConfig, ModelConfig, RunConfig, SamplingConfig, TopkKlConfig
from mopd.config.episode_rules import EpisodeRules
from mopd.config.phase import Phase
from mopd.config.resolved import ResolvedConfig
from mopd.config.teaching import Contact, Teaching, route
from mopd.data import Row, rows_by_domain
from mopd.episodes.opening import Opener
from mopd.episodes.referee import Referee
from mopd.evaluation.held_out_kl import candidate_masses
from mopd.evaluation.trials import Trial, Trials
from mopd.hub import skeleton
from mopd.models.stored.mergeable import Merge
from mopd.models.stored.merging import movement
from mopd.prepare.merge_bases import with_bases
from mopd.prepare.strategy.rates import Size
from mopd.prepare.strategy.rule import TOP_KS, Answers, Stops, Weights
from mopd.rpc.channels import together
from mopd.rpc.clients.rollout import BadPromptError
from mopd.rpc.clients.teacher import NonFiniteScoresError, TeacherClient
from mopd.runs.stored_models import Loadable, described_teachers
from mopd.samples.sample import Sample
from mopd.samples.wire import answered_sample, as_question
from mopd.scorers import Scorer, Scorers
from mopd.scorers.alignment import EXCESS
from mopd.tasks.user_code import TaskError
from mopd.text.tokenizer import Tokenizer
from mopd.v1.generation_pb2 import Questions

PROMPTS = 32  # of each domain
MOST_TOKENS = 256  # of each answer

T = TypeVar("T")


def stop_tokens(
    student: Tokenizer, teaching: Teaching, sampling: SamplingConfig, contacts: Mapping[str, Contact]
) -> Stops:
    theirs = set[int]()
    for name, teacher in described_teachers(teaching.routed).items():
        if teacher.vocabulary == "own":  # Its stops are in other tokens, and its scorer merges them.
            continue
        if teacher.model:
            theirs |= Tokenizer.for_teacher(teacher, sampling).stop_ids
        else:
            theirs |= _ask(contacts[name], TeacherClient.stop_ids)
    return Stops(set(student.stop_ids), theirs & student.tokens.keys(), theirs - student.tokens.keys())


def served_model(teacher: Contact) -> str:
    """The name under which the teacher's server answers."""
    return _ask(teacher, TeacherClient.description).served_model


def top_k_limits(teaching: Teaching, contacts: Mapping[str, Contact]) -> dict[str, int]:
    """For each teacher that cannot score the student's top K, how many tokens of its own top K it names."""
    limited = (name for name in teaching.routed if not teaching.scores_top_k(name))
    return {n: _ask(contacts[n], TeacherClient.top_k_limit) if teaching.may_name_top_k(n) else 0 for n in limited}


def _ask(teacher: Contact, question: Callable[[TeacherClient], Awaitable[T]]) -> T:
    async def ask() -> T:  # A client belongs to the event loop that it was made in.
        return await question(TeacherClient(teacher))

    return asyncio.run(ask())


def compare_weights(config: RunConfig) -> Weights:
    names = [name for name, teacher in config.teaching.routed.items() if teacher.model and teacher.scores_top_k]
    loadable = Loadable(RunFolder(config.output).start, config.timeouts.startup)
    student, teachers = loadable.student(config.student), loadable.teachers({n: config.teachers[n] for n in names})
    merges = {name: Merge(student, {name: teachers[name]}, config.sampling, config.output) for name in names}
    with tempfile.TemporaryDirectory(prefix=".measure-", dir=config.output) as scratch:
        if config.keeps:
            merges = {name: with_bases(own, config.student, loadable, Path(scratch)) for name, own in merges.items()}
        found = {name: sizes for name, merge in merges.items() if (sizes := movement(merge, Path(scratch)))}
    moved, shares = ({name: sizes[part] for name, sizes in found.items()} for part in (0, 1))
    bases = {name: merge.bases[name].model for name, merge in merges.items() if merge.bases}
    return Weights(model_size(student), moved, shares, bases)


def model_size(source: ModelConfig) -> Size:
    """From the model's config alone."""
    module = skeleton(source, torch.float32)
    width = module.config.get_text_config(decoder=True).hidden_size
    return Size(width, sum(parameter.numel() for parameter in module.parameters()))


def compare_answers(config: ResolvedConfig, limits: Mapping[str, int]) -> dict[str, Answers]:
    """The rollout replicas answer as the student that the run starts from, and the teacher services score that."""
    merge = Path(config.student.model) if config.student.merge else None
    return Trials.of(config).measure(merge, partial(_compare_answers, config, limits))


async def _compare_answers(config: ResolvedConfig, limits: Mapping[str, int], trial: Trial) -> dict[str, Answers]:
    plain = {name: teacher.model_copy(update={"extrapolate": None}) for name, teacher in config.teachers.items()}
    tokenizer, rules = Tokenizer(config.student, config.sampling), config.episode_rules
    # Each teacher returns as much of its own top K as it can.
    counts = {
        domain: min(max(TOP_KS), limits.get(name, max(TOP_KS))) for domain, name in config.teaching.routes.items()
    }
    scorers, found = dict[str, Scorer](), {}
    for count in set(counts.values()):
        objective = TopkKlConfig(direction="forward", top_k=count) if count else AdvantageConfig()
        domains = {name: config.domains[name] for name in counts if counts[name] == count}
        phase = Phase(objective, route(objective.needs, domains, plain), {})
        scorers |= await Scorers(tokenizer, rules, config.contacts).connect(phase, config.training.max_lag)
    for domain, rows in rows_by_domain(config.trained_domains, config.divisions).items():
        attempt = partial(_try, rules, trial, tokenizer, scorers[domain], domain)
        attempts = (
            attempt(rows[number], derive_seed(config.seed, "strategy", domain, place))
            for place, number in enumerate(PromptOrder(config.seed, domain, len(rows)).first(PROMPTS))
        )
        if tokens := [figures for figures in await together(attempts) if figures is not None]:
            kl, *coverage = np.concatenate(tokens).mean(0).round(4).tolist()
            found[domain] = Answers(kl, coverage[: len(TOP_KS)], coverage[len(TOP_KS) :])
    return found


async def _try(
    rules: EpisodeRules, trial: Trial, tokenizer: Tokenizer, scorer: Scorer, domain: str, row: Row, seed: int
) -> Array | None:
    """For each token of one answer: the KL's estimate, then the student's coverages, then the teacher's.

    In an episode, it is the first reply. It is None for a row that training would drop.
    """
    referee = Referee.of(rules, domain, row)
    try:
        async with referee:
            opening = await Opener(tokenizer, scorer).open(referee)
        prompt, theirs = opening.prompt, opening.scorers_prompt
        limit = min(rules.max_tokens(domain), MOST_TOKENS, scorer.context - len(theirs))
        if limit < 1:
            return None
        questions = Questions(max_tokens=limit, temperature=rules.sampling.temperature, seed=seed)
        questions.prompts.append(as_question(prompt))
        questions.candidates = max(TOP_KS)
        answer = answered_sample((await trial.ask(questions))[0], prompt)
        sample = Sample("strategy", domain, prompt, answer.response, answer.mask, answer.logprobs)
        scores = await scorer.score(sample, theirs)
    except (InputError, TaskError, ValueError, BadPromptError, NonFiniteScoresError):
        return None
    ours = candidate_masses(answer, tokenizer.stop_action)
    ranked = scores.get("teacher_candidate_logprobs", np.zeros((len(ours), 1)))  # With no top K, any K is enough.
    masses = [top[:, :k].sum(1) for top in (ours, np.exp(ranked, dtype=np.float64)) for k in TOP_KS]
    return np.stack([answer.arrays["logprobs"] - scores["teacher_logprobs"] + scores.get(EXCESS, 0), *masses], 1)
