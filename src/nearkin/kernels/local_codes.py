"""Microkernels that compare a few hundred rows with nearby queries, in 8 bits around a center.

A *point* is a row in the space of its metric's lower-bound norm, minus a center, in float32. Each
point is scaled to a fixed norm before it is rounded, so the error of a squared distance is about
0.5% of the product of the two points' norms. It follows the local density of the data, however far
that is from the origin. The distances are estimates, not bounds.

A *block* holds the codes of `BLOCK_SIZE` rows: three vectors of terms, then one vector for each
step of four features. A *query record* has four float32 terms, then its codes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    F32,
    F64,
    I16,
    I32,
    I64,
    U8,
    U16,
    Dtype,
    Lanes,
    Pointer,
    State,
    broadcast,
    emit_for,
    emit_if,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    round_to_int32,
    sqrt,
    sum_lanes,
)
from nearkin.jit.structs import Struct, int64_field, pointer_field
from nearkin.kernels.integer_simd import (
    VECTOR_BYTES,
    multiply_add_byte_pairs,
    multiply_add_word_pairs,
)
from nearkin.kernels.pairs import create_row_loader
from nearkin.utils.arrays import Array, Floats, divide_round_up

BLOCK_SIZE = 16
GROUP_SIZE = 5
"""The number of queries whose totals fit in AVX2's registers."""
POINT_ALIGNMENT = 16
"""Points are padded with zeros to a multiple of this many features."""

# Indices into a query record.
QUERY_TERM_COUNT = 4
QUERY_BASE = 0  # a term of each of its distances
QUERY_SCALE = 1
QUERY_THRESHOLD = 2

# An event is `first_row << 32 | query << 16 | mask`, with a bit for each row.
EVENT_ROW_SHIFT = 32
EVENT_QUERY_SHIFT = 16
EVENT_FIELD_MASK = 0xFFFF

# Byte offsets into a block.
BLOCK_BASES, BLOCK_SCALES, BLOCK_CORRECTIONS, BLOCK_CODES = range(0, 4 * VECTOR_BYTES, VECTOR_BYTES)
_FEATURES_PER_STEP = 4
_MAX_CODE = 90  # so that the sum of two products, with the query's zero point, fits 16 bits
_MAX_SQUARED_CODE_NORM = 178**2  # so that a dot product does
_MAX_COORDINATE = 1e15  # so that a squared distance fits float32
_PREFETCH_DISTANCE = 6
_CACHE_LINE_BYTES = 64


class LocalScanParams(Struct):
    rows: Lanes = int64_field()
    row_scales: Lanes = int64_field()
    """0 if there are none."""
    axis_scales: Pointer = pointer_field(F64)
    feature_count: Lanes = int64_field()
    row_bytes: Lanes = int64_field()
    block_bytes: Lanes = int64_field()
    padded_count: Lanes = int64_field()
    queries: Pointer = pointer_field(F32)
    distances: Pointer = pointer_field(F32)
    distance_stride: Lanes = int64_field()
    query_events: Pointer = pointer_field(I64)
    row_events: Pointer = pointer_field(I64)


type DistanceEmitter = Callable[[Pointer, list[Pointer], Lanes], State]


class Codec(NamedTuple):
    """The microkernels of one norm. Each takes the address of `LocalScanParams` first."""

    encode_blocks: int
    """`(points, count, blocks, margin)`: `margin` lowers distances, in units of their error."""
    encode_query: int
    """`(point, record, blocks)`: encodes a point for a scan of `blocks`."""
    scan_blocks: int
    """`(blocks, block_count, query_count, row_thresholds, query_addresses)`: fills `distances`.

    With events, it lists the distances below their query's threshold in `query_events`, and those
    below their row's in `row_events`. It returns the two counts, the latter in the high 32 bits.
    `query_addresses` has, for each query, a bit set of the rows that get no events, and then, for
    each query, a stored row to prefetch.
    """


class LocalScan(NamedTuple):
    """The scratch memory of one thread."""

    params: int
    rows_address: int
    row_bytes: int
    center_rows: int
    """`(params, positions, count, center, points)`: stores the rows at the int32 `positions`."""
    codec: Codec
    """Euclidean, without events."""
    points: Array
    totals: Floats
    blocks: Array
    queries: Array
    distances: Array
    query_events: Array
    row_events: Array


