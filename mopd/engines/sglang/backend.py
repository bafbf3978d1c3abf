import asyncio
import json
import os
import shutil
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import torch

from mopd.base.errors import InputError
from mopd.base.terminal import warn
from mopd.config import ModelConfig, SglangEngineConfig, TeacherEngineConfig, TimeoutsConfig
from mopd.engines.backend import Backend, in_process
from mopd.engines.base import Served
from mopd.engines.sglang import images, liveness, nccl, pod_start
from mopd.engines.sglang.engine import SglangEngine
from mopd.engines.sglang.server import (
    IN_POD_VARIABLE,
    RefusedError,
    SglangServer,
    load_allowance,
    port_of,
    server_arguments,
    server_environment,
    step_allowance,
)
from mopd.hub import find_file, quantization, skeleton
from mopd.models import lora
from mopd.models.architecture import Architecture
from mopd.models.stored.weight_files import falsely_tied
from mopd.rpc.retrying import Retries


class SglangBackend(Backend[SglangEngineConfig]):
    async def start(self, served: Served, timeouts: TimeoutsConfig) -> SglangEngine:
        return await SglangEngine.create(self.config, served, timeouts)

    def is_attached(self, for_pods: bool = False) -> bool:
        return bool(self.config.url or for_pods or os.environ.get(IN_POD_VARIABLE))

    def changes_base(self, source: ModelConfig, has_adapter: bool) -> bool:
        """With LoRA on, SGLang renames the experts' tensors and the scales, and then loads none of them in silence."""
        if not has_adapter:
            return True
        module = skeleton(source, torch.float32)
        return not (quantization(module.config) or any(layer.experts for layer in Architecture(module).layers))

    async def holds(self, engine: SglangEngine, source: ModelConfig) -> bool:
        """mopd numbers all weights that it sends, and a broadcast changes only that number."""
        info = await engine.server.get("/model_info")
        is_changed = str(info["weight_version"]).isdecimal()
        is_named = Path(info["model_path"]).resolve() == Path(source.model).resolve()
        return is_named and not is_changed and await asyncio.to_thread(_reads_revision, engine.revision, source)

    async def load_model(self, engine: SglangEngine, served: Served, source: ModelConfig) -> bool:
        can_load = await asyncio.to_thread(self.changes_base, source, bool(served.lora))
        if can_load and await asyncio.to_thread(_reads_revision, engine.revision, source):
            await engine.load_base(source.model)
        elif not await self.holds(engine, source):
            if not self.config.url:
                return False
            revision = f" --revision {source.revision}" if source.revision else ""
            raise InputError(
                f"rollout.engine.url: SGLang at {engine.server.url} may hold other weights than this run's base, and "
                f"cannot change to it; start it again with `--model-path {source.model}{revision}`"
            )
        await engine.drop_adapter()
        return True

    def check_machine(self, key: str) -> None:
        if not (self.config.url or self._can_start()):
            raise InputError(
                f"{key}.engine.command: give the command that starts SGLang from its own environment, or a `url`"
            )

    def check_server(self, timeouts: TimeoutsConfig, patience: float) -> None:
        asyncio.run(self._ask_server(timeouts, patience))

    def check_model(self, source: ModelConfig) -> None:
        """Refuses a model whose config says that its head is tied, but whose files hold another head."""
        if name := falsely_tied(source):
            raise InputError(
                f"{source.model} has a {name} of its own, which SGLang would ignore; "
                "set `tie_word_embeddings` to false in its config.json"
            )

    def check_images(self, source: ModelConfig) -> None:
        images.check_model(source)

    def check_targets(self, targets: Iterable[str]) -> None:
        if refused := sorted(lora.NOT_IN_SGLANG & {target.rpartition(".")[2] for target in targets}):
            raise InputError(
                f"SGLang takes no adapter on {', '.join(refused)}; leave them out, or use the torch engine"
            )

    def check_adapter(self, name: str, location: str) -> None:
        settings = lora.read_adapter_config(location)
        scaling = (key for key in ("use_rslora", "rank_pattern", "alpha_pattern") if getattr(settings, key))
        if option := next(scaling, None) or lora.unusual(location):
            raise InputError(
                f"the adapter {name} has {option}, which SGLang would not apply as peft does; use the torch "
                "engine, or make it a whole model with `mopd merge`"
            )

    def broadcast_obstacle(self) -> str | None:
        return nccl.mismatch(self.config)

    def for_command(self, key: str, source: ModelConfig, adapter: str | None) -> TeacherEngineConfig:
        if adapter and (oddity := lora.unusual(adapter)):
            warn(f"SGLang takes no adapter with {oddity}, so the torch engine answers.")
            return in_process(self.config)
        if self.config.url and key != "rollout":  # Rollout's server holds whichever weights it was given last.
            return self.config
        if self._can_start():
            self.check_model(source)
            return self.config.model_copy(update={"url": None})
        warn(
            f"{key}.engine.command: there is no SGLang to start here, so the torch engine answers, "
            "and the model must fit one device."
        )
        return in_process(self.config)

    def write_pod_files(self, served: Served, timeouts: TimeoutsConfig, folder: Path) -> None:
        """SGLang's image has no mopd, so it gets the arguments of `mopd run`, and scripts to start and probe it."""
        assert self.config.url, "the chart sets the URL of the pod's own server"
        settings = {
            "arguments": server_arguments(self.config, served, self.config.url, timeouts),
            "environment": server_environment(timeouts),
            "admin_key_env": self.config.admin_key_env,  # Only the variable's name is written, never the key.
        }
        probe = {
            "port": port_of(self.config.url),
            "api_key_env": self.config.api_key_env,
            "step": step_allowance(served, timeouts),
            "load": load_allowance(timeouts),
        }
        folder.mkdir(exist_ok=True)
        (folder / liveness.SETTINGS).write_text(json.dumps(probe))
        (folder / pod_start.SETTINGS).write_text(json.dumps(settings))
        (folder / "print_nccl.py").write_text(nccl.PRINT_NCCL)
        shutil.copyfile(pod_start.__file__, folder / "start.py")
        shutil.copyfile(liveness.__file__, folder / "liveness.py")

    def _can_start(self) -> bool:
        return bool(shutil.which(self.config.command[0]) if self.config.command else find_spec("sglang"))

    async def _ask_server(self, timeouts: TimeoutsConfig, patience: float) -> None:
        server, retries = SglangServer(self.config, timeouts), Retries(patience)
        try:
            while True:
                try:
                    await asyncio.wait_for(server.get("/model_info"), max(patience, 1))
                    return
                except ConnectionError:
                    if not await retries.wait():
                        raise
        except (ConnectionError, TimeoutError) as error:
            raise InputError(f"{str(error) or f'{server.url} did not answer'}; start it, or correct the URL") from error
        except (RefusedError, ValueError) as error:
            raise InputError(f"{server.url} does not answer as SGLang does: {error}") from error
        finally:
            await server.close()


def _reads_revision(revision: str | None, source: ModelConfig) -> bool:
    """Whether a server with this `--revision` reads the model's own commit. A later load can name no other."""
    if revision == source.revision or Path(source.model).is_dir():
        return True
    ours, theirs = (find_file(source.model, each, "config.json") for each in (source.revision, revision))
    return ours is not None and ours == theirs  # The hub's cache has a folder for each commit.
