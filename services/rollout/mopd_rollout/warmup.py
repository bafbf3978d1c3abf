"""The samples of `training.teacher_warmup`. Each domain's teacher, or its data, answers in the student's place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mopd.base.arrays import Array
from mopd.engines import Generation, Request
from mopd.engines.stream import Stream
from mopd.episodes.opening import Opening
from mopd.episodes.play import Player
from mopd.episodes.replies import last_reply
from mopd.rpc.clients.teacher import TeacherClient
from mopd.samples.prompt import Prompt
from mopd.samples.sample import Group, Sample
from mopd.samples.wire import answered_sample, as_question
from mopd.scorers.own_template import TeacherTemplate
from mopd.scorers.own_vocabulary import Translator
from mopd.text.tokenizer import Tokenizer
from mopd.v1.buffer_pb2 import Lease
from mopd.v1.generation_pb2 import Questions
from mopd_rollout.sampler import DropError, Sampler


@dataclass
class WarmupSampler(Sampler):
    """Episodes are played and scored just as the student's own are."""

    templates: Mapping[str, TeacherTemplate]  # by teacher
    replied: Collection[str]  # the domains whose rows give the answers

    @cached_property
    def _translators(self) -> dict[str, Translator]:
        own = (name for name, teacher in self.phase.teaching.routed.items() if teacher.vocabulary == "own")
        return {name: Translator(self.templates[name].client, self.tokenizer) for name in own}

    async def sample(self, lease: Lease) -> Group:
        group = await super().sample(lease)
        for sample in group:  # The teacher's rewards would be reported as the student's.
            sample.reward, sample.rewards, sample.metrics = None, None, {}
        return group

    def _player(self, lease: Lease, opening: Opening) -> Player:
        player, name = super()._player(lease, opening), self.phase.teaching.routes[lease.domain]
        # No version of the student wrote these tokens, so they are never stale.
        history, version = opening.scorers_prompt, lease.update - 1
        if lease.domain in self.replied:
            tokens = last_reply(self.tokenizer, self.rows[lease.domain][lease.row], opening.prompt.ids)
            return replace(player, engine=Recital(tokens.tolist(), self.tokenizer, version))
        if translator := self._translators.get(name):
            return replace(player, engine=TranslatedStandIn(translator, history, version))
        return replace(player, engine=StandIn(self.templates[name], len(opening.prompt), history, version))


@dataclass
class StandIn:
    """Generates one episode's replies with a teacher, which reads its own prompt in place of the student's."""

    template: TeacherTemplate
    known: int  # how many of the student's tokens `history` stands for
    history: Prompt  # as the teacher reads it
    version: int
    reply: Array | None = None  # the last one

    async def generate(self, request: Request) -> Generation:
        client, tokenizer, turn = self.template.client, self.template.tokenizer, request.prompt.ids[self.known :]
        if self.reply is not None and await self.template.is_own():
            turn = await self.template.turn(self.reply, request.said)
        self.history, self.known = self.history.followed_by(turn), len(request.prompt)
        answer = await _ask(client, self.history, request, self.version + 1)
        tokens, logprobs = answer.response, answer.arrays["logprobs"]
        # The stream ends the answer where the student's would end, which may be before the teacher's does.
        stream, nothing = Stream(request, tokenizer, tokenizer.context), np.zeros(0)
        for place, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True), 1):
            if place == len(tokens) and not answer.truncated and token in await client.stop_ids():
                token = token if token in tokenizer.stop_ids else tokenizer.end_of_text()
            if token not in tokenizer.tokens:
                raise DropError(
                    "teacher_token_unknown", f"teacher {client.name} wrote id {token}, which the student lacks"
                )
            stream.append(token, logprob, nothing, nothing, self.version)
            if stream.done:
                break
        self.reply = (generation := stream.result()).tokens
        return generation


@dataclass
class TranslatedStandIn:
    """Generates one episode's replies with a teacher that has another tokenizer."""

    translator: Translator
    history: Prompt  # in the teacher's tokens
    version: int
    reply: Array | None = None  # the last one, in the student's tokens

    async def generate(self, request: Request) -> Generation:
        client, tokenizer = self.translator.client, self.translator.tokenizer
        if self.reply is not None:
            spelling, _ = await self.translator.for_teacher(self.reply, request.said)
            self.history = self.history.followed_by([*spelling.tokens, *spelling.interlude])
        answer = await _ask(client, self.history, request, self.version + 1)
        tokens = await self.translator.for_student(answer.response)
        if not tokens or not all(token in tokenizer.tokens for token in tokens):
            raise DropError(
                "teacher_token_unknown", f"teacher {client.name} wrote a text that the student cannot write"
            )
        self.reply = (generation := await Recital(tokens, tokenizer, self.version).generate(request)).tokens
        return generation


@dataclass
class Recital:
    """Gives tokens that are already written as a reply, and ends it where the student's would end."""

    tokens: Sequence[int]
    tokenizer: Tokenizer
    version: int

    async def generate(self, request: Request) -> Generation:
        stream, nothing = Stream(request, self.tokenizer, self.tokenizer.context), np.zeros(0)
        for token in self.tokens:
            if not stream.done:
                stream.append(token, 0.0, nothing, nothing, self.version)
        return stream.result()


async def _ask(client: TeacherClient, history: Prompt, request: Request, update: int) -> Sample:
    if len(history) >= (await client.description()).context:
        raise DropError("prompt_too_long", f"an episode does not fit the context of teacher {client.name}")
    question = Questions(max_tokens=request.max_tokens, temperature=request.temperature, seed=request.seed)
    question.prompts.append(as_question(history))
    return answered_sample((await client.solve(question, update=update))[0], history)
