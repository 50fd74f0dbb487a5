"""Sums of a density kernel over the stored rows, fused into the tree search and the flat scan.

The microkernel here stands in for a `VectorView`'s distance microkernel. It adds a block's kernel
values to the query's sum and reports no candidates, so a search needs no memory for neighbors. It
also lowers the query's threshold, beyond which the remaining rows are within the tolerance.
"""

import math
from typing import Literal

import numpy as np

from nearkin.jit.compiler import compile_microkernel, emit_microkernel_call
from nearkin.jit.simd import (
    F64,
    I64,
    Lanes,
    Pointer,
    State,
    emit_for,
    emit_if,
    exp,
    make_constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    sqrt,
    sum_lanes,
    where,
)
from nearkin.jit.structs import Struct, float64_field, int64_field, pointer_field

type DensityKernel = Literal[
    "gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"
]

COMPACT_KERNELS = ("tophat", "epanechnikov", "linear", "cosine")
DENSITY_KERNELS = ("gaussian", "exponential", *COMPACT_KERNELS)

WEIGHT_PADDING = 16
"""The number of readable values that must follow the last row's weight."""

RECORD_SUFFIX_SIZE = 3
MIN_DISTANCE, SUM, THRESHOLD_ADDRESS = range(RECORD_SUFFIX_SIZE)
"""The words that follow a query's features in its record.

Unless the kernel is compact, `SUM` is relative to the kernel's value at `MIN_DISTANCE`, so that it
cannot underflow far from the rows.
"""

_LANE_COUNT = WEIGHT_PADDING
_MIN_EXPONENT = -700.0
_SINE_TERM_COUNT = 11


class DensityLayout(Struct):
    """The first argument of the microkernel."""

    distance_microkernel: Lanes = int64_field()
    distance_layout: Lanes = int64_field()
    feature_count: Lanes = int64_field()
    weights: Pointer = pointer_field(F64)
    """By row position. A row of weight 0 is skipped."""
    bandwidth: Lanes = float64_field()
    log_weight_over_rtol: Lanes = float64_field()
    """The logarithm of the total weight divided by the relative tolerance."""
    atol_radius: Lanes = float64_field()
    """The distance at which the total weight would contribute the absolute tolerance."""


def _evaluate_compact_kernel(kernel: DensityKernel, margin: Lanes) -> Lanes:
    """Return the kernel's value where `1 - distance / bandwidth` is `margin`, which is above 0."""
    if kernel == "tophat":
        return make_constant(1, F64)
    if kernel == "linear":
        return margin
    if kernel == "epanechnikov":
        return margin * (2 - margin)
    angle = margin * (math.pi / 2)  # the cosine is a sine of the margin
    series = make_constant(0, F64)
    for term in reversed(range(_SINE_TERM_COUNT)):
        series = multiply_add(series, angle * angle, (-1) ** term / math.factorial(2 * term + 1))
    return series * angle


def _compute_kernel_ratio(
    kernel: DensityKernel, distance: Lanes, min_distance: Lanes, inverse_bandwidth: Lanes
) -> Lanes:
    """Return the kernel's value at `distance` divided by that at `min_distance`."""
    exponent = (min_distance - distance) * inverse_bandwidth
    if kernel == "gaussian":
        exponent *= (min_distance + distance) * (inverse_bandwidth * 0.5)
    return exp(exponent, _MIN_EXPONENT)


def _compute_cutoff(
    kernel: DensityKernel, layout: DensityLayout, min_distance: Lanes, total: Lanes
) -> Lanes:
    """Return a distance beyond which all rows together would add less than the tolerance."""
    log_total = ((total.view(I64) >> 52) - 1023).astype(F64) * math.log(2)  # rounded down
    log_ratio = maximum(layout.log_weight_over_rtol - log_total, 0)
    if kernel == "gaussian":
        rtol_radius = layout.bandwidth * sqrt(
            (min_distance / layout.bandwidth) ** 2 + 2 * log_ratio
        )
    else:
        rtol_radius = min_distance + layout.bandwidth * log_ratio
    # The nearest row is always found, so that `atol` cannot make a logarithm infinite.
    return maximum(minimum(rtol_radius, layout.atol_radius), min_distance)


def compile_density_microkernel(kernel: DensityKernel) -> int:
    """Compile the replacement of a distance microkernel, for a `DensityLayout`."""

    def sum_kernel_values(
        address: Lanes, query: Lanes, start: Lanes, count: Lanes, threshold: Lanes, output: Lanes
    ) -> None:
        layout = DensityLayout(address)
        record = Pointer(query, F64) + layout.feature_count
        distances = Pointer(output, F64)
        weights = layout.weights + start
        bandwidth = layout.bandwidth
        inverse_bandwidth = 1 / bandwidth
        zeros = make_constant([0] * _LANE_COUNT, F64)

        def mask_distances(offset: Lanes, minima: Lanes) -> State:
            is_in_block = make_constant(range(_LANE_COUNT), I64) < count - offset
            is_included = is_in_block & (weights.load(offset, _LANE_COUNT) > 0)
            values = minimum(distances.load(offset, _LANE_COUNT), np.inf)  # replaces NaN
            values = where(is_included, values, np.inf)
            distances.store(offset, values)
            return [minimum(minima, values)]

        def add_block() -> None:
            old_min_distance = record.load(MIN_DISTANCE)
            (minima,) = emit_for(0, count, _LANE_COUNT, [zeros + old_min_distance], mask_distances)
            min_distance = reduce_lanes(minimum, minima)
            record.store(MIN_DISTANCE, min_distance)

            def compute_values(values: Lanes) -> Lanes:
                if kernel not in COMPACT_KERNELS:
                    return _compute_kernel_ratio(kernel, values, min_distance, inverse_bandwidth)
                margin = (bandwidth - values) * inverse_bandwidth
                return where(values < bandwidth, _evaluate_compact_kernel(kernel, margin), 0)

            def add_values(offset: Lanes, sums: Lanes) -> State:
                values = compute_values(distances.load(offset, _LANE_COUNT))
                return [multiply_add(values, weights.load(offset, _LANE_COUNT), sums)]

            (sums,) = emit_for(0, count, _LANE_COUNT, [zeros], add_values)
            if kernel in COMPACT_KERNELS:
                record.store(SUM, record.load(SUM) + sum_lanes(sums))
                return
            (old_total,) = emit_if(
                min_distance < old_min_distance,
                lambda: [record.load(SUM) * compute_values(old_min_distance)],
                lambda: [record.load(SUM)],
            )
            total = old_total + sum_lanes(sums)
            record.store(SUM, total)
            cutoff = _compute_cutoff(kernel, layout, min_distance, total)
            Pointer(record.view(I64).load(THRESHOLD_ADDRESS), F64).store(0, cutoff)

        arguments = (layout.distance_layout, query, start, count, threshold, output)
        emit_if(emit_microkernel_call(layout.distance_microkernel, *arguments) != 0, add_block)

    return compile_microkernel(("sum_kernel_values", kernel), sum_kernel_values)
