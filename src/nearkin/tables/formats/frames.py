"""Tables in memory: data frames, dicts of columns and lists of records."""

import contextlib
import dataclasses
import datetime
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from types import NoneType, UnionType
from typing import Any

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import (
    RecordBatch,
    choose_batch_length,
    create_categorical,
    number_rows,
)
from nearkin.utils.arrays import Array


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA, whose comparisons are not boolean."""
    is_equal = value == value
    return value is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def _format_value(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, numbers.Real) else str(value)


def _convert_nested(values: Sequence[Any]) -> pl.Series:
    """Convert lists of numbers to vectors, and other containers to lists of strings."""
    if all(value is None or isinstance(value, bytes) for value in values):
        return pl.Series(values, dtype=pl.Binary)
    with contextlib.suppress(TypeError, ValueError):  # not vectors
        arrays = [np.asarray(value) for value in values if value is not None]
        if all(array.ndim == 1 and array.dtype.kind in "iuf" for array in arrays):
            dtype = np.result_type(*{array.dtype for array in arrays})
            return pl.Series(
                [None if value is None else pl.Series(np.asarray(value, dtype)) for value in values]
            )
    items = (value.items() if isinstance(value, dict) else value for value in values)
    texts = [None if value is None else list(map(str, value)) for value in items]
    return pl.Series(texts, dtype=pl.List(pl.String))


def convert_values(values: Sequence[Any]) -> pl.Series:
    """Convert Python objects. A column of mixed types becomes text, to be parsed like a file's."""
    if set(map(type, values)) <= {str, NoneType}:
        return pl.Series(values, dtype=pl.String)
    values = [
        value if isinstance(value, Sized) or not is_missing(value) else None for value in values
    ]
    types = set(map(type, values)) - {NoneType}

    def are_all(base: type | UnionType) -> bool:
        return bool(types) and bool not in types and all(issubclass(kind, base) for kind in types)

    def convert(function: Callable[[Any], object], dtype: pl.DataType) -> pl.Series:
        return pl.Series(
            [None if value is None else function(value) for value in values], dtype=dtype
        )

    if are_all(list | tuple | dict | np.ndarray | bytes):
        return _convert_nested(values)
    if are_all(datetime.timedelta):
        return pl.Series(values, dtype=pl.Duration("us"))
    integers = (value for value in values if isinstance(value, int | np.integer))
    if are_all(numbers.Real) and all(abs(int(value)) < 2**63 for value in integers):
        is_integral = are_all(numbers.Integral)
        return convert(int, pl.Int64()) if is_integral else convert(float, pl.Float64())
    return convert(_format_value, pl.String())


def convert_array(values: Array) -> pl.Series:
    match values.dtype.kind:
        case "f":
            return pl.Series(values.astype(np.float64, copy=False), dtype=pl.Float64)
        case "i" | "u" | "b":
            return pl.Series(values.astype(values.dtype.newbyteorder("="), copy=False))
        case "m" | "M" as kind:
            return pl.Series(values.astype(f"{kind}8[us]"))
        case "c":
            raise TableError("Complex data not supported.")
        case "S":
            values = values.astype(str)
    return convert_values(values.tolist())


def convert_pandas_column(column: Any) -> pl.Series:
    """Convert a pandas Series or Index."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return convert_array(column.to_numpy())
    if dtype.name == "category":
        levels = convert_pandas_column(dtype.categories)
        codes = pl.Series(np.asarray(column.array.codes)).cast(pl.UInt32, strict=False)
        return create_categorical(levels, codes)
    # Arrow would store periods and intervals as bare numbers.
    has_arrow_form = hasattr(column.array, "__arrow_array__") or dtype.kind == "M"
    if not has_arrow_form or dtype.name.startswith(("period", "interval", "Sparse")):
        return convert_values(column.tolist())
    import pyarrow as pa

    from nearkin.tables.formats.arrow import convert_arrow_array

    array = pa.array(column)
    return convert_arrow_array(
        array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    )


def get_level_order(column: Any) -> pl.Series | None:
    """Return the levels of an ordered pandas categorical. A Polars Enum need not imply an order."""
    is_ordered = getattr(getattr(column, "dtype", None), "ordered", False)
    return convert_pandas_column(column.dtype.categories) if is_ordered else None


def convert_column(column: Any) -> pl.Series:
    """Convert one column from Polars, pandas or NumPy, or a sequence of values."""
    if isinstance(column, pl.Series):
        return column.ext.storage() if isinstance(column.dtype, pl.BaseExtension) else column
    if hasattr(column, "iloc"):
        return convert_pandas_column(column)
    if isinstance(column, np.ndarray):
        return convert_array(column) if column.ndim == 1 else pl.Series(column)
    return convert_values(list(column))


def transpose_records(records: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Return each key's values. A record that lacks a key has None there."""
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    return {key: [record.get(key) for record in records] for key in keys}


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Sized)


