"""The whole state of an index, as one immutable value."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin.indexes.disk import DiskRows
from nearkin.indexes.disk.segment import DiskSegment
from nearkin.indexes.params import ALLOW_ALL
from nearkin.indexes.queries import Queries
from nearkin.indexes.store.gather import RowContainer, gather_rows
from nearkin.indexes.store.live_ids import LiveIds
from nearkin.indexes.store.merging import (
    MAX_FOREGROUND_NS,
    MAX_FOREGROUND_ROW_RATIO,
    PendingMerge,
    SegmentRun,
    find_merge_start,
    merge_run,
    should_merge,
)
from nearkin.indexes.store.raw_vectors import RowBlock
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.metrics.user_defined import CallableMetric
from nearkin.utils.arrays import Bools, Floats, Ints, Rows
from nearkin.utils.background import BackgroundTask
from nearkin.utils.file_watch import MappedFileWatch

_MAX_REMOVED_FRACTION = 0.25  # of the live rows in memory
_MAX_SEGMENT_COUNT = 48  # at which updates wait for the merges that they have outrun
_MAX_EAGER_MERGE_NS = 3e4  # about what one more segment costs each search
_SPARSE_VALUE_RATIO = 4  # the cost of copying a nonzero, relative to a dense value
# The fraction of rows below which a search copies the rows that its mask allows. Above it,
# pruning thresholds converge fast enough in the existing segments.
_MAX_COPIED_FRACTION = 1 / 4
_MAX_COPIED_FRACTION_FEW_QUERIES = 1 / 64
_MIN_QUERIES_TO_COPY_MORE = 16


@dataclass(frozen=True, eq=False)
class SegmentStore:
    """Rows under stable ids, in segments with ascending id ranges, as in an LSM tree.

    `add` and `remove` return a new store that shares the unchanged segments. A removed row stays in
    its segment, behind a tombstone, until that segment is merged. A merge that would
    stall its update runs in the background, and a later version of the store applies the result.
    """

    factory: SegmentFactory
    feature_count: int
    is_sparse: bool
    live_ids: LiveIds
    segments: tuple[Segment, ...] = ()
    raw_blocks: tuple[RowBlock, ...] = ()
    """The rows of each segment before transformation. Empty if the metric needs none."""
    disk_segment: DiskSegment | None = None
    """Rows on disk. Their ids are below those of `segments`, and they are never merged."""
    disk_live_count: int = 0
    file_watch: MappedFileWatch | None = None
    """Watches the model file, if the rows are mapped from one."""
    merges: tuple[PendingMerge, ...] = ()
    """The merges in the background, in the order of their segments."""

    @classmethod
    def from_rows(cls, factory: SegmentFactory, rows: Rows, n_jobs: int | None) -> Self:
        """Create a store of one segment. It takes ownership of `rows`."""
        row_count, feature_count = rows.shape
        factory.metric.validate_rows(rows, 0)
        transformed_rows = factory.transform_rows(rows)
        ids = np.arange(row_count)
        raw_blocks = () if transformed_rows is rows else (RowBlock(ids, rows),)
        return cls(
            factory,
            feature_count,
            is_sparse=not isinstance(rows, np.ndarray),
            live_ids=LiveIds.from_count(row_count),
            segments=(factory.create_segment(transformed_rows, ids, n_jobs),),
            raw_blocks=raw_blocks,
        )

    @classmethod
    def from_disk_rows(cls, factory: SegmentFactory, source: DiskRows, n_jobs: int | None) -> Self:
        row_count, feature_count = source.shape
        disk_segment = factory.create_disk_segment(source, None, n_jobs)
        disk_segment.validate_rows()
        return cls(
            factory,
            feature_count,
            is_sparse=False,
            live_ids=LiveIds.from_count(row_count),
            disk_segment=disk_segment,
            disk_live_count=row_count,
        )

    def check_file_unchanged(self) -> None:
        """Raise OSError if the rows are mapped from a model file that has been overwritten."""
        if self.file_watch is not None:
            self.file_watch.check_unchanged()

    @functools.cached_property
    def all_segments(self) -> Sequence[Segment | DiskSegment]:
        if self.disk_segment is None:
            return self.segments
        return (self.disk_segment, *self.segments)

    @functools.cached_property
    def search_mask(self) -> Bools:
        """The id mask that hides removed rows. Empty if no segment holds one."""
        if not self.live_ids.has_removals:
            return ALLOW_ALL
        return self.live_ids.mask if self._count_removed() or self.disk_segment else ALLOW_ALL

    @functools.cached_property
    def single_segment(self) -> Segment | None:
        """The segment that holds exactly the live rows, if there is one."""
        if len(self.all_segments) > 1 or self.disk_segment or len(self.search_mask):
            return None
        return self.segments[0]

    @functools.cached_property
    def float64_rows(self) -> Rows:
        """The live rows in id order. They are read-only, since all callers share them."""
        rows = self.get_rows(self.live_ids.to_array()).astype(np.float64, copy=False)
        values = rows if isinstance(rows, np.ndarray) else rows.data
        values.flags.writeable = False
        return rows

    def get_rows(self, ids: Ints) -> Rows:
        """Return a copy of the rows `ids` as they were given. The ids are not validated."""
        if len(self.segments) == 1 and not (self.raw_blocks or self.disk_segment):
            return self.segments[0].vectors.get_rows(ids)
        containers: list[RowContainer] = [*self.raw_blocks]
        if not containers:
            containers = [segment.vectors for segment in self.segments]
        if self.disk_segment is not None:
            containers.insert(0, self.disk_segment)
        return gather_rows(containers, ids)

    def get_transformed_rows(self, ids: Ints) -> Rows:
        """Return a copy of the rows `ids` as the metric reads them. The ids are not validated."""
        containers: list[RowContainer] = [segment.vectors for segment in self.segments]
        if self.disk_segment is not None:
            containers.insert(0, self.disk_segment.transformed)
        return gather_rows(containers, ids)

    def select_segments(self, id_mask: Bools, query_count: int) -> Sequence[Segment | DiskSegment]:
        """Return the segments to search under `id_mask`: a copy of its rows, if those are few."""
        allowed_count = np.count_nonzero(id_mask)
        has_few_queries = query_count < _MIN_QUERIES_TO_COPY_MORE
        max_fraction = _MAX_COPIED_FRACTION_FEW_QUERIES if has_few_queries else _MAX_COPIED_FRACTION
        is_selective = 0 < allowed_count < max_fraction * len(self.live_ids)
        fits_memory = self.disk_segment is None or allowed_count <= self.disk_segment.block_size
        if not (is_selective and fits_memory):
            return self.all_segments
        ids = np.flatnonzero(id_mask)
        return [self.factory.create_temporary_segment(self.get_transformed_rows(ids), ids)]

    def search_one(self, query: Queries, k: int, n_jobs: int | None) -> tuple[Floats, Ints] | None:
        """Return one query's k nearest rows with shape (1, k), or None if it has fewer."""
        mask = self.search_mask
        results = [segment.search_one(query, k, mask, n_jobs) for segment in self.segments]
        distances, ids = map(np.concatenate, zip(*results, strict=True))
        if len(ids) < k:
            return None
        nearest = distances.argsort(kind="stable")[None, :k]  # ids ascend from segment to segment
        return distances[nearest], ids[nearest]

    # --- Updates ---

    def add(self, rows: Rows, n_jobs: int | None) -> SegmentStore:
        """Return a store that also has `rows`, under the next ids. It takes ownership of `rows`."""
        self.factory.metric.validate_rows(rows, 0)
        transformed_rows = self.factory.transform_rows(rows)
        row_count = rows.shape[0]
        first_id = self.live_ids.id_count
        ids = np.arange(first_id, first_id + row_count)
        store = self._apply_merges(wait=len(self.segments) >= _MAX_SEGMENT_COUNT)

        # Select the segments to merge first, so that only one segment is built.
        start, merged_count = store._select_foreground_merge(row_count)
        segments, raw_blocks = store._get_run(start)
        if store.keeps_raw_rows(rows, transformed_rows):
            raw_blocks += (RowBlock(ids, rows),)
        factory = store.get_segment_factory(start, merged_count)
        new_block = RowBlock(ids, transformed_rows)
        merged = merge_run(
            SegmentRun(segments, raw_blocks), store.live_ids, factory, n_jobs, new_block
        )
        store._prepare_run(merged, start, n_jobs)
        store = replace(
            store,
            live_ids=store.live_ids.add(row_count),
            segments=store.segments[:start] + merged.segments,
            raw_blocks=store.raw_blocks[:start] + merged.raw_blocks,
        )
        return store._start_merge(row_count, n_jobs)

    def keeps_raw_rows(self, rows: Rows, transformed_rows: Rows) -> bool:
        """Return whether new `rows` need a raw block. The first rows determine that for all."""
        return bool(self.raw_blocks) if self.segments else transformed_rows is not rows

    def remove(self, ids: Ints, n_jobs: int | None) -> SegmentStore:
        """Return a store without the rows `ids`, which must be distinct and live."""
        disk_live_count = self.disk_live_count
        if self.disk_segment is not None:
            disk_live_count -= int(np.count_nonzero(ids <= self.disk_segment.last_id))
        store = SegmentStore(  # several times as fast as `replace`
            self.factory,
            self.feature_count,
            self.is_sparse,
            self.live_ids.remove(ids),
            self.segments,
            self.raw_blocks,
            self.disk_segment,
            disk_live_count,
            self.file_watch,
            self.merges,
        )
        if not (store.merges or store._needs_compaction()):
            return store
        return store._apply_merges()._start_merge(len(ids), n_jobs)

    def _count_removed(self) -> int:
        """Return the number of removed rows that `segments` still hold."""
        removed_count = self.disk_live_count - self.live_ids.live_count
        for segment in self.segments:
            removed_count += len(segment.vectors.ids)
        return removed_count

    def _needs_compaction(self) -> bool:
        memory_live_count = self.live_ids.live_count - self.disk_live_count
        return self._count_removed() > _MAX_REMOVED_FRACTION * memory_live_count

    # --- Merges ---

    def has_finished_merges(self) -> bool:
        """Return whether some background merge has finished, and none has failed."""
        tasks = [merge.task for merge in self.merges if merge.task.has_finished()]
        return bool(tasks) and all(task.has_succeeded() for task in tasks)

    def advance_merges(self) -> SegmentStore:
        """Return an equal store with the finished merges applied, and the next one started."""
        return self._apply_merges()._start_merge(0, n_jobs=1)

    def finish_merges(self) -> SegmentStore:
        """Return an equal store that needs no merge, after waiting for those in progress."""
        store = self
        while store.merges:
            store = store._apply_merges(wait=True)._start_merge(0, n_jobs=1)
        return store

    def _apply_merges(self, wait: bool = False) -> SegmentStore:
        store = self
        for merge in self.merges:
            if wait or merge.task.has_finished():
                start = store.segments.index(merge.segments[0])
                store = store._replace_run(start, len(merge.segments), merge.task.get_result())
                store = replace(store, merges=tuple(m for m in store.merges if m is not merge))
        return store

    def _get_run(self, start: int) -> SegmentRun:
        return SegmentRun(self.segments[start:], self.raw_blocks[start:])

    def _replace_run(self, start: int, count: int, run: SegmentRun) -> SegmentStore:
        stop = start + count
        return replace(
            self,
            segments=self.segments[:start] + run.segments + self.segments[stop:],
            raw_blocks=self.raw_blocks[:start] + run.raw_blocks + self.raw_blocks[stop:],
        )

    def _get_first_free_index(self) -> int:
        """Return the index of the first segment after all those that are being merged."""
        return self.segments.index(self.merges[-1].segments[-1]) + 1 if self.merges else 0

    def get_segment_factory(self, start: int, row_count: int) -> SegmentFactory:
        """Return the factory for a segment of `row_count` rows at the index `start`."""
        if not start:
            return self.factory
        return self.factory.get_tail_factory(row_count, self.feature_count)

    def estimate_merge_cost(self, start: int, row_count: int) -> float:
        """Return the nanoseconds to build a segment of `row_count` rows at the index `start`."""
        values_per_row = self.feature_count
        if self.is_sparse:
            rows = self.segments[0].vectors.rows
            values_per_row = _SPARSE_VALUE_RATIO * rows.size // rows.shape[0]
        factory = self.get_segment_factory(start, row_count)
        return factory.estimate_build_cost(row_count, values_per_row)

    def is_foreground_merge(self, start: int, row_count: int, changed_count: int) -> bool:
        """Return whether an update of `changed_count` rows should run this merge itself."""
        return (
            row_count <= MAX_FOREGROUND_ROW_RATIO * changed_count
            or self.estimate_merge_cost(start, row_count) <= MAX_FOREGROUND_NS
            or isinstance(self.factory.metric, CallableMetric)  # its errors belong to the caller
        )

    def _select_foreground_merge(self, new_count: int) -> tuple[int, int]:
        """Return the first segment to merge with `new_count` rows, and the size of the result."""
        first_free_index = self._get_first_free_index()
        start = len(self.segments)
        merged_count = new_count
        while start > first_free_index:
            older_count = len(self.segments[start - 1].vectors.ids)
            total_count = merged_count + older_count
            if should_merge(older_count, merged_count):
                if not self.is_foreground_merge(start - 1, total_count, new_count):
                    break
            elif self.estimate_merge_cost(start - 1, total_count) > _MAX_EAGER_MERGE_NS:
                break
            merged_count = total_count
            start -= 1
        return start, merged_count

    def _prepare_run(self, run: SegmentRun, start: int, n_jobs: int | None) -> None:
        """Do for a new segment the expensive work that the store's next search would."""
        if not (self.segments and run.segments):
            return
        (segment,) = run.segments
        segment.inherit_usage(self.segments[0])
        if self.estimate_merge_cost(start, len(segment.vectors.ids)) > MAX_FOREGROUND_NS:
            segment.prepare_search(n_jobs)

    def _start_merge(self, changed_count: int, n_jobs: int | None) -> SegmentStore:
        """Return a store that has run or started the merge that is due, if there is one."""
        # A second merge runs only beside one of the first segment, so that one is never starved.
        if self.merges and self.merges[-1].segments[0] is not self.segments[0]:
            return self
        if not self.merges and self._needs_compaction():
            start = 0
        else:
            first_free_index = self._get_first_free_index()
            sizes = [len(segment.vectors.ids) for segment in self.segments[first_free_index:]]
            if (offset := find_merge_start(sizes)) is None:
                return self
            start = first_free_index + offset
        run = self._get_run(start)
        row_count = sum(len(segment.vectors.ids) for segment in run.segments)
        if not start:
            row_count -= self._count_removed()

        def merge_segments(n_jobs: int | None = 1) -> SegmentRun:
            self.check_file_unchanged()
            factory = self.get_segment_factory(start, row_count)
            merged = merge_run(run, self.live_ids, factory, n_jobs)
            self._prepare_run(merged, start, n_jobs)
            self.check_file_unchanged()
            return merged

        if changed_count and self.is_foreground_merge(start, row_count, changed_count):
            return self._replace_run(start, len(run.segments), merge_segments(n_jobs))
        merge = PendingMerge(run.segments, BackgroundTask(merge_segments))
        return replace(self, merges=(*self.merges, merge))
