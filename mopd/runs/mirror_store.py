"""A run's folder at a URL. An object store cannot rename, so a folder there is whole when its index says so."""

import json
import os
import posixpath
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from mopd.base.run_folder import FORMAT_VERSION, INDEX, digest_files, sealed_digests, to_json
from mopd.base.storage import filesystem

# Each file's size, its digest, and when it was changed. The times say when a folder must be read and sent again.
# `sealed` has the digests of a checkpoint's own index, which those of earlier releases lack.
Index = dict[str, dict[str, Any]]
# While a folder is being written or removed, its index has only the names of mopd's files, under this key.
UNFINISHED = "unfinished"


class DamagedError(OSError):
    """A file's content is not what its folder's index says."""


class MirrorStore:
    """Names are relative to the run's folder. Methods raise whatever the URL's file system does."""

    def __init__(self, url: str) -> None:
        self._files, root = filesystem(url)
        self._root: str = root.rstrip("/")
        # Object stores, which fsspec drives asynchronously, have no folders, and show a file only once it is whole.
        self._has_folders = not self._files.async_impl

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._at(name)))
        return None

    def document(self, name: str) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        content = self.read(name)
        with suppress(ValueError):
            if isinstance(document := json.loads(content or b""), dict):
                return document
        return {}

    def write(self, name: str, content: bytes) -> None:
        if not self._has_folders:
            self._files.pipe_file(self._at(name), content)
            return
        self._files.pipe_file(self._prepared(f"{name}.partial"), content)
        self._files.mv(self._at(f"{name}.partial"), self._at(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._at(name))

    def sizes(self, folder: str) -> dict[str, int]:
        with suppress(FileNotFoundError):
            found = self._files.find(self._at(folder), detail=True)
            return {posixpath.relpath(path, self._at(folder)): entry["size"] for path, entry in found.items()}
        return {}

    def checkpoints(self) -> list[str]:
        """The checkpoints in the mirror, complete or not, oldest first."""
        names = {name.partition("/")[0] for name in self.sizes("checkpoints")}
        updates = {int(n[7:]): n for n in names if n.startswith("update-") and n[7:].isdecimal()}
        return [f"checkpoints/{updates[update]}" for update in sorted(updates)]

    def index(self, folder: str) -> Index | None:
        """The folder's index, or None if the folder is incomplete."""
        document, present = self.document(f"{folder}/{INDEX}"), self.sizes(folder)
        sizes = document.get("bytes")
        if not (isinstance(sizes, dict) and sizes):
            return None
        if all(_stays_inside(name) and present.get(name, -1) == size for name, size in sizes.items()):
            return {"bytes": sizes, **{key: document.get(key, {}) for key in ("modified", "sha256", "sealed")}}
        return None

    def upload(self, local: Path, folder: str) -> None:
        """Does nothing if the folder is there already."""
        index = _index(local)
        if index.items() <= (self.index(folder) or {}).items():
            return
        digests = digest_files(local, index["bytes"])
        _compare(str(local), digests, sealed_digests(local))
        self._clear(folder, coming=list(index["bytes"]))
        for name in index["bytes"]:
            self._files.put_file(str(local / name), self._prepared(f"{folder}/{name}"))
        if _index(local) != index:
            raise OSError(f"{local} changed while it was copied")
        self.write(
            f"{folder}/{INDEX}",
            to_json(
                {"format_version": FORMAT_VERSION, **index, "sha256": digests, "sealed": sealed_digests(local)},
                indent=2,
            ).encode(),
        )

    def download(self, folder: str, index: Index, local: Path) -> None:
        for name, size in index["bytes"].items():
            path = local / name
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._at(f"{folder}/{name}"), str(path))
            if path.stat().st_size != size:
                raise OSError(f"{folder}/{name} changed while it was copied")
            if milliseconds := index["modified"].get(name):  # So that it is not sent back.
                os.utime(path, ns=(milliseconds * 10**6,) * 2)
        _compare(self._at(folder), digest_files(local, index["bytes"]), index.get("sha256", {}))

    def discard(self, folder: str) -> None:
        """Removes the files that mopd put in a folder, and the folder too unless the user has added any."""
        if not self.sizes(folder):
            return
        self._clear(folder, coming=[])
        self.remove(f"{folder}/{INDEX}")
        if self._has_folders and not self.sizes(folder):
            self._files.rm(self._at(folder), recursive=True)

    def _clear(self, folder: str, coming: list[str]) -> None:
        """Removes mopd's files, and leaves an index that only names them and those that are `coming`.

        That index is written first, so a mix of old and new files never looks complete, and none is forgotten.
        """
        document = self.document(f"{folder}/{INDEX}")
        ours = sorted({*document.get("bytes", ()), *document.get(UNFINISHED, ())} & self.sizes(folder).keys() - {INDEX})
        self.write(f"{folder}/{INDEX}", to_json({"format_version": FORMAT_VERSION, UNFINISHED: ours + coming}).encode())
        for name in ours:
            self.remove(f"{folder}/{name}")

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepared(self, name: str) -> str:
        if self._has_folders:
            self._files.makedirs(posixpath.dirname(self._at(name)), exist_ok=True)
        return self._at(name)


def _compare(folder: str, found: dict[str, str], expected: dict[str, str]) -> None:
    if changed := next((name for name in found if expected.get(name, found[name]) != found[name]), None):
        raise DamagedError(f"{folder}/{changed} has changed since it was written")


def _index(folder: Path) -> Index:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / INDEX)
    stats = {str(path.relative_to(folder)): path.stat() for path in files}
    return {
        "bytes": {name: stat.st_size for name, stat in stats.items()},
        "modified": {name: stat.st_mtime_ns // 10**6 for name, stat in stats.items()},
    }


def _stays_inside(name: str) -> bool:
    return not (PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts)
