"""CSV and other delimited text, a batch at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TextIO

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.errors import TableError
from nearkin.tables.formats.batches import RecordBatch
from nearkin.tables.formats.decoding import iterate_lines, open_text
from nearkin.tables.formats.headers import HEAD_ROWS, find_header
from nearkin.tables.formats.rows import Row, is_value
from nearkin.tables.messages import Option
from nearkin.tables.parsing.stacking import map_cells, stack_columns
from nearkin.tables.parsing.text import FORMULA_START

BATCH_CHARACTERS = 1 << 22
MAX_CELL_LENGTH = 131_072  # the csv module's limit

_SAMPLE_LINES = 40
_CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x1f]")
_ESCAPED_FORMULA = f"^'({FORMULA_START})"


def _detect_delimiter(lines: list[str], context: ReaderContext) -> str:
    if lines and (declaration := re.fullmatch(r'"?sep=([\t -~])"?\s*', lines[0])):
        return declaration[1]
    sample = "".join(line[:1000].rstrip("\n") + "\n" for line in lines)
    if len(_CONTROL_CHARACTERS.findall(sample)) > 10 + len(sample) / 20:
        raise TableError(
            t"{context.source_name} is binary data in no format that nearkin reads. "
            t"If it is text, set the {Option('encoding')} option."
        )
    if lines and re.fullmatch(r'"[^"]*"( "[^"]*")+\s*', lines[0]):  # as R's write.table gives
        return " "
    candidates = [";", "\t", "|"]
    frequent = [char for char in candidates if 2 * sum(char in line for line in lines) > len(lines)]
    # A line with semicolons and no comma shows that the commas elsewhere are inside cells.
    if not any(char in line and "," not in line for char in frequent for line in lines):
        candidates.append(",")
    candidates = [char for char in candidates if char in sample]
    if not candidates:
        return ","
    if len(candidates) == 1 and (frequent or candidates == [","]):
        return candidates[0]
    import clevercsv  # slow to import

    # Only the delimiter is in question, and each other symbol would multiply the dialects tried.
    sample = re.sub(r'[^\w\s,;|".+-]', "", sample)
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=candidates) if sample.strip() else None
    if dialect and dialect.delimiter:
        return dialect.delimiter
    return frequent[0] if frequent else ","


def _resembles_several_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Return whether a record on several lines is more likely rows joined by two stray quotes."""
    rows = [line.rstrip("\n").split(delimiter) for line in lines if line.strip()]
    full_row_count = sum(len(row) >= len(cells) for row in rows)
    if len(rows) < 2 or len(cells) < 2 or 2 * full_row_count <= len(rows):
        return False
    # A space after a comma or semicolon shows prose, unless the file pads its delimiters too.
    excludes_prose = delimiter in ",;" and f'{delimiter} "' not in lines[0]
    pattern = re.escape(delimiter) + (r"(?!\s)" if excludes_prose else "")
    delimiter_count = sum(len(re.findall(pattern, cell)) for cell in cells if "\n" in cell)
    shapes = {tuple(is_value(cell.strip()) for cell in row) for row in rows}
    if len(shapes) == 1 and any(*shapes):
        return True
    is_dense = 2 * delimiter_count >= (len(rows) - 1) * (len(cells) - 1)
    return is_dense and (delimiter_count > 1 or len(shapes) == 1)


def _parse_rows(
    lines: Iterable[str], first_line: int, context: ReaderContext
) -> Iterator[tuple[Row, int]]:
    """Yield each row and the line after it. Padding and quotes inside cells are tolerated."""
    lines, line_copies = itertools.tee(lines)
    quote = None if context.quotes == "literal" else '"'
    records = csv.reader(lines, delimiter=context.dialect, skipinitialspace=True, quotechar=quote)
    line = first_line
    try:
        for cells in records:
            line_count = first_line + records.line_num - line
            record_lines = list(itertools.islice(line_copies, line_count))
            if line_count > 1 or (cells and cells[-1].endswith("\n")):
                # An unclosed quote would consume the rows below, so here the rules are strict.
                unpadded = (re.sub('" +(?=[^\\w"]|$)', '"', text) for text in record_lines)
                list(csv.reader(unpadded, records.dialect, strict=True))
                if not context.quotes and _resembles_several_rows(
                    record_lines, cells, context.dialect
                ):
                    raise context.create_line_error(
                        line,
                        t"opens a quote that line {line + line_count - 1} closes, but each of "
                        t"these lines looks like a row. Pass {Option('quotes', 'literal')} if "
                        t"they are rows, or {Option('quotes', 'multiline')} if they are one.",
                    )
            yield Row(line, cells), line + line_count
            line += line_count
    except csv.Error:
        raise context.create_line_error(
            line,
            t"has a quote that is not closed, or a cell of over {MAX_CELL_LENGTH:,} characters. "
            t"If quotes are ordinary characters in this file, pass {Option('quotes', 'literal')}.",
        ) from None


