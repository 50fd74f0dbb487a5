"""Queries in the form that kernels read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from nearkin.indexes.disk.rows import DiskRows
from nearkin.kernels.widening import copy_to_float64
from nearkin.metrics import Metric
from nearkin.utils.arrays import Floats, Ints, MatrixLike, Rows
from nearkin.utils.dlpack import copy_to_host, is_dlpack_array


class Queries:
    """A batch of transformed queries in float64.

    Kernels read `records`, which has one row per query. A dense query is its own record. The record
    of a sparse query holds the addresses of its columns and values, and its nonzero count.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.count: int = rows.shape[0]
        if isinstance(rows, np.ndarray):
            self.records: Floats = rows
            return
        self.columns = rows.indices.astype(np.int32)
        starts = rows.indptr[:-1].astype(np.int64)
        column_addresses = self.columns.ctypes.data + self.columns.itemsize * starts
        value_addresses = rows.data.ctypes.data + rows.data.itemsize * starts
        fields = [column_addresses, value_addresses, np.diff(rows.indptr)]
        self.records = np.column_stack(fields).view(np.float64)

    @classmethod
    def from_rows(cls, metric: Metric, transformed_rows: Rows) -> Queries:
        """Convert the output of `metric.transform_rows` to float64, and apply the row scales.

        The result may share the memory of `transformed_rows`, so it must not be written to.
        """
        if isinstance(transformed_rows, np.ndarray):
            rows = transformed_rows
            # Kernels are compiled for contiguous, aligned and writable arrays.
            if not (type(rows) is np.ndarray and rows.dtype == np.float64 and rows.flags.carray):
                rows = copy_to_float64(rows)
            if (row_scales := metric.compute_row_scales(rows)) is not None:
                rows = rows * row_scales[:, None]
            return cls(rows)
        sparse_rows = transformed_rows.astype(np.float64)
        if (row_scales := metric.compute_row_scales(sparse_rows)) is not None:
            sparse_rows.data *= np.repeat(row_scales, np.diff(sparse_rows.indptr))
        return cls(sparse_rows)

    def get_range(self, start: int, stop: int) -> Queries:
        """Return the queries `start:stop`. Dense ones are not copied."""
        return self if stop - start == self.count else Queries(self.rows[start:stop])

    def take(self, positions: Ints) -> Queries:
        """Return a copy of the queries at `positions`."""
        rows = self.rows
        return Queries(rows.take(positions, 0) if rows is self.records else rows[positions])


def create_query_getter(
    rows: Rows, convert: Callable[[Rows, int], Queries]
) -> Callable[[slice | Ints], Queries]:
    """Return a function that converts a subset of `rows`. `convert` also takes a row number."""
    can_skip_slicing = not isinstance(rows, DiskRows)  # slicing would copy a sparse matrix

    def get_queries(subset: slice | Ints) -> Queries:
        if isinstance(subset, slice):
            is_whole = subset.stop - subset.start == rows.shape[0] and can_skip_slicing
            return convert(rows if is_whole else rows[subset], subset.start)
        try:
            return convert(rows[subset], 0)
        except ValueError:  # repeat row by row, so that the message has the right row number
            for row in subset.tolist():
                convert(rows[row : row + 1], row)
            raise

    return get_queries


def expand_single_query(X: Any) -> MatrixLike | None:
    """Return a one-dimensional X as a matrix of one row, or None if X is anything else."""
    if isinstance(X, (list, tuple)):
        return [X] if X and np.isscalar(X[0]) else None
    if len(getattr(X, "shape", ())) != 1:
        return None
    if sparse.issparse(X):
        return X.reshape(1, -1)
    return (copy_to_host(X) if is_dlpack_array(X) else np.asanyarray(X))[None]
