"""Merge a block of candidates into a sorted list of neighbors, by counting their ranks.

Inserting one entry moves the whole list, so a long list takes several entries faster together.
Ranks come from distances rounded to float32. Rounding is monotonic, so they are exact unless two
rounded distances are equal, in which case the merge changes nothing and reports failure.
"""

import math

from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    U8,
    Lanes,
    Pointer,
    State,
    clear_lowest_bit,
    count_trailing_zeros,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    where,
)
from nearkin.kernels.distance import BLOCK_ROWS

_LANE_COUNT = 8
_LIST_ALIGNMENT = 4  # a list's capacity is a multiple of this


def emit_merge(
    entries: tuple[Pointer, Pointer],
    capacity: int,
    candidates: tuple[Pointer, Pointer],
    mask: Lanes,
    excluded_id: Lanes,
) -> Lanes:
    """Merge the `candidates` in `mask` into `entries`, and return `mask`, cleared on success.

    `entries` and `candidates` are each a pointer to distances and one to ids. `entries` has
    `capacity` sorted entries, and keeps the nearest.
    """
    distances, _ = entries
    list_keys = Pointer.allocate_on_stack(F32, capacity + 1)
    for start in range(0, capacity, _LIST_ALIGNMENT):
        list_keys.store(start, distances.load(start, _LIST_ALIGNMENT).astype(F32))
    list_keys.store(capacity, make_constant(math.nan, F32))

    keys = Pointer.allocate_on_stack(F32, BLOCK_ROWS)
    lanes = Pointer.allocate_on_stack(I64, BLOCK_ROWS)
    list_ranks = Pointer.allocate_on_stack(I32, BLOCK_ROWS)
    ranks = Pointer.allocate_on_stack(I32, BLOCK_ROWS)
    is_new = Pointer.allocate_on_stack(U8, capacity + BLOCK_ROWS)
    is_new.store(0, make_constant([0] * (capacity + BLOCK_ROWS), U8))
    zero = make_constant(0, I64)

    def gather_candidate(remaining: Lanes, count: Lanes) -> State:
        lane = count_trailing_zeros(remaining)
        keys.store(count, candidates[0].load(lane).astype(F32))
        lanes.store(count, lane)
        is_allowed = candidates[1].load(lane) != excluded_id
        return clear_lowest_bit(remaining), count + is_allowed.astype(I64)

    keys.store(0, make_constant([0] * BLOCK_ROWS, F32))
    _, count = emit_while([mask, zero], lambda remaining, _: remaining != 0, gather_candidate)

    def compute_ranks(start: Lanes) -> None:
        vector = keys.load(start, _LANE_COUNT)
        zeros = make_constant([0] * _LANE_COUNT, I32)

        def count_list_predecessors() -> State:
            is_before = (list_keys.load(index) < vector for index in range(capacity))
            return [sum((flags.astype(I32) for flags in is_before), zeros)]

        (counts,) = emit_if(list_keys.load() < math.inf, count_list_predecessors, lambda: [zeros])
        list_ranks.store(start, counts)

        def count_predecessor(index: Lanes, counts: Lanes) -> State:
            return [counts + (keys.load(index) < vector).astype(I32)]

        ranks.store(start, *emit_for(0, count, 1, [counts], count_predecessor))

    emit_for(0, count, _LANE_COUNT, [], compute_ranks)

    def mark_rank(index: Lanes, tie_flags: Lanes, kept_count: Lanes) -> State:
        rank = ranks.load(index)
        is_list_tie = list_keys.load(list_ranks.load(index)) == keys.load(index)
        tie_flags |= is_new.load(rank) | is_list_tie.astype(U8)
        is_new.store(rank, make_constant(1, U8))
        return tie_flags, kept_count + (rank < capacity).astype(I64)

    tie_flags, kept_count = emit_for(0, count, 1, [make_constant(0, U8), zero], mark_rank)

    def move_entries() -> State:
        # Each position takes the entry that belongs there unless a candidate does.
        shift = kept_count
        for position in range(capacity - 1, 0, -1):
            shift -= is_new.load(position).astype(I64)
            for array in entries:
                array.store(position, array.load(position - shift))
        spare_entry = Pointer.allocate_on_stack(F64, 1)

        def store_candidate(index: Lanes) -> None:
            rank = ranks.load(index).astype(I64)
            for array, source in zip(entries, candidates, strict=True):
                address = where(rank < capacity, (array + rank).address, spare_entry.address)
                Pointer(address, array.dtype).store(0, source.load(lanes.load(index)))

        emit_for(0, count, 1, [], store_candidate)
        return [zero]

    return emit_if(tie_flags == 0, move_entries, lambda: [mask])[0]
