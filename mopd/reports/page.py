"""Fills a template. Everything that goes in is escaped, and a page may load and run nothing."""

from pathlib import Path
from typing import Any

import jinja2

from mopd.base.errors import InputError
from mopd.base.run_folder import write_text
from mopd.base.terminal import printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mopd.reports"),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,  # A macro's output is a subclass.
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def write_page(path: Path, template: str, **content: Any) -> None:
    try:
        write_text(path, _TEMPLATES.get_template(template).render(content))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
