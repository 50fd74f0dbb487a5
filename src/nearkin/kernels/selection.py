"""Order statistics without unpredictable branches."""

import numpy as np

from nearkin.jit.compiler import inline_function
from nearkin.utils.arrays import Array, Integer


@inline_function
def sample_pivot_indices(count: int) -> tuple[Integer, Integer, Integer]:
    """Return a pseudo-random index in each third of `range(count)`.

    With these as pivot candidates, no natural input order is a worst case.
    """
    random_bits = np.uint64(count) * np.uint64(0x9E3779B97F4A7C15)
    third = count // 3
    first = np.int64(((random_bits >> np.uint64(32)) * np.uint64(third)) >> np.uint64(32))
    second = np.int64(((random_bits & np.uint64(0xFFFFFFFF)) * np.uint64(third)) >> np.uint64(32))
    return first, third + second, count - 1 - (first + second) // 2


@inline_function
def select_by_rank(values: Array, count: int, rank: int) -> float:
    """Return `sorted(values[:count])[rank]`. Overwrites `values`, which must not contain NaN.

    This is quickselect (Hoare, "Algorithm 65: Find", 1961), with compaction in place of swaps.
    """
    while True:
        first, second, third = sample_pivot_indices(count)
        a, b, c = values[first], values[second], values[third]
        low, high = min(a, b), max(a, b)
        if 4 * rank < count:
            pivot = min(low, c)
        elif 4 * rank > 3 * count:
            pivot = max(high, c)
        else:
            pivot = max(low, min(high, c))
        less_count = less_equal_count = 0
        for index in range(count):
            less_count += values[index] < pivot
            less_equal_count += values[index] <= pivot
        if less_count <= rank < less_equal_count:
            return pivot
        kept_count = np.uint64(0)
        if rank < less_count:
            for index in range(count):
                values[kept_count] = value = values[index]
                kept_count += np.uint64(value < pivot)
        else:
            rank -= less_equal_count
            for index in range(count):
                values[kept_count] = value = values[index]
                kept_count += np.uint64(value > pivot)
        count = np.int64(kept_count)  # type: ignore[assignment]


@inline_function
def bound_kth_smallest(values: Array, count: int, k: int, minima: Array) -> float:
    """Return an upper bound, usually tight, on the k-th smallest of `values[:count]`.

    The values are distributed round-robin over buckets, and the bound is the k-th smallest of the
    buckets' minima, or infinity if there are fewer than `k` buckets. NaN is ignored. `minima` is
    scratch space.
    """
    bucket_count = min((3 * k + 31) & -32, count, len(minima))
    if bucket_count < k:
        return np.inf
    for bucket in range(bucket_count):
        minima[bucket] = np.inf
    for start in range(0, count, bucket_count):
        for bucket in range(np.uint64(min(bucket_count, count - start))):
            value = values[np.uint64(start) + bucket]
            current = minima[bucket]
            # Without the addition LLVM emits a masked store, which is slow on AMD processors.
            minima[bucket] = (value if value < current else current) + minima.dtype.type(0)
    return select_by_rank(minima, bucket_count, k - 1)
