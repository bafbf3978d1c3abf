"""Makes the tool calls in a model's reply, and turns each outcome into a message for the model."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from mopd.base.errors import InputError
from mopd.config.episode_rules import EpisodeRules
from mopd.data.messages import Chat, Messages
from mopd.engines.base import Generation
from mopd.servers.tools import load_tools
from mopd.tasks import user_code
from mopd.tasks.worker_process import NotLoadedError
from mopd.text.tokenizer import Tokenizer
from mopd.text.tool_calls import Call, CallReader, call_id

# The kinds of tool error. An invalid call is the model's fault, and never reaches a function.
INVALID = ("malformed", "unknown", "arguments")
ERRORS = (*INVALID, "exception", "timeout")
NAME_CHARACTERS = 64
CUT = " [cut]"


class Toolbox:
    """One domain's tools, for one model. Raises InputError if that model cannot use them."""

    def __init__(self, rules: EpisodeRules, domain: str, tokenizer: Tokenizer) -> None:
        settings = rules.domains[domain]
        self._seconds, self._limit = rules.tool_seconds, settings.max_result_characters
        self._tools = load_tools(domain, settings.tools)
        self._schemas = [tool.schema for tool in self._tools.values()]
        try:
            self._reader = CallReader.for_model(tokenizer, rules.sampling.response_template)
            trial = self._message(0, next(iter(self._tools)), "A result.")
            tokenizer.encode_interlude(tokenizer.end_of_text(), Chat([trial], self._schemas))
        except ValueError as error:
            raise InputError(f"domains.{domain}.tools: {error}") from error

    async def answer(self, reply: Generation, made: int) -> tuple[dict[str, Any], Messages]:
        """Returns the fields of the reply's message that describe its calls, and a tool's message for each call.

        `made` is the number of earlier calls in the episode. The calls of one reply run at the same time.
        Raises NotLoadedError if a tool cannot be loaded or its server fails, since that is not the model's fault.
        """
        words, calls = self._reader.read(reply.tokens, self._schemas)
        if reply.truncated:  # The last call may lack some of its arguments, and the model had more to say.
            calls = [None] * len(calls)
        results = await asyncio.gather(*(self._result(number, call) for number, call in enumerate(calls, made)))
        listed = [
            {"id": call_id(number), "type": "function", "function": asdict(call)}
            for number, call in enumerate(calls, made)
            if call
        ]
        is_whole = calls and all(calls) and self._reader.prints_calls
        return {"content": "", **words, "tool_calls": listed} if is_whole else {}, Chat(results, self._schemas)

    async def _result(self, number: int, call: Call | None) -> dict[str, Any]:
        if call is None:
            return self._message(number, "tool", "the call is malformed.", "malformed")
        name = call.name[:NAME_CHARACTERS]
        if call.name not in self._tools:
            cause = f"there is no tool {name}. The tools are: {', '.join(self._tools)}."
            return self._message(number, name, cause, "unknown")
        try:
            result = await self._tools[call.name].call(call.arguments, self._seconds)
        except NotLoadedError:
            raise
        except user_code.TimedOutError:
            return self._message(number, name, f"{name} gave no answer in {self._seconds:g} s.", "timeout")
        except user_code.TaskError as error:
            return self._message(number, name, f"{name} {error}", "exception")
        if "faults" in result:
            return self._message(number, name, f"wrong arguments for {name}. {result['faults']}.", "arguments")
        return self._message(number, name, result["text"])

    def _message(self, number: int, name: str, text: str, error: str | None = None) -> dict[str, Any]:
        text = cut(f"Error: {text}" if error else text, self._limit)
        content = text.encode(errors="replace").decode()  # A tokenizer refuses half a surrogate pair.
        message = {"role": "tool", "name": name, "tool_call_id": call_id(number), "content": content}
        return message | ({"error": error} if error else {})


def cut(text: str, characters: int) -> str:
    return text[: characters - len(CUT)] + CUT if len(text) > characters else text


def toolbox(rules: EpisodeRules, domain: str, tokenizer: Tokenizer) -> Toolbox | None:
    return Toolbox(rules, domain, tokenizer) if rules.domains[domain].tools else None


def count_calls(results: Messages) -> dict[str, float]:
    """An episode's metrics, from the messages that answered its calls."""
    errors = [result["error"] for result in results if "error" in result]
    by_kind = {f"tool_errors.{kind}": float(errors.count(kind)) for kind in ERRORS}
    return {"tool_calls": float(len(results)), "tool_errors": float(len(errors)), **by_kind}


def has_invalid_call(metrics: Mapping[str, float]) -> bool:
    return any(metrics.get(f"tool_errors.{kind}") for kind in INVALID)
