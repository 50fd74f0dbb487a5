"""Columns of vectors, such as embeddings: lists of numbers, or text such as "[0.1, 0.2]"."""

import numpy as np
import polars as pl

from nearkin.tables.errors import TableError
from nearkin.utils.arrays import Floats

_VECTOR_TEXT = r"^\[[-+0-9.eE,\s]+\]$"
_MAX_FORMATTED_COMPONENTS = 3


def has_vector_dtype(values: pl.Series) -> bool:
    dtype = values.dtype
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()


def _convert_to_lists(values: pl.Series) -> pl.Series:
    """Return lists of floats, with null for an empty list."""
    if values.dtype == pl.String:
        values = values.str.extract_all(r"[^\s,\[\]]+")
    elif not (has_vector_dtype(values) or values.null_count() == len(values)):
        raise TableError(f"Column {values.name!r} must hold vectors; got the type {values.dtype}.")
    try:
        lists = values.cast(pl.List(pl.Float64))
    except pl.exceptions.InvalidOperationError:
        raise TableError(
            f"Column {values.name!r} must hold vectors such as [0.1, 0.2], but has other text."
        ) from None
    return pl.select(pl.when(lists.list.len() > 0).then(lists)).to_series()


def holds_vectors(values: pl.Series) -> bool:
    """Return whether the present values are vectors of one length. Few values form a category."""
    values = values.drop_nulls()
    if values.dtype == pl.String:
        is_vector_text = all(
            cells.str.contains(_VECTOR_TEXT).all() for cells in (values[:1], values)
        )
        if not (is_vector_text and 2 * values.n_unique() > len(values)):
            return False
    elif not has_vector_dtype(values):
        return False
    try:
        return _convert_to_lists(values).list.len().drop_nulls().n_unique() == 1
    except TableError:
        return False


def count_dimensions(values: pl.Series) -> int:
    """Return the most frequent length of the vectors, or 1 if all are missing."""
    lengths = _convert_to_lists(values).list.len().drop_nulls()
    return int(lengths.mode().sort()[-1]) if len(lengths) else 1


def stack_vectors(values: pl.Series, dimension_count: int) -> Floats:
    """Return a matrix with a row for each vector, and NaN for missing values."""
    lists = _convert_to_lists(values)
    lengths = lists.list.len().drop_nulls()
    if len(invalid_lengths := lengths.filter(lengths != dimension_count)):
        raise TableError(
            f"Column {values.name!r} has a vector of {invalid_lengths[0]} numbers; expected "
            f"{dimension_count}."
        )
    matrix = np.full((len(lists), dimension_count), np.nan)
    if len(lengths):
        components = lists.drop_nulls().explode().to_numpy()
        matrix[lists.is_not_null().to_numpy()] = components.reshape(-1, dimension_count)
    if np.isinf(matrix).any():
        raise TableError(f"Column {values.name!r} has a vector with an infinite component.")
    return matrix


def abbreviate_vectors(values: pl.Series) -> pl.Series:
    """Return text with the first components of each vector."""
    lists = _convert_to_lists(values)
    components = lists.list.head(_MAX_FORMATTED_COMPONENTS)
    texts = components.list.eval(pl.element().round_sig_figs(3).cast(pl.String)).list.join(", ")
    is_abbreviated = (lists.list.len() > _MAX_FORMATTED_COMPONENTS).any()
    return ("[" + texts + (", ...]" if is_abbreviated else "]")).alias(values.name)
