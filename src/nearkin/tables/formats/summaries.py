"""Drop the rows that are not data: empty ones, repeated headers, totals and footnotes."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from nearkin.tables.context import ReaderContext
from nearkin.tables.formats.batches import RecordBatch, concatenate_batches
from nearkin.tables.formats.rows import (
    MAX_INSPECTED_COLUMNS,
    SAMPLE_ROWS,
    Row,
    find_value_columns,
    is_value,
    report_skipped_row,
)
from nearkin.tables.messages import Message, Option
from nearkin.tables.names import get_default_name, normalize_name
from nearkin.tables.parsing.numbers import parse_numbers
from nearkin.tables.parsing.text import trim_cells
from nearkin.utils.arrays import Ints

_MAX_FOOTER_ROWS = 10
_MAX_SUBTOTALS = 100  # in a batch; where there are more, the word is a category
_MAX_CHECKED_TOTALS = 20
_SKIP_REASON = Message(t"a summary or footnote ({Option('keep_totals', True)} keeps it)")
_SUBTOTAL_LABEL = r"(?i)^\s*(sub[- ]?total|zwischensumme|sous-total)\b"
_STATISTIC_LABEL = re.compile(r"(count|n|min|max|median|std|stdev|sd)(imum)?\W*", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(
    r"(?P<mean>average|avg|mean|mittelwert)\W*|(grand |sub[- ]?|sous-|zwischen)?"
    r"(totals?|totale|totaal|totaux|sum|summe|summa|suma|somme|gesamt(summe)?|insgesamt"
    r"|итого|合计|合計)\b\W*(?P<suffix>.{0,30})",
    re.IGNORECASE,
)


def _find_equal_rows(cells: pl.DataFrame, row_indices: Ints, texts: Sequence[str]) -> Ints:
    """Return those of `row_indices` whose cells equal `texts`."""
    for column, text in zip(cells, texts, strict=True):
        if not len(row_indices):
            break
        is_equal = trim_cells(column.gather(row_indices)).fill_null("") == text
        row_indices = row_indices[is_equal.to_numpy()]
    return row_indices


def _drop_empty_and_header_rows(batch: RecordBatch, context: ReaderContext) -> RecordBatch:
    names = batch.cells.columns
    is_candidate = trim_cells(batch.cells.to_series()).is_in(["", names[0]]).fill_null(True)
    candidates = np.flatnonzero(is_candidate.to_numpy())
    if not len(candidates):
        return batch
    is_data = np.ones(len(batch), np.bool_)
    is_data[_find_equal_rows(batch.cells, candidates, [""] * len(names))] = False
    header = ["" if name == get_default_name(index) else name for index, name in enumerate(names)]
    if len(names) > 1 and len(repeats := _find_equal_rows(batch.cells, candidates, header)):
        is_data[repeats] = False
        location = context.locate_line(batch.lines[repeats[0]])
        context.add_note(
            f"Skipped {location}, and any other that repeats the header.", key="header"
        )
    return batch if is_data.all() else batch.take(np.flatnonzero(is_data))


def _matches_aggregate(cell: str, column: pl.Series, is_complete: bool, is_mean: bool) -> bool:
    """Return whether a cell is the column's sum or mean, or exceeds the sum of a partial column."""
    [parsed] = parse_numbers([pl.concat([column, pl.Series([cell])])])
    for decimal_mark in ".,":
        values = parsed.apply_decimal_mark(decimal_mark)
        stated = values[-1]
        terms = values[:-1][~np.isnan(values[:-1])]
        if not terms.sum():
            return False
        if np.isclose(stated, terms.mean() if is_mean else terms.sum(), rtol=1e-3, atol=0):
            return True
        if not is_complete and stated / terms.sum() > 1 and abs(stated) > np.abs(terms).max():
            return True
    return False


def _read_rows(
    cells: pl.DataFrame, lines: Sequence[int] | Ints, max_columns: int | None = None
) -> list[Row]:
    columns = [column.to_list() for column in itertools.islice(cells, max_columns)]
    return [
        Row(int(line), [normalize_name(cell or "") for cell in row])
        for line, row in zip(lines, zip(*columns, strict=True), strict=False)
    ]


def _get_label(row: Row) -> str:
    return next((cell for cell in row.nonempty_cells if not is_value(cell)), "")


def _is_label_only(row: Row) -> bool:
    return len(row.cells) > 1 and row.nonempty_cells == [_get_label(row)] == row.cells[:1]


def _is_label_a_category(row: Row, body: pl.DataFrame) -> bool:
    label = _get_label(row)
    return (trim_cells(body.to_series(row.cells.index(label))) == label).any()


