"""Scans of 8-bit and 16-bit dot-product codes; see `kernels.scalar_quantizer`."""

import math

import numpy as np

from nearkin.indexes.dot_products import is_dot_product_metric
from nearkin.indexes.searchers.base import PlanCandidate
from nearkin.indexes.searchers.quantized_scan import (
    QuantizedScan,
    create_plan_candidate,
    estimate_search_stats,
)
from nearkin.indexes.searchers.uniform import plan_uniform_scan
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.compiler import has_host_feature
from nearkin.jit.simd import F64
from nearkin.kernels.dot_microkernels import ByteDot, QuadDot, WordDot
from nearkin.kernels.points import PointSource, create_point_reader, load_rounded_points
from nearkin.kernels.quantized_scan import (
    LIMIT_CONSTANT,
    LIMIT_LINEAR,
    LIMIT_QUADRATIC,
    QUERY_WEIGHT,
    SINE_BASE,
    SINE_SLOPE,
)
from nearkin.kernels.scalar_quantizer import (
    MIN_NORM,
    QueryEncoder,
    RowEncoder,
    compile_dot_encoder,
    encode_dot_blocks,
    encode_dot_queries,
)
from nearkin.utils.arrays import Array, Floats, Ints, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range

_MAX_FEATURES = 100_000  # keeps every integer total within 32 bits
_MIN_TASK_VALUES = 2**18
_MAX_TASK_VALUES = 2**21
_ROW_OVERHEAD_VALUES = 48


