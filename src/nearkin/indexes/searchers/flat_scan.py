"""The searcher that reads every stored row, and builds nothing."""

import functools
from collections.abc import Callable

from nearkin.indexes.dot_products import is_dot_product_metric
from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, Searcher, get_partition_range
from nearkin.indexes.searchers.float_scan import FloatScanner, SparseFloatScanner
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels import float_scan, sparse_float_scan
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.flat_scan import scan_flat
from nearkin.kernels.pairs import LANE_COUNT
from nearkin.kernels.result_handler import STAT_DISTANCES, ResultHandler, VectorView
from nearkin.kernels.transposed import TRANSPOSED_BLOCK_SIZE, TransposedBuffer
from nearkin.utils.arrays import Floats

_CACHE_BYTES = 2**17
_L1_CACHE_VALUES = 2**12
_TRANSPOSED_BUFFER_VALUES = 2**16
_MAX_TRANSPOSED_FEATURES = 1024  # one transposed block must fit the cache
_MIN_TRANSPOSED_QUERIES = 12
_MIN_TRANSPOSED_OPERATIONS = 2**17
_MIN_FILTERED_QUERIES = 3
_MIN_FILTERED_NONZEROS = 2**11
_MIN_FILTERED_ROWS_PER_NEIGHBOR = 4
_GATHER_COST_RATIO = 2  # of a refined row to a row that is read in sequence
_MAX_L1_BLOCKED_K = 16  # a larger k gains more from a tight first threshold than from the L1 cache


def should_transpose(vectors: VectorStore, query_count: int) -> bool:
    """Return whether a batch of `query_count` queries amortizes transposing the rows."""
    metric = vectors.metric
    return (
        query_count >= _MIN_TRANSPOSED_QUERIES
        and query_count * vectors.row_count * vectors.feature_count > _MIN_TRANSPOSED_OPERATIONS
        and metric.max_unrolled_features < vectors.feature_count <= _MAX_TRANSPOSED_FEATURES
        and metric.is_reduction
        and not (metric.is_expensive or vectors.is_sparse)
    )


def should_filter(vectors: VectorStore, k: int, query_count: int) -> bool:
    """Return whether a float32 filter is valid, and speeds up a batch of `query_count` queries."""
    if vectors.is_sparse:
        is_eligible = (
            vectors.rows.size >= _MIN_FILTERED_NONZEROS
            and vectors.feature_count <= min(sparse_float_scan.MAX_FEATURES, 64 * vectors.rows.size)
            and (vectors.lower_bound is None or vectors.lower_bound.norm.scales is None)
        )
    else:
        is_eligible = (
            query_count >= _MIN_FILTERED_QUERIES
            and float_scan.MIN_FEATURES < vectors.feature_count <= float_scan.MAX_FEATURES
            and query_count * vectors.rows.size > _MIN_TRANSPOSED_OPERATIONS
        )
    return (
        is_eligible
        and vectors.row_count >= _MIN_FILTERED_ROWS_PER_NEIGHBOR * (k + 4)
        and is_dot_product_metric(vectors.metric)
    )


def _count_transposed_rows(value_count: int, feature_count: int) -> int:
    """Return the number of rows, in whole blocks, that have about `value_count` values."""
    return TRANSPOSED_BLOCK_SIZE * max(1, value_count // (TRANSPOSED_BLOCK_SIZE * feature_count))


class FlatScan(Searcher):
    """Brute-force search for every metric. Dot-product metrics filter the rows in float32."""

    name = "flat"

    def __init__(self, vectors: VectorStore, batch_size: int = 1) -> None:
        """`batch_size` is the query count that `compute_query_cost` assumes."""
        self.vectors = vectors
        self._batch_size = batch_size
        row_bytes = 16 if vectors.is_sparse else 1 + vectors.rows.strides[0]
        cached_row_count = _CACHE_BYTES // row_bytes
        alignment = BLOCK_ROWS if cached_row_count > BLOCK_ROWS else LANE_COUNT
        self._block_size = max(LANE_COUNT, cached_row_count & -alignment)

    def get_max_task_size(self, k: int) -> int:
        vectors = self.vectors
        if vectors.is_sparse:
            return 64
        task_size = 8 + 2**16 // vectors.feature_count
        if should_filter(vectors, k, float_scan.MAX_GROUP_QUERIES):
            return max(task_size, float_scan.MAX_GROUP_QUERIES)
        return task_size

    @functools.cached_property
    def _float_scanner(self) -> FloatScanner | SparseFloatScanner:
        return (SparseFloatScanner if self.vectors.is_sparse else FloatScanner)(self.vectors)

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        start, stop = get_partition_range(self.vectors.row_count, partition)
        if should_filter(self.vectors, result_handler.k, queries.count):
            self._float_scanner.scan(queries, start, stop, result_handler)
        else:
            self.scan(queries.records, start, stop, result_handler)

    def scan(
        self,
        records: Floats,
        start: int,
        stop: int,
        result_handler: ResultHandler,
        wrap_view: Callable[[VectorView], VectorView] = lambda view: view,
    ) -> None:
        """Scan rows `start:stop`. `wrap_view` can substitute the microkernel that reads them."""
        vectors = self.vectors
        if not should_transpose(vectors, len(records)):
            view = wrap_view(vectors.kernel_view)
            scan_flat(view, records, start, stop, self._block_size, result_handler)
            return
        capacity = _count_transposed_rows(_TRANSPOSED_BUFFER_VALUES, vectors.feature_count)
        block_size = capacity
        if result_handler.k <= _MAX_L1_BLOCKED_K:
            block_size = _count_transposed_rows(_L1_CACHE_VALUES, vectors.feature_count)
        buffer = TransposedBuffer(
            vectors.metric, vectors.rows, vectors.row_scales, min(capacity, stop - start)
        )
        view = vectors.kernel_view._replace(
            distance_microkernel=buffer.distance_microkernel, layout=buffer.layout
        )
        view = wrap_view(view)
        for chunk_start in range(start, stop, capacity):
            chunk_stop = min(chunk_start + capacity, stop)
            buffer.load_rows(chunk_start, chunk_stop)
            scan_flat(view, records, chunk_start, chunk_stop, block_size, result_handler)

    @staticmethod
    def estimate_query_cost(vectors: VectorStore, k: int, query_count: int = 1) -> float:
        """Return the cost in nanoseconds of one query in a batch of `query_count`."""
        if should_filter(vectors, k, query_count):
            return cost_model.estimate_float_scan_cost(
                vectors.rows, vectors.row_cost, k, query_count
            )
        if should_transpose(vectors, query_count):
            return cost_model.estimate_transposed_scan_cost(
                vectors.row_count, vectors.row_cost, k, query_count
            )
        return cost_model.estimate_flat_scan_cost(vectors.row_count, vectors.row_cost, k)

    def compute_query_cost(self, search_stats: Floats) -> float:
        cost = self.estimate_query_cost(self.vectors, 1, self._batch_size)
        if should_filter(self.vectors, 1, self._batch_size):
            cost += search_stats[STAT_DISTANCES] * _GATHER_COST_RATIO * self.vectors.row_cost
        return cost
