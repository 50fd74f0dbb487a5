"""Mixins for the two kinds of search: the k nearest rows, and all rows within a radius."""

from numbers import Real
from typing import Any, Literal, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config

from nearkin.estimators.base import FittedState, NeighborsBase
from nearkin.estimators.index_selection import APPROXIMATE_INDEXES
from nearkin.estimators.parameters import GRAPH_MODES, GraphMode, validate_neighbor_count
from nearkin.indexes import Index
from nearkin.indexes.execution.batched_search import BatchSource
from nearkin.indexes.filters import Filters
from nearkin.indexes.params import SearchParams
from nearkin.neighbors import Neighbors
from nearkin.prediction.weights import VoteParams
from nearkin.utils.arrays import Array, Floats, Ints, MatrixLike, Rows, compute_offsets
from nearkin.utils.validation import check_choice, check_parameter, check_positive_int

type SparseGraph = sparse.csr_matrix | sparse.csr_array


def _starts_with_self_edges(neighbors: Neighbors, ids: Ints) -> bool:
    is_nonempty = bool(neighbors.counts.all())
    return is_nonempty and np.array_equal(neighbors.ids[neighbors.offsets[:-1]], ids)


def _insert_self_edges(index: Index, neighbors: Neighbors, k: int | None = None) -> Neighbors:
    """Put each training row in its own list, replacing the last entry if that would exceed `k`.

    Duplicates with lower ids can displace a row, and not every metric puts a row near itself.
    """
    ids = index.ids
    if _starts_with_self_edges(neighbors, ids):
        return neighbors
    is_missing = neighbors.filter(neighbors.ids == neighbors.repeat_per_neighbor(ids)).counts == 0
    self_distances = index.compute_self_distances(ids[is_missing])
    is_defined = ~np.isnan(self_distances)
    is_missing[is_missing] = is_defined
    if k is not None:
        is_displaced = (neighbors.get_ranks() >= k - 1) & neighbors.repeat_per_neighbor(is_missing)
        neighbors = neighbors.filter(~is_displaced)
    self_edges = Neighbors(self_distances[is_defined], ids[is_missing], compute_offsets(is_missing))
    return Neighbors.merge([neighbors, self_edges])


def _move_self_edges_first(index: Index, neighbors: Neighbors) -> None:
    """If there is a query for each training row, put row i ahead of its ties in list i, in place.

    scanpy and UMAP take the first entry of a graph's row for the row itself.
    """
    if len(neighbors) != len(index):
        return
    ids = index.ids
    if _starts_with_self_edges(neighbors, ids):
        return
    self_positions = np.flatnonzero(neighbors.ids == neighbors.repeat_per_neighbor(ids))
    if not len(self_positions):
        return
    query_indices = np.searchsorted(neighbors.offsets, self_positions, side="right") - 1
    self_distances = np.full(len(neighbors), np.nan)
    self_distances[query_indices] = neighbors.distances[self_positions]
    is_tied = neighbors.distances == neighbors.repeat_per_neighbor(self_distances)
    is_shifted = is_tied & (neighbors.ids < neighbors.repeat_per_neighbor(ids))
    shifted_counts = neighbors.filter(is_shifted).counts[query_indices]
    shifted_positions = np.flatnonzero(is_shifted)
    neighbors.ids[shifted_positions + 1] = neighbors.ids[shifted_positions]
    neighbors.ids[self_positions - shifted_counts] = ids[query_indices]


def _build_graph(neighbors: Neighbors, id_count: int, mode: GraphMode) -> SparseGraph:
    """Return `neighbors` as a CSR matrix that takes over its arrays."""
    is_sparray = get_config()["sparse_interface"] == "sparray"
    graph_class = sparse.csr_array if is_sparray else sparse.csr_matrix
    if mode == "connectivity":
        neighbors.distances[:] = 1
    arrays = (neighbors.distances, neighbors.ids, neighbors.offsets)
    return graph_class(arrays, shape=(len(neighbors), id_count))


def check_radius(radius: Any, metric: object) -> None:
    is_real = type(radius) is float or isinstance(radius, Real)  # the first test is much faster
    is_valid = radius is None or (is_real and (float(radius) >= 0 or metric == "inner_product"))
    check_parameter(is_valid, "radius", radius, "a float in the range [0, inf] or None")


