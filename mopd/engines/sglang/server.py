"""An SGLang server over HTTP: one at a given URL, or one that this process starts and supervises."""

import asyncio
import json
import math
import os
import secrets
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from operator import methodcaller
from typing import Any

import aiohttp
from pydantic_core import to_json

from mopd.base.errors import CrashError, InputError, RunError
from mopd.base.logs import log
from mopd.base.secrecy import redact
from mopd.base.system import free_ports, kill_family
from mopd.config import SglangEngineConfig, TimeoutsConfig
from mopd.engines.base import Served
from mopd.engines.sglang import images, replies, routes
from mopd.engines.sglang.liveness import Allowance, find_hang
from mopd.hub import fetch_files
from mopd.models import lora
from mopd.rpc.channels import together
from mopd.rpc.retrying import Retries

# The chart sets this where the server at `url` is the other container of the service's own pod. It also sets it
# for the trainer, which is not given rollout's `url`, and must know that no replica can restart its server.
IN_POD_VARIABLE = "MOPD_SGLANG_IN_POD"
LIVENESS_SECONDS = 10
# Without the backup, a server would resume with empty weights. Its graphs are released only if a variable says so.
TURNS_FLAGS = ["--enable-memory-saver", "--enable-weights-cpu-backup"]
TURNS_VARIABLES = {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
MOVES_WEIGHTS = ("/update_weights_from_disk", RELEASE, RESUME)


class RefusedError(ValueError):
    """The server rejected the request as invalid."""


def step_allowance(served: Served, timeouts: TimeoutsConfig) -> Allowance:
    """The time for one forward pass. A teacher's server is restarted before its callers have spent their attempts."""
    setting = "teacher" if served.frozen and timeouts.teacher < timeouts.engine else "engine"
    return Allowance(getattr(timeouts, setting), setting)


def load_allowance(timeouts: TimeoutsConfig) -> Allowance:
    """Reading a whole model from the volume can take as long as it did when the server started."""
    setting = "startup" if timeouts.startup > timeouts.engine else "engine"
    return Allowance(getattr(timeouts, setting), setting)


def port_of(url: str) -> int:
    return int(url.rpartition(":")[2])


def server_arguments(config: SglangEngineConfig, served: Served, url: str, timeouts: TimeoutsConfig) -> list[str]:
    """The arguments of a server that listens at `url`, under `mopd run` and in a pod. They leave out the admin key."""
    source = served.source
    options: dict[str, object] = {
        "model-path": source.model,
        # Given a Hub id, SGLang would fetch the tokenizer at the model's revision. `served` has fetched its files.
        "tokenizer-path": source.tokenizer
        and fetch_files(source.tokenizer, source.tokenizer_revision, "tokenizer_config.json"),
        "revision": source.revision,
        "host": "127.0.0.1",
        "port": port_of(url),
        "tp-size": config.tensor_parallel,
        # By default SGLang runs a float32 model in float16, and takes a share of memory that mopd cannot plan for.
        "dtype": "bfloat16" if config.dtype == "auto" else config.dtype,
        "mem-fraction-static": config.capabilities.memory_share,
        "log-level": "warning",  # At `info` it writes a line for each prefill, which can be one for each sample.
        "log-level-http": "warning",
        "watchdog-timeout": step_allowance(served, timeouts).seconds,  # Its own is 300 s, however long a prefill is.
    }
    flags = [part for name, value in options.items() if value is not None for part in (f"--{name}", value)]
    flags += images.flags(served)
    flags += ["--trust-remote-code"] * source.trust_remote_code
    flags += [routes.FLAG] * served.reports_routes
    flags += TURNS_FLAGS * (served.takes_turns and not config.url)
    ranks = [served.lora.rank] if served.lora else [lora.read_adapter_config(a).r for a in served.adapters.values()]
    if ranks:
        flags += ["--enable-lora", "--max-lora-rank", max(ranks), "--lora-target-modules", "all"]
    return [str(flag) for flag in (*flags, *config.flags)]


def server_environment(timeouts: TimeoutsConfig) -> dict[str, str]:
    """The variables that a server gets unless the user has set them."""
    return {
        "SGLANG_WARMUP_TIMEOUT": str(timeouts.startup),
        # `find_hang` has the deadlines. After this one the server would call itself unhealthy, even in a pause.
        "SGLANG_HEALTH_CHECK_TIMEOUT": str(math.ceil(2 * (timeouts.engine + timeouts.startup))),
    }


class SglangServer:
    def __init__(self, config: SglangEngineConfig, timeouts: TimeoutsConfig) -> None:
        self._config, self._timeouts = config, timeouts
        self.url = (config.url or f"http://127.0.0.1:{next(free_ports())}").rstrip("/")
        self._api_key = os.environ.get(config.api_key_env or "")
        self._admin_key = os.environ.get(config.admin_key_env or "") or (None if config.url else secrets.token_hex())
        # The server closes idle connections after 5 s, which a request must not race.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
        self._output: deque[str] = deque(maxlen=3)
        self._watching: asyncio.Task[None] | None = None
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, served: Served) -> None:
        """Returns once the server is ready."""
        # The key goes in a private file, since anyone can read a command line.
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as keys:
            if not self._config.url:
                json.dump({"admin-api-key": self._admin_key}, keys)
                keys.flush()
                command = self._config.command or (sys.executable, "-m", "sglang.launch_server")
                arguments = server_arguments(self._config, served, self.url, self._timeouts)
                variables = TURNS_VARIABLES if served.takes_turns else {}
                await self._spawn([*command, *arguments, "--config", keys.name], variables)
            deadline = time.monotonic() + self._timeouts.startup
            while not (await self._is_up() and await self._is_warm()):
                if self._watching and self._watching.done():
                    self._watching.result()
                if time.monotonic() > deadline:
                    raise RunError(f"waited {self._timeouts.startup:g} s (timeouts.startup) for SGLang at {self.url}")
                await asyncio.sleep(0.25)

    async def supervise(self, served: Served) -> None:
        """Raises when the service must start again. When cancelled, it stops a server that this process started.

        A service ends with its own server, also in a pod, so that its callers wait and its weights are loaded again.
        It rides out the loss of someone else's server, unless that takes our adapters with it.
        """
        try:
            if self._watching:
                await together([asyncio.shield(self._watching), self._raise_when_hung(served)])
            elif os.environ.get(IN_POD_VARIABLE):
                await self._raise_when_gone("`kubectl describe pod` says why its container `sglang` ended")
            elif served.lora or served.adapters:
                await self._raise_when_gone("its adapters must be loaded again")
            await asyncio.Event().wait()
        finally:
            await self.close()

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        if self._process:
            kill_family(self._process.pid)
        if self._process and self._process.returncode is None:
            with suppress(TimeoutError):  # Until it has gone it holds its GPUs, which the next model may need.
                await asyncio.wait_for(self._process.wait(), self._timeouts.shutdown)
        await self._session.close()

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None, self._api_key or self._admin_key)

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        """For calls that may be repeated: it rides out a short loss of the connection."""
        retries = Retries(self._timeouts.reconnect)
        while True:
            try:
                return await self._call("POST", route, body, self._api_key)
            except ConnectionError as error:
                if not await retries.wait():
                    raise RunError(f"waited {self._timeouts.reconnect:g} s (timeouts.reconnect): {error}") from error

    async def control(self, route: str, **body: Any) -> None:
        try:
            await self._call("POST", route, body, self._admin_key)
        except (RefusedError, ConnectionError) as error:
            raise RunError(str(error)) from error

    async def release(self) -> None:
        """Frees the weights, the cache and the graphs. Someone else's server is on none of the run's GPUs.

        The pause clears out abandoned requests, which would bar the release. It also tells `find_hang` to expect no
        token: a released server that is not paused calls itself ready, and drops the probe's request.
        """
        if self._process:
            await self.control("/pause_generation", mode="retract")
            await self.control(RELEASE)

    async def resume(self, stay_paused: bool) -> None:
        if self._process:
            await self.control(RESUME)
            if not stay_paused:
                await self.control("/continue_generation")

    async def _call(self, method: str, route: str, body: dict[str, Any] | None, key: str | None) -> Any:
        if self._session.closed:  # A teacher's caller tries again after this error, and not after aiohttp's.
            raise CrashError(f"the service has stopped using SGLang at {self.url}")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        # A long sample's candidates are megabytes of JSON, which pydantic writes faster than `json` does.
        data = None if body is None else to_json(body, fallback=methodcaller("tolist"))
        setting = load_allowance(self._timeouts).setting if route in MOVES_WEIGHTS else "engine"
        timeout = aiohttp.ClientTimeout(total=getattr(self._timeouts, setting))
        try:
            async with self._session.request(
                method, self.url + route, data=data, headers=headers, timeout=timeout
            ) as reply:
                status, text = reply.status, await reply.read()
        except TimeoutError as error:
            raise (CrashError if self._process else RunError)(
                f"waited {timeout.total:g} s (timeouts.{setting}) for {route} of SGLang at {self.url}"
            ) from error
        except aiohttp.ClientError as error:
            raise ConnectionError(f"SGLang at {self.url} did not answer {route}: {error}") from error
        if status == 200:
            return await asyncio.to_thread(replies.parse, text)
        said = f"SGLang at {self.url} answered {route} with {status}: {text[:300].decode(errors='replace')}"
        if status in (401, 403):
            raise InputError(
                f"{said}. Put its --admin-api-key in a variable that engine.admin_key_env names, "
                "and any --api-key in one that engine.api_key_env names."
            )
        raise (ConnectionError if status in (429, 502, 503, 504) else RefusedError if status == 400 else RunError)(said)

    async def _raise_when_hung(self, served: Served) -> None:
        allowances = step_allowance(served, self._timeouts), load_allowance(self._timeouts)
        while not (cause := await find_hang(port_of(self.url), self._api_key or "", *allowances)):
            await asyncio.sleep(LIVENESS_SECONDS)
        raise CrashError(cause)

    async def _raise_when_gone(self, sequel: str) -> None:
        while await self._is_up() or await self._is_up():
            await asyncio.sleep(2)
        raise CrashError(f"SGLang at {self.url} went away; {sequel}")

    async def _is_up(self) -> bool:
        # /health would generate a token. /ready is 503 while an earlier replica's pause lasts.
        with suppress(ConnectionError):
            await self.get("/model_info" if self._config.url else "/ready")
            return True
        return False

    async def _is_warm(self) -> bool:
        """A server answers while its first request still compiles kernels, and ends itself if that one is held up."""
        try:
            await self.get("/ping")  # It is 503 until then, and unlike /ready it is 200 during a pause.
        except ConnectionError:
            return False
        except RunError:  # A proxy may not pass this route on.
            pass
        return True

    async def _spawn(self, command: list[str], variables: dict[str, str]) -> None:
        pipe, null = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        environment = {**server_environment(self._timeouts), **variables, **os.environ}
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=null, stdout=pipe, stderr=asyncio.subprocess.STDOUT, limit=2**24, env=environment
            )
        except OSError as error:
            raise InputError(f"engine.command: cannot run {command[0]}: {error.strerror}") from error
        log.info("sglang_started", pid=self._process.pid, url=self.url)
        self._watching = asyncio.create_task(self._watch(self._process))

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        async def forward() -> None:
            assert process.stdout and self._admin_key
            async for data in process.stdout:
                if line := redact(data.decode(errors="replace").rstrip(), [self._admin_key])[:2000]:
                    self._output.append(line[:200])
                    log.info("sglang", line=line)

        forwarding = asyncio.create_task(forward())
        # Not process.wait(), which also waits for the pipe that the server's own children may hold open.
        while process.returncode is None:
            await asyncio.sleep(0.2)
        await asyncio.wait([forwarding], timeout=1)
        raise CrashError(f"SGLang exited with status {process.returncode}: {' | '.join(self._output)}")
