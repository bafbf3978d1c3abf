"""Names each model of a run that does not change by all that bears on its answers, and finds those that are known."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mopd.base.run_folder import RunFolder, find_model, read_if_whole
from mopd.config import ModelConfig, SamplingConfig
from mopd.config.engines import TeacherEngineConfig
from mopd.config.models import CHANGE_ANSWERS
from mopd.config.resolved import ResolvedConfig
from mopd.evaluation.asking import Ask, Evaluation, evaluate
from mopd.evaluation.held_out import HeldOut
from mopd.evaluation.known_answers import ANSWERS, KnownAnswers, digest
from mopd.models.fast_paths import SWITCHED_OFF
from mopd.models.precision import cpu_dtype, cpu_multiplies_bf16
from mopd.rpc.channels import together
from mopd.rpc.clients.teacher import TeacherClient
from mopd.runs.provenance import KNOWN_FILES, joint_digest
from mopd.runs.watching import ModelWatch

# These apply only to training, or are part of each question.
NOT_OF_AN_ANSWER = {"max_tokens", "temperature", "top_p", "truncated", "overlong"}


def answers_folder(output: Path) -> Path:
    """The runs of a campaign, which are two levels below its folder, share one."""
    return shared if (shared := output.parent.parent / ANSWERS).is_dir() else output / ANSWERS


class FrozenModels:
    """Make it once the trainer has written the manifest. It also reads the answers of the runs that made its models."""

    def __init__(self, config: ResolvedConfig) -> None:
        self._config, self._folder = config, RunFolder(config.output)
        manifest = read_if_whole(self._folder.manifest)
        self._models: Mapping[str, Any] = manifest.get("models", {})
        self._scale: float | None = manifest.get("merge", {}).get("scale")
        machine = {key: (manifest.get("hardware") or {}).get(key) for key in ("cpu", "gpus", "cuda")}
        machine |= {"bf16": cpu_multiplies_bf16(), "general_paths": os.environ.get(SWITCHED_OFF)}
        self._software = digest(machine, *map(manifest.get, ("source", "python", "packages")))
        self._run = digest(config.output, *map(manifest.get, ("started", "scoring", "user_code", "served_models")))
        folders = (Path(find_model(model["name"])) for model in self._models.values() if "sha256" in model)
        self._earlier = sorted({answers_folder(folder.parent) for folder in folders if folder.name == "model"})
        self._check = ModelWatch(config.output).check

    def base(self) -> KnownAnswers:
        return self._on_rollout(self._files("student"))

    def merge(self, scale: float) -> KnownAnswers:
        teachers = [self._files(f"teachers.{name}") for name in self._config.merged_teachers]
        bases = [self._run] * self._config.keeps  # The manifest has no digest of the teachers' bases.
        return self._on_rollout([self._files("student"), teachers, float(scale), *bases])

    def start(self) -> KnownAnswers:
        """Of version 0."""
        return self.merge(self._scale) if self._scale else self.base()

    def trained(self) -> KnownAnswers:
        """For a version that has no files yet."""
        return KnownAnswers(self._run)

    def keep_export(self, answers: KnownAnswers) -> None:
        """Keeps the last version's answers for any run that starts from the export, or has it as a teacher."""
        files = read_if_whole(self._folder.manifest).get("export", {}).get("model")
        if files and answers and self._answers_as_exported():
            sha256 = joint_digest({name: {"sha256": files[name]} for name in sorted(files) if name[0] != "."})
            self._on_rollout({"model": sha256}).add(answers)

    async def score_teachers(
        self, clients: Mapping[str, TeacherClient], sets: Mapping[str, HeldOut]
    ) -> dict[str, Evaluation]:
        """By domain, as `clients` is, its teacher's answers. A domain with no task is left out."""

        async def score(client: TeacherClient, part: HeldOut) -> Evaluation:
            return await evaluate(await self._teacher(client), part.asking, part.for_teacher().rows)

        names = [name for name in clients if sets[name].asking.task]
        return dict(zip(names, await together(score(clients[name], sets[name]) for name in names), strict=True))

    async def keeps(self, client: TeacherClient) -> bool:
        """A service that was started for another run may have other files and settings than this config names."""
        return bool(self._models) and (await client.description()).output == str(self._config.output)

    async def _teacher(self, client: TeacherClient) -> Ask:
        if not await self.keeps(client):
            return client.solve
        teacher = self._config.teachers[client.name]
        # The service knows nothing of what mopd has chosen, and keeps its model's own stop tokens.
        sampling = self._config.given.sampling.model_copy(update={"stop_token_ids": ()})
        files = self._files(f"teachers.{client.name}")
        return self._known(files, teacher.engine, teacher.gpus == 0, sampling).around(client.solve)

    def _files(self, owner: str) -> dict[str, Any]:
        """A model's settings and its files' content. If they depend on others with no digest, it is this run's."""
        models = {kind: model for kind in KNOWN_FILES if (model := self._models.get(f"{owner}.{kind}"))}
        found = {kind: model.get("sha256") or [model["name"], model["revision"]] for kind, model in models.items()}
        found |= self._config.models[owner].model_dump(include=CHANGE_ANSWERS, exclude_none=True)
        is_adapter = KNOWN_FILES["adapter"] in models.get("model", {}).get("files", ())
        if "model" not in models or is_adapter or self._config.models[owner].trust_remote_code:
            return found | {"run": [self._run, owner]}
        return found

    def _answers_as_exported(self) -> bool:
        """Whether the export, once it is loaded, has the arithmetic and the stop tokens that the last version had."""
        config, student = self._config, self._config.student
        if config.training.export_dtype != "float32" or student.lora or config.sampling.stop_token_ids:
            return False
        # On a CPU, `auto` picks a type by the weights that an engine loads from files.
        loaded = (student, ModelConfig(model=str(self._folder.model)))
        return not student.trust_remote_code and (
            config.rollout.engine.dtype != "auto" or not (student.merge or len(set(map(cpu_dtype, loaded))) > 1)
        )

    def _on_rollout(self, files: Any) -> KnownAnswers:
        rollout = self._config.rollout
        return self._known(files, rollout.engine, rollout.gpus == 0, self._config.sampling)

    def _known(self, files: Any, engine: TeacherEngineConfig, on_cpu: bool, sampling: SamplingConfig) -> KnownAnswers:
        if not self._models:
            return self.trained()
        settings = sampling.model_dump(exclude=NOT_OF_AN_ANSWER) | {"merge_stops": bool(sampling.merge_stops)}
        # A server may have packages of its own, as in another environment or image, and the manifest has only mopd's.
        server = None if engine.capabilities.device else self._run
        parts = files, engine.model_dump(exclude={"memory_share", "prefetch"}), on_cpu, server, settings, self._software
        name = f"{digest(*parts)}.jsonl"
        others = (folder / name for folder in self._earlier)
        return KnownAnswers(self._run, answers_folder(self._folder.root) / name, others, self._check)
