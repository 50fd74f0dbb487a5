"""The searcher for many neighbors in a small table; see `kernels.box_scan`."""

from collections.abc import Callable

import numpy as np

from nearkin.indexes.execution.parallel_search import ParallelSearch
from nearkin.indexes.params import SearchParams
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate, Searcher
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.box_scan import (
    BLOCK_SIZE,
    MAX_FEATURES,
    SET_BIT_INDICES,
    Blocks,
    BoxScanParams,
    compile_select_microkernel,
    order_rows,
    scan_boxes,
)
from nearkin.kernels.result_handler import STAT_CANDIDATES, STAT_NODES, STAT_REFINED, ResultHandler
from nearkin.utils.arrays import Array, Floats, allocate_aligned, divide_round_up

_MAX_PLANNED_FEATURES = MAX_FEATURES // 2
# With fewer features and a smaller k, a tree is faster.
_MIN_FEATURES = 5
_MIN_K = 16
_SAMPLE_QUERY_COUNT = 16
_MAX_SAMPLING_FRACTION = 1 / 15  # of the budget
_ROW_COUNT_RANGE = (256, 2**15)  # every query reads every box
_MAX_VALUE = 1e100
_CENTER_SAMPLE_SIZE = 15


def _transpose_to_blocks(points: Array) -> Array:
    """Return `points`, padded with NaN, with shape (block_count, feature_count, BLOCK_SIZE)."""
    row_count, feature_count = points.shape
    block_count = divide_round_up(row_count, BLOCK_SIZE)
    padded = np.full((block_count * BLOCK_SIZE, feature_count), np.nan, np.float32)
    padded[:row_count] = points
    blocks = allocate_aligned((block_count, feature_count, BLOCK_SIZE), np.float32)
    blocks[:] = padded.reshape(block_count, BLOCK_SIZE, feature_count).swapaxes(1, 2)
    return blocks


class BoxScan(Searcher):
    """For a Manhattan or Euclidean lower bound. `vectors` holds the rows in block order."""

    name = "box"
    is_divisible = False

    def __init__(self, vectors: VectorStore) -> None:
        assert vectors.lower_bound
        points = vectors.get_points(slice(None))
        sample = points[vectors.sample_positions(_CENTER_SAMPLE_SIZE)]
        center = np.sort(sample, axis=0)[len(sample) // 2]
        axis_scales = vectors.get_axis_scales()
        with np.errstate(over="ignore", invalid="ignore"):
            points -= center
            points *= axis_scales
            extent = max(points.max(), -points.min())
        distance_scale = 1.0
        if 1 / _MAX_VALUE < extent < _MAX_VALUE:
            distance_scale = 1 / extent
        else:  # all rows coincide at the origin, so every one is refined
            points[:] = axis_scales[:] = 0
        points = (points * distance_scale).astype(np.float32)
        order = np.arange(vectors.row_count)
        order_rows(points, order, np.empty(len(order)))
        self.vectors = vectors.take(order)

        points = points[order]
        block_starts = np.arange(0, len(points), BLOCK_SIZE)
        lower_corners = _transpose_to_blocks(np.minimum.reduceat(points, block_starts))
        self._box_count = len(lower_corners) * BLOCK_SIZE
        self._blocks = Blocks.pack(
            feature_count=vectors.feature_count,
            row_count=vectors.row_count,
            box_count=self._box_count,
            rows=_transpose_to_blocks(points),
            lower_corners=lower_corners,
            upper_corners=_transpose_to_blocks(np.maximum.reduceat(points, block_starts)),
            set_bit_indices=SET_BIT_INDICES,
        )
        is_squared = bool(vectors.lower_bound.norm.p == 2)
        self._params = BoxScanParams(
            compile_select_microkernel(is_squared),
            self._blocks.address,
            self.vectors.distance_computer.compile_distance_microkernel(gather=True),
            vectors.row_count,
            is_squared,
            center,
            axis_scales * distance_scale,
            float(distance_scale),
        )

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        self.bind(result_handler)(queries)

    def bind(self, result_handler: ResultHandler) -> Callable[[Queries], None]:
        padded_row_count = self.vectors.row_count + 2 * BLOCK_SIZE
        scratch = allocate_aligned((2 * self._box_count + padded_row_count,), np.float32)
        rows = np.empty(padded_row_count, np.int32)
        return lambda queries: scan_boxes(
            self._params, self.vectors.kernel_view, queries.records, scratch, rows, result_handler
        )

    def compute_query_cost(self, search_stats: Floats) -> float:
        return cost_model.estimate_box_scan_cost(
            self.vectors.rows,
            self.vectors.row_cost,
            search_stats[STAT_NODES],
            search_stats[STAT_CANDIDATES],
            search_stats[STAT_REFINED],
        )


def plan_box_scan(
    vectors: VectorStore, k: int, budget: float, queries: Queries
) -> PlanCandidate | None:
    """Return a box scan's candidate, whose cost is measured if the build is cheap enough.

    `budget` is the nanoseconds of the best other plan, and `queries` the current batch.
    """
    min_row_count, max_row_count = _ROW_COUNT_RANGE
    if (
        vectors.is_sparse
        or vectors.metric.allows_nan
        or not (vectors.lower_bound and vectors.lower_bound.norm.p in (1, 2))
        or not min_row_count <= vectors.row_count <= max_row_count
        or vectors.feature_count > _MAX_PLANNED_FEATURES
        or (vectors.feature_count < _MIN_FEATURES and k < _MIN_K)
    ):
        return None
    build_cost = cost_model.estimate_box_build_cost(vectors.row_count, vectors.feature_count)
    if build_cost > budget * _MAX_SAMPLING_FRACTION:
        query_cost = cost_model.estimate_uniform_box_scan_cost(vectors.rows, vectors.row_cost, k)
        return PlanCandidate(BoxScan.name, build_cost, query_cost, lambda _: BoxScan(vectors))
    searcher = BoxScan(vectors)
    if queries.count >= _SAMPLE_QUERY_COUNT:  # float32 cannot rank the rows for a distant query
        sample = queries.take(np.arange(_SAMPLE_QUERY_COUNT) * queries.count // _SAMPLE_QUERY_COUNT)
    else:
        sample = Queries(vectors.get_points(vectors.sample_positions(_SAMPLE_QUERY_COUNT, seed=1)))
    search = ParallelSearch(searcher, sample, SearchParams(k + 1), query_cost=1, n_jobs=1)
    search.find_neighbors()
    return PlanCandidate(BoxScan.name, 0, search.measure_query_cost(), lambda _: searcher)