def _is_total(row: Row, body: pl.DataFrame, is_complete: bool) -> bool:
    """Return whether `row` aggregates the rows above it, of which `body` may be only the last."""
    sample = _read_rows(body.tail(SAMPLE_ROWS), range(SAMPLE_ROWS))
    value_columns = find_value_columns(sample)
    word_indices = [index for index, cell in enumerate(row.cells) if cell and not is_value(cell)]
    value_indices = [index for index, cell in enumerate(row.cells) if is_value(cell)]
    lacks_text = any(
        not cell and index not in value_columns and all(other.cells[index] for other in sample)
        for index, cell in enumerate(row.cells)
    )

    def compare_aggregates(is_mean: bool) -> Iterator[bool]:
        for index in value_indices[:_MAX_CHECKED_TOTALS]:
            yield _matches_aggregate(row.cells[index], body.to_series(index), is_complete, is_mean)

    if not word_indices:
        is_possible = (lacks_text or not row.cells[0]) and len(value_indices) > 1 and len(body) > 1
        return is_possible and all(compare_aggregates(is_mean=False))
    label = _SUMMARY_LABEL.fullmatch(_get_label(row))
    if not label or not value_indices or _is_label_a_category(row, body):
        return False
    # The label is not a row's name if it stands among values, or if the row lacks all other text.
    if word_indices[0] in value_columns:
        return True
    if lacks_text and len(word_indices) == 1 and not label["suffix"]:
        return True
    return any(compare_aggregates(is_mean=bool(label["mean"])))


def _report_kept_row(context: ReaderContext, row: Row) -> None:
    context.add_note(f"Kept {context.locate_line(row.line)}, which does not total the rows above.")


def _drop_subtotals(batch: RecordBatch, context: ReaderContext) -> RecordBatch:
    candidates = batch.cells.to_series().str.contains(_SUBTOTAL_LABEL).arg_true().to_list()
    if not 0 < len(candidates) <= _MAX_SUBTOTALS:
        return batch
    is_data = np.ones(len(batch), np.bool_)
    for previous, index in itertools.pairwise([-1, *candidates]):
        [row] = _read_rows(batch.cells.slice(index, 1), batch.lines[index:])
        body = batch.cells[previous + 1 : index]
        if len(body) and _is_total(row, body, is_complete=True):
            is_data[index] = False
            report_skipped_row(context, row, _SKIP_REASON)
        else:
            _report_kept_row(context, row)
    return batch.take(np.flatnonzero(is_data))


def _may_be_footer(row: Row) -> bool:
    if not (label := _get_label(row)):
        return not all(row.cells)
    is_aggregate = _SUMMARY_LABEL.fullmatch(label) or _STATISTIC_LABEL.fullmatch(label)
    return bool(is_aggregate) or _is_label_only(row)


def _drop_footer(batch: RecordBatch, is_complete: bool, context: ReaderContext) -> RecordBatch:
    """Drop the totals at the end, and the footnotes that follow them or an empty row."""
    start = max(1, len(batch) - _MAX_FOOTER_ROWS)
    previews = _read_rows(batch.cells.tail(1), batch.lines[-1:], MAX_INSPECTED_COLUMNS)
    if not any(map(_may_be_footer, previews)):
        return batch
    last_rows = _read_rows(batch.cells.slice(start), batch.lines[start:])
    footer = list(itertools.takewhile(_may_be_footer, reversed(last_rows)))[::-1]
    for offset, row in enumerate(footer):
        index = len(batch) - len(footer) + offset
        label = _get_label(row)
        if _is_label_only(row):
            is_detached = row.line > batch.lines[index - 1] + 1 and " " in label
            starts_footer = is_detached or label.startswith(("# ", "* ", "```"))
        else:
            starts_footer = _is_total(row, batch.cells[:index], is_complete)
        if starts_footer and all(map(_get_label, footer[offset + 1 :])):
            for skipped in footer[offset:]:
                report_skipped_row(context, skipped, _SKIP_REASON)
            return batch.take(slice(index))
        if _SUMMARY_LABEL.fullmatch(label) and not _is_label_a_category(row, batch.cells[:index]):
            _report_kept_row(context, row)
    return batch


def drop_non_data_rows(
    batches: Iterator[RecordBatch], context: ReaderContext
) -> Iterator[RecordBatch]:
    """Filter the batches of a text file or sheet, of which there is at least one."""
    pending: list[RecordBatch] = []
    is_complete = True
    for batch in batches:
        batch = _drop_empty_and_header_rows(batch, context)
        if not context.keep_totals:
            batch = _drop_subtotals(batch, context)
        pending = [other for other in pending if len(other)] + [batch]
        if len(pending) > 2 and len(batch):  # the last two stay together, for totals to check
            is_complete = False
            yield pending.pop(0)
    last = concatenate_batches(pending)
    yield last if context.keep_totals else _drop_footer(last, is_complete, context)
