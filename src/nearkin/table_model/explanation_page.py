"""A self-contained HTML page of predictions and their comparable cases."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from nearkin.report.templates import write_page
from nearkin.table_model.explanation import ExplainedNeighbor, ExplainedRow
from nearkin.table_model.explanation_text import (
    describe_sum,
    format_interval,
    format_probabilities,
    select_columns,
)
from nearkin.table_model.state import TableModelState
from nearkin.tables.errors import TableError
from nearkin.tables.formatting import format_number
from nearkin.tables.messages import Option
from nearkin.utils.filesystem import FilePath

_MAX_ROWS = 1000
_MAX_COLUMNS = 30


def _build_cell(neighbor: ExplainedNeighbor, column: str) -> dict[str, Any]:
    difference = neighbor.differences.get(column)
    difference_text = ""
    if difference:
        difference_text = ("+" if difference > 0 else "\N{MINUS SIGN}") + format_number(
            abs(difference)
        )
    return {
        "text": neighbor.cells.get(column),
        "difference": difference_text,
        "is_near": column in neighbor.near,
        "is_far": column in neighbor.far,
    }


def _build_section(
    row: ExplainedRow, target: str, shown: Sequence[str], positive_class: str | None
) -> dict[str, Any]:
    columns = select_columns(row, row.neighbors, shown, _MAX_COLUMNS)
    return {
        "row": row,
        "uncertainty": format_probabilities(row.probabilities)
        if row.probabilities
        else format_interval(row),
        "sum": describe_sum(row, target, positive_class),
        "lines": [
            (name, row.cells.get(name), [_build_cell(neighbor, name) for neighbor in row.neighbors])
            for name in columns
        ],
        "omitted_count": len(row.cells.keys() - set(columns)),
    }


def write_explanation_page(
    path: FilePath, state: TableModelState, rows: Iterable[ExplainedRow]
) -> int:
    """Write a section for each of `rows`, and return their number."""
    model = state.model
    columns = state.columns
    positive_class = None
    if model.classes is not None and model.positive_index is not None:
        positive_class = model.classes[model.positive_index]
    sections = [
        _build_section(row, columns.target, columns.shown_names, positive_class)
        for row in islice(rows, _MAX_ROWS + 1)
    ]
    if len(sections) > _MAX_ROWS:
        raise TableError(
            t"A page holds at most {_MAX_ROWS:,} rows. Choose some with {Option('ids')}, or write "
            t"a table instead."
        )
    write_page(
        path,
        "explanations.html",
        title=f"Predictions of {columns.target}",
        target=columns.target,
        training_row_count=len(state.rows),
        shown_count=len(columns.shown_names),
        sections=sections,
    )
    return len(sections)
