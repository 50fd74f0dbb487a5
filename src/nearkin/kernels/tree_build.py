"""Build the median-split tree that KD-trees and ball trees share.

Each node splits the feature of largest spread at its median (Friedman, Bentley and Finkel, "An
Algorithm for Finding Best Matches in Logarithmic Expected Time", 1977). The tree is implicit: node
i has children 2i + 1 and 2i + 2, and the left child has `row_count // 2` of its rows, so no
pointers or row ranges are stored.
"""

import functools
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
from nearkin.jit.simd import (
    F64,
    I64,
    U32,
    Dtype,
    Lanes,
    Pointer,
    State,
    broadcast,
    clear_lowest_bit,
    count_bits,
    count_trailing_zeros,
    create_low_bit_mask,
    emit_for,
    emit_while,
    make_constant,
    maximum,
    minimum,
    where,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.selection import select_by_rank
from nearkin.utils.arrays import Array, Floats, Ints

MAX_DEPTH = 64
COLUMN_PADDING = 64
"""Microkernels read, and ignore, up to this many values past the end of a column."""

_LANE_COUNT = 8
_MAX_INTERPOLATION_STEPS = 14
_FRAME_SIZE = 4  # a stack frame is (node, start, stop, level_count)
_STACK_SIZE = _FRAME_SIZE * MAX_DEPTH


class ColumnMicrokernels(NamedTuple):
    """Microkernels whose first two arguments are the address and the count of some values."""

    find_min_max: int
    """`(values, count, min_address, max_address)` stores both as float64."""
    count_below: int
    """`(values, count, threshold)` returns the number of values below `threshold`."""
    find_in_range: int
    """`(values, count, low, high, first_row, output)` lists and counts the rows in [low, high)."""


@functools.cache
def compile_column_microkernels(dtype: Dtype) -> ColumnMicrokernels:
    def find_min_max(values: Lanes, count: Lanes, min_address: Lanes, max_address: Lanes) -> None:
        column = Pointer(values, dtype)
        aligned_count = count & -_LANE_COUNT
        is_valid = make_constant(range(_LANE_COUNT), I64) < count - aligned_count
        tail = column.load(aligned_count, _LANE_COUNT)
        initial = where(is_valid, tail, broadcast(column.load(), _LANE_COUNT))

        def add_vector(start: Lanes, minima: Lanes, maxima: Lanes) -> State:
            vector = column.load(start, _LANE_COUNT)
            return minimum(minima, vector), maximum(maxima, vector)

        minima, maxima = emit_for(0, aligned_count, _LANE_COUNT, [initial, initial], add_vector)
        while half := len(minima) // 2:
            minima = minimum(minima[:half], minima[half:])
            maxima = maximum(maxima[:half], maxima[half:])
        Pointer(min_address, F64).store(0, minima.astype(F64))
        Pointer(max_address, F64).store(0, maxima.astype(F64))

    def compute_below_mask(values: Lanes, start: Lanes, threshold: Lanes) -> Lanes:
        """Return a mask of which of the 64 values from `start` are below `threshold`."""
        column = Pointer(values, dtype)
        limit = threshold.view(F64).astype(dtype)
        mask = make_constant(0, I64)
        for offset in range(0, 64, 16):
            mask |= (column.load(start + offset, 16) < limit).to_bitmask() << offset
        return mask

    def count_below(values: Lanes, count: Lanes, threshold: Lanes) -> Lanes:
        def add_block(start: Lanes, total: Lanes) -> State:
            mask = compute_below_mask(values, start, threshold)
            return [total + count_bits(mask & create_low_bit_mask(count - start))]

        return emit_for(0, count, 64, [make_constant(0, I64)], add_block)[0]

    def find_in_range(
        values: Lanes, count: Lanes, low: Lanes, high: Lanes, first_row: Lanes, output: Lanes
    ) -> Lanes:
        def scan_block(start: Lanes, size: Lanes) -> State:
            def append_row(remaining: Lanes, size: Lanes) -> State:
                row = first_row + start + count_trailing_zeros(remaining)
                Pointer(output, U32).store(size, row.astype(U32))
                return clear_lowest_bit(remaining), size + 1

            mask = compute_below_mask(values, start, high) & ~compute_below_mask(values, start, low)
            mask &= create_low_bit_mask(count - start)
            return emit_while([mask, size], lambda remaining, _: remaining != 0, append_row)[1:]

        return emit_for(0, count, 64, [make_constant(0, I64)], scan_block)[0]

    bodies = (find_min_max, count_below, find_in_range)
    return ColumnMicrokernels(
        *(compile_microkernel((body.__name__, dtype), body) for body in bodies)
    )


@inline_function
def _interpolate_median(
    count_below: int, values_address: int, count: int, low: float, high: float
) -> float:
    """Return a value with exactly `count // 2` values below it, by regula falsi on [low, high].

    Returns NaN if the iteration does not converge.
    """
    target_rank = count // 2
    low_rank, high_rank = 0, count
    for _ in range(_MAX_INTERPOLATION_STEPS):
        estimate = low + (high - low) * ((target_rank - low_rank) / (high_rank - low_rank))
        rank = call_microkernel(count_below, values_address, count, estimate)
        if rank == target_rank:
            return estimate
        low, low_rank = (estimate, rank) if rank < target_rank else (low, low_rank)
        high, high_rank = (high, high_rank) if rank < target_rank else (estimate, rank)
    return np.nan


@inline_function
def _find_rows(
    find_in_range: int,
    column: Array,
    start: int,
    stop: int,
    low: float,
    high: float,
    output: Array,
    output_offset: int,
) -> int:
    """List the rows of `start:stop` with values in [low, high), and return their count."""
    values_address = get_address(column, start)
    output_address = get_address(output, output_offset)
    return call_microkernel(
        find_in_range, values_address, stop - start, low, high, start, output_address
    )


@inline_function
def _swap_values(values: Array, left: Array, right: Array, count: int) -> None:
    for index in range(count):
        values[left[index]], values[right[index]] = values[right[index]], values[left[index]]


@kernel
def split_nodes(
    microkernels: ColumnMicrokernels,
    columns: Array,
    row_order: Array,
    axis_scales: Floats,
    leaf_size: int,
    root: tuple[int, int, int],
    level_count: int,
    boxes: Floats,
    split_features: Array,
    split_values: Floats,
    scratch: Floats,
) -> None:
    """Build `level_count` levels of one subtree.

    Parameters
    ----------
    columns : float array of shape (feature_count, row_count + COLUMN_PADDING)
        The transposed rows. Permuted in place.
    row_order : uint32 array of shape (row_count,)
        Permuted in the same way.
    axis_scales : float64 array of shape (feature_count,)
        Multiplies each feature's spread.
    root : tuple of (node, start, stop)
        The subtree's root and its rows.
    boxes : float64 array of shape (node_count, 2 * feature_count)
        Output: each node's lower corner, then its upper corner.
    split_features, split_values : arrays of shape (node_count // 2,)
        Output, for internal nodes.
    scratch : float64 array of shape (stop - start + 2,)
    """
    feature_count = len(columns)
    # The rows of each half that belong in the other half.
    misplaced_rows = scratch.view(np.uint32)
    left, right = misplaced_rows[: len(scratch)], misplaced_rows[len(scratch) :]
    stack = allocate_stack_array(_STACK_SIZE, np.int64)
    stack[0], stack[1], stack[2], stack[3] = root[0], root[1], root[2], level_count
    top = _FRAME_SIZE
    while top:
        top -= _FRAME_SIZE
        node, start, stop, level_count = stack[top], stack[top + 1], stack[top + 2], stack[top + 3]
        box = boxes[node]
        row_count = stop - start
        axis = 0
        max_spread = -1.0
        for feature in range(feature_count):
            call_microkernel(
                microkernels.find_min_max,
                get_address(columns[feature], start),
                row_count,
                get_address(box, feature),
                get_address(box, feature_count + feature),
            )
            spread = (box[feature_count + feature] - box[feature]) * axis_scales[feature]
            if spread > max_spread:
                axis = feature
                max_spread = spread
        if node and node % 2 == 0:  # the parent's split value is its right child's minimum
            parent = node // 2 - 1
            split_values[parent] = box[split_features[parent]]
        if row_count <= leaf_size:
            continue

        column = columns[axis]
        middle = start + row_count // 2
        split_features[node] = axis
        find_in_range = microkernels.find_in_range
        median = _interpolate_median(
            microkernels.count_below,
            get_address(column, start),
            row_count,
            box[axis],
            box[feature_count + axis],
        )
        if np.isnan(median):  # because of ties or outliers
            for offset in range(row_count):
                scratch[offset] = column[np.uint64(start + offset)]
            median = select_by_rank(scratch, row_count, row_count // 2)
        left_count = _find_rows(find_in_range, column, start, middle, median, np.inf, left, 0)
        right_count = _find_rows(find_in_range, column, middle, stop, -np.inf, median, right, 0)
        if left_count != right_count:  # rows that equal the median pad the shorter list
            above = np.float64(np.nextafter(columns.dtype.type(median), columns.dtype.type(np.inf)))
            left_count = _find_rows(find_in_range, column, start, middle, above, np.inf, left, 0)
            if left_count < right_count:
                _find_rows(find_in_range, column, start, middle, median, above, left, left_count)
            else:
                _find_rows(find_in_range, column, middle, stop, median, above, right, right_count)
        swap_count = max(left_count, right_count)
        _swap_values(row_order, left, right, swap_count)
        for feature in range(feature_count):
            _swap_values(columns[feature], left, right, swap_count)

        if level_count > 1:
            stack[top], stack[top + 1], stack[top + 2] = 2 * node + 2, middle, stop
            stack[top + 4], stack[top + 5], stack[top + 6] = 2 * node + 1, start, middle
            stack[top + 3] = stack[top + 7] = level_count - 1
            top += 2 * _FRAME_SIZE


@kernel
def compute_ball_radii(microkernel: int, layout: Ints, row_ranges: Ints, balls: Floats) -> None:
    """Set each ball's radius to the largest distance from its center to one of its rows.

    Parameters
    ----------
    microkernel, layout
        Of a `DistanceComputer`, for consecutive rows.
    row_ranges : int64 array of shape (node_count, 2)
    balls : float64 array of shape (node_count, feature_count + 1)
        Each center, then the radius to set.
    """
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    for node in range(len(balls)):
        radius = 0.0
        for start in range(row_ranges[node, 0], row_ranges[node, 1], BLOCK_ROWS):
            count = min(BLOCK_ROWS, row_ranges[node, 1] - start)
            center_address = get_address(balls, node)
            call_microkernel(microkernel, layout, center_address, start, count, np.inf, distances)
            for offset in range(count):
                radius = max(radius, abs(distances[offset]))
        balls[node, -1] = radius
