"""The local outlier factor."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils.metaestimators import available_if

from nearkin.estimators.base import FittedState
from nearkin.estimators.parameters import (
    Algorithm,
    MetricLike,
    store_parameters,
    validate_neighbor_count,
)
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.search import KNeighborsMixin
from nearkin.estimators.stateful import FittedAttribute
from nearkin.estimators.unsupervised import UnsupervisedBase
from nearkin.indexes.params import SearchParams
from nearkin.neighbors import Neighbors
from nearkin.prediction.outlier_factor import (
    LocalDensities,
    compute_outlier_factors,
    find_stored_neighbors,
)
from nearkin.utils.arrays import Array, Ints, MatrixLike
from nearkin.utils.state import StateDict, check_state, get_checked_array, set_module
from nearkin.utils.validation import (
    as_rows,
    check_parameter,
    check_positive_int,
    is_integer,
    warn_caller,
)

_AUTO_OFFSET = -1.5


@dataclass(frozen=True, eq=False, slots=True)
class _OutlierState(FittedState[None]):
    densities: LocalDensities
    negative_factors: Array
    offset: float


def _get_score_dtype(X: MatrixLike) -> type[np.floating]:
    """Return float32 for float32 input, as scikit-learn does, and otherwise float64."""
    if hasattr(X, "columns"):
        X = as_rows(X[:1])
    return np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64


def _require_novelty(novelty: bool, method_name: str) -> Callable[[Any], Any]:
    """Return a decorator that hides a method unless the estimator has this `novelty`."""

    def check_novelty(estimator: Any) -> bool:
        if bool(estimator.novelty) != novelty:
            raise AttributeError(
                f"{method_name} is not available when novelty={not novelty}. Use novelty=True to "
                "score new rows, or novelty=False and fit_predict to label the training rows."
            )
        return True

    return available_if(check_novelty)


@set_module("nearkin")
class LocalOutlierFactor(KNeighborsMixin, OutlierMixin, UnsupervisedBase):
    """Score each row by how much sparser its neighborhood is than those of its neighbors.

    The local outlier factor is about 1 for an inlier and larger for an outlier. See Breunig et
    al., "LOF: Identifying Density-Based Local Outliers" (2000).

    A row with `n_neighbors` or more duplicates has an infinite density by that definition. Here its
    density comes from the nearest rows that differ from it, so nearby rows get moderate scores.

    Parameters
    ----------
    n_neighbors : int, default=20
        Reduced to the number of other training rows if it is larger.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, recall, device
        As for `KNeighborsClassifier`.
    contamination : "auto" or float, default="auto"
        The fraction of the training rows to label as outliers, in (0, 0.5]. With "auto", outliers
        are the rows whose factor exceeds 1.5.
    novelty : bool, default=False
        If true, `predict`, `decision_function` and `score_samples` score new rows. Otherwise
        `fit_predict` labels the training rows.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples_fit,)
        The negated factor of each training row. `add` and `remove` compute all of them again.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        The number of neighbors used.
    index_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_, \
