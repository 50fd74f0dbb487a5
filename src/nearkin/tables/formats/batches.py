"""Batches of cells as the source holds them, before any column has a type."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from nearkin.tables.errors import TableError
from nearkin.tables.parsing.text import format_cells
from nearkin.utils.arrays import Bools, Ints

_BATCH_VALUES = 1 << 21
_ASSUMED_LIST_LENGTH = 256


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive rows of a table."""

    cells: pl.DataFrame
    lines: Ints
    """Each row's line in a text file, or else its row number, from 1."""
    typed_masks: dict[str, Bools] = field(default_factory=dict)
    """For a workbook's columns, the cells that hold a number rather than text that spells one."""
    unevaluated_masks: dict[str, Bools] = field(default_factory=dict)
    """For some of a workbook's columns, the cells that hold a formula without a saved value."""
    level_orders: dict[str, pl.Series] = field(default_factory=dict)
    """The levels of each ordered categorical column, ascending."""
    index_names: Sequence[str] = ()
    """The columns in which pandas stored its index."""
    index: pl.Series | None = None
    """A pandas frame's index, if it is unique and not the default one."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def columns(self) -> dict[str, pl.Series]:
        return self.cells.to_dict()

    def take(self, rows: Ints | slice) -> Self:
        return dataclasses.replace(
            self,
            cells=self.cells[rows],
            lines=self.lines[rows],
            typed_masks={name: mask[rows] for name, mask in self.typed_masks.items()},
            unevaluated_masks={name: mask[rows] for name, mask in self.unevaluated_masks.items()},
            index=None if self.index is None else self.index[rows],
        )

    def rename(self, names: Mapping[str, str]) -> Self:
        """Rename columns of `cells`, once they have been converted."""
        return dataclasses.replace(self, cells=self.cells.rename(names)) if names else self


@dataclass(frozen=True)
class ParquetPart:
    """The first `row_count` rows of one file in a Parquet dataset."""

    path: Path
    row_count: int
    row_size: int
    """The approximate number of values in a row."""
    partition: tuple[tuple[str, str | None], ...] = ()
    """The columns that Hive-style directories, such as year=2024, give every row."""


def _concatenate_cells(columns: Sequence[pl.Series]) -> pl.Series:
    """Concatenate one column's batches, whose dtypes may vary in JSON Lines or a dataset."""
    frames = [
        (cells if cells.count() else pl.Series(cells.name).clear(len(cells))).to_frame()
        for cells in columns
    ]
    try:
        joined = pl.concat(frames, how="vertical_relaxed").to_series()
    except pl.exceptions.PolarsError:
        listing = ", ".join(sorted({str(cells.dtype) for cells in columns if cells.count()}))
        raise TableError(f"Column {columns[0].name!r} has incompatible types: {listing}.") from None
    return joined if joined.count() else joined.cast(pl.String)


def concatenate_batches(batches: Sequence[RecordBatch]) -> RecordBatch:
    """Concatenate a source's batches. A workbook has only one, so no masks need joining."""
    first = batches[0]
    if len(batches) == 1:
        return first
    frames = [batch.cells for batch in batches]
    index = None
    if first.index is not None:
        index = pl.concat(batch.index for batch in batches if batch.index is not None)
    if all(frame.dtypes == first.cells.dtypes for frame in frames):
        cells = pl.concat(frames)
    else:
        cells = pl.DataFrame(list(map(_concatenate_cells, zip(*frames, strict=True))))
    lines = np.concatenate([batch.lines for batch in batches])
    return dataclasses.replace(first, cells=cells, lines=lines, index=index)


def create_categorical(levels: pl.Series, codes: pl.Series) -> pl.Series:
    """Return `levels[codes]` as a Categorical column, unless the levels have no text form."""
    if levels.dtype.is_nested() or levels.dtype == pl.Binary:
        return levels.gather(codes)
    return format_cells(levels).cast(pl.Categorical).gather(codes)


def number_rows(start: int, row_count: int) -> Ints:
    """Return the 1-based numbers of `row_count` rows that follow `start` others."""
    return np.arange(start + 1, start + row_count + 1)


def estimate_row_size(dtypes: Sequence[pl.DataType]) -> int:
    """Estimate the number of values in a row. A list's dtype does not give its length."""
    return sum(
        getattr(dtype, "size", _ASSUMED_LIST_LENGTH) if dtype.is_nested() else 1 for dtype in dtypes
    )


def choose_batch_length(dtypes: Sequence[pl.DataType]) -> int:
    return max(_BATCH_VALUES // max(estimate_row_size(dtypes), 16), 4096)