def get_block_bytes(feature_count: int) -> int:
    """Return the size of a block, with an even number of steps for the Manhattan codes."""
    return BLOCK_CODES + 2 * VECTOR_BYTES * divide_round_up(feature_count, 2 * _FEATURES_PER_STEP)


def _locate_row(params: LocalScanParams, dtype: Dtype, position: Lanes) -> Pointer:
    return Pointer(params.rows, dtype) + position.astype(I64) * params.feature_count


def _create_scaled_loader(
    params: LocalScanParams, dtype: Dtype, position: Lanes
) -> Callable[[Lanes, int], Lanes]:
    """Return a function that loads a row's values in float64, times its row scale."""
    load_values = create_row_loader(_locate_row(params, dtype, position))
    (row_scale,) = emit_if(
        params.row_scales != 0,
        lambda: [Pointer(params.row_scales, F64).load(position)],
        lambda: [make_constant(1, F64)],
    )
    return lambda feature, lane_count: load_values(feature, lane_count) * row_scale


def _emit_feature_loop(feature_count: Lanes, step: Callable[[Lanes, int], None]) -> None:
    """Emit `step(feature, lane_count)` for vectors of features, then for the remaining ones."""
    emit_for(0, feature_count & -8, 8, [], lambda feature: step(feature, 8))
    emit_for(feature_count & -8, feature_count, 1, [], lambda feature: step(feature, 1))


def compile_center_rows(dtype: Dtype) -> int:
    def center_rows(
        address: Lanes, positions: Lanes, count: Lanes, center: Lanes, points: Lanes
    ) -> None:
        params = LocalScanParams(address)
        axis_scales = params.axis_scales

        def center_row(index: Lanes) -> None:
            prefetch_position = Pointer(positions, I32).load(
                minimum(index + _PREFETCH_DISTANCE, count - 1)
            )
            prefetch_row = _locate_row(params, dtype, prefetch_position)
            load_values = _create_scaled_loader(params, dtype, Pointer(positions, I32).load(index))
            point = Pointer(points, F32) + index * params.padded_count

            def center_values(feature: Lanes, lane_count: int) -> None:
                (prefetch_row + feature).prefetch()
                scaled = load_values(feature, lane_count) * axis_scales.load(feature, lane_count)
                values = (scaled - Pointer(center, F64).load(feature, lane_count)).astype(F32)
                point.store(feature, minimum(maximum(values, -_MAX_COORDINATE), _MAX_COORDINATE))

            _emit_feature_loop(params.feature_count, center_values)

        emit_for(0, count, 1, [], center_row)

    return compile_microkernel(("center_rows", dtype), center_rows)


def compile_load_query(dtype: Dtype) -> int:
    """Compile `load_query(params, position, query)`, with the bits of `Queries.from_rows`."""

    def load_query(address: Lanes, position: Lanes, query: Lanes) -> None:
        params = LocalScanParams(address)
        load_values = _create_scaled_loader(params, dtype, position)

        def store_values(feature: Lanes, lane_count: int) -> None:
            Pointer(query, F64).store(feature, load_values(feature, lane_count))

        _emit_feature_loop(params.feature_count, store_values)

    return compile_microkernel(("load_query", dtype), load_query)


def _count_steps(params: LocalScanParams) -> Lanes:
    return (params.feature_count + (_FEATURES_PER_STEP - 1)) >> 2


