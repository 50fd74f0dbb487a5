"""Bound distances to int8 rows, which serve as their own dot-product codes.

A row is p = s x, with x its int8 values and s its row scale. Let c be an integer vector, which is 0
if rows have scales, m a center near the rows and w the axis scales. Only a query has a rounding
error: for v = q - m and a multiplier t, its codes are q' = t w^2 v - e. If the row is within r of
the query, then e.(p - m) <= e.v + |e / w| r, and so

    t |w (p - m)|^2 / 2 - s q'.(x - c)  <=  t (r^2 - |w v|^2) / 2 + |e / w| r + e.v - q'.(m - c).

The left side is the approximate distance, and the right side the limit (see `quantized_scan`).
For a negated inner product of at most r, with q' = t q - e, the bound is

    -|e| |x - c| - q'.(x - c)  <=  t (r + q.c).
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    fastmath_inline_function,
    inline_function,
    kernel,
    monomorphic_kernel,
)
from nearkin.kernels.linear_algebra import compute_dot_product
from nearkin.kernels.quantized_scan import (
    LIMIT_CONSTANT,
    LIMIT_LINEAR,
    LIMIT_QUADRATIC,
    MARGIN_BASE,
    QUERY_WEIGHT,
)
from nearkin.utils.arrays import Array, Floats, Ints

# Indices into the output of `compute_row_stats`: the squares of |w (p - m)|, of |x - c|, and of the
# largest norm of a chunk of x - c; then s.
ROW_STATS_SIZE = 4
POINT_NORM, CODE_NORM, CHUNK_NORM, ROW_SCALE = range(ROW_STATS_SIZE)

# These keep approximate distances within the range of float32, and a weight above 0.
_MAX_MULTIPLIER = 1e15
_MAX_QUERY_NORM = 1e15
_MIN_WEIGHT = 1e-20


class Int8Geometry(NamedTuple):
    """c, m and w of the module's docstring, in float64. Each run of rows has its own c and m."""

    zero_points: Floats
    centers: Floats
    axis_scales: Floats
    """None exceeds 1."""
    inverse_scales: Floats
    """Finite, even where a scale is 0."""
    chunk_size: int
    """The number of features that are summed in the narrowest accumulator."""


class QueryFormat(NamedTuple):
    """The limits that keep a microkernel's integer sums from saturating or overflowing."""

    max_code: float
    max_chunk_norm: float
    """Before rounding."""
    max_row_norm: float
    """Of x - c."""
    features_per_step: int
    step_count: int
    is_inner_product: bool
    tolerance: float
    """The relative rounding error of an exact distance."""


class Int8Encoder(NamedTuple):
    geometry: Int8Geometry
    query_format: QueryFormat
    point: Floats
    """One thread's scratch space, of shape (feature_count,)."""


@fastmath_inline_function
def _measure_row(
    row: Array, row_scale: float, geometry: Int8Geometry, run: int
) -> tuple[float, float, float]:
    zero_points = geometry.zero_points[run]
    center = geometry.centers[run]
    point_norm = code_norm = max_chunk_norm = 0.0
    for start in range(0, len(row), geometry.chunk_size):
        chunk_norm = 0.0
        stop = min(start + geometry.chunk_size, len(row))
        for feature in range(np.uint64(start), np.uint64(stop)):
            value = np.float64(np.int32(row[feature]))
            chunk_norm += (value - zero_points[feature]) ** 2
            offset = value * row_scale - center[feature]
            point_norm += (offset * geometry.axis_scales[feature]) ** 2
        code_norm += chunk_norm
        max_chunk_norm = max(max_chunk_norm, chunk_norm)
    return point_norm, code_norm, max_chunk_norm


@kernel
def compute_row_stats(
    rows: Array,
    row_scales: Floats,
    positions: Array,
    runs: Ints,
    geometry: Int8Geometry,
    stats: Array,
) -> None:
    """Compute the squared norms of some blocks of rows.

    Parameters
    ----------
    rows : int8 array of shape (row_count, feature_count)
    row_scales : float64 array of shape (row_count,), or empty
    positions : int64 array of shape (block_count, block_size)
    runs : int64 array of shape (block_count,)
    stats : float32 array of shape (block_count, block_size, ROW_STATS_SIZE)
        Output.
    """
    for block in range(len(positions)):
        for lane, row in enumerate(positions[block]):
            row_scale = row_scales[row] if len(row_scales) else 1.0
            output = stats[block, lane]
            norms = _measure_row(rows[row], row_scale, geometry, runs[block])
            output[POINT_NORM], output[CODE_NORM], output[CHUNK_NORM] = norms
            output[ROW_SCALE] = row_scale


