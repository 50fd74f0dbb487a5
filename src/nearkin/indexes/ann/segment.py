"""Segments in memory and on disk that search approximately."""

import copy
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from nearkin.indexes.ann.calibration import Calibration
from nearkin.indexes.ann.config import ANNConfig
from nearkin.indexes.ann.cost_limits import CostLimits
from nearkin.indexes.ann.generator import CandidateGenerator
from nearkin.indexes.ann.searcher import ANNSearcher
from nearkin.indexes.disk import DiskRows
from nearkin.indexes.disk.segment import DiskSegment
from nearkin.indexes.execution.batched_search import Searchable
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.metrics import Metric
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Bools, Floats, Ints, Rows
from nearkin.utils.background import BackgroundTask
from nearkin.utils.parallel import get_thread_count, get_writer_lock
from nearkin.utils.state import StateDict

MIN_ROW_COUNT = 512  # a scan of fewer rows is as fast as any structure
_MAX_DEFERRING_QUERY_COUNT = 16  # a larger batch waits for a lazy build
_EXACT_CONFIG = IndexConfig("auto", 40)


def _create_generator(
    vectors: VectorStore, config: ANNConfig, state: StateDict | None, n_jobs: int | None
) -> CandidateGenerator:
    thread_count = get_thread_count(n_jobs)
    if state is not None:
        return config.build_params.restore_generator(vectors, state["finder"], thread_count)
    rng = np.random.default_rng([config.seed, vectors.first_id])
    return config.build_params.build_generator(vectors, rng, thread_count)


def _restore_calibration(
    state: StateDict | None, generator: CandidateGenerator
) -> Calibration | None:
    if state is None or state.get("calibration") is None:
        return None
    return Calibration.from_state(state["calibration"], generator)


