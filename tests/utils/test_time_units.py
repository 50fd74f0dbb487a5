"""Conversion between units of dates and durations."""

import numpy as np
import pytest

from nearkin.utils.time_units import convert_time_unit, get_time_dtype
from nearkin.utils.validation import as_rows


@pytest.mark.parametrize(
    ("value", "dtype", "target_dtype", "expected"),
    [
        ("1970-01-03", "M8[D]", "M8[h]", 48),
        ("1970-01-03T06", "M8[ns]", "M8[D]", 2.25),
        ("1969-12-31T18", "M8[h]", "M8[D]", -0.25),
        ("1970-02-15", "M8[D]", "M8[M]", 1.5),
        ("1970-03", "M8[M]", "M8[D]", 59),
        ("1970-02", "M8[M]", "M8[W]", 31 / 7),
        (90, "m8[s]", "m8[m]", 1.5),
        (3, "m8[h]", "m8[30m]", 6),
    ],
)
def test_convert_time_unit_gives_exact_counts(value, dtype, target_dtype, expected):
    times = np.array([[value], ["NaT"]], dtype)
    counts = as_rows(convert_time_unit(times, np.dtype(target_dtype)))
    np.testing.assert_allclose(counts, [[expected], [np.nan]], rtol=1e-15)


@pytest.mark.parametrize(
    ("value", "dtype", "target_dtype", "message"),
    [
        ("9999-01-01", "M8[D]", "M8[ns]", "out of range"),
        (1, "m8[D]", "M8[D]", "cannot be converted"),
        (1, "m8[M]", "m8[D]", "cannot be converted"),
    ],
)
def test_convert_time_unit_rejects_inconvertible_value(value, dtype, target_dtype, message):
    with pytest.raises(ValueError, match=message):
        convert_time_unit(np.array([[value]], dtype), np.dtype(target_dtype))


@pytest.mark.parametrize("X", [np.eye(2), [[1, 2]], [], None])
def test_input_without_times_is_unchanged(X):
    assert get_time_dtype(X) is None
    assert convert_time_unit(X, np.dtype("M8[D]")) is X
