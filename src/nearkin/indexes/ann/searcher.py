"""Approximate search of one segment, with exact search for the queries that it gives up on."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from nearkin.indexes.ann.calibration import (
    Calibration,
    calibrate_segment,
    create_stopping_rule,
    measure_fixed_recall,
)
from nearkin.indexes.ann.config import ANNConfig
from nearkin.indexes.ann.cost_limits import CostLimits
from nearkin.indexes.ann.execution import (
    MAX_CACHED_CONTEXTS,
    BatchExecutor,
    SearchResults,
    SingleQueryContext,
)
from nearkin.indexes.ann.generator import ANNSearchParams
from nearkin.indexes.ann.raw_queries import RawQueries, accepts_raw_queries
from nearkin.indexes.execution.batched_search import Searchable
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.kernels.ann.search import CONVERGED, STAT_STATUS
from nearkin.kernels.sorting import NO_ID
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Array, Floats, Ints
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import StateDict

_RETRY_K_FACTOR = 4
_MASK_SAMPLE_SIZE = 256
_MAX_CACHED_PLANS = 256


class SearchPlan(NamedTuple):
    params: ANNSearchParams
    mean_width: float
    query_cost: float


class ANNSearcher:
    """Its results are fixed by its arguments. It changes only caches and statistics."""

    def __init__(
        self,
        limits: CostLimits,
        config: ANNConfig,
        create_exact: Callable[[], Searchable],
        calibration: Calibration | None = None,
    ) -> None:
        """`create_exact` returns an exact search of the same rows, which need not be retained."""
        self.generator = limits.generator
        self.calibration = calibration
        self.last_k = 10
        """The k of the latest search, for `repr`."""
        self.fallback_count = 0
        self._limits = limits
        self._config = config
        self._create_exact = create_exact
        self._get_exact = functools.cache(create_exact)
        self._executor = BatchExecutor(self.generator)
        self._accepts_raw_queries = accepts_raw_queries(self.generator.vectors.metric)
        ids = self.generator.vectors.ids
        self._sampled_ids = ids[:: 1 + len(ids) // _MASK_SAMPLE_SIZE]
        self._plans: dict[tuple[int, int], SearchPlan | None] = {}
        self._single_contexts: dict[int, SingleQueryContext] = {}  # removed while in use

    def replace_config(self, config: ANNConfig, keep_calibration: bool) -> Self:
        calibration = self.calibration if keep_calibration else None
        return type(self)(self._limits, config, self._create_exact, calibration)

    def get_calibration(self, n_jobs: int | None) -> Calibration:
        """Return the calibration, computing it on first use."""
        if self.calibration is None:
            with get_writer_lock(self):
                if self.calibration is None:
                    self.calibration = calibrate_segment(
                        self._create_exact, self._config, self._limits, n_jobs
                    )
        return self.calibration

    def get_plan(self, k: int, unfiltered_k: int, n_jobs: int | None) -> SearchPlan | None:
        """Return how to find k rows among the nearest `unfiltered_k`, or None for exact search."""
        plans = self._plans
        if (k, unfiltered_k) not in plans:
            if len(plans) > _MAX_CACHED_PLANS:
                self._plans = plans = {}
            plans[k, unfiltered_k] = self._create_plan(k, unfiltered_k, n_jobs)
        return plans[k, unfiltered_k]

    def _create_plan(self, k: int, unfiltered_k: int, n_jobs: int | None) -> SearchPlan | None:
        config = self._config
        max_width = self.generator.get_width_range(unfiltered_k)[-1]
        if config.search_width is not None:
            width = min(math.ceil(config.search_width * unfiltered_k / k), max_width)
            if not self._limits.is_faster_than_scan(unfiltered_k, width):
                return None
            params = ANNSearchParams(unfiltered_k, width, config.rerank)
            return SearchPlan(params, width, self.generator.estimate_cost(unfiltered_k, width))
        calibration = self.get_calibration(n_jobs)
        point = calibration.interpolate_point(unfiltered_k)
        if point is None:
            return None
        mean_width = min(point.mean_width, max_width)
        if not self._limits.is_competitive(unfiltered_k, mean_width):
            return None
        rule = create_stopping_rule(config, calibration.profile, point.effort, point.ood_effort)
        width = self._limits.get_max_width(unfiltered_k)
        params = ANNSearchParams(unfiltered_k, width, config.rerank, rule)
        return SearchPlan(params, mean_width, self.generator.estimate_cost(params.k, mean_width))

    def measure_recall(self, k: int, n_jobs: int | None) -> float:
        plan = self.get_plan(k, k, n_jobs)
        if plan is None:
            return 1.0
        if plan.params.rule is None:
            exact = self._create_exact()
            return measure_fixed_recall(self._executor, exact, self._config, plan.params, n_jobs)
        point = self.get_calibration(n_jobs).interpolate_point(k)
        assert point is not None
        return point.recall

    def search_single(
        self, row: Array, k: int, n_jobs: int | None, convert: Callable[[Array], Queries]
    ) -> tuple[Floats, Ints] | None:
        """Return the k results of one raw, unfiltered query, or None if it needs `search`."""
        contexts = self._single_contexts
        context = contexts.pop(k, None)
        if context is None:
            plan = self.get_plan(k, k, n_jobs)
            if plan is None or not plan.params.rerank:
                return None
            context = SingleQueryContext(self.generator, plan.params, self._accepts_raw_queries)
            if len(contexts) >= MAX_CACHED_CONTEXTS:
                self._single_contexts = contexts = {}
        self.last_k = k
        context.row[:] = row if self._accepts_raw_queries else convert(row).rows
        distances = np.empty(k)
        ids = np.empty(k, np.int64)
        is_complete = context.search(distances, ids)
        contexts[k] = context
        if is_complete:
            return distances, ids
        if self._config.search_width is not None:
            return None
        neighbors = self._get_exact().search(convert(row), SearchParams(k), 1, n_jobs)
        self.fallback_count += 1
        return (neighbors.distances, neighbors.ids) if len(neighbors.ids) == k else None

    def _estimate_unfiltered_k(self, params: SearchParams) -> int:
        """Return how many of the nearest rows should include k that pass the filters."""
        count = params.result_count + bool(len(params.excluded_groups))
        if not len(params.id_mask):
            return count
        allowed_count = np.count_nonzero(params.id_mask[self._sampled_ids])
        fraction = (allowed_count + 0.1) / (len(self._sampled_ids) + 0.1)
        return math.ceil((count + 1.5 * math.sqrt(count * (1 - fraction))) / fraction)

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        """As `Segment.search`."""
        k = params.k
        if k is None:
            return self._get_exact().search(queries, params, remaining_query_count, n_jobs)
        self.last_k = k
        is_filtered = bool(len(params.id_mask) or len(params.excluded_groups))
        if isinstance(queries, RawQueries) and queries.count == 1 and not is_filtered:
            result = self.search_single(queries.raw_rows, k, n_jobs, lambda _: queries)
            if result is not None:
                return Neighbors(*result, np.array([0, k]))
        plan = self.get_plan(k, self._estimate_unfiltered_k(params), n_jobs)
        if plan is None:
            return self._get_exact().search(queries, params, remaining_query_count, n_jobs)
        retry_short = is_filtered or plan.params.rule is None
        distances, ids = self._search_approximately(queries, params, plan, retry_short, n_jobs)
        neighbors = Neighbors.from_table(distances, ids)
        failed = np.flatnonzero(ids[:, -1] == NO_ID)
        if not len(failed):
            return neighbors
        exact = self._get_exact().search(
            queries.take(failed), params.select_queries(failed), len(failed), n_jobs
        )
        self.fallback_count += len(failed)
        ids[failed] = NO_ID
        exact_counts = np.zeros(len(ids), np.int64)
        exact_counts[failed] = exact.counts
        return neighbors.filter(neighbors.ids != NO_ID).insert_lists(exact, exact_counts)

    def _search_approximately(
        self,
        queries: Queries,
        params: SearchParams,
        plan: SearchPlan,
        retry_short: bool,
        n_jobs: int | None,
    ) -> tuple[Floats, Ints]:
        """Return tables of k results. With `retry_short`, queries with fewer search further."""
        is_raw = isinstance(queries, RawQueries)
        rows = queries.raw_rows if isinstance(queries, RawQueries) else queries.rows

        def search_rows(selection: slice | Ints, plan: SearchPlan) -> SearchResults:
            subset_params = params.select_queries(selection)
            return self._executor.search_rows(
                rows[selection], is_raw, subset_params, plan.params, plan.query_cost, n_jobs
            )

        distances, ids, stats = search_rows(slice(None), plan)
        while retry_short:
            short = np.flatnonzero((ids[:, -1] == NO_ID) & (stats[:, STAT_STATUS] == CONVERGED))
            if not len(short):
                break
            wider_plan = self.get_plan(params.result_count, _RETRY_K_FACTOR * plan.params.k, n_jobs)
            if wider_plan is None:
                break
            plan = wider_plan
            distances[short], ids[short], stats[short] = search_rows(short, plan)
        if not plan.params.rerank:
            metric = self.generator.vectors.metric
            distances = self.generator.encoder.convert_to_metric(metric, distances, rows)
        return distances, ids

    def count(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Ints:
        return self._get_exact().count(queries, params, remaining_query_count, n_jobs)

    def get_state(self, n_jobs: int | None) -> StateDict:
        calibration = self.calibration
        if self._config.calibration_queries is not None:  # a loaded index may not have them
            calibration = self.get_calibration(n_jobs)
        return {
            "finder": self.generator.get_state(),
            # Version 0.3.0 requires this key. Its entries overstate the recall, so none is read.
            "calibrations": {},
            "calibration": calibration and calibration.get_state(self.generator),
        }
