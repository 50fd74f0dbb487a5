"""`Index`: the public search and update methods that all indexes share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any, ClassVar, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from nearkin.indexes.disk import DiskRows, as_row_source
from nearkin.indexes.execution.batched_search import BatchedSearch
from nearkin.indexes.filters import Filters, IndexFilters
from nearkin.indexes.params import ExactAlgorithm, IndexConfig, SearchParams
from nearkin.indexes.queries import Queries, expand_single_query
from nearkin.indexes.search_builder import SearchBuilder, match_sparsity
from nearkin.indexes.store.copying import copy_and_narrow
from nearkin.indexes.store.live_ids import LiveIds
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.indexes.store.serialization import deserialize_store, serialize_store
from nearkin.kernels.distance import DistanceComputer
from nearkin.metrics import METRIC_NAMES, Metric, resolve_metric
from nearkin.metrics.registry import allows_nan
from nearkin.metrics.serialization import deserialize_metric, serialize_metric
from nearkin.metrics.user_defined import CallableMetric, Precomputed
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import NATIVE_DTYPES, Array, Floats, Ints, MatrixLike, Rows
from nearkin.utils.introspection import hide_members
from nearkin.utils.parallel import get_thread_count, get_writer_lock, split_range
from nearkin.utils.state import Serializable, StateDict, set_module
from nearkin.utils.time_units import (
    TimeDType,
    convert_time_unit,
    get_time_dtype,
    parse_time_dtype,
)
from nearkin.utils.validation import (
    as_ids,
    as_rows,
    check_n_jobs,
    check_parameter,
    check_positive_int,
)

type MetricLike = str | Metric | Callable[..., float]

_PAIRWISE_BLOCK_SIZE = 32
_MAX_SMALL_BATCH_VALUES = 2**15  # in the queries and their results


@set_module("nearkin.indexes")
@hide_members(
    "check_removable",
    "compute_self_distances",
    "convert_queries",
    "create_search",
    "finish_merges",
    "from_state",
    "get_state",
    "get_transformed_rows",
    "live_ids",
    "prepare_search",
    "search_small_batch",
    "time_dtype",
)
class Index(Serializable):
    """Exact search that selects a scan or a tree from the data and the number of queries.

    Results are ordered by (distance, id), and do not depend on the algorithm. Any number of
    threads may search while others call `add` or `remove`: each search sees one whole state.

    Parameters
    ----------
    X : array-like, sparse matrix or DiskRows of shape (n_rows, n_features)
        The rows to search, which get the ids 0 to n_rows - 1. All but `DiskRows` are copied.
    leaf_size : int, default=40
        The maximum number of rows in a tree's leaf. It never changes a result.
    metric : str, callable or Metric, default="minkowski"
        One of `valid_metrics`, or a function of two rows.
    n_jobs : int, optional
        The number of threads. By default, one for each available core.
    metric_params : dict, optional
        The metric's parameters, such as `p`, `w`, `V` or `VI`.
    **more_params
        The metric's parameters, as keywords.

    Examples
    --------
    >>> from nearkin.indexes import Index
    >>> index = Index([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> index.query([[3.0, 3.0]], k=2)[1]
    array([[1, 0]])
    """

    algorithm: ClassVar[str] = "auto"
    valid_metrics: ClassVar[list[str]] = sorted(METRIC_NAMES - {"precomputed"})
    _SEARCH_BUILDER: ClassVar[SearchBuilder] = SearchBuilder()
    _SUPPORTS_DISK_ROWS: ClassVar[bool] = True
    _STATE_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("_store", "n_jobs", "time_dtype")

    _store: SegmentStore
    """Replaced in one assignment. A method reads it once, and passes that value on."""
    time_dtype: TimeDType | None
    """The type of the dates or durations that the rows count, to which queries are converted."""

    def __init__(
        self,
        X: MatrixLike,
        leaf_size: int = 40,
        metric: MetricLike = "minkowski",
        *,
        n_jobs: int | None = None,
        metric_params: Mapping[str, Any] | None = None,
        **more_params: Any,
    ) -> None:
        check_n_jobs(n_jobs)
        leaf_size = check_positive_int("leaf_size", leaf_size)
        self.n_jobs = n_jobs
        self.time_dtype = get_time_dtype(X)
        rows: Rows
        if not isinstance(X, DiskRows):
            rows = copy_and_narrow(as_rows(X), allows_nan(metric), n_jobs)
        elif self._SUPPORTS_DISK_ROWS:
            rows = X.validate(allows_nan(metric), get_thread_count(n_jobs))
        else:
            raise TypeError(
                f"{type(self).__name__} keeps its rows in memory, so it does not take DiskRows."
            )
        resolved_metric = resolve_metric(metric, {**(metric_params or {}), **more_params}, rows)
        factory = self._create_factory(resolved_metric, leaf_size, rows)
        if isinstance(rows, DiskRows):
            self._store = SegmentStore.from_disk_rows(factory, rows, n_jobs)
        else:
            self._store = SegmentStore.from_rows(factory, rows, n_jobs)

    def _create_factory(self, metric: Metric, leaf_size: int, rows: Rows) -> SegmentFactory:
        """Return a factory, or raise ValueError if this class cannot serve the metric."""
        return SegmentFactory(metric, IndexConfig(self._select_algorithm(metric, rows), leaf_size))

    def _select_algorithm(self, metric: Metric, rows: Rows) -> ExactAlgorithm:
        if needs_distance_matrix(metric, rows):
            raise ValueError(
                "An index cannot serve this metric on this input. Use NearestNeighbors."
            )
        return "auto"

    def __len__(self) -> int:
        return self._store.live_ids.live_count

    def __repr__(self) -> str:
        shape = f"{len(self):,} x {self.n_features:,}"
        return f"<{type(self).__name__}: {shape}, metric={self.metric.name!r}>"

    @property
    def metric(self) -> Metric:
        """The metric, with any parameters that were estimated from the first rows."""
        return self._store.factory.metric

    @property
    def leaf_size(self) -> int:
        """The maximum number of rows in a tree's leaf."""
        return self._store.factory.config.leaf_size

    @property
    def n_features(self) -> int:
        """The number of features in each row."""
        return self._store.feature_count

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are stored as a sparse matrix."""
        return self._store.is_sparse

    @property
    def id_count(self) -> int:
        """The number of ids assigned so far, which is the length of `mask` and `groups`."""
        return self._store.live_ids.id_count

    @property
    def live_ids(self) -> LiveIds:
        return self._store.live_ids

    @property
    def ids(self) -> Ints:
        """The ids of the stored rows, ascending, with shape (n_rows,)."""
        return self._store.live_ids.to_array()

    @property
    def data(self) -> Rows:
        """A read-only float64 copy of the rows in the order of `ids`, kept until an update."""
        store = self._store
        store.check_file_unchanged()
        if store.disk_segment is None:
            return store.float64_rows
        return store.get_rows(store.live_ids.to_array()).astype(np.float64, copy=False)

    def rows_of(self, ids: ArrayLike) -> Rows:
        """Return a copy of some stored rows.

        Parameters
        ----------
        ids : array-like of int of shape (n_ids,)
            For dense rows, any shape, such as that of the ids from `query`.

        Returns
        -------
        rows : ndarray or sparse array of shape (n_ids, n_features)
            In a dtype that holds the given values exactly.

        Raises
        ------
        KeyError
            If no stored row has one of the ids.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.BruteForce([[0.0, 1.0], [2.0, 3.0]]).rows_of([1])
        array([[2., 3.]])
        """
        store = self._store
        store.check_file_unchanged()
        if type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype == np.int64:
            store.live_ids.check(ids)
            return store.get_rows(ids)
        flat_ids = as_ids(ids)
        store.live_ids.check(flat_ids)
        rows = store.get_rows(flat_ids)
        if store.is_sparse or isinstance(ids, AbstractSet):
            return rows
        return rows.reshape(*np.shape(ids), store.feature_count)

    # --- Updates ---

    def snapshot(self) -> Self:
        """Return an independent index with the same rows, in constant time.

        Returns
        -------
        index : Index
            Of the same class. It shares this index's memory, but not its later updates.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.BruteForce([[0.0], [1.0]])
        >>> snapshot = index.snapshot()
        >>> index.remove([0])
        >>> len(index), len(snapshot)
        (1, 2)
        """
        snapshot = object.__new__(type(self))
        snapshot.__dict__ = self.__dict__.copy()
        return snapshot

    def add(self, X: MatrixLike) -> Ints:
        """Store more rows, atomically. The metric's estimated parameters do not change.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_new_rows, n_features)

        Returns
        -------
        ids : ndarray of shape (n_new_rows,)
            Consecutive ids, starting at `id_count`.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.BruteForce([[0.0], [1.0]]).add([[5.0], [6.0]])
        array([2, 3])
        """
        rows = self._check_feature_count(as_rows(convert_time_unit(X, self.time_dtype)))
        rows = copy_and_narrow(rows, self.metric.allows_nan, self.n_jobs)
        rows = match_sparsity(self._store, rows)
        with get_writer_lock(self):
            store = self._store
            store.check_file_unchanged()
            self._store = store.add(rows, self.n_jobs)
        first_id = store.live_ids.id_count
        return np.arange(first_id, first_id + rows.shape[0])

    def remove(self, ids: ArrayLike) -> None:
        """Remove rows, atomically. Other rows keep their ids, and removed ids are not reused.

        Parameters
        ----------
        ids : int or array-like of int

        Raises
        ------
        KeyError
            If no stored row has one of the ids.
        ValueError
            If no row would remain.

        Examples
        --------
        >>> import nearkin as nk
        >>> index = nk.BruteForce([[0.0], [1.0], [2.0]])
        >>> index.remove([1])
        >>> index.ids
        array([0, 2])
        """
        with get_writer_lock(self):
            distinct_ids = self.check_removable(ids)
            self._store.check_file_unchanged()
            self._store = self._store.remove(distinct_ids, self.n_jobs)

    def _get_latest_store(self) -> SegmentStore:
        """Return `_store`, after applying finished background merges unless a writer is active."""
        store = self._store
        if store.merges and store.has_finished_merges():
            lock = get_writer_lock(self)
            try:
                if lock.acquire(blocking=False) and self._store is store:
                    self._store = store = store.advance_merges()
            finally:
                try:  # noqa: SIM105  (`suppress` runs Python code, which Ctrl-C can interrupt)
                    lock.release()
                except RuntimeError:  # not acquired
                    pass
        return store

    def finish_merges(self) -> None:
        """Wait for the background merges, and apply them."""
        with get_writer_lock(self):
            self._store = self._store.finish_merges()

    def prepare_search(self, k: int) -> None:
        """Build now, and with every later merge, what single queries for `k` neighbors need."""
        for segment in self._store.segments:
            segment.last_k = k
            segment.prepare_search(self.n_jobs)

    def check_removable(self, ids: ArrayLike) -> Ints:
        """Return the distinct `ids`, ascending, or raise the error that `remove` would."""
        live_ids = self._store.live_ids
        distinct_ids = as_ids(ids)
        if len(distinct_ids) > 1:
            distinct_ids = np.unique(distinct_ids)
        live_ids.check(distinct_ids)
        if len(distinct_ids) == len(live_ids):
            raise ValueError("An index must keep at least one row.")
        return distinct_ids

    # --- Searches ---

    @overload
    def query(
        self,
        X: MatrixLike | None,
        k: int = ...,
        return_distance: Literal[True] = ...,
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
        **filters: Unpack[IndexFilters],
    ) -> tuple[Floats, Ints]: ...

    @overload
    def query(
        self,
        X: MatrixLike | None,
        k: int = ...,
        *,
        return_distance: Literal[False],
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
        **filters: Unpack[IndexFilters],
    ) -> Ints: ...

    @overload
    def query(
        self,
        X: MatrixLike | None,
        k: int = ...,
        return_distance: bool = ...,
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
        **filters: Unpack[IndexFilters],
    ) -> tuple[Floats, Ints] | Ints: ...

    def query(
        self,
        X: MatrixLike | None,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
        **filters: Unpack[IndexFilters],
    ) -> tuple[Floats, Ints] | Ints:
        """Find the k nearest rows to each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_features,), or None
            The queries. With None, each stored row is a query and excludes itself.
        k : int, default=1
        return_distance : bool, default=True
        dualtree, breadth_first, sort_results : bool
            Accepted as in scikit-learn. They have no effect: results are always sorted.
        **filters
            `mask`, `groups`, `query_groups` and `only_groups`; see `search`.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), or (k,) for a one-dimensional X
            Only if `return_distance` is true.
        ids : ndarray of the same shape

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0.0], [1.0], [5.0]]).query([[4.0]], k=2)
        (array([[1., 3.]]), array([[2, 1]]))
        """
        result = None if filters else self.search_small_batch(X, k, self.n_jobs)
        if result is None:
            if (matrix := expand_single_query(X)) is not None:
                distances, ids = self.query(matrix, k, **filters)
                result = distances[0], ids[0]
            else:
                result = self._find_k_nearest(X, check_positive_int("k", k), filters)
        return result if return_distance else result[1]

    def query_radius(
        self,
        X: MatrixLike | None,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
        **filters: Unpack[IndexFilters],
    ) -> Array | tuple[Array, Array]:
        """Find the rows at distance `r` or less from each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_features,), or None
            As for `query`. For a one-dimensional X, the result is that query's alone.
        r : float or array-like of shape (n_queries,)
        return_distance : bool, default=False
        count_only : bool, default=False
        sort_results : bool, default=False
            Accepted as in scikit-learn. Results are always sorted.
        **filters
            `mask`, `groups`, `query_groups` and `only_groups`; see `search`.

        Returns
        -------
        ids : object array of shape (n_queries,)
            An array of ids for each query, nearest first. With `count_only`, the counts instead.
        distances : object array of shape (n_queries,)
            Only if `return_distance` is true.

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KDTree([[0.0], [1.0], [5.0]]).query_radius([[0.0], [4.0]], r=1, count_only=True)
        array([2, 1])
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true.")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        matrix = expand_single_query(X)
        params = SearchParams(radii=np.asarray(r))
        search = self.create_search(X if matrix is None else matrix, params, filters, self.n_jobs)
        selection: Any = slice(None) if matrix is None else 0
        if count_only:
            return self._count_neighbors(search)[selection]
        neighbors = search.find_neighbors()
        ids = neighbors.split(neighbors.ids)[selection]
        return (ids, neighbors.split(neighbors.distances)[selection]) if return_distance else ids

    def search(
        self,
        X: MatrixLike | None,
        k: int | None = None,
        radius: ArrayLike | None = None,
        keep_ties: bool = False,
        **filters: Unpack[IndexFilters],
    ) -> Neighbors:
        """Find the k nearest rows, or all rows within `radius`, as one ragged result.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_features,), or None
            As for `query`.
        k : int, optional
            A query gets fewer than k neighbors if fewer rows pass its filters.
        radius : float or array-like of shape (n_queries,), optional
            Exactly one of `k` and `radius` must be given.
        keep_ties : bool, default=False
            Whether to include every row at the k-th distance.
        mask : array-like of bool of shape (id_count,), optional
            Only rows marked True are searched.
        groups : array-like of shape (id_count,), optional
            A label for each stored row. No query finds a row of its own group.
        query_groups : array-like of shape (n_queries,), optional
            A label for each query. Required with `groups`, unless X is None.
        only_groups : array-like of shape (n_queries,), or one label, optional
            In place of `query_groups`: each query finds only rows with its label in `groups`.

        Returns
        -------
        neighbors : Neighbors

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.BruteForce([[0.0], [2.0], [5.0]]).search([[1.0]], k=1, keep_ties=True).ids
        array([0, 1])
        """
        is_unfiltered_top_k = radius is None and not (keep_ties or filters)
        if (
            is_unfiltered_top_k
            and (result := self.search_small_batch(X, k, self.n_jobs)) is not None
        ):
            return Neighbors.from_table(*result)
        has_one_limit = (k is None) != (radius is None)
        check_parameter(has_one_limit, "k", k, "given if and only if radius is not")
        if k is None:
            params = SearchParams(radii=np.asarray(radius))
        else:
            params = SearchParams(check_positive_int("k", k))
        matrix = expand_single_query(X)
        search = self.create_search(X if matrix is None else matrix, params, filters, self.n_jobs)
        search.keep_ties = keep_ties and k is not None
        return search.find_neighbors()

    def _find_k_nearest(
        self, X: MatrixLike | None, k: int, filters: Filters
    ) -> tuple[Floats, Ints]:
        store = self._get_latest_store()
        row_count = store.live_ids.live_count
        if X is None and k >= row_count:
            raise ValueError(f"k = {k} is more than the {row_count - 1} other stored rows.")
        if k > row_count:
            raise ValueError(f"k = {k} is more than the {row_count} stored rows.")
        query_ids = store.live_ids.to_array() if X is None else None
        search = self._create_search(store, X, SearchParams(k), filters, self.n_jobs, query_ids)
        return search.find_neighbors().table(k)

    def _count_neighbors(self, search: BatchedSearch) -> Ints:
        if not isinstance(self.metric, CallableMetric):
            return search.count_neighbors()
        # A compiled function's failure shows only in its distances, which counting discards.
        counts: list[Ints] = []
        search.for_each_batch(lambda _, neighbors: counts.append(neighbors.counts))
        return np.concatenate(counts)

    def search_small_batch(
        self, X: object, k: object, n_jobs: int | None
    ) -> tuple[Floats, Ints] | None:
        """Return distances and ids for a few unfiltered queries, or None if X or k is not eligible.

        For such a search, `create_search` would take longer than the kernels.
        """
        store = self._store
        if not (type(X) is np.ndarray and type(k) is int and 0 < k <= store.live_ids.live_count):
            return None
        if X.shape[1:] != (store.feature_count,) or X.dtype not in NATIVE_DTYPES:
            return None
        store.check_file_unchanged()
        segment = store.single_segment
        if segment is not None:
            return self._search_single_segment(segment, X, k, n_jobs)
        if len(X) != 1 or store.disk_segment is not None or store.factory.metric.holds_gil:
            return None
        store = self._get_latest_store()
        return store.search_one(self.convert_queries(X), k, n_jobs)

    def _search_single_segment(
        self, segment: Segment, rows: Array, k: int, n_jobs: int | None
    ) -> tuple[Floats, Ints] | None:
        query_count, feature_count = rows.shape
        is_small = 0 < query_count * (k + feature_count) <= _MAX_SMALL_BATCH_VALUES
        if not is_small or self._store.factory.metric.holds_gil:
            return None
        neighbors = segment.search(self.convert_queries(rows), SearchParams(k), query_count, n_jobs)
        return neighbors.table(k) if len(neighbors.ids) == query_count * k else None

    def create_search(
        self,
        X: MatrixLike | None,
        params: SearchParams,
        filters: Filters,
        n_jobs: int | None,
        include_self: bool = False,
        *,
        query_ids: Ints | None = None,
    ) -> BatchedSearch:
        """Prepare a search of the rows that are stored now. `params.k` is capped at their number.

        Query i is the stored row `query_ids[i]`, if that is given. It then excludes its group if
        `filters` has `groups`, and otherwise its own row unless `include_self` is true. With X=None
        the queries are read from the store, and `query_ids` defaults to all live ids.
        """
        store = self._get_latest_store()
        if X is None:
            if query_ids is None:
                query_ids = store.live_ids.to_array()
            else:
                store.live_ids.check(query_ids)
        return self._create_search(store, X, params, filters, n_jobs, query_ids, include_self)

    def _create_search(
        self,
        store: SegmentStore,
        X: MatrixLike | None,
        params: SearchParams,
        filters: Filters,
        n_jobs: int | None,
        query_ids: Ints | None,
        include_self: bool = False,
    ) -> BatchedSearch:
        rows: Rows | None = None
        if X is not None:
            if self.time_dtype is not None:
                X = convert_time_unit(X, self.time_dtype)
            rows = self._check_feature_count(as_row_source(X))
        return self._SEARCH_BUILDER.create_search(
            store, rows, params, filters, n_jobs, query_ids, include_self
        )

    # --- Query conversion ---

    def convert_queries(self, rows: Rows, first_row: int = 0) -> Queries:
        """Validate and transform queries. Errors number the rows from `first_row`."""
        return self._SEARCH_BUILDER.convert_queries(self._store, rows, first_row)

    def get_transformed_rows(self, ids: Ints) -> Rows:
        """Return a copy of the rows `ids`, which must be live, as the metric reads them."""
        store = self._store
        store.check_file_unchanged()
        return store.get_transformed_rows(ids)

    def compute_self_distances(self, ids: Ints) -> Floats:
        """Return each stored row's distance to itself, or NaN where that is undefined."""
        distances = np.empty(len(ids))
        if len(ids):
            for block in split_range(len(ids), _PAIRWISE_BLOCK_SIZE):
                distances[block] = np.diagonal(self._compute_pairwise_distances(ids[block]))
        return distances

    def _compute_pairwise_distances(self, ids: Ints) -> Floats:
        metric = self.metric
        rows = self.get_transformed_rows(ids)
        computer = DistanceComputer(metric, rows, metric.compute_row_scales(rows))
        queries = Queries.from_rows(metric, rows)
        distances = np.array([computer.compute_distances(record) for record in queries.records])
        metric.raise_pending_error(distances)
        return distances

    def _check_feature_count(self, rows: Rows) -> Rows:
        feature_count = self._store.feature_count
        if rows.shape[1] != feature_count:
            raise ValueError(
                f"X has {rows.shape[1]} features, but the index holds rows of {feature_count}."
            )
        return rows

    # --- Serialization ---

    def get_state(self) -> StateDict:
        return self._get_state(self._store)

    def _get_state(self, store: SegmentStore) -> StateDict:
        state = {
            "metric": serialize_metric(store.factory.metric),
            "leaf_size": store.factory.config.leaf_size,
            "n_jobs": self.n_jobs,
            **serialize_store(store, self.n_jobs),
        }
        if self.time_dtype is not None:
            state["time_dtype"] = self.time_dtype.name
        return state

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        index = object.__new__(cls)
        index._restore_state(state)
        return index

    def _restore_state(self, state: StateDict) -> None:
        check_n_jobs(state["n_jobs"])
        self.n_jobs = state["n_jobs"]
        self.time_dtype = parse_time_dtype(state["time_dtype"]) if "time_dtype" in state else None
        rows = state["segments"][0]["rows"]
        metric = resolve_metric(deserialize_metric(state["metric"], rows.shape[1]), {}, rows)
        leaf_size = check_positive_int("leaf_size", state["leaf_size"])
        factory = self._create_factory(metric, leaf_size, rows)
        self._store = deserialize_store(state, factory, self._SUPPORTS_DISK_ROWS, self.n_jobs)


def needs_distance_matrix(metric: Metric, rows: Rows) -> bool:
    """Return whether kernels cannot compute the distances, so only `PrecomputedIndex` serves."""
    is_sparse_callable = isinstance(metric, CallableMetric) and sparse.issparse(rows)
    return isinstance(metric, Precomputed) or is_sparse_callable
