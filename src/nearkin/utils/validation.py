"""Validation of parameters and of input arrays."""

import math
import os
import sys
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from nearkin.exceptions import ParameterError
from nearkin.utils.arrays import BFLOAT16, Array, Ints, MatrixLike, Rows
from nearkin.utils.dlpack import copy_to_host, is_dlpack_array
from nearkin.utils.parallel import split_range

MAX_ROWS = MAX_FEATURES = 2**31 - 2
_MAX_EXACT_INTEGER = 2**53
_INFINITY_BITS = {np.dtype(np.float16): 0x7C00, BFLOAT16: 0x7F80}
_PLAIN_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int32, np.int64)))
_MAX_PYTHON_CHECKED_VALUES = 32  # for which calls of NumPy take longer than a sum in Python
_CHUNK_VALUES = 2**17  # stays in cache between the copy and the check
_PACKAGE_PREFIXES = (str(Path(__file__).parents[1]) + os.sep,)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost caller outside nearkin."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_PACKAGE_PREFIXES)


def check_parameter(is_valid: object, name: str, value: object, expected: str) -> None:
    """Raise `ParameterError` unless `is_valid`. `expected` completes "`name` must be ..."."""
    if not is_valid:
        raise ParameterError(f"The {name!r} parameter must be {expected}. Got {value!r} instead.")


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_positive_int(name: str, value: Any) -> int:
    check_parameter(is_integer(value) and value >= 1, name, value, "an int in the range [1, inf)")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        check_parameter(False, name, value, "one of " + ", ".join(map(repr, sorted(choices))))
    return str(value)


def check_non_negative(name: str, value: Any) -> None:
    is_real = type(value) is float or isinstance(value, Real)  # the first test is much faster
    check_parameter(is_real and value >= 0, name, value, "a non-negative number")


def check_seed(seed: object) -> None:
    if seed is not None:
        check_parameter(is_integer(seed), "random_state", seed, "an int or None")


def check_n_jobs(n_jobs: object) -> None:
    is_valid = n_jobs is None or (is_integer(n_jobs) and n_jobs != 0)
    check_parameter(is_valid, "n_jobs", n_jobs, "a non-zero int or None")


def as_ids(ids: Any) -> Ints:
    """Return one row id, or any collection of them, as a vector."""
    vector = np.ravel(list(ids) if isinstance(ids, set | frozenset) else ids)
    check_parameter(vector.dtype.kind in "iu" or not len(vector), "ids", ids, "integers")
    return vector.astype(np.int64)


def has_numeric_dtype(array: Array) -> bool:
    return array.dtype.kind in "fiub" or array.dtype == BFLOAT16


def as_rows(X: MatrixLike) -> Rows:
    """Return X as a 2-D numeric array or a canonical CSR array, without a copy if possible."""
    if not (type(X) is np.ndarray and X.ndim == 2 and has_numeric_dtype(X) and X.size):
        X = _convert_to_rows(X)
    if X.shape[0] > MAX_ROWS or X.shape[1] > MAX_FEATURES:
        raise ValueError(f"X has shape {X.shape}; the limit is {MAX_ROWS:,} rows or columns.")
    return X


def is_pandas_frame(X: object) -> bool:
    pandas = sys.modules.get("pandas")  # no frame can exist until it is imported
    return pandas is not None and type(X) is pandas.DataFrame


def _needs_no_array_check(X: MatrixLike) -> bool:
    """Return whether `check_array`, which takes longer than a small search, would only convert."""
    if is_pandas_frame(X):
        dtypes = set(X.dtypes.tolist())
    elif type(X) in (sparse.csr_array, sparse.csr_matrix) and X.ndim == 2:
        dtypes = {X.dtype}
    else:
        return False
    return all(X.shape) and dtypes <= _PLAIN_DTYPES


