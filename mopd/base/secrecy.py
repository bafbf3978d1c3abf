"""What counts as a secret, and how it is kept out of everything that mopd writes, prints or shows to a model."""

import functools
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<redacted>"
# Shorter values would match ordinary words and numbers.
SHORTEST = 8
# Stands for an environment variable in a URL's user name, password or query.
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# A URL's user name and password. The second form is for a password whose slash was not escaped.
CREDENTIALS = re.compile(r"""(?<=://)(?:[^/\s"]+|[^/\s":\[]*:(?!\d*/)[^\s"@]{1,256})(?=@)""")

_SECRET_VARIABLE = re.compile(
    r"(TOKEN|PASSWORD|PASSWD|SECRET|(_|API)KEYS?|_PASS|_PAT)(_?\d+)?$|(^|_)SECRET_(?!(FILE|PATH|DIR|NAME)$)", re.I
)
# Such a value in a variable like PROMPT_KEY or EOS_TOKEN is a column's name, a placeholder or a special token.
_ORDINARY = re.compile(r"(?i:(?!\w*secret)\w*(?:key|token))=(?:[a-z]{,12}|(?=.{,16}$)[a-z]+(?:[_-][a-z]+)+|<.{,30}>)")
_QUERY = re.compile(r"""(://[^\s"?]{1,2048}\?)[^\s"\\]*=[^\s"\\]*""")
# The group is the secret. `make chart-schema` gives the chart these patterns and keys, so Go must read them too.
IN_URL = (
    r"://[^/:]*:([^/]+)@|^https?://([^/:@]{16,}):?@",
    r"(?i)[?&][^=&]*(?:sig|token|key|secret|password|credential|auth)[^=&]*=([^&]+)|[?&][^=&]*=([^&]{20,})",
)
IN_ARGUMENTS = (
    r"(?i)(?:(?:api|access|auth|hf|secret)[-_]?(?:key|token)|secret|password|--token|(?-i:_TOKEN)|bearer)"
    r"""\\?["=: ,]+\\?"?([^"\\ ,:=}\]$][^"\\ ,}\]]{5,})"""
)
ARGUMENT_KEYS = ("flags", "command", "options")
LOCATION_KEYS = ("train", "eval", "test", "mirror", "redis_url", "mcp", "openenv")

# What the configs of this process have shown to be secret: values, and the names of environment variables.
known_values: set[str] = set()
known_variables: set[str] = set()
Learnt = tuple[list[str], list[str]]


def hide(value: Any) -> Any:
    """Replaces each secret in a JSON value's texts. The rest stays as it is, so a model may read it."""
    if isinstance(value, dict):
        return {hide(key): hide(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(hide, value))
    return _replaced(value, _recent_spellings(for_model=True)) if isinstance(value, str) else value


def redact(text: str, secrets: list[str] | None = None) -> str:
    """Also hides the credentials and the query of any URL, as suits an error. Cut the text only afterwards.

    `secrets` are hidden in addition to those that are known.
    """
    return _without_credentials(_replaced(text, [*(secrets or ()), *_spellings()]))


def redact_line(line: str) -> str:
    """`redact` for a busy log."""
    return _without_credentials(_replaced(line, _recent_spellings()))


def guard_output() -> None:
    """Hides secrets in whatever this process prints from now on, which includes what the user's code prints."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Guarded | None):
            setattr(sys, name, _Guarded(stream))


def learn(tree: Any) -> None:
    """Notes the secrets that a config holds or names. The tree need not be valid."""
    known_values.update(secret for _, secret in literal_secrets(tree))
    for key, text in _texts(tree):
        if key.endswith("_key_env"):
            known_variables.add(text)
        elif key.rpartition(".")[2] in LOCATION_KEYS:
            known_variables.update(VARIABLE.findall(text))


def learnt() -> Learnt:
    """For a child process that reads no config itself, which passes it to `inherit`."""
    return list(known_values), list(known_variables)


def inherit(values: Iterable[str], variables: Iterable[str]) -> None:
    known_values.update(values)
    known_variables.update(variables)


def literal_secrets(tree: Any) -> Iterator[tuple[str, str]]:
    """The secrets that are written out in a config, each with its dotted key."""
    for key, text in _texts(tree):
        if (leaf := key.rpartition(".")[2]) in LOCATION_KEYS:
            yield from ((key, secret) for secret in _in_url(text))
        elif leaf in ARGUMENT_KEYS:
            yield from ((key, secret) for secret in re.findall(IN_ARGUMENTS, text))


def _texts(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Arguments come as one text of JSON, since a secret is known by the argument before it."""
    if key.rpartition(".")[2] in ARGUMENT_KEYS and not key.rpartition(".")[0].endswith(("domains", "teachers")):
        yield key, json.dumps(tree, default=str, skipkeys=True)
    elif isinstance(tree, dict):
        for name, branch in tree.items():
            yield from _texts(branch, f"{key}.{name}".removeprefix("."))
    elif isinstance(tree, list | tuple):
        if key.endswith(".mcp"):  # It is a command, and any of its words may be a URL.
            yield from _texts(tree, f"{key}.command")
        for branch in tree:
            yield from _texts(branch, key)
    elif isinstance(tree, str):
        yield key, tree


def _in_url(text: str) -> list[str]:
    if "://" not in text:
        return []
    found = (groups for pattern in IN_URL for groups in re.findall(pattern, VARIABLE.sub("", text)))
    return [secret for groups in found for secret in groups if secret]


def _spellings(for_model: bool = False) -> list[str]:
    """Longest first, so that no secret that contains another is left half hidden."""
    secrets = set(known_values)
    for name, value in os.environ.items():
        if not for_model or name in known_variables or not _ORDINARY.fullmatch(f"{name}={value}"):
            secrets.update(_in_variable(name, value, name in known_variables))
    return sorted({spelling for secret in secrets for spelling in _spell(secret)}, key=len, reverse=True)


def _recent_spellings(for_model: bool = False) -> list[str]:
    """Reading the environment is slow. This notices a new variable at once, and a changed one within a second."""
    return _spellings_at((len(os.environ), len(known_values), len(known_variables), int(time.monotonic())), for_model)


@functools.lru_cache(2)
def _spellings_at(_moment: object, for_model: bool) -> list[str]:
    return _spellings(for_model)


@functools.lru_cache(4096)
def _in_variable(name: str, value: str, is_known: bool) -> list[str]:
    if is_known or _SECRET_VARIABLE.search(name):
        return [value.strip(), *_in_url(f"://?{value.strip()}" if is_known else value.strip())]
    return _in_url(value)  # such as DATABASE_URL or HTTPS_PROXY


@functools.lru_cache(4096)
def _spell(secret: str) -> set[str]:
    """The secret as Python, JSON and URLs write it."""
    if len(secret) < SHORTEST:
        return set()
    data = secret.encode(errors="surrogateescape")
    in_json = (json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False))
    spellings = {secret, repr(secret)[1:-1], *in_json, quote(data), quote(data, safe=""), quote_plus(data)}
    return {spelling for spelling in (*spellings, unquote(secret)) if len(spelling) >= SHORTEST}


def _replaced(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _without_credentials(text: str) -> str:
    return _QUERY.sub(rf"\1{HIDDEN}", CREDENTIALS.sub(HIDDEN, text)) if "://" in text else text


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(_replaced(text, _recent_spellings()) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
