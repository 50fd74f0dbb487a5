"""Scans that read int8 rows in place; see `kernels.int8_codes` for the bounds."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from nearkin.indexes.dot_products import is_dot_product_metric
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate
from nearkin.indexes.searchers.in_place import InPlaceScan
from nearkin.indexes.searchers.partitioned import MAX_TASK_QUERIES, Centroids, Partitioning
from nearkin.indexes.searchers.quantized_scan import (
    estimate_query_cost,
    estimate_search_stats,
)
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.compiler import has_host_feature
from nearkin.kernels import int8_codes
from nearkin.kernels.difference_microkernels import ByteMax, ByteSum
from nearkin.kernels.dot_microkernels import ByteDot, QuadDot
from nearkin.kernels.int8_codes import Int8Encoder, Int8Geometry, QueryFormat
from nearkin.kernels.integer_simd import VECTOR_BYTES
from nearkin.kernels.partitions import scan_int8_partitions
from nearkin.kernels.quantized_scan import LIMIT_CONSTANT, LIMIT_LINEAR
from nearkin.kernels.result_handler import ResultHandler
from nearkin.kernels.row_major_microkernels import RowMajorDot
from nearkin.kernels.scalar_quantizer import QueryEncoder
from nearkin.utils.arrays import EMPTY_FLOATS, Array, Floats, Ints, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range

_MAX_FEATURES = 2**15  # keeps every integer total within 32 bits
_MAX_AXIS_SCALE = 1e150
_MAX_FLOAT32 = 3e38
_MAX_16_BIT_TOTAL = 32_700
_MAX_32_BIT_TOTAL = 2e9
_MAX_PAIR_CODE = 64.0  # two products of 255 * 64 cannot saturate
_MAX_QUERY_ERROR = 0.035  # relative to the query's norm
_SAMPLE_ROWS = 256
_TASK_VALUES = 2**20
# A row whose norm exceeds this multiple of this quantile is always refined, so that it does not
# coarsen the codes of every query.
_OUTLIER_RATIO = 1.1
_OUTLIER_QUANTILE = 0.9995


class _MediumChunkDot(ByteDot):
    steps_per_chunk: ClassVar[int] = 16


class _ShortChunkDot(ByteDot):
    steps_per_chunk: ClassVar[int] = 8


def _compute_max_query_norm(max_total: float, row_norm: float, chunk_size: int) -> float:
    """Return the norm, before rounding, that keeps a chunk's dot product within `max_total`."""
    return max_total / max(row_norm, 1) - math.sqrt(chunk_size) / 2


def _select_dot_microkernel(sample_codes: Floats) -> tuple[ByteDot | QuadDot, int]:
    """Return a microkernel and its chunk size. Shorter chunks allow finer codes for queries."""
    feature_count = sample_codes.shape[1]
    if has_host_feature("avx512vnni"):
        return QuadDot(), feature_count
    for microkernel_class in ByteDot, _MediumChunkDot, _ShortChunkDot:
        chunk_size = microkernel_class.steps_per_chunk * microkernel_class.features_per_step
        chunk_starts = np.arange(0, feature_count, chunk_size)
        squared_norms = np.add.reduceat(sample_codes**2, chunk_starts, axis=1).max(axis=1)
        row_norm = math.sqrt(np.quantile(squared_norms, 0.99))
        query_norm = _compute_max_query_norm(_MAX_16_BIT_TOTAL, row_norm, chunk_size)
        if math.sqrt(min(chunk_size, feature_count) / 12) <= _MAX_QUERY_ERROR * query_norm:
            break
    return microkernel_class(dropped_bits=(len(chunk_starts) - 1).bit_length()), chunk_size


def _encode_dot_queries(
    geometry: Int8Geometry,
    query_format: QueryFormat,
    queries: Floats,
    codes: Array,
    coefficients: Floats,
) -> None:
    encoder = Int8Encoder(geometry, query_format, np.empty(queries.shape[1]))
    int8_codes.encode_queries(encoder, queries, codes, coefficients)


