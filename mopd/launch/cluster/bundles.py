"""Which files on this machine make up a model, a split of data or the user's code, and where pods will find them."""

import ast
import glob
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path

from rich import filesize

from mopd.base.errors import InputError
from mopd.base.readable import check_readable
from mopd.base.run_folder import INDEX, RunFolder, damage, is_checkpoint, whole_files
from mopd.config import DatasetConfig
from mopd.config.config_file import Tree
from mopd.launch.cluster.site import RUNS
from mopd.tasks.code_files import code_files

INPUTS = f"{RUNS}/.inputs"
ADAPTER_CONFIG = "adapter_config.json"
MOST_CODE_BYTES, MOST_CODE_FILES = 10**8, 2000
# The names under which passwords and keys are usually kept. Hidden files and folders are left out too.
SECRET = re.compile(
    r".*\.(env|pem|key|p12|pfx|jks|token|tfstate)|id_(rsa|dsa|ecdsa|ed25519).*|(.*[-_.])?token(\.(txt|json))?|"
    r"(?!answers?[-_]key)(.*[-_.])?(keys?|creds?|auth)\.(json|txt|ya?ml)|"
    r"(.*[-_.])?(secrets?|credentials?|passwords?|kubeconfig|api[-_]?keys?|service[-_]?account)([-_.].*)?",
    re.IGNORECASE,
)
# A pattern such as `*.json` says too little, since a key can have any name.
SUFFIX_ALONE = re.compile(r"(\*/)*\*\.\w+")
# A string without a dot or a slash is taken for a path only in these calls, or after the operator `/`.
JOINS = ("join", "joinpath", "with_name", "Path")


@dataclass
class Bundle:
    """Files that keep their places relative to `root`, in a folder that is named after their content."""

    root: Path
    paths: list[Path]
    withheld: list[Path] = field(default_factory=list)  # because they may be secret
    base: Callable[[], str] | None = None  # where pods find the model that an adapter names

    def __post_init__(self) -> None:
        self.paths = sorted(set(self.paths))
        for path in self.paths:
            if ".." in path.parts or not path.is_relative_to(self.root):
                raise InputError(f"{path} is outside {self.root}, and cannot be uploaded with it")
            check_readable(path)
            if not path.is_file():
                raise InputError(f"cannot read {path}: no such file")

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def open(self, name: str) -> io.BufferedReader | io.BytesIO:
        path = self.root / name
        if not (self.base and path.name == ADAPTER_CONFIG):
            return path.open("rb")
        return io.BytesIO(json.dumps(json.loads(path.read_bytes()) | {"base_model_name_or_path": self.base()}).encode())

    @cached_property
    def entries(self) -> dict[str, Tree]:
        """As `porter` takes them. This reads every file."""

        def describe(name: str) -> Tree:
            with self.open(name) as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                size = file.seek(0, os.SEEK_END)
            return {"size": size, "sha256": digest, "executable": bool((self.root / name).stat().st_mode & 0o100)}

        names = [str(path.relative_to(self.root)) for path in self.paths]
        with ThreadPoolExecutor(8) as threads:
            return dict(zip(names, threads.map(describe, names), strict=True))

    @cached_property
    def folder(self) -> str:
        return hashlib.sha256(json.dumps(self.entries).encode()).hexdigest()[:20]

    def address(self, path: Path) -> str:
        return str(Path(INPUTS, self.folder, path.relative_to(self.root)))


def model_bundle(folder: Path, base: Callable[[], str] | None = None) -> Bundle:
    """An export or a checkpoint brings its run's records, which say what rows it has trained on."""
    check_readable(folder)
    if not folder.is_dir():
        raise InputError(f"cannot read {folder}: no such folder")
    if is_checkpoint(folder):
        if cause := damage(folder):
            raise InputError(f"the checkpoint {folder} is damaged: {cause}; name another")
        root, paths, withheld = folder.parent.parent, [*whole_files(folder), folder / INDEX], list[Path]()
    else:
        found = (path for pattern in ("[!.]*", "additional_chat_templates/*.jinja") for path in folder.glob(pattern))
        root = folder.parent
        paths, withheld = _sorted_out((p for p in found if p.is_file() and p.name != "optimizer.pt"), folder)
    if not paths:
        raise InputError(f"{folder} has no files; name the folder of a model, a run or a checkpoint")
    if not base and (is_checkpoint(folder) or folder.name in ("model", "adapter")):
        paths += [path for path in (RunFolder(root).manifest, RunFolder(root).summary) if path.is_file()]
    return Bundle(root, paths, withheld, base)


