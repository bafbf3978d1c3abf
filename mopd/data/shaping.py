"""Gives a stored row the fields that the rest of mopd reads: `prompt` or `messages`, `completion`, `label`, `system`
and `tools`. Its images go into the messages that show them.

They are copied in beside the row's own, since the fields are all that evaluation sends to another service.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mopd.base.errors import InputError
from mopd.config import DomainConfig
from mopd.config.domains import MEDIA_COLUMN, OTHER_NAMES, UNREAD
from mopd.config.servers import OpenEnvConfig
from mopd.data.cells import is_blank, is_null
from mopd.data.columns import adopt, schemas
from mopd.data.image_rows import attach, has_marks, has_own_images, image_columns, listed
from mopd.data.image_sources import find, names_image
from mopd.data.images import IMAGES, Image
from mopd.data.layouts import alpaca_prompt, from_sharegpt
from mopd.data.messages import IGNORED, NOT_IMAGES, OTHER_TOOLS, SERVED, UNTEMPLATED, read_tools
from mopd.data.row import Row, dig
from mopd.data.templates import Template
from mopd.environments import ENVIRONMENTS
from mopd.servers.tools import offered
from mopd.tasks import TASKS

PROMPT_COLUMNS = ("prompt", "messages", "conversations", "instruction")
REPLY_COLUMNS = ("completion", "output", "response", "label")


class Shaper:
    def __init__(self, domain: DomainConfig, finder: Callable[[str, str], Image] | None = None) -> None:
        """`finder` takes what a row says of an image, and the name of its file."""
        self._find = finder or functools.partial(find, fetches=domain.fetch_images)
        paths: dict[str, str] = domain.fields.model_dump(exclude_none=True)
        sources = {"prompt": domain.prompt_template, "completion": domain.completion_template}
        self._templates = {key: Template(f"{key}_template", text) for key, text in sources.items() if text}
        if (prompt := self._templates.get("prompt")) and "{{" not in str(domain.prompt_template):
            raise InputError("prompt_template gives every row the same prompt; write a field as {{ name }}")
        self._paths, self._system, self._untemplated = paths, domain.system_prompt, not domain.apply_chat_template
        self._ignored, self._has_own_task = domain.ignore_columns, domain.task not in (None, *TASKS, *ENVIRONMENTS)
        self._tools = [tool.schema for tool in offered(domain.tools)]
        self._is_served = isinstance(domain.task, OpenEnvConfig)
        self._named = {**paths, **{key: key for key in self._templates}}
        # If the reply's template reads `label`, that column is an input, such as a class number, and not the answer.
        reply = self._templates.get("completion")
        self._reply_is_label = bool(reply and "label" in reply.fields and "label" not in paths and domain.task in TASKS)

        def heads(*names: str) -> set[str]:
            return {*names, *(name.partition(".")[0] for name in names)}

        asked = [paths[key] for key in ("prompt", "messages") if key in paths]
        # For the CSV reader: the columns that identify the header line, those that are used without a template, and all
        # those that may be read.
        self.prompt_columns = prompt.fields if prompt else heads(*asked or PROMPT_COLUMNS)
        templated = {field for template in self._templates.values() for field in template.fields}
        self.layout_columns = {*paths.values(), *PROMPT_COLUMNS, *REPLY_COLUMNS} - templated
        hint = [domain.hint.field] if domain.hint else []
        others = ("system", "tools", "input", "context", *OTHER_NAMES, *UNREAD)
        self.columns = templated | heads(*self.layout_columns, *hint, *others)
        self.table_view = tuple(map(frozenset, (self.prompt_columns, self.layout_columns, self.columns)))
        # The config says what becomes of these columns.
        self.placed = {*templated, *heads(*paths.values(), *hint, *domain.filter), *self._ignored}
        self._other_names = [c for c, name in OTHER_NAMES.items() if c not in self.placed and name not in self._ignored]
        # A column that the config reads as text is no image, whatever its name.
        self._not_media = {_singular(name) for name in (*templated, *heads(*paths.values(), *hint), *self._ignored)}
        self.names_images = IMAGES in paths

    def check_fields(self, source: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Refuses a template that reads a field which no row has, even only in a test, since that must be a typo.

        It also refuses one that prints a field which is empty in every row.
        """
        missing = {field: t.key for t in self._templates.values() for field in t.fields if field not in self._paths}
        wanted = self._paths.get(IMAGES)  # A row may have no images, so a typo shows only in that none has any.
        empty = {path: template.key for template in self._templates.values() for path in template.printed}
        seen: dict[str, Any] = {}
        for fields in rows:
            seen |= fields
            wanted = wanted if wanted and dig(fields, wanted) is None else None
            for template in self._templates.values():
                if slip := next((name for name in template.slips if name in seen), None):
                    raise InputError(f"{template.key} has {{{slip}}}; write {{{{ {slip} }}}}, with two braces")
            empty = {path: key for path, key in empty.items() if self._is_empty(fields, path)}
            if missing.keys() <= seen.keys() and not empty and not wanted:
                return
        if wanted:
            raise InputError(
                f"{source}: no row has `{wanted}` (the rows have: {', '.join(seen)[:300]}); correct `fields.images`"
            )
        if missing.keys() <= seen.keys():
            raise InputError(
                f"{source}: {empty[min(empty)]} prints `{'.'.join(min(empty))}`, which is empty in every row; "
                "fill it in, or take it out of the template"
            )
        field = min(missing.keys() - seen.keys())
        raise InputError(
            f"{source}: {missing[field]} reads `{field}`, which no row has (the rows have: {', '.join(seen)[:300]}); "
            "correct the template, or the names of the file's columns"
        )

    def row(self, file: str, place: str, fields: dict[str, Any], texts: dict[str, str], may_show: bool) -> Row:
        """`texts` receives what the templates make of the row. If it has that already, they are not rendered.

        Without `may_show`, its messages are known to have no images, and are not searched.
        """
        where = f"{file}, {place}"
        try:
            columns = self._columns_of_images(fields) if _media_columns(tuple(fields)) else []
            if self._paths:
                fields |= {key: dig(fields, path) for key, path in self._paths.items()}
            if self._templates:
                texts |= {key: self._render(key, fields) for key in self._templates if key not in texts}
                fields |= texts
                if self._reply_is_label:
                    fields["label"] = fields["completion"]
            if not fields.keys().isdisjoint(self._other_names):
                adopt(fields, self._other_names)
            self._from_other_layouts(fields)
            if columns or self.names_images or (may_show and has_own_images(fields)):
                self._attach_images(file, fields, columns)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        if self._ignored:
            fields[IGNORED] = list(self._ignored)
        row = Row(where, fields, self._named)
        if self._system and not row.system:
            fields["system"] = self._system
            if self._ignored:
                fields[IGNORED] = [column for column in self._ignored if column != "system"]
        if self._tools:
            if (own := row.column("tools")) not in (None, "", "[]", []) and read_tools(own) != self._tools:
                fields[OTHER_TOOLS] = True
            fields["tools"] = self._tools
            if self._ignored:
                fields[IGNORED] = [column for column in fields[IGNORED] if column != "tools"]
        if self._untemplated:
            fields[UNTEMPLATED] = True
        if self._is_served:
            fields[SERVED] = True
        return row

    def _is_empty(self, fields: Mapping[str, Any], path: tuple[str, ...]) -> bool:
        """A value that is missing is not empty: the template refuses it in its own row."""
        value = dig(fields, self._paths[path[0]]) if path[0] in self._paths else fields.get(path[0])
        value = dig(value, ".".join(path[1:])) if path[1:] else value
        return not is_null(value) and is_blank(value)

    def _columns_of_images(self, fields: dict[str, Any]) -> list[str]:
        """Refuses any other column of images, audio or video that would not reach the model."""
        media = (column for column in _media_columns(tuple(fields)) if _singular(column) not in self._not_media)
        filled, read = [c for c in media if not is_blank(fields[c])], () if self.names_images else image_columns(fields)
        if column := next((column for column in filled if column not in read), None):
            cure = f"set the domain's `fields.images: {column}`" if column[0] in "iI" else "remove such rows"
            raise ValueError(
                f"the model would not get the row's `{column}`, since mopd gives it only text and one column of "
                f"images; {cure}, or set `ignore_columns: [{column}]` if the column is not meant for the model"
            )
        return filled

    def _attach_images(self, file: str, fields: dict[str, Any], columns: list[str]) -> None:
        has_own = has_own_images(fields)
        if self.names_images:
            columns = [] if is_blank(fields[IMAGES]) else [IMAGES]
        elif not (has_own or any(names_image(listed(fields[c]), file) for c in columns) or has_marks(fields)):
            fields[NOT_IMAGES], columns = columns[0], []
        try:
            if columns or has_own:
                attach(fields, columns, lambda text: self._find(text, file))
        except ValueError as error:
            if self.names_images or has_own or has_marks(fields):
                raise
            cure = f"If `{columns[0]}` is not meant for the model, set the domain's `ignore_columns: [{columns[0]}]`"
            raise ValueError(f"{error}. {cure}") from error

    def _render(self, key: str, fields: dict[str, Any]) -> str:
        template = self._templates[key]
        text = template.render(fields)
        if template.reads_only_blanks(fields):
            raise ValueError(f"`{min(template.fields)}` is empty; fill it in, or remove the row")
        return text

    def _from_other_layouts(self, fields: dict[str, Any]) -> None:
        if fields.get("messages") is not None:
            fields["messages"] = from_sharegpt(fields["messages"])
            return
        has_prompt = fields.get("prompt") is not None or "prompt" in self._named or "messages" in self._named
        try:
            if fields.get("conversations") is not None and not (has_prompt and fields.get("completion") is not None):
                fields["messages"] = from_sharegpt(fields["conversations"])
                if tools := schemas(fields.get("tools")):
                    fields["tools"] = tools
            elif isinstance(fields.get("instruction"), str):
                if not has_prompt:
                    fields["prompt"] = alpaca_prompt(
                        fields | {"history": None} if "history" in self._ignored else fields
                    )
                replies = [fields[key] for key in ("output", "response") if fields.get(key) is not None]
                reply = min(replies, key=is_blank, default=None)  # the first that is not empty
                if fields.get("completion") is None and "completion" not in self._named and reply is not None:
                    fields["completion"] = reply
        except ValueError:
            if not (has_prompt or self._has_own_task):  # An environment may use these columns differently.
                raise


@functools.lru_cache(maxsize=256)
def _media_columns(columns: tuple[str, ...]) -> list[str]:
    return list(filter(MEDIA_COLUMN.fullmatch, columns))


def _singular(column: str) -> str:
    return column.lower().removesuffix("s")
