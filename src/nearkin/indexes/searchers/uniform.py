"""A scan of uniform 8-bit codes, for Manhattan and Chebyshev; see `kernels.scalar_quantizer`."""

import functools

import numpy as np

from nearkin.indexes.searchers.base import PlanCandidate
from nearkin.indexes.searchers.quantized_scan import (
    PackedScan,
    create_plan_candidate,
)
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.difference_microkernels import ByteMax, ByteSum
from nearkin.kernels.quantized_scan import LIMIT_CONSTANT, LIMIT_LINEAR
from nearkin.kernels.scalar_quantizer import (
    CLIPPED_DISTANCE,
    ROUNDING_MAX,
    ROUNDING_SUM,
    UNIFORM_STATS_SIZE,
    encode_uniform,
)
from nearkin.utils.arrays import Array, Floats, Ints


def _fit_box(vectors: VectorStore, axis_scales: Floats) -> tuple[Floats, float]:
    """Return the lower corner of the quantizer's box, and its levels per unit of distance."""
    sample = np.sort(vectors.sample_training_points(), axis=0)
    # The box excludes distant outliers, which would coarsen the levels for all other rows.
    trim_count = len(sample) // 64
    low_quantile, high_quantile = sample[trim_count], sample[-1 - trim_count]
    with np.errstate(over="ignore", invalid="ignore"):
        margin = (high_quantile - low_quantile) / 4
        lower_corner = np.maximum(sample[0], low_quantile - margin)
        extents = (np.minimum(sample[-1], high_quantile + margin) - lower_corner) * axis_scales
        max_extent = float(extents.max() or ((sample[-1] - sample[0]) * axis_scales).max())
    distance_scale = 255 / max_extent if 1e-300 < max_extent < 1e300 else 1.0
    # Center each feature among the levels. Rounding keeps integer data on exact levels.
    unused_levels = 255 - extents * distance_scale
    scales = axis_scales * distance_scale
    lower_corner -= np.divide(unused_levels, 2 * scales, where=axis_scales > 0, out=margin).round()
    return np.nan_to_num(lower_corner), distance_scale


class UniformScan(PackedScan):
    """Uses `ByteSum` for a Manhattan lower bound, and `ByteMax` for a Chebyshev one."""

    name = "uniform"

    def __init__(
        self, vectors: VectorStore, microkernel: ByteSum | ByteMax, thread_count: int
    ) -> None:
        self._rounding_stat = ROUNDING_SUM if isinstance(microkernel, ByteSum) else ROUNDING_MAX
        axis_scales = vectors.get_axis_scales()
        self._lower_corner, self.distance_scale = _fit_box(vectors, axis_scales)
        # Bytes that span most of their range, such as pixels, serve as exact codes.
        self._is_lossless = (
            vectors.rows.dtype == np.uint8 and self.distance_scale < 2 and (axis_scales == 1).all()
        )
        if self._is_lossless:
            self._lower_corner = np.zeros(vectors.feature_count)
            self.distance_scale = 1.0
        self._scales = axis_scales * self.distance_scale
        super().__init__(vectors, microkernel, vectors.feature_count, thread_count)

    def _encode_points(self, points: Floats, codes: Array) -> Floats:
        stats = np.empty((len(points), UNIFORM_STATS_SIZE))
        encode_uniform(points, self._lower_corner, self._scales, codes, stats)
        return stats

    def encode_rows(self, positions: Ints, codes: Array, row_terms: Array) -> Floats:
        if self._is_lossless:
            codes[:, : self.vectors.feature_count] = self.vectors.rows[positions]
            row_terms[0] = 0
            return np.zeros(UNIFORM_STATS_SIZE)
        stats = self._encode_points(self.vectors.get_points(positions), codes)
        row_terms[0] = stats[:, self._rounding_stat]
        return np.array([column.max() for column in stats.T])

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        codes[:] = 0
        stats = self._encode_points(queries, codes)
        float32_error = 1e-3 + 1e-6 * self.vectors.feature_count
        coefficients[:, LIMIT_LINEAR] = 1
        coefficients[:, LIMIT_CONSTANT] = stats[:, self._rounding_stat] + float32_error
        if self._rounding_stat == ROUNDING_MAX:
            coefficients[:, LIMIT_CONSTANT] += self.max_row_errors[ROUNDING_MAX]
            codes.view(np.uint32)[:] = codes[:, : self.step_count] * np.uint32(0x01010101)
            return
        # A query's distance from the box adds to its distance from every row inside the box.
        tolerance = self.vectors.kernel_view.tolerance
        query_clipping = stats[:, CLIPPED_DISTANCE] * (1 - tolerance)
        excess = query_clipping - self.max_row_errors[CLIPPED_DISTANCE] * (1 + tolerance)
        coefficients[:, LIMIT_CONSTANT] -= np.where((excess > 0) & (excess < np.inf), excess, 0)


def plan_uniform_scan(vectors: VectorStore, p: float, search_stats: Floats) -> PlanCandidate:
    """Return a candidate for `UniformScan`, for a lower-bound norm with `p` of 1 or infinity."""
    microkernel = ByteSum() if p == 1 else ByteMax()
    build = functools.partial(UniformScan, vectors, microkernel)
    return create_plan_candidate(
        UniformScan.name, vectors, microkernel, vectors.feature_count, search_stats, build
    )
