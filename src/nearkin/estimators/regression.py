"""Regression by a weighted mean, median or linear fit of the neighbors' targets."""

from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from nearkin.estimators.parameters import (
    Algorithm,
    ExactAlgorithm,
    MetricLike,
    TiedRows,
    Weights,
    is_sharing_ties,
    store_parameters,
    validate_bandwidth,
    validate_kernel,
)
from nearkin.estimators.search import KNeighborsMixin, RadiusNeighborsMixin
from nearkin.estimators.supervised import SupervisedBase, create_feature_source, hide_sample_weight
from nearkin.estimators.targets import validate_targets
from nearkin.indexes import Index
from nearkin.indexes.filters import Filters
from nearkin.metrics import Metric
from nearkin.metrics.user_defined import Precomputed
from nearkin.prediction.predict import predict_values, reject_empty_queries
from nearkin.prediction.targets import ValueStore
from nearkin.prediction.weights import AGGREGATES, Aggregate, VoteParams
from nearkin.utils.arrays import Array, Ints, MatrixLike
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import StateDict, set_module
from nearkin.utils.validation import check_choice, check_non_negative, warn_caller

TARGET_DTYPES = [np.float64, np.float32]


def check_aggregate(aggregate: Aggregate, metric: Metric, is_sparse: bool) -> None:
    """Reject a local linear fit on training rows that cannot support one."""
    if aggregate == "linear" and (
        is_sparse or metric.allows_nan or isinstance(metric, Precomputed)
    ):
        raise ValueError("aggregate='linear' needs dense features without missing values.")


class NeighborsRegressor(RegressorMixin, SupervisedBase[ValueStore]):
    """The base of the regressors. A search mixin determines which neighbors vote."""

    aggregate: Aggregate
    ridge: float

    def predict(self, X: MatrixLike | None, **filters: Unpack[Filters]) -> Array:
        """Predict each query's value from the targets of its neighbors.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            None gives the leave-one-out predictions for the training rows.
        **filters
            As for `NearestNeighbors.kneighbors`.

        Returns
        -------
        values : array of shape (n_queries,) or (n_queries, n_outputs)

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(2).fit([[0], [1], [5]], [10, 20, 90]).predict([[0.4]])
        array([15.])
        """
        state = self._get_fitted_state()
        queries = self._validate_queries(state, X)
        params = self._create_vote_params(state.schema.feature_count)
        features = None
        if params.aggregate == "linear":
            check_aggregate(params.aggregate, state.index.metric, state.index.is_sparse)
            features = create_feature_source(state, queries)
        search = self._create_voter_search(state, queries, params, filters)
        return predict_values(search, params, state.targets, self._report_empty_queries, features)

    @hide_sample_weight
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Index a copy of the training rows, and store their targets.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
            Multiplies each row's weight. A row of weight 0 is never a neighbor.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(2).fit([[0], [1]], [0, 4], sample_weight=[3, 1]).predict([[0]])
        array([1.])
        """
        state = self._fit_index(X)
        check_aggregate(self.aggregate, state.index.metric, state.index.is_sparse)
        values = validate_targets(self, y, len(state.index), TARGET_DTYPES)
        self._publish(replace(state, targets=ValueStore.create(values, sample_weight)))
        return self

    def add(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Ints:
        """Add training rows. Concurrent queries see all of them or none.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        ids : int64 array of shape (n_samples,)

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(1).fit([[0], [1]], [10, 20]).add([[5]], [90])
        array([2])
        """
        with get_writer_lock(self):
            state = self._get_fitted_state()
            rows = self._validate_rows(state, X)
            values = validate_targets(self, y, rows.shape[0], TARGET_DTYPES)
            return self._add_rows(state, rows, state.targets.add(values, sample_weight))

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Call `fit` if the estimator is not fitted, and otherwise `add`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(1).partial_fit([[0]], [10]).partial_fit([[1]], [20]).n_samples_fit_
        2
        """
        with get_writer_lock(self):
            if self._state is None:
                return self.fit(X, y, sample_weight)
            self.add(X, y, sample_weight)
        return self

    def _validate_aggregate(self) -> tuple[Aggregate, float]:
        """Return the aggregate, and the ridge penalty that "linear" uses."""
        check_choice("aggregate", self.aggregate, AGGREGATES)
        check_non_negative("ridge", self.ridge)
        return self.aggregate, self.ridge

    def _report_empty_queries(self, query_indices: Ints) -> None:
        """Raise or warn about queries that have no neighbors, whose prediction would be NaN."""
        reject_empty_queries(query_indices)

    def _deserialize_targets(self, saved: StateDict, index: Index) -> ValueStore:
        return ValueStore.from_state(saved, index.ids, index.id_count)


@set_module("nearkin")
class KNeighborsRegressor(KNeighborsMixin, NeighborsRegressor):
    """Predict from the targets of the k nearest training rows.

    Parameters
    ----------
    aggregate : {"mean", "median", "linear"}, default="mean"
        The weighted mean or median of the targets, or a weighted ridge regression on the neighbors
        (local linear regression; Cleveland and Devlin, 1988).
    ridge : float, default=1e-3
        The penalty on the slope of the linear fit, as a fraction of the neighbors' mean variance.
    n_neighbors, weights, algorithm, leaf_size, p, metric, metric_params, n_jobs, bandwidth, \
tied_rows, recall, device
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    index_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, \
n_samples_fit_
        As for `KNeighborsClassifier`.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=3, aggregate="median")
    >>> model.fit([[0], [1], [2], [9]], [10, 20, 500, 90]).predict([[1]])
    array([20.])
    """

    tied_rows: TiedRows

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricLike = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        tied_rows: TiedRows = "lowest",
        aggregate: Aggregate = "mean",
        ridge: float = 1e-3,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())

    def _create_vote_params(self, feature_count: int) -> VoteParams:
        aggregate, ridge = self._validate_aggregate()
        return VoteParams(
            self.n_neighbors,
            validate_kernel(self.weights, self.metric),
            validate_bandwidth(self.bandwidth),
            is_sharing_ties(self.tied_rows),
            feature_count,
            aggregate=aggregate,
            ridge=ridge,
        )


@set_module("nearkin")
class RadiusNeighborsRegressor(RadiusNeighborsMixin, NeighborsRegressor):
    """Predict from the targets of the training rows at distance `radius` or less.

    A query without neighbors gets NaN, with a warning.

    Parameters
    ----------
    radius : float, default=1.0
        Also the kernel's bandwidth, unless `bandwidth` is given.
    weights, algorithm, leaf_size, p, metric, metric_params, n_jobs, bandwidth, aggregate, ridge
        As for `KNeighborsRegressor`, without the rank kernels and the approximate algorithms. The
        attributes are also the same.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(radius=1).fit([[0], [1], [5]], [10, 20, 90]).predict([[0.5]])
    array([15.])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: ExactAlgorithm = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricLike = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        bandwidth: float | None = None,
        aggregate: Aggregate = "mean",
        ridge: float = 1e-3,
    ) -> None:
        store_parameters(self, locals())

    def _create_vote_params(self, feature_count: int) -> VoteParams:
        kernel, bandwidth = self._validate_radius_kernel(self.radius)
        aggregate, ridge = self._validate_aggregate()
        return VoteParams(0, kernel, bandwidth, aggregate=aggregate, ridge=ridge)

    def _report_empty_queries(self, query_indices: Ints) -> None:
        warn_caller(
            "One or more samples have no neighbors within specified radius; predicting NaN."
        )
