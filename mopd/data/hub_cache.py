"""What the Hugging Face caches know of a data set, for when HF_HUB_OFFLINE is set."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import DatasetCard, constants

from mopd.base.errors import InputError
from mopd.base.run_folder import read_if_whole, write_document, write_text


def missing(what: str) -> InputError:
    return InputError(f"{what} is not in the cache; run `mopd check` once with the network and without HF_HUB_OFFLINE")


def keep_commit(dataset: str, revision: str | None, commit: str) -> None:
    with suppress(OSError):  # The cache may be read-only.
        write_text(_folder(dataset) / "refs" / (revision or "main"), commit)


def commit(dataset: str, revision: str | None) -> str:
    try:
        return (_folder(dataset) / "refs" / (revision or "main")).read_text().strip()
    except OSError:
        raise missing(f"{dataset} at {revision or 'main'}") from None


def keep_splits(dataset: str, subset: str | None, commit: str, splits: dict[str, list[str]]) -> None:
    """mopd downloads only the splits that it reads, so the cached files alone do not show whether one is whole."""
    with suppress(OSError):
        write_document(_listing(dataset, subset, commit), {"splits": splits})


def splits(dataset: str, subset: str | None, commit: str) -> dict[str, list[str]]:
    """Each split's files, as mopd listed them, or else as `datasets` downloaded them.

    The copy that `datasets` converted shows only that the download was whole. It has guessed types, and 7 for 007.
    """
    import datasets

    if listed := read_if_whole(_listing(dataset, subset, commit)):
        return dict(listed["splits"])
    with suppress(ConnectionError, FileNotFoundError, ValueError):
        builder = datasets.load_dataset_builder(f"hf://datasets/{dataset}", subset, revision=commit)
        if builder.hash == commit:
            snapshot = _folder(dataset) / "snapshots" / commit
            found = _downloaded(snapshot, builder.config.name)
            start = f"hf://datasets/{dataset}@{commit}"
            return {
                str(split): [f"{start}/{quote(Path(file).relative_to(snapshot).as_posix())}" for file in files]
                for split, files in found.items()
            }
    raise missing(f"{dataset}{f' ({subset})' if subset else ''} at {commit}")


def _downloaded(snapshot: Path, subset: str) -> Any:
    """`datasets` cannot open the folder itself, since it begins with the first subset, which may not be there."""
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    card, base = snapshot / "README.md", str(snapshot)
    subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data) if card.exists() else {}
    settings = subsets.get(subset, {})
    base = f"{base}/{settings['data_dir']}" if settings.get("data_dir") else base
    patterns = sanitize_patterns(settings["data_files"]) if "data_files" in settings else get_data_patterns(base)
    if not all((found := DataFilesDict.from_patterns(patterns, base)).values()):
        raise FileNotFoundError
    return found


def _folder(dataset: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"datasets--{dataset.replace('/', '--')}")


def _listing(dataset: str, subset: str | None, commit: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "mopd", _folder(dataset).name, commit, f"{quote(subset or '', '')}.json")
