"""What both engines at an OpenAI-compatible server share: one model there, which must stay the one that answers."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from mopd.base.logs import log
from mopd.config import OpenaiEngineConfig, TimeoutsConfig
from mopd.engines.base import OtherModelError, Served
from mopd.engines.openai.probe import find_model, list_models
from mopd.engines.openai.replies import Card, Named
from mopd.engines.openai.server import OpenaiServer, RefusedError
from mopd.text.spelling import Speller
from mopd.text.tokenizer import Tokenizer

T = TypeVar("T")
R = TypeVar("R", bound=Named)

# Scoring writes one token, and SGLang keeps the last six positions of its context free.
SPARE_POSITIONS = 8
# A reply counts only if the server has listed the model this recently. No server starts again in less time.
LISTING_SECONDS = 5.0


class Attached:
    top_k_limit = 0

    def __init__(self, server: OpenaiServer, tokenizer: Tokenizer, model: Card) -> None:
        self._server, self._tokenizer, self._card = server, tokenizer, model
        self._speller = Speller(tokenizer)
        self.context = min(tokenizer.context, (model.max_model_len or tokenizer.context) - SPARE_POSITIONS)
        self._named: str | None = None
        self._listed_at, self._listing = time.monotonic(), asyncio.Lock()
        self._change, self._changed = "", asyncio.Event()

    @classmethod
    async def create(cls, config: OpenaiEngineConfig, served: Served, timeouts: TimeoutsConfig) -> Self:
        """Raises InputError for a server that fails the probe."""
        server = OpenaiServer(config, timeouts)
        try:
            engine = cls(server, served.tokenizer, await find_model(server, config.served_model, served.source.model))
            await engine._probe()
        except BaseException:
            await server.close()
            raise
        log.info("openai_attached", url=server.url, served_model=engine.served_model, context=engine.context)
        return engine

    @property
    def served_model(self) -> str:
        """The name in the first reply. A server may answer to an alias under the model's own name."""
        return self._named or self._card.id

    @property
    def progress(self) -> int:
        return self._server.replies

    @property
    def busy(self) -> bool:
        return bool(self._server.calls)

    async def run(self) -> None:
        try:
            await self._changed.wait()
            self._stop(self._change)
        finally:
            await self._server.close()

    async def release(self) -> None:
        """Its server is on none of the run's devices."""

    resume = release

    async def load(self, folder: Path, version: int, drain: bool = False) -> None:
        raise ValueError("an OpenAI-compatible server takes no new weights")

    async def _probe(self) -> None:
        raise NotImplementedError

    async def _ask(self, route: str, body: dict[str, Any], kind: type[R], read: Callable[[R], T]) -> T:
        """Returns what `read` makes of the reply, or raises OtherModelError if another model may have written that."""

        def checked(content: bytes) -> T:
            reply = kind.read(content)
            self._named = self._named or reply.model
            if reply.model and reply.model != self._named:
                self._stop(f"answered as {self._named}, and now answers as {self._server.shown(reply.model)}")
            return read(reply)

        try:
            result = await self._server.call(route, {"model": self._card.id, **body}, checked)
        except RefusedError as error:
            if error.status == 404:  # This is vLLM's answer for a model that it lacks.
                await self._check_listing(0)
            raise
        await self._check_listing(LISTING_SECONDS)
        return result

    async def _check_listing(self, age: float) -> None:
        """Replies do not show every change: SGLang repeats the request's name, and new weights may take an old name."""
        async with self._listing:
            if self._change:
                self._stop(self._change)
            if time.monotonic() < self._listed_at + age:
                return
            cards, name, root = await list_models(self._server), self._card.id, self._card.root
            if cards is not None and name not in cards:
                self._stop(f"no longer has {name} (it has: {self._server.shown(', '.join(cards)) or 'none'})")
            if cards and root and (now := cards[name].root) and now != root:
                self._stop(self._server.shown(f"served {name} from {root}, and now serves it from {now}"))
            self._listed_at = time.monotonic()

    def _stop(self, change: str) -> NoReturn:
        self._change = change
        self._changed.set()
        raise OtherModelError(
            f"the server at {self._server.url} {change}; serve the teacher there again, and repeat the command"
        )
