"""The validated, narrowed copy of a user's rows."""

import numpy as np
import pytest

from nearkin.indexes import Index


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_copy_is_lossless_and_validated(rng, dtype):
    rows = rng.integers(256, size=(70_000, 16)).astype(dtype)
    for value, expected_dtype in (255, np.uint8), (256, np.float32), (-1, np.float32), (0.1, dtype):
        rows[-2, 3] = value
        stored_rows = Index(rows).rows_of(np.arange(len(rows)))
        assert stored_rows.dtype == expected_dtype
        np.testing.assert_array_equal(stored_rows, rows)
    for value, name in (np.inf, "infinity"), (-np.inf, "infinity"), (np.nan, "NaN"):
        rows[-2, 3] = value
        with pytest.raises(ValueError, match=f"{name} in row 69998, column 3"):
            Index(rows)
    np.testing.assert_array_equal(Index(rows, metric="nan_euclidean").data, rows)
