"""Answers questions with an engine: what `Generate`, `Solve` and `mopd eval` have in common."""

import asyncio
import json
import secrets
from dataclasses import replace

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.base.logs import log
from mopd.config import BUILT_IN_TASKS
from mopd.config.episode_rules import EpisodeRules
from mopd.config.servers import task_name
from mopd.data import Row
from mopd.data.hints import find_hint, hinted
from mopd.engines import Engine, Request
from mopd.engines.base import check_request
from mopd.episodes.opening import Opener
from mopd.episodes.play import Player
from mopd.episodes.referee import Referee
from mopd.episodes.toolbox import Toolbox
from mopd.rpc.causes import sendable
from mopd.rpc.channels import together
from mopd.samples.prompt import make_prompt
from mopd.samples.wire import as_answer, sent_prompt
from mopd.tasks.user_code import TaskError
from mopd.text.tokenizer import Tokenizer
from mopd.v1 import generation_pb2
from mopd.v1.generation_pb2 import Answer, Questions


class Answerer:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, rules: EpisodeRules, max_lag: int) -> None:
        self._rules, self._sampling = rules, rules.sampling
        self._player = Player(engine, tokenizer, engine.context, rules.sampling.max_turns)
        # Batch evaluation apart from training at lag 0. Sharing batches would depend on timing, so runs would not
        # repeat.
        self._lane = "questions" if max_lag == 0 else ""
        # A task may be a path to code, so a caller can choose only among those of the config.
        self._domains = {task_name(name, domain.task): name for name, domain in rules.domains.items() if domain.task}
        self._tasks = list(dict.fromkeys([*BUILT_IN_TASKS, *self._domains]))
        self._toolboxes = dict[str, Toolbox]()

    def check(self, questions: Questions) -> None:
        if questions.task and questions.task not in self._tasks:
            raise InputError(f"no task {questions.task[:200]!r}; choose from {', '.join(self._tasks)}")
        domain = self._rules.domains.get(questions.tools_of)
        if questions.tools_of and not (domain and domain.tools):
            raise InputError(f"the config of this service has no domain {questions.tools_of[:200]!r} with `tools`")
        domain = self._rules.domains.get(questions.hint_of)
        if questions.hint_of and not (domain and domain.hint):
            raise InputError(f"the config of this service has no domain {questions.hint_of[:200]!r} with a `hint`")
        if len(questions.prompts) > limits.PROMPTS:
            raise InputError(f"{len(questions.prompts)} prompts in one call; the limit is {limits.PROMPTS}")
        scores = questions.candidates * len(questions.prompts) * (questions.max_tokens or self._sampling.max_tokens)
        if not 0 <= questions.candidates <= limits.CANDIDATES or scores > limits.CANDIDATE_SCORES:
            raise InputError(
                f"the limit is {limits.CANDIDATES} candidates a position, and {limits.CANDIDATE_SCORES} in one call"
            )

    async def answer(self, questions: Questions, adapter: str = "") -> list[Answer]:
        """Raises InputError, naming the prompt, for one that cannot be answered."""
        self.check(questions)
        seed = questions.seed if questions.HasField("seed") else secrets.randbits(62)
        # The tools are loaded on first use, since a teacher may never be asked about their domain.
        if (name := questions.tools_of) and name not in self._toolboxes:
            self._toolboxes[name] = await asyncio.to_thread(Toolbox, self._rules, name, self._player.tokenizer)
        return await together(
            self._answer(prompt.where[:1000] or f"prompt {i}", prompt, questions, seed + i, adapter)
            for i, prompt in enumerate(questions.prompts)
        )

    async def _answer(
        self, where: str, prompt: generation_pb2.Prompt, questions: Questions, seed: int, adapter: str
    ) -> Answer:
        row = Row.parse(where, prompt.row) if prompt.HasField("row") else Row(where, {"prompt": prompt.text})
        if questions.task and prompt.HasField("tokens"):
            raise InputError(f"{where}: a task needs a row, not tokens")
        if prompt.images and not prompt.HasField("tokens"):
            raise InputError(f"{where}: `images` go with tokens; a row holds its own")
        if questions.task in self._domains:
            referee = Referee.of(self._rules, self._domains[questions.task], row)
        else:
            referee = Referee(questions.task or None, row, self._rules.reward_seconds, self._rules.grading)
        tokenizer = self._player.tokenizer
        try:
            async with referee:
                opening = None if prompt.HasField("tokens") else await Opener(tokenizer).open(referee)
                with row.blamed():
                    read = opening.prompt if opening else sent_prompt(prompt.tokens, prompt.images)
                    said = shown = opening.said if opening else None
                    hint = self._rules.domains[questions.hint_of].hint if questions.hint_of else None
                    if said and hint and find_hint(row, hint):
                        read = make_prompt(shown := hinted(said, row, hint), tokenizer)
                    limit, stop = questions.max_tokens or self._sampling.max_tokens, self._sampling.stop
                    first = Request(read, limit, questions.temperature, seed, questions.candidates, stop, adapter)
                    first = replace(first, top_p=questions.top_p or 1.0, top_k=questions.top_k)
                    first = replace(first, lane=self._lane, opening=shown)
                    check_request(first, tokenizer, self._player.context)
                    player = replace(self._player, tools=self._toolboxes.get(questions.tools_of))
                    episode = await player.play(referee, first)
        except TaskError as error:
            return _failed(Answer(), error)
        answer, response = as_answer(episode.sample), episode.sample.response
        answer.text = tokenizer.decode_reply(said, response) if said else tokenizer.decode(response)
        answer.opening = "" if referee.environment is None else json.dumps(said)
        return _failed(answer, episode.failure) if episode.failure else answer


def _failed(answer: Answer, error: TaskError) -> Answer:
    """The answer keeps no reward, since a failure of the task says nothing about the model."""
    log.warning("reward_failed", cause=str(error))
    answer.failed, answer.error = True, sendable(error)
    return answer
