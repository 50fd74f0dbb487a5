"""Search sparse rows through an inverted index.

A query's score with each row is accumulated term at a time in float32 (Zobel and Moffat, "Inverted
Files for Text Search Engines", 2006), and serves as the filter of `quantized_scan`.

Accumulators start at -0.0, which any addition changes. That distinguishes *disjoint* rows, which
share no column with the query, from *matching* rows whose score is zero. Disjoint rows are many and
tie with each other, so they are added last, in classes that are known to have one distance.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    kernel,
)
from nearkin.jit.simd import F32, F64, I32, I64, Lanes, Pointer, State, emit_while, make_constant
from nearkin.kernels.quantized_scan import (
    FILTER_LIMIT,
    FILTER_WEIGHT,
    CandidateBuffer,
    ScanParams,
    refine_candidates,
    update_filter_params,
)
from nearkin.kernels.result_handler import (
    STAT_DISTANCES,
    ResultHandler,
    VectorView,
    add_candidate,
    compute_pruning_radius,
    pop_lowest_bit,
)
from nearkin.kernels.selection import bound_kth_smallest
from nearkin.utils.arrays import Array, Floats, Ints

FILTER_BLOCK_SIZE = 32
MIN_MAGNITUDE = 1e-18
"""Values are raised to this magnitude, so that no float32 product rounds to zero."""
DENSITY_DIVISOR = 8
"""Above `row_count / DENSITY_DIVISOR` postings, a column or a query is processed densely."""

_NEGATIVE_ZERO_BITS = -(2**31)


class PostingLists(NamedTuple):
    """An inverted index. A row's approximate distance is `row_bias * query_weight - score`."""

    offsets: Ints
    """With `rows` and `values`, the stored rows in CSC format."""
    rows: Array
    values: Array
    dense_indices: Array
    """For each column, its index in `dense_columns`, or -1."""
    dense_columns: Array
    """The most frequent columns, with -0.0 for an absent value."""
    row_biases: Array
    min_bias: np.float32
    common_bias: float
    """Replaces the bias of every non-empty row, unless it is NaN."""
    is_manhattan: bool
    """Whether a score sums the common magnitudes of two values rather than their products."""
    class_offsets: Ints
    """Splits `class_rows` into classes that tie when disjoint from the query, nearest first."""
    class_rows: Array


def compile_filter_microkernel() -> int:
    """Compile `find_passing_block(scores, biases, weight, limit, start, stop)`.

    It returns `block_start << 32 | mask` for the first block in which a matching row is within
    `limit`, or else for the last block.
    """

    def find_passing_block(
        scores: Lanes, biases: Lanes, weight: Lanes, limit: Lanes, start: Lanes, stop: Lanes
    ) -> Lanes:
        weight = weight.view(F64).astype(F32)
        limit = limit.view(F64).astype(F32)

        def filter_next_block(previous_start: Lanes, _: Lanes) -> State:
            block_start = previous_start + FILTER_BLOCK_SIZE
            block_scores = Pointer(scores, F32).load(block_start, FILTER_BLOCK_SIZE)
            block_biases = Pointer(biases, F32).load(block_start, FILTER_BLOCK_SIZE)
            is_within = block_biases * weight - block_scores <= limit
            is_matching = block_scores.view(I32) != _NEGATIVE_ZERO_BITS
            return block_start, (is_within & is_matching).to_bitmask()

        def should_continue(block_start: Lanes, mask: Lanes) -> Lanes:
            return (mask == 0) & (block_start + FILTER_BLOCK_SIZE < stop)

        state = [start - FILTER_BLOCK_SIZE, make_constant(0, I64)]
        block_start, mask = emit_while(state, should_continue, filter_next_block)
        return (block_start << 32) | mask

    return compile_microkernel("find_passing_block", find_passing_block)


class Accumulators(NamedTuple):
    """One thread's scratch space."""

    scores: Array
    """One for each stored row; all -0.0 between queries."""
    gathered_rows: Array
    """The matching rows of a query that has few postings."""
    gathered_distances: Array
    zeros: Array

    @classmethod
    def allocate(cls, row_count: int) -> Accumulators:
        capacity = row_count // DENSITY_DIVISOR + FILTER_BLOCK_SIZE + 1
        return cls(
            np.full(row_count, -0.0, np.float32),
            np.zeros(capacity, np.uint32),
            np.zeros(capacity, np.float32),
            np.zeros(capacity, np.float32),
        )


@inline_function
def _score_values(postings: PostingLists, value: np.float32, row_value: np.float32) -> np.float32:
    product = value * row_value
    if postings.is_manhattan:
        return min(abs(value), abs(row_value)) if product > 0 else np.float32(0)
    return product


