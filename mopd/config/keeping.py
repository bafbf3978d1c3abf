"""If `student.model` comes from an earlier run, adds that run's domains to a config, and its student as their teacher.

Every process does this to the config that it reads, and doing it twice changes nothing. No data is opened here.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mopd.base.errors import InputError, blaming
from mopd.base.locations import is_url, split_task
from mopd.base.run_folder import RunFolder, read_if_whole, run_of
from mopd.config import BUILT_IN_TASKS, DomainConfig, RunConfig, SamplingConfig
from mopd.config.config_file import Tree, path_keys, set_key, validate
from mopd.config.models import EARLIER
from mopd.config.moved import is_recorded_file, relocate

SPLITS = ("train", "eval", "test")
AS_BEGUN = "as_begun"  # a value of `forget`
# These were for the earlier run's teachers and loss.
NOT_KEPT = {"teacher", "hint", "task_reward_weight", "grade_training"}
SHARED_WITH_STUDENT = {"model", "tokenizer", "tokenizer_revision", "trust_remote_code", "quantize", "processor"}


@dataclass(frozen=True)
class Earlier:
    """The run that made a model."""

    root: Path
    manifest: Mapping[str, Any]
    domains: Mapping[str, DomainConfig]  # with their paths as they are now
    sampling: SamplingConfig

    @classmethod
    def of(cls, model: str) -> Self | None:
        manifest: dict[str, Any] = {}
        with suppress(PermissionError):  # Loading the model will say so.
            manifest = read_if_whole((folder := run_of(Path(model))).manifest) if Path(model).is_absolute() else {}
        if not all(isinstance(manifest.get(key), dict) for key in ("config", "data")):
            return None
        origin, stored = f"student.model: set `forget: all`, since {folder.manifest} is not valid", manifest["config"]
        if not isinstance(stored.get("domains"), dict):
            return None
        relocate(tree := {"domains": stored["domains"]}, manifest, folder.root, is_recorded_file)
        domains = {name: validate(DomainConfig, domain, origin) for name, domain in tree["domains"].items()}
        return cls(folder.root, manifest, domains, validate(SamplingConfig, stored.get("sampling", {}), origin))

    @property
    def was_made_here(self) -> bool:
        """A manifest may be a stranger's, who could guess the folder's path, but not its inode."""
        return bool(self.manifest.get("inode") == self.root.stat().st_ino)


def keep_domains(tree: Tree, origin: str) -> None:
    """Changes a tree, whose paths are absolute, in place. It is not validated yet."""
    given, teachers = tree.get("domains"), tree.get("teachers", {})
    if not (isinstance(given, dict) and isinstance(teachers, dict)):
        return
    keeps_none = isinstance(forget := tree.get("forget"), str)
    for name in [name for name in given if keeps_none or (isinstance(forget, list | tuple) and name in forget)]:
        if isinstance(given[name], dict) and given[name].get("kept") is True:
            del given[name]
    if keeps_none or not (earlier := Earlier.of(str(tree["student"]["model"]))):
        return
    own = {name: d for name, d in given.items() if name not in earlier.domains or not _only_adjusts(d)}
    config = _as_written(tree, own, origin)
    if unknown := [name for name in config.forget if name not in earlier.domains]:
        raise InputError(
            f"forget: the run in {earlier.root} has no domain {unknown[0]} (it has: {', '.join(earlier.domains)})"
        )
    names = (name for name in earlier.domains if name not in own and name not in config.forget)
    kept = {n: domain for n in names if not _is_idle(domain := _kept(earlier, n, config) | (given.get(n) or {}))}
    if kept and "forget" not in tree and _began_without_them(RunFolder(config.output)):
        tree["forget"] = AS_BEGUN
        return
    for name in (name for name in kept if not ((given.get(name) or {}).get("kept") or earlier.was_made_here)):
        with blaming(f"domains.{name}"):
            _refuse_acting(name, kept[name], earlier.root)
    if kept and earlier.sampling.overlong == "drop" and not config.is_set("sampling.overlong"):
        set_key(tree, "sampling.overlong", "drop", origin)
    tree["domains"] = given | kept
    if _is_named(tree["domains"]):
        tree["teachers"] = teachers | {EARLIER: _teacher(tree)}
        for name, teacher in config.teaching.routes.items() if config.teaching.distils else ():
            if teacher != name:  # It is no longer the only teacher.
                tree["domains"][name] = own[name] | {"teacher": teacher}


def _is_idle(domain: Mapping[str, Any]) -> bool:
    """Whether a run would neither train on a domain nor evaluate it."""
    is_trained = domain.get("train") and domain.get("samples_per_update")
    return not (is_trained or domain.get("eval") or domain.get("holdout"))


def _only_adjusts(domain: Any) -> bool:
    """A section that gives rows is a new domain of the same name, unless it says `kept`."""
    return domain is None or (isinstance(domain, dict) and bool(domain.get("kept") or not any(map(domain.get, SPLITS))))


def _as_written(tree: Tree, own: Tree, origin: str) -> RunConfig:
    if not own:
        raise InputError(f"{origin}: domains: all are kept from student.model; add one with rows of its own")
    teachers = {name: teacher for name, teacher in tree.get("teachers", {}).items() if name != EARLIER}
    if _is_named(own) or _teacher(tree) is tree.get("teachers", {}).get(EARLIER):
        teachers[EARLIER] = _teacher(tree)
    return validate(RunConfig, tree | {"domains": own, "teachers": teachers}, origin)


def _is_named(domains: Tree) -> bool:
    return any(isinstance(domain, dict) and domain.get("teacher") == EARLIER for domain in domains.values())


def _teacher(tree: Tree) -> Any:
    """An entry of that name in the config has the last word."""
    student = {key: value for key, value in tree["student"].items() if key in SHARED_WITH_STUDENT}
    if not isinstance(listed := tree.get("teachers", {}).get(EARLIER) or {}, dict):
        return listed
    return listed if listed.keys() & {"model", "address"} else student | listed


def _began_without_them(folder: RunFolder) -> bool:
    """Earlier releases kept no domains, and their runs resume as they began."""
    stored = read_if_whole(folder.manifest).get("config") if folder.has_begun() else None
    return isinstance(stored, dict) and stored.get("forget", AS_BEGUN) == AS_BEGUN


def _kept(earlier: Earlier, name: str, config: RunConfig) -> Tree:
    old, needs = earlier.domains[name], config.objective.needs
    domain = old.model_dump(mode="json", exclude_defaults=True, exclude=NOT_KEPT)
    # Even a `holdout` of null is set, since any rows that were held out now would have been trained on.
    domain |= {"kept": True, "holdout": old.holdout, "max_tokens": old.max_tokens or earlier.sampling.max_tokens}
    was_learnt = old.train and (old.samples_per_update or old.kept)
    if not (was_learnt and config.teaching.distils and (old.task or not needs.rewards)):
        return domain | {"samples_per_update": 0}
    most = max((own.samples_per_update for own in config.trained_domains.values()), default=needs.group_size)
    samples = min(old.samples_per_update or most, most)
    domain |= {"teacher": EARLIER, "samples_per_update": math.ceil(samples / needs.group_size) * needs.group_size}
    return domain | ({"task_reward_weight": 0.0} if needs.task_reward_weight and not old.task else {})


def _refuse_acting(name: str, domain: Tree, root: Path) -> None:
    """A run from elsewhere runs no code and contacts no server until the user says so."""
    texts = [owner[key] for _, owner, key in path_keys({"domains": {name: domain}})]
    acts = [text for text in texts if is_url(text) and not split_task(text)] + list(domain.get("tools") or ())
    acts += [task] if (task := domain.get("task")) and task not in BUILT_IN_TASKS else []
    acts += ["the URLs of its images"] * bool(domain.get("fetch_images"))
    if acts:
        raise InputError(
            f"it is kept from the run in {root}, which was copied here or made by an earlier release, and would use "
            f"{acts[0]}; if you trust that, set domains.{name}.kept=true, or else add {name} to `forget`"
        )
