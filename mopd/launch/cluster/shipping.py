"""Makes a config that was written for this machine work in pods, or says what they could not reach."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mopd.base.errors import InputError, blaming
from mopd.base.locations import is_pickled, is_url, split_task
from mopd.base.run_folder import find_model, is_checkpoint
from mopd.base.secrecy import literal_secrets
from mopd.config import DatasetConfig, DomainConfig, RunConfig
from mopd.config.config_file import Tree, is_code, path_keys
from mopd.launch.cluster.bundles import ADAPTER_CONFIG, Bundle, code_bundle, data_bundle, model_bundle
from mopd.launch.cluster.site import RUNS, Site, Volume
from mopd.runs.relocation import find_base

LOOPBACK = re.compile(r"(^|[/@]|ipv[46]:)(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:|/|$)|^unix:", re.IGNORECASE)


class Shipment:
    """The config for pods. What is to be uploaded keeps its path on this machine until `address` is called."""

    def __init__(self, tree: Tree, volumes: list[Volume], domains: Mapping[str, DomainConfig]) -> None:
        self.config, self._volumes, self._domains = tree, volumes, domains
        self.bundles: dict[str, Bundle] = {}  # by what the config names
        self.modules: list[str] = []  # tasks and commands' files that the image must hold
        self._later: list[tuple[Any, str | int, Callable[[], str]]] = []
        for name, owner, key in path_keys(tree):
            with blaming(name):
                found = self._task(owner[key]) if is_code(name) else self._location(name, owner[key], owner)
            if isinstance(found, str):
                owner[key] = found
            else:
                self._later.append((owner, key, found))

    def address(self) -> None:
        """Reads every file that is to be uploaded, since its place on the volume depends on its content."""
        for owner, key, find in self._later:
            owner[key] = find()

    def _task(self, task: str) -> str | Callable[[], str]:
        if not (parts := split_task(task)):
            return task
        home, function = parts
        if is_pickled(home):
            raise InputError(
                "a Python callable cannot be sent to pods; define it in a file, and name it as file.py:name"
            )
        if not home.endswith(".py"):
            self.modules.append(home)
            return task
        if mounted := _mounted(Path(home), self._volumes):
            return f"{mounted}:{function}"
        bundle = self.bundles.setdefault(home, code_bundle(Path(home)))
        return lambda: f"{bundle.address(Path(home))}:{function}"

    def _argument(self, path: Path) -> str | Callable[[], str]:
        """Of a command that starts an MCP server. Only Python files are uploaded, and the image must hold the rest."""
        if mounted := _mounted(path, self._volumes):
            return mounted
        if not (path.suffix == ".py" and path.is_file()):
            self.modules.append(str(path))
            return str(path)
        return partial(self.bundles.setdefault(str(path), code_bundle(path)).address, path)

    def _location(self, name: str, location: str, owner: Tree) -> str | Callable[[], str]:
        if name.endswith(".tools.mcp"):
            return self._argument(Path(location))
        scheme = "file://" if location.startswith("file://") else ""
        text = location.removeprefix(scheme)
        if is_url(text):
            _refuse_loopback(urlsplit(text).netloc)
            return text
        if not scheme and not Path(text).is_absolute():  # A hub id or a built-in set: every path is absolute by now.
            return text
        path = Path(text).resolve()
        usable = [volume for volume in self._volumes if not (name == "mirror" and volume.read_only)]
        if mounted := _mounted(path, usable):
            return scheme + mounted
        if name == "mirror":
            known = ", ".join(volume.path for volume in usable) or "it has none"
            raise InputError(
                f"pods cannot reach {path}; give a URL, or a path under one of the site's `volumes` with "
                f"`read_only: false` ({known})"
            )
        if not name.startswith("domains."):
            return self._model(name, path)
        source = DatasetConfig(**owner) if name.endswith(".dataset") else str(path)
        _, domain, split, *_ = name.split(".")
        bundle = data_bundle(source, split, self._images(self._domains[domain], source, split))
        title = f"{source} ({split})" if path.is_dir() else str(source)
        if shared := self.bundles.get(title):  # Domains that share a file may show different images.
            shared.root, shared.paths = min(shared.root, bundle.root), sorted({*shared.paths, *bundle.paths})
        return partial(self.bundles.setdefault(title, bundle).address, path)

    def _images(self, domain: DomainConfig, source: str | DatasetConfig, split: str) -> list[tuple[Path, Path]]:
        """Those to upload. A row is not rewritten, so an absolute path must be the same in the pods."""
        from mopd.data import image_files  # It brings Arrow, which most of the cluster's commands do without.

        found = image_files(domain, source, split)
        for path in sorted(path for path, top in found if not top and _mounted(path, self._volumes) != str(path)):
            raise InputError(
                f"a row names the image {path}, which pods cannot reach; write its path relative to the data file"
            )
        return [(path, top) for path, top in found if top]

    def _model(self, name: str, path: Path) -> Callable[[], str]:
        """Of a run's folder, only the model is taken. An adapter that stands for a model brings its base."""
        base = None
        if not name.endswith((".adapter", ".tokenizer")):
            path = Path(find_model(str(path)))
            if (local := _local_base(path)) and is_checkpoint(path):
                raise InputError(f"{path} needs its base {local}; name the model that `mopd export` makes of it")
            if local:
                found = self._location(name, local, {})
                base = partial(str, found) if isinstance(found, str) else found
        title = f"{path} (with its base)" if base else str(path)
        return partial(self.bundles.setdefault(title, model_bundle(path, base)).address, path)


