"""Selects the searcher of one segment.

The number of queries is unknown when a segment is created, so it starts with a flat scan and builds
quantized codes or a tree once the expected queries amortize the build. Estimates rank the
candidates, and measured costs replace the estimates. No choice changes a result.
A build that only later searches amortize runs in the background.
"""

from typing import NamedTuple

import numpy as np

from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.execution.search_context import SearchContextCache
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import PlanCandidate, Searcher
from nearkin.indexes.searchers.binary import plan_binary_scan
from nearkin.indexes.searchers.box_scan import plan_box_scan
from nearkin.indexes.searchers.dot_product import plan_quantized_scans
from nearkin.indexes.searchers.flat_scan import FlatScan, should_filter
from nearkin.indexes.searchers.int8 import PartitionedInt8Scan, plan_int8_scan
from nearkin.indexes.searchers.inverted import plan_inverted_index
from nearkin.indexes.searchers.masked_scan import plan_masked_scan
from nearkin.indexes.searchers.partitioned import plan_partitioned_scan
from nearkin.indexes.searchers.pca import PCATransform, plan_pca_scan
from nearkin.indexes.searchers.trees import plan_kd_tree
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.metrics.user_defined import CallableMetric
from nearkin.utils.arrays import EMPTY_FLOATS, divide_round_up
from nearkin.utils.background import BackgroundTask
from nearkin.utils.parallel import get_thread_count, get_writer_lock

_SAMPLE_QUERY_COUNT = 10
_ASSUMED_FUTURE_QUERY_COUNT = 500  # once a segment is searched a second time
_REPLAN_QUERY_COUNT_RATIO = 8
_MAX_FOREGROUND_BUILD_NS = 1.5e6
_SAMPLED_SEARCHER_NAMES = ("box", "kd_tree", "partitioned", "pca", "partitioned_pca")
_MIN_WIDE_FEATURES = 128
_RESAMPLING_RATIO = 1.5  # the growth of the budget after which a rejected searcher is reconsidered


class Plan(NamedTuple):
    """The searcher for one size class of results."""

    searcher: Searcher
    contexts: SearchContextCache
    query_cost: float
    replan_query_count: float
    """The expected query count at which the plan expires."""


class _Workload(NamedTuple):
    """The searches that a plan must serve."""

    queries: Queries
    params: SearchParams
    expected_query_count: int
    thread_count: int


def _get_size_class(params: SearchParams) -> int:
    """Result counts within a factor of two share their plan."""
    return params.result_count.bit_length()


