"""The graded answers that one model has given, so that it is never asked the same question twice."""

import asyncio
import base64
import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from mopd.base.logs import log
from mopd.base.run_folder import readable_lines, to_json
from mopd.evaluation.asking import Ask, stretches
from mopd.rpc.channels import together
from mopd.samples.wire import some_questions
from mopd.tasks import TASKS
from mopd.v1.generation_pb2 import Answer, Questions

ANSWERS = ".answers"  # the folder of their files, in a run or a campaign


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class KnownAnswers:
    def __init__(
        self, run: str, file: Path | None = None, others: Iterable[Path] = (), check: Callable[[], None] = lambda: None
    ) -> None:
        """It reads `file` and the `others`, and adds to `file` whenever `check` does not raise.

        The user's own code may read anything, so an answer that it had a part in counts only for the same `run`.
        """
        self._run, self._file, self._check = run, file, check
        self._answers: dict[str, Answer] = {}
        for path in [*others, file] if file else others:
            with suppress(OSError):  # Another run's folder may not be readable.
                self._read(path)

    def __len__(self) -> int:
        return len(self._answers)

    def around(self, ask: Ask) -> Ask:
        """Passes on only the prompts whose answers are not known."""

        async def ask_the_rest(questions: Questions) -> list[Answer]:
            if not questions.task or questions.candidates:  # Such answers are large, and no evaluation has them.
                return await ask(questions)
            keys, limit = self._keys(questions), questions.max_tokens
            found = {n: answer for n, key in enumerate(keys) if (answer := self._recall(key, limit))}
            if found:
                log.debug("answers_known", count=len(found), of=len(keys))
            parts = stretches(n for n in range(len(keys)) if n not in found)
            for part, answers in zip(
                parts, await together(ask(some_questions(questions, part)) for part in parts), strict=True
            ):
                found |= zip(part, answers, strict=True)
            new = (n for part in parts for n in part if not found[n].failed)
            # An answer that a limit has cut off holds only for that limit.
            if kept := {f"{keys[n]}-{limit}" if found[n].truncated else keys[n]: found[n] for n in new}:
                await asyncio.to_thread(self._check)
                self._keep(kept)
            return [found[n] for n in range(len(keys))]

        return ask_the_rest

    def add(self, other: "KnownAnswers") -> None:
        """Takes the answers of what has turned out to be the same model."""
        self._keep(other._answers)

    def _keys(self, questions: Questions) -> list[str]:
        """Each covers every field of the questions, but the limit and whatever cannot change the answer."""
        is_plain = questions.task in TASKS and not questions.tools_of
        common = some_questions(questions, range(0))
        common.max_tokens, common.seed = 0, 0
        shared = digest(common.SerializeToString(deterministic=True), "" if is_plain else self._run)
        has_seed = bool(questions.temperature) or not is_plain
        return [
            digest(shared, prompt.row, prompt.text, prompt.tokens, questions.seed + n if has_seed else None)
            for n, prompt in enumerate(questions.prompts)
        ]

    def _recall(self, key: str, limit: int) -> Answer | None:
        if (whole := self._answers.get(key)) and len(whole.mask) <= limit:
            return whole
        return self._answers.get(f"{key}-{limit}")

    def _read(self, path: Path) -> None:
        for line in readable_lines(path):
            with suppress(KeyError, ValueError, TypeError, DecodeError):
                self._answers[line["key"]] = Answer.FromString(base64.b64decode(line["answer"], validate=True))

    def _keep(self, answers: dict[str, Answer]) -> None:
        self._answers |= answers
        if not (self._file and answers):
            return
        encoded = {key: base64.b64encode(answer.SerializeToString()).decode() for key, answer in answers.items()}
        with suppress(OSError):  # Whatever is not kept is asked again.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:  # A crash may have left the last line unfinished.
                file.write("\n" + "".join(to_json({"key": key, "answer": text}) for key, text in encoded.items()))
