"""The result handler, which alone decides which rows are neighbors.

A search reads `thresholds[query_index]`, skips rows that are strictly farther, and adds the others
as candidates. The handler applies the filters and the order (distance, row id), so the order in
which a search visits rows cannot change a result.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    count_bits,
    count_trailing_zeros,
    get_address,
    has_host_feature,
    inline_function,
    kernel,
    monomorphic_kernel,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.sorting import (
    LANE_COUNT,
    NO_ID,
    compile_insert_microkernel,
    partition_entries,
    precedes,
)
from nearkin.utils.arrays import Array, Bools, Floats, Integer, Ints

# Indices into `ResultHandler.search_stats`.
STAT_RESULTS = 0  # entries appended to a reservoir or to the radius buffer
STAT_DISTANCES = 1  # exact distances in a flat scan or in leaves; postings in a sparse scan
STAT_NODES = 2  # tree nodes visited
STAT_CANDIDATES = 3  # rows that passed a filter
STAT_REFINED = 4  # candidates whose exact distance was computed
SEARCH_STATS_SIZE = 5

_MAX_SORTED_K = 80  # a reservoir is faster for a larger k


class VectorView(NamedTuple):
    """Stored rows, in the form that kernels read."""

    distance_microkernel: int
    """For consecutive rows; see `DistanceComputer.compile_distance_microkernel`."""
    layout: Ints
    ids: Ints
    duplicate_offsets: Ints
    """Row r represents the ascending `ids[offsets[r]:offsets[r + 1]]`. If empty, `ids[r]`."""
    squared_norm_divisor: float
    """See `LowerBoundNorm`."""
    tolerance: float
    """A bound on the relative rounding error of a distance."""


class ResultHandler(NamedTuple):
    """The k nearest rows to each query or, with k = 0, all rows within its threshold.

    `distances` and `ids` hold the entries in one of three ways:

    - For a small k, `insert_microkernel` keeps each query's `capacity` entries sorted.
    - For a large k, each query appends to a reservoir. When that has `capacity` entries it is
      shrunk to the k nearest, with the k-th last.
    - A radius search appends to one buffer for all queries, and records each entry's query in
      `query_indices`. Once the buffer is full, entries are counted but not stored.
    """

    k: int
    capacity: int
    insert_microkernel: int
    thresholds: Floats
    counts: Ints
    distances: Floats
    ids: Ints
    query_indices: Ints
    id_mask: Bools
    """Whether each id is allowed. If empty, all are."""
    groups: Ints
    """The group of each id. If empty, a row's group is its id."""
    excluded_groups: Ints
    """The group that each query excludes. If empty, none."""
    search_stats: Ints
    """Counts of the work done, for the planner."""


def get_top_k_layout(k: int) -> tuple[int, int]:
    """Return the `capacity` and `insert_microkernel` of a top-k handler."""
    if k > _MAX_SORTED_K:
        return k + k // 2, 0
    if k <= 2:
        lane_count = 2
    elif k > 12 and has_host_feature("avx512f"):
        lane_count = 2 * LANE_COUNT
    else:
        lane_count = LANE_COUNT
    capacity = k + -k % lane_count
    return capacity, compile_insert_microkernel(capacity, lane_count)


@inline_function
def compute_pruning_radius(vectors: VectorView, threshold: float) -> float:
    """Return the largest lower-bound norm that a row within distance `threshold` can have."""
    if vectors.squared_norm_divisor:
        threshold = np.sqrt(threshold * vectors.squared_norm_divisor + 1e-300)
    return threshold + abs(threshold) * vectors.tolerance + 1e-307


@inline_function
def shrink_reservoir(handler: ResultHandler, query_index: int) -> None:
    """Reduce a query's reservoir to its k nearest entries by quickselect; lower its threshold."""
    k = handler.k
    offset = query_index * handler.capacity
    if k == 0 or handler.insert_microkernel or handler.counts[query_index] < k:
        return
    start = offset
    kth_index = offset + k - 1
    stop = offset + handler.counts[query_index]
    while stop - start > 1:
        pivot_index = partition_entries(handler.distances, handler.ids, start, stop)
        start = min(pivot_index + 1, kth_index) if pivot_index <= kth_index else start
        stop = max(pivot_index, kth_index + 1) if pivot_index >= kth_index else stop
    handler.thresholds[query_index] = handler.distances[kth_index]
    handler.counts[query_index] = k


