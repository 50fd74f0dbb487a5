"""The base class of the approximate indexes: recall, calibration and search width."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from nearkin.indexes.ann.calibration import MAX_USER_QUERIES
from nearkin.indexes.ann.config import ANNConfig, check_boolean, check_optional_count, check_recall
from nearkin.indexes.ann.factory import ANNSegmentFactory, get_ann_config, replace_ann_config
from nearkin.indexes.ann.generator import BuildParams
from nearkin.indexes.ann.raw_queries import RawQueries, accepts_raw_queries
from nearkin.indexes.ann.searcher import ANNSearcher
from nearkin.indexes.ann.segment import ANNSegment, get_ann_searcher
from nearkin.indexes.ann.self_join import select_self_join
from nearkin.indexes.base import Index, MetricLike
from nearkin.indexes.disk import DiskRows
from nearkin.indexes.dot_products import is_dot_product_metric
from nearkin.indexes.execution.batched_search import BatchedSearch
from nearkin.indexes.filters import Filters
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.metrics import Metric
from nearkin.metrics.angular import Correlation
from nearkin.metrics.minkowski import Manhattan
from nearkin.utils.arrays import (
    NATIVE_DTYPES,
    Array,
    Floats,
    Ints,
    MatrixLike,
    Rows,
    divide_round_up,
)
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import FINITE_RANGE, StateDict, check_state, get_checked_array
from nearkin.utils.time_units import convert_time_unit
from nearkin.utils.validation import as_rows, check_parameter, check_positive_int

_MAX_FEATURES = 65_536  # keeps the dot product of two byte codes within 32 bits
_INDEX_OPTIONS = frozenset({"leaf_size", "metric_params", "n_jobs", "p", "V", "w"})
"""The keywords of `Index`, and the parameters of the metrics that approximate search supports."""
_COMMON_KEYWORDS = {
    **dict.fromkeys(["ef", "efsearch", "nprobe", "nprobes", "searchk"], "breadth"),
    **dict.fromkeys(["seed", "randomseed"], "random_state"),
    **dict.fromkeys(["numthreads", "nthreads", "threads"], "n_jobs"),
    **dict.fromkeys(["space", "distance"], "metric"),
}
_INNER_PRODUCT_NAMES = ("dot", "dot_product", "ip", "mips")


def _get_searchers(store: SegmentStore) -> list[ANNSearcher]:
    return [searcher for segment in store.all_segments if (searcher := get_ann_searcher(segment))]


def _check_files_unchanged(store: SegmentStore) -> None:
    store.check_file_unchanged()
    if store.disk_segment is not None:
        store.disk_segment.source.check_unchanged()


class ApproximateIndex(Index):
    """Finds the k nearest rows with a requested recall. Searches within a radius stay exact."""

    valid_metrics: ClassVar[list[str]] = [
        "cityblock",
        "correlation",
        "cosine",
        "euclidean",
        "inner_product",
        "l1",
        "l2",
        "manhattan",
        "minkowski",
        "seuclidean",
        "sqeuclidean",
    ]
    _BUILD_PARAMS_TYPE: ClassVar[type[BuildParams]]
    _FOREIGN_KEYWORDS: ClassVar[Mapping[str, str]] = {}
    """Our parameter for each keyword of other libraries, in lower case without underscores."""
    _IS_LAZY: ClassVar[bool] = False
    _SUPPORTS_DISK_ROWS = False
    _STATE_ATTRIBUTES = (*Index._STATE_ATTRIBUTES, "_initial_config")

    _initial_config: ANNConfig
    """Exists only until the store does, whose factory then has the current config."""

    def __init__(
        self, X: MatrixLike, metric: MetricLike, config: ANNConfig, options: Mapping[str, Any]
    ) -> None:
        has_one_target = config.target_recall is None or config.search_width is None
        check_parameter(has_one_target, "breadth", config.search_width, "None if recall is given")
        self._check_option_names(options)
        if isinstance(metric, str) and metric.lower() in _INNER_PRODUCT_NAMES:
            raise ValueError(f"There is no metric {metric!r}. Use metric='inner_product'.")
        self._initial_config = config
        super().__init__(X, metric=metric, **options)
        del self._initial_config

    def _check_option_names(self, options: Mapping[str, Any]) -> None:
        unknown_names = [name for name in options if name not in _INDEX_OPTIONS]
        if not unknown_names:
            return
        replacements = _COMMON_KEYWORDS | dict(self._FOREIGN_KEYWORDS)
        message = f"{type(self).__name__} has no parameter {', '.join(map(repr, unknown_names))}."
        for name in unknown_names:
            if replacement := replacements.get(name.lower().replace("_", "")):
                message += f" For {name}, use {replacement}."
        raise ValueError(f"{message} To trade speed for accuracy, set recall.")

    def _create_factory(self, metric: Metric, leaf_size: int, rows: Rows) -> SegmentFactory:
        if sparse.issparse(rows):
            raise ValueError(
                "Approximate search needs dense rows. Sparse rows have a fast exact search."
            )
        is_euclidean = is_dot_product_metric(metric) and accepts_raw_queries(metric)
        if not (is_euclidean or type(metric) in (Correlation, Manhattan)):
            raise ValueError(
                f"Approximate search cannot serve the metric {metric.name!r}. It takes Euclidean "
                "or Manhattan distance, 'cosine', 'correlation' or 'inner_product'; exact search "
                "takes every metric."
            )
        if isinstance(metric, Correlation) and isinstance(rows, DiskRows) and not self._IS_LAZY:
            raise ValueError(
                "Approximate search of DiskRows cannot serve the metric 'correlation'. Subtract "
                "each row's mean before writing the file, and use metric='cosine'."
            )
        if isinstance(metric, Manhattan) and not self._initial_config.rerank:
            raise ValueError("rerank=False cannot estimate Manhattan distances. Use rerank=True.")
        if rows.shape[1] > _MAX_FEATURES:
            raise ValueError(
                f"Approximate search takes up to {_MAX_FEATURES:,} features, not {rows.shape[1]:,}."
            )
        exact_config = IndexConfig("auto", leaf_size)
        return ANNSegmentFactory(metric, exact_config, self._initial_config, self._IS_LAZY)

    def __repr__(self) -> str:
        store = self._store
        config = get_ann_config(store)
        searchers = _get_searchers(store)
        if config.search_width is None and not all(s.calibration for s in searchers):
            status = "not calibrated yet"
        elif (width := self._get_search_width(store)) is None:
            status = "exact search"
        else:
            status = f"search_width={width} at k={searchers[0].last_k}"
        if fallback_count := self.exact_fallback_count:
            status += f", exact_fallback_count={fallback_count}"
        target = f"breadth={config.search_width}"
        if config.search_width is None:
            target = f"recall={config.effective_recall}"
        return f"{super().__repr__().removesuffix('>')}, {target}, {status}>"

    @property
    def recall(self) -> float | None:
        """The requested recall, or None for the default of 0.95. Setting it recalibrates."""
        return get_ann_config(self._store).target_recall

    @recall.setter
    def recall(self, recall: float | None) -> None:
        recall = check_recall(recall)
        with get_writer_lock(self):
            config = replace(get_ann_config(self._store), target_recall=recall)
            self._store = self._calibrate_store(self._store, config)

    @property
    def breadth(self) -> int | None:
        """A fixed search width that overrides `recall`, or None. It can be set.

        It is HNSW's `ef_search`, and `n_probes` for IVFPQ and LSH.
        """
        return get_ann_config(self._store).search_width

    @breadth.setter
    def breadth(self, breadth: int | None) -> None:
        search_width = check_optional_count("breadth", breadth)
        with get_writer_lock(self):
            config = replace(get_ann_config(self._store), search_width=search_width)
            self._store = replace_ann_config(self._store, config, keep_calibration=True)

    @property
    def search_width(self) -> int | None:
        """The search width in use for the latest k (at first 10), or None for exact search.

        Without `breadth`, each query has its own width, and this is the mean over typical queries:
        the vertices expanded by HNSW, or the lists probed by IVFPQ and LSH.
        """
        return self._get_search_width(self._store)

    @property
    def is_exact(self) -> bool:
        """Whether the index searches exactly for the latest k, since that is about as fast."""
        return self.search_width is None

    @property
    def exact_fallback_count(self) -> int:
        """How many queries were too hard for the current structures and were searched exactly."""
        return sum(searcher.fallback_count for searcher in _get_searchers(self._store))

    @property
    def structure_bytes(self) -> int:
        """The memory of the graph or the inverted lists, in addition to the rows and their ids."""
        return sum(searcher.generator.nbytes for searcher in _get_searchers(self._store))

    def _get_search_width(self, store: SegmentStore) -> int | None:
        searchers = _get_searchers(store)
        if not all(searcher.calibration for searcher in searchers):
            _check_files_unchanged(store)
        plans = (s.get_plan(s.last_k, s.last_k, self.n_jobs) for s in searchers)
        return max((round(plan.mean_width) for plan in plans if plan), default=None)

    def measured_recall(self, k: int = 10) -> float:
        """Return the recall of the calibration queries.

        Parameters
        ----------
        k : int, default=10
            The number of neighbors.

        Returns
        -------
        recall : float
            That of the queries given to `calibrate`. Without any, that of the hardest kind of
            query that was calibrated on or, with `breadth`, of held-out rows. 1 for exact search.

        Examples
        --------
        >>> import numpy as np, nearkin as nk
        >>> rows = np.random.default_rng(0).normal(size=(2000, 8))
        >>> nk.HNSW(rows, recall=0.9).measured_recall(k=5) >= 0.9
        True
        """
        return self._measure_recall(self._store, check_positive_int("k", k))

    def _measure_recall(self, store: SegmentStore, k: int) -> float:
        _check_files_unchanged(store)
        return min((s.measure_recall(k, self.n_jobs) for s in _get_searchers(store)), default=1.0)

    def calibrate(
        self,
        X: MatrixLike | None = None,
        k: int = 10,
        recall: float | None = None,
        *,
        save_queries: bool = False,
    ) -> float:
        """Calibrate again for every k, atomically, and unset `breadth`.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), optional
            Real queries, which then get the recall as well as those that the index generates. Up
            to 2,000 are kept in memory, to calibrate rows that are added later.
        k : int, default=10
            The number of neighbors for which the recall is returned.
        recall : float in (0, 1], optional
            A new target. By default, the current one.
        save_queries : bool, default=False
            Whether files and pickles include X. They always include the calibration.

        Returns
        -------
        recall : float
            As from `measured_recall(k)`.

        Examples
        --------
        >>> import numpy as np, nearkin as nk
        >>> rng = np.random.default_rng(0)
        >>> index = nk.IVFPQ(rng.normal(size=(2000, 8)))
        >>> index.calibrate(rng.uniform(-3, 3, size=(500, 8)), recall=0.98) >= 0.98
        True
        """
        k = check_positive_int("k", k)
        recall = check_recall(recall)
        save_queries = check_boolean("save_queries", save_queries)
        queries = None
        if X is not None:
            rows = self._check_feature_count(as_rows(convert_time_unit(X, self.time_dtype)))
            stride = divide_round_up(rows.shape[0], MAX_USER_QUERIES)
            queries = self.convert_queries(rows[::stride]).rows
        with get_writer_lock(self):
            config = get_ann_config(self._store)
            config = replace(
                config,
                target_recall=recall or config.target_recall,
                calibration_queries=queries,
                save_queries=save_queries,
                min_efforts={},
            )
            store = self._calibrate_store(self._store, config)
            measured_recall = self._measure_recall(store, k)
            self._store = store
        return measured_recall

    def _calibrate_store(self, store: SegmentStore, config: ANNConfig) -> SegmentStore:
        _check_files_unchanged(store)
        config = replace(config, search_width=None)
        store = replace_ann_config(store, config, keep_calibration=False)
        calibrations = [s.get_calibration(self.n_jobs) for s in _get_searchers(store)]
        if config.calibration_queries is None or not calibrations:
            return store
        points = calibrations[0].points  # of the largest segment
        min_efforts = {k: point.effort if point else math.inf for k, point in points.items()}
        config = replace(config, min_efforts=min_efforts)
        return replace_ann_config(store, config, keep_calibration=True)

    def _create_search(
        self,
        store: SegmentStore,
        X: Any,
        params: SearchParams,
        filters: Filters,
        n_jobs: int | None,
        query_ids: Ints | None,
        include_self: bool = False,
    ) -> BatchedSearch:
        search = super()._create_search(store, X, params, filters, n_jobs, query_ids, include_self)
        is_native = type(X) is np.ndarray and X.dtype in NATIVE_DTYPES
        if params.k is not None and is_native and accepts_raw_queries(store.factory.metric):
            convert = search.get_queries
            search.get_queries = lambda subset: RawQueries(X[subset], lambda: convert(subset))
        elif X is None and query_ids is not None and not len(search.params.only_groups):
            config = get_ann_config(store)
            return select_self_join(store, search, query_ids, config, self._IS_LAZY)
        return search

    def _search_single_segment(
        self, segment: Segment, rows: Array, k: int, n_jobs: int | None
    ) -> tuple[Floats, Ints] | None:
        if not isinstance(segment, ANNSegment) or segment.ann_searcher is None:
            return super()._search_single_segment(segment, rows, k, n_jobs)
        if len(rows) != 1:
            return None
        result = segment.ann_searcher.search_single(rows, k, n_jobs, self.convert_queries)
        return None if result is None else (result[0][None], result[1][None])

    def _get_state(self, store: SegmentStore) -> StateDict:
        config = get_ann_config(store)
        return super()._get_state(store) | {
            "plan": config.build_params.get_state(),
            "recall": config.target_recall,
            "breadth": config.search_width,
            "rerank": config.rerank,
            "random_state": config.seed,
            "calibration_queries": config.calibration_queries if config.save_queries else None,
            "min_efforts": dict(config.min_efforts),
        }

    def _restore_state(self, state: StateDict) -> None:
        build_params = self._BUILD_PARAMS_TYPE.from_state(state["plan"])
        config = ANNConfig.from_arguments(
            build_params, state["recall"], state["breadth"], state["rerank"], state["random_state"]
        )
        min_efforts = {int(k): float(value) for k, value in state.get("min_efforts", {}).items()}
        config = replace(config, min_efforts=min_efforts)
        if state["calibration_queries"] is not None:
            shape = None, state["segments"][0]["rows"].shape[1]
            queries = get_checked_array(
                state, "calibration_queries", np.float64, shape, FINITE_RANGE
            )
            check_state(len(queries), "there are no calibration queries")
            # Version 0.3.0, which has no "min_efforts", saved the queries without being asked to.
            save_queries = "min_efforts" in state
            config = replace(
                config, calibration_queries=np.array(queries), save_queries=save_queries
            )
        self._initial_config = config
        super()._restore_state(state)
        del self._initial_config
