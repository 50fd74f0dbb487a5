"""The filter-and-refine scan: compute exact distances only for rows that pass a quantized filter.

The filter gives each (query, row) pair a float32 *approximate distance*, and each query a *limit*
that follows from its threshold. A row above the limit is provably not a neighbor. The others go to
a candidate buffer. When that fills, the nearest candidates are refined first, which lowers the
limit and discards most of the rest. See Weber, Schek and Blott, "A Quantitative Analysis and
Performance Study for Similarity-Search Methods in High-Dimensional Spaces" (1998): the VA-file.

With a large k, most rows that are refined early would later be evicted. So the first blocks, which
are an evenly spaced sample, give an estimate of the k-th distance, and the first pass seeks only
rows within it. A query that then has fewer than k neighbors seeks the others in a second pass.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    STAT_CANDIDATES,
    STAT_REFINED,
    ResultHandler,
    VectorView,
    add_candidates,
    compute_pruning_radius,
    shrink_reservoir,
)
from nearkin.kernels.selection import select_by_rank
from nearkin.utils.arrays import Array, Floats, Ints

# Indices into a query's bound coefficients. With r its pruning radius times `distance_scale`:
#   limit        = LIMIT_CONSTANT + LIMIT_LINEAR r + LIMIT_QUADRATIC r^2
#   error margin = MARGIN_BASE + MARGIN_RANGE min(1, SINE_BASE + SINE_SLOPE r)
LIMIT_CONSTANT, LIMIT_LINEAR, LIMIT_QUADRATIC = range(3)
MARGIN_BASE, MARGIN_RANGE, SINE_BASE, SINE_SLOPE, QUERY_WEIGHT = range(3, 8)
COEFFICIENT_COUNT = 8

# Indices into a query's float32 filter parameters, which microkernels read.
FILTER_LIMIT, FILTER_MARGIN, FILTER_WEIGHT = range(3)
FILTER_PARAM_COUNT = 3

# Indices into the array of addresses and sizes through which `scan_blocks` accesses a query batch.
BATCH_CODES, BATCH_CODE_STRIDE, BATCH_FILTER_PARAMS = range(3)
BATCH_DISTANCES, BATCH_CANDIDATE_ROWS, BATCH_SIZES, BATCH_CAPACITY = range(3, 7)

MIN_SAMPLED_K = 32
"""The smallest k for which a sample estimates the k-th distance."""
_MAX_LIMIT = 3e38  # finite in float32


class ScanParams(NamedTuple):
    scan_microkernel: int
    """See `block_scan.compile_block_scan`."""
    layout: Ints
    gather_microkernel: int
    """Computes the exact distances of candidates."""
    query_group_size: int
    block_size: int
    cached_block_count: int
    """The number of code blocks that stay in cache while all queries scan them."""
    min_refine_count: int
    """Refining fewer candidates than this is faster than selecting among them."""
    distance_scale: float
    """Converts the lower-bound norm to the unit of the codes."""
    positions: Array = np.empty(0, np.int32)
    """The stored position of each encoded row. If empty, rows are encoded in storage order."""


class CandidateBuffer(NamedTuple):
    """Scratch space with one row for each query of a batch, padded to whole groups."""

    filter_params: Array
    approximate_distances: Array
    rows: Array
    sizes: Ints
    min_distances: Floats
    """Rows at or below this distance were added in the first pass; NaN during that pass."""
    max_distances: Floats
    """The estimate of the k-th distance, above which the first pass skips rows."""
    selection_scratch: Floats
    query_indices: Ints
    """Each query's index in the result handler."""

    @classmethod
    def allocate(cls, query_count: int, capacity: int) -> CandidateBuffer:
        return cls(
            np.empty((query_count, FILTER_PARAM_COUNT), np.float32),
            np.empty((query_count, capacity), np.float32),
            np.empty((query_count, capacity), np.int32),
            np.zeros(query_count, np.int64),
            np.full(query_count, np.nan),
            np.full(query_count, np.inf),
            np.empty(capacity),
            np.arange(query_count),
        )


@inline_function
def update_filter_params(filter_params: Array, coefficients: Floats, radius: float) -> None:
    """Set one query's `filter_params` from its bound coefficients and scaled pruning `radius`."""
    slope = coefficients[LIMIT_LINEAR] + radius * coefficients[LIMIT_QUADRATIC]
    limit = coefficients[LIMIT_CONSTANT] + radius * slope
    limit += abs(limit) * 1e-6 + 1e-30  # covers float32 rounding
    filter_params[FILTER_LIMIT] = max(limit, -_MAX_LIMIT) if limit < _MAX_LIMIT else _MAX_LIMIT
    sine = coefficients[SINE_BASE] + coefficients[SINE_SLOPE] * radius
    margin = coefficients[MARGIN_BASE] + coefficients[MARGIN_RANGE] * (sine if sine < 1 else 1.0)
    filter_params[FILTER_MARGIN] = min(margin, 1e9)
    filter_params[FILTER_WEIGHT] = coefficients[QUERY_WEIGHT]


