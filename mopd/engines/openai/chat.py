"""The engine for a server that only chats. It writes answers, and the tokenizer only counts and carries their text."""

import unicodedata
from typing import Any

import numpy as np

from mopd.base.errors import InputError
from mopd.data.images import IMAGES, Image, parts_of
from mopd.data.messages import GIVEN, REASONING, Chat, Messages, read_messages
from mopd.data.row import as_messages
from mopd.engines.base import Generation, Query, Request, Scores, UnusableError, check_request
from mopd.engines.images import data_url
from mopd.engines.openai.attached import Attached
from mopd.engines.openai.replies import ChatChoice, ChatCompletion
from mopd.engines.openai.server import RefusedError
from mopd.tasks.answers import END_THINK
from mopd.text.chat_template import with_text_arguments

NO_SCORES = "a server with `api: chat` only writes answers, and gives no scores"
# Enough for the probe, since a reply that is cut off shows as much as a whole one.
PROBE_TOKENS = 16
OUR_FIELDS = (GIVEN, IMAGES, "weight", "error")  # of a message


class ChatEngine(Attached):
    async def generate(self, request: Request) -> Generation:
        """Its log-probabilities are NaN."""
        check_request(request, self._tokenizer, self.context)
        if request.candidates:
            raise ValueError(NO_SCORES)
        opening = as_messages(request.opening or [])
        chat = Chat.like(opening, [*opening, *request.turns])
        if not chat or chat.untemplated or chat[-1]["role"] == "assistant":
            raise ValueError("a server with `api: chat` answers a user's message, and cannot continue a text")
        options = {
            "max_tokens": min(request.max_tokens, self.context - len(request.prompt)),
            "temperature": request.temperature,
            "top_p": request.top_p,
        }
        # OpenAI's own API refuses a key that it does not know, so these are sent only if they are set.
        extras = {"tools": chat.tools, "top_k": request.top_k, "chat_template_kwargs": self._tokenizer.template_args}
        extras |= {"mm_processor_kwargs": self._tokenizer.processor.settings} if request.prompt.images else {}
        choice = await self._chat(chat, options | {key: value for key, value in extras.items() if value})
        tokens, truncated = self._written(request, chat, choice)
        unknown, versions = np.full(len(tokens), np.nan, np.float32), np.zeros(len(tokens), np.int32)
        return Generation(np.array(tokens, np.int32), unknown, versions, None, None, truncated)

    async def score(self, query: Query) -> Scores:
        raise ValueError(NO_SCORES)

    async def _probe(self) -> None:
        try:
            await self._chat(as_messages("Hello."), {"max_tokens": PROBE_TOKENS})
        except (RefusedError, UnusableError) as error:
            raise InputError(str(error)) from error

    async def _chat(self, messages: Messages, options: dict[str, Any]) -> ChatChoice:
        body = {"messages": [await self._for_server(message) for message in messages], **options}
        return await self._ask("/chat/completions", body, ChatCompletion, ChatCompletion.choice)

    async def _for_server(self, message: dict[str, Any]) -> dict[str, Any]:
        sent = with_text_arguments({key: value for key, value in message.items() if key not in OUR_FIELDS})
        return sent | {"content": [await self._part(p) for p in parts_of(message)]} if message.get(IMAGES) else sent

    async def _part(self, part: str | Image) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": await data_url(part, self._tokenizer)}}

    def _written(self, request: Request, chat: Chat, choice: ChatChoice) -> tuple[list[int], bool]:
        """The reply's tokens, and whether it was cut off.

        Stop strings are applied here, since a server would leave the string out of the text and not say which it was.
        """
        message, text = choice.message, choice.message.content or ""
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        text, truncated = text[: min(ends, default=None)], not (ends or choice.is_finished)
        has_place = any(word in self._tokenizer.chat_template for word in (END_THINK, *REASONING))
        thought = (message.reasoning or message.reasoning_content or "").strip() if has_place else ""
        # A server may withhold its reasoning. The answer must still close any that the template has opened.
        is_open = self._tokenizer.opens_reasoning(request.prompt.ids) and END_THINK not in text
        if not truncated and (message.tool_calls or thought or is_open):
            reply = {"content": text.lstrip(), "tool_calls": message.tool_calls, "reasoning_content": thought}
            return self._as_templated(chat, reply), False
        tokens = self._speller.encode(text.encode())
        if _letters(self._tokenizer.decode(tokens, with_stop=True)) != _letters(text):
            raise ValueError(
                f"{self._tokenizer.name} cannot spell the server's answer {self._server.shown(text)[:80]!r}; "
                "give the teacher a `tokenizer` that can"
            )
        return tokens if truncated and tokens else [*tokens, self._speller.end_of_turn], truncated

    def _as_templated(self, chat: Chat, reply: dict[str, Any]) -> list[int]:
        """A server takes the reasoning and the tool calls out of what the model wrote. The template puts them back."""
        replies = read_messages("the server's reply", [{"role": "assistant", **reply}])
        ids, mask = self._tokenizer.encode_conversation(Chat.like(chat, [*chat, *replies]))
        return list(ids[np.flatnonzero(~mask)[-1] + 1 :].tolist())


def _letters(text: str) -> str:
    """A tokenizer may normalise characters and spaces, which does not change an answer."""
    return "".join(unicodedata.normalize("NFKC", text).split())
