"""An inverted index for sparse rows; see `kernels.sparse_scan`."""

import numpy as np
from scipy import sparse

from nearkin.indexes.planner import cost_model
from nearkin.indexes.queries import Queries
from nearkin.indexes.searchers.base import Partition, PlanCandidate, Searcher
from nearkin.indexes.searchers.quantized_scan import RADIUS_BUFFER_K
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.distance import DistanceComputer
from nearkin.kernels.quantized_scan import (
    COEFFICIENT_COUNT,
    LIMIT_CONSTANT,
    LIMIT_LINEAR,
    LIMIT_QUADRATIC,
    QUERY_WEIGHT,
    CandidateBuffer,
    ScanParams,
)
from nearkin.kernels.result_handler import STAT_DISTANCES, STAT_REFINED, ResultHandler
from nearkin.kernels.sparse_scan import (
    DENSITY_DIVISOR,
    FILTER_BLOCK_SIZE,
    MIN_MAGNITUDE,
    Accumulators,
    PostingLists,
    compile_filter_microkernel,
    scan_posting_lists,
)
from nearkin.metrics.angular import Cosine, InnerProduct, compute_euclidean_norms
from nearkin.metrics.minkowski import Euclidean, Manhattan, SquaredEuclidean
from nearkin.utils.arrays import EMPTY_INTS, Array, Floats, Ints, SparseRows

_SUPPORTED_METRICS = (Cosine, Euclidean, InnerProduct, Manhattan, SquaredEuclidean)
_MAX_MAGNITUDE = 1e10  # of stored values and of query norms, so that float32 sums stay in range


def _clip_to_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        magnitudes = np.abs(values, dtype=np.float32)
    np.clip(magnitudes, MIN_MAGNITUDE, _MAX_MAGNITUDE, out=magnitudes)
    return np.negative(magnitudes, out=magnitudes, where=values < 0)


def _find_common_bias(biases: Array) -> float:
    """Return the smallest bias if all are nearly equal, as for normalized rows; otherwise NaN."""
    min_bias = float(biases.min(initial=np.inf))
    return min_bias if biases.max(initial=0) <= min_bias * (1 + 1e-5) else np.nan


def _group_equal_values(values: Floats) -> tuple[Ints, Array]:
    """Return the offsets of the groups, and the indices sorted by value and then by index."""
    order = np.argsort(values, kind="stable")
    boundaries = np.flatnonzero(np.diff(values[order])) + 1
    return np.concatenate([[0], boundaries, [len(order)]]), order.astype(np.uint32)


def _densify_columns(
    matrix: SparseRows, columns: Ints, padded_row_count: int
) -> tuple[Array, Array]:
    """Return the `dense_indices` and `dense_columns` of `PostingLists` for some `columns`."""
    dense_indices = np.full(matrix.shape[1], -1, np.int32)
    dense_indices[columns] = np.arange(len(columns))
    dense_columns = np.full((len(columns), padded_row_count), -0.0, np.float32)
    entries = matrix[:, columns].tocoo()
    dense_columns[entries.col, entries.row] = entries.data
    return dense_indices, dense_columns


