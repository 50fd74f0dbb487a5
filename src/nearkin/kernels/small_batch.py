"""Fused steps of the small-batch path, where a call of a kernel takes longer than its work."""

from nearkin.jit.compiler import monomorphic_kernel
from nearkin.kernels.result_handler import ResultHandler, clear_results, copy_query_results
from nearkin.utils.arrays import Floats, Ints


@monomorphic_kernel
def move_results(handler: ResultHandler, distances: Floats, ids: Ints) -> bool:
    """Copy each query's entries, clear `handler`, and return whether all have k neighbors."""
    is_complete = True
    for query_index in range(len(handler.thresholds)):
        is_complete &= copy_query_results(handler, query_index, query_index, distances, ids)
    clear_results(handler)
    return is_complete
