"""Sparse neighbor graphs, as transformers and as functions."""

from typing import Any, Literal

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from nearkin.estimators.parameters import (
    GRAPH_MODES,
    Algorithm,
    ExactAlgorithm,
    GraphMode,
    MetricLike,
    store_parameters,
)
from nearkin.estimators.search import (
    KNeighborsMixin,
    RadiusNeighborsMixin,
    SparseGraph,
    check_radius,
)
from nearkin.estimators.unsupervised import NearestNeighbors, UnsupervisedBase
from nearkin.utils.arrays import MatrixLike
from nearkin.utils.state import set_module
from nearkin.utils.validation import check_choice, check_parameter, check_positive_int


class GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, UnsupervisedBase):
    """The base of the transformers, whose output has a column for each training id."""

    mode: GraphMode

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("mode", self.mode, GRAPH_MODES)

    @property
    def _n_features_out(self) -> int:
        return self.index_.id_count


@set_module("nearkin")
class KNeighborsTransformer(KNeighborsMixin, GraphTransformer):
    """Transform rows into a sparse graph of their nearest training rows.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    n_neighbors : int, default=5
        With `mode="distance"` each row gets `n_neighbors + 1` entries, since a training row is its
        own neighbor.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, recall, device
        As for `NearestNeighbors`. The attributes are also the same.

    Examples
    --------
    >>> from nearkin import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        n_neighbors: int = 5,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())

    def _get_edge_count(self) -> int:
        return self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors

    def transform(self, X: MatrixLike) -> SparseGraph:
        """Compute the graph from the rows of X to their nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]])
        >>> model.transform([[4]]).toarray()
        array([[0., 3., 1.]])
        """
        return self._compute_kneighbors_graph(X, self._get_edge_count(), self.mode, {})

    def fit_transform(self, X: MatrixLike, y: object = None) -> SparseGraph:
        """Fit, and compute the graph of the training rows, in which each has an edge to itself.

        That edge comes first among the edges to the row's duplicates.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        graph : CSR matrix of shape (n_samples, n_samples)

        Examples
        --------
        >>> import nearkin as nk
        >>> nk.KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).nnz
        6
        """
        self.fit(X)
        k = self._get_edge_count()
        return self._compute_kneighbors_graph(None, k, self.mode, {}, include_self=True)


@set_module("nearkin")
class RadiusNeighborsTransformer(RadiusNeighborsMixin, GraphTransformer):
    """Transform rows into a sparse graph of the training rows at distance `radius` or less.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    radius : float, default=1.0
    algorithm, leaf_size, metric, p, metric_params, n_jobs
        As for `NearestNeighbors`, without the approximate algorithms. The attributes are also the
        same.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=3).fit([[0], [1], [5]]).transform([[4]]).toarray()
    array([[0., 3., 1.]])
    """

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        radius: float = 1.0,
        algorithm: ExactAlgorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def transform(self, X: MatrixLike) -> SparseGraph:
        """Compute the graph from the rows of X to the training rows within `radius`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        graph : CSR matrix of shape (n_queries, n_samples_fit)

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.RadiusNeighborsTransformer(radius=3).fit([[0], [1], [5]])
        >>> model.transform([[4]]).toarray()
        array([[0., 3., 1.]])
        """
        return self._compute_radius_graph(X, None, self.mode, {})


def _check_matching_parameters(estimator: object, parameters: dict[str, Any]) -> None:
    for name, value in parameters.items():
        fitted_value = getattr(estimator, name)
        if value is not fitted_value and value != fitted_value:
            raise ValueError(
                f"Got {value} for {name}, while the estimator has {fitted_value} for the same "
                "parameter."
            )


def _resolve_include_self(include_self: bool | Literal["auto"], mode: GraphMode) -> bool:
    is_valid = isinstance(include_self, bool | np.bool_) or include_self == "auto"
    check_parameter(is_valid, "include_self", include_self, "True, False or 'auto'")
    return mode == "connectivity" if include_self == "auto" else bool(include_self)


def kneighbors_graph(
    X: MatrixLike,
    n_neighbors: int,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
    recall: float | None = None,
    device: str = "cpu",
) -> SparseGraph:
    """Compute the graph of each row's k nearest rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
    n_neighbors : int
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the entries are ones or distances.
    include_self : bool or "auto", default=False
        Whether each row counts as one of its own neighbors. "auto" is True for "connectivity" only.
    metric, p, metric_params, n_jobs, recall, device
        As for `NearestNeighbors`.

    Returns
    -------
    graph : CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from nearkin import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [5]], 1).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 1., 0.]])
    """
    k = check_positive_int("n_neighbors", n_neighbors)
    has_self_edges = _resolve_include_self(include_self, mode)
    parameters: dict[str, Any] = {"metric": metric, "p": p, "metric_params": metric_params}
    # The defaults of these two accept a fitted estimator with any value.
    if recall is not None:
        parameters["recall"] = recall
    if device != "cpu":
        parameters["device"] = device
    if isinstance(X, KNeighborsMixin):
        _check_matching_parameters(X, parameters)
        model = X
    else:
        model = NearestNeighbors(n_jobs=n_jobs, **parameters).fit(X)
    return model._compute_kneighbors_graph(None, k, mode, {}, has_self_edges)


def radius_neighbors_graph(
    X: MatrixLike,
    radius: float,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | Literal["auto"] = False,
    n_jobs: int | None = None,
) -> SparseGraph:
    """Compute the graph of the rows at distance `radius` or less from each row.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
    radius : float
    mode, metric, p, metric_params, include_self, n_jobs
        As for `kneighbors_graph`.

    Returns
    -------
    graph : CSR matrix of shape (n_samples, n_samples)

    Examples
    --------
    >>> from nearkin import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [5]], 2).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    check_radius(radius, metric)
    has_self_edges = _resolve_include_self(include_self, mode)
    parameters: dict[str, Any] = {"metric": metric, "p": p, "metric_params": metric_params}
    if isinstance(X, RadiusNeighborsMixin):
        _check_matching_parameters(X, parameters)
        model = X
    else:
        model = NearestNeighbors(n_jobs=n_jobs, **parameters).fit(X)
    return model._compute_radius_graph(None, radius, mode, {}, has_self_edges)
