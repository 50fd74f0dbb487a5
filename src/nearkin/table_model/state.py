"""The immutable state of a `TableModel`."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from nearkin.auto.model import AutoModel
from nearkin.table_model.column_roles import ColumnRoles
from nearkin.table_model.source_rows import SourceRows, format_columns
from nearkin.table_model.split_keys import extract_timestamps
from nearkin.tables.reading import TypedTable
from nearkin.utils.arrays import Ints
from nearkin.utils.state import StateDict, check_state
from nearkin.utils.validation import is_integer

_MAX_COUNT = 2**62


@dataclass(frozen=True, eq=False)
class TableModelState:
    """One consistent version of a model. An update builds another.

    Attributes
    ----------
    model : AutoModel
        Its held-out predictions are already computed, so that no reader has to tune.
    columns : ColumnRoles
    rows : SourceRows
    last_row_number : int
        Added rows without ids are numbered after this, so that no number is reused.
    added_count, removed_count : int
        Rows added and removed since tuning.
    """

    model: AutoModel
    columns: ColumnRoles
    rows: SourceRows
    last_row_number: int
    added_count: int = 0
    removed_count: int = 0

    def get_state(self) -> StateDict:
        return {
            "model": self.model.get_state(),
            "layout": self.columns.get_state(),
            "rows": self.rows.get_state(),
            "counts": {
                "numbered": self.last_row_number,
                "added": self.added_count,
                "removed": self.removed_count,
            },
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        model = AutoModel.from_state(state["model"])
        columns = ColumnRoles.from_state(state["layout"])
        rows = SourceRows.from_state(state["rows"])
        counts = [state["counts"][key] for key in ("numbered", "added", "removed")]
        for count in counts:
            check_state(is_integer(count) and 0 <= count < _MAX_COUNT, "a row count is invalid")
        check_state(
            np.array_equal(rows.model_ids, model.ids), "the source rows are not the model's"
        )
        check_state(columns.group in (None, *rows.cells.columns), "the source rows lack the group")
        check_state(
            rows.timestamps is None or columns.time in columns.stored_names,
            "there are times but no time column",
        )
        encoders = model.encoder.column_encoders if model.encoder else []
        encoded_names = {name for encoder in encoders for name in encoder.names}
        check_state(
            encoded_names and encoded_names == set(columns.feature_names),
            "the feature columns are not the model's",
        )
        return cls(model, columns, rows, *counts)


def extract_source_rows(
    table: TypedTable, columns: ColumnRoles, row_indices: Ints, model_ids: Ints, ids: pl.Series
) -> SourceRows:
    """Return what a model stores of some rows. The ids have an entry for each of `row_indices`."""
    timestamps = None
    if columns.time is not None and columns.time in columns.stored_names:
        timestamps = extract_timestamps(table, columns.time, row_indices)
    cells = format_columns(table, columns.stored_names)[row_indices]
    return SourceRows(model_ids, ids.rename("id"), cells, timestamps)
