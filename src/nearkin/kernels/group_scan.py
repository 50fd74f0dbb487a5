"""The scan of one group's rows, which may lie anywhere in a segment."""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    get_address,
    inline_function,
    monomorphic_kernel,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import ResultHandler, VectorView, add_candidates
from nearkin.utils.arrays import Array, Floats, Ints

ID_BITS = 36
"""An entry is `group_code << ID_BITS | id`, so sorted entries list each group's ids in order."""
ID_MASK = (1 << ID_BITS) - 1


class GatherView(NamedTuple):
    """A segment's rows, by id."""

    gather_microkernel: int
    layout: Ints
    first_id: int
    position_by_id: Array
    """uint32, indexed by `id - first_id`. Undefined for an id that the segment does not hold."""


@inline_function
def _find_lower_bound(entries: Ints, value: int) -> int:
    start = 0
    stop = len(entries)
    while start < stop:
        middle = (start + stop) >> 1
        if entries[middle] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@monomorphic_kernel
def scan_groups(
    vectors: GatherView,
    entry_blocks: tuple[Ints, Ints],
    group_codes: Ints,
    queries: Floats,
    handler: ResultHandler,
) -> None:
    """Add the rows of group `group_codes[i]` as candidates for query i.

    Parameters
    ----------
    entry_blocks : pair of int64 arrays
        Each is sorted. `handler.id_mask` must reject the ids that no segment holds any more.
    queries : float64 array of shape (query_count, record_size)
    """
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    positions = allocate_stack_array(BLOCK_ROWS, np.int32)
    ids = allocate_stack_array(BLOCK_ROWS, np.int64)
    # A view of one block's ids. It has no duplicates, since those may belong to other groups.
    block_view = VectorView(0, vectors.layout, ids, ids[:0], 0.0, 0.0)
    for query_index in range(len(queries)):
        first_entry = (group_codes[query_index] << ID_BITS) + vectors.first_id
        for entries in entry_blocks:
            index = _find_lower_bound(entries, first_entry)
            stop = _find_lower_bound(entries, first_entry + len(vectors.position_by_id))
            while index < stop:
                count = 0
                while count < BLOCK_ROWS and index < stop:
                    row_id = entries[index] & ID_MASK
                    ids[count] = row_id
                    positions[count] = vectors.position_by_id[row_id - vectors.first_id]
                    count += handler.id_mask[row_id] if len(handler.id_mask) else True
                    index += 1
                if not count:
                    break
                mask = call_microkernel(
                    vectors.gather_microkernel,
                    vectors.layout,
                    get_address(queries, query_index),
                    positions,
                    count,
                    handler.thresholds[query_index],
                    distances,
                )
                if mask:
                    first_row = np.int64(0)
                    add_candidates(
                        handler, block_view, query_index, distances, mask, first_row, positions
                    )
