"""Search in a distance matrix: precomputed, or computed by a function of sparse rows."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from nearkin.indexes.base import Index, needs_distance_matrix
from nearkin.indexes.execution.batched_search import Searchable
from nearkin.indexes.params import IndexConfig, SearchParams
from nearkin.indexes.planner.query_planner import QueryPlanner
from nearkin.indexes.queries import Queries
from nearkin.indexes.search_builder import SearchBuilder, match_sparsity
from nearkin.indexes.searchers.base import Searcher
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.indexes.store.vector_store import VectorStore
from nearkin.kernels.flat_scan import scan_precomputed
from nearkin.kernels.result_handler import ResultHandler, VectorView
from nearkin.metrics import Metric
from nearkin.metrics.user_defined import CallableMetric, Precomputed
from nearkin.utils.arrays import EMPTY_INTS, Floats, Ints, Rows
from nearkin.utils.state import StateDict, check_state
from nearkin.utils.validation import check_values

_NO_UPDATES_MESSAGE = (
    "Rows cannot be added or removed where distances are precomputed, or come from a function of "
    "sparse rows. Fit again, or leave rows out of a search with mask=."
)


class _MatrixScan(Searcher):
    """Each query is a row of the distance matrix, whose entries are its candidates."""

    name = "table"
    is_divisible = False

    def __init__(self, vectors: VectorStore) -> None:
        self.vectors = vectors
        self._view = VectorView(0, EMPTY_INTS, vectors.ids, EMPTY_INTS, 0.0, 0.0)

    def search(
        self, queries: Queries, partition: tuple[int, int], result_handler: ResultHandler
    ) -> None:
        matrix = queries.rows
        if isinstance(matrix, np.ndarray):
            offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
            columns = np.empty(0, np.int32)
            distances = matrix.ravel()
        else:
            offsets = matrix.indptr.astype(np.int64)
            columns = queries.columns
            distances = matrix.data
        scan_precomputed(self._view, offsets, columns, distances, result_handler)

    def compute_query_cost(self, search_stats: Floats) -> float:
        return self.vectors.row_count


class _MatrixSegment(Segment):
    def __init__(self, vectors: VectorStore) -> None:
        self.planner = QueryPlanner(_MatrixScan(vectors), None)


class _MatrixSegmentFactory(SegmentFactory):
    """Segments hold only ids. The given rows are kept as the store's raw vectors."""

    def transform_rows(self, rows: Rows) -> Rows:
        row_count, column_count = rows.shape
        if isinstance(self.metric, Precomputed) and row_count != column_count:
            raise ValueError(
                f"Precomputed matrix must be square. Input is a {row_count}x{column_count} matrix."
            )
        return np.empty((row_count, 0))

    def create_segment(
        self, transformed_rows: Rows, ids: Ints, n_jobs: int | None, state: StateDict | None = None
    ) -> Segment:
        vectors = VectorStore(Precomputed(), transformed_rows, np.arange(len(ids)), None)
        return _MatrixSegment(vectors)

    def get_segment_state(
        self, segment: Segment, store: SegmentStore, n_jobs: int | None
    ) -> StateDict:
        return {"ids": segment.vectors.ids, "rows": _get_stored_rows(store)}


def _get_stored_rows(store: SegmentStore) -> Rows:
    return store.raw_blocks[0].rows


class _MatrixSearchBuilder(SearchBuilder):
    _HAS_VECTORS = False

    def convert_queries(self, store: SegmentStore, rows: Rows, first_row: int = 0) -> Queries:
        metric = store.factory.metric
        check_values(rows, False, first_row)
        metric.validate_rows(rows, first_row)
        if isinstance(metric, CallableMetric):
            from sklearn.metrics import pairwise_distances  # slow to import, and seldom needed

            rows = pairwise_distances(
                match_sparsity(store, rows),
                _get_stored_rows(store),
                metric=metric.callback.function,
                **metric.callback.parameters,
            )
            if np.isnan(rows).any():
                raise ValueError(f"The metric {metric.name!r} returned NaN for a pair of rows.")
        return Queries.from_rows(metric, rows)

    def _create_stored_query_getter(
        self, store: SegmentStore, ids: Ints
    ) -> Callable[[slice | Ints], Queries]:
        return lambda subset: self.convert_queries(store, store.get_rows(ids[subset]))

    def _estimate_query_bytes(self, store: SegmentStore, rows: Rows | None) -> int:
        matrix = _get_stored_rows(store) if rows is None else rows
        is_precomputed = isinstance(store.factory.metric, Precomputed)
        entry_count = matrix.size / matrix.shape[0] if is_precomputed else len(store.live_ids)
        return 64 + int(24 * entry_count)

    def _select_segments(
        self, store: SegmentStore, params: SearchParams, query_count: int
    ) -> Sequence[Searchable]:
        return store.segments


class PrecomputedIndex(Index):
    """Converts each batch of queries to rows of a distance matrix. It allows no updates."""

    _SEARCH_BUILDER = _MatrixSearchBuilder()
    _SUPPORTS_DISK_ROWS = False

    def _create_factory(self, metric: Metric, leaf_size: int, rows: Rows) -> SegmentFactory:
        if not needs_distance_matrix(metric, rows):
            raise ValueError(f"The metric {metric.name!r} gives no distance matrix to search.")
        return _MatrixSegmentFactory(metric, IndexConfig("brute", leaf_size))

    def add(self, X: object) -> NoReturn:
        raise ValueError(_NO_UPDATES_MESSAGE)

    def remove(self, ids: object) -> NoReturn:
        raise ValueError(_NO_UPDATES_MESSAGE)

    def _compute_pairwise_distances(self, ids: Ints) -> Floats:
        matrix = self.convert_queries(self.rows_of(ids)).rows[:, ids]
        if isinstance(matrix, np.ndarray):
            return matrix
        entries = matrix.tocoo()
        distances = np.full(matrix.shape, np.nan)
        distances[entries.row, entries.col] = entries.data
        return distances

    def _restore_state(self, state: StateDict) -> None:
        super()._restore_state(state)
        is_complete = len(self._store.segments) == 1 and len(self) == self.id_count
        check_state(is_complete, "a distance matrix is incomplete")