@inline_function
def _accumulate_column(
    postings: PostingLists, column: int, value: np.float32, scores: Array
) -> None:
    if postings.dense_indices[column] >= 0:
        row_values = postings.dense_columns[postings.dense_indices[column]]
        for row in range(len(scores)):
            scores[row] += value * row_values[row]
        return
    start, stop = postings.offsets[column], postings.offsets[column + 1]
    for index in range(np.uint64(start), np.uint64(stop)):
        scores[postings.rows[index]] += _score_values(postings, value, postings.values[index])


@inline_function
def _gather_column(
    postings: PostingLists,
    column: int,
    value: np.float32,
    accumulators: Accumulators,
    gathered_count: int,
) -> int:
    """Append a column's rows and their scores, reset those scores, and return the new count.

    The first column is accumulated here, which saves one pass over it. A repeated row is kept, with
    a score of -0.0: if no address or branch depends on a score, the CPU overlaps the random reads.
    """
    start, stop = postings.offsets[column], postings.offsets[column + 1]
    rows = postings.rows[start:stop]
    values = postings.values[start:stop]
    gathered_rows = accumulators.gathered_rows[gathered_count:]
    gathered_scores = accumulators.gathered_distances[gathered_count:]
    scores = accumulators.scores
    for index in range(len(rows)):
        row = rows[index]
        gathered_scores[index] = scores[row]
        scores[row] = np.float32(-0.0)
    # These loops are separate, so that they vectorize.
    for index in range(len(rows)):
        gathered_rows[index] = rows[index]
    for index in range(0 if gathered_count else len(rows)):
        gathered_scores[index] += _score_values(postings, value, values[index])
    return gathered_count + len(rows)


@inline_function
def _convert_to_distances(
    postings: PostingLists, weight: np.float32, accumulators: Accumulators, count: int
) -> None:
    """Replace the gathered scores by approximate distances, or by NaN for repeated rows."""
    distances = accumulators.gathered_distances
    has_common_bias = not np.isnan(postings.common_bias)
    common_term = np.float32(postings.common_bias) * weight if has_common_bias else np.float32(0)
    for index in range(count):
        score = distances[index]
        is_repeated = np.float32(score).view(np.int32) == _NEGATIVE_ZERO_BITS
        distances[index] = np.float32(np.nan) if is_repeated else common_term - score
    for index in range(0 if has_common_bias else count):
        distances[index] += postings.row_biases[accumulators.gathered_rows[index]] * weight


@inline_function
def _score_query(
    postings: PostingLists,
    columns: Array,
    values: Array,
    weight: np.float32,
    accumulators: Accumulators,
) -> tuple[int, bool]:
    """Accumulate one query's scores. Return its posting count, and whether they were gathered."""
    posting_count = longest_index = max_length = 0
    for index in range(len(columns)):
        length = postings.offsets[columns[index] + 1] - postings.offsets[columns[index]]
        posting_count += length
        if length > max_length:
            longest_index = index
            max_length = length
    # This also implies that none of the query's columns is dense.
    is_gathered = posting_count < len(accumulators.scores) // DENSITY_DIVISOR
    for index in range(len(columns)):
        if not (is_gathered and index == longest_index):
            _accumulate_column(postings, columns[index], values[index], accumulators.scores)
    gathered_count = 0
    for step in range(len(columns) if is_gathered else 0):
        # The longest posting list and the first one swap.
        if step == 0:
            index = longest_index
        elif step == longest_index:
            index = 0
        else:
            index = step
        gathered_count = _gather_column(
            postings, columns[index], values[index], accumulators, gathered_count
        )
    _convert_to_distances(postings, weight, accumulators, gathered_count)
    return posting_count, is_gathered


class _Matches(NamedTuple):
    """A query's matching rows, whose approximate distances are `biases * weight - scores`."""

    scores: Array
    biases: Array
    weight: np.float32
    rows: Array  # empty if the arrays are indexed by stored row
    size: int


@inline_function
def _refine_matches(
    matches: _Matches,
    low: float,
    high: float,
    params: ScanParams,
    vectors: VectorView,
    query_address: int,
    coefficients: Floats,
    candidates: CandidateBuffer,
    query_index: int,
    handler: ResultHandler,
) -> None:
    """Filter and refine the matching rows whose approximate distance is in (low, high]."""
    scores, biases, weight, rows, match_count = matches
    max_size = candidates.approximate_distances.shape[1] - FILTER_BLOCK_SIZE
    start = 0
    while start < match_count:
        limit = min(np.float64(candidates.filter_params[0, FILTER_LIMIT]), high)
        result = call_microkernel(
            params.scan_microkernel, scores, biases, np.float64(weight), limit, start, match_count
        )
        start = result >> 32
        mask = result & 0xFFFFFFFF
        while mask:
            lane, mask = pop_lowest_bit(mask)
            index = start + lane
            size = candidates.sizes[0]
            distance = biases[index] * weight - scores[index]
            if index < match_count and distance > low:
                row = rows[index] if len(rows) else index
                candidates.approximate_distances[0, size] = distance
                candidates.rows[0, size] = row
                candidates.sizes[0] = size + 1
        start += FILTER_BLOCK_SIZE
        if start >= match_count or candidates.sizes[0] > max_size:
            refine_candidates(
                params,
                vectors,
                query_address,
                coefficients,
                candidates,
                0,  # buffer_index
                query_index,
                handler,
                0 if start >= match_count else max_size // 2,  # max_remaining
                0,  # sample_rank
            )