class Int8DotScan(InPlaceScan):
    """For a Euclidean lower bound, or the inner product.

    Parameters
    ----------
    centers : float64 array of shape (run_count, feature_count)
        A point near the rows of each run of `row_offsets`, with their row scales applied.
    """

    name = "int8"

    def __init__(
        self,
        vectors: VectorStore,
        centers: Floats,
        thread_count: int,
        row_offsets: Ints | None = None,
        positions: Array | None = None,
    ) -> None:
        zero_points = np.zeros_like(centers)
        if vectors.row_scales is None:
            centers = zero_points = centers.round().clip(-128, 127)
        sample = vectors.sample_positions(_SAMPLE_ROWS)
        sample_runs = 0 if row_offsets is None else row_offsets[1:].searchsorted(sample, "right")
        sample_rows = vectors.rows[sample if positions is None else positions[sample]]
        microkernel, chunk_size = _select_dot_microkernel(sample_rows - zero_points[sample_runs])
        super().__init__(vectors, microkernel, vectors.feature_count, row_offsets, positions)
        self.query_code_size += 4 * divide_round_up(vectors.feature_count, chunk_size)
        axis_scales = vectors.get_axis_scales()
        self.distance_scale = 1 / float(axis_scales.max())
        axis_scales *= self.distance_scale
        inverse_scales = 1 / np.maximum(axis_scales, 1e-300)
        self._geometry = Int8Geometry(zero_points, centers, axis_scales, inverse_scales, chunk_size)

        stats = self._compute_block_stats(thread_count)
        chunk_norms = np.sqrt(stats[..., int8_codes.CHUNK_NORM])
        typical_norm = np.quantile(chunk_norms, _OUTLIER_QUANTILE)
        max_chunk_norm = min(chunk_norms.max(), _OUTLIER_RATIO * typical_norm)
        self._store_row_terms(stats, chunk_norms > max_chunk_norm, microkernel.total_scale)
        is_narrow = isinstance(microkernel, ByteDot)
        max_total = _MAX_16_BIT_TOTAL if is_narrow else _MAX_32_BIT_TOTAL
        self._query_format = QueryFormat(
            max_code=_MAX_PAIR_CODE if is_narrow else 127.0,
            max_chunk_norm=_compute_max_query_norm(max_total, float(max_chunk_norm), chunk_size),
            max_row_norm=math.sqrt(stats[..., int8_codes.CODE_NORM].max()),
            features_per_step=microkernel.features_per_step,
            step_count=self.step_count,
            is_inner_product=vectors.lower_bound is None,
            tolerance=vectors.kernel_view.tolerance,
        )
        # Shorter rows would waste most lanes.
        if positions is None and vectors.feature_count > VECTOR_BYTES // 2:
            row_major_format = self._query_format._replace(
                max_code=_MAX_PAIR_CODE,
                max_chunk_norm=math.inf,
                features_per_step=4,
                step_count=divide_round_up(vectors.feature_count, VECTOR_BYTES) * VECTOR_BYTES // 4,
            )
            geometry = self._geometry._replace(chunk_size=vectors.feature_count)
            self._enable_row_major_scan(
                RowMajorDot(microkernel.total_scale),
                functools.partial(_encode_dot_queries, geometry, row_major_format),
            )

    def _compute_block_stats(self, thread_count: int) -> Array:
        """Return the output of `compute_row_stats`. Padding lanes repeat their block's last row."""
        vectors = self.vectors
        block_count = len(self._first_rows)
        block_size = self.microkernel.block_size
        stats = np.empty((block_count, block_size, int8_codes.ROW_STATS_SIZE), np.float32)
        runs = self.block_offsets[1:].searchsorted(np.arange(block_count), "right")
        row_scales = EMPTY_FLOATS if vectors.row_scales is None else vectors.row_scales
        rows = vectors.rows.view()
        rows.flags.writeable = False  # as a mapped file is, so that the kernel compiles once

        def compute_task(blocks: slice) -> None:
            positions = self._list_block_positions(blocks).astype(np.int64).reshape(-1, block_size)
            int8_codes.compute_row_stats(
                rows, row_scales, positions, runs[blocks], self._geometry, stats[blocks]
            )

        task_size = 1 + _TASK_VALUES // (block_size * vectors.feature_count)
        run_tasks(compute_task, split_range(block_count, task_size), thread_count)
        return stats

    def _store_row_terms(self, stats: Array, is_outlier: Array, total_scale: float) -> None:
        biases, negated_scales = self.row_terms[: len(stats)].swapaxes(0, 1)
        if self.vectors.lower_bound:  # each factor covers float32 rounding
            biases[:] = stats[..., int8_codes.POINT_NORM] * ((1 - 2e-6) / 2)
        else:
            biases[:] = np.sqrt(stats[..., int8_codes.CODE_NORM]) * -(1 + 2e-6)
        biases[is_outlier] = -np.inf
        is_padding = np.arange(biases.shape[1]) >= self._row_counts[:, None]
        biases[is_padding] = np.inf
        negated_scales[:] = stats[..., int8_codes.ROW_SCALE] * -total_scale

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        _encode_dot_queries(self._geometry, self._query_format, queries, codes, coefficients)


