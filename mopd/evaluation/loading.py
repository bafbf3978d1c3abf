"""Finds the files and the engine for a model that a command runs by itself, with no services."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from mopd import engines
from mopd.base.errors import InputError
from mopd.base.run_folder import find_model, is_checkpoint, read_if_whole, run_of
from mopd.base.terminal import warn
from mopd.config import ModelConfig, SamplingConfig, TeacherConfig, TeacherEngineConfig
from mopd.engines import Served
from mopd.models.lora import ADAPTER_CONFIG, read_adapter_config
from mopd.runs.relocation import find_base
from mopd.runs.stored_models import adapter_processor, described_model, whole_model
from mopd.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class KnownModels:
    """The models that a config names, whose settings also hold when a command is given one of them."""

    student: ModelConfig
    teachers: Mapping[str, TeacherConfig]
    rollout: TeacherEngineConfig

    def served_teacher(self, model: str) -> str:
        """The teacher behind an OpenAI-compatible server that a command's `model` stands for, or "" if there is none.

        Such a teacher is named as `teachers.NAME`, or by its `model` if the config runs no weights of that name.
        """
        served = {name: teacher for name, teacher in self.teachers.items() if teacher.model and not teacher.has_weights}
        if model.startswith("teachers.") and (name := model.removeprefix("teachers.")) in served:
            return name
        if model in (self.student.model, *(teacher.model for teacher in self.teachers.values() if teacher.has_weights)):
            return ""
        names = [name for name, teacher in served.items() if teacher.model == model]
        if len(names) > 1:
            choices = " or ".join(f"teachers.{name}" for name in names)
            raise InputError(f"--model: several servers' teachers have the model {model}; name one, as {choices}")
        return "".join(names)

    def find_source(self, model: str) -> tuple[ModelConfig, str | None]:
        """Returns the base model, and the adapter if `model` is one. Models in the config keep their settings."""
        if name := self.served_teacher(model):
            return self.teachers[name].source, None
        adapter = revision = None
        # A checkpoint keeps its adapter among its other tensors, so it is exported like any checkpoint.
        if (Path(model) / ADAPTER_CONFIG).exists() and not is_checkpoint(Path(model)):
            adapter, trained_on = model, read_adapter_config(model)
            model, revision = find_base(trained_on.base_model_name_or_path, Path(model).parent), trained_on.revision
        named = [self.student, *(teacher.source for teacher in self.teachers.values() if teacher.model)]
        other = ModelConfig(model=model, trust_remote_code=self.student.trust_remote_code)
        found = (adapter and self._owner(adapter)) or next((one for one in named if one.model == model), other)
        own = {"model": model, "revision": revision, "processor": adapter_processor(adapter)}
        return found.model_copy(update={key: value for key, value in own.items() if value}), adapter

    def _owner(self, adapter: str) -> ModelConfig | None:
        """The teacher that has this adapter, or the student if a run of its model made it, from whichever start."""
        for teacher in self.teachers.values():
            if teacher.model and adapter in (teacher.adapter, teacher.model):
                return teacher.source
        trained = read_if_whole(run_of(Path(adapter)).manifest).get("config", {}).get("student", {})
        return self.student if trained.get("model") == self.student.model else None

    @contextmanager
    def serving(
        self, source: ModelConfig, adapter: str | None, sampling: SamplingConfig, in_process: bool, teacher: str
    ) -> Iterator[tuple[TeacherEngineConfig, Served]]:
        """The engine to start, and what it runs. If a server holds the weights, the model's folder may lack them."""
        engine = self._choose_engine(source, adapter, in_process, teacher)
        if source.quantize:
            warn(f"{source.model} is quantised to {source.quantize}, as the config says.")
            engine = engine if engine.capabilities.quantizes else engines.in_process(engine)
        gc.collect()  # A model that answered before may still hold its GPU.
        torch.cuda.empty_cache()
        files: AbstractContextManager[str]
        if engine.capabilities.has_weights:
            files = whole_model(source.model, source.trust_remote_code)
        else:
            files = nullcontext(described_model(find_model(source.model)))
        with files as folder:
            source = source.model_copy(update={"model": folder})
            yield engine, Served(source, Tokenizer(source, sampling), adapters={"model": adapter} if adapter else {})

    def _choose_engine(
        self, source: ModelConfig, adapter: str | None, in_process: bool, teacher: str
    ) -> TeacherEngineConfig:
        """A teacher gets its own engine, and any other model gets rollout's.

        A server answers only for the `teacher` that is named, since its `model` may be another model's.
        """
        if teacher and not (server := self.teachers[teacher].engine).capabilities.has_weights:
            if in_process:
                raise InputError(f"--kl needs the model's weights, and those of teachers.{teacher} are at its server")
            warn(f"teachers.{teacher}: the answers come from the server at {server.capabilities.url}.")
            return server
        key, engine = "rollout", self.rollout
        for name, other in self.teachers.items():
            is_not_student = (other.adapter and adapter) or source.model != self.student.model
            if other.has_weights and other.model == source.model and is_not_student:
                key, engine = f"teachers.{name}", other.engine
        if in_process:  # The student and a teacher are loaded together, so no role's cap on memory fits.
            return engines.in_process(engine).model_copy(update={"memory_share": None})
        return engines.backend_of(engine).for_command(key, source, adapter)
