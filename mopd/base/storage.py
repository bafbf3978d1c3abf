"""Opens URLs through fsspec, and explains failures without revealing credentials."""

import os
import re
from typing import Any
from urllib.parse import quote

import fsspec

from mopd.base.errors import InputError
from mopd.base.locations import shown
from mopd.base.secrecy import VARIABLE, known_variables, redact

SILENCE_SECONDS = 60


def filesystem(url: str) -> tuple[Any, str]:
    """The URL's file system, and its path there. No listing is cached, since other processes write too."""
    url = with_variables(url)
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("http://", "https://")):
        import aiohttp

        # Send a signed query unchanged. Time out on silence only, since a large file can take any time.
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        options |= {"encoded": "?" in url, "client_kwargs": {"timeout": timeout}}
    found, path = fsspec.core.url_to_fs(url, **options)
    return found, path


def with_variables(url: str) -> str:
    """Fills in each `${NAME}` in the credentials and the query. No other part has any, so `shown` leaves none."""

    def value(found: re.Match[str]) -> str:
        if not (text := os.environ.get(found[1], "").strip()):
            raise InputError(f"the URL {shown(url)} names the environment variable {found[1]}, which is not set")
        known_variables.add(found[1])
        return text

    def escaped(credentials: re.Match[str]) -> str:
        return VARIABLE.sub(lambda found: quote(value(found), safe=":"), credentials[0])

    place, mark, query = url.partition("?")
    return re.sub(r"^[^/]*//[^/]*@", escaped, place) + mark + VARIABLE.sub(value, query)


def explain(error: BaseException, location: str) -> str:
    """Describes an error from any file system, without the credentials of the URL that it may quote."""
    if isinstance(error, FileNotFoundError):
        return error.strerror or "no such file or bucket"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return redact(" ".join(str(text).replace(location, shown(location)).split()))
