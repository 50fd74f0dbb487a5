"""Quantize rows and queries to small integers, and bound the quantization error.

**Dot-product codes** (Euclidean lower bounds). A centered vector x becomes integers x' with a scale
of its own, so that outliers and distant queries cost no precision. With s = |x| / |x'|, s x' has
the norm of x and is within a small angle a of it. If the angle between q and x is t, then

    q.x <= s_q s_x (q'.x' + |q'| |x'| A (sin t + A / 2)),    A = a_q + a_x.

A row within r of the query has sin t <= r / |q|, which gives the *error margin* that is added to
the integer product. The row can then be a neighbor only if |x|^2 / 2 - q.x <= (r^2 - |q|^2) / 2.
Any center serves, and the error is least for one that is near both q and x.

**Uniform codes** (Manhattan, Chebyshev). Rows and queries are clipped to one box, which never
increases a difference, and rounded to its 256 levels. The distance between codes exceeds the true
distance by at most the two rounding errors.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    fastmath_inline_function,
    get_address,
    inline_function,
    kernel,
    monomorphic_kernel,
)
from nearkin.jit.simd import (
    F32,
    F64,
    I16,
    I32,
    U8,
    Dtype,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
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
    where,
)
from nearkin.kernels.dot_microkernels import WordDot
from nearkin.kernels.points import MAX_ROW_NORM, PointReader, PointSource, load_point, load_row
from nearkin.kernels.quantized_scan import (
    LIMIT_CONSTANT,
    LIMIT_LINEAR,
    LIMIT_QUADRATIC,
    MARGIN_BASE,
    MARGIN_RANGE,
    QUERY_WEIGHT,
    SINE_BASE,
    SINE_SLOPE,
)
from nearkin.utils.arrays import Array, Floats, Ints

# Indices into the statistics of a dot-product code: s, |x|, |x'| and a.
_DOT_STATS_SIZE = 4
_SCALE, _NORM, _CODE_NORM, _ANGLE = range(_DOT_STATS_SIZE)
# Indices into the statistics of a uniform code: two norms of its rounding error, and the Manhattan
# distance that clipping removed.
UNIFORM_STATS_SIZE = 3
ROUNDING_SUM, ROUNDING_MAX, CLIPPED_DISTANCE = range(UNIFORM_STATS_SIZE)

# Between these scaled norms, float32 approximate distances neither underflow nor overflow.
MIN_NORM = 1e-10
_MAX_QUERY_NORM = 1e25


class RowEncoder(NamedTuple):
    microkernel: int
    """See `compile_dot_encoder`."""
    block_size: int
    interleave: int
    step_bytes: int
    """The size of one row's codes for one step."""
    bias_factor: float
    """A row's first term is its squared norm times this."""
    scale_factor: float
    """A row's second term is its scale times this."""


class QueryEncoder(NamedTuple):
    microkernel: int
    max_row_angle: float
    max_row_code_norm: float
    max_row_angle_times_code_norm: float
    tolerance: float
    """The relative rounding error of an exact distance."""
    squared_stretch: float
    squared_norm_error: float
    """See `compute_projected_radius`."""


def _emit_feature_loop(
    start: Lanes, stop: Lanes, dtypes: Sequence[Dtype], step: Callable[..., State]
) -> list[list[Lanes]]:
    """Emit `state = step(feature, *state)` over a multiple of 4 features, from zeros of `dtypes`.

    Returns each value of the state as parts of 4 lanes, which the caller combines.
    """
    tail_start = stop & -8
    zeros = [make_constant([0] * 8, dtype) for dtype in dtypes]
    state = emit_for(start, tail_start, 8, zeros, step)
    tail_state = emit_for(tail_start, stop, 4, [zero[:4] for zero in zeros], step)
    return [[values[:4], values[4:], tail] for values, tail in zip(state, tail_state, strict=True)]


def _sum_parts(parts: list[Lanes]) -> Lanes:
    return sum_lanes(reduce(Lanes.__add__, parts))


