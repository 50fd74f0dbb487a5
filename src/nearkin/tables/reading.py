"""Read a table from a file, a stream or memory, and give each column a type."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self, Unpack

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.conversion import ColumnConverter, Columns
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import RecordBatch, concatenate_batches
from nearkin.tables.formatting import quote_cell
from nearkin.tables.inference import infer_schema
from nearkin.tables.messages import Option
from nearkin.tables.names import (
    describe_absent_column,
    get_default_name,
    is_unnamed_index,
    match_names,
)
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.parsing.numbers import find_sentinels
from nearkin.tables.parsing.stacking import stack_columns
from nearkin.tables.parsing.text import fold_case, is_case_significant, unify_spelling
from nearkin.tables.schema import LITERAL_TEXT, Schema
from nearkin.tables.sources import Source, get_source_name, read_batches
from nearkin.utils.arrays import Ints
from nearkin.utils.introspection import hide_members

__all__ = ["ReadOptions", "Schema", "TableError", "TypedTable", "read_chunks", "read_table"]


def _find_column(name: str, names: Sequence[str], source_name: str) -> str:
    if matches := match_names([name], names):
        return matches[name]
    raise TableError(describe_absent_column(name, names, source_name))


@hide_members(
    "find_column",
    "find_ids",
    "has_ids",
    "is_literal",
    "locate_row",
    "require_ids",
    "select",
    "take",
)
@dataclass(frozen=True, eq=False)
class TypedTable:
    """A table, or one chunk of it, as `read_table` returns it.

    Attributes
    ----------
    frame : polars.DataFrame
        The schema's columns as Float64, Datetime, Time or String, with null for missing values.
    schema : Schema
        The column types. Pass it to `read_table` to read a later table alike.
    notes : list of str
        What was skipped or assumed.
    """

    frame: pl.DataFrame
    schema: Schema
    notes: list[str]
    _batch: RecordBatch = field(repr=False)
    _context: ReaderContext = field(repr=False)

    def __len__(self) -> int:
        return len(self._batch)

    @property
    def cells(self) -> pl.DataFrame:
        """Every column as written. Those in the schema have its spelling of their names."""
        return self._batch.cells

    @property
    def lines(self) -> Ints:
        """Each row's line in a text file, or else its row number, from 1."""
        return self._batch.lines

    @property
    def index(self) -> pl.Series | None:
        """A pandas frame's index, if it is unique and not the default one."""
        return self._batch.index

    @property
    def source(self) -> str:
        """What messages call the table."""
        return self._context.source_name

    def locate_row(self, row_index: int) -> str:
        """Return a row's location, such as "line 7 of flats.csv"."""
        return self._context.locate_line(int(self.lines[row_index]))

    def find_column(self, name: str) -> str:
        """Return the column that `name` matches, ignoring case and spacing."""
        return _find_column(name, self.cells.columns, self.source)

    def find_ids(self, name: str | None) -> pl.Series | None:
        """Return the cells of the column `name` if there is one, or else `index`."""
        matches = match_names(as_name_tuple(name), self.cells.columns)
        return self.cells[matches[name]] if name and matches else self.index

    def has_ids(self, name: str) -> bool:
        """Return whether `name` matches a column or `index`."""
        ids = self.find_ids(name)
        return ids is not None and bool(match_names([name], [ids.name]))

    def require_ids(self, name: str) -> pl.Series:
        """Return the cells of the column `name`, or `index` if that has the name."""
        ids = self.find_ids(name)
        if ids is None or not self.has_ids(name):
            raise TableError(describe_absent_column(name, self.cells.columns, self.source))
        return ids

    def is_literal(self, name: str) -> bool:
        """Return whether the `text` option named this column."""
        return name in self.schema.columns and self.schema.columns[name].is_literal

    def select(self, names: Iterable[str]) -> Self:
        """Return the table with only these columns in `frame` and `schema`."""
        schema = self.schema.select(names)
        frame = pl.DataFrame([self.frame.get_column(name) for name in schema.columns])
        return dataclasses.replace(self, frame=frame, schema=schema)

    def take(self, row_indices: Ints | slice) -> Self:
        """Return the table with only these rows."""
        batch = self._batch.take(row_indices)
        return dataclasses.replace(self, frame=self.frame[row_indices], _batch=batch)


def _create_context(
    source_name: str, schema: Schema | None, names: Sequence[str], options: ReadOptions
) -> ReaderContext:
    context = ReaderContext(source_name, options)
    context.expected_names = schema.names if schema else list(dict.fromkeys(names))
    context.fallback_encoding = schema.encoding if schema else ""
    return context


def _is_unnamed_padding(column_index: int, cells: pl.Series) -> bool:
    is_unnamed = cells.name == get_default_name(column_index) and cells.dtype == pl.String
    return is_unnamed and not cells.str.contains(r"\S").any()


def _drop_unnamed_padding(batch: RecordBatch) -> RecordBatch:
    columns = [
        cells for index, cells in enumerate(batch.cells) if not _is_unnamed_padding(index, cells)
    ]
    if len(columns) == batch.cells.width:
        return batch
    return dataclasses.replace(batch, cells=pl.DataFrame(columns))