class KNeighborsMixin(NeighborsBase[Any]):
    """Adds the search for the k nearest rows."""

    n_neighbors: int

    def _check_parameters(self) -> None:
        if self.n_neighbors is not None:
            check_positive_int("n_neighbors", self.n_neighbors)
        super()._check_parameters()

    @staticmethod
    def _validate_search_k(
        state: FittedState[Any], queries: Rows | None, params: VoteParams, min_search_k: int = 1
    ) -> int:
        """Check `params.k`, and return the number of neighbors to search for."""
        row_count = len(state.index)
        if queries is None:
            validate_neighbor_count(params.k, row_count, row_count, excludes_self=True)
            row_count -= 1
        else:
            validate_neighbor_count(params.k, row_count, queries.shape[0])
        return min(max(int(params.search_k), min_search_k), row_count)

    def _create_voter_search(
        self,
        state: FittedState[Any],
        queries: Rows | None,
        params: VoteParams,
        filters: Filters,
        query_ids: Ints | None = None,
    ) -> BatchSource:
        search_k = self._validate_search_k(state, queries, params)
        return self._create_search(
            state, queries, SearchParams(search_k), filters, query_ids=query_ids
        )

    def _find_nearest(
        self,
        state: FittedState[Any],
        X: MatrixLike | None,
        k: int,
        filters: Filters,
        include_self: bool = False,
    ) -> tuple[Floats, Ints]:
        queries = self._validate_queries(state, X)
        row_count = len(state.index)
        query_count = row_count if queries is None else queries.shape[0]
        k = validate_neighbor_count(k, row_count, query_count, queries is None and not include_self)
        search = self._create_search(state, queries, SearchParams(k), filters, include_self)
        neighbors = search.find_neighbors()
        if include_self:
            neighbors = _insert_self_edges(state.index, neighbors, k)
        return neighbors.table(k)

    def _compute_kneighbors_graph(
        self,
        X: MatrixLike | None,
        k: int,
        mode: GraphMode,
        filters: Filters,
        include_self: bool = False,
    ) -> SparseGraph:
        check_choice("mode", mode, GRAPH_MODES)
        state = self._get_fitted_state()
        neighbors = Neighbors.from_table(*self._find_nearest(state, X, k, filters, include_self))
        if include_self or X is not None:
            _move_self_edges_first(state.index, neighbors)
        return _build_graph(neighbors, state.index.id_count, mode)

    @overload
    def kneighbors(
        self,
        X: MatrixLike | None = None,
        n_neighbors: int | None = None,
        return_distance: Literal[True] = True,
        **filters: Unpack[Filters],
    ) -> tuple[Floats, Ints]: ...
    @overload
    def kneighbors(
        self,
        X: MatrixLike | None = None,
        n_neighbors: int | None = None,
        *,
        return_distance: Literal[False],
        **filters: Unpack[Filters],
    ) -> Ints: ...
    @overload
    def kneighbors(
        self,
        X: MatrixLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        **filters: Unpack[Filters],
    ) -> tuple[Floats, Ints] | Ints: ...
    def kneighbors(
        self,
        X: MatrixLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        **filters: Unpack[Filters],
    ) -> tuple[Floats, Ints] | Ints:
        """Find each query's nearest training rows, ordered by distance and then by id.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            By default each training row is a query, and is not its own neighbor.
        n_neighbors : int, optional
            Overrides the estimator's `n_neighbors`.
        return_distance : bool, default=True
        **filters
            `mask`, a boolean for each id, limits the rows searched. `groups`, a label for each id,
            and `query_groups`, a label for each query, exclude the rows of the query's group.

        Returns
        -------
        distances : float64 array of shape (n_queries, n_neighbors)
            Only if `return_distance` is true.
        indices : int64 array of shape (n_queries, n_neighbors)
            The ids of the neighbors: their positions in the training data.

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]]).kneighbors([[4]])
        (array([[1., 3.]]), array([[2, 1]]))
        """
        state = self._get_fitted_state()
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        result = None
        if not filters and state.schema.feature_names is None and not len(state.get_id_mask()):
            result = state.index.search_small_batch(X, k, self.n_jobs)
        if result is None:
            result = self._find_nearest(state, X, k, filters)
        return result if return_distance else result[1]

    def kneighbors_graph(
        self,
        X: MatrixLike | None = None,
        n_neighbors: int | None = None,
        mode: GraphMode = "connectivity",
        **filters: Unpack[Filters],
    ) -> SparseGraph:
        """Return the result of `kneighbors` as a sparse graph.

        Parameters
        ----------
        X, n_neighbors, **filters
            As for `kneighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)
            Removed rows keep their columns, which are empty.

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]])
        >>> model.kneighbors_graph([[4]]).toarray()
        array([[0., 1., 1.]])
        """
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        return self._compute_kneighbors_graph(X, k, mode, filters)


