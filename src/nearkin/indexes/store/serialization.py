"""Converts a `SegmentStore` to and from the state in a model file."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from nearkin.indexes.disk import DiskRows
from nearkin.indexes.store.live_ids import LiveIds
from nearkin.indexes.store.raw_vectors import RowBlock
from nearkin.indexes.store.segment_factory import SegmentFactory
from nearkin.indexes.store.segment_store import SegmentStore
from nearkin.metrics import Metric
from nearkin.utils.arrays import NATIVE_DTYPES, Bools, Rows, is_ascending
from nearkin.utils.file_watch import watch_mapped_array
from nearkin.utils.memory import MIN_DEFAULT_BUDGET_BYTES, get_available_memory
from nearkin.utils.state import StateDict, check_state, get_checked_array
from nearkin.utils.validation import MAX_FEATURES, MAX_ROWS, check_all_values


def serialize_store(store: SegmentStore, n_jobs: int | None) -> StateDict:
    """Return the live mask, and the state of each segment that has live rows."""
    store.check_file_unchanged()
    factory = store.factory
    segment_states = []
    if store.disk_segment is not None and store.disk_live_count:
        segment_states.append(factory.get_disk_segment_state(store.disk_segment, store, n_jobs))
    for segment in store.segments:
        if len(store.live_ids.filter(segment.vectors.ids)):
            segment_states.append(factory.get_segment_state(segment, store, n_jobs))
    return {"present": store.live_ids.to_mask(), "segments": segment_states}


def deserialize_store(
    state: StateDict, factory: SegmentFactory, can_stream: bool, n_jobs: int | None
) -> SegmentStore:
    """Validate `state` and rebuild the store. With `can_stream`, mapped rows may stay on disk."""
    live_mask = get_checked_array(state, "present", np.bool_, (None,))
    segment_states = state["segments"]
    _check_segments(segment_states, live_mask, factory.metric)
    first_state = segment_states[0]
    first_rows = first_state["rows"]
    is_sparse = sparse.issparse(first_rows)
    store = SegmentStore(
        factory,
        first_rows.shape[1],
        is_sparse,
        LiveIds.from_mask(live_mask),
        file_watch=watch_mapped_array(first_rows.data if is_sparse else first_rows),
    )
    if can_stream and (source := _open_disk_rows(first_state)) is not None:
        # The original files still hold the removed rows, at positions equal to their ids.
        ids = None if source is first_rows else first_state["ids"]
        disk_segment = factory.create_disk_segment(source, ids, n_jobs, first_state)
        store = replace(store, disk_segment=disk_segment, disk_live_count=len(first_state["ids"]))
        segment_states = segment_states[1:]
    for segment_state in segment_states:
        ids = segment_state["ids"]
        rows = segment_state["rows"]
        transformed_rows = factory.transform_rows(rows)
        segment_factory = store.get_segment_factory(len(store.segments), len(ids))
        segment = segment_factory.create_segment(transformed_rows, ids, n_jobs, segment_state)
        raw_blocks = store.raw_blocks
        if store.keeps_raw_rows(rows, transformed_rows):
            raw_blocks += (RowBlock.from_unordered(ids, rows),)
        store = replace(store, segments=(*store.segments, segment), raw_blocks=raw_blocks)
    return store


def _check_rows(rows: Any, first_rows: Rows, metric: Metric) -> None:
    if sparse.issparse(first_rows):
        check_state(isinstance(rows, sparse.csr_array), "dense and sparse rows are mixed")
        check_state(rows.dtype in (np.float32, np.float64), "the rows have the wrong type")
        check_state(rows.has_canonical_format, "a sparse row's columns do not ascend")
    else:
        is_valid = (
            isinstance(rows, np.ndarray) and rows.dtype in NATIVE_DTYPES and rows.flags.c_contiguous
        )
        check_state(is_valid, "the rows have the wrong type")
    row_count, feature_count = rows.shape
    check_state(0 < row_count <= MAX_ROWS, "a segment has no rows, or too many")
    check_state(
        0 < feature_count <= MAX_FEATURES and feature_count == first_rows.shape[1],
        "the rows have the wrong number of features",
    )
    check_all_values(rows, metric.allows_nan)
    metric.validate_rows(rows, 0)


def _check_segments(segment_states: list[StateDict], live_mask: Bools, metric: Metric) -> None:
    """Check that the segments hold each live id once, in ascending ranges."""
    is_stored = np.zeros_like(live_mask)
    stored_count = 0
    min_id = 0
    for state in segment_states:
        rows = state["rows"]
        if isinstance(rows, DiskRows):  # from a pickle; it validates its own files
            ids = get_checked_array(state, "ids", np.int64, (None,), (0, len(rows) - 1))
        else:
            _check_rows(rows, segment_states[0]["rows"], metric)
            id_range = min_id, len(live_mask) - 1
            ids = get_checked_array(state, "ids", np.int64, rows.shape[:1], id_range)
        if sparse.issparse(rows):
            check_state(is_ascending(ids), "the ids of sparse rows do not ascend")
        is_stored[ids] = True
        stored_count += len(ids)
        min_id = int(ids.max()) + 1
    ids_match = stored_count == np.count_nonzero(live_mask) and np.array_equal(is_stored, live_mask)
    check_state(ids_match, "the ids do not match the rows")


def _open_disk_rows(state: StateDict) -> DiskRows | None:
    """Return a segment's rows as `DiskRows` if they are mapped, and were streamed or are large."""
    rows = state["rows"]
    if isinstance(rows, DiskRows):
        return rows
    if sparse.issparse(rows) or rows.flags.writeable or not is_ascending(state["ids"]):
        return None
    # A searcher can take twice the memory of its rows.
    max_bytes = max(get_available_memory() // 2, MIN_DEFAULT_BUDGET_BYTES)
    if "memory" in state:
        return DiskRows(rows, memory=min(state["memory"], max_bytes))
    return DiskRows(rows) if rows.nbytes > max_bytes else None
