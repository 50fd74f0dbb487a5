"""A quantized scan of a few principal components, plus the norm of the residual.

For any orthonormal axes that map never increases a distance, so the axes affect only the speed, and
an estimate from a sample suffices. See Ravi Kanth, Agrawal and Singh, "Dimensionality Reduction for
Similarity Searching in Dynamic Databases" (1998).
"""

import math
from dataclasses import dataclass

import numpy as np

from nearkin.indexes.planner import cost_model
from nearkin.indexes.searchers.base import PlanCandidate
from nearkin.indexes.searchers.dot_product import (
    AffineTransform,
    DotProductScan,
    select_dot_microkernel,
)
from nearkin.indexes.searchers.quantized_scan import (
    create_plan_candidate,
    estimate_query_cost,
    estimate_search_stats,
)
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.simd import F64
from nearkin.kernels.linear_algebra import (
    SUMMATION_BLOCK_SIZE,
    TILE_ROWS,
    PackedMatrix,
    orthonormalize_rows,
)
from nearkin.kernels.points import MAX_ROW_NORM, PointSource, create_point_reader, project_points
from nearkin.utils.arrays import Array, Floats
from nearkin.utils.parallel import run_tasks, split_range

_OUTPUT_SIZES = (16, 32, 64, 96, 128, 192, 256)  # the components, plus 1 for the residual
_MIN_ROWS = 4096
_TRAINING_ROWS = 1024
_VALIDATION_ROWS = 1024
_VALIDATION_QUERIES = 64
_CODE_BITS = 8
_QUANTIZATION_ERROR = 0.025  # relative to the norm of a row
_MIN_ANISOTROPY = 4  # feature_count times the mean squared cosine, which is 1 for isotropic rows
_MIN_BUDGET_RATIO = 12  # of the budget to the cost of fitting
_NEGLIGIBLE_BUDGET_RATIO = 50
_MAX_COST_RATIO = 1.5  # to the budget; a measurement can show that the other plans cost more
_PROJECTION_CHUNK_ROWS = 8 * TILE_ROWS


def _orthonormalize(vectors: Array) -> Floats:
    basis = np.array(vectors, np.float64, order="C")
    orthonormalize_rows(basis)
    return basis


def _multiply_matrices(left: Array, right: Array, thread_count: int) -> Array:
    matrix = PackedMatrix(right.astype(np.float32))
    row_slices = split_range(len(left), 192)
    return np.concatenate(
        run_tasks(lambda row_slice: matrix.apply(left[row_slice]), row_slices, thread_count)
    )


class PCATransform(AffineTransform):
    """Maps a point to its coordinates on the orthonormal `axes` and the norm of its residual."""

    def __init__(self, input_transform: AffineTransform, axes: Floats) -> None:
        self._input_transform = input_transform
        self.unit = input_transform.unit
        self.feature_count = len(axes) + 1
        self.center = np.zeros(self.feature_count)
        self.scales = np.ones(self.feature_count)
        # A random rotation equalizes the variances of the coordinates, which suits 8-bit codes.
        rotation = _orthonormalize(np.random.default_rng(0).standard_normal((len(axes), len(axes))))
        projection = PackedMatrix(axes).apply(rotation).T.astype(np.float32)
        self._projection = PackedMatrix(projection).get_kernel_view()
        self._query_reader = create_point_reader(
            F64, input_transform.center, input_transform.scales
        )
        self.projection_cost = cost_model.estimate_projection_cost(*projection.shape)
        # A bound on the error in the squared norm of a unit vector's float32 coordinates.
        block_count = input_transform.feature_count / SUMMATION_BLOCK_SIZE
        rounding_count = SUMMATION_BLOCK_SIZE + block_count + 4
        self._norm_error = 2.1 * math.sqrt(self.feature_count) * rounding_count * 2.0**-24
        self.relative_error = 3 * self._norm_error

    def _project_points(self, source: PointSource) -> Floats:
        input_size, padded_size = self._projection.shape.tolist()
        chunk_size = min(len(source.positions), _PROJECTION_CHUNK_ROWS)
        projected = np.empty((len(source.positions), self.feature_count))
        project_points(
            source,
            self._projection,
            self._norm_error,
            np.empty(input_size),
            np.empty((chunk_size, input_size), np.float32),
            np.empty((chunk_size, padded_size), np.float32),
            projected,
        )
        return projected

    def project_queries(self, queries: Floats) -> Floats:
        positions = np.arange(len(queries), dtype=np.int32)
        return self._project_points(PointSource(self._query_reader, queries.ctypes.data, positions))

    def create_source(
        self, rows: Array, row_scales: Floats | None, positions: Array
    ) -> tuple[PointSource, Array]:
        source, _rows = self._input_transform.create_source(rows, row_scales, positions)
        projected = self._project_points(source)
        return super().create_source(projected, None, np.arange(len(projected), dtype=np.int32))


class PCAScan(DotProductScan):
    """An 8-bit scan of the output of a `PCATransform`."""

    def __init__(self, vectors: VectorStore, transform: PCATransform, thread_count: int) -> None:
        super().__init__(vectors, transform, _CODE_BITS, thread_count)
        self.name = "pca"


@dataclass
class PCAPlanCandidate(PlanCandidate):
    transform: PCATransform


def _estimate_principal_axes(unit_vectors: Array, axis_count: int, thread_count: int) -> Floats:
    """Run two subspace iterations, starting from evenly spaced rows."""
    axes = unit_vectors[np.linspace(0, len(unit_vectors) - 1, axis_count).astype(int)]
    transposed = np.ascontiguousarray(unit_vectors.T)
    for _ in range(2):
        components = _multiply_matrices(unit_vectors, axes.T, thread_count)
        axes = _orthonormalize(_multiply_matrices(transposed, components, thread_count).T)
    return axes