def _convert_to_rows(X: MatrixLike) -> Rows:
    # Imported late, since that takes longer than most predictions from a model file.
    from sklearn.utils import check_array

    if is_dlpack_array(X):
        X = copy_to_host(X)
    if np.ma.is_masked(X):
        X = X.astype(np.float64).filled(np.nan)
    if isinstance(X, list | tuple) and X and getattr(X[0], "dtype", None) == BFLOAT16:
        X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.dtype == BFLOAT16:  # which scikit-learn rejects
        return _convert_to_rows(X.view(np.uint16)).view(BFLOAT16)
    if _needs_no_array_check(X):
        rows = X if sparse.issparse(X) else X.to_numpy()
    else:
        rows = check_array(X, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    if sparse.issparse(rows):
        rows = sparse.csr_array(rows)
        rows.check_format(full_check=True)  # kernels do not check the indices
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        return rows
    if rows.dtype.kind in "mM":
        return _convert_to_ticks(rows)
    if rows.dtype.kind == "O":
        rows = rows.astype(np.float64)
    # Not `getattr(X, "dtype", None) == ...`, since NumPy reads None as float64.
    if rows.dtype.kind == "f" and not (hasattr(X, "dtype") and X.dtype == rows.dtype):
        _check_lossless_conversion(X, rows)
    return np.asarray(rows)


def _convert_to_ticks(times: Array) -> Array:
    """Return datetimes or timedeltas as counts of their unit, with NaN for NaT."""
    is_missing = np.isnat(times)
    ticks = np.where(is_missing, 0, times.astype(np.int64))
    if not is_missing.any():
        return ticks
    check_values(ticks, allow_nan=False)
    return np.where(is_missing, np.nan, ticks)


def _check_lossless_conversion(X: MatrixLike, rows: Array) -> None:
    """Reject a list or a mixed-type frame whose integers were rounded by conversion to float64."""
    max_magnitudes = np.fmax(np.fmax.reduce(rows, axis=0), -np.fmin.reduce(rows, axis=0))
    large_columns = np.flatnonzero(max_magnitudes.astype(np.float64) >= _MAX_EXACT_INTEGER).tolist()
    if not large_columns:
        return
    import narwhals.stable.v2 as nw

    frame = nw.from_native(X, eager_only=True, pass_through=True)
    table = frame if isinstance(frame, nw.DataFrame) else np.asarray(X, object)
    for column in large_columns:
        for row, value in enumerate(table[:, column]):
            if isinstance(value, Integral) and float(value) != int(value):
                raise _create_precision_error(row, column, value)


def _create_precision_error(row: int, column: int, value: object) -> ValueError:
    return ValueError(
        f"Input X holds the integer {value} in row {row}, column {column}, which is beyond the "
        "precision of float64 (2**53). Subtract an offset or use a coarser unit."
    )


def check_values(rows: Rows, allow_nan: bool, first_row: int = 0) -> None:
    """Reject infinity, NaN unless `allow_nan`, and integers that float64 cannot represent.

    Messages number the rows from `first_row`.
    """
    values = rows if isinstance(rows, np.ndarray) else rows.data
    is_tiny = values.size <= _MAX_PYTHON_CHECKED_VALUES and values.dtype.char in "fd"
    if is_tiny and math.isfinite(sum(values.ravel().tolist())):
        return
    if values.itemsize == 2 and values.dtype in _INFINITY_BITS:
        # NumPy's isfinite is not vectorized for these types.
        if (values.view(np.uint16) & 0x7FFF).max(initial=0) < _INFINITY_BITS[values.dtype]:
            return
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float32)
    if values.dtype.kind == "f":
        if values.itemsize > 8:
            with np.errstate(over="ignore"):
                values = values.astype(np.float64)
        is_finite = np.isfinite(values)
        if np.count_nonzero(is_finite) == values.size:
            return
        is_invalid = np.isinf(values) if allow_nan else ~is_finite
    elif (
        values.itemsize == 8
        and values.size
        and max(int(values.max()), -int(values.min())) > _MAX_EXACT_INTEGER
    ):
        with np.errstate(invalid="ignore"):
            is_invalid = values.astype(np.float64).astype(values.dtype) != values
    else:
        return
    if not np.count_nonzero(is_invalid):
        return
    position = np.argwhere(is_invalid)[0]
    value = values[tuple(position)]
    if not isinstance(rows, np.ndarray):
        row = first_row + np.searchsorted(rows.indptr, position[0], side="right") - 1
        column = rows.indices[position[0]]
    else:
        row = first_row + position[0]
        column = position[1]
    if values.dtype.kind != "f":
        raise _create_precision_error(row, column, value)
    if np.isnan(value):
        raise ValueError(
            f"Input X contains NaN in row {row}, column {column}. Impute missing values, or use "
            "metric='nan_euclidean' or 'gower'."
        )
    raise ValueError(f"Input X contains infinity in row {row}, column {column}.")


def split_into_chunks(rows: Array) -> list[slice]:
    """Return slices of `rows` that each fit in cache."""
    return split_range(len(rows), 1 + _CHUNK_VALUES // rows.shape[1])


def check_all_values(rows: Rows, allow_nan: bool, first_row: int = 0) -> None:
    """Run `check_values` in bounded memory."""
    if not isinstance(rows, np.ndarray):
        check_values(rows, allow_nan, first_row)
        return
    for chunk in split_into_chunks(rows):
        check_values(rows[chunk], allow_nan, first_row + chunk.start)
