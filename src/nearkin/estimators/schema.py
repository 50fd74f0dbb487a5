"""The columns that an estimator was fitted on, and the validation of queries against them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from nearkin.indexes.disk import DiskRows, as_row_source
from nearkin.utils.arrays import Array, MatrixLike, Rows
from nearkin.utils.state import StateDict, check_state, get_checked_array
from nearkin.utils.time_units import TimeDType, convert_time_unit
from nearkin.utils.validation import MAX_FEATURES, as_rows, is_pandas_frame


def _get_header(X: MatrixLike) -> Any:
    """Return an object from which scikit-learn reads the columns of `X`."""
    if not isinstance(X, DiskRows):
        return X
    if X.column_names is None:
        return np.empty((0, X.shape[1]))
    import polars as pl  # slow to import, and seldom needed here

    return pl.DataFrame(schema=X.column_names)


def _get_feature_names(X: MatrixLike) -> Array | None:
    """Return the column names of `X` by scikit-learn's rules, or None if it has none."""
    if not (hasattr(X, "columns") or isinstance(X, DiskRows)):
        return None
    if is_pandas_frame(X):  # the usual case, for which scikit-learn is much slower
        names = X.columns.tolist()
        if names and all(type(name) is str for name in names) and len(set(names)) == len(names):
            return np.array(names, object)
    recorder = BaseEstimator()
    validate_data(recorder, _get_header(X), skip_check_array=True)
    return getattr(recorder, "feature_names_in_", None)


class FeatureSchema(NamedTuple):
    """The values of `n_features_in_` and `feature_names_in_`."""

    feature_count: int
    feature_names: Array | None = None

    @classmethod
    def from_input(cls, X: MatrixLike, feature_count: int) -> FeatureSchema:
        return cls(feature_count, _get_feature_names(X))

    def check_columns(self, estimator: BaseEstimator, X: MatrixLike) -> None:
        """Raise or warn, as scikit-learn does for `estimator`, if `X` has other columns."""
        names = _get_feature_names(X)
        if names is None or self.feature_names is None:
            if names is not self.feature_names or _get_header(X).shape[1] != self.feature_count:
                validate_data(estimator, _get_header(X), reset=False, skip_check_array=True)
        elif not np.array_equal(names, self.feature_names):
            validate_data(estimator, _get_header(X), reset=False, skip_check_array=True)
            # Reached only if another thread has just refitted `estimator` on these columns.
            raise ValueError("The feature names should match those that were passed during fit.")

    def validate_rows(
        self, estimator: BaseEstimator, X: MatrixLike, time_dtype: TimeDType | None
    ) -> Rows:
        """Return `X` as rows, with any dates in the unit of `time_dtype`, after checking it."""
        if hasattr(X, "columns"):  # names first, since they explain a wrong column count best
            self.check_columns(estimator, X)
            return as_rows(convert_time_unit(X, time_dtype))
        rows = as_row_source(X if time_dtype is None else convert_time_unit(X, time_dtype))
        is_unnamed_array = type(rows) is np.ndarray and self.feature_names is None
        if not (is_unnamed_array and rows.shape[1] == self.feature_count):
            self.check_columns(estimator, rows)
        return rows

    def get_state(self) -> StateDict:
        return {"n_features": self.feature_count, "feature_names": self.feature_names}

    @classmethod
    def from_state(cls, state: StateDict) -> FeatureSchema:
        feature_count = state["n_features"]
        is_valid = type(feature_count) is int and 0 < feature_count <= MAX_FEATURES
        check_state(is_valid, "n_features is out of range")
        if state["feature_names"] is None:
            return cls(feature_count)
        names = get_checked_array(state, "feature_names", object, (feature_count,))
        return cls(feature_count, names)
