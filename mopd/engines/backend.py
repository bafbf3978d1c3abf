"""All that mopd asks of a kind of engine apart from running it. Each engine's folder has one subclass of `Backend`."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from mopd.config import EngineConfig, ModelConfig, TeacherEngineConfig, TimeoutsConfig, TorchEngineConfig
from mopd.engines.base import Engine, Served
from mopd.engines.torch.engine import TorchEngine
from mopd.models.shape import Shape

Settings = TypeVar("Settings", bound=TeacherEngineConfig)


class Backend(ABC, Generic[Settings]):
    """Only `start` has no default. A check raises InputError, and `key` is the role's, such as `teachers.maths`."""

    def __init__(self, config: Settings) -> None:
        self.config = config

    @abstractmethod
    async def start(self, served: Served, timeouts: TimeoutsConfig) -> Engine: ...

    def load(self, served: Served) -> TorchEngine | None:
        """Starts it on the calling thread, if it is an engine whose model the caller can read."""
        return None

    def is_attached(self, for_pods: bool = False) -> bool:
        """Whether it uses a server that mopd cannot start again. With `for_pods`, whether it would under the chart."""
        return bool(self.config.capabilities.url)

    def changes_base(self, source: ModelConfig, has_adapter: bool) -> bool:
        """Whether a rollout engine that was started on this model can load another with the same tensors."""
        return False

    def precision_for(self, source: ModelConfig) -> str | None:
        """The type in which it would compute with this model, if that may depend on the model."""
        return None

    async def holds(self, engine: Any, source: ModelConfig) -> bool:
        """Whether the server at its `url` has this model's own weights, as far as it can tell."""
        return True

    async def load_model(self, engine: Any, served: Served, source: ModelConfig) -> bool:
        """Has its running rollout engine answer as this model alone, as version 0. Returns False if it cannot.

        The replica then starts a new engine. The model has the tensors of `served`, with which this one was started.
        """
        return False

    def working_bytes(self, shape: Shape, sample_tokens: int, requests: int) -> float:
        """What it needs on each of its GPUs beside the weights. By default, that is one sample's cache.

        `requests` is the most answers that it is asked for at once.
        """
        assert isinstance(self.config, EngineConfig), "an engine that has GPUs has a precision"
        return shape.row_bytes(sample_tokens, self.config.value_bytes) / (self.config.capabilities.gpus or 1)

    def check_machine(self, key: str) -> None:
        """Whether this machine has the devices and programs that it needs."""

    def check_server(self, timeouts: TimeoutsConfig, patience: float) -> None:
        """Whether the server at its `url` answers within `patience` seconds."""

    def check_model(self, source: ModelConfig) -> None:
        """Whether it would run these weights as transformers does."""

    def check_images(self, source: ModelConfig) -> None:
        """Whether it would read a prompt with images as this model's processor does."""

    def check_targets(self, targets: Iterable[str]) -> None:
        """Whether it takes an adapter on the layers of these names."""

    def check_adapter(self, name: str, location: str) -> None:
        """Whether it would apply a teacher's adapter as peft does."""

    def broadcast_obstacle(self) -> str | None:
        """A warning, if it can be known beforehand that this engine cannot join the trainer's GPUs in a group."""
        return None

    def for_command(self, key: str, source: ModelConfig, adapter: str | None) -> TeacherEngineConfig:
        """The engine that answers with this model for a command that starts no services."""
        # Rollout's server holds whichever weights it was given last.
        return in_process(self.config) if self.config.capabilities.url and key == "rollout" else self.config

    def write_pod_files(self, served: Served, timeouts: TimeoutsConfig, folder: Path) -> None:
        """Writes the files from which its server starts, if the chart gives that a container of its own."""


def backend_of(config: TeacherEngineConfig) -> Backend[Any]:
    backend: Backend[Any] = pkgutil.resolve_name(config.backend)(config)
    return backend


def in_process(config: TeacherEngineConfig) -> TorchEngineConfig:
    """The settings of the torch engine that stands in for this one, where a caller needs the model itself."""
    if isinstance(config, TorchEngineConfig):
        return config
    return TorchEngineConfig(dtype=config.dtype) if isinstance(config, EngineConfig) else TorchEngineConfig()


def load_in_process(config: TeacherEngineConfig, served: Served) -> TorchEngine:
    return TorchEngine.create(in_process(config), served)
