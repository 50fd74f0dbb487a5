"""The small-batch path, on the calling thread: a radius query, or a few unfiltered top-k ones."""

import threading

import numpy as np

from nearkin.indexes.execution.results import create_result_handler, write_top_k
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner.cost_model import MIN_TASK_NS, estimate_batch_cost
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.kernels.result_handler import reset_results
from nearkin.kernels.small_batch import move_results
from nearkin.kernels.sorting import NO_ID, sort_long_runs
from nearkin.neighbors import Neighbors

_MAX_SMALL_BATCH_QUERIES = 128  # more queries amortize `Searcher.order_queries`
_MAX_CACHED_CONTEXTS = 8
_MAX_CACHED_K = 2**13
_INITIAL_RADIUS_POOL_SIZE = 2048


def is_small_batch(
    searcher: Searcher, params: SearchParams, query_count: int, query_cost: float
) -> bool:
    """Return whether a search suits this path, and has too little work for a second thread."""
    if params.k is None:
        return query_count == 1 and query_cost < 2 * MIN_TASK_NS
    if len(params.id_mask) or len(params.excluded_groups) or len(params.radii):
        return False
    if query_count == 1:
        return query_cost < 2 * MIN_TASK_NS
    k = params.result_count
    return (
        query_count <= min(_MAX_SMALL_BATCH_QUERIES, searcher.get_max_task_size(k))
        and estimate_batch_cost(query_count, query_cost, k) < 2 * MIN_TASK_NS
    )


def find_within_radius(searcher: Searcher, query: Queries, params: SearchParams) -> Neighbors:
    """Return the neighbors of one query, which need no grouping."""
    handler = create_result_handler(params, 1, _INITIAL_RADIUS_POOL_SIZE)
    searcher.search(query, (0, 1), handler)
    count = int(handler.counts[0])
    if count > _INITIAL_RADIUS_POOL_SIZE:
        handler = create_result_handler(params, 1, count)
        searcher.search(query, (0, 1), handler)
    offsets = np.array([0, count], np.int64)
    neighbors = Neighbors(handler.distances[:count].copy(), handler.ids[:count].copy(), offsets)
    sort_long_runs(neighbors.distances, neighbors.ids, offsets, handler.counts)
    return neighbors


class SearchContext:
    """Reusable scratch memory for one searcher, `k` and query count. Not thread-safe."""

    __slots__ = ("_handler", "_offsets", "_search")

    def __init__(self, searcher: Searcher, k: int, query_count: int) -> None:
        self._handler = create_result_handler(SearchParams(k), query_count)
        self._offsets = np.arange(0, k * query_count + 1, k)
        self._search = searcher.bind(self._handler)

    def find_neighbors(self, queries: Queries) -> Neighbors:
        handler = self._handler
        self._search(queries)
        size = handler.k * queries.count
        neighbors = Neighbors(np.empty(size), np.empty(size, np.int64), self._offsets.copy())
        if handler.insert_microkernel:
            is_complete = move_results(handler, neighbors.distances, neighbors.ids)
        else:
            is_complete = write_top_k(handler, np.arange(queries.count), neighbors)
            reset_results(handler)
        return neighbors if is_complete else neighbors.filter(neighbors.ids != NO_ID)


class SearchContextCache(threading.local):
    """Each thread's most recent single-query contexts, which cost more to create than to use."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self._contexts: dict[int, SearchContext] = {}  # by k, least recently used first

    def find_neighbors(self, queries: Queries, k: int) -> Neighbors:
        if queries.count > 1 or k > _MAX_CACHED_K:
            return SearchContext(self.searcher, k, queries.count).find_neighbors(queries)
        contexts = self._contexts
        # A context leaves the cache while in use, so that an exception discards its scratch.
        context = contexts.pop(k, None)
        if context is None:
            context = SearchContext(self.searcher, k, 1)
            if len(contexts) >= _MAX_CACHED_CONTEXTS:
                del contexts[next(iter(contexts))]
        neighbors = context.find_neighbors(queries)
        contexts[k] = context
        return neighbors
