"""The base class of filter-and-refine scans: code storage, the search and its cost.

`kernels.scalar_quantizer` derives the error bounds, `kernels.microkernel` has the inner loops and
`kernels.quantized_scan` the search.
"""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate, Searcher, get_partition_range
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.block_order import find_block_stride
from nearkin.kernels.block_scan import compile_block_scan
from nearkin.kernels.microkernel import MicroKernel
from nearkin.kernels.quantized_scan import (
    COEFFICIENT_COUNT,
    MIN_SAMPLED_K,
    CandidateBuffer,
    ScanParams,
    scan_quantized,
)
from nearkin.kernels.result_handler import (
    SEARCH_STATS_SIZE,
    STAT_CANDIDATES,
    STAT_REFINED,
    ResultHandler,
)
from nearkin.kernels.scalar_quantizer import pack_code_blocks
from nearkin.utils.arrays import (
    COMPACT_DTYPES,
    Array,
    Floats,
    Ints,
    allocate_aligned,
    compute_offsets,
)
from nearkin.utils.parallel import run_tasks, split_range

RADIUS_BUFFER_K = 32
"""A radius search sizes its candidate buffer as a search for this many neighbors does."""

_CACHE_BYTES = 2**17
_ENCODING_TASK_VALUES = 2**17
_MAX_TASK_CANDIDATES = 2**19
_MAX_TASK_QUERIES = 500
_MIN_QUERIES_PER_PASS = 56
_ROW_TERM_BYTES = 8


def estimate_search_stats(vectors: VectorStore, k: int, pass_ratio: float) -> Floats:
    """Predict a query's statistics, if `pass_ratio` times the necessary rows pass the filter."""
    # The expected number of insertions into the top k, for rows in random order.
    insertion_count = k * (1 + math.log(1 + vectors.row_count / k))
    if k >= MIN_SAMPLED_K:
        insertion_count = min(insertion_count, 1.2 * k + 200)
    search_stats = np.zeros(SEARCH_STATS_SIZE)
    search_stats[STAT_CANDIDATES] = min(2 * insertion_count * pass_ratio, vectors.row_count)
    search_stats[STAT_REFINED] = min(insertion_count / 2 + k * pass_ratio, vectors.row_count)
    return search_stats


def estimate_query_cost(
    vectors: VectorStore, microkernel: MicroKernel, encoded_feature_count: int, search_stats: Floats
) -> float:
    """Return the cost in nanoseconds of one query that has these `search_stats`."""
    return cost_model.estimate_quantized_scan_cost(
        vectors.rows,
        vectors.row_cost,
        microkernel,
        microkernel.count_steps(encoded_feature_count),
        search_stats[STAT_CANDIDATES],
        search_stats[STAT_REFINED],
    )


def _order_blocks(row_offsets: Ints, block_offsets: Ints, block_size: int) -> tuple[Ints, Ints]:
    """Return each block's first row and row count. Blocks are stored in scan order."""
    block_counts = np.diff(block_offsets)
    strides = np.array(list(map(find_block_stride, block_counts.tolist())))
    runs = np.repeat(np.arange(len(block_counts)), block_counts)
    ranks = (np.arange(len(runs)) - block_offsets[runs]) * strides[runs] % block_counts[runs]
    first_rows = row_offsets[runs] + ranks * block_size
    return first_rows, np.minimum(row_offsets[runs + 1] - first_rows, block_size)


def create_plan_candidate(
    name: str,
    vectors: VectorStore,
    microkernel: MicroKernel,
    encoded_feature_count: int,
    search_stats: Floats,
    build: Callable[[int], Searcher],
) -> PlanCandidate:
    build_cost = cost_model.estimate_quantized_build_cost(vectors.row_count, vectors.feature_count)
    block_bytes = microkernel.count_steps(encoded_feature_count) * microkernel.bytes_per_step
    if block_bytes / microkernel.block_size > vectors.max_code_bytes:
        build_cost = math.inf
    query_cost = estimate_query_cost(vectors, microkernel, encoded_feature_count, search_stats)
    return PlanCandidate(name, build_cost, query_cost, build)


