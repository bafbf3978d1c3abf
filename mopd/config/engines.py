"""The settings of each engine, and what it declares that it can do.

A package adds an engine by registering a class of settings as an entry point of the group `mopd.engines`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from mopd.config.base import MemoryShare, Precision, Section, Text, Variable, has_no_key
from mopd.config.registry import Registry

# SGLang's `--mem-fraction-static` for an engine that sets no `memory_share`.
SGLANG_SHARE = 0.85


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do under its settings. The rest of mopd reads this, and never asks which engine it has."""

    name: str = "this engine"  # as a message calls it
    device: str | None = None  # where it runs the model in the service's own process; None if a server runs it
    url: str | None = None  # of a server that is already running, so that mopd starts none
    has_weights: bool = True  # False if `model` gives only the tokens, and the server has a model of its own

    gpus: int | None = 0  # for each replica; None if its `device` names one of the machine's GPUs
    memory_share: float | None = None  # of each GPU
    fills_share: bool = False  # It takes its whole share for a cache, in processes apart from the service's.
    prefetches: bool = False  # Its weights may be copied to the device while another teacher's are at work there.
    takes_turns: bool = False  # It can release its device's memory, and resume.
    # Settings of these names, which the memory plan may change. They are None if the engine has no such setting.
    cache_tokens: int | None = None
    tensor_parallel: int | None = None

    loads_tensors: bool = False  # `Engine.load` also takes tensors that are in this process.
    joins_broadcast: bool = False  # It can receive new weights in a process group with the trainer.
    reads_hub_layout: bool = True  # False if it takes the names and layouts that transformers has in memory
    applies_any_adapter: bool = False  # also one that is more than plain LoRA, or that trains experts or token rows
    quantizes: bool = False  # It applies a model's `quantize`, exactly as the trainer does.
    reports_routes: bool = False  # A generation can say which experts each token went to.

    scores: bool = True  # False if it only writes answers
    scores_candidates: bool = True  # and not only the tokens of the response
    scores_at_any_temperature: bool = False  # and not only at 1


class TeacherEngineConfig(Section):
    """The settings of any engine. A subclass adds `type: Literal["NAME"]`, and its module does not import torch."""

    # Its subclass of `mopd.engines.Backend`, as MODULE:NAME. It is imported only where the engine is checked or run.
    backend: ClassVar[str]

    @property
    def capabilities(self) -> Capabilities:
        raise NotImplementedError

    @property
    def value_bytes(self) -> int:
        """The size of one weight on a GPU."""
        return 2


class EngineConfig(TeacherEngineConfig):
    """An engine that is given a model's weights, and new ones from a folder. Only such an engine runs the student."""

    dtype: Precision = "auto"
    """The engine's precision. With the torch engine, `auto` is [the fastest safe type](models.md#precision), and
    otherwise `bfloat16`."""
    memory_share: MemoryShare | None = None
    """The fraction of each GPU's memory that the engine may use."""

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


