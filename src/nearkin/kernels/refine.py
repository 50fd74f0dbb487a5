"""Compute exact distances to candidates from a GPU, and verify that no other row can be nearer."""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import allocate_stack_array, call_microkernel, get_address, kernel
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.result_handler import (
    ResultHandler,
    VectorView,
    add_candidates,
    compute_pruning_radius,
    shrink_reservoir,
)
from nearkin.utils.arrays import Array, Bools, Floats, Ints


class Candidates(NamedTuple):
    positions: Array
    """For each query, distinct int32 positions of stored rows."""
    sizes: Ints
    """How many of them are valid. A list that is not full has all allowed rows."""
    lower_bounds: Floats
    """No allowed row outside the list is nearer than this, in the metric's lower-bound norm."""


@kernel
def refine_candidates(
    vectors: VectorView,
    compute_distances: int,
    queries: Floats,
    batch_indices: Ints,
    candidates: Candidates,
    result_handler: ResultHandler,
    is_verified: Bools,
) -> None:
    """Query i is entry `batch_indices[i]` of `candidates` and of the output `is_verified`."""
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    for query_index in range(len(queries)):
        query_address = get_address(queries, query_index)
        batch_index = batch_indices[query_index]
        size = candidates.sizes[batch_index]
        for start in range(0, size, BLOCK_ROWS):
            positions = candidates.positions[batch_index, start:]
            count = min(BLOCK_ROWS, size - start)
            threshold = result_handler.thresholds[query_index]
            within_mask = call_microkernel(
                compute_distances,
                vectors.layout,
                query_address,
                positions,
                count,
                threshold,
                distances,
            )
            add_candidates(
                result_handler,
                vectors,
                query_index,
                distances,
                within_mask,
                np.int64(-1),
                positions,
            )
        shrink_reservoir(result_handler, query_index)
        pruning_radius = compute_pruning_radius(vectors, result_handler.thresholds[query_index])
        is_verified[batch_index] = (
            size < candidates.positions.shape[1]
            or candidates.lower_bounds[batch_index] > pruning_radius
        )
