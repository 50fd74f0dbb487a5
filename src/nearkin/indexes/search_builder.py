"""Sets up a search: converts the queries, applies the filters and selects the segments."""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from scipy import sparse

from nearkin.indexes.disk import DiskRows
from nearkin.indexes.execution.batched_search import BatchedSearch, Searchable
from nearkin.indexes.filters import Filters, apply_filters, encode_only_groups
from nearkin.indexes.group_search import GroupSearch
from nearkin.indexes.params import SearchParams, broadcast_radii
from nearkin.indexes.queries import Queries, create_query_getter
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.utils.arrays import Ints, Rows
from nearkin.utils.validation import check_values


def match_sparsity(store: SegmentStore, rows: Rows) -> Rows:
    """Convert `rows` to the dense or sparse format of the stored rows."""
    if isinstance(rows, np.ndarray):
        return sparse.csr_array(rows.astype(np.float64)) if store.is_sparse else rows
    return rows if store.is_sparse else rows.toarray()


class SearchBuilder:
    """Creates the searches of a store. It has no state; `PrecomputedIndex` has a subclass."""

    _HAS_VECTORS: ClassVar[bool] = True
    """Whether kernels compute the distances from the rows in the segments."""

    def create_search(
        self,
        store: SegmentStore,
        rows: Rows | None,
        params: SearchParams,
        filters: Filters,
        n_jobs: int | None,
        query_ids: Ints | None,
        include_self: bool,
    ) -> BatchedSearch:
        """Prepare a search for `rows` or, if that is None, for the stored rows `query_ids`."""
        store.check_file_unchanged()
        live_ids = store.live_ids
        if rows is None:
            assert query_ids is not None
            query_count = len(query_ids)
            get_queries = self._create_stored_query_getter(store, query_ids)
        else:
            query_count = rows.shape[0]
            get_queries = create_query_getter(rows, functools.partial(self.convert_queries, store))

        if params.k is None:
            params = params._replace(radii=broadcast_radii(params.radii, query_count))
        elif params.k > live_ids.live_count:
            params = params._replace(k=live_ids.live_count)
        if query_ids is not None and not include_self:
            params = params.exclude_query_rows(query_ids, query_count)
        groups = None
        if filters:
            params = apply_filters(params, filters, live_ids.id_count, query_count, query_ids)
            groups = encode_only_groups(filters, live_ids.id_count, query_count)
        if len(params.id_mask) and live_ids.has_removals:
            params = params._replace(id_mask=params.id_mask & live_ids.mask)
        segments: Sequence[Searchable] = store.all_segments
        if groups is not None:
            id_mask = params.id_mask if len(params.id_mask) else live_ids.mask
            params = params._replace(id_mask=id_mask, only_groups=groups.query_codes)
            can_scan = self._HAS_VECTORS and store.disk_segment is None
            segments = [GroupSearch(store, groups.table, self._select_segments, can_scan)]
        elif len(params.id_mask):
            segments = self._select_segments(store, params, query_count)
        elif len(store.search_mask):
            params = params._replace(id_mask=store.search_mask)

        query_bytes = self._estimate_query_bytes(store, rows)
        n_jobs = 1 if store.factory.metric.holds_gil else n_jobs
        search = BatchedSearch(segments, params, query_count, get_queries, query_bytes, n_jobs)
        if store.disk_segment is not None:  # each batch reads all files, so use the whole budget
            search.batch_bytes = store.disk_segment.source.memory // 3
        elif isinstance(rows, DiskRows):
            search.batch_bytes = min(search.batch_bytes, rows.memory // 2)
        return search

    def convert_queries(self, store: SegmentStore, rows: Rows, first_row: int = 0) -> Queries:
        """Validate and transform queries. Errors number the rows from `first_row`."""
        metric = store.factory.metric
        check_values(rows, metric.allows_nan, first_row)
        rows = match_sparsity(store, rows)
        metric.validate_rows(rows, first_row)
        return Queries.from_rows(metric, metric.transform_rows(rows))

    def _create_stored_query_getter(
        self, store: SegmentStore, ids: Ints
    ) -> Callable[[slice | Ints], Queries]:
        metric = store.factory.metric
        return lambda subset: Queries.from_rows(metric, store.get_transformed_rows(ids[subset]))

    def _select_segments(
        self, store: SegmentStore, params: SearchParams, query_count: int
    ) -> Sequence[Searchable]:
        return store.select_segments(params.id_mask, query_count)

    def _estimate_query_bytes(self, store: SegmentStore, rows: Rows | None) -> int:
        """Return the scratch memory of one converted query. None stands for the stored rows."""
        if store.is_sparse:
            matrix = store.segments[0].vectors.rows if rows is None else rows
            return 64 + int(32 * matrix.size / matrix.shape[0])
        is_copied = store.raw_blocks or store.disk_segment or isinstance(rows, DiskRows)
        return (24 if is_copied else 12) * store.feature_count
