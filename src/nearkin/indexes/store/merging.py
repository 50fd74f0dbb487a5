"""Merges consecutive segments, and decides which to merge and on which thread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nearkin.indexes.store.gather import gather_rows
from nearkin.indexes.store.live_ids import LiveIds
from nearkin.indexes.store.raw_vectors import RowBlock
from nearkin.indexes.store.segment import Segment
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.utils.arrays import stack_rows
from nearkin.utils.background import BackgroundTask

_MIN_SIZE_RATIO = 4
MAX_FOREGROUND_NS = 4e6
"""The cost of a merge that any update may run itself."""
MAX_FOREGROUND_ROW_RATIO = 8
"""An update also runs a merge of up to this many rows for each row that it changes."""


def should_merge(older_size: int, newer_size: int) -> bool:
    """Keep sizes geometric, so that n rows form O(log n) segments and each is merged as often."""
    return _MIN_SIZE_RATIO * newer_size > older_size


def find_merge_start(sizes: Sequence[int]) -> int | None:
    """Return the index of the first size that is too small for the sum of the later ones."""
    newer_size = sum(sizes)
    for index, size in enumerate(sizes):
        newer_size -= size
        if should_merge(size, newer_size):
            return index
    return None


class SegmentRun(NamedTuple):
    """Consecutive segments and, if the metric transforms rows, the raw rows of each."""

    segments: tuple[Segment, ...]
    raw_blocks: tuple[RowBlock, ...]


class PendingMerge(NamedTuple):
    """A merge in the background. Its result is valid for every later version of the store."""

    segments: tuple[Segment, ...]
    task: BackgroundTask[SegmentRun]


def merge_run(
    run: SegmentRun,
    live_ids: LiveIds,
    factory: SegmentFactory,
    n_jobs: int | None,
    new_block: RowBlock | None = None,
) -> SegmentRun:
    """Return one segment of the live rows of `run` and then `new_block`, or none without rows.

    If there are raw rows, `run.raw_blocks` also has those of `new_block`.
    """
    id_arrays = []
    row_arrays = []
    for segment in run.segments:
        vectors = segment.vectors
        # A stable sort takes linear time on ids that already ascend.
        ids = live_ids.filter(np.sort(vectors.ids, kind="stable"))
        if len(ids):
            id_arrays.append(ids)
            row_arrays.append(vectors.get_rows(ids))
    if new_block is not None:
        id_arrays.append(new_block.ids)
        row_arrays.append(new_block.rows)
    if not id_arrays:
        return SegmentRun((), ())
    ids = np.concatenate(id_arrays)
    rows = stack_rows(row_arrays)
    del row_arrays  # freed before the build allocates its scratch memory
    segment = factory.create_segment(rows, ids, n_jobs)
    if not run.raw_blocks:
        return SegmentRun((segment,), ())
    raw_rows = gather_rows(run.raw_blocks, ids) if run.segments else run.raw_blocks[0].rows
    return SegmentRun((segment,), (RowBlock(ids, raw_rows),))
