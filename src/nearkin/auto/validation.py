"""Validate the targets, groups and times that users pass to `fit` and `add`."""

import warnings

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import column_or_1d

from nearkin.auto.model import TableLike
from nearkin.auto.ordering import renumber_groups
from nearkin.estimators.targets import (
    check_target_length,
    convert_numeric_objects,
    validate_targets,
)
from nearkin.indexes.filters import encode_groups
from nearkin.tables.columns import ColumnSource
from nearkin.tables.formats.frames import is_missing
from nearkin.utils.arrays import Array, Ints
from nearkin.utils.validation import check_parameter


def count_rows(X: TableLike) -> int:
    return X.shape[0] if sparse.issparse(X) else ColumnSource(X).row_count


def drop_missing_targets(
    estimator: BaseEstimator, y: ArrayLike, row_count: int
) -> tuple[Array, Ints]:
    """Return the targets that are not missing, and their row indices."""
    if y is None:
        validate_targets(estimator, y, row_count)  # raises scikit-learn's error
    series = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.null_count():
        y = np.fromiter(series.to_list(), object)  # NumPy would convert integers to floats
    elif isinstance(y, list | tuple) and any(isinstance(label, str) for label in y):
        y = np.array(y, object)  # NumPy would convert NaN to the label "nan"
    targets = column_or_1d(y, warn=True)
    check_target_length(targets, row_count)
    if targets.dtype == object:
        labeled_indices = np.flatnonzero([not is_missing(label) for label in targets.tolist()])
    else:
        labeled_indices = np.flatnonzero(targets == targets)
    if not len(labeled_indices):
        raise ValueError("Input y contains NaN. Every target is missing.")
    if missing_count := row_count - len(labeled_indices):
        message = f"{missing_count} of {row_count} rows have no target and are left out."
        warnings.warn(message, stacklevel=4)
    return targets[labeled_indices], labeled_indices


def validate_class_labels(y: Array) -> Array:
    """Return `y` with a numeric dtype if all labels are numbers, which must be integral."""
    y = convert_numeric_objects(y)
    if y.dtype.kind == "f" and not (is_integral := np.isfinite(y) & (y == np.round(y))).all():
        raise ValueError(
            f"Unknown label type: continuous. A class cannot be {y[~is_integral][0]}; "
            "use AutoKNNRegressor for such targets."
        )
    return y


def compute_group_numbers(groups: ArrayLike, row_count: int, row_indices: Ints) -> Ints:
    """Return a group number for each of `row_indices`. The labels themselves are not kept."""
    numbers = renumber_groups(encode_groups(groups, row_count)[row_indices])
    check_parameter(numbers.max() > 0, "groups", "one group", "at least two groups")
    return numbers


def compute_time_ranks(times: ArrayLike, row_count: int, row_indices: Ints) -> Ints:
    """Return the dense rank in time of each of `row_indices`. The times are not kept."""
    series = nw.from_native(times, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        if isinstance(series.dtype, nw.Datetime) and series.dtype.time_zone:
            series = series.dt.convert_time_zone("UTC")  # local time repeats an hour each year
        source = ColumnSource(series.alias("times").to_frame().to_native())
    else:
        source = ColumnSource(np.reshape(times, (len(np.atleast_1d(times)), -1)))
    if source.row_count != row_count or len(source.names) != 1:
        raise ValueError(f"times needs one entry for each of the {row_count} rows.")
    column = source.infer_columns({"times": 0})["times"]
    check_parameter(column.kind not in ("text", "other"), "times", "text", "numbers or dates")
    values = column.to_numbers()[row_indices]
    if (is_nan := np.isnan(values)).any():
        raise ValueError(f"Row {row_indices[is_nan].min()} has no time. Fill it in, or drop it.")
    distinct_values, ranks = np.unique(values, return_inverse=True)
    check_parameter(len(distinct_values) > 1, "times", "one time", "at least two different times")
    return ranks
