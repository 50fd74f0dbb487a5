"""A model's training rows as text, as the source table spelled them, with the user's ids."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from nearkin.tables.errors import TableError
from nearkin.tables.names import match_names
from nearkin.tables.parsing.text import format_cells, set_null, trim_cells
from nearkin.tables.reading import TypedTable
from nearkin.tables.vectors import abbreviate_vectors, has_vector_dtype
from nearkin.utils.arrays import Floats, Ints
from nearkin.utils.state import StateDict, check_state, get_checked_array


def format_source_cells(cells: pl.Series) -> pl.Series:
    """Return cells of any scalar type as trimmed text, with null for empty ones."""
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        raise TableError(
            f"Column {cells.name!r} holds nested values, but text or numbers are needed."
        )
    if cells.dtype == pl.Binary:  # such as UUIDs
        return cells.bin.encode("hex")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string("polars")
    if cells.dtype == pl.Datetime:
        return cells.cast(pl.String).str.replace(r"( 00:00:00)?\.0+$", "")
    texts = trim_cells(format_cells(cells))
    return set_null(texts, texts == "")


def _format_feature_cells(cells: pl.Series) -> pl.Series:
    return abbreviate_vectors(cells) if has_vector_dtype(cells) else format_source_cells(cells)


def format_columns(table: TypedTable, names: Iterable[str]) -> pl.DataFrame:
    """Return the source cells of those of `names` that `table` has, as text."""
    headers = match_names(names, table.cells.columns)
    return pl.DataFrame(
        {name: _format_feature_cells(table.cells[header]) for name, header in headers.items()}
    )


@dataclass(frozen=True, eq=False)
class SourceRows:
    """One entry for each row of the automatic model.

    Attributes
    ----------
    model_ids : ndarray of shape (n_rows,)
        The automatic model's ids, ascending.
    ids : polars.Series of shape (n_rows,)
        The user's ids, as text.
    cells : polars.DataFrame of shape (n_rows, n_stored_columns)
        The source cells, as text.
    timestamps : ndarray of shape (n_rows,) or None
        NaN for a missing time. None if the model stores no time column.
    """

    model_ids: Ints
    ids: pl.Series
    cells: pl.DataFrame
    timestamps: Floats | None = None

    def __len__(self) -> int:
        return len(self.model_ids)

    def find_positions(self, model_ids: Ints) -> Ints:
        return np.searchsorted(self.model_ids, model_ids)

    def get_ids(self, model_ids: Ints) -> pl.Series:
        return self.ids.gather(self.find_positions(model_ids))

    def with_rows(self, new_rows: SourceRows) -> SourceRows:
        """Return a copy with `new_rows` appended. Their `model_ids` must be the larger."""
        timestamps = None
        if self.timestamps is not None and new_rows.timestamps is not None:
            timestamps = np.concatenate([self.timestamps, new_rows.timestamps])
        return SourceRows(
            np.concatenate([self.model_ids, new_rows.model_ids]),
            pl.concat([self.ids, new_rows.ids]),
            pl.concat([self.cells, new_rows.cells], how="diagonal"),
            timestamps,
        )

    def without_rows(self, positions: Ints) -> SourceRows:
        keep_mask = np.ones(len(self), np.bool_)
        keep_mask[positions] = False
        return SourceRows(
            self.model_ids[keep_mask],
            self.ids.filter(keep_mask),
            self.cells.filter(keep_mask),
            None if self.timestamps is None else self.timestamps[keep_mask],
        )

    def get_state(self) -> StateDict:
        # Columns are named by position, since any name for the ids could be one of the user's.
        columns = [self.ids, *self.cells.get_columns()]
        frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        buffer = io.BytesIO()
        frame.write_parquet(buffer, statistics=False)
        return {
            "keys": self.model_ids,
            "columns": self.cells.columns,
            "parquet": np.frombuffer(buffer.getbuffer(), np.uint8),
            "times": self.timestamps,
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        model_ids = get_checked_array(state, "keys", np.int64, (None,))
        names = state["columns"]
        parquet_bytes = get_checked_array(state, "parquet", np.uint8, (None,)).tobytes()
        frame = pl.read_parquet(parquet_bytes, n_rows=len(model_ids) + 1)
        expected_shape = (len(model_ids), len(names) + 1)
        check_state(frame.shape == expected_shape, "the source rows have the wrong shape")
        check_state(set(frame.dtypes) == {pl.String}, "the source rows are not text")
        check_state((model_ids[1:] > model_ids[:-1]).all(), "the source rows are out of order")
        timestamps = None
        if state.get("times") is not None:
            timestamps = get_checked_array(state, "times", np.float64, model_ids.shape)
        ids, *columns = frame.get_columns()
        return cls(model_ids, ids, pl.DataFrame(dict(zip(names, columns, strict=True))), timestamps)
