"""The user's row ids: their validation, normalization and lookup."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from nearkin.tables.errors import TableError
from nearkin.tables.reading import TypedTable
from nearkin.utils.arrays import Ints

type RowId = str | int

_MAX_ROW_NUMBER = 2**61
_INTEGER_PATTERN = r"^\d+(\.0)?$"


def create_row_numbers(start: int, count: int) -> pl.Series:
    return pl.int_range(start, start + count, eager=True)


def find_largest_integer(ids: pl.Series) -> int:
    """Return the largest id that a row number could repeat, or 0."""
    integers = ids.cast(pl.Int64, strict=False).drop_nulls().to_numpy()
    return int(integers[integers < _MAX_ROW_NUMBER].max(initial=0))


def format_ids(ids: RowId | Iterable[RowId]) -> list[str]:
    """Return one id, or several, as trimmed text without repeats."""
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        ids = [ids]
    return list(dict.fromkeys(str(id).strip() for id in ids))


def describe_invalid_ids(table: TypedTable, ids: pl.Series, row_indices: Ints) -> str | None:
    """Return why `ids`, which has an entry for each of `row_indices`, is not a key; else None."""
    if ids.has_nulls():
        row_index = row_indices[ids.is_null().arg_true()[0]]
        return f"has a missing value on {table.locate_row(row_index)}"
    if ids.n_unique() < len(ids):
        duplicate = ids.filter(ids.is_duplicated())[0]
        first, second = map(table.locate_row, row_indices[(ids == duplicate).arg_true()[:2]])
        return f"holds {duplicate!r} both on {first} and on {second}"
    return None


def normalize_ids(ids: pl.Series, stored_ids: pl.Series) -> pl.Series:
    """Spell integer ids as `stored_ids` does, since exporters turn 007 into 7 or 7.0."""
    if not (ids.str.contains(r"^\d").any() and stored_ids.str.contains(_INTEGER_PATTERN).all()):
        return ids
    normalized = ids.str.replace(r"^(\d+)\.0$", "$1")
    lengths = stored_ids.str.len_bytes()
    if stored_ids.str.ends_with(".0").all():
        normalized += ".0"
    elif lengths.n_unique() == 1 and stored_ids.str.starts_with("0").any():
        normalized = normalized.str.zfill(lengths[0])
    is_unmatched = ids.str.contains(_INTEGER_PATTERN) & ~ids.is_in(stored_ids.implode())
    return normalized.zip_with(is_unmatched.fill_null(False), ids)


def reject_unknown_ids(unknown_ids: Sequence[str], container_name: str) -> None:
    if unknown_ids:
        message = f"{container_name} has no row with the id {unknown_ids[0]!r}"
        if len(unknown_ids) > 1:
            message += f", nor with {len(unknown_ids) - 1:,} more of the requested ids"
        raise TableError(f"{message}.")


def find_id_positions(ids: Sequence[str], stored_ids: pl.Series) -> Ints:
    """Return the position in `stored_ids` of each distinct id, in the order of `ids`."""
    requested_ids = normalize_ids(pl.Series(ids, dtype=pl.String), stored_ids)
    requested_ids = requested_ids.unique(maintain_order=True)
    matches = stored_ids.is_in(requested_ids.implode()).arg_true()
    position_by_id = dict(zip(stored_ids.gather(matches), matches, strict=True))
    reject_unknown_ids([id for id in requested_ids if id not in position_by_id], "The model")
    return np.array([position_by_id[id] for id in requested_ids], np.int64)