def _create_inferring_converter(
    batch: RecordBatch, labels: Sequence[str], optional: Sequence[str], context: ReaderContext
) -> ColumnConverter:
    """Infer the schema from the first batch."""
    if not len(batch):
        raise TableError(f"{context.source_name} has a header but no rows.")
    names = batch.cells.columns
    matches = match_names([*context.expected_names, *context.literal_names], names)
    for name in (*context.expected_names, *context.literal_names):
        if name not in matches and name not in optional:
            matches[name] = _find_column(name, names, context.source_name)
    literal_names = {matches[name] for name in context.literal_names if name in matches}
    label_names = {matches[name] for name in labels if name in matches}
    columns = {
        name: cells
        for name, cells in batch.columns.items()
        if not is_unnamed_index(name) or name in matches.values()
    }
    for name in label_names | literal_names:  # ignored columns are among these
        if batch.unevaluated_masks.pop(name, None) is not None:
            context.add_note(
                f"Column {name!r} has formulas without a saved value, which are read as missing."
            )
    schema, parsed_numbers = infer_schema(columns, context, label_names | literal_names)
    for name in literal_names:
        if schema.columns[name].kind == "text":
            schema.columns[name] = LITERAL_TEXT
    return ColumnConverter(schema, {name: name for name in columns}, context, parsed_numbers)


def _match_headers(
    schema: Schema, names: Sequence[str], optional: Sequence[str], context: ReaderContext
) -> dict[str, str]:
    """Return the table's name for each of the schema's columns that it has."""
    headers = match_names(schema.columns, names)
    for name in schema.columns:
        if name not in headers and name not in optional:
            unmatched = [header for header in names if header not in headers.values()]
            raise TableError(describe_absent_column(name, names, context.source_name, unmatched))
    return headers


def _report_sentinels(columns: Columns, schema: Schema, context: ReaderContext) -> None:
    for name, values in columns.items():
        if schema.columns[name].kind == "number" and (sentinels := find_sentinels(values)):
            context.add_note(
                t"Column {name!r} has {' and '.join(sentinels)}, far from its other values. If "
                t"that is a code for a missing value, pass {Option('na', sentinels)}."
            )


def _unify_column(name: str, texts: pl.Series, context: ReaderContext) -> pl.Series:
    # Where most values are distinct, case may be all that distinguishes two of them.
    if 2 * fold_case(texts).drop_nulls().n_unique() > texts.count():
        return texts
    unified = unify_spelling(texts)
    if not len(changed_rows := (unified != texts).arg_true()):
        return texts
    examples = " and ".join(quote_cell(column[changed_rows[0]]) for column in (texts, unified))
    subject = f"In column {name!r}, spellings such as {examples}"
    if is_case_significant(texts):
        context.add_note(f"{subject} are kept apart. If they mean the same, spell them alike.")
        return texts
    context.add_note(t"{subject} count as one. {Option('text', [name])} keeps them apart.")
    return unified


def _unify_spellings(columns: Columns, schema: Schema, context: ReaderContext) -> None:
    """Give each category in `columns` one spelling."""
    names = [
        name
        for name, column_type in schema.columns.items()
        if column_type.kind == "text" and not column_type.is_literal
    ]
    remaining_names = iter(names)
    for stack, ranges in stack_columns([columns[name] for name in names]):
        distinct = stack.drop_nulls().unique()
        variants = distinct.filter(fold_case(distinct).is_duplicated())
        is_variant = stack.is_in(variants.implode()).fill_null(False).to_numpy()
        for cell_range, name in zip(ranges, remaining_names, strict=False):
            if np.any(is_variant[cell_range]):
                columns[name] = _unify_column(name, columns[name], context)


def _convert_batches(
    batches: Iterator[RecordBatch],
    schema: Schema | None,
    optional: Sequence[str],
    labels: Sequence[str],
    context: ReaderContext,
    *,
    is_whole: bool,
) -> Iterator[TypedTable]:
    first = next(batches)
    renames = {}
    if schema is None:
        converter = _create_inferring_converter(first, labels, optional, context)
    else:
        headers = _match_headers(schema, first.cells.columns, optional, context)
        converter = ColumnConverter(schema, headers, context)
        renames = {header: name for name, header in headers.items() if header != name}
    batches = itertools.chain([first], filter(len, batches))
    for batch, columns in converter.convert_columns(batches):
        batch_schema = schema or converter.get_schema()
        if schema is None and is_whole:
            _report_sentinels(columns, batch_schema, context)
            _unify_spellings(columns, batch_schema, context)
        frame = pl.DataFrame([values.alias(name) for name, values in columns.items()])
        yield TypedTable(frame, batch_schema, context.pop_notes(), batch.rename(renames), context)