class RadiusNeighborsMixin(NeighborsBase[Any]):
    """Adds the search for all rows within a radius."""

    radius: float

    def _check_parameters(self) -> None:
        check_radius(self.radius, self.metric)
        if not isinstance(self, KNeighborsMixin):
            check_parameter(
                self.algorithm not in tuple(APPROXIMATE_INDEXES),
                "algorithm",
                self.algorithm,
                "'auto', 'brute', 'kd_tree' or 'ball_tree', as a search within a radius is exact",
            )
        super()._check_parameters()

    def _create_voter_search(
        self,
        state: FittedState[Any],
        queries: Rows | None,
        params: VoteParams,
        filters: Filters,
        query_ids: Ints | None = None,
    ) -> BatchSource:
        search_params = SearchParams(radii=np.asarray(self.radius))
        return self._create_search(state, queries, search_params, filters, query_ids=query_ids)

    def _find_within_radius(
        self,
        state: FittedState[Any],
        X: MatrixLike | None,
        radius: ArrayLike | None,
        filters: Filters,
        include_self: bool = False,
    ) -> Neighbors:
        queries = self._validate_queries(state, X)
        params = SearchParams(radii=np.asarray(self.radius if radius is None else radius))
        search = self._create_search(state, queries, params, filters, include_self)
        neighbors = search.find_neighbors()
        return _insert_self_edges(state.index, neighbors) if include_self else neighbors

    def _compute_radius_graph(
        self,
        X: MatrixLike | None,
        radius: ArrayLike | None,
        mode: GraphMode,
        filters: Filters,
        include_self: bool = False,
    ) -> SparseGraph:
        check_choice("mode", mode, GRAPH_MODES)
        state = self._get_fitted_state()
        neighbors = self._find_within_radius(state, X, radius, filters, include_self)
        if include_self or X is not None:
            _move_self_edges_first(state.index, neighbors)
        return _build_graph(neighbors, state.index.id_count, mode)

    def radius_neighbors(
        self,
        X: MatrixLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        **filters: Unpack[Filters],
    ) -> tuple[Array, Array] | Array:
        """Find the training rows at distance `radius` or less from each query, nearest first.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            By default each training row is a query, and is not its own neighbor.
        radius : float or array-like of shape (n_queries,), optional
            Overrides the estimator's `radius`.
        return_distance : bool, default=True
        sort_results : bool, default=False
            Accepted as in scikit-learn. The results are always sorted.
        **filters
            As for `NearestNeighbors.kneighbors`.

        Returns
        -------
        distances : object array of shape (n_queries,)
            A float64 array for each query. Only if `return_distance` is true.
        indices : object array of shape (n_queries,)
            An int64 array of ids for each query.

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> model = NearestNeighbors(radius=3).fit([[0], [1], [5]])
        >>> model.radius_neighbors([[4]], return_distance=False)[0]
        array([2, 1])
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        neighbors = self._find_within_radius(self._get_fitted_state(), X, radius, filters)
        ids = neighbors.split(neighbors.ids)
        return (neighbors.split(neighbors.distances), ids) if return_distance else ids

    def radius_neighbors_graph(
        self,
        X: MatrixLike | None = None,
        radius: ArrayLike | None = None,
        mode: GraphMode = "connectivity",
        sort_results: bool = False,
        **filters: Unpack[Filters],
    ) -> SparseGraph:
        """Return the result of `radius_neighbors` as a sparse graph.

        Parameters
        ----------
        X, radius, sort_results, **filters
            As for `radius_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)

        Examples
        --------
        >>> from nearkin import NearestNeighbors
        >>> model = NearestNeighbors(radius=3).fit([[0], [1], [5]])
        >>> model.radius_neighbors_graph([[4]], mode="distance").toarray()
        array([[0., 3., 1.]])
        """
        return self._compute_radius_graph(X, radius, mode, filters)