def _split_regular_lines(
    text: str, names: Sequence[str], context: ReaderContext
) -> pl.DataFrame | None:
    """Split with Polars, which is fast, if each line is one full row with standard quoting."""
    delimiter = context.dialect
    has_quoting = context.quotes != "literal" and '"' in text
    if has_quoting:
        escaped = f"\\x{ord(delimiter):02x}"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{escaped}]*)'
        if not pl.Series([text]).str.contains(rf"\A(?:{cell}[{escaped}\n])*\z").item():
            return None
    # A sentinel cell on each line reveals short rows. The empty first line keeps Polars from taking
    # text such as x^ for the signature of a compressed file.
    content = ("\n" + text.replace("\n", f"{delimiter}.\n")).encode()
    try:
        cells = pl.read_csv(
            content,
            has_header=False,
            skip_lines=1,
            separator=delimiter,
            quote_char='"' if has_quoting else None,
            schema=dict.fromkeys([*names, ""], pl.String()),
        )
    except pl.exceptions.PolarsError:
        return None
    if cells.drop_in_place("").has_nulls():
        return None
    # Only a long line can hold a long cell.
    step = MAX_CELL_LENGTH // 2
    if any(text.find("\n", start, start + step) < 0 for start in range(0, len(text), step)):
        stacks = stack_columns(cells.get_columns())
        if any((stack.str.len_bytes() > MAX_CELL_LENGTH).any() for stack, _ in stacks):
            return None
    return cells


def _build_frame(rows: Sequence[Row], names: Sequence[str], context: ReaderContext) -> pl.DataFrame:
    column_count = len(names)
    for line, cells in rows:
        if len(cells) == column_count:
            continue
        if "".join(cells[column_count:]).strip():
            raise context.create_line_error(
                line,
                t"has {len(cells)} cells, but the header has {column_count}. A cell that holds "
                t"{context.dialect!r} needs quotes; or set the {Option('separator')} or "
                t"{Option('header_line')} option.",
            )
        if 1 < len(cells) < column_count and any(cells):
            problem = (
                f"has {len(cells)} of {column_count} cells; in such rows the last are missing."
            )
            context.add_note(context.describe_line(line, problem), key="short rows")
        cells[:] = cells[:column_count] + [""] * (column_count - len(cells))
    return pl.DataFrame(
        pl.Series(name, [row.cells[index] or None for row in rows], pl.String)
        for index, name in enumerate(names)
    )


def _unescape_formulas(cells: pl.DataFrame) -> pl.DataFrame:
    """Remove the apostrophe that keeps a spreadsheet from evaluating a cell such as +ve."""
    columns = map_cells(
        lambda texts: texts.str.replace(_ESCAPED_FORMULA, "$1"), cells.get_columns()
    )
    return pl.DataFrame(dict(zip(cells.columns, columns, strict=True)))


def _read_header(text: TextIO, context: ReaderContext) -> tuple[list[str], int]:
    """Return the column names and the first line of data, at which `text` is left."""
    sample = list(itertools.islice(iterate_lines(text, context), _SAMPLE_LINES))
    context.dialect = context.delimiter or _detect_delimiter(sample, context)
    context.check_column_count(sample[0].count(context.dialect) + 1 if sample else 0)
    text.seek(0)
    first_line = context.header_line or 1
    lines = itertools.islice(iterate_lines(text, context), first_line - 1, None)
    head = list(itertools.islice(_parse_rows(lines, first_line, context), HEAD_ROWS))
    if head and re.fullmatch(r"sep=.?", "".join(head[0][0].cells)):
        del head[0]
    context.check_column_count(max((len(row.cells) for row, _ in head), default=0))
    header = find_header([row for row, _ in head], context)
    next_lines = {row.line: next_line for row, next_line in head}
    data_line = next_lines.get(header.last_line, head[0][0].line)
    text.seek(0)
    for _ in range(data_line - 1):
        text.readline()
    return header.names, data_line


def read_delimited(file: IO[bytes], context: ReaderContext) -> Iterator[RecordBatch]:
    """Yield at least one batch."""
    context.row_term = "line"
    with open_text(file, context) as text:
        names, line = _read_header(text, context)
        # Each column of a batch has a fixed cost, so wide tables take longer batches.
        batch_characters = BATCH_CHARACTERS * min(4, 1 + len(names) // 200)
        is_empty = True
        while chunk := text.read(batch_characters):
            chunk += next(iterate_lines(text, context), "")
            if not chunk.endswith("\n"):
                chunk += "\n"
            end_line = line + chunk.count("\n")
            cells = _split_regular_lines(chunk, names, context)
            if cells is not None and len(cells) == end_line - line:
                lines = np.arange(line, end_line)
            else:
                rows = []
                # A quoted cell may continue beyond the chunk.
                remaining_lines = itertools.chain(io.StringIO(chunk), iterate_lines(text, context))
                for row, next_line in _parse_rows(remaining_lines, line, context):
                    if row.cells:
                        rows.append(row)
                    if next_line >= end_line:
                        break
                end_line = next_line
                cells = _build_frame(rows, names, context)
                lines = np.array([row.line for row in rows], np.int64)
            yield RecordBatch(_unescape_formulas(cells) if "'" in chunk else cells, lines)
            line = end_line
            is_empty = False
        if is_empty:
            yield RecordBatch(_build_frame([], names, context), np.empty(0, np.int64))