def compile_dot_encoder(code_format: type[WordDot], is_query: bool) -> int:
    """Compile `encode(point, center, padded_feature_count, codes, stats)`, for `point - center`.

    A row's codes go to its lane of a code block, at the address `codes`. A query has a 32-bit word
    for each step, then each chunk's zero-point correction. The codes are zero if the norm is
    outside the range that float32 approximate distances support.
    """
    step_features = code_format.features_per_step
    chunk_size = code_format.steps_per_chunk * step_features
    step_dtype = I16 if code_format.zero_point and step_features == 2 else I32
    step_shift = step_features.bit_length() - 1
    max_norm = _MAX_QUERY_NORM if is_query else MAX_ROW_NORM

    def repeat_to_words(steps: Lanes) -> Lanes:
        repeat_count = I32.itemsize // step_dtype.itemsize
        return steps[(lane // repeat_count for lane in range(repeat_count * len(steps)))].view(I32)

    def store_codes(codes: Lanes, feature: Lanes, integers: Lanes) -> None:
        if not is_query:
            integers += code_format.zero_point
        steps = integers.astype(U8 if code_format.zero_point else I16).view(step_dtype)
        first_step = feature >> step_shift
        if is_query:
            Pointer(codes, I32).store(first_step, repeat_to_words(steps))
            return
        for step in range(len(steps)):
            offset = (first_step + step) * code_format.block_size
            Pointer(codes, step_dtype).store(offset, steps[step])

    def encode(
        point: Lanes, center: Lanes, feature_count: Lanes, codes: Lanes, stats: Lanes
    ) -> None:
        def load_values(feature: Lanes, count: int) -> Lanes:
            values = Pointer(point, F64).load(feature, count)
            return values - Pointer(center, F64).load(feature, count)

        def measure_values(feature: Lanes, squares: Lanes, magnitudes: Lanes) -> State:
            values = load_values(feature, len(squares))
            return multiply_add(values, values, squares), maximum(magnitudes, abs(values))

        def measure_chunk(start: Lanes, total: Lanes, max_total: Lanes, max_value: Lanes) -> State:
            stop = minimum(start + chunk_size, feature_count)
            squares, magnitudes = _emit_feature_loop(start, stop, [F64, F64], measure_values)
            chunk_total = _sum_parts(squares)
            max_value = maximum(max_value, reduce(maximum, magnitudes))
            return total + chunk_total, maximum(max_total, chunk_total), max_value

        zero = make_constant(0, F64)
        squared_norm, max_chunk_squared_norm, magnitudes = emit_for(
            0, feature_count, chunk_size, [zero, zero, broadcast(zero, 4)], measure_chunk
        )
        norm = sqrt(squared_norm)
        is_in_range = (norm >= MIN_NORM) & (norm <= max_norm)
        multiplier = minimum(
            code_format.max_code / reduce_lanes(maximum, magnitudes),
            code_format.max_chunk_norm / sqrt(max_chunk_squared_norm),
        )

        def round_values(feature: Lanes, squares: Lanes, errors: Lanes, sums: Lanes) -> State:
            values = load_values(feature, len(squares)) * multiplier
            values = values.astype(F32)
            integers = round_to_int32(values)
            store_codes(codes, feature, integers)
            error = values - integers.astype(F32)
            return (
                squares + integers * integers,
                multiply_add(error, error, errors),
                sums + integers,
            )

        def store_correction(start: Lanes, code_sum: Lanes) -> None:
            if is_query and code_format.zero_point:
                correction = (code_sum * -code_format.zero_point).astype(step_dtype)
                index = (feature_count >> step_shift) + (start >> (chunk_size.bit_length() - 1))
                Pointer(codes, I32).store(index, repeat_to_words(correction))

        def round_chunk(start: Lanes, total_squares: Lanes, total_errors: Lanes) -> State:
            stop = minimum(start + chunk_size, feature_count)
            squares, errors, sums = _emit_feature_loop(start, stop, [I32, F32, I32], round_values)
            store_correction(start, _sum_parts(sums))
            return sum(squares, total_squares), sum(errors, total_errors)

        def round_all() -> State:
            zeros = [make_constant([0] * 4, dtype) for dtype in (I32, F32)]
            totals = emit_for(0, feature_count, chunk_size, zeros, round_chunk)
            squared_code_norm, squared_error = (sum_lanes(total).astype(F64) for total in totals)
            code_norm = sqrt(squared_code_norm)
            # The tangent bounds the angle. The constants cover the rounding errors of float32.
            tangent = sqrt(squared_error / (squared_code_norm - squared_error)) * 1.002 + 2e-7
            angle = where(squared_code_norm > 4 * squared_error, tangent, 4.0)
            return norm / code_norm, code_norm, angle

        def clear_all() -> State:
            zeros = make_constant([0] * 4, I32)
            emit_for(0, feature_count, 4, [], lambda feature: store_codes(codes, feature, zeros))
            emit_for(0, feature_count, chunk_size, [], partial(store_correction, code_sum=zeros[0]))
            return zero, zero, zero

        scale, code_norm, angle = emit_if(is_in_range, round_all, clear_all)
        Pointer(stats, F64).store(0, concatenate([scale, norm, code_norm, angle]))

    return compile_microkernel(("encode_dot", code_format.__name__, is_query), encode)


@monomorphic_kernel
def encode_dot_blocks(
    encoder: RowEncoder,
    source: PointSource,
    row_counts: Ints,
    center_indices: Ints,
    centers: Floats,
    point: Floats,
    code_blocks: Array,
    row_terms: Array,
) -> tuple[float, float, float]:
    """Encode each `block_size` consecutive points as a block.

    Returns their largest angular error, code norm, and product of the two.

    Parameters
    ----------
    row_counts : int64 array of shape (block_count,)
        The points of a block beyond this count are padding, which no filter passes.
    center_indices : int64 array of shape (block_count,)
        The row of `centers` to which each block's codes are relative.
    centers : float64 array of shape (center_count, padded_feature_count)
    point : float64 array of shape (padded_feature_count,)
        Zeroed scratch space.
    code_blocks : uint8 array with one entry for each block
    row_terms : float32 array of shape (block_count, 2, block_size)
        The outputs.
    """
    stats = allocate_stack_array(_DOT_STATS_SIZE, np.float64)
    max_angle = max_code_norm = max_product = 0.0
    for block in range(len(code_blocks)):
        center = centers[center_indices[block]]
        lane = 0
        for row in range(encoder.block_size):
            load_point(source, block * encoder.block_size + row, point)
            codes_address = get_address(code_blocks, block) + lane * encoder.step_bytes
            call_microkernel(encoder.microkernel, point, center, len(point), codes_address, stats)
            # A row whose norm is too large for float32 always passes the filter.
            norm = stats[_NORM]
            bias = norm * norm * encoder.bias_factor if norm <= MAX_ROW_NORM else -np.inf
            row_terms[block, 0, row] = bias if row < row_counts[block] else np.inf
            row_terms[block, 1, row] = stats[_SCALE] * encoder.scale_factor
            max_angle = max(max_angle, stats[_ANGLE])
            max_code_norm = max(max_code_norm, stats[_CODE_NORM])
            max_product = max(max_product, stats[_ANGLE] * stats[_CODE_NORM])
            lane += encoder.interleave
            if lane >= encoder.block_size:
                lane += 1 - encoder.block_size
    return max_angle, max_code_norm, max_product


@inline_function
def compute_projected_radius(encoder: QueryEncoder, radius: float, squared_norm: float) -> float:
    """Bound the distance between transformed points that were within `radius` before rounding.

    `squared_norm` is that of one of the points.
    """
    squared_error = encoder.squared_norm_error * squared_norm
    return np.sqrt(radius * radius * encoder.squared_stretch + squared_error)


@inline_function
def encode_dot_query(
    encoder: QueryEncoder,
    point: Floats,
    squared_norm: float,
    center: Floats,
    codes_address: int,
    coefficients: Floats,
) -> None:
    """Encode `point - center`, and compute its bound coefficients; see `quantized_scan`.

    `squared_norm` is that of `point`. The radius in the bound is `compute_projected_radius`.
    """
    stats = allocate_stack_array(_DOT_STATS_SIZE, np.float64)
    call_microkernel(encoder.microkernel, point, center, len(point), codes_address, stats)
    norm = stats[_NORM]
    code_norm = stats[_CODE_NORM]
    angle = stats[_ANGLE]
    max_row_code_norm = encoder.max_row_code_norm
    squared_error = encoder.squared_norm_error * squared_norm
    weight = 1 / (stats[_SCALE] if code_norm else MIN_NORM)
    max_margin = code_norm * (encoder.max_row_angle_times_code_norm + angle * max_row_code_norm)
    coefficients[QUERY_WEIGHT] = weight
    coefficients[LIMIT_LINEAR] = 0.0
    coefficients[LIMIT_QUADRATIC] = encoder.squared_stretch * weight / 2
    # The first term covers the products of rows below MIN_NORM, whose codes are zero.
    squared_offset = squared_error - (1 - encoder.tolerance) * norm**2
    coefficients[LIMIT_CONSTANT] = code_norm * MIN_NORM + squared_offset * weight / 2
    if not norm <= _MAX_QUERY_NORM:
        coefficients[LIMIT_CONSTANT] = np.inf
    float32_error = 2 + 2e-6 * code_norm * max_row_code_norm
    coefficients[MARGIN_BASE] = max_margin * (encoder.max_row_angle + angle) / 2 + float32_error
    coefficients[MARGIN_RANGE] = max_margin if code_norm else max_row_code_norm
    slope = 1.01 * encoder.squared_stretch / norm if code_norm else 0.0
    coefficients[SINE_BASE] = slope * np.sqrt(squared_error) if code_norm else 1.0
    coefficients[SINE_SLOPE] = slope


@monomorphic_kernel
def encode_dot_queries(
    encoder: QueryEncoder,
    reader: PointReader,
    queries: Floats,
    center: Floats,
    point: Floats,
    codes: Array,
    coefficients: Floats,
) -> None:
    """Apply `encode_dot_query` to each of `queries`. `point` is zeroed scratch space."""
    for index in range(len(queries)):
        squared_norm = load_row(reader, get_address(queries, 0), index, index, point)
        codes_address = get_address(codes, index)
        encode_dot_query(encoder, point, squared_norm, center, codes_address, coefficients[index])


@fastmath_inline_function
def _encode_uniform_vector(
    point: Floats, lower_corner: Floats, scales: Floats, codes: Array, stats: Floats
) -> None:
    rounding_sum = clipped_distance = 0.0
    is_inexact = False
    for feature in range(len(point)):
        level = (point[feature] - lower_corner[feature]) * scales[feature]
        clipped = level if level > 0.0 else 0.0
        clipped = clipped if clipped < 255.0 else 255.0
        rounded = np.rint(clipped)
        codes[feature] = np.int32(rounded)
        rounding_sum += abs(clipped - rounded)
        clipped_distance += abs(level - clipped)
        is_inexact |= clipped != rounded
    stats[ROUNDING_SUM] = rounding_sum
    stats[ROUNDING_MAX] = 0.5 if is_inexact else 0.0
    stats[CLIPPED_DISTANCE] = clipped_distance


@kernel
def encode_uniform(
    points: Floats, lower_corner: Floats, scales: Floats, codes: Array, stats: Floats
) -> None:
    """Clip and round the rows of `(points - lower_corner) * scales` to integers from 0 to 255.

    Parameters
    ----------
    points : float64 array of shape (row_count, feature_count)
    codes : uint8 array of shape (row_count, padded_feature_count)
        Output.
    stats : float64 array of shape (row_count, UNIFORM_STATS_SIZE)
        Output.
    """
    for row in range(len(points)):
        _encode_uniform_vector(points[row], lower_corner, scales, codes[row], stats[row])


@kernel
def pack_code_blocks(row_codes: Array, interleave: int, code_blocks: Array) -> None:
    """Transpose the codes of consecutive rows into code blocks.

    Parameters
    ----------
    row_codes : array of shape (block_count * block_size, step_count)
    interleave : int
        See `MicroKernel.interleave`.
    code_blocks : array of shape (block_count, step_count, block_size)
        Output.
    """
    block_size = code_blocks.shape[2]
    part_size = block_size // interleave
    for index in range(len(code_blocks)):
        block = code_blocks[index]
        for part in range(interleave):
            for row in range(part_size):
                codes = row_codes[index * block_size + part * part_size + row]
                lane = row * interleave + part
                for step in range(len(codes)):
                    block[step, np.uint64(lane)] = codes[step]
