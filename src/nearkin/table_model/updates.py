"""Add and remove rows. Each function returns a new state, and leaves the given one unchanged."""

from dataclasses import replace

import numpy as np
import polars as pl

from nearkin.table_model.column_roles import ColumnRoles
from nearkin.table_model.drift import DriftMonitor
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.row_ids import (
    create_row_numbers,
    describe_invalid_ids,
    find_largest_integer,
    normalize_ids,
)
from nearkin.table_model.source_rows import format_source_cells
from nearkin.table_model.split_keys import encode_groups, rank_timestamps
from nearkin.table_model.state import TableModelState, extract_source_rows
from nearkin.table_model.targets import extract_targets
from nearkin.tables.errors import TableError
from nearkin.tables.messages import Option
from nearkin.tables.names import match_names
from nearkin.tables.options import ReadOptions
from nearkin.tables.reading import TypedTable, read_table
from nearkin.tables.schema import ColumnType, Schema
from nearkin.tables.sources import Source
from nearkin.utils.arrays import Ints


def _assign_ids(state: TableModelState, table: TypedTable, row_indices: Ints) -> pl.Series:
    """Return the ids of the rows to add, as text."""
    columns = state.columns
    cells = None
    if columns.id:
        cells = table.require_ids(columns.id)
    elif columns.index_name:
        cells = columns.find_ids(table)
    if cells is None:
        row_numbers = create_row_numbers(state.last_row_number + 1, len(table))
        return format_source_cells(row_numbers.gather(row_indices))
    ids = normalize_ids(format_source_cells(cells.gather(row_indices)), state.rows.ids)
    if problem := describe_invalid_ids(table, ids, row_indices):
        raise TableError(f"The id column {cells.name!r} {problem}. Ids must be unique.")
    return ids


def _find_replaced_rows(state: TableModelState, ids: pl.Series, may_replace: bool) -> Ints:
    """Return the positions of the stored rows that have one of `ids`."""
    if not (state.columns.id or state.columns.index_name):
        if may_replace:
            raise TableError(
                t"{Option('replace', True)} needs ids, but the model has no id column."
            )
        return np.empty(0, np.int64)
    positions = state.rows.ids.is_in(ids.implode()).arg_true().to_numpy().astype(np.int64)
    if len(positions) and not may_replace:
        conflict = f"The model already has the id {state.rows.ids[int(positions[0])]!r}"
        if len(positions) > 1:
            conflict += f", and {len(positions) - 1:,} more of these ids"
        raise TableError(
            t"{conflict}. Give the new rows other ids, or pass {Option('replace', True)} to "
            t"replace the stored rows."
        )
    return positions


def _check_drift(state: TableModelState, frame: pl.DataFrame, force: bool) -> None:
    """Warn of drift in `frame`, and reject a likely change of unit unless `force` is set."""
    monitor = DriftMonitor(state.model, state.columns.target)
    monitor.update(frame)
    findings = monitor.get_findings()
    unit_changes = [finding.message for finding in findings if finding.suggests_unit_change]
    if unit_changes and not force:
        raise TableError(
            t"{' '.join(unit_changes)} No row was added. Convert the values, or pass "
            t"{Option('force', True)} if they are correct."
        )
    for finding in findings:
        warn_about_table(finding.message)


def _drop_rows(state: TableModelState, positions: Ints) -> TableModelState:
    if not len(positions):
        return state
    return replace(
        state,
        model=state.model.without_rows(state.rows.model_ids[positions]),
        rows=state.rows.without_rows(positions),
        removed_count=state.removed_count + len(positions),
    )


def _update_split_keys(state: TableModelState) -> TableModelState:
    columns = state.columns
    groups = None
    if columns.group is not None:
        groups = encode_groups(state.rows.cells[columns.group], columns.is_group_literal)
    times = None if state.rows.timestamps is None else rank_timestamps(state.rows.timestamps)
    if groups is None and times is None:
        return state
    return replace(state, model=state.model.with_split_keys(groups, times))


def add_rows(
    state: TableModelState, table: TypedTable, may_replace: bool, force: bool
) -> tuple[TableModelState, list[str]]:
    """Return the state with the labeled rows of `table` added, and the ids of those rows."""
    target = state.columns.target
    classes = state.model.classes
    y, row_indices = extract_targets(table, target, None if classes is None else classes.tolist())
    if not len(row_indices):
        raise TableError(f"No row of {table.source} has a value for {target!r}.")
    ids = _assign_ids(state, table, row_indices)
    replaced_positions = _find_replaced_rows(state, ids, may_replace)
    labeled_rows = table.take(row_indices)
    _check_drift(state, labeled_rows.frame.with_columns(pl.Series(target, y)), force)

    model, model_ids = state.model.with_rows(labeled_rows, y)
    last_row_number = state.last_row_number + len(table)
    if state.columns.index_name:
        last_row_number = max(last_row_number, find_largest_integer(ids))
    new_rows = extract_source_rows(table, state.columns, row_indices, model_ids, ids)
    state = replace(
        state,
        model=model,
        rows=state.rows.with_rows(new_rows),
        last_row_number=last_row_number,
        added_count=state.added_count + len(new_rows),
    )
    state = _update_split_keys(_drop_rows(state, replaced_positions))
    state.model.get_held_out()  # replacing most held-out rows discards their predictions
    return state, ids.to_list()


def remove_rows(state: TableModelState, positions: Ints) -> TableModelState:
    """Return the state without the rows at `positions` of `state.rows`."""
    state = _drop_rows(state, positions)
    state.model.get_held_out()  # removing most held-out rows discards their predictions
    return state


def read_listed_ids(source: Source, columns: ColumnRoles, read_options: ReadOptions) -> list[str]:
    """Return the ids in a table's id column, or else in "id" (as `audit` writes) or "row"."""
    id_name = columns.id or columns.index_name
    # One of the model's other columns may have one of these names, and its values are not ids.
    other_names = [name for name in (columns.target, *columns.roles) if name != columns.id]
    names = [
        name
        for name in dict.fromkeys([id_name, "id", None if columns.id else "row"])
        if name and (name == columns.id or not match_names([name], other_names))
    ]
    schema = Schema(dict.fromkeys(names, ColumnType("other")), encoding=columns.schema.encoding)
    table = read_table(source, schema, optional=names, **read_options)
    if present_names := list(match_names(names, table.cells.columns)):
        ids = table.cells[table.find_column(present_names[0])]
    elif columns.index_name and table.index is not None:
        ids = table.index
    elif names:
        ids = table.require_ids(names[0])
    else:
        raise TableError("This model's ids are row numbers. Pass those instead of a table.")
    return format_source_cells(ids).drop_nulls().to_list()
