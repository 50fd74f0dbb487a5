"""An explanation on a terminal: the row beside its neighbors, and then their contributions."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import batched, zip_longest

from nearkin.cli.console import format_value, print_grid, print_line
from nearkin.table_model.explanation import ExplainedNeighbor, ExplainedRow
from nearkin.table_model.explanation_text import (
    describe_sum,
    format_interval,
    format_probabilities,
    select_columns,
)
from nearkin.tables.formatting import format_count, format_percent

_MAX_NEIGHBORS_PER_GRID = 5
_MAX_PRINTED_COLUMNS = 20
_MAX_CELL_LENGTH = 120
_GRID_PADDING = 2
_NEAR_MARKER = "="
_FAR_MARKER = "!"
_MISSING_TEXT = "(missing)"


def _shorten_cell(cell: str | None) -> str:
    text = cell or _MISSING_TEXT
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:_MAX_CELL_LENGTH]}..."


def _format_cell(neighbor: ExplainedNeighbor, column: str) -> str:
    text = _shorten_cell(neighbor.cells.get(column))
    if column in neighbor.near:
        return f"{text} {_NEAR_MARKER}"
    if column in neighbor.far:
        return f"{text} {_FAR_MARKER}"
    return f"{text}  "


def _build_grid(
    row: ExplainedRow, neighbors: Sequence[ExplainedNeighbor], target: str, shown: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the header, and then the lines, of a grid with a column for each neighbor."""
    yield ["", "this row", *(neighbor.id for neighbor in neighbors)]
    label = "?" if row.label is None else format_value(row.label)
    yield [target, label, *(format_value(neighbor.target) for neighbor in neighbors)]
    yield ["weight", "", *(format_percent(neighbor.weight) for neighbor in neighbors)]
    distances = [format_value(neighbor.distance, 3) for neighbor in neighbors]
    if row.distance_unit == "km":
        yield ["distance (km)", "", *distances]
    else:
        yield ["distance", "", *distances]
        for name in neighbors[0].kilometres:
            distances = [format_value(neighbor.kilometres[name], 3) for neighbor in neighbors]
            yield [f"{name} (km)", "", *distances]
    if any(neighbor.shared_words for neighbor in neighbors):
        word_lists = [", ".join(neighbor.shared_words or ()) for neighbor in neighbors]
        yield ["shared words", "", *word_lists]

    names = select_columns(row, neighbors, shown, _MAX_PRINTED_COLUMNS)
    for name in names:
        neighbor_cells = [_format_cell(neighbor, name) for neighbor in neighbors]
        yield [name, _shorten_cell(row.cells.get(name)), *neighbor_cells]
    if omitted_count := len(row.cells.keys() - set(names)):
        yield [f"({omitted_count:,} more columns)"]


def _count_neighbors_per_grid(row: ExplainedRow, target: str, shown: Sequence[str]) -> int:
    """Return how many neighbors fit the terminal's width."""
    if not (sys.stdout.isatty() and row.neighbors):
        return _MAX_NEIGHBORS_PER_GRID
    grid_columns = zip_longest(*_build_grid(row, row.neighbors, target, shown), fillvalue="")
    name_width, query_width, *neighbor_widths = (
        _GRID_PADDING + max(map(len, cells)) for cells in grid_columns
    )
    free_width = shutil.get_terminal_size().columns - name_width - query_width
    return max(1, min(_MAX_NEIGHBORS_PER_GRID, free_width // max(neighbor_widths)))


def _build_contribution_lines(row: ExplainedRow) -> Iterator[list[str]]:
    for name, contribution in (
        (f"these {row.listed.count:,}", row.listed),
        (f"{row.others.count:,} more", row.others),
        ("base rate", row.base_rate),
    ):
        if isinstance(contribution.adds, dict) and (contribution.count or contribution.weight):
            yield [
                name,
                format_percent(contribution.weight),
                format_probabilities(contribution.adds),
            ]


def _print_value_sum(row: ExplainedRow, target: str) -> None:
    """A group's term in the weighted sum is omitted, since it would look like a target value."""
    print_line(f"  {describe_sum(row, target)}")
    if row.others.count:
        print_line(
            f"  The {format_count(row.listed.count, 'case')} shown: "
            f"{format_percent(row.listed.weight)} of the weight; the other {row.others.count:,}: "
            f"{format_percent(row.others.weight)}."
        )


def print_explanation(row: ExplainedRow, target: str, shown: Sequence[str]) -> None:
    """`shown` lists the display-only columns."""
    uncertainty = (
        format_probabilities(row.probabilities) if row.probabilities else format_interval(row)
    )
    print_line(
        f"Row {row.id}: {target} is predicted as {format_value(row.prediction)} ({uncertainty})"
    )
    if row.unusual:
        print_line("This row is unlike the training rows, so the prediction is less reliable.")
    grid_size = _count_neighbors_per_grid(row, target, shown)
    for neighbors in batched(row.neighbors, grid_size, strict=False):
        header, *lines = _build_grid(row, neighbors, target, shown)
        print_grid(header, lines)
        print_line()
    if row.probabilities:
        header = ["neighbors", "weight", "contribution"]
        print_grid(header, _build_contribution_lines(row), right_aligned=(1,))
    else:
        _print_value_sum(row, target)
    print_line(f"  In the columns that matter: {_NEAR_MARKER} similar, {_FAR_MARKER} different")
    print_line()
