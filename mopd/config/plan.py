"""What is fixed about a run before its services start."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mopd.config.division import Division
from mopd.config.domains import DatasetConfig, DomainConfig
from mopd.config.models import ModelConfig, TeacherConfig

# For each key that names a model's files, the key of their revision.
REVISION_KEYS = {"model": "revision", "tokenizer": "tokenizer_revision", "adapter": "adapter_revision"}

Model = TypeVar("Model", bound=ModelConfig | TeacherConfig)


@dataclass(frozen=True)
class Plan:
    """An entry that is left empty changes nothing in the config."""

    # The manifest's entries of these names. For what is on the Hub, they have the commit that the run began with.
    models: Mapping[str, Any] = field(default_factory=dict)
    datasets: Mapping[str, Any] = field(default_factory=dict)
    divisions: Mapping[str, Division] = field(default_factory=dict)  # by domain
    # By a key such as `domains.a.train`, a digest of the images of each `train` or `eval` split that has any.
    images: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    updates: int | None = None  # what `training.epochs` comes to
    # Where the models are loaded from, if the config names a run, a checkpoint, an adapter's folder or a merge.
    student: ModelConfig | None = None
    teachers: Mapping[str, TeacherConfig] = field(default_factory=dict)

    def pin_model(self, owner: str, section: Model) -> Model:
        """`owner` is the section's dotted key."""
        commits = {
            key: commit
            for kind, key in REVISION_KEYS.items()
            if (name := getattr(section, kind, None))
            and (commit := _commit(self.models.get(f"{owner}.{kind}"), name, getattr(section, key)))
        }
        return section.model_copy(update=commits)  # type: ignore[return-value]

    def pin_domains(self, domains: Mapping[str, DomainConfig]) -> dict[str, DomainConfig]:
        return {
            name: domain.model_copy(update=dict(self._pin_splits(name, domain))) for name, domain in domains.items()
        }

    def _pin_splits(self, name: str, domain: DomainConfig) -> Iterator[tuple[str, DatasetConfig]]:
        for split in ("train", "eval", "test"):
            source, known = getattr(domain, split), self.datasets.get(f"domains.{name}.{split}")
            if isinstance(source, DatasetConfig) and (commit := _commit(known, source.dataset, source.revision)):
                yield split, source.model_copy(update={"revision": commit})


def _commit(known: Mapping[str, Any] | None, name: str, revision: str | None) -> str | None:
    """A commit holds only while the config asks for the same name and revision."""
    if known and known.get("revision") and (known["name"], known["requested"]) == (name, revision):
        return str(known["revision"])
    return None
