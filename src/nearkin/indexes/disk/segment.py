"""Exact search of rows on disk: each block becomes a temporary segment for one batch of queries."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nearkin.indexes.disk.rows import DiskRows
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.vector_store import transform_stored_rows
from nearkin.metrics import Metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Array, Ints, Rows
from nearkin.utils.parallel import get_thread_count
from nearkin.utils.prefetch import prefetch
from nearkin.utils.state import ExternalValue, StateDict

_ROW_OVERHEAD_BYTES = 48  # ids, row scales and a tree's permutation


def _estimate_scratch_per_row(source: DiskRows, metric: Metric) -> int:
    """Return the bytes that searching a block takes per row, beyond one copy of the row."""
    row = source[:1]
    metric.validate_rows(row, 0)
    transformed = metric.transform_rows(row)
    # A tree takes most: a copy in leaf order and, during the build, a column-major float copy.
    float_size = 4 if metric.compute_row_scales(transformed) is None else 8
    scratch_bytes = transformed.nbytes + transformed.size * max(transformed.itemsize, float_size)
    if transformed is not row:
        scratch_bytes += transformed.nbytes
    # A mapped block is not copied at all, and a prefetched one is a second copy.
    scratch_bytes += -row.nbytes if source.is_mapped else row.nbytes
    return scratch_bytes + _ROW_OVERHEAD_BYTES


class DiskSegment:
    """The rows of an index that stay in the files of a `DiskRows`."""

    def __init__(
        self,
        source: DiskRows,
        metric: Metric,
        create_block: Callable[[Rows, Ints], Segment],
        ids: Ints | None = None,
    ) -> None:
        """`create_block` takes transformed rows and their ids. `ids` ascend; None counts from 0."""
        self.source = source
        self.metric = metric
        self._create_block = create_block
        self._ids = ids
        self._block_slices = source.split_into_blocks(_estimate_scratch_per_row(source, metric))
        self._cached_block: Segment | None = None

    @property
    def block_size(self) -> int:
        """The largest number of rows in a block."""
        return self._block_slices[0].stop

    @property
    def first_id(self) -> int:
        return int(self.get_ids(slice(1))[0])

    @property
    def last_id(self) -> int:
        return int(self.get_ids(slice(-1, None))[0])

    @property
    def transformed(self) -> _TransformedRows:
        """A `RowContainer` of the rows as the metric reads them."""
        return _TransformedRows(self)

    def validate_rows(self) -> None:
        """Apply `metric.validate_rows`. That reads all rows, so it is skipped if it is a no-op."""
        if type(self.metric).validate_rows is not Metric.validate_rows:
            for row_slice in self._block_slices:
                self.metric.validate_rows(self.source[row_slice], row_slice.start)

    def get_ids(self, row_slice: slice = slice(None)) -> Ints:
        if self._ids is None:
            return np.arange(*row_slice.indices(len(self.source)))
        return self._ids[row_slice]

    def _find_positions(self, ids: Ints) -> Ints:
        return ids if self._ids is None else np.searchsorted(self._ids, ids)

    def get_rows(self, ids: Ints) -> Array:
        return self.source[self._find_positions(ids)]

    def get_state(self, live_ids: Ints) -> StateDict:
        """Return a state whose rows are a memory map in a model file, and paths in a pickle."""
        map_rows = functools.cache(lambda: self.source.as_map(self._find_positions(live_ids)))
        reference = self.source if self.source.has_paths else map_rows()
        rows = ExternalValue(reference, map_rows)
        return {"ids": live_ids, "rows": rows, "memory": self.source.memory}

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        """See `Segment.search`."""
        k = params.k
        block_count = len(self._block_slices)
        if block_count > 1:  # nothing that is built for a block serves a later batch
            remaining_query_count = queries.count
        if k is None:
            params = params._replace(expected_count=params.expected_count / block_count)
        results: list[Neighbors] = []

        def search_block(block: Segment) -> None:
            block_params = params
            if k is not None and results:  # no row beyond the current k-th distance is needed
                block_params = params._replace(radii=results[0].get_kth_distances(k))
            results.append(block.search(queries, block_params, remaining_query_count, n_jobs))
            # Radius results only grow, so merging similar sizes keeps the total cost O(n log n).
            while len(results) > 1 and (k or 2 * len(results[-1].ids) >= len(results[-2].ids)):
                results[-2:] = [Neighbors.merge(results[-2:], k)]

        self._for_each_block(search_block, params, n_jobs)
        return Neighbors.merge(results, k)

    def count(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Ints:
        """See `Segment.count`."""
        counts = np.zeros(queries.count, np.int64)

        def count_in_block(block: Segment) -> None:
            counts[:] += block.count(queries, params, queries.count, n_jobs)

        self._for_each_block(count_in_block, params, n_jobs)
        return counts

    def _for_each_block(
        self, consume: Callable[[Segment], None], params: SearchParams, n_jobs: int | None
    ) -> None:
        """Call `consume` on every block that has an allowed row, and on at least one block.

        A callback, unlike a generator, lets each block be freed before the next one is built.
        """
        row_slices = self._block_slices
        if len(row_slices) == 1:
            self.source.check_unchanged()
            if self._cached_block is None:
                self._cached_block = self._load_block(row_slices[0], self.source[:])
            consume(self._cached_block)
            return
        if len(params.id_mask):
            allowed = [block for block in row_slices if params.id_mask[self.get_ids(block)].any()]
            row_slices = allowed or row_slices[:1]
        for row_slice, rows in zip(row_slices, self._read_blocks(row_slices, n_jobs), strict=True):
            consume(self._load_block(row_slice, rows))

    def _load_block(self, row_slice: slice, rows: Array) -> Segment:
        transformed_rows = transform_stored_rows(self.metric, rows)
        return self._create_block(transformed_rows, self.get_ids(row_slice))

    def _read_blocks(self, row_slices: list[slice], n_jobs: int | None) -> Iterator[Array]:
        blocks = map(self.source.__getitem__, row_slices)
        if self.source.is_mapped or get_thread_count(n_jobs) == 1:
            return blocks
        return prefetch(blocks)


class _TransformedRows(NamedTuple):
    segment: DiskSegment

    @property
    def first_id(self) -> int:
        return self.segment.first_id

    def get_rows(self, ids: Ints) -> Rows:
        return self.segment.metric.transform_rows(self.segment.get_rows(ids))
