"""The order in which scans visit blocks of rows.

In storage order, each block of sorted rows could be nearer than the last and replace all results.
"""

import math

from nearkin.jit.compiler import inline_function

_INVERSE_GOLDEN_RATIO = 0.618


def find_block_stride(block_count: int) -> int:
    """Return a stride for which `step * stride % block_count` visits each block once.

    Multiples of the golden ratio have low discrepancy, so every prefix of the order is an evenly
    spaced sample of the blocks.
    """
    stride = int(block_count * _INVERSE_GOLDEN_RATIO)
    while math.gcd(stride, block_count) != 1:
        stride += 1
    return stride


find_block_stride_inline = inline_function(find_block_stride)
"""`find_block_stride`, for kernels."""
