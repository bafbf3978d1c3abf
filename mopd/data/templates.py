"""A prompt or a reply made from a row's fields, by sandboxed Jinja. The fields' own text is never a template."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mopd.base.errors import InputError
from mopd.data.cells import Structured, for_template, is_null
from mopd.data.metering import Meter, WorkError, metered

# A template reads the whole row under this name, to reach columns whose names are not identifiers.
ROW = "row"


class _Absent(jinja2.StrictUndefined):
    """A field that this row lacks. A template may test for it with `if`, and may not print it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field called `items` or `values` comes before the method of that name."""
        held = obj.parsed() if isinstance(obj, Structured) else obj
        if isinstance(held, dict) and (attribute in held or attribute in ("items", "keys", "get")):
            return held[attribute] if attribute in held else super().getattr(held, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is str and isinstance(argument, int) and argument < 0:  # A row with no label often has -1.
            raise ValueError(f"the index {argument} would count from the end of {obj[:20]!r}")
        return super().getitem(obj, argument)


class Template:
    def __init__(self, key: str, source: str) -> None:
        """`key` is the template's config key, which error messages name."""
        self.key = key
        sandbox = _Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable)
        sandbox.filters |= {
            "tojson": _to_json,
            "join": _join,
            "default": _default,
            "d": _default,
            "int": _int,
            "float": float,
        }
        # Keep these helpers out of Jinja's globals, so that a column called `range` takes precedence.
        self._helpers, sandbox.globals = {name: sandbox.globals[name] for name in ("range", "dict", "namespace")}, {}
        try:
            tree = sandbox.parse(source)
            self._template = metered(sandbox, source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{key} is not valid Jinja: {error.message}") from error
        except (RecursionError, SyntaxError):  # Python compiles at most 20 nested blocks.
            raise InputError(f"{key} is nested too deeply; simplify it") from None
        self._names = meta.find_undeclared_variables(tree)
        whole = nodes.Name(ROW, "load")
        picked = [
            n.arg.value for n in tree.find_all(nodes.Getitem) if n.node == whole and isinstance(n.arg, nodes.Const)
        ]
        picked += [node.attr for node in tree.find_all(nodes.Getattr) if node.node == whole and node.attr != "get"]
        self.fields = {*(self._names - {ROW, *self._helpers}), *map(str, picked)}
        tested = {path for test in _tests(tree) for path in _paths(test)}
        # The paths into a row that it prints with no provision for an empty value.
        self.printed = {
            path
            for path in _paths(tree)
            if path[0] in self.fields and not any(path[: len(t)] == t or t[: len(path)] == path for t in tested)
        }
        self.slips = re.findall(r"(?<!\{)\{(\w+)\}", source)  # which may be fields with too few braces
        self._handles_blanks = bool(re.search(r"\b(default|or|if)\b", "".join(re.findall(r"\{[{%].*?[%}]\}", source))))
        if self.slips and not self._names:
            raise InputError(f"{key} reads no field; write {{{{ {self.slips[0]} }}}}, with two braces")

    def render(self, fields: Mapping[str, Any]) -> str:
        """Raises ValueError if the row does not suit the template."""
        values = {name: for_template(fields.get(name)) for name in self._names}
        whole = {name: for_template(value) for name, value in fields.items()} if ROW in values else None
        for name, value in values.items():
            if value is None:
                cure = f"fill it in, or write {{{{ {name} | default('') }}}}"
                values[name] = (
                    whole if name == ROW else self._helpers.get(name, _Absent(f"the row has no `{name}`; {cure}"))
                )
        try:
            with Meter():
                return self._template.render(values)
        except WorkError as error:
            raise ValueError(f"{self.key}: it {error}") from error
        except Exception as error:  # An expression may raise anything.
            raise ValueError(f"{self.key}: {error}") from error

    def reads_only_blanks(self, fields: Mapping[str, Any]) -> bool:
        values = (fields.get(name) for name in self.fields)
        return (
            bool(self.fields)
            and not self._handles_blanks
            and all(isinstance(value, str) and not value.strip() for value in values)
        )


def _paths(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    """The fields that this part of a template reads, each as far as it is spelt out: `a.b[0]` is (a, b, 0)."""
    if path := _path(node):
        yield path[path[0] == ROW :] or path
    else:
        # In `text.strip()`, the last name is a method's.
        is_method = isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr)
        for child in node.iter_child_nodes():
            yield from _paths(child.node if is_method and isinstance(child, nodes.Getattr) else child)


def _path(node: nodes.Node) -> tuple[str, ...]:
    if isinstance(node, nodes.Getattr):
        return (*head, node.attr) if (head := _path(node.node)) else ()
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return (*head, str(node.arg.value)) if (head := _path(node.node)) else ()
    return (node.name,) if isinstance(node, nodes.Name) else ()


def _tests(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The expressions that the template tests, or gives a default."""
    yield from (node.test for node in tree.find_all(nodes.If))
    yield from (node.test for node in tree.find_all(nodes.CondExpr))
    yield from (node.left for node in tree.find_all(nodes.Or))
    yield from (node.node for node in tree.find_all(nodes.Filter) if node.node and node.name in ("default", "d"))


def _printable(value: Any) -> Any:
    if is_null(value) or (callable(value) and not isinstance(value, jinja2.Undefined)):
        raise ValueError("it prints a value that the row does not have")
    if isinstance(value, list | dict):
        raise ValueError("it would print a list or an object as Python does; loop over it, or add `| tojson`")
    return value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Replaces Jinja's `tojson`, which is meant for HTML: it escapes < and &, and sorts the keys."""
    held = value.parsed() if isinstance(value, Structured) else value
    return json.dumps(held, ensure_ascii=False, indent=indent, default=str)


def _default(value: Any, other: Any = "", _boolean: bool = True) -> Any:
    """Replaces Jinja's `default`, so that an empty cell also counts as missing."""
    return other if isinstance(value, jinja2.Undefined) or is_null(value) or value == "" else value


def _int(value: Any) -> int:
    """Replaces Jinja's `int`, which silently turns anything that is not a number into 0."""
    return int(float(value)) if isinstance(value, str) and "." in value else int(value)


def _join(items: Any, between: str = "", attribute: str | None = None) -> str:
    if type(items) is str:
        raise ValueError("`join` was given text, and would put the separator between its letters")
    return between.join(str(_printable(item[attribute] if attribute else item)) for item in items)