def _emit_quantize(
    params: LocalScanParams,
    point: Pointer,
    store_codes: Callable[[Lanes, Lanes], None],
) -> tuple[Lanes, Lanes]:
    """Pass each vector of int32 codes to `store_codes`; return the squared norm and the scale."""
    padded_count = params.padded_count

    def add_values(feature: Lanes, squares: Lanes, magnitudes: Lanes) -> State:
        values = point.load(feature, POINT_ALIGNMENT)
        magnitudes = maximum(magnitudes, abs(values))
        return [multiply_add(values, values, squares), magnitudes]

    zeros = make_constant([0] * POINT_ALIGNMENT, F32)
    squares, magnitudes = emit_for(0, padded_count, POINT_ALIGNMENT, [zeros, zeros], add_values)
    squared_norm = sum_lanes(squares)
    rounding_variance = minimum(params.feature_count.astype(F32) * (1 / 12), 8192)
    norm_scale = sqrt(squared_norm / (_MAX_SQUARED_CODE_NORM - rounding_variance))
    scale = maximum(maximum(reduce_lanes(maximum, magnitudes) * (1 / _MAX_CODE), 1e-18), norm_scale)
    inverse_scale = 1 / scale

    def round_values(feature: Lanes) -> None:
        store_codes(feature, round_to_int32(point.load(feature, POINT_ALIGNMENT) * inverse_scale))

    emit_for(0, padded_count, POINT_ALIGNMENT, [], round_values)
    return squared_norm, scale


def _encode_query(address: Lanes, point: Lanes, record: Lanes) -> None:
    terms = Pointer(record, F32)
    codes = (terms + QUERY_TERM_COUNT).view(U8)
    squared_norm, scale = _emit_quantize(
        LocalScanParams(address),
        Pointer(point, F32),
        lambda feature, values: codes.store(feature, (values + _MAX_CODE).astype(U8)),
    )
    terms.store(QUERY_BASE, squared_norm)
    terms.store(QUERY_SCALE, scale * -2)


def _encode_blocks(
    address: Lanes, points: Lanes, count: Lanes, blocks: Lanes, margin: Lanes
) -> None:
    params = LocalScanParams(address)
    step_count = _count_steps(params)
    # Rounding adds a variance of 1/12 for each unit of the two codes' squared norms.
    integer_margin = (margin.view(F64) * (_MAX_SQUARED_CODE_NORM / 6) ** 0.5).astype(I16)

    def encode_block(first_row: Lanes) -> None:
        block = Pointer(blocks, U8) + (first_row >> 4) * params.block_bytes
        words = (block + BLOCK_CODES).view(I32)
        (block + BLOCK_BASES).view(F32).store(0, make_constant([np.inf] * BLOCK_SIZE, F32))
        (block + BLOCK_SCALES).view(F32).store(0, make_constant([0] * BLOCK_SIZE, F32))

        def encode_row(lane: Lanes) -> None:
            point = Pointer(points, F32) + (first_row + lane) * params.padded_count

            def store_codes(feature: Lanes, values: Lanes) -> None:
                steps = values.astype(U8).view(I32)
                # In reverse, so that the last real step overwrites the padding clamped onto it.
                for index in reversed(range(len(steps))):
                    step = minimum((feature >> 2) + index, step_count - 1)
                    words.store(step * BLOCK_SIZE + lane, steps[index])

            squared_norm, scale = _emit_quantize(params, point, store_codes)
            (block + BLOCK_BASES).view(F32).store(lane, squared_norm)
            (block + BLOCK_SCALES).view(F32).store(lane, scale)

        emit_for(0, minimum(count - first_row, BLOCK_SIZE), 1, [], encode_row)
        zero_points = make_constant([_MAX_CODE] * VECTOR_BYTES, U8)

        def cancel_zero_point(step: Lanes, total: Lanes) -> State:
            codes = block.load(step * VECTOR_BYTES + BLOCK_CODES, VECTOR_BYTES)
            return [total - multiply_add_byte_pairs(zero_points, codes)]

        initial = broadcast(integer_margin >> 1, 2 * BLOCK_SIZE)
        (corrections,) = emit_for(0, step_count, 1, [initial], cancel_zero_point)
        (block + BLOCK_CORRECTIONS).view(I16).store(0, corrections)

    emit_for(0, count, BLOCK_SIZE, [], encode_block)


