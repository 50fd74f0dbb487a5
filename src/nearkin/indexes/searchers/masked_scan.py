"""A float32 scan that filters the rows for the `nan_euclidean` metric."""

import math

import numpy as np

from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate, Searcher, get_partition_range
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.masked_scan import (
    MAX_CODE,
    MaskedCodes,
    QueryCodes,
    compile_filter_microkernel,
    scan_masked,
)
from nearkin.kernels.result_handler import STAT_REFINED, ResultHandler
from nearkin.metrics.missing import NanEuclidean
from nearkin.utils.arrays import Floats, allocate_aligned, divide_round_up
from nearkin.utils.parallel import run_tasks, split_range

_MAX_FEATURES = 2**12  # one block must fit the cache
_SAMPLE_ROWS = 256
_ENCODED_VALUES_PER_TASK = 2**16
_QUERY_VALUES_PER_TASK = 2**15
_MAX_CENTER = 1e150  # so that subtracting the center cannot overflow
_MAX_SCALE_EXPONENT = 500


def _compute_medians(sample: Floats) -> Floats:
    """Return the lower median of each column's values, or 0 if all are NaN."""
    middle = np.maximum(np.count_nonzero(~np.isnan(sample), axis=0) - 1, 0) // 2
    medians = np.sort(sample, axis=0)[middle, np.arange(sample.shape[1])]
    return np.where(np.isnan(medians), 0.0, medians)


def _fit_center_and_scale(vectors: VectorStore) -> tuple[Floats, float]:
    """Return a center, and a power of two that brings typical deviations from it near 1."""
    sample = vectors.get_points(vectors.sample_positions(_SAMPLE_ROWS))
    center = np.clip(_compute_medians(sample), -_MAX_CENTER, _MAX_CENTER)
    _, exponent = math.frexp(_compute_medians(np.abs(sample - center)).max())
    return center, 2.0 ** -min(max(exponent, -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT)


class MaskedScan(Searcher):
    """Filters the rows by float32 copies, in which missing values are NaN."""

    name = "masked"

    def __init__(self, vectors: VectorStore, thread_count: int) -> None:
        self.vectors = vectors
        block_count = divide_round_up(vectors.row_count, BLOCK_ROWS)
        self._codes = MaskedCodes(
            allocate_aligned((block_count, vectors.feature_count + 1, BLOCK_ROWS), np.float32),
            *_fit_center_and_scale(vectors),
            compile_filter_microkernel(),
            vectors.distance_computer.compile_distance_microkernel(gather=True),
        )
        task_size = 1 + _ENCODED_VALUES_PER_TASK // (BLOCK_ROWS * vectors.feature_count)
        run_tasks(self._encode_blocks, split_range(block_count, task_size), thread_count)

    def _encode_blocks(self, block_slice: slice) -> None:
        blocks = self._codes.blocks[block_slice]
        rows = self.vectors.rows[block_slice.start * BLOCK_ROWS : block_slice.stop * BLOCK_ROWS]
        codes = np.full((len(blocks) * BLOCK_ROWS, self.vectors.feature_count), np.nan)
        with np.errstate(over="ignore"):
            codes[: len(rows)] = (rows - self._codes.center) * self._codes.scale
        columns = codes.reshape(len(blocks), BLOCK_ROWS, -1).transpose(0, 2, 1)
        blocks[:, :-1] = np.clip(columns, -MAX_CODE, MAX_CODE)
        blocks[:, -1] = np.count_nonzero(~np.isnan(columns), axis=1)

    def get_max_task_size(self, k: int) -> int:
        return 8 + _QUERY_VALUES_PER_TASK // self.vectors.feature_count

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        encoded = QueryCodes(
            values=np.empty(queries.records.shape, np.float32),
            feature_offsets=np.empty(queries.records.shape, np.int32),
            observed_counts=np.empty(queries.count, np.int32),
            error_terms=np.empty(queries.count),
        )
        start, stop = get_partition_range(len(self._codes.blocks), partition)
        view = self.vectors.kernel_view
        scan_masked(view, self._codes, queries.records, encoded, start, stop, result_handler)

    def compute_query_cost(self, search_stats: Floats) -> float:
        vectors = self.vectors
        refined_count = search_stats[STAT_REFINED]
        return cost_model.estimate_masked_scan_cost(vectors.rows, vectors.row_cost, refined_count)


def plan_masked_scan(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return a candidate for `MaskedScan`, if it supports `vectors`."""
    if type(vectors.metric) is not NanEuclidean or vectors.feature_count > _MAX_FEATURES:
        return []
    if 4 * vectors.feature_count > vectors.max_code_bytes:
        return []
    # In a random order, the i-th row is among the k nearest so far with probability k / i.
    refined_count = BLOCK_ROWS + k * math.log1p(vectors.row_count / BLOCK_ROWS)
    candidate = PlanCandidate(
        MaskedScan.name,
        cost_model.estimate_masked_build_cost(vectors.rows),
        cost_model.estimate_masked_scan_cost(vectors.rows, vectors.row_cost, refined_count),
        lambda thread_count: MaskedScan(vectors, thread_count),
    )
    return [candidate]