@inline_function
def _insert_sorted(
    handler: ResultHandler,
    query_index: int,
    distances_address: int,
    ids_address: int,
    mask: int,
    excluded_id: int,
) -> None:
    offset = query_index * handler.capacity
    call_microkernel(
        handler.insert_microkernel,
        get_address(handler.distances, offset),
        get_address(handler.ids, offset),
        distances_address,
        ids_address,
        mask,
        excluded_id,
    )
    handler.thresholds[query_index] = handler.distances[offset + handler.k - 1]


@inline_function
def _passes_filters(handler: ResultHandler, query_index: int, row_id: Integer) -> bool:
    if len(handler.id_mask) and not handler.id_mask[row_id]:
        return False
    if not len(handler.excluded_groups):
        return True
    group = handler.groups[row_id] if len(handler.groups) else row_id
    return bool(group != handler.excluded_groups[query_index])


@inline_function
def add_candidate(
    handler: ResultHandler,
    vectors: VectorView,
    query_index: int,
    distances: Floats,
    distance_index: int,
    row: Integer,
) -> bool:
    """Add a stored row and its duplicates as candidates for one query.

    `distances[distance_index]` is their distance, which has passed the query's threshold. Returns
    False if a row at that distance with a higher id would be rejected.
    """
    k = handler.k
    distance = distances[distance_index]
    offset = query_index * handler.capacity
    kth_index = offset + k - 1
    offsets = vectors.duplicate_offsets
    start, stop = (offsets[row], offsets[row + 1]) if len(offsets) else (row, row + 1)
    for id_index in range(start, stop):
        row_id = vectors.ids[id_index]
        if not _passes_filters(handler, query_index, row_id):
            continue
        if k and not precedes(
            distance, row_id, handler.distances[kth_index], handler.ids[kth_index]
        ):
            return False
        if handler.insert_microkernel:
            distance_address = get_address(distances, distance_index)
            id_address = get_address(vectors.ids, id_index)
            _insert_sorted(handler, query_index, distance_address, id_address, 1, -1)
            continue
        count = handler.counts[query_index]
        result_count = handler.search_stats[STAT_RESULTS]
        entry_index = offset + count if k else result_count
        handler.counts[query_index] = count + 1
        handler.search_stats[STAT_RESULTS] = result_count + 1
        if entry_index < len(handler.ids):
            handler.distances[entry_index] = distance
            handler.ids[entry_index] = row_id
            if k == 0:
                handler.query_indices[entry_index] = query_index
            elif count + 1 == handler.capacity or count + 1 == k:
                shrink_reservoir(handler, query_index)
    return True


@inline_function
def pop_lowest_bit(mask: int) -> tuple[int, int]:
    """Return the index of the lowest set bit of `mask`, and `mask` without that bit."""
    return count_trailing_zeros(mask), mask & (mask - 1)


@inline_function
def _append_within_radius(
    handler: ResultHandler,
    vectors: VectorView,
    query_index: int,
    distances: Floats,
    mask: int,
    first_row: Integer,
) -> None:
    """Add consecutive rows to a radius handler that filters none of them."""
    count = count_bits(mask)
    entry_index = np.uint64(handler.search_stats[STAT_RESULTS])
    handler.counts[query_index] += count
    handler.search_stats[STAT_RESULTS] += count
    if handler.search_stats[STAT_RESULTS] > len(handler.ids):
        return
    while mask:
        lane, mask = pop_lowest_bit(mask)
        handler.distances[entry_index] = distances[np.uint64(lane)]
        handler.ids[entry_index] = vectors.ids[np.uint64(first_row + lane)]
        handler.query_indices[entry_index] = query_index
        entry_index += np.uint64(1)


