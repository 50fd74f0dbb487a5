"""The passes of the approximate self-join; see `indexes.ann.self_join`.

Rows are numbered by their *slots*, which are their indices in cluster order.
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.jit.shared_memory import prefetch_address, release_lock, try_acquire_lock
from nearkin.kernels.ann.reservoirs import (
    Reservoirs,
    Selector,
    get_shrunk_count,
    offer_candidate,
    prefetch_reservoir,
    select_smallest,
)
from nearkin.kernels.clustering import (
    CHUNK_ROWS,
    count_blocks,
    encode_points,
    encode_queries,
    load_points,
    scan_points,
    subtract_center,
)
from nearkin.kernels.local_codes import (
    BLOCK_SIZE,
    EVENT_FIELD_MASK,
    EVENT_QUERY_SHIFT,
    EVENT_ROW_SHIFT,
    GROUP_SIZE,
    QUERY_THRESHOLD,
    Codec,
    LocalScan,
)
from nearkin.kernels.result_handler import pop_lowest_bit
from nearkin.utils.arrays import Array, Bools, Floats, Integer, Ints

_ERROR_MARGIN = 2.0  # standard deviations, by which a key is below the estimated distance
_ADDRESS_COUNT = 2 * GROUP_SIZE


class Partition(NamedTuple):
    positions: Array
    """By slot."""
    offsets: Ints
    centroids: Floats
    labels: Array
    """By slot, the cluster."""
    shortlists: Array
    """By cluster, the others that its rows may probe, then `LANE_COUNT` entries of padding."""
    shortlist_size: int


class SlotFilters(NamedTuple):
    """Either array is empty if it filters nothing."""

    is_allowed: Bools
    groups: Ints


@inline_function
def _may_return(filters: SlotFilters, query_slot: Integer, slot: Integer) -> bool:
    if len(filters.is_allowed) and not filters.is_allowed[slot]:
        return False
    return not len(filters.groups) or filters.groups[slot] != filters.groups[query_slot]


@inline_function
def _encode_shortlist(scan: LocalScan, partition: Partition, cluster: int, blocks: Array) -> None:
    for start in range(0, partition.shortlist_size, BLOCK_SIZE):
        count = min(BLOCK_SIZE, partition.shortlist_size - start)
        for index in range(count):
            centroid = partition.centroids[partition.shortlists[cluster, start + index]]
            subtract_center(centroid, partition.centroids[cluster], scan.points[index])
        encode_points(scan, scan.codec, count, blocks[start // BLOCK_SIZE :], 0.0)


@monomorphic_kernel
def rank_probes(
    scan: LocalScan,
    partition: Partition,
    shortlist_blocks: Array,
    slots: Ints,
    targets: Ints,
    ranks: Ints,
) -> None:
    """Set `ranks[i]` to the number of probes that row `slots[i]` needs to reach `targets[i]`.

    It is left as it is if that cluster is not on the shortlist. `slots` must ascend.
    """
    size = partition.shortlist_size
    for index in range(len(slots)):
        slot = slots[index]
        cluster = partition.labels[slot]
        if index == 0 or cluster != partition.labels[slots[index - 1]]:
            _encode_shortlist(scan, partition, cluster, shortlist_blocks)
        if index == 0 or slot != slots[index - 1]:
            load_points(scan, partition.positions, slot, 1, partition.centroids[cluster])
            scan_points(scan, scan.codec, scan.points[:1], shortlist_blocks, size)
        distances = scan.distances[0]
        for entry in range(size):
            if partition.shortlists[cluster, entry] == targets[index]:
                rank = 0
                for other in range(size):
                    rank += distances[other] <= distances[entry]
                ranks[index] = rank
                break


@inline_function
def _select_probes(
    selector: Selector,
    distances: Array,
    partition: Partition,
    slot: int,
    scratch: Array,
    probes: Array,
) -> None:
    shortlist = partition.shortlists[partition.labels[slot]]
    probe_count = probes.shape[1]
    count, _ = select_smallest(
        selector, distances, shortlist, partition.shortlist_size, probe_count, probe_count, scratch
    )
    for index in range(probe_count):
        probes[slot, index] = scratch[index] if index < count else len(partition.centroids)


@inline_function
def _fill_reservoir(
    reservoirs: Reservoirs, slot: int, keys: Array, slots: Array, size: int, scratch: Array
) -> None:
    max_count = get_shrunk_count(reservoirs)
    count, reservoirs.thresholds[slot] = select_smallest(
        reservoirs.selector, keys, slots, size, reservoirs.min_count, max_count, scratch
    )
    reservoirs.counts[slot] = count
    for index in range(count):
        reservoirs.keys[slot, index] = keys[index]
        reservoirs.values[slot, index] = scratch[index]


@monomorphic_kernel
def search_assigned_clusters(
    scan: LocalScan,
    codec: Codec,
    partition: Partition,
    first_cluster: int,
    stop_cluster: int,
    filters: SlotFilters,
    shortlist_blocks: Array,
    scratch: Array,
    reservoirs: Reservoirs,
    probes: Array,
) -> None:
    """Fill each row's reservoir from its own cluster, and select the clusters that it probes.

    Where centroids tie, a row of `probes` is padded with the number of clusters.
    """
    slots = allocate_stack_array(CHUNK_ROWS, np.int32)
    has_filters = len(filters.is_allowed) or len(filters.groups)
    for cluster in range(first_cluster, stop_cluster):
        first_slot = partition.offsets[cluster]
        size = partition.offsets[cluster + 1] - first_slot
        for row in range(size):
            slots[row] = first_slot + row
        _encode_shortlist(scan, partition, cluster, shortlist_blocks)
        load_points(scan, partition.positions, first_slot, size, partition.centroids[cluster])
        encode_points(scan, codec, size, scan.blocks, _ERROR_MARGIN)
        for start in range(0, size, GROUP_SIZE):
            points = scan.points[start : min(start + GROUP_SIZE, size)]
            scan_points(scan, codec, points, scan.blocks, size)
            for index in range(len(points)):
                slot = first_slot + start + index
                keys = scan.distances[index]
                for row in range(size if has_filters else 0):
                    if not _may_return(filters, slot, first_slot + row):
                        keys[row] = np.inf
                _fill_reservoir(reservoirs, slot, keys, slots, size, scratch)
            if codec.encode_query != scan.codec.encode_query:
                encode_queries(scan, scan.codec, points, shortlist_blocks)
            block_count = count_blocks(partition.shortlist_size)
            call_microkernel(
                scan.codec.scan_blocks, scan.params, shortlist_blocks, block_count, len(points)
            )
            for index in range(len(points)):
                slot = first_slot + start + index
                distances = scan.distances[index]
                _select_probes(reservoirs.selector, distances, partition, slot, scratch, probes)


@inline_function
def _acquire_lock(locks: Array, index: int) -> None:
    while not try_acquire_lock(locks, index):
        pass


@inline_function
def _offer_events(
    scan: LocalScan,
    events: Array,
    is_for_queries: bool,
    probing_slots: Array,
    first_slot: int,
    partition: Partition,
    filters: SlotFilters,
    locks: Array,
    reservoirs: Reservoirs,
) -> None:
    """Add rows as candidates of queries, or the reverse, locking the receiver's cluster."""
    if not len(events):
        return
    has_filters = len(filters.is_allowed) or len(filters.groups)
    locked_cluster = partition.labels[probing_slots[0] if is_for_queries else first_slot]
    _acquire_lock(locks, locked_cluster)
    for event in events:
        index = np.uint64((event >> EVENT_QUERY_SHIFT) & EVENT_FIELD_MASK)
        probing_slot = np.int64(probing_slots[index])
        if is_for_queries and partition.labels[np.uint64(probing_slot)] != locked_cluster:
            release_lock(locks, locked_cluster)
            locked_cluster = partition.labels[probing_slot]
            _acquire_lock(locks, locked_cluster)
        mask = event & EVENT_FIELD_MASK
        while mask:
            lane, mask = pop_lowest_bit(mask)
            row = (event >> EVENT_ROW_SHIFT) + lane
            slot = first_slot + row
            receiver, candidate = (probing_slot, slot) if is_for_queries else (slot, probing_slot)
            if not has_filters or _may_return(filters, receiver, candidate):
                key = scan.distances[index, np.uint64(row)]
                offer_candidate(reservoirs, receiver, key, candidate)
    release_lock(locks, locked_cluster)


