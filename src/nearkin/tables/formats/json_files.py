"""JSON documents and JSON Lines."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, TextIO

import numpy as np

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import RecordBatch
from nearkin.tables.formats.decoding import iterate_lines, open_text
from nearkin.tables.formats.frames import (
    create_batch,
    is_record_list,
    read_frame,
    transpose_records,
)

BATCH_CHARACTERS = 1 << 22

_MAX_FIRST_LINE_LENGTH = 1 << 20
_COMMENT_LINE = re.compile(r"^(?:#|//|```).*", re.MULTILINE)


def _parse_json(content: str, first_line: int, context: ReaderContext) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        location = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise TableError(
            f"{context.source_name} is invalid JSON at {location}: {error.msg}."
        ) from None
    except (RecursionError, ValueError) as error:  # too deep, or an integer too long
        raise TableError(f"{context.source_name} cannot be read as JSON: {error}.") from None


def _count_mixed_columns(columns: Iterable[Iterable[Any]]) -> int:
    return sum(
        len({isinstance(value, str) for value in column if value is not None}) > 1
        for column in columns
    )


def _is_keyed_by_row(document: dict[str, Any]) -> bool:
    """Return whether an object of objects maps ids to records, rather than names to columns."""
    records = list(document.values())
    if not records or not all(isinstance(record, dict) for record in records):
        return False
    columns = transpose_records(records)
    if all(map(str.isdigit, columns)):
        return False
    if all(map(str.isdigit, document)):
        return True
    return _count_mixed_columns(columns.values()) < _count_mixed_columns(map(dict.values, records))


def _unwrap_table(document: Any, context: ReaderContext) -> Any:
    """Return the records or columns in a document, in any orientation that has column names."""
    if isinstance(document, dict):
        record_lists = [value for value in document.values() if is_record_list(value)]
        if len(record_lists) == 1 and len({type(value) for value in document.values()}) > 1:
            return record_lists[0]
        if len(record_lists) == len(document) == 1:
            return record_lists[0]
        if _is_keyed_by_row(document):
            return [{"index": key} | record for key, record in document.items()]
        if document.keys() - {"index"} != {"columns", "data"}:
            return document
        names, rows = document["columns"], document["data"]
        if (
            isinstance(names, list)
            and isinstance(rows, list)
            and all(isinstance(row, list) and len(row) == len(names) for row in rows)
        ):
            return {str(name): [row[index] for row in rows] for index, name in enumerate(names)}
    if not is_record_list(document):
        raise TableError(
            f"{context.source_name} is JSON, but not an array of objects or an object of columns."
        )
    return document


def _iterate_records(text: TextIO, context: ReaderContext) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record of a JSON Lines file with its line."""
    text.seek(0)
    for line, content in enumerate(iterate_lines(text, context), 1):
        if content.strip() and not _COMMENT_LINE.match(content):
            record = _parse_json(content.rstrip("\n"), line, context)
            if not isinstance(record, dict):
                raise context.create_line_error(line, "is not a JSON object.")
            yield line, record


def _read_json_lines(text: TextIO, context: ReaderContext) -> Iterator[RecordBatch]:
    context.row_term = "line"
    # A record omits its missing values, so the columns are known only after a first pass.
    keys: dict[str, None] = {}
    record_count = 0
    for _, record in _iterate_records(text, context):
        keys |= dict.fromkeys(record)
        record_count += 1
        context.check_column_count(len(keys))
    names = dict(zip(context.check_names(keys), keys, strict=True))
    batch_length = max(1, BATCH_CHARACTERS * record_count // text.buffer.tell())
    for pairs in itertools.batched(_iterate_records(text, context), batch_length, strict=False):
        lines, records = zip(*pairs, strict=True)
        columns = {name: [record.get(key) for record in records] for name, key in names.items()}
        yield dataclasses.replace(create_batch(columns), lines=np.array(lines))


def read_json(file: IO[bytes], context: ReaderContext) -> Iterator[RecordBatch]:
    """Yield at least one batch. A document is read whole, and JSON Lines in batches."""
    with open_text(file, context) as text:
        first_lines = (
            _COMMENT_LINE.sub("", text.read(_MAX_FIRST_LINE_LENGTH)).strip().split("\n", 1)
        )
        first_line = first_lines[0].rstrip()
        if len(first_lines) > 1 and first_line.startswith("{") and first_line.endswith("}"):
            yield from _read_json_lines(text, context)
        else:
            text.seek(0)
            document = _parse_json(_COMMENT_LINE.sub("", text.read()), 1, context)
            yield from read_frame(_unwrap_table(document, context), context)