@inline_function
def add_candidates(
    handler: ResultHandler,
    vectors: VectorView,
    query_index: int,
    distances: Floats,
    mask: int,
    first_row: Integer,
    rows: Array,
) -> None:
    """Add some of a block of stored rows as candidates for one query.

    Parameters
    ----------
    distances : float64 array of shape (BLOCK_ROWS,)
    mask : int
        Bit i is set if `distances[i]` has passed the query's threshold.
    first_row : int
        `distances[i]` belongs to row `first_row + i` or, if `first_row` is -1, to `rows[i]`.
    rows : int32 array
    """
    has_duplicates = len(vectors.duplicate_offsets) > 0
    needs_row_checks = len(handler.id_mask) > 0 or len(handler.groups) > 0
    if has_duplicates or not handler.insert_microkernel:
        is_filtered = has_duplicates or needs_row_checks or len(handler.excluded_groups) > 0
        if first_row >= 0 and not (handler.k or is_filtered):
            _append_within_radius(handler, vectors, query_index, distances, mask, first_row)
            return
        while mask:
            lane, mask = pop_lowest_bit(mask)
            row = first_row + lane if first_row >= 0 else np.int64(rows[lane])
            add_candidate(handler, vectors, query_index, distances, lane, row)
        return
    gathered_ids = allocate_stack_array(BLOCK_ROWS, np.int64)
    remaining = mask if first_row < 0 or needs_row_checks else 0
    while remaining:
        lane, remaining = pop_lowest_bit(remaining)
        row_id = vectors.ids[first_row + lane if first_row >= 0 else np.int64(rows[lane])]
        gathered_ids[lane] = row_id
        if needs_row_checks and not _passes_filters(handler, query_index, row_id):
            mask ^= 1 << lane
    if not mask:
        return
    ids_address = (
        get_address(gathered_ids, 0) if first_row < 0 else get_address(vectors.ids, first_row)
    )
    excludes_id = len(handler.excluded_groups) > 0 and not needs_row_checks
    excluded_id = handler.excluded_groups[query_index] if excludes_id else -1
    _insert_sorted(handler, query_index, get_address(distances, 0), ids_address, mask, excluded_id)


@inline_function
def clear_results(handler: ResultHandler) -> None:
    """Remove all entries from a top-k handler."""
    for query_index in range(len(handler.thresholds)):
        handler.thresholds[query_index] = np.inf
        handler.counts[query_index] = 0
    for entry_index in range(len(handler.ids)):
        handler.distances[entry_index] = np.inf
        handler.ids[entry_index] = NO_ID


@monomorphic_kernel
def reset_results(handler: ResultHandler) -> None:
    """Call `clear_results` from Python."""
    clear_results(handler)


@inline_function
def copy_query_results(
    handler: ResultHandler, query_index: int, output_index: int, distances: Floats, ids: Ints
) -> bool:
    """Copy a query's k entries to row `output_index` of the flattened `distances` and `ids`.

    Returns whether the query has k neighbors. The entries of a reservoir are not sorted.
    """
    shrink_reservoir(handler, query_index)
    k = handler.k
    source_offset = np.uint64(query_index * handler.capacity)
    output_offset = np.uint64(output_index * k)
    for rank in range(np.uint64(k)):
        distances[output_offset + rank] = handler.distances[source_offset + rank]
        ids[output_offset + rank] = handler.ids[source_offset + rank]
    return ids[output_index * k + k - 1] != NO_ID


@monomorphic_kernel
def copy_results(
    handler: ResultHandler, output_indices: Ints, distances: Floats, ids: Ints
) -> bool:
    """Apply `copy_query_results` to each query, and return whether all have k neighbors."""
    is_complete = True
    for query_index in range(len(output_indices)):
        output_index = output_indices[query_index]
        is_complete &= copy_query_results(handler, query_index, output_index, distances, ids)
    return is_complete


@kernel
def scatter_radius_results(
    handler: ResultHandler, cursors: Ints, distances: Floats, ids: Ints
) -> None:
    """Group a radius handler's entries by query.

    Parameters
    ----------
    handler : ResultHandler
        Its buffer must not have overflowed.
    cursors : int64 array of shape (query_count,)
        Each query's first output index. Advanced in place.
    distances, ids : arrays
        The output.
    """
    for entry_index in range(handler.search_stats[STAT_RESULTS]):
        query_index = np.uint64(handler.query_indices[entry_index])
        output_index = np.uint64(cursors[query_index])
        distances[output_index] = handler.distances[entry_index]
        ids[output_index] = handler.ids[entry_index]
        cursors[query_index] += 1