@inline_function
def _refine_up_to(
    params: ScanParams,
    vectors: VectorView,
    query_address: int,
    candidates: CandidateBuffer,
    buffer_index: int,
    query_index: int,
    handler: ResultHandler,
    cutoff: float,
) -> float:
    """Refine the candidates whose approximate distance is at most `cutoff`.

    Returns their largest exact distance if k is at least `MIN_SAMPLED_K`.
    """
    approximate_distances = candidates.approximate_distances[buffer_index]
    rows = candidates.rows[buffer_index]
    size = candidates.sizes[buffer_index]
    selected_rows = allocate_stack_array(BLOCK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    count = np.uint64(0)
    max_distance = -np.inf
    for index in range(size):
        selected_rows[count] = rows[index]
        count += np.uint64(approximate_distances[index] <= cutoff)
        if count == BLOCK_ROWS or (index == size - 1 and count):
            handler.search_stats[STAT_REFINED] += np.int64(count)
            for lane in range(np.int64(count) if len(params.positions) else 0):
                selected_rows[lane] = params.positions[np.uint32(selected_rows[lane])]
            threshold = min(handler.thresholds[query_index], candidates.max_distances[buffer_index])
            mask = call_microkernel(
                params.gather_microkernel,
                vectors.layout,
                query_address,
                selected_rows,
                count,
                threshold,
                distances,
            )
            for lane in range(np.int64(count) if handler.k >= MIN_SAMPLED_K else 0):
                distance = distances[lane]
                mask &= ~(np.int64(distance <= candidates.min_distances[buffer_index]) << lane)
                max_distance = distance if distance > max_distance else max_distance
            add_candidates(
                handler, vectors, query_index, distances, mask, np.int64(-1), selected_rows
            )
            count = np.uint64(0)
    return max_distance


@inline_function
def refine_candidates(
    params: ScanParams,
    vectors: VectorView,
    query_address: int,
    coefficients: Floats,
    candidates: CandidateBuffer,
    buffer_index: int,
    query_index: int,
    handler: ResultHandler,
    max_remaining: int,
    sample_rank: int,
) -> None:
    """Refine one query's candidates in batches, nearest first, and drop those above the new limit.

    Parameters
    ----------
    coefficients : float64 array of shape (COEFFICIENT_COUNT,)
    buffer_index, query_index : int
        The query's index in `candidates` and in `handler`.
    max_remaining : int
        Stop once the buffer has at most this many candidates.
    sample_rank : int
        If not 0, the size of the first batch, whose largest distance estimates the k-th distance.
    """
    approximate_distances = candidates.approximate_distances[buffer_index]
    rows = candidates.rows[buffer_index]
    handler.search_stats[STAT_CANDIDATES] += candidates.sizes[buffer_index]
    batch_size = sample_rank or max((handler.k + 3) & -4, params.min_refine_count)
    while candidates.sizes[buffer_index]:
        size = candidates.sizes[buffer_index]
        cutoff = np.inf
        if handler.k and size > batch_size + batch_size // 2:
            for index in range(size):
                candidates.selection_scratch[index] = approximate_distances[index]
            cutoff = select_by_rank(candidates.selection_scratch, size, batch_size - 1)
        max_distance = _refine_up_to(
            params, vectors, query_address, candidates, buffer_index, query_index, handler, cutoff
        )
        if sample_rank:
            candidates.max_distances[buffer_index] = max_distance
            sample_rank = 0
        shrink_reservoir(handler, query_index)
        threshold = min(handler.thresholds[query_index], candidates.max_distances[buffer_index])
        radius = compute_pruning_radius(vectors, threshold) * params.distance_scale
        update_filter_params(candidates.filter_params[buffer_index], coefficients, radius)
        limit = candidates.filter_params[buffer_index, FILTER_LIMIT]
        kept_count = np.uint64(0)
        for index in range(size if cutoff < np.inf else 0):
            distance = approximate_distances[index]
            approximate_distances[kept_count], rows[kept_count] = distance, rows[index]
            kept_count += np.uint64((distance > cutoff) & (distance <= limit))
        candidates.sizes[buffer_index] = kept_count
        batch_size *= 2
        if candidates.sizes[buffer_index] <= max_remaining:
            break


@inline_function
def _choose_sample_rank(handler: ResultHandler, sample_fraction: float) -> int:
    """Return a rank in a sample of the rows that is very likely beyond the k-th of all rows.

    Returns 0 if the estimate would be unreliable or save little.
    """
    if handler.k < MIN_SAMPLED_K or len(handler.id_mask):
        return 0
    expected_rank = handler.k * sample_fraction
    rank = int(expected_rank + 3 * np.sqrt(expected_rank) + 3)
    return rank if 2 * rank < handler.k else 0


@inline_function
def _run_pass(
    params: ScanParams,
    vectors: VectorView,
    queries: Floats,
    query_count: int,
    batch: Ints,
    coefficients: Floats,
    start: int,
    stop: int,
    candidates: CandidateBuffer,
    handler: ResultHandler,
) -> None:
    """Filter and refine the code blocks `start:stop`, for the queries whose limit is not NaN."""
    max_size = candidates.approximate_distances.shape[1] - params.block_size
    for chunk_start in range(start, stop, params.cached_block_count):
        chunk_stop = min(chunk_start + params.cached_block_count, stop)
        for group_start in range(0, query_count, params.query_group_size):
            block = chunk_start
            group_stop = min(group_start + params.query_group_size, query_count)
            is_active = False
            for buffer_index in range(group_start, group_stop):
                is_active |= not np.isnan(candidates.filter_params[buffer_index, FILTER_LIMIT])
            while is_active and block < chunk_stop:
                block = call_microkernel(
                    params.scan_microkernel, params.layout, batch, group_start, block, chunk_stop
                )
                for buffer_index in range(group_start, group_stop):
                    size = candidates.sizes[buffer_index]
                    if size <= (max_size if block < stop else 0):
                        continue
                    sample_rank = 0
                    is_unfiltered = size == (block - start) * params.block_size
                    if is_unfiltered and np.isnan(candidates.min_distances[buffer_index]):
                        sample_rank = _choose_sample_rank(handler, (block - start) / (stop - start))
                    query_index = candidates.query_indices[buffer_index]
                    max_remaining = max_size // 2 if block < stop else 0
                    refine_candidates(
                        params,
                        vectors,
                        get_address(queries, query_index),
                        coefficients[buffer_index],
                        candidates,
                        buffer_index,
                        query_index,
                        handler,
                        max_remaining,
                        sample_rank,
                    )


@inline_function
def scan_block_range(
    params: ScanParams,
    vectors: VectorView,
    queries: Floats,
    query_count: int,
    query_codes: Array,
    coefficients: Floats,
    start: int,
    stop: int,
    candidates: CandidateBuffer,
    handler: ResultHandler,
) -> None:
    """Search the code blocks `start:stop`, for `candidates.query_indices[:query_count]`.

    Parameters
    ----------
    queries : float64 array with a row for each query of `handler`
    query_codes : uint8 array with a row for each query of `candidates`
        Padded to whole groups of queries, as `candidates` is.
    coefficients : float64 array of shape (query_count, COEFFICIENT_COUNT)
    """
    batch = allocate_stack_array(8, np.int64)
    batch[BATCH_CODES] = get_address(query_codes, 0)
    batch[BATCH_CODE_STRIDE] = query_codes.shape[1]
    batch[BATCH_FILTER_PARAMS] = get_address(candidates.filter_params, 0)
    batch[BATCH_SIZES] = get_address(candidates.sizes, 0)
    batch[BATCH_DISTANCES] = get_address(candidates.approximate_distances, 0)
    batch[BATCH_CANDIDATE_ROWS] = get_address(candidates.rows, 0)
    batch[BATCH_CAPACITY] = candidates.approximate_distances.shape[1]
    padded_count = query_count + -query_count % params.query_group_size
    for pass_index in range(2):
        is_complete = True
        for buffer_index in range(padded_count):
            filter_params = candidates.filter_params[buffer_index]
            covered_distance = candidates.max_distances[buffer_index] if pass_index else np.nan
            candidates.sizes[buffer_index] = 0
            candidates.min_distances[buffer_index] = covered_distance
            candidates.max_distances[buffer_index] = np.inf
            is_query = buffer_index < query_count
            threshold = handler.thresholds[
                candidates.query_indices[buffer_index if is_query else 0]
            ]
            if is_query and not threshold <= covered_distance:
                radius = compute_pruning_radius(vectors, threshold) * params.distance_scale
                update_filter_params(filter_params, coefficients[buffer_index], radius)
                is_complete = False
            else:  # padding or a completed query, for which no row passes
                filter_params[FILTER_LIMIT] = np.nan
                filter_params[FILTER_MARGIN] = 0.0
                filter_params[FILTER_WEIGHT] = 0.0
        if is_complete:
            return
        _run_pass(
            params,
            vectors,
            queries,
            query_count,
            batch,
            coefficients,
            start,
            stop,
            candidates,
            handler,
        )


@monomorphic_kernel
def scan_quantized(
    params: ScanParams,
    vectors: VectorView,
    queries: Floats,
    query_codes: Array,
    coefficients: Floats,
    start: int,
    stop: int,
    candidates: CandidateBuffer,
    handler: ResultHandler,
) -> None:
    """Apply `scan_block_range` to all of `queries`."""
    scan_block_range(
        params,
        vectors,
        queries,
        len(queries),
        query_codes,
        coefficients,
        start,
        stop,
        candidates,
        handler,
    )
