"""Short sorted lists of (distance, index), updated without unpredictable branches.

An entry is one 64-bit word: a non-negative float32 distance, above an index, above a flag bit. As
a float64 it sorts by distance and then by index, and every CPU has a vector minimum for float64.
"""

from collections.abc import Callable

import numpy as np

from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    Lanes,
    Pointer,
    State,
    broadcast,
    concatenate,
    count_trailing_zeros,
    emit_for,
    emit_while,
    make_constant,
    maximum,
    minimum,
)
from nearkin.jit.structs import Struct, StructBuffer, int64_field, pointer_field
from nearkin.utils.arrays import Floats, allocate_aligned

EMPTY_ENTRY = 0x7F000000_FFFFFFFF
"""A flagged entry at `EMPTY_DISTANCE`."""
EMPTY_DISTANCE = 2.0**127
_LANE_COUNT = 8
_SKIP_LENGTH = 64
PADDING = _SKIP_LENGTH + _LANE_COUNT
"""The number of empty entries that must follow a list's capacity."""
READ_AHEAD = 32
"""The padding that must follow the distances that `insert_nearest` reads."""

type IndexLoader = Callable[[Lanes], Lanes]


class SortedList(Struct):
    entries: Pointer = pointer_field(F64)
    capacity: Lanes = int64_field()

    @classmethod
    def allocate(cls, capacity: int) -> StructBuffer:
        return cls.pack(entries=allocate_entries(capacity), capacity=capacity)


def allocate_entries(capacity: int) -> Floats:
    entries = allocate_aligned((capacity + PADDING,), np.int64)
    entries[:] = EMPTY_ENTRY
    return entries.view(np.float64)


def pack_entry(distance: Lanes, index: Lanes) -> Lanes:
    bits = maximum(minimum(distance, EMPTY_DISTANCE / 2), 1e-30).view(I32).astype(I64)
    return (bits << 32 | index.astype(I64) << 1).view(F64)


def get_distance(entry: Lanes) -> Lanes:
    return (entry.view(I64) >> 32).astype(I32).view(F32)


def get_index(entry: Lanes) -> Lanes:
    return (entry.view(I64) & 0xFFFFFFFF) >> 1


def is_occupied(entry: Lanes) -> Lanes:
    return entry.view(I64) != EMPTY_ENTRY


def _store_empty_entries(entries: Pointer, start: Lanes) -> None:
    entries.store(start, make_constant([EMPTY_ENTRY] * _LANE_COUNT, I64).view(F64))


def initialize_entries(entries: Pointer, capacity: Lanes) -> None:
    """Turn uninitialized memory into an empty list."""
    stop = capacity + PADDING
    emit_for(0, stop, _LANE_COUNT, [], lambda start: _store_empty_entries(entries, start))


def clear_entries(entries: Pointer) -> None:
    """Empty a list, in time proportional to its length and not to its capacity."""

    def clear_vector(start: Lanes) -> State:
        _store_empty_entries(entries, start)
        return [start + _LANE_COUNT]

    zero = make_constant(0, I64)
    emit_while([zero], lambda start: is_occupied(entries.load(start)), clear_vector)


def insert_entry(
    entries: Pointer, capacity: Lanes, entry: Lanes, cutoff: Lanes | None = None
) -> None:
    """Insert `entry` in order.

    The last entry of a full list is dropped, with `capacity` rounded up to a whole vector. With a
    `cutoff` distance, an earlier entry beyond it may be dropped instead, which saves moving the
    rest.
    """
    entry_vector = broadcast(entry, _LANE_COUNT)
    cutoff_bits = make_constant(EMPTY_ENTRY, I64)
    if cutoff is not None:
        cutoff_bits = pack_entry(cutoff, make_constant(2**31 - 1, I64)).view(I64)

    def must_shift(start: Lanes, previous: Lanes) -> Lanes:
        return (start < capacity) & (previous[_LANE_COUNT - 1].view(I64) < cutoff_bits)

    def shift_vector(start: Lanes, previous: Lanes) -> State:
        current = entries.load(start, _LANE_COUNT)
        shifted = concatenate([previous, current], range(_LANE_COUNT - 1, 2 * _LANE_COUNT - 1))
        entries.store(start, maximum(shifted, minimum(current, entry_vector)))
        return start + _LANE_COUNT, current

    def can_skip(start: Lanes) -> Lanes:
        stop = start + _SKIP_LENGTH
        return (stop < capacity) & (entries.load(stop - 1) < entry)

    (start,) = emit_while([make_constant(0, I64)], can_skip, lambda start: [start + _SKIP_LENGTH])
    emit_while([start, make_constant([0] * _LANE_COUNT, F64)], must_shift, shift_vector)


def insert_masked(
    entries: Pointer,
    capacity: Lanes,
    mask: Lanes,
    distances: Pointer,
    load_index: IndexLoader,
    cutoff: Lanes | None = None,
) -> None:
    """Insert `(distances[i], load_index(i))` for each set bit i of `mask`."""

    def insert_lowest(remaining: Lanes) -> State:
        lane = count_trailing_zeros(remaining)
        insert_entry(entries, capacity, pack_entry(distances.load(lane), load_index(lane)), cutoff)
        return [remaining & remaining - 1]

    emit_while([mask], lambda remaining: remaining != 0, insert_lowest)


def get_admission_limit(entries: Pointer, capacity: Lanes, cutoff: Lanes | None) -> Lanes:
    """Return the distance below which an entry belongs in the list."""
    last_distance = get_distance(entries.load(capacity - 1))
    return last_distance if cutoff is None else minimum(cutoff, last_distance)


def insert_nearest(
    entries: Pointer,
    capacity: Lanes,
    distances: Pointer,
    count: Lanes,
    load_index: IndexLoader,
    cutoff: Lanes | None = None,
) -> None:
    """Insert those of `count` distances that belong in the list."""

    def insert_vector(start: Lanes) -> None:
        in_range = make_constant(range(32), I32) < (count - start).astype(I32)
        is_near = distances.load(start, 32) < get_admission_limit(entries, capacity, cutoff)
        mask = (in_range & is_near).to_bitmask()
        insert_masked(
            entries, capacity, mask, distances + start, lambda i: load_index(start + i), cutoff
        )

    emit_for(0, count, 32, [], insert_vector)


def find_unflagged(entries: Pointer, capacity: Lanes, start: Lanes, mask: Lanes) -> State:
    """Advance a window of 32 ranks until it has unflagged entries or reaches `capacity`.

    Bit i of `mask` is set if rank `start + i` is unflagged. Return the new `start` and `mask`.
    """

    def advance_window(start: Lanes, _: Lanes) -> State:
        low_words = entries.load(start + 32, 32).view(I32)[::2]
        return start + 32, (low_words << 31 >= 0).to_bitmask()

    return emit_while(
        [start, mask], lambda start, mask: (mask == 0) & (start + 32 < capacity), advance_window
    )
