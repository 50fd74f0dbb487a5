"""A segment: an immutable set of rows that can be searched."""

import numpy as np

from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.execution.search_context import find_within_radius, is_small_batch
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.planner.query_planner import QueryPlanner
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.metrics.user_defined import CallableMetric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_FLOATS, Bools, Floats, Ints, take_rows
from nearkin.utils.parallel import get_thread_count

_SAMPLE_QUERY_COUNT = 8
_EXPECTED_QUERY_COUNT = 1000
_MIN_EXTRA_NEIGHBORS = 4


class Segment:
    """Searches its rows exactly, with the searcher that its planner selects."""

    last_k = 0
    """The k of the latest top-k search here or in a segment that this one replaced, or 0."""

    def __init__(self, vectors: VectorStore, config: IndexConfig, n_jobs: int | None) -> None:
        """Build a tree at once if `config` names one. Otherwise start with a flat scan."""
        if config.is_tree:
            is_ball_tree = config.algorithm == "ball_tree"
            thread_count = 1 if vectors.metric.holds_gil else get_thread_count(n_jobs)
            distinct = vectors.deduplicate_rows()
            tree = TreeSearcher(distinct, config.leaf_size, is_ball_tree, thread_count)
            # A function may break the triangle inequality, and then a scan would differ.
            is_fixed = isinstance(vectors.metric, CallableMetric)
            self.planner = QueryPlanner(tree, None if is_fixed else config)
        else:
            self.planner = QueryPlanner(FlatScan(vectors), config)

    @property
    def searcher(self) -> Searcher:
        """The named tree, even if searches bypass it, or else the latest selected searcher."""
        return self.planner.named_tree or self.planner.searcher

    @property
    def vectors(self) -> VectorStore:
        """The rows. A search can replace this by a reordered copy, so read it once."""
        return self.planner.searcher.vectors

    def inherit_usage(self, segment: Segment) -> None:
        """Expect searches like those of `segment`."""
        self.last_k = segment.last_k

    def prepare_search(self, n_jobs: int | None) -> None:
        """Build what a stream of searches for `last_k` neighbors would build."""
        if not self.last_k:
            return
        vectors = self.vectors
        sample = take_rows(vectors.rows, vectors.sample_positions(_SAMPLE_QUERY_COUNT))
        queries = Queries.from_rows(vectors.metric, sample)
        params = SearchParams(min(self.last_k, vectors.row_count))
        self.planner.get_plan(queries, params, _EXPECTED_QUERY_COUNT, n_jobs)
        self.search(queries.take(np.arange(1)), params, 1, n_jobs)  # loads its kernels

    def search_one(
        self, query: Queries, k: int, live_mask: Bools, n_jobs: int | None
    ) -> tuple[Floats, Ints]:
        """Return at least the k nearest live rows to one query, or all if there are fewer.

        An unfiltered search for a few more rows has much less overhead than one under a mask.
        """
        if not len(live_mask):
            neighbors = self.search(query, SearchParams(k), 1, n_jobs)
            return neighbors.distances, neighbors.ids
        fetched_count = k + max(k // 2, _MIN_EXTRA_NEIGHBORS)
        neighbors = self.search(query, SearchParams(fetched_count), 1, n_jobs)
        self.last_k = k
        is_live = live_mask[neighbors.ids]
        ids = neighbors.ids[is_live]
        if len(ids) >= k or len(is_live) < fetched_count:
            return neighbors.distances[is_live], ids
        neighbors = self.search(query, SearchParams(k, id_mask=live_mask), 1, n_jobs)
        return neighbors.distances, neighbors.ids

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        """Search one batch. `remaining_query_count` counts it and the batches known to follow."""
        planner = self.planner
        plan = planner.get_plan(queries, params, remaining_query_count, n_jobs)
        searcher = plan.searcher
        self.last_k = params.k or self.last_k
        if not is_small_batch(searcher, params, queries.count, plan.query_cost):
            search = ParallelSearch(searcher, queries, params, plan.query_cost, n_jobs)
            neighbors = search.find_neighbors()
            planner.record_cost(plan, search)
        elif params.k is None:
            neighbors = find_within_radius(searcher, queries, params)
        else:
            neighbors = plan.contexts.find_neighbors(queries, params.k)
        searcher.vectors.metric.raise_pending_error(neighbors.distances)
        planner.completed_query_count += queries.count
        return neighbors

    def count(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Ints:
        """Return the number of rows within each query's radius."""
        plan = self.planner.get_plan(queries, params, remaining_query_count, n_jobs)
        search = ParallelSearch(plan.searcher, queries, params, plan.query_cost, n_jobs)
        counts = search.count_neighbors()
        plan.searcher.vectors.metric.raise_pending_error(EMPTY_FLOATS)
        return counts
