"""Kernel density estimates from the segments of an index."""

import math
from typing import NamedTuple

import numpy as np

from nearkin.indexes.execution.results import create_result_handler
from nearkin.indexes.params import SearchParams
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.searchers.flat_scan import FlatScan, should_transpose
from nearkin.indexes.searchers.trees import TreeSearcher
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.kernels import density
from nearkin.kernels.density import COMPACT_KERNELS, DensityKernel
from nearkin.kernels.result_handler import STAT_DISTANCES, VectorView
from nearkin.kernels.tree_search import search_tree
from nearkin.utils.arrays import Floats, Ints
from nearkin.utils.parallel import get_thread_count, run_tasks, split_range_evenly

_MIN_RTOL = 2.0**-53
_MIN_COMPACT_LEAF_SIZE = 64
_MIN_SMOOTH_LEAF_SIZE = 256  # a distant cutoff prunes few small nodes
_SAMPLE_QUERY_COUNT = 16
_MIN_TASK_QUERIES = 16
_MAX_TASK_QUERIES = 512
_MAX_TASK_VALUES = 2**27  # keeps a task short enough for Ctrl-C
_MIN_PARALLEL_VALUES = 2**20
_MAX_TREE_SCAN_FRACTION = 0.5  # of the rows; above it, the transposed flat scan is faster
_COSINE_TERM_COUNT = 16


class DensityParams(NamedTuple):
    kernel: DensityKernel
    bandwidth: float
    atol: float
    """Relative to the normalized kernel summed over the rows' weights."""
    rtol: float


def _compute_log_cosine_integral(feature_count: int) -> float:
    """Return the logarithm of the integral of cos(pi r / 2) r ** (feature_count - 1) on [0, 1]."""
    term = math.pi / 2 / (feature_count * (feature_count + 1))
    integral = 0.0
    for start in range(feature_count + 2, feature_count + 2 * _COSINE_TERM_COUNT, 2):
        integral += term
        term *= -((math.pi / 2) ** 2) / (start * (start + 1))
    return math.log(integral)


def compute_log_normalizer(kernel: DensityKernel, bandwidth: float, feature_count: int) -> float:
    """Return the logarithm of the integral of a kernel whose peak is 1, in Euclidean space."""
    log_ball_volume = feature_count / 2 * math.log(math.pi) - math.lgamma(feature_count / 2 + 1)
    match kernel:
        case "gaussian":
            log_integral = feature_count / 2 * math.log(2 * math.pi)
        case "exponential":
            log_integral = log_ball_volume + math.lgamma(feature_count + 1)
        case "tophat":
            log_integral = log_ball_volume
        case "epanechnikov":
            log_integral = log_ball_volume + math.log(2 / (feature_count + 2))
        case "linear":
            log_integral = log_ball_volume - math.log(feature_count + 1)
        case "cosine":
            log_sphere_area = log_ball_volume + math.log(feature_count)
            log_integral = log_sphere_area + _compute_log_cosine_integral(feature_count)
    return log_integral + feature_count * math.log(bandwidth)


class _WeightedSegment(NamedTuple):
    searcher: Searcher
    weights: Floats
    """By row position, the total weight of the row's live ids; then padding."""


