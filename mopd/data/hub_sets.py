"""Data sets on the Hugging Face Hub. `datasets` says which files a subset and a split have, and mopd reads them.

Its own readers would guess a CSV file's types, and turn the label 007 into 7. It would also download every split.
"""

import functools
import re
from pathlib import Path
from urllib.parse import unquote

from mopd.base.errors import InputError
from mopd.config import DatasetConfig

_COMMIT = "[0-9a-f]{40}"
_FILE = re.compile(rf"hf://datasets/(?P<dataset>[^@]+)@(?P<commit>{_COMMIT})/(?P<path>.+)")
_FORMATS = ("parquet", "json", "csv", "arrow")


def is_on_hub(source: object) -> bool:
    return isinstance(source, DatasetConfig) and not Path(source.dataset).is_absolute()


@functools.cache
def commit(dataset: str, revision: str | None) -> str:
    """Resolves a revision to a commit. It is cached so that a process reads and hashes the same commit."""
    from huggingface_hub import HfApi, is_offline_mode

    from mopd.data import hub_cache

    if revision and re.fullmatch(_COMMIT, revision):
        return revision
    if is_offline_mode():
        return hub_cache.commit(dataset, revision)
    try:
        found = str(HfApi().dataset_info(dataset, revision=revision).sha)
    except Exception as error:  # The client's errors and those of its HTTP library have no common base.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{dataset} is not a folder, and the Hub does not give it as a data set: {cause}") from error
    hub_cache.keep_commit(dataset, revision, found)
    return found


def splits(source: DatasetConfig) -> dict[str, list[str]]:
    """The URLs of each split's files."""
    return _splits(source.dataset, source.subset, commit(source.dataset, source.revision))


def download(location: str) -> Path | None:
    """Downloads a URL from `splits`, or finds it in the Hub's cache. Returns None for any other location."""
    if not (file := _FILE.fullmatch(location)):
        return None
    from huggingface_hub import hf_hub_download, is_offline_mode

    from mopd.data import hub_cache

    try:
        path = hf_hub_download(file["dataset"], unquote(file["path"]), repo_type="dataset", revision=file["commit"])
    except FileNotFoundError:
        if is_offline_mode():
            raise hub_cache.missing(location) from None
        raise
    return Path(path)


@functools.cache
def _splits(dataset: str, subset: str | None, commit: str) -> dict[str, list[str]]:
    from huggingface_hub import is_offline_mode

    from mopd.data import hub_cache

    if is_offline_mode():
        return hub_cache.splits(dataset, subset, commit)
    hub_cache.keep_splits(dataset, subset, commit, found := _list(dataset, subset, commit))
    return found


def _list(dataset: str, subset: str | None, commit: str) -> dict[str, list[str]]:
    import datasets

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(f"hf://datasets/{dataset}", subset, revision=commit)
    except ValueError as error:
        subsets = datasets.get_dataset_config_names(dataset, revision=commit)
        if subset in subsets:
            raise
        raise InputError(f"{dataset}: set `subset` to one of {', '.join(subsets)}") from error
    if builder.name == "cache":  # `datasets` gives its own copy when it cannot reach the Hub.
        raise InputError(f"cannot reach the Hub for {dataset}; to read it from the cache, set HF_HUB_OFFLINE=1")
    if builder.name not in _FORMATS:
        raise InputError(f"{dataset} is made of {builder.name} files, and mopd reads {', '.join(_FORMATS)}")
    return {str(name): list(files) for name, files in builder.config.data_files.items()}
