"""An 8-bit scan that skips whole clusters of rows; see `kernels.partitions`.

Centroids affect only the speed, so they are fitted to a sample. The rows stay in storage order.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from nearkin.indexes.clustering import LocalSpace, cluster_rows
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate
from nearkin.indexes.searchers.dot_product import (
    AffineTransform,
    DotProductScan,
    count_task_rows,
    select_dot_microkernel,
)
from nearkin.indexes.searchers.quantized_scan import BlockScan
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.jit.simd import F64
from nearkin.kernels.linear_algebra import SUMMATION_BLOCK_SIZE, TILE_ROWS, PackedMatrix
from nearkin.kernels.partitions import (
    CentroidView,
    PartitionView,
    ScoreBuffer,
    assign_labels,
    compile_argmin,
    scan_partitions,
)
from nearkin.kernels.points import MAX_ROW_NORM, PointSource, create_point_reader
from nearkin.kernels.quantized_scan import COEFFICIENT_COUNT, CandidateBuffer
from nearkin.kernels.result_handler import (
    STAT_CANDIDATES,
    STAT_DISTANCES,
    STAT_NODES,
    STAT_REFINED,
    ResultHandler,
)
from nearkin.metrics.minkowski import Euclidean
from nearkin.utils.arrays import Array, Floats, Ints, compute_offsets
from nearkin.utils.parallel import acquire_scratch, run_tasks, split_range

MAX_TASK_QUERIES = 2000

_CODE_BITS = 8
_ASSIGNMENT_CHUNK_ROWS = 8 * TILE_ROWS
_MAX_RUN_QUERIES = 120
_NO_MARGINS = np.empty((0, 0), np.float32)

_MIN_ROWS = 8192
_MIN_PARTITIONS = 32
_MAX_PARTITIONS = 1024
_PARTITIONS_PER_ROOT_ROW_COUNT = 0.45
_MIN_QUERIES_PER_PARTITION = 30
_MIN_ROWS_PER_PARTITION = 128
_REFINE_COST_RATIO = 0.5  # to an unpartitioned scan, since the nearest rows come first
_REFINEMENT_RATIO = 4
_TRAINING_ROWS_PER_PARTITION = 16
_TRAINING_VALUES_PER_THREAD = 2**18
_SAMPLE_QUERY_COUNT = 32
_MIN_SAMPLE_ROWS = 512
_MAX_SAMPLE_ROWS = 8192
_MAX_MEDIAN_RATIO = 0.62  # see `Concentration`
_MAX_CLUSTERED_QUINTILE_RATIO = 0.59
_MAX_SCANNED_FRACTION = 0.45
_GOOD_SCANNED_FRACTION = 0.15
_SAMPLE_BUDGET_FRACTION = 0.002
_PLANNING_FRACTION = 0.015
_CLUSTERED_PLANNING_FRACTION = 0.07


class Centroids:
    """Finds the labels of the points of `transform`, among the float32 centroids `values`."""

    def __init__(self, transform: AffineTransform, values: Array) -> None:
        self.transform = transform
        self.values = values
        self._squared_norms = np.square(values, dtype=np.float64).sum(axis=1)
        matrix = PackedMatrix(-values.T).get_kernel_view()
        half_squared_norms = np.full(matrix.shape[1], np.inf, np.float32)
        half_squared_norms[: len(values)] = self._squared_norms / 2
        rounding_count = SUMMATION_BLOCK_SIZE + values.shape[1] / SUMMATION_BLOCK_SIZE + 12
        self.view = CentroidView(
            matrix, half_squared_norms, rounding_count * 2.0**-24, compile_argmin()
        )

    def allocate_buffer(self, point_count: int) -> ScoreBuffer:
        return ScoreBuffer.allocate(point_count, self.transform.feature_count, self.view)

    def assign_rows(
        self, vectors: VectorStore, positions: Array, thread_count: int
    ) -> tuple[Array, Floats]:
        """Return the labels of the rows at the int32 `positions`, and `PartitionView.margins`."""
        labels = np.empty(len(positions), np.uint16)
        shape = (len(self.values), len(self.view.half_squared_norms))
        scratch: list[tuple[ScoreBuffer, Array]] = []

        def create_scratch() -> tuple[ScoreBuffer, Array]:
            return self.allocate_buffer(_ASSIGNMENT_CHUNK_ROWS), np.full(shape, np.inf, np.float32)

        def assign_task(task: slice) -> None:
            source, _rows = self.transform.create_source(
                vectors.rows, vectors.row_scales, positions[task]
            )
            with acquire_scratch(scratch, create_scratch) as (buffer, margins):
                assign_labels(source, self.view, buffer, labels[task], margins)

        task_size = count_task_rows(vectors, len(positions), thread_count)
        run_tasks(assign_task, split_range(len(positions), task_size), thread_count)
        margins = functools.reduce(np.minimum, (margins for _, margins in scratch))
        return labels, np.ascontiguousarray(margins.T[: shape[0]] - self._compute_pair_errors())

    def _compute_pair_errors(self) -> Floats:
        """Return the error that each pair of centroids adds to a bound."""
        errors: Floats = 2 * self.view.score_error * self._squared_norms + 1e-30
        return errors[:, None] + errors

    def compute_separations(self) -> Floats:
        """Return upper bounds on the distances between the centroids."""
        products = PackedMatrix(self.values.T).apply(self.values)
        squared = self._squared_norms[:, None] + self._squared_norms - 2 * products
        separations: Floats = np.sqrt(squared + self._compute_pair_errors())
        np.fill_diagonal(separations, 0)
        return separations


class Partitioning:
    """Assigns each row to its nearest centroid, and routes the queries of a scan."""

    def __init__(self, vectors: VectorStore, centroids: Centroids, thread_count: int) -> None:
        self._vectors = vectors
        self._centroids = centroids
        all_positions = np.arange(vectors.row_count, dtype=np.int32)
        self._labels, self._margins = centroids.assign_rows(vectors, all_positions, thread_count)
        transform = centroids.transform
        self._query_reader = create_point_reader(F64, transform.center, transform.scales)

    def take_row_order(self) -> tuple[Array, Ints]:
        """Return the rows' int32 positions by partition, and the partitions' offsets. Call once."""
        labels = self._labels
        del self._labels
        row_counts = np.bincount(labels, minlength=len(self._centroids.values))
        return np.argsort(labels, kind="stable").astype(np.int32), compute_offsets(row_counts)

    def create_view(self, centers: Floats, block_offsets: Ints) -> PartitionView:
        separations = self._centroids.compute_separations()
        visit_order = np.argsort(separations, axis=1).astype(np.int16)
        return PartitionView(centers, block_offsets, self._margins, separations, visit_order)

    def _create_query_source(self, queries: Floats) -> tuple[PointSource, Floats]:
        """As `AffineTransform.create_source`, but faster for one query."""
        rows = self._centroids.transform.project_queries(queries)
        positions = np.arange(len(rows), dtype=np.int32)
        return PointSource(self._query_reader, rows.ctypes.data, positions), rows

    def order_queries(self, queries: Queries, thread_count: int) -> Ints:
        labels = np.empty(queries.count, np.uint16)

        def assign_task(task: slice) -> None:
            source, _rows = self._create_query_source(queries.records[task])
            buffer = self._centroids.allocate_buffer(_ASSIGNMENT_CHUNK_ROWS)
            assign_labels(source, self._centroids.view, buffer, labels[task], _NO_MARGINS)

        task_size = count_task_rows(self._vectors, queries.count, thread_count)
        run_tasks(assign_task, split_range(queries.count, task_size), thread_count)
        return np.argsort(labels, kind="stable")

    def bind(
        self,
        scan: BlockScan,
        kernel: Callable[..., None],
        partitions: PartitionView,
        result_handler: ResultHandler,
    ) -> Callable[[Queries], None]:
        """See `Searcher.bind`. `kernel` is `scan_partitions`, with its encoders bound."""
        k = result_handler.k
        max_run_size = min(BlockScan.get_max_task_size(scan, k), _MAX_RUN_QUERIES)
        run_size = min(len(result_handler.thresholds), max_run_size)
        padded_size = run_size + -run_size % scan.query_group_size
        arguments = (
            scan.get_scan_params(scan.query_group_size),
            scan.get_scan_params(1),
            self._vectors.kernel_view,
            self._centroids.view,
            partitions,
        )
        scratch = (
            ScoreBuffer.allocate(run_size, partitions.centroids.shape[1], self._centroids.view),
            np.empty(run_size),
            np.zeros((padded_size, scan.query_code_size), np.uint8),
            np.zeros((run_size, COEFFICIENT_COUNT)),
            CandidateBuffer.allocate(padded_size, scan.get_buffer_capacity(k)),
        )

        def search_queries(queries: Queries) -> None:
            source, _rows = self._create_query_source(queries.records)
            kernel(*arguments, queries.records, source, *scratch, result_handler)

        return search_queries

    def compute_query_cost(self, scan: BlockScan, search_stats: Floats) -> float:
        scan_cost = cost_model.estimate_quantized_scan_cost(
            self._vectors.rows,
            self._vectors.row_cost,
            scan.microkernel,
            scan.step_count,
            search_stats[STAT_CANDIDATES],
            search_stats[STAT_REFINED],
            block_count=search_stats[STAT_DISTANCES],
        )
        return scan_cost + _estimate_routing_cost(self._centroids, search_stats[STAT_NODES])


class PartitionedScan(DotProductScan):
    """Encodes each row relative to its nearest centroid."""

    is_divisible = False

    def __init__(self, vectors: VectorStore, centroids: Centroids, thread_count: int) -> None:
        self._partitioning = Partitioning(vectors, centroids, thread_count)
        self.positions, row_offsets = self._partitioning.take_row_order()
        super().__init__(
            vectors, centroids.transform, _CODE_BITS, thread_count, row_offsets, centroids.values
        )
        self.name = _get_searcher_name(centroids.transform)
        self._partitions = self._partitioning.create_view(self._centers, self.block_offsets)

    def order_queries(self, queries: Queries, thread_count: int) -> Ints:
        return self._partitioning.order_queries(queries, thread_count)

    def get_max_task_size(self, k: int) -> int:
        return MAX_TASK_QUERIES

    def bind(
        self, result_handler: ResultHandler, partition: Partition = (0, 1)
    ) -> Callable[[Queries], None]:
        kernel = functools.partial(scan_partitions, self._query_encoder, None)
        return self._partitioning.bind(self, kernel, self._partitions, result_handler)

    def compute_query_cost(self, search_stats: Floats) -> float:
        return self._partitioning.compute_query_cost(self, search_stats)


def _get_searcher_name(transform: AffineTransform) -> str:
    return "partitioned_pca" if transform.projection_cost else "partitioned"


def _estimate_routing_cost(centroids: Centroids, visit_count: float) -> float:
    count, feature_count = centroids.values.shape
    routing_cost = cost_model.estimate_routing_cost(count, feature_count, visit_count)
    return routing_cost + centroids.transform.projection_cost


def fit_centroids(
    vectors: VectorStore, transform: AffineTransform, count: int, thread_count: int
) -> Centroids:
    """Return about `count` centroids, by k-means on a sample."""
    positions = vectors.sample_positions(count * _TRAINING_ROWS_PER_PARTITION)
    points, _ = transform.sample_points(vectors, positions, thread_count)
    sample = VectorStore(Euclidean(), points, positions, None)
    # Threads would contend for the GIL between the short tasks of a small sample.
    space = LocalSpace(sample, min(thread_count, 1 + points.size // _TRAINING_VALUES_PER_THREAD))
    means = cluster_rows(space, _TRAINING_ROWS_PER_PARTITION).centroids
    return Centroids(transform, (means[:, : points.shape[1]] / space.unit).astype(np.float32))


def _estimate_radii(
    vectors: VectorStore, query_positions: Ints, k: int, budget: float, thread_count: int
) -> Floats:
    """Estimate the k-th distances of the rows at `query_positions`, from a sample."""
    row_cost = cost_model.estimate_assignment_cost(len(query_positions), vectors.feature_count)
    affordable_size = max(_SAMPLE_BUDGET_FRACTION * budget / row_cost, _MIN_SAMPLE_ROWS)
    size = int(min(affordable_size, _MAX_SAMPLE_ROWS, vectors.row_count // 4))
    positions = vectors.sample_positions(size, seed=1)
    transform = AffineTransform(vectors)
    points, squared_norms = transform.sample_points(vectors, positions, thread_count)
    queries, query_norms = transform.sample_points(vectors, query_positions, 1)
    scores = PackedMatrix(-queries.T).apply(points).T.copy()
    scores += np.fmin(squared_norms / 2, MAX_ROW_NORM**2).astype(np.float32)
    scores[query_positions[:, None] == positions] = np.inf  # a row is not its own neighbor
    rank = min(k * size // vectors.row_count, size // 2)
    kth_scores = np.partition(scores, rank, axis=1)[:, rank] if rank else scores.min(axis=1)
    radii: Floats = np.sqrt(np.maximum(2 * kth_scores + query_norms, 0))
    return radii


def _get_planning_fraction(vectors: VectorStore) -> float:
    """Return the fraction of the budget to spend on sampling, by the evidence of clusters."""
    quintile_ratios, median_ratios = vectors.concentration
    if (median_ratios < _MAX_MEDIAN_RATIO).sum() < 2:
        return 0
    # Few features give low ratios without clusters. Gaussian rows stay above this curve.
    gaussian_ratio = vectors.feature_count / (vectors.feature_count + 12)
    is_clustered = quintile_ratios < min(_MAX_CLUSTERED_QUINTILE_RATIO, gaussian_ratio)
    return _CLUSTERED_PLANNING_FRACTION if is_clustered.mean() >= 0.5 else _PLANNING_FRACTION


def _estimate_visits(
    vectors: VectorStore,
    centroids: Centroids,
    query_positions: Ints,
    radii: Floats,
    thread_count: int,
) -> tuple[float, float]:
    """Return the fraction of the rows and the number of partitions that a query scans."""
    count = len(centroids.values)
    positions = vectors.sample_positions(count * _TRAINING_ROWS_PER_PARTITION, seed=1)
    labels, margins = centroids.assign_rows(vectors, positions.astype(np.int32), thread_count)
    source, _rows = centroids.transform.create_source(
        vectors.rows, vectors.row_scales, query_positions.astype(np.int32)
    )
    buffer = centroids.allocate_buffer(len(radii))
    assign_labels(source, centroids.view, buffer, np.empty(len(radii), np.uint16), _NO_MARGINS)
    scores = buffer.scores[:, :count]
    gaps = margins[buffer.labels] + (scores - scores.min(axis=1, keepdims=True))
    with np.errstate(invalid="ignore"):
        is_visited = ~(gaps > centroids.compute_separations()[buffer.labels] * radii[:, None])
    scanned_counts = is_visited @ np.bincount(labels, minlength=count)
    return scanned_counts.mean() / len(positions), is_visited.sum(axis=1).mean()


def _list_partition_counts(
    row_count: int, feature_count: int, query_count: int, max_cost: float
) -> list[int]:
    """Return ascending partition counts, each of which takes at most `max_cost` to evaluate."""

    def is_affordable(count: int) -> bool:
        sample_size = count * _TRAINING_ROWS_PER_PARTITION
        cost = cost_model.estimate_partition_planning_cost(sample_size, count, feature_count)
        return cost <= max_cost

    max_count = min(
        query_count // _MIN_QUERIES_PER_PARTITION,
        row_count // _MIN_ROWS_PER_PARTITION,
        _MAX_PARTITIONS,
    )
    while max_count >= _MIN_PARTITIONS and not is_affordable(max_count):
        max_count = 7 * max_count // 8
    if max_count < _MIN_PARTITIONS:
        return []
    count = max(int(_PARTITIONS_PER_ROOT_ROW_COUNT * math.sqrt(row_count)), _MIN_PARTITIONS)
    if max_count < 2 * count:
        return [min(count, max_count)]
    return [count, min(_REFINEMENT_RATIO * count, max_count)]


def plan_partitioned_scan(
    vectors: VectorStore,
    k: int,
    budget: float,
    thread_count: int,
    query_count: int,
    unpartitioned_cost: float,
    projection: AffineTransform | None = None,
    create_scan: Callable[[VectorStore, Centroids, int], BlockScan] = PartitionedScan,
) -> PlanCandidate | None:
    """Fit and evaluate centroids on samples, and return the best partition count's candidate.

    Returns None if queries would skip too few rows, or if `budget` does not amortize the samples.

    Parameters
    ----------
    budget : float
        The cost in nanoseconds of the best other plan for `query_count` queries.
    unpartitioned_cost : float
        The estimated cost of a query in the same 8-bit scan without partitions.
    projection : PCATransform, optional
    create_scan : callable, default=PartitionedScan
        Any other scan must keep no codes.
    """
    feature_count = (projection or vectors).feature_count
    microkernel = select_dot_microkernel(feature_count, _CODE_BITS)
    block_count = vectors.row_count / microkernel.block_size
    step_count = microkernel.count_steps(feature_count)
    filter_cost = cost_model.estimate_filter_cost(microkernel, step_count, block_count)
    refine_cost = _REFINE_COST_RATIO * max(unpartitioned_cost - filter_cost, 0)
    encoding_cost = cost_model.estimate_quantized_build_cost(*vectors.rows.shape)
    if (
        not vectors.lower_bound
        or vectors.row_count < _MIN_ROWS
        or (create_scan is PartitionedScan and feature_count > vectors.max_code_bytes)
        or 2 * encoding_cost + query_count * refine_cost > budget
        or _CLUSTERED_PLANNING_FRACTION * budget < cost_model.PARTITION_PLANNING_NS
    ):
        return None
    planning_fraction = _get_planning_fraction(vectors)
    if not planning_fraction:
        return None
    max_cost = planning_fraction * budget
    counts = _list_partition_counts(vectors.row_count, feature_count, query_count, max_cost)
    if not counts:
        return None
    query_positions = vectors.sample_positions(_SAMPLE_QUERY_COUNT, seed=2)
    radii = _estimate_radii(vectors, query_positions, k, budget, thread_count)
    transform = projection or AffineTransform(vectors)
    candidates = []
    for count in counts:
        centroids = fit_centroids(vectors, transform, count, thread_count)
        fraction, visit_count = _estimate_visits(
            vectors, centroids, query_positions, radii, thread_count
        )
        if fraction <= _MAX_SCANNED_FRACTION:
            row_cost = cost_model.estimate_assignment_cost(*centroids.values.shape)
            row_cost += 2 * transform.projection_cost
            routing_cost = _estimate_routing_cost(centroids, visit_count)
            # Later batches may be too small to share passes, which matters where few are skipped.
            scan_cost = fraction * (1 + fraction) * filter_cost
            candidates.append(
                PlanCandidate(
                    _get_searcher_name(transform),
                    encoding_cost + vectors.row_count * row_cost,
                    routing_cost + scan_cost + refine_cost,
                    functools.partial(create_scan, vectors, centroids),
                )
            )
        if fraction <= _GOOD_SCANNED_FRACTION:
            break
    return min(
        candidates,
        key=lambda candidate: candidate.build_cost + query_count * candidate.query_cost,
        default=None,
    )
