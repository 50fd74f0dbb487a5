"""`impute_table`: fill a table's missing cells, and leave all others as written."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

import numpy as np
import polars as pl

from nearkin.cleaning.columns import ComparedTable, EncodedTable
from nearkin.cleaning.donors import TableDonorSearch
from nearkin.cleaning.number_format import NumberFormat, count_decimals
from nearkin.join.inputs import NoteCallback
from nearkin.tables.columns import Column
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_count, format_list
from nearkin.tables.messages import Option
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.parsing.text import format_cells
from nearkin.tables.reading import TypedTable
from nearkin.tables.roles import describe_exclusion
from nearkin.tables.schema import WORKBOOK_DIALECT
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Floats, Ints
from nearkin.utils.validation import check_positive_int

_COORDINATE_ROLES = ("latitude", "longitude", "easting", "northing")
_MAX_DISCRETE_VALUES = 20
_MIN_ROWS_PER_DISCRETE_VALUE = 5
_MAX_LISTED_COLUMNS = 30
_ISO_FORMATS: dict[type[pl.Date | pl.Datetime], str] = {
    pl.Date: "%Y-%m-%d",
    pl.Datetime: "%Y-%m-%d %H:%M:%S",
}
_INDICATOR_SUFFIX = "_imputed"


class ImputedTable(NamedTuple):
    """The result of `fill_table`."""

    cells: pl.DataFrame
    dialect: str
    """That of the source; see `Schema.dialect`."""


def _is_averaged(cells: pl.Series, role: str, values: Floats) -> bool:
    """Return whether a mean suits the column. Codes, dates and longitudes take a donor's value."""
    is_text_or_number = (
        cells.dtype == pl.String or cells.dtype.is_float() or cells.dtype.is_integer()
    )
    if not is_text_or_number or role not in ("number", "latitude", "easting", "northing"):
        return False
    distinct = np.unique(values)
    max_count = min(_MAX_DISCRETE_VALUES, len(values) // _MIN_ROWS_PER_DISCRETE_VALUE)
    return not (len(distinct) <= max(max_count, 1) or np.isin(distinct, (0, 1)).all())


def _fill_cells(
    cells: pl.Series, column: Column, role: str, source_rows: Ints, means: Floats
) -> pl.Series:
    """Fill the column's `cells`, or its parsed values, in their dtype, precision and notation."""
    filled = cells.gather(source_rows)
    if column.kind != "number":
        return filled
    values = column.to_numbers()
    is_missing = np.isnan(values)
    if not _is_averaged(cells, role, values[~is_missing]):
        return filled
    if cells.dtype == pl.String:
        mark = column.conventions.decimal_mark
        new_cells = NumberFormat.infer(cells, values, column.type.unit, mark).format_values(means)
    else:
        decimals = 0 if cells.dtype.is_integer() else count_decimals(values[~is_missing])
        rounded = means if decimals is None else [round(mean, decimals) for mean in means.tolist()]
        new_cells = pl.Series(rounded, dtype=pl.Float64).cast(cells.dtype, strict=False)
    receivers = np.flatnonzero(is_missing)
    # A mean is null if rounding took it past the limit of an integer dtype.
    return filled.scatter(receivers, new_cells.fill_null(filled.gather(receivers)))


def _encode_table(compared: ComparedTable) -> EncodedTable:
    """Coordinates count as separate numbers, so that one can predict the other."""
    roles = {
        name: "number" if role in _COORDINATE_ROLES else role
        for name, role in compared.roles.items()
        if name in compared.columns
    }
    return EncodedTable.fit(compared, roles)


def _is_blank(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and not cells.str.contains(r"\S").any()


def _select_filled_names(compared: ComparedTable, columns: Sequence[str]) -> list[str]:
    names = [compared.table.find_column(name) for name in columns]
    for name in names:
        if name not in compared.roles:
            raise TableError(
                t"Column {name!r} is in both {Option('columns')} and {Option('ignore')}."
            )
    return [name for name in compared.roles if name in names or not names]


def _report_unfilled(compared: ComparedTable, name: str, notify: NoteCallback) -> None:
    values = compared.table.frame[name]
    if not values.count():
        notify(f"Column {name!r} has no value to fill its cells from.")
    elif name not in compared.columns or values.has_nulls():
        notify(describe_exclusion(name, compared.roles[name], compared.table.schema.kinds[name]))


def _report_skipped_rows(table: TypedTable, notify: NoteCallback) -> None:
    """The reader skips empty rows, so the result may not line up with its source."""
    gaps = np.diff(table.lines) - 1
    if gaps.any() and table.schema.dialect != WORKBOOK_DIALECT:
        line_breaks = pl.sum_horizontal(pl.lit(0), pl.col(pl.String).str.count_matches("\r\n?|\n"))
        gaps -= table.cells[:-1].select(line_breaks).to_series().to_numpy()
    if len(preceding_rows := np.flatnonzero(gaps > 0)):
        notify(
            f"Rows left out for being empty or not data: {gaps[preceding_rows].sum():,}, the first "
            f"after {table.locate_row(preceding_rows[0])}."
        )


def _convert_text_column(cells: pl.Series, values: pl.Series | None) -> pl.Series:
    """Return a column of text as numbers, dates or booleans, if that loses no unit or digit.

    `values` are the cells as the reader parsed them, if they can stand for them.
    """
    if not cells.count():
        return cells
    for dtype in (pl.Int64, pl.Float64):
        numbers = cells.cast(dtype, strict=False)
        if format_cells(numbers).equals(cells):
            return numbers
    if cells.drop_nulls().is_in(["true", "false"]).all():
        return cells == "true"
    for temporal_dtype, date_format in _ISO_FORMATS.items():
        dates = cells.str.strptime(temporal_dtype, date_format, strict=False)
        if dates.dt.to_string(date_format).equals(cells):
            return dates
    if values is None or (values.dtype.is_float() and (values.abs() >= 2**53).any()):
        return cells
    is_whole_days = values.dtype == pl.Datetime and (values.dt.truncate("1d") == values).all()
    return values.cast(pl.Date) if is_whole_days else values


def fill_table(
    table: Source,
    *,
    k: int,
    columns: Sequence[str],
    ignore: Sequence[str],
    roles: Mapping[str, str],
    add_indicator: bool,
    parse: bool,
    notify: NoteCallback,
    read_options: ReadOptions,
) -> ImputedTable:
    """Implement `impute_table`, and also return what a writer needs to know of the source."""
    check_positive_int("k", k)
    compared = ComparedTable.read(table, ignore, roles, read_options, notify)
    _report_skipped_rows(compared.table, notify)
    selected_names = _select_filled_names(compared, columns)
    encoded = _encode_table(compared)
    positions = {str(encoder.names[0]): index for index, encoder in enumerate(encoded.encoders)}
    is_missing = {name: np.isnan(encoded.keys[index]) for name, index in positions.items()}
    filled_names = []
    for name in selected_names:
        if name not in is_missing or is_missing[name].all():
            _report_unfilled(compared, name, notify)
        elif is_missing[name].any():
            filled_names.append(name)

    output = {
        cells.name: cells
        for cells in compared.table.cells
        if cells.name in compared.names or not _is_blank(cells)
    }
    parsed_values = {
        name: column.values
        for name, column in compared.columns.items()
        if parse and column.kind != "text" and not column.type.unit
    }
    search = TableDonorSearch(encoded, k)
    for name in filled_names:
        column = compared.columns[name]
        role = compared.roles[name]
        fill_values = search.find_fill_values(positions[name])
        output[name] = _fill_cells(output[name], column, role, *fill_values)
        if name in parsed_values:
            parsed_values[name] = _fill_cells(column.values, column, role, *fill_values)
    for name, cells in output.items():
        if parse and cells.dtype == pl.String and not compared.table.is_literal(name):
            output[name] = _convert_text_column(cells, parsed_values.get(name))
    for name in filled_names if add_indicator else ():
        if name + _INDICATOR_SUFFIX in output:
            raise TableError(
                t"{Option('add_indicator', True)} would add the column "
                t"{name + _INDICATOR_SUFFIX!r}, which the table already has."
            )
        output[name + _INDICATOR_SUFFIX] = pl.Series(is_missing[name])

    counts = {name: int(is_missing[name].sum()) for name in filled_names}
    listing = format_list(
        [f"{count:,} in {name!r}" for name, count in counts.items()], _MAX_LISTED_COLUMNS
    )
    notify(f"Filled {format_count(sum(counts.values()), 'cell')}{': ' if counts else ''}{listing}.")
    return ImputedTable(pl.DataFrame(output), compared.table.schema.dialect)


def impute_table(
    table: Source,
    *,
    k: int = 5,
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    roles: Mapping[str, str] | None = None,
    add_indicator: bool = False,
    parse: bool = False,
    notify: NoteCallback | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Fill each missing cell of a table from the k most similar rows that have that column.

    Similarity weights each other column by how well it predicts the column to fill. A number
    becomes the mean of those rows, a category their mode, and a date or a code their median.

    Parameters
    ----------
    table : table
        Anything that `read_table` accepts.
    k : int, default=5
        The number of rows that each cell is filled from.
    columns : list of str, optional
        The columns to fill. By default, all but ids and free text.
    ignore : list of str
        Columns to neither compare nor fill.
    roles : dict, optional
        Overrides the inferred role of a column, such as ``{"zone": "category"}``.
    add_indicator : bool, default=False
        Whether to append a boolean column NAME_imputed for each column in which cells were filled.
    parse : bool, default=False
        Whether to convert the columns of text that hold plain numbers or dates to those types.
    notify : callable, optional
        Receives a note on what was filled, skipped or assumed. By default, notes are logged.
    **read_options
        As for `read_table`.

    Returns
    -------
    filled : polars.DataFrame
        The table's rows and columns in their order. Every cell that was not missing is unchanged,
        so the columns of a text file or a workbook are strings, unless `parse` is true.

    Examples
    --------
    >>> import nearkin as nk
    >>> flats = {"area": [30, 32, 34, 90], "rent": ["$500", None, "$540", "$990"]}
    >>> nk.impute_table(flats, k=2)["rent"].to_list()
    ['$500', '$520', '$540', '$990']
    """
    return fill_table(
        table,
        k=k,
        columns=as_name_tuple(columns),
        ignore=as_name_tuple(ignore),
        roles=roles or {},
        add_indicator=add_indicator,
        parse=parse,
        notify=notify or logging.getLogger("nearkin").warning,
        read_options=read_options,
    ).cells