class DensityEstimator:
    """The rows of one `SegmentStore` with their weights. It holds no reference to the store."""

    def __init__(self, store: SegmentStore, weights_by_id: Floats) -> None:
        weights_by_id = weights_by_id * store.live_ids.to_mask()
        self.sum_weight = float(weights_by_id.sum())
        # Kernels see weights up to 1, so that their sums neither overflow nor underflow.
        self._weight_unit = weights_by_id.max() or 1.0
        weights_by_id /= self._weight_unit
        self._total_weight = max(weights_by_id.sum(), 1.0)
        self._metric = store.factory.metric
        self._feature_count = store.feature_count
        self._segments = []
        for segment in store.segments:
            searcher = segment.searcher
            vectors = searcher.vectors
            padded_count = vectors.row_count + density.WEIGHT_PADDING
            positions = vectors.get_id_positions()
            weights = np.bincount(positions, weights_by_id[vectors.ids], padded_count)
            self._segments.append(_WeightedSegment(searcher, weights))

    def compute_log_densities(
        self, queries: Queries, params: DensityParams, n_jobs: int | None
    ) -> Floats:
        """Return the logarithm of each query's weighted sum of normalized kernel values."""
        log_normalizer = compute_log_normalizer(
            params.kernel, params.bandwidth, self._feature_count
        )
        log_scale = math.log(self._weight_unit) - log_normalizer
        suffixes = np.zeros((queries.count, density.RECORD_SUFFIX_SIZE))
        suffixes[:, density.MIN_DISTANCE] = np.inf
        atol_radius = self._compute_atol_radius(params, log_scale)
        thread_count = 1 if self._metric.holds_gil else get_thread_count(n_jobs)
        for segment in self._segments:
            self._add_segment(segment, queries, params, atol_radius, suffixes, thread_count)
        min_distances = suffixes[:, density.MIN_DISTANCE]
        self._metric.raise_pending_error(min_distances)
        with np.errstate(divide="ignore", over="ignore"):
            log_densities = np.log(suffixes[:, density.SUM]) + log_scale
            if params.kernel == "gaussian":
                log_densities -= (min_distances / params.bandwidth) ** 2 / 2
            elif params.kernel == "exponential":
                log_densities -= min_distances / params.bandwidth
        return log_densities

    def _compute_atol_radius(self, params: DensityParams, log_scale: float) -> float:
        if not params.atol:
            return np.inf
        log_ratio = max(math.log(self._total_weight) + log_scale - math.log(params.atol), 0)
        is_gaussian = params.kernel == "gaussian"
        return params.bandwidth * (math.sqrt(2 * log_ratio) if is_gaussian else log_ratio)

    def _add_segment(
        self,
        segment: _WeightedSegment,
        queries: Queries,
        params: DensityParams,
        atol_radius: float,
        suffixes: Floats,
        thread_count: int,
    ) -> None:
        """Add the segment's rows to each query's sum in `suffixes`."""
        searcher = segment.searcher
        vectors = searcher.vectors
        is_compact = params.kernel in COMPACT_KERNELS
        microkernel = density.compile_density_microkernel(params.kernel)
        log_rtol = math.log(max(params.rtol, _MIN_RTOL))

        def search(query_indices: Ints, use_tree: bool) -> tuple[Floats, int]:
            """Return the queries' updated suffixes, and the number of distances computed."""
            radii = np.full(len(query_indices), params.bandwidth if is_compact else np.inf)
            handler = create_result_handler(SearchParams(radii=radii), len(query_indices))
            records = np.hstack([queries.records[query_indices], suffixes[query_indices]])
            new_suffixes = records[:, vectors.feature_count :]
            threshold_addresses = new_suffixes[:, density.THRESHOLD_ADDRESS].view(np.int64)
            threshold_addresses[:] = handler.thresholds.ctypes.data + 8 * np.arange(len(radii))

            def wrap_view(view: VectorView) -> VectorView:
                layout = density.DensityLayout.pack(
                    distance_microkernel=view.distance_microkernel,
                    distance_layout=view.layout,
                    feature_count=vectors.feature_count,
                    weights=segment.weights,
                    bandwidth=params.bandwidth,
                    log_weight_over_rtol=math.log(self._total_weight) - log_rtol,
                    atol_radius=atol_radius,
                )
                return view._replace(distance_microkernel=microkernel, layout=layout.words)

            if use_tree:
                assert isinstance(searcher, TreeSearcher)
                # A subtree's rows are consecutive, so it can be scanned as one leaf.
                min_leaf_size = _MIN_COMPACT_LEAF_SIZE if is_compact else _MIN_SMOOTH_LEAF_SIZE
                tree = searcher.tree._replace(leaf_size=max(searcher.tree.leaf_size, min_leaf_size))
                search_tree(tree, wrap_view(vectors.kernel_view), records, handler, None)
            else:
                FlatScan(vectors).scan(records, 0, vectors.row_count, handler, wrap_view)
            return new_suffixes, handler.search_stats[STAT_DISTANCES]

        use_tree = isinstance(searcher, TreeSearcher)
        if (
            use_tree
            and queries.count > 4 * _SAMPLE_QUERY_COUNT
            and should_transpose(vectors, queries.count)
        ):
            sample = np.linspace(0, queries.count - 1, _SAMPLE_QUERY_COUNT).astype(np.int64)
            _, distance_count = search(sample, use_tree=True)
            use_tree = distance_count < _MAX_TREE_SCAN_FRACTION * len(sample) * vectors.row_count

        def run_task(query_slice: slice) -> None:
            suffixes[order[query_slice]], _ = search(order[query_slice], use_tree)

        order = searcher.order_queries(queries, thread_count)
        value_count = vectors.row_count * (vectors.feature_count + 8)
        if queries.count * value_count < _MIN_PARALLEL_VALUES:
            thread_count = 1
        task_size = min(_MAX_TASK_QUERIES, max(_MAX_TASK_VALUES // value_count, _MIN_TASK_QUERIES))
        task_size = min(task_size, 1 + queries.count // thread_count)
        run_tasks(run_task, split_range_evenly(queries.count, task_size), thread_count)