class TorchEngineConfig(EngineConfig):
    backend = "mopd.engines.torch.backend:TorchBackend"

    type: Literal["torch"] = "torch"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if there is one."""
    max_batch_size: PositiveInt = 256
    """The maximum number of responses that are decoded at once."""
    batch_tokens: PositiveInt = 4096
    """The tokens in one forward pass of prefill or scoring. Lower it to save memory. Unless it is set, a few cores
    take fewer."""
    cache_tokens: PositiveInt = 131_072
    """The size of the KV cache, in tokens. Every running request takes as much room as the longest one's prompt plus
    its token limit."""
    kept_tokens: NonNegativeInt = 32_768
    """Further room, in tokens, for the KV caches of episodes [between two
    turns](environments.md#the-cache-between-turns). The memory plan does not count it."""
    prefetch: bool = True
    """Whether teachers that take turns keep room for two models, to copy the next while one scores."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            device=self.device,
            gpus=None if ":" in self.device else int(self.device != "cpu"),
            memory_share=self.memory_share,
            takes_turns=True,
            prefetches=self.prefetch,
            cache_tokens=self.cache_tokens,
            loads_tensors=True,
            reads_hub_layout=False,
            applies_any_adapter=True,
            quantizes=True,
            reports_routes=True,
            scores_at_any_temperature=True,
        )


class SglangEngineConfig(EngineConfig):
    backend = "mopd.engines.sglang.backend:SglangBackend"

    type: Literal["sglang"] = "sglang"
    url: Annotated[str, Field(pattern=r"^https?://[^@]+$")] | None = None
    """The URL of a running SGLang server, to which mopd attaches."""
    command: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """The program and arguments that start SGLang. By default, mopd runs `-m sglang.launch_server` with its own
    Python."""
    tensor_parallel: PositiveInt = 1
    """The number of GPUs over which one SGLang server splits the model."""
    flags: tuple[str | int | float, ...] = ()
    """Extra command-line arguments for the SGLang server, such as `[--context-length, 4096]`."""
    admin_key_env: Text | None = None
    """The environment variable that holds the admin key. By default, a server that mopd starts gets a random key, and
    one at `url` is sent none."""
    api_key_env: Text | None = None
    """The environment variable that holds the API key. By default, no key is sent."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            name="SGLang",
            url=self.url,
            gpus=0 if self.url else self.tensor_parallel,
            tensor_parallel=self.tensor_parallel,
            memory_share=self.memory_share or SGLANG_SHARE,
            fills_share=True,
            takes_turns=True,
            joins_broadcast=True,
            reports_routes=True,
        )


def _is_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be the API's base URL, such as http://HOST:8000/v1")
    return has_no_key(url)


class OpenaiEngineConfig(TeacherEngineConfig):
    backend = "mopd.engines.openai.backend:OpenaiBackend"

    type: Literal["openai"] = "openai"
    url: Annotated[str, AfterValidator(_is_base_url)]
    """The base URL of [an OpenAI-compatible server](teachers.md#a-teacher-at-a-server), such as `http://HOST:8000/v1`.
    Only a teacher can have this engine."""
    served_model: Text | None = None
    """The name under which the server lists the teacher or its adapter. By default, it is the server's only model, or
    else the teacher's `model`."""
    api: Literal["completions", "chat"] = "completions"
    """With `chat`, the teacher [only writes answers](teachers.md#a-server-that-only-chats)."""
    api_key_env: Variable | None = None
    """The environment variable that holds the API key. By default, no key is sent."""
    max_concurrency: PositiveInt = 32
    """The maximum number of requests that each replica of the teacher has at the server at once."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(url=self.url, has_weights=False, scores=self.api != "chat", scores_candidates=False)


def drop_unnamed_key(stored: dict[str, Any]) -> None:
    """Releases that had no `api` stored their default variable for the key, which the user never named."""
    if stored.get("type") == "openai" and "api" not in stored and stored.get("api_key_env") == "OPENAI_API_KEY":
        stored["api_key_env"] = None


def _lack(kind: type[TeacherEngineConfig]) -> str | None:
    is_whole = hasattr(kind, "backend") and kind.capabilities is not TeacherEngineConfig.capabilities
    return None if is_whole else "which should define `backend` and `capabilities`"


BuiltInEngine = TorchEngineConfig | SglangEngineConfig | OpenaiEngineConfig
ENGINE_TYPES = Registry("mopd.engines", TeacherEngineConfig, BuiltInEngine, _lack)


def _validate(section: Any, validate_built_in: ValidatorFunctionWrapHandler, runs_student: bool = False) -> Any:
    section = {"type": "torch", **section} if isinstance(section, dict) else section
    name = section.get("type") if isinstance(section, dict) else getattr(section, "type", None)
    if not isinstance(name, str):
        return validate_built_in(section)
    if runs_student and not issubclass(ENGINE_TYPES.find(name), EngineConfig):
        raise ValueError(f"{name} is for teachers, since such a server cannot load new weights; use torch or sglang")
    return validate_built_in(section) if name in ENGINE_TYPES.built_in else ENGINE_TYPES.validate(name, section)


RolloutEngine = Annotated[
    TorchEngineConfig | SglangEngineConfig,
    Field(discriminator="type"),
    WrapValidator(partial(_validate, runs_student=True)),
    SerializeAsAny(),
]
TeacherEngine = Annotated[BuiltInEngine, Field(discriminator="type"), WrapValidator(_validate), SerializeAsAny()]
