"""Find the header row, below any titles and above any rows of metadata."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.rows import (
    MAX_INSPECTED_COLUMNS,
    SAMPLE_ROWS,
    Row,
    find_value_columns,
    is_value,
    is_word,
    report_skipped_row,
)
from nearkin.tables.messages import Option
from nearkin.tables.names import (
    escape_name,
    get_default_name,
    get_name_key,
    match_names,
    normalize_name,
)

HEAD_ROWS = 100
"""How many rows are searched for the header."""

_MIN_TABLE_CELLS = 10  # fewer cells above the header are details of the export
_MAX_TITLE_ROWS = 20
_MAX_METADATA_ROWS = 4
_MAX_UNIT_LENGTH = 16
_QUANTITY = re.compile(r"\W*\d[\d.,]* ?\S{0,8}")
_TYPE_NAME = re.compile(r"(?i)(u?int(eger)?|float|double|real|numeric|number|continuous)\d*")


class Header(NamedTuple):
    names: list[str]
    last_line: int
    """The line on which the last row that is not data starts, or 0."""


def _has_only_words(row: Row, value_columns: list[int]) -> bool:
    """Return whether a row has words, and no values, in the columns that hold values."""
    cells = row.select_cells(value_columns)
    return not any(map(is_value, cells)) and any(map(is_word, cells))


def _has_repeats(cells: list[str]) -> bool:
    return len(set(cells)) < len(cells)


def _guess_header_index(rows: Sequence[Row]) -> int:
    """Return the first row about as wide as the table, unless a wider row of names follows it."""
    cell_counts = [len(row.nonempty_cells) for row in rows]
    typical_count = sorted(cell_counts)[len(rows) * 3 // 4]
    value_columns = find_value_columns(rows)
    wide_indices = [index for index, count in enumerate(cell_counts) if 2 * count > typical_count]
    uncommented = (index for index in wide_indices if not rows[index].cells[0].startswith("# "))
    best = next(uncommented, wide_indices[0])
    has_only_words = [_has_only_words(row, value_columns) for row in rows]
    if has_only_words[0] and not has_only_words[best]:
        best = next(index for index in reversed(range(best)) if has_only_words[index])

    for index in range(best + 1, min(len(rows) - 1, best + _MAX_TITLE_ROWS)):
        if _has_repeats(rows[index].nonempty_cells):
            continue
        follows_gap = rows[index].line > rows[index - 1].line + 1
        extra_count = cell_counts[index] - max(cell_counts[best:index])
        if has_only_words[index]:
            upper = rows[best].nonempty_cells
            follows_groups = index == best + 1 and _has_repeats(upper)
            follows_details = follows_gap and (any(map(is_value, upper)) or upper[0].endswith(":"))
            if extra_count > 0 or (extra_count == 0 and (follows_groups or follows_details)):
                best = index
        elif not value_columns and extra_count > (0 if follows_gap else 1) and rows[best].cells[0]:
            best = index
    return best


def _find_upper_table(rows: Sequence[Row], expected_names: Sequence[str]) -> Row | None:
    """Return the header of a table among rows to be skipped, unless it lacks an expected name."""
    for index, row in enumerate(rows):
        names = row.nonempty_cells
        body = list(
            itertools.takewhile(lambda below: any(map(is_value, below.cells)), rows[index + 1 :])
        )
        if (
            len(names) > 1
            and len(body) > 1
            and len(names) * len(body) >= _MIN_TABLE_CELLS
            and not any(map(is_value, names))
            and not names[0].endswith(":")
            and find_value_columns(body)
            and len(match_names(expected_names, row.cells)) == len(expected_names)
        ):
            return row
    return None


def _resembles_data(row: Row, body: Sequence[Row]) -> bool:
    """Return whether a row has values wherever the body does, other than a series of labels."""
    cells = row.select_cells(find_value_columns(body))
    if not cells or not all(map(is_value, cells)):
        return False
    numbers = pl.Series(cells).cast(pl.Float64, strict=False)
    if numbers.has_nulls():  # three or more ascending dates are labels
        return len(cells) < 3 or sorted(set(cells)) != cells or numbers.count() > 0
    steps = numbers.diff().drop_nulls()
    starts_series = numbers[0] in (0, 1) or 1900 <= numbers[0] <= 2100
    if starts_series and len(steps) and (steps == 1).all() and all(map(str.isdigit, cells)):
        return False
    return len(steps) < 7 or not ((steps > 0).all() or (steps < 0).all())


def _is_unit_row(row: Row, value_columns: list[int]) -> bool:
    """Return whether a row has short words or dashes above the values, and little else."""
    units = row.select_cells(value_columns)
    others = row.select_cells(
        [index for index in range(len(row.cells)) if index not in value_columns]
    )
    return (
        len(row.cells) > 1
        and (_has_only_words(row, value_columns) or set(units) == {"-"})
        and all(len(unit) <= _MAX_UNIT_LENGTH for unit in units)
        and all(cell == "-" or cell[0] in "([" or "unit" in cell.lower() for cell in others)
    )


def _is_metadata_row(row: Row, body: Sequence[Row], follows_metadata: bool) -> bool:
    """Return whether a row describes the columns, as a survey's questions or a list of types do.

    Such a row has no value where the body does, and none of its cells occurs in the body.
    """
    value_columns = find_value_columns(body)
    if _is_unit_row(row, value_columns):
        return True
    if any(is_value(cell) or _QUANTITY.fullmatch(cell) for cell in row.select_cells(value_columns)):
        return False
    words = set()
    evidence = 0
    for index, cell in enumerate(row.cells):
        if not is_word(cell):
            continue
        body_cells = [other.cells[index] for other in body if index < len(other.cells)]
        if cell in body_cells:
            return False
        if index in value_columns:
            evidence += 2 if _TYPE_NAME.fullmatch(cell) else cell not in words
            words.add(cell)
        elif len(body_cells) >= SAMPLE_ROWS // 2 and 3 * len(set(body_cells)) <= len(body_cells):
            evidence += 1  # a category that no other row has
    return evidence >= (1 if follows_metadata else 2 if words else 3)


def _count_metadata_rows(rows: Sequence[Row]) -> int:
    """Return how many of the rows that follow the header are not data."""
    count = 0
    while count < _MAX_METADATA_ROWS and count + 1 < len(rows):
        # Further rows of metadata must not count as the body, where it is long enough to tell.
        gap = _MAX_METADATA_ROWS if len(rows) > 3 * _MAX_METADATA_ROWS else count + 1
        if not _is_metadata_row(rows[count], rows[gap:], count > 0):
            break
        count += 1
    return count


def _lacks_row_name_cell(header: Row, body: Sequence[Row], delimiter: str) -> bool:
    """Return whether each row starts with a name that the header has no cell for, as R writes."""
    if len(body) < 2 or any(len(row.cells) != len(header.cells) + 1 for row in body):
        return False
    if _has_repeats([row.cells[0] for row in body]) or not any(row.cells[-1] for row in body):
        return False
    # An unquoted decimal comma also adds a cell to each row.
    return delimiter != "," or not any(
        all(re.fullmatch(r"-?\d+,\d+", ",".join(row.cells[index : index + 2])) for row in body)
        for index in range(1, min(len(header.cells), MAX_INSPECTED_COLUMNS))
    )


def _make_names_unique(header: Row, context: ReaderContext) -> list[str]:
    names: dict[str, None] = {}
    original_names = set(header.cells)
    repeat_counts = Counter[str]()
    for index, cell in enumerate(header.cells):
        stem = escape_name(cell, index)
        if stem in names and get_name_key(stem) in map(get_name_key, context.expected_names):
            problem = f"names two columns {stem!r}. Rename or delete one."
            raise context.create_line_error(header.line, problem)
        name = stem
        while name in names or (name != cell and name in original_names):
            repeat_counts[stem] += 1
            name = f"{stem}_{repeat_counts[stem] + 1}"
        if cell and name != cell:
            context.add_note(f"Column {index + 1}, {cell!r}, is renamed {name!r}.")
        names[name] = None
    return list(names)


def count_expected_names(rows: Sequence[Row], expected_names: Sequence[str]) -> list[int]:
    """Return how many of the expected names each row has."""
    keys = set(map(get_name_key, expected_names))
    return [len(keys.intersection(map(get_name_key, row.cells))) if keys else 0 for row in rows]


def _normalize_row(row: Row, max_cell_count: int | None = None) -> Row:
    return Row(row.line, list(map(normalize_name, row.cells[:max_cell_count])))


def _search_header(rows: Sequence[Row], previews: Sequence[Row], context: ReaderContext) -> int:
    """Return the header's index, and report the rows above it."""
    expected_names = context.expected_names
    index = _guess_header_index(previews)
    matches = match_names(expected_names, rows[index].cells)
    if 2 * len(matches) <= min(len(expected_names), MAX_INSPECTED_COLUMNS) or (
        len(matches) < len(expected_names) <= MAX_INSPECTED_COLUMNS
    ):
        counts = count_expected_names(rows, expected_names)
        if max(counts) > counts[index]:
            index = counts.index(max(counts))
        if not counts[index] and _resembles_data(previews[index], previews[index + 1 :]):
            raise context.create_line_error(
                rows[index].line,
                t"looks like data, not column names. Add a header, pass "
                t"{Option('header_line', 0)} if there is none, or accept this one with "
                t"{Option('header_line', rows[index].line)}.",
            )
    if upper := _find_upper_table(previews[:index], expected_names):
        line = rows[index].line
        raise context.create_line_error(
            upper.line,
            t"begins one table, and {context.row_term} {line} another. Keep one in the file, or "
            t"read the second with {Option('header_line', line)}.",
        )
    for row in previews[:index]:
        report_skipped_row(context, row, "above the header")
    return index