class PartitionedInt8Scan(Int8DotScan):
    """The equivalent of `PartitionedScan`, without a projection."""

    name = "partitioned"
    is_divisible = False

    def __init__(self, vectors: VectorStore, centroids: Centroids, thread_count: int) -> None:
        self._partitioning = Partitioning(vectors, centroids, thread_count)
        positions, row_offsets = self._partitioning.take_row_order()
        transform = centroids.transform
        offsets = np.zeros(centroids.values.shape)
        np.divide(centroids.values, transform.scales, out=offsets, where=transform.scales > 1e-100)
        centers = (transform.center + offsets).clip(-128, 127)
        super().__init__(vectors, centers, thread_count, row_offsets, positions)
        self._partitions = self._partitioning.create_view(centers, self.block_offsets)
        # It only converts a radius to the centroids' unit, and covers rounding.
        ratio = transform.unit / self.distance_scale
        self._radius_encoder = QueryEncoder(
            0, 0.0, 0.0, 0.0, 0.0, ratio * ratio * (1 + 1e-9), 1e-20
        )

    def order_queries(self, queries: Queries, thread_count: int) -> Ints:
        return self._partitioning.order_queries(queries, thread_count)

    def get_max_task_size(self, k: int) -> int:
        return MAX_TASK_QUERIES

    def bind(
        self, result_handler: ResultHandler, partition: Partition = (0, 1)
    ) -> Callable[[Queries], None]:
        point = np.empty(self.vectors.feature_count)
        encoders = self._radius_encoder, Int8Encoder(self._geometry, self._query_format, point)
        kernel = functools.partial(scan_int8_partitions, *encoders)
        return self._partitioning.bind(self, kernel, self._partitions, result_handler)

    def compute_query_cost(self, search_stats: Floats) -> float:
        return self._partitioning.compute_query_cost(self, search_stats)


class Int8DifferenceScan(InPlaceScan):
    """For an unweighted Manhattan or Chebyshev lower bound."""

    name = "int8_uniform"

    def encode_queries(self, points: Floats, codes: Array, coefficients: Floats) -> None:
        clipped = points.clip(-128, 127)
        rounded = np.rint(clipped)
        coefficients[:, LIMIT_LINEAR] = 1
        if isinstance(self.microkernel, ByteMax):  # each code is repeated to fill a word
            codes.view(np.uint32)[:, : points.shape[1]] = (rounded + 128) * 0x01010101
            coefficients[:, LIMIT_CONSTANT] = np.abs(clipped - rounded).max(axis=1)
            return
        codes[:, : points.shape[1]] = rounded + 128
        # What clipping removes from a query, it removes from the distance to every row.
        with np.errstate(over="ignore"):
            clipped_distances = np.minimum(np.abs(points - clipped).sum(axis=1), _MAX_FLOAT32)
        rounding_errors = np.abs(clipped - rounded).sum(axis=1) + 1e-3
        coefficients[:, LIMIT_CONSTANT] = rounding_errors - clipped_distances * (1 - 1e-9)


def plan_int8_scan(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return a candidate for a scan of int8 rows in place, if one supports `vectors`."""
    if vectors.rows.dtype != np.int8 or vectors.feature_count > _MAX_FEATURES:
        return []
    feature_count = vectors.feature_count
    axis_scales = vectors.get_axis_scales()
    search_stats = estimate_search_stats(vectors, k, pass_ratio=2)
    if is_dot_product_metric(vectors.metric):
        if not 1 / _MAX_AXIS_SCALE < axis_scales.max() < _MAX_AXIS_SCALE:
            return []
        dot_microkernel = QuadDot() if has_host_feature("avx512vnni") else ByteDot(0)
        candidate = PlanCandidate(
            Int8DotScan.name,
            cost_model.estimate_int8_build_cost(vectors.row_count, feature_count),
            estimate_query_cost(vectors, dot_microkernel, feature_count, search_stats),
            lambda thread_count: Int8DotScan(
                vectors, vectors.sample_training_points().mean(axis=0, keepdims=True), thread_count
            ),
        )
        return [candidate]
    p = vectors.lower_bound.norm.p if vectors.lower_bound else None
    if p not in (1, np.inf) or vectors.row_scales is not None or (axis_scales != 1).any():
        return []
    microkernel = ByteSum() if p == 1 else ByteMax()
    candidate = PlanCandidate(
        Int8DifferenceScan.name,
        cost_model.QUANTIZED_BUILD_NS,
        estimate_query_cost(vectors, microkernel, feature_count, search_stats),
        lambda _thread_count: Int8DifferenceScan(vectors, microkernel, feature_count),
    )
    return [candidate]