def ship(config: RunConfig, site: Site) -> Shipment:
    tree = config.model_dump(mode="json", exclude_unset=True)
    # The chart supplies both, and the URL may hold a password.
    del tree["output"]
    tree.get("buffer", {}).pop("redis_url", None)
    if "seed" in tree:
        tree["seed"] = str(tree["seed"])  # Helm would round a large number.
    volumes = [*site.volumes, *([Volume(claim=site.storage.claim, path=RUNS)] if site.storage.claim else [])]
    shipment = Shipment(tree, volumes, config.domains)
    servers = {"rollout.engine.url": config.rollout.engine.capabilities.url}
    for name, teacher in config.teaching.active.items():
        servers[f"teachers.{name}.address"] = teacher.address
        servers[f"teachers.{name}.engine.url"] = teacher.engine.capabilities.url
    for name, code in config.named_code.items():
        servers[name] = str(code) if is_url(str(code)) else None
    for name, address in servers.items():
        with blaming(name):
            _refuse_loopback(address or "")
    for name, _ in literal_secrets(tree):
        raise InputError(
            f"{name} holds a secret, and the config would be stored in a ConfigMap. Put the secret in a Kubernetes "
            "Secret that `values.workers.envFrom` names in the site file; a URL can refer to it as ${NAME}"
        )
    return shipment


def _local_base(folder: Path) -> str | None:
    """The folder of the model that an adapter was trained on, unless that is on the Hub."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # It is no adapter, or the pods' check says what it lacks.
        base = find_base(
            json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"],
            folder.parent.parent if is_checkpoint(folder) else folder.parent,
        )
        is_local = base and (Path(base).is_absolute() or Path(base).is_dir())
        if is_local and not (folder / "config.json").exists() and Path(base).resolve() != folder:
            return str(Path(base).resolve())
    return None


def _mounted(path: Path, volumes: list[Volume]) -> str | None:
    """Where pods see a path, which may be written as this machine sees it or as they do."""
    for volume in volumes:
        for root in filter(None, (volume.local_path, volume.path)):
            if path.is_relative_to(root):
                return str(volume.path / path.relative_to(root))
    return None


def _refuse_loopback(address: str) -> None:
    if LOOPBACK.search(address):
        raise InputError("this address is on your machine, and pods cannot reach it; give one that they can")
