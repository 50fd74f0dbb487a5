"""Encode a row or a query as a quantized vector.

It is centered, scaled and randomly rotated, so that all coordinates have a similar magnitude, as
byte codes and sign bits require. The rotation is a butterfly network with random signs, which costs
O(d log d) for any even d. The result may then be projected on principal axes.
"""

import numpy as np

from nearkin.jit.compiler import call_microkernel, compile_microkernel, get_address, kernel
from nearkin.jit.simd import (
    BOOL,
    F32,
    F64,
    Dtype,
    Lanes,
    Pointer,
    concatenate,
    emit_for,
    emit_if,
    make_constant,
    maximum,
    minimum,
)
from nearkin.jit.structs import (
    Struct,
    StructBuffer,
    float32_field,
    float64_field,
    int64_field,
    pointer_field,
    struct_field,
)
from nearkin.kernels.ann.quantized import (
    FLOAT_LANE_COUNT,
    QuantizedQuery,
    QuantizedTable,
    allocate_query_buffers,
    compute_distances,
    find_nearest_origin,
    move_to_origin,
    quantize_values,
    store_vector,
)
from nearkin.kernels.distance import DistanceKernel
from nearkin.kernels.pairs import LANE_COUNT, create_dense_pair, create_row_loader
from nearkin.utils.arrays import Array, Floats

_MAX_COORDINATE = 1e12  # keeps float32 distances finite
_MAX_QUERY_NORM_RATIO = 1e4  # to a typical row's; beyond it, float32 cannot tell rows apart
_DOUBLE_LANE_COUNT = FLOAT_LANE_COUNT // 2


class EncoderParams(Struct):
    feature_count: Lanes = int64_field()
    padded_count: Lanes = int64_field()
    center: Pointer = pointer_field(F64)
    scales: Pointer = pointer_field(F64)
    zeros: Pointer = pointer_field(F64)
    rotation_factors: Pointer = pointer_field(F32)  # by stage and butterfly, +-sqrt(1/2)
    stage_count: Lanes = int64_field()  # even
    # Scaled so that the partial distance to an axis is the coordinate on it.
    axes: QuantizedTable = struct_field(QuantizedTable)
    axis_count: Lanes = int64_field()
    query_norm: Lanes = float64_field()  # that queries are scaled to under the inner product


class EncodedQuery(QuantizedQuery):
    """A quantized query, with the buffers in which it is computed."""

    params: EncoderParams = struct_field(EncoderParams)
    point: Pointer = pointer_field(F64)  # the input of exact distances
    rotation_buffer: Pointer = pointer_field(F32)
    residual_norm: Lanes = float32_field()  # squared, on the dropped axes
    global_norm: Lanes = float32_field()  # squared, relative to the origin 0

    @classmethod
    def allocate(cls, params: StructBuffer) -> StructBuffer:
        padded_count = params.values["padded_count"]
        return cls.pack(
            **allocate_query_buffers(padded_count),
            params=params,
            point=np.zeros(padded_count),
            rotation_buffer=np.zeros(padded_count, np.float32),
        )


def _convert_to_float64(source: Pointer, target: Pointer, count: Lanes) -> None:
    def convert_range(start: Lanes | int, stop: Lanes, lane_count: int) -> None:
        def convert_vector(index: Lanes) -> None:
            target.store(index, source.load(index, lane_count).astype(F64))

        emit_for(start, stop, lane_count, [], convert_vector)

    vectorized_count = count & -_DOUBLE_LANE_COUNT
    convert_range(0, vectorized_count, _DOUBLE_LANE_COUNT)
    convert_range(vectorized_count, count, 1)