class InvertedIndex(Searcher):
    """Scores only the rows that share a column with the query."""

    name = "inverted"
    is_divisible = False

    def __init__(self, vectors: VectorStore) -> None:
        self.vectors = vectors
        self._is_manhattan = isinstance(vectors.metric, Manhattan)
        self._is_inner_product = isinstance(vectors.metric, InnerProduct)
        rows: SparseRows = vectors.rows
        # With hashed features, most columns are empty. They get no posting list.
        has_few_nonzeros = vectors.feature_count > 4 * rows.nnz
        self._used_columns = np.unique(rows.indices) if has_few_nonzeros else None

        # Each row's squared or Manhattan norm, where it contributes to the distance.
        norm_terms = np.zeros(vectors.row_count)
        if isinstance(vectors.metric, Cosine):
            # A row of zeros has the distance of a disjoint unit vector.
            norm_terms[:] = 1.0
            self._max_row_norm = 1.0
        else:
            norm = Manhattan() if self._is_manhattan else SquaredEuclidean()
            norms = DistanceComputer(norm, rows).compute_norms()
            self._max_row_norm = float(np.sqrt(norms.max()))  # not used for Manhattan
            if not self._is_inner_product:
                norm_terms = norms
        self._postings = self._build_posting_lists(norm_terms)
        self._scan_params = ScanParams(
            scan_microkernel=compile_filter_microkernel(),
            layout=EMPTY_INTS,
            gather_microkernel=vectors.distance_computer.compile_distance_microkernel(gather=True),
            query_group_size=1,
            block_size=FILTER_BLOCK_SIZE,
            cached_block_count=1,
            min_refine_count=4,
            distance_scale=1.0,
        )

    def _build_posting_lists(self, norm_terms: Floats) -> PostingLists:
        rows: SparseRows = self.vectors.rows
        row_count = self.vectors.row_count
        nonzero_counts = np.diff(rows.indptr)
        values = rows.data
        if self.vectors.row_scales is not None:
            values = values * np.repeat(self.vectors.row_scales, nonzero_counts)
        list_indices, list_count = self._map_columns_to_lists(rows.indices)
        csr_arrays = _clip_to_float32(values), list_indices, rows.indptr
        matrix = sparse.csr_array(csr_arrays, (row_count, list_count)).tocsc()

        padded_count = row_count + -row_count % FILTER_BLOCK_SIZE
        # The dense path computes only products.
        max_list_length = np.inf if self._is_manhattan else padded_count // DENSITY_DIVISOR
        frequent_columns = np.flatnonzero(np.diff(matrix.indptr) > max_list_length)
        padded_biases = np.zeros(padded_count, np.float32)
        biases = padded_biases[:row_count]
        biases[:] = norm_terms / 2 * (1 - 1e-6)
        return PostingLists(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.uint32),
            matrix.data,
            *_densify_columns(matrix, frequent_columns, padded_count),
            padded_biases,
            biases.min(),
            _find_common_bias(biases[nonzero_counts > 0]),
            self._is_manhattan,
            *_group_equal_values(norm_terms),
        )

    def _map_columns_to_lists(self, columns: Array) -> tuple[Array, int]:
        """Return the index of each column's posting list, and the number of lists."""
        if self._used_columns is None:
            return columns, self.vectors.feature_count
        indices = np.searchsorted(self._used_columns, columns)
        is_used = np.append(self._used_columns, -1)[indices] == columns
        empty_list_index = len(self._used_columns)
        return np.where(is_used, indices, empty_list_index), empty_list_index + 1

    def _encode_queries(self, rows: SparseRows) -> tuple[Floats, Floats]:
        """Return the queries' weighted values and their bound coefficients."""
        nonzero_counts = np.diff(rows.indptr)
        coefficients = np.zeros((rows.shape[0], COEFFICIENT_COUNT))
        float32_errors = (nonzero_counts + 8) * 2.0**-23
        with np.errstate(all="ignore"):
            if self._is_manhattan:  # distance / 2 = (query norm + row norm) / 2 - score
                norms = DistanceComputer(Manhattan(), rows).compute_norms()
                weights = np.ones(len(norms))
                clipping_errors = (nonzero_counts + 1) * MIN_MAGNITUDE
                coefficients[:, LIMIT_LINEAR] = 0.5
                coefficients[:, LIMIT_CONSTANT] = (float32_errors - 0.5) * norms + clipping_errors
            else:  # approximate distances are divided by the query's norm
                norms = compute_euclidean_norms(rows)
                weights = 1 / np.clip(norms, 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE)
                coefficients[:, LIMIT_CONSTANT] = float32_errors * (self._max_row_norm + 1e-9)
                if self._is_inner_product:
                    coefficients[:, LIMIT_LINEAR] = weights
                else:
                    tolerance = self.vectors.kernel_view.tolerance
                    coefficients[:, LIMIT_QUADRATIC] = weights / 2
                    coefficients[:, LIMIT_CONSTANT] -= (1 - tolerance) * norms**2 * weights / 2
        coefficients[:, QUERY_WEIGHT] = weights
        coefficients[norms > _MAX_MAGNITUDE, LIMIT_CONSTANT] = np.inf
        return rows.data * np.repeat(weights, nonzero_counts), coefficients

    def search(self, queries: Queries, partition: Partition, result_handler: ResultHandler) -> None:
        rows: SparseRows = queries.rows
        values, coefficients = self._encode_queries(rows)
        list_indices, _ = self._map_columns_to_lists(rows.indices)
        capacity = 16 * (result_handler.k or RADIUS_BUFFER_K) + 2 * FILTER_BLOCK_SIZE
        scan_posting_lists(
            self._postings,
            self._scan_params,
            self.vectors.kernel_view,
            queries.records,
            rows.indptr.astype(np.int64),
            list_indices.astype(np.int64),
            _clip_to_float32(values),
            coefficients,
            Accumulators.allocate(len(self._postings.row_biases)),
            CandidateBuffer.allocate(1, capacity),
            result_handler,
        )

    def compute_query_cost(self, search_stats: Floats) -> float:
        return cost_model.estimate_inverted_search_cost(
            self.vectors.row_cost, search_stats[STAT_DISTANCES], search_stats[STAT_REFINED]
        )


def _has_float32_range(values: Array) -> bool:
    magnitudes = np.abs(values[values != 0])
    if not len(magnitudes):
        return True
    return bool(1 / _MAX_MAGNITUDE < magnitudes.min() <= magnitudes.max() < _MAX_MAGNITUDE)


def plan_inverted_index(vectors: VectorStore, k: int) -> list[PlanCandidate]:
    """Return a candidate for `InvertedIndex`, if it supports `vectors`."""
    metric = vectors.metric
    if not vectors.is_sparse or type(metric) not in _SUPPORTED_METRICS:
        return []
    if isinstance(metric, Euclidean | Manhattan) and metric.scales is not None:
        return []
    rows: SparseRows = vectors.rows
    is_normalized = isinstance(metric, Cosine)
    if not (is_normalized or _has_float32_range(rows.data)):
        return []
    candidate = PlanCandidate(
        InvertedIndex.name,
        cost_model.estimate_inverted_build_cost(rows.nnz),
        cost_model.estimate_inverted_prior_cost(vectors.row_count, vectors.row_cost, k),
        lambda thread_count: InvertedIndex(vectors),
    )
    return [candidate]
