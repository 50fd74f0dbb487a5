"""Run approximate searches, and re-rank their candidates into a `ResultHandler`.

A search waits for memory at every step, so several are interleaved: each step prefetches what the
next one needs, and the other searches run meanwhile. They share no search state, so a query gets
the same answer alone as in a batch.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    sqrt,
    where,
)
from nearkin.jit.structs import Struct, float32_field, int64_field, pointer_field, struct_field
from nearkin.kernels.ann.encoding import EncodedQuery
from nearkin.kernels.ann.sorted_list import SortedList, get_distance, get_index, is_occupied
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    ResultHandler,
    VectorView,
    add_candidates,
    clear_results,
    copy_query_results,
)
from nearkin.utils.arrays import Array, Floats, Ints

INTERLEAVED_QUERY_COUNT = 4
MAX_HIDDEN_COUNT = 64

CONVERGED = 0
GAVE_UP = -1
"""The search reached a limit before its stopping rule held, so the query needs exact search."""
OUT_OF_DISTRIBUTION = -2
"""The query must be searched again with the out-of-distribution parameters."""

STATE_ADDRESS, QUERY_ADDRESS, POINT_ADDRESS = range(3)
"""The columns of `SearchKernels.addresses`."""
STAT_WIDTH, STAT_OOD_SCORE, STAT_STATUS = range(3)
QUERY_STATS_SIZE = 3

_RESOLUTION = 8e-4  # the squared diagonal of a quantization cell, relative to a code's norm
_FLOAT32_ERROR = 1e-8  # the squared error of float32 coordinates, relative to that of byte codes

# The phase of an interleaved search. A value from 0 up is the number of candidates to re-rank.
_IDLE = -3
_SEARCHING = -4


class QueryState(Struct):
    """The state of one query that all candidate generators share."""

    query: EncodedQuery = struct_field(EncodedQuery)
    results: SortedList = struct_field(SortedList)  # indexed by row position
    k: Lanes = int64_field()
    is_adaptive: Lanes = int64_field()  # a search of fixed width never gives up
    # The generator's stopping rule for ordinary and for OOD queries. Calibration varies them.
    stop_ratios: Pointer = pointer_field(F32)
    # The factors of the margin beyond the k-th distance within which results are re-ranked.
    rounding_margin: Lanes = float32_field()
    residual_margin: Lanes = float32_field()
    centroid_margin: Lanes = float32_field()
    sign_code_margin: Lanes = float32_field()
    metric_margin: Lanes = float32_field()  # for a metric that the codes only approximate
    # A search gives up if this rank lies within this fraction of the margin.
    overflow_rank: Lanes = int64_field()
    min_margin_fraction: Lanes = float32_field()
    centroid_distance: Lanes = float32_field()  # to the nearest centroid of inverted lists
    # For prefetching.
    rows: Pointer = pointer_field(U8)
    row_stride: Lanes = int64_field()
    prefetch_bytes: Lanes = int64_field()  # per row, and 0 without re-ranking
    ids: Pointer = pointer_field(I64)
    row_scales: Pointer = pointer_field(I64)
    # Outputs.
    status: Lanes = int64_field()
    width: Lanes = int64_field()  # the vertices expanded on the base layer, or the lists probed
    ood_score: Lanes = float32_field()


def estimate_rounding_error(state: QueryState, distance: Lanes) -> Lanes:
    """Return the error of byte codes at `distance`, up to a constant factor."""
    query = state.query
    norm = query.squared_norm + _FLOAT32_ERROR * query.global_norm
    return sqrt((distance + _RESOLUTION * norm) * (norm + distance))


def compute_rerank_limit(state: QueryState) -> Lanes:
    """Return the largest distance of a row that may be among the true k nearest, or NaN."""
    kth_distance = get_distance(state.results.entries.load(state.k - 1))
    # Sign codes have no error along a row's residual, so their margin at a true distance d is
    # sign_code_margin * sqrt(d * centroid_distance). This solves d = kth_distance + margin.
    half_slope = state.sign_code_margin * sqrt(state.centroid_distance) * 0.5
    sign_code_term = 2 * half_slope * (half_slope + sqrt(half_slope * half_slope + kth_distance))
    return (
        kth_distance
        + sign_code_term
        + state.metric_margin * kth_distance
        + state.rounding_margin * estimate_rounding_error(state, kth_distance)
        + state.residual_margin * state.query.residual_norm
        + state.centroid_margin * state.centroid_distance
    )


def has_overflowed(state: QueryState, rerank_limit: Lanes) -> Lanes:
    """Return whether an adaptive search has more candidates than its codes can tell apart."""
    entries = state.results.entries
    kth_distance = get_distance(entries.load(state.k - 1))
    last_entry = entries.load(state.overflow_rank)
    required_distance = kth_distance + (rerank_limit - kth_distance) * state.min_margin_fraction
    is_full = is_occupied(last_entry) & (get_distance(last_entry) < required_distance)
    return is_full & (state.is_adaptive != 0)


def compile_copy_estimates() -> int:
    """Compile a replacement for the exact distance microkernel that reports the estimates."""

    def copy_estimates(
        _: Lanes, address: Lanes, positions: Lanes, count: Lanes, threshold: Lanes, output: Lanes
    ) -> Lanes:
        entries = QueryState(address).results.entries

        def copy_estimate(slot: Lanes, rank: Lanes, mask: Lanes) -> State:
            position = Pointer(positions, I32).load(slot).astype(I64)
            (rank,) = emit_while(
                [rank], lambda i: get_index(entries.load(i)) != position, lambda i: [i + 1]
            )
            distance = get_distance(entries.load(rank)).astype(F64)
            Pointer(output, F64).store(slot, distance)
            return rank, mask | (distance <= threshold.view(F64)).astype(I64) << slot

        return emit_for(0, count, 1, [make_constant(0, I64)] * 2, copy_estimate)[1]

    return compile_microkernel("copy estimates", copy_estimates)


def _list_candidates(state: QueryState, limit: Lanes, positions: Pointer) -> State:
    """Write the positions of the results within `limit`, prefetch their rows, return the count."""
    entries = state.results.entries
    capacity = state.results.capacity
    rows = state.rows
    row_stride = state.row_stride
    prefetch_bytes = state.prefetch_bytes
    ids = state.ids
    row_scales = state.row_scales

    def is_candidate(rank: Lanes) -> Lanes:
        entry = entries.load(rank)
        return (rank < capacity) & is_occupied(entry) & ~(get_distance(entry) > limit)

    def append_candidate(rank: Lanes) -> State:
        position = get_index(entries.load(rank))
        positions.store(rank, position.astype(I32))
        (rows + position * row_stride).prefetch_bytes(prefetch_bytes)
        (ids + position).prefetch()
        (row_scales + position).prefetch()
        return [rank + 1]

    return emit_while([make_constant(0, I64)], is_candidate, append_candidate)


def compile_select_candidates() -> int:
    """Compile `select(state, positions, stats)`, which returns a count or a negative status."""

    def select_candidates(address: Lanes, positions: Lanes, stats: Lanes) -> Lanes:
        state = QueryState(address)
        limit = compute_rerank_limit(state)
        status = where(has_overflowed(state, limit), GAVE_UP, state.status)
        Pointer(stats, F32).store(
            STAT_WIDTH, concatenate([state.width.astype(F32), state.ood_score])
        )
        Pointer(stats, F32).store(STAT_STATUS, status.astype(F32))
        return emit_if(
            status == CONVERGED,
            lambda: _list_candidates(state, limit, Pointer(positions, I32)),
            lambda: [status],
        )[0]

    return compile_microkernel("select candidates", select_candidates)


class SearchKernels(NamedTuple):
    """The microkernels and buffers of one thread."""

    encode_query: int
    begin: int
    """`begin(state, hidden_positions, hidden_count, is_ood)`"""
    advance: int
    """`advance(state)` returns whether the search has more steps."""
    select_candidates: int
    compute_distances: int
    k: int
    """The states' k, which exceeds the result handler's under a filter."""
    addresses: Ints
    candidates: Array
    """For each interleaved search, the positions to re-rank."""
    next_duplicate: Array
    """By position, the next row with the same quantized vector, or -1. Empty if there are none."""


@inline_function
def _rerank_candidates(
    kernels: SearchKernels,
    vectors: VectorView,
    result_handler: ResultHandler,
    query: int,
    slot: int,
    candidate_count: int,
    required_rank: int,
) -> None:
    """Add exact distances, but stop if the first `required_rank` candidates leave fewer than k."""
    positions = allocate_stack_array(BLOCK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    point = kernels.addresses[slot, POINT_ADDRESS]
    size = 0
    for rank in range(candidate_count):
        if rank == required_rank and result_handler.thresholds[query] == np.inf:
            return
        must_flush = rank + 1 == candidate_count or rank + 1 == required_rank
        position = kernels.candidates[slot, rank]
        while position >= 0:
            positions[size] = position
            size += 1
            position = kernels.next_duplicate[position] if len(kernels.next_duplicate) else -1
            if size == BLOCK_ROWS or (position < 0 and must_flush):
                threshold = result_handler.thresholds[query]
                mask = call_microkernel(
                    kernels.compute_distances,
                    vectors.layout,
                    point,
                    positions,
                    size,
                    threshold,
                    distances,
                )
                add_candidates(
                    result_handler, vectors, query, distances, mask, np.int64(-1), positions
                )
                size = 0


@inline_function
def _begin_search(
    kernels: SearchKernels, slot: int, hidden: Array, query: int, is_ood: bool
) -> None:
    state = kernels.addresses[slot, STATE_ADDRESS]
    hidden_row = get_address(hidden, np.int64(query))
    call_microkernel(kernels.begin, state, hidden_row, hidden.shape[1], is_ood)


@monomorphic_kernel
def search_queries(
    kernels: SearchKernels,
    vectors: VectorView,
    result_handler: ResultHandler,
    first_query_address: int,
    query_stride: int,
    hidden_positions: Array,
    query_stats: Array,
    distances: Floats,
    ids: Ints,
) -> bool:
    """Fill k `distances` and `ids` per query, and return whether every query has k results.

    A query has fewer if it cannot be encoded, if its search gives up, or if too few of its near
    rows pass the filters. Each query's search ignores the rows in its row of `hidden_positions`
    (int32, padded with -1), and writes its row of `query_stats` (float32).
    """
    query_count = len(result_handler.thresholds)
    slot_count = min(INTERLEAVED_QUERY_COUNT, query_count)
    queries = allocate_stack_array(INTERLEAVED_QUERY_COUNT, np.int64)
    phases = allocate_stack_array(INTERLEAVED_QUERY_COUNT, np.int64)
    for slot in range(slot_count):
        phases[slot] = _IDLE
    # Candidates beyond rank `kernels.k` only cover distance errors, and nearer rows may be missing.
    # So they must not replace rows that a filter rejects.
    is_filtered = len(result_handler.id_mask) or len(result_handler.groups)
    required_rank = kernels.k if is_filtered else -1
    clear_results(result_handler)
    started_count = 0
    finished_count = 0
    while finished_count < query_count:
        for slot in range(slot_count):
            state = kernels.addresses[slot, STATE_ADDRESS]
            phase = phases[slot]
            if phase == _SEARCHING:
                if not call_microkernel(kernels.advance, state):
                    phases[slot] = call_microkernel(
                        kernels.select_candidates,
                        state,
                        get_address(kernels.candidates, slot),
                        get_address(query_stats, queries[slot]),
                    )
            elif phase == OUT_OF_DISTRIBUTION:
                _begin_search(kernels, slot, hidden_positions, queries[slot], True)
                phases[slot] = _SEARCHING
            elif phase != _IDLE:  # GAVE_UP is negative, so it re-ranks nothing
                _rerank_candidates(
                    kernels, vectors, result_handler, queries[slot], slot, phase, required_rank
                )
                phases[slot] = _IDLE
                finished_count += 1
            elif started_count < query_count:
                query = started_count
                started_count += 1
                source = first_query_address + query * query_stride
                encoded_query = kernels.addresses[slot, QUERY_ADDRESS]
                if call_microkernel(kernels.encode_query, encoded_query, source):
                    _begin_search(kernels, slot, hidden_positions, query, False)
                    queries[slot] = query
                    phases[slot] = _SEARCHING
                else:
                    query_stats[query, STAT_STATUS] = GAVE_UP
                    finished_count += 1
    is_complete = True
    for query in range(query_count):
        is_complete &= copy_query_results(result_handler, query, query, distances, ids)
    return is_complete
