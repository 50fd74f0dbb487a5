"""Batches of cells from any source: a file, a directory, a stream or a table in memory.

Each reader is imported when it is needed, which keeps start-up fast.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import ParquetPart, RecordBatch
from nearkin.tables.formats.frames import read_frame
from nearkin.tables.formats.signatures import COMPRESSION_FORMATS, detect_format
from nearkin.tables.formats.summaries import drop_non_data_rows
from nearkin.tables.options import is_named_file, is_path

type Source = Any
"""Anything that `read_table` accepts. pandas is not a dependency, so its types cannot be named."""

_SAMPLE_BYTES = 1 << 18


def get_source_name(source: Source) -> str:
    if isinstance(source, ParquetPart):
        source = source.path
    if is_path(source):
        return "standard input" if str(source) == "-" else os.fspath(source)
    return "the table"


@contextlib.contextmanager
def _open_seekable(source: Source) -> Iterator[IO[bytes]]:
    """Open a regular file, or else a temporary copy of a stream."""
    file: IO[bytes]
    with contextlib.ExitStack() as stack:
        if is_named_file(source):
            file = stack.enter_context(open(source, "rb"))
            if os.path.isfile(source):
                yield file
                return
        else:
            file = sys.stdin.buffer if is_path(source) else source
        if isinstance(file.read(0), str):
            raise TypeError("Open the table in binary mode, so that its encoding can be detected.")
        copy = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _read_file(
    file: IO[bytes], context: ReaderContext, *, is_decompressed: bool = False
) -> Iterator[RecordBatch]:
    format_name = detect_format(file)
    if format_name in COMPRESSION_FORMATS:
        from nearkin.tables.formats.archives import is_zipped_workbook, open_archive

        if format_name == "zip" and is_zipped_workbook(file):
            format_name = "workbook"
        elif is_decompressed:
            format_name = "an archive inside an archive"
        else:
            with open_archive(file, format_name, context) as content:
                yield from _read_file(content, context, is_decompressed=True)
            return
    match format_name:
        case "text":
            from nearkin.tables.formats.delimited import read_delimited

            yield from drop_non_data_rows(read_delimited(file, context), context)
        case "workbook" | "xls":
            from nearkin.tables.formats.workbooks import read_workbook

            yield from drop_non_data_rows(read_workbook(file, context), context)
        case "JSON":
            from nearkin.tables.formats.json_files import read_json

            yield from read_json(file, context)
        case "Parquet" | "Feather":
            from nearkin.tables.formats.arrow import read_feather, read_parquet

            yield from (read_parquet if format_name == "Parquet" else read_feather)(file, context)
        case _:
            raise TableError(
                f"{context.source_name} is {format_name}, which nearkin does not read as a table. "
                "Convert it to CSV, JSON, Parquet, Feather or a workbook."
            )


def _find_parquet_parts(source: Source) -> list[ParquetPart] | None:
    if isinstance(source, ParquetPart):
        return [source]
    if isinstance(source, list) and source and isinstance(source[0], ParquetPart):
        return source
    if is_named_file(source) and os.path.isdir(source):
        from nearkin.tables.formats.arrow import list_parquet_parts

        return list_parquet_parts(Path(source))
    return None


def read_batches(source: Source, context: ReaderContext) -> Iterator[RecordBatch]:
    """Yield at least one batch."""
    if parts := _find_parquet_parts(source):
        from nearkin.tables.formats.arrow import read_parquet_parts

        yield from read_parquet_parts(parts, context)
    elif is_path(source) or (hasattr(source, "read") and not hasattr(source, "columns")):
        with _open_seekable(source) as file:
            yield from _read_file(file, context)
    else:
        yield from read_frame(source, context)


def estimate_row_count(source: Source) -> int | None:
    """Estimate a file's rows for a progress bar, or return None if that needs a full read."""
    if parts := _find_parquet_parts(source):
        return sum(part.row_count for part in parts)
    if not (is_named_file(source) and os.path.isfile(source)):
        return None
    with open(source, "rb") as file:
        format_name = detect_format(file)
        sample = file.read(_SAMPLE_BYTES)
    if format_name == "Parquet":
        from nearkin.tables.formats.arrow import list_parquet_parts

        return list_parquet_parts(Path(source))[0].row_count
    if format_name == "text" and sample:
        return sample.count(b"\n") * os.path.getsize(source) // len(sample)
    return None
