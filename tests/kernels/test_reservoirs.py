import numpy as np
import pytest

from nearkin.jit.compiler import kernel
from nearkin.kernels.ann.reservoirs import create_selector, select_smallest


@kernel
def select_in_place(selector, keys, values, count, min_count, max_count):
    return select_smallest(selector, keys, values, count, min_count, max_count, values)


@pytest.mark.parametrize("seed", range(4))
def test_select_smallest_keeps_all_keys_below_a_threshold_of_the_requested_rank(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        count = int(rng.integers(70))
        size = rng.integers(1, 100)
        pool = rng.normal(size=size) * 10.0 ** (seed % 2 * rng.integers(-30, 30, size))
        original = rng.choice([*pool, 0, np.inf], 80).astype(np.float32)
        keys = original.copy()
        values = np.arange(80, dtype=np.int32)
        min_count = int(rng.integers(1, 30))
        max_count = min_count + seed // 2 * 5
        kept_count, threshold = select_in_place(
            create_selector(), keys, values, count, min_count, max_count
        )
        expected = np.flatnonzero(original[:count] < threshold)
        np.testing.assert_array_equal(values[:kept_count], expected)
        np.testing.assert_array_equal(keys[:kept_count], original[expected])
        assert kept_count <= max_count
        assert threshold == np.inf or (original[:count] <= threshold).sum() > min_count
