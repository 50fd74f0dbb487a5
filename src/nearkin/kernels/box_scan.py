"""Search a small table for many neighbors, with few unpredictable branches.

Rows are stored in float32, in blocks that are the leaves of a KD-tree. A query computes its
distance to every block's bounding box, and then to the rows of the nearest blocks. Bisection finds
a *limit* that about k rows are within, and only those rows are refined. A tree search would instead
insert several times k rows, one leaf at a time.

An *approximate distance* is the float32 sum of the squared or absolute differences. Rounding is
monotonic, so a box's is at most that of any row in it. NaN pads blocks, and passes no comparison.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    kernel,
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
    broadcast,
    count_bits,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    sum_lanes,
    where,
)
from nearkin.jit.structs import Struct, int64_field, pointer_field
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    STAT_CANDIDATES,
    STAT_NODES,
    STAT_REFINED,
    ResultHandler,
    VectorView,
    add_candidates,
    compute_pruning_radius,
    shrink_reservoir,
)
from nearkin.kernels.sorting import partition_entries
from nearkin.utils.arrays import Array, Floats, Ints

BLOCK_SIZE = 32
MAX_FEATURES = 128
SET_BIT_INDICES = np.argsort(
    ~np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    kind="stable",
).astype(np.uint8)
"""For each byte, the indices of its set bits, and then those of the others."""

_LANE_COUNT = 8
_MAX_BISECTION_STEPS = 24
_MIN_BISECTION_WIDTH = 1 / 128  # relative; ties can keep the count above its target
_ROWS_PER_INITIAL_BLOCK = 12  # requested rows, for each block that gives the first limit
_FLOAT32_EPSILON = 2.0**-23

# Indices into the float64 array `request` of the `select_rows` microkernel.
_REQUEST_SIZE = 4
_COVERED_LIMIT, _LIMIT, _ROW_TARGET, _SCANNED_COUNT = range(_REQUEST_SIZE)


class Blocks(Struct):
    feature_count: Lanes = int64_field()
    row_count: Lanes = int64_field()
    box_count: Lanes = int64_field()
    """Padded to a multiple of `BLOCK_SIZE`."""
    rows: Pointer = pointer_field(F32)
    """Shape (block_count, feature_count, BLOCK_SIZE)."""
    lower_corners: Pointer = pointer_field(F32)
    upper_corners: Pointer = pointer_field(F32)
    """In the layout of `rows`, with a row for each box."""
    set_bit_indices: Pointer = pointer_field(U8)


class BoxScanParams(NamedTuple):
    select_microkernel: int
    blocks_address: int
    gather_microkernel: int
    row_count: int
    is_squared: bool
    center: Floats
    axis_scales: Floats
    """`Blocks.rows` holds `(row - center) * axis_scales`."""
    distance_scale: float
    """Converts the lower-bound norm to the unit of `Blocks.rows`."""


def _bisect_limit(values: Pointer, count: Lanes, target: Lanes, high: Lanes) -> Lanes:
    """Lower `high` as long as at least `target` of the `count` `values` are within it."""

    def halve_interval(low: Lanes, high: Lanes, remaining_steps: Lanes) -> State:
        middle = (low + high) * 0.5

        def count_block(start: Lanes, counts: Lanes) -> State:
            return [counts + (values.load(start, BLOCK_SIZE) <= middle).astype(I32)]

        zeros = make_constant([0] * BLOCK_SIZE, I32)
        within_count = sum_lanes(emit_for(0, count, BLOCK_SIZE, [zeros], count_block)[0])
        surplus = within_count.astype(I64) - target
        is_done = (surplus >= 0) & (surplus <= (target >> 4) + 1)
        is_done |= high - low <= high * _MIN_BISECTION_WIDTH
        low = where(surplus >= 0, low, middle)
        high = where(surplus >= 0, middle, high)
        return low, high, where(is_done, 0, remaining_steps - 1)

    state = [make_constant(0, F32), high, make_constant(_MAX_BISECTION_STEPS, I64)]
    return emit_while(state, lambda low, high, steps: steps > 0, halve_interval)[1]


def _find_limit(values: Pointer, count: Lanes, target: Lanes) -> Lanes:
    """Return a limit that about `target` of the `values` are within, or all if there are fewer."""

    def update_maxima(start: Lanes, maxima: Lanes) -> State:
        return [maximum(values.load(start, BLOCK_SIZE), maxima)]

    zeros = make_constant([0] * BLOCK_SIZE, F32)
    (maxima,) = emit_for(0, count, BLOCK_SIZE, [zeros], update_maxima)
    return _bisect_limit(values, count, target, reduce_lanes(maximum, maxima))


def _append_indices(
    blocks: Blocks, is_selected: Lanes, first_index: Lanes, output: Pointer, count: Lanes
) -> Lanes:
    """Append `first_index` plus each selected lane's index to `output`; return the new count."""
    for start in range(0, BLOCK_SIZE, _LANE_COUNT):
        mask = is_selected[start : start + _LANE_COUNT].to_bitmask()
        lanes = blocks.set_bit_indices.load(mask * _LANE_COUNT, _LANE_COUNT).astype(I32)
        output.store(count, lanes + (first_index + start).astype(I32))
        count += count_bits(mask)
    return count