def plan_filtered_scans(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return the filter-and-refine scans that support `vectors`, with closed-form costs."""
    return [
        *plan_quantized_scans(vectors, k),
        *plan_binary_scan(vectors, k),
        *plan_inverted_index(vectors, k),
        *plan_masked_scan(vectors, k),
        *plan_int8_scan(vectors, k),
    ]


class QueryPlanner:
    """Thread-safe: every plan is valid for ever, and only replanning takes a lock."""

    def __init__(self, searcher: Searcher, config: IndexConfig | None) -> None:
        """Start with `searcher`, and keep it for all searches if `config` is None."""
        self.completed_query_count = 0
        self._config = config
        self._contexts = SearchContextCache(searcher)
        self._plans: dict[int, Plan] = {}  # by size class
        self._measured_costs: dict[tuple[str, int], float] = {}  # by searcher name and size class
        self.named_tree = searcher if config is not None and config.is_tree else None
        """The tree that `config` names. A scan replaces it only for searches that it slows."""
        self._has_checked_duplicates = self.named_tree is not None
        self._planning_task: BackgroundTask[None] | None = None
        self._pca_transform: PCATransform | None = None  # that of the latest "pca" candidate

    @property
    def searcher(self) -> Searcher:
        """The most recently selected searcher."""
        return self._contexts.searcher

    def get_plan(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Plan:
        """Return the plan for a batch. `remaining_query_count` includes the batch's queries."""
        size_class = _get_size_class(params)
        expected_query_count = remaining_query_count
        if self.completed_query_count:
            expected_query_count += self.completed_query_count + _ASSUMED_FUTURE_QUERY_COUNT
        plan = self._plans.get(size_class)
        if plan is not None and expected_query_count < plan.replan_query_count:
            return plan

        flat_cost = FlatScan.estimate_query_cost(self.searcher.vectors, params.result_count)
        if expected_query_count * flat_cost < cost_model.MIN_PLANNING_NS:
            return self._store_plan(size_class, flat_cost, cost_model.MIN_PLANNING_NS / flat_cost)

        query_cost = flat_cost if plan is None else plan.query_cost
        if self._would_stall(remaining_query_count * query_cost):
            self._plan_in_background(queries, params, expected_query_count)
            contexts = self._contexts
            return plan or Plan(contexts.searcher, contexts, query_cost, 0)
        return self._create_plan(queries, params, expected_query_count, n_jobs)

    def _would_stall(self, batch_cost: float) -> bool:
        """Return whether a build would be slow, and only later searches would amortize it."""
        vectors = self.searcher.vectors
        is_callable = isinstance(vectors.metric, CallableMetric)  # its errors belong to the caller
        if self._config is None or is_callable or not self.completed_query_count:
            return False
        values_per_row = vectors.rows.size // vectors.row_count
        build_cost = cost_model.estimate_quantized_build_cost(vectors.row_count, values_per_row)
        return build_cost > max(batch_cost, _MAX_FOREGROUND_BUILD_NS)

    def _plan_in_background(
        self, queries: Queries, params: SearchParams, expected_query_count: int
    ) -> None:
        task = self._planning_task
        if task is None:
            converted = Queries(queries.rows)  # invalid raw queries raise here, in their caller

            def create_plan() -> None:
                self._create_plan(converted, params, expected_query_count, n_jobs=1)

            self._planning_task = BackgroundTask(create_plan)
        elif task.has_finished():
            self._planning_task = None
            task.get_result()  # reports a failure

    def _create_plan(
        self, queries: Queries, params: SearchParams, expected_query_count: int, n_jobs: int | None
    ) -> Plan:
        size_class = _get_size_class(params)
        with get_writer_lock(self):
            plan = self._plans.get(size_class)  # another thread may have planned meanwhile
            if plan is not None and expected_query_count < plan.replan_query_count:
                return plan
            workload = _Workload(queries, params, expected_query_count, get_thread_count(n_jobs))
            query_cost = self._select_searcher(workload)
            replan_query_count = _REPLAN_QUERY_COUNT_RATIO * expected_query_count
            return self._store_plan(size_class, query_cost, replan_query_count)

    def record_cost(self, plan: Plan, search: ParallelSearch) -> None:
        """Learn the query cost from a finished search, if that was large enough to show it."""
        query_count = search.queries.count
        is_cheap = query_count * plan.query_cost <= cost_model.MIN_PLANNING_NS
        if is_cheap or query_count < _SAMPLE_QUERY_COUNT:
            return
        size_class = _get_size_class(search.params)
        measured_cost = search.measure_query_cost()
        self._measured_costs[plan.searcher.name, size_class] = measured_cost
        if measured_cost > cost_model.REPLAN_COST_RATIO * plan.query_cost:
            self._plans.pop(size_class, None)

    def _store_plan(self, size_class: int, query_cost: float, replan_query_count: float) -> Plan:
        contexts = self._contexts
        plan = Plan(contexts.searcher, contexts, query_cost, replan_query_count)
        self._plans[size_class] = plan
        return plan

    def _switch_searcher(self, searcher: Searcher) -> None:
        self._contexts = SearchContextCache(searcher)
        self._plans.clear()

    def _select_searcher(self, workload: _Workload) -> float:
        """Switch to the searcher that finishes `workload` soonest, and return its query cost."""
        if self._config is None:
            return self._measure_query_cost(workload)
        k = min(workload.params.result_count, self.searcher.vectors.row_count)
        self._deduplicate_rows(k, workload)
        candidates = self._list_candidates(k, workload)
        sampled_budgets: dict[str, float] = {}
        while True:
            self._add_sampled_candidates(candidates, sampled_budgets, k, workload, self._config)
            best = min(candidates.values(), key=lambda item: self._get_total_cost(item, workload))
            if best.name == FlatScan.name and self._may_filter_fail(k, workload):
                flat_scan = FlatScan(self.searcher.vectors, workload.queries.count)
                self._measure_query_cost(workload, flat_scan)
                continue
            if best.name != self.searcher.name:
                self._switch_searcher(best.build(workload.thread_count))
            if not self._needs_measurement(best, workload):
                return self._get_query_cost(best, workload)
            self._measure_query_cost(workload)  # which may make another candidate the best

    def _deduplicate_rows(self, k: int, workload: _Workload) -> None:
        """Store identical rows once, at the first workload that amortizes looking for them."""
        vectors = self.searcher.vectors
        flat_cost = workload.expected_query_count * FlatScan.estimate_query_cost(vectors, k)
        if self._has_checked_duplicates or flat_cost <= cost_model.MIN_SAMPLING_NS:
            return
        distinct_vectors = vectors.deduplicate_rows()
        if distinct_vectors is not vectors:
            self._switch_searcher(FlatScan(distinct_vectors))
        self._has_checked_duplicates = True

    def _list_candidates(self, k: int, workload: _Workload) -> dict[str, PlanCandidate]:
        """Return, by name, the current searcher and those that have closed-form cost estimates."""
        vectors = self.searcher.vectors

        def build_flat_scan(_thread_count: int) -> Searcher:
            return FlatScan(self.searcher.vectors)

        flat_cost = FlatScan.estimate_query_cost(vectors, k, workload.queries.count)
        estimated = [
            PlanCandidate(FlatScan.name, 0, flat_cost, build_flat_scan),
            *plan_filtered_scans(vectors, k),
        ]
        candidates = {candidate.name: candidate for candidate in estimated}
        if tree := self.named_tree:
            query_cost = self._measure_query_cost(workload, tree)
            candidates[tree.name] = PlanCandidate(tree.name, 0, query_cost, lambda _: tree)
        name = self.searcher.name
        if name not in candidates:
            # An infinite build cost prevents a second build after a switch.
            query_cost = self._measure_query_cost(workload)
            candidates[name] = PlanCandidate(name, np.inf, query_cost, build_flat_scan)
        return candidates

    def _add_sampled_candidates(
        self,
        candidates: dict[str, PlanCandidate],
        sampled_budgets: dict[str, float],
        k: int,
        workload: _Workload,
        config: IndexConfig,
    ) -> None:
        """Add the searchers whose cost is estimated on samples, if the workload amortizes that.

        `sampled_budgets` records, by name, the budget with which each was last estimated.
        """
        for name in _SAMPLED_SEARCHER_NAMES:
            alternatives = dict(candidates)
            if name == "pca" and self.searcher.vectors.feature_count >= _MIN_WIDE_FEATURES:
                alternatives.pop(
                    "partitioned", None
                )  # partitions would speed up a PCA scan as much
            budget = min(self._get_total_cost(item, workload) for item in alternatives.values())
            if name in candidates or budget < _RESAMPLING_RATIO * sampled_budgets.get(name, 0):
                continue
            if name in ("box", "kd_tree") and config.algorithm != "auto":
                continue
            sampled_budgets[name] = budget
            candidate = self._sample_candidate(name, candidates, k, budget, workload)
            if candidate is not None:
                candidates[name] = candidate

    def _sample_candidate(
        self,
        name: str,
        candidates: dict[str, PlanCandidate],
        k: int,
        budget: float,
        workload: _Workload,
    ) -> PlanCandidate | None:
        arguments = self.searcher.vectors, k, budget, workload.thread_count
        query_count = workload.expected_query_count
        match name:
            case "box":
                return plan_box_scan(self.searcher.vectors, k, budget, workload.queries)
            case "kd_tree":
                return plan_kd_tree(*arguments)
            case "pca" if candidate := plan_pca_scan(*arguments):
                self._pca_transform = candidate.transform
                return candidate
            case "partitioned" if "int8" in candidates:
                query_cost = candidates["int8"].query_cost
                return plan_partitioned_scan(
                    *arguments, query_count, query_cost, create_scan=PartitionedInt8Scan
                )
            case "partitioned" if "sq8" in candidates:
                return plan_partitioned_scan(*arguments, query_count, candidates["sq8"].query_cost)
            case "partitioned_pca" if "pca" in candidates:
                query_cost = candidates["pca"].query_cost
                return plan_partitioned_scan(
                    *arguments, query_count, query_cost, self._pca_transform
                )
        return None

    def _get_query_cost(self, candidate: PlanCandidate, workload: _Workload) -> float:
        key = candidate.name, _get_size_class(workload.params)
        return self._measured_costs.get(key, candidate.query_cost)

    def _get_total_cost(self, candidate: PlanCandidate, workload: _Workload) -> float:
        search_cost = workload.expected_query_count * self._get_query_cost(candidate, workload)
        if candidate.name != self.searcher.name:
            return search_cost + candidate.build_cost
        if candidate.name == FlatScan.name:
            return search_cost
        return search_cost / cost_model.CURRENT_SEARCHER_RATIO

    def _may_filter_fail(self, k: int, workload: _Workload) -> bool:
        """Return whether to measure a flat scan, as the estimate assumes that its filter prunes.

        Rows on which a quantized scan measured slower may be unresolved in float32 too.
        """
        size_class = _get_size_class(workload.params)
        min_sample_size = min(workload.queries.count, _SAMPLE_QUERY_COUNT // 2)
        return (
            (FlatScan.name, size_class) not in self._measured_costs
            and any((name, size_class) in self._measured_costs for name in ("sq8", "sq16"))
            and should_filter(self.searcher.vectors, k, min_sample_size)
        )

    def _needs_measurement(self, candidate: PlanCandidate, workload: _Workload) -> bool:
        """The cost of a flat scan depends on the data only if `_may_filter_fail`."""
        return (
            candidate.name != FlatScan.name
            and (candidate.name, _get_size_class(workload.params)) not in self._measured_costs
            and self._get_total_cost(candidate, workload) >= cost_model.MIN_SAMPLING_NS
        )

    def _measure_query_cost(self, workload: _Workload, searcher: Searcher | None = None) -> float:
        """Return a searcher's query cost, from sample queries unless it is known."""
        searcher = searcher or self.searcher
        key = searcher.name, _get_size_class(workload.params)
        if key not in self._measured_costs:
            query_count = workload.queries.count
            sample = np.arange(0, query_count, divide_round_up(query_count, _SAMPLE_QUERY_COUNT))
            queries = workload.queries.take(sample)
            params = workload.params.select_queries(sample)
            search = ParallelSearch(searcher, queries, params, query_cost=1.0, n_jobs=1)
            if params.k is None:
                search.count_neighbors()
            else:
                search.find_neighbors()
            searcher.vectors.metric.raise_pending_error(EMPTY_FLOATS)
            self._measured_costs[key] = search.measure_query_cost()
        return self._measured_costs[key]
