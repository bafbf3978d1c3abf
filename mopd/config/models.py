"""The student and the teachers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from mopd.config.base import Gpus, Quantization, Section, Text
from mopd.config.engines import TeacherEngine, TorchEngineConfig

EARLIER = "earlier"  # the teacher of the domains that are kept from an earlier run
REFERENCE_SUFFIX = "-reference"
# A model's settings with which the same files give other answers.
CHANGE_ANSWERS = {"quantize", "processor"}
SHARED_WITH_REFERENCE = {"tokenizer", "tokenizer_revision", "trust_remote_code", "engine", "replicas", "attempts"}
SHARED_WITH_REFERENCE |= CHANGE_ANSWERS  # Otherwise even a teacher that equals its reference would be extrapolated.


class ModelConfig(Section):
    model: Text
    """The folder or Hub id of a causal language model, or the folder of a run or a checkpoint."""
    tokenizer: Text | None = None
    """A tokenizer to use in place of the model's own, as when a base model has no chat template."""
    revision: Text | None = None
    """The model's branch, tag or commit on the Hub."""
    tokenizer_revision: Text | None = None
    """The branch, tag or commit of `tokenizer`."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the model."""
    quantize: Quantization | None = None
    """[Quantises](models.md#quantisation) the frozen base of `lora`."""
    processor: dict[str, Any] | None = None
    """Settings of [its processor](models.md#images)."""

    def __hash__(self) -> int:
        return hash((self.model, self.revision))  # pydantic would hash every field, and `processor` is a dict.


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of the LoRA adapter."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is multiplied by `alpha` / `rank`."""
    targets: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """The names of the layers that get an adapter. By default, these are [the decoder's linear
    layers](gpus.md#lora)."""