def read_chunks(
    source: Source,
    schema: Schema | None = None,
    *,
    optional: Sequence[str] = (),
    labels: Sequence[str] = (),
    required: Sequence[str] = (),
    name: str | None = None,
    **options: Unpack[ReadOptions],
) -> Iterator[TypedTable]:
    """Read a table in chunks, in memory that does not grow with the number of rows.

    The parameters are those of `read_table`. Without a schema, the first chunk determines the
    column types. A workbook or a JSON document is loaded whole.

    Yields
    ------
    TypedTable
        At least one, in the order of the rows.

    Examples
    --------
    >>> from nearkin.tables.reading import read_chunks
    >>> sum(len(chunk) for chunk in read_chunks({"price": ["1,250.50", "980"]}))
    2
    """
    labels = as_name_tuple(labels)
    names = [*as_name_tuple(required), *labels]
    context = _create_context(name or get_source_name(source), schema, names, options)
    batches = read_batches(source, context)
    return _convert_batches(
        batches, schema, as_name_tuple(optional), labels, context, is_whole=False
    )


def read_table(
    source: Source,
    schema: Schema | None = None,
    *,
    optional: Sequence[str] = (),
    labels: Sequence[str] = (),
    required: Sequence[str] = (),
    name: str | None = None,
    **options: Unpack[ReadOptions],
) -> TypedTable:
    """Read a whole table, and infer its column types or apply those of a schema.

    Parameters
    ----------
    source : path, binary file, data frame, dict of columns or list of records
        A file may be CSV or other delimited text, JSON, JSON Lines, Parquet, Feather, xlsx, xls or
        ODS, and may be compressed. "-" is standard input. A directory is a Parquet dataset.
    schema : Schema, optional
        From an earlier table. Only its columns are converted, whatever their case and order here.
    optional : sequence of str
        The columns of `schema`, `labels` or `required` that may be absent.
    labels : sequence of str
        Columns, such as ids and classes, that are text whatever they hold. Unlike in the columns of
        `text`, a missing-value marker is missing.
    required : sequence of str
        Columns that the table must have. They also identify the sheet and the header.
    name : str, optional
        What messages call the table.
    encoding, separator, sheet : str, optional
        Detected by default.
    quotes : {"literal", "multiline"}, optional
        Whether quotes are ordinary characters, or may enclose lines that look like rows.
    header_line : int, optional
        The line with the column names, from 1; or 0 if there is none.
    decimal : {"point", "comma"}, optional
    dates : {"dmy", "mdy", "ymd"}, optional
    max_year : int, optional
        The latest year that two digits can mean; 2049 by default.
    na : sequence of str, optional
        Further missing-value markers.
    invalid_as_na : bool, default=False
        Whether a cell that does not fit its column's type is missing, rather than an error.
    text : sequence of str, optional
        Columns to take as written.
    keep_totals : bool, default=False
        Whether to keep rows that look like totals.

    Returns
    -------
    TypedTable

    Raises
    ------
    TableError
        If the table is malformed or ambiguous. The message has the line, column and remedy.

    Examples
    --------
    >>> import nearkin as nk
    >>> table = nk.read_table([{"zip": "01067", "rent": "1,250.50"}, {"zip": "80331"}])
    >>> table.schema.kinds
    {'zip': 'text', 'rent': 'number'}
    >>> table.frame["rent"].to_list()
    [1250.5, None]
    """
    labels = as_name_tuple(labels)
    names = [*as_name_tuple(required), *labels]
    context = _create_context(name or get_source_name(source), schema, names, options)
    batch = concatenate_batches(list(read_batches(source, context)))
    if schema is None:
        batch = _drop_unnamed_padding(batch)
    [table] = _convert_batches(
        iter([batch]), schema, as_name_tuple(optional), labels, context, is_whole=True
    )
    return table


class TableReader:
    """An open table, for callers that choose columns by the header before converting any cell.

    `expected_names` identify the sheet and the header, but may be absent. With `is_whole`, all the
    rows are read at once.
    """

    def __init__(
        self,
        source: Source,
        expected_names: Sequence[str],
        options: ReadOptions,
        *,
        is_whole: bool,
        name: str | None = None,
    ) -> None:
        self.source_name = name or get_source_name(source)
        self._context = _create_context(self.source_name, None, expected_names, options)
        self._batches = read_batches(source, self._context)
        self._first_batch = (
            concatenate_batches(list(self._batches)) if is_whole else next(self._batches)
        )
        names = _drop_unnamed_padding(self._first_batch).cells.columns
        self.column_names = [name for name in names if not is_unnamed_index(name)]

    def find_column(self, name: str) -> str:
        return _find_column(name, self.column_names, self.source_name)

    def infer_columns(self, names: Sequence[str], labels: Sequence[str] = ()) -> TypedTable:
        """Return the rows read so far, with types inferred for the columns `names` only."""
        batch = self._first_batch
        context = self._context
        context.expected_names = labels
        optional = list(match_names(context.literal_names, self.column_names))
        selection = dataclasses.replace(batch, cells=batch.cells[list(names)])
        [table] = _convert_batches(
            iter([selection]), None, optional, labels, context, is_whole=True
        )
        return dataclasses.replace(table, _batch=batch)

    def read_chunks(self, schema: Schema) -> Iterator[TypedTable]:
        """Convert all the rows, as `read_chunks` does. This consumes the reader."""
        batches = itertools.chain([self._first_batch], self._batches)
        return _convert_batches(batches, schema, (), (), self._context, is_whole=False)