def _extract_dict_columns(table: Mapping[Any, Any]) -> dict[Any, Any]:
    if table and all(isinstance(column, Mapping) for column in table.values()):
        row_keys = dict.fromkeys(itertools.chain.from_iterable(table.values()))
        return {name: list(map(column.get, row_keys)) for name, column in table.items()}
    if table and all(hasattr(column, "iloc") for column in table.values()):
        import pandas as pd  # type: ignore[import-untyped]

        return dict(pd.DataFrame(table).items())  # which aligns the Series by their indexes
    if any(map(_is_scalar, table.values())):  # one record
        return {name: [value] for name, value in table.items()}
    if len(lengths := {len(column) for column in table.values()}) > 1:
        raise TableError(
            f"The columns must have one length; got lengths from {min(lengths)} to {max(lengths)}."
        )
    return dict(table)


def is_record_list(table: object) -> bool:
    return isinstance(table, list | tuple) and bool(table) and isinstance(table[0], Mapping)


def extract_columns(table: Any) -> dict[Any, Any] | None:
    """Return the unconverted columns of a table in memory by label, or None for other objects."""
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if isinstance(table, pl.DataFrame):
        return table.to_dict()
    if hasattr(table, "iloc") and table.ndim == 2:
        columns = dict(table.items())
        if len(columns) < table.shape[1]:
            repeated = table.columns[table.columns.duplicated()][0]
            raise TableError(f"Column names must differ; got {repeated!r} more than once.")
        return columns
    if isinstance(table, Mapping):
        return _extract_dict_columns(table)
    if is_record_list(table):
        for index, record in enumerate(table):
            if not isinstance(record, Mapping):
                raise TableError(f"Record {index + 1} must be a dict; got {type(record).__name__}.")
        return transpose_records(table)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "dtype"):
        import pyarrow as pa

        from nearkin.tables.formats.arrow import convert_arrow_array

        arrow_table = pa.table(table)
        return {
            name: convert_arrow_array(column.combine_chunks())
            for name, column in zip(arrow_table.column_names, arrow_table.columns, strict=True)
        }
    return None


def create_batch(columns: Mapping[str, Any]) -> RecordBatch:
    """Convert the columns that `extract_columns` returns."""
    cells = pl.DataFrame({name: convert_column(column) for name, column in columns.items()})
    orders = {name: get_level_order(column) for name, column in columns.items()}
    level_orders = {name: order for name, order in orders.items() if order is not None}
    return RecordBatch(cells, number_rows(0, len(cells)), level_orders=level_orders)


def _convert_pandas_index(table: Any) -> pl.Series | None:
    """Return a pandas frame's index if it identifies the rows and is not the default one."""
    if not hasattr(table, "iloc"):
        return None
    index = table.index
    if index.nlevels > 1 or not index.is_unique or index.hasnans:
        return None
    if index.name is None and np.array_equal(index, np.arange(len(index))):
        return None
    name = "index" if index.name is None else str(index.name)
    return convert_pandas_column(index).alias(name)


def read_frame(table: Any, context: ReaderContext) -> Iterator[RecordBatch]:
    """Yield at least one batch."""
    columns = extract_columns(table)
    if columns is None and isinstance(table, list) and not table:
        raise TableError(f"{context.source_name} is empty.")
    if columns is None:
        raise TypeError(
            "A table must be a path, a binary file, a data frame, a dict of columns or a list of "
            f"records; got {type(table).__name__}."
        )
    whole = create_batch(dict(zip(context.check_names(columns), columns.values(), strict=True)))
    whole = dataclasses.replace(whole, index=_convert_pandas_index(table))
    batch_length = choose_batch_length(whole.cells.dtypes)
    for start in range(0, max(1, len(whole)), batch_length):
        yield whole.take(slice(start, start + batch_length))
