"""Branch-free insertion, partitioning and sorting of entries in the order (distance, row id)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    compile_microkernel,
    get_address,
    inline_function,
    kernel,
)
from nearkin.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    Lanes,
    Pointer,
    State,
    broadcast,
    clear_lowest_bit,
    concatenate,
    count_bits,
    count_trailing_zeros,
    emit_for,
    emit_if,
    emit_while,
    make_constant,
    maximum,
    minimum,
    reduce_lanes,
    where,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.merging import emit_merge
from nearkin.kernels.selection import sample_pivot_indices
from nearkin.utils.arrays import Floats, Ints

NO_ID = 2**63 - 1
"""The id of an empty entry. With an infinite distance, it sorts after every real entry."""

LANE_COUNT = 4
_MAX_RANK_SORT_SIZE = 40
_MIN_RADIX_SORT_SIZE = 256
_RADIX_KEY_BITS = 22  # two digits
_RADIX = 2 ** (_RADIX_KEY_BITS // 2)
_BISECTION_STEPS = 4
_MIN_PRESELECTION_SURPLUS = 10  # candidates in one block, beyond the capacity of the list
_MAX_PRESELECTION_CAPACITY = 40
_MIN_MERGED_VECTORS = 4  # in the list
_MIN_MERGED_MOVES = 75  # the list's vectors times the new entries


def is_ordered_before(distance: Any, row_id: Any, other_distance: Any, other_id: Any) -> Any:
    """Compare entries by (distance, row id). Accepts scalars, arrays and SIMD values."""
    return (distance < other_distance) | ((distance == other_distance) & (row_id < other_id))


precedes = inline_function(is_ordered_before)
"""`is_ordered_before`, for kernels."""


def _preselect_nearest(distances: Pointer, mask: Lanes, min_count: Lanes) -> Lanes:
    """Return a subset of `mask` that includes its `min_count` nearest entries and their ties.

    A few bisection steps cost less than inserting entries that later ones would evict.
    """
    starts = range(0, BLOCK_ROWS, 16)
    chunks = [distances.load(start, 16).astype(F32) for start in starts]  # rounding is monotonic
    lane_bits = make_constant([1 << lane for lane in range(16)], I32)
    chunk_masks = [((mask >> start).astype(I32) & lane_bits) != 0 for start in starts]

    def reduce_masked(combine: Callable[[Lanes, Lanes], Lanes], identity: float) -> Lanes:
        masked_chunks = (
            where(chunk_mask, chunk, identity)
            for chunk_mask, chunk in zip(chunk_masks, chunks, strict=True)
        )
        return reduce_lanes(combine, functools.reduce(combine, masked_chunks))

    low = reduce_masked(minimum, np.inf)
    high = reduce_masked(maximum, -np.inf)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) * 0.5
        lower_mask = concatenate([chunk <= middle for chunk in chunks]).to_bitmask() & mask
        has_enough = count_bits(lower_mask) >= min_count
        low = where(has_enough, low, middle)
        high = where(has_enough, middle, high)
        mask = where(has_enough, lower_mask, mask)
    return mask


def _insert_into_vectors(entry: State, vectors: State) -> State:
    """Insert a broadcast (distance, id) into a sorted list, and drop the list's last entry.

    `vectors` and the result alternate between a vector of distances and one of ids.
    """
    lane_count = len(entry[0])
    updated = []
    # In each lane, the later of the new entry and the list's. It moves one lane up.
    later = entry
    for current in zip(vectors[::2], vectors[1::2], strict=True):
        is_displaced = is_ordered_before(entry[0], entry[1], *current)
        previous_later = later
        later = [where(is_displaced, old, new) for old, new in zip(current, entry, strict=True)]
        for carry, moved, old in zip(previous_later, later, current, strict=True):
            shifted = concatenate([carry, moved], range(lane_count - 1, 2 * lane_count - 1))
            updated.append(where(is_displaced, shifted, old))
    return updated


def compile_insert_microkernel(capacity: int, lane_count: int) -> int:
    """Compile `insert_entries(distances, ids, new_distances, new_ids, mask, excluded_id)`.

    It holds a sorted list of `capacity` entries in registers, and inserts the new entries whose
    bits are set in `mask`, except one with `excluded_id`. If several bits are set,
    `new_distances` must have `BLOCK_ROWS` readable values.
    """

    def insert_entries(
        distances: Lanes,
        ids: Lanes,
        new_distances: Lanes,
        new_ids: Lanes,
        mask: Lanes,
        excluded_id: Lanes,
    ) -> None:
        arrays = Pointer(distances, F64), Pointer(ids, I64)

        def insert_next(remaining: Lanes, *vectors: Lanes) -> State:
            lane = count_trailing_zeros(remaining)
            row_id = Pointer(new_ids, I64).load(lane)
            # An excluded entry gets a NaN distance, which precedes nothing.
            distance = where(row_id == excluded_id, np.nan, Pointer(new_distances, F64).load(lane))
            entry = [broadcast(value, lane_count) for value in (distance, row_id)]
            updated = _insert_into_vectors(entry, vectors)
            return clear_lowest_bit(remaining), *updated

        if capacity <= _MAX_PRESELECTION_CAPACITY:
            min_count = (excluded_id >= 0).astype(I64) + capacity
            (mask,) = emit_if(
                count_bits(mask) > capacity + _MIN_PRESELECTION_SURPLUS,
                lambda: [_preselect_nearest(Pointer(new_distances, F64), mask, min_count)],
                lambda: [mask],
            )
        locations = [(array, start) for start in range(0, capacity, lane_count) for array in arrays]

        def insert_each(mask: Lanes) -> None:
            state = [mask, *(array.load(start, lane_count) for array, start in locations)]
            vectors = emit_while(state, lambda remaining, *_: remaining != 0, insert_next)[1:]
            for (array, start), vector in zip(locations, vectors, strict=True):
                array.store(start, vector)

        vector_count = capacity // lane_count
        if vector_count < _MIN_MERGED_VECTORS:
            insert_each(mask)
            return
        candidates = Pointer(new_distances, F64), Pointer(new_ids, I64)
        (remaining,) = emit_if(
            count_bits(mask) * vector_count >= _MIN_MERGED_MOVES,
            lambda: [emit_merge(arrays, capacity, candidates, mask, excluded_id)],
            lambda: [mask],
        )
        emit_if(remaining != 0, lambda: insert_each(remaining))

    return compile_microkernel(("insert_entries", capacity, lane_count), insert_entries)


def _compile_rank_sort() -> int:
    """Compile `sort_by_rank(distances, ids, count)`, an enumeration sort for a short run."""

    def sort_by_rank(distances: Lanes, ids: Lanes, count: Lanes) -> None:
        arrays = Pointer(distances, F64), Pointer(ids, I64)
        padded_size = _MAX_RANK_SORT_SIZE + LANE_COUNT
        copies = [Pointer.allocate_on_stack(array.dtype, padded_size) for array in arrays]

        def copy_padded(array: Pointer, copy: Pointer, padding: float) -> None:
            emit_for(0, count, 1, [], lambda index: copy.store(index, array.load(index)))
            copy.store(count, make_constant([padding] * LANE_COUNT, copy.dtype))

        copy_padded(arrays[0], copies[0], np.inf)
        copy_padded(arrays[1], copies[1], NO_ID)
        ranks = Pointer.allocate_on_stack(I64, padded_size)

        def compute_ranks(start: Lanes) -> None:
            entries = [copy.load(start, LANE_COUNT) for copy in copies]

            def count_predecessor(index: Lanes, counts: Lanes) -> State:
                other = copies[0].load(index), copies[1].load(index)
                return [counts + is_ordered_before(*other, *entries).astype(I64)]

            zeros = make_constant([0] * LANE_COUNT, I64)
            ranks.store(start, *emit_for(0, count, 1, [zeros], count_predecessor))

        def store_at_rank(index: Lanes) -> None:
            for array, copy in zip(arrays, copies, strict=True):
                array.store(ranks.load(index), copy.load(index))

        emit_for(0, count, LANE_COUNT, [], compute_ranks)
        emit_for(0, count, 1, [], store_at_rank)

    return compile_microkernel("sort_by_rank", sort_by_rank)


@inline_function
def partition_entries(distances: Floats, ids: Ints, start: int, stop: int) -> int:
    """Partition the two or more entries `start:stop`, and return the final index of the pivot.

    This is Lomuto's scheme without branches, around a median of three.
    """
    a, b, c = sample_pivot_indices(stop - start)
    a, b, c = start + a, start + b, start + c
    a_precedes_b = precedes(distances[a], ids[a], distances[b], ids[b])
    median = a if a_precedes_b != precedes(distances[a], ids[a], distances[c], ids[c]) else c
    median = b if a_precedes_b == precedes(distances[b], ids[b], distances[c], ids[c]) else median
    pivot_distance, pivot_id = distances[median], ids[median]
    distances[median], ids[median] = distances[stop - 1], ids[stop - 1]
    boundary = np.uint64(start)
    for index in range(np.uint64(start), np.uint64(stop - 1)):
        distance, row_id = distances[index], ids[index]
        distances[index], ids[index] = distances[boundary], ids[boundary]
        distances[boundary], ids[boundary] = distance, row_id
        boundary += np.uint64(precedes(distance, row_id, pivot_distance, pivot_id))
    distances[stop - 1], ids[stop - 1] = distances[boundary], ids[boundary]
    distances[boundary], ids[boundary] = pivot_distance, pivot_id
    return np.int64(boundary)  # type: ignore[return-value]


@inline_function
def _quicksort(rank_sort: int, distances: Floats, ids: Ints, start: int, stop: int) -> None:
    stack = allocate_stack_array(128, np.int64)  # of (start, stop) pairs
    stack[0], stack[1] = start, stop
    stack_size = 2
    while stack_size:
        stack_size -= 2
        start, stop = stack[stack_size], stack[stack_size + 1]
        while stop - start > _MAX_RANK_SORT_SIZE:
            # Pushing the longer side keeps the stack depth logarithmic.
            pivot_index = partition_entries(distances, ids, start, stop)
            if pivot_index - start > stop - pivot_index:
                stack[stack_size], stack[stack_size + 1] = start, pivot_index
                start = pivot_index + 1
            else:
                stack[stack_size], stack[stack_size + 1] = pivot_index + 1, stop
                stop = pivot_index
            stack_size += 2
        call_microkernel(
            rank_sort, get_address(distances, start), get_address(ids, start), stop - start
        )


@kernel
def _quicksort_runs(
    rank_sort: int, distances: Floats, ids: Ints, starts: Ints, counts: Ints
) -> None:
    for run in range(len(counts)):
        _quicksort(rank_sort, distances, ids, starts[run], starts[run] + counts[run])


def sort_runs(distances: Floats, ids: Ints, starts: Ints, counts: Ints) -> None:
    """Sort each run of `counts[i]` entries from `starts[i]` in place. Ids in a run must differ."""
    _quicksort_runs(_compile_rank_sort(), distances, ids, starts, counts)


@inline_function
def _radix_sort(distances: Floats, ids: Ints, scratch: Ints) -> bool:
    """Sort entries by distance, rounded to `_RADIX_KEY_BITS` bits of its range.

    On return, `scratch[:len(ids)]` has those keys in its upper 32 bits. Returns False, without
    sorting, if the range is 0 or infinite.
    """
    count = len(ids)
    min_distance = max_distance = distances[0]
    for distance in distances:
        min_distance = min(min_distance, distance)
        max_distance = max(max_distance, distance)
    scale = (2**_RADIX_KEY_BITS - 1) / (max_distance - min_distance)
    if not 0 < scale < np.inf:
        return False
    keys = scratch[:count]
    buffer = scratch[count : 2 * count]
    digit_bits = _RADIX_KEY_BITS // 2
    low_offsets = allocate_stack_array(_RADIX, np.uint32)
    high_offsets = allocate_stack_array(_RADIX, np.uint32)
    for digit in range(_RADIX):
        low_offsets[digit] = high_offsets[digit] = 0
    for index in range(count):
        key = np.int64((distances[index] - min_distance) * scale)
        keys[index] = (key << 32) | index
        low_offsets[key & (_RADIX - 1)] += 1
        high_offsets[(key >> digit_bits) & (_RADIX - 1)] += 1
    for offsets, shift, source, target in (
        (low_offsets, 32, keys, buffer),
        (high_offsets, 32 + digit_bits, buffer, keys),
    ):
        total = 0
        for digit in range(_RADIX):
            total += offsets[digit]
            offsets[digit] = total - offsets[digit]
        for word in source:
            digit = (word >> shift) & (_RADIX - 1)
            target[offsets[digit]] = word
            offsets[digit] += 1
    for values in (distances.view(np.int64), ids):
        for index in range(count):
            buffer[index] = values[keys[index] & 0xFFFFFFFF]
        for index in range(count):
            values[index] = buffer[index]
    return True


@kernel
def _sort_long_runs(
    rank_sort: int, distances: Floats, ids: Ints, starts: Ints, counts: Ints, scratch: Ints
) -> None:
    for run in range(len(counts)):
        start = starts[run]
        count = counts[run]
        stop = start + count
        is_long = count >= _MIN_RADIX_SORT_SIZE
        if not (is_long and _radix_sort(distances[start:stop], ids[start:stop], scratch)):
            _quicksort(rank_sort, distances, ids, start, stop)
            continue
        tie_start = 0
        for index in range(1, count + 1):
            if index == count or scratch[index] >> 32 != scratch[tie_start] >> 32:
                if index - tie_start > 1:
                    _quicksort(rank_sort, distances, ids, start + tie_start, start + index)
                tie_start = index


def sort_long_runs(distances: Floats, ids: Ints, starts: Ints, counts: Ints) -> None:
    """Do what `sort_runs` does, in linear time for runs of well-spread distances."""
    max_count = int(counts[0] if len(counts) == 1 else counts.max(initial=0))
    if max_count < _MIN_RADIX_SORT_SIZE:
        sort_runs(distances, ids, starts, counts)
    else:
        scratch = np.empty(2 * max_count, np.int64)
        _sort_long_runs(_compile_rank_sort(), distances, ids, starts, counts, scratch)
