"""Read rows of any storage type as float64 points, centered and scaled, and project them."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    call_microkernel,
    compile_microkernel,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F64,
    I64,
    Dtype,
    Lanes,
    Pointer,
    State,
    emit_for,
    emit_if,
    make_constant,
    minimum,
    multiply_add,
    sum_lanes,
)
from nearkin.kernels.linear_algebra import MatrixView, add_matrix_product, compute_dot_product
from nearkin.kernels.pairs import create_row_loader
from nearkin.utils.arrays import Array, Floats, Ints

MAX_ROW_NORM = 1e10
"""The largest norm of a point whose float32 products cannot overflow."""

# Indices into `PointReader.layout`.
_LAYOUT_SIZE = 4
_CENTER, _SCALES, _ROW_SCALES, _FEATURE_COUNT = range(_LAYOUT_SIZE)

_LANE_COUNT = 16
_PREFETCH_DISTANCE = 4  # rows
_MAX_PREFETCH_BYTES = 512


class PointReader(NamedTuple):
    """Computes `(row * row_scale - center) * scales`."""

    microkernel: int
    layout: Ints
    """Has the addresses of arrays, which the creator must keep alive."""


class PointSource(NamedTuple):
    """The rows at the int32 `positions` of the C-contiguous matrix at `rows_address`."""

    reader: PointReader
    rows_address: int
    positions: Array


def _compile_load_point(dtype: Dtype) -> int:
    def load_point(
        layout_address: Lanes, rows: Lanes, position: Lanes, next_position: Lanes, output: Lanes
    ) -> Lanes:
        layout = Pointer(layout_address, I64).load(0, _LAYOUT_SIZE)
        feature_count = layout[_FEATURE_COUNT]
        next_row = Pointer(rows, dtype) + next_position * feature_count
        next_row.prefetch_bytes(minimum(feature_count * dtype.itemsize, _MAX_PREFETCH_BYTES) + 63)
        load_values = create_row_loader(Pointer(rows, dtype) + position * feature_count)
        (row_scale,) = emit_if(
            layout[_ROW_SCALES] != 0,
            lambda: [Pointer(layout[_ROW_SCALES], F64).load(position)],
            lambda: [make_constant(1, F64)],
        )

        def store_values(lane_count: int, feature: Lanes, squares: Lanes) -> State:
            values = load_values(feature, lane_count) * row_scale
            values -= Pointer(layout[_CENTER], F64).load(feature, lane_count)
            values *= Pointer(layout[_SCALES], F64).load(feature, lane_count)
            Pointer(output, F64).store(feature, values)
            return [multiply_add(values, values, squares)]

        squared_norm = make_constant(0, F64)
        start = make_constant(0, I64)
        for lane_count in (_LANE_COUNT, 4, 1):
            stop = feature_count & -lane_count
            zeros = make_constant([0] * lane_count if lane_count > 1 else 0, F64)
            step = partial(store_values, lane_count)
            squared_norm += sum_lanes(emit_for(start, stop, lane_count, [zeros], step)[0])
            start = stop
        return squared_norm.view(I64)

    return compile_microkernel(("load_point", dtype), load_point)


def create_point_reader(
    dtype: Dtype, center: Floats, scales: Floats, row_scales: Floats | None = None
) -> PointReader:
    row_scales_address = 0 if row_scales is None else row_scales.ctypes.data
    layout = [center.ctypes.data, scales.ctypes.data, row_scales_address, len(center)]
    return PointReader(_compile_load_point(dtype), np.array(layout, np.int64))


@inline_function
def load_row(
    reader: PointReader, rows_address: int, position: int, next_position: int, point: Floats
) -> float:
    """Fill `point` from a row, and return its squared norm. Prefetches row `next_position`."""
    bits = call_microkernel(
        reader.microkernel, reader.layout, rows_address, position, next_position, point
    )
    return np.int64(bits).view(np.float64)


@inline_function
def load_point(source: PointSource, index: int, point: Floats) -> float:
    """Fill `point` from the row `source.positions[index]`, and return its squared norm."""
    positions = source.positions
    next_position = positions[min(index + _PREFETCH_DISTANCE, len(positions) - 1)]
    return load_row(source.reader, source.rows_address, positions[index], next_position, point)


@inline_function
def _load_unit_vector(source: PointSource, index: int, point: Floats, unit_vector: Array) -> float:
    norm = np.sqrt(load_point(source, index, point))
    if 1e-100 < norm < np.inf:
        inverse_norm = 1 / norm
        for feature in range(len(point)):
            unit_vector[feature] = point[feature] * inverse_norm
    else:
        for feature in range(len(point)):
            unit_vector[feature] = 0
    return norm


@inline_function
def load_rounded_point(source: PointSource, index: int, point: Floats, rounded: Array) -> float:
    """As `load_point`, and copy it to the float32 `rounded`, or zeros if above `MAX_ROW_NORM`."""
    squared_norm = load_point(source, index, point)
    is_in_range = squared_norm <= MAX_ROW_NORM**2
    for feature in range(len(rounded)):
        rounded[feature] = point[feature] if is_in_range else 0.0
    return squared_norm


@monomorphic_kernel
def load_rounded_points(
    source: PointSource, point: Floats, rounded_points: Array, squared_norms: Floats
) -> None:
    """Apply `load_rounded_point` to each point. `point` is scratch space."""
    for index in range(len(squared_norms)):
        squared_norms[index] = load_rounded_point(source, index, point, rounded_points[index])


@monomorphic_kernel
def project_points(
    source: PointSource,
    projection: MatrixView,
    norm_error: float,
    point: Floats,
    unit_vectors: Array,
    components: Array,
    projected: Floats,
) -> None:
    """Compute each point's coordinates on orthonormal axes, then the norm of its residual.

    Parameters
    ----------
    projection : float32 matrix of shape (feature_count, axis_count)
    norm_error : float
        A bound on the error in the squared norm of a unit vector's float32 coordinates.
    point, unit_vectors, components : arrays
        Scratch space for one float64 point, and for the two sides of a float32 product.
    projected : float64 array of shape (point_count, axis_count + 1)
        Output.
    """
    axis_count = projected.shape[1] - 1
    for start in range(0, len(projected), len(unit_vectors)):
        count = min(len(unit_vectors), len(projected) - start)
        for row in range(count):
            norm = _load_unit_vector(source, start + row, point, unit_vectors[row])
            projected[start + row, axis_count] = norm
            for axis in range(components.shape[1]):
                components[row, axis] = 0
        add_matrix_product(projection, unit_vectors[:count], components)
        for row in range(count):
            output = projected[start + row]
            norm = output[axis_count]
            for axis in range(axis_count):
                output[axis] = components[row, axis]
            squared_residual = max(1 - compute_dot_product(output, output, axis_count), 0.0)
            output[axis_count] = np.sqrt(squared_residual + norm_error)
            for axis in range(len(output)):
                output[axis] *= norm