def compile_select_microkernel(is_squared: bool) -> int:
    """Compile `select_rows(blocks, query, request, scratch, selected_rows) -> count`.

    It lowers the request's `_LIMIT` to about the `_ROW_TARGET`-th approximate distance, and lists
    the rows above `_COVERED_LIMIT` and within that limit.
    """

    def select_rows(
        address: Lanes, query: Lanes, request_address: Lanes, scratch: Lanes, selected_rows: Lanes
    ) -> Lanes:
        blocks = Blocks(address)
        feature_count = blocks.feature_count
        box_count = blocks.box_count
        request = Pointer(request_address, F64)
        row_target = request.load(_ROW_TARGET).astype(I64)
        max_limit = request.load(_LIMIT).astype(F32)
        box_distances = Pointer(scratch, F32)
        scanned_blocks = (box_distances + box_count).view(I32)
        distances = box_distances + 2 * box_count + BLOCK_SIZE
        zero = make_constant(0, I64)

        def compute_distances(load_point: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
            def add_feature(feature: Lanes, sums: Lanes) -> State:
                value = broadcast(Pointer(query, F32).load(feature), BLOCK_SIZE)
                difference = value - load_point(feature * BLOCK_SIZE, value)
                if is_squared:
                    return [multiply_add(difference, difference, sums)]
                return [sums + abs(difference)]

            zeros = make_constant([0] * BLOCK_SIZE, F32)
            return emit_for(0, feature_count, 1, [zeros], add_feature)[0]

        def store_box_distances(start: Lanes) -> None:
            lower = blocks.lower_corners + start * feature_count
            upper = blocks.upper_corners + start * feature_count

            def load_nearest_point(offset: Lanes, value: Lanes) -> Lanes:
                clamped = maximum(value, lower.load(offset, BLOCK_SIZE))
                return minimum(clamped, upper.load(offset, BLOCK_SIZE))

            box_distances.store(start, compute_distances(load_nearest_point))

        def scan_blocks(low: Lanes, high: Lanes, scanned_count: Lanes) -> Lanes:
            """Scan the blocks whose boxes are above `low` and within `high`."""

            def list_blocks(start: Lanes, count: Lanes) -> State:
                values = box_distances.load(start, BLOCK_SIZE)
                is_selected = (values > low) & (values <= high)
                return [_append_indices(blocks, is_selected, start, scanned_blocks, count)]

            def scan_block(index: Lanes) -> None:
                block = scanned_blocks.load(index).astype(I64)
                rows = blocks.rows + block * BLOCK_SIZE * feature_count
                values = compute_distances(lambda offset, _: rows.load(offset, BLOCK_SIZE))
                distances.store(index * BLOCK_SIZE, values)

            (count,) = emit_for(0, box_count, BLOCK_SIZE, [scanned_count], list_blocks)
            emit_for(scanned_count, count, 1, [], scan_block)
            return count

        def scan_nearest_blocks() -> State:
            block_target = (row_target.astype(F32) / _ROWS_PER_INITIAL_BLOCK).astype(I64) + 2
            box_limit = _find_limit(box_distances, box_count, block_target)
            count = scan_blocks(make_constant(-math.inf, F32), box_limit, zero)
            limit = minimum(_find_limit(distances, count * BLOCK_SIZE, row_target), max_limit)
            count = scan_blocks(box_limit, limit, count)
            return count, _bisect_limit(distances, count * BLOCK_SIZE, row_target, limit)

        emit_for(0, box_count, BLOCK_SIZE, [], store_box_distances)
        scanned_count, limit = emit_if(
            row_target < blocks.row_count,
            scan_nearest_blocks,
            lambda: [scan_blocks(make_constant(-math.inf, F32), max_limit, zero), max_limit],
        )
        request.store(_LIMIT, limit.astype(F64))
        request.store(_SCANNED_COUNT, scanned_count.astype(F64))
        covered_limit = request.load(_COVERED_LIMIT).astype(F32)

        def list_rows(index: Lanes, count: Lanes) -> State:
            values = distances.load(index * BLOCK_SIZE, BLOCK_SIZE)
            is_selected = (values > covered_limit) & (values <= limit)
            first_row = scanned_blocks.load(index) * BLOCK_SIZE
            output = Pointer(selected_rows, I32)
            return [_append_indices(blocks, is_selected, first_row, output, count)]

        return emit_for(0, scanned_count, 1, [zero], list_rows)[0]

    return compile_microkernel(("box_scan", is_squared), select_rows)


@inline_function
def _compute_required_limit(
    params: BoxScanParams, vectors: VectorView, threshold: float, query_norm: float
) -> float:
    """Return a float32 bound on the approximate distance of any row within `threshold`."""
    radius = max(compute_pruning_radius(vectors, threshold), 0.0) * params.distance_scale
    # Rounding a coordinate moves it in proportion to its size. The last term covers underflow.
    radius += _FLOAT32_EPSILON * (2 * query_norm + radius) + 1e-18
    limit = radius * radius if params.is_squared else radius
    limit *= 1 + (len(params.center) + 8) * _FLOAT32_EPSILON
    return float(np.float32(limit)) if limit < 1e38 else np.inf


@monomorphic_kernel
def scan_boxes(
    params: BoxScanParams,
    vectors: VectorView,
    queries: Floats,
    scratch: Array,
    selected_rows: Array,
    handler: ResultHandler,
) -> None:
    """Add the rows that may be neighbors as candidates.

    Parameters
    ----------
    queries : float64 array of shape (query_count, feature_count)
    scratch : float32 array of shape (2 * box_count + (block_count + 1) * BLOCK_SIZE,)
    selected_rows : int32 array of shape ((block_count + 1) * BLOCK_SIZE,)
        Scratch space.
    """
    point = allocate_stack_array(MAX_FEATURES, np.float32)
    request = allocate_stack_array(_REQUEST_SIZE, np.float64)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    for query_index in range(len(queries)):
        query_address = get_address(queries, query_index)
        query_norm = 0.0  # Manhattan, which bounds the Euclidean norm too
        for feature in range(queries.shape[1]):
            value = queries[query_index, feature] - params.center[feature]
            value *= params.axis_scales[feature]
            point[feature] = value if abs(value) < 1e30 else 0.0
            query_norm += abs(value) if abs(value) < 1e30 else np.inf
        row_target = handler.k + (len(handler.excluded_groups) > 0) if handler.k else np.inf
        covered_limit = -np.inf
        while True:
            threshold = handler.thresholds[query_index]
            required_limit = _compute_required_limit(params, vectors, threshold, query_norm)
            if covered_limit >= required_limit:
                break
            request[_COVERED_LIMIT] = covered_limit
            request[_LIMIT] = required_limit
            is_bounded = covered_limit > -np.inf and threshold < np.inf
            request[_ROW_TARGET] = min(np.inf if is_bounded else row_target, params.row_count)
            count = call_microkernel(
                params.select_microkernel,
                params.blocks_address,
                point,
                request,
                scratch,
                selected_rows,
            )
            for start in range(0, count, BLOCK_ROWS):
                rows = selected_rows[start:]
                mask = call_microkernel(
                    params.gather_microkernel,
                    vectors.layout,
                    query_address,
                    rows,
                    min(count - start, BLOCK_ROWS),
                    handler.thresholds[query_index],
                    distances,
                )
                add_candidates(handler, vectors, query_index, distances, mask, np.int64(-1), rows)
            shrink_reservoir(handler, query_index)
            handler.search_stats[STAT_NODES] += 1
            handler.search_stats[STAT_CANDIDATES] += int(request[_SCANNED_COUNT]) * BLOCK_SIZE
            handler.search_stats[STAT_REFINED] += count
            covered_limit = max(covered_limit, request[_LIMIT])
            row_target *= 4  # for another pass, if filters have left fewer than k rows


@kernel
def order_rows(points: Array, order: Ints, values: Floats) -> None:
    """Permute `order` to the leaf order of a KD-tree whose leaves are aligned blocks.

    Parameters
    ----------
    points : float32 array of shape (row_count, feature_count)
    values : array of shape (row_count,)
        Scratch space.
    """
    feature_count = points.shape[1]
    sums = allocate_stack_array(MAX_FEATURES, np.float32)
    squares = allocate_stack_array(MAX_FEATURES, np.float32)
    stack = allocate_stack_array(128, np.int64)  # of (start, stop) pairs
    stack[0], stack[1] = 0, len(order)
    stack_size = 2
    while stack_size:
        stack_size -= 2
        start, stop = stack[stack_size], stack[stack_size + 1]
        if stop - start <= BLOCK_SIZE:
            continue
        for feature in range(feature_count):
            sums[feature] = squares[feature] = 0
        origin = points[order[start]]
        stride = (stop - start) // BLOCK_SIZE
        for index in range(BLOCK_SIZE):
            point = points[order[start + index * stride]]
            for feature in range(feature_count):
                difference = point[feature] - origin[feature]
                sums[feature] += difference
                squares[feature] += difference * difference
        axis = 0
        for feature in range(feature_count):
            squares[feature] -= sums[feature] * sums[feature] / BLOCK_SIZE
            axis = feature if squares[feature] > squares[axis] else axis
        for index in range(start, stop):
            values[index] = points[order[index], axis]
        middle = start + (stop - start + BLOCK_SIZE - 1) // BLOCK_SIZE // 2 * BLOCK_SIZE
        stack[stack_size + 1] = stack[stack_size + 2] = middle
        stack[stack_size + 3] = stop
        stack_size += 4
        while start < middle < stop:
            pivot_index = partition_entries(values, order, start, stop)
            start, stop = (pivot_index + 1, stop) if pivot_index < middle else (start, pivot_index)