def _measure_pass_ratios(
    unit_vectors: Array, norms: Floats, axes: Floats, output_sizes: list[int], thread_count: int
) -> list[float]:
    """For each output size, return the mean number of sample rows that pass a 1-NN filter."""
    queries = slice(0, len(unit_vectors), len(unit_vectors) // _VALIDATION_QUERIES)
    query_norms = norms[queries]

    squared_norm_sums = norms[:, None] ** 2 + query_norms**2
    norm_products = 2 * np.outer(norms, query_norms)

    def compute_distances(cosines: Array) -> Array:
        squared = squared_norm_sums - norm_products * cosines
        np.fill_diagonal(squared[queries], np.inf)  # a query is not its own neighbor
        return np.sqrt(np.maximum(squared, 0))

    true_cosines = _multiply_matrices(unit_vectors, unit_vectors[queries].T, thread_count)
    radii = compute_distances(true_cosines).min(axis=0)
    radii += np.minimum(radii, query_norms) / (radii + 1e-300) * _QUANTIZATION_ERROR * query_norms
    all_components = _multiply_matrices(unit_vectors, axes.T, thread_count)

    def measure_pass_ratio(output_size: int) -> float:
        components = all_components[:, : output_size - 1]
        residuals = np.sqrt(np.maximum(1 - (components**2).sum(axis=1), 0))
        cosines = _multiply_matrices(components, components[queries].T, 1)
        cosines += np.outer(residuals, residuals[queries])
        return max(1.0, float((compute_distances(cosines) <= radii).sum(axis=0).mean()))

    return run_tasks(measure_pass_ratio, output_sizes, thread_count)


def plan_pca_scan(
    vectors: VectorStore, k: int, budget: float, thread_count: int
) -> PCAPlanCandidate | None:
    """Fit and evaluate the projection on samples, and return the best output size's candidate.

    Returns None if the variance is isotropic, or if `budget`, the cost in nanoseconds of the best
    other plan, does not amortize the fit.
    """
    is_euclidean = vectors.lower_bound is not None and vectors.lower_bound.norm.p == 2
    if vectors.is_sparse or not is_euclidean or vectors.row_count < _MIN_ROWS:
        return None
    feature_count = vectors.feature_count
    max_fit_cost = budget / _MIN_BUDGET_RATIO
    output_sizes = [
        size
        for size in _OUTPUT_SIZES
        if 3 * size <= 2 * feature_count
        and cost_model.estimate_pca_fit_cost(_TRAINING_ROWS, feature_count, size) < max_fit_cost
    ]
    if not output_sizes:
        return None
    transform = AffineTransform(vectors)

    def sample_normalized(size: int, seed: int = 0) -> tuple[Array, Floats]:
        positions = vectors.sample_positions(size, seed)
        points, squared_norms = transform.sample_points(vectors, positions, thread_count)
        norms = np.fmin(np.sqrt(squared_norms), MAX_ROW_NORM)
        points *= (1 / np.maximum(norms, 1e-30)).astype(np.float32)[:, None]
        return points, norms

    unit_vectors, _ = sample_normalized(_VALIDATION_QUERIES)
    cosines = _multiply_matrices(unit_vectors, unit_vectors.T, 1)
    anisotropy = (cosines[np.triu_indices(len(cosines), 1)] ** 2).mean() * feature_count
    fit_cost = cost_model.estimate_pca_fit_cost(_TRAINING_ROWS, feature_count, output_sizes[-1])
    is_fit_negligible = fit_cost < budget / _NEGLIGIBLE_BUDGET_RATIO
    if anisotropy < (_MIN_ANISOTROPY / 2 if is_fit_negligible else _MIN_ANISOTROPY):
        return None

    unit_vectors, _ = sample_normalized(_TRAINING_ROWS)
    axes = _estimate_principal_axes(unit_vectors, output_sizes[-1], thread_count)
    unit_vectors, norms = sample_normalized(_VALIDATION_ROWS, seed=1)
    pass_ratios = _measure_pass_ratios(unit_vectors, norms, axes, output_sizes, thread_count)

    def build(thread_count: int) -> PCAScan:
        return PCAScan(vectors, pca_transform, thread_count)

    def plan_scan(output_size: int, pass_ratio: float) -> PlanCandidate:
        candidate = create_plan_candidate(
            "pca",
            vectors,
            select_dot_microkernel(output_size, _CODE_BITS),
            output_size,
            estimate_search_stats(vectors, k, pass_ratio),
            build,
        )
        projection_cost = cost_model.estimate_projection_cost(feature_count, output_size)
        candidate.build_cost += vectors.row_count * projection_cost
        candidate.query_cost += projection_cost
        return candidate

    unprojected_cost = estimate_query_cost(
        vectors,
        select_dot_microkernel(feature_count, _CODE_BITS),
        feature_count,
        estimate_search_stats(vectors, k, pass_ratio=1),
    )
    query_count = budget / unprojected_cost
    candidates = dict(
        zip(output_sizes, map(plan_scan, output_sizes, pass_ratios, strict=True), strict=True)
    )
    output_size, best = min(
        candidates.items(), key=lambda item: item[1].build_cost + query_count * item[1].query_cost
    )
    if best.build_cost + query_count * best.query_cost > _MAX_COST_RATIO * budget:
        return None
    pca_transform = PCATransform(transform, axes[: output_size - 1])
    return PCAPlanCandidate(best.name, best.build_cost, best.query_cost, build, pca_transform)