class ANNSegment(Segment):
    """Searches exactly while it has no structure: if it is small, or lazy and little used."""

    def __init__(
        self,
        vectors: VectorStore,
        config: ANNConfig,
        is_lazy: bool,
        n_jobs: int | None,
        state: StateDict | None = None,
        min_row_count: int = MIN_ROW_COUNT,
    ) -> None:
        super().__init__(vectors, _EXACT_CONFIG, n_jobs)
        self._min_row_count = min_row_count
        self._build_task: BackgroundTask[None] | None = None
        self._replaces_structure = False
        self._config = config
        self._is_lazy = is_lazy
        self.ann_searcher: ANNSearcher | None = None
        if state is not None:
            self._create_searcher(vectors, state, n_jobs)
        elif not is_lazy:
            self._build_structure(n_jobs)

    def _create_searcher(
        self, vectors: VectorStore, state: StateDict | None, n_jobs: int | None, k: int = 0
    ) -> None:
        """With `k`, calibrate before any search can see the searcher."""
        generator = _create_generator(vectors, self._config, state, n_jobs)
        max_cost_ratio = cost_model.NAMED_ANN_MAX_COST_RATIO
        if self._is_lazy:
            max_cost_ratio = cost_model.LAZY_ANN_MAX_COST_RATIO
        create_exact = functools.partial(Segment, generator.vectors, _EXACT_CONFIG, 1)
        searcher = ANNSearcher(
            CostLimits(generator, max_cost_ratio),
            self._config,
            create_exact,
            _restore_calibration(state, generator),
        )
        if k:
            searcher.get_plan(k, k, n_jobs)
        self.ann_searcher = searcher
        self.planner = create_exact().planner  # frees the old rows and what exact search built

    def _build_structure(self, n_jobs: int | None, k: int = 0) -> None:
        with get_writer_lock(self):
            if self.ann_searcher is None and self.vectors.row_count >= self._min_row_count:
                distinct = self.vectors.deduplicate_rows()
                if distinct.row_count >= MIN_ROW_COUNT:
                    self._create_searcher(distinct, None, n_jobs, k)

    def _build_in_background(self, k: int) -> None:
        task = self._build_task
        if task is None:
            self._build_task = BackgroundTask(lambda: self._build_structure(1, k))
        elif task.has_finished():
            task.get_result()  # reports a failure

    def inherit_usage(self, segment: Segment) -> None:
        super().inherit_usage(segment)
        if (searcher := get_ann_searcher(segment)) is not None:
            self._replaces_structure = True
            if searcher.calibration is not None:
                self.last_k = searcher.last_k

    def prepare_search(self, n_jobs: int | None) -> None:
        if not self.last_k:
            return
        if self._is_lazy and self._replaces_structure:
            self._build_structure(n_jobs)
        searcher = self.ann_searcher
        if searcher is None:
            super().prepare_search(n_jobs)
        else:
            searcher.last_k = self.last_k
            searcher.get_plan(self.last_k, self.last_k, n_jobs)

    def search_one(
        self, query: Queries, k: int, live_mask: Bools, n_jobs: int | None
    ) -> tuple[Floats, Ints]:
        if self.ann_searcher is None:
            return super().search_one(query, k, live_mask, n_jobs)
        # The search of a batch, so that the query gets the same answer alone.
        neighbors = self.ann_searcher.search(query, SearchParams(k, id_mask=live_mask), 1, n_jobs)
        return neighbors.distances, neighbors.ids

    def replace_config(self, config: ANNConfig, keep_calibration: bool) -> Self:
        """Return a segment that shares the rows and the structure."""
        segment = copy.copy(self)
        segment._config = config
        segment._build_task = None
        if segment.ann_searcher is not None:
            segment.ann_searcher = segment.ann_searcher.replace_config(config, keep_calibration)
        return segment

    def _amortizes_graph(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> bool:
        """Return whether a graph would have saved time on the past and the remaining queries."""
        exact_cost = self.planner.get_plan(
            queries, params, remaining_query_count, n_jobs
        ).query_cost
        vectors = self.vectors
        graph_cost = cost_model.estimate_prior_graph_cost(
            vectors.feature_count, params.result_count
        )
        build_cost = cost_model.estimate_graph_build_cost(
            vectors.row_count, vectors.feature_count, exact_cost
        )
        query_count = self.planner.completed_query_count + remaining_query_count
        return query_count * (exact_cost - graph_cost) > build_cost

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        if self._is_lazy and self.ann_searcher is None:
            may_approximate = params.k is not None and self._config.target_recall != 1
            if may_approximate and self._amortizes_graph(
                queries, params, remaining_query_count, n_jobs
            ):
                if remaining_query_count > _MAX_DEFERRING_QUERY_COUNT:
                    self._build_structure(n_jobs)
                else:
                    self._build_in_background(params.result_count)
        search = super().search if self.ann_searcher is None else self.ann_searcher.search
        return search(queries, params, remaining_query_count, n_jobs)

    def count(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Ints:
        count = super().count if self.ann_searcher is None else self.ann_searcher.count
        return count(queries, params, remaining_query_count, n_jobs)


class ANNDiskSegment(DiskSegment):
    """Rows on disk with inverted lists in memory. Candidates are re-ranked from a memory map."""

    def __init__(
        self,
        source: DiskRows,
        metric: Metric,
        create_block: Callable[[Rows, Ints], Segment],
        ids: Ints | None,
        config: ANNConfig,
        n_jobs: int | None,
        state: StateDict | None,
    ) -> None:
        super().__init__(source, metric, create_block, ids)
        self.ann_searcher: ANNSearcher | None = None
        if len(source) < MIN_ROW_COUNT:
            return

        def create_exact() -> Searchable:
            return DiskSegment(source, metric, create_block, ids)

        rows = source.as_map(np.arange(len(source)))
        vectors = VectorStore.from_rows(metric, rows, self.get_ids())
        generator = _create_generator(vectors, config, state, n_jobs)
        limits = CostLimits(generator, cost_model.NAMED_ANN_MAX_COST_RATIO)
        calibration = _restore_calibration(state, generator)
        self.ann_searcher = ANNSearcher(limits, config, create_exact, calibration)

    def replace_config(self, config: ANNConfig, keep_calibration: bool) -> Self:
        """Return a segment that shares the rows and the structure."""
        segment = copy.copy(self)
        if self.ann_searcher is not None:
            segment.ann_searcher = self.ann_searcher.replace_config(config, keep_calibration)
        return segment

    def search(
        self, queries: Queries, params: SearchParams, remaining_query_count: int, n_jobs: int | None
    ) -> Neighbors:
        self.source.check_unchanged()
        search = super().search if self.ann_searcher is None else self.ann_searcher.search
        return search(queries, params, remaining_query_count, n_jobs)


def get_ann_searcher(segment: Segment | DiskSegment) -> ANNSearcher | None:
    return segment.ann_searcher if isinstance(segment, ANNSegment | ANNDiskSegment) else None
