import numpy as np
import pytest

from nearkin.kernels.counting_sort import argsort_keys


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("size", "key_count"), [(0, 4), (1, 1), (50, 1000), (100_001, 37)])
def test_argsort_keys_is_stable(size, key_count, thread_count):
    keys = np.random.default_rng(0).integers(key_count, size=size)
    order, offsets = argsort_keys(keys, key_count, thread_count)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(offsets, np.searchsorted(keys[order], range(key_count + 1)))
