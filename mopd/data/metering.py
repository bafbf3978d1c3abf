"""Holds a Jinja template to the limits on time and size. Jinja's sandbox limits only what a template may touch.

One operation in C cannot be interrupted, so those that can make a huge value are measured before they run.
"""

import functools
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import Context, ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from mopd.base import limits

_SEQUENCES = (str, bytes, list, tuple)
_CONTAINERS = (list, tuple, dict)
# Filters and methods that make their result as wide as an argument says, and those that repeat an argument.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "expandtabs", "tojson", "wordwrap", "translate", "format", "format_map"}


class WorkError(ValueError):
    """A template passed a limit. The message goes after the template's name."""


class Meter:
    """Counts the work of the templates that are rendered in its block."""

    def __init__(self, messages: int = 0) -> None:
        self._seconds = limits.TEMPLATE_SECONDS + messages * limits.MESSAGE_SECONDS

    def __enter__(self) -> None:
        self._started, self._deadline = time.thread_time(), time.monotonic() + self._seconds
        self.written, self._token = 0, METER.set(self)

    def __exit__(self, *_: object) -> None:
        METER.reset(self._token)

    def tick(self) -> None:
        # The thread's own clock is the slower to read, and cannot be ahead of the other.
        if time.monotonic() > self._deadline and time.thread_time() - self._started > self._seconds:
            raise WorkError(
                f"runs past the limit of {round(self._seconds, 1):g} seconds for one row; shorten its loops"
            )


METER: ContextVar[Meter] = ContextVar("meter")


def metered(sandbox: SandboxedEnvironment, source: str) -> jinja2.Template:
    """Compiles a template that must be rendered under a Meter. It changes the sandbox, which serves no other."""
    sandbox.intercepted_binops = frozenset(_OPERATORS)
    sandbox.binop_table |= _OPERATORS
    sandbox.globals.pop("lipsum", None)
    sandbox.filters = {name: _metered_filter(name, function) for name, function in sandbox.filters.items()}
    sandbox.filters |= {function.__name__: function for function in (_each, _written, _made, _joined)}
    call = sandbox.call

    def metered_call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__dict__", {}).get("__wrapped__", function)  # The sandbox wraps `str.format`.
        METER.get().tick()
        if not isinstance(method, jinja2.Undefined) and isinstance(
            getattr(method, "__self__", None), str | bytes | int
        ):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _foresee("join", args[0], [method.__self__])
            else:  # Jinja passes a loop's variables to every call, under a name of its own.
                _foresee(method.__name__, method.__self__, [*args, *(kwargs[k] for k in kwargs if k[0] != "_")])
        return _made(call(context, function, *args, **kwargs))

    sandbox.call = metered_call  # type: ignore[method-assign]
    tree = _Instrument().visit(sandbox.parse(source)).set_environment(sandbox)
    # Jinja tries constant expressions as it compiles. With no meter they fail, and so are left for each rendering.
    return Context().run(sandbox.from_string, tree)


class _Instrument(NodeTransformer):
    """Sends what a template loops over, writes, joins or collects through the filters below."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(function: Callable[[Any], Any], value: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(value, function.__name__, [], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through(_each, node.iter)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Output):
            node.nodes = [through(_written, part) for part in node.nodes]
        elif isinstance(node, nodes.Concat):
            return through(_joined, nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return through(_made, node)
        return node


def _each(items: Iterable[Any]) -> Iterator[Any]:
    tick = METER.get().tick
    for item in items:
        tick()
        yield item


def _written(value: Any) -> Any:
    meter = METER.get()
    meter.written += _size(value)
    _allow(meter.written)
    return value


def _made(value: Any) -> Any:
    _allow(_size(value))
    return value


def _joined(parts: list[Any]) -> str:
    return "".join(map(str, _made(parts)))


def _metered_filter(name: str, function: Any) -> Any:
    at = int(hasattr(function, "jinja_pass_arg"))  # Such a filter takes Jinja's context before its value.

    @functools.wraps(function)
    def apply(*args: Any, **kwargs: Any) -> Any:
        METER.get().tick()
        if name == "join" and isinstance(args[at], Iterator):
            args = (*args[:at], list(args[at]), *args[at + 1 :])
        _foresee(name, args[at], [*args[at + 1 :], *kwargs.values()])
        made = function(*args, **kwargs)
        return _made(made) if isinstance(made, str) else made

    return apply


def _foresee(name: str, value: Any, arguments: Sequence[Any]) -> None:
    """Counts what a filter or a method is about to add to its value as written."""
    if not arguments or not (name in _PADDING or name in _REPEATING):
        return
    text = str(value) if name not in ("join", "tojson") and name not in _PADDING else ""
    is_format = name.startswith("format")
    # In a format, a number is a width only if the format says so.
    takes_width = re.search(r"%[-+ #0.\d]*\*|:[^{}]*\{", text) if is_format else name != "replace"
    widest = max(abs(given) if isinstance(given, int) and takes_width else _size(given) for given in arguments)
    if is_format:
        widths = sum(int(digits[:12]) for digits in re.findall(r"(?:%[-+ #]*|:[^{}\d]{0,5}|\d\.|%\.)(\d+)", text))
        growth = widths + (widest * (text.count("%") + text.count("{")) if takes_width or widest > 2**10 else 0)
    elif name == "replace":
        growth = text.count(str(arguments[0])) * (widest - _size(arguments[0]))
    elif name == "join":
        growth = widest * operator.length_hint(value)
    elif name == "tojson":
        growth = widest * _size(value, text_counts=False)
    elif name in ("indent", "expandtabs"):
        growth = widest * (text.count("\n") + text.count("\t") + 1)
    elif name in _REPEATING:
        growth = len(text) * max(map(_size, arguments))
    else:
        growth = widest
    meter = METER.get()
    meter.written += growth
    _allow(meter.written)


class _Measured(list[Any]):
    """Templates build a list by adding one item at a time, and to measure it each time would take quadratic time."""

    _size: int


def _add(left: Any, right: Any) -> Any:
    _allow(size := _size(left) + _size(right))
    if isinstance(total := left + right, list):
        total = _Measured(total)
        total._size = size
    return total


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _allow_bits(left.bit_length() + right.bit_length())
    for items, times in ((left, right), (right, left)):
        if isinstance(items, _SEQUENCES) and isinstance(times, int):
            METER.get().written += _size(items) * max(times, 0)
            _allow(METER.get().written)
    return left * right


def _power(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _allow_bits((left.bit_length() - 1) * right)
    return left**right


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        _foresee("format", left, right if isinstance(right, tuple) else [right])
    return left % right


_OPERATORS = {"+": _add, "*": _multiply, "**": _power, "%": _remainder}


def _size(value: Any, text_counts: bool = True) -> int:
    """About as many characters as the value prints, or fewer. A list may hold one long text many times."""
    if isinstance(value, str):
        return str.__len__(value) * text_counts  # A cell that encodes a list has that list's `len`.
    if not isinstance(value, _CONTAINERS):
        return 1
    if text_counts and isinstance(value, _Measured):
        return value._size
    METER.get().tick()
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return len(items) + sum([_size(item, text_counts) for item in items])


def _allow(characters: int) -> None:
    if characters > limits.TEMPLATE_CHARACTERS:
        raise WorkError(f"makes text past the limit of {limits.TEMPLATE_CHARACTERS:,} characters; have it write less")


def _allow_bits(bits: int) -> None:
    if 3 * bits > 10 * limits.TEMPLATE_DIGITS:
        raise WorkError(f"makes a number past the limit of {limits.TEMPLATE_DIGITS:,} digits; use smaller numbers")
