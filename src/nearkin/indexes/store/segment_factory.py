"""Creates and serializes the segments of one kind of index."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nearkin.indexes.disk import DiskRows
from nearkin.indexes.disk.segment import DiskSegment
from nearkin.indexes.params import IndexConfig
from nearkin.indexes.planner import cost_model
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.vector_store import VectorStore, transform_stored_rows
from nearkin.metrics import Metric
from nearkin.utils.arrays import Ints, Rows, is_ascending
from nearkin.utils.state import StateDict

if TYPE_CHECKING:
    from nearkin.indexes.store.segment_store import SegmentStore

_COPY_ROW_NS = 30.0
_COPY_VALUE_NS = 1.5


@dataclass(frozen=True)
class SegmentFactory:
    """Creates exact CPU segments. Approximate, GPU and precomputed indexes have subclasses.

    A `state` argument is what the matching `get_..._state` method returned. Its rows and ids have
    been validated.
    """

    metric: Metric
    config: IndexConfig
    is_approximate: ClassVar[bool] = False

    def transform_rows(self, rows: Rows) -> Rows:
        """Return what segments store for validated `rows`: `rows` itself if it needs no change."""
        return transform_stored_rows(self.metric, rows)

    def create_segment(
        self, transformed_rows: Rows, ids: Ints, n_jobs: int | None, state: StateDict | None = None
    ) -> Segment:
        vectors = VectorStore.from_rows(self.metric, transformed_rows, ids)
        return Segment(vectors, self.config, n_jobs)

    def get_tail_factory(self, row_count: int, feature_count: int) -> SegmentFactory:
        """Return the factory for a segment of this size that is not the first of its store."""
        return self

    def estimate_build_cost(self, row_count: int, feature_count: int) -> float:
        """Return the nanoseconds to copy this many rows into a new segment."""
        cost = row_count * (_COPY_ROW_NS + _COPY_VALUE_NS * feature_count)
        if self.config.is_tree:
            cost += cost_model.estimate_tree_build_cost(row_count, feature_count)
        return cost

    def create_temporary_segment(self, transformed_rows: Rows, ids: Ints) -> Segment:
        """Create an exact segment for one search, which builds only what that search amortizes."""
        vectors = VectorStore.from_rows(self.metric, transformed_rows, ids)
        return Segment(vectors, IndexConfig("auto", self.config.leaf_size), n_jobs=1)

    def create_disk_segment(
        self, source: DiskRows, ids: Ints | None, n_jobs: int | None, state: StateDict | None = None
    ) -> DiskSegment:
        if self.config.is_tree:  # one batch of queries seldom amortizes a tree for each block
            return DiskSegment(source, self.metric, self.create_temporary_segment, ids)
        create_block = functools.partial(self.create_segment, n_jobs=1)
        return DiskSegment(source, self.metric, create_block, ids)

    def get_segment_state(
        self, segment: Segment, store: SegmentStore, n_jobs: int | None
    ) -> StateDict:
        """Return the live ids and raw rows of a segment, with no trace of its removed rows."""
        vectors = segment.vectors
        ids = store.live_ids.filter(vectors.ids)
        has_one_row_per_id = len(ids) == vectors.row_count and not len(vectors.duplicate_offsets)
        if has_one_row_per_id and is_ascending(ids) and not store.raw_blocks:
            return {"ids": ids, "rows": vectors.rows}  # without a copy
        ids = np.sort(ids)
        return {"ids": ids, "rows": store.get_rows(ids)}

    def get_disk_segment_state(
        self, segment: DiskSegment, store: SegmentStore, n_jobs: int | None
    ) -> StateDict:
        return segment.get_state(store.live_ids.filter(segment.get_ids()))