def _auto_or_a_number(scale: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(scale)
    except ValidationError:
        raise ValueError("should be a number above 0, or auto") from None


class MergeConfig(Section):
    scale: Annotated[PositiveFloat | Literal["auto"], WrapValidator(_auto_or_a_number)] = "auto"
    """The factor on the sum of the teachers' differences from `student.model`. `auto` chooses it on the `eval` rows."""
    teachers: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """The teachers to merge. By default, all are merged."""


class StudentConfig(ModelConfig):
    merge: MergeConfig | None = None
    """Starts the student from [a merge of the teachers' weights](strategy.md#starting-from-a-merge). Write `{}` for the
    default settings."""
    lora: LoraConfig | None = None
    """Trains a LoRA adapter on the frozen model. Write `{}` for the default settings."""

    @model_validator(mode="after")
    def _quantizes_only_a_frozen_base(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("quantised weights cannot be trained; add `lora: {}`, or remove `quantize`")
        return self


class ExtrapolateConfig(Section):
    reference: Text
    """The model that the teacher was trained from, or the name of its entry in `teachers`."""
    factor: PositiveFloat = 1.25
    """How far the target lies along the way from the reference to the teacher. 1 is the teacher itself."""


class TeacherConfig(Section):
    model: Text | None = None
    """The folder or Hub id of a model or a LoRA adapter, or the folder of a run or a checkpoint."""
    tokenizer: Text | None = None
    """A tokenizer to use in place of the teacher's own."""
    revision: Text | None = None
    """The model's branch, tag or commit on the Hub."""
    tokenizer_revision: Text | None = None
    """The branch, tag or commit of `tokenizer`."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the teacher's model."""
    quantize: Quantization | None = None
    """[Quantises](models.md#quantisation) the teacher."""
    processor: dict[str, Any] | None = None
    """As `student.processor`."""
    adapter: Text | None = None
    """The folder or Hub id of a [LoRA adapter](models.md#adapters-as-teachers) to apply to `model`."""
    adapter_revision: Text | None = None
    """The branch, tag or commit of `adapter`."""
    chat_template: Literal["student", "own"] | None = None
    """[Whose chat template](objectives.md#what-the-teacher-reads) formats the teacher's prompt: `student` or `own`. The
    default is `own`, except for the reference model of a KL penalty."""
    vocabulary: Literal["student", "own"] = "student"
    """Set it to `own` for [a teacher with another tokenizer](teachers.md#another-tokenizer)."""
    extrapolate: ExtrapolateConfig | None = None
    """Distils [a target beyond the teacher](objectives.md#extrapolation)."""
    address: Text | None = None
    """The `HOST:PORT` of a mopd teacher service that is already running. You can then leave out `model`."""
    engine: TeacherEngine = TorchEngineConfig()
    """What runs the teacher: `torch` (transformers, in process), `sglang`, or `openai` for [a running
    server](teachers.md#a-teacher-at-a-server)."""
    replicas: PositiveInt = 1
    """The number of copies over which scoring calls are balanced."""
    gpus: Gpus | None = None
    """The number of GPUs for each replica, or a list of [GPU indexes](gpus.md#placing-the-roles) for all of them. 0
    means the CPU."""
    attempts: PositiveInt = 3
    """How many times a scoring call is tried if the teacher takes it and then dies, stalls or loses its engine. A call
    that [reaches no teacher](reliability.md#calls-that-fail) does not count."""

    _adapter_was_model: bool = False

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.model or self.address):
            raise ValueError("give the teacher a `model` or an `address`")
        if self.adapter and not self.has_weights:
            raise ValueError("an openai engine loads no `adapter`; name the server's own in engine.served_model")
        if self.quantize and not self.model:
            raise ValueError("`quantize` needs a `model`; set it in the config of the service at `address`")
        if self.quantize and not (engine := self.engine.capabilities).quantizes:
            raise ValueError(
                f"{engine.name} cannot apply `quantize`; use the torch engine, "
                "or remove it and serve a model whose files are quantised"
            )
        return self

    def on_base(self, model: str, revision: str | None, tokenizer: str | None) -> Self:
        """For a teacher whose `model` has turned out to be an adapter of this base."""
        changes = {"model": model, "revision": revision, "tokenizer": self.tokenizer or tokenizer}
        teacher = self.model_copy(update=changes | {"adapter": self.model if self.has_weights else None})
        teacher._adapter_was_model = True
        return teacher

    @property
    def shares_base(self) -> bool:
        """Processes are planned from the config alone, so only an adapter that it names as one can share its base."""
        return bool(self.adapter) and not self._adapter_was_model

    @property
    def has_weights(self) -> bool:
        """Whether `model` stands for the teacher's weights. For an OpenAI-compatible server, it gives only tokens."""
        return self.engine.capabilities.has_weights

    @property
    def scores_top_k(self) -> bool:
        """Whether it can score tokens that the student did not sample."""
        return self.vocabulary == "student" and self.engine.capabilities.scores_candidates

    @property
    def source(self) -> ModelConfig:
        assert self.model, "a teacher that is only an address has no files"
        return ModelConfig(**self.model_dump(include=set(ModelConfig.model_fields)))


def reference_name(name: str, teachers: Mapping[str, TeacherConfig]) -> str | None:
    """The entry of `teachers` that serves the model which this teacher is extrapolated from, if it is."""
    settings = teachers[name].extrapolate
    if not settings or settings.factor == 1:
        return None
    return settings.reference if settings.reference in teachers else f"{name}{REFERENCE_SUFFIX}"


def with_references(teachers: dict[str, TeacherConfig]) -> dict[str, TeacherConfig]:
    """Adds an entry for each reference that is given as a model, so that it is checked and served as a teacher is.

    The chart's _config.tpl adds the same entries, since it must plan their pods.
    """
    found = dict(teachers)
    for name, teacher in teachers.items():
        if not (teacher.extrapolate and (entry := reference_name(name, teachers))):
            continue
        if entry == name:
            raise ValueError(f"{name}.extrapolate.reference names {name} itself; name the model it was trained from")
        model = teacher.extrapolate.reference
        given = teachers[entry].model_dump(exclude_unset=True) if entry in teachers else {}
        if entry != model and given.get("model", model) != model:
            raise ValueError(f"{entry} is the entry for {name}'s reference, and has another model; rename or remove it")
        if entry != model:
            keys = SHARED_WITH_REFERENCE if teacher.has_weights else SHARED_WITH_REFERENCE - {"engine"}
            shared = teacher.model_dump(exclude_unset=True, include=keys, exclude={"engine": {"url"}})
            found[entry] = TeacherConfig(**(given if "model" in given else shared | given | {"model": model}))
    return found
