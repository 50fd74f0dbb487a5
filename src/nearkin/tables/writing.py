"""Write frames as CSV, TSV, JSON Lines, Parquet or xlsx, in such a way that text stays text."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import polars as pl

from nearkin.tables.context import MAX_COLUMNS
from nearkin.tables.errors import TableError
from nearkin.tables.formats.frames import convert_column
from nearkin.tables.formatting import escape_control_characters, quote_cell
from nearkin.tables.inference import is_convertible
from nearkin.tables.options import is_named_file
from nearkin.tables.parsing.text import FORMULA_START
from nearkin.tables.schema import FRAME_DIALECT, WORKBOOK_DIALECT
from nearkin.utils.filesystem import FilePath, check_writable, write_atomically

_MAX_SHEET_ROWS = 1_048_575  # below the header
_MAX_SHEET_CELL_LENGTH = 32_767
_MAX_SHEET_DIGITS = 15
_MAX_COLUMN_WIDTH = 40
_DATETIME_FORMAT = "%Y-%m-%d %H:%M:%S%.f"
_DELIMITERS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
# Signs alone, and a signed number, evaluate nothing.
_NOT_A_FORMULA = (
    r"^\s*(?:[=+@/\-\s]+|[+-][\p{Sc} ]*[\d.,][\d.,' ]*(?:[eE][+-]?\d+)?\s*[%\p{Sc}]?\s*)$"
)


def _escape_formulas(texts: pl.Series) -> pl.Series:
    """Put an apostrophe before each cell that a spreadsheet would evaluate."""
    rows = texts.str.contains(f"^{FORMULA_START}").arg_true()
    if len(rows):
        rows = rows.filter(~texts.gather(rows).str.contains(_NOT_A_FORMULA))
    return texts.clone().scatter(rows, "'" + texts.gather(rows)) if len(rows) else texts


def _escape_for_terminal(texts: pl.Series) -> pl.Series:
    unsafe = texts.filter(texts.str.contains(r"\p{C}")).unique().to_list()
    return texts.replace(unsafe, list(map(escape_control_characters, unsafe))) if unsafe else texts


def _simplify_dtype(column: pl.Series) -> pl.Series:
    """Return the column as strings if only Parquet can hold its dtype."""
    column = convert_column(column)
    dtype = column.dtype
    if not is_convertible(dtype) or dtype == pl.Duration:
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return column.dt.to_string(_DATETIME_FORMAT + "%:z")
    return column.cast(pl.String) if dtype in (pl.Categorical, pl.Enum) else column


def _prepare_frame(frame: pl.DataFrame, file: BinaryIO, *, escapes_formulas: bool) -> pl.DataFrame:
    """Return the frame as a text file should hold it."""
    columns = {}
    for column in frame:
        cells = _simplify_dtype(column.alias(""))
        if cells.dtype == pl.String and escapes_formulas:
            cells = _escape_formulas(cells)
        if cells.dtype == pl.String and file.isatty():
            cells = _escape_for_terminal(cells)
        columns[column.name] = cells
    return pl.DataFrame(columns)


def _write_delimited(
    frames: Iterable[pl.DataFrame], file: BinaryIO, delimiter: str, source_dialect: str | None
) -> None:
    is_copy = source_dialect not in (None, FRAME_DIALECT, WORKBOOK_DIALECT)
    if delimiter == "," and source_dialect in (";", "|"):
        delimiter = source_dialect

    def write_rows(frame: pl.DataFrame) -> None:
        content = _prepare_frame(frame, file, escapes_formulas=not is_copy).write_csv(
            include_header=False,
            separator=delimiter,
            datetime_format=_DATETIME_FORMAT,
            time_format="%H:%M:%S%.f",
        )
        # Python does the writing, so that a closed pipe or a full disk raises its usual error.
        file.write(content.encode())

    for index, frame in enumerate(frames):
        if not index:
            write_rows(pl.DataFrame([frame.columns], orient="row"))
        write_rows(frame)
    file.flush()


def _write_json_lines(frames: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    """Write an object for each row. NaN and infinity become null, since JSON has neither."""
    for frame in frames:
        file.write(_prepare_frame(frame, file, escapes_formulas=False).write_ndjson().encode())
    file.flush()


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write through temporary files beside `path`, since Polars cannot append to Parquet."""
    scans = []
    for index, frame in enumerate(frames):
        part_path = path.with_name(f"{index}.arrow")
        frame.write_ipc(part_path, compression="lz4")
        scans.append(pl.scan_ipc(part_path, glob=False))
    pl.concat(scans, how="vertical_relaxed").sink_parquet(path)


def _exceeds_sheet_precision(column: pl.Series) -> bool:
    if column.dtype.is_integer():
        return (column.cast(pl.Float64).abs() >= 10**_MAX_SHEET_DIGITS).any()
    if column.dtype.is_decimal():
        digits = column.cast(pl.String).str.replace(r"(\.\d*?)0*$", "$1").str.replace_all(r"\D", "")
        return (digits.str.strip_chars_start("0").str.len_bytes() > _MAX_SHEET_DIGITS).any()
    return False