@inline_function
def _add_disjoint_rows(
    postings: PostingLists,
    vectors: VectorView,
    query_address: int,
    score_bits: Array,
    query_index: int,
    handler: ResultHandler,
) -> None:
    """Add the rows whose score is -0.0, computing one exact distance for each class."""
    distances = allocate_stack_array(4, np.float64)
    offsets = postings.class_offsets
    for class_index in range(len(offsets) - 1):
        has_distance = False
        for index in range(offsets[class_index], offsets[class_index + 1]):
            row = np.int64(postings.class_rows[index])
            if score_bits[row] != _NEGATIVE_ZERO_BITS:
                continue
            if not has_distance:
                has_distance = True
                is_within = call_microkernel(
                    vectors.distance_microkernel,
                    vectors.layout,
                    query_address,
                    row,
                    1,
                    handler.thresholds[query_index],
                    distances,
                )
                if not is_within:
                    return
            if not add_candidate(handler, vectors, query_index, distances, 0, row):
                break  # the other rows of the class have higher ids


@kernel
def scan_posting_lists(
    postings: PostingLists,
    params: ScanParams,
    vectors: VectorView,
    queries: Floats,
    query_offsets: Ints,
    query_columns: Array,
    query_values: Array,
    coefficients: Floats,
    accumulators: Accumulators,
    candidates: CandidateBuffer,
    handler: ResultHandler,
) -> None:
    """Search for a batch of sparse queries.

    Parameters
    ----------
    queries : array of shape (query_count, SPARSE_RECORD_SIZE)
        The records for exact distances.
    query_offsets, query_columns, query_values : arrays
        The queries times their weights, in CSR format, with the column numbers of `postings`.
    coefficients : float64 array of shape (query_count, COEFFICIENT_COUNT)
    candidates : CandidateBuffer
        For one query.
    """
    score_bits = accumulators.scores.view(np.int32)
    filter_params = candidates.filter_params[0]
    for query_index in range(len(queries)):
        query_address = get_address(queries, query_index)
        query_coefficients = coefficients[query_index]
        radius = compute_pruning_radius(vectors, handler.thresholds[query_index])
        update_filter_params(filter_params, query_coefficients, radius * params.distance_scale)
        entries = slice(query_offsets[query_index], query_offsets[query_index + 1])
        weight = filter_params[FILTER_WEIGHT]
        posting_count, is_gathered = _score_query(
            postings, query_columns[entries], query_values[entries], weight, accumulators
        )
        # The unit of work is one sequentially processed posting.
        work = 2 * posting_count if is_gathered else (posting_count + len(score_bits)) // 3
        handler.search_stats[STAT_DISTANCES] += work

        rows = accumulators.gathered_rows[: posting_count if is_gathered else 0]
        low, high = -np.inf, np.inf
        matches = _Matches(accumulators.scores, postings.row_biases, weight, rows, len(vectors.ids))
        if is_gathered:
            distances = accumulators.gathered_distances
            matches = _Matches(accumulators.zeros, distances, np.float32(1), rows, posting_count)
            if handler.k:  # float32 is precise enough that the nearest k + 1 usually suffice
                scratch = candidates.selection_scratch.view(np.float32)
                high = bound_kth_smallest(distances, posting_count, handler.k + 1, scratch)
        while True:
            _refine_matches(
                matches,
                low,
                high,
                params,
                vectors,
                query_address,
                query_coefficients,
                candidates,
                query_index,
                handler,
            )
            if filter_params[FILTER_LIMIT] <= high:
                break
            low, high = high, np.inf

        if postings.min_bias * weight <= filter_params[FILTER_LIMIT]:
            for row in rows:  # gathering has reset their scores
                score_bits[row] = 0
            _add_disjoint_rows(postings, vectors, query_address, score_bits, query_index, handler)
            for row in rows:
                score_bits[row] = _NEGATIVE_ZERO_BITS
        for index in range(0 if is_gathered else len(score_bits)):
            score_bits[index] = _NEGATIVE_ZERO_BITS
