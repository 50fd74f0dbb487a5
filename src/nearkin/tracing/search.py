"""Run a model's exact search again, one query at a time, and count its distance computations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nearkin.estimators.base import NeighborsBase
from nearkin.estimators.inspection import ModelView
from nearkin.estimators.search import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.indexes import Index
from nearkin.indexes.execution.batched_search import BatchedSearch
from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.precomputed import PrecomputedIndex
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.searchers.flat_scan import FlatScan
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.indexes.store.segment import Segment
from nearkin.kernels.result_handler import STAT_DISTANCES, STAT_REFINED
from nearkin.model_selection.wrappers import unwrap_estimator
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import Ints, Rows
from nearkin.utils.time_units import convert_time_unit
from nearkin.utils.validation import as_rows, check_parameter, check_positive_int

_METHOD_NAMES = {
    "flat": "flat scan",
    "kd_tree": "KD-tree",
    "ball_tree": "ball tree",
    "inverted": "inverted index",
    "table": "table of distances",
    **dict.fromkeys(["int8", "int8_uniform", "packed"], "quantized scan"),
    **dict.fromkeys(
        ["sq8", "sq16", "pca", "partitioned", "partitioned_pca", "uniform", "binary", "box"],
        "quantized scan",
    ),
}
"""By `Searcher.name`, the value of `Trace.method`."""


class TracedModel:
    """One state of an index or an estimator, and validated queries for it."""

    def __init__(self, model: Any, X: Any) -> None:
        model, X, _ = unwrap_estimator(model, X)
        if not isinstance(model, Index | NeighborsBase):
            raise TypeError(
                f"Cannot trace a {type(model).__module__}.{type(model).__name__}. Pass one of "
                "nearkin's indexes or neighbor estimators, or a pipeline or grid search that ends "
                "in one. For an automatic model, which is an ensemble, use nearkin.explain."
            )
        check_parameter(X is not None, "query", X, "one or more rows")
        self.view: ModelView | None = None
        self.index: Index
        self.queries: Rows
        if isinstance(model, Index):
            self.index = model.snapshot()
            self.queries = as_rows(convert_time_unit(X, self.index.time_dtype))
        else:
            self.view = ModelView(model)
            self.index = self.view.index
            self.queries = self.view.validate_queries(X)

    def create_search(self, k: int | None, radius: float | None) -> BatchedSearch:
        """Return a search for `k` neighbors or within `radius`; by default, the model's own."""
        check_parameter(k is None or radius is None, "radius", radius, "None when k is given")
        if k is None and radius is None:
            estimator = self.view.estimator if self.view else None
            if isinstance(estimator, KNeighborsMixin):
                k = estimator.n_neighbors
            elif isinstance(estimator, RadiusNeighborsMixin):
                radius = estimator.radius
            else:
                k = 1
        if k is None:
            params = SearchParams(radii=np.asarray(radius))
        else:
            params = SearchParams(check_positive_int("k", k))
            row_count = len(self.index)
            check_parameter(k <= row_count, "k", k, f"at most the {row_count} stored rows")
        if self.view:
            return self.view.create_search(self.queries, params)
        return self.index.create_search(self.queries, params, {}, self.index.n_jobs)


def get_searchers(search: BatchedSearch) -> list[Searcher]:
    """Return each segment's current searcher, or raise if some segment does not search with one."""
    # A segment that overrides `search`, as on a GPU, keeps its searcher only as a fallback.
    searchers = [
        segment.searcher
        for segment in (search.segments if type(search) is BatchedSearch else ())
        if isinstance(segment, Segment)
        and type(segment).search is Segment.search
        and segment.searcher.name in _METHOD_NAMES
    ]
    if not searchers or len(searchers) < len(search.segments):
        raise TypeError(
            "Only exact searches on the CPU, of rows in memory, can be traced. Use device='cpu' "
            "and no recall, with algorithm 'auto', 'brute', 'kd_tree' or 'ball_tree'."
        )
    return searchers


def describe_method(searchers: Sequence[Searcher]) -> str:
    return " and ".join(dict.fromkeys(_METHOD_NAMES[searcher.name] for searcher in searchers))


def count_query_distances(
    searchers: Sequence[Searcher], query: Queries, params: SearchParams
) -> int:
    """Return the number of exact distances that one query's search computes."""
    total = 0
    for searcher in searchers:
        if searcher.name == "table":
            total += query.rows.size
            continue
        result_handler = create_result_handler(params, 1)
        searcher.search(query, (0, 1), result_handler)
        statistic = (
            STAT_DISTANCES if isinstance(searcher, FlatScan | TreeSearcher) else STAT_REFINED
        )
        total += int(result_handler.search_stats[statistic])
    return total


def compute_all_distances(
    index: Index, searchers: Sequence[Searcher], query: Queries, params: SearchParams
) -> Neighbors:
    """Return every allowed row. This bypasses the planner, which must not adapt to so large a k."""
    results = []
    for searcher in searchers:
        scan = searcher if isinstance(index, PrecomputedIndex) else FlatScan(searcher.vectors)
        scan_params = SearchParams(len(scan.vectors.ids), id_mask=params.id_mask)
        search = ParallelSearch(scan, query, scan_params, query_cost=1, n_jobs=1)
        results.append(search.find_neighbors())
    all_rows = Neighbors.merge(results)
    index.metric.raise_pending_error(all_rows.distances)
    return all_rows


def count_distances(
    model: Any, queries: Any, k: int | None = None, *, radius: float | None = None
) -> Ints:
    """Count the exact distances that a search computes for each query.

    An index that selects its own algorithm first does so for this batch, as in any search. The
    count excludes the much cheaper filter stage of a quantized scan or an inverted index.
    Duplicate rows that are stored once count once.

    Parameters
    ----------
    model : exact index or fitted estimator
        As for `trace`.
    queries : {array-like, sparse matrix} of shape (n_queries, n_features)
    k : int, optional
    radius : float, optional
        By default, an estimator's own `n_neighbors` or `radius`, and k = 1 for an index.

    Returns
    -------
    ndarray of shape (n_queries,)

    Examples
    --------
    >>> import nearkin as nk
    >>> X, _, query, _ = nk.datasets.bean_pods()
    >>> count_distances(nk.KDTree(X, leaf_size=2), query, k=3)
    array([6])
    """
    search = TracedModel(model, queries).create_search(k, radius)
    search.for_each_batch(lambda query_slice, neighbors: None)
    searchers = get_searchers(search)
    counts = np.empty(search.query_count, np.int64)
    for query_index in range(search.query_count):
        query_slice = slice(query_index, query_index + 1)
        counts[query_index] = count_query_distances(
            searchers, search.get_queries(query_slice), search.params.select_queries(query_slice)
        )
    return counts
