"""Filter and refine for the Euclidean distance between rows with missing values.

The filter computes, in float32, a pair's sum of squared differences and its number of observed
features. Only the rows that it cannot rule out get an exact distance.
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
    I32,
    Lanes,
    Pointer,
    State,
    emit_for,
    make_constant,
    maximum,
    multiply_add,
)
from nearkin.kernels.block_order import find_block_stride_inline
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    STAT_REFINED,
    ResultHandler,
    VectorView,
    add_candidates,
    pop_lowest_bit,
)
from nearkin.utils.arrays import Array, Floats

MAX_CODE = 2.0**50
"""Codes are clipped to this magnitude, which never increases a difference, so sums stay finite."""

_FLOAT32_EPSILON = 2.0**-23
# Rounding to float32 adds at most e = epsilon * |query| to a distance r, besides a relative error.
# The bound uses (r + e)**2 <= (1 + s) * r**2 + (1 + 1 / s) * e**2, which holds for any s > 0.
_RELATIVE_SLACK = 2.0**-10
_UNDERFLOW_SLACK = 2.0**-100


class MaskedCodes(NamedTuple):
    """The stored rows as codes: `(rows - center) * scale`, in float32."""

    blocks: Array
    """Of shape (block_count, feature_count + 1, BLOCK_ROWS): the codes of each feature, with NaN
    for missing values and for padding, and then each row's number of values."""
    center: Floats
    scale: float
    filter_microkernel: int
    gather_microkernel: int


class QueryCodes(NamedTuple):
    """Scratch space for the encoded queries."""

    values: Array
    """float32 of shape (query_count, feature_count), in the order of `feature_offsets`."""
    feature_offsets: Array
    """int32 of the same shape: the offsets within a block of the observed features, then of the
    missing ones."""
    observed_counts: Array
    error_terms: Floats


def compile_filter_microkernel() -> int:
    """Compile `filter_block`, which returns the mask of a block's rows that may be neighbors.

    A row passes if its sum of squares is at most `bound[0] * observed_count + bound[1]`.
    """

    def filter_block(
        block: Lanes,
        query_values: Lanes,
        feature_offsets: Lanes,
        observed_count: Lanes,
        feature_count: Lanes,
        bound: Lanes,
    ) -> Lanes:
        def load_feature(index: Lanes) -> Lanes:
            return Pointer(block, F32).load(Pointer(feature_offsets, I32).load(index), BLOCK_ROWS)

        def add_squares(index: Lanes, totals: Lanes) -> State:
            # As the second operand the codes need no registers, which would spill the totals.
            differences = Pointer(query_values, F32).load(index) - load_feature(index)
            # `maximum` keeps the previous total where a missing value makes the new one NaN.
            return [maximum(multiply_add(differences, differences, totals), totals)]

        def subtract_observed(index: Lanes, counts: Lanes) -> State:
            values = load_feature(index)
            return [counts - (values == values).astype(F32)]

        zeros = make_constant([0.0] * BLOCK_ROWS, F32)
        (totals,) = emit_for(0, observed_count, 1, [zeros], add_squares)
        row_counts = Pointer(block, F32).load(feature_count * BLOCK_ROWS, BLOCK_ROWS)
        (counts,) = emit_for(observed_count, feature_count, 1, [row_counts], subtract_observed)
        limits = multiply_add(counts, Pointer(bound, F32).load(0), Pointer(bound, F32).load(1))
        return ((totals <= limits) & (counts > 0)).to_bitmask()

    return compile_microkernel("filter_masked_block", filter_block)


@inline_function
def _encode_queries(codes: MaskedCodes, queries: Floats, encoded: QueryCodes) -> None:
    feature_count = queries.shape[1]
    for query_index in range(len(queries)):
        observed_count = 0
        missing_index = feature_count
        squared_norm = 0.0
        for feature in range(feature_count):
            code = (queries[query_index, feature] - codes.center[feature]) * codes.scale
            if np.isnan(code):
                missing_index -= 1
                encoded.feature_offsets[query_index, missing_index] = feature * BLOCK_ROWS
                continue
            code = min(max(code, -MAX_CODE), MAX_CODE)
            encoded.values[query_index, observed_count] = code
            encoded.feature_offsets[query_index, observed_count] = feature * BLOCK_ROWS
            observed_count += 1
            squared_norm += code * code
        encoded.observed_counts[query_index] = observed_count
        squared_error = 2 * _FLOAT32_EPSILON**2 * squared_norm
        encoded.error_terms[query_index] = squared_error / _RELATIVE_SLACK + _UNDERFLOW_SLACK


@monomorphic_kernel
def scan_masked(
    vectors: VectorView,
    codes: MaskedCodes,
    queries: Floats,
    encoded: QueryCodes,
    start_block: int,
    stop_block: int,
    handler: ResultHandler,
) -> None:
    """Add the rows of the blocks `start_block:stop_block` that pass the filter as candidates."""
    _encode_queries(codes, queries, encoded)
    feature_count = queries.shape[1]
    bound_ratio = (1 + _RELATIVE_SLACK + (feature_count + 16) * _FLOAT32_EPSILON) / feature_count
    bound = allocate_stack_array(2, np.float32)
    rows = allocate_stack_array(BLOCK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    block_count = stop_block - start_block
    stride = find_block_stride_inline(block_count)
    for step in range(block_count):
        block_index = start_block + step * stride % block_count
        for query_index in range(len(queries)):
            threshold = handler.thresholds[query_index]
            bound[0] = (threshold * codes.scale) ** 2 * bound_ratio
            bound[1] = encoded.error_terms[query_index]
            mask = call_microkernel(
                codes.filter_microkernel,
                get_address(codes.blocks, block_index),
                get_address(encoded.values, query_index),
                get_address(encoded.feature_offsets, query_index),
                encoded.observed_counts[query_index],
                feature_count,
                bound,
            )
            if not mask:
                continue
            count = 0
            while mask:
                lane, mask = pop_lowest_bit(mask)
                rows[count] = block_index * BLOCK_ROWS + lane
                count += 1
            handler.search_stats[STAT_REFINED] += count
            query_address = get_address(queries, query_index)
            mask = call_microkernel(
                codes.gather_microkernel,
                vectors.layout,
                query_address,
                rows,
                count,
                threshold,
                distances,
            )
            if mask:
                add_candidates(handler, vectors, query_index, distances, mask, -1, rows)