def data_bundle(source: str | DatasetConfig, split: str, images: Collection[tuple[Path, Path]] = ()) -> Bundle:
    """The files that a run reads for this split, those that describe them, and the `images` that their rows name.

    Each image comes with the highest folder on the way to it, which the bundle must span.
    """
    from mopd.data import files, folders  # They bring Arrow, which most of the cluster's commands do without.

    paths = [Path(file) for file in files.expand(source, split)]
    paths += [path.with_name(files.MANIFEST) for path in paths if files.manifest_entry(str(path))]
    named = Path(source if isinstance(source, str) else source.dataset)
    if named.is_dir():
        indexes = (folders.SAVED_SPLITS, folders.SAVED_SPLIT, f"*/{folders.SAVED_SPLIT}")
        paths += [path for pattern in indexes for path in named.glob(pattern)]
    root = next(folder for folder in (named, *named.parents) if folder.is_dir())
    root = Path(os.path.commonpath([root, *(top for _, top in images)]))
    return Bundle(root, [*paths, *(image for image, _ in images)])


def code_bundle(file: Path) -> Bundle:
    """A file, and what it imports or names beside it. A package comes whole. None of the code is run here.

    The rest of the folder stays behind, since it may be anything up to the user's home.
    """
    root, code, others, swept = file.parent, set[Path](), set[Path](), set[Path]()
    waiting = [file]
    while waiting:
        if (path := waiting.pop()) in code:
            continue
        if path != file and _is_secret(path, root):
            raise InputError(
                f"{file} imports {path}, which is named like a file of secrets and is not uploaded. Put them in a "
                "Secret that `workers.envFrom` names and read `os.environ`, or rename the file if it has none"
            )
        code.add(path)
        named = set[Path]()
        for text, home in product(_path_texts(_parse(path)), {root, path.parent}):
            (swept if SUFFIX_ALONE.fullmatch(text) else named).update(_at(home, text))
        if path.parent == root:
            waiting += code_files(str(path)).values()
        elif path.name == "__init__.py":
            named.add(path.parent)
        waiting += [found for found in named if found.suffix == ".py" and not _is_secret(found, root)]
        others |= named
    paths, withheld = _sorted_out({path for top in others for path in _walk(top)} - code, root)
    bundle = Bundle(root, [*code, *paths], sorted({*withheld, *swept} - {*code, *paths}))
    if bundle.size > MOST_CODE_BYTES or len(bundle.paths) > MOST_CODE_FILES:
        largest = max(bundle.paths, key=lambda path: path.stat().st_size)
        raise InputError(
            f"{file} imports or names {len(bundle.paths):,} files of {filesize.decimal(bundle.size)}, such as "
            f"{largest}, and the limits are {MOST_CODE_FILES:,} and {filesize.decimal(MOST_CODE_BYTES)}; "
            "put its folder on one of the site's `volumes`"
        )
    return bundle


def _parse(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from error


def _path_texts(tree: ast.AST) -> Iterator[str]:
    """The strings that may be paths, with `*` for each field of an f-string."""
    for parent in ast.walk(tree):
        is_division = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Div)
        called = ast.unparse(parent.func).rpartition(".")[2] if isinstance(parent, ast.Call) else ""
        for node in ast.iter_child_nodes(parent):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            texts = [p.value if isinstance(p, ast.Constant) and isinstance(p.value, str) else "*" for p in parts]
            text = re.sub(r"\*+", "*", "".join(texts))
            if called == "import_module":
                yield from (text.replace(".", "/") + ending for ending in (".py", "/__init__.py") if "*" not in text)
            elif is_division or called in JOINS or re.search(r"[./]", text):
                yield text.lstrip("/")  # It may be added to the folder's name.


def _at(folder: Path, text: str) -> list[Path]:
    """A pattern needs a suffix, or a regular expression or a format could match the whole folder."""
    parts = Path(text).parts
    if not parts or ".." in parts or ("*" in text and not re.search(r"\.\w+$", text)):
        return []
    with suppress(OSError, ValueError):  # The text is too long for a path, or has a null in it.
        return list(folder.glob("*".join(map(glob.escape, text.split("*")))))
    return []


def _walk(top: Path) -> Iterator[Path]:
    """The files at or under a path. A hidden folder stands for all that is in it."""
    check_readable(top, with_files=False)
    if top.name.startswith(".") or top.is_file():
        yield top
    elif top.is_dir() and top.name != "__pycache__":
        for path in (path for path in top.iterdir() if path.is_file() or not path.is_symlink()):
            yield from _walk(path)


def _is_secret(path: Path, root: Path) -> bool:
    """A link does not hide what it leads to."""
    parts = path.relative_to(root).parts
    names = (*parts, path.resolve().name)
    return any(name.startswith(".") or SECRET.fullmatch(name) for name in names)


def _sorted_out(paths: Iterable[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Those to upload, and those to withhold."""
    secret = {path: _is_secret(path, root) for path in sorted(paths)}
    return [path for path in secret if not secret[path]], [path for path in secret if secret[path]]