@inline_function
def _toggle_probe_bits(probes: Array, probe_bits: Array) -> None:
    """Toggle bit r of `probe_bits[c]` for each row r of `probes` that has the cluster c."""
    for row in range(len(probes)):
        for target in probes[row]:
            probe_bits[target, row // BLOCK_SIZE] ^= 1 << (row % BLOCK_SIZE)


@monomorphic_kernel
def search_probed_clusters(
    scan: LocalScan,
    codec: Codec,
    partition: Partition,
    first_cluster: int,
    stop_cluster: int,
    filters: SlotFilters,
    probes: Array,
    probing_slots: Array,
    probing_offsets: Ints,
    probe_bits: Array,
    locks: Array,
    reservoirs: Reservoirs,
) -> None:
    """Compare each cluster with its queries, the rows that probe it, in both directions.

    Cluster c has the queries from `probing_offsets[i, c]` to `probing_offsets[i, c + 1]`, for each
    i. `probe_bits` is zeroed scratch memory. It marks the rows that are themselves queries of a
    query's cluster, and get that candidate there.
    """
    positions = allocate_stack_array(GROUP_SIZE, np.int32)
    addresses = allocate_stack_array(_ADDRESS_COUNT, np.int64)
    for cluster in range(first_cluster, stop_cluster):
        first_slot = partition.offsets[cluster]
        size = partition.offsets[cluster + 1] - first_slot
        center = partition.centroids[cluster]
        load_points(scan, partition.positions, first_slot, size, center)
        encode_points(scan, codec, size, scan.blocks, _ERROR_MARGIN)
        _toggle_probe_bits(probes[first_slot : first_slot + size], probe_bits)
        for part in range(len(probing_offsets)):
            slots = probing_slots[
                probing_offsets[part, cluster] : probing_offsets[part, cluster + 1]
            ]
            for start in range(0, len(slots), GROUP_SIZE):
                group = slots[start : start + GROUP_SIZE]
                for index in range(len(group)):
                    probing_slot = group[index]
                    positions[index] = partition.positions[probing_slot]
                    scan.queries[index, QUERY_THRESHOLD] = reservoirs.thresholds[probing_slot]
                    prefetch_reservoir(reservoirs, probing_slot)
                    addresses[index] = get_address(probe_bits, partition.labels[probing_slot])
                    prefetched_slot = slots[min(start + index + GROUP_SIZE, len(slots) - 1)]
                    row_offset = partition.positions[prefetched_slot] * scan.row_bytes
                    addresses[GROUP_SIZE + index] = scan.rows_address + row_offset
                    prefetch_address(get_address(reservoirs.thresholds, prefetched_slot))
                    prefetch_address(get_address(reservoirs.counts, prefetched_slot))
                    prefetch_address(get_address(partition.labels, prefetched_slot))
                load_points(scan, positions, 0, len(group), center)
                encode_queries(scan, codec, scan.points[: len(group)], scan.blocks)
                counts = call_microkernel(
                    codec.scan_blocks,
                    scan.params,
                    scan.blocks,
                    count_blocks(size),
                    len(group),
                    get_address(reservoirs.thresholds, first_slot),
                    addresses,
                )
                events = scan.query_events[: counts & 0xFFFFFFFF]
                _offer_events(
                    scan, events, True, group, first_slot, partition, filters, locks, reservoirs
                )
                events = scan.row_events[: counts >> 32]
                _offer_events(
                    scan, events, False, group, first_slot, partition, filters, locks, reservoirs
                )
        _toggle_probe_bits(probes[first_slot : first_slot + size], probe_bits)
