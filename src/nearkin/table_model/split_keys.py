"""Each row's group and time, which restrict its neighbors in cross-validation and audits."""

import numpy as np
import polars as pl

from nearkin.tables.errors import TableError
from nearkin.tables.parsing.dates import convert_to_utc
from nearkin.tables.parsing.text import fold_case, is_case_significant
from nearkin.tables.reading import TypedTable
from nearkin.utils.arrays import Floats, Ints


def extract_timestamps(table: TypedTable, name: str, row_indices: Ints) -> Floats:
    """Return the times of some rows as numbers: NaN if the value, or the column, is missing."""
    if name not in table.frame.columns:
        return np.full(len(row_indices), np.nan)
    times = table.frame[name].gather(row_indices)
    if times.dtype == pl.String:
        raise TableError(
            f"The time column {name!r} holds neither dates nor numbers, but text like {times[0]!r}."
        )
    if times.dtype == pl.Datetime:  # local times are not monotonic across offsets
        times = convert_to_utc(times, table.cells[name].gather(row_indices))
    return times.cast(pl.Float64).to_numpy()


def rank_timestamps(timestamps: Floats) -> Ints:
    """Return dense ranks, in which missing times come last."""
    return np.unique(timestamps, return_inverse=True)[1]


def encode_groups(groups: pl.Series, is_literal: bool) -> Ints:
    """Return a code for each row's group. A row without one is a group by itself.

    Unless `is_literal`, 007, 7 and 7.0 are one group, and letter case counts as in a category.
    """
    if not is_literal:
        groups = groups.str.replace(r"^0*(\d+?)(\.0)?$", "$1")
        if not is_case_significant(groups):
            groups = fold_case(groups)
    codes = groups.rank("dense").cast(pl.Int64)
    return codes.fill_null(-pl.int_range(len(groups), eager=True)).to_numpy()
