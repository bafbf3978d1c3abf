"""Each domain has a scorer, which takes a sample and returns named per-token arrays for the loss.

A new kind of scorer is one file here that implements `Scorer`, and its case in `Scorers`. If it gives a
signal, `signals` names that.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from mopd.base.logs import log
from mopd.config.episode_rules import EpisodeRules
from mopd.config.phase import Phase
from mopd.config.teaching import Contact, Teaching
from mopd.rpc.clients.teacher import TeacherClient
from mopd.scorers import alignment, extrapolation
from mopd.scorers.base import Scorer
from mopd.scorers.extrapolation import ExtrapolatingScorer
from mopd.scorers.imitation import ImitationScorer
from mopd.scorers.one_stop import OneStopScorer
from mopd.scorers.own_template import OwnTurnsScorer, TeacherTemplate
from mopd.scorers.own_vocabulary import OwnVocabularyScorer, Translator
from mopd.scorers.teacher import TeacherScorer, check_offered
from mopd.tasks import TASKS
from mopd.text.compatibility import compare_reference, compare_teacher
from mopd.text.tokenizer import Tokenizer

__all__ = ["Scorer", "Scorers", "signals"]


class Scorers:
    """Makes the scorers of one student's samples."""

    def __init__(self, tokenizer: Tokenizer, rules: EpisodeRules, contacts: Mapping[str, Contact]) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self.client = cache(lambda name: TeacherClient(contacts[name]))

    async def check(self, phase: Phase) -> None:
        """Waits for each teacher, and raises InputError if it cannot score the student's tokens."""
        teaching, tokenizer = phase.teaching, self._tokenizer
        teachers = {name: await self.client(name).description() for name in teaching.active}
        for name, teacher in teachers.items():
            for warning in compare_teacher(teaching, self._rules.sampling, name, tokenizer.describe(), teacher):
                log.warning("teacher_differs", teacher=name, cause=warning)
        for name in teaching.routed if phase.uses_teacher_top_k and not phase.is_warmup else ():
            check_offered(name, min(phase.candidates, len(tokenizer.tokens)), await self.client(name).top_k_limit())
        for name, entry in teaching.references.items():
            if teaching.teachers[name].vocabulary == "own":
                compare_reference(name, teachers[name], teachers[entry])

    async def connect(self, phase: Phase, max_lag: int) -> dict[str, Scorer]:
        """Checks the teachers, and returns the scorers by domain."""
        await self.check(phase)
        teaching, scorers = phase.teaching, {}
        for domain, route in teaching.routes.items():
            # At lag 0 a run must repeat exactly, so a sample's scores must not depend on the others in its batch.
            scorers[domain] = scorer = await self._for_training(phase, domain, alone=max_lag == 0)
            called = {
                name: await self.client(name).description() for name in (route, teaching.references.get(route, route))
            }
            scorer.context = min(teacher.context for teacher in called.values())
            scorer.fast_paths = {
                f"teachers.{name}/{path}": verdict
                for name, teacher in called.items()
                for path, verdict in teacher.fast_paths.items()
            }
        return scorers

    def for_evaluation(self, teaching: Teaching, domain: str) -> Scorer:
        """It gives the teacher's own scores: at temperature 1, and with no top K."""
        teacher = replace(self._teacher(teaching, domain), hint_is_optional=True)
        return self._in_teachers_tokens(teacher, teacher, domain)

    def template(self, teaching: Teaching, name: str) -> TeacherTemplate:
        return TeacherTemplate(teaching, self.client(name), self._tokenizer, bool(self._rules.sampling.merge_stops))

    def _teacher(self, teaching: Teaching, domain: str) -> TeacherScorer:
        template, hint = self.template(teaching, name := teaching.routes[domain]), self._rules.domains[domain].hint
        own_tokens = teaching.teachers[name].vocabulary == "own"
        return TeacherScorer(name, template.client, self._tokenizer, template, hint, own_tokens=own_tokens)

    async def _for_training(self, phase: Phase, domain: str, alone: bool) -> Scorer:
        teaching, teacher = phase.teaching, self._teacher(phase.teaching, domain)
        teacher.top_k, teacher.alone = phase.candidates if phase.uses_teacher_top_k else 0, alone
        teacher.temperature = teaching.scoring_temperature(teacher.name, self._rules.sampling.temperature)
        if not phase.is_warmup and teaching.teachers[teacher.name].replicas == 1:  # Others would each get only some.
            own = (self._rules.domains[name] for name in phase.domains if teaching.routes.get(name) == teacher.name)
            teacher.update_samples = sum(settings.samples_per_update for settings in own)
        # Only a warm-up can ask for the top K of a teacher that has none.
        if phase.uses_teacher_top_k and not teaching.may_name_top_k(teacher.name):
            return _imitating(teacher)
        scorer, settings = _with_one_stop(teacher, self._tokenizer), teaching.teachers[teacher.name]
        if settings.extrapolate and (entry := teaching.references.get(teacher.name)):
            reference = replace(teacher, name=entry, client=self.client(entry), top_k=0, update_samples=0)
            scorer = ExtrapolatingScorer(scorer, reference, settings.extrapolate.factor, phase.needs.normalised)
        if phase.is_warmup and not settings.has_weights and teacher.count > await teacher.client.top_k_limit():
            scorer = _imitating(teacher)
        return self._in_teachers_tokens(scorer, teacher, domain)

    def _in_teachers_tokens(self, scorer: Scorer, teacher: TeacherScorer, domain: str) -> Scorer:
        if teacher.own_tokens:
            return OwnVocabularyScorer(scorer, Translator(teacher.client, self._tokenizer))
        settings = self._rules.domains[domain]
        may_have_turns = settings.tools or settings.task not in (None, *TASKS)
        return OwnTurnsScorer(scorer, teacher.template) if may_have_turns else scorer


def signals(phase: Phase) -> set[str]:
    """The names of the signals that the scorers of this run's trained domains give."""
    found, teaching = set(), phase.teaching
    for name in (teaching.routes[domain] for domain in phase.own_reward_weights if domain in teaching.routes):
        if teaching.teachers[name].vocabulary == "own":
            found |= {alignment.UNALIGNED, alignment.EXCESS}
        elif name in teaching.references:
            found.add(extrapolation.SIGNAL)
    return found


def _imitating(teacher: TeacherScorer) -> Scorer:
    fillers = np.flatnonzero(teacher.tokenizer.known)[: teacher.top_k]
    return _with_one_stop(ImitationScorer(teacher, fillers), teacher.tokenizer)


def _with_one_stop(scorer: Scorer, tokenizer: Tokenizer) -> Scorer:
    return OneStopScorer(scorer, tokenizer.stop_action) if tokenizer.stop_action else scorer