def _convert_for_sheet(column: pl.Series) -> pl.Series:
    """Return the column as text if a sheet would otherwise change its values."""
    name = column.name
    column = _simplify_dtype(column.alias(""))
    if column.dtype.is_float():
        return column.fill_nan(None)
    is_long = column.dtype == pl.String and (column.str.len_chars() > _MAX_SHEET_CELL_LENGTH).any()
    if is_long or len(name) > _MAX_SHEET_CELL_LENGTH:
        raise TableError(
            f"Column {quote_cell(name)} has a cell of over {_MAX_SHEET_CELL_LENGTH:,} "
            "characters, which xlsx cannot hold. Write CSV or Parquet instead."
        )
    precedes_calendar = column.dtype in (pl.Date, pl.Datetime) and (column.dt.year() <= 1900).any()
    if precedes_calendar or column.dtype == pl.Time or _exceeds_sheet_precision(column):
        return column.cast(pl.String)
    return column


def _write_workbook(frames: Iterable[pl.DataFrame], path: Path) -> None:
    import xlsxwriter

    # All frames are converted first, so that a table that does not fit fails before the slow part.
    converted = []
    row_count = 0
    for frame in frames:
        row_count += len(frame)
        if row_count > _MAX_SHEET_ROWS or frame.width > MAX_COLUMNS:
            raise TableError(
                f"An xlsx sheet holds {_MAX_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns, and "
                "this table has more. Write CSV or Parquet instead."
            )
        converted.append(pl.DataFrame({cells.name: _convert_for_sheet(cells) for cells in frame}))
    try:
        options = {"constant_memory": True, "tmpdir": str(path.parent)}
        with xlsxwriter.Workbook(path, options) as workbook:
            sheet = workbook.add_worksheet()
            header_format = workbook.add_format({"bold": True})
            formats = {
                "date": workbook.add_format({"num_format": "yyyy-mm-dd"}),
                "datetime": workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
            }
            sheet.freeze_panes(1, 0)
            for index, column in enumerate(converted[0]):
                max_length = max(len(str(cell)) for cell in [column.name, *column.head(100)])
                sheet.set_column(index, index, min(max_length + 2, _MAX_COLUMN_WIDTH))
                sheet.write_string(0, index, column.name, header_format)
            rows = itertools.chain.from_iterable(frame.iter_rows() for frame in converted)
            for row_index, cells in enumerate(rows, 1):
                for index, cell in enumerate(cells):
                    if isinstance(cell, str) or cell in (math.inf, -math.inf):
                        sheet.write_string(row_index, index, str(cell))
                    elif cell is not None:
                        sheet.write(row_index, index, cell, formats.get(type(cell).__name__))
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def check_destination(path: FilePath | None) -> None:
    """Raise now, before any long computation, if `write_table` would refuse `path`."""
    if path is None or not is_named_file(path):
        return
    if Path(path).suffix.lower() not in (*_DELIMITERS, *_JSON_LINES_SUFFIXES, ".parquet", ".xlsx"):
        raise TableError(
            f"Cannot write {path}: end its name with .csv, .tsv, .jsonl, .parquet or .xlsx."
        )
    if Path(path).is_file() or Path(path).is_dir() or not Path(path).exists():
        check_writable(path)


def write_table(
    frames: pl.DataFrame | Iterable[pl.DataFrame],
    path: FilePath | None = None,
    *,
    json_lines: bool = False,
    source_dialect: str | None = None,
) -> int:
    """Write one table, given whole or in chunks.

    Parameters
    ----------
    frames : polars.DataFrame or iterable of them
    path : path, optional
        Its suffix selects CSV, TSV, JSON Lines (.jsonl), Parquet or xlsx. The file appears only
        once it is complete. Without a path, the table goes to standard output.
    json_lines : bool, default=False
        Write JSON Lines instead of CSV to standard output.
    source_dialect : str, optional
        For an edited copy of a table, that table's `Schema.dialect`. If it was delimited text, CSV
        keeps a semicolon or a bar as the delimiter, and cells that look like formulas get no
        apostrophe, so that the copy means what the original did.

    Returns
    -------
    int
        The number of rows written.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import polars as pl
    >>> from nearkin.tables.writing import write_table
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_table(pl.DataFrame({"x": [1, 2]}), pathlib.Path(directory, "x.csv"))
    2
    """
    check_destination(path)
    row_count = 0

    def iterate_frames() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        frame = None
        for frame in [frames] if isinstance(frames, pl.DataFrame) else frames:
            row_count += len(frame)
            yield frame
        if frame is None:
            raise TableError("There is no table to write.")

    if path is None or not is_named_file(path):
        sys.stdout.flush()
        if json_lines:
            _write_json_lines(iterate_frames(), sys.stdout.buffer)
        else:
            _write_delimited(iterate_frames(), sys.stdout.buffer, ",", source_dialect)
        return row_count
    suffix = Path(path).suffix.lower()
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            _write_parquet(iterate_frames(), temporary_path)
        elif suffix == ".xlsx":
            _write_workbook(iterate_frames(), temporary_path)
        elif suffix in _JSON_LINES_SUFFIXES:
            with temporary_path.open("wb") as file:
                _write_json_lines(iterate_frames(), file)
        else:
            with temporary_path.open("wb") as file:
                _write_delimited(iterate_frames(), file, _DELIMITERS[suffix], source_dialect)
    return row_count
