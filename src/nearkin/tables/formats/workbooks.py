"""One sheet of an xlsx, xlsb, xls or ODS workbook."""

import contextlib
import datetime
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import polars as pl
import python_calamine as calamine

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import RecordBatch, number_rows
from nearkin.tables.formats.headers import HEAD_ROWS, count_expected_names, find_header
from nearkin.tables.formats.rows import Row
from nearkin.tables.messages import Option
from nearkin.tables.names import match_names, suggest_name
from nearkin.tables.schema import WORKBOOK_DIALECT

_MAX_UNCOMPRESSED_BYTES = 2 << 30
_DAMAGE_ERRORS = (
    calamine.CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    ElementTree.ParseError,
    EOFError,
    KeyError,
    NotImplementedError,
)
_MAX_CELLS = 50_000_000
_XML_CHUNK_BYTES = 1 << 24
_FORMULA_CELL = re.compile(
    rb'<c r="(?P<address>[A-Z]{1,3}\d+)"(?P<attributes>[^>]*)>'
    rb"<f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v>(?P<value>[^<]*))?"
)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else repr(cell)
    if isinstance(cell, datetime.timedelta):
        return repr(cell / datetime.timedelta(days=1))
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _read_head(sheet: calamine.CalamineSheet, context: ReaderContext) -> list[Row]:
    if sheet.start is None or sheet.end is None:
        return []
    if (sheet.end[0] + 1) * (sheet.end[1] + 1) > _MAX_CELLS:
        raise TableError(
            f"Sheet {sheet.name!r} of {context.source_name} spans over {_MAX_CELLS:,} cells. "
            "Delete any cells far from the table, or save it as CSV."
        )
    first_line = context.header_line or sheet.start[0] + 1
    rows = sheet.to_python(skip_empty_area=False, nrows=first_line - 1 + HEAD_ROWS)
    return [
        Row(line, [_format_cell(cell) for cell in cells[sheet.start[1] :]])
        for line, cells in enumerate(rows[first_line - 1 :], first_line)
    ]


def _load_sheet(workbook: calamine.CalamineWorkbook, name: str) -> calamine.CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # in ODS
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _choose_sheet(
    workbook: calamine.CalamineWorkbook, context: ReaderContext
) -> calamine.CalamineSheet:
    """Return the requested sheet, or the first with the expected columns or else with a table."""
    names = workbook.sheet_names
    if context.sheet:
        requested = str(context.sheet)
        names_by_number = {str(number): name for number, name in enumerate(names, 1)}
        if name := (names_by_number | match_names([requested], names)).get(requested):
            return _load_sheet(workbook, name)
        raise TableError(
            f"{context.source_name} has no sheet {requested!r}.{suggest_name(requested, names)} "
            f"Its sheets are {', '.join(map(repr, names))}."
        )
    visible_names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.visible == calamine.SheetVisibleEnum.Visible
        and metadata.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    best_sheet = None
    best_score = (-1, False)
    for name in visible_names:
        sheet = _load_sheet(workbook, name)
        head = _read_head(sheet, context)
        has_table = sum(len(row.nonempty_cells) > 1 for row in head) > 1
        score = (max(count_expected_names(head, context.expected_names), default=-1), has_table)
        if score > best_score:
            best_sheet = sheet
            best_score = score
        if score == (len(context.expected_names), True):
            break
    if best_sheet is None:
        raise TableError(f"{context.source_name} is empty.")
    if other_names := [repr(name) for name in visible_names if name != best_sheet.name]:
        context.add_note(
            t"Read sheet {best_sheet.name!r} of {context.source_name}; the {Option('sheet')} "
            t"option selects {' or '.join(other_names)}."
        )
    return best_sheet


