"""Dates and durations as features. They are stored as counts of the first rows' unit."""

from typing import Any

import numpy as np

from nearkin.utils.arrays import Array, MatrixLike

type TimeDType = np.dtype[Any]
"""A datetime64 or timedelta64 dtype."""


def _as_time_array(X: Any) -> Array | None:
    """Return X as an array if all its values are NumPy dates or durations, and else None."""
    if isinstance(X, np.ndarray):
        return X if X.dtype.kind in "mM" else None
    if isinstance(X, list | tuple):
        first_row = X[0] if X else None
        is_sequence = isinstance(first_row, list | tuple | np.ndarray) and len(first_row) > 0
        has_times = is_sequence and np.asarray(first_row).dtype.kind in "mM"
    elif hasattr(X, "columns") and hasattr(X, "head"):  # a data frame
        has_times = np.asarray(X.head(1)).dtype.kind in "mM"
    else:
        return None
    return _as_time_array(np.asarray(X)) if has_times else None


def get_time_dtype(X: MatrixLike) -> TimeDType | None:
    """Return the dtype of the dates or durations in X, or None if X holds anything else."""
    times = _as_time_array(X)
    return None if times is None else times.dtype.newbyteorder("=")


def parse_time_dtype(name: str) -> TimeDType:
    """Return the dtype whose `name` this is."""
    if not name.startswith(("datetime64", "timedelta64")):
        raise ValueError(f"{name!r} is not a type of dates or durations.")
    return np.dtype(name)


def convert_time_unit(X: MatrixLike, time_dtype: TimeDType | None) -> MatrixLike:
    """Return dates or durations in the unit of `time_dtype`. Any other X is returned as it is.

    If a value lies between two ticks of that unit, the result is float64 with fractional counts.
    """
    if time_dtype is None or (times := _as_time_array(X)) is None or times.dtype == time_dtype:
        return X
    if not np.can_cast(times.dtype, time_dtype, "same_kind"):
        raise ValueError(f"X holds {times.dtype}, which cannot be converted to {time_dtype}.")
    is_missing = np.isnat(times)
    # The finer unit holds both the values and the tick boundaries. Weeks do not divide months.
    exact_dtype = np.result_type(times.dtype, time_dtype)
    if exact_dtype.kind == "M":
        exact_dtype = np.result_type(exact_dtype, "datetime64[D]")
    try:
        exact = times.astype(exact_dtype)
        # Some NumPy versions wrap around instead of raising.
        is_in_range = ((exact.astype(times.dtype) == times) | is_missing).all()
    except OverflowError:
        is_in_range = False
    if not is_in_range:
        raise ValueError(f"X holds a value that is out of range for {time_dtype}, the fitted type.")
    floors = exact.astype(time_dtype)
    if ((floors == exact) | is_missing).all():
        return floors
    counts = np.where(is_missing, 0, floors.astype(np.int64))
    tick_starts = counts.astype(time_dtype).astype(exact_dtype)
    tick_stops = (counts + 1).astype(time_dtype).astype(exact_dtype)
    # Months differ in length, so each value is divided by its own tick. NaT gives NaN.
    return counts + (exact - tick_starts) / (tick_stops - tick_starts)