class BlockScan(Searcher):
    """Searches blocks of codes, which a subclass supplies through `_layout`.

    Parameters
    ----------
    row_offsets : int64 array, optional
        Splits the encoded rows into runs that share no block. By default there is one run.

    Attributes
    ----------
    distance_scale : float
        Converts the lower-bound norm to the unit of the codes.
    query_code_size : int
        The number of bytes in a query's codes.
    positions : int32 array
        See `ScanParams`.
    block_offsets : int64 array
        The first block of each run, then the block count.
    """

    distance_scale = 1.0
    positions: Array = np.empty(0, np.int32)
    _layout: Ints

    def __init__(
        self,
        vectors: VectorStore,
        microkernel: MicroKernel,
        encoded_feature_count: int,
        row_offsets: Ints | None = None,
    ) -> None:
        self.vectors = vectors
        self.microkernel = microkernel
        self.encoded_feature_count = encoded_feature_count
        self.step_count = microkernel.count_steps(encoded_feature_count)
        self.query_group_size = microkernel.query_group_size
        self.query_code_size = self.step_count * microkernel.query_bytes_per_step

        block_size = microkernel.block_size
        if row_offsets is None:
            row_offsets = np.array([0, vectors.row_count])
        self.block_offsets = compute_offsets((np.diff(row_offsets) + block_size - 1) // block_size)
        self._first_rows, self._row_counts = _order_blocks(
            row_offsets, self.block_offsets, block_size
        )
        self._params_by_group_size: dict[int, ScanParams] = {}

    def _list_block_positions(self, blocks: slice) -> Ints:
        """Return the stored position of each row of `blocks`. Padding repeats the last row."""
        rows = np.minimum(
            np.arange(self.microkernel.block_size), self._row_counts[blocks, None] - 1
        )
        rows += self._first_rows[blocks, None]
        positions: Ints = self.positions.take(rows) if len(self.positions) else rows
        return positions.ravel()

    def _create_layout(self, code_blocks_address: int, row_terms_address: int) -> Ints:
        addresses = code_blocks_address, row_terms_address, self._first_rows.ctypes.data
        return np.array([*addresses, self.step_count, self.vectors.row_count])

    @abstractmethod
    def encode_queries(self, queries: Floats, codes: Array, coefficients: Floats) -> None:
        """Encode the float64 rows `queries`.

        The outputs are `codes`, uint8 of shape (query_count, query_code_size), and `coefficients`,
        float64 of shape (query_count, COEFFICIENT_COUNT).
        """

    def _has_cheap_distances(self) -> bool:
        rows = self.vectors.rows
        value_bytes = 4 if rows.dtype in COMPACT_DTYPES else rows.itemsize  # they widen as float32
        return value_bytes * self.vectors.feature_count <= 128

    def get_scan_params(self, group_size: int) -> ScanParams:
        if group_size not in self._params_by_group_size:
            distance_computer = self.vectors.distance_computer
            block_bytes = self.step_count * self.microkernel.bytes_per_step
            block_bytes += _ROW_TERM_BYTES * self.microkernel.block_size
            self._params_by_group_size[group_size] = ScanParams(
                scan_microkernel=compile_block_scan(self.microkernel, group_size),
                layout=self._layout,
                gather_microkernel=distance_computer.compile_distance_microkernel(gather=True),
                query_group_size=group_size,
                block_size=self.microkernel.block_size,
                cached_block_count=1 + _CACHE_BYTES // block_bytes,
                min_refine_count=48 if self._has_cheap_distances() else 4,
                distance_scale=self.distance_scale,
                positions=self.positions,
            )
        return self._params_by_group_size[group_size]

    def get_buffer_capacity(self, k: int) -> int:
        # An exact distance costs O(feature_count), so more features justify a larger buffer.
        k = k or RADIUS_BUFFER_K
        candidate_count = min(k * (1 + self.vectors.feature_count // 24), max(4 * k, 1600))
        return min(candidate_count, self.vectors.row_count) + self.microkernel.block_size + 8

    def get_max_task_size(self, k: int) -> int:
        # The queries' codes should stay in cache, but enough queries must share each pass.
        cached_query_count = max(_CACHE_BYTES // (4 * self.step_count), _MIN_QUERIES_PER_PASS)
        buffered_query_count = _MAX_TASK_CANDIDATES // self.get_buffer_capacity(k)
        task_size = min(cached_query_count, buffered_query_count, _MAX_TASK_QUERIES)
        return max(self.query_group_size, task_size)

    def bind(
        self, result_handler: ResultHandler, partition: Partition = (0, 1)
    ) -> Callable[[Queries], None]:
        query_count = len(result_handler.thresholds)
        view = self.vectors.kernel_view
        params = self.get_scan_params(self.query_group_size if query_count > 2 else 1)
        padded_count = query_count + -query_count % params.query_group_size
        capacity = self.get_buffer_capacity(result_handler.k)
        candidates = CandidateBuffer.allocate(padded_count, capacity)
        padded_codes = np.zeros((padded_count, self.query_code_size), np.uint8)
        codes = padded_codes[:query_count]
        coefficients = np.zeros((query_count, COEFFICIENT_COUNT))
        start, stop = get_partition_range(len(self._first_rows), partition)

        def search_queries(queries: Queries) -> None:
            self.encode_queries(queries.records, codes, coefficients)
            scan_quantized(
                params,
                view,
                queries.records,
                padded_codes,
                coefficients,
                start,
                stop,
                candidates,
                result_handler,
            )

        return search_queries

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        self.bind(result_handler, partition)(queries)

    def compute_query_cost(self, search_stats: Floats) -> float:
        return estimate_query_cost(
            self.vectors, self.microkernel, self.encoded_feature_count, search_stats
        )


class QuantizedScan(BlockScan):
    """Stores the rows' codes in blocks. A subclass defines the encoding.

    Attributes
    ----------
    max_row_errors : float64 array
        The maxima, over all rows, of the errors that `encode_blocks` returns.
    """

    def __init__(
        self,
        vectors: VectorStore,
        microkernel: MicroKernel,
        encoded_feature_count: int,
        thread_count: int,
        row_offsets: Ints | None = None,
    ) -> None:
        super().__init__(vectors, microkernel, encoded_feature_count, row_offsets)
        block_size = microkernel.block_size
        block_count = len(self._first_rows)
        step_dtype = np.dtype(f"u{microkernel.bytes_per_step // block_size}")
        self.row_code_size = self.step_count * step_dtype.itemsize
        shape = (block_count, self.step_count, block_size)
        self._code_blocks = allocate_aligned(shape, step_dtype.type)
        self._row_terms = allocate_aligned((block_count, 2, block_size), np.float32)

        block_slices = split_range(block_count, self._count_task_blocks(thread_count))
        errors = run_tasks(self.encode_blocks, block_slices, thread_count)
        self.max_row_errors = np.max(errors, axis=0)
        self._layout = self._create_layout(
            self._code_blocks.ctypes.data, self._row_terms.ctypes.data
        )

    @abstractmethod
    def _count_task_blocks(self, thread_count: int) -> int:
        """Return the number of blocks for one call of `encode_blocks`."""

    @abstractmethod
    def encode_blocks(self, blocks: slice) -> Floats:
        """Fill some code blocks and their row terms. Return the maximum error of each kind."""


class PackedScan(QuantizedScan):
    """A scan whose subclass encodes one row after another. This class transposes them to blocks."""

    @abstractmethod
    def encode_rows(self, positions: Ints, codes: Array, row_terms: Array) -> Floats:
        """Encode some stored rows, and return their maximum error of each kind.

        The outputs are `codes`, zeroed uint8 of shape (row_count, row_code_size), and `row_terms`,
        float32 of shape (2, row_count).
        """

    def _count_task_blocks(self, thread_count: int) -> int:
        block_values = self.microkernel.block_size * (self.vectors.feature_count + 8)
        return 1 + _ENCODING_TASK_VALUES // block_values

    def encode_blocks(self, blocks: slice) -> Floats:
        block_size = self.microkernel.block_size
        positions = self._list_block_positions(blocks)
        codes = np.zeros((len(positions), self.row_code_size), np.uint8)
        row_terms = np.zeros((2, len(positions)), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = self.encode_rows(positions, codes, row_terms)
        code_blocks = self._code_blocks[blocks]
        pack_code_blocks(codes.view(code_blocks.dtype), self.microkernel.interleave, code_blocks)
        self._row_terms[blocks] = row_terms.reshape(2, -1, block_size).swapaxes(0, 1)
        return errors
