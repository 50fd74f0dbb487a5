"""Search inverted lists in order of the distance to their centroids.

A list is a run of records, each with the int32 positions of 32 rows and their fast-scan block. An
adaptive search probes every list whose centroid is at most a stop ratio times the k-th distance
farther than the nearest centroid, so a query far from the rows probes more lists.
"""

import numpy as np

from nearkin.jit.compiler import compile_microkernel
from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    maximum,
    minimum,
    where,
)
from nearkin.jit.structs import Struct, int64_field, pointer_field, struct_field
from nearkin.kernels.ann import sorted_list
from nearkin.kernels.ann.fast_scan import (
    BLOCK_SIZE,
    BlockScanner,
    LookupTables,
    fill_lookup_tables,
    match_origin,
)
from nearkin.kernels.ann.quantized import QuantizedTable, compute_distances
from nearkin.kernels.ann.search import QueryState, compute_rerank_limit
from nearkin.kernels.ann.sorted_list import EMPTY_DISTANCE, get_distance, get_index, is_occupied

BLOCK_OFFSET = 4 * BLOCK_SIZE
"""The offset of the fast-scan block within a record."""
_PREFETCH_RECORD_COUNT = 2


class ListsView(Struct):
    centroids: QuantizedTable = struct_field(QuantizedTable)
    list_count: Lanes = int64_field()
    list_offsets: Pointer = pointer_field(I64)  # in records
    records: Pointer = pointer_field(U8)
    record_bytes: Lanes = int64_field()


class ListScanState(QueryState):
    """Lists are ranked and scanned in rounds. A search of fixed width has only one."""

    lists: ListsView = struct_field(ListsView)
    tables: LookupTables = struct_field(LookupTables)
    first_round_size: Lanes = int64_field()
    round_size: Lanes = int64_field()
    centroid_distances: Pointer = pointer_field(F32)  # infinite once a list has been queued
    nearest_lists: Pointer = pointer_field(F64)  # a sorted list
    # The records of this round, each with its centroid's distance and its rank in `nearest_lists`.
    queued_records: Pointer = pointer_field(I64)
    queued_distances: Pointer = pointer_field(F32)
    queued_ranks: Pointer = pointer_field(I32)
    hidden_positions: Pointer = pointer_field(I32)
    hidden_count: Lanes = int64_field()


def compile_begin(subvector_size: int) -> int:
    """Compile `SearchKernels.begin`."""

    def begin_list_scan(address: Lanes, hidden: Lanes, hidden_count: Lanes) -> None:
        state = ListScanState(address)
        lists = state.lists
        state.hidden_positions = hidden  # type: ignore[assignment]  # the setter takes an address
        state.hidden_count = hidden_count
        state.width = make_constant(0, I64)
        compute_distances(
            lists.centroids, state.query, lambda i: i, lists.list_count, state.centroid_distances
        )
        sorted_list.clear_entries(state.results.entries)
        fill_lookup_tables(state.tables, state.query.values, subvector_size)

    return compile_microkernel(("begin list scan", subvector_size), begin_list_scan)


def _compute_limits(state: ListScanState) -> State:
    """Return the largest distances of a useful row and of a centroid whose list is probed."""
    results = state.results
    rerank_limit = minimum(compute_rerank_limit(state), EMPTY_DISTANCE)
    row_limit = sorted_list.get_admission_limit(results.entries, results.capacity, rerank_limit)
    return row_limit, state.centroid_distance + state.stop_ratios.load() * rerank_limit


