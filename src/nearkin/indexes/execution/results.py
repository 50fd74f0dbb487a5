"""Allocates result handlers, and checks that results fit in memory."""

import numpy as np

from nearkin.indexes.params import SearchParams
from nearkin.kernels.result_handler import (
    SEARCH_STATS_SIZE,
    ResultHandler,
    copy_results,
    get_top_k_layout,
    reset_results,
)
from nearkin.kernels.sorting import sort_runs
from nearkin.neighbors import Neighbors
from nearkin.utils.arrays import EMPTY_INTS, Ints
from nearkin.utils.memory import get_available_memory

_NEIGHBOR_BYTES = 16
_MAX_UNCHECKED_NEIGHBORS = 2**22  # reading the available memory is slower than a small search


def get_result_capacity(neighbor_count: float) -> float:
    """Return how many neighbors fit in available memory: infinity if `neighbor_count` is small."""
    if neighbor_count <= _MAX_UNCHECKED_NEIGHBORS:
        return np.inf
    return get_available_memory() / _NEIGHBOR_BYTES


def check_result_fits(neighbor_count: float, is_estimate: bool = False) -> None:
    """Raise MemoryError if a result of `neighbor_count` neighbors exceeds the available memory."""
    capacity = get_result_capacity(neighbor_count)
    if neighbor_count > capacity:
        qualifier = "about " if is_estimate else ""
        required_gb = neighbor_count * _NEIGHBOR_BYTES / 1e9
        available_gb = capacity * _NEIGHBOR_BYTES / 1e9
        raise MemoryError(
            f"The result would hold {qualifier}{neighbor_count:,.0f} neighbours and take "
            f"{required_gb:,.1f} GB, but {available_gb:,.1f} GB of memory is free. "
            "Ask for fewer neighbours, a smaller radius or fewer queries at a time."
        )


def create_result_handler(
    params: SearchParams, query_count: int, pool_size: int = 0
) -> ResultHandler:
    """Allocate a handler. A radius search stores `pool_size` neighbors, and counts the rest."""
    if params.k is None:
        k = capacity = insert_microkernel = 0
        thresholds = np.array(params.radii)
    else:
        k = params.k
        capacity, insert_microkernel = get_top_k_layout(k)
        thresholds = np.empty(query_count)
    entry_count = query_count * capacity + pool_size
    handler = ResultHandler(
        k,
        capacity,
        insert_microkernel,
        thresholds,
        np.zeros(query_count, np.int64),
        np.empty(entry_count),
        np.empty(entry_count, np.int64),
        np.empty(pool_size, np.int64) if pool_size else EMPTY_INTS,
        params.id_mask,
        params.groups,
        params.excluded_groups,
        np.zeros(SEARCH_STATS_SIZE, np.int64),
    )
    if params.k is not None:
        reset_results(handler)
        if len(params.radii):  # placeholders at the bound, which any nearer row displaces
            handler.thresholds[:] = params.radii
            handler.distances.reshape(query_count, capacity)[:] = params.radii[:, None]
    return handler


def write_top_k(handler: ResultHandler, query_indices: Ints, output: Neighbors) -> bool:
    """Write sorted lists to the queries `query_indices` of `output`; return whether all have k."""
    is_complete = copy_results(handler, query_indices, output.distances, output.ids)
    if not handler.insert_microkernel:
        sort_runs(output.distances, output.ids, output.offsets[query_indices], handler.counts)
    return is_complete
