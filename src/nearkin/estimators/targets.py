"""Validation of the `y` that estimators receive, with scikit-learn's errors and warnings."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from nearkin.prediction.labels import Labels
from nearkin.utils.arrays import Array
from nearkin.utils.validation import check_parameter, warn_caller


def check_target_length(y: Array, row_count: int) -> None:
    if len(y) != row_count:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: [{row_count}, {len(y)}]"
        )


def _reject_missing_labels(y: ArrayLike) -> None:
    """Reject pandas' NA, on which scikit-learn's own check fails since it has no truth value."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and (values := np.asarray(y)).dtype.kind == "O":
        missing = np.argwhere(np.atleast_1d(pandas.isna(values)))
        if len(missing):
            raise ValueError(f"Input y contains NaN or a missing label, in row {missing[0, 0]}.")


def validate_targets(
    estimator: object,
    y: ArrayLike | None,
    row_count: int,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
) -> Array:
    """Return `y` as a finite array of `row_count` rows. `dtype` applies unless it is numeric."""
    if y is None:
        raise ValueError(
            f"This {type(estimator).__name__} estimator requires y to be passed, "
            "but the target y is None."
        )
    targets: Any = y
    is_numeric_vector = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iubf"
    if not (is_numeric_vector and (targets.dtype.kind != "f" or np.isfinite(targets).all())):
        _reject_missing_labels(y)
        targets = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
    check_target_length(targets, row_count)
    return targets


def convert_numeric_objects(y: Array) -> Array:
    """Return an object array as a numeric one if it holds only numbers; otherwise `y` itself."""
    if y.dtype.kind == "O" and (converted := np.array(y.tolist())).dtype.kind in "iubf":
        return converted
    return y


def encode_targets(y: Array, is_complete: bool = True) -> list[Labels]:
    """Return the encoded labels of each output.

    Unless `y` is the complete set of labels, having few rows for each class draws no warning.
    """
    if y.ndim == 2 and y.shape[1] == 1:
        warn_caller(
            "A column-vector y was passed when a 1d array was expected. Use y.ravel().",
            DataConversionWarning,
        )
    if (converted := convert_numeric_objects(y)) is not y:
        y = check_array(converted, ensure_2d=False, input_name="y")
    outputs = [Labels.from_array(column) for column in y.reshape(len(y), -1).T]
    # scikit-learn rejects fractional labels, and warns if most labels are distinct.
    if is_complete and y.dtype.kind in "iuUf" and 2 * len(outputs[0].classes) > len(y):
        check_classification_targets(y)
    elif y.dtype.kind == "f" and len(fractional := y[y != np.round(y)]):
        check_classification_targets(fractional[:1])
    return outputs


def encode_single_output(y: Array, consumer_name: str) -> Labels:
    labels, *other_outputs = encode_targets(y)
    if other_outputs:
        raise ValueError(
            f"{consumer_name} takes one label for each row, but y has several columns."
        )
    return labels


def validate_classes(classes: Any, output_count: int) -> list[Array]:
    """Return the `classes` argument of `partial_fit` as sorted classes for each output."""
    lists = classes if output_count > 1 else [classes]
    is_valid = len(lists) == output_count and all(
        np.ndim(labels) == 1 and len(labels) for labels in lists
    )
    check_parameter(
        is_valid, "classes", classes, "a list of labels, or one such list for each output"
    )
    return [encode_targets(np.asarray(labels), is_complete=False)[0].classes for labels in lists]