def find_header(head: Sequence[Row], context: ReaderContext) -> Header:
    """Find the column names among a table's first rows."""
    rows = [row for row in head if any(map(normalize_name, row.cells))]
    if not rows:
        raise TableError(f"{context.source_name} is empty.")
    if context.header_line == 0:
        column_count = max(len(row.cells) for row in rows)
        return Header([f"column_{index + 1}" for index in range(column_count)], 0)
    previews = [_normalize_row(row, MAX_INSPECTED_COLUMNS) for row in rows]
    if not all(any(preview.cells) for preview in previews):
        previews = list(map(_normalize_row, rows))

    metadata_count = 0
    if not context.header_line:
        index = _search_header(rows, previews, context)
        metadata_count = _count_metadata_rows(previews[index + 1 :])
    elif rows[0].line == context.header_line:
        index = 0
    else:
        problem = t"has no names, but is the {Option('header_line')}."
        raise context.create_line_error(context.header_line, problem)

    header = _normalize_row(rows[index])
    if _lacks_row_name_cell(header, rows[index + 1 + metadata_count :], context.dialect):
        header.cells.insert(0, "")
        context.add_note(
            f"The header of {context.source_name} has one cell fewer than the rows, so their first "
            f"cell is read as a row name, in column {get_default_name(0)!r}."
        )
    for row in previews[index + 1 :][:metadata_count]:
        reason = t"which describes the columns ({Option('header_line', header.line)} keeps it)"
        report_skipped_row(context, row, reason)
    return Header(_make_names_unique(header, context), rows[index + metadata_count].line)
