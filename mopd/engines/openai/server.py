"""Calls to an OpenAI-compatible server: a bounded number at once, each with a deadline, and repeated if that helps."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import aiohttp

from mopd.base.errors import InputError, RunError
from mopd.base.logs import log
from mopd.base.secrecy import redact
from mopd.config import OpenaiEngineConfig, TimeoutsConfig
from mopd.engines.base import UnusableError
from mopd.rpc.retrying import Retries

T = TypeVar("T")

PAUSE = 0.1  # seconds after the first failure
UNUSABLE_REPLIES = 3  # A call fails after this many.
# vLLM's own route, which lies beside the API's base. No other takes both token ids and images.
TOKENS_ROUTE = "/inference/v1/generate"


class RefusedError(InputError, ValueError):
    """The server rejected the request, so repeating it cannot help."""

    status = 0


class _AwayError(RunError):
    """The server could not be reached, or failed."""


class _BusyError(RunError):
    """The server asked for fewer requests."""


class OpenaiServer:
    def __init__(self, config: OpenaiEngineConfig, timeouts: TimeoutsConfig) -> None:
        self.url = config.url.rstrip("/")
        self.calls = self.replies = 0  # the calls that are under way, and the replies that have come
        self._config, self._timeouts = config, timeouts
        self._key = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"engine.api_key_env: ${config.api_key_env} holds a character that no API key has")
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._not_before = 0.0  # A Retry-After holds back every call, and not only the one that received it.
        self._session = aiohttp.ClientSession(
            # vLLM and SGLang close idle connections after 5 s, which a request must not race.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=timeouts.engine, sock_connect=timeouts.reconnect),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, route: str, body: dict[str, Any] | None, read: Callable[[bytes], T]) -> T:
        """Returns what `read` makes of the reply. If `read` raises UnusableError, the request is sent again."""
        since: dict[type, float] = {}  # when each kind of failure first came
        retries, unusable = Retries(pause=PAUSE, longest=64 * PAUSE), 0
        while True:
            try:
                return read(await self._send(route, body))
            except UnusableError as error:
                cause = f"the server at {self.url} {error}"
                if (unusable := unusable + 1) == UNUSABLE_REPLIES:
                    raise UnusableError(f"{cause} (tried {unusable} times)") from None
            except (_AwayError, _BusyError) as error:
                cause, now = f"the server at {self.url} {error}", time.monotonic()
                seconds, setting = self._patience(busy=isinstance(error, _BusyError))
                if max(now, self._not_before) > since.setdefault(type(error), now) + seconds:
                    raise RunError(f"{cause}; mopd waits at most {seconds:g} s ({setting})") from None
            log.warning("openai_retry", attempt=retries.attempt, cause=cause)
            await retries.wait()

    def _patience(self, busy: bool) -> tuple[float, str]:
        """A busy server gets half of a scoring call's time, so that the caller learns why the call failed."""
        if busy:
            return self._timeouts.teacher / 2, "half of timeouts.teacher"
        return self._timeouts.reconnect, "timeouts.reconnect"

    async def _send(self, route: str, body: dict[str, Any] | None) -> bytes:
        async with self._slots:
            while (wait := self._not_before - time.monotonic()) > 0:
                if wait > self._patience(busy=True)[0]:
                    raise _BusyError(f"has asked for no requests for another {wait:.0f} s")
                await asyncio.sleep(wait)
            if self._session.closed:  # A teacher's caller tries again after this error, and not after aiohttp's.
                raise RunError(f"the service has stopped using the server at {self.url}")
            base = self.url.removesuffix("/v1") if route == TOKENS_ROUTE else self.url
            try:
                # A redirect could take the key and the prompts to a host that the config does not name.
                async with self._session.request(
                    "POST" if body else "GET", base + route, json=body, allow_redirects=False
                ) as reply:
                    content = await reply.read()
            except aiohttp.ClientError as error:
                raise _AwayError(f"did not answer {route}: {self.shown(str(error))}") from None
            except TimeoutError:
                raise RunError(
                    f"waited {self._timeouts.engine:g} s (timeouts.engine) for {route} of the server at {self.url}"
                ) from None
            self.replies += 1
            if reply.status != 200:
                raise self._failure(route, reply, content)
            return content

    def _failure(self, route: str, reply: aiohttp.ClientResponse, content: bytes) -> Exception:
        said = f"answered {route} with {reply.status}: {self.shown(content.decode(errors='replace'))}"
        if reply.status in (408, 429) or reply.status >= 500:
            if wait := retry_after(reply.headers.get("Retry-After", "")):
                self._not_before = max(self._not_before, time.monotonic() + wait)
                return _BusyError(f"{said}, and asked for a pause of {wait:.0f} s")
            return _BusyError(said) if reply.status == 429 else _AwayError(said)
        if reply.status in (401, 403):
            name = self._config.api_key_env
            place = f"${name} (engine.api_key_env)" if name else "a variable, and name that in engine.api_key_env"
            said += f". Put its API key in {place}"
        elif reply.status in (404, 405) and route == TOKENS_ROUTE:
            said += ". For images, start vLLM with --enable-scale-out, or give an SGLang server `engine.type: sglang`"
        elif reply.status in (404, 405) or reply.status < 400:
            said += ". engine.url is the API's base, which usually ends in /v1"
        refusal = RefusedError(f"the server at {self.url} {said}")
        refusal.status = reply.status
        return refusal

    def shown(self, text: str) -> str:
        """A server may quote the key that it was sent."""
        return " ".join(redact(text, [self._key] if self._key else []).split())[:300]


def retry_after(header: str) -> float:
    """The seconds that a Retry-After asks for, as a number or as a date. It is 0 for anything else."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
