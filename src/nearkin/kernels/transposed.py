"""Blocks of rows in column-major order, so that one vector holds one feature of many rows.

A distance then needs no type conversion and no horizontal sum, which amortizes the copy after a
few queries. A block has `TRANSPOSED_BLOCK_SIZE` float64 values for each feature, followed by as
many row scales.
"""

import math

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, monomorphic_kernel
from nearkin.jit.simd import (
    F64,
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    concatenate,
    emit_for,
    has_target_feature,
    minimum,
)
from nearkin.kernels.distance import DistanceKernel, emit_distance_block
from nearkin.kernels.pairs import LANE_COUNT, ColumnMajorPair
from nearkin.utils.arrays import Array, Floats, Ints, allocate_aligned

TRANSPOSED_BLOCK_SIZE = 16

# Indices into `TransposedBuffer.layout`.
_LAYOUT_SIZE = 6
_BLOCKS, _FIRST_ROW, _FEATURE_COUNT, _PARAMETERS, _ROWS, _ROW_SCALES = range(_LAYOUT_SIZE)


def _locate_row(layout: Lanes, row_index: Lanes) -> Pointer:
    """Return the location in the buffer of a stored row's first feature."""
    words = Pointer(layout, I64)
    offset = row_index - words.load(_FIRST_ROW)
    block_start = (offset & -TRANSPOSED_BLOCK_SIZE) * (words.load(_FEATURE_COUNT) + 1)
    start = block_start + (offset & (TRANSPOSED_BLOCK_SIZE - 1))
    return Pointer(words.load(_BLOCKS), F64) + start


def _transpose_4x4(rows: State) -> State:
    interleaved = [
        concatenate(rows[start : start + 2], indices)
        for indices in ([0, 4, 2, 6], [1, 5, 3, 7])
        for start in (0, 2)
    ]
    return [
        concatenate(interleaved[start : start + 2], indices)
        for indices in ([0, 1, 4, 5], [2, 3, 6, 7])
        for start in (0, 2)
    ]


def _compile_transpose_microkernel(dtype: Dtype, has_row_scales: bool) -> int:
    def transpose_rows(layout: Lanes, stop: Lanes) -> None:
        words = Pointer(layout, I64).load(0, _LAYOUT_SIZE)
        start = words[_FIRST_ROW]
        feature_count = words[_FEATURE_COUNT]
        values = Pointer(words[_ROWS], dtype)

        def transpose_group(first_row: Lanes) -> None:
            # The last row pads its block, so that no lane holds a denormal or takes a slow path.
            indices = [minimum(first_row + lane, stop - 1) for lane in range(LANE_COUNT)]
            rows = [values + index * feature_count for index in indices]
            output = _locate_row(layout, first_row)

            def transpose_square(feature_start: Lanes) -> None:
                feature = minimum(feature_start, feature_count - LANE_COUNT)
                square = [row.load(feature, LANE_COUNT).astype(F64) for row in rows]
                for offset, column in enumerate(_transpose_4x4(square)):
                    output.store((feature + offset) * TRANSPOSED_BLOCK_SIZE, column)

            emit_for(0, feature_count, LANE_COUNT, [], transpose_square)
            if has_row_scales:
                row_scales = Pointer(words[_ROW_SCALES], F64)
                offset = feature_count * TRANSPOSED_BLOCK_SIZE
                output.store(offset, concatenate([row_scales.load(index) for index in indices]))

        padded_count = (stop - start + TRANSPOSED_BLOCK_SIZE - 1) & -TRANSPOSED_BLOCK_SIZE
        emit_for(start, start + padded_count, LANE_COUNT, [], transpose_group)

    return compile_microkernel(("transpose_rows", dtype, has_row_scales), transpose_rows)


def _compile_distance_microkernel(formula: DistanceKernel) -> int:
    """Compile the equivalent of `DistanceComputer`'s microkernel; `rows` must start a block."""

    def measure_transposed(
        layout: Lanes, query: Lanes, rows: Lanes, count: Lanes, threshold: Lanes, output: Lanes
    ) -> Lanes:
        words = Pointer(layout, I64)
        feature_count = words.load(_FEATURE_COUNT)
        stride = TRANSPOSED_BLOCK_SIZE if has_target_feature("avx512f") else 2 * LANE_COUNT
        parameters = Pointer(words.load(_PARAMETERS), F64)
        bound_formula = formula.bind_parameters(parameters, feature_count)

        def compute_distances(offset: Lanes) -> Lanes:
            block = _locate_row(layout, rows + offset)

            def load_column(feature: Lanes) -> Lanes:
                return block.load(feature * TRANSPOSED_BLOCK_SIZE, stride)

            pair = ColumnMajorPair(Pointer(query, F64), load_column, feature_count)
            pair.row_scales = load_column(feature_count)
            return bound_formula.measure(pair)

        return emit_distance_block(compute_distances, count, stride, threshold, output)

    return formula.compile_specialized("measure_transposed", measure_transposed)


@monomorphic_kernel
def _call_transpose(microkernel: int, layout: Ints, stop: int) -> None:
    call_microkernel(microkernel, layout, stop)


class TransposedBuffer:
    """A buffer for up to `capacity` consecutive dense `rows`, of at least four features."""

    def __init__(
        self, formula: DistanceKernel, rows: Array, row_scales: Floats | None, capacity: int
    ) -> None:
        feature_count = rows.shape[1]
        block_count = math.ceil(capacity / TRANSPOSED_BLOCK_SIZE)
        shape = (block_count, feature_count + 1, TRANSPOSED_BLOCK_SIZE)
        self._blocks = allocate_aligned(shape, np.float64)
        self._transpose = _compile_transpose_microkernel(rows.dtype, row_scales is not None)
        self.distance_microkernel = _compile_distance_microkernel(formula)
        addresses = (
            0 if array is None or not array.size else array.ctypes.data
            for array in (formula.packed_parameters, rows, row_scales)
        )
        self.layout = np.array([self._blocks.ctypes.data, 0, feature_count, *addresses], np.int64)

    def load_rows(self, start: int, stop: int) -> None:
        """Transpose rows `start:stop`, which `distance_microkernel` then finds at those indices."""
        self.layout[_FIRST_ROW] = start
        _call_transpose(self._transpose, self.layout, stop)