def count_task_rows(vectors: VectorStore, row_count: int, thread_count: int) -> int:
    """Return the number of rows for each task of a pass over `row_count` rows like `vectors`."""
    value_count = row_count * (vectors.feature_count + _ROW_OVERHEAD_VALUES)
    round_count = divide_round_up(value_count, thread_count * _MAX_TASK_VALUES)
    task_count = min(round_count * thread_count, value_count // _MIN_TASK_VALUES)
    return max(divide_round_up(row_count, max(task_count, 1)), 1)


class AffineTransform:
    """`(x - center) * scales`, which gives typical rows a norm near 1 and is robust to outliers.

    Attributes
    ----------
    unit : float
        The factor by which the transform multiplies distances: a power of two.
    feature_count : int
        Of the output.
    relative_error : float
        The fraction of |q|^2 + |x|^2 by which a projection may overstate a squared distance.
    projection_cost : float
        The nanoseconds of projecting one point.
    """

    relative_error = 0.0
    projection_cost = 0.0

    def __init__(self, vectors: VectorStore) -> None:
        self.center, self.unit = vectors.center_and_unit
        with np.errstate(over="ignore"):
            self.scales = vectors.get_axis_scales() * self.unit
        self.feature_count = vectors.feature_count

    def project_queries(self, queries: Floats) -> Floats:
        """Return the rows to which the encoder applies `center` and `scales`."""
        return queries

    def create_source(
        self, rows: Array, row_scales: Floats | None, positions: Array
    ) -> tuple[PointSource, Array]:
        """Return the transformed `rows[positions]`, and a matrix to keep alive while reading them.

        `positions` is int32.
        """
        reader = create_point_reader(rows.dtype, self.center, self.scales, row_scales)
        return PointSource(reader, rows.ctypes.data, positions), rows

    def sample_points(
        self, vectors: VectorStore, positions: Ints, thread_count: int
    ) -> tuple[Array, Floats]:
        """Return transformed rows in float32, and their squared norms; see `load_rounded_point`."""
        points = np.empty((len(positions), self.feature_count), np.float32)
        squared_norms = np.empty(len(positions))

        def load_task(task: slice) -> None:
            task_positions = positions[task].astype(np.int32)
            source, _rows = self.create_source(vectors.rows, vectors.row_scales, task_positions)
            point = np.empty(self.feature_count)
            load_rounded_points(source, point, points[task], squared_norms[task])

        task_size = count_task_rows(vectors, len(positions), thread_count)
        run_tasks(load_task, split_range(len(positions), task_size), thread_count)
        return points, squared_norms


def select_dot_microkernel(feature_count: int, code_bits: int) -> WordDot:
    """Return the fastest microkernel on this CPU for codes of 8 or 16 bits."""
    if code_bits == 16:
        return WordDot()
    if has_host_feature("avx512vnni"):
        return QuadDot()
    chunk_count = divide_round_up(ByteDot(0).count_steps(feature_count), ByteDot.steps_per_chunk)
    return ByteDot(dropped_bits=(chunk_count - 1).bit_length())


class DotProductScan(QuantizedScan):
    """For a Euclidean lower bound. 16-bit codes suit neighbors that are too close for 8 bits.

    Parameters
    ----------
    centers : array of shape (run_count, transform.feature_count), optional
        The point to which the codes of each run of `row_offsets` are relative. By default, zero.
    """

    _bias_factor = (1 - 2e-6) / 2  # gives a lower bound in float32

    def __init__(
        self,
        vectors: VectorStore,
        transform: AffineTransform,
        code_bits: int,
        thread_count: int,
        row_offsets: Ints | None = None,
        centers: Array | None = None,
    ) -> None:
        self.name = f"sq{code_bits}"
        self.distance_scale = transform.unit
        self.transform = transform
        feature_count = transform.feature_count
        microkernel = select_dot_microkernel(feature_count, code_bits)
        step_count = microkernel.count_steps(feature_count)
        self._padded_feature_count = step_count * microkernel.features_per_step
        self._centers = np.zeros(
            (1 if centers is None else len(centers), self._padded_feature_count)
        )
        if centers is not None:
            self._centers[:, :feature_count] = centers
        self._row_encoder = RowEncoder(
            compile_dot_encoder(type(microkernel), is_query=False),
            microkernel.block_size,
            microkernel.interleave,
            microkernel.bytes_per_step // microkernel.block_size,
            self._bias_factor,
            -microkernel.total_scale,
        )
        super().__init__(vectors, microkernel, feature_count, thread_count, row_offsets)
        if microkernel.zero_point:  # each chunk has a 32-bit correction word
            self.query_code_size += 4 * divide_round_up(step_count, microkernel.steps_per_chunk)
        angle, code_norm, product = self.max_row_errors.tolist()
        # A row within r of q has |x|^2 <= 2 |q|^2 + 2 r^2. The constants cover float64 rounding.
        self._query_encoder = QueryEncoder(
            compile_dot_encoder(type(microkernel), is_query=True),
            angle,
            code_norm,
            product,
            vectors.kernel_view.tolerance,
            squared_stretch=1 + 2.1 * transform.relative_error + 1e-9,
            squared_norm_error=3.1 * transform.relative_error + 1e-20,
        )
        self._query_reader = create_point_reader(F64, transform.center, transform.scales)

    def _count_task_blocks(self, thread_count: int) -> int:
        row_count = count_task_rows(self.vectors, self.vectors.row_count, thread_count)
        return divide_round_up(row_count, self.microkernel.block_size)

    def encode_blocks(self, blocks: slice) -> Floats:
        positions = self._list_block_positions(blocks).astype(np.int32, copy=False)
        vectors = self.vectors
        source, _rows = self.transform.create_source(vectors.rows, vectors.row_scales, positions)
        errors = encode_dot_blocks(
            self._row_encoder,
            source,
            self._row_counts[blocks],
            self.block_offsets[1:].searchsorted(np.arange(blocks.start, blocks.stop), "right"),
            self._centers,
            np.zeros(self._padded_feature_count),
            self._code_blocks[blocks].view(np.uint8),
            self._row_terms[blocks],
        )
        return np.array(errors)

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        encode_dot_queries(
            self._query_encoder,
            self._query_reader,
            self.transform.project_queries(queries),
            self._centers[0],
            np.zeros(self._padded_feature_count),
            codes,
            coefficients,
        )


class InnerProductScan(DotProductScan):
    """For the inner product. Only the rows are centered: q.x = q.center + q.(x - center)."""

    _bias_factor = 0.0

    def __init__(
        self, vectors: VectorStore, transform: AffineTransform, code_bits: int, thread_count: int
    ) -> None:
        super().__init__(vectors, transform, code_bits, thread_count)
        self._query_center = np.zeros_like(transform.center)
        self._query_reader = create_point_reader(F64, self._query_center, transform.scales)

    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            products = queries * self.transform.center
            rounding_errors = self.vectors.kernel_view.tolerance * np.abs(products).sum(axis=1)
            center_products = products.sum(axis=1) + rounding_errors
            super().encode_queries(queries, codes, coefficients)
            slopes = coefficients[:, QUERY_WEIGHT] * self.distance_scale
            # The last term covers rows below MIN_NORM, whose codes are zero.
            intercepts = center_products * self.distance_scale * slopes
            intercepts += 1e5 * self.encoded_feature_count * MIN_NORM
        is_unencoded = coefficients[:, LIMIT_CONSTANT] == np.inf
        coefficients[:, LIMIT_CONSTANT] = np.where(is_unencoded, np.inf, intercepts)
        coefficients[:, LIMIT_LINEAR] = slopes
        coefficients[:, LIMIT_QUADRATIC] = 0
        coefficients[:, SINE_BASE] = 1
        coefficients[:, SINE_SLOPE] = 0


def _estimate_sq8_pass_ratio(vectors: VectorStore, k: int) -> float:
    """Return the rows that pass an 8-bit filter per neighbor in the worst case, isotropic noise."""
    # Cosines are then normal, with a variance of 1 / feature_count. Both values below are in
    # standard deviations.
    kth_quantile = math.sqrt(2 * math.log(1 + vectors.row_count / (3 * k)))
    cosine_error = 0.017 if has_host_feature("avx512vnni") else 0.026
    error = min(cosine_error * math.sqrt(vectors.feature_count), kth_quantile)
    return math.exp(error * (kth_quantile - error / 2))


def plan_quantized_scans(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return the scalar-quantized scans that support `vectors`, with their prior costs."""
    if vectors.is_sparse or vectors.feature_count > _MAX_FEATURES:
        return []
    lower_bound = vectors.lower_bound
    precise_stats = estimate_search_stats(vectors, k, pass_ratio=1.2)
    if lower_bound and lower_bound.norm.p in (1, np.inf):
        return [plan_uniform_scan(vectors, lower_bound.norm.p, precise_stats)]
    if not is_dot_product_metric(vectors.metric):
        return []
    scan_class = DotProductScan if lower_bound else InnerProductScan

    def plan_scan(code_bits: int, search_stats: Floats) -> PlanCandidate:
        def build(thread_count: int) -> DotProductScan:
            return scan_class(vectors, AffineTransform(vectors), code_bits, thread_count)

        microkernel = select_dot_microkernel(vectors.feature_count, code_bits)
        return create_plan_candidate(
            f"sq{code_bits}", vectors, microkernel, vectors.feature_count, search_stats, build
        )

    coarse_stats = estimate_search_stats(vectors, k, _estimate_sq8_pass_ratio(vectors, k))
    return [plan_scan(8, coarse_stats), plan_scan(16, precise_stats)]
