"""Searches each query's own group, for `only_groups`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nearkin.indexes.execution.batched_search import BatchedSearch, Searchable
from nearkin.indexes.execution.results import create_result_handler, write_top_k
from nearkin.indexes.group_table import NO_GROUP, GroupTable
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.kernels.group_scan import scan_groups
from nearkin.kernels.sorting import NO_ID
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_INTS, Bools, Floats, Ints, compute_offsets
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range

_GATHER_DISTANCE_RATIO = 2.0  # relative to a distance in a flat scan
_GATHER_ROW_NS = 8.0
_MASKED_SEARCH_NS = 1.5e5
_MASK_ID_NS = 0.3
_MASKED_DISTANCE_RATIO = 0.3  # a quantized scan, relative to a flat one
_MASKED_K_RATIO = 1.5  # the margin of an approximate search under a mask
_MIN_COPYING_QUERY_COUNT = 64  # which amortize a copy of their group, and its codes
_MIN_COPYING_NS = 5e6
_MAX_TASK_NEIGHBORS = 2**16


def _split_queries(
    params: SearchParams, scan_cost: float, n_jobs: int | None
) -> tuple[list[Ints], int]:
    """Return the query indices of each task, and the number of threads."""
    k = params.result_count
    query_count = len(params.only_groups)
    query_cost = cost_model.estimate_batch_cost(1, scan_cost, k)
    is_parallel = query_count * query_cost > 2 * cost_model.MIN_TASK_NS
    thread_count = get_thread_count(n_jobs) if is_parallel else 1
    task_size = min(
        query_count // thread_count,
        _MAX_TASK_NEIGHBORS // k,
        int(cost_model.MAX_ANN_TASK_NS / query_cost),
    )
    order = params.only_groups.argsort()  # a group's queries share its rows in the cache
    return [order[task] for task in split_range(query_count, 1 + task_size)], thread_count


@dataclass(slots=True)
class GroupSearch:
    """A `Searchable` for a whole store. It scans small groups, and masks the store for the rest."""

    store: SegmentStore
    table: GroupTable
    select_segments: Callable[[SegmentStore, SearchParams, int], Sequence[Searchable]]
    """Returns the segments for some queries under `params.id_mask`."""
    can_scan: bool
    """Whether all rows are in memory, where a kernel can compute their distances."""

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        codes = params.only_groups
        if params.k is None or not self.can_scan:
            return self._combine_parts(queries, params, np.ones(len(codes), np.bool_), 0, n_jobs)
        row_cost = self.store.segments[0].vectors.row_cost
        sizes = self.table.count_ids(codes)
        max_scan_cost = max(sizes.tolist()) * (_GATHER_ROW_NS + _GATHER_DISTANCE_RATIO * row_cost)
        if max_scan_cost * len(codes) < _MASKED_SEARCH_NS:
            return self._scan_groups(queries, params, max_scan_cost, n_jobs)
        is_masked, scan_cost = self._select_masked(codes, sizes, row_cost, params.k)
        if not is_masked.any():
            return self._scan_groups(queries, params, scan_cost, n_jobs)
        return self._combine_parts(queries, params, is_masked, scan_cost, n_jobs)

    def count(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Ints:
        counts = np.empty(queries.count, np.int64)
        all_indices = np.arange(queries.count)
        for indices, search in self._create_masked_searches(queries, params, all_indices, n_jobs):
            counts[indices] = search.count_neighbors()
        return counts

    def _select_masked(
        self, codes: Ints, sizes: Ints, row_cost: float, k: int
    ) -> tuple[Bools, float]:
        """Return for which queries a mask is cheaper than a scan, and the largest other cost."""
        live_ids = self.store.live_ids
        query_counts: Ints | int = 1
        if len(codes) > 1:
            _, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
            query_counts = counts[inverse]
        fractions = sizes / live_ids.id_count
        scan_costs = fractions * (
            len(live_ids) * (_GATHER_ROW_NS + _GATHER_DISTANCE_RATIO * row_cost)
        )
        masked_costs: Floats | float = len(live_ids) * row_cost * _MASKED_DISTANCE_RATIO
        if self.store.factory.is_approximate:
            graph_cost = cost_model.estimate_prior_graph_cost(self.store.feature_count, k)
            graph_costs = _MASKED_K_RATIO * graph_cost / np.maximum(fractions, 1e-9)
            masked_costs = np.minimum(masked_costs, graph_costs)
        setup_cost = _MASKED_SEARCH_NS + _MASK_ID_NS * live_ids.id_count
        is_masked = masked_costs + setup_cost / query_counts < scan_costs
        if len(codes) >= _MIN_COPYING_QUERY_COUNT:
            has_many_queries = query_counts >= _MIN_COPYING_QUERY_COUNT
            is_masked |= has_many_queries & (query_counts * scan_costs > _MIN_COPYING_NS)
        return is_masked, float(np.where(is_masked, 0, scan_costs).max())

    def _scan_groups(
        self, queries: Queries, params: SearchParams, query_cost: float, n_jobs: int | None
    ) -> Neighbors:
        k = params.result_count
        neighbors = Neighbors.allocate(np.arange(0, queries.count * k + 1, k))
        all_vectors = [segment.vectors for segment in self.store.segments]  # owns the addresses
        entry_blocks = self.table.entries, self.table.recent_entries

        def scan_task(indices: Ints) -> bool:
            task_queries = queries if queries.count == 1 else queries.take(indices)
            task_params = params if queries.count == 1 else params.select_queries(indices)
            handler = create_result_handler(task_params, len(indices))
            records = task_queries.records
            codes = task_params.only_groups
            for vectors in all_vectors:
                scan_groups(vectors.gather_view, entry_blocks, codes, records, handler)
            return write_top_k(handler, indices, neighbors)

        if queries.count == 1:
            is_complete = scan_task(np.zeros(1, np.int64))
        else:
            is_complete = all(run_tasks(scan_task, *_split_queries(params, query_cost, n_jobs)))
        if not is_complete:
            neighbors = neighbors.filter(neighbors.ids != NO_ID)
        self.store.factory.metric.raise_pending_error(neighbors.distances)
        return neighbors

    def _create_masked_searches(
        self, queries: Queries, params: SearchParams, query_indices: Ints, n_jobs: int | None
    ) -> Iterator[tuple[Ints, BatchedSearch]]:
        """Yield, for each group of the queries `query_indices`, its queries and their search."""
        codes = params.only_groups
        ordered = query_indices[codes[query_indices].argsort(kind="stable")]
        for indices in np.split(ordered, np.flatnonzero(np.diff(codes[ordered])) + 1):
            code = int(codes[indices[0]])
            id_mask = self.table.codes == code
            if code == NO_GROUP:
                id_mask[:] = False
            elif len(params.id_mask):
                id_mask &= params.id_mask
            group_params = params.select_queries(indices)
            group_params = group_params._replace(id_mask=id_mask, only_groups=EMPTY_INTS)
            segments = self.select_segments(self.store, group_params, len(indices))

            def get_queries(subset: slice | Ints, indices: Ints = indices) -> Queries:
                return queries.take(indices[subset])

            query_bytes = 0  # the caller's batch has accounted for them
            search = BatchedSearch(
                segments, group_params, len(indices), get_queries, query_bytes, n_jobs
            )
            yield indices, search

    def _combine_parts(
        self,
        queries: Queries,
        params: SearchParams,
        is_masked: Bools,
        scan_cost: float,
        n_jobs: int | None,
    ) -> Neighbors:
        index_arrays = []
        parts = []
        masked = np.flatnonzero(is_masked)
        for indices, search in self._create_masked_searches(queries, params, masked, n_jobs):
            index_arrays.append(indices)
            parts.append(search.find_neighbors())
        if len(scanned := np.flatnonzero(~is_masked)):
            scan_params = params.select_queries(scanned)
            index_arrays.append(scanned)
            parts.append(self._scan_groups(queries.take(scanned), scan_params, scan_cost, n_jobs))
        if len(parts) == 1:
            return parts[0]
        unordered = Neighbors.concatenate(parts)
        order = np.concatenate(index_arrays).argsort()
        counts = unordered.counts[order]
        offsets = compute_offsets(counts)
        sources = np.repeat(unordered.offsets[order] - offsets[:-1], counts) + np.arange(
            offsets[-1]
        )
        return Neighbors(unordered.distances[sources], unordered.ids[sources], offsets)