def _rotate_values(params: EncoderParams, values: Pointer, buffer: Pointer) -> None:
    half = params.padded_count >> 1
    factors = params.rotation_factors
    interleaved = [i // 2 + i % 2 * FLOAT_LANE_COUNT for i in range(2 * FLOAT_LANE_COUNT)]

    def apply_stage(stage: Lanes, source: Pointer, target: Pointer) -> None:
        def apply_butterflies(start: Lanes) -> None:
            stage_factors = factors.load(stage * half + start, FLOAT_LANE_COUNT)
            low = source.load(start, FLOAT_LANE_COUNT) * stage_factors
            high = source.load(half + start, FLOAT_LANE_COUNT) * 0.5**0.5
            target.store(2 * start, concatenate([low + high, low - high], interleaved))

        emit_for(0, half, FLOAT_LANE_COUNT, [], apply_butterflies)

    def apply_two_stages(stage: Lanes) -> None:
        apply_stage(stage, values, buffer)
        apply_stage(stage + 1, buffer, values)

    emit_for(0, params.stage_count, 2, [], apply_two_stages)


def _encode_point(query: EncodedQuery, point_scale: Lanes | float) -> None:
    params = query.params
    point = query.point
    values = query.values
    center = params.center
    scales = params.scales

    def standardize_vector(start: Lanes) -> None:
        coordinates = point.load(start, FLOAT_LANE_COUNT) * point_scale
        centered = coordinates - center.load(start, FLOAT_LANE_COUNT)
        scaled = (centered * scales.load(start, FLOAT_LANE_COUNT)).astype(F32)
        # NaN is clipped too, which marks the query as out of range.
        values.store(start, maximum(minimum(scaled, _MAX_COORDINATE), -_MAX_COORDINATE))

    def project_on_axes() -> None:
        full_norm = query.squared_norm
        axis_count = params.axis_count
        compute_distances(
            params.axes, query, lambda axis: axis, axis_count, values, add_query_norm=False
        )
        quantize_values(query, values, axis_count)
        query.residual_norm = maximum(full_norm - query.squared_norm, 0.0)
        query.squared_norm += query.residual_norm

    emit_for(0, params.padded_count, FLOAT_LANE_COUNT, [], standardize_vector)
    _rotate_values(params, values, query.rotation_buffer)
    quantize_values(query, values, params.padded_count)
    emit_if(params.axis_count > 0, project_on_axes)
    query.global_norm = query.squared_norm


def compile_encode_query(
    dtype: Dtype, feature_count: int, norm_kernel: DistanceKernel | None, normalize: bool
) -> int:
    """Compile `encode(query, address) -> bool`, which is False for a query that is out of range.

    With a `norm_kernel`, the encoded vector is scaled to `query_norm`. If also `normalize`, the
    point is scaled to unit norm instead, with the bits that the cosine metric would give it.
    """
    unrolled_count = feature_count if feature_count < LANE_COUNT else 0

    def encode_query(address: Lanes, source: Lanes) -> Lanes:
        query = EncodedQuery(address)
        params = query.params
        point = query.point
        _convert_to_float64(Pointer(source, dtype), point, params.feature_count)
        point_scale: Lanes | float = 1.0
        has_valid_norm = make_constant(True, BOOL)
        if norm_kernel:
            loaders = [create_row_loader(point)]
            pair = create_dense_pair(params.zeros, loaders, params.feature_count, unrolled_count)
            norm = norm_kernel.measure(pair)
            has_valid_norm = (norm > 1e-300) & (norm < 1e300)
            inverse_norm = 1 / norm

            def normalize_vector(start: Lanes) -> None:
                point.store(start, point.load(start, _DOUBLE_LANE_COUNT) * inverse_norm)

            if normalize:
                emit_for(0, params.padded_count, _DOUBLE_LANE_COUNT, [], normalize_vector)
            else:
                point_scale = params.query_norm * inverse_norm
        _encode_point(query, point_scale)
        max_squared_norm = params.padded_count.astype(F32) * _MAX_QUERY_NORM_RATIO**2
        return has_valid_norm & (query.squared_norm < max_squared_norm)

    key = "encode query", dtype, unrolled_count, norm_kernel is not None, normalize
    return compile_microkernel(key, encode_query)


def _compile_encode_row() -> int:
    def encode_row(address: Lanes, source: Lanes, table: Lanes, index: Lanes) -> None:
        query = EncodedQuery(address)
        _convert_to_float64(Pointer(source, F64), query.point, query.params.feature_count)
        _encode_point(query, 1.0)
        output = QuantizedTable(table)
        emit_if(
            output.origin_mask != 0,
            lambda: move_to_origin(query, output, find_nearest_origin(query, output)),
        )
        store_vector(query, output, index)

    return compile_microkernel("encode row", encode_row)


@kernel
def _encode_each_row(encode_row: int, query: int, points: Floats, table: int) -> None:
    for row in range(len(points)):
        call_microkernel(encode_row, query, get_address(points, row), table, row)


def encode_points(params: StructBuffer, points: Floats, table: StructBuffer) -> Array:
    """Write each point's quantized vector to `table`. Return the last one's float coordinates."""
    query = EncodedQuery.allocate(params)
    _encode_each_row(_compile_encode_row(), query.address, points, table.address)
    values: Array = query.values["values"]
    return values
