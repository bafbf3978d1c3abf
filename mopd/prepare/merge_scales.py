"""Chooses a merge's scale on the held-out rows."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.base.run_folder import atomic_folder, scratch_path
from mopd.config.resolved import ResolvedConfig
from mopd.episodes.replies import held_out_replies, mean_loss
from mopd.evaluation.asking import Evaluation, evaluate
from mopd.evaluation.estimates import merit, token_mean
from mopd.evaluation.frozen import FrozenModels
from mopd.evaluation.held_out import HeldOut, held_out_sets, scored_domains
from mopd.evaluation.held_out_kl import HeldOutKl
from mopd.evaluation.offline import score_model
from mopd.evaluation.racing import race
from mopd.evaluation.trials import Trial, Trials
from mopd.rpc.channels import together
from mopd.scorers import Scorers
from mopd.text.tokenizer import Tokenizer

# `auto` tries these, and the average.
SCALES = (0.5, 0.75, 1.0)
CANDIDATES = 128  # In a run, the KL is exact over so many of the merge's likeliest tokens.

Figures = Mapping[str, Mapping[str, Any]]  # by domain
Answers = Mapping[str, Evaluation]  # by domain
# Takes a merge's scale and folder, and the answers of the best one so far. It gives none if it keeps none.
Measure = Callable[[ResolvedConfig, float, Path, Answers], tuple[Figures, Answers]]


def choose_scale(
    config: ResolvedConfig, write: Callable[[float, Path], None], scratch: Path, dest: Path, measure: Measure
) -> tuple[float, list[dict[str, Any]]]:
    """Returns the best scale, whose merge it leaves in the empty folder `dest`, and the record of each one."""
    trials: list[dict[str, Any]] = []
    best: Answers = {}
    kept = ("score", "answered") if scored_domains(config.domains) else ("loss", "reverse_kl")
    for scale in scales_to_try(len(config.merged_teachers)):
        with atomic_folder(folder := scratch / f"scale-{scale:g}") as unfinished:
            write(scale, unfinished)
        figures, answers = measure(config, scale, folder, best)
        tried = folder.rename(scratch_path(folder))  # A replica that is late finds all of it or nothing.
        if (worth := merit(figures)) is None:
            raise InputError(
                "student.merge.scale: the `eval` rows have no task and no reply to choose by; set a number"
            )
        domains = {name: {key: part[key] for key in kept if key in part} for name, part in figures.items()}
        trials.append({"scale": scale, "merit": worth, "domains": domains})
        log.info("merge_tried", **trials[-1])
        whole = (trial for trial in trials if not any("answered" in part for part in trial["domains"].values()))
        if (chosen := max(whole, key=lambda trial: (trial["merit"], -trial["scale"]))) is trials[-1]:
            best = answers
            shutil.rmtree(dest)
            tried.rename(dest)
        else:
            shutil.rmtree(tried)
    return chosen["scale"], sorted(trials, key=lambda trial: trial["scale"])


def scales_to_try(teachers: int) -> Iterable[float]:
    """A good one first lets the rest stop early. The more teachers are summed, the smaller that tends to be."""
    return sorted({1 / teachers, *SCALES}, key=lambda scale: abs(scale - 2 / teachers))


def on_own_engine(config: ResolvedConfig, _scale: float, folder: Path, _best: Answers) -> tuple[Figures, Answers]:
    """For `mopd merge`, which starts no services."""
    scored = scored_domains(config.domains)
    kl = not scored and config.generates
    return score_model(config, str(folder), "eval", kl, statistics=not scored, only=scored or None), {}


def on_replicas(config: ResolvedConfig, scale: float, folder: Path, best: Answers) -> tuple[Figures, Answers]:
    scored = scored_domains(config.domains)
    sets = held_out_sets(config, "eval", scored or None)

    async def measure(trial: Trial) -> tuple[Figures, Answers]:
        if scored:
            return await race(FrozenModels(config).merge(scale).around(trial.ask), sets, best)
        tokenizer, figure = Tokenizer(config.student, config.sampling), _kl if config.generates else _loss
        found = await together(figure(config, trial, tokenizer, part) for part in sets.values())
        return dict(zip(sets, found, strict=True)), {}

    return Trials.of(config).measure(folder, measure)


async def _loss(config: ResolvedConfig, trial: Trial, tokenizer: Tokenizer, part: HeldOut) -> dict[str, Any]:
    replies = held_out_replies(tokenizer, part.asking.domain, part.rows, config.sampling.context)
    if not (replies and config.rollout.engine.capabilities.scores):
        return {"loss": None}
    return {"loss": mean_loss(replies, await together(map(trial.read, replies)))}


async def _kl(config: ResolvedConfig, trial: Trial, tokenizer: Tokenizer, part: HeldOut) -> dict[str, Any]:
    teaching, asking = config.teaching, part.asking.sampled()
    if not (name := teaching.routes.get(asking.domain)):  # A domain that is only evaluated may have no teacher.
        return {}
    scorers, candidates = Scorers(tokenizer, config.episode_rules, config.contacts), teaching.scores_top_k(name)
    kl = HeldOutKl(tokenizer, scorers.for_evaluation(teaching, asking.domain), scorers.client(name), candidates)
    sampled = await evaluate(trial.ask, kl.naming(asking, CANDIDATES), part.rows)
    return {"reverse_kl": token_mean(await kl.of(sampled, asking.domain))[0]}
