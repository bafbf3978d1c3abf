"""A digest of what a Python callable does, which is the same in every process and wherever the callable was written."""

import ast
import copyreg
import hashlib
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dis import get_instructions
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from mopd.tasks.code_files import code_files, is_installed

PLAIN = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
# What Python, pickle and pydantic keep in a class for themselves. Some of it holds addresses in memory.
BOOKKEEPING = re.compile(r"__(dict|weakref|module|firstlineno|slotnames|signature)__|_abc_impl|__pydantic_(?!fields__)")

# By id, each value that has been reached, which keeps the id in use, and its digest.
Seen = ChainMap[int, tuple[object, bytes]]


def digest_callable(function: object) -> str:
    """Covers its code, constants, defaults, closure and the globals that it uses, and the state of an object.

    The services import anything that has a module of its own, so that counts by the code in its files.
    """
    return _digest(function, ChainMap()).hex()


def _digest(value: Any, seen: Seen) -> bytes:
    if type(value) in PLAIN:
        text = value if isinstance(value, bytes) else (hex(value) if type(value) is int else ascii(value)).encode()
        return hashlib.sha256(type(value).__name__.encode() + text).digest()
    if id(value) not in seen:
        seen[id(value)] = value, b"a cycle"
        if isinstance(value, Set) or type(value) is dict:
            # Each member starts from the same knowledge, so that the order in which they come has no effect.
            members = value.items() if isinstance(value, dict) else value
            parts = sorted(_digest(member, seen.new_child()) for member in members)
        else:
            parts = [_digest(part, seen) for part in _parts(value)]
        seen[id(value)] = value, hashlib.sha256(b"".join([type(value).__name__.encode(), *parts])).digest()
    return seen[id(value)][1]


def _parts(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple):
        return list(value)
    if isinstance(value, ModuleType):
        return _module(value)
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags & CALLING_FLAGS
        return value.co_code, value.co_exceptiontable, value.co_consts, names, arguments
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            return [value.cell_contents]
        return ()
    if module := _home(value):
        return value.__qualname__, module
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, type):
        return value.__name__, value.__bases__, {k: v for k, v in vars(value).items() if not BOOKKEEPING.match(k)}
    return _state(value)


def _module(module: ModuleType) -> list[str]:
    file = getattr(module, "__file__", None)
    files = code_files(module.__name__) if file and not is_installed(Path(file)) else {}
    with suppress(OSError, SyntaxError, ValueError):  # The services cannot import it either, and say so.
        return [module.__name__, *(ast.dump(ast.parse(path.read_bytes())) for path in files.values())]
    return [module.__name__]


def _home(value: Any) -> ModuleType | None:
    """The module from which another process imports this function or class, if one does."""
    with suppress(Exception):  # An object's own `__getattr__` may raise anything.
        found = module = sys.modules[value.__module__]
        for name in value.__qualname__.split("."):
            found = getattr(found, name)
        return module if found is value and module.__name__ != "__main__" else None
    return None


def _function(function: FunctionType) -> Iterable[object]:
    if function.__globals__.get("__name__") != "__main__" and is_installed(Path(function.__code__.co_filename)):
        return function.__code__, function.__closure__  # A library's wrapper has the user's function in its closure.
    used = {name: function.__globals__[name] for name in _globals(function.__code__) if name in function.__globals__}
    # A tool's description is made from its docstring and its annotations.
    described = function.__doc__, function.__annotations__
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, function.__closure__, used, described, vars(function)


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, CodeType) else ()


def _state(value: Any) -> Iterable[object]:
    """What pickle would send of an object. One that it cannot send counts by its class alone."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        return type(value), value.__wrapped__
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    # A library's own instance, such as the generator behind `random.choice`, has other state in each process.
    library = sys.modules.get(type(value).__module__)
    if is_installed(Path(getattr(library, "__file__", None) or "")):
        for name in (name for name, member in vars(library).items() if member is value):
            return type(value), name
    with suppress(Exception):  # An object's own methods may raise anything.
        if type(value).__module__ == "torch" and hasattr(value, "untyped_storage"):
            return value.detach().tolist(), str(value.dtype)  # torch would pickle the address of the memory too.
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return type(value), dict(value) if isinstance(value, Mapping) else None
