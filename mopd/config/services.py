"""Settings of the services. Few of them change what a run learns."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from mopd.config.base import Gpus, Section, Text
from mopd.config.engines import RolloutEngine, TorchEngineConfig
from mopd.config.weight_routes import WeightRoute, find_route


def _names_a_route(name: str) -> str:
    find_route(name)
    return name


class RolloutConfig(Section):
    replicas: PositiveInt = 1
    """The number of replicas, each with its own copy of the student."""
    gpus: Gpus | None = None
    """The number of GPUs for each replica, or a list of [GPU indexes](gpus.md#placing-the-roles) for all of them. 0
    means the CPU."""
    engine: RolloutEngine = TorchEngineConfig()
    """What generates the responses: `torch` (transformers, in process) or `sglang`."""
    weights: Annotated[str, AfterValidator(_names_a_route)] = "auto"
    """How [new weights](gpus.md#weight-updates) get from the trainer to the replicas: `disk`, `memory`, `delta`,
    `broadcast`, or a route that a package registers."""
    full_weights_every: PositiveInt = 10
    """With `weights: delta`, the full weights are written once in this many versions."""
    schedule: Literal["continuous", "batched"] = "continuous"
    """With `continuous`, a replica loads new weights in the middle of responses. With `batched`, it works on one
    update's prompts at a time, so each response comes from one version."""
    max_leases: PositiveInt = 256
    """The maximum number of prompts that one replica works on at once."""
    address: Text | None = None
    """The `HOST:PORT` of rollout, for [services started by hand](architecture.md#starting-services-by-hand)."""

    @property
    def weight_route(self) -> WeightRoute:
        return find_route(self.weights)

    @property
    def weights_beside_a_gpu_trainer(self) -> str:
        """What `weights` means when the replicas are on the machine of a trainer that uses a GPU."""
        return "memory" if self.weights == "auto" and self.engine.capabilities.loads_tensors else self.weights


class BufferConfig(Section):
    redis_url: Annotated[str, Field(pattern=r"^(redis|rediss|unix)://")] | None = None
    """A Redis server in which the buffer's state survives its restart. By default, the state is in memory."""
    namespace: Text | None = None
    """The prefix of this run's keys in Redis. By default, it is derived from `output`."""
    max_mib: Annotated[float, Field(gt=0, le=2**30)] = 256.0
    """The most MiB of samples that the buffer holds. [Larger samples](architecture.md#where-samples-wait) wait in
    files."""
    lease_seconds: PositiveFloat = 60.0
    """How long a replica may hold a prompt without renewing its lease."""
    address: Text | None = None
    """The `HOST:PORT` of the buffer, for [services started by hand](architecture.md#starting-services-by-hand)."""


class WandbConfig(Section):
    project: Text = "mopd"
    """The Weights & Biases project to log to."""
    entity: Text | None = None
    """The Weights & Biases user or team that owns the project."""
    name: Text | None = None
    """The run's name in Weights & Biases. By default, it is the last two parts of the `output` path."""


class TrackingConfig(Section):
    tensorboard: bool = False
    """Whether to write TensorBoard event files to `tensorboard/` in the run's folder."""
    wandb: WandbConfig | None = None
    """Logs the run to Weights & Biases. Write `{}` for the default settings."""
    keep_rollouts: bool = False
    """Whether to save every training sample to `samples/rollouts-<update>.jsonl` in the run's folder."""


class GradingConfig(Section):
    workers: PositiveInt = 2
    """The maximum number of [worker processes](tasks.md#code-that-is-stuck) that one service starts to grade
    responses."""
    own_functions: Literal["thread", "process"] = "thread"
    """Whether your own reward functions run on threads of one [host process](tasks.md#code-that-is-stuck), or one at a
    time in each worker process."""


class TimeoutsConfig(Section):
    startup: PositiveFloat = 900.0
    """The wait for another service or SGLang to start, and for the first samples and weights if it exceeds `batch`.
    The default is multiplied by the number of teachers that take turns."""
    batch: PositiveFloat = 1800.0
    """The wait for one update's samples, or for a replica to load weights. It must be at least twice
    `buffer.lease_seconds`."""
    teacher: PositiveFloat = 300.0
    """An attempt to score fails if the teacher makes no progress for this long."""
    evaluation: PositiveFloat = 1800.0
    """The wait for one evaluation."""
    engine: PositiveFloat = 600.0
    """The wait for one call to an engine's server, or for one step of a broadcast. Loading weights from disk gets
    `startup` if that is longer."""
    reward: PositiveFloat = 60.0
    """The wait for one call of a reward function or an environment."""
    tool: PositiveFloat = 60.0
    """The wait for one call of a [tool](environments.md#tools)."""
    mirror: PositiveFloat = 3600.0
    """The wait for the last upload to the `mirror`."""
    watchdog: PositiveFloat = 600.0
    """A trainer rank that makes no progress for this long, or a local service that answers no health check, counts as
    hung. Loading, checkpointing and exporting get `startup` on top."""
    reconnect: PositiveFloat = 30.0
    """The wait for the buffer, Redis or an external teacher to come back."""
    shutdown: PositiveInt = 30
    """The trainer's time to write a checkpoint when the run is stopped. Raise it for a large model."""
