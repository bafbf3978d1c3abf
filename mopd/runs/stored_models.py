"""Lets a run's folder or a checkpoint stand for any model, and an adapter's folder for a teacher's."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mopd.base.errors import InputError, blaming
from mopd.base.readable import check_readable
from mopd.base.run_folder import ADAPTER_PROCESSOR, INDEX, MODEL_FILES, find_model, is_checkpoint, lock, read_document
from mopd.config import ModelConfig, StudentConfig, TeacherConfig
from mopd.config.plan import Plan
from mopd.runs.relocation import find_base


def described_plan(plan: Plan, student: StudentConfig, teachers: Mapping[str, TeacherConfig]) -> Plan:
    return replace(plan, student=described_student(student), teachers=described_teachers(teachers))


def described_student(student: StudentConfig) -> StudentConfig:
    """With a folder that has its config and tokenizer in place of a run or a checkpoint. It may lack the weights."""
    with blaming("student"):
        return student.model_copy(update={"model": described_model(find_model(student.model))})


def described_teachers(teachers: Mapping[str, TeacherConfig]) -> dict[str, TeacherConfig]:
    return _located(teachers, lambda model, _: described_model(model))


def described_model(name: str) -> str:
    """The folder of a checkpoint's config and tokenizer. Any other model keeps its name."""
    return str(Path(name) / MODEL_FILES) if is_checkpoint(Path(name)) else name


@dataclass(frozen=True)
class Loadable:
    """Gives each model a folder that transformers loads. The first process that needs a checkpoint exports it."""

    home: Path  # of the exported checkpoints
    patience: float  # for another process that is exporting one

    def student(self, student: StudentConfig) -> StudentConfig:
        with blaming("student"):
            folder = self._folder(find_model(student.model), student.trust_remote_code)
        return student.model_copy(update={"model": folder})

    def teachers(self, teachers: Mapping[str, TeacherConfig]) -> dict[str, TeacherConfig]:
        """A teacher whose server holds its weights gets only a folder with its config and tokenizer."""
        return _located(
            teachers,
            lambda name, t: self._folder(name, t.trust_remote_code) if t.has_weights else described_model(name),
        )

    def _folder(self, name: str, trust_remote_code: bool) -> str:
        if not is_checkpoint(checkpoint := Path(name)):
            return name
        identity = hashlib.sha256(name.encode())
        for file in (INDEX, "checksum.json"):
            identity.update((checkpoint / file).read_bytes() if (checkpoint / file).exists() else b"")
        folder = self.home / f"checkpoint-{identity.hexdigest()[:12]}"
        with lock(self.home, f".{folder.name}.lock", self.patience):
            if not folder.exists():
                _export(checkpoint, folder, trust_remote_code)
        return str(folder)


@contextmanager
def whole_model(name: str, trust_remote_code: bool = False) -> Iterator[str]:
    """Yields a name that transformers can load. A checkpoint is exported to a temporary folder for the block."""
    if not is_checkpoint(found := Path(find_model(name))):
        yield find_model(name)
        return
    with tempfile.TemporaryDirectory(prefix="mopd-") as scratch:
        _export(found, folder := Path(scratch, "model"), trust_remote_code)
        yield str(folder)


def _export(checkpoint: Path, folder: Path, trust_remote_code: bool) -> None:
    from mopd.runs.export import export

    export(checkpoint, folder, folder / "adapter", "float32", trust_remote_code)


def source_and_adapter(teacher: TeacherConfig) -> tuple[ModelConfig, str | None]:
    """What a command loads to run this teacher by itself."""
    from mopd.models.lora import fetch_adapter  # Imported late, so that the launcher does not load torch.

    teacher = _with_its_processor(_on_its_base(teacher))
    return teacher.source, fetch_adapter(teacher)


def adapter_processor(adapter: str | None) -> dict[str, Any] | None:
    """The `processor` settings that an adapter in a folder was trained with. Its base's files do not have them."""
    is_stored = adapter and os.path.isfile(Path(adapter, ADAPTER_PROCESSOR))  # noqa: PTH113 - it never raises
    return dict(read_document(Path(adapter, ADAPTER_PROCESSOR))["processor"]) if adapter and is_stored else None


def _with_its_processor(teacher: TeacherConfig) -> TeacherConfig:
    if teacher.processor is not None or not (settings := adapter_processor(teacher.adapter)):
        return teacher
    if teacher.shares_base:  # Which teachers share a process, and so a processor, is planned from the config alone.
        raise InputError(f"its adapter was trained with `processor: {json.dumps(settings)}`; give the teacher that key")
    return teacher.model_copy(update={"processor": settings})


def _on_its_base(teacher: TeacherConfig) -> TeacherConfig:
    """If the teacher's `model` is an adapter's folder, makes that its `adapter`, on the base that it names."""
    check_readable(folder := Path(str(teacher.model)), with_files=False)
    is_whole = is_checkpoint(folder) or any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if is_whole or not (file := folder / "adapter_config.json").exists():
        return teacher
    if teacher.adapter:
        raise InputError(f"its `model`, {folder}, is an adapter too; name the whole model that `adapter` applies to")
    try:
        base = (settings := dict(json.loads(file.read_bytes()))).get("base_model_name_or_path")
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    if not (base and isinstance(base, str)):
        raise InputError(f"{file} names no base model; give the base as `model`, and this folder as `adapter`")
    own_tokenizer = str(folder) if (folder / "tokenizer_config.json").exists() else None
    return teacher.on_base(find_base(base, folder.parent), settings.get("revision"), own_tokenizer)


def _located(
    teachers: Mapping[str, TeacherConfig], locate: Callable[[str, TeacherConfig], str]
) -> dict[str, TeacherConfig]:
    found = dict(teachers)
    for name in (name for name in teachers if teachers[name].model):
        with blaming(f"teachers.{name}"):
            teacher = _with_its_processor(_on_its_base(teachers[name]))
            found[name] = teacher.model_copy(update={"model": locate(find_model(str(teacher.model)), teacher)})
    return found
