"""The typed columns of whatever a model is given: a frame, an array, records or a `TypedTable`."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.conversion import ColumnConverter, Columns
from nearkin.tables.errors import CellError, TableError
from nearkin.tables.formats.batches import RecordBatch
from nearkin.tables.formats.frames import convert_column, create_batch, extract_columns, is_missing
from nearkin.tables.formatting import quote_cell
from nearkin.tables.inference import infer_schema
from nearkin.tables.messages import Message, Option, Text
from nearkin.tables.parsing.dates import MICROSECONDS_PER_DAY
from nearkin.tables.parsing.text import format_cells, normalize_levels
from nearkin.tables.reading import TypedTable
from nearkin.tables.schema import ColumnType, Kind, Schema
from nearkin.utils.arrays import Floats

type ColumnName = str | int
"""A column's name, or its position in a table without names."""


def _to_numbers(values: pl.Series) -> Floats:
    """Return converted values, NaN if missing. Dates and times are days since 1970 or midnight."""
    if values.dtype == pl.Float64:
        return values.to_numpy()
    ticks_per_day = MICROSECONDS_PER_DAY * (1000 if values.dtype == pl.Time else 1)
    return values.to_physical().to_numpy() / ticks_per_day


def to_spellings(values: pl.Series) -> pl.Series:
    """Return converted values as normalized text, in their own letter case."""
    if values.dtype == pl.String:
        return normalize_levels(values.alias(""))
    return format_cells(pl.Series(_to_numbers(values)))


@dataclass(frozen=True)
class Column:
    """One column after conversion."""

    name: ColumnName
    values: pl.Series
    type: ColumnType
    conventions: Schema
    """The schema that the column was read with."""
    level_order: pl.Series | None = None
    """The levels of an ordered categorical, ascending."""
    is_index: bool = False
    """Whether pandas stored its index in this column."""
    keeps_case: bool = False
    """Whether levels that differ in letter case are distinct."""

    @property
    def kind(self) -> Kind:
        return self.type.kind

    def to_numbers(self) -> Floats:
        return _to_numbers(self.values)

    @cached_property
    def spellings(self) -> pl.Series:
        return to_spellings(self.values)

    def to_levels(self) -> pl.Series:
        """Return the values as category levels, in which 1, 1.0 and "1" are equal."""
        return self.spellings if self.keeps_case else self.spellings.str.to_lowercase()


class _InMemoryContext(ReaderContext):
    """For a table that is passed straight to a model, whose rows are numbered from 0."""

    def __init__(self, names: Collection[ColumnName]) -> None:
        super().__init__("the table", {})
        self._names = names

    def create_cell_error(self, line: int, name: str, cell: object, reason: Text) -> TableError:
        reason = Message(t"holds {quote_cell(cell)}, {reason}")
        if any(isinstance(part, Option) for part in reason.parts):
            reason = Message(reason, " Pass options to nearkin.read_table, and its result as X.")
        return CellError(line, name if name in self._names else int(name), reason)


def _is_string_sequence(X: Any) -> bool:
    """Return whether `X` is a flat sequence of strings, of which some may be missing."""
    if not (isinstance(X, list | tuple | pl.Series) or getattr(X, "ndim", None) == 1):
        return False
    present_values = (value for value in X if isinstance(value, Sized) or not is_missing(value))
    return isinstance(next(present_values, ""), str) and all(
        isinstance(value, str) for value in present_values
    )