@fastmath_inline_function
def _center_query(
    query: Floats, geometry: Int8Geometry, run: int, query_format: QueryFormat, point: Floats
) -> tuple[float, float]:
    """Set `point` to w v. Return its squared norm, and the largest safe multiplier."""
    center = geometry.centers[run]
    center_weight = 0.0 if query_format.is_inner_product else 1.0
    squared_norm = max_chunk_norm = 0.0
    max_bits = np.int64(0)  # squares order as their bits do, and an integer maximum vectorizes
    for start in range(0, len(point), geometry.chunk_size):
        chunk_norm = 0.0
        stop = min(start + geometry.chunk_size, len(point))
        for feature in range(np.uint64(start), np.uint64(stop)):
            scale = geometry.axis_scales[feature]
            point[feature] = value = (query[feature] - center_weight * center[feature]) * scale
            squared_norm += value * value
            square = (value * scale) ** 2
            chunk_norm += square
            max_bits = max(max_bits, np.float64(square).view(np.int64))
        max_chunk_norm = max(max_chunk_norm, chunk_norm)
    multiplier = min(
        query_format.max_code / np.sqrt(np.int64(max_bits).view(np.float64)),
        query_format.max_chunk_norm / np.sqrt(max_chunk_norm),
    )
    return squared_norm, min(multiplier, _MAX_MULTIPLIER)


@fastmath_inline_function
def _round_query(
    point: Floats,
    multiplier: float,
    geometry: Int8Geometry,
    run: int,
    step_count: int,
    words: Array,
) -> tuple[float, float, float]:
    """Write the codes in feature order, and the corrections.

    Returns the squares of |q'| and |e / w|, and e.v - q'.(m - c).
    """
    zero_points = geometry.zero_points[run]
    center = geometry.centers[run]
    codes = words.view(np.int8)
    code_norm = error_norm = offset = 0.0
    for chunk, start in enumerate(range(0, len(point), geometry.chunk_size)):
        correction = 0.0
        stop = min(start + geometry.chunk_size, len(point))
        for feature in range(np.uint64(start), np.uint64(stop)):
            scaled = point[feature] * multiplier
            code = np.rint(scaled * geometry.axis_scales[feature])
            error = scaled - code * geometry.inverse_scales[feature]
            codes[feature] = np.int32(code)
            correction -= code * (zero_points[feature] + 128)
            code_norm += code * code
            error_norm += error * error
            offset += error * point[feature] - code * (center[feature] - zero_points[feature])
        words[step_count + chunk] = np.int64(correction)
    return code_norm, error_norm, offset


@inline_function
def _repeat_16_bit_steps(words: Array, feature_count: int, step_count: int) -> None:
    """Repeat each pair of codes and each correction to fill a word."""
    codes = words.view(np.int8)
    for feature in range(feature_count, 2 * step_count):
        codes[feature] = 0
    for index in range(step_count, len(words)):
        words[index] = (words[index] & 0xFFFF) * 0x10001
    pairs = words.view(np.uint16)
    for step in range(step_count - 1, -1, -1):
        words[np.uint64(step)] = pairs[np.uint64(step)] * 0x10001


@inline_function
def encode_query(
    encoder: Int8Encoder, query: Floats, run: int, codes: Array, coefficients: Floats
) -> None:
    """Encode `query` for one run of rows, and compute its bound coefficients.

    Parameters
    ----------
    codes : uint8 array
        Output, initially zero: a 32-bit word for each step, then each chunk's correction.
    coefficients : float64 array of shape (COEFFICIENT_COUNT,)
        Output, initially zero.
    """
    geometry, query_format, point = encoder
    words = codes.view(np.int32)
    squared_norm, multiplier = _center_query(query, geometry, run, query_format, point)
    if not squared_norm <= _MAX_QUERY_NORM**2:  # every row passes, whatever the codes are
        coefficients[QUERY_WEIGHT] = _MIN_WEIGHT
        coefficients[LIMIT_CONSTANT] = np.inf
        return
    step_count = query_format.step_count
    code_norm, error_norm, offset = _round_query(
        point, multiplier, geometry, run, step_count, words
    )
    if query_format.features_per_step == 2:
        _repeat_16_bit_steps(words, len(point), step_count)

    # The margin covers the rounding of float32 products, and of the sums above.
    coefficients[MARGIN_BASE] = 2 + 2e-6 * np.sqrt(code_norm) * query_format.max_row_norm
    error_norm = np.sqrt(error_norm) * (1 + 1e-6)
    if query_format.is_inner_product:
        center_product = compute_dot_product(point, geometry.zero_points[run], len(point))
        rounding_error = 256 * query_format.tolerance * np.sqrt(len(point) * squared_norm)
        coefficients[QUERY_WEIGHT] = max(error_norm, _MIN_WEIGHT)
        coefficients[LIMIT_CONSTANT] = multiplier * (center_product + rounding_error)
        coefficients[LIMIT_LINEAR] = multiplier
    else:
        coefficients[QUERY_WEIGHT] = multiplier
        coefficients[LIMIT_CONSTANT] = offset - multiplier * squared_norm * (1 - 1e-9) / 2
        coefficients[LIMIT_LINEAR] = error_norm
        coefficients[LIMIT_QUADRATIC] = multiplier * (1 + 1e-9) / 2


@monomorphic_kernel
def encode_queries(
    encoder: Int8Encoder, queries: Floats, codes: Array, coefficients: Floats
) -> None:
    """Apply `encode_query` to each of `queries`, for the first run."""
    for index in range(len(queries)):
        encode_query(encoder, queries[index], 0, codes[index], coefficients[index])