def _emit_dot_distances(block: Pointer, records: list[Pointer], step_count: Lanes) -> State:
    """Return each query's squared distances to a block.

    A row has two 16-bit totals. They may wrap, but their final values fit.
    """

    def add_step(step: Lanes, *totals: Lanes) -> State:
        codes = block.load(step * VECTOR_BYTES + BLOCK_CODES, VECTOR_BYTES)
        words = [record.view(I32).load(step + QUERY_TERM_COUNT) for record in records]
        return [
            total + multiply_add_byte_pairs(broadcast(word, BLOCK_SIZE).view(U8), codes)
            for total, word in zip(totals, words, strict=True)
        ]

    corrections = (block + BLOCK_CORRECTIONS).view(I16).load(0, 2 * BLOCK_SIZE)
    totals = emit_for(0, step_count, 1, [corrections] * len(records), add_step)
    squared_norms = (block + BLOCK_BASES).view(F32).load(0, BLOCK_SIZE)
    scales = (block + BLOCK_SCALES).view(F32).load(0, BLOCK_SIZE)
    ones = make_constant([1] * 2 * BLOCK_SIZE, I16)
    return [
        multiply_add(
            multiply_add_word_pairs(total, ones).astype(F32) * scales,
            record.load(QUERY_SCALE),
            squared_norms + record.load(QUERY_BASE),
        )
        for total, record in zip(totals, records, strict=True)
    ]


def compile_scan(name: str, emit_distances: DistanceEmitter, has_events: bool) -> int:
    def scan_blocks(
        address: Lanes,
        blocks: Lanes,
        block_count: Lanes,
        query_count: Lanes,
        row_thresholds: Lanes,
        query_addresses: Lanes,
    ) -> Lanes:
        params = LocalScanParams(address)
        step_count = _count_steps(params)
        record_size = (params.padded_count >> 2) + QUERY_TERM_COUNT
        records = [params.queries + record_size * index for index in range(GROUP_SIZE)]
        outputs = [params.distances + params.distance_stride * index for index in range(GROUP_SIZE)]
        events = params.query_events, params.row_events
        addresses = Pointer(query_addresses, I64)
        block_bytes = params.block_bytes
        last_prefetch_offset = params.row_bytes - 1

        def scan_block(block_index: Lanes, *initial_counts: Lanes, group_size: int) -> State:
            block = Pointer(blocks, U8) + block_index * block_bytes
            first_row = block_index * BLOCK_SIZE
            counts = list(initial_counts)
            for index, distances in enumerate(
                emit_distances(block, records[:group_size], step_count)
            ):
                outputs[index].store(first_row, distances)
                if not has_events:
                    continue
                prefetch_row = Pointer(addresses.load(GROUP_SIZE + index), U8)
                for line in range(2):
                    offset = (block_index * 2 + line) * _CACHE_LINE_BYTES
                    (prefetch_row + minimum(offset, last_prefetch_offset)).prefetch()
                thresholds = Pointer(row_thresholds, F32).load(first_row, BLOCK_SIZE)
                skipped = Pointer(addresses.load(index), U16).load(block_index)
                masks = (
                    (distances < records[index].load(QUERY_THRESHOLD)).to_bitmask(),
                    (distances < thresholds).to_bitmask() & ~skipped.astype(I64),
                )
                location = (first_row << EVENT_ROW_SHIFT) | (index << EVENT_QUERY_SHIFT)
                for side, mask in enumerate(masks):
                    events[side].store(counts[side], location | mask)
                    counts[side] += (mask != 0).astype(I64)
            return counts

        def scan_group(group_size: int) -> State:
            def scan_all() -> State:
                step = partial(scan_block, group_size=group_size)
                return emit_for(0, block_count, 1, [make_constant(0, I64)] * 2, step)

            if group_size == 1:
                return scan_all()
            return emit_if(query_count == group_size, scan_all, partial(scan_group, group_size - 1))

        query_event_count, row_event_count = scan_group(GROUP_SIZE)
        return (row_event_count << 32) | query_event_count

    return compile_microkernel(("scan_local_blocks", name, has_events), scan_blocks)


def compile_euclidean_codec(has_events: bool) -> Codec:
    """Return the microkernels for squared Euclidean distances."""
    return Codec(
        compile_microkernel("encode_local_blocks", _encode_blocks),
        compile_microkernel("encode_local_query", _encode_query),
        compile_scan("euclidean", _emit_dot_distances, has_events),
    )
