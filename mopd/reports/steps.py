"""An episode's messages, as steps that a person can follow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mopd.data.messages import REASONING


class Step(NamedTuple):
    kind: str  # reply, call, said or error
    title: str
    text: str


def steps(turns: Sequence[Mapping[str, Any]]) -> Iterator[Step]:
    turn = 0
    for message in turns:
        if message["role"] == "assistant":
            turn += 1
            words = "\n\n".join(filter(None, (message.get(key) for key in (*REASONING, "content"))))
            if words or not message.get("tool_calls"):
                yield Step("reply", f"Turn {turn}", words)
            for function in (call["function"] for call in message.get("tool_calls", ())):
                arguments = json.dumps(function["arguments"], ensure_ascii=False)
                yield Step("call", f"Turn {turn} calls {function['name']}", arguments)
        elif message["role"] != "tool":
            yield Step("said", f"Environment ({message['role']})", message["content"])
        elif error := message.get("error"):
            yield Step("error", f"Tool error ({error})", message["content"])
        else:
            yield Step("said", f"Result of {message.get('name', 'a tool')}", message["content"])
