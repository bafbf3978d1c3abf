"""Reads a config from a YAML file and dotted overrides."""

import difflib
import itertools
import os
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mopd.base import limits
from mopd.base.errors import InputError
from mopd.base.locations import BUILT_IN, is_url, split_task
from mopd.base.secrecy import learn, redact
from mopd.config import RunConfig, Section
from mopd.config.servers import KINDS

Tree = dict[str, Any]
# A dotted key, and where its value is: owner[key], in a section or a list.
Place = tuple[str, Any, str | int]
S = TypeVar("S", bound=Section)

# The keys that take one of several types, each with its depth in the config.
VARIANT_KEYS = {(0, "objective"), (1, "engine"), (2, "engine"), (1, "gpus"), (2, "gpus")}
VARIANT_KEYS |= {(2, "train"), (2, "eval"), (2, "test")}
_TEXT = "tag:yaml.org,2002:str"
CODE_KEYS = ("task", "loss", "tools")
# These keys both set the length of the run, so overriding one removes the other.
RIVALS = {"training.updates": "epochs", "training.epochs": "updates"}


def read_yaml(path: Path, what: str) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(limits.CONFIG_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from error
    if len(text) > limits.CONFIG_CHARACTERS:
        raise InputError(f"{path} passes the limit of {limits.CONFIG_CHARACTERS:,} bytes; is it really the {what}?")
    return _parse(text, str(path))


def validate(kind: type[S], tree: Any, origin: str) -> S:
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{origin}: " + "; ".join(map(_explain, error.errors()))) from error


def load_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Paths in the file are relative to the file; paths in overrides, to the working directory."""
    return build_config(read_tree(path), overrides, str(path), path.resolve().parent)


def read_tree(path: Path) -> Tree:
    """A config that is not yet validated, with its paths made absolute."""
    tree = _as_config(read_yaml(path, "config"), str(path))
    if tree.keys() == {"run", "config"}:  # The chart gives its pods these two values as their config.
        tree = join_values(tree["run"], tree["config"])
    _anchor_paths(tree, path.resolve().parent)
    return tree


def join_values(run: Any, config: Any) -> Tree:
    """The config that the chart's values mean: `run`, which is the text of a file, with `config` as overrides."""
    if not isinstance(run, str):
        raise InputError("run: should be the text of a config; write `run: |`, or put a section under `config`")
    tree = _as_config(_parse(run, "run"), "run")
    _overlay(tree, _as_config(config, "config"))
    return tree


def _overlay(tree: Tree, changes: Tree, prefix: str = "") -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _overlay(tree[key], value, f"{prefix}{key}.")
            continue
        tree[key] = value
        if value is not None and (rival := RIVALS.get(f"{prefix}{key}")):
            tree.pop(rival, None)


def _as_config(tree: Any, origin: str) -> Tree:
    if not isinstance(tree, dict):
        raise InputError(f"{origin}: a config is a YAML mapping with `output`, `student` and `domains`")
    _refuse_rivals(tree.get("training"), origin)
    return tree


def set_key(tree: Tree, key: str, value: Any, origin: str) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise InputError(f"{origin}: {parent} is a value, not a section")
    tree[leaf] = value
    _refuse_rivals(value if key == "training" else None, origin)
    if key in RIVALS and value is not None:
        tree.pop(RIVALS[key], None)


def build_config(tree: Tree, overrides: Sequence[str], origin: str, base: Path, is_stored: bool = False) -> RunConfig:
    """Validates a tree whose paths are relative to `base`, after changing it in place. Errors name `origin`.

    It gains the domains of its student's earlier run, unless it `is_stored` in a manifest, which has all of its own.
    """
    _anchor_paths(tree, base)
    for override in overrides:
        _apply(tree, override)
    _anchor_paths(tree, Path.cwd())
    learn(tree)
    if is_url(str(tree.get("output"))):
        raise InputError(f"{origin}: output: should be a folder; give a URL as `mirror`")
    if not is_stored and _texts({"": tree.get("student")}, "model"):
        from mopd.config.keeping import keep_domains  # It reads a config with this module.

        keep_domains(tree, origin)
        learn(tree)  # A kept domain may name the variable that holds a key.
    return validate(RunConfig, tree, origin)


def dump_config(config: RunConfig, base: Path) -> str:
    """YAML for a file in `base`. It has only the keys that were set, so an override can still change the objective."""
    tree = config.model_dump(mode="json", exclude_unset=True)

    def relative(path: str) -> str:
        return f"./{Path(path).relative_to(base)}" if Path(path).is_relative_to(base) else path

    _change_files(tree, relative)
    for _, owner, key in _model_keys(tree):
        owner[key] = relative(owner[key])
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def path_keys(tree: Tree) -> list[Place]:
    """Finds every value that may be a path or a URL. Each file in a list gets its own entry."""
    files = [(name, owner, key) for name, owner, key in _command_words(tree) if owner[key].startswith("/")]
    return _file_keys(tree) + files + _texts({"": tree}, "mirror") + _model_keys(tree)


def anchor_model(name: str, base: Path) -> str:
    """A model's absolute path, unless the name can only be a hub id."""
    path = base / Path(name).expanduser()
    try:
        is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()
    except PermissionError:  # Reading the model will say so.
        is_path = True
    return str(path.resolve()) if is_path else name


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last, and aliases that expand without measure."""

    def __init__(self, text: bytes | str, origin: str) -> None:
        super().__init__(text)
        self._origin, self._values, self._characters = origin, 0, 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event, values, characters = self.peek_event(), self._values, self._characters
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._characters += len(getattr(event, "value", ""))
            self._sizes[node] = self._values - values, self._characters - characters
        elif node in self._sizes:
            self._values += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            raise RecursionError  # The alias is within its own anchor.
        for count, limit, unit in (
            (self._values, limits.CONFIG_VALUES, "keys and values"),
            (self._characters, limits.CONFIG_CHARACTERS, "characters"),
        ):
            if count > limit:
                raise InputError(
                    f"{self._origin}, line {event.start_mark.line + 1}: with its aliases written out, the YAML passes "
                    f"the limit of {limit:,} {unit}; shorten it, or nest fewer aliases"
                )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: bytes | str, origin: str, key: str = "") -> Any:
    """`key` is the dotted key whose value the text is."""
    try:
        loader = _Loader(text, origin)
        if (node := loader.get_single_node()) is None:
            return None
        _keep_names(key, node, set())
        return _unshared(loader.construct_document(node))
    except RecursionError:
        raise InputError(f"{origin}: the YAML is nested too deeply, or contains itself") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}{_cure(error, text)}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid UTF-8 YAML: {' '.join(str(error).split())}") from error


def _cure(error: yaml.MarkedYAMLError, text: bytes | str) -> str:
    lines = (text if isinstance(text, str) else text.decode(errors="replace")).splitlines()
    if number := next((n for n, line in enumerate(lines, 1) if re.match(r"[\w .-]*:?\xa0", line)), None):
        return f"; line {number} has a no-break space, so type it again with a plain one"
    if "character '\\t'" in str(error.problem):
        return "; indent with spaces, not tabs"
    # YAML reads an unquoted {{ field }} as a mapping within a mapping.
    return "; put a template in quotes" if error.problem_mark and "{{" in str(error) else ""


def _keep_names(key: str, node: yaml.Node, seen: set[int]) -> None:
    """Keeps names, and filter values with leading zeros, as text. YAML would read 010 as 8 and `no` as false."""
    if isinstance(node, yaml.ScalarNode):
        is_name = re.search(
            r"(domains\.[^.]+\.teacher|merge\.teachers|^\.?forget|(objective|extrapolate)\.reference)$", key
        )
        is_code = ".filter." in f"{key}." and re.fullmatch(r"0\d+", node.value)
        node.tag = _TEXT if (is_name or is_code) and not node.tag.endswith(":null") else node.tag
    elif id(node) not in seen:
        seen.add(id(node))
        for item in node.value:
            if isinstance(node, yaml.SequenceNode):
                _keep_names(key, item, seen)
                continue
            if key.rpartition(".")[2] in ("domains", "teachers", "variants") and item[0].value != "<<":
                item[0].tag = _TEXT if isinstance(item[0], yaml.ScalarNode) else item[0].tag
            _keep_names(f"{key}.{item[0].value}", item[1], seen)


def _unshared(node: Any) -> Any:
    """Copies what YAML aliases share, so that an override changes one place."""
    return {key: _unshared(value) for key, value in node.items()} if isinstance(node, dict) else node


def _apply(tree: Tree, override: str) -> None:
    key, equals, text = override.partition("=")
    origin = f"override {redact(override)!r}"
    if not equals or not all(key.split(".")):
        raise InputError(f"{origin}: write it as key=value, such as training.updates=10")
    set_key(tree, key, _parse(text, origin, key), origin)


def _refuse_rivals(training: Any, origin: str) -> None:
    if isinstance(training, dict) and training.get("epochs") and "updates" in training:
        raise InputError(f"{origin}: training.epochs takes the place of training.updates; remove one of them")


def is_code(key: str) -> bool:
    """Whether a dotted key names the user's code, as `file.py:name`."""
    return key.rpartition(".")[2] in CODE_KEYS


def _anchor_paths(tree: Tree, base: Path) -> None:
    _change_files(tree, lambda path: str((base / Path(path).expanduser()).resolve()))
    for _, owner, key in _model_keys(tree):
        owner[key] = anchor_model(owner[key], base)
    for _, owner, key in _command_words(tree):
        word = owner[key]
        # Links stay, since a virtual environment's python is one. Unlike Path's, these functions take any word.
        if word.startswith(("./", "../")) or (re.search("[./]", word) and os.path.isfile(base / word)):  # noqa: PTH113
            owner[key] = os.path.abspath(base / word)  # noqa: PTH100


def _change_files(tree: Tree, change: Callable[[str], str]) -> None:
    """Changes the paths of the output, the data and the user's code."""
    for name, owner, key in _file_keys(tree):
        value = owner[key]
        if not is_code(name):
            owner[key] = value if is_url(value) or value.startswith(BUILT_IN) else change(value)
        elif (parts := split_task(value)) and parts[0].endswith(".py"):
            owner[key] = f"{change(parts[0])}:{parts[1]}"


def _file_keys(tree: Tree) -> list[Place]:
    own = _texts({"": tree}, "output") + _texts({"objective.": tree.get("objective")}, "loss")
    return own + _texts(_sections(tree, "domains"), "train", "eval", "test", "task", "tools")


def _command_words(tree: Tree) -> list[Place]:
    """The words of the commands that start MCP servers."""
    places: list[Place] = []
    for prefix, domain in _sections(tree, "domains").items():
        tools = domain.get("tools") if isinstance(domain, dict) else None
        for tool in tools if isinstance(tools, list) else ():
            places += [place for place in _texts({f"{prefix}tools.": tool}, "mcp") if place[1] is not tool]
    return places


def _model_keys(tree: Tree) -> list[Place]:
    """Finds the values that name a folder if that folder exists, and a Hub id otherwise."""
    models = _texts({"student.": tree.get("student"), **_sections(tree, "teachers")}, "model", "tokenizer", "adapter")
    for prefix, teacher in (teachers := _sections(tree, "teachers")).items():
        named = _texts({f"{prefix}extrapolate.": isinstance(teacher, dict) and teacher.get("extrapolate")}, "reference")
        models += [(key, owner, leaf) for key, owner, leaf in named if f"teachers.{owner[leaf]}." not in teachers]
    domains = {prefix: part for prefix, part in _sections(tree, "domains").items() if isinstance(part, dict)}
    splits = {f"{prefix}{key}.": part.get(key) for prefix, part in domains.items() for key in ("train", "eval", "test")}
    return models + _texts(splits, "dataset")


def _sections(tree: Tree, key: str) -> dict[str, Any]:
    return {f"{key}.{name}.": part for name, part in tree[key].items()} if isinstance(tree.get(key), dict) else {}


def _texts(owners: dict[str, Any], *keys: str) -> list[Place]:
    """The tree is not validated yet, so anything may be of the wrong type."""
    places: list[Place] = []
    for (prefix, owner), key in itertools.product(owners.items(), keys):
        if isinstance(owner, dict) and isinstance(owner.get(key), list):
            places += [(prefix + key, owner[key], index) for index in range(len(owner[key]))]
        elif isinstance(owner, dict) and key in owner:
            places.append((prefix + key, owner, key))
    return [(name, owner, key) for name, owner, key in places if isinstance(owner[key], str) and owner[key]]


def _explain(error: ErrorDetails) -> str:
    location = [str(part) for place, part in enumerate(error["loc"]) if place < 3 or not _is_kind(error["loc"], part)]
    # pydantic puts a variant's type into the location, where users do not write it.
    after = next((i + 1 for i, key in enumerate(location[:-1]) if (i, key) in VARIANT_KEYS), None)
    variant = location.pop(after) if after else None
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        message = "unknown key" + (f" for {variant}" if variant else "") + _suggestion(location[-1])
    elif error["type"] == "missing":
        message = "this key is required"
    elif error["type"] == "string_type" and location[-1].endswith("_template"):
        message = "should be text; put it in quotes"
    elif error["type"] in ("model_type", "model_attributes_type", "dict_type"):
        message = "should be a section of `key: value` pairs"
    return f"{'.'.join(location)}: {message}" if location else message


def _is_kind(location: tuple[int | str, ...], part: int | str) -> bool:
    """Whether a part only says that a task or a tool is code or a server."""
    return location[2] in ("task", "tools") and part in KINDS


def _suggestion(key: str) -> str:
    close = difflib.get_close_matches(key, _keys(Section), n=1, cutoff=0.75)
    return f" (did you mean {close[0]}?)" if close and close[0] != key else ""


def _keys(kind: type[Section]) -> set[str]:
    own = {key for key, field in kind.model_fields.items() if not field.exclude}
    return own.union(*map(_keys, kind.__subclasses__()))