class ColumnSource:
    """A model's input, whose columns are converted when they are requested.

    The columns of a `TypedTable` are not parsed again, and errors give its line numbers.
    """

    def __init__(self, X: Any) -> None:
        self._table = X if isinstance(X, TypedTable) else None
        columns = extract_columns(X.frame if isinstance(X, TypedTable) else X)
        if columns is None and _is_string_sequence(X):
            columns = {0: X}
        if columns is None:
            from sklearn.utils import check_array  # slow to import, and frames do not need it

            is_mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "UO"
            array = np.asarray(X, object) if is_mixed else X
            columns = dict(enumerate(check_array(array, dtype=None, ensure_all_finite=False).T))
        self._columns = list(columns.values())
        self.row_count = len(self._columns[0]) if columns else len(X)
        if not (self.row_count and columns):
            raise TableError(
                f"The table has {self.row_count} rows and {len(columns)} columns; "
                "it needs at least one of each."
            )
        self.has_names = all(isinstance(label, str) for label in columns)
        self.names: list[ColumnName] = list(columns if self.has_names else range(len(columns)))

    def _create_context(self, names: Collection[ColumnName]) -> ReaderContext:
        return _InMemoryContext(names) if self._table is None else self._table._context

    def _create_batch(self, positions: Mapping[ColumnName, int]) -> RecordBatch:
        batch = create_batch({str(name): self._columns[index] for name, index in positions.items()})
        lines = batch.lines - 1 if self._table is None else self._table.lines
        return dataclasses.replace(batch, lines=lines)

    def create_cell_error(self, column: Column, row_index: int, reason: Text) -> TableError:
        line = row_index if self._table is None else int(self._table.lines[row_index])
        cell = format_cells(column.values.alias("").slice(row_index, 1))[0]
        return self._create_context([column.name]).create_cell_error(
            line, str(column.name), cell, reason
        )

    def _get_typed_columns(self, positions: Mapping[ColumnName, int]) -> dict[ColumnName, Column]:
        if self._table is None:
            return {}
        schema = self._table.schema
        batch = self._table._batch
        columns = {}
        for name, position in positions.items():
            header = str(self.names[position])
            columns[name] = Column(
                name,
                self._columns[position],
                schema.columns[header],
                schema,
                batch.level_orders.get(header),
                header in batch.index_names,
            )
        return columns

    @staticmethod
    def _convert_batch(
        batch: RecordBatch, names: Collection[ColumnName], converter: ColumnConverter
    ) -> dict[ColumnName, Column]:
        values: Columns
        [(_, values)] = converter.convert_columns([batch])
        schema = converter.get_schema()
        return {
            name: Column(
                name, values[key], schema.columns[key], schema, batch.level_orders.get(key)
            )
            for name, key in zip(names, map(str, names), strict=True)
        }

    def infer_columns(
        self, positions: Mapping[ColumnName, int], text_names: Collection[ColumnName] = ()
    ) -> dict[ColumnName, Column]:
        """Return the columns at `positions` in their inferred types.

        Strings in the columns of `text_names` stay text.
        """
        if self._table is not None or not positions:
            return self._get_typed_columns(positions)
        batch = self._create_batch(positions)
        context = self._create_context(positions)
        keys = [key for key in map(str, text_names) if batch.columns[key].dtype == pl.String]
        schema, parsed_numbers = infer_schema(batch.columns, context, keys)
        headers = {key: key for key in schema.columns}
        converter = ColumnConverter(schema, headers, context, parsed_numbers)
        return self._convert_batch(batch, positions, converter)

    def convert_columns(
        self, positions: Mapping[ColumnName, int], schema: Schema
    ) -> dict[ColumnName, Column]:
        """Return the columns at `positions` in the types that `schema` has for their names."""
        columns = {
            name: column
            for name, column in self._get_typed_columns(positions).items()
            if column.kind == schema.columns[str(name)].kind
        }
        for name, position in positions.items():
            column_type = schema.columns[str(name)]
            # Finite floats need no converter, whose setup would dominate a one-row query.
            is_plain_number = name not in columns and column_type.kind == "number" and not schema.na
            if is_plain_number and self._has_finite_floats(position):
                columns[name] = Column(name, self._columns[position], column_type, schema)
        if remaining := {name: index for name, index in positions.items() if name not in columns}:
            headers = {key: key for key in map(str, remaining)}
            converter = ColumnConverter(schema, headers, self._create_context(remaining))
            columns |= self._convert_batch(self._create_batch(remaining), remaining, converter)
        return columns

    def get_dtype(self, position: int) -> pl.DataType:
        """Return a column's dtype before conversion."""
        self._columns[position] = convert_column(self._columns[position])
        return self._columns[position].dtype

    def _has_finite_floats(self, position: int) -> bool:
        return self.get_dtype(position) == pl.Float64 and math.isfinite(
            self._columns[position].sum()
        )
