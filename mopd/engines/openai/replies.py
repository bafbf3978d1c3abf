"""Reads the replies of an OpenAI-compatible server, and refuses any that do not fit the request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from mopd.base.arrays import Array
from mopd.engines.base import UNDERFLOW, UnusableError

# vLLM writes this for a log-probability of minus infinity, which JSON lacks.
MINUS_INFINITY = -9999.0
# Rounding can put the log-probability of a certain token just above 0.
ROUNDING = 1e-3
ID = "token_id:"


class Reply(BaseModel):
    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the body"
            raise UnusableError(f"sent a reply that is not the OpenAI API's ({where}: {first['msg']})") from None


class Card(BaseModel):
    id: str
    max_model_len: int | None = None
    root: str | None = None  # the folder or Hub id that vLLM loaded


class Models(Reply):
    data: list[Card]


class Named(Reply):
    model: str | None = None


class Logprobs(BaseModel):
    tokens: list[str | None] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


@dataclass(slots=True)
class Scored:  # A long sample has 100,000 of them, and these are quicker to make than models.
    logprob: float


class Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    # vLLM and SGLang add these two when they are asked for `return_token_ids`.
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    # vLLM's: for each token of the prompt but the first, that token and the likeliest ones at its position, by id.
    prompt_logprobs: list[dict[int, Scored] | None] | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(Named):
    choices: Annotated[list[Choice], Field(min_length=1, max_length=1)]
    usage: Usage | None = None

    def choice(self, prompt: Sequence[int]) -> Choice:
        """The answer, if the server read exactly this prompt and sent every token that it says it wrote."""
        choice, usage = self.choices[0], self.usage or Usage()
        if usage.prompt_tokens not in (None, len(prompt)):
            raise UnusableError(f"read {usage.prompt_tokens} tokens where {len(prompt)} were sent")
        if choice.prompt_token_ids not in (None, list(prompt)):
            raise UnusableError("read other tokens than those that were sent")
        if choice.token_ids is not None and usage.completion_tokens not in (None, len(choice.token_ids)):
            raise UnusableError(f"returned {len(choice.token_ids)} of the {usage.completion_tokens} tokens it wrote")
        return choice

    def echoed(self, prompt: Sequence[int]) -> Array:
        """[len(prompt) - 1]: the log-probability of each token of the prompt but the first, which has none."""
        found = (logprobs := self.choice(prompt).logprobs or Logprobs()).token_logprobs or []
        # The scores of the prompt are followed by that of the one token which the server must be asked to write.
        written = 0 if self.usage and self.usage.completion_tokens == 0 else 1
        if len(found) != len(prompt) + written:
            raise UnusableError(
                f"returned {len(found)} log-probabilities for {len(prompt)} tokens of prompt and {written} of answer"
            )
        # vLLM names the tokens by their ids if it is asked to, and SGLang does not.
        names = (logprobs.tokens or [])[: len(prompt)]
        if any(name and name.startswith(ID) and name != f"{ID}{i}" for name, i in zip(names, prompt, strict=False)):
            raise UnusableError("read other tokens than those that were sent")
        scores = np.array(found[1 : len(prompt)], np.float32)  # A null becomes NaN.
        if missing := int(np.isnan(scores).sum()):
            raise UnusableError(f"returned null for {missing} of the prompt's {len(scores)} log-probabilities")
        if (scores > ROUNDING).any():
            raise UnusableError(f"returned a score of {scores.max():.3g}, which cannot be a log-probability")
        return np.where(scores <= MINUS_INFINITY, np.float32(-np.inf), scores)

    def top(self, prompt: Sequence[int], start: int, count: int) -> tuple[Array, Array]:
        """The log-probabilities and the ids of the likeliest tokens, each [len(prompt) - start, count]."""
        scores, ids = (np.zeros((len(prompt) - start, count), dtype) for dtype in (np.float32, np.int32))
        if not count:
            return scores, ids
        if len(rows := self.choice(prompt).prompt_logprobs or []) != len(prompt):
            raise UnusableError(f"returned top-k tokens at {len(rows)} positions for {len(prompt)} tokens of prompt")
        for place, (token, row) in enumerate(zip(prompt[start:], rows[start:], strict=True)):
            if not row or token not in row or len(row) < count:
                raise UnusableError(f"did not return its top {count} beside token {start + place} of the prompt")
            values = np.array([entry.logprob for entry in row.values()])
            if not (values <= ROUNDING).all():
                raise UnusableError(f"returned a top-k score of {values.max():.3g}, which cannot be a log-probability")
            best = np.argsort(-values, kind="stable")[:count]
            scores[place], ids[place] = np.maximum(values[best], UNDERFLOW), np.array(list(row))[best]
        return scores, ids


class TokensReply(Completion):
    """From vLLM's route for ids and images. It has what the server made of the prompt beside the choice, not in it."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Scored] | None] | None = None

    def choice(self, prompt: Sequence[int]) -> Choice:
        if self.prompt_token_ids != list(prompt):
            raise UnusableError(
                f"read {len(self.prompt_token_ids)} tokens that are not the {len(prompt)} of a prompt with images; "
                "give the teacher's `processor` the settings of the server's --mm-processor-kwargs"
            )
        pairs = zip(prompt, self.prompt_logprobs or (), strict=False)
        scores = [row[token].logprob if row and token in row else None for token, row in pairs]
        choice = super().choice(prompt)
        logprobs = Logprobs(token_logprobs=scores + [0.0] * len(choice.token_ids or ()))
        return choice.model_copy(update={"logprobs": logprobs, "prompt_logprobs": self.prompt_logprobs})


class Message(BaseModel):
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # SGLang's


class ChatChoice(BaseModel):
    message: Message
    finish_reason: str | None = None

    @property
    def is_finished(self) -> bool:
        """It is not if a limit or a content filter cut it off."""
        return self.finish_reason in ("stop", "tool_calls")


class ChatCompletion(Named):
    choices: Annotated[list[ChatChoice], Field(min_length=1, max_length=1)]

    def choice(self) -> ChatChoice:
        if (reason := self.choices[0].finish_reason) in (None, "abort", "error"):
            raise UnusableError(f"did not finish its answer (its finish_reason is {reason or 'null'})")
        return self.choices[0]
