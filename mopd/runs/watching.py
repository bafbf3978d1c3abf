"""Notices when a run's models or the user's code change while the run is under way."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from mopd.base.errors import CrashError, InputError, RunError
from mopd.base.run_folder import RunFolder, read_if_whole
from mopd.config import StudentConfig, TeacherConfig
from mopd.config.plan import Model, Plan
from mopd.runs.code import Named, code_changes, describe_user_code, digests_of, local_code
from mopd.runs.decisions import begun_manifest, read_pins
from mopd.runs.provenance import (
    Source,
    describe_folder,
    describe_source,
    has_stamp,
    model_folder,
    sources,
    stamp_files,
)
from mopd.tasks import user_code

POLL_SECONDS = 1.0
# The launcher knows by these words that starting the trainer again cannot help.
CHANGED = "changed during the run"


class ModelWatch:
    """For the trainer's rank 0, once it has written the manifest."""

    def __init__(self, output: Path) -> None:
        models = read_if_whole(RunFolder(output).manifest).get("models", {})
        self._models = {key: model for key, model in models.items() if "sha256" in model}

    def check(self) -> None:
        """Raises RunError if a local model is not the manifest's. It reads only files whose size or times changed."""
        for key, known in self._models.items():
            if not (same := _if_same(key, known)):
                raise RunError(
                    f"{key}: the files in {known['name']} {CHANGED}; put them back and repeat the "
                    "command to resume, or set on_change=restart to start again"
                )
            self._models[key] = same


class TeacherWatch:
    """For a teacher service. Make it before loading the models, and load them as its `teachers` say."""

    def __init__(self, output: Path, teachers: Mapping[str, TeacherConfig]) -> None:
        self._output, self._given = output, {f"teachers.{name}": teacher for name, teacher in teachers.items()}
        pinned = _pinned(self._given, read_pins(output))
        self._commits = _commits(own := list(sources(pinned)))
        self.teachers = dict(zip(teachers, _pinned(pinned, Plan(self._commits)).values(), strict=True))
        self._stamps = {source: _stamps(source) for source in own if Path(source.name).is_dir()}

    async def run(self) -> NoReturn:
        """Raises CrashError once a new start of the service would load something else."""
        while True:
            await asyncio.to_thread(self._check)
            await asyncio.sleep(POLL_SECONDS)

    def _check(self) -> None:
        models = read_pins(self._output).models
        _check_commits(self._given, self._commits, models)
        for source, loaded in self._stamps.items():
            if (now := _stamps(source)) == loaded:
                continue
            # The service reads no file for its digest, so only the manifest can show that just the times changed.
            known = models.get(source.key, {})
            files = known.get("files", {})
            was_recorded = loaded and all(has_stamp(files.get(name, {}), stamp) for name, stamp in loaded.items())
            if not (was_recorded and _if_same(source.key, known)):
                raise CrashError(f"{source.key}: the files in {source.name} have changed since they were loaded")
            self._stamps[source] = now


class ReplicaWatch:
    """For a rollout replica. Make it as the replica starts, before any of the user's code is loaded."""

    def __init__(self, output: Path, student: StudentConfig, code: Named) -> None:
        self._folder, self._given, self._named = RunFolder(output), {"student": student}, code
        self._code = describe_user_code(code)
        self._commits = _commits(sources(_pinned(self._given, read_pins(output))))
        self._started = begun_manifest(output).get("started")

    def check(self) -> None:
        """Call it at each new incarnation. It raises CrashError if a new start would load what the manifest has."""
        named, manifest = self._named, read_if_whole(self._folder.manifest)
        if self._started not in (None, manifest.get("started", self._started)):
            raise CrashError(f"{self._folder.root} holds a newer run than the one that this replica started with")
        _check_commits(self._given, self._commits, manifest.get("models", {}))
        recorded = manifest.get("user_code", {})
        if stale := code_changes(named, self._code, named, recorded):
            if changes := code_changes(named, recorded, named, describe_user_code(named)):
                raise InputError(
                    f"{'; '.join(changes)} than the trainer has; give every service the same files, "
                    "or repeat the command with on_change=continue"
                )
            raise CrashError(f"{'; '.join(stale)} than when this replica started")
        user_code.expect({home: digests_of(key, recorded) for key, (home, _) in local_code(named).items()})


def _if_same(key: str, known: Mapping[str, Any]) -> dict[str, Any] | None:
    """A model's entry with its files' present times, if their content is still that of `known`."""
    with suppress(InputError):
        if (now := describe_folder(key, known["name"], known))["sha256"] == known["sha256"]:
            return now
    return None


def _stamps(source: Source) -> dict[str, dict[str, int]]:
    with suppress(InputError):
        stamps = stamp_files(model_folder(source.key, source.name))
        return {name: stamp for name, stamp in stamps.items() if not name.endswith(".md")}
    return {}


def _commits(among: Iterable[Source]) -> dict[str, Any]:
    """The entries that a manifest would have now for the Hub models among these."""
    found = {}
    for source in (source for source in among if not Path(source.name).is_dir()):
        with suppress(InputError):  # Loading the model reports it.
            found[source.key] = describe_source(source, {})
    return found


def _pinned(models: Mapping[str, Model], plan: Plan) -> dict[str, Model]:
    return {owner: plan.pin_model(owner, section) for owner, section in models.items()}


def _check_commits(given: Mapping[str, Model], loaded: Mapping[str, Any], models: Mapping[str, Any]) -> None:
    """A service may start, and resolve a branch of the Hub, before the trainer has written the manifest."""
    for source in (source for source in sources(_pinned(given, Plan(models))) if source.key in loaded):
        commit = loaded[source.key]["revision"]
        if source.revision and source.revision == models.get(source.key, {}).get("revision") != commit:
            raise CrashError(f"{source.key}: this service loaded commit {commit}, and the run has {source.revision}")
