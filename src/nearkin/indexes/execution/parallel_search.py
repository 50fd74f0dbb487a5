"""Runs one batch of queries on one searcher, across threads."""

from itertools import pairwise

import numpy as np

from nearkin.indexes.execution.results import check_result_fits, create_result_handler, write_top_k
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.kernels.result_handler import STAT_RESULTS, ResultHandler, scatter_radius_results
from nearkin.kernels.sorting import NO_ID, sort_long_runs
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Ints, compute_offsets, divide_round_up, is_ascending
from nearkin.utils.parallel import get_thread_count, run_tasks

_MAX_TASK_NEIGHBORS = 2**16  # keeps a task's results in cache
_MAX_UNCACHED_RATIO = 4
_MIN_BALANCED_ROUNDS = 2
_MIN_QUERIES_PER_PASS = 40  # amortizes reading rows that are not in cache
_MIN_BALANCING_TASK_QUERIES = 100  # amortizes the Python code of a task, which holds the GIL
_TASKS_PER_THREAD = 6  # so that threads finish at about the same time

type _Task = tuple[Ints, int]
"""The indices of some of the batch's queries, and the partition of the rows to search."""


class ParallelSearch:
    """Splits the queries into tasks. For few, expensive queries it splits the rows too."""

    __slots__ = (
        "_is_in_query_order",
        "_partition_count",
        "_search_stats",
        "_searcher",
        "_tasks",
        "_thread_count",
        "params",
        "queries",
    )

    def __init__(
        self,
        searcher: Searcher,
        queries: Queries,
        params: SearchParams,
        query_cost: float,
        n_jobs: int | None,
    ) -> None:
        self.queries = queries
        self.params = params
        self._searcher = searcher
        self._search_stats: list[Ints] = []
        self._thread_count = 1
        self._partition_count = 1
        query_cost = cost_model.estimate_batch_cost(1, query_cost, params.result_count)
        max_thread_count = queries.count * query_cost / cost_model.MIN_TASK_NS
        if max_thread_count > 2:
            self._thread_count = min(get_thread_count(n_jobs), int(max_thread_count))
            has_few_queries = queries.count < _MIN_QUERIES_PER_PASS * self._thread_count
            is_expensive = query_cost > cost_model.MIN_PARTITIONED_QUERY_NS
            if searcher.is_divisible and has_few_queries and is_expensive:
                pass_count = max(queries.count // _MIN_QUERIES_PER_PASS, 1)
                self._partition_count = divide_round_up(self._thread_count, pass_count)
        query_order = searcher.order_queries(queries, self._thread_count)
        self._is_in_query_order = is_ascending(query_order)
        self._tasks: list[_Task] = [
            (query_order[start:stop], partition)
            for start, stop in pairwise(self._compute_task_boundaries(query_cost))
            for partition in range(self._partition_count)
        ]

    def _compute_task_boundaries(self, query_cost: float) -> list[int]:
        """Return the index of each task's first query, followed by the number of queries."""
        query_count = self.queries.count
        k = self.params.k or 0
        # Each task holds the GIL briefly, so more threads need longer tasks to avoid contention.
        min_task_ns = cost_model.UNCONTENDED_TASK_NS * self._thread_count * self._partition_count
        uncontended_size = 1 + int(min_task_ns / query_cost)
        cached_size = _MAX_TASK_NEIGHBORS // (k + 4)
        max_task_size = min(
            self._searcher.get_max_task_size(k),
            min(max(cached_size, uncontended_size), _MAX_UNCACHED_RATIO * cached_size),
            cost_model.MAX_TASK_NS * self._partition_count / query_cost,
        )
        task_count = divide_round_up(query_count, max(int(max_task_size), 1))
        round_size = self._thread_count // self._partition_count
        if round_size > 1:
            balanced_round_count = min(
                _TASKS_PER_THREAD,
                query_count // (_MIN_BALANCING_TASK_QUERIES * round_size),
                max(query_count // (uncontended_size * round_size), _MIN_BALANCED_ROUNDS),
            )
            round_count = max(divide_round_up(task_count, round_size), balanced_round_count)
            task_count = round_count * round_size
        group_size = self._searcher.query_group_size
        group_count = divide_round_up(query_count, group_size)
        task_count = min(task_count, group_count)
        starts = [group_size * (task * group_count // task_count) for task in range(task_count)]
        return [*starts, query_count]

    def find_neighbors(self) -> Neighbors:
        k = self.params.k
        return self._find_within_radius() if k is None else self._find_nearest(k)

    def count_neighbors(self) -> Ints:
        """Return the number of rows within each query's radius."""
        _, counts = self._run_radius_tasks(pool_size_per_query=0)
        return counts.sum(axis=0)

    def measure_query_cost(self) -> float:
        """Return the cost of one query, from the statistics of the finished search."""
        mean_stats = np.sum(self._search_stats, axis=0) / self.queries.count
        return self._searcher.compute_query_cost(mean_stats)

    def _run_task(self, task: _Task, pool_size: int = 0) -> ResultHandler:
        query_indices, partition = task
        params = self.params.select_queries(query_indices)
        handler = create_result_handler(params, len(query_indices), pool_size)
        if self._is_in_query_order:
            queries = self.queries.get_range(int(query_indices[0]), int(query_indices[-1]) + 1)
        else:
            queries = self.queries.take(query_indices)
        self._searcher.search(queries, (partition, self._partition_count), handler)
        self._search_stats.append(handler.search_stats)
        return handler

    def _find_nearest(self, k: int) -> Neighbors:
        offsets = np.arange(0, self.queries.count * k + 1, k)
        results = [Neighbors.allocate(offsets) for _ in range(self._partition_count)]

        def search_task(task: _Task) -> bool:
            query_indices, partition = task
            return write_top_k(self._run_task(task), query_indices, results[partition])

        if not all(run_tasks(search_task, self._tasks, self._thread_count)):
            results = [result.filter(result.ids != NO_ID) for result in results]
        return Neighbors.merge(results, k)

    def _run_radius_tasks(self, pool_size_per_query: float) -> tuple[list[ResultHandler], Ints]:
        """Return each task's handler, and the neighbor counts by partition and query."""

        def search_task(task: _Task) -> ResultHandler:
            # The padding absorbs the variance of a task with few queries.
            return self._run_task(task, int(pool_size_per_query * (len(task[0]) + 8)))

        handlers = run_tasks(search_task, self._tasks, self._thread_count)
        counts = np.empty((self._partition_count, self.queries.count), np.int64)
        for (query_indices, partition), handler in zip(self._tasks, handlers, strict=True):
            counts[partition, query_indices] = handler.counts
        return handlers, counts

    def _find_within_radius(self) -> Neighbors:
        handlers, counts = self._run_radius_tasks(3 * self.params.expected_count + 8)
        check_result_fits(int(counts.sum()))
        results = [Neighbors.allocate(offsets) for offsets in map(compute_offsets, counts)]

        def write_task_results(task_index: int) -> None:
            handler = handlers[task_index]
            query_indices, partition = task = self._tasks[task_index]
            neighbor_count = handler.search_stats[STAT_RESULTS]
            if neighbor_count > len(handler.ids):  # the pool overflowed
                handler = self._run_task(task, neighbor_count)
            result = results[partition]
            starts = result.offsets[query_indices]
            scatter_radius_results(handler, starts.copy(), result.distances, result.ids)
            sort_long_runs(result.distances, result.ids, starts, handler.counts)

        run_tasks(write_task_results, range(len(handlers)), self._thread_count)
        return Neighbors.merge(results)
