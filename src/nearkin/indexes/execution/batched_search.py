"""One search over all segments, split into batches to bound its scratch memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from nearkin.indexes.execution.results import check_result_fits, get_result_capacity
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.segment import Segment
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Ints
from nearkin.utils.parallel import get_thread_count, split_range_evenly

DEFAULT_BATCH_BYTES = 64 * 2**20

# Scratch memory per query, and per neighbor in each kind of search.
_QUERY_ORDER_BYTES = 24
_QUERY_OVERHEAD_BYTES = 48  # including the order
_TOP_K_NEIGHBOR_BYTES = 16
_RADIUS_NEIGHBOR_BYTES = 48
_TIE_DETECTION_BYTES = 80
_TIED_NEIGHBOR_BYTES = 128
_MERGE_SCRATCH_RATIO = 6

_SAMPLE_QUERY_COUNT = 48
_DEFAULT_EXPECTED_COUNT = 64.0  # neighbors per query, in a radius search too small to sample
_ESTIMATE_ERROR_RATIO = 4

type BatchConsumer = Callable[[slice, Neighbors], None]
"""Receives a slice of the queries, and their neighbors."""


class BatchSource(Protocol):
    """Provides the neighbors of `query_count` queries, one batch at a time."""

    query_count: int
    keep_ties: bool

    def for_each_batch(self, consume: BatchConsumer, extra_bytes: float = 0) -> None: ...


class CachedSearch:
    """A `BatchSource` of neighbors that are already known."""

    keep_ties = False

    def __init__(self, neighbors: Neighbors) -> None:
        self.neighbors = neighbors
        self.query_count = len(neighbors)

    def for_each_batch(self, consume: BatchConsumer, extra_bytes: float = 0) -> None:
        if self.query_count:
            consume(slice(0, self.query_count), self.neighbors)


class Searchable(Protocol):
    """A `Segment` or a `DiskSegment`."""

    def search(
        self,
        queries: Queries,
        params: SearchParams,
        remaining_query_count: int,
        n_jobs: int | None,
        /,
    ) -> Neighbors: ...

    def count(
        self,
        queries: Queries,
        params: SearchParams,
        remaining_query_count: int,
        n_jobs: int | None,
        /,
    ) -> Ints: ...


@dataclass(slots=True)
class BatchedSearch:
    """A search that is ready to run. `Index.create_search` returns one."""

    segments: Sequence[Searchable]
    params: SearchParams
    query_count: int
    get_queries: Callable[[slice | Ints], Queries]
    """Validates and converts a subset of the queries."""
    query_bytes: int
    """The scratch memory of one converted query."""
    n_jobs: int | None
    keep_ties: bool = False
    """Whether to include every row at the k-th distance."""
    batch_bytes: int = DEFAULT_BATCH_BYTES
    """The limit on the scratch memory of one batch."""

    def find_neighbors(self) -> Neighbors:
        """Return the whole result, or raise MemoryError before allocating one that is too large."""
        self._estimate_result_count()
        if self._is_one_batch():
            return self._search_batch(slice(0, self.query_count))
        capacity = self.query_count * self.params.result_count
        self._check_result_fits(capacity)
        result = Neighbors.allocate(np.zeros(1, np.int64))

        def append_batch(query_slice: slice, batch: Neighbors) -> None:
            nonlocal result
            if len(batch) == self.query_count:
                result = batch
                return
            if query_slice.start == 0:
                result = Neighbors.allocate(np.zeros(self.query_count + 1, np.int64), capacity)
            check_result_fits(len(batch.ids))
            result.write_batch(query_slice, batch, get_thread_count(self.n_jobs))

        if self._has_no_result_scratch():
            scratch_bytes = self.query_count * (self.query_bytes + _QUERY_ORDER_BYTES)
            if 0 < scratch_bytes <= self.batch_bytes:
                return self._search_batch(slice(0, self.query_count))
        self.for_each_batch(append_batch)
        return result

    def count_neighbors(self) -> Ints:
        """Return the number of rows within each query's radius."""
        counts = np.empty(self.query_count, np.int64)
        for query_slice in self._split_queries(result_bytes=0):
            remaining_query_count = self.query_count - query_slice.start
            queries = self.get_queries(query_slice)
            params = self.params.select_queries(query_slice)
            counts[query_slice] = self._count_in_segments(queries, params, remaining_query_count)
        return counts

    def for_each_batch(self, consume: BatchConsumer, extra_bytes: float = 0) -> None:
        """Pass each batch, in order, to `consume`, which allocates `extra_bytes` per query."""
        self._estimate_result_count()
        if self._is_one_batch(extra_bytes):
            query_slice = slice(0, self.query_count)
            consume(query_slice, self._search_batch(query_slice))
            return
        k = self.params.k
        neighbor_bytes = _RADIUS_NEIGHBOR_BYTES if k is None else _TOP_K_NEIGHBOR_BYTES
        if len(self.segments) > 1 or not isinstance(self.segments[0], Segment):
            neighbor_bytes *= _MERGE_SCRATCH_RATIO
        if self.keep_ties:
            neighbor_bytes += _TIE_DETECTION_BYTES
        result_bytes = neighbor_bytes * self.params.result_count + extra_bytes
        for query_slice in self._split_queries(result_bytes):
            if self.keep_ties and k is not None:
                self._consume_with_ties(query_slice, k, consume)
            else:
                consume(query_slice, self._search_batch(query_slice))

    def _is_one_batch(self, extra_bytes: float = 0) -> bool:
        """Return whether a search is so small that it needs no memory accounting."""
        k = self.params.k
        if k is None:
            return self.query_count == 1
        if self.keep_ties:
            return False
        result_bytes = _MERGE_SCRATCH_RATIO * _TOP_K_NEIGHBOR_BYTES * k + extra_bytes
        return 0 < self.query_count * (self.query_bytes + result_bytes) <= self.batch_bytes // 2

    def _has_no_result_scratch(self) -> bool:
        """Return whether a search writes its neighbors straight to the arrays that it returns."""
        return (
            self.params.k is not None
            and not (self.keep_ties or len(self.params.id_mask) or len(self.params.groups))
            and len(self.segments) == 1
            and type(self.segments[0]) is Segment
        )

    def _split_queries(self, result_bytes: float) -> list[slice]:
        bytes_per_query = self.query_bytes + _QUERY_OVERHEAD_BYTES + result_bytes
        return split_range_evenly(self.query_count, 1 + int(self.batch_bytes / bytes_per_query))

    def _search_batch(self, query_slice: slice) -> Neighbors:
        queries = self.get_queries(query_slice)
        params = self.params.select_queries(query_slice)
        return self._search_segments(queries, params, self.query_count - query_slice.start)

    def _search_segments(
        self, queries: Queries, params: SearchParams, remaining_query_count: int
    ) -> Neighbors:
        if len(self.segments) == 1:
            return self.segments[0].search(queries, params, remaining_query_count, self.n_jobs)
        results = [
            segment.search(queries, params, remaining_query_count, self.n_jobs)
            for segment in self.segments
        ]
        return Neighbors.merge(results, params.k)

    def _count_in_segments(
        self, queries: Queries, params: SearchParams, remaining_query_count: int
    ) -> Ints:
        counts = [
            segment.count(queries, params, remaining_query_count, self.n_jobs)
            for segment in self.segments
        ]
        return np.sum(counts, axis=0)

    def _estimate_result_count(self) -> None:
        """Set `params.expected_count` for a radius search, from a sample of the queries."""
        if self.params.k is not None or self.params.expected_count:
            return
        expected_count = _DEFAULT_EXPECTED_COUNT
        if self.query_count > 4 * _SAMPLE_QUERY_COUNT:
            sample = np.linspace(0, self.query_count - 1, _SAMPLE_QUERY_COUNT).astype(np.int64)
            params = self.params.select_queries(sample)
            counts = self._count_in_segments(self.get_queries(sample), params, self.query_count)
            expected_count = counts.mean() + 1
        self.params = self.params._replace(expected_count=expected_count)

    def _check_result_fits(self, expected_size: int) -> None:
        if self.params.k is not None:
            check_result_fits(expected_size)
            return
        capacity = get_result_capacity(expected_size)
        if expected_size > _ESTIMATE_ERROR_RATIO * capacity:
            check_result_fits(expected_size, is_estimate=True)
        elif expected_size * _ESTIMATE_ERROR_RATIO > capacity:  # within the estimate's error
            check_result_fits(int(self.count_neighbors().sum()))

    def _consume_with_ties(self, query_slice: slice, k: int, consume: BatchConsumer) -> None:
        """Search for k + 1 rows to detect ties, then fetch them by a radius search."""
        queries = self.get_queries(query_slice)
        params = self.params.select_queries(query_slice)
        remaining_query_count = self.query_count - query_slice.start
        nearest = self._search_segments(queries, params._replace(k=k + 1), remaining_query_count)
        radii = nearest.get_kth_distances(k)
        is_tied = (nearest.counts > k) & (nearest.get_kth_distances(k + 1) == radii)
        tied = np.flatnonzero(is_tied)
        if not len(tied):
            consume(query_slice, nearest.head(k))
            return

        params = params._replace(k=None, radii=radii, expected_count=k)
        tie_counts = np.zeros(queries.count, np.int64)
        tie_counts[tied] = self._count_in_segments(
            queries.take(tied), params.select_queries(tied), len(tied)
        )
        untied = nearest.filter((nearest.get_ranks() < k) & nearest.repeat_per_neighbor(~is_tied))
        # Tied lists have no length limit, so the batch is split again by their sizes.
        batch_numbers = np.cumsum(tie_counts) // (self.batch_bytes // _TIED_NEIGHBOR_BYTES)
        boundaries = np.flatnonzero(np.diff(batch_numbers)) + 1
        for start, stop in pairwise([0, *boundaries, queries.count]):
            batch = untied.slice_queries(start, stop)
            batch_tied = tied[(tied >= start) & (tied < stop)]
            if len(batch_tied):
                tie_params = params.select_queries(batch_tied)
                tie_params = tie_params._replace(expected_count=tie_counts[batch_tied].mean())
                ties = self._search_segments(queries.take(batch_tied), tie_params, len(batch_tied))
                batch = batch.insert_lists(ties, tie_counts[start:stop])
            consume(slice(query_slice.start + start, query_slice.start + stop), batch)
