"""The depth-first branch-and-bound search of KD-trees and ball trees, for top-k and radius queries.

See Friedman, Bentley and Finkel, "An Algorithm for Finding Best Matches in Logarithmic Expected
Time" (1977), and Omohundro, "Five Balltree Construction Algorithms" (1989).
"""

from typing import NamedTuple

import numpy as np

from nearkin.jit.compiler import (
    allocate_stack_array,
    call_microkernel,
    get_address,
    inline_function,
    kernel,
    monomorphic_kernel,
    prevent_if_conversion,
)
from nearkin.kernels.distance import BLOCK_ROWS
from nearkin.kernels.flat_scan import scan_row_range
from nearkin.kernels.result_handler import (
    STAT_NODES,
    ResultHandler,
    VectorView,
    compute_pruning_radius,
)
from nearkin.kernels.tree_build import MAX_DEPTH
from nearkin.utils.arrays import Array, Floats, Ints

# The actions in a trace.
DESCEND, SCAN, PRUNE = range(3)


class Tree(NamedTuple):
    """An implicit tree; see `tree_build`."""

    node_microkernel: int
    """See `DistanceComputer.compile_node_microkernel`."""
    layout: Ints
    nodes: Floats
    """Each node's box or ball."""
    split_features: Array
    split_values: Floats
    axis_scales: Floats
    """The distance per unit of each feature; 0 if a splitting plane gives no bound."""
    row_count: int
    leaf_size: int


@kernel
def find_query_nodes(tree: Tree, queries: Floats, depth: int, nodes: Array) -> None:
    """Set `nodes`, a uint32 array, to the index of each query's node among those at `depth`."""
    for start in range(0, len(queries), BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, len(queries))
        for query_index in range(start, stop):
            nodes[query_index] = 0
        # Interleaving the descents of many queries hides the latency of their dependent loads.
        for level in range(depth):
            first_node = np.uint64((1 << level) - 1)
            for query_index in range(np.uint64(start), np.uint64(stop)):
                node = first_node + nodes[query_index]
                value = queries[query_index, tree.split_features[node]]
                nodes[query_index] = 2 * nodes[query_index] + (value >= tree.split_values[node])


@inline_function
def _record_action(trace: Ints | None, action: int, node: int | np.uint64) -> None:
    """Append to `trace`, whose first element is its length. Compiles to nothing for None."""
    if trace is not None:
        trace[0, 0] += 1
        trace[trace[0, 0], 0] = action
        trace[trace[0, 0], 1] = node


@inline_function
def _intersects_node(tree: Tree, query_address: int, node: np.uint64, radius: float) -> bool:
    node_address = get_address(tree.nodes, node)
    result = call_microkernel(
        tree.node_microkernel, tree.layout, query_address, node_address, radius
    )
    return result != 0


def _traverse_tree(
    tree: Tree, vectors: VectorView, queries: Floats, handler: ResultHandler, trace: Ints | None
) -> None:
    """Add the rows of every leaf that may contain a neighbor as candidates.

    Parameters
    ----------
    vectors : VectorView
        The rows in leaf order.
    queries : float64 array of shape (query_count, feature_count)
    trace : zeroed int64 array of shape (node_count + 1, 2), or None
        Receives an (action, node) row for each visited node.
    """
    # The stack of far children, with the distance from the query to each one's splitting plane.
    far_nodes = allocate_stack_array(MAX_DEPTH, np.uint64)
    plane_distances = allocate_stack_array(MAX_DEPTH, np.float64)
    far_starts = allocate_stack_array(MAX_DEPTH, np.int64)
    far_stops = allocate_stack_array(MAX_DEPTH, np.int64)
    distances = allocate_stack_array(BLOCK_ROWS, np.float64)
    visited_count = 0
    one = np.uint64(1)
    for query_index in range(len(queries)):
        query_address = get_address(queries, query_index)
        query = queries[query_index]
        node = np.uint64(0)
        start, stop = 0, tree.row_count
        top = np.uint64(0)
        radius = np.inf
        while True:
            # Near children are seldom pruned, so only the leaf is tested.
            while stop - start > tree.leaf_size:
                _record_action(trace, DESCEND, node)
                axis = tree.split_features[node]
                middle = (start + stop) >> 1
                difference = query[axis] - tree.split_values[node]
                plane_distances[top] = abs(difference) * tree.axis_scales[axis]
                left = node + node + one
                if difference >= 0:
                    prevent_if_conversion(0)  # sorted queries make this branch predictable
                    far_nodes[top], far_starts[top], far_stops[top] = left, start, middle
                    node = left + one
                    start = middle
                else:
                    far_nodes[top], far_starts[top], far_stops[top] = left + one, middle, stop
                    node = left
                    stop = middle
                top += one
                visited_count += 1
            if radius == np.inf or _intersects_node(tree, query_address, node, radius):
                _record_action(trace, SCAN, node)
                scan_row_range(handler, vectors, query_index, query_address, start, stop, distances)
                radius = compute_pruning_radius(vectors, handler.thresholds[query_index])
            else:
                _record_action(trace, PRUNE, node)
            # The splitting plane prunes most far children without loading their bounds.
            has_next = False
            while top and not has_next:
                top -= one
                node, start, stop = far_nodes[top], far_starts[top], far_stops[top]
                if not plane_distances[top] > radius:
                    visited_count += 1
                    is_leaf = stop - start <= tree.leaf_size  # the next iteration tests a leaf
                    has_next = is_leaf or _intersects_node(tree, query_address, node, radius)
                if not has_next:
                    _record_action(trace, PRUNE, node)
            if not has_next:
                break
    handler.search_stats[STAT_NODES] += visited_count


search_tree = monomorphic_kernel(_traverse_tree)
"""The search, with `trace=None`."""
trace_tree = kernel(_traverse_tree)
"""The same search, with a `trace`."""
