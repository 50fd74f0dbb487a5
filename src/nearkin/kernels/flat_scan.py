"""The flat (brute-force) scan: every row is a candidate."""

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    get_address,
    inline_function,
    kernel,
    monomorphic_kernel,
)
from nearkin.kernels.block_order import find_block_stride_inline
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    STAT_DISTANCES,
    ResultHandler,
    VectorView,
    add_candidate,
    add_candidates,
    pop_lowest_bit,
    shrink_reservoir,
)
from nearkin.kernels.selection import bound_kth_smallest
from nearkin.utils.arrays import Array, Floats, Ints

_MAX_BUFFERED_ROWS = 2048
_MIN_BUFFERED_K = 32  # insertion is cheap for a smaller k


@inline_function
def scan_row_range(
    handler: ResultHandler,
    vectors: VectorView,
    query_index: int,
    query_address: int,
    start: int,
    stop: int,
    distances: Floats,
) -> None:
    """Add rows `start:stop` as candidates. `distances` is scratch space for one block."""
    handler.search_stats[STAT_DISTANCES] += stop - start
    while start < stop:
        count = min(BLOCK_ROWS, stop - start)
        threshold = handler.thresholds[query_index]
        mask = call_microkernel(
            vectors.distance_microkernel,
            vectors.layout,
            query_address,
            start,
            count,
            threshold,
            distances,
        )
        if mask:
            unused_rows = allocate_stack_array(1, np.int32)
            add_candidates(handler, vectors, query_index, distances, mask, start, unused_rows)
        start += count


@inline_function
def _scan_nearest_first(
    handler: ResultHandler,
    vectors: VectorView,
    query_index: int,
    query_address: int,
    start: int,
    row_count: int,
) -> None:
    """Add `row_count` rows from `start` as candidates, for a query that has no threshold yet.

    Buffering the distances gives a threshold first, so few rows are inserted and then evicted.
    """
    distances = allocate_stack_array(_MAX_BUFFERED_ROWS, np.float64)
    handler.search_stats[STAT_DISTANCES] += row_count
    for offset in range(0, row_count, BLOCK_ROWS):
        call_microkernel(
            vectors.distance_microkernel,
            vectors.layout,
            query_address,
            start + offset,
            min(BLOCK_ROWS, row_count - offset),
            np.inf,
            get_address(distances, offset),
        )
    minima = allocate_stack_array(_MAX_BUFFERED_ROWS, np.float64)
    low = np.nan  # no distance is at or below NaN
    high = bound_kth_smallest(distances, row_count, handler.k, minima)
    while True:
        for offset in range(0, row_count, BLOCK_ROWS):
            block = distances[offset:]
            threshold = min(high, handler.thresholds[query_index])
            mask = 0
            for lane in range(min(BLOCK_ROWS, row_count - offset)):
                mask |= int((block[lane] <= threshold) & ~(block[lane] <= low)) << lane
            if mask:
                unused_rows = allocate_stack_array(1, np.int32)
                first_row = start + offset
                add_candidates(handler, vectors, query_index, block, mask, first_row, unused_rows)
        shrink_reservoir(handler, query_index)
        if handler.thresholds[query_index] <= high:
            return
        low, high = high, np.inf  # the filters left fewer than k rows


@monomorphic_kernel
def scan_flat(
    vectors: VectorView,
    queries: Floats,
    start: int,
    stop: int,
    block_size: int,
    handler: ResultHandler,
) -> None:
    """Add rows `start:stop` as candidates for every query.

    Parameters
    ----------
    queries : float64 array of shape (query_count, record_size)
    block_size : int
        The number of rows that stay in cache while all queries scan them.
    """
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    block_count = (stop - start + block_size - 1) // block_size
    stride = find_block_stride_inline(block_count)
    for step in range(block_count):
        block_start = start + step * stride % block_count * block_size
        block_stop = min(block_start + block_size, stop)
        for query_index in range(len(queries)):
            query_address = get_address(queries, query_index)
            next_row = block_start
            if handler.k >= _MIN_BUFFERED_K and handler.thresholds[query_index] == np.inf:
                row_count = min(block_stop - block_start, 64 * handler.k, _MAX_BUFFERED_ROWS)
                _scan_nearest_first(
                    handler, vectors, query_index, query_address, block_start, row_count
                )
                next_row += row_count
            scan_row_range(
                handler, vectors, query_index, query_address, next_row, block_stop, distances
            )


@kernel
def scan_precomputed(
    vectors: VectorView, offsets: Ints, columns: Array, distances: Floats, handler: ResultHandler
) -> None:
    """Add candidates whose distances are given.

    Parameters
    ----------
    offsets, columns, distances : arrays
        A CSR matrix with one row for each query. If `columns` is empty, the matrix is dense.
    """
    for query_index in range(len(offsets) - 1):
        first_index, stop = offsets[query_index], offsets[query_index + 1]
        for start in range(first_index, stop, BLOCK_ROWS):
            block = distances[start : min(start + BLOCK_ROWS, stop)]
            threshold = handler.thresholds[query_index]
            mask = 0
            for lane in range(len(block)):
                mask |= int(block[lane] <= threshold) << lane
            while mask:
                lane, mask = pop_lowest_bit(mask)
                index = start + lane
                if distances[index] <= handler.thresholds[query_index]:
                    row = np.int64(columns[index]) if len(columns) else index - first_index
                    add_candidate(handler, vectors, query_index, distances, index, row)