n_samples_fit_
        As for `KNeighborsClassifier`.

    Examples
    --------
    >>> from nearkin import LocalOutlierFactor
    >>> model = LocalOutlierFactor(n_neighbors=2)
    >>> model.fit_predict([[0.0], [1.0], [2.0], [20.0]])
    array([ 1,  1,  1, -1])
    """

    contamination: float | Literal["auto"]
    novelty: bool

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | Literal["auto"] = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        recall: float | None = None,
        device: str = "cpu",
    ) -> None:
        store_parameters(self, locals())

    def _get_fitted_state(self) -> _OutlierState:
        state = super()._get_fitted_state()
        assert isinstance(state, _OutlierState)
        return state

    @FittedAttribute
    def negative_outlier_factor_(self) -> Array:
        """The negated local outlier factor of each training row, in the order of the ids."""
        return self._get_fitted_state().negative_factors

    @FittedAttribute
    def offset_(self) -> float:
        """The score below which a row is an outlier."""
        return self._get_fitted_state().offset

    @FittedAttribute
    def n_neighbors_(self) -> int:
        """The number of neighbors used."""
        return self._get_fitted_state().densities.k

    def _check_parameters(self) -> None:
        check_positive_int("n_neighbors", self.n_neighbors)
        is_fraction = isinstance(self.contamination, Real) and 0 < self.contamination <= 0.5
        check_parameter(
            is_fraction or (isinstance(self.contamination, str) and self.contamination == "auto"),
            "contamination",
            self.contamination,
            "'auto' or a float in the range (0, 0.5]",
        )
        is_boolean = isinstance(self.novelty, bool | np.bool_)
        check_parameter(is_boolean, "novelty", self.novelty, "a boolean")
        check_parameter(
            self.metric != "inner_product", "metric", self.metric, "a distance, for densities"
        )
        super()._check_parameters()

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Index the training rows, and compute their outlier factors.

        Parameters
        ----------
        X : array-like, sparse matrix or DiskRows of shape (n_samples, n_features)
            With `metric="precomputed"`, distances of shape (n_samples, n_samples).
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import LocalOutlierFactor
        >>> LocalOutlierFactor(1).fit([[0.0], [1.0], [4.0]]).negative_outlier_factor_
        array([-1., -1., -3.])
        """
        super()._publish(self._score_training_rows(self._fit_index(X), _get_score_dtype(X)))
        with contextlib.suppress(AttributeError):
            del self.offset_  # a threshold that the user assigned for the previous rows
        return self

    def _publish(self, state: FittedState[None]) -> None:
        self._check_parameters()
        dtype = self._get_fitted_state().negative_factors.dtype.type
        super()._publish(self._score_training_rows(state, dtype))

    def _score_training_rows(
        self, state: FittedState[None], dtype: type[np.floating]
    ) -> _OutlierState:
        row_count = len(state.index)
        k = max(1, min(int(self.n_neighbors), row_count - 1))
        validate_neighbor_count(k, row_count, row_count, excludes_self=True)
        if self.n_neighbors > row_count:
            warn_caller(
                f"n_neighbors ({self.n_neighbors}) is greater than the total number of samples "
                f"({row_count}), so n_neighbors will be set to (n_samples - 1)."
            )
        neighbors = find_stored_neighbors(state.index, k, self.n_jobs)
        densities, factors = compute_outlier_factors(state.index, neighbors, k, self.n_jobs)
        negative_factors = np.negative(factors).astype(dtype, copy=False)
        offset = _AUTO_OFFSET
        if self.contamination != "auto":
            offset = float(np.percentile(negative_factors, 100.0 * self.contamination))
        return _create_outlier_state(state, densities, negative_factors, offset)

    @_require_novelty(False, "fit_predict")
    def fit_predict(self, X: MatrixLike, y: object = None) -> Ints:
        """Fit on X, and label its rows. Only with `novelty=False`.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        labels : int64 array of shape (n_samples,)
            -1 for an outlier and 1 for an inlier.

        Examples
        --------
        >>> from nearkin import LocalOutlierFactor
        >>> LocalOutlierFactor(1).fit_predict([[0.0], [1.0], [4.0]])
        array([ 1,  1, -1])
        """
        return self.fit(X)._predict()

    @_require_novelty(True, "predict")
    def predict(self, X: MatrixLike | None = None) -> Ints:
        """Label new rows. Only with `novelty=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), optional
            By default the training rows, none of which is its own neighbor.

        Returns
        -------
        labels : int64 array of shape (n_queries,)
            -1 for an outlier and 1 for an inlier.

        Examples
        --------
        >>> from nearkin import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0.0], [1.0]]).predict([[0.5], [9.0]])
        array([ 1, -1])
        """
        return self._predict(X)

    def _predict(self, X: MatrixLike | None = None) -> Ints:
        scores = self.negative_outlier_factor_ if X is None else self._score_samples(X)
        return np.where(scores < self.offset_, -1, 1)

    @_require_novelty(True, "decision_function")
    def decision_function(self, X: MatrixLike) -> Array:
        """Return `score_samples(X) - offset_`. Only with `novelty=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        margins : ndarray of shape (n_queries,)
            Negative for an outlier.

        Examples
        --------
        >>> from nearkin import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0.0], [1.0]]).decision_function([[4.0]])
        array([-1.5])
        """
        return self._score_samples(X) - self.offset_

    @_require_novelty(True, "score_samples")
    def score_samples(self, X: MatrixLike) -> Array:
        """Return the negated local outlier factor of new rows. Only with `novelty=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)

        Returns
        -------
        scores : ndarray of shape (n_queries,)
            About -1 for an inlier, and lower for an outlier.

        Examples
        --------
        >>> from nearkin import LocalOutlierFactor
        >>> LocalOutlierFactor(1, novelty=True).fit([[0.0], [1.0]]).score_samples([[4.0]])
        array([-3.])
        """
        return self._score_samples(X)

    def _score_samples(self, X: MatrixLike) -> Array:
        state = self._get_fitted_state()
        _check_densities(state)
        queries = self._validate_rows(state, X)
        search = self._create_search(state, queries, SearchParams(state.densities.k), {})
        dtype = np.result_type(state.negative_factors, _get_score_dtype(X))
        scores = np.empty(search.query_count, dtype)

        def score_batch(query_slice: slice, neighbors: Neighbors) -> None:
            scores[query_slice] = -state.densities.compute_factors(neighbors)

        search.for_each_batch(score_batch, extra_bytes=16 * state.densities.k)
        return scores

    def _serialize_state(self, state: FittedState[None]) -> StateDict:
        assert isinstance(state, _OutlierState)
        _check_densities(state)
        return super()._serialize_state(state) | {
            "k": state.densities.k,
            "k_distances": state.densities.k_distances,
            "densities": state.densities.densities,
            "negative_factors": state.negative_factors,
            "offset": state.offset,
        }

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> _OutlierState:
        state = super()._deserialize_state(saved, schema)
        index = state.index
        check_state(is_integer(saved["k"]) and 0 < saved["k"] < len(index), "k is out of range")
        densities = LocalDensities(
            saved["k"],
            get_checked_array(saved, "k_distances", np.float64, (index.id_count,)),
            get_checked_array(saved, "densities", np.float64, (index.id_count,)),
        )
        dtype = _get_score_dtype(saved["negative_factors"])
        negative_factors = get_checked_array(saved, "negative_factors", dtype, (len(index),))
        return _create_outlier_state(state, densities, negative_factors, float(saved["offset"]))


def _create_outlier_state(
    state: FittedState[None], densities: LocalDensities, negative_factors: Array, offset: float
) -> _OutlierState:
    return _OutlierState(
        state.index,
        state.schema,
        state.effective_metric,
        state.effective_metric_params,
        None,
        densities,
        negative_factors,
        offset,
    )


def _check_densities(state: _OutlierState) -> None:
    index = state.index
    if index.id_count != len(state.densities.densities) or len(index) != len(
        state.negative_factors
    ):
        raise ValueError(
            "index_ was updated without the outlier factors. Fit again, and use the estimator's "
            "add and remove."
        )