def _find_sheet_member(archive: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the path of a sheet's XML in an xlsx archive."""
    relationship_ids = [
        value
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if sheet.get("name") == sheet_name and key.endswith("}id")
    ]
    for relationship in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
        if relationship.get("Id") in relationship_ids:
            return "xl/" + relationship.get("Target", "").removeprefix("/xl/")
    return None


def _find_unevaluated_formulas(archive: zipfile.ZipFile, sheet_name: str) -> list[tuple[int, int]]:
    """Return the row and column indices of formulas that calamine would read as empty or 0.

    Libraries that write formulas cannot evaluate them. They save no value, or they save 0 for every
    formula and request a calculation on load.
    """
    if "xl/workbook.xml" not in archive.namelist():
        return []
    if (member := _find_sheet_member(archive, sheet_name)) is None:
        return []
    empty_cells = []
    zero_cells = []
    may_hold_placeholders = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    with archive.open(member) as xml:
        remainder = b""
        while chunk := xml.read(_XML_CHUNK_BYTES):
            rows, _, remainder = (remainder + chunk).rpartition(b"</row>")
            for cell in _FORMULA_CELL.finditer(rows) if b"<f" in rows else ():
                if not cell["value"] and b't="str"' not in cell["attributes"]:
                    empty_cells.append(cell["address"])
                elif cell["value"] == b"0" and may_hold_placeholders:
                    zero_cells.append(cell["address"])
                else:
                    may_hold_placeholders = False
    addresses = empty_cells + zero_cells if may_hold_placeholders else empty_cells
    if not addresses:
        return []
    from xlsxwriter.utility import xl_cell_to_rowcol  # slow to import

    return [xl_cell_to_rowcol(address.decode()) for address in addresses]


def _open_sheet(
    file: IO[bytes], context: ReaderContext
) -> tuple[calamine.CalamineSheet, list[tuple[int, int]]]:
    """Return the sheet and the positions of its unevaluated formulas."""
    try:
        archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
        if archive and sum(info.file_size for info in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
            raise TableError(f"{context.source_name} expands to over 2 GB. Save it as CSV.")
        file.seek(0)
        sheet = _choose_sheet(calamine.CalamineWorkbook.from_filelike(file), context)
        return sheet, _find_unevaluated_formulas(archive, sheet.name) if archive else []
    except _DAMAGE_ERRORS as error:
        raise TableError(
            f"{context.source_name} is damaged, too large, encrypted, or not a workbook: {error}"
        ) from None


def _fill_merged_cells(
    rows: list[list[Any]], first_index: int, sheet: calamine.CalamineSheet
) -> None:
    """Copy each vertically merged cell to all of its rows. `rows` start at `first_index`."""
    with contextlib.suppress(calamine.MergedCellsNotSupported, calamine.MergedCellsNotLoaded):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if first_index <= top and rows and left < len(rows[0]):
                for row in rows[top - first_index + 1 : bottom - first_index + 1]:
                    row[left] = rows[top - first_index][left]


def read_workbook(file: IO[bytes], context: ReaderContext) -> Iterator[RecordBatch]:
    """Yield one batch, since calamine reads a sheet whole."""
    context.dialect = WORKBOOK_DIALECT
    sheet, formula_positions = _open_sheet(file, context)
    names, last_line = find_header(_read_head(sheet, context), context)
    rows = sheet.to_python(skip_empty_area=False)[last_line:]
    _fill_merged_cells(rows, last_line, sheet)
    names_by_index = dict(enumerate(names, sheet.start[1] if sheet.start else 0))

    unevaluated_masks = {}
    for row_index, column_index in formula_positions:
        if column_index in names_by_index and 0 <= row_index - last_line < len(rows):
            name = names_by_index[column_index]
            if name not in unevaluated_masks:
                unevaluated_masks[name] = np.zeros(len(rows), np.bool_)
            unevaluated_masks[name][row_index - last_line] = True
            rows[row_index - last_line][column_index] = ""
    columns = []
    typed_masks = {}
    for index, name in names_by_index.items():
        cells = [row[index] for row in rows]
        columns.append(pl.Series(name, [_format_cell(cell) or None for cell in cells], pl.String))
        typed_masks[name] = np.array([not isinstance(cell, str) for cell in cells], np.bool_)
    lines = number_rows(last_line, len(rows))
    yield RecordBatch(pl.DataFrame(columns), lines, typed_masks, unevaluated_masks)
