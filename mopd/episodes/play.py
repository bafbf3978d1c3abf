"""Plays one episode with an engine. Each token is sampled or tokenised once, and stays as it was."""

import asyncio
from dataclasses import dataclass, replace

import numpy as np

from mopd.base.arrays import Array
from mopd.base.order import derive_seed
from mopd.data.row import Messages, Row, as_messages
from mopd.engines.base import Generation, Generator, Request
from mopd.engines.sharing import holding
from mopd.environments import Turn
from mopd.episodes.referee import Referee
from mopd.episodes.toolbox import Toolbox, count_calls
from mopd.samples.prompt import Prompt
from mopd.samples.sample import ARRAYS, Sample
from mopd.tasks import TASKS
from mopd.tasks.answers import END_THINK, THINK, as_graded
from mopd.tasks.user_code import TaskError
from mopd.text.tokenizer import Tokenizer

LONG_REPLY = 1024  # tokens


@dataclass(frozen=True)
class Episode:
    sample: Sample  # with no id or domain yet
    failure: TaskError | None  # why the task gave it no reward


@dataclass(frozen=True)
class Player:
    engine: Generator
    tokenizer: Tokenizer
    context: int  # the most tokens of a whole episode
    max_turns: int
    tools: Toolbox | None = None  # They answer a reply that calls them, and the task gets any other.

    async def play(self, referee: Referee, first: Request) -> Episode:
        """`first` is the request for the first turn. Its token limit and sampling settings apply to every turn."""
        async with holding(self.engine):  # Otherwise another role could take the devices during each call of a tool.
            return await self._play(referee, first)

    async def _play(self, referee: Referee, first: Request) -> Episode:
        parts: list[Generation] = []  # replies, with what the environment said between them
        rewards: list[float] = []
        metrics: dict[str, float] = {}
        said: list[Messages] = []
        results: Messages = []  # of every tool call
        first, turns = replace(first, stop_action=self.tokenizer.stop_action), Messages()
        if self.tools or referee.environment is not None:
            first = replace(first, episode=object())
        history, failure, cut = first.prompt, None, False
        while True:
            seed = derive_seed(first.seed, len(rewards)) if rewards else first.seed
            limit = min(first.max_tokens, max(1, self.context - len(history)))
            parts.append(
                reply := await self.engine.generate(replace(first, prompt=history, max_tokens=limit, seed=seed))
            )
            turns.append({"role": "assistant", "content": (text := await self._text(reply.tokens))})
            try:
                calls, answers = await self.tools.answer(reply, len(results)) if self.tools else ({}, [])
                turns[-1] |= calls
                results += answers
                if referee.task in TASKS:
                    text = as_graded(text, first.stop, self._is_reasoning(history.ids, referee.row, len(parts) == 1))
                turn = Turn(answers) if answers and not reply.truncated else await referee.respond(text)
                rewards.append(turn.reward)
                metrics |= turn.metrics
                if turn.message is None:
                    break
                interlude = self.tokenizer.encode_interlude(int(reply.tokens[-1]), turn.message)
            except (TaskError, ValueError) as error:
                failure = error if isinstance(error, TaskError) else referee.failure(f"cannot go on: {error}")
                break
            if first.routes_from is not None:  # The next turn is the first to read this reply's last token.
                first = replace(first, routes_from=len(history) + len(reply.tokens) - 1)
            history = history.followed_by(reply.tokens).followed_by(interlude)
            if cut := len(rewards) == self.max_turns or len(history) >= self.context:
                break
            parts.append(_unsampled(interlude, reply))
            said.append(as_messages(turn.message))
            turns += said[-1]
            first = replace(first, said=said[-1], turns=tuple(turns))
        sample = _join(first.prompt, parts)
        sample.said = said
        sample.truncated, sample.failed = sample.truncated or cut, failure is not None
        if referee.task and not failure:
            sample.reward, sample.metrics = sum(rewards), metrics
            if len(parts) > 1:
                sample.rewards = np.zeros(len(sample.response), np.float32)
                sample.rewards[np.cumsum([len(part.tokens) for part in parts])[::2] - 1] = rewards
        if self.tools:
            sample.metrics = sample.metrics | count_calls(results)
        if self.tools or referee.environment is not None:
            sample.turns = turns
        return Episode(sample, failure)

    def _is_reasoning(self, history: Array, row: Row, is_first: bool) -> bool:
        """Whether a reply begins within `<think>`, which the template or the assistant's opening words have written."""
        if self.tokenizer.opens_reasoning(history):
            return True
        last = as_messages(row.prompt)[-1]
        return is_first and last["role"] == "assistant" and THINK in last["content"].rpartition(END_THINK)[2]

    async def _text(self, tokens: Array) -> str:
        """Many long replies may end together, and the event loop must go on renewing leases while they are decoded."""
        if len(tokens) < LONG_REPLY:
            return self.tokenizer.decode(tokens)
        return await asyncio.to_thread(self.tokenizer.decode, tokens)


def _unsampled(tokens: Array, before: Generation) -> Generation:
    """Wraps the environment's tokens as a Generation, with placeholders that teachers can score and that add no lag."""
    candidates = None if before.candidates is None else np.repeat(tokens[:, None], before.candidates.shape[1], 1)
    return Generation(
        tokens,
        np.zeros(len(tokens), np.float32),
        np.full(len(tokens), before.versions[-1], np.int32),
        candidates,
        None if candidates is None else np.zeros(candidates.shape, np.float32),
        truncated=False,
    )


def _join(prompt: Prompt, parts: list[Generation]) -> Sample:
    response = np.concatenate([part.tokens for part in parts])
    mask = np.repeat(np.arange(len(parts)) % 2 == 0, [len(part.tokens) for part in parts])
    sample = Sample("", "", prompt, response, mask, truncated=any(part.truncated for part in parts))
    names = (name for name, values in vars(parts[0]).items() if name in ARRAYS and values is not None)
    # The routes of the environment's tokens come with the reply that follows them.
    columns = {name: [getattr(part, name) for part in (parts[::2] if name == "routes" else parts)] for name in names}
    sample.attach({name: np.concatenate(column) for name, column in columns.items()})
    return sample
