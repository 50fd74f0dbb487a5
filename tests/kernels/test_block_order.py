import numpy as np

from nearkin.kernels.block_order import find_block_stride


def test_block_stride_visits_each_block_once():
    for block_count in range(1, 500):
        order = np.arange(block_count) * find_block_stride(block_count) % block_count
        np.testing.assert_array_equal(np.sort(order), np.arange(block_count))
