"""Parquet and Arrow. Each file keeps its own column types, and its rows come out as they would from JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from mopd.base import limits
from mopd.config.domains import OTHER_NAMES
from mopd.data.images import data_url, media_type
from mopd.data.rows import PAGE_BYTES, PAGE_ROWS, too_long
from mopd.data.selection import Selection

BATCH_ROWS = 16 * PAGE_ROWS
NUMBER = "mopd:row"
TOOL_COLUMNS = ["tools", *(column for column, name in OTHER_NAMES.items() if name == "tools")]


def pages(path: Path, selection: Selection, name: str) -> Iterator[tuple[int, bytes]]:
    # A row group may be the whole file, so it is not read ahead.
    with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
        size = _batch_rows(name, file.metadata)
        yield from _pages(name, file.iter_batches(size, use_threads=False), selection)


def arrow_pages(path: Path, selection: Selection, name: str) -> Iterator[tuple[int, bytes]]:
    """`datasets` writes Arrow's stream format, and pandas and Polars its file format."""
    with path.open("rb") as stream:
        if stream.peek().startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(stream)
            yield from _pages(name, map(file.get_batch, range(file.num_record_batches)), selection)
        else:
            yield from _pages(name, pyarrow.ipc.open_stream(stream), selection)


def _batch_rows(name: str, metadata: Any) -> int:
    """Fewer rows are read together if they are long. The footer gives each group's size before it is decompressed."""
    first, widest = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size = sum(group.column(index).total_uncompressed_size for index in range(group.num_columns))
        if (widest := max(widest, size // max(1, group.num_rows))) > limits.ROW_CHARACTERS:
            raise too_long(f"{name}, row {first}" + " or one after it" * (group.num_rows > 1))
        first += group.num_rows
    return max(1, min(BATCH_ROWS, 16 * PAGE_BYTES // widest))


def _pages(name: str, batches: Iterable[Any], selection: Selection) -> Iterator[tuple[int, bytes]]:
    count = 0
    for batch in filter(len, batches):
        numbers = pyarrow.array(range(count + 1, count + len(batch) + 1))
        count += len(batch)
        batch = pyarrow.record_batch([*map(_plain, batch.columns), numbers], [*batch.schema.names, NUMBER])
        batch.validate(full=True)
        if selection.wanted:
            batch = batch.filter([selection.keeps(row) for row in _deciding(batch, selection)])
        for page in _slices(name, batch):
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, page.schema) as writer:
                writer.write_batch(page)
            yield len(page), sink.getvalue().to_pybytes()


def _slices(name: str, batch: Any) -> Iterator[Any]:
    if len(batch) == 1 and batch.nbytes > limits.ROW_CHARACTERS:
        raise too_long(f"{name}, row {batch[NUMBER][0]}")
    if len(batch) > PAGE_ROWS or (len(batch) > 1 and batch.nbytes > PAGE_BYTES):
        step = -(-len(batch) // 2) if len(batch) <= PAGE_ROWS else PAGE_ROWS
        for start in range(0, len(batch), step):
            yield from _slices(name, batch.slice(start, step))
    elif len(batch):
        yield batch


def read_page(page: bytes, part: slice) -> Iterator[tuple[str, dict[str, Any]]]:
    for row in _rows(pyarrow.ipc.open_stream(page).read_next_batch()[part]):
        # A struct column gives every tool's schema, and every call's arguments, the keys of all the others.
        for column in (column for column in TOOL_COLUMNS if isinstance(row.get(column), list)):
            row[column] = _without_nulls(row[column])
        for messages in (row[key] for key in ("messages", "prompt", "completion") if isinstance(row.get(key), list)):
            for message in (message for message in messages if isinstance(message, dict) and message.get("tool_calls")):
                message["tool_calls"] = _without_nulls(message["tool_calls"])
        yield f"row {row.pop(NUMBER)}", row


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _deciding(batch: Any, selection: Selection) -> Iterator[dict[str, Any]]:
    """The rows with only the columns that the filter reads, since making Python objects is the slow part."""
    names = batch.schema.names[:-1]
    read = [name for name in names if any(f"{path}.".startswith(f"{name}.") for path in selection.wanted)]
    blank = dict.fromkeys(names)
    return (blank | row for row in _rows(batch.select(read))) if read else (blank for _ in range(len(batch)))


def _rows(batch: Any) -> list[dict[str, Any]]:
    if not any(re.search("binary|map<|date|time|decimal|duration|extension", str(kind)) for kind in batch.schema.types):
        return list(batch.to_pylist())
    return list(json.loads(json.dumps(batch.to_pylist(maps_as_pydicts="lossy"), default=_text)))


def _plain(column: Any) -> Any:
    """Converts a column to a plain type. Dictionaries would be copied into every page, and Python lacks nanoseconds."""
    if pyarrow.types.is_string_view(column.type):  # A view's whole buffer would be copied into every page too.
        return column.cast(pyarrow.large_string())
    if pyarrow.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.cast(pyarrow.string()) if pyarrow.types.is_temporal(column.type) else column


def _text(value: object) -> str:
    if not isinstance(value, bytes):
        return str(value)
    return data_url(value) if media_type(value) else value.decode(errors="replace")
