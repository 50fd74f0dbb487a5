"""Parquet files and directories, Feather files, and Arrow data in memory.

PyArrow decodes these. Polars cannot open files with geometry or fixed UTC offsets, clamps INT96
dates, decodes a row group whole, and can abort the process on a damaged file.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import (
    ParquetPart,
    RecordBatch,
    choose_batch_length,
    create_categorical,
    estimate_row_size,
    number_rows,
)
from nearkin.tables.names import is_unnamed_index
from nearkin.utils.dataset_files import PARQUET_SUFFIXES, list_dataset_files, parse_hive_partitions

_MAX_DECIMAL_PRECISION = 38
_READ_BUFFER_BYTES = 1 << 16


def _has_polars_equivalent(dtype: pa.DataType) -> bool:
    if pa.types.is_timestamp(dtype):
        return not re.match("[+-]", dtype.tz or "")
    if pa.types.is_decimal(dtype):
        return dtype.precision <= _MAX_DECIMAL_PRECISION and dtype.bit_width <= 128
    if (
        pa.types.is_union(dtype)
        or pa.types.is_interval(dtype)
        or pa.types.is_run_end_encoded(dtype)
    ):
        return False
    return all(_has_polars_equivalent(dtype.field(index).type) for index in range(dtype.num_fields))


def convert_arrow_array(array: pa.Array) -> pl.Series:
    """Convert an array of any type. What Polars lacks becomes text, or else opaque nulls."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        levels = convert_arrow_array(array.dictionary)
        return create_categorical(levels, pl.Series(array.indices))
    if _has_polars_equivalent(array.type):
        return pl.Series(array)
    if pa.types.is_timestamp(array.type) or pa.types.is_decimal(array.type):
        return pl.Series(array.cast(pa.string()))
    return pl.repeat(None, len(array), dtype=pl.Binary, eager=True)


def _convert_batches(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], context: ReaderContext
) -> Iterator[RecordBatch]:
    """Yield at least one batch."""
    names = context.check_names(schema.names)
    index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
    index_names = [name for name in index_columns if isinstance(name, str)]

    def convert_batch(arrays: Sequence[pa.Array], start: int) -> RecordBatch:
        columns = {}
        level_orders = {}
        for name, array in zip(names, arrays, strict=True):
            array.validate(full=True)  # Polars trusts offsets and UTF-8
            columns[name] = convert_arrow_array(array)
            if pa.types.is_dictionary(array.type) and array.type.ordered:
                level_orders[name] = convert_arrow_array(array.dictionary)
        cells = pl.DataFrame(columns)
        lines = number_rows(start, len(cells))
        return RecordBatch(cells, lines, level_orders=level_orders, index_names=index_names)

    row_count = 0
    for batch in batches:
        if batch.num_rows:
            yield convert_batch(batch.columns, row_count)
            row_count += batch.num_rows
    if not row_count:
        yield convert_batch([pa.nulls(0, field.type) for field in schema], 0)


@contextlib.contextmanager
def _translate_errors(source_name: object, format_name: str) -> Iterator[None]:
    try:
        yield
    except TableError:
        raise
    except (pa.ArrowException, OSError, ValueError, pl.exceptions.PolarsError) as error:
        if getattr(error, "errno", None):  # the system failed, not the file
            raise
        cause = str(error).partition("\n")[0]
        raise TableError(f"{source_name} is a damaged {format_name} file: {cause}") from None


def _open_parquet(source: Path | IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        coerce_int96_timestamp_unit="us",  # nanoseconds cover only 1677 to 2262
        page_checksum_verification=True,
        buffer_size=_READ_BUFFER_BYTES,
        pre_buffer=False,
    )


def _get_dtypes(schema: pa.Schema) -> list[pl.DataType]:
    """Return dtypes that have the nesting of the schema's, for estimates of size."""
    return [
        convert_arrow_array(pa.nulls(0, dtype)).dtype if dtype.num_fields else pl.Float64()
        for dtype in schema.types
    ]


def read_parquet(source: Path | IO[bytes], context: ReaderContext) -> Iterator[RecordBatch]:
    source_name = source if isinstance(source, Path) else context.source_name
    with _translate_errors(source_name, "Parquet"), _open_parquet(source) as file:
        schema = file.schema_arrow
        batches = file.iter_batches(choose_batch_length(_get_dtypes(schema)))
        row_count = 0
        for batch in _convert_batches(schema, batches, context):
            row_count += len(batch)
            yield batch
        if row_count != file.metadata.num_rows:
            raise ValueError(f"it declares {file.metadata.num_rows:,} rows, but has {row_count:,}")


def read_feather(file: IO[bytes], context: ReaderContext) -> Iterator[RecordBatch]:
    """Read Arrow's IPC format, as a file (Feather) or as a stream."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    with _translate_errors(context.source_name, "Feather"):
        if is_stream:
            batches = reader = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _convert_batches(reader.schema, batches, context)


def _inspect_part(path: Path, relative_path: Path) -> ParquetPart:
    with _translate_errors(path, "Parquet"), _open_parquet(path) as file:
        row_size = estimate_row_size(_get_dtypes(file.schema_arrow))
        partition = tuple(parse_hive_partitions(relative_path).items())
        return ParquetPart(path, file.metadata.num_rows, row_size, partition)


def list_parquet_parts(path: Path) -> list[ParquetPart]:
    """Return a Parquet file, or a directory's Parquet files in the order of their rows."""
    if not path.is_dir():
        return [_inspect_part(path, Path())]
    files = list_dataset_files(path, PARQUET_SUFFIXES, TableError)
    if not files:
        raise TableError(f"The directory {path} holds no Parquet files.")
    return [_inspect_part(file, file.relative_to(path)) for file in files]


def read_parquet_parts(
    parts: Sequence[ParquetPart], context: ReaderContext
) -> Iterator[RecordBatch]:
    """Yield at least one batch. Rows are numbered across the parts."""
    names: list[str] = []
    start = 0
    for part in parts:
        stop = start + part.row_count
        for batch in read_parquet(part.path, context):
            cells = batch.cells.head(stop - start)
            columns = cells.to_dict()
            for name, value in part.partition:
                columns.setdefault(name, pl.repeat(value, len(cells), dtype=pl.String, eager=True))
            # pandas stores an index as a column in some files and not in others.
            for name in filter(is_unnamed_index, batch.index_names):
                columns.pop(name, None)
            names = names or list(columns)
            if columns.keys() != set(names):
                raise TableError(f"{part.path} has other columns than {parts[0].path}.")
            cells = pl.DataFrame({name: columns[name] for name in names})
            yield dataclasses.replace(batch, cells=cells, lines=number_rows(start, len(cells)))
            start += len(cells)
            if start >= stop:
                break
