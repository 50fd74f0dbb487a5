"""Imputation of missing values from the nearest rows that have them."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import Tags, check_array

from nearkin.estimators.parameters import store_parameters
from nearkin.estimators.schema import FeatureSchema
from nearkin.estimators.stateful import FittedAttribute, StatefulEstimator
from nearkin.indexes import Index
from nearkin.prediction.donors import DonorConsumer, Donors, DonorSearch, select_donors
from nearkin.prediction.weights import WeightFunction, ZeroWeightError
from nearkin.utils.arrays import Array, Bools, Floats, MatrixLike
from nearkin.utils.parallel import get_writer_lock, split_range
from nearkin.utils.state import StateDict, check_state, set_module
from nearkin.utils.validation import (
    check_choice,
    check_n_jobs,
    check_parameter,
    check_positive_int,
)

type ImputerWeights = Literal["uniform", "distance"] | WeightFunction | None

_FLOAT_DTYPES = (np.float64, np.float32, np.float16)
_MAX_BATCH_DISTANCES = 2**20


@dataclass(frozen=True, eq=False, slots=True)
class _ImputerState:
    schema: FeatureSchema
    rows: Array
    """The training rows, with NaN for missing values."""
    index: Index
    is_observed: Bools
    """Of shape (feature_count, row_count)."""
    has_donors: Bools
    has_missing: Bools

    @classmethod
    def from_rows(cls, schema: FeatureSchema, rows: Array, n_jobs: int | None) -> Self:
        index = Index(rows, metric="nan_euclidean", n_jobs=n_jobs)
        is_observed = np.ascontiguousarray(~np.isnan(rows).T)
        return cls(
            schema, rows, index, is_observed, is_observed.any(axis=1), ~is_observed.all(axis=1)
        )


def _compute_weights(distances: Floats, weights: ImputerWeights) -> Floats:
    """Return the weight of each donor, and 0 where `distances` is NaN."""
    is_donor = ~np.isnan(distances)
    if callable(weights) and (given_weights := weights(distances)) is not None:
        result = np.asarray(given_weights, np.float64)
        if result.shape != distances.shape or np.isinf(result[is_donor]).any():
            raise ValueError(
                "The weights function must return a finite weight for each distance, in the same "
                "shape. Check for division by a distance of 0."
            )
        return np.where(is_donor & ~np.isnan(result), result, 0.0)
    if weights != "distance":
        return is_donor.astype(np.float64)
    # Relative to the nearest donor, so that nothing overflows and exact matches take all weight.
    nearest = distances[:, :1]
    result = (distances == nearest).astype(np.float64)
    return np.divide(nearest, distances, out=result, where=distances > nearest)


def _average_donors(state: _ImputerState, donors: Donors, weights: ImputerWeights) -> Floats:
    """Return each receiver's weighted mean of its donors, or without any the column's mean."""
    column_values = state.rows[:, donors.column]
    means = np.empty(len(donors.receivers))
    has_donors = ~np.isnan(donors.distances[:, 0])
    if not has_donors.all():
        means[:] = column_values[state.is_observed[donors.column]].mean(dtype=np.float64)
    if has_donors.any():
        donor_weights = _compute_weights(donors.distances[has_donors], weights)
        total_weights = donor_weights.sum(axis=1)
        if not total_weights.all():
            raise ZeroWeightError
        values = np.where(donor_weights != 0, column_values[donors.ids[has_donors]], 0)
        means[has_donors] = (donor_weights * values).sum(axis=1) / total_weights
    return means


@set_module("nearkin")
class KNNImputer(TransformerMixin, StatefulEstimator[_ImputerState]):
    """Fill each missing value with the mean of the nearest training rows that have that feature.

    Those rows, the donors, are chosen for each missing feature separately, and equally distant ones
    in training order. A row that has no feature in common with any donor gets the feature's mean.
    See Troyanskaya et al., "Missing Value Estimation Methods for DNA Microarrays" (2001).

    Parameters
    ----------
    missing_values : float, default=np.nan
        The value that marks a missing entry. None and `pandas.NA` stand for NaN.
    n_neighbors : int, default=5
        The number of donors. A feature that has fewer uses them all.
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable maps distances of shape (n_receivers, n_neighbors) to weights of that shape.
    metric : "nan_euclidean" or callable, default="nan_euclidean"
        A callable is `metric(x, y, *, missing_values)`, and runs once for each pair of rows.
    copy : bool, default=True
        If false, `transform` fills a writable float array in place.
    add_indicator : bool, default=False
        Whether to append a 0/1 column for each feature that had missing values during `fit`.
    keep_empty_features : bool, default=False
        Whether a feature that had no value during `fit` is returned as 0, or else dropped.
    n_jobs : int, optional
        The number of threads. By default, one for each available core.

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator or None
        Describes the appended columns, if `add_indicator` is true.
    n_features_in_, feature_names_in_
        As for `KNeighborsClassifier`.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 10], [2, np.nan], [3, 30], [9, 90]])[1]
    array([ 2., 20.])
    """

    missing_values: Any
    n_neighbors: int
    weights: ImputerWeights
    metric: Literal["nan_euclidean"] | Callable[..., float]
    copy: bool
    add_indicator: bool
    keep_empty_features: bool
    n_jobs: int | None

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        n_neighbors: int = 5,
        weights: ImputerWeights = "uniform",
        metric: Literal["nan_euclidean"] | Callable[..., float] = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _get_marker(self) -> float:
        """Return the number that marks a missing value."""
        return float(self.missing_values) if isinstance(self.missing_values, Real) else np.nan

    @FittedAttribute
    def indicator_(self) -> MissingIndicator | None:
        """The indicator of the features that had missing values, if `add_indicator` is true."""
        state = self._get_fitted_state()
        if not self.add_indicator:
            return None
        marker = self._get_marker()
        row = np.where(state.has_missing, marker, 1.0 if marker == 0 else 0.0)
        return MissingIndicator(missing_values=marker, error_on_new=False).fit([row])

    def _check_parameters(self) -> None:
        marker = self.missing_values
        is_valid = isinstance(marker, Real | None) or type(marker).__name__ == "NAType"
        check_parameter(is_valid, "missing_values", marker, "a number, NaN, None or pandas.NA")
        check_positive_int("n_neighbors", self.n_neighbors)
        if not (self.weights is None or callable(self.weights)):
            check_choice("weights", self.weights, ("uniform", "distance"))
        if not callable(self.metric):
            check_choice("metric", self.metric, ("nan_euclidean",))
        for name in ("copy", "add_indicator", "keep_empty_features"):
            value = getattr(self, name)
            check_parameter(isinstance(value, bool | np.bool_), name, value, "a boolean")
        check_n_jobs(self.n_jobs)

    def _convert_rows(self, X: MatrixLike, copy: bool) -> tuple[Array, Bools]:
        """Return `X` as a writable float array, and the mask of its missing values."""
        marker = self._get_marker()
        if np.ma.is_masked(X):
            X = np.ma.filled(X.astype(np.float64), marker)
        rows = check_array(
            X,
            dtype=_FLOAT_DTYPES,
            copy=copy,
            force_writeable=True,
            ensure_all_finite="allow-nan" if np.isnan(marker) else True,
            estimator=self,
            input_name="X",
        )
        return rows, np.isnan(rows) if np.isnan(marker) else rows == marker

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Store a copy of the rows that donate values.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNNImputer
        >>> KNNImputer().fit([[1, 10], [3, 30]]).n_features_in_
        2
        """
        self._check_parameters()
        rows, is_missing = self._convert_rows(X, copy=True)
        rows[is_missing] = np.nan
        schema = FeatureSchema.from_input(X, rows.shape[1])
        state = _ImputerState.from_rows(schema, rows, self.n_jobs)
        with get_writer_lock(self):
            self._state = state
        return self

    def transform(self, X: MatrixLike) -> Array:
        """Fill the missing values of X.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)

        Returns
        -------
        filled : ndarray of shape (n_queries, n_output_features)
            See `keep_empty_features` and `add_indicator` for its columns.

        Examples
        --------
        >>> import numpy as np
        >>> from nearkin import KNNImputer
        >>> KNNImputer(n_neighbors=1).fit([[1, 10], [3, 30]]).transform([[np.nan, 28]])
        array([[ 3., 28.]])
        """
        state = self._get_fitted_state()
        self._check_parameters()
        if hasattr(X, "columns"):
            state.schema.check_columns(self, X)
        rows, is_missing = self._convert_rows(X, self.copy)
        if not hasattr(X, "columns"):
            state.schema.check_columns(self, rows)
        self._fill_rows(state, rows, is_missing)
        if self.keep_empty_features:
            rows[:, ~state.has_donors] = 0
        elif not state.has_donors.all():
            rows = rows[:, state.has_donors]
        return np.hstack([rows, is_missing[:, state.has_missing]]) if self.add_indicator else rows

    def _fill_rows(self, state: _ImputerState, rows: Array, is_missing: Bools) -> None:
        is_fillable = is_missing & state.has_donors
        receivers = np.flatnonzero(is_fillable.any(axis=1))
        if not len(receivers):
            return
        queries = rows[receivers]

        def fill_cells(donors: Donors) -> None:
            means = _average_donors(state, donors, self.weights)
            rows[receivers[donors.receivers], donors.column] = means

        if callable(self.metric):
            self._search_by_callable(
                self.metric, state, queries, is_fillable[receivers], fill_cells
            )
            return
        queries[is_missing[receivers]] = np.nan
        search = DonorSearch(state.index, state.is_observed, int(self.n_neighbors), self.n_jobs)
        search.for_each_batch(queries, is_fillable[receivers], fill_cells)

    def _search_by_callable(
        self,
        metric: Callable[..., float],
        state: _ImputerState,
        queries: Array,
        is_missing: Bools,
        consume: DonorConsumer,
    ) -> None:
        """Find donors under a function that may return NaN, which an index does not accept."""
        stored_rows = np.where(state.is_observed.T, state.rows, self._get_marker())
        batch_size = 1 + _MAX_BATCH_DISTANCES // len(stored_rows)
        for batch in split_range(len(queries), batch_size):
            distances = np.empty((batch.stop - batch.start, len(stored_rows)))
            for query, query_distances in zip(queries[batch], distances, strict=True):
                query_distances[:] = [
                    metric(query, row, missing_values=self.missing_values) for row in stored_rows
                ]
            ids = np.argsort(distances, axis=1, stable=True)
            distances = np.take_along_axis(distances, ids, 1)
            for column in np.flatnonzero(is_missing[batch].any(axis=0)).tolist():
                positions = np.flatnonzero(is_missing[batch, column])
                is_donor = state.is_observed[column]
                k = min(self.n_neighbors, int(np.count_nonzero(is_donor)))
                donors = select_donors(distances[positions], ids[positions], is_donor, k)
                consume(Donors(column, batch.start + positions, *donors))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, optional
            By default `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        names : object array of shape (n_output_features,)

        Examples
        --------
        >>> import numpy as np
        >>> from nearkin import KNNImputer
        >>> KNNImputer(add_indicator=True).fit([[1], [np.nan]]).get_feature_names_out()
        array(['x0', 'missingindicator_x0'], dtype=object)
        """
        state = self._get_fitted_state()
        input_names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        names = input_names[state.has_donors | self.keep_empty_features]
        if (indicator := self.indicator_) is None:
            return names
        return np.concatenate([names, indicator.get_feature_names_out(input_names)])

    def _serialize_state(self, state: _ImputerState) -> StateDict:
        return {"rows": state.rows}

    def _deserialize_state(self, saved: StateDict, schema: FeatureSchema) -> _ImputerState:
        rows = saved["rows"]
        is_float = isinstance(rows, np.ndarray) and rows.dtype in _FLOAT_DTYPES
        has_shape = is_float and rows.shape[1:] == (schema.feature_count,) and len(rows) > 0
        check_state(has_shape, "rows does not match the estimator")
        return _ImputerState.from_rows(schema, rows, None)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(np.isnan(self._get_marker()))
        return tags