def _queue_nearest_lists(state: ListScanState, round_size: Lanes) -> State:
    """Queue the records of the nearest unprobed lists. Return the list count and record count."""
    nearest = state.nearest_lists
    distances = state.centroid_distances
    list_offsets = state.lists.list_offsets
    is_first_round = state.width == 0
    cutoff = where(is_first_round, np.inf, _compute_limits(state)[1])
    sorted_list.clear_entries(nearest)
    list_count = state.lists.list_count
    sorted_list.insert_nearest(nearest, round_size, distances, list_count, lambda i: i, cutoff)
    nearest_distance = get_distance(nearest.load())
    state.centroid_distance = where(is_first_round, nearest_distance, state.centroid_distance)

    def queue_list(rank: Lanes, record_count: Lanes) -> State:
        list_id = get_index(nearest.load(rank))
        distance = distances.load(list_id)
        distances.store(list_id, make_constant(np.inf, F32))

        def queue_record(record: Lanes, slot: Lanes) -> State:
            state.queued_records.store(slot, record)
            state.queued_distances.store(slot, distance)
            state.queued_ranks.store(slot, rank.astype(I32))
            return [slot + 1]

        offsets = list_offsets.load(list_id, 2)
        return rank + 1, *emit_for(offsets[0], offsets[1], 1, [record_count], queue_record)

    def has_list(rank: Lanes, _: Lanes) -> Lanes:
        return (rank < round_size) & is_occupied(nearest.load(rank))

    return emit_while([make_constant(0, I64)] * 2, has_list, queue_list)


def _scan_queued_records(state: ListScanState, record_count: Lanes, subvector_size: int) -> Lanes:
    """Scan records until the stopping rule holds, and return how many were scanned."""
    records = state.lists.records
    record_bytes = state.lists.record_bytes
    queued_records = state.queued_records
    queued_distances = state.queued_distances
    entries = state.results.entries
    capacity = state.results.capacity
    scanner = BlockScanner(state.tables)
    distance_buffer = Pointer.allocate_on_stack(F32, BLOCK_SIZE)

    def get_record(slot: Lanes) -> Pointer:
        return records + queued_records.load(minimum(slot, record_count - 1)) * record_bytes

    def must_scan(slot: Lanes, _: Lanes, centroid_limit: Lanes) -> Lanes:
        return (slot < record_count) & ~(queued_distances.load(slot) > centroid_limit)

    def scan_record(slot: Lanes, row_limit: Lanes, centroid_limit: Lanes) -> State:
        record = get_record(slot)
        positions = record.view(I32)
        list_id = get_index(state.nearest_lists.load(state.queued_ranks.load(slot)))
        match_origin(state.tables, state.query, state.lists.centroids, list_id, subvector_size)
        distances = scanner.estimate_distances(
            record + BLOCK_OFFSET,
            queued_distances.load(slot),
            next_block=get_record(slot + _PREFETCH_RECORD_COUNT) + BLOCK_OFFSET,
        )
        near_mask = (distances < row_limit).to_bitmask()

        def unmask_hidden(index: Lanes, mask: Lanes) -> State:
            hidden_position = state.hidden_positions.load(index)
            return [mask & (positions.load(0, BLOCK_SIZE) != hidden_position).to_bitmask()]

        def add_results() -> State:
            (mask,) = emit_for(0, state.hidden_count, 1, [near_mask], unmask_hidden)
            distance_buffer.store(0, distances)
            sorted_list.insert_masked(
                entries, capacity, mask, distance_buffer, positions.load, row_limit
            )
            return _compute_limits(state)

        limits = emit_if(near_mask != 0, add_results, lambda: [row_limit, centroid_limit])
        return slot + 1, *limits

    return emit_while([make_constant(0, I64), *_compute_limits(state)], must_scan, scan_record)[0]


def compile_advance(subvector_size: int) -> int:
    """Compile `SearchKernels.advance`, which runs one round."""

    def advance_list_scan(address: Lanes) -> Lanes:
        state = ListScanState(address)
        round_size = where(state.width == 0, state.first_round_size, state.round_size)
        list_count, record_count = _queue_nearest_lists(state, round_size)
        scanned_count = _scan_queued_records(state, record_count, subvector_size)
        has_stopped = scanned_count < record_count
        stop_rank = state.queued_ranks.load(scanned_count).astype(I64)
        state.width += maximum(where(has_stopped, stop_rank, list_count), 1 - state.width)
        return (state.is_adaptive != 0) & ~has_stopped & (list_count == round_size)

    return compile_microkernel(("advance list scan", subvector_size), advance_list_scan)
