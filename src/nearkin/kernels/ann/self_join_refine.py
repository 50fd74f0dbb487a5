"""The last pass of the approximate self-join: exact distances to each row's candidates."""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.shared_memory import prefetch_address
from nearkin.kernels.ann.reservoirs import Reservoirs, select_smallest
from nearkin.kernels.ann.self_join import Partition
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.local_codes import LocalScan
from nearkin.kernels.result_handler import (
    ResultHandler,
    VectorView,
    add_candidates,
    compute_pruning_radius,
    shrink_reservoir,
)
from nearkin.utils.arrays import Array, Bools, Floats, Ints

_MIN_RESOLUTION = 0.5
"""The range of a row's spare keys, relative to their error, below which they may hide neighbors."""


class Refiner(NamedTuple):
    """The microkernels and the scratch memory of one task."""

    load_query: int
    compute_distances: int
    unit: float
    key_exponent: int
    """A key estimates `(distance * unit) ** key_exponent`, in the lower-bound norm."""
    query: Floats
    keys: Array
    slots: Array
    """With capacity for every row."""
    is_listed: Bools
    """By slot. All false between queries."""


@inline_function
def _refine_slots(
    refiner: Refiner,
    vectors: VectorView,
    partition: Partition,
    slots: Array,
    handler: ResultHandler,
    query_index: int,
) -> None:
    positions = allocate_stack_array(BLOCK_ROWS, np.int32)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    for start in range(0, len(slots), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(slots) - start)
        for index in range(count):
            positions[index] = partition.positions[np.uint64(slots[start + index])]
        mask = call_microkernel(
            refiner.compute_distances,
            vectors.layout,
            refiner.query,
            positions,
            count,
            handler.thresholds[query_index],
            distances,
        )
        add_candidates(handler, vectors, query_index, distances, mask, np.int64(-1), positions)


@inline_function
def _select_nearest(
    refiner: Refiner, reservoirs: Reservoirs, slot: int, count: int
) -> tuple[int, np.float32]:
    """Copy up to `count` nearest candidates to `refiner`; return their count and the next key."""
    size = np.int64(reservoirs.counts[slot])
    for index in range(size):
        refiner.keys[index] = reservoirs.keys[slot, index]
    kept_count, next_key = select_smallest(
        reservoirs.selector,
        refiner.keys,
        reservoirs.values[slot],
        size,
        count,
        count,
        refiner.slots,
    )
    return kept_count, min(next_key, reservoirs.thresholds[slot])


@inline_function
def _compute_key_limit(
    refiner: Refiner,
    vectors: VectorView,
    handler: ResultHandler,
    query_index: int,
    min_key: np.float32,
) -> float:
    """Return the largest key that a row within the query's k-th distance is likely to have."""
    shrink_reservoir(handler, query_index)
    radius = compute_pruning_radius(vectors, handler.thresholds[query_index]) * refiner.unit
    limit = radius * radius if refiner.key_exponent == 2 else radius
    # Rows with the same codes share their error, which shows in the query's key to itself.
    is_filtered = len(handler.id_mask) or len(handler.groups)
    excess = np.float64(min_key) - (limit if is_filtered else 0.0)
    return limit + 2 * excess if excess > 0 else limit


@inline_function
def _move_smaller_keys_first(keys: Array, slots: Array, count: int, pivot: np.float32) -> None:
    """Reorder `slots`, but not `keys`."""
    smaller_count = 0
    for index in range(count):
        if keys[index] < pivot:
            slots[index], slots[smaller_count] = slots[smaller_count], slots[index]
            smaller_count += 1


@inline_function
def _append_cluster_rows(
    refiner: Refiner, partition: Partition, query_slot: int, count: int
) -> int:
    """Extend `refiner.slots[:count]` by the other rows of their clusters and of the query's."""
    slots = refiner.slots
    for index in range(count):
        refiner.is_listed[slots[index]] = True
    stop = count
    for index in range(-1, count):
        cluster = partition.labels[query_slot if index < 0 else slots[index]]
        for slot in range(partition.offsets[cluster], partition.offsets[cluster + 1]):
            slots[stop] = slot
            stop += not refiner.is_listed[slot]
            refiner.is_listed[slot] = True
    for index in range(stop):
        refiner.is_listed[slots[index]] = False
    return stop


@inline_function
def _prefetch_row(scan: LocalScan, partition: Partition, slot: int) -> None:
    address = scan.rows_address + partition.positions[slot] * scan.row_bytes
    for offset in range(0, scan.row_bytes, 64):
        prefetch_address(address + offset)


@monomorphic_kernel
def refine_reservoirs(
    scan: LocalScan,
    refiner: Refiner,
    vectors: VectorView,
    partition: Partition,
    reservoirs: Reservoirs,
    query_slots: Ints,
    handler: ResultHandler,
) -> None:
    """Add the candidates of each row in `query_slots` to `handler`, nearest keys first.

    If the codes cannot tell a row's candidates apart, all rows of their clusters are added.
    """
    keys = refiner.keys
    slots = refiner.slots
    for query_index in range(len(query_slots)):
        slot = query_slots[query_index]
        call_microkernel(refiner.load_query, scan.params, partition.positions[slot], refiner.query)
        count, next_key = _select_nearest(refiner, reservoirs, slot, handler.k + 1)
        prefetched_slot = query_slots[min(query_index + 1, len(query_slots) - 1)]
        _prefetch_row(scan, partition, prefetched_slot)
        for index in range(count):
            _prefetch_row(scan, partition, slots[index])
        _refine_slots(refiner, vectors, partition, slots[:count], handler, query_index)
        min_key = next_key
        for index in range(count):
            min_key = min(min_key, keys[index])
        limit = _compute_key_limit(refiner, vectors, handler, query_index, min_key)
        if next_key > limit or next_key == np.inf:
            continue

        first_count = count
        for index in range(reservoirs.counts[slot]):
            key = reservoirs.keys[slot, index]
            slots[count] = reservoirs.values[slot, index]
            count += (key >= next_key) & (key <= limit)
        if count > reservoirs.min_count or reservoirs.thresholds[slot] <= limit:
            # Only the smallest `min_count` keys are independent of the order of the offers.
            count, last_key = _select_nearest(refiner, reservoirs, slot, reservoirs.min_count)
            _move_smaller_keys_first(keys, slots, count, next_key)
            if last_key - next_key <= _MIN_RESOLUTION * (limit - next_key):
                count = _append_cluster_rows(refiner, partition, slot, count)
        _refine_slots(refiner, vectors, partition, slots[first_count:count], handler, query_index)
